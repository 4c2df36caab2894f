"""What scores read from a `Diagonalized` factor. See `Offers`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact

from .._backend.linalg import abs2, inner, matmul, safe_divide, safe_sqrt
from .._base.arrays import eps, where
from .._dense.diagnostics import View
from .._dense.factor import ACTIVE, FREE, Spectral
from ..filters import Filter, Tikhonov
from .transform import Diagonalized, Transformed

_MANY = 2**17  # From so many modes, it pays to condense them before scoring a grid.
_BLOCK = 4096


class _Modes(NamedTuple):
    """What is read of `Modes`."""

    view: Callable[[Filter], View]
    picard: Float[Array, "t n"]


def eigenvalues(system: Transformed, factor: Spectral) -> Array:
    return system.sums().mu


def modes(system: Transformed, factor: Diagonalized, Y: Array) -> Any:
    t, n = Y.shape
    many = n >= _MANY and t <= 8 and factor.mu.dtype == np.float64
    return _Modes(views(system, factor, Y, many), jnp.abs(system.coefficients(system.centre(Y)[0])))


def views(
    system: Transformed, factor: Diagonalized, Y: Array, condensed: bool = False
) -> Callable[[Filter], View]:
    (Y, level), symbols, harmonics = system.centre(Y), system.sums(), system.harmonics
    c, mu, n, free = system.coefficients(Y), symbols.mu, Y.shape[-1], system.free_count(factor)
    fitted = (factor.kind == FREE) | (jnp.arange(n) < system.intercept)
    poles, counts, squares = where(fitted, jnp.inf, mu), 1, abs2(c)
    nodes, margin = poles, where(free + factor.count(ACTIVE) == n, factor.bottom, 0)
    if condensed:  # |h|² spans 104 octaves at most, and Ω its own.
        span = 2 * getattr(system.penalty, "order", 0) * max(harmonics.sides).bit_length()
        nodes, counts, squares = _condensed(poles, c, factor.top, 108 + span)

    def read(gains: Array, left: Array, common: Any, room: Array, square: Array, least: float) -> View:
        """1 − φ is `left` times `common`, which GCV and LOO cancel to have their limits at λ = 0."""
        reduced, slack = harmonics.synthesize(left * c) * n**0.5, harmonics.diagonal(left)
        return View(
            residual=common * reduced,
            inflated=safe_divide(reduced, room),
            dof=free + jnp.sum(mu * gains),
            leverage=1 - common * slack,
            vector=safe_sqrt(mu) * gains * c,
            squared_norm=lambda z: inner(z, z),
            left_out=reduced / slack,
            misfit=common**2 * square,
            gcv=where(room > least, safe_divide(square, room**2), jnp.inf),
        )

    def of_ridge(lam: Array) -> View:
        def left(mu: Array) -> Array:
            return where(mu + lam == 0, 1, lam + margin) / where(mu + lam == 0, 1, mu + lam)

        some, common = left(nodes), where(margin > 0, safe_divide(lam, lam + margin), 1)
        sums = jnp.sum(counts * some) / n, jnp.sum(squares * some**2, -1)
        log_det = -jnp.sum(counts * jnp.log(where(jnp.isinf(nodes), 1, some)))
        found = read(safe_divide(1, mu + lam), left(poles), common, *sums, 0)
        return found._replace(objective=jnp.sum(squares * some, -1), log_det=log_det)

    def view(filter: Filter) -> View:
        if isinstance(filter, Tikhonov):
            return of_ridge(factor.finite(filter.lam))
        filter = filter._at_top(jnp.max(mu))
        gains, left = filter._gain(mu), where(fitted, 0, filter._remainder(mu))
        gains = where(jnp.isinf(gains), 0, gains)
        found = read(gains, left, 1, jnp.mean(left), inner(left * c, left * c), 4 * eps(mu))
        h, omega, _ = symbols
        gains = safe_divide(gains, omega) + safe_divide(1, (factor.kind == FREE) * abs2(h))
        w = harmonics.synthesize(harmonics.convolved(jnp.conj(h), gains * c))
        return found._replace(left_out=None, solution=system.solution(w, level))

    return view


def _condensed(
    mu: Float[Array, " n"], c: Inexact[Array, "t n"], top: Array, octaves: int
) -> tuple[Array, ...]:
    """Far fewer nodes, and their weights in Σ f(μ) and in Σ f(μ)|c|², to 11 digits for an f smooth in log μ.

    The leading bits of a float64 put each μ in one of 64 bins to an octave, where f is interpolated from five
    Chebyshev nodes. 0 and ∞ get a bin each, and so many `octaves` below `top` hold all the others.
    """
    count, width, nodes = 64 * octaves, 2**46, np.cos(np.pi * (np.arange(5) + 0.5) / 5)
    first = lax.bitcast_convert_type(top, np.int64) // width + 2 - count

    def add(k: Array, moments: Array) -> Array:
        some, c_some = (lax.dynamic_slice_in_dim(x, k * _BLOCK, _BLOCK, -1) for x in (mu, c))
        fresh = jnp.arange(_BLOCK) >= (k + 1) * _BLOCK - len(mu)  # The last block overlaps the one before.
        bits = lax.bitcast_convert_type(some, np.int64)
        t = (bits & (width - 1)) * (2 / width) - 1
        terms = jnp.stack([fresh * mass * t**j for mass in (1, *abs2(c_some)) for j in range(5)], -1)
        return moments.at[jnp.clip((bits >> 46) - first, 0, count - 1)].add(terms, mode="promise_in_bounds")

    moments = lax.fori_loop(0, -(-len(mu) // _BLOCK), add, jnp.zeros((count, 5 * (1 + len(c)))))
    places = (first + jnp.arange(count)[:, None]) * width + ((nodes + 1) / 2 * width).astype(np.int64)
    places = lax.bitcast_convert_type(jnp.maximum(places, 0), np.float64).at[0].set(0).at[-1].set(jnp.inf)
    to_nodes = jnp.asarray(np.linalg.inv(np.vander(nodes, increasing=True)))
    weights = matmul(moments.reshape(count, -1, 5), to_nodes).swapaxes(0, 1).reshape(-1, 5 * count)
    return places.ravel(), weights[0], weights[1:]
