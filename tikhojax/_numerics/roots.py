"""Square roots of positive semidefinite matrices, and their SVD, whatever the units of the columns."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._backend import blocks, factorizations, linalg
from .._backend.linalg import abs2, adjoint, adjoint_times, matmul, safe_divide
from .._backend.loops import repeat
from .._backend.precision import Digits, given_dtype, in_float64
from .._base.arrays import all_finite, eps, where
from .._jax.batching import anywhere
from .._jax.derivatives import frozen, implicit, linear_solve, with_value
from . import gram_svd

_CUT = 8  # An eigenvalue under this many times eps·max is rounding error.
_DOUBT = 100  # A rank is in doubt if a singular value that was kept lies within this factor of the cut.


def inverse_root(K: Inexact[Array, "m m"]) -> tuple[Inexact[Array, "m m"], Inexact[Array, "m m"]]:
    """The Hermitian K^(−½) on K's numerical range, and the projector onto that, with all derivatives."""
    s, V = factorizations.eigh(frozen(K))
    kept = s > _CUT * eps(s) * s[0]
    s = where(kept, s, 0) * where(all_finite(K), 1, jnp.nan).astype(s.dtype)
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
    top = frozen(where(kept[0], S[0, 0], 1))
    S += top * null
    root = frozen(jnp.diagonal(S))
    inside = linear_solve(
        lambda D: matmul(D, S) + matmul(S, D), -matmul(T, matmul(dK, T)), lambda D: D / (root[:, None] + root)
    )
    turn = matmul(T, matmul(T, matmul(T, matmul(dK, null))))  # The range turns too.
    return inside + turn + adjoint(turn)


def turned(rough: Inexact[Array, "d d"]) -> tuple[Inexact[Array, "d d"], Inexact[Array, "d d"]]:
    """A matrix that makes the columns of A nearly orthogonal, given their Gram matrix; and its inverse.

    The error of a sum over the rows grows with their number where values repeat, as dummies do. After this
    turn a dependence is a column of its own, and a tiny one, so that error cannot pass for a singular value.
    """
    sizes = jnp.sqrt(jnp.abs(linalg.diagonal(rough)))
    unit = safe_divide(1, sizes)[:, None]
    V = factorizations.eigh(unit * rough * unit.T)[1]
    return unit * V, adjoint(V) * sizes


def accurate_root(
    columns: Callable[..., Inexact[Array, "b d"]],
    rough: Inexact[Array, "d d"],
    weights: Float[Array, " n"],
    Y: Inexact[Array, "t n"],
    *rows: Array,
    size: blocks.Size,
) -> tuple[Inexact[Array, "d d"], Inexact[Array, "t d"]]:
    """R and Qᴴ√P y, where √P A = QR and A = `columns(*rows)`, as a stable QR would give them. Frozen.

    `rough` is AᴴPA as computed. R is square, but not triangular.
    """
    turn, back = turned(rough)
    G, moments, _ = blocks.gram_of(lambda *rows: matmul(columns(*rows), turn), weights, Y, *rows, size=size)

    lengths = jnp.sqrt(jnp.diagonal(G).real)
    unit = safe_divide(1, lengths)
    s, U = factorizations.eigh(unit[:, None] * G * unit)
    root = jnp.sqrt(where(s <= _CUT * eps(s) * s[0], 0, s))
    R = matmul(root[:, None] * adjoint(U) * lengths, back)
    return R, safe_divide(adjoint_times(U, unit * moments), root)


class Graded(NamedTuple):
    """B = U diag(σ) Vᴴ. Beyond the rank, σ and the columns of U are zero."""

    U: Inexact[Array, "n m"]
    sigma: Float[Array, " m"]
    V: Inexact[Array, "d m"]
    angle: Float[Array, ""]  # By which the range is uncertain.

    @property
    def doubtful(self) -> Bool[Array, ""]:
        return _DOUBT * self.angle > 1

    @property
    def kept(self) -> Bool[Array, " m"]:
        return self.sigma > 0

    @property
    def whitener(self) -> Inexact[Array, "d m"]:
        """The matrix that B maps onto U."""
        return self.V * safe_divide(1, self.sigma)


def rank_cut(like: Array, digits: Digits = "own") -> float:
    """The singular value of columns of unit size that is all rounding. No number of rows raises it."""
    return gram_svd.CUT if digits == "double" else 10 * eps(like)


def column_sizes(
    squares: Float[Array, " d"], mean: Inexact[Array, " d"] | float, digits: Digits = "own"
) -> Float[Array, " d"]:
    """What each column's rounding errors are proportional to, given its centred sum of `squares`.

    Centring does not remove them. So a column that varies only in its last digits is noise, and so is the gap
    between °C and K. But what is dropped as noise must be negligible too, beside its own column or beside the
    least of the others.
    """
    spread, offset = jnp.sqrt(squares), jnp.abs(mean / 4)
    most = float(np.finfo(given_dtype(spread.dtype, digits)).eps) ** 0.5 / (4 * rank_cut(spread, digits))
    least = jnp.min(where(most * spread > offset, spread, jnp.inf))
    size = jnp.minimum(jnp.hypot(spread, offset), most * jnp.maximum(spread, least))
    return where(spread > 0, size, 0)


def column_squares(B: Inexact[Array, "n d"]) -> Float[Array, " d"]:
    return jnp.sum(abs2(B), 0)


def stable_svd(B: Inexact[Array, "n d"], sizes: Float[Array, " d"], digits: Digits) -> Graded:
    """`graded_svd`, but for float32 data from Gram matrices in float64. Beyond the rank, V may be 0."""
    if digits == "double":
        return _by_gram((B, sizes))
    if eps(sizes) < gram_svd.CUT**2:
        return graded_svd(B, sizes)
    return in_float64(_by_gram, (B, sizes), lambda args: graded_svd(*args))


def _by_gram(args: tuple[Inexact[Array, "n d"], Float[Array, " d"]]) -> Graded:
    B, sizes = args
    if B.shape[1] > len(B):
        U, sigma, V = gram_svd.left_vectors(B, sizes)
        # The columns at unit size have the same range, on which their least singular value is what counts.
        image = matmul(adjoint(U), B * safe_divide(1, sizes))
        squares = factorizations.eigh(linalg.add_diagonal(matmul(image, adjoint(image)), 1.0 * (sigma == 0)))[
            0
        ]
        angle = gram_svd.CUT * (B.shape[1] / len(B)) ** 0.5 * lax.rsqrt(squares[-1])
    else:
        sigma, V = gram_svd.right_vectors(matmul(adjoint(B), B), sizes)
        U, angle = matmul(B, W := V * safe_divide(1, sigma)), gram_svd.uncertainty(W, sizes)
    return Graded(U, sigma, V, angle)


def graded_svd(B: Inexact[Array, "n d"], sizes: Float[Array, " d"]) -> Graded:
    """Decide the rank with every column at unit size, then factor what is left in the original units."""
    n, d = B.shape
    unit = B * safe_divide(1, sizes)
    rotation, s, Zh = factorizations.svd(adjoint(factorizations.qr(adjoint(unit))[1]) if d > n else unit)
    cut = rank_cut(s) * jnp.maximum(s[0], max(1, (d / n) ** 0.5))
    kept = s > cut
    largest, least = linalg.reduce_together(
        (lax.max, 0, sizes), (lax.min, jnp.inf, where(sizes > 0, sizes, jnp.inf))
    )
    angle = where(kept[0], cut / s[jnp.argmin(where(kept, s, jnp.inf))], 0)
    reduced = matmul(adjoint(rotation * kept), B)  # The dropped rows are exactly zero, and stay so.

    def steeply() -> tuple[Array, Array, Array]:
        if d > n:
            return _steep_svd(reduced)
        null = Zh * (~kept & (_DOUBT * angle < 1))[:, None] * (sizes > 0)
        Q, dropped = _deflation(matmul(adjoint(null), null), sizes, jnp.minimum(angle, eps(s) ** 0.5))
        U, sigma, Vh = _steep_svd(matmul(reduced, Q) * ~dropped)
        return U, sigma, matmul(Vh, adjoint(Q))

    U, sigma, Vh = lax.cond(
        anywhere(largest * eps(s) ** 0.25 > least), steeply, lambda: factorizations.svd(reduced)
    )
    kept &= sigma > 0
    return Graded(matmul(rotation, U * kept), where(kept, sigma, 0), adjoint(Vh), angle)


def _steep_svd(B: Inexact[Array, "m d"]) -> tuple[Array, Array, Array]:
    """The SVD of a matrix whose columns differ hugely in size, right in each column's own units."""
    order = jnp.argsort(-jnp.max(jnp.abs(B), 0))  # So that reflections do not swamp the small columns.
    U, sigma, Vh = factorizations.svd(B[:, order], graded=True)
    # A weak mode has tiny entries in the large columns, and they come out right only to eps. Steps of
    # Gram–Schmidt, which make its image orthogonal to those of the strong modes, give them their digits.
    weights = safe_divide(sigma > 16 * sigma[:, None], sigma)

    def step(_: int, Vh: Array) -> Array:
        return Vh - matmul(weights * matmul(matmul(Vh, adjoint(B)), U), Vh)

    Vh = lax.fori_loop(0, 3, step, Vh[:, jnp.argsort(order)])
    # LAPACK's weak singular values can be a thousand eps off, where the vectors' own uᴴBv are not.
    quotients = linalg.inner(U.T, linalg.times(B, jnp.conj(Vh)))
    return U, where(jnp.abs(quotients - sigma) < sigma / 2, quotients, sigma), Vh


def _deflation(
    projector: Inexact[Array, "d d"], sizes: Float[Array, " d"], noise: Float[Array, ""]
) -> tuple[Inexact[Array, "d d"], Bool[Array, " d"]]:
    """A unitary matrix, and which of its columns span a null space. `projector` is that at unit sizes.

    A dependence among large columns leaves rounding errors that can exceed a small column. So null vectors
    are found one by one, by pivoted Cholesky, with an exact zero wherever an entry is within the `noise`.
    A reflection then takes each out, and touches only the columns that are in that dependence.
    """
    place = jnp.arange(len(sizes))

    def reflect(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        projector, Q, dropped = state
        v = linalg.normalized(projector[:, jnp.argmax(linalg.diagonal(projector).real)])[0]
        x = linalg.normalized(adjoint_times(Q, safe_divide(v * (jnp.abs(v) > noise), sizes)) * ~dropped)[0]
        pivot = place == jnp.argmax(jnp.abs(x))
        h = linalg.normalized(x + pivot * jnp.sign(x))[0]
        return projector - jnp.outer(v, v.conj()), Q - 2 * jnp.outer(matmul(Q, h), h.conj()), dropped | pivot

    start = projector, jnp.eye(len(sizes), dtype=projector.dtype), place < 0
    return repeat(lambda state: jnp.trace(state[0]).real > 0.5, reflect, start)[1:]


def complete(
    vectors: Inexact[Array, "m m"], kept: Bool[Array, " m"], absent: Inexact[Array, "m m"]
) -> tuple[Inexact[Array, "m m"], Bool[Array, " m"]]:
    """Fill the columns after the kept ones to an orthonormal basis: first the absent modes, then the null.

    `absent` is the projector onto the absent modes. Returns the basis and which of its columns are absent.
    """
    vectors = vectors * kept
    level, others = factorizations.eigh(2 * matmul(vectors, adjoint(vectors)) + absent)
    return where(kept, vectors, others), ~kept & (level > 0.5)


def rewhitening(
    Q: Inexact[Array, "k m"], factors: Float[Array, " k"], free: Bool[Array, " m"]
) -> Inexact[Array, "m m"]:
    """A T that makes the columns of Q orthonormal again once its rows have been multiplied by `factors`.

    The `free` columns are zero and come last, and T leaves them as they are. The others are first turned so
    that strong and weak directions do not mix, and then the factors may differ by nearly 1/eps.
    """
    top = where(jnp.any(factors > 0), jnp.max(factors), 1)
    factors, identity = factors[:, None] / top, jnp.diag(free).astype(Q.dtype)
    # With the factors unsquared, the eigenvalues span half as many decades.
    turn = factorizations.eigh(matmul(adjoint(Q), factors * Q) - identity)[1] * ~free * ~free[:, None]
    B = factors * matmul(Q, turn)
    size = where(free, 1, linalg.normalized(B.T)[1])
    B /= size
    return (
        matmul(turn / size, factorizations.inverse_cholesky(matmul(adjoint(B), B) + identity)) / top
        + identity
    )
