"""A convolution and a penalty that one fast transform diagonalizes: a `Spectral` factor in n log n.

The modes stay in the transform's order, with the constant first. To sort them would cost more than a fit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact

from .._backend.linalg import abs2, inner, matmul, reduce_together, safe_divide, safe_sqrt
from .._base.arrays import eps
from .._base.status import Status, flag, worst
from .._dense.diagnostics import View
from .._dense.factor import ABSENT, ACTIVE, FREE, NOISE, NULL, Factor, Spectral
from .._dense.primal import Primal
from .._jax.derivatives import frozen, no_derivative
from .._model.data import Data
from .._model.harmonics import Harmonics
from .._model.model import Model
from .._model.predictor import Predictor
from .._model.uncertainty import Covariance, Pairs, Posterior
from ..filters import Filter, Tikhonov
from ..operators import Convolution
from ..penalties import Penalty

_MANY = 2**17  # From so many modes, a CPU gains by condensing them before it scores a grid.
_BLOCK = 4096
_FOUND_SYMMETRIC = (
    "this derivative in a Convolution whose psf was only found to be symmetric. Make the Convolution inside "
    "the function, or with symmetric=True or False"
)


def diagonalizes(X: Any, penalty: Any) -> bool:
    """Whether one transform diagonalizes both."""
    if not (isinstance(X, Convolution) and Harmonics.of(X).suits(penalty)):
        return False
    order, wraps = (0, False) if penalty is None else (penalty.order, penalty.periodic)
    if X.boundary == "periodic":
        return order == 0 or wraps
    return X.boundary == "reflect" and X.symmetric and (order == 0 or (order == 1 and not wraps))


def applies(data: Data, model: Model) -> bool:
    return data.sample_weight is None and diagonalizes(data.X, model.penalty)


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
        h = self.h - frozen(jnp.where(abs2(self.h) > self.noise**2, 0, self.h))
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
        kind = jnp.where(omega > 0, jnp.where(seen, ACTIVE, NULL), jnp.where(seen, FREE, ABSENT))
        phase = jnp.where(seen, jnp.sign(jnp.conj(h)), omega > 0)
        basis = phase / jnp.where(omega > 0, jnp.sqrt(omega), size + ~seen)
        *census, least, highest, stiffness = reduce_together(
            *[(lax.add, 0, (kind == k).astype(jnp.int32)) for k in (ACTIVE, NULL, FREE)],
            (lax.min, jnp.inf, jnp.where(kind == ACTIVE, mu, jnp.inf)),
            (lax.min, jnp.inf, jnp.where(seen, size, jnp.inf)),
            (lax.max, 0, mu),
            (lax.max, 0, omega),
        )
        # With no gap below the least singular value that was kept, rounding has decided the rank.
        floor = jnp.maximum(2 * census[-1], safe_divide((32 * noise) ** 2, stiffness))
        floor = jnp.where((least < 100 * noise) & (census[NULL] > 0), floor, 0)
        more = {"harmonics": harmonics, "highest": highest, "census": tuple(census)}
        return Diagonalized(jnp.array(True), basis, mu, kind.astype(jnp.int8), floor, noise / least, **more)

    @property
    def _census(self) -> tuple[Array, ...]:
        return self.census

    @property
    def top(self) -> Array:
        return jnp.where(self.highest > 0, self.highest, 1)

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
        return self.harmonics.convolved(jnp.conj(self.basis), jnp.where(lost, 0, z))

    def gains(self, filter: Filter) -> Array:
        return self.by_kind(filter._at_top(self.highest)._gain(self.mu))

    def amplification(self, filter: Filter) -> Array:
        if isinstance(filter, Tikhonov):
            return super().amplification(filter)
        return filter._over_path(lambda one: jnp.max((self.kind == ACTIVE) * jnp.abs(self.gains(one))))

    def status(self, filter: Filter, *, null_matters: bool = False) -> Array:
        return worst(Factor.status(self, filter), flag(filter._diverges(self.highest), Status.DIVERGED))


def transform_route(system: "Transformed", sums: Symbols, filter: Filter, rows: bool) -> Diagonalized:
    return Diagonalized.from_symbols(system.harmonics, sums)


class _Modes(NamedTuple):
    """What is read of `Modes`."""

    view: Callable[[Filter], View]
    picard: Float[Array, "t n"]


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

    def eigenvalues(self, factor: Spectral) -> Array:
        return self.sums().mu

    def _coefficients(self, Y: Inexact[Array, "t n"]) -> Inexact[Array, "t n"]:
        """Uᴴ√P y, for centred targets."""
        return self.harmonics.analyse(Y) / Y.shape[-1] ** 0.5

    def moments(self, factor: Any, Y: Array) -> Array:
        return factor.lengths * self._coefficients(Y)

    def refinable(self, factor: Any, lam: Array) -> bool:
        return False

    def refined(self, factor: Any, lam: Array, x: Array, residual: Callable[[], Array]) -> Array:
        return x

    def _minimum(self, factor: Any, Y: Array, lam: Array, moments: Array) -> Array:
        left = jnp.where(factor.kind == ACTIVE, lam * factor.resolvent(lam), factor.kind != FREE)
        return jnp.sum(left * abs2(self._coefficients(Y)), -1)

    def modes(self, factor: Any, Y: Array) -> Any:
        (t, n), cpu = Y.shape, jax.default_backend() == "cpu"
        many = cpu and n >= _MANY and t <= 8 and factor.mu.dtype == np.float64
        return _Modes(self.views(factor, Y, many), jnp.abs(self._coefficients(self.centre(Y)[0])))

    def views(self, factor: Any, Y: Array, condensed: bool = False) -> Callable[[Filter], View]:
        (Y, level), symbols, harmonics = self.centre(Y), self.sums(), self.harmonics
        c, mu, n, free = self._coefficients(Y), symbols.mu, Y.shape[-1], self.free_count(factor)
        fitted = (factor.kind == FREE) | (jnp.arange(n) < self.intercept)
        poles, counts, squares = jnp.where(fitted, jnp.inf, mu), 1, abs2(c)
        nodes, margin = poles, jnp.where(free + factor.count(ACTIVE) == n, factor.bottom, 0)
        if condensed:  # |h|² spans 104 octaves at most, and Ω its own.
            span = 2 * getattr(self.penalty, "order", 0) * max(harmonics.sides).bit_length()
            nodes, counts, squares = _condensed(poles, c, factor.top, 108 + span)

        def read(gains: Array, left: Array, common: Any, room: Array, square: Array, least: float) -> View:
            """1 − φ is `left` times `common`, which GCV and LOO cancel to have their limits at λ = 0."""
            reduced, slack = harmonics.synthesize(left * c) * n**0.5, harmonics.diagonal(left)
            return View(
                residual=common * reduced,
                inflated=safe_divide(reduced, room),
                dof=free + jnp.sum(mu * gains),
                leverage=1 - common * slack,
                vector=safe_sqrt(mu) * gains * c,
                squared_norm=lambda z: inner(z, z),
                left_out=reduced / slack,
                misfit=common**2 * square,
                gcv=jnp.where(room > least, safe_divide(square, room**2), jnp.inf),
            )

        def of_ridge(lam: Array) -> View:
            def left(mu: Array) -> Array:
                return jnp.where(mu + lam == 0, 1, lam + margin) / jnp.where(mu + lam == 0, 1, mu + lam)

            some, common = left(nodes), jnp.where(margin > 0, safe_divide(lam, lam + margin), 1)
            sums = jnp.sum(counts * some) / n, jnp.sum(squares * some**2, -1)
            shrinkage = jnp.sum(counts * jnp.log(jnp.where(jnp.isinf(nodes), 1, some)))
            volume = (n - free) * jnp.log(jnp.sum(squares * some, -1)) - shrinkage
            return read(safe_divide(1, mu + lam), left(poles), common, *sums, 0)._replace(log_volume=volume)

        def view(filter: Filter) -> View:
            if isinstance(filter, Tikhonov):
                return of_ridge(factor.finite(filter.lam))
            filter = filter._at_top(jnp.max(mu))
            gains, left = filter._gain(mu), jnp.where(fitted, 0, filter._remainder(mu))
            gains = jnp.where(jnp.isinf(gains), 0, gains)
            found = read(gains, left, 1, jnp.mean(left), inner(left * c, left * c), 4 * eps(mu))
            h, omega, _ = symbols
            gains = safe_divide(gains, omega) + safe_divide(1, (factor.kind == FREE) * abs2(h))
            w = harmonics.synthesize(harmonics.convolved(jnp.conj(h), gains * c))
            return found._replace(left_out=None, solution=self.solution(w, level))

        return view


def _condensed(
    mu: Float[Array, " n"], c: Inexact[Array, "t n"], top: Array, octaves: int
) -> tuple[Array, ...]:
    """Far fewer nodes, and their weights in Σ f(μ) and in Σ f(μ)|c|², to 11 digits for an f smooth in log μ.

    The leading bits of a float64 put each μ in one of 64 bins to an octave, where f is interpolated from five
    Chebyshev nodes. 0 and ∞ get a bin each, and so many `octaves` below `top` hold all the others.
    """
    count, width, nodes = 64 * octaves, 2**46, np.cos(np.pi * (np.arange(5) + 0.5) / 5)
    first = lax.bitcast_convert_type(top, np.int64) // width + 2 - count

    def add(k: Array, moments: Array) -> Array:
        some, c_some = (lax.dynamic_slice_in_dim(x, k * _BLOCK, _BLOCK, -1) for x in (mu, c))
        fresh = jnp.arange(_BLOCK) >= (k + 1) * _BLOCK - len(mu)  # The last block overlaps the one before.
        bits = lax.bitcast_convert_type(some, np.int64)
        t = (bits & (width - 1)) * (2 / width) - 1
        terms = jnp.stack([fresh * mass * t**j for mass in (1, *abs2(c_some)) for j in range(5)], -1)
        return moments.at[jnp.clip((bits >> 46) - first, 0, count - 1)].add(terms, mode="promise_in_bounds")

    moments = lax.fori_loop(0, -(-len(mu) // _BLOCK), add, jnp.zeros((count, 5 * (1 + len(c)))))
    places = (first + jnp.arange(count)[:, None]) * width + ((nodes + 1) / 2 * width).astype(np.int64)
    places = lax.bitcast_convert_type(jnp.maximum(places, 0), np.float64).at[0].set(0).at[-1].set(jnp.inf)
    to_nodes = jnp.asarray(np.linalg.inv(np.vander(nodes, increasing=True)))
    weights = matmul(moments.reshape(count, -1, 5), to_nodes).swapaxes(0, 1).reshape(-1, 5 * count)
    return places.ravel(), weights[0], weights[1:]


class FromTransform(Posterior):
    """As `FromFactor`. The eigenvalues are found anew from the psf, which carries their derivatives."""

    X: Convolution
    penalty: Penalty | None
    spare: Float[Array, ""]
    intercept: bool = eqx.field(static=True)

    def _factored(self, lam: Float[Array, " l"]) -> tuple[Symbols, Diagonalized, Float[Array, "l 1"]]:
        symbols = Symbols.of(self.X, self.penalty, self.intercept)
        factor = Diagonalized.from_symbols(Harmonics.of(self.X), frozen(symbols))
        return symbols, factor, factor.finite(lam)[:, None]

    def noise(self, lam: Array) -> Array:
        return safe_sqrt(len(self.X) / self.spare)

    def dof(self, lam: Array) -> Array:
        symbols, _, lam = self._factored(lam)
        return len(self.X) - self.spare + jnp.sum(safe_divide(symbols.mu, symbols.mu + lam), -1)

    def covariance(self, predictor: Predictor, lam: Array, pairs: Pairs, estimated: bool) -> Covariance:
        ((h, omega, _), factor, lam), n = self._factored(lam), len(self.X)
        null, mean = factor.kind == NULL, self.intercept * jnp.sum(self.X.psf) / n
        gains = safe_divide((factor.kind != ABSENT) & ~(null & (lam == 0)), abs2(h) + lam * omega)

        def at(X: Array, _: Array | None) -> Array:
            x = jnp.conj(X) - mean
            # With no prior at all, nothing is known along a direction that the data do not see.
            z = null * factor.denoised(frozen(x))
            unseen, spread = pairs.inner(z, z).real, pairs.weighted(factor.harmonics.analyse(x), gains)
            endless = pairs.spread(lam[:, 0] == 0) & (unseen != 0)
            spread = jnp.where(endless, jnp.copysign(jnp.inf, unseen), spread)
            return (spread + self.intercept) / (self.spare if estimated else n)

        return at
