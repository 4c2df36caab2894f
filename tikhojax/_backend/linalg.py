"""Products at full precision, and the factorizations.

Vectors lie along the last axis, so that a grid times targets of them is one matrix product. The
factorizations have no derivatives: give them frozen input.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact

from .._jax.batching import one_at_a_time
from .._jax.derivatives import implicit, with_value
from . import limit
from .products import product

_PANELS = 5
_SWEEPS = 30


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`. By default a float32 product runs as TF32 on a GPU and as bfloat16 on a TPU.

    The precision is an argument because the `default_matmul_precision` context does not reach
    derivative rules. Every product in the package goes through here or through `times`.
    """
    return product(a, b, 0) if b.ndim <= 2 else jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def adjoint(M: Inexact[Array, "*b m n"]) -> Inexact[Array, "*b n m"]:
    """The conjugate transpose."""
    return jnp.conj(M).mT


def times(M: Inexact[Array, "m n"], v: Inexact[Array, "*b n"]) -> Inexact[Array, "*b m"]:
    """Mv for each vector v. Given `M.T` and one vector, XLA would transpose M in memory."""
    return product(v, M, -1)


def adjoint_times(M: Inexact[Array, "m n"], v: Inexact[Array, "*b m"]) -> Inexact[Array, "*b n"]:
    """Mᴴv for each vector v."""
    return matmul(v, jnp.conj(M))


def abs2(x: Inexact[Array, "*s"]) -> Float[Array, "*s"]:
    """|x|², smooth at 0."""
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x**2


def inner(a: Inexact[Array, "*#b n"], b: Inexact[Array, "*#b n"]) -> Float[Array, "*b"]:
    """The real inner product of each pair of vectors."""
    return jnp.sum((jnp.conj(a) * b).real, -1)


def safe_sqrt(x: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """√x, with value and derivative 0 where x ≤ 0. NaN stays NaN."""
    zero = x <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def safe_divide(a: Array | float, b: Array) -> Array:
    """a/b, with value and derivative 0 where b is 0, or so small that a CPU reads it as 0."""
    kind = jnp.result_type(b)
    zero = jnp.abs(b) < jnp.finfo(kind).tiny if jnp.issubdtype(kind, jnp.inexact) else b == 0
    return jnp.where(zero, 0, a / jnp.where(zero, 1, b))


def flushed(x: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """x with 0 for its subnormal entries, as a CPU and a TPU have it. A GPU keeps them, and 1/x overflows."""
    return with_value(x, jnp.where(jnp.abs(x) < jnp.finfo(x.dtype).tiny, 0, x))


def magnitude(x: Inexact[Array, "..."]) -> Float[Array, ""]:
    """The size of the largest entry, frozen. It is NaN if any entry is, which a maximum alone may miss."""
    size = jnp.abs(lax.stop_gradient(x))
    return jnp.max(size) + jnp.sum(0 * size)


def least_valid(lam: Float[Array, "..."]) -> Float[Array, ""]:
    """The least λ of a path that is neither negative nor NaN, or ∞. Frozen."""
    return lax.stop_gradient(jnp.min(jnp.where(lam >= 0, lam, jnp.inf), initial=jnp.inf))


def power_of_two(size: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """The greatest that does not exceed a size, or 1 for 0, ∞ and NaN. Frozen."""
    info = jnp.finfo(size.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(size), jnp.dtype(f"uint{info.bits}"))
    power = lax.bitcast_convert_type(bits >> info.nmant << info.nmant, size.dtype)
    return jnp.where((power > 0) & (power < jnp.inf), jnp.minimum(power, 2.0 ** (info.maxexp - 2)), 1)


def reduce_together(
    *parts: tuple[Callable[[Array, Array], Array], Any, Array], axes: int = 1
) -> tuple[Array, ...]:
    """For each (operation, identity, array), the reduction along the last `axes`. Frozen.

    XLA compiles this as one kernel, where each reduction alone takes up to three. Terms are added in turn,
    so a long sum is good for a scale or a test, but not where its terms cancel.
    """
    arrays = lax.stop_gradient(tuple(jnp.broadcast_arrays(*(part[2] for part in parts))))
    identities = tuple(np.array(part[1], x.dtype) for part, x in zip(parts, arrays, strict=True))
    combine = lambda a, b: tuple(part[0](x, y) for part, x, y in zip(parts, a, b, strict=True))  # noqa: E731
    return lax.reduce(arrays, identities, combine, range(arrays[0].ndim)[-axes:])


def normalized(v: Inexact[Array, "*b m"]) -> tuple[Inexact[Array, "*b m"], Float[Array, "*b"]]:
    """v/‖v‖ and ‖v‖ for each vector, without squaring anything large or small. 0 stays 0."""
    largest = jnp.max(jnp.abs(v), -1)
    v = safe_divide(v, largest[..., None])
    length = jnp.sqrt(inner(v, v))
    return safe_divide(v, length[..., None]), largest * length


def diagonal(M: Inexact[Array, "m m"]) -> Inexact[Array, " m"]:
    """The diagonal, as a strided slice, which fuses with what reads it."""
    return lax.slice(M.ravel(), (0,), (M.size,), (len(M) + 1,))


def add_diagonal(M: Inexact[Array, "m m"], diagonal: Array | float) -> Inexact[Array, "m m"]:
    """M + diag(diagonal), for a vector or a scalar."""
    return M + jnp.where(jnp.eye(len(M), dtype=bool), diagonal, 0)


def outer_sum(A: Inexact[Array, "m k"], B: Inexact[Array, "n k"]) -> Inexact[Array, "m n"]:
    """ABᴴ. For a column or two it is written entry by entry, so that it fuses and takes no memory."""
    if A.shape[1] > 2:
        return matmul(A, adjoint(B))
    return sum(
        (a[:, None] * jnp.conj(b) for a, b in zip(A.T, B.T, strict=True)),
        jnp.zeros((len(A), len(B)), A.dtype),
    )


def inverse(M: Inexact[Array, "m m"], value: Inexact[Array, "m m"]) -> Inexact[Array, "m m"]:
    """`value`, known to be M⁻¹, differentiated as such to any order."""
    return implicit(lambda _, dM, S: -matmul(matmul(S, dM), S), M, value)


def log_det(M: Inexact[Array, "m m"], known: Inexact[Array, "m m"]) -> Float[Array, ""]:
    """log|det M| less its frozen value, given that M⁻¹ is `known`."""

    def tangent(params: tuple[Array, Array], dparams: tuple[Array, None], _: Array) -> Array:
        return jnp.sum(inverse(*params).T * dparams[0]).real

    return implicit(tangent, (M, lax.stop_gradient(known)), jnp.zeros((), M.real.dtype))


def probes(size: int, dtype: np.dtype) -> Inexact[Array, "4 size"]:
    """Random vectors, the same at every call. They are constants in the program, so not for a huge size."""
    return jnp.asarray(np.random.default_rng(0).standard_normal((4, size)).astype(dtype))


def norm_estimates(
    *operators: Callable[[Array], Array], start: Inexact[Array, "b m"]
) -> list[Float[Array, ""]]:
    """Underestimates of the norms of Hermitian operators, by three steps of the power method.

    Nothing is normalized on the way, which would take most of the time to compile. So the sixth power of
    each norm must be in range.
    """
    second = [apply(apply(start)) for apply in operators]
    third = [apply(v) for apply, v in zip(operators, second, strict=True)]
    squares = reduce_together(*[(lax.add, 0, abs2(v).ravel()) for v in second + third])
    return [jnp.sqrt(b / a) for a, b in zip(squares, squares[len(second) :], strict=False)]


def top_eigenvalue(
    apply: Callable[[Array], Array], start: Inexact[Array, "*b m"], steps: int = 3
) -> Float[Array, ""]:
    """An underestimate of a Hermitian operator's norm, by a few steps of the power method from each start."""

    def step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        v, lengths = normalized(apply(state[0]))
        return v, jnp.max(lengths)

    return lax.fori_loop(0, steps, step, (start, jnp.zeros((), jnp.finfo(start.dtype).dtype)))[1]


@one_at_a_time
def eigh(M: Inexact[Array, "m m"]) -> tuple[Float[Array, " m"], Inexact[Array, "m m"]]:
    """Eigenvalues, descending, and eigenvectors of a Hermitian matrix."""
    small = _refined_eigh if len(M) <= 32 else _library_eigh  # There a GPU takes Jacobi's method too.
    negated, vectors = lax.platform_dependent(M, cpu=_library_eigh, tpu=_refined_eigh, default=small)
    negated, order = _ascending(negated)
    return -negated, _picked(vectors.T, order).T


def _library_eigh(M: Inexact[Array, "m m"]) -> tuple[Array, Array]:
    """That of −M."""
    # Mᵀ is M's conjugate, and is M in the column-major layout that LAPACK wants: no copy is needed.
    vectors, values = lax.linalg.eigh(-adjoint(M), symmetrize_input=False)
    return values, vectors


@jax.jit  # So that it is traced once for each shape.
def _refined_eigh(M: Inexact[Array, "m m"]) -> tuple[Array, Array]:
    """The same, for a library that squares the entries as they are, and stops at some ten eps.

    A first-order correction, as Ogita and Aishima's, gives the accuracy of LAPACK.
    """

    def orthonormal(V: Array) -> Array:
        return V - matmul(V, add_diagonal(matmul(adjoint(V), V), -1.0)) / 2

    unit = power_of_two(jnp.max(jnp.abs(M), initial=0))
    V = orthonormal(_library_eigh(M / unit)[1])
    S = -matmul(adjoint(V), matmul(M / unit, V))
    S, values = (S + adjoint(S)) / 2, jnp.diagonal(S).real
    gaps = values - values[:, None]
    turn = jnp.where(100 * jnp.abs(S) < jnp.abs(gaps), safe_divide(S, gaps), 0)
    return unit * values, orthonormal(V + matmul(V, turn))


def _ascending(values: Float[Array, " m"]) -> tuple[Array, Array]:
    """The values in order, and their places. A TPU's compiler may ignore that they were asked for sorted."""
    return lax.sort_key_val(values, lax.iota(np.int32, len(values)))


def _picked(rows: Array, order: Array) -> Array:
    return rows.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)


@one_at_a_time
def cholesky(M: Inexact[Array, "m m"]) -> Inexact[Array, "m m"]:
    """The lower Cholesky factor, or NaN if M is not positive definite."""
    return lax.linalg.cholesky(adjoint(M), symmetrize_input=False)


@one_at_a_time
def inverse_cholesky(M: Inexact[Array, "m m"]) -> Inexact[Array, "m m"]:
    """L⁻ᴴ for the lower Cholesky factor L, or NaN if M is not positive definite."""
    L = lax.linalg.cholesky(adjoint(M), symmetrize_input=False)
    return adjoint(
        lax.linalg.triangular_solve(L, jnp.asarray(np.eye(len(M), dtype=M.dtype)), left_side=True, lower=True)
    )


def solve_lower(
    L: Inexact[Array, "m m"], v: Inexact[Array, "*b m"], *, adjoint: bool
) -> Inexact[Array, "*b m"]:
    """L⁻¹v, or L⁻ᴴv, for each vector v."""

    @one_at_a_time
    def solve(L: Array, v: Array) -> Array:
        columns = v.reshape(-1, len(L)).T
        return lax.linalg.triangular_solve(
            L, columns, left_side=True, lower=True, transpose_a=adjoint, conjugate_a=adjoint
        ).T.reshape(v.shape)

    dtype = jnp.result_type(L, v)
    return solve(L.astype(dtype), v.astype(dtype))


def cholesky_solver(M: Inexact[Array, "m m"]) -> Callable[[Array], Array]:
    """v ↦ M⁻¹v, for many calls on a few vectors each. NaN if M is not positive definite.

    LAPACK's triangular solve runs at a quarter of the speed of a product then, so it gets only the diagonal
    blocks of the factor.
    """
    U, edges = adjoint(cholesky(M)), np.linspace(0, len(M), _PANELS + 1).astype(int)
    panels = lax.optimization_barrier([(U[a:z, a:z], U[a:z, z:]) for a, z in itertools.pairwise(edges)])

    def solve(v: Array) -> Array:
        parts = []
        for block, panel in panels:
            parts.append(solve_lower(adjoint(block), v[..., : len(block)], adjoint=False))
            v = v[..., len(block) :] - adjoint_times(panel, parts[-1])
        for (block, panel), part in zip(panels[::-1], parts[::-1], strict=True):
            v = jnp.concatenate([solve_lower(adjoint(block), part - times(panel, v), adjoint=True), v], -1)
        return v

    return solve


@one_at_a_time
def qr(A: Inexact[Array, "n d"]) -> tuple[Inexact[Array, "n m"], Inexact[Array, "m d"]]:
    """The thin QR factorization."""
    Q, R = lax.linalg.qr(A, full_matrices=False)
    return Q, R


def svd(
    A: Inexact[Array, "n d"], *, graded: bool = False, rough: bool = False
) -> tuple[Inexact[Array, "n m"], Float[Array, " m"], Inexact[Array, "m d"]]:
    """The thin SVD (U, σ, Vᴴ): LAPACK's on a CPU, and elsewhere by Jacobi's method.

    `graded` takes LAPACK's slower QR iteration, which keeps the small singular values of a matrix whose
    columns fall steeply in size. An accelerator's own SVD is too `rough` for that, or to decide a rank.
    """
    limit.check_svd(*A.shape)

    def by_library(A: Array) -> tuple[Array, Array, Array]:
        algorithm = lax.linalg.SvdAlgorithm.QR if graded else None
        return tuple(lax.linalg.svd(A, full_matrices=False, algorithm=algorithm))

    @one_at_a_time
    def factor(A: Array) -> tuple[Array, Array, Array]:
        A = jnp.where(jnp.isfinite(A), A, 0)  # LAPACK's SVD may never return from NaN.
        return by_library(A) if rough else lax.platform_dependent(A, cpu=by_library, default=_jacobi_svd)

    return factor(A)


@jax.jit  # So that it is traced once for each shape.
def _jacobi_svd(A: Inexact[Array, "n d"]) -> tuple[Array, Array, Array]:
    """The rows of A's triangle are rotated in pairs until they are orthogonal (Drmač and Veselić).

    Columns are never mixed, so each keeps its own precision. All pairs of a round turn at once.
    """
    Q, R = lax.linalg.qr(A, full_matrices=False)
    (m, d), half = R.shape, max(-(-len(R) // 2), 2)
    rows = jnp.pad(jnp.hstack([R, jnp.eye(m, dtype=R.dtype)]), ((0, 2 * half - m), (0, 0)))
    eps = float(jnp.finfo(R.dtype).eps)
    noise = eps / 2 * jnp.max(jnp.abs(R), 0)

    def turn(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, b, worst = state
        (u, first), (v, second) = normalized(a[:, :d]), normalized(b[:, :d])
        overlap = jnp.sum(u * jnp.conj(v), -1)
        ratio = safe_divide(jnp.minimum(first, second), jnp.maximum(first, second))
        twice, gap = 2 * ratio * jnp.abs(overlap), (1 - ratio) * (1 + ratio)
        t = jnp.where(second < first, -1, 1) * safe_divide(twice, gap + jnp.hypot(gap, twice))
        t = jnp.where(jnp.abs(overlap) > eps, t, 0)[:, None]
        # Rutishauser's form. A cosine that rounds to 1 would lengthen the rows at every turn.
        secant, phase = jnp.sqrt(1 + t**2), jnp.sign(overlap)[:, None]
        sine, tangent = t / secant, t / (1 + secant)
        a, b = a - sine * (phase * b + tangent * a), b + sine * (jnp.conj(phase) * a - tangent * b)
        a, b = jnp.vstack([a[:1], b[:1], a[1:-1]]), jnp.vstack([b[1:], a[-1:]])
        return a, b, jnp.maximum(worst, jnp.max(jnp.abs(overlap)))

    def cleared(rows: Array) -> Array:
        """What is left of a dependent row might never become orthogonal to the others."""
        return jnp.where(jnp.all(jnp.abs(rows[:, :d]) <= noise, 1)[:, None] & (np.arange(d + m) < d), 0, rows)

    def sweep(state: tuple) -> tuple:
        a, b, worst = lax.fori_loop(0, 2 * half - 1, turn, (*state[:2], 0 * state[2]))
        return cleared(a), cleared(b), worst, state[3] + 1

    start = rows[:half], rows[half:], jnp.ones((), R.real.dtype), 0
    end = lax.while_loop(lambda state: (state[2] > 16 * eps) & (state[3] < _SWEEPS), sweep, start)
    rows = jnp.vstack(end[:2])[:m]
    Vh, sigma = normalized(rows[:, :d])
    negated, order = _ascending(-sigma)
    U, sigma, Vh = matmul(Q, adjoint(_picked(rows[:, d:], order))), -negated, _picked(Vh, order)
    return U, sigma, jnp.where(sigma[:, None] > 0, Vh, lax.linalg.qr(Vh.T, full_matrices=False)[0].T)
