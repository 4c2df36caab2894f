"""A linear model with more features than rows: the dual equations with K = AΩ⁻¹Aᴴ, A the centred design."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from .._base.arrays import eps
from .._base.derivatives import frozen, with_value
from .._base.status import Status, flag, worst
from .._model.data import Data
from .._model.fit import Solution
from .._model.model import MOST_FREE, Model
from .._numerics.linalg import adjoint, inner, matmul, safe_divide, safe_sqrt, times
from .._numerics.roots import column_sizes, graded_svd
from .dual import Dual, Sums
from .factor import Right, Spectral
from .system import System


class Wide(Dual):
    """The penalty is diagonal, and the features that it leaves free join the unpenalized block."""

    picks: Int[Array, " j"]  # The features that the block may hold,
    frame: Inexact[Array, "j k"]  # and their coefficients for each of its columns after the constant.

    null_matters: ClassVar[bool] = False

    @classmethod
    def of(cls, design: Any, data: Data, model: Model) -> Self:
        design, penalty = design.centred(), model.penalty
        A, k, picks = design.A, len(design.free), jnp.zeros(0, int)
        N, frame = jnp.ones((len(A), k), A.dtype), jnp.zeros((0, 0), A.dtype)
        omega = frame
        if penalty is not None:
            diagonal = penalty._times(jnp.ones(design.size, data.dtype))
            picks = jnp.argsort(frozen(diagonal) != 0)[:MOST_FREE]
            free = diagonal[picks] == 0
            B = frozen(jnp.sqrt(design.weights)[:, None] * A[:, picks] * free)
            frame = (
                graded_svd(B, column_sizes(B, frozen(design.centre[picks]) * free)).whitener * free[:, None]
            )
            N = jnp.hstack([N, matmul(A[:, picks], frame)])
            omega = matmul(adjoint(frame) * diagonal[picks], frame)
        padded = data.sample_weight is not None
        return cls(design, penalty, data.count, N, jnp.pad(omega, (k, 0)), padded, picks, frame)

    @property
    def _diagonal(self) -> Float[Array, " d"]:
        assert self.penalty is not None
        return self.penalty._times(jnp.ones(self.design.size, self.weights.dtype))

    @property
    def prior(self) -> Float[Array, " d"] | float:
        """Ω⁻¹ on the penalized features, and 0 on the free."""
        return 1.0 if self.penalty is None else safe_divide(1, self._diagonal)

    def matrix(self) -> Array:
        return matmul(self.design.A * self.prior, adjoint(self.design.A))

    def _coef(self, alpha: Array) -> Array:
        return self.prior * self.design.adjoint(alpha)

    def kernel_times(self, alpha: Array) -> Array:
        return self.design.apply(self._coef(alpha))

    def status(self) -> Int[Array, ""]:
        crowded = self.penalty is not None and jnp.sum(self._diagonal == 0) > MOST_FREE
        return worst(super().status(), flag(crowded, Status.TOO_MANY_FREE))

    def sums(self, Y: Array) -> Sums:
        (M, cancelled), mean = super().sums(Y), self.design.centre
        return Sums(M, cancelled + eps(cancelled) * inner(mean, self.prior * mean))

    def conformed(self, factor: Any) -> Any:
        return factor.replace(right=factor.right or Right(jnp.zeros_like(self.design.A), jnp.array(False)))

    def _with_block(self, w: Array, beta: Array, level: Array) -> Solution:
        k = len(self.design.free)
        if self.penalty is not None:
            w = w.at[..., self.picks].add(times(self.frame, beta[..., k:]))
        intercept = level + jnp.sum(beta[..., :k] - self.design.removed(w), -1)
        return Solution(w, intercept, safe_sqrt(self.squared_norm(w)))

    def solution(self, alpha: Array, beta: Array, level: Array) -> Solution:
        return self._with_block(self._coef(alpha), beta, level)

    fitted = System.fitted

    def _from_modes(self, factor: Any, Y: Array, level: Array, gains: Array) -> Solution:
        """Aᴴα cancels when columns differ widely in size. The right singular vectors do not."""
        z, right = gains * factor.analyse(self._reduced(Y)), getattr(factor, "right", None)
        by_alpha = lambda: self._coef(self.root * factor.synthesize(z))  # noqa: E731
        w = by_alpha() if right is None else lax.cond(right.known, lambda: matmul(z, right.rows), by_alpha)
        regress = adjoint(self.N) * self.weights
        return self._with_block(w, times(regress, Y) - times(matmul(regress, self.design.A), w), level)

    def _ridge(self, factor: Any, Y: Array, level: Array, lam: Array) -> tuple[Solution, Array]:
        solution, status = super()._ridge(factor, Y, level, lam)
        value = frozen(self)._from_modes(factor, *frozen((Y, level, factor.resolvent(lam))))
        return with_value(solution, value.replace(minimum=solution.minimum)), status

    def filtered(self, factor: Spectral, Y: Array, gains: Array) -> Solution:
        return self._from_modes(factor, *self.centre(Y), gains)

    def at(self, rows: Inexact[Array, "a d"]) -> Inexact[Array, "a k"]:
        ones = jnp.ones((len(rows), len(self.design.free)), rows.dtype)
        return jnp.hstack([ones, matmul(self.design.at(rows)[:, self.picks], self.frame)])

    def _right(self, factor: Spectral) -> Inexact[Array, "n d"]:
        """The rows σₖvₖᵀ."""
        rows = self._coef(self.root * factor.basis.T)
        return rows if factor.right is None else jnp.where(factor.right.known, factor.right.rows, rows)

    def _left_at(self, factor: Spectral, rows: Array) -> Array:
        block = matmul(adjoint(self.N) * self.weights, self.design.A)
        return matmul(self.design.at(rows) - matmul(self.at(rows), block), self._right(factor).T)

    def eigenvectors(self, factor: Spectral) -> Array:
        return self._right(factor).T * safe_divide(1, safe_sqrt(factor.mu))
