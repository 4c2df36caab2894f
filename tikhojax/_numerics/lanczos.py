"""Orthonormal bases of Krylov spaces, in which the squared-loss equations (M + λ)x = b are tridiagonal.

A shift leaves a Krylov space as it is, so nothing here depends on λ, and one run serves a whole path.
"""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._base.arrays import eps
from .._base.derivatives import frozen
from .._model.design import Dense, Design
from .linalg import abs2, adjoint_times, inner, matmul, safe_divide, safe_sqrt

NOISE = 16  # A product is uncertain by this many times eps times its operator's norm.


class Basis(NamedTuple):
    """Basis vector k, and the entries of the tridiagonal matrix that led to it."""

    v: Inexact[Array, " m"]
    back: Inexact[Array, " n"]  # What the next step subtracts, once multiplied by `length`.
    length: Float[Array, ""]  # That of v, before it was normalized.
    diagonal: Float[Array, ""]  # What pivot k − 1 holds besides λ and the part handed on to it.
    coupling: Float[Array, ""]  # Entry (k − 1, k).
    scale: Float[Array, " #m"]  # The size of the data, as far as the run has seen it. Frozen.
    stored: Inexact[Array, "room m"]  # The vectors before v, then zeros.


def unit(v: Inexact[Array, " m"], weights: Array | float = 1.0) -> tuple[Array, Float[Array, ""]]:
    """v/‖v‖ and ‖v‖ in a weighted norm, without squaring anything large or small. 0 stays 0."""
    size = frozen(jnp.max(jnp.abs(v) * jnp.sqrt(weights)))
    # An entry of weight zero is not held down by the norm, and must not overflow.
    v = safe_divide(jnp.where(jnp.abs(v) * eps(v) ** 2 > size, 0, v), size)
    length = safe_sqrt(jnp.sum(weights * abs2(v)))
    return safe_divide(v, length), size * length


class Process(eqx.Module):
    """The equations for one target, and the recurrence that makes their basis."""

    space: Design
    y: Inexact[Array, " n"]
    room: int = eqx.field(static=True)  # How many vectors to keep for reorthogonalization.

    @property
    @abc.abstractmethod
    def metric(self) -> Array | float:
        """The weights of the inner product in which M is Hermitian."""

    @abc.abstractmethod
    def image(self, x: Inexact[Array, "*b m"], y: Array | float = 0.0) -> Inexact[Array, "*b m"]:
        """Mx, less the right-hand side of the target y."""

    @abc.abstractmethod
    def coefficients(self, x: Inexact[Array, "*b m"]) -> Inexact[Array, "*b m"]:
        """The member of the space that x stands for."""

    @abc.abstractmethod
    def start(self) -> tuple[Basis, Float[Array, ""], Float[Array, ""], Float[Array, ""]]:
        """The first vector; ‖y‖; ‖b‖/‖y‖; and what is handed on to the first pivot."""

    @abc.abstractmethod
    def step(self, k: Int[Array, ""], basis: Basis) -> Basis: ...

    @abc.abstractmethod
    def hand_on(self, basis: Basis, pivot: Array, rest: Array) -> Float[Array, ""]:
        """What a pivot adds to the next in the LDLᴴ factorization. `rest` is the pivot less `diagonal`."""

    @abc.abstractmethod
    def converged(self, basis: Basis, residual: Array, handed: Array) -> Bool[Array, ""]:
        """Whether rounding errors are all that is left of a residual, given relative to ‖y‖."""

    @abc.abstractmethod
    def top(self, basis: Basis) -> Float[Array, ""]:
        """Roughly the norm of M."""

    def floor(self, basis: Basis) -> Float[Array, ""] | float:
        """The least Rayleigh quotient of M + λ that is not a rounding error."""
        return 0.0

    def _orthogonal(self, k: Array, basis: Basis, v: Array) -> tuple[Array, Array]:
        """v less its part in the basis so far, and that basis."""
        if not self.room:
            return v, basis.stored
        stored = basis.stored.at[k].set(basis.v, mode="clip")
        for _ in range(2):  # The second pass removes what rounding left of the first.
            v = v - matmul(adjoint_times(stored.T, self.metric * v), stored)
        return v, stored


class Bidiagonal(Process):
    """Golub and Kahan's process for M = A*PA and b = A*Py, which never squares A's condition number."""

    @property
    def metric(self) -> float:
        return 1.0

    def image(self, x: Array, y: Array | float = 0.0) -> Array:
        return self.space.adjoint(self.space.weights * (self.space.apply(x) - y))

    def coefficients(self, x: Array) -> Array:
        return x

    def start(self) -> tuple[Basis, Array, Array, Array]:
        u, size = unit(self.y, self.space.weights)
        pulled = self.space.adjoint(self.space.weights * u)
        v, alpha = unit(pulled)
        zero, stored = jnp.zeros_like(alpha), jnp.zeros((self.room, len(v)), v.dtype)
        return Basis(v, u, alpha, zero, zero, frozen(jnp.abs(pulled)), stored), size, alpha, alpha**2

    def step(self, k: Array, basis: Basis) -> Basis:
        u, beta = unit(self.space.apply(basis.v) - basis.length * basis.back, self.space.weights)
        pulled = self.space.adjoint(self.space.weights * u)
        v, stored = self._orthogonal(k, basis, pulled - beta * basis.v)
        v, alpha = unit(v)
        scale = jnp.maximum(basis.scale, frozen(jnp.abs(pulled)))
        return Basis(v, u, alpha, beta**2, alpha * beta, scale, stored)

    def hand_on(self, basis: Basis, pivot: Array, rest: Array) -> Array:
        return basis.length**2 * (rest / pivot)

    def converged(self, basis: Basis, residual: Array, handed: Array) -> Array:
        # √handed is ‖A*r‖/‖r‖. It is compared with the columns that v combines, so that units do not
        # decide the rank. An operator's rounding errors need not follow its columns.
        gain, tiny = jnp.sqrt(handed), eps(handed)
        exact = isinstance(self.space, Dense)
        columns = inner(jnp.abs(basis.v), basis.scale if exact else jnp.max(basis.scale))
        return (gain <= NOISE * tiny * columns) | (jnp.abs(residual) <= tiny * gain)

    def top(self, basis: Basis) -> Array:
        return jnp.sum(basis.scale**2)


class Tridiagonal(Process):
    """Lanczos's process for M = KP and b = y. The coefficients are α = Px."""

    @property
    def metric(self) -> Array:
        return self.space.weights

    def image(self, x: Array, y: Array | float = 0.0) -> Array:
        return self.space.apply(self.coefficients(x)) - y

    def coefficients(self, x: Array) -> Array:
        return self.space.adjoint(self.metric * x)

    def start(self) -> tuple[Basis, Array, Array, Array]:
        v, size = unit(self.y, self.metric)
        zero, stored = jnp.zeros_like(size), jnp.zeros((self.room, len(v)), v.dtype)
        basis = Basis(v, jnp.zeros_like(v), zero, zero, zero, zero[None], stored)
        return basis, size, (size > 0).astype(size.dtype), zero

    def step(self, k: Array, basis: Basis) -> Basis:
        v = self.image(basis.v) - basis.length * basis.back
        diagonal = inner(basis.v, self.metric * v)
        v, stored = self._orthogonal(k, basis, self.space.free.remove(v - diagonal * basis.v))
        v, length = unit(v, self.metric)
        scale = jnp.maximum(basis.scale, frozen(jnp.abs(diagonal) + length))
        return Basis(v, basis.v, length, diagonal, length, scale, stored)

    def hand_on(self, basis: Basis, pivot: Array, rest: Array) -> Array:
        return -basis.coupling * (basis.coupling / pivot)

    def converged(self, basis: Basis, residual: Array, handed: Array) -> Array:
        return jnp.abs(residual) <= eps(residual)

    def top(self, basis: Basis) -> Array:
        return basis.scale[0]

    def floor(self, basis: Basis) -> Array:
        return NOISE / 4 * eps(basis.scale) * self.top(basis)
