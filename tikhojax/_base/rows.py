"""A function of rows, applied a block at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact


def by_row_blocks(
    function: Callable[[Array], Array], X: Inexact[Array, "n d"], size: int
) -> Inexact[Array, "*b n"]:
    """`function(X)`, whose last axis follows the rows, seeing at most `size` at once, in reverse mode too."""
    n = len(X)
    if n <= size:
        return function(X)
    count = -(-n // size)
    size = -(-n // count)
    blocks = jnp.pad(X, ((0, count * size - n), (0, 0)), mode="edge").reshape(count, size, -1)
    out = jnp.moveaxis(lax.map(jax.checkpoint(function), blocks), 0, -2)
    return out.reshape(*out.shape[:-2], count * size)[..., :n]
