"""A model through its n × n equations, in u = residual/λ and the unpenalized coefficients β:

    K q u + λu + Nβ = y,        Nᴴ q u − ωβ = 0,        α = q u.

Here q is the weights, and ω is zero but carries the derivative in a penalty of zero. A row of weight
zero keeps its residual in u, so that λ = 0 is no special case: there λ is 1 and q is the weight over λ.
"""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int

from .._base.arrays import eps
from .._base.derivatives import frozen, with_value
from .._model.fit import Solution
from .._numerics import blocks, linalg
from .._numerics.linalg import (
    abs2,
    adjoint,
    adjoint_times,
    inner,
    inverse,
    log_det,
    matmul,
    safe_divide,
    safe_sqrt,
    times,
)
from ..filters import Filter, Tikhonov
from . import matrix_function as perturbation
from .diagnostics import Modes, View, nudged
from .factor import ACTIVE, NULL, Factors
from .system import Form


class Gram(NamedTuple):
    """M = √P K √P with the unpenalized block projected out, and the size of what that removed."""

    M: Inexact[Array, "n n"]
    hidden: Float[Array, ""]


class Dual(Form):
    N: Inexact[Array, "n k"]  # The unpenalized block, with NᴴPN = I but for columns that are zero.
    omega: Inexact[Array, "k k"]
    padded: bool = eqx.field(static=True)  # Whether there can be rows of weight zero.
    intercept: bool = eqx.field(static=True)

    @abc.abstractmethod
    def matrix(self) -> Inexact[Array, "n n"]:
        """K."""

    @abc.abstractmethod
    def _times(self, alpha: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        """Kα."""

    @abc.abstractmethod
    def _solution(self, alpha: Array, beta: Array, offset: Array) -> Solution: ...

    def _polished(self, factors: Factors, Y: Array, gains: Array, offset: Array) -> Solution | None:
        """The solution by a more accurate formula than through α, if there is one."""
        return None

    @property
    def _root(self) -> Float[Array, " n"]:
        return safe_sqrt(self.weights)

    @property
    def _Q(self) -> Inexact[Array, "n k"]:
        return self._root[:, None] * self.N

    def _centre(self, Y: Array) -> tuple[Array, Array]:
        """Y less a frozen constant, which the intercept takes up. It spares the digits of a large offset."""
        offset = blocks.weighted_mean(Y.T, self.weights) if self.intercept else jnp.zeros(len(Y), Y.dtype)
        return Y - frozen(offset)[:, None], frozen(offset)

    def _project(self, v: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        """√P v, less its part in the unpenalized block."""
        v = self._root * v
        return v - times(self._Q, adjoint_times(self._Q, v))

    def _gram(self, Y: Array | None) -> Gram:
        Q, root, K = self._Q, self._root, self.matrix()
        MQ = root[:, None] * matmul(K, root[:, None] * Q)
        inside = matmul(adjoint(Q), MQ)
        half = MQ - matmul(Q, inside) / 2
        return Gram(
            root[:, None] * K * root - linalg.outer_sum(half, Q) - linalg.outer_sum(Q, half),
            jnp.abs(jnp.trace(inside)),
        )

    def _shifted(self, M: Array, by: Array, lam: Array | float = 0.0) -> Inexact[Array, "n n"]:
        """M + λI, with the absent modes moved from 0 to `by`."""
        return linalg.add_diagonal(M + by * linalg.outer_sum(self._Q, self._Q), lam + by * ~self.live)

    def _by_cholesky(self, gram: Gram, lam: Array) -> tuple[Factors, Array]:
        n = len(gram.M)
        top = linalg.top_eigenvalue(lambda v: times(gram.M, v), linalg.probes(n, gram.M.dtype)) + gram.hidden
        factors = Factors.from_cholesky(linalg.cholesky(self._shifted(gram.M, top, lam)), top)
        condition = (top + lam) * factors.inverse_norm(jnp.ones_like(self.weights))
        return factors.checked(condition), condition

    def _by_eigh(self, gram: Gram, *, cut: bool) -> Factors:
        # Centring leaves the absent modes at 0, where they would mix with small eigenvalues. Below
        # the whole spectrum they cannot.
        largest = jnp.max(jnp.abs(gram.M))
        size = largest * jnp.sqrt(jnp.sum(abs2(gram.M * safe_divide(1, largest))))
        below = -1.1 * jnp.where(size + gram.hidden > 0, size + gram.hidden / 8, 1)
        absent = jnp.sum(~self.live) + self._block_rank
        return Factors.from_matrix(self._shifted(gram.M, below), gram.hidden, absent, cut=cut)

    @property
    def _block_rank(self) -> Int[Array, ""]:
        return jnp.sum(jnp.any(self.N != 0, 0))

    def _scalings(self, lam: Array) -> tuple[Array, Array]:
        """q, and the λ of each row."""
        if not self.padded:
            return self.weights, lam
        return self.weights * jnp.where(self.live, 1, safe_divide(1, lam)), jnp.where(self.live, lam, 1)

    def _split(self, x: Array) -> tuple[Array, Array]:
        return x[..., : len(self.N)], x[..., len(self.N) :]

    def _source(self, Y: Array) -> Array:
        return jnp.concatenate([Y, jnp.zeros((*Y.shape[:-1], self.N.shape[1]), Y.dtype)], -1)

    def _operator(self, lam: Array, x: Array) -> Array:
        (u, beta), (q, lams) = self._split(x), self._scalings(lam)
        first = self._times(q * u) + lams * u + times(self.N, beta)
        return jnp.concatenate([first, adjoint_times(self.N, q * u) - times(self.omega, beta)], -1)

    def _equations(self, Y: Array, lam: Array, x: Array) -> Array:
        return self._source(Y) - self._operator(lam, x)

    def _metric(self, x: Array) -> Array:
        return self._source(self.live * self._split(x)[0])

    @property
    def _KN(self) -> Inexact[Array, "n k"]:
        return self._times(self.weights * self.N.T).T

    def _eliminate(
        self, factors: Factors, gains: Array, lam: Array | float, a: Array, c: Array
    ) -> tuple[Array, Array]:
        """(α, β) for the right-hand side (a, c), by block elimination."""
        z = gains * factors.analyse(self._project(a - times(self._KN, c)))
        alpha = self._root * factors.synthesize(z) + self.weights * times(self.N, c)
        return alpha, adjoint_times(self.N, self.weights * a) - adjoint_times(self._KN, alpha) - lam * c

    def _solve(self, factors: Factors, lam: Array, v: Array, *, adjoint: bool) -> Array:
        (a, c), gains, unweight = self._split(v), factors.resolvent(lam), safe_divide(1, self.weights)
        if adjoint:
            idle = jnp.where(self.live, 0, a)
            a, c = (
                (a * unweight - self._times(idle), c - adjoint_times(self.N, idle))
                if self.padded
                else (a * unweight, c)
            )
            alpha, beta = self._eliminate(factors, gains, lam, a, c)
            return jnp.concatenate([alpha + idle, beta], -1)
        alpha, beta = self._eliminate(factors, gains, lam, a, c)
        u = alpha * unweight
        if self.padded:
            u = jnp.where(self.live, u, a - self._times(alpha) - times(self.N, beta))
        return jnp.concatenate([u, beta], -1)

    def _onto_null(self, factors: Factors, v: Array) -> Array:
        a, c = self._split(v)
        alpha = self._root * factors.onto_null(self._project(a - times(self._KN, c)))
        return jnp.concatenate([safe_divide(alpha, self.weights), -adjoint_times(self._KN, alpha)], -1)

    def _unfitted(self, factors: Factors, Y: Array) -> Array:
        return self._onto_null(factors, self._source(Y))

    def ridge(self, factors: Factors, Y: Array, lam: Array) -> Solution:
        Y, offset = self._centre(Y)
        still = frozen(self)
        x = still._solve(factors, frozen(lam), frozen(self._source(Y)), adjoint=False)
        u, beta = self._split(self._as_solution(factors, Y, lam, x))
        alpha = self._scalings(lam)[0] * u
        solution = self._solution(alpha, beta, offset)
        if polished := still._polished(factors, frozen(Y), factors.resolvent(frozen(lam)), offset):
            solution = with_value(solution, polished)
        return solution.replace(misfit=inner(alpha, Y))

    def filtered(self, factors: Factors, Y: Array, gains: Array) -> Solution:
        Y, offset = self._centre(Y)
        c = self._split(self._source(Y))[1]
        return self._polished(factors, Y, gains, offset) or self._solution(
            *self._eliminate(factors, gains, 0.0, Y, c), offset
        )

    def modes(self, factors: Factors, Y: Array) -> Modes:
        U, null = factors.basis, factors.kind == NULL
        c = adjoint_times(U, self._project(self._centre(Y)[0]))
        slack = jnp.sum(abs2(U) * null, 1)
        return Modes(
            factors, self.weights, U, c, times(U, null * c), slack, jnp.array(True), self._block_rank
        )

    def twin(self, factors: Factors, Y: Array) -> Callable[[Filter], View]:
        (Y, offset), K = self._centre(Y), self.matrix()
        return lambda filter: (
            self._ridge_view(factors, K, Y, offset, nudged(factors, filter.lam, factors.count(NULL) > 0))
            if isinstance(filter, Tikhonov)
            else self._filter_view(factors, K, Y, offset, filter)
        )

    def _view(
        self,
        K: Array,
        residual: Array,
        inflated: Array,
        dof: Array,
        leverage: Array,
        alpha: Array,
        solution: Solution,
        **more: Any,
    ) -> View:
        return View(
            residual,
            inflated,
            dof,
            leverage,
            alpha,
            lambda a: inner(a, times(K, a)),
            solution=solution,
            **more,
        )

    def _ridge_view(self, factors: Factors, K: Array, Y: Array, offset: Array, lam: Array) -> View:
        (n, k), (q, lams), count = self.N.shape, self._scalings(lam), jnp.sum(self.live)
        B = jnp.block([[linalg.add_diagonal(K * q, lams), self.N], [adjoint(self.N) * q, -self.omega]])
        known = frozen(self)._solve(factors, frozen(lam), jnp.eye(n + k, dtype=B.dtype), adjoint=False).T
        T = inverse(B, known)
        u, beta = self._split(times(T, self._source(Y)))
        diagonal = jnp.diagonal(T)[:n].real
        trace = jnp.sum(self.live * diagonal)
        log_volume = (count - self._block_rank) * jnp.log(inner(q * u, Y)) + log_det(B, known)
        return self._view(
            K,
            lams * u,
            u * count / trace,
            count - lam * trace,
            1 - lams * diagonal,
            q * u,
            self._solution(q * u, beta, offset),
            left_out=u / diagonal,
            log_volume=log_volume - log_det(self._block_gram, self._block_identity),
        )

    @property
    def _block_gram(self) -> Inexact[Array, "k k"]:
        return matmul(adjoint(self.N) * self.weights, self.N)

    @property
    def _block_identity(self) -> Inexact[Array, "k k"]:
        return jnp.diag(jnp.any(self.N != 0, 0)).astype(self.N.dtype)

    def _regress(self, v: Inexact[Array, "*b n"]) -> Inexact[Array, "*b k"]:
        """The least-squares coefficients of v on the unpenalized block."""
        return times(inverse(self._block_gram, self._block_identity), adjoint_times(self.N, self.weights * v))

    def _rotated(self, factors: Factors, K: Array) -> tuple[Callable[[Array], Array], Array, Array]:
        """The map that removes the unpenalized block, K after it on both sides, and the change of M."""
        remove = lambda v: v - times(self.N, self._regress(v))  # noqa: E731
        K = remove(adjoint(remove(jnp.conj(K)))).T
        basis = self._root[:, None] * factors.basis
        return remove, K, perturbation.change(matmul(adjoint(basis), matmul(K, basis)))

    def _filter_view(self, factors: Factors, K: Array, Y: Array, offset: Array, filter: Filter) -> View:
        remove, centred, dM = self._rotated(factors, K)
        H, penalized = perturbation.response(factors, filter, dM)
        basis, Y_left = self._root[:, None] * factors.basis, remove(Y)
        c = adjoint_times(basis, Y_left)
        alpha = times(basis, times(H, c))
        if self.padded:
            alpha += self._waking(factors, filter, *frozen((centred, basis)), Y_left, c)
        unexplained = Y - times(K, alpha)
        residual, dof = remove(unexplained), self._block_rank + penalized
        solution = self._solution(alpha, self._regress(unexplained), offset)
        block = matmul(self.N, inverse(self._block_gram, self._block_identity))
        leverage = self.weights * inner(self.N, block) + inner(basis, matmul(centred, matmul(basis, H)))
        return self._view(
            K, residual, residual / (1 - dof / jnp.sum(self.live)), dof, leverage, alpha, solution
        )

    def _waking(self, factors: Factors, filter: Filter, K: Array, basis: Array, Y: Array, c: Array) -> Array:
        """The change of α = g(PK)Py as a weight rises from zero, which the symmetric form √P K √P misses."""
        rise = perturbation.change(jnp.where(self.live, 0, self.weights))
        gain = filter._at_top(factors.mu[0])._gain
        mu = jnp.maximum(factors.mu, 0)
        at_zero = gain(jnp.append(mu, 0))[-1]
        # With g(μ) = g(0) + μh(μ). Eigenvalues near 0 are held off it, where h would be all rounding.
        nodes = jnp.maximum(mu, eps(mu) ** (1 / 3) * jnp.minimum(safe_divide(1, at_zero), factors.top))
        h = lambda mu: safe_divide(gain(mu) - at_zero, mu)  # noqa: E731
        Z = matmul(K, basis) * (factors.kind == ACTIVE)
        F = perturbation.divided_differences(h, nodes) * matmul(adjoint(Z) * rise, Z)
        inside = h(nodes) * adjoint_times(Z, rise * Y) + times(F, c)
        return rise * (at_zero * Y + times(Z, h(nodes) * c)) + times(basis, inside)

    def live_eigenvalues(self, factors: Factors) -> Array:
        _, K, dM = self._rotated(factors, self.matrix())
        if self.padded:
            Z = frozen(matmul(K, self._root[:, None] * factors.basis))
            rise = perturbation.change(jnp.where(self.live, 0, self.weights))
            dM = linalg.add_diagonal(dM, safe_divide(matmul(rise, abs2(Z)), factors.mu))
        return perturbation.eigenvalues(factors, dM)

    def free_count(self, factors: Factors) -> Int[Array, ""]:
        return self._block_rank
