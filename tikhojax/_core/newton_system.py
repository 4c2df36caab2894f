"""The minimum of a quadratic model of the objective, by a direct solve wherever there is a matrix.

With curvatures D and slopes r at the predictions f, the model's minimum solves

    (A*DA + 2λ)x = A*(Df − r),    or, in the rows,    (DK + 2λ)α + DNb = Df − r  and  Nᴴα = 0.

A vector of unknowns has shape (c, m + k): each class's w or α, and then its b.
"""

import abc
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._base import blocks, linalg
from .._base.arrays import eps
from .._base.batching import anywhere, one_at_a_time
from .._base.derivatives import frozen, linear_solve
from .._base.linalg import adjoint, adjoint_times, inner, matmul, safe_divide, times
from .._base.status import Status, flag
from .lanczos import NOISE
from .risk import Point, Pointwise
from .space import Features, Kernels, Space


def model_minimum(
    risk: Pointwise, K: Array | None, x: Point, D: Float[Array, "c c n"], r: Inexact[Array, "c n"], lam: Array
) -> tuple[Point, Int[Array, ""]]:
    """Where a full Newton step from x leads, and a status. `K` is what `row_matrix` gives."""
    source = _mix(D, risk.apply(x)) - r
    here = jnp.concatenate(x, -1)
    if K is None:
        system, source = _InColumns(risk, D, 2 * lam), jnp.concatenate(risk.adjoint(source), -1)
    else:
        system, source = _InRows(risk, D, 2 * lam, K), jnp.concatenate([source, jnp.zeros_like(x.b)], -1)
        here = jnp.zeros_like(source)

    if isinstance(risk.space, Features | Kernels):
        # Solving for the change from x mends the rounding errors of the last step.
        change, status = _solve(system, source - system(here))
        z = here + change
    else:
        z, _ = cg(system, source, tol=eps(lam) ** 0.85)
        missed, size = (jnp.sum(inner(v, v)) for v in frozen((system(z) - source, source)))
        status = flag(~(missed <= eps(lam) * size), Status.NOT_CONVERGED)
    w, b = system.split(z)
    return Point(w if K is None else risk.space.adjoint(w), b), status


def row_matrix(space: Space) -> Inexact[Array, "n n"] | None:
    """AA*, if the equations in the rows are the ones to solve."""
    wide = isinstance(space, Features) and space.size > len(space.weights)
    return space.row_gram() if wide or isinstance(space, Kernels) else None


def _mix(D: Float[Array, "c c n"], f: Inexact[Array, "c n"]) -> Inexact[Array, "c n"]:
    return jnp.sum(D * f, 1)


class _System(eqx.Module):
    risk: Pointwise
    D: Float[Array, "c c n"]
    shift: Float[Array, ""]

    @abc.abstractmethod
    def _times(self, x: Point) -> Point: ...

    @abc.abstractmethod
    def _blocks(self) -> Inexact[Array, "c c m m"]:
        """The matrix of `_times`, by pairs of classes. Frozen."""

    @abc.abstractmethod
    def scales(self, M: Inexact[Array, "cm cm"]) -> tuple[Float[Array, " cm"], Float[Array, " cm"]]:
        """Factors for the rows and the columns, after which the condition number means something."""

    @abc.abstractmethod
    def _gauge(self) -> Float[Array, " m"]:
        """The size of the diagonal. A shift common to all classes is free, and is held at 0 by this much."""

    def split(self, z: Inexact[Array, "c m"]) -> Point:
        return Point(*jnp.split(z, [z.shape[-1] - len(self.risk.free)], -1))

    def __call__(self, z: Inexact[Array, "c m"]) -> Inexact[Array, "c m"]:
        out = jnp.concatenate(self._times(self.split(z)), -1)
        return out if len(z) == 1 else out + frozen(self)._gauge() * jnp.mean(z, 0)

    def matrix(self) -> Inexact[Array, "cm cm"]:
        parts, c = self._blocks(), len(self.D)
        parts = parts if c == 1 else parts + jnp.diag(self._gauge()) / c
        return parts.swapaxes(1, 2).reshape(c * parts.shape[-1], -1)

    @property
    def _own(self) -> Float[Array, "c n"]:
        return jnp.diagonal(self.D).T


class _InColumns(_System):
    def _times(self, x: Point) -> Point:
        w, b = self.risk.adjoint(_mix(self.D, self.risk.apply(x)))
        return Point(w + self.shift * x.w, b)

    def _blocks(self) -> Array:
        space, N = self.risk.space, self.risk.free.basis.astype(self.risk.Y.dtype)
        assert isinstance(space, Features)

        def block(d: Array, shift: Array) -> Array:
            G, cross = blocks.gram(space.X, jnp.zeros(space.size, space.X.dtype), d, N)
            return jnp.block(
                [[linalg.add_diagonal(G, shift), cross.T], [jnp.conj(cross), matmul(N * d, N.T)]]
            )

        return jax.vmap(jax.vmap(block))(self.D, self.shift * jnp.eye(len(self.D), dtype=self.D.dtype))

    def scales(self, M: Array) -> tuple[Array, Array]:
        size = jnp.sqrt(jnp.abs(jnp.diagonal(M)))
        scale = 1 / jnp.where(size > 0, size, 1)
        return scale, scale

    def _gauge(self) -> Array:
        space, d = self.risk.space, jnp.mean(self._own, 0)
        columns = matmul(d, space.X**2) if isinstance(space, Features) else jnp.zeros(space.size, d.dtype)
        return jnp.concatenate([columns, matmul(self.risk.free.basis**2, d)])


class _InRows(_System):
    K: Inexact[Array, "n n"]

    @property
    def _size(self) -> Float[Array, ""]:
        """The size of the diagonal of DK + 2λ."""
        size = frozen(jnp.max(self._own * jnp.abs(jnp.diagonal(self.K))) + self.shift)
        return jnp.where(size > 0, size, 1)

    @property
    def _shifts(self) -> Float[Array, "c n"]:
        """A row with no curvature has α = 0, at λ = 0 as well."""
        return jnp.where(
            (self._own == 0) & (self.shift < eps(self.D) ** 0.5 * self._size), self._size, self.shift
        )

    def _times(self, x: Point) -> Point:
        free = self.risk.free
        return Point(
            _mix(self.D, times(self.K, x.w) + free.apply(x.b)) + self._shifts * x.w, free.adjoint(x.w)
        )

    def _blocks(self) -> Array:
        N = self.risk.free.basis

        def block(d: Array, shift: Array) -> Array:
            top = [linalg.add_diagonal(d[:, None] * self.K, shift), (d * N).T]
            return jnp.block([top, [N, jnp.zeros((len(N), len(N)), N.dtype)]])

        shifts = jnp.eye(len(self.D), dtype=self.D.dtype)[..., None] * self._shifts
        return jax.vmap(jax.vmap(block))(self.D, shifts)

    def scales(self, M: Array) -> tuple[Array, Array]:
        # These make the matrix Hermitian, with a diagonal of about 1 at most.
        own = self._own
        root = jnp.sqrt(jnp.where(own > 0, own, jnp.where(jnp.max(own) > 0, jnp.max(own), 1)))
        border = jnp.ones((len(root), len(self.risk.free)), root.dtype) / jnp.sqrt(inner(root, root))[:, None]
        unit = jnp.sqrt(self._size)
        return jnp.hstack([1 / (root * unit), border * unit]).ravel(), jnp.hstack(
            [root / unit, border * unit]
        ).ravel()

    def _gauge(self) -> Array:
        # Any λ that is resolved holds α at 0 by itself.
        held = jnp.where(self.shift < eps(self.D) ** 0.5 * self._size, self._size, 0)
        border = jnp.full(len(self.risk.free), jnp.sum(self._own) / self._size)
        return jnp.concatenate([jnp.full(len(self.K), held), border])


def _solve(system: _System, v: Inexact[Array, "c m"]) -> tuple[Inexact[Array, "c m"], Int[Array, ""]]:
    """The solution of least norm, differentiable, and whether rounding errors decide it."""
    still = frozen(system)
    M = still.matrix().astype(v.dtype)
    left, right = still.scales(M)
    M = left[:, None] * M * right
    lu, pivots = one_at_a_time(lambda M: lu_factor(M))(M)

    def by_lu(v: Array, trans: int) -> Array:
        return one_at_a_time(lambda lu, pivots, v: lu_solve((lu, pivots), v.T, trans).T)(lu, pivots, v)

    norm = linalg.top_eigenvalue(functools.partial(times, M), len(M), M.dtype)
    condition = norm * linalg.top_eigenvalue(lambda v: by_lu(v, 0), len(M), M.dtype)
    singular = ~(NOISE * eps(M) * condition < 1)
    rare = anywhere(singular)
    S, unresolved = lax.cond(
        rare, lambda: _pseudo_inverse(M, right), lambda: (jnp.zeros_like(M), jnp.array(False))
    )

    def solver(first: Array, trans: int, other: Callable[[Array, Array], Array], last: Array) -> Callable:
        def solve(v: Array) -> Array:
            z = first * v.ravel()
            fast = by_lu(z, trans)
            z = lax.cond(rare, lambda: jnp.where(singular, other(S, z), fast), lambda: fast)
            return (last * z).reshape(v.shape)

        return solve

    z = linear_solve(system, v, solver(left, 0, times, right), solver(right, 2, adjoint_times, left))
    return z, flag(singular & unresolved, Status.UNRESOLVED)


def _pseudo_inverse(M: Inexact[Array, "m m"], units: Float[Array, " m"]) -> tuple[Array, Bool[Array, ""]]:
    """The inverse whose result times `units` has the least norm, and whether no gap marks the rank."""
    U, sigma, Vh = linalg.svd(M)
    cut = NOISE * eps(sigma) * sigma[0]
    kept, V = sigma > cut, adjoint(Vh)
    S = units[:, None] * matmul(V * safe_divide(1, kept * sigma), adjoint(U))
    null = linalg.qr(units[:, None] * V[:, ::-1])[0] * ~kept[::-1]
    S -= matmul(null, matmul(adjoint(null), S))
    return S / units[:, None], ~kept[-1] & jnp.any(kept & (sigma < 100 * cut))
