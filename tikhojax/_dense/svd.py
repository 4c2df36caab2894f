"""The stable routes: an SVD of the design itself, which no condition number and no choice of units upsets."""

import functools
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._backend import blocks, factorizations, limit, linalg
from .._backend.linalg import abs2, adjoint, adjoint_times, inner, matmul, safe_divide, times
from .._backend.precision import Digits
from .._base.arrays import eps, where
from .._numerics.roots import (
    Graded,
    column_sizes,
    column_squares,
    complete,
    graded_svd,
    rank_cut,
    stable_svd,
    turned,
)
from .factor import ABSENT, ACTIVE, FREE, NULL, Left, Right, Spectral
from .primal import Primal, Sums
from .route import Request
from .wide import Wide

Decompose = Callable[[Inexact[Array, "n d"], Float[Array, " d"]], Graded]


class Whitening(eqx.Module):
    """See `Penalty._whiten`."""

    T: Inexact[Array, "d d"]
    free: Bool[Array, " d"]
    diagonal: bool = eqx.field(static=True)
    error: (
        Float[Array, ""] | float
    )  # How far T's free columns lie off the null space, in the data's rounding errors.

    def times(self, V: Inexact[Array, "d m"]) -> Inexact[Array, "d m"]:
        """TV."""
        return linalg.diagonal(self.T)[:, None] * V if self.diagonal else matmul(self.T, V)

    def of(self, G: Inexact[Array, "d d"]) -> Inexact[Array, "d d"]:
        """TᴴGT."""
        if self.diagonal:
            return self.times(G) * linalg.diagonal(self.T)
        return matmul(adjoint(self.T), matmul(G, self.T))


def whitening(system: Primal, sums: Sums) -> Whitening | None:
    if (penalty := system.penalty) is None:
        return None
    d, dtype, diagonal = len(sums.G), sums.G.dtype, penalty._separable
    error = (1.0 if diagonal else penalty._null_error(d, dtype)) * eps(sums.G) / system.given_eps
    return Whitening(
        *penalty._whiten(d, dtype), diagonal, jnp.minimum(error / 4, system.given_eps**-0.6 / 10)
    )


def primal_svd(system: Primal, request: Request) -> Spectral:
    """Householder's QR of the `turned` columns, and then an SVD of the triangle."""
    sums, rows = request.sums, request.rows
    A, Y, root, k = system.design.lazily, sums.Y, jnp.sqrt(system.weights), int(system.intercept)
    d, (turn, back) = len(sums.G), turned(sums.G)
    central, lost = _survey(A, system.live, sums.G)
    # The mean would round dummies, and carry an outlier to every row.
    A = A._replace(mean=central) if k else A
    # The constant goes first, so that every other column of Q is orthogonal to it to the last digit.
    # A few targets go last, which gives Qᴴy with no need to form Q.
    along = not rows and len(Y) <= min(d, limit.LONGEST_SVD - d) and Y.dtype == A.X.dtype

    def columns(root: Array, y: Array, *block: Array) -> Array:
        turned = matmul(A.block(*block), turn)
        return root[:, None] * jnp.hstack([jnp.ones((len(y), k), turned.dtype), turned] + [y] * along)

    times_Q, R = blocks.qr(columns, root, Y.T, *A.rows, width=0 if along else d)
    R, projected = R[: d + k, : d + k], R[: d + k, d + k :].T
    m = len(R)
    R = matmul(jnp.pad(R[k:, k:], ((0, d + k - m), (0, 0))), back)
    factor, U = from_root(R, sums.mean, whitening(system, sums))
    kind = where(lost & (factor.kind == NULL), ACTIVE, factor.kind)
    factor = factor.replace(kind=kind, floor=jnp.maximum(factor.floor, lost * _least_square(sums.G)))
    U = jnp.pad(U[: m - k], ((k, 0), (0, 0)))
    if not rows:
        projected = adjoint_times(U, projected) if along else adjoint_times(times_Q(U), root * Y)
        return factor.replace(moments=factor.lengths * projected)
    if system.penalty is not None:  # What a weak mode retains of the free ones would pass for leverage.
        free = U * (factor.kind == FREE)
        U -= matmul(free, matmul(adjoint(free), U - free))
    return factor.replace(
        left=left_of(system, factor, times_Q(U), column_sizes(column_squares(R), sums.mean))
    )


def _least_square(like: Array) -> float:
    return float(jnp.finfo(like.dtype).tiny) / eps(like)


def _survey(
    A: blocks.Centred, live: Bool[Array, " n"], G: Inexact[Array, "d d"]
) -> tuple[Inexact[Array, " d"], Bool[Array, ""]]:
    """The row nearest the mean, and whether a column's squares vanish though its entries do not."""
    squares = linalg.diagonal(G).real

    def read(A: Array) -> tuple[Array, Array]:
        (lost,) = linalg.reduce_together((lax.bitwise_or, False, (A != 0) & (squares < _least_square(G))))
        return times(abs2(A), safe_divide(1, squares)), lost

    distances, lost = A.each(read)
    return A.masked(blocks.heaviest(A.X, where(live, -distances, -jnp.inf))[0]), jnp.any(lost & live)


def from_svd(svd: Graded, basis: Inexact[Array, "m m"], kind: Array) -> Spectral:
    mu = svd.sigma**2
    lowest, singular = linalg.reduce_together(
        (lax.min, jnp.inf, where(svd.kept, mu, jnp.inf)), (lax.bitwise_or, False, kind == NULL)
    )
    floor = where(svd.doubtful & singular, 2 * lowest, 0)
    return Spectral(jnp.array(True), basis, mu, kind.astype(jnp.int8), floor, svd.angle)


def _kinds(kept: Bool[Array, " m"], absent: Bool[Array, " m"] | bool = False) -> Array:
    return where(kept, ACTIVE, where(absent, ABSENT, NULL))


def from_root(
    R: Inexact[Array, "d d"], mean: Inexact[Array, " d"], whiten: Whitening | None, digits: Digits = "own"
) -> tuple[Spectral, Array]:
    """The factor of G = RᴴR, and R's left singular vectors."""
    sizes = column_sizes(column_squares(R), mean, digits)
    decompose = functools.partial(stable_svd, digits=digits) if digits == "double" else graded_svd
    if whiten is not None:
        return _with_penalty(R, sizes, whiten, decompose)
    svd = decompose(R, sizes)
    return from_svd(svd, svd.V, _kinds(svd.kept)), svd.U


def _with_penalty(
    R: Array, sizes: Array, whiten: Whitening, decompose: Decompose
) -> tuple[Spectral, Inexact[Array, "d d"]]:
    """Factor R in the penalty's standard form, with its null space fitted first and projected out."""
    T, free = whiten.T if whiten.diagonal else _graded(whiten, R, sizes, decompose), whiten.free
    blurred = _free_sizes(whiten, R, sizes, T)
    R, sizes = matmul(R, T), jnp.sqrt(matmul(sizes**2, abs2(T)))
    block = decompose(R * free, blurred * free)
    rest = R * ~free
    for _ in range(2):
        rest -= matmul(block.U, matmul(adjoint(block.U), rest))
    svd = decompose(rest, sizes * ~free)
    V, absent = complete(svd.V, svd.kept, jnp.diag(free).astype(R.dtype))
    V *= ~absent & ~free[:, None]
    V -= matmul(block.whitener, matmul(adjoint(block.U), matmul(R, V)))

    # The free modes take the places of the absent ones, which follow the kept ones.
    rank = jnp.sum(svd.kept)
    kind = where(jnp.roll(block.kept, rank), FREE, _kinds(svd.kept, absent))
    V, U = V + jnp.roll(block.whitener, rank, 1), svd.U + jnp.roll(block.U, rank, 1)
    return from_svd(svd, matmul(T, V), kind), U


def _free_sizes(whiten: Whitening, R: Array, sizes: Array, N: Inexact[Array, "d d"]) -> Float[Array, " d"]:
    """The `column_sizes` of RN. Where the intercept repeats a free function, RN is all the error of N."""
    return jnp.sqrt(matmul(jnp.maximum(sizes**2, whiten.error**2 * inner(R.T, R.T)), abs2(N)))


def _graded(
    whiten: Whitening, R: Inexact[Array, "d d"], sizes: Float[Array, " d"], decompose: Decompose
) -> Inexact[Array, "d d"]:
    """Another T for the same penalty, with which RT puts no large column's rounding errors on a small one.

    Any rotation of the penalized columns of T will do, and any multiple of the free ones may be added. So
    the free ones take up the largest columns of R, and each of the others reaches one column less.
    """
    T, free = whiten.T, whiten.free
    order, count = jnp.argsort(-sizes), jnp.sum(free)

    def trapezoid(T: Array, order: Array) -> Array:
        return adjoint(factorizations.qr(adjoint(T[order]))[1])[jnp.argsort(order)]

    N, T = trapezoid((T * free)[:, ::-1], order)[:, ::-1], T * ~free
    block = decompose(matmul(R, N), _free_sizes(whiten, R, sizes, N))
    fit = matmul(matmul(N, block.whitener), matmul(adjoint(block.U), R))
    T = lax.fori_loop(0, 2, lambda _, T: T - matmul(fit, T), T)
    return trapezoid(T, jnp.roll(order, -count)) * ~free + N


def left_of(system: Primal, factor: Spectral, U: Inexact[Array, "n d"], sizes: Float[Array, " d"]) -> Left:
    """U, and 1 − leverage at λ = 0: relatively accurate even near 0, and 0 where it is all rounding."""
    constant = system.intercept * jnp.sqrt(system.weights)
    leverage, cut = constant**2 + blocks.while_cached(lambda U: inner(U, U), U), rank_cut(U, system.digits)
    # A projector has h(1 − h) = Σⱼ≠ᵢ |Hᵢⱼ|², and that sum has no cancellation.
    highest, index = blocks.largest(leverage, min(len(U), U.shape[1] + 2))
    rows, own = U[index], constant[index]

    def squares(p: Array, U: Array, constant: Array, place: Array) -> Array:
        H = matmul(U, adjoint(rows)) + constant[:, None] * own
        return jnp.sum(where(place[:, None] == index, 0, p[:, None] * abs2(H)), 0)

    others = blocks.summed(squares, jnp.ones_like(constant), U, constant, jnp.arange(len(U)))
    # The coefficients that fit each of these rows alone. Errors that the rank ignores move that fit so far.
    inverse = factor.basis * safe_divide(1, factor.lengths)
    W = times(inverse, jnp.conj(rows))
    noise = jnp.minimum(cut**2 * (jnp.sum(abs2(W * sizes), 1) + 1), cut)
    alone = others <= noise
    slack = where(highest > 0.5, where(alone, 0, others / highest), 1 - highest)

    # A row with a column of its own lies in a weak mode by far less than eps, and leave-one-out divides
    # that by μ. Its coefficients give those digits, once the columns that play no part are cleared.
    W *= abs2(W) > noise[:, None] * inner(inverse, inverse)
    sharp = factor.lengths * jnp.conj(factor.analyse(system.metric(W)))
    rows = where(alone[:, None] & (jnp.abs(sharp - rows) < cut), sharp, rows)
    return Left(U.at[index].set(rows), (1 - leverage).at[index].set(slack), jnp.array(True))


def wide_svd(system: Wide, request: Request, *, by_gram: bool = False) -> Spectral:
    """The SVD of the rows, or `by_gram` that which float64 Gram matrices give of float32 data."""
    scale = jnp.sqrt(jnp.asarray(system.prior, system.weights.dtype))
    B = system.root[:, None] * system.design.A * scale
    sizes = column_sizes(column_squares(B), system.design.centre * scale, system.digits)
    B = system.project(B.T).T
    svd = stable_svd(B, sizes, system.digits) if by_gram else graded_svd(B, sizes)
    svd = svd._replace(U=system.project(svd.U.T).T)  # A row of high leverage would magnify what is left.
    absent = system.shifted(jnp.zeros((len(B),) * 2, B.dtype), jnp.ones((), scale.dtype))
    basis, absent = complete(svd.U, svd.kept, absent)
    right = Right((svd.V * svd.sigma).T * scale, jnp.array(True))
    return from_svd(svd, basis, _kinds(svd.kept, absent)).replace(right=right)
