"""A convolution and a penalty that one fast transform diagonalizes: a `Spectral` factor in n log n.

The modes stay in the transform's order, with the constant first. To sort them would cost more than a fit.
"""

# A system is handed only the factors of its own routes, so its methods name those.
# pyright: reportIncompatibleMethodOverride=false

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from .._backend.linalg import abs2, reduce_together, safe_divide
from .._base.arrays import eps, where
from .._base.status import Status, flag, worst
from .._dense.factor import ABSENT, ACTIVE, FREE, NOISE, NULL, Factor, Spectral
from .._dense.primal import Primal
from .._dense.route import Request
from .._jax.derivatives import frozen, no_derivative
from .._model.harmonics import Harmonics
from ..filters import Filter, Tikhonov
from ..operators import Convolution
from ..penalties import Penalty

_FOUND_SYMMETRIC = (
    "this derivative in a Convolution whose psf was only found to be symmetric. Make the Convolution inside "
    "the function, or with symmetric=True or False"
)


class Symbols(NamedTuple):
    """The eigenvalues of the centred A/√n, and of Ω."""

    h: Inexact[Array, " n"]
    omega: Float[Array, " n"]
    noise: Float[Array, ""]  # The rounding error of h.

    @staticmethod
    def of(X: Convolution, penalty: Penalty | None, intercept: bool) -> "Symbols":
        harmonics, n = Harmonics.of(X), len(X)
        if not (harmonics.periodic or X._averaged):  # A change that breaks the symmetry mixes the modes.
            X = no_derivative(_FOUND_SYMMETRIC, X)
        h = (X._transfer(X._sides) if harmonics.periodic else X._cosines()).ravel() / n**0.5
        noise = NOISE * eps(h) * jnp.sum(jnp.abs(frozen(X.psf))) / n**0.5
        return Symbols(h * (jnp.arange(n) >= intercept), harmonics.roughness(penalty, X.dtype), noise)

    @property
    def mu(self) -> Float[Array, " n"]:
        """It is 0 where it is all rounding, but keeps its derivatives."""
        h = self.h - frozen(where(abs2(self.h) > self.noise**2, 0, self.h))
        return safe_divide(abs2(h), self.omega)


class Diagonalized(Spectral):
    """W is H, turned by the phase of A and scaled by the penalty: `basis` holds its eigenvalues."""

    harmonics: Harmonics = eqx.field(kw_only=True)
    highest: Float[Array, ""] = eqx.field(kw_only=True)
    census: tuple[Array, ...] = eqx.field(kw_only=True)

    @staticmethod
    def from_symbols(harmonics: Harmonics, symbols: Symbols) -> "Diagonalized":
        (h, omega, noise), mu = symbols, symbols.mu
        seen, size = abs2(h) > noise**2, jnp.abs(h)
        kind = where(omega > 0, where(seen, ACTIVE, NULL), where(seen, FREE, ABSENT))
        phase = where(seen, jnp.sign(jnp.conj(h)), omega > 0)
        basis = phase / where(omega > 0, jnp.sqrt(omega), size + ~seen)
        *census, least, highest, stiffness = reduce_together(
            *[(lax.add, 0, (kind == k).astype(jnp.int32)) for k in (ACTIVE, NULL, FREE)],
            (lax.min, jnp.inf, where(kind == ACTIVE, mu, jnp.inf)),
            (lax.min, jnp.inf, where(seen, size, jnp.inf)),
            (lax.max, 0, mu),
            (lax.max, 0, omega),
        )
        # With no gap below the least singular value that was kept, rounding has decided the rank.
        floor = jnp.maximum(2 * census[-1], safe_divide((32 * noise) ** 2, stiffness))
        floor = where((least < 100 * noise) & (census[NULL] > 0), floor, 0)
        more = {"harmonics": harmonics, "highest": highest, "census": tuple(census)}
        return Diagonalized(jnp.array(True), basis, mu, kind.astype(jnp.int8), floor, noise / least, **more)

    @property
    def _census(self) -> tuple[Array, ...]:
        return self.census

    @property
    def top(self) -> Array:
        return where(self.highest > 0, self.highest, 1)

    @property
    def uncancelled(self) -> Array:
        shares = abs2(self.basis)
        return jnp.mean(safe_divide(self.mu, shares)) * shares

    def analyse(self, v: Array) -> Array:
        return self.harmonics.convolved(jnp.conj(self.basis), self.harmonics.analyse(v))

    def synthesize(self, z: Array) -> Array:
        return self.harmonics.synthesize(self.harmonics.convolved(self.basis, z))

    def onto_null(self, v: Array) -> Array:
        return self.synthesize((self.kind == NULL) * self.analyse(v))

    def denoised(self, v: Array, size: Array | None = None) -> Array:
        z = self.harmonics.analyse(v)
        noise = 2 * NOISE * eps(z) * jnp.max(jnp.abs(z), -1, keepdims=True)
        lost = (self.kind == NULL) & (jnp.abs(z) <= noise)
        return self.harmonics.convolved(jnp.conj(self.basis), where(lost, 0, z))

    def gains(self, filter: Filter) -> Array:
        return self.by_kind(filter._at_top(self.highest)._gain(self.mu))

    def amplification(self, filter: Filter) -> Array:
        if isinstance(filter, Tikhonov):
            return super().amplification(filter)
        return filter._over_path(lambda one: jnp.max((self.kind == ACTIVE) * jnp.abs(self.gains(one))))

    def status(self, filter: Filter, *, null_matters: bool = False) -> Array:
        return worst(Factor.status(self, filter), flag(filter._diverges(self.highest), Status.DIVERGED))


def transform_route(system: "Transformed", request: Request) -> Diagonalized:
    return Diagonalized.from_symbols(system.harmonics, request.sums)


class Transformed(Primal):
    """The normal equations, with a `Diagonalized` factor. The left singular vectors are H's own columns."""

    @property
    def harmonics(self) -> Harmonics:
        return Harmonics.of(self.design.X)

    def status(self) -> Array:
        swapped = jnp.logical_not(self.design.X._is_as_made())
        return worst(super().status(), flag(swapped, Status.BAD_PARAMETER))

    def sums(self, Y: Array | None = None) -> Any:
        return Symbols.of(self.design.X, self.penalty, self.intercept)

    def coefficients(self, Y: Inexact[Array, "t n"]) -> Inexact[Array, "t n"]:
        """Uᴴ√P y, for centred targets."""
        return self.harmonics.analyse(Y) / Y.shape[-1] ** 0.5

    def moments(self, factor: Diagonalized, Y: Array) -> Array:
        return factor.lengths * self.coefficients(Y)

    def refinable(self, factor: Diagonalized, lam: Array) -> bool:
        return False

    def refined(self, factor: Diagonalized, lam: Array, x: Array, residual: Callable[[], Array]) -> Array:
        return x

    def _minimum(self, factor: Diagonalized, Y: Array, lam: Array, moments: Array) -> Array:
        left = where(factor.kind == ACTIVE, lam * factor.resolvent(lam), factor.kind != FREE)
        return jnp.sum(left * abs2(self.coefficients(Y)), -1)
