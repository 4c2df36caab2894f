"""A linear model through its d × d normal equations: (AᴴPA + λΩ)w = AᴴPy, with A the centred design."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from .._backend import blocks, linalg
from .._backend.linalg import abs2, adjoint, adjoint_times, inner, matmul, safe_sqrt, times
from .._base.arrays import eps
from .._base.status import Status, flag
from .._jax.batching import anywhere
from .._jax.derivatives import directional, frozen, known
from .._model.data import Data
from .._model.design import Design
from .._model.model import Model
from .._model.predictor import Solution
from .._numerics.operator import probe
from ..filters import Filter, Tikhonov
from . import diagnostics
from .diagnostics import Modes, View, off_zero
from .factor import ACTIVE, FREE, NOISE, NULL, Direct, Spectral
from .system import System

_DOWNDATE = 8  # Rows are subtracted from a Gram matrix only if no diagonal entry falls by more than this.


class Sums(NamedTuple):
    G: Inexact[Array, "d d"]  # AᴴPA.
    moments: Inexact[Array, "t d"]  # AᴴPy.
    mean: Inexact[Array, " d"]  # What centring took from the rows.
    Y: Inexact[Array, "t n"]  # Centred.
    error: Float[Array, ""] | float = 0.0  # The relative error of the sums, if it has been measured.

    @property
    def excess(self) -> Float[Array, ""]:
        """By what factor that error exceeds the `NOISE` of a factorization. At least 1."""
        return jnp.maximum(self.error / (NOISE * eps(self.G)), 1)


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

    def inverse(self, factor: Any, lam: Array, v: Array, *, adjoint: bool = False) -> Array:
        return factor.synthesize(factor.resolvent(lam) * factor.denoised(v))

    def minimum_norm_tangent(
        self, change: System, factor: Any, Y: Array, lam: Array, x: Array, v: Array, singular: Array
    ) -> Array:
        modes, lam0, x = factor.by_modes, frozen(lam), jnp.where(singular, x, 0)
        pulled = modes.solve(lam0, frozen(self).metric(x))
        # Of the change in AᴴPA·pulled, only that of Aᴴ leaves the range. The rest would add rounding errors.
        force = frozen(self.weights * self.design.apply(pulled))
        turn = directional(lambda system: system.design.adjoint(force) - system.metric(x), self, change)
        return self.solve(factor, lam, v) + modes.onto_null(turn)

    def solution(self, w: Array, level: Array, rms: Array | None = None) -> Solution:
        intercept = level - jnp.sum(self.design.removed(w), -1)
        norm, level = safe_sqrt(self.squared_norm(w)), jnp.broadcast_to(level, intercept.shape)
        return Solution(w, intercept, norm, rms=rms, level=level)

    def moments(self, factor: Any, Y: Inexact[Array, "t n"]) -> Inexact[Array, "t d"]:
        """WᴴAᴴPy, for centred targets."""
        if factor.moments is not None:
            return factor.moments
        lengths = jnp.where(factor.left.orthonormal, factor.lengths, 1)
        return lengths * adjoint_times(factor.left.vectors, jnp.sqrt(self.weights) * Y)

    def refinable(self, factor: Any, lam: Array) -> Array | bool:
        if self.penalty is None or self.penalty._separable:
            return True
        # Ωw cancels where w is smooth, and a large λ magnifies what is left.
        stiffness = jnp.max(jnp.abs(self.metric(probe(self.design.size, factor.basis.dtype))))
        return lam * stiffness * factor.inverse_trace(lam) < eps(lam) ** -0.5 / 8

    def refined(self, factor: Direct, lam: Array, x: Array, residual: Callable[[], Array]) -> Array:
        """What the factor gave as a solution, to full accuracy. Frozen."""
        if self.penalty is None or self.penalty._separable:
            return x
        # Its standard form has cost the condition number of L. A null mode has no part in a solution.
        step = factor.synthesize(factor.resolvent(lam) * factor.in_range * factor.analyse(residual()))
        return jnp.where(self.refinable(factor, lam), x + step, x)

    def _ridge(self, factor: Any, Y: Array, level: Array, lam: Array) -> tuple[Solution, Array]:
        still, fixed, at = frozen((self, Y, lam))
        still = still.replace(design=still.design.lean())
        moments = still.moments(factor, fixed)
        z = factor.resolvent(at) * moments
        w = factor.synthesize(z)
        w = self.differentiable(
            factor, Y, lam, still.refined(factor, at, w, lambda: still.residual(fixed, at, w))
        )
        minimum = known(_objective, (self, Y, lam, w), still._minimum(factor, fixed, at, moments))
        return self.solution(w, level, safe_sqrt(minimum)), flag(False, Status.OK)

    def _minimum(self, factor: Direct, Y: Array, lam: Array, moments: Array) -> Float[Array, "*path t"]:
        """The least objective. Where ‖y‖² less what is explained would cancel, it builds on one residual."""
        least = linalg.least_valid(lam)[None]
        w = factor.synthesize(factor.resolvent(least) * moments)
        residual = self.design.free.remove(Y - self.design.apply(w))
        # A heavy row's residual is all rounding, which a further step would explain.
        step = factor.analyse(-self.design.gradient(residual, None) - least * self.metric(w))
        excess = jnp.where(
            self.refinable(factor, least), inner(step, factor.in_range * factor.resolvent(least) * step), 0
        )
        lowest = inner(residual, self.weights * residual) + least * self.squared_norm(w) - excess
        if lam.size == 1:
            return jnp.broadcast_to(lowest, (*lam.shape[:-2], len(Y)))
        total = inner(Y, self.weights * Y)
        left = total - inner(moments, factor.resolvent(lam) * moments)
        return jnp.where(4 * left > total, left, lowest + inner(moments, factor.rise(least, lam) * moments))

    def known_slope(self, factor: Any, Y: Array, lam: Array) -> Array | None:
        """In the modes. A solve would magnify the solution's rounding errors along the null ones by 1/λ."""
        return factor.synthesize(
            factor.rate(lam, factor.resolvent(lam) * self.moments(factor, Y), self.metric)
        )

    def sums(self, Y: Array) -> Sums:
        Y, mean = self.centre(Y)[0], self.design.centre
        gram = self.design.lazily.gram(self.weights, Y)
        return Sums(gram.G, gram.moments, mean, Y, gram.error)

    def downdated(
        self, whole: Sums, Y: Array, rows: Int[Array, " f"], weights: Float[Array, " f"], share: Array
    ) -> Sums:
        """This system's sums, from those of the `whole` less some rows. `share` of the weight is left."""
        mean, gone = self.design.centre, whole.Y[:, rows]
        G, moments, _ = blocks.Centred(self.design.X[rows], whole.mean).gram(weights, gone)
        shift, drop = mean - whole.mean, -times(gone, weights) * self.intercept / share
        G = (whole.G - G) / share - jnp.conj(shift)[:, None] * shift
        moments = (whole.moments - moments) / share - jnp.conj(shift) * drop[:, None]

        kept = inner(whole.Y, share * self.weights * whole.Y)
        before, after = (linalg.diagonal(M).real for M in (whole.G, G))
        shrinkage = jnp.max(jnp.where(before > 0, before / jnp.maximum(share * after, 0), 1))
        faded = _DOWNDATE**2 * (kept - share * abs2(drop)) < kept + inner(gone, weights * gone)
        cancels = (shrinkage > _DOWNDATE) | jnp.any(faded)
        G, moments = lax.cond(anywhere(cancels), lambda: self.sums(Y)[:2], lambda: (G, moments))
        error = jnp.maximum(whole.error, NOISE * eps(G)) * shrinkage
        return Sums(G, moments, mean, self.centre(Y)[0], jnp.where(cancels, whole.error, error))

    def filtered(self, factor: Spectral, Y: Array, gains: Array) -> Solution:
        Y, level = self.centre(Y)
        return self.solution(factor.synthesize(gains * self.moments(factor, Y)), level)

    def forecast(self, factor: Spectral, Y: Array, rows: Array) -> tuple[Array, Array, Array]:
        Y, level = self.centre(Y)
        return matmul(self.design.at(rows), factor.basis), self.moments(factor, Y), level[:, None]

    def modes(self, factor: Spectral, Y: Array) -> Modes:
        assert factor.left is not None
        U, slack, orthonormal = factor.left
        root = jnp.sqrt(self.weights)
        b = root * self.centre(Y)[0]
        # Projected twice, since U from a Gram matrix is only nearly orthonormal.
        c = adjoint_times(U, b)
        rest = b - times(U, orthonormal * c)
        correction = orthonormal * adjoint_times(U, rest)
        constant = self.design.free.apply(self.design.free.adjoint(root * rest))
        rest -= times(U, correction) + orthonormal * root * constant
        free = self.free_count(factor)
        return Modes(factor, self.weights, U, c + correction, rest, slack, orthonormal, free, self.count)

    def _rotated(self, factor: Direct) -> tuple[Design, Array, Array]:
        """AW, and the Gram matrix and the penalty in the basis W, where both are diagonal."""
        W, A = factor.W, self.design.rotated(factor.W)
        return A, _live_gram(A), matmul(adjoint(W), self.metric(W.T).T)

    def _changes(self, G: Array, Omega: Array) -> tuple[Array, Array | None]:
        return diagnostics.change(G), None if self.penalty is None else diagnostics.change(Omega)

    def eigenvalues(self, factor: Spectral) -> Array:
        return diagnostics.eigenvalues(factor, *self._changes(*self._rotated(factor)[1:]))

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
                H, penalized = diagnostics.response(factor, filter, *self._changes(G, Omega))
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
        inverse = linalg.inverse(
            Omega * (penalized[:, None] & penalized), jnp.diag(penalized).astype(G.dtype)
        )
        null = (jnp.eye(len(G)).astype(G.dtype) - matmul(inverse, Omega)) * free  # It turns as Ω changes.
        pairs = (Omega, penalized), (matmul(adjoint(null), matmul(G, null)), free)
        return sum(linalg.log_det(M, jnp.diag(mask).astype(M.dtype)) for M, mask in pairs)


def _live_gram(A: Design) -> Inexact[Array, "d d"]:
    return A.gram() if A.entries is None else matmul(adjoint(A.entries) * A.weights, A.entries)


def _objective(args: tuple[Primal, Array, Array, Array]) -> Array:
    system, Y, lam, w = args
    residual = system.design.free.remove(Y - system.design.apply(w))
    return inner(residual, system.weights * residual) + lam[..., 0] * system.squared_norm(w)
