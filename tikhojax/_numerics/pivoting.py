"""Drawing rows to serve as centres."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from .._backend import blocks
from .._backend.linalg import abs2, matmul
from .._base.arrays import eps, where
from .._jax.derivatives import frozen
from .._jax.jit import compiled

_CANDIDATES = 20  # For each centre.
_FEWEST = 10_000


@compiled("size")
def draw(
    X: Inexact[Array, "n d"],
    weights: Float[Array, " n"] | None,
    kernel: Callable[[Array, Array], Array] | None,
    key: Array,
    size: int,
) -> Inexact[Array, "size d"]:
    """Rows drawn without replacement: in proportion to their weights, and by pivoting with a kernel."""
    n, (key, other) = len(X), jax.random.split(key)
    weights = jnp.ones_like(X[:, 0].real) if weights is None else frozen(weights)
    count = size if kernel is None else min(n, max(_CANDIDATES * size, _FEWEST))
    waits = jax.random.exponential(key, (n,), float).astype(weights.dtype) / weights  # The first to come win.
    index = blocks.largest(where(weights > 0, -waits, -jnp.inf), count)[1]
    drawn = weights[index]
    index = where(drawn > 0, index, index[0])  # If too few rows have weight, one is repeated.
    if kernel is not None:
        # Unless every row is a candidate, the draw has already favoured the heavy ones.
        favour = drawn if count == n else jnp.sign(drawn)
        index = index[_pivots(frozen(X[index]), favour, frozen(kernel), other, size)]
    return X[index] * where(jnp.all(weights >= 0) & jnp.any(weights > 0), 1, jnp.nan).astype(X.dtype)


def _pivots(
    X: Array, favour: Array, kernel: Callable[..., Array], key: Array, size: int
) -> Int[Array, " size"]:
    """Randomly pivoted Cholesky (Chen, Epperly, Tropp and Webber). Past K's rank, the draws are plain."""
    diagonal = jax.vmap(lambda x: kernel(x[None], x[None])[0, 0])(X)
    noise = 16 * eps(favour) * diagonal.real

    def step(state: tuple[Array, Array, Array], i: Array) -> tuple[tuple[Array, Array, Array], Array]:
        L, left, favour = state
        odds = favour * where(left > noise, left, 0)
        logits = jnp.log(where(odds.any(), odds, favour)).astype(jnp.float32)  # One draw for any dtype.
        pivot = jax.random.categorical(jax.random.fold_in(key, i), logits)
        column = kernel(X, X[pivot][None])[:, 0] - matmul(jnp.conj(L[:, pivot]), L)
        column = where(odds.any(), column * lax.rsqrt(left[pivot]), 0).astype(L.dtype)
        return (L.at[i].set(column), left - abs2(column), favour.at[pivot].set(0)), pivot

    start = jnp.zeros((size, len(X)), diagonal.dtype), diagonal.real, favour
    return lax.scan(step, start, jnp.arange(size))[1]
