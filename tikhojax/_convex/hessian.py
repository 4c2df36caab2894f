"""Newton's equations (ZᵀPDZ + 2λΩ + E) x = v, for a batch of e problems with c classes each. Frozen."""

import functools
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._backend import factorizations, linalg
from .._backend.devices import by_device, holds, waits
from .._backend.linalg import safe_divide
from .._base.arrays import eps, where
from .._jax.batching import anywhere
from .._jax.sharding import parts
from .._numerics.cg import conjugate_gradients
from ..losses._loss import Curvature, Gauge
from .frame import Frame
from .newton_step import column_matrix

Vector = Float[Array, "e c m"]
Values = Float[Array, "e c n"]
Number = Float[Array, "e 1 1"]
Mask = Bool[Array, "e 1 1"]

_LARGEST = 8000  # The side of the largest Hessian of several classes, or of bounded wide X, that is formed.
_MOST_PRODUCTS = 2000
_CHUNK = 256
# A transform preconditions where the curvature is as even as if this share of the rows had all of it.
_EVEN = 0.75


def total(x: Float[Array, "e c k"]) -> Number:
    """The sum within each problem."""
    return jnp.sum(x, (-2, -1), keepdims=True)


def largest(x: Float[Array, "e c k"]) -> Number:
    """The largest magnitude within each problem."""
    return jnp.max(jnp.abs(x), (-2, -1), keepdims=True)


def reduce_together(*, sums: Sequence[Array] = (), largest: Sequence[Array] = ()) -> list[Number]:
    """The `total` of each of `sums`, and then the `largest` of each of the others, in one pass."""
    dtype = jnp.result_type(*sums, *largest)
    parts = [(lax.add, 0, x.astype(dtype)) for x in sums]
    parts += [(lax.max, 0, jnp.abs(x).astype(dtype)) for x in largest]
    return [x[:, None, None] for x in linalg.reduce_together(*parts, axes=2)]


class Hessian(eqx.Module):
    frame: Frame
    curvature: Curvature
    level: Number  # The mean curvature, with the damping. Above zero.
    damping: Number  # E has this multiple of the diagonal of ZᵀPZ,
    extra: Vector | None  # and these entries.
    lam: Number
    held: Vector | None  # Where a step along the gauge changes nothing, a curvature that forbids it.
    gauge: Gauge | None

    @property
    def diagonal(self) -> Vector:
        """The diagonal if every row had the mean curvature. In a `Modal` frame that is all of it."""
        diagonal = self.level * self.frame.gram + 2 * self.lam * self.frame.omega
        return diagonal if self.extra is None else diagonal + self.extra

    def penalize(self, x: Vector) -> Vector:
        """(2λΩ + E)x: the terms that do not pass through the rows."""
        out = 2 * self.lam * self.frame.metric(x) + self.damping * self.frame.gram * x
        if self.extra is not None:
            out += self.extra * x
        return out if self.gauge is None or self.held is None else out + self.held * self.gauge(x)

    def solve(self, v: Vector, tol: Number | float, wanted: Mask, *, stiff: bool) -> tuple[Vector, Mask]:
        """x, and whether `tol` was met. Problems that are not `wanted` cost nothing of their own.

        Conjugate gradients serve all problems by the same two matrix products. A problem that they leave
        unsolved, after about the work of a factorization, is factored. So is one that is `stiff`: it has
        a few curvatures far above the rest, which the diagonal cannot precondition.
        """
        (_, c, m), Z = v.shape, self.frame.matrix()
        if Z is None or c * m > max(_LARGEST, len(Z) + 2):
            return self._by_cg(v, tol, wanted, _MOST_PRODUCTS)
        x, solved = (jnp.zeros_like(v), ~wanted) if stiff else self._by_cg(v, tol, wanted, 16 + c * m // 8)
        few = stiff and len(Z) > _CHUNK and parts(len(Z), Z) == 1

        def gram(D: Float[Array, " n"]) -> Float[Array, "m m"]:
            return by_device(
                lambda device: _gram_of_few if few and not device.waits else _gram, lambda by: by(Z, D)
            )

        return self._by_cholesky(gram, v, x, ~solved), jnp.ones_like(wanted)

    def _through_rows(self, tol: Number | float) -> Callable[[Vector], Vector]:
        """x ↦ ZᵀPDZx, in single precision if that is faster and `tol` cannot tell."""
        frame, p = self.frame, self.frame.weights

        def exact(x: Vector) -> Vector:
            # `where` keeps XLA from fusing the sums over classes into the product, at eight times its cost.
            forces = p * self.curvature.times(frame.apply(x))
            return frame.adjoint(where(forces == 0, 0, forces))

        if frame.coarse is None or self.curvature.coupled:
            return exact
        Z, root, D = frame.coarse, jnp.sqrt(frame.gram * self.level), p * self.curvature.d / self.level
        D, enough = D.astype(Z.dtype), ~(anywhere(jnp.asarray(tol) < 100 * eps(Z)) | holds(waits))

        def coarse(x: Vector) -> Vector:
            return root * linalg.adjoint_times(Z, D * linalg.times(Z, (root * x).astype(Z.dtype)))

        return lambda x: lax.cond(enough, coarse, exact, x)

    def _preconditioner(self, inverse: Vector, wanted: Mask) -> Callable[[Vector], Vector]:
        """The diagonal's `inverse`, or where that pays a transform, on the coefficients that are free."""
        if (near := self.frame.near) is None:
            return lambda r: inverse * r
        d, D = len(near.omega), self.frame.weights * self.curvature.shares / self.level
        free = jnp.ones(d, bool) if self.extra is None else self.extra[..., :d] == 0
        held = jnp.mean(~free, -1, keepdims=True, dtype=D.dtype)
        # Beside a held coefficient the transform overrates the inverse, the more so the weaker the mode.
        gains = near.gains(self.level, 2 * self.lam, 0.03 * held)
        pays = ~anywhere(wanted & ~(total(D) ** 2 > _EVEN * D[0].size * total(D**2)))

        def precondition(r: Vector) -> Vector:
            w, b = jnp.split(inverse * r, [d], -1)
            return jnp.concatenate([where(free, near.times(gains, free * r[..., :d], pays, w), w), b], -1)

        return precondition

    def _by_cg(self, v: Vector, tol: Number | float, wanted: Mask, most: int) -> tuple[Vector, Mask]:
        inverse, through_rows = safe_divide(1, self.diagonal), self._through_rows(where(wanted, tol, 1))
        unit = largest(v * jnp.sqrt(inverse))  # Keeps the squares in range.
        v = safe_divide(v, unit)
        precondition = self._preconditioner(inverse, wanted)
        goal = tol**2 * total(v * precondition(v))
        end = conjugate_gradients(
            lambda x: through_rows(x) + self.penalize(x),
            v,
            lambda state: wanted & (state.size > goal),
            most,
            precondition=precondition,
            dot=lambda a, b: total(a * b),
        )
        return unit * end.x, ~(wanted & (end.size > goal))

    def _by_cholesky(self, gram: Callable[[Array], Array], v: Vector, x: Vector, pending: Mask) -> Vector:
        """`x`, with the pending problems solved one by one, so that only one matrix is held."""

        def first(pending: Mask) -> Array:
            """The first pending problem, or one past the last."""
            return jnp.argmax(jnp.append(pending, True))

        def step(state: tuple[Vector, Array]) -> tuple[Vector, Array]:
            x, i = state
            # An array that the problems share has one entry, to which the index is clamped.
            pick = functools.partial(lax.dynamic_index_in_dim, index=i, keepdims=False)
            own = self.curvature, self.level, self.damping, self.extra, self.lam, self.held
            one = Hessian(self.frame, *jax.tree.map(pick, own), gauge=self.gauge)
            H = column_matrix(gram, self.frame.weights * one.curvature.blocks(), one.penalize)
            solution = _solve_definite(H, pick(v).ravel()).reshape(v.shape[1:])
            index = jnp.arange(len(v))[:, None, None]
            return where(index == i, solution, x), first(pending & (index > i))

        if len(v) == 1:  # XLA would lift the whole step out of a loop, and run it even if none is pending.
            return lax.cond(anywhere(pending), lambda: step((x, first(pending)))[0], lambda: x)
        return lax.while_loop(lambda state: anywhere(state[1] < len(v)), step, (x, first(pending)))[0]


def _gram(Z: Float[Array, "n m"], D: Float[Array, " n"]) -> Float[Array, "m m"]:
    """ZᵀDZ, as one product, which compiles faster than a pass over blocks of rows."""
    return linalg.matmul(Z.T * D, Z)


def _gram_of_few(Z: Float[Array, "n m"], D: Float[Array, " n"]) -> Float[Array, "m m"]:
    """ZᵀDZ, from the rows where D is not zero. Few are on a steep ramp."""
    n, m = Z.shape
    # A sort is one kernel, where `jnp.nonzero` is two dozen.
    index = where(jnp.pad(D, (0, _CHUNK)) != 0, jnp.arange(n + _CHUNK, dtype=jnp.int32), n)
    index = lax.sort(index, is_stable=False)

    def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows = lax.dynamic_slice_in_dim(index, state[1], _CHUNK)
        A, weights = jnp.take(Z, rows, 0, mode="clip"), jnp.take(D, rows, mode="fill", fill_value=0)
        return state[0] + linalg.matmul(linalg.materialized(A.T * weights), A), state[1] + _CHUNK

    start = jnp.zeros((m, m), Z.dtype), jnp.int32(0)
    return lax.while_loop(lambda state: index[state[1]] < n, add, start)[0]


def _solve_definite(H: Float[Array, "m m"], v: Float[Array, " m"]) -> Float[Array, " m"]:
    """H⁻¹v. Rounding can make H indefinite; the least shift that mends it changes a step, not the answer."""
    scale = safe_divide(1, jnp.sqrt(jnp.diagonal(H)))
    H = scale[:, None] * H * scale

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return factorizations.cholesky(linalg.add_diagonal(H, state[1])), 8 * state[1]

    start = jnp.full_like(H, jnp.nan), jnp.asarray(4 * eps(H), H.dtype)
    L, _ = lax.while_loop(lambda state: jnp.isnan(state[0][-1, -1]) & (state[1] < 1), attempt, start)
    return scale * factorizations.solve_lower(
        L, factorizations.solve_lower(L, scale * v, adjoint=False), adjoint=True
    )
