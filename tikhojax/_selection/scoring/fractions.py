"""The held-out squared error of ridge at every λ, with no prediction made at any.

Let v be the solution at the least λ, and g its gains. Raising λ by s takes the share qᵢ = s·gᵢ/(1 + s·gᵢ) off
mode i, and the error is a quadratic form in q∘v. By partial fractions,

    qᵢqⱼ = (gⱼqᵢ − gᵢqⱼ)/(gⱼ − gᵢ),

so its double sum over the modes is a single one, whose coefficients hold for every λ. Where gᵢ and gⱼ are
too close to subtract, qᵢqⱼ is (qᵢ² + qⱼ²)/2 to second order in their gap. Everything here is frozen.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from ..._backend.linalg import abs2, adjoint, inner, least_valid, matmul, normalized, safe_divide, times
from ..._base.arrays import eps, where
from ..._dense.factor import ACTIVE, NULL, Spectral
from ..._jax.batching import in_chunks

_WORTH_COMPILING = 2**30  # Multiplications.


def pays(rows: int, modes: int, targets: int, grid: int) -> bool:
    """Whether this takes under half the work of predicting at each λ."""
    own = modes * (2 * modes * targets + rows * (modes + 2 * targets))
    return rows * modes * targets * grid > max(2 * own, _WORTH_COMPILING)


def squared_errors(
    factor: Spectral,
    Z: Inexact[Array, "k m"],
    c: Inexact[Array, "t m"],
    Y: Inexact[Array, "t k"],
    weights: Float[Array, " k"],
    lam: Float[Array, "l #t"],
    pairs: int,
) -> tuple[Float[Array, "l t"], Bool[Array, "l t"]]:
    """Σ weights·|y − Z(gains∘c)|², and whether it has kept two thirds of its digits."""
    lam, e = factor.finite(lam), eps(lam)
    least = least_valid(lam)
    lam = where(lam >= 0, lam, least)
    order = jnp.argsort(lam, 0)
    lam = jnp.pad(jnp.take_along_axis(lam, order, 0), ((1, 0), (0, 0)), constant_values=least)

    gains, penalized = factor.resolvent(least), (factor.kind == ACTIVE) | (factor.kind == NULL)
    g, tolerance = where(penalized, gains, 0), e ** (2 / 3)
    gap = g - g[:, None]
    near = jnp.abs(gap) <= tolerance**0.5 / 2 * jnp.minimum(g, g[:, None])

    # With each mode's predictions at unit length, nothing but y's units gets squared.
    modes, lengths = normalized(Z.T * jnp.sqrt(weights))
    H = matmul(jnp.conj(modes), modes.T)
    H = (H + adjoint(H)) / 2  # The fractions of a pair are large, and cancel only if this is exact.
    apart = where(near, 0, H * safe_divide(g, gap))
    close = where(near & ~jnp.eye(len(g), dtype=bool), H, 0)

    def some(targets: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
        c, Y, own = targets
        v = gains * c * lengths
        r = jnp.sqrt(weights) * Y - matmul(v, modes)
        linear = 2 * (jnp.conj(v) * (times(apart, v) + times(jnp.conj(modes), r))).real
        coupled = (jnp.conj(v) * times(close, v)).real
        quadratic, first = abs2(v) + coupled, inner(r, r)

        grid = (lam if own is None else own.T)[..., None]
        over_modes = inner if own is not None else lambda a, b: times(a, b[:, 0])
        h = 1 / (1 + (grid - least) * g)
        q, rise = (grid - least) * g * h, jnp.diff(grid, axis=0) * g * h[1:] * h[:-1]
        # The changes from each λ to the next are added in turn. A sum for each λ by itself would jitter by
        # the rounding of its largest term, and where the curve is flat that would pass for minima.
        changes = over_modes(linear, rise) + over_modes(quadratic, rise * (q[1:] + q[:-1]))
        error = lax.scan(lambda total, change: (total + change, total + change), first, changes)[1]

        direction, length = normalized(linear)
        squares = first + over_modes(abs2(v), q[1:] ** 2)
        rounding = 16 * e * (squares + length * jnp.sqrt(over_modes(direction**2, q[1:] ** 2)))
        return error.T, (rounding / tolerance + over_modes(jnp.abs(coupled), q[1:] ** 2) / 8 <= error).T

    shared = lam.shape[1] == 1
    found = in_chunks(some, (c, Y, None if shared else lam.T), pairs if shared else -(-pairs // len(lam)))
    error, sure = (jnp.take_along_axis(x.T, jnp.argsort(order, 0), 0) for x in found)
    return error, sure & jnp.all(g > 0, where=penalized)
