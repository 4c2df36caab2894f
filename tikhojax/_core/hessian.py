"""Newton's equations (ZᵀPDZ + 2λΩ + E) x = v, for a batch of e problems with c classes each. Frozen."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._base import blocks, linalg
from .._base.arrays import eps
from .._base.batching import anywhere
from .._base.linalg import safe_divide
from .frame import Frame

Vector = Float[Array, "e c m"]
Values = Float[Array, "e c n"]
Number = Float[Array, "e 1 1"]
Mask = Bool[Array, "e 1 1"]

_LARGEST = 8000  # The side of the largest Hessian of several classes, or of bounded wide X, that is formed.
_MOST_PRODUCTS = 2000


def total(x: Float[Array, "e c k"]) -> Number:
    """The sum within each problem."""
    return jnp.sum(x, (-2, -1), keepdims=True)


def largest(x: Float[Array, "e c k"]) -> Number:
    """The largest magnitude within each problem."""
    return jnp.max(jnp.abs(x), (-2, -1), keepdims=True)


class Curvature(NamedTuple):
    """Each row's Hessian: diag(own), plus diag(q) − qqᵀ for class probabilities q."""

    own: Values
    q: Values | None = None

    def times(self, v: Values) -> Values:
        if self.q is None:
            return self.own * v
        # A common shift changes nothing. This one spares the digits of 1 − q, for q near 1.
        shifted = v - jnp.sum(jnp.where(self.q > 0.75, v, 0), -2, keepdims=True)
        return self.own * v + self.q * (shifted - jnp.sum(self.q * shifted, -2, keepdims=True))

    def mean(self, weights: Float[Array, " n"]) -> Number:
        """The mean eigenvalue, the common shift of the classes aside."""
        mean = total(weights * self.own) / self.own.shape[-2]
        return (
            mean if self.q is None else mean + total(weights * self.q * (1 - self.q)) / (self.q.shape[-2] - 1)
        )


class _Descent(NamedTuple):
    x: Vector
    f: Values
    residual: Vector
    direction: Vector
    size: Number  # The residual's square, in the preconditioner's norm.
    count: Array


class Hessian(eqx.Module):
    frame: Frame
    curvature: Curvature
    level: Number  # The mean curvature, above zero.
    lam: Number
    extra: Vector | None = None  # The diagonal E.
    gauge: Vector | None = None  # Where a shift of all classes changes nothing, a curvature that forbids it.

    @property
    def diagonal(self) -> Vector:
        """The diagonal if every row had the mean curvature. In a `Modal` frame that is all of it."""
        diagonal = self.level * self.frame.gram + 2 * self.lam * self.frame.omega
        return diagonal if self.extra is None else diagonal + self.extra

    def beside_rows(self, x: Vector) -> Vector:
        """The terms that do not pass through the rows."""
        out = 2 * self.lam * self.frame.metric(x)
        if self.extra is not None:
            out += self.extra * x
        return out if self.gauge is None else out + self.gauge * jnp.mean(x, -2, keepdims=True)

    def solve(
        self, v: Vector, tol: Number | float, wanted: Mask, *, rough: bool
    ) -> tuple[Vector, Values, Mask]:
        """x, Zx and whether `tol` was met. Problems that are not `wanted` cost nothing of their own.

        Conjugate gradients serve all problems by the same two matrix products. A problem that they leave
        unsolved, after about the work of a factorization, is factored; so is one that is known to be `rough`.
        """
        (_, c, m), Z = v.shape, self.frame.matrix()
        if Z is None or c * m > max(_LARGEST, len(Z) + 2):
            return self._by_descent(v, tol, wanted, _MOST_PRODUCTS)
        if rough:
            x = self._by_factoring(Z, v, jnp.zeros_like(v), wanted)
            return x, self.frame.apply(x), jnp.ones_like(wanted)
        x, f, solved = self._by_descent(v, tol, wanted, 16 + c * m // 8)

        def finish() -> tuple[Vector, Values]:
            exact = self._by_factoring(Z, v, x, wanted & ~solved)
            return exact, self.frame.apply(exact)

        return *lax.cond(anywhere(wanted & ~solved), finish, lambda: (x, f)), jnp.ones_like(wanted)

    def _by_descent(
        self, v: Vector, tol: Number | float, wanted: Mask, most: int
    ) -> tuple[Vector, Values, Mask]:
        frame, inverse = self.frame, safe_divide(1, self.diagonal)
        unit = largest(v * jnp.sqrt(inverse))  # Keeps the squares in range.
        v = safe_divide(v, unit)
        first = total(v * inverse * v)

        def going(state: _Descent) -> Mask:
            return wanted & (state.size > tol**2 * first)

        def step(state: _Descent) -> _Descent:
            d, df = state.direction, frame.apply(state.direction)
            Hd = frame.adjoint(frame.weights * self.curvature.times(df)) + self.beside_rows(d)
            bend = total(d * Hd)
            length = jnp.where(going(state) & (bend > 0), state.size / bend, 0)
            residual = state.residual - length * Hd
            size = total(residual * inverse * residual)
            d_next = inverse * residual + jnp.where(length > 0, size / state.size, 0) * d
            return _Descent(
                state.x + length * d, state.f + length * df, residual, d_next, size, state.count + 1
            )

        zero = jnp.zeros((*v.shape[:-1], len(frame.weights)), v.dtype)
        start = _Descent(jnp.zeros_like(v), zero, v, inverse * v, first, jnp.zeros((), int))
        end = lax.while_loop(lambda state: anywhere(going(state)) & (state.count < most), step, start)
        return unit * end.x, unit * end.f, ~going(end)

    def _by_factoring(self, Z: Float[Array, "n m"], v: Vector, x: Vector, pending: Mask) -> Vector:
        """`x`, with the pending problems solved one by one, so that only one matrix is held."""

        def step(state: tuple[Vector, Array]) -> tuple[Vector, Array]:
            x, pending = state
            i = jnp.argmax(pending)
            parts = self.curvature, self.level, self.lam, self.extra, self.gauge
            one = Hessian(self.frame, *jax.tree.map(lambda a: a[i % len(a)], parts))
            return x.at[i].set(jnp.where(pending[i], one._factored(Z, v[i]), x[i])), pending.at[i].set(False)

        return lax.while_loop(lambda state: anywhere(state[1]), step, (x, pending.ravel()))[0]

    def _factored(self, Z: Float[Array, "n m"], v: Float[Array, "c m"]) -> Float[Array, "c m"]:
        """The solution for a single problem."""
        (c, m), n, p = v.shape, len(Z), self.frame.weights

        def block(D: Array) -> Array:
            return blocks.gram(Z, jnp.zeros(m, Z.dtype), p * D, jnp.zeros((0, n), Z.dtype))[0]

        D = jax.vmap(self.curvature.times)(jnp.eye(c, dtype=Z.dtype)[:, :, None])
        H = block(D[0, 0]) if c == 1 else lax.map(block, D.reshape(c * c, n))
        H = H.reshape(c, c, m, m).transpose(0, 2, 1, 3).reshape(c * m, c * m)
        H += self.beside_rows(jnp.eye(c * m, dtype=Z.dtype).reshape(-1, c, m)).reshape(c * m, c * m)
        scale = safe_divide(1, jnp.sqrt(jnp.diagonal(H)))
        H = scale[:, None] * H * scale

        # Rounding can make H indefinite. The least shift that mends it changes the step, not the answer.
        def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
            return linalg.cholesky(linalg.add_diagonal(H, state[1])), 8 * state[1]

        L, _ = lax.while_loop(
            lambda state: jnp.isnan(state[0][-1, -1]) & (state[1] < 1),
            attempt,
            (jnp.full_like(H, jnp.nan), jnp.asarray(4 * eps(H), H.dtype)),
        )
        half = linalg.solve_lower(L, scale * v.ravel(), adjoint=False)
        return (scale * linalg.solve_lower(L, half, adjoint=True)).reshape(c, m)
