"""A kernel matrix that is never held: its entries are computed anew, a tile at a time, for each product."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from .._numerics.linalg import adjoint_times, times
from ..kernels import Kernel, Precomputed
from .problem import apply_kernel


class Tiles(eqx.Module):
    kernel: Kernel
    X: Inexact[Array, "n d"]

    def diagonal(self) -> Float[Array, " n"]:
        if isinstance(self.kernel, Precomputed):
            return jnp.diagonal(self.X).real
        return jax.vmap(lambda x: apply_kernel(self.kernel, x[None], x[None])[0, 0].real)(self.X)

    def columns(self, index: Int[Array, " k"]) -> Inexact[Array, "k n"]:
        if isinstance(self.kernel, Precomputed):
            return jnp.conj(self.X[index])
        return jnp.conj(apply_kernel(self.kernel, self.X[index], self.X))

    def times(self, v: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        """Kv. Each tile above the diagonal serves its mirror image too. Reverse mode holds one tile."""
        if isinstance(self.kernel, Precomputed):
            return (times(self.X, v) + adjoint_times(self.X, v)) / 2
        n = len(self.X)
        count = -(-n // max(512 if jax.default_backend() == "cpu" else 8192, n // 256))
        side = -(-n // count)
        X = jnp.pad(self.X, ((0, count * side - n), (0, 0)), mode="edge").reshape(count, side, -1)
        flat = jnp.pad(v.reshape(v.size // n, n), ((0, 0), (0, count * side - n)))
        parts = jnp.swapaxes(flat.reshape(len(flat), count, side), 0, 1)

        @jax.checkpoint
        def add(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
            i, j = pair
            tile = apply_kernel(self.kernel, X[i], X[j])
            total = total.at[i].add(times(tile, parts[j]))
            return total.at[j].add(jnp.where(i == j, 0, adjoint_times(tile, parts[i]))), None

        dtype = jnp.result_type(v, jax.eval_shape(apply_kernel, self.kernel, X[0], X[0]))
        total, _ = lax.scan(add, jnp.zeros(parts.shape, dtype), np.triu_indices(count))
        return jnp.swapaxes(total, 0, 1).reshape(len(flat), count * side)[:, :n].reshape(v.shape)
