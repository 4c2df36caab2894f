"""The smoothing spline: a `Wide` system whose answer is told as the kernel's α."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._model import spline
from .._model.data import Data
from .._model.design import Design
from .._model.fit import Predictor, Solution
from .._model.model import Model
from .._numerics.linalg import inner, matmul, safe_sqrt
from .dual import Dual
from .factor import Factor
from .wide import Wide


class Spline(Wide):
    knots: Float[Array, " n"]

    @classmethod
    def of(cls, design: Design, data: Data, model: Model) -> Self:
        fields = vars(Dual.of(design, data, model))
        return cls(
            **fields, picks=jnp.zeros(0, int), frame=jnp.zeros((0, 0), data.dtype), knots=spline.knots(data)
        )

    def _finished(self, w: Array, alpha: Array, beta: Array, level: Array) -> Solution:
        """`intercept` and `slope` go with the kernel's form, whose line is the mean of the two outer ones."""
        (at_first, slope), first, last = self.design.free.line(beta), self.knots[0], self.knots[-1]
        at_first += level
        assert slope is not None
        rise = matmul(w, spline.features(self.knots, last[None, None])[0])
        bend = matmul(w[..., : len(self.knots) - 1], jnp.sqrt(jnp.diff(self.knots)))
        line = at_first - slope * first + (rise - bend * last) / 2, safe_sqrt(inner(w, w)), slope + bend / 2
        return Solution(alpha, *line, spline=jnp.concatenate([w, at_first[..., None], slope[..., None]], -1))

    def fitted(self, solution: Solution) -> Array:
        if solution.spline is None:  # A caller's α, for which the line is of no account.
            return self.kernel_times(solution.coef)
        w, at_first, slope = jnp.split(solution.spline, [-2, -1], -1)
        return self.design.apply(w) + at_first + slope * self.design.free.abscissae

    def uncertainty(self, factor: Factor, lam: Array, predictor: Predictor, X: Array) -> tuple[Array, Array]:
        error, passed = self._by_solves(
            factor, lam, spline.features(self.knots, X), self.design.free.at(X - self.knots[0])
        )
        return error + spline.remainder(self.knots, X), passed

    eigenvectors = Dual.eigenvectors
