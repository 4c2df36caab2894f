"""A model through its n × n equations, in u = residual/λ and the unpenalized coefficients β:

    K q u + λu + Nβ = y,        Nᴴ q u − ωβ = 0,        α = q u.

Here q is the weights, and ω is zero but carries the derivative in a penalty of zero. A row of weight
zero keeps its residual in u, so that λ = 0 is no special case: there λ is 1 and q is the weight over λ.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._backend import linalg
from .._backend.linalg import abs2, adjoint, adjoint_times, inner, matmul, safe_divide, safe_sqrt, times
from .._base.arrays import eps
from .._base.status import poison
from .._jax.batching import in_batches
from .._jax.derivatives import directional, frozen, known, linear_solve, with_value
from .._model.data import Data
from .._model.design import Design
from .._model.model import Model
from .._model.predictor import Predictor, Solution
from .._model.uncertainty import Pairs
from ..filters import Filter, Tikhonov
from . import diagnostics
from .diagnostics import Modes, View, off_zero
from .factor import NULL, Cholesky, Direct, Factor, Joined, Spectral
from .system import System


class Sums(NamedTuple):
    """M = √P K √P with the unpenalized block projected out, and the size of what that removed."""

    M: Inexact[Array, "n n"]
    cancelled: Float[Array, ""]
    Y: Inexact[Array, "t n"]


class Dual(System):
    """For a kernel. Its factor inverts M + λ."""

    design: Any
    N: Inexact[Array, "n k"]  # The unpenalized block, with NᴴPN = I but for columns that are zero.
    omega: Inexact[Array, "k k"]
    padded: bool = eqx.field(static=True)  # Whether there can be rows of weight zero.
    known_KN: Inexact[Array, "n k"] | None = eqx.field(default=None, kw_only=True)  # To spare making K.

    dual: ClassVar[bool] = True
    null_matters: ClassVar[bool] = True

    @classmethod
    def of(cls, design: Design, data: Data, model: Model) -> Self:
        N = design.free.basis.T.astype(design.dtype)
        return cls(
            design, None, data.count, N, jnp.zeros((N.shape[1],) * 2, N.dtype), data.sample_weight is not None
        )

    @property
    def block(self) -> Array:
        return self.N

    @property
    def excess(self) -> float:
        """By what factor rounding counts for more than usual. Lines cancel most of a spline's kernel."""
        return eps(self.N) ** -0.25 if len(self.design.free) == 2 else 1.0

    def beyond_matrix(self, factor: Any, lam: Array) -> Array | bool:
        """Where the factor resolves a λ that K itself does not."""
        return False

    def matrix(self) -> Inexact[Array, "n n"]:
        """K."""
        return self.design.K

    def kernel_times(self, alpha: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        """Kα."""
        return self.design.times(alpha)

    def solution(self, alpha: Array, beta: Array, level: Array) -> Solution:
        intercept, slope = self.design.free.line(beta)
        return Solution(alpha, level + intercept, safe_sqrt(self.squared_norm(alpha)), slope)

    def fitted(self, solution: Solution) -> Array:
        f = self.kernel_times(solution.coef) + solution.intercept[..., None]
        return f if solution.slope is None else f + solution.slope[..., None] * self.design.free.abscissae

    def free_count(self, factor: Direct | None = None) -> Int[Array, ""] | int:
        return self.N.shape[1] if self.N.shape[1] <= self.intercept else jnp.sum(jnp.any(self.N != 0, 0))

    @property
    def root(self) -> Float[Array, " n"]:
        return safe_sqrt(self.weights)

    @property
    def Q(self) -> Inexact[Array, "n k"]:
        """The unpenalized block, with orthonormal columns."""
        return self.root[:, None] * self.N

    def project(self, v: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        """v, less its part in the span of Q."""
        return v - times(self.Q, adjoint_times(self.Q, v))

    def sums(self, Y: Array, K: Inexact[Array, "n n"] | None = None) -> Sums:
        Q, root, K = self.Q, self.root, self.matrix() if K is None else K
        MQ = root[:, None] * matmul(K, root[:, None] * Q)
        inside = matmul(adjoint(Q), MQ)
        half = MQ - matmul(Q, inside) / 2
        M = root[:, None] * K * root - linalg.outer_sum(half, Q) - linalg.outer_sum(Q, half)
        return Sums(M, jnp.sum(jnp.abs(inside)), Y)

    def shifted(self, M: Array, by: Array, lam: Array | float = 0.0) -> Inexact[Array, "n n"]:
        """M + λI, with the absent modes moved from 0 to `by`."""
        return linalg.add_diagonal(M + by * linalg.outer_sum(self.Q, self.Q), lam + by * ~self.live)

    # The equations.

    def scalings(self, lam: Array) -> tuple[Array, Array]:
        """q, and the λ of each row."""
        if not self.padded:
            return self.weights, lam
        return self.weights * jnp.where(self.live, 1, safe_divide(1, lam)), jnp.where(self.live, lam, 1)

    def passed(self, pairs: Pairs, lam: Array, u: Inexact[Array, "k n"]) -> Inexact[Array, "..."]:
        """Σ p·(residual/λ)², the variance of the noise that these unknowns pass on."""
        alpha = self.scalings(lam)[0] * u
        return pairs.inner(u, alpha * jnp.where(self.live, 1, safe_divide(1, lam)) if self.padded else alpha)

    def split(self, x: Array) -> tuple[Array, Array]:
        """(u, β), which are the last unknowns."""
        n, end = len(self.N), x.shape[-1] - self.N.shape[1]
        if end == x.shape[-1]:  # Inside a `while_loop`, XLA miscompiles an empty slice of a concatenation.
            return x[..., end - n :], jnp.zeros((*x.shape[:-1], 0), x.dtype)
        return x[..., end - n : end], x[..., end:]

    def _packed(self, u: Array, beta: Array | None = None) -> Array:
        """Unknowns or right-hand sides, with zeros for whatever is not given."""
        return jnp.concatenate(
            [u, jnp.zeros((*u.shape[:-1], self.N.shape[1]), u.dtype) if beta is None else beta], -1
        )

    def matvec(self, lam: Array, x: Array) -> Array:
        return self._equations(lam, self.kernel_times(self.scalings(lam)[0] * self.split(x)[0]), x)

    def _equations(self, lam: Array, f: Array, x: Array) -> Array:
        """Their left-hand sides, given f = Kα."""
        (u, beta), (q, lams) = self.split(x), self.scalings(lam)
        first = f + lams * u + times(self.N, beta)
        return jnp.concatenate([first, adjoint_times(self.N, q * u) - times(self.omega, beta)], -1)

    def residual(self, Y: Array, lam: Array, x: Array) -> Array:
        return self._packed(Y) - self.matvec(lam, x)

    def metric(self, x: Array) -> Array:
        return self._packed(self.live * self.split(x)[0])

    @property
    def KN(self) -> Inexact[Array, "n k"]:
        """KPN. Call it on a frozen system."""
        if self.known_KN is not None:
            return self.known_KN
        return self.kernel_times(self.weights * self.N.T).T if self.N.size else self.N

    # Block elimination, for the right-hand side (a, c): reduce it, solve with M + λ, and substitute back.

    def reduced(self, a: Array, c: Array | None = None) -> Array:
        return self.project(self.root * (a if c is None else a - times(self.KN, c)))

    def coordinates(self, factor: Direct, Y: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        """Of the part of y that the block does not fit."""
        return factor.analyse(self.reduced(Y))

    def _substituted(
        self, z: Array, lam: Array | float, a: Array, c: Array | None = None
    ) -> tuple[Array, Array]:
        """(α, β)."""
        alpha = self.root * z if c is None else self.root * z + self.weights * times(self.N, c)
        beta = adjoint_times(self.N, self.weights * a) - adjoint_times(self.KN, alpha)
        return alpha, beta if c is None else beta - lam * c

    def _unknowns(self, alpha: Array, beta: Array, a: Array) -> Array:
        u = alpha * safe_divide(1, self.weights)
        if self.padded:
            u = jnp.where(self.live, u, a - self.kernel_times(alpha) - times(self.N, beta))
        return jnp.concatenate([u, beta], -1)

    def inverse(self, factor: Factor, lam: Array, v: Array, *, adjoint: bool = False) -> Array:
        a, c = self.split(v)
        idle = jnp.where(self.live, 0, a)
        if adjoint:
            a = a * safe_divide(1, self.weights)
            a, c = (a - self.kernel_times(idle), c - adjoint_times(self.N, idle)) if self.padded else (a, c)
        alpha, beta = self._substituted(factor.solve(lam, self.reduced(a, c)), lam, a, c)
        return jnp.concatenate([alpha + idle, beta], -1) if adjoint else self._unknowns(alpha, beta, a)

    def _eliminate(self, factor: Factor, lam: Array, v: Array) -> Array:
        """`inverse`, with no refinement, so that it can be transposed."""
        return self.inverse(factor, lam, v)

    def _onto_null(self, factor: Spectral, v: Array) -> Array:
        """The coefficient of 1/λ in (B + λC)⁻¹v."""
        alpha = self.root * factor.onto_null(self.reduced(*self.split(v)))
        return self._packed(safe_divide(alpha, self.weights), -adjoint_times(self.KN, alpha))

    def minimum_norm_tangent(
        self, change: System, factor: Any, Y: Array, lam: Array, x: Array, v: Array, singular: Array
    ) -> Array:
        still, modes, lam0 = frozen(self), factor.by_modes, frozen(lam)
        pulled = still._eliminate(modes, lam0, still.metric(jnp.where(singular, x, 0)))
        unfitted = jnp.where(singular, still._onto_null(modes, still._packed(Y)), 0)
        both = jnp.stack(jnp.broadcast_arrays(pulled, unfitted))
        turn, leak = directional(lambda system: system.matvec(lam0, both), self, change)
        v += still.metric(still._eliminate(modes, lam0, leak))
        return self.solve(factor, lam, v) + still._onto_null(modes, turn)

    def _ridge(self, factor: Factor, Y: Array, level: Array, lam: Array) -> tuple[Solution, Array]:
        still, fixed, at = frozen((self, Y, lam))
        z, status = factor.attempt(at, still.reduced(fixed))
        x = still._unknowns(*still._substituted(z, at, fixed), fixed)
        u, beta = self.split(self.differentiable(factor, Y, lam, x))
        alpha = self.scalings(lam)[0] * u
        return self.solution(alpha, beta, level).replace(rms=safe_sqrt(inner(alpha, Y))), status

    # Filters and diagnostics.

    def filtered(self, factor: Spectral, Y: Array, gains: Array) -> Solution:
        Y, level = self.centre(Y)
        z = factor.synthesize(gains * self.coordinates(factor, Y))
        return self.solution(*self._substituted(z, 0.0, Y), level)

    def at(self, rows: Inexact[Array, "a n"]) -> Inexact[Array, "a k"]:
        """The unpenalized functions at new rows of the design, which tell nothing of a spline's lines."""
        return jnp.ones((len(rows), self.N.shape[1]), rows.dtype)

    def uncertainty(
        self, factor: Any, lam: Float[Array, " l"], pairs: Pairs, predictor: Predictor, X: Array, prior: Any
    ) -> tuple[Inexact[Array, "l ..."], Inexact[Array, "l ..."]]:
        """At new rows, the covariance of the error of interpolating the prior, and of the noise passed on.

        The posterior's is the first over λ, plus the second, in units of the noise's variance.
        """
        args = self, factor, lam, *self.between(pairs, predictor, X, prior)
        if len(lam) == 1 or isinstance(factor, Joined):
            return _by_solves(pairs, args)
        still, _, lam, k, own = frozen(args)
        (z, c, block), gains = still._whitened(factor, pairs, k), factor.resolvent(lam[:, None])
        explained = pairs.weighted(z, gains * (1 + lam[:, None] * gains))
        size = pairs.diagonal(jnp.abs(own) + jnp.abs(block) + explained)
        value = _beyond_rounding(pairs, own - block - explained, size), pairs.weighted(z, gains**2) + c
        return known(functools.partial(_by_solves, pairs), args, value)

    def remainder(
        self, factor: Any, lam: Float[Array, " l"], pairs: Pairs, predictor: Predictor, X: Array, prior: Any
    ) -> tuple[Inexact[Array, "l ..."], Bool[Array, ""]]:
        """The first of those plus λ times the second, and whether half its digits are left. Frozen."""
        k, own = self.between(pairs, predictor, X, prior)
        z, c, block = self._whitened(factor, pairs, k)
        explained = pairs.weighted(z, factor.resolvent(lam[:, None]))
        left = own - block - explained + pairs.spread(lam) * c
        size = jnp.abs(own) + jnp.abs(block) + explained
        return left, jnp.all((pairs.diagonal(left - eps(lam) ** 0.5 * size) > 0) & (lam[:, None] > 0))

    def between(self, pairs: Pairs, predictor: Predictor, X: Array, prior: Any) -> tuple[Array, Array]:
        """The right-hand sides of new rows, and the kernel's values at their pairs."""
        assert predictor.kernel is not None
        if prior is None:
            prior = predictor.kernel._checked(X, X) if pairs.joint else predictor.kernel._diagonal(X)
        return jnp.conj(jnp.hstack([predictor.design(X), self.design.free.at(X)])), prior

    def _whitened(self, factor: Direct, pairs: Pairs, k: Array) -> tuple[Array, Array, Array]:
        """Their coordinates; and for the unpenalized block, its inner products and what it explains."""
        a, c = self.split(k)
        c = c * jnp.any(self.N != 0, 0)
        block = pairs.inner(c, adjoint_times(self.N, self.weights * (2 * a - times(self.KN, c))))
        return factor.analyse(self.reduced(a, c)), pairs.inner(c, c), block

    def _left_at(self, factor: Spectral, rows: Array) -> Inexact[Array, "a n"]:
        return matmul((rows - matmul(self.at(rows), adjoint(self.KN))) * self.root, factor.basis)

    def forecast(self, factor: Spectral, Y: Array, rows: Array) -> tuple[Array, Array, Array]:
        Y, level = self.centre(Y)
        base = level[:, None] + times(self.at(rows), adjoint_times(self.N, self.weights * Y))
        return self._left_at(factor, rows), self.coordinates(factor, Y), base

    def _drift(self, factor: Spectral) -> Float[Array, " #n"]:
        """The squared distance by which rounding may have moved each row's unit vector off the range."""
        return factor.angle[None] ** 2

    def modes(self, factor: Spectral, Y: Array) -> Modes:
        U, null = factor.basis, factor.kind == NULL
        c = adjoint_times(U, self.reduced(self.centre(Y)[0]))
        slack = times(abs2(U), null.astype(factor.mu.dtype))
        slack = jnp.where(slack > jnp.minimum(self._drift(factor), 10 * eps(slack)), slack, 0)
        rest, free = times(U, null * c), self.free_count()
        return Modes(factor, self.weights, U, c, rest, slack, jnp.array(True), free, self.count)

    def views(self, factor: Any, Y: Array) -> Callable[[Filter], View]:
        (Y, level), K = self.centre(Y), self.matrix()
        squared_norm = lambda alpha: inner(alpha, times(K, alpha))  # noqa: E731

        def by_inverse(lam: Array) -> View:
            (n, k), (q, lams) = self.N.shape, self.scalings(lam)
            B = jnp.block([[linalg.add_diagonal(K * q, lams), self.N], [adjoint(self.N) * q, -self.omega]])
            inverse = functools.partial(Dual.inverse, frozen(self), factor, frozen(lam)[None])
            beyond = jnp.asarray(self.beyond_matrix(factor, frozen(lam)))
            solve = lambda v, adjoint=False: poison(inverse(v, adjoint=adjoint), beyond)  # noqa: E731
            # The inverse itself is computed only if its diagonal is read, or a derivative of its volume.
            T = linalg.inverse(B, known_inverse := solve(jnp.eye(n + k, dtype=B.dtype)).T)
            x = linear_solve(
                lambda x: times(B, x), Dual._packed(self, Y), solve, functools.partial(solve, adjoint=True)
            )
            (u, beta), diagonal = self.split(x), jnp.diagonal(T)[:n].real
            trace, spare = jnp.sum(self.live * diagonal), self.count - self.free_count()
            if self.padded:  # The leverage of a row of weight zero is 0, but has a derivative.
                trace -= safe_divide(with_value(jnp.sum(~self.live * (1 - diagonal)), 0 * trace), lam)
            volume = spare * jnp.log(inner(q * u, Y)) + linalg.log_det(B, known_inverse)
            if isinstance(factor, Cholesky):  # It holds the absent modes too, at its scale.
                volume += factor.log_det - (n - spare) * jnp.log(factor.scale + frozen(lam))
            read = lams * u, u * self.count / trace, self.count - lam * trace, 1 - lams * diagonal, q * u
            view = View(
                *read, squared_norm, solution=self.solution(q * u, beta, level), left_out=u / diagonal
            )
            return view._replace(log_volume=volume - linalg.log_det(*self._block_gram))

        def by_filter(filter: Filter) -> View:
            centred, basis, dM = self._rotated(factor, K)
            H, penalized = diagnostics.response(factor, filter, dM)
            H = poison(H, jnp.asarray(self.beyond_matrix(factor, 1 / factor.amplification(frozen(filter)))))
            alpha = times(basis, times(H, adjoint_times(basis, left := self._remove(Y))))
            block, dof = matmul(self.N, linalg.inverse(*self._block_gram)), self.free_count() + penalized
            leverage = self.weights * inner(self.N, block) + inner(basis, matmul(centred, matmul(basis, H)))
            if self.padded:
                still = frozen((centred, basis, jnp.eye(len(K), dtype=K.dtype)))
                more = functools.partial(diagnostics.tangent_at_zero_weight, factor, filter, self._rise)
                gained = jnp.sum(still[0] * more(*still), -1).real
                alpha, leverage, dof = (
                    alpha + more(*still[:2], left),
                    leverage + gained,
                    dof + jnp.sum(gained),
                )
            unexplained = Y - times(K, alpha)
            residual = self._remove(unexplained)
            solution = self.solution(alpha, self._regress(unexplained), level)
            inflated = residual / (1 - dof / self.count)
            return View(residual, inflated, dof, leverage, alpha, squared_norm, solution=solution)

        def view(filter: Filter) -> View:
            if isinstance(filter, Tikhonov):
                return by_inverse(off_zero(factor, filter.lam, factor.singular(jnp.zeros_like(factor.top))))
            return by_filter(filter)

        return view

    @property
    def _block_gram(self) -> tuple[Inexact[Array, "k k"], Inexact[Array, "k k"]]:
        """NᴴPN, and the value of its pseudo-inverse."""
        present = jnp.diag(jnp.any(self.N != 0, 0)).astype(self.N.dtype)
        return matmul(adjoint(self.N) * self.weights, self.N), present

    def _regress(self, v: Inexact[Array, "*b n"]) -> Inexact[Array, "*b k"]:
        """The least-squares coefficients of v on the unpenalized block."""
        return times(linalg.inverse(*self._block_gram), adjoint_times(self.N, self.weights * v))

    def _remove(self, v: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        return v - times(self.N, self._regress(v))

    @property
    def _rise(self) -> Float[Array, " n"]:
        """The change of the weights that are zero."""
        return diagnostics.change(jnp.where(self.live, 0, self.weights))

    def _rotated(self, factor: Spectral, K: Array) -> tuple[Array, Array, Array]:
        """K without the unpenalized block, √P W, and the change of M in the basis W."""
        K, basis = self._remove(adjoint(self._remove(jnp.conj(K)))).T, self.root[:, None] * factor.basis
        return K, basis, diagnostics.change(matmul(adjoint(basis), matmul(K, basis)))

    def eigenvalues(self, factor: Spectral) -> Array:
        K, basis, dM = self._rotated(factor, self.matrix())
        if self.padded:
            dM = linalg.add_diagonal(
                dM, safe_divide(matmul(self._rise, abs2(frozen(matmul(K, basis)))), factor.mu)
            )
        return diagnostics.eigenvalues(factor, dM)


def for_each(function: Callable[[Array], Any], lam: Float[Array, " l"], entries: int) -> Any:
    """`function` of each λ, in shape (1,), where each takes arrays of so many entries."""
    return in_batches(function, lam[:, None], max(2**22 // max(entries, 1), 1))


def _by_solves(pairs: Pairs, args: tuple[Dual, Factor, Array, Array, Array]) -> tuple[Array, Array]:
    system, factor, lam, k, own = args

    def one(lam: Array) -> tuple[Array, Array]:
        u, beta = system.split(system.solve(factor, lam, k))
        # Not `hstack`, which would pass an empty β to a function: XLA then fails to find LAPACK.
        weights = jnp.concatenate([system.scalings(lam)[0] * u, beta], -1)
        passed = system.passed(pairs, lam, u)
        size = jnp.abs(pairs.diagonal(own)) + inner(jnp.abs(k), jnp.abs(weights))
        return _beyond_rounding(pairs, own - pairs.inner(k, weights) - lam * passed, size), passed

    return for_each(one, lam, k.size)


def _beyond_rounding(pairs: Pairs, error: Array, size: Float[Array, "*b a"]) -> Array:
    """At a training point the error vanishes with λ, and what rounding leaves must not be divided by λ.

    It is NaN where it is plainly negative: the new rows' own values then belong to no kernel.
    """
    own, noise = pairs.diagonal(error), 4 * eps(size) * size
    lost = pairs.either(own <= noise) & (jnp.abs(error) <= pairs.either(jnp.maximum(noise, -own)))
    error = jnp.where(lost, 0, error)
    return poison(error, pairs.either((own < -0.01 * size) | jnp.isinf(size)))
