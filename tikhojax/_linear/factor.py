"""A frozen factorization, and what a filter does to each of its modes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._base.arrays import eps
from .._base.derivatives import frozen
from .._numerics import linalg
from .._numerics.linalg import adjoint_times, safe_divide, times
from ..filters import Filter, Tikhonov

# What a mode is. Shapes are static, so modes are marked and never dropped.
ACTIVE = 0  # Seen by the data, and penalized.
NULL = 1  # Penalized, but not seen by the data: μ = 0.
FREE = 2  # Seen by the data and not penalized: μ = ∞, in effect.
ABSENT = 3  # No part of the problem: a row of weight zero, or a direction that was projected out.

NOISE = 4  # A computed eigenvalue is uncertain by this many times eps·μmax.


class Factors(eqx.Module):
    """(G + λΩ)⁻¹ = W diag(1/(μ + λ)) Wᴴ for every λ, or else (LLᴴ)⁻¹ for a single one."""

    basis: Inexact[Array, "m m"]  # W, or L.
    mu: Float[Array, " m"]  # Descending. With L, every entry is an estimate of the largest.
    kind: Int[Array, " m"]
    floor: Float[Array, ""]  # μ + λ below this is decided by rounding errors.
    blur: Float[Array, ""]  # The angle by which the range is uncertain.
    triangular: Bool[Array, ""] | None = None  # Whether this is L. None if it cannot be.
    extra: Any = None  # What else the form that made these factors wants back.

    @staticmethod
    def from_matrix(M: Inexact[Array, "m m"], hidden: Array, absent: Array | int, *, cut: bool) -> "Factors":
        """The eigendecomposition of M, whose `absent` lowest modes have been pushed out of the way.

        `hidden` is the size of whatever was subtracted from M: its rounding errors remain. With `cut`,
        eigenvalues at the level of rounding are taken for exact zeros if a wide gap sets them apart.
        Without such a gap they are left as computed, sign and all: clipping them at 0 would make the
        smallest λ look excellent to every criterion.
        """
        mu, basis = linalg.eigh(M)
        present = jnp.arange(len(mu)) < len(mu) - absent
        mu = jnp.where(present, mu, 0)
        top = mu[0] + hidden
        clear = mu > eps(mu) ** 0.5 * top
        gap = cut & jnp.all(clear | (jnp.abs(mu) <= 4 * NOISE * eps(mu) * top))
        null = gap & ~clear
        kind = jnp.where(present, jnp.where(null, NULL, ACTIVE), ABSENT).astype(jnp.int8)
        blur = NOISE * eps(mu) * top / jnp.min(jnp.where(clear, mu, jnp.inf))
        return Factors(basis, jnp.where(null, 0, mu), kind, NOISE * eps(mu) * top, blur)

    @staticmethod
    def from_cholesky(L: Inexact[Array, "m m"], top: Float[Array, ""]) -> "Factors":
        zero, kind = jnp.zeros_like(top), jnp.full(len(L), ACTIVE, jnp.int8)
        return Factors(L, jnp.full(len(L), top), kind, zero, zero, jnp.array(True))

    def inverse_norm(self, size: Float[Array, " m"]) -> Float[Array, ""]:
        """An estimate of ‖diag(size) (LLᴴ)⁻¹ diag(size)‖."""
        solve = functools.partial(linalg.solve_lower, self.basis)
        apply = lambda v: size * solve(solve(size * v, adjoint=False), adjoint=True)  # noqa: E731
        return linalg.top_eigenvalue(apply, linalg.probes(len(size), self.basis.dtype))

    def checked(self, condition: Float[Array, ""]) -> "Factors":
        """This Cholesky factor, marked as unresolved if its condition number leaves no digit."""
        return self.replace(floor=jnp.where(NOISE * eps(self.mu) * condition < 1, self.floor, jnp.inf))

    def replace(self, **changes: Any) -> "Factors":
        return dataclasses.replace(self, **changes)

    def count(self, kind: int) -> Int[Array, ""]:
        return jnp.sum(self.kind == kind)

    @property
    def top(self) -> Float[Array, ""]:
        """The largest eigenvalue, or 1 if all are 0: the scale of λ."""
        return jnp.where(self.mu[0] > 0, self.mu[0], 1)

    @property
    def bottom(self) -> Float[Array, ""]:
        """The smallest eigenvalue that is not zero, or the level of rounding if that is higher."""
        return jnp.maximum(jnp.min(jnp.where(self.kind == ACTIVE, self.mu, self.top)), self.floor)

    def finite(self, lam: Float[Array, "*s"]) -> Float[Array, "*s"]:
        """λ, with ∞ replaced by a number that no result can tell from it."""
        return jnp.where(jnp.isposinf(lam), self.top / eps(self.mu) ** 2, lam)

    def _either(self, triangular: Callable[[], Array], spectral: Callable[[], Array]) -> Array:
        return spectral() if self.triangular is None else lax.cond(self.triangular, triangular, spectral)

    def analyse(self, v: Inexact[Array, "*b m"]) -> Inexact[Array, "*b m"]:
        """Wᴴv."""
        return self._either(
            lambda: linalg.solve_lower(self.basis, v, adjoint=False), lambda: adjoint_times(self.basis, v)
        )

    def synthesize(self, z: Inexact[Array, "*b m"]) -> Inexact[Array, "*b m"]:
        """Wz."""
        return self._either(
            lambda: linalg.solve_lower(self.basis, z, adjoint=True), lambda: times(self.basis, z)
        )

    def onto_null(self, v: Inexact[Array, "*b m"]) -> Inexact[Array, "*b m"]:
        """The coefficient of 1/λ in (G + λΩ)⁻¹v."""
        return times(self.basis, (self.kind == NULL) * adjoint_times(self.basis, v))

    def by_kind(self, gains: Float[Array, "*b m"]) -> Float[Array, "*b m"]:
        """A filter's gains, with free modes passed whole and absent ones dropped."""
        drop = (self.kind == ABSENT) | ((self.kind == NULL) & jnp.isinf(gains))
        return jnp.where(self.kind == FREE, 1, jnp.where(drop, 0, gains))

    def resolvent(self, lam: Float[Array, "*b 1"]) -> Float[Array, "*b m"]:
        """The gains of ridge. At λ = 0 they are those of the pseudo-inverse."""
        gains = self.by_kind(safe_divide(1, self.mu + lam))
        return gains if self.triangular is None else jnp.where(self.triangular, 1, gains)

    def gains(self, filter: Filter) -> Float[Array, " m"]:
        """g(μ), for a filter with a scalar in its first field."""
        if isinstance(filter, Tikhonov):
            return self.resolvent(filter.lam)
        return self.by_kind(filter._at_top(self.mu[0])._gain(jnp.maximum(self.mu, 0)))

    def amplification(self, filter: Filter) -> Float[Array, "*path"]:
        """By how much a filter magnifies an error in the factored matrix: 1/(μmin + λ), for ridge."""
        if isinstance(filter, Tikhonov):
            lowest = jnp.min(jnp.where(self.kind == ACTIVE, self.mu, jnp.inf))
            return 1 / jnp.maximum(lowest + filter.lam, 0)

        active, grain = self.kind == ACTIVE, eps(self.mu) * self.top
        mu = jnp.where(active, jnp.maximum(self.mu, grain), 0)

        def one(filter: Filter) -> Array:
            gains = filter._at_top(self.mu[0])._gain(mu)
            # A cut between two close eigenvalues is sensitive too.
            slopes = jnp.diff(mu * gains) / jnp.maximum(-jnp.diff(mu), grain)
            steepest = jnp.max(jnp.abs(slopes), initial=0, where=active[1:] & (self.floor > 0))
            return jnp.maximum(jnp.max(jnp.abs(gains), initial=0, where=active), steepest)

        return over_path(one, filter)

    def unresolved(self, filter: Filter, *, null_matters: bool) -> Bool[Array, "*path"]:
        """Where rounding errors decide the result. A kernel's α has a part in the null modes; w has none."""
        filter = frozen(filter)
        unresolved = (self.amplification(filter) * self.floor > 1) | jnp.isinf(self.floor)
        if not isinstance(filter, Tikhonov):
            return unresolved | (jnp.min(self.mu) < -(eps(self.mu) ** 0.5) * self.top)
        if null_matters:
            unresolved |= (self.count(NULL) > 0) & (filter.lam > 0) & (filter.lam < self.floor)
        return unresolved

    def diverges(self, filter: Filter) -> Bool[Array, "*path"]:
        """Where a filter is an iteration with too large a step."""
        return jnp.broadcast_to(filter._diverges(self.mu[0]), filter._parameter.shape)


def over_path(function: Callable[[Filter], Array], filter: Filter) -> Array:
    """`function` of each entry of a filter's path, with the path's axes leading."""
    parameter = filter._parameter
    out = jax.vmap(lambda value: function(filter._with(value)))(parameter.ravel())
    return out.reshape(parameter.shape + out.shape[1:])
