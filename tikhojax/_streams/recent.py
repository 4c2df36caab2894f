"""The latest rows of a summary that grows a row at a time. Frozen.

A QR factorization for each row would take longer than a fit. So rows wait here, and are folded into the root
together. The Gram matrix is kept up meanwhile, for the fits that can trust one, and is made anew from each
root, so that its rounding errors do not add up.
"""

from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from .._backend import factorizations
from .._backend.linalg import adjoint, matmul, safe_divide
from .._base.record import Record
from .._jax.batching import anywhere

ROWS = 64


class Recent(Record):
    """The scatter matrix, which is the total weight times the covariance, is Σ sᵢzᵢᴴzᵢ + s RᴴR."""

    rows: Inexact[Array, "b k"]
    weights: Float[Array, " b"]  # 0 where there is no row.
    settled: Float[Array, ""]  # The weight s of the summary's root R.
    filled: Int[Array, ""]
    scatter: Inexact[Array, "k k"]
    residue: Float[Array, ""]  # What the total weight has lost to rounding, as in Kahan's summation.

    @staticmethod
    def after(root: Inexact[Array, "k k"], total: Float[Array, ""], room: int = ROWS) -> "Recent":
        """No rows yet."""
        rows, weights = jnp.zeros((room, len(root)), root.dtype), jnp.zeros(room, total.dtype)
        scatter = total * matmul(adjoint(root), root)
        return Recent(rows, weights, total, jnp.int32(0), scatter, jnp.zeros_like(total))

    def faded(self, decay: Float[Array, ""]) -> Self:
        names = "weights", "settled", "scatter", "residue"
        return self.replace(**{name: decay * getattr(self, name) for name in names})

    def with_row(self, z: Inexact[Array, " k"], weight: Float[Array, ""]) -> Self:
        return self.replace(
            rows=lax.dynamic_update_index_in_dim(self.rows, z, self.filled, 0),
            weights=lax.dynamic_update_index_in_dim(self.weights, weight, self.filled, 0),
            filled=self.filled + 1,
            scatter=self.scatter + (weight * jnp.conj(z))[:, None] * z,
        )

    def stacked(self, root: Inexact[Array, "k k"], total: Float[Array, ""]) -> Inexact[Array, "m k"]:
        """A root of the covariance. With the new rows on top, LAPACK skips the triangle's zeros."""
        own, rest = (jnp.sqrt(safe_divide(x, total)) for x in (self.weights, self.settled))
        return jnp.vstack([own[:, None] * self.rows, rest * root])

    def folded(self, root: Inexact[Array, "k k"], total: Float[Array, ""]) -> tuple["Recent", Array]:
        """These and the root, with the rows moved into it if there is no room for another."""

        def fold(state: tuple[Recent, Array]) -> tuple[Recent, Array]:
            recent, root = state
            root = factorizations.qr(recent.stacked(root, total))[1]
            return Recent.after(root, total, len(self.rows)).replace(residue=recent.residue), root

        # A loop of at most one turn, since `cond` would copy its operands.
        return lax.while_loop(lambda state: anywhere(state[0].filled >= len(self.rows)), fold, (self, root))
