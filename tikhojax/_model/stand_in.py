"""A summary as an ordinary problem: a few weighted rows that have the data's mean and covariance."""

import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int

from .._base import arrays
from .._base.derivatives import first_order, frozen, with_value
from .._base.jit import compiled
from .._base.status import Status, is_bad
from .._numerics import linalg
from .._numerics.linalg import abs2, adjoint, matmul, safe_divide
from ..features import FeatureMap, _Expansion
from .problem import Problem, prepare
from .summary import Summary


class Summarized(Problem):
    """X holds the stand-in rows, which have been through the feature map already."""

    rows: Any = None
    verdict: Any = None
    mapping: FeatureMap | None = None
    columns: int = eqx.field(static=True, default=0)

    summarized: ClassVar[bool] = True

    def require_rows(self, what: str) -> None:
        raise ValueError(
            f"{what} cannot be combined with a Summary as `X`: it needs the rows, and a Summary keeps only "
            "their mean and covariance. That serves the squared loss, with GCV, Evidence or Holdout."
        )

    @property
    def count(self) -> Array:
        return self.rows

    @property
    def inputs(self) -> tuple[FeatureMap | None, int]:
        return self.mapping, self.columns

    def cleaned(self) -> Problem:
        self = arrays.cast(self, self.dtype)
        return self.replace(mapping=self.mapping._ready()) if isinstance(self.mapping, _Expansion) else self

    def status(self, *data: Array) -> Int[Array, ""]:
        return jnp.where(self.verdict == Status.OK, super().status(*data), self.verdict)


def stand_in(summary: Summary, y: Any, **options: Any) -> tuple[Problem, Inexact[Array, "n *t"]]:
    """The problem and the targets of a call that was given a summary."""
    if y is not None:
        raise ValueError("With a Summary as `X`, `y` must be None: the summary holds the targets.")
    for name in ("sample_weight", "features"):
        if options.pop(name, None) is not None:
            raise ValueError(f"`{name}` cannot be combined with a Summary as `X`: give it to `summarize`.")
    if options.pop("kernel", None) is not None:
        raise ValueError(
            "`kernel` cannot be combined with a Summary as `X`. Give `summarize` "
            "features=tj.features.Nystrom(kernel, centers) instead."
        )
    if options.get("method") == "cg":
        raise ValueError(
            "`method='cg'` cannot be combined with a Summary as `X`, which is small enough to factor."
        )
    if summary._penalty is not None:
        if options.get("penalty") is not None:
            raise ValueError("`penalty` was given to `summarize` already, and cannot be given again.")
        options["penalty"] = summary._penalty
    if summary._intercept:
        options["intercept"] = True

    X, y, weights, verdict = _rows(summary._single())
    problem = prepare(X, y, sample_weight=weights, **options)
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
    known: dict[str, Any] = dict(
        rows=frozen(summary.count), verdict=verdict, mapping=summary._features, columns=summary._columns
    )
    return Summarized(**fields, **known), y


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
