"""A summary as an ordinary problem: a few weighted rows that have the data's mean and covariance."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from .._base import arrays
from .._base.derivatives import first_order, frozen, with_value
from .._base.jit import compiled
from .._base.status import Status, is_bad
from .._numerics import linalg
from .._numerics.linalg import abs2, adjoint, matmul, safe_divide
from .checks import Options, prepare
from .data import Data, Summarized
from .model import Model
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

    X, y, weights, verdict = _rows(summary._single())
    options = options._replace(intercept=summary._intercept or options.intercept, sample_weight=weights)
    data, model = prepare(X, y, options)
    summarized = Summarized(frozen(summary.count), verdict, summary._features, summary._columns)
    return data.replace(y=y, summarized=summarized, names=summary._names), model


@compiled()
def _rows(summary: Summary) -> tuple[Array, Array, Array, Array]:
    """The mean, and the mean ± c times each row of R at weight 1/(2c²).

    c is so large that adding the mean rounds nothing away, however far it is from the origin.
    """
    mean, k = summary._origin + summary._offset, len(summary._root)
    sizes = jnp.sqrt(jnp.sum(abs2(frozen(summary._root)), 0))
    far = jnp.minimum(jnp.max(safe_divide(jnp.abs(frozen(mean)), sizes)), 1 / arrays.eps(sizes))
    c = 2 ** jnp.ceil(jnp.log2(jnp.maximum(far, 2 * k**0.5)))
    R = c * _live_root(summary._root, sizes)
    Z = mean + jnp.vstack([jnp.zeros_like(R[:1]), R, -R])
    weights = summary._total * jnp.concatenate([(1 - k / c**2)[None], jnp.full(2 * k, 0.5 / c**2)])
    d = k - int(np.prod(summary._targets))
    verdict = jnp.where(~is_bad(summary.status) & (summary._total == 0), Status.BAD_WEIGHTS, summary.status)
    return Z[:, :d], Z[:, d:].reshape(-1, *summary._targets), weights, verdict.astype(jnp.int32)


def _live_root(root: Inexact[Array, "k k"], sizes: Array) -> Inexact[Array, "k k"]:
    """R, with a first derivative that makes RᴴR change as the covariance does, even where R is singular."""
    R, sizes = frozen(root), jnp.where(sizes > 0, sizes, 1)
    U, sigma, Vh = linalg.svd(R / sizes)
    change = first_order("second derivatives in the data of a Summary", root) / sizes[:, None] / sizes
    sigma = jnp.where(sigma > arrays.eps(sigma) * sigma[0], sigma, 0)
    shares = safe_divide(sigma[:, None], sigma[:, None] ** 2 + sigma**2)
    turned = shares * matmul(Vh, matmul(change, adjoint(Vh)))
    return with_value(matmul(U, matmul(turned, Vh)) * sizes, R)
