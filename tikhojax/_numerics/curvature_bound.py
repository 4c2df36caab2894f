"""What can be learned about a convex function of one variable from its values and slopes alone.

Each function here treats a whole array of such functions, entry by entry, and none has a derivative.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._base.arrays import eps, where

_SIZES = 2 ** np.arange(-16, 24, 0.25)
_OFFSETS = np.concatenate([-_SIZES[::-1], [0], _SIZES])


def greatest_curvature(
    value: Callable[[Array], Array],
    start: Float[Array, "t n"],
    Y: Float[Array, "t n"],
    weights: Float[Array, " n"],
) -> Float[Array, ""]:
    """The greatest second derivative of `value` where its weighted sum is at most that at `start`.

    It is searched for on a geometric grid about 0 and about Y, and then by halving each entry's steepest
    cell. The restriction gives a finite answer for a loss, such as Poisson's, that has no global bound.
    """
    offsets = jnp.asarray(_OFFSETS, Y.dtype)
    anchors = jnp.stack([jnp.zeros_like(Y), Y])
    slope = jax.grad(lambda f: jnp.sum(value(f)))

    def curvature(f: Array) -> Array:
        return jax.jvp(slope, (f,), (jnp.ones_like(f),))[1]

    def lower(i: Array, least: Array) -> Array:
        return jnp.fmin(least, jnp.nanmin(value(anchors + offsets[i]), 0))

    least = lax.fori_loop(0, len(offsets), lower, value(start))
    ceiling = least + jnp.sum(weights * (value(start) - least), -1, keepdims=True) / weights

    def reach(side: int) -> Array:
        """How far each entry can move to one side below its ceiling, by halving the distance's exponent."""

        def narrow(i: Array, power: Array) -> Array:
            step = jnp.exp2(5 - i.astype(Y.dtype))
            return where(value(start + side * jnp.exp2(power)) <= ceiling, power + step, power - step)

        return start + side * jnp.exp2(lax.fori_loop(0, 24, narrow, jnp.zeros_like(start)))

    low, high = reach(-1), reach(1)

    def steeper(i: Array, best: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, b = (jnp.clip(anchors + offsets[j], low, high) for j in (i, i + 1))
        rise = slope(b) - slope(a) - 8 * eps(Y) * (jnp.abs(slope(a)) + jnp.abs(slope(b)))
        steep = jnp.fmax(curvature(a), where(b > a, rise / (b - a), 0))
        better = (weights > 0) & (steep > best[0]) & (steep < jnp.inf)
        return jax.tree.map(lambda new, old: where(better, new, old), (steep, a, b), best)

    def halve(_: Array, cell: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b = cell
        middle = (a + b) / 2
        left = 2 * slope(middle) > slope(a) + slope(b)
        return where(left, a, middle), where(left, middle, b)

    steep, a, b = lax.fori_loop(0, len(offsets) - 1, steeper, (jnp.zeros_like(anchors), anchors, anchors))
    a, b = lax.fori_loop(0, 16, halve, (a, b))
    return jnp.max(where(steep > 0, jnp.fmax(steep, curvature((a + b) / 2)), 0))
