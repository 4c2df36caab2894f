"""The minimum of a quadratic model of the objective, by a direct solve wherever there is a matrix.

With curvatures D and slopes r at the predictions f, the model's minimum solves

    (A*DA + 2λ)x = A*(Df − r),    or, in the rows,    (DK + 2λ)α + DNb = Df − r  and  Nᴴα = 0.

A vector of unknowns has shape (c, m + k): each class's w or α, and then its b.
"""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._base.arrays import eps
from .._base.batching import anywhere, one_at_a_time
from .._base.derivatives import frozen, linear_solve
from .._base.jit import compiled
from .._base.loop import choose
from .._base.status import Status, flag
from .._model.design import Dense, Design
from .._model.kernel_design import KernelDesign
from .._numerics import blocks, linalg
from .._numerics.cg import solve_hermitian
from .._numerics.lanczos import NOISE
from .._numerics.linalg import adjoint, adjoint_times, inner, matmul, safe_divide, times
from .risk import Point, Pointwise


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

    if isinstance(risk.space, Dense | KernelDesign):
        # Solving for the change from x mends the rounding errors of the last step.
        inverse, status = _invert(frozen(system), source.dtype)
        z = here + linear_solve(system, source - system(here), inverse, inverse.adjoint)
    else:
        shape = source.shape  # The classes are coupled, so they make one system.
        z = solve_hermitian(
            lambda z: system(z.reshape(shape)).ravel(), source.ravel(), eps(lam) ** 0.85
        ).reshape(shape)
        missed, size = (jnp.sum(inner(v, v)) for v in frozen((system(z) - source, source)))
        status = flag(~(missed <= eps(lam) * size), Status.NOT_CONVERGED)
    w, b = system.split(z)
    return Point(w if K is None else risk.space.adjoint(w), b), status


def row_matrix(space: Design) -> Inexact[Array, "n n"] | None:
    """AA*, if the equations in the rows are the ones to solve."""
    wide = isinstance(space, Dense) and space.size > len(space.weights)
    return space.row_gram() if wide or isinstance(space, KernelDesign) else None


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
        assert isinstance(space, Dense)

        def block(d: Array, shift: Array) -> Array:
            G, cross = blocks.gram(space.A, jnp.zeros(space.size, space.A.dtype), d, N)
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
        columns = matmul(d, space.A**2) if isinstance(space, Dense) else jnp.zeros(space.size, d.dtype)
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

        def block(d: Array, same: Array, shift: Array) -> Array:
            top = [linalg.add_diagonal(d[:, None] * self.K, same * shift), (d * N).T]
            return jnp.block([top, [same * N, jnp.zeros((len(N), len(N)), N.dtype)]])

        same = jnp.eye(len(self.D), dtype=self.D.dtype)
        return jax.vmap(jax.vmap(block, (0, 0, None)))(self.D, same, self._shifts)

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


class _Inverse(NamedTuple):
    """diag(right) S (LU)⁻¹ diag(left). S is the identity, unless the matrix is singular, when LU is."""

    left: Float[Array, " m"]
    lu: Inexact[Array, "m m"]
    order: Int[Array, " m"]
    S: Inexact[Array, "m m"]
    right: Float[Array, " m"]

    def __call__(self, v: Array) -> Array:
        z = _solve_lu(self.lu, (self.left * v.ravel())[self.order], adjoint=False)
        return (self.right * times(self.S, z)).reshape(v.shape)

    def adjoint(self, v: Array) -> Array:
        z = _solve_lu(self.lu, adjoint_times(self.S, self.right * v.ravel()), adjoint=True)
        return (self.left * jnp.zeros_like(z).at[self.order].set(z)).reshape(v.shape)


@compiled("adjoint")
def _solve_lu(lu: Inexact[Array, "m m"], v: Inexact[Array, "m *b"], *, adjoint: bool) -> Array:
    def solve(lu: Array, v: Array) -> Array:
        for lower in (not adjoint, adjoint):
            v = solve_triangular(lu, v, "C" if adjoint else "N", lower, unit_diagonal=lower)
        return v

    return one_at_a_time(solve)(lu, v)


@compiled("dtype")
def _invert(system: _System, dtype: np.dtype) -> tuple[_Inverse, Int[Array, ""]]:
    """The inverse of least norm of a frozen system, and whether rounding errors decide it."""
    M = system.matrix().astype(dtype)
    left, right = system.scales(M)
    M, eye = left[:, None] * M * right, jnp.eye(len(M), dtype=dtype)
    lu, _, order = one_at_a_time(lambda M: tuple(lax.linalg.lu(M)))(M)
    growth = linalg.top_eigenvalue(
        lambda v: _solve_lu(lu, v[:, order].T, adjoint=False).T, linalg.probes(len(M), dtype), 2
    )
    condition = jnp.max(jnp.sum(jnp.abs(M), 1)) * growth
    singular = ~(NOISE * eps(M) * condition < 1)

    def mended() -> tuple[tuple[Array, ...], Array]:
        S, unresolved = _pseudo_inverse(M, right)
        parts = choose(singular, (eye, jnp.arange(len(M), dtype=order.dtype), S), (lu, order, eye))
        return parts, singular & unresolved

    (lu, order, S), unresolved = lax.cond(
        anywhere(singular), mended, lambda: ((lu, order, eye), jnp.array(False))
    )
    return _Inverse(left, lu, order, S, right), flag(unresolved, Status.UNRESOLVED)


def _pseudo_inverse(M: Inexact[Array, "m m"], units: Float[Array, " m"]) -> tuple[Array, Bool[Array, ""]]:
    """The inverse whose result times `units` has the least norm, and whether no gap marks the rank."""
    U, sigma, Vh = linalg.svd(M)
    cut = NOISE * eps(sigma) * sigma[0]
    kept, V = sigma > cut, adjoint(Vh)
    S = units[:, None] * matmul(V * safe_divide(1, kept * sigma), adjoint(U))
    null = linalg.qr(units[:, None] * V[:, ::-1])[0] * ~kept[::-1]
    S -= matmul(null, matmul(adjoint(null), S))
    return S / units[:, None], ~kept[-1] & jnp.any(kept & (sigma < 100 * cut))
