"""Square roots of positive semidefinite matrices, and their SVD, whatever the units of the columns."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._base.arrays import all_finite, eps
from .._base.batching import anywhere
from .._base.derivatives import frozen, implicit, linear_solve, with_value
from . import blocks, linalg
from .linalg import abs2, adjoint, adjoint_times, matmul, safe_divide

_CUT = 8  # An eigenvalue under this many times eps·max is rounding error.
_RANK_CUT = 10  # Times eps, with no factor n: that keeps NIST's Filip whole and drops a repeated column.
_DOUBT = 100  # A rank is in doubt if a singular value that was kept lies within this factor of the cut.


def inverse_root(K: Inexact[Array, "m m"]) -> tuple[Inexact[Array, "m m"], Inexact[Array, "m m"]]:
    """The Hermitian K^(−½) on K's numerical range, and the projector onto that, with all derivatives."""
    s, V = linalg.eigh(frozen(K))
    kept = s > _CUT * eps(s) * s[0]
    s = jnp.where(kept, s, 0) * jnp.where(all_finite(K), 1, jnp.nan).astype(s.dtype)
    scale = safe_divide(1, jnp.sqrt(s))
    # Derivatives are taken in the frozen basis, where the large and the small eigenvalues do not mix.
    rotated = with_value(matmul(adjoint(V), matmul(K, V)), jnp.diag(s).astype(K.dtype))
    T = _diagonal_inverse_root(rotated, kept)
    root, projector = (
        with_value(matmul(V, matmul(live, adjoint(V))), matmul(V * diagonal, adjoint(V)))
        for live, diagonal in [(T, scale), (matmul(T, matmul(rotated, T)), kept)]
    )
    return root, projector


def _diagonal_inverse_root(K: Inexact[Array, "m m"], kept: Bool[Array, " m"]) -> Inexact[Array, "m m"]:
    return implicit(_root_tangent, (K, kept), jnp.diag(safe_divide(1, jnp.sqrt(jnp.diagonal(frozen(K))))))


def _root_tangent(params: tuple[Array, Array], dparams: tuple[Array, None], T: Array) -> Array:
    """TKT = I gives dT S + S dT = −T dK T with S = KT, which has no trouble at ties."""
    (K, kept), dK = params, dparams[0]
    S = matmul(K, T)
    null = with_value(-matmul(T, S), jnp.diag(~kept).astype(K.dtype))
    top = frozen(jnp.where(kept[0], S[0, 0], 1))
    S += top * null
    root = frozen(jnp.diagonal(S))
    inside = linear_solve(
        lambda D: matmul(D, S) + matmul(S, D), -matmul(T, matmul(dK, T)), lambda D: D / (root[:, None] + root)
    )
    turn = matmul(T, matmul(T, matmul(T, matmul(dK, null))))  # The range turns too.
    return inside + turn + adjoint(turn)


def accurate_root(
    columns: Callable[..., Inexact[Array, "b d"]],
    rough: Inexact[Array, "d d"],
    weights: Float[Array, " n"],
    Y: Inexact[Array, "t n"],
    *rows: Array,
    size: int,
) -> tuple[Inexact[Array, "d d"], Inexact[Array, "t d"]]:
    """R and Qᴴ√P y, where √P A = QR and A = `columns(*rows)`, as a stable QR would give them. Frozen.

    `rough` is AᴴPA as computed. Turned by its eigenvectors, the columns of A are nearly orthogonal, so their
    Gram matrix has a small error in every entry, however small the entry. R is square, but not triangular.
    """
    sizes = jnp.sqrt(jnp.abs(jnp.diagonal(rough)))
    unit = safe_divide(1, sizes)
    V = linalg.eigh(unit[:, None] * rough * unit)[1]
    turn = unit[:, None] * V
    G, moments = blocks.gram_of(lambda *rows: matmul(columns(*rows), turn), weights, Y, *rows, size=size)

    lengths = jnp.sqrt(jnp.diagonal(G).real)
    unit = safe_divide(1, lengths)
    s, U = linalg.eigh(unit[:, None] * G * unit)
    root = jnp.sqrt(jnp.where(s <= _CUT * eps(s) * s[0], 0, s))
    R = matmul(root[:, None] * adjoint(U) * lengths, adjoint(V)) * sizes
    return R, safe_divide(adjoint_times(U, unit * moments), root)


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
    cut = _RANK_CUT * eps(s) * jnp.maximum(s[0], max(1, (d / n) ** 0.5))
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
