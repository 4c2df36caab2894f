"""Newton's equations (ZᵀPDZ + 2λΩ + E) x = v, for a batch of e problems with c classes each. Frozen."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._base.arrays import eps
from .._base.batching import anywhere
from .._base.jit import parts
from .._numerics import linalg
from .._numerics.linalg import safe_divide
from .frame import Frame

Vector = Float[Array, "e c m"]
Values = Float[Array, "e c n"]
Number = Float[Array, "e 1 1"]
Mask = Bool[Array, "e 1 1"]

_LARGEST = 8000  # The side of the largest Hessian of several classes, or of bounded wide X, that is formed.
_MOST_PRODUCTS = 2000
_CHUNK = 256


def total(x: Float[Array, "e c k"]) -> Number:
    """The sum within each problem."""
    return jnp.sum(x, (-2, -1), keepdims=True)


def weighted(x: Float[Array, "e c n"], weights: Float[Array, " n"]) -> Number:
    """The weighted sum over the rows of each problem. As a product, it writes no array of weights."""
    return total(linalg.matmul(x, weights)[..., None])


def largest(x: Float[Array, "e c k"]) -> Number:
    """The largest magnitude within each problem."""
    return jnp.max(jnp.abs(x), (-2, -1), keepdims=True)


class Curvature(NamedTuple):
    """Each row's Hessian: the number `own`, or else diag(q) − qqᵀ for class probabilities q."""

    own: Values | None = None
    q: Values | None = None

    def times(self, v: Values) -> Values:
        if self.q is None:
            return 0 * v if self.own is None else self.own * v
        # A common shift changes nothing. This one spares the digits of 1 − q, for q near 1.
        shifted = v - jnp.sum(jnp.where(self.q > 0.75, v, 0), -2, keepdims=True)
        return self.q * (shifted - jnp.sum(self.q * shifted, -2, keepdims=True))

    def mean(self, weights: Float[Array, " n"]) -> Number:
        """The mean eigenvalue, the common shift of the classes aside."""
        if self.q is None:
            assert self.own is not None
            return weighted(self.own, weights)
        return weighted(self.q * (1 - self.q), weights) / (self.q.shape[-2] - 1)


class _Descent(NamedTuple):
    x: Vector
    residual: Vector
    direction: Vector
    size: Number  # The residual's square, in the preconditioner's norm.
    turns: Array


class Hessian(eqx.Module):
    frame: Frame
    curvature: Curvature
    level: Number  # The mean curvature, with the damping. Above zero.
    damping: Number  # E has this multiple of the diagonal of ZᵀPZ,
    extra: Vector | None  # and these entries.
    lam: Number
    gauge: Vector | None  # Where a shift of all classes changes nothing, a curvature that forbids it.

    @property
    def diagonal(self) -> Vector:
        """The diagonal if every row had the mean curvature. In a `Modal` frame that is all of it."""
        diagonal = self.level * self.frame.gram + 2 * self.lam * self.frame.omega
        return diagonal if self.extra is None else diagonal + self.extra

    def beside_rows(self, x: Vector) -> Vector:
        """The terms that do not pass through the rows."""
        out = 2 * self.lam * self.frame.metric(x) + self.damping * self.frame.gram * x
        if self.extra is not None:
            out += self.extra * x
        return out if self.gauge is None else out + self.gauge * jnp.mean(x, -2, keepdims=True)

    def solve(self, v: Vector, tol: Number | float, wanted: Mask, *, rough: bool) -> tuple[Vector, Mask]:
        """x, and whether `tol` was met. Problems that are not `wanted` cost nothing of their own.

        Conjugate gradients serve all problems by the same two matrix products. A problem that they leave
        unsolved, after about the work of a factorization, is factored; so is one that is known to be `rough`.
        """
        (_, c, m), Z = v.shape, self.frame.matrix()
        if Z is None or c * m > max(_LARGEST, len(Z) + 2):
            return self._by_descent(v, tol, wanted, _MOST_PRODUCTS)
        x, solved = (
            (jnp.zeros_like(v), ~wanted) if rough else self._by_descent(v, tol, wanted, 16 + c * m // 8)
        )
        return self._by_factoring(Z, v, x, ~solved, rough), jnp.ones_like(wanted)

    def _through_rows(self, tol: Number | float) -> Callable[[Vector], Vector]:
        """x ↦ ZᵀPDZx, in single precision if that is faster and `tol` cannot tell."""
        frame, p = self.frame, self.frame.weights

        def exact(x: Vector) -> Vector:
            return frame.adjoint(p * self.curvature.times(frame.apply(x)))

        if frame.coarse is None or self.curvature.own is None:
            return exact
        Z, root, D = frame.coarse, jnp.sqrt(frame.gram * self.level), (p * self.curvature.own / self.level)
        D, enough = D.astype(Z.dtype), ~anywhere(jnp.asarray(tol) < 100 * eps(Z))

        def coarse(x: Vector) -> Vector:
            return root * linalg.adjoint_times(Z, D * linalg.times(Z, (root * x).astype(Z.dtype)))

        return lambda x: lax.cond(enough, coarse, exact, x)

    def _by_descent(self, v: Vector, tol: Number | float, wanted: Mask, most: int) -> tuple[Vector, Mask]:
        inverse, through_rows = safe_divide(1, self.diagonal), self._through_rows(jnp.where(wanted, tol, 1))
        unit = largest(v * jnp.sqrt(inverse))  # Keeps the squares in range.
        v = safe_divide(v, unit)
        first = total(v * inverse * v)

        def going(state: _Descent) -> Mask:
            return wanted & (state.size > tol**2 * first)

        def step(state: _Descent) -> _Descent:
            d = state.direction
            Hd = through_rows(d) + self.beside_rows(d)
            bend = total(d * Hd)
            length = jnp.where(going(state) & (bend > 0), state.size / bend, 0)
            residual = state.residual - length * Hd
            size = total(residual * inverse * residual)
            turned = inverse * residual + jnp.where(length > 0, size / state.size, 0) * d
            return _Descent(state.x + length * d, residual, turned, size, state.turns + 1)

        start = _Descent(jnp.zeros_like(v), v, inverse * v, first, jnp.zeros((), int))
        end = lax.while_loop(lambda state: anywhere(going(state)) & (state.turns < most), step, start)
        return unit * end.x, ~going(end)

    def _by_factoring(
        self, Z: Float[Array, "n m"], v: Vector, x: Vector, pending: Mask, rough: bool
    ) -> Vector:
        """`x`, with the pending problems solved one by one, so that only one matrix is held."""

        def step(state: tuple[Vector, Array]) -> tuple[Vector, Array]:
            x, pending = state
            i = jnp.argmax(pending)
            own = self.curvature, self.level, self.damping, self.extra, self.lam, self.gauge
            one = Hessian(self.frame, *jax.tree.map(lambda a: a[i % len(a)], own))
            solution = _solve_definite(one._matrix(Z, v.shape[1], rough), v[i].ravel()).reshape(v.shape[1:])
            return x.at[i].set(jnp.where(pending[i], solution, x[i])), pending.at[i].set(False)

        return lax.while_loop(lambda state: anywhere(state[1]), step, (x, pending.ravel()))[0]

    def _matrix(self, Z: Float[Array, "n m"], c: int, rough: bool) -> Float[Array, "cm cm"]:
        """The matrix of a single problem."""
        (n, m), p = Z.shape, self.frame.weights

        def block(D: Array) -> Array:
            if rough and n > _CHUNK and parts(n, Z) == 1:
                return _gram_of_few(Z, p * D)
            return linalg.matmul(Z.T * (p * D), Z)

        D = jax.vmap(self.curvature.times)(jnp.eye(c, dtype=Z.dtype)[:, :, None])
        H = block(D[0, 0]) if c == 1 else lax.map(block, D.reshape(c * c, n))
        H = H.reshape(c, c, m, m).transpose(0, 2, 1, 3).reshape(c * m, c * m)
        return H + self.beside_rows(jnp.eye(c * m, dtype=Z.dtype).reshape(-1, c, m)).reshape(c * m, c * m)


def _gram_of_few(Z: Float[Array, "n m"], D: Float[Array, " n"]) -> Float[Array, "m m"]:
    """ZᵀDZ, from the rows where D is not zero. Few are on a steep ramp."""
    n, m = Z.shape
    index, count = jnp.nonzero(D, size=n + _CHUNK, fill_value=n)[0], jnp.count_nonzero(D)

    def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows = lax.dynamic_slice_in_dim(index, state[1], _CHUNK)
        A, weights = jnp.take(Z, rows, 0, mode="clip"), jnp.take(D, rows, mode="fill", fill_value=0)
        return state[0] + linalg.matmul(lax.optimization_barrier(A.T * weights), A), state[1] + _CHUNK

    return lax.while_loop(
        lambda state: state[1] < count, add, (jnp.zeros((m, m), Z.dtype), jnp.zeros_like(count))
    )[0]


def _solve_definite(H: Float[Array, "m m"], v: Float[Array, " m"]) -> Float[Array, " m"]:
    """H⁻¹v. Rounding can make H indefinite; the least shift that mends it changes a step, not the answer."""
    scale = safe_divide(1, jnp.sqrt(jnp.diagonal(H)))
    H = scale[:, None] * H * scale

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return linalg.cholesky(linalg.add_diagonal(H, state[1])), 8 * state[1]

    start = jnp.full_like(H, jnp.nan), jnp.asarray(4 * eps(H), H.dtype)
    L, _ = lax.while_loop(lambda state: jnp.isnan(state[0][-1, -1]) & (state[1] < 1), attempt, start)
    return scale * linalg.solve_lower(L, linalg.solve_lower(L, scale * v, adjoint=False), adjoint=True)
