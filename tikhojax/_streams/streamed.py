"""The normal equations of a `Streamed` design BT, and the routes that factor them.

Sums are taken of B and mixed afterwards, which magnifies their rounding errors. So the error of the result
is estimated. If it breaks the accuracy promise, the solution is refined by one more pass, or else the rows
are factored stably.
"""

# A system is handed only the factors of its own routes, so its methods name those.
# pyright: reportIncompatibleMethodOverride=false

from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._backend import blocks, factorizations
from .._backend.linalg import abs2, adjoint, adjoint_times, inner, matmul, safe_divide, times
from .._base.arrays import all_finite, eps, where
from .._dense import gram, svd
from .._dense.diagnostics import View
from .._dense.factor import ACTIVE, FREE, NOISE, Direct, Spectral, StreamedPass
from .._dense.primal import Primal, Sums
from .._dense.route import Request
from .._jax.batching import anywhere
from .._numerics.roots import accurate_root
from ..filters import Filter, Tikhonov
from .design import SAMPLE, Streamed, sample

_ROUNDING = 2  # A sum over the rows is typically off by this many times eps, for terms of size 1.
_CHEAP = 2**24  # Up to this many entries another pass takes no time, so more is asked than is promised.
_MOST_REFINED = 4  # With more targets than this, refining a path costs more than factoring stably.


class _Damping(NamedTuple):
    """Rounding errors follow the size of what is summed, so B's few largest directions are damped."""

    V: Inexact[Array, "d r"]
    by: Float[Array, " r"]

    @staticmethod
    def of(design: Streamed) -> "_Damping":
        count = min(design.size // 60, SAMPLE // 4)  # So few that they add a twentieth to a pass.
        if not count:
            return _Damping(
                jnp.zeros((design.size, 0), design.shift.dtype), jnp.ones(0, design.weights.dtype)
            )
        B, p = sample(design.features, design.X, design.weights)
        _, sigma, Vh = factorizations.svd(jnp.sqrt(p)[:, None] * (B - design.shift), rough=True)
        return _Damping(adjoint(Vh[:count]), jnp.maximum(safe_divide(sigma[count], sigma[:count]), 0.01))

    def __call__(self, B: Inexact[Array, "*b d"], *, undo: bool = False) -> Inexact[Array, "*b d"]:
        return B + matmul(matmul(B, self.V) * ((1 / self.by if undo else self.by) - 1), adjoint(self.V))


class DampedSums(NamedTuple):
    mixed: Sums
    G: Inexact[Array, "d d"]  # Of the damped B.
    sizes: Float[Array, " d"]  # The mean squares of its columns.
    T: Inexact[Array, "d d"]  # What takes it to the features.
    drift: Inexact[Array, " d"]
    damping: _Damping


class StreamedPrimal(Primal):
    def known_slope(self, factor: Direct, Y: Array, lam: Array) -> None:
        return None

    def refinable(self, factor: Direct, lam: Array) -> bool:
        return False

    def informed(self, factor: Direct) -> Self:
        return self.replace(design=self.design.with_drift(_pass(factor).drift))

    def _summed(self, columns: Callable[[Array], Array], Y: Array) -> tuple[Array, ...]:
        """The Gram matrix, the moments and the mean of `columns(X)`, centred if need be, and their error."""
        design, ones = self.design, jnp.full((1, Y.shape[1]), self.intercept, Y.dtype)
        G, moments, _ = found = blocks.gram_of(
            columns, self.weights, jnp.vstack([Y, ones]), design.X, size=design.block_size
        )
        mean = jnp.conj(moments[-1] if jnp.iscomplexobj(G) else moments[-1].real)
        return G - jnp.conj(mean)[:, None] * mean, moments[:-1], mean, found.error

    def sums(self, Y: Array) -> Any:
        design, Y, damping = self.design, self.centre(Y)[0], _Damping.of(self.design)
        G, moments, drift, error = self._summed(lambda X: damping(design.block(X)), Y)
        sizes, drift = jnp.diagonal(G).real + abs2(drift), damping(drift, undo=True)
        T = design.features._mix(damping(jnp.eye(len(G), dtype=G.dtype), undo=True))
        mean = design.features._mix(design.shift + drift)
        mixed = Sums(matmul(adjoint(T), matmul(G, T)), adjoint_times(T, moments), mean, Y, error)
        return DampedSums(mixed, G, sizes, T, drift, damping)

    def plain_sums(self, Y: Inexact[Array, "t n"]) -> tuple[Sums, Inexact[Array, " d"]]:
        """The sums of the features themselves, for the routes that are forced, and the drift."""
        design, drift = self.design, self.design.drift
        G, moments, _, error = self._summed(lambda X: design.features._mix(design.block(X) - drift), Y)
        return Sums(G, moments, design.features._mix(design.shift + drift), Y, error), drift

    def refined(self, factor: Direct, lam: Array, x: Array, residual: Callable[[], Array]) -> Array:
        refine, step = _pass(factor).refine, lambda: factor.solve(lam, residual())
        return lax.cond(anywhere(refine), lambda: where(refine, x + step(), x), lambda: x)

    def inverse(self, factor: Direct, lam: Array, v: Array, *, adjoint: bool = False) -> Array:
        x = factor.solve(lam, v)
        return self.refined(factor, lam, x, lambda: v - self.matvec(lam, x))

    def moments(self, factor: Spectral, Y: Array) -> Array:
        if factor.moments is not None:
            return factor.moments
        moments = -factor.analyse(self.design.gradient(Y, None))

        def corrected() -> Array:
            """Taken again from a residual, so that their error follows its size and not that of y."""
            z = factor.resolvent(eps(factor.mu) * factor.top) * moments
            return factor.lengths**2 * z - factor.analyse(self.design.gradient(Y, factor.synthesize(z)))

        stable = _pass(factor).stable
        return lax.cond(anywhere(stable), lambda: where(stable, corrected(), moments), lambda: moments)


def _pass(factor: Direct) -> StreamedPass:
    return cast(StreamedPass, factor.streamed)


def _finished(
    factor: Direct, drift: Array, least: Array, rows: bool, stable: bool = False, refine: Any = False
) -> Any:
    streamed = StreamedPass(drift, jnp.asarray(stable), jnp.asarray(refine), least)
    return factor.replace(streamed=streamed, moments=None if rows else factor.moments)


def _least(factor: Spectral, filter: Filter) -> Float[Array, ""]:
    return jnp.maximum(1 / jnp.max(factor.amplification(filter), initial=0), eps(factor.mu) * factor.top)


def streamed_cholesky(system: StreamedPrimal, request: Request) -> Direct:
    plain, drift = system.plain_sums(request.sums.mixed.Y)
    return _finished(gram.primal_cholesky(system, request._replace(sums=plain)), drift, request.least, False)


def streamed_eigh_forced(system: StreamedPrimal, request: Request) -> Spectral:
    if system.penalty is not None:
        return streamed_eigh(system, request)
    plain, drift = system.plain_sums(request.sums.mixed.Y)
    factor = gram.diagonalized(system, plain, None, cut=True)
    return _finished(factor, drift, _least(factor, request.hardest), request.rows)


def streamed_eigh(system: StreamedPrimal, request: Request) -> Spectral:
    sums, filter, rows = request.sums, request.hardest, request.rows
    factor, Y = (
        gram.diagonalized(system, sums.mixed, svd.whitening(system, sums.mixed), cut=False),
        sums.mixed.Y,
    )
    error, rate = _errors(system.weights, factor, filter, sums.T, sums.sizes * sums.mixed.excess, Y)
    tolerance = system.given_eps ** (0.5 if len(system.weights) * len(sums.G) > _CHEAP else 0.8)
    refinable, accurate = isinstance(filter, Tikhonov) and len(Y) <= _MOST_REFINED, error < tolerance
    trusted = factor.trusted & (accurate | refinable & (rate < tolerance**0.5) & (error * rate < tolerance))
    if rows:  # The residuals are differences, so they must not be small.
        total = inner(Y, system.weights * Y)
        trusted &= ~jnp.any(gram.least_misfit(factor, filter, total) < tolerance**0.5 * total)
        trusted &= rate < tolerance**0.5
    factor = factor.replace(trusted=trusted)
    return _finished(factor, sums.drift, _least(factor, filter), rows, refine=~accurate)


def streamed_svd(system: StreamedPrimal, request: Request) -> Spectral:
    sums, filter, rows = request.sums, request.hardest, request.rows
    design, mixed = system.design, sums.mixed
    rough = sums.damping(adjoint(sums.damping(sums.G, undo=True)), undo=True)
    columns = lambda X: design.block(X) - sums.drift  # noqa: E731
    R, c = accurate_root(columns, rough, system.weights, mixed.Y, design.X, size=design.block_size)
    factor, U = svd.from_root(
        design.features._mix(R), mixed.mean, svd.whitening(system, mixed), system.digits
    )
    moments = factor.lengths * adjoint_times(U, c) * where(all_finite(sums.G), 1, jnp.nan)
    factor = factor.replace(moments=moments.astype(mixed.moments.dtype))
    return _finished(factor, sums.drift, _least(factor, filter), rows, stable=True)


def _errors(
    weights: Array, factor: Spectral, filter: Filter, T: Array, sizes: Array, Y: Array
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The solution's relative error, and the factor by which a refinement shrinks it.

    Entry (i, j) of the matrix that T mixed is taken to be off at random, as √(sizesᵢ·sizesⱼ).
    """
    assert factor.moments is not None
    unit, amplification = eps(sizes), jnp.max(factor.amplification(filter), initial=0)
    directions = times(T, factor.basis.T)
    exposure, gains = times(abs2(directions), sizes), filter._over_path(factor.gains)
    slopes = jnp.abs(gains) if isinstance(filter, Tikhonov) else amplification
    ordinary = factor.floor / NOISE * amplification
    rate = ordinary + _ROUNDING * unit * jnp.sum(slopes * exposure)
    if not len(Y):
        return rate, rate
    z = gains[..., None, :] * factor.moments
    push = matmul(abs2(matmul(z, directions)), sizes) + inner(Y, weights * Y)
    error = jnp.sqrt(jnp.max(safe_divide(push, inner(z, z)), initial=0) * jnp.sum(slopes**2 * exposure))
    return ordinary + _ROUNDING * unit * error, rate


def modes(system: StreamedPrimal, factor: Spectral, Y: Array) -> Any:
    A, Y = system.design.rotated(factor.basis), system.centre(Y)[0]
    moments = system.moments(factor, Y)
    z = _seen(factor, factor.resolvent(_pass(factor).least)) * moments
    residual = Y - A.apply(z)
    anchor = z, inner(residual, system.weights * residual)
    return StreamedModes(factor, A, Y, moments, anchor, system.free_count(factor), system.count)


class StreamedModes(eqx.Module):
    """What `Modes` is, with everything as long as the rows computed only if it is read."""

    factor: Spectral
    A: Streamed  # In the factor's basis.
    Y: Inexact[Array, "t n"]  # Centred.
    moments: Inexact[Array, "t d"]
    # One fit whose mean squared residual was summed over the rows. Every other's is found from it.
    anchor: tuple[Inexact[Array, "t d"], Float[Array, " t"]]
    free: Array | int
    count: Array

    @property
    def orthonormal(self) -> Bool[Array, ""]:
        return jnp.array(True)

    @property
    def picard(self) -> Float[Array, "t d"]:
        return safe_divide(jnp.abs(self.moments), self.factor.lengths)

    @property
    def vectors(self) -> Inexact[Array, "n d"]:
        unit = safe_divide(1, self.factor.lengths)
        return jnp.sqrt(self.A.weights)[:, None] * self.A.each(lambda A: A * unit)

    def view(self, filter: Filter) -> View:
        factor, A, n, (z0, misfit0) = self.factor, self.A, self.count, self.anchor
        if isinstance(filter, Tikhonov):
            filter = filter._with(factor.finite(filter.lam))
        active, gains = factor.kind == ACTIVE, _seen(factor, factor.gains(filter))
        z, mu = gains * self.moments, where(factor.kind == FREE, 1, factor.mu)
        residual = self.Y - A.apply(z)
        leverage = A.weights * (len(A.free) + A.each(lambda A: times(abs2(A), gains)))
        dof = self.free + jnp.sum(active * factor.mu * gains)
        misfit = jnp.maximum(misfit0 + inner(z - z0, mu * (z + z0) - 2 * self.moments), 0)
        view = View(residual, residual / (1 - dof / n), dof, leverage, z * active, lambda z: inner(z, z))
        view = view._replace(misfit=misfit, gcv=misfit / (1 - dof / n) ** 2)
        if not isinstance(filter, Tikhonov):
            return view
        objective = misfit + filter.lam * inner(view.vector, view.vector)
        log_det = -jnp.sum(jnp.log(where(active, filter.lam * gains, 1)))
        return view._replace(left_out=_left_out(residual, leverage), objective=objective, log_det=log_det)

    def left_out(self, lam: Float[Array, "l #t"], p: Float[Array, " b"], A: Array, Y: Array) -> Array:
        """The leave-one-out residuals of a block A, whose centred targets are Y, in the shape (l, t, b)."""
        gains = _seen(self.factor, self.factor.resolvent(self.factor.finite(lam)[..., None]))
        leverage = p * (len(self.A.free) + times(abs2(A), gains))
        return _left_out(Y - times(A, gains * self.moments), leverage)


def _seen(factor: Spectral, gains: Float[Array, "*b d"]) -> Float[Array, "*b d"]:
    return where((factor.kind == ACTIVE) | (factor.kind == FREE), gains, 0)


def _left_out(residual: Array, leverage: Array) -> Array:
    # Where a row is all but interpolated, 1 − leverage is rounding error: better no score than that.
    return residual / where(1 - leverage > eps(leverage) ** 0.5, 1 - leverage, jnp.nan)
