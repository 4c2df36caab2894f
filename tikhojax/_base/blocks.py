"""Passes over the rows of a tall matrix, with centring and weighting done a block at a time.

On a CPU this beats one large product twice over: a block stays in cache, so no centred copy of X is
written, and XLA multiplies about twice as fast when the left factor is already transposed in memory.
None of this is meant to be differentiated.
"""

import itertools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from .linalg import adjoint, adjoint_times, matmul

_ROWS = 512
_PANELS = 4  # Only the upper panels of the Gram matrix are computed: 10 blocks of 16.
_NARROW = 128  # Below this many columns, panels cost more than they save.


def _block(i: Array, *arrays: Array) -> list[Array]:
    """Block `i` of each array's rows. The last block overlaps the one before it."""
    return [lax.dynamic_slice_in_dim(x, i * _ROWS, _ROWS) for x in arrays]


def _by_platform(n: int, whole: Callable[[], tuple], blocked: Callable[[], tuple]) -> tuple:
    return whole() if n <= _ROWS else lax.platform_dependent(cpu=blocked, default=whole)


def gram(
    X: Inexact[Array, "n d"],
    mean: Inexact[Array, " d"],
    weights: Float[Array, " n"],
    Y: Inexact[Array, "t n"],
) -> tuple[Inexact[Array, "d d"], Inexact[Array, "t d"]]:
    """AᴴPA and AᴴPy for each y, with A = X − mean and P = diag(weights)."""
    n, d = X.shape

    def whole() -> tuple[Array, Array]:
        A = X - mean
        return matmul(adjoint(A) * weights, A), adjoint_times(A, weights * Y)

    def blocked() -> tuple[Array, Array]:
        panels = _PANELS if d >= _NARROW else 1
        spans = list(itertools.pairwise([8 * round(i * d / panels / 8) for i in range(panels)] + [d]))

        def add(i: Array, sums: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            rows, p, index = _block(i, X, weights, jnp.arange(n))
            p = jnp.where(index >= i * _ROWS, p, 0)
            A = rows - mean
            strips = [
                strip + matmul(lax.optimization_barrier(adjoint(A[:, a:b]) * p), A[:, a:])
                for strip, (a, b) in zip(sums[0], spans, strict=True)
            ]
            return strips, sums[1] + adjoint_times(A, p * lax.dynamic_slice_in_dim(Y, i * _ROWS, _ROWS, 1))

        start = [jnp.zeros((b - a, d - a), X.dtype) for a, b in spans]
        moments = jnp.zeros((len(Y), d), jnp.result_type(X, Y))
        strips, moments = lax.fori_loop(0, -(-n // _ROWS), add, (start, moments))
        upper = jnp.concatenate([jnp.pad(strip, ((0, 0), (d - strip.shape[1], 0))) for strip in strips])
        return jnp.where(jnp.tri(d, k=-1, dtype=bool), adjoint(upper), upper), moments

    return _by_platform(n, whole, blocked)


def rotate(
    X: Inexact[Array, "n d"], mean: Inexact[Array, " d"], scale: Float[Array, " n"], V: Inexact[Array, "d m"]
) -> Inexact[Array, "n m"]:
    """diag(scale) (X − mean) V."""

    def product(X: Array, scale: Array) -> Array:
        return matmul(scale[:, None] * (X - mean), V)

    def blocked() -> tuple[Array]:
        def fill(i: Array, out: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(out, product(*_block(i, X, scale)), i * _ROWS, 0)

        return (lax.fori_loop(0, -(-len(X) // _ROWS), fill, jnp.zeros((len(X), V.shape[1]), X.dtype)),)

    return _by_platform(len(X), lambda: (product(X, scale),), blocked)[0]


def weighted_mean(X: Inexact[Array, "n d"], weights: Float[Array, " n"]) -> Inexact[Array, " d"]:
    """Σ pᵢxᵢ for weights that sum to 1, with an error that follows the spread and not the offset.

    A constant column gives its constant exactly. This one may be differentiated.
    """
    origin = lax.stop_gradient(X[jnp.argmax(weights)])
    return origin + jnp.sum(weights[:, None] * (X - origin), 0)
