"""Squared distances between two sets of points, right however far they lie from the origin."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from .._base.batching import anywhere
from .._base.derivatives import frozen
from .linalg import inner, times

_FEW = 16  # Up to this many features, subtracting is as fast as a matrix product.
_CANCELLATION = 16  # The product is used if it magnifies no rounding error more than this.


def squared_distances(
    A: Inexact[Array, "a d"], B: Inexact[Array, "b d"], lengthscale: Float[Array, "*#d"], *, smooth: bool
) -> Float[Array, "a b"]:
    """‖(aᵢ − bⱼ)/lengthscale‖². With `smooth`, values under 1 need only absolute accuracy."""
    same = A is B
    scale = jnp.broadcast_to(1 / lengthscale, A.shape[1:])
    if jnp.iscomplexobj(A) or jnp.iscomplexobj(B):
        A, B, scale = jnp.hstack([A.real, A.imag]), jnp.hstack([B.real, B.imag]), jnp.tile(scale, 2)
    if len(scale) <= _FEW:
        return _by_differences(A, B, scale)

    centre = frozen(jnp.mean(B, 0))
    a, b = (A - centre) * scale, (B - centre) * scale
    sizes = inner(a, a)[:, None] + inner(b, b)
    diagonal = jnp.eye(len(A), len(B), dtype=bool) & same
    quick = jnp.where(diagonal, 0, jnp.maximum(sizes - 2 * times(b, a), 0))
    cancels = frozen(sizes > _CANCELLATION * (quick + smooth)) & ~diagonal
    return lax.cond(anywhere(cancels), lambda: _by_differences(A, B, scale), lambda: quick)


@jax.checkpoint
def _by_differences(A: Float[Array, "a d"], B: Float[Array, "b d"], scale: Float[Array, " d"]) -> Array:
    @jax.checkpoint
    def add(total: Array, feature: tuple[Array, Array, Array]) -> tuple[Array, None]:
        a, b, s = feature
        return total + ((a[:, None] - b) * s) ** 2, None

    unroll = 1 if len(A) * len(B) <= 2**20 else 8  # Unrolling pays only once the total outgrows the cache.
    return lax.scan(add, jnp.zeros((len(A), len(B)), A.dtype), (A.T, B.T, scale), unroll=unroll)[0]
