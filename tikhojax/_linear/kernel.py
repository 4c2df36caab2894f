"""A kernel model: the dual equations with K given."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int

from .._base.arrays import all_finite, eps
from .._base.derivatives import frozen
from .._base.status import Status, flag
from .._model.fit import Solution
from .._model.problem import Method, Problem
from .._numerics import blocks
from .._numerics.linalg import inner, matmul, safe_divide, safe_sqrt, times
from ..filters import Filter
from .dual import Dual, Gram
from .factor import NOISE, Factors


class KernelDual(Dual):
    K: Inexact[Array, "n n"]
    line: Float[Array, " 2"] | None  # A spline's free line is (x − line[0])·line[1].

    @staticmethod
    def of(problem: Problem) -> "KernelDual":
        assert problem.kernel is not None
        K, weights, line = problem.kernel_matrix(), problem.weights, None
        if problem.kernel._leaves_lines_free():
            x, p = frozen((problem.X, weights))
            centre = blocks.weighted_mean(x, p)[0]
            line = jnp.stack([centre, safe_divide(1, jnp.sqrt(matmul(p, (x[:, 0] - centre) ** 2)))])
        N = _block(problem.X, problem.intercept, line).astype(K.dtype)
        omega = jnp.zeros((N.shape[1],) * 2, K.dtype)
        return KernelDual(weights, N, omega, problem.sample_weight is not None, problem.intercept, K, line)

    def block_at(self, X: Inexact[Array, "a d"]) -> Inexact[Array, "a k"]:
        """The unpenalized functions at new points."""
        return _block(X, self.intercept, self.line)

    def matrix(self) -> Array:
        return self.K

    def _times(self, alpha: Array) -> Array:
        return times(self.K, alpha)

    def _cholesky_limit(self) -> float:
        # K is the data, so no route is more accurate. Only near the level of rounding must the
        # spectrum decide whether λ is resolved.
        return 1 / (8 * NOISE * eps(self.weights))

    def _by_spectrum(self, gram: Gram, filter: Filter, method: Method, rows: bool) -> Factors:
        return self._by_eigh(gram, cut=True)

    def _solution(self, alpha: Array, beta: Array, offset: Array) -> Solution:
        intercept, slope = offset + jnp.sum(beta[..., :1], -1), None
        if self.line is not None:
            slope = beta[..., 1] * self.line[1]
            intercept -= slope * self.line[0]
        return Solution(alpha, intercept, safe_sqrt(self.squared_norm(alpha)), slope)

    def eigenvectors(self, factors: Factors) -> Array:
        return factors.basis

    def squared_norm(self, coef: Array) -> Float[Array, "*b"]:
        return inner(coef, self._times(coef))

    def status(self) -> Int[Array, ""]:
        return flag(~all_finite(self.K), Status.BAD_DATA)


def _block(X: Array, intercept: bool, line: Array | None) -> Array:
    ones = jnp.ones((len(X), int(intercept)), X.dtype)
    return ones if line is None else jnp.hstack([ones, (X - line[0]) * line[1]])
