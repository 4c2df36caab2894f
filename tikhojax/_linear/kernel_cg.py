"""Exact kernel ridge by conjugate gradients, preconditioned by a low-rank factor that serves every λ.

With R = diag(√p), and Q the projector off the unpenalized functions, α = Ru and (QRKRQ + λ)u = QRy.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from .._base.arrays import eps
from .._base.batching import anywhere
from .._base.derivatives import directional, frozen, implicit, linear_solve, moves, no_derivative
from .._base.status import Status, flag, poison, worst
from .._model.design import Free
from .._model.fit import Solution
from .._model.kernel_design import Tiles
from .._model.problem import Problem
from .._numerics import linalg
from .._numerics.linalg import abs2, adjoint, adjoint_times, inner, matmul, safe_divide, safe_sqrt, times
from .factor import NOISE

MAX_STEPS = 1000
_PIVOTS = 128  # The factor grows by so many columns at a time.


class Projected(eqx.Module):
    """The matrix QRKRQ."""

    K: Tiles
    free: Free

    @property
    def root(self) -> Float[Array, " n"]:
        return safe_sqrt(self.free.weights)

    def project(self, u: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        return u - self.root * self.free.apply(self.free.adjoint(self.root * u)) if len(self.free) else u

    def times(self, u: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        return self.project(self.root * self.K.times(self.root * self.project(u)))


class Preconditioner(eqx.Module):
    """QRKRQ ≈ FᵀF̄ + `rest`·I, by randomly pivoted Cholesky. Frozen."""

    F: Inexact[Array, "r n"]
    values: Float[Array, " r"]  # The eigenvalues of F̄Fᵀ,
    vectors: Inexact[Array, "r r"]  # and its eigenvectors.
    rest: Float[Array, ""]
    top: Float[Array, ""]  # The norm of RKR, which sets the size of rounding errors.

    @staticmethod
    def of(M: Projected) -> "Preconditioner":
        root, n = M.root, len(M.root)
        size = min(_PIVOTS, n)
        rounds = -(-min(n, max(2**26 // n, 256), 1024) // size)
        # What Q changes is known from one product, with the free functions.
        basis = root * M.free.basis
        image = root * M.K.times(root * basis) if len(basis) else basis
        hidden = matmul(basis, image.T)
        diagonal = root**2 * M.K.diagonal() - jnp.sum(basis * (2 * image - matmul(hidden, basis)), 0).real
        scale = jnp.sum(jnp.abs(diagonal)) + jnp.sum(jnp.abs(hidden))

        def grow(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            F, left = carry
            luck = jax.random.gumbel(jax.random.fold_in(jax.random.key(0), k), (n,), left.dtype)
            chosen = lax.top_k(jnp.log(jnp.maximum(left, 0)) + luck, size)[1]
            columns = root[chosen, None] * M.K.columns(chosen) * root - matmul(basis[:, chosen].T, image)
            columns = M.project(columns) - matmul(adjoint(F[:, chosen]), F)
            values, vectors = linalg.eigh(columns[:, chosen].T)
            # Repeated or exhausted pivots give directions that hold nothing but rounding errors.
            clear = values > 16 * eps(values) * (values[0] + scale * size**0.5 / n)
            new = matmul((vectors * jnp.where(clear, lax.rsqrt(values), 0)).T, columns)
            return lax.dynamic_update_slice_in_dim(F, new, k * size, 0), left - jnp.sum(abs2(new), 0)

        dtype = jax.eval_shape(M.K.columns, jnp.arange(1)).dtype
        F, left = lax.fori_loop(0, rounds, grow, (jnp.zeros((rounds * size, n), dtype), diagonal))
        values, vectors = linalg.eigh(matmul(jnp.conj(F), F.T))
        top = values[0] + jnp.sum(jnp.abs(hidden))
        top = jnp.where(top > 0, top, 1)
        # Any less, and the subtraction in `apply` would not leave a positive matrix.
        rest = jnp.maximum(jnp.mean(jnp.maximum(left, 0)), 64 * eps(top) * top)
        return Preconditioner(F, jnp.maximum(values, 0), vectors, rest, top)

    @property
    def floor(self) -> Float[Array, ""]:
        """A λ below this is lost in the rounding errors of K."""
        return NOISE * eps(self.top) * self.top

    def apply(self, lam: Float[Array, "*b 1"], r: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        """The inverse of the approximation plus λ, up to a factor, by Woodbury's identity."""
        z = adjoint_times(self.vectors, times(jnp.conj(self.F), r)) / (self.values + self.rest + lam)
        return r - matmul(times(self.vectors, z), self.F)


class _Solver(eqx.Module):
    M: Projected
    preconditioner: Preconditioner
    tol: Float[Array, ""] | float
    steps: int = eqx.field(static=True)

    def __call__(self, lam: Float[Array, "*b 1"], b: Inexact[Array, "*b n"]) -> tuple[Array, Array, Array]:
        """(QRKRQ + λ)⁻¹Qb, where the steps ran out, and where the matrix proved not to be positive.

        All λ and targets share each pass over K. Frozen.
        """
        M, top = self.M, self.preconditioner.top
        size = jnp.max(jnp.abs(b), -1, keepdims=True)
        b, floor = M.project(safe_divide(b, size)), self.preconditioner.floor
        dot = lambda a, b: inner(a, b)[..., None]  # noqa: E731
        # The equations are divided by top + λ, so that no square leaves the dtype's range.
        least, goal = self.tol * jnp.maximum(lam, floor) / (top + lam), eps(lam) ** 2 * dot(b, b)

        def step(carry: tuple) -> tuple:
            k, u, r, p, old, active, broken = carry
            z = M.project(self.preconditioner.apply(lam, r))
            new = dot(r, z)
            p = jnp.where(active, z + safe_divide(new, old) * p, 0)
            image = (M.times(p) + lam * p) / (top + lam)
            curvature = dot(p, image)
            broken |= active & ~(curvature > 0)
            length = jnp.where(broken, 0, safe_divide(new, curvature))
            u, r = u + length * p, r - length * image
            active &= ~broken & (dot(r, r) > jnp.maximum(least**2 * dot(u, u), goal))
            return k + 1, u, r, p, new, active, broken

        zero, active = jnp.zeros_like(b), goal > 0
        start = jnp.int32(0), zero, b, zero, jnp.zeros_like(goal), active, jnp.zeros_like(active)
        _, u, *_, active, broken = lax.while_loop(lambda c: (c[0] < self.steps) & anywhere(c[5]), step, start)
        return u / (top + lam) * size, active, broken


def _tangent(params: tuple[Projected, Array, Array, _Solver], dparams: tuple, alpha: Array) -> Array:
    """From the equations P·(y − Kα − unpenalized part) = λα, which stay smooth at a weight of zero."""
    M, _, lam, solver = params

    def pull(M: Projected, f: Array) -> Array:
        return M.free.weights * M.free.remove(f)

    v = directional(lambda p: pull(p[0], p[1] - p[0].K.times(alpha)) - p[2] * alpha, params, dparams)
    direct = jnp.zeros_like(v)
    if moves(dparams[0].free.weights):
        what = "second derivatives in `sample_weight` with a kernel and method='cg'"
        M = dataclasses.replace(
            M, free=dataclasses.replace(M.free, weights=no_derivative(what, M.free.weights))
        )
        # A row of weight zero is out of R's reach. Its own equation gives its α.
        direct = M.free.balance(jnp.where(M.free.weights > 0, 0, safe_divide(v, lam)))
        v -= pull(M, M.K.times(direct)) + lam * direct

    def solve(b: Array) -> Array:
        u, unfinished, broken = solver(frozen(lam), b)
        return jnp.where(unfinished | broken, jnp.nan, u)

    u = linear_solve(lambda u: M.times(u) + lam * u, M.project(safe_divide(v, M.root)), solve)
    return direct + M.root * M.project(u)


def solve_kernel(
    problem: Problem, Y: Inexact[Array, "t n"], lam: Float[Array, "*path #t"], tol: Any, max_steps: int | None
) -> tuple[Solution, Int[Array, "*path"]]:
    """Kernel ridge on a cleaned problem, with memory in proportion to n, and the status of each λ."""
    assert problem.kernel is not None
    free = Free.of(problem)
    M = Projected(Tiles(problem.kernel, problem.X), free)
    preconditioner = Preconditioner.of(frozen(M))
    tol = eps(lam) ** 0.5 if tol is None else frozen(tol)
    solver = _Solver(frozen(M), preconditioner, tol, MAX_STEPS if max_steps is None else max_steps)

    lam = jnp.broadcast_to(lam, (*lam.shape[:-1], len(Y)))[..., None]
    bad, infinite = ~(lam >= 0), jnp.isposinf(lam)
    lam = jnp.where(infinite, preconditioner.top, poison(lam, bad))
    Y = Y.astype(jnp.result_type(Y, preconditioner.F))
    u, unfinished, broken = solver(*frozen((lam, jnp.where(bad | infinite, 0, M.root * free.remove(Y)))))
    alpha = ~infinite * implicit(_tangent, (M, Y, lam, solver), frozen(M.root * u))

    f = M.K.times(alpha)
    intercept, slope = free.line(free.fit(Y - f))
    status = worst(
        flag(broken | (lam < preconditioner.floor), Status.UNRESOLVED),
        flag(unfinished, Status.NOT_CONVERGED),
        flag(bad, Status.BAD_PARAMETER),
        flag(jnp.isnan(preconditioner.rest) & problem.kernel._is_valid(), Status.BAD_DATA),
    )
    return Solution(alpha, intercept, safe_sqrt(inner(alpha, f)), slope), jnp.max(status, (-2, -1))
