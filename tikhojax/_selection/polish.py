"""The minimum of a smooth function between two grid points, or where it crosses a level.

A score is analytic in log λ, with its singularities near ±πi, so on a short stretch its Chebyshev
interpolant is the score to the last digit. One more batched evaluation thus does the work of a whole
sequential search, for every target at once, and the result is differentiated through values alone.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._base.derivatives import frozen
from .._numerics.linalg import matmul, safe_divide


def polish(
    function: Callable[[Float[Array, "l t"]], Float[Array, "l t"]],
    low: Float[Array, " t"],
    high: Float[Array, " t"],
    level: Float[Array, " #t"] | None = None,
) -> tuple[Float[Array, " t"], Float[Array, " t"]]:
    """The λ in [low, high] at which `function` is least, or rises through `level`; and its value there."""
    dtype, degree = low.dtype, 16 if low.dtype == np.float64 else 8
    nodes = -np.cos(np.pi * np.arange(degree + 1) / degree)
    start, stop = jnp.log(frozen(low)), jnp.log(frozen(high))
    lam = lambda x: jnp.exp(start + (stop - start) * (x + 1) / 2)  # noqa: E731
    values = function(lam(jnp.asarray(nodes, dtype)[:, None]))

    # To Chebyshev coefficients first: they fall so fast that the powers of x then cancel nothing.
    middle, series = frozen(values[degree // 2]), np.polynomial.chebyshev
    to_series = np.linalg.inv(series.chebvander(nodes, degree))
    to_powers = np.stack(
        [np.pad(series.cheb2poly(np.eye(k + 1)[k]), (0, degree - k)) for k in range(degree + 1)], 1
    )
    powers = matmul(
        jnp.asarray(to_powers[::-1], dtype), matmul(jnp.asarray(to_series, dtype), values - middle)
    )
    curve = lambda x: jnp.polyval(powers, x, unroll=1)  # noqa: E731

    if level is None:
        equation = lambda x: jax.jvp(curve, (x,), (jnp.ones_like(x),))[1]  # noqa: E731
        best = jnp.argmin(values, 0)
        bracket = tuple(jnp.asarray(nodes, dtype)[jnp.clip(best + side, 0, degree)] for side in (-1, 1))
    else:
        equation = lambda x: curve(x) - (level - middle)  # noqa: E731
        bracket = -jnp.ones_like(middle), jnp.ones_like(middle)

    def bisect(equation: Callable[[Array], Array], _: Array) -> Array:
        def halve(_: int, ends: tuple[Array, ...]) -> tuple[Array, ...]:
            x = (ends[0] + ends[1]) / 2
            beyond = equation(x) > 0
            return jnp.where(beyond, ends[0], x), jnp.where(beyond, x, ends[1])

        return lax.fori_loop(0, jnp.finfo(dtype).nmant, halve, bracket)[0]

    x = lax.custom_root(
        equation, bracket[0], bisect, lambda slope, b: safe_divide(b, slope(jnp.ones_like(b)))
    )
    return lam(x), middle + curve(x)
