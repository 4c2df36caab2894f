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
    rng, on_cpu = np.random.default_rng(0), jax.default_backend() == "cpu"
    side = 1500 if on_cpu else 8192
    A = rng.standard_normal((side, side)).astype(work.dtype)
    product = _seconds(jax.jit(lambda A: jnp.matmul(A, A, precision="highest")), jnp.asarray(A))
    if on_cpu:  # The machine's rate is that of the better library.
        product = min(product, _seconds(np.matmul, A, A))
    stream = jnp.asarray(np.tile(A, (16, 1)))
    read = _seconds(jax.jit(lambda M, v: jnp.matmul(M, v, precision="highest")), stream, stream[0])
    total = max(work.flops / (2 * side**3) * product, work.bytes / stream.nbytes * read)
    for size in set(work.eigh):
        M = rng.standard_normal((size, size)).astype(work.dtype)
        total += work.eigh.count(size) * _seconds(jax.jit(jnp.linalg.eigh), jnp.asarray(M @ M.T))
    return total
