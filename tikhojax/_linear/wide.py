"""A linear model with more features than rows: the dual equations with K = AΩ⁻¹Aᴴ, A the centred X."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from .._base.arrays import eps
from .._base.batching import anywhere
from .._base.derivatives import frozen
from .._base.status import Status, flag, worst
from .._model.fit import Solution
from .._model.problem import MOST_FREE, Method, Problem, range_status
from .._numerics import blocks, linalg
from .._numerics.graded import column_sizes, complete, graded_svd
from .._numerics.linalg import abs2, adjoint, adjoint_times, inner, matmul, safe_divide, safe_sqrt, times
from ..filters import Filter
from ..penalties import _Weighted
from .dual import Dual, Gram
from .factor import NOISE, Factors
from .system import gram_limit


class Wide(Dual):
    """The factors' `extra` is (whether the SVD made them, and if so the rows σₖvₖᵀ)."""

    A: Inexact[Array, "n d"]
    mean: Inexact[Array, " d"]
    penalty: Float[Array, " d"] | None
    picks: Int[Array, " j"]  # The features that the unpenalized block may hold,
    frame: Inexact[Array, "j k"]  # and their coefficients for each of its columns after the constant.

    @staticmethod
    def of(problem: Problem) -> "Wide":
        X, weights, k = problem.design(), problem.weights, int(problem.intercept)
        mean = blocks.weighted_mean(X, weights) if k else jnp.zeros(X.shape[1], X.dtype)
        A = X - mean if k else X
        penalty, picks = None, jnp.zeros(0, int)
        frame = omega = jnp.zeros((0, 0), X.dtype)
        if isinstance(problem.penalty, _Weighted):
            penalty = problem.penalty._diagonal()
            picks = jnp.argsort(frozen(penalty) != 0)[:MOST_FREE]
            free = penalty[picks] == 0
            B = frozen(jnp.sqrt(weights)[:, None] * A[:, picks] * free)
            frame = graded_svd(B, column_sizes(B, frozen(mean[picks]) * free)).whitener * free[:, None]
            omega = matmul(adjoint(frame) * penalty[picks], frame)
        N = jnp.hstack([jnp.ones((len(X), k), X.dtype), matmul(A[:, picks], frame)])
        padded = problem.sample_weight is not None
        return Wide(
            weights, N, jnp.pad(omega, (k, 0)), padded, problem.intercept, A, mean, penalty, picks, frame
        )

    @property
    def prior(self) -> Float[Array, " d"] | float:
        """Ω⁻¹ on the penalized features, and 0 on the free."""
        return 1.0 if self.penalty is None else safe_divide(1, self.penalty)

    def block_at(self, A: Inexact[Array, "a d"]) -> Inexact[Array, "a k"]:
        """The unpenalized functions at new, centred points."""
        return jnp.hstack(
            [jnp.ones((len(A), int(self.intercept)), A.dtype), matmul(A[:, self.picks], self.frame)]
        )

    def matrix(self) -> Array:
        return matmul(self.A * self.prior, adjoint(self.A))

    def _times(self, alpha: Array) -> Array:
        return times(self.A, self.prior * adjoint_times(self.A, alpha))

    def _gram(self, Y: Array | None) -> Gram:
        M, hidden = super()._gram(Y)
        return Gram(M, hidden + eps(hidden) * inner(self.mean, self.prior * self.mean))

    def _without_svd(self, factors: Factors) -> Factors:
        return factors.replace(extra=(jnp.array(False), jnp.zeros_like(self.A)))

    def _by_cholesky(self, gram: Gram, lam: Array) -> tuple[Factors, Array]:
        factors, condition = super()._by_cholesky(gram, lam)
        return self._without_svd(factors), condition

    def _by_spectrum(self, gram: Gram, filter: Filter, method: Method, rows: bool) -> Factors:
        if method == "svd":
            return self._by_svd()
        factors = self._by_eigh(gram, cut=method == "gram")
        if method == "gram":
            return self._without_svd(factors)
        condition = factors.floor / (NOISE * eps(factors.mu)) * factors.amplification(filter)
        unsafe = anywhere(condition > gram_limit(factors.mu))
        return lax.cond(unsafe, lambda: self._by_svd(), lambda: self._without_svd(factors))

    def _by_svd(self) -> Factors:
        Q, scale = self._Q, jnp.sqrt(jnp.asarray(self.prior, self.weights.dtype))
        B = self._root[:, None] * self.A * scale
        svd = graded_svd(B - linalg.outer_sum(Q, matmul(adjoint(B), Q)), column_sizes(B, self.mean * scale))
        absent = self._shifted(jnp.zeros((len(B),) * 2, B.dtype), jnp.ones((), scale.dtype))
        factors = svd.factors(*complete(svd.U, svd.kept, absent))
        return factors.replace(extra=(jnp.array(True), (svd.V * svd.sigma).T * scale))

    def _with_block(self, w: Array, beta: Array, offset: Array) -> Solution:
        k = int(self.intercept)
        w = w.at[..., self.picks].add(times(self.frame, beta[..., k:]))
        intercept = offset + jnp.sum(beta[..., :k], -1) - matmul(w, self.mean)
        return Solution(w, intercept, safe_sqrt(self.squared_norm(w)))

    def _solution(self, alpha: Array, beta: Array, offset: Array) -> Solution:
        return self._with_block(self.prior * adjoint_times(self.A, alpha), beta, offset)

    def _polished(self, factors: Factors, Y: Array, gains: Array, offset: Array) -> Solution:
        # Aᴴα cancels when columns differ widely in size; the right singular vectors do not.
        by_svd, right = factors.extra
        z = gains * factors.analyse(self._project(Y))
        w = lax.cond(
            by_svd,
            lambda: matmul(z, right),
            lambda: self.prior * adjoint_times(self.A, self._root * factors.synthesize(z)),
        )
        regress = adjoint(self.N) * self.weights
        return self._with_block(w, times(regress, Y) - times(matmul(regress, self.A), w), offset)

    def right(self, factors: Factors) -> Inexact[Array, "n d"]:
        """The rows σₖvₖᵀ."""
        by_svd, right = factors.extra
        return jnp.where(by_svd, right, self.prior * adjoint_times(self.A, self._root * factors.basis.T))

    def eigenvectors(self, factors: Factors) -> Array:
        return self.right(factors).T * safe_divide(1, safe_sqrt(factors.mu))

    def squared_norm(self, coef: Array) -> Float[Array, "*b"]:
        return jnp.sum(abs2(coef) * (1 if self.penalty is None else self.penalty), -1)

    def status(self) -> Int[Array, ""]:
        crowded = self.penalty is not None and jnp.sum(self.penalty == 0) > MOST_FREE
        return worst(range_status(self.A + self.mean), flag(crowded, Status.TOO_MANY_FREE))
