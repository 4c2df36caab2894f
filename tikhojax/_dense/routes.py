"""The fast ways to factor a dense system: by Cholesky, and by the Gram matrix's eigenvectors.

A route takes a frozen system, its sums, the filter to be served, and whether the factor must serve `modes`
and any targets. A fast route says whether it is `trusted`, and leaves the rest to the plan.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._backend import linalg
from .._backend.linalg import abs2, adjoint, inner, matmul, safe_divide, times
from .._base.arrays import eps
from .._jax.batching import anywhere, lone
from .._numerics import rational
from ..filters import Filter, Tikhonov
from . import dual
from .dual import Dual
from .factor import ACTIVE, NOISE, UNEXPLORED, Cholesky, Left, Spectral, finite
from .primal import Primal, Sums
from .svd import Whitening, from_root, whitening
from .wide import Wide

Route = Callable[[Any, Any, Any, bool], Any]
# A quicker way to a path of ridge for the targets at hand, with no derivative, that suits some data only:
# (system, its sums, every λ, whether to try) ↦ whether it has succeeded, and then its factor.
Shortcut = Callable[[Any, Any, Array, Array], tuple[Bool[Array, ""], Callable[[], Spectral]]]

_BENIGN = 100  # Below this condition number, Cholesky is about as accurate as any solver.


def gram_limit(like: Array) -> float:
    """The largest condition number at which a Gram matrix still gives half the digits."""
    return eps(like) ** -0.5


def _kernel_limit(system: Dual, like: Array) -> float:
    """K is the data, so no route is more accurate. Only near rounding must the spectrum judge λ."""
    return 1 / (8 * NOISE * eps(like) * system.excess)


def estimated_cholesky(
    M: Array, scale: Array, size: Array, cancelled: Array | float = 0.0
) -> tuple[Cholesky, Array]:
    """The factor, and an estimate of the condition number of M with its rows and columns over `size`."""
    factor, shrink = Cholesky.of(M, scale), eps(size) ** 0.5  # That keeps the inverse's powers in range.
    largest, inverse = linalg.norm_estimates(
        lambda v: times(M, v / size) / size,
        lambda v: shrink * size * factor.synthesize(factor.analyse(size * v)),
        start=linalg.probes(len(M), M.dtype),
    )
    condition = (largest + cancelled) * inverse / shrink
    return factor.replace(error=NOISE * eps(size) * condition), condition


def _condition(factor: Spectral, filter: Filter) -> Float[Array, ""]:
    """The most by which a filter's path magnifies the rounding errors of a Gram matrix."""
    return factor.floor / (NOISE * eps(factor.mu)) * jnp.max(factor.amplification(filter), initial=0)


@functools.cache
def flagging(route: Route) -> Route:
    """The fallback of a job whose stable route would not fit: `route`, unresolved where it is not trusted."""

    def flagged(system: Any, sums: Any, filter: Filter, rows: bool) -> Spectral:
        factor = route(system, sums, filter, rows)
        floor = factor.floor * gram_limit(factor.mu) / NOISE
        explained = jnp.any(floor * factor.amplification(filter) > 1) & (system.penalty is None)
        floor = jnp.where(factor.trusted, factor.floor, jnp.where(explained, floor, jnp.inf))
        return factor.replace(trusted=jnp.array(True), floor=floor)

    return flagged


# Tall problems.


def primal_cholesky(system: Primal, sums: Sums, filter: Tikhonov, rows: bool) -> Cholesky:
    G = sums.G
    (scale,) = linalg.reduce_together((lax.max, 0, linalg.diagonal(G).real))
    lam = finite(filter.lam, scale)
    if system.penalty is None:
        M = linalg.add_diagonal(G, lam)
    else:
        M = G + lam * system.penalty._times(jnp.eye(len(G), dtype=G.dtype)).T
    # Cholesky does not mind the columns' units, so its error follows the condition at unit diagonal.
    size = jnp.sqrt(linalg.diagonal(M).real + eps(lam) * abs2(sums.mean))
    factor, condition = estimated_cholesky(M, scale, size)
    moments = factor.analyse(sums.moments)

    # That bounds the error of size·w. Some of it may fall on the coefficient of a small column.
    squares = abs2(factor.synthesize(moments))
    scaled, plain, least = linalg.reduce_together(
        (lax.add, 0, squares * size**2), (lax.add, 0, squares), (lax.min, jnp.inf, size)
    )
    spill = jnp.sqrt(safe_divide(scaled, plain)) / least
    condition *= sums.excess
    trusted = (condition <= _BENIGN) | (condition * jnp.max(spill, initial=1) < gram_limit(lam))
    return factor.replace(moments=moments, trusted=trusted)


def diagonalized(sums: Sums, whiten: Whitening | None, *, cut: bool) -> Spectral:
    """The Gram matrix's eigenvectors, in the penalty's standard form. Free modes are not provided for."""
    G, mean = sums.G, sums.mean
    if whiten is not None:
        G, mean = matmul(adjoint(whiten.T), matmul(G, whiten.T)), matmul(mean, whiten.T)
    factor = Spectral.of(G, eps(G) * inner(mean, mean), 0, cut=cut, excess=sums.excess)
    if whiten is not None:
        factor = factor.replace(basis=matmul(whiten.T, factor.basis), trusted=~jnp.any(whiten.free))
    return factor.replace(moments=factor.analyse(sums.moments))


def least_misfit(factor: Spectral, filter: Filter, total: Float[Array, " t"]) -> Float[Array, "*path t"]:
    """The mean squared residual along a filter's path, as a difference from the targets' mean square."""
    assert factor.moments is not None
    gains = filter._over_path(factor.gains)
    return total - times(abs2(factor.moments), gains * (2 - factor.mu * gains))


def primal_eigh(system: Primal, sums: Sums, filter: Filter, rows: bool, forced: bool = False) -> Spectral:
    factor, limit = diagonalized(sums, whitening(system, sums), cut=forced), gram_limit(sums.G)
    condition, p = _condition(factor, filter), system.weights
    if not rows:
        return factor if forced else factor.replace(trusted=factor.trusted & ~(condition > limit))

    mu, top = factor.mu, factor.floor / (NOISE * eps(p))
    orthonormal = top < limit / 4 * mu[-1]
    shares = [jnp.ones_like(mu)]
    if isinstance(filter, Tikhonov):
        shares.append(factor.gains(filter) * jnp.where(orthonormal, mu, 1))
    W = factor.basis * jnp.where(orthonormal, lax.rsqrt(mu), 1)
    vectors, leverages = system.design.lazily.rotated(jnp.sqrt(p), W, jnp.stack(shares))
    whole = 1 - system.intercept * p
    left = Left(vectors, whole - orthonormal * leverages[:, 0], orthonormal)
    condition = jnp.where(orthonormal, top / mu[-1], condition)

    # 1 − leverage and the residual are differences here, so neither may be small.
    room = jnp.min(whole - leverages[:, 1]) if isinstance(filter, Tikhonov) else 1.0
    total = inner(sums.Y, p * sums.Y)
    cancels = ~orthonormal & jnp.any(least_misfit(factor, filter, total) < 10 * eps(p) * condition * total)
    trusted = factor.trusted if forced else factor.trusted & ~(condition > limit * room) & ~cancels
    return factor.replace(moments=None, left=left, trusted=trusted)


def primal_root(system: Primal, sums: Sums, filter: Filter, rows: bool) -> Spectral:
    """The stable route from the Gram matrix's own triangle: for any weights of a penalty, but no `rows`."""
    size = jnp.sqrt(linalg.diagonal(sums.G).real + eps(sums.G) * abs2(sums.mean))
    condition = estimated_cholesky(sums.G, jnp.max(size) ** 2, size)[1] * sums.excess
    trusted = condition < gram_limit(size)
    R = jnp.where(trusted, adjoint(linalg.cholesky(sums.G)), 0)
    factor = from_root(R, sums.mean, whitening(system, sums))[0]
    return factor.replace(moments=factor.analyse(sums.moments), trusted=trusted)


def primal_eigh_forced(system: Primal, sums: Sums, filter: Filter, rows: bool) -> Spectral:
    return primal_eigh(system, sums, filter, rows, forced=True)


# Kernels and wide problems.


def _dual_cholesky(system: Dual, sums: dual.Sums, filter: Tikhonov, limit: float) -> Cholesky:
    scale = jnp.max(linalg.diagonal(sums.M).real) + sums.cancelled
    lam = finite(filter.lam, scale)
    M = system.shifted(sums.M, scale, lam)
    factor, condition = estimated_cholesky(M, scale, jnp.sqrt(scale + lam), sums.cancelled / (scale + lam))
    return factor.replace(trusted=condition < limit)


def kernel_cholesky(system: Dual, sums: dual.Sums, filter: Tikhonov, rows: bool) -> Cholesky:
    return _dual_cholesky(system, sums, filter, _kernel_limit(system, sums.M))


def wide_cholesky(system: Wide, sums: dual.Sums, filter: Tikhonov, rows: bool) -> Cholesky:
    return _dual_cholesky(system, sums, filter, gram_limit(sums.M))


def dual_eigh(system: Dual, sums: dual.Sums, filter: Filter, rows: bool, cut: bool = True) -> Spectral:
    if not system.padded and not system.N.size:
        return Spectral.of(sums.M, sums.cancelled, 0, cut=cut)
    # Centring leaves the absent modes at 0, where they would mix with small eigenvalues. Below the whole
    # spectrum they cannot.
    size, cancelled = linalg.normalized(sums.M.ravel())[1], sums.cancelled
    below = -1.1 * jnp.where(size + cancelled > 0, size + cancelled / 8, 1)
    absent = jnp.sum(~system.live) + system.free_count()
    return Spectral.of(system.shifted(sums.M, below), cancelled, absent, cut=cut, excess=system.excess)


def wide_eigh(system: Wide, sums: dual.Sums, filter: Filter, rows: bool) -> Spectral:
    factor = dual_eigh(system, sums, filter, rows, cut=False)
    return factor.replace(trusted=~(_condition(factor, filter) > gram_limit(sums.M)))


# Shortcuts.


def _by_shifts(
    apply: Callable[[Array], Array],
    shifted: Callable[[Array], Array],
    cancelled: Array,
    B: Array,
    lam: Array,
    limit: Array | float,
    wanted: Array,
) -> tuple[Array, Callable[[], Spectral]]:
    """The spectrum on a subspace that holds every solution, if the condition number is under the `limit`."""
    m, dtype = B.shape[1], jax.eval_shape(shifted, cancelled).dtype
    B = B.astype(dtype) if jnp.can_cast(B.dtype, dtype) else jnp.vstack([B.real, B.imag])
    top = linalg.top_eigenvalue(apply, linalg.probes(m, dtype)) + cancelled
    # A `vmap` over λ or over y shares one eigendecomposition.
    (lam, B), alone = lone(top, (lam, B))
    lam = jnp.where(lam >= 0, lam, linalg.least_valid(lam)).ravel()
    ritz = rational.ritz_pairs(
        lambda v: apply(v) / top,
        lambda shift: shifted(shift * top) / top,
        B,
        jnp.minimum(lam / top, 1 / eps(lam)),
        jnp.asarray(2 / limit, lam.dtype),
        alone & wanted,
    )

    def factor() -> Spectral:
        spare, found = m - len(ritz.values), jnp.arange(m) < ritz.found
        mu, basis = jnp.pad(top * ritz.values, (0, spare)), jnp.pad(ritz.vectors.T, ((0, 0), (0, spare)))
        kind = jnp.where(found, ACTIVE, UNEXPLORED).astype(jnp.int8)
        return Spectral(jnp.array(True), basis, found * mu, kind, NOISE * eps(mu) * top, jnp.zeros_like(top))

    return alone & ritz.solved, factor


def primal_shifts(system: Primal, sums: Sums, lam: Array, wanted: Array) -> tuple[Array, Callable]:
    G, cancelled = sums.G, eps(lam) * inner(sums.mean, sums.mean)
    matrix = functools.partial(times, G), functools.partial(linalg.add_diagonal, G), cancelled
    solved, spectrum = _by_shifts(*matrix, sums.moments, lam, gram_limit(G) / sums.excess, wanted)
    return solved, lambda: (factor := spectrum()).replace(moments=factor.analyse(sums.moments))


def dual_shifts(system: Dual, sums: dual.Sums, lam: Array, wanted: Array) -> tuple[Array, Callable]:
    M, scale = sums.M, jnp.max(linalg.diagonal(sums.M).real) + sums.cancelled
    return _by_shifts(
        lambda v: times(M, v) + scale * (v - system.live * system.project(v)),
        functools.partial(system.shifted, M, scale),
        sums.cancelled,
        system.reduced(system.centre(sums.Y)[0]),
        lam,
        _kernel_limit(system, M) if system.null_matters else gram_limit(M),
        wanted,
    )


def _graded_limit(like: Array) -> float:
    return 1 / (16 * NOISE * eps(like))


def primal_graded(system: Primal, sums: Sums, lam: Array, wanted: Array) -> tuple[Array, Callable]:
    """For a Gram matrix whose condition number κ comes of its diagonal, which Cholesky does not mind.

    The eigenvectors are those of T = (G + σ)⁻¹, with σ halfway down the spectrum. Both ends then lose a
    factor √κ of their accuracy, as in an SVD. The moments pass through T too, so that they err in step.
    """
    G, diagonal, cancelled = sums.G, linalg.diagonal(sums.G).real, eps(lam) * inner(sums.mean, sums.mean)
    lam, alone = lone(diagonal[0], linalg.least_valid(lam))
    high, low = jnp.max(diagonal), jnp.min(diagonal) + lam

    def attempt() -> Spectral:
        shift, size = jnp.sqrt(high) * jnp.sqrt(low), jnp.sqrt(diagonal + lam)
        W = linalg.inverse_cholesky(linalg.add_diagonal(G / shift, 1.0))
        T = matmul(W, adjoint(W))
        negated, basis = linalg.eigh(-T)
        mu, kind = -shift / negated - shift, jnp.full(len(G), ACTIVE, jnp.int8)
        top, moments = mu[0] + cancelled, times(matmul(adjoint(basis / -negated), T), sums.moments)
        factor = Spectral(alone, basis, mu, kind, NOISE * eps(G) * top, jnp.zeros_like(top), moments=moments)
        largest, inverse = linalg.norm_estimates(
            lambda v: times(G, v / size) / size,
            lambda v: size * factor.solve(lam[None], size * v),
            start=linalg.probes(len(G), G.dtype),
        )
        condition = top / (mu[-1] + lam)
        error = sums.excess * jnp.maximum(largest, 1) * jnp.sqrt(jnp.maximum(inverse, 1) * condition)
        return factor.replace(trusted=(error < gram_limit(G)) & (condition < _graded_limit(G)))

    wanted &= alone & ~anywhere(~((high > gram_limit(G) / 16 * low) & (high < _graded_limit(G) * low)))
    factor = lax.cond(wanted, attempt, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt)))
    return alone & factor.trusted, lambda: factor


def worth_grading(sums: Sums, lam: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether the Gram matrix's own eigenvectors may fail where `primal_graded` would not, given those."""
    G, low = sums.G, gram_limit(sums.G) / 2
    top = linalg.top_eigenvalue(functools.partial(times, G), linalg.probes(len(G), G.dtype))
    top += eps(lam) * inner(sums.mean, sums.mean)
    lam, alone = lone(top, lam)

    def by_estimate() -> Array:
        condition = estimated_cholesky(linalg.add_diagonal(G, lam), top, jnp.sqrt(top + lam))[1]
        return ~anywhere(~((condition > low) & (condition < _graded_limit(G))))

    return lax.cond(alone & anywhere(top > low * lam), by_estimate, lambda: jnp.array(False))
