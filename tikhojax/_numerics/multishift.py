"""Krylov solvers that serve many shifts with one run, since a shift leaves the Krylov space unchanged.

Every method here makes a sequence of vectors v, and for each shift two numbers q and s, with

    p ← v − q·p,    x ← x + s·p.

Done step by step, those updates would cost far more than the products with the matrix. So a block of
vectors is kept, and applied to all shifts by one matrix product.

Each solver takes one right-hand side and a matrix of norm about 1. None has a derivative.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._base.arrays import eps
from .._base.batching import anywhere
from .linalg import abs2, matmul, normalized, safe_divide, times

Product = Callable[[Array], Array]

_BASIS = 2**22  # A whole basis of up to this many entries is kept, and kept orthogonal.
_BLOCK = 64


class Run(NamedTuple):
    x: Inexact[Array, "shifts d"]
    converged: Bool[Array, " shifts"]
    inverse: Float[Array, " shifts"]  # For `lsqr`, about the norm of (AᴴA + λ)⁻¹ on the space explored.
    bounded: Bool[Array, " shifts"]  # Whether the error is known to be small, whatever was not explored.


class _State(NamedTuple):
    v: Inexact[Array, " d"]
    shared: Any
    each: Any  # Numbers for each shift.
    converged: Bool[Array, " shifts"]
    exhausted: Bool[Array, " shifts"]  # Converged to rounding. Further steps could only pick up noise.


def whole_basis(n: int, d: int) -> int:
    """How many vectors span the whole run on an n × d matrix, or 0 if they are too many to keep.

    With all of them, orthogonality is restored at each step, and the run ends within that many steps.
    """
    count = min(d, 2 * n + 8)
    return count if count * d <= _BASIS else 0


def lsqr(
    apply: Product,
    adjoint: Product,
    b: Inexact[Array, " n"],
    lam: Float[Array, " shifts"],
    *,
    noise: Float[Array, ""],
    tol: Array | float,
    steps: int,
    floor: Array | None = None,
) -> Run:
    """The shortest x that minimizes ‖Ax − b‖² + λ‖x‖², by Paige and Saunders' LSQR.

    It stops once the relative error is bounded by `tol`, or x is exact for a matrix within rounding of A.
    A's rounding errors are `noise` times eps. The bound takes `floor`, which is λ unless given, for the
    least eigenvalue of AᴴA + λ.
    """
    u, length = normalized(b)
    v, alpha = normalized(adjoint(u))
    damp, floor = jnp.sqrt(lam), lam if floor is None else floor
    grain, half = 8 * eps(lam), eps(lam) ** 0.5

    def step(state: _State, orthogonal: Product) -> tuple[_State, Array, Array]:
        u, alpha, size = state.shared
        u, beta = _normal(apply(state.v) - alpha * u)
        size = jnp.maximum(size, _hypot(alpha, beta))
        v, alpha = _normal(orthogonal(adjoint(u) - beta * state.v))

        rhobar, phibar, damped, q, xx, xp, pp, inverse, _ = state.each
        first = _hypot(rhobar, damp)
        damped += (safe_divide(damp, first) * phibar) ** 2
        phibar *= safe_divide(rhobar, first)
        rho = _hypot(first, beta)
        cos, sin = safe_divide(first, rho), safe_divide(beta, rho)
        s, turn = safe_divide(cos * phibar, rho), safe_divide(sin * alpha, rho)
        gradient, residual = jnp.abs(sin * alpha * cos * phibar), jnp.sqrt((sin * phibar) ** 2 + damped)
        inverse += safe_divide(pp, rho**2)
        xx, xp, pp = _lengths(xx, xp, pp, turn, s)

        # Gauss–Radau quadrature bounds the error by gradient/(floor·‖p‖).
        close = ~(gradient > tol * jnp.minimum(floor, 1 / inverse + lam) * jnp.sqrt(xx * pp))
        bounded = close | (gradient <= half * floor * jnp.sqrt(xx * pp))
        # Just beyond this point lies a null space, seen through rounding errors. But if the singular
        # values met so far are small enough to matter, it pays to go on.
        rounding = ~(gradient > grain * size * residual) | ~(residual > grain * size * jnp.sqrt(xx))
        pays = (gradient * inverse > half / 64 * jnp.sqrt(xx)) & (inverse * (grain * size) ** 2 < 1)
        each, exhausted = (
            (-cos * alpha, sin * phibar, damped, turn, xx, xp, pp, inverse, bounded),
            rounding & ~pays,
        )
        return _State(v, (u, alpha, size), each, close, exhausted), q, s

    zero, nothing = jnp.zeros_like(lam), jnp.full(lam.shape, ~(alpha > grain * noise))
    each = zero + alpha, zero + 1, zero, zero, zero, zero, zero + 1, zero, zero > 0
    start = _State(v, (u, alpha, noise), each, nothing, nothing)
    x, end = _run(step, start, steps, whole_basis(len(b), len(v)), lam.dtype)
    return Run(length * x, end.converged, *end.each[-2:])


def lanczos(
    apply: Product,
    b: Inexact[Array, " d"],
    shift: Inexact[Array, " shifts"],
    *,
    factor: Inexact[Array, " shifts"],
    floor: Float[Array, " shifts"],
    tol: Array | float,
    steps: int,
) -> Run:
    """x = factor·(M + shift)⁻¹b for Hermitian M, by conjugate gradients. For real b, the real part of it.

    `floor` is the distance from −shift to M's spectrum, or less. It turns a residual into an error.
    """
    v, length = normalized(b)

    def step(state: _State, orthogonal: Product) -> tuple[_State, Array, Array]:
        before, beta = state.shared
        image = apply(state.v) - beta * before
        alpha = _dot(state.v, image)
        v, onward = _normal(orthogonal(image - alpha * state.v))

        # One more row of T + shift = LDLᵀ. The residual is `rest` times the next v.
        q, rest, xx, xp, pp, paired = state.each
        pivot = alpha + shift - beta * q
        s, turn = rest / pivot, onward / pivot
        rest = -turn * rest
        # ‖Re z‖² = (‖z‖² + Re zᵀz)/2, so the unconjugated products are followed too.
        paired = _lengths(paired[0], paired[1], paired[2], turn, s, conjugate=False)
        xx, xp, pp = _lengths(xx, xp, pp, turn, s)
        square = jnp.maximum((xx + paired[0].real) / 2, eps(floor) * xx)
        close = ~(jnp.abs(rest) > tol * floor * jnp.sqrt(square))
        exhausted = ~(jnp.abs(rest) > eps(floor) * jnp.sqrt(square))
        return _State(v, (state.v, onward), (turn, rest, xx, xp, pp, paired), close, exhausted), q, s

    zero, real, nothing = jnp.zeros_like(shift), jnp.zeros_like(floor), jnp.full(shift.shape, ~(length > 0))
    each = zero, zero + factor, real, zero, real + 1, (zero, zero, zero + 1)
    start = _State(v, (jnp.zeros_like(v), jnp.zeros_like(length)), each, nothing, nothing)
    x, end = _run(step, start, steps, whole_basis(len(v), len(v)), shift.dtype)
    return Run(length * x, end.converged, real, end.converged)


def _lengths(xx: Array, xp: Array, pp: Array, q: Array, s: Array, conjugate: bool = True) -> tuple:
    """⟨x, x⟩, ⟨x, p⟩ and ⟨p, p⟩ after x ← x + s·p and p ← v − q·p, with v a unit vector normal to both."""
    if conjugate:
        return xx + 2 * (s * xp).real + abs2(s) * pp, -q * (xp + jnp.conj(s) * pp), 1 + abs2(q) * pp
    return xx + 2 * s * xp + s**2 * pp, -q * (xp + s * pp), 1 + q**2 * pp


def _hypot(a: Array, b: Array) -> Array:
    """With the matrix scaled to 1, no square overflows, and `jnp.hypot` would only lengthen the program."""
    return jnp.sqrt(a**2 + b**2)


def _dot(a: Inexact[Array, " m"], b: Inexact[Array, " m"]) -> Float[Array, ""]:
    """On a CPU a product is three times as fast as a sum."""
    return matmul(jnp.conj(a), b).real


def _normal(v: Inexact[Array, " m"]) -> tuple[Inexact[Array, " m"], Float[Array, ""]]:
    length = jnp.sqrt(_dot(v, v))
    return v * safe_divide(1, length), length


def _run(
    step: Callable[[_State, Product], tuple[_State, Array, Array]],
    state: _State,
    steps: int,
    whole: int,
    dtype: Any,
) -> tuple[Inexact[Array, "shifts d"], _State]:
    """Step until every shift has converged. `dtype` is that of q and s."""
    shifts, d = len(state.converged), len(state.v)
    block = min(whole or max(2 * shifts, 8), _BLOCK)
    rows = -(-whole // block) * block or block
    steps = min(steps, whole or steps)
    split = jnp.issubdtype(dtype, jnp.complexfloating) and not jnp.iscomplexobj(state.v)
    groups, width = 1 if whole else min(-(-shifts // 8), 8), 2 + split
    size = -(-shifts // groups)

    def orthogonal(basis: Array, last: Array, v: Array) -> Array:
        def project(i: Array, v: Array) -> Array:
            part = lax.dynamic_slice_in_dim(basis, i % (last + 1) * block, block)
            return v - matmul(jnp.conj(times(part, jnp.conj(v))), part)

        return lax.fori_loop(0, 2 * (last + 1), project, v) if whole else v

    def unfinished(k: Array, state: _State) -> Array:
        return (k < steps) & anywhere(~state.converged)

    def advance(carry: tuple) -> tuple:
        """One step, with x and p as coefficients: of the p before this block, then of its vectors."""
        k, old, basis, x, p = carry
        basis = lax.dynamic_update_index_in_dim(basis, old.v, k % rows, 0)
        new, q, s = step(old, lambda v: orthogonal(basis, k // block, v))
        q, s = (jnp.where(old.exhausted, 0, c)[:, None] for c in (q, s))
        p = (jnp.arange(block + 1) == 1 + k % block) - q * p
        each = jax.tree.map(lambda a, b: jnp.where(old.exhausted, a, b), old.each, new.each)
        exhausted = old.exhausted | new.exhausted
        new = _State(new.v, new.shared, each, old.converged | new.converged | exhausted, exhausted)
        return k + 1, new, basis, x + s * p, p

    def sweep(carry: tuple) -> tuple:
        first, old, basis, held = carry
        start = jnp.zeros((shifts, block + 1), dtype)
        k, state, basis, x, p = lax.while_loop(
            lambda carry: (carry[0] < first + block) & unfinished(*carry[:2]),
            advance,
            (first, old._replace(exhausted=old.converged), basis, start, start.at[:, 0].set(1)),
        )
        # Complex coefficients of real vectors are split, since real products do a third of the work.
        parts = jnp.stack([x.real, p.real, p.imag] if split else [x, p], 1)
        kept = [parts[..., 0]] + ([jnp.stack([-x.imag, -p.imag, p.real], 1)[..., 0]] if split else [])
        vectors = lax.dynamic_slice_in_dim(basis, first % rows, block)

        def update(i: Array, held: Array) -> Array:
            """One group of shifts. Most converge long before the last, and then cost nothing."""
            new = sum(grouped(c)[i][..., None] * held[i, :, 1 + j, None] for j, c in enumerate(kept))
            new += matmul(grouped(parts)[i, ..., 1:].reshape(-1, block), vectors).reshape(held.shape[1:])
            return held.at[i].set(new + (jnp.arange(width) == 0)[:, None] * held[i, :, :1])

        busy = jnp.stack([anywhere(group) for group in grouped(~old.converged)])
        return k, state, basis, lax.fori_loop(jnp.argmax(busy), groups - jnp.argmax(busy[::-1]), update, held)

    def grouped(x: Array) -> Array:
        x = jnp.pad(x, [(0, groups * size - shifts)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(groups, size, *x.shape[1:])

    held = jnp.zeros((groups, size, width, d), state.v.dtype)  # For each shift, x and then p.
    carry = jnp.int32(0), state, jnp.zeros((rows, d), held.dtype), held
    _, state, _, held = lax.while_loop(lambda carry: unfinished(*carry[:2]), sweep, carry)
    return held[:, :, 0].reshape(-1, d)[:shifts], state
