"""The least time in which this machine could do a given amount of work, from rates measured on the spot."""

import timeit
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Work(NamedTuple):
    flops: float = 0  # In matrix products: 2mnk for m × k by k × n, and half that if the result is symmetric.
    bytes: float = 0  # Read from and written to main memory.
    eigh: tuple[int, ...] = ()  # The side of each symmetric eigendecomposition.
    dtype: str = "float64"


def _seconds(function, *args):
    jax.block_until_ready(function(*args))
    return min(timeit.repeat(lambda: jax.block_until_ready(function(*args)), number=1, repeat=3))


def floor(work):
    """The larger of the arithmetic's time and the memory's, plus that of the eigendecompositions."""
    on_cpu = jax.default_backend() == "cpu"
    side, product = 1500 if on_cpu else 8192, jax.jit(lambda A, B: jnp.matmul(A, B, precision="highest"))

    def square(size):
        return jax.random.normal(jax.random.key(0), (size, size), work.dtype)

    A = square(side)
    multiply = _seconds(product, A, A)
    if on_cpu:  # The machine's rate is that of the better library.
        multiply = min(multiply, _seconds(np.matmul, np.asarray(A), np.asarray(A)))
    stream = jnp.tile(A, (16 if on_cpu else 4, 1))
    read = _seconds(product, stream, A[0])
    total = max(work.flops / (2 * side**3) * multiply, work.bytes / stream.nbytes * read)
    for size in set(work.eigh):
        total += work.eigh.count(size) * _seconds(jax.jit(jnp.linalg.eigh), square(size))  # It symmetrizes.
    return total
