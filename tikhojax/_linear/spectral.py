"""The three ways to factor a tall problem: Cholesky, the Gram matrix's eigenvectors, and QR with an SVD.

Everything here is frozen. The factors' `extra` is `Rows` if those were asked for, and otherwise the
moments WᴴAᴴPy, which are all that a solution needs of the data.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._base.arrays import eps
from .._base.batching import anywhere
from .._model.problem import Method
from .._numerics import blocks, linalg
from .._numerics.graded import column_sizes, complete, graded_svd
from .._numerics.linalg import abs2, adjoint, adjoint_times, inner, matmul, safe_divide, times
from ..filters import Filter, Tikhonov
from ..penalties import Penalty
from .factor import ABSENT, ACTIVE, FREE, NOISE, NULL, Factors, over_path
from .system import gram_limit

_BENIGN = 100  # Below this condition number, Cholesky is about as accurate as any solver.


class Gram(eqx.Module):
    """G = AᴴPA and the moments AᴴPy, with the data they came from."""

    G: Inexact[Array, "d d"]
    moments: Inexact[Array, "t d"]
    X: Inexact[Array, "n d"]
    mean: Inexact[Array, " d"]
    weights: Float[Array, " n"]
    Y: Inexact[Array, "t n"]  # Centred.
    penalty: Penalty | None
    intercept: bool = eqx.field(static=True)


class Rows(NamedTuple):
    """The left singular vectors, as `Modes` describes them."""

    vectors: Inexact[Array, "n d"]
    slack: Float[Array, " n"]
    split: Bool[Array, ""]


def by_cholesky(gram: Gram, lam: Float[Array, ""]) -> tuple[Factors, Float[Array, ""]]:
    d, dtype = len(gram.G), gram.G.dtype
    if gram.penalty is None:
        M = linalg.add_diagonal(gram.G, lam)
    else:
        M = gram.G + lam * gram.penalty._times(jnp.eye(d, dtype=dtype)).T
    factors = Factors.from_cholesky(linalg.cholesky(M), jnp.max(jnp.diagonal(gram.G).real))

    # Cholesky does not mind the columns' units, so its error follows the condition at unit diagonal.
    size = jnp.sqrt(jnp.diagonal(M).real + eps(lam) * abs2(gram.mean))
    largest = linalg.top_eigenvalue(lambda v: times(M, v / size) / size, linalg.probes(d, dtype))
    condition = largest * factors.inverse_norm(size)
    factors = factors.checked(condition).replace(extra=factors.analyse(gram.moments))

    # That bounds the error of size·w. Some of it may fall on the coefficient of a small column.
    w = factors.synthesize(factors.extra)
    spill = jnp.sqrt(safe_divide(inner(size * w, size * w), jnp.min(size) ** 2 * inner(w, w)))
    return factors, jnp.where(condition > _BENIGN, condition * jnp.max(spill, initial=1), condition)


def by_spectrum(gram: Gram, filter: Filter, method: Method, rows: bool) -> Factors:
    whiten = None if gram.penalty is None else gram.penalty._whiten(len(gram.G), gram.G.dtype)
    stable = lambda: _by_svd(gram, whiten, rows)  # noqa: E731
    if method == "svd":
        return stable()
    factors, unsafe = _by_eigh(gram, whiten, filter, method, rows)
    if whiten is None and method == "gram":
        return factors
    unsafe = anywhere((unsafe & (method == "auto")) | (whiten is not None and jnp.any(whiten[1])))
    return lax.cond(unsafe, stable, lambda: factors)


def diagonalized(gram: Gram, whiten: tuple[Array, Array] | None, method: Method) -> Factors:
    """The Gram matrix's eigenvectors, in the penalty's standard form. Free modes are not provided for."""
    G, mean = gram.G, gram.mean
    if whiten is not None:
        G, mean = matmul(adjoint(whiten[0]), matmul(G, whiten[0])), matmul(mean, whiten[0])
    factors = Factors.from_matrix(G, eps(gram.weights) * inner(mean, mean), 0, cut=method == "gram")
    return factors if whiten is None else factors.replace(basis=matmul(whiten[0], factors.basis))


def _by_eigh(
    gram: Gram, whiten: tuple[Array, Array] | None, filter: Filter, method: Method, rows: bool
) -> tuple[Factors, Bool[Array, ""]]:
    """The factors, and whether they break the accuracy promise."""
    factors, limit = diagonalized(gram, whiten, method), gram_limit(gram.weights)
    moments, top = factors.analyse(gram.moments), factors.floor / (NOISE * eps(factors.mu))
    condition = top * jnp.max(factors.amplification(filter), initial=0)
    if not rows:
        return factors.replace(extra=moments), condition > limit

    split = top < limit / 4 * factors.mu[-1]
    W = factors.basis * jnp.where(split, lax.rsqrt(factors.mu), 1)
    shares = [jnp.ones_like(factors.mu)]
    if isinstance(filter, Tikhonov):
        shares.append(factors.gains(filter) * jnp.where(split, factors.mu, 1))
    vectors, leverages = blocks.rotate(gram.X, gram.mean, jnp.sqrt(gram.weights), W, jnp.stack(shares))
    whole = 1 - gram.intercept * gram.weights
    slack = whole - split * leverages[:, 0]
    factors = factors.replace(extra=Rows(vectors, slack, split), blur=jnp.zeros_like(top))
    condition = jnp.where(split, top / factors.mu[-1], condition)

    # 1 − leverage and the residual are differences here, so neither may be small.
    room = jnp.min(whole - leverages[:, 1]) if isinstance(filter, Tikhonov) else 1.0
    total, gains = inner(gram.Y, gram.weights * gram.Y), over_path(factors.gains, filter)
    misfit = total - times(abs2(moments), gains * (2 - factors.mu * gains))
    cancels = ~split & jnp.any(misfit < 10 * eps(top) * condition * total)
    return factors, (condition > limit * room) | cancels


def _by_svd(gram: Gram, whiten: tuple[Array, Array] | None, rows: bool) -> Factors:
    (n, d), root, k = gram.X.shape, jnp.sqrt(gram.weights), int(gram.intercept)
    # The constant goes first, so that every other column of Q is orthogonal to it to the last digit.
    # A few targets go last, which gives Qᴴy with no need to form Q.
    along = not rows and len(gram.Y) <= d and gram.Y.dtype == gram.X.dtype
    columns = [jnp.ones((n, k), gram.X.dtype), gram.X - gram.mean] + [gram.Y.T] * along
    Q, R = blocks.qr(root[:, None] * jnp.hstack(columns))
    R, projected = R[: d + k, : d + k], R[: d + k, d + k :].T
    m = len(R)
    R = jnp.pad(R[k:, k:], ((0, d + k - m), (0, 0)))
    factors, U = from_root(R, gram.mean, whiten)
    U = jnp.pad(U[: m - k], ((k, 0), (0, 0)))

    if not rows:
        projected = projected if along else adjoint_times(Q, root * gram.Y)
        return factors.replace(extra=lengths(factors) * adjoint_times(U, projected))
    vectors = matmul(Q, U)
    return factors.replace(extra=Rows(vectors, _slack(vectors, gram.intercept * root), jnp.array(True)))


def from_root(
    R: Inexact[Array, "d d"], mean: Inexact[Array, " d"], whiten: tuple[Array, Array] | None
) -> tuple[Factors, Inexact[Array, "d d"]]:
    """The factors of G = RᴴR, and R's left singular vectors."""
    sizes = column_sizes(R, mean)
    if whiten is not None:
        return _with_penalty(R, sizes, *whiten)
    svd = graded_svd(R, sizes)
    return svd.factors(svd.V, jnp.where(svd.kept, ACTIVE, NULL)), svd.U


def lengths(factors: Factors) -> Float[Array, " d"]:
    """The norms of the columns of √P AW."""
    return jnp.where(factors.kind == FREE, 1, jnp.sqrt(jnp.abs(factors.mu)))


def _with_penalty(R: Array, sizes: Array, T: Array, free: Array) -> tuple[Factors, Inexact[Array, "d d"]]:
    """Factor R in the penalty's standard form, with its null space fitted first and projected out."""
    R, sizes = matmul(R, T), jnp.sqrt(matmul(sizes**2, abs2(T)))
    block = graded_svd(R * free, sizes * free)
    rest = R * ~free
    for _ in range(2):
        rest -= matmul(block.U, matmul(adjoint(block.U), rest))
    svd = graded_svd(rest, sizes * ~free)
    V, kind = complete(svd.V, svd.kept, jnp.diag(free).astype(R.dtype))
    V *= (kind != ABSENT) & ~free[:, None]
    V -= matmul(block.whitener, matmul(adjoint(block.U), matmul(R, V)))

    # The free modes take the places of the absent ones, which follow the kept ones.
    rank = jnp.sum(svd.kept)
    kind = jnp.where(jnp.roll(block.kept, rank), FREE, kind)
    V, U = V + jnp.roll(block.whitener, rank, 1), svd.U + jnp.roll(block.U, rank, 1)
    return svd.factors(matmul(T, V), kind), U


def _slack(U: Inexact[Array, "n d"], constant: Float[Array, " n"]) -> Float[Array, " n"]:
    """1 − leverage at λ = 0, with relative accuracy even for a row of leverage near 1."""
    leverage = constant**2 + jnp.sum(abs2(U), 1)
    # A projector has h(1 − h) = Σⱼ≠ᵢ |Hᵢⱼ|², and that sum has no cancellation.
    highest, index = blocks.largest(leverage, min(len(U), U.shape[1] + 2))
    H = matmul(U, adjoint(U[index])) + constant[:, None] * constant[index]
    others = jnp.sum(jnp.where(jnp.arange(len(U))[:, None] == index, 0, abs2(H)), 0)
    return (1 - leverage).at[index].set(jnp.where(highest > 0.5, safe_divide(others, highest), 1 - highest))
