"""The SVD of float32 data from Gram matrices in float64, whatever the units of the columns. Frozen.

Such a Gram matrix resolves every direction that the data hold. But `eigh` finds its eigenvalues only to eps
times the largest, and units can spread them over forty decades. So the rank is decided at unit sizes, and
then the strong modes are peeled off, eight decades at a time. No step takes a QR factorization or an SVD.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._backend import factorizations, linalg
from .._backend.linalg import abs2, adjoint, inner, matmul, safe_divide, times
from .._backend.loops import repeat
from .._base.arrays import eps, where
from .._jax.batching import anywhere

# A direction is rounding error of the data if its singular value, at unit sizes, is below this. One rounding
# of each entry leaves about eps/4, or eps if a column lies far from 0, and a few operations somewhat more.
CUT = 4 * float(np.finfo(np.float32).eps)

_RESOLVED = 1e-8  # An eigenvalue above this share of the trace has eight digits.
_TRIPS = 24  # Enough for any float32 units.


def echelon_root(G: Inexact[Array, "d d"], sizes: Float[Array, " d"]) -> Inexact[Array, "d d"]:
    """R with RᴴR = G, by Cholesky's method with the longest column as each pivot. Rows beyond the rank are 0.

    A column that the pivots so far explain to within its rounding has exact zeros from there on. Otherwise a
    dependence among large columns would leave errors that exceed a small column.
    """
    place = np.arange(len(G))

    def eliminate(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        k, R, unexplained, roundings = state
        pivot = jnp.argmax(unexplained)
        row = (G[pivot] - matmul(jnp.conj(R[:, pivot]), R)) * lax.rsqrt(unexplained[pivot])
        row = where(unexplained > 0, row, 0)
        # What is left of a column is a sum of columns, and has the rounding of each times its coefficient.
        roundings -= (row * lax.rsqrt(unexplained[pivot]))[:, None] * roundings[pivot]
        left = unexplained - abs2(row)
        left = where((left > inner(roundings, roundings)) & (place != pivot), left, 0)
        return k + 1, lax.dynamic_update_index_in_dim(R, row, k, 0), left, roundings

    squares, roundings = linalg.diagonal(G).real, jnp.diag(CUT * sizes).astype(G.dtype)
    start = jnp.int32(0), jnp.zeros_like(G), where(squares > (CUT * sizes) ** 2, squares, 0), roundings
    return repeat(lambda state: jnp.any(state[2] > 0), eliminate, start)[1]


def without_stronger(rows: Inexact[Array, "m d"], stronger: Bool[Array, "#m m"], passes: int) -> Array:
    """Each row, less its parts along those that are marked as `stronger`, by passes of Gram–Schmidt.

    A weak mode has tiny entries in the large columns. Each pass gives those sixteen more digits.
    """

    def once(_: int, rows: Array) -> Array:
        overlaps = matmul(rows, adjoint(rows))
        return rows - matmul(safe_divide(stronger * overlaps, linalg.diagonal(overlaps).real), rows)

    return lax.fori_loop(0, passes, once, rows)


class Peeled(NamedTuple):
    """B = U·rows, where the rows σₖvₖᴴ are orthogonal, and descend in length."""

    U: Inexact[Array, "m m"]
    rows: Inexact[Array, "m d"]

    @property
    def sigma(self) -> Float[Array, " m"]:
        return jnp.sqrt(inner(self.rows, self.rows))


def peeled(B: Inexact[Array, "m d"], independent: Bool[Array, " m"]) -> Peeled:
    """The SVD of a matrix whose first rows are `independent`, and whose others are zero."""
    identity = np.eye(len(B), dtype=bool)

    def peel(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        trips, U, rows, pending = state
        done = independent & ~pending
        rows = without_stronger(rows, pending[:, None] & done, 2)
        K, block = matmul(rows, adjoint(rows)), pending[:, None] & pending
        K = safe_divide(K, jnp.sum(pending * linalg.diagonal(K).real))
        # The rows that are done, and the zeros, are put above and below the others' spectrum, and stay put.
        values, Q = factorizations.eigh(where(block, K, identity * where(done, 2, -1)))
        Q = where(block, Q, identity)
        return trips + 1, matmul(U, Q), matmul(adjoint(Q), rows), pending & (values <= _RESOLVED)

    start = jnp.int32(0), jnp.asarray(identity, B.dtype), B, independent
    return Peeled(*lax.while_loop(lambda state: anywhere(state[3]) & (state[0] < _TRIPS), peel, start)[1:3])


def right_vectors(
    G: Inexact[Array, "d d"], sizes: Float[Array, " d"], first: Bool[Array, " d"] | None = None
) -> tuple[Float[Array, " d"], Inexact[Array, "d d"]]:
    """σ and a unitary V, for any matrix whose Gram matrix is G. Null vectors in the `first` columns lead."""
    R = echelon_root(G, sizes)
    found = peeled(R, jnp.any(R != 0, 1))
    sigma = found.sigma
    Vh = safe_divide(found.rows, sigma[:, None])
    projector = 2 * matmul(adjoint(Vh), Vh)
    others = factorizations.eigh(projector if first is None else linalg.add_diagonal(projector, first))[1]
    Vh = where(sigma[:, None] > 0, Vh, adjoint(others))
    return sigma, adjoint(without_stronger(Vh, sigma > 16 * sigma[:, None], 3))


def left_vectors(B: Inexact[Array, "n d"], sizes: Float[Array, " d"]) -> tuple[Array, Array, Array]:
    """(U, σ, V) of a wide matrix. Beyond the rank all three are zero."""
    n, d = B.shape
    unit = B * safe_divide(1, sizes)
    squares, rotation = factorizations.eigh(matmul(unit, adjoint(unit)))
    kept = squares > jnp.maximum(CUT**2 * d / n, 8 * eps(squares) * squares[0])
    rotation *= kept
    found = peeled(matmul(adjoint(rotation), B), kept)
    sigma = found.sigma
    Vh = without_stronger(safe_divide(found.rows, sigma[:, None]), sigma > 16 * sigma[:, None], 2)
    return matmul(rotation, found.U), sigma, adjoint(Vh)


def uncertainty(W: Inexact[Array, "d m"], sizes: Float[Array, " d"]) -> Float[Array, ""]:
    """The angle by which rounding may have turned the range, if W makes the columns orthonormal."""
    return CUT * jnp.sqrt(jnp.sum(times(abs2(W).T, sizes**2)))


def nullity(G: Inexact[Array, "d d"], sizes: Float[Array, " d"]) -> Float[Array, ""]:
    """How many directions are rounding error at unit sizes. It is near a whole number if none is in doubt."""
    unit, shift = safe_divide(1, sizes), (2 * CUT) ** 2
    W = factorizations.inverse_cholesky(linalg.add_diagonal(unit[:, None] * G * unit, shift))
    return shift * jnp.sum(abs2(W))
