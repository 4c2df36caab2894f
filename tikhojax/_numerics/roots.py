"""Square roots of positive semidefinite matrices."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact

from .._base.arrays import all_finite, eps
from .._base.derivatives import frozen, implicit, linear_solve, with_value
from . import blocks, linalg
from .linalg import adjoint, adjoint_times, matmul, safe_divide

_CUT = 8  # An eigenvalue under this many times eps·max is rounding error.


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
