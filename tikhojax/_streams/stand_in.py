"""A summary as an ordinary problem: a few weighted rows that have the data's mean and covariance."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Inexact

from .._backend import linalg
from .._backend.linalg import abs2, adjoint, matmul, safe_divide, times
from .._base import arrays
from .._base.status import Status, is_bad
from .._jax.derivatives import first_order, frozen, with_value
from .._jax.jit import compiled
from .._model.checks import Options, prepare
from .._model.data import Data, Summarized
from .._model.model import Model
from .summary import Summary


def stand_in(summary: Summary, y: Any, options: Options) -> tuple[Data, Model]:
    """The data and the model of a call that was given a summary."""
    if y is not None:
        raise ValueError("With a Summary as `X`, `y` must be None: the summary holds the targets.")
    for name in ("sample_weight", "features"):
        if getattr(options, name) is not None:
            raise ValueError(f"`{name}` cannot be combined with a Summary as `X`: give it to `summarize`.")
    if options.kernel is not None:
        raise ValueError(
            "`kernel` cannot be combined with a Summary as `X`. Give `summarize` "
            "features=tj.features.Nystrom(kernel, centers) instead."
        )
    if summary._penalty is not None:
        if options.penalty is not None:
            raise ValueError("`penalty` was given to `summarize` already, and cannot be given again.")
        options = options._replace(penalty=summary._penalty)

    X, y, weights, verdict = _rows(
        summary._single(), summary._intercept or arrays.as_flag(options.intercept, "intercept")
    )
    options = options._replace(intercept=summary._intercept or options.intercept, sample_weight=weights)
    data, model = prepare(X, y, options)
    count = frozen(summary.count)
    if summary._recent is not None:  # See `_rows`.
        count = jnp.where(summary._total == 0, 0, count).clip(1 + model.intercept)
    summarized = Summarized(count, verdict, summary._features, summary._columns)
    return data.replace(y=y, summarized=summarized, names=summary._names), model


@compiled("intercept")
def _rows(summary: Summary, intercept: bool) -> tuple[Array, Array, Array, Array]:
    """The mean, and the mean ± c times each row of R at weight 1/(2c²).

    c is so large that adding the mean rounds nothing away, however far it is from the origin. An empty
    summary stands for x = 0, with noise of size 1 as y, at a total weight of 1: only the prior has a say. The
    noise is 1 too while the intercept takes up the only row.
    """
    mean, total, root = summary._origin + summary._offset, summary._total, summary._whole_root()
    k, d = len(root), len(mean) - int(np.prod(summary._targets))
    if summary._recent is not None:
        empty, noise = total == 0, jnp.eye(*root.shape, dtype=root.dtype) * (np.arange(len(mean)) >= d)
        mean, total = jnp.where(empty, 0, mean), jnp.where(empty, 1, total)
        root = jnp.where(empty | (summary.count <= intercept), noise / jnp.sqrt(frozen(total)), root)
    sizes = jnp.sqrt(jnp.sum(abs2(root), 0))
    far = jnp.minimum(jnp.max(safe_divide(jnp.abs(frozen(mean)), sizes)), 1 / arrays.eps(sizes))
    c = 2 ** jnp.ceil(jnp.log2(jnp.maximum(far, 2 * k**0.5)))
    R = c * _live_root(summary._root, root, sizes)
    Z = mean + jnp.vstack([jnp.zeros_like(R[:1]), R, -R])
    weights = total * jnp.concatenate([(1 - k / c**2)[None], jnp.full(2 * k, 0.5 / c**2)])
    verdict = jnp.where(~is_bad(summary.status) & (total == 0), Status.BAD_WEIGHTS, summary.status)
    return Z[:, :d], Z[:, d:].reshape(-1, *summary._targets), weights, verdict.astype(jnp.int32)


def _live_root(root: Inexact[Array, "k k"], R: Inexact[Array, "m k"], sizes: Array) -> Inexact[Array, "m k"]:
    """R, with a first derivative that makes RᴴR change as the covariance does, even where R is singular."""
    sizes = jnp.where(sizes > 0, sizes, 1)
    U, sigma, Vh = linalg.svd(R / sizes)
    change = first_order("second derivatives in the data of a Summary", root) / sizes[:, None] / sizes
    sigma = jnp.where(sigma > arrays.eps(sigma) * sigma[0], sigma, 0)
    shares = safe_divide(sigma[:, None], sigma[:, None] ** 2 + sigma**2)
    turned = shares * matmul(Vh, matmul(change, adjoint(Vh)))
    return with_value(matmul(U, matmul(turned, Vh)) * sizes, R)


class Quick(NamedTuple):
    """Ridge at one λ, straight from the Gram matrix that a growing summary keeps. Frozen."""

    gram: Inexact[Array, "d d"]
    coef: Inexact[Array, "d *t"]
    intercept: Inexact[Array, "*t"]
    trusted: Bool[Array, ""]  # Whether the status is OK, and the condition number leaves half the digits.


def quick_ridge(summary: Summary, lam: Array, prior_mean: Array | None, intercept: bool) -> Quick:
    summary, lam, prior_mean = frozen((summary, lam, prior_mean))
    d, mean = summary._columns, jnp.where(summary._total == 0, 0, summary._origin + summary._offset)
    moments = summary._covariance()
    moments = moments if intercept else moments + jnp.conj(mean)[:, None] * mean
    G, v = moments[:d, :d], moments[:d, d:].T
    v = v if prior_mean is None else v - times(G, prior_mean)
    M = linalg.add_diagonal(G, lam)
    # No power method follows, so the probes have a seed that no caller's rows are likely to share.
    L, probes = linalg.cholesky(M), np.random.default_rng(0x9E3779B1).standard_normal((4, d)).astype(G.dtype)
    half = linalg.solve_lower(L, jnp.vstack([v, probes]), adjoint=False)
    solved = linalg.solve_lower(L, half, adjoint=True)
    w = solved[: len(v)] + (0 if prior_mean is None else prior_mean)
    b = (mean[d:] - jnp.sum(w * mean[:d], -1)) * intercept

    # The Frobenius norms of M and, by Hutchinson's estimate, of its inverse. Both exceed the spectral ones.
    size = jnp.sqrt(jnp.sum(abs2(M))) + arrays.eps(lam) * jnp.sum(abs2(mean[:d]))
    condition = size * jnp.sqrt(jnp.sum(abs2(solved[len(v) :])) / len(probes))
    fine = (summary.status == Status.OK) & (lam >= 0) & arrays.all_finite((w, b))
    trusted = fine & (condition < arrays.eps(lam) ** -0.5) & (size > 0)
    return Quick(G, w.T.reshape(d, *summary._targets), b.reshape(summary._targets), trusted)
