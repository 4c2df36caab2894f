"""A linear model through its d × d normal equations: (AᴴPA + λΩ)w = AᴴPy, with A the centred design."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from .._base.arrays import eps
from .._base.batching import anywhere
from .._base.derivatives import directional, frozen, known
from .._base.status import Status, flag
from .._model.data import Data
from .._model.design import Design
from .._model.fit import Solution
from .._model.model import Model
from .._numerics import blocks, linalg
from .._numerics.linalg import abs2, adjoint, adjoint_times, inner, matmul, safe_sqrt, times
from ..filters import Filter, Tikhonov
from . import matrix_function
from .diagnostics import Modes, View, off_zero
from .factor import ACTIVE, FREE, NULL, Direct, Factor, Spectral
from .system import System

_DOWNDATE = 8  # Rows are subtracted from a Gram matrix only if no diagonal entry falls by more than this.


class Sums(NamedTuple):
    G: Inexact[Array, "d d"]  # AᴴPA.
    moments: Inexact[Array, "t d"]  # AᴴPy.
    mean: Inexact[Array, " d"]  # What centring took from the rows.
    Y: Inexact[Array, "t n"]  # Centred.


class Primal(System):
    design: Any  # Centred. The routes that factor take a `Dense` or a `Streamed` one.

    @classmethod
    def of(cls, design: Design, data: Data, model: Model) -> Self:
        return cls(design.centred(), model.penalty, data.count)

    def metric(self, x: Array) -> Array:
        return x if self.penalty is None else self.penalty._times(x)

    def matvec(self, lam: Array, x: Array) -> Array:
        return self.design.gradient(None, x) + lam * self.metric(x)

    def residual(self, Y: Array, lam: Array, x: Array) -> Array:
        return -self.design.gradient(Y, x) - lam * self.metric(x)

    def inverse(self, factor: Factor, lam: Array, v: Array, *, adjoint: bool = False) -> Array:
        return factor.solve(lam, v)

    def minimum_norm_tangent(
        self, change: System, factor: Any, Y: Array, lam: Array, x: Array, v: Array, singular: Array
    ) -> Array:
        modes, lam0, x = factor.by_modes, frozen(lam), jnp.where(singular, x, 0)
        pulled = modes.solve(lam0, frozen(self).metric(x))
        turn = directional(lambda system: system.matvec(lam0, pulled) - system.metric(x), self, change)
        return self.solve(factor, lam, v) + modes.onto_null(turn)

    def solution(self, w: Array, level: Array, minimum: Array | None = None) -> Solution:
        intercept = level - jnp.sum(self.design.removed(w), -1)
        return Solution(w, intercept, safe_sqrt(self.squared_norm(w)), minimum=minimum)

    def moments(self, factor: Any, Y: Inexact[Array, "t n"]) -> Inexact[Array, "t d"]:
        """WᴴAᴴPy, for centred targets."""
        if factor.moments is not None:
            return factor.moments
        lengths = jnp.where(factor.left.orthonormal, factor.lengths, 1)
        return lengths * adjoint_times(factor.left.vectors, jnp.sqrt(self.weights) * Y)

    def refined(self, factor: Direct, lam: Array, x: Array, residual: Callable[[], Array]) -> Array:
        """What the factor gave as a solution, to full accuracy. Frozen."""
        return x

    def _ridge(self, factor: Any, Y: Array, level: Array, lam: Array) -> tuple[Solution, Array]:
        still, fixed, at = frozen((self, Y, lam))
        moments = still.moments(factor, fixed)
        z = factor.resolvent(at) * moments
        w = factor.synthesize(z)
        w = self.differentiable(
            factor, Y, lam, still.refined(factor, at, w, lambda: still.residual(fixed, at, w))
        )
        explained = known(_explained, (self, Y, w), inner(moments, z))
        return self.solution(w, level, inner(Y, self.weights * Y) - explained), flag(False, Status.OK)

    def sums(self, Y: Array) -> Sums:
        Y, mean = self.centre(Y)[0], self.design.centre
        return Sums(*blocks.gram(self.design.X, mean, self.weights, Y), mean, Y)

    def downdated(
        self, whole: Sums, Y: Array, rows: Int[Array, " f"], weights: Float[Array, " f"], share: Array
    ) -> Sums:
        """This system's sums, from those of the `whole` less some rows. `share` of the weight is left."""
        mean, gone = self.design.centre, whole.Y[:, rows]
        G, moments = blocks.gram(self.design.X[rows], whole.mean, weights, gone)
        shift, drop = mean - whole.mean, -times(gone, weights) * self.intercept / share
        G = (whole.G - G) / share - jnp.conj(shift)[:, None] * shift
        moments = (whole.moments - moments) / share - jnp.conj(shift) * drop[:, None]

        kept = inner(whole.Y, share * self.weights * whole.Y)
        shrunk = jnp.any(_DOWNDATE * share * linalg.diagonal(G).real < linalg.diagonal(whole.G).real)
        cancels = shrunk | jnp.any(
            _DOWNDATE**2 * (kept - share * abs2(drop)) < kept + inner(gone, weights * gone)
        )
        G, moments = lax.cond(anywhere(cancels), lambda: self.sums(Y)[:2], lambda: (G, moments))
        return Sums(G, moments, mean, self.centre(Y)[0])

    def filtered(self, factor: Spectral, Y: Array, gains: Array) -> Solution:
        Y, level = self.centre(Y)
        return self.solution(factor.synthesize(gains * self.moments(factor, Y)), level)

    def forecast(self, factor: Spectral, Y: Array, rows: Array) -> tuple[Array, Array, Array]:
        Y, level = self.centre(Y)
        return matmul(self.design.at(rows), factor.basis), self.moments(factor, Y), level[:, None]

    def modes(self, factor: Spectral, Y: Array) -> Modes:
        assert factor.left is not None
        U, slack, orthonormal = factor.left
        b = jnp.sqrt(self.weights) * self.centre(Y)[0]
        # Projected twice, since U from a Gram matrix is only nearly orthonormal.
        c = adjoint_times(U, b)
        rest = b - times(U, orthonormal * c)
        correction = orthonormal * adjoint_times(U, rest)
        rest -= times(U, correction)
        free = self.free_count(factor)
        return Modes(factor, self.weights, U, c + correction, rest, slack, orthonormal, free, self.count)

    def _rotated(self, factor: Direct) -> tuple[Design, Array, Array]:
        """AW, and the Gram matrix and the penalty in the basis W, where both are diagonal."""
        W, A = factor.W, self.design.rotated(factor.W)
        return A, _live_gram(A), matmul(adjoint(W), self.metric(W.T).T)

    def _changes(self, G: Array, Omega: Array) -> tuple[Array, Array | None]:
        return matrix_function.change(G), None if self.penalty is None else matrix_function.change(Omega)

    def eigenvalues(self, factor: Spectral) -> Array:
        return matrix_function.eigenvalues(factor, *self._changes(*self._rotated(factor)[1:]))

    def views(self, factor: Any, Y: Array) -> Callable[[Filter], View]:
        (Y, level), p, n = self.centre(Y), self.weights, self.count
        A, G, Omega = self._rotated(factor)
        moments, free, left = -A.gradient(Y, None), self.free_count(factor), getattr(factor, "left", None)
        interpolates = None if left is None else jnp.any(self.live & (left.slack < eps(p) ** 0.5))

        def read(H: Array, dof: Array) -> View:
            z = times(H, moments)
            w, residual, leverage = times(factor.W, z), Y - A.apply(z), p * (self.intercept + A.row_forms(H))
            inflated, solution = residual / (1 - dof / n), self.solution(w, level)
            return View(residual, inflated, dof, leverage, w, self.squared_norm, solution=solution)

        def view(filter: Filter) -> View:
            if not isinstance(filter, Tikhonov):
                H, penalized = matrix_function.response(factor, filter, *self._changes(G, Omega))
                return read(H, free + penalized)
            lam = off_zero(factor, filter.lam, interpolates)
            M, resolvent = G + lam * Omega, jnp.diag(factor.resolvent(frozen(lam)[None])).astype(G.dtype)
            H = linalg.inverse(M, resolvent)
            found = read(H, self.intercept + jnp.sum(H * G.T).real)
            objective = inner(found.residual, p * found.residual) + lam * self.squared_norm(found.vector)
            volume = (
                (n - free) * jnp.log(objective)
                + linalg.log_det(M, resolvent)
                - self._log_prior(factor, G, Omega)
            )
            return found._replace(left_out=found.residual / (1 - found.leverage), log_volume=volume)

        return view

    def _log_prior(self, factor: Direct, G: Array, Omega: Array) -> Float[Array, ""] | float:
        """The part of log det(G + λΩ) that does not belong to the evidence, which reads only spectra."""
        if self.penalty is None or not isinstance(factor, Spectral):
            return 0.0
        penalized, free = (factor.kind == ACTIVE) | (factor.kind == NULL), factor.kind == FREE
        return sum(
            linalg.log_det(M, jnp.diag(mask).astype(M.dtype)) for M, mask in [(Omega, penalized), (G, free)]
        )


def _live_gram(A: Design) -> Inexact[Array, "d d"]:
    return A.gram() if A.entries is None else matmul(adjoint(A.entries) * A.weights, A.entries)


def _explained(args: tuple[Primal, Array, Array]) -> Array:
    system, Y, w = args
    return -inner(system.design.gradient(Y, None), w)
