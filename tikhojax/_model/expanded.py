"""A problem whose features approximate a kernel, and may be too many to hold for all rows at once."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int

from .._base import arrays, limit
from .._base.derivatives import frozen
from .._base.status import Status, flag, worst
from .._numerics import blocks
from ..features import Nystrom, _Expansion
from .problem import Problem, _ordinary

T = TypeVar("T")

_FEW = 2048  # Up to this many rows, the features are simply computed.


class Expanded(Problem):
    features: _Expansion  # pyright: ignore[reportIncompatibleVariableOverride, reportGeneralTypeIssues]

    @property
    def width(self) -> int:
        return self.features._shape[0]

    @property
    def streams(self) -> bool:
        """Whether the squared loss is fitted in blocks of rows."""
        return len(self.X) > max(_FEW, self.width)

    def _each(self, function: Callable[[Array], T]) -> T:
        return blocks.each(function, self.X, size=blocks.rows_for(self.width))

    def cleaned(self) -> Problem:
        self = arrays.cast(self, self.dtype)
        X, features = self.X, self.features._ready()
        if self.sample_weight is not None:
            columns = frozen(features)._columns
            usable = frozen(self)._each(
                lambda X: jnp.all(_ordinary(X), 1) & jnp.all(_ordinary(columns(X)), 1)
            )
            junk = (self.sample_weight == 0) & ~usable
            X = jnp.where(junk[:, None], blocks.heaviest(X, self.sample_weight), X)
        return self.replace(X=X, features=features)

    def apply(self, w: Inexact[Array, "*b m"]) -> Inexact[Array, "*b n"]:
        values = self.features._times(w)
        return jnp.moveaxis(self._each(lambda X: jnp.moveaxis(values(X), -1, 0)), 0, -1)

    def beyond_prior(self, Y: Inexact[Array, "t n"]) -> Inexact[Array, "t n"]:
        return Y if self.prior_mean is None else Y - self.apply(self.prior_mean)

    def status(self, *data: Array) -> Int[Array, ""]:
        valid, finite = self.features._validity()
        # A bad parameter spoils the features, so it has to be named first.
        status = jnp.where(valid, super().status(*data), np.int32(Status.BAD_PARAMETER))
        return worst(status, flag(~(finite & arrays.all_finite(self.X)), Status.BAD_DATA))


def expanded(problem: Problem) -> Problem:
    """`problem`, as an `Expanded` one if its feature map is of that kind."""
    if not isinstance(problem.features, _Expansion):
        return problem
    problem.features._check(problem.X)
    if isinstance(problem.features, Nystrom):  # It factors the kernel matrix of its centres.
        limit.check(
            problem.features._shape[0],
            problem.X.dtype,
            problem.gigabytes,
            "Use fewer centres.",
            factored=True,
        )
    return Expanded(**{field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)})
