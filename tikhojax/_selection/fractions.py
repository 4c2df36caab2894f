"""The held-out squared error of ridge at every λ, with no prediction made at any.

Let v be the solution at the least λ, and g its gains. Raising λ by s takes the share qᵢ = s·gᵢ/(1 + s·gᵢ) off
mode i, and the error is a quadratic form in q∘v. By partial fractions,

    qᵢqⱼ = (gⱼqᵢ − gᵢqⱼ)/(gⱼ − gᵢ),

so its double sum over the modes is a single one, whose coefficients hold for every λ. Where gᵢ and gⱼ are
too close to subtract, qᵢqⱼ is (qᵢ² + qⱼ²)/2 to second order in their gap. Everything here is frozen.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact

from .._base.arrays import eps
from .._base.linalg import abs2, adjoint, adjoint_times, inner, matmul, normalized, safe_divide, times
from .._core.factors import ACTIVE, NULL, Factors
from .scorer import over_grid

_WORTH_COMPILING = 2**30  # Multiplications.


def pays(rows: int, modes: int, targets: int, grid: int) -> bool:
    """Whether this takes under half the work of predicting at each λ."""
    own = modes * (2 * modes * targets + rows * (modes + 2 * targets))
    return rows * modes * targets * grid > max(2 * own, _WORTH_COMPILING)


def squared_errors(
    factors: Factors,
    Z: Inexact[Array, "k m"],
    c: Inexact[Array, "t m"],
    Y: Inexact[Array, "t k"],
    weights: Float[Array, " k"],
    lam: Float[Array, "l #t"],
    pairs: int,
) -> tuple[Float[Array, "l t"], Bool[Array, "l t"]]:
    """Σ weights·|y − Z(gains∘c)|², and whether it has kept two thirds of its digits."""
    lam = factors.finite(lam)
    least = jnp.min(lam, initial=jnp.inf, where=lam >= 0)
    gains, penalized = factors.resolvent(least), (factors.kind == ACTIVE) | (factors.kind == NULL)
    g, e = jnp.where(penalized, gains, 0), eps(lam)
    tolerance, gap = e ** (2 / 3), g - g[:, None]
    near = jnp.abs(gap) <= tolerance**0.5 / 2 * jnp.minimum(g, g[:, None])

    H = matmul(adjoint(Z) * weights, Z)
    H = (H + adjoint(H)) / 2  # The fractions of a pair are large, and cancel only if this is exact.
    apart = jnp.where(near, 0, H * safe_divide(g, gap))
    close = jnp.where(near & ~jnp.eye(len(g), dtype=bool), H, 0)

    def reader(targets: tuple[Array, Array]) -> Callable[[Array], tuple[Array, Array]]:
        v = gains * targets[0]
        r = targets[1] - times(Z, v)
        linear = 2 * (jnp.conj(v) * (times(apart, v) + adjoint_times(Z, weights * r))).real
        coupled, alone = (jnp.conj(v) * times(close, v)).real, abs2(v) * jnp.diagonal(H).real
        first, (direction, length) = inner(r, weights * r), normalized(linear)

        def one(lam: Array) -> tuple[Array, Array]:
            q = (lam - least) * g
            q /= 1 + q
            square = matmul(alone + coupled, q**2)
            error = first + matmul(linear, q) + square
            rounding = 16 * e * (first + square + length * jnp.sqrt(matmul(direction**2, q**2)))
            return error, rounding / tolerance + matmul(jnp.abs(coupled), q**2) / 8 <= error

        return one

    error, sure = over_grid(reader, (c, Y), lam, pairs * (len(lam) if lam.shape[1] == 1 else 1))
    return error, sure & jnp.all(g > 0, where=penalized)
