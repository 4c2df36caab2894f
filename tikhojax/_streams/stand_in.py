"""A summary as an ordinary problem: a few weighted rows that have the data's mean and covariance."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from .._backend import factorizations
from .._backend.linalg import abs2, adjoint, matmul, safe_divide
from .._backend.precision import in_float64, is_single
from .._base import arrays
from .._base.arrays import where
from .._base.status import Status, is_bad
from .._jax.derivatives import first_order, frozen, with_value
from .._jax.jit import compiled
from .._model.checks import Options, prepare
from .._model.data import Data, Summarized
from .._model.model import Model
from .summary import Summary
from .tabulated import Standing


def stand_in(summary: Summary, y: Any, options: Options, fit_only: bool) -> tuple[Data, Model]:
    """The data and the model of a call that was given a summary. See `gather` for `fit_only`."""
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

    intercept = summary._intercept or arrays.as_flag(options.intercept, "intercept")
    lean = (
        fit_only
        and options.method == "auto"
        and getattr(options.penalty, "_separable", options.penalty is None)
    )
    X, y, weights, summarized = _standing_in(summary._single(), intercept, lean)
    data, model = prepare(X, y, options._replace(intercept=intercept, sample_weight=weights))
    return data.replace(y=y, summarized=summarized, names=summary._names), model


@compiled("intercept", "lean")
def _standing_in(
    summary: Summary, intercept: bool, lean: bool
) -> tuple[Array, Array, Array | None, Summarized]:
    """X, y and their weights. If `lean`, they are the points of a `Tabulated` design."""
    k, count, empty = len(summary._moments.like), summary.count, summary._moments.total == 0
    d, total, status = k - math.prod(summary._targets), summary._moments.total, summary.status
    blank = None
    if summary._began_empty:
        blank, count = empty | (count <= intercept), where(empty, 0, count).clip(1 + intercept)
        total = where(empty, 1, total)
    else:
        status = where(~is_bad(status) & empty, np.int32(Status.BAD_WEIGHTS), status)
    standing = Standing(summary._moments, blank, d)
    if lean:
        unit = frozen(summary._moments.unit)
        Z, weights = where(np.eye(k + 1, k, -1, bool), unit, 0).astype(summary._moments.like.dtype), None
    else:
        Z, weights = in_float64(_rows, standing) if is_single(total) else _rows(standing)
    features = None if summary._features is None else arrays.cast(summary._features, total.dtype)._ready()
    effective = summary.count * safe_divide(summary.count, summary.count - summary._faded)
    effective = where(summary._faded > 0, jnp.maximum(effective, count), 0)
    summarized = Summarized(
        count, status, features, summary._columns, total, standing if lean else None, effective
    )
    return Z[:, :d], Z[:, d:].reshape(-1, *summary._targets), weights, summarized


def _rows(standing: Standing) -> tuple[Inexact[Array, "n k"], Float[Array, " n"]]:
    """The mean, and the mean ± c times each row of R at weight 1/(2c²).

    c is so large that adding the mean rounds nothing away, however far it is from the origin.
    """
    (total, mean, covariance), root = standing.whole(), standing.square_root()
    k, sizes = len(root), jnp.sqrt(jnp.sum(abs2(root), 0))
    far = jnp.minimum(jnp.max(safe_divide(jnp.abs(frozen(mean)), sizes)), 1 / standing.given_eps)
    c = 2 ** jnp.ceil(jnp.log2(jnp.maximum(far, 2 * k**0.5)))
    R = c * _live_root(covariance, root, sizes, standing.given_eps)
    Z = mean + jnp.vstack([jnp.zeros_like(R[:1]), R, -R])
    return Z, total * jnp.concatenate([(1 - k / c**2)[None], jnp.full(2 * k, 0.5 / c**2)])


def _live_root(
    covariance: Inexact[Array, "k k"], R: Inexact[Array, "m k"], sizes: Array, eps: float
) -> Inexact[Array, "m k"]:
    """R, with a first derivative that makes RᴴR change as the covariance does, even where R is singular."""
    sizes = where(sizes > 0, sizes, 1)
    U, sigma, Vh = factorizations.svd(R / sizes)
    change = first_order("second derivatives in the data of a Summary", covariance) / sizes[:, None] / sizes
    sigma = where(sigma > eps * sigma[0], sigma, 0)
    shares = safe_divide(sigma[:, None], sigma[:, None] ** 2 + sigma**2)
    turned = shares * matmul(Vh, matmul(change, adjoint(Vh)))
    return with_value(matmul(U, matmul(turned, Vh)) * sizes, R)
