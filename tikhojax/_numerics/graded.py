"""An SVD whose rank and small singular values do not depend on the units of the columns."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._base.arrays import eps
from .._base.batching import anywhere
from . import linalg
from .linalg import abs2, adjoint, matmul, safe_divide

_CUT = 10  # Times eps, with no factor n: that keeps NIST's Filip whole and still drops a repeated column.
_DOUBT = 100  # A rank is in doubt if a singular value that was kept lies within this factor of the cut.


class Graded(NamedTuple):
    """B = U diag(σ) Vᴴ. Beyond the rank, σ and the columns of U are zero."""

    U: Inexact[Array, "n m"]
    sigma: Float[Array, " m"]
    V: Inexact[Array, "d m"]
    angle: Float[Array, ""]  # By which the range is uncertain.
    doubtful: Bool[Array, ""]

    @property
    def kept(self) -> Bool[Array, " m"]:
        return self.sigma > 0

    @property
    def whitener(self) -> Inexact[Array, "d m"]:
        """The matrix that B maps onto U."""
        return self.V * safe_divide(1, self.sigma)


def column_sizes(B: Inexact[Array, "n d"], mean: Inexact[Array, " d"] | float) -> Float[Array, " d"]:
    """What each column's rounding errors are proportional to. Centring does not remove them."""
    return jnp.sqrt(jnp.sum(abs2(B), 0) + jnp.abs(mean / 4) ** 2)


def graded_svd(B: Inexact[Array, "n d"], sizes: Float[Array, " d"]) -> Graded:
    """Decide the rank with every column at unit size, then factor what is left in the original units."""
    n, d = B.shape
    unit = B * safe_divide(1, sizes)
    rotation, s, _ = linalg.svd(adjoint(linalg.qr(adjoint(unit))[1]) if d > n else unit)
    cut = _CUT * eps(s) * jnp.maximum(s[0], max(1, (d / n) ** 0.5))
    kept = s > cut
    largest, least = linalg.reduce_together(
        (lax.max, 0, sizes), (lax.min, jnp.inf, jnp.where(sizes > 0, sizes, jnp.inf))
    )
    smallest, steep = s[jnp.argmin(jnp.where(kept, s, jnp.inf))], largest * eps(s) ** 0.25 > least
    smallest = jnp.where(kept[0], smallest, jnp.inf)

    # The dropped rows are exactly zero, and stay so. With the large columns first, the reflections
    # inside the SVD do not swamp the small ones.
    order = jnp.argsort(-sizes)
    reduced = matmul(adjoint(rotation * kept), B[:, order])
    U, sigma, Vh = lax.cond(
        anywhere(steep), lambda: linalg.svd(reduced, graded=True), lambda: linalg.svd(reduced)
    )
    kept &= sigma > 0
    U, V = matmul(rotation, U * kept), adjoint(Vh)[jnp.argsort(order)]
    return Graded(U, jnp.where(kept, sigma, 0), V, cut / smallest, smallest < _DOUBT * cut)


def complete(
    vectors: Inexact[Array, "m m"], kept: Bool[Array, " m"], absent: Inexact[Array, "m m"]
) -> tuple[Inexact[Array, "m m"], Bool[Array, " m"]]:
    """Fill the columns after the kept ones to an orthonormal basis: first the absent modes, then the null.

    `absent` is the projector onto the absent modes. Returns the basis and which of its columns are absent.
    """
    vectors = vectors * kept
    level, others = linalg.eigh(2 * matmul(vectors, adjoint(vectors)) + absent)
    return jnp.where(kept, vectors, others), ~kept & (level > 0.5)
