"""A cubic spline as a linear model, whose ‖w‖² is ∫f″².

The kernel |a − b|³/12 cancels by the cube of the sites' range over their spacing. These features are a
square root of it, and lose no more than rounding the sites does. On each interval between sites, f″ is a
constant plus a ramp, both of norm 1. Such functions include the natural splines, and so the minimum.
"""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._base.derivatives import frozen
from .._numerics.linalg import safe_divide
from .data import Data
from .design import Dense, Free
from .model import Model


def knots(data: Data) -> Float[Array, " n"]:
    """The sites in order, within the range of those that have weight.

    They are frozen. A site that moves off its knot changes the kernel only at third order.
    """
    x, live = frozen(data.X[:, 0]), data.weights > 0
    return jnp.sort(jnp.clip(x, jnp.min(jnp.where(live, x, jnp.inf)), jnp.max(jnp.where(live, x, -jnp.inf))))


def features(knots: Float[Array, " n"], X: Float[Array, "a 1"]) -> Float[Array, "a m"]:
    """Each of the 2(n − 1) functions is 0 left of its interval, and straight on its right."""
    left, right, h = knots[:-1], knots[1:], jnp.diff(knots)
    t = jnp.where(left > X, 0, jnp.where(right > X, X - left, h))
    share, root = safe_divide(t, h), jnp.sqrt(h)
    constant = root * (share * t / 2 + jnp.where(right > X, 0, X - right))
    return jnp.hstack([constant, 3**0.5 * root * share * t * (share / 3 - 0.5)])


def remainder(knots: Float[Array, " n"], X: Float[Array, "a 1"]) -> Float[Array, " a"]:
    """The prior variance that the features lack: that of Hermite's interpolation, or beyond the ends."""
    x = X[:, 0]
    i = jnp.clip(jnp.searchsorted(knots, x, method="compare_all"), 1, len(knots) - 1)
    a, b = x - knots[i - 1], knots[i] - x
    return jnp.where(a < 0, -a, jnp.where(b < 0, -b, a * safe_divide(b, a + b))) ** 3 / 3


class SplineDesign(Dense):
    """The features at the sites, beside the free straight lines, which are measured from the first knot."""

    dual = True

    @classmethod
    def of(cls, data: Data, model: Model) -> Self:
        A = features(at := knots(data), data.X)
        return cls(Free.of(data.replace(X=data.X - at[0]), model), A, None, A)
