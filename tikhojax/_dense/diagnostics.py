"""One fit of the squared loss as the criteria read it: by its modes, and as the data change."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._backend.blocks import while_cached
from .._backend.linalg import abs2, add_diagonal, adjoint, adjoint_times, inner, matmul, safe_divide, times
from .._base.arrays import eps, where
from .._jax.derivatives import first_order, frozen
from .._model.predictor import Solution
from ..filters import Filter, Tikhonov
from .factor import ABSENT, ACTIVE, FREE, NULL, Direct, Spectral

_UNCACHED = 2**22  # Entries.


class View(NamedTuple):
    """Whatever a criterion does not read is never computed, since the compiler drops it."""

    residual: Inexact[Array, "t n"]  # y − f.
    inflated: Inexact[Array, "t n"]  # The residual over 1 − dof/n, with its limit where both vanish.
    dof: Float[Array, ""]
    leverage: Float[Array, " n"]
    vector: Inexact[Array, "t m"]  # f, in coordinates that `squared_norm` measures.
    squared_norm: Callable[[Array], Array]
    # For ridge only.
    left_out: Inexact[Array, "t n"] | None = None  # Each row's residual when it is left out of the fit.
    # The least objective F, and Σ log(1 + μ/λ). A factor c may move from one to the other, as F/c and
    # ν·log c, where ν rows are not spent on free modes. That keeps both finite at λ = 0.
    objective: Float[Array, " t"] | None = None
    log_det: Float[Array, ""] | None = None
    # From the slow way only.
    solution: Solution | None = None
    # The mean squares of `residual` and `inflated`, where there is a better way than to sum them.
    misfit: Any = None
    gcv: Any = None
    # For ridge with nothing free, each row's prediction when left out: right even where it is far below y.
    loo_prediction: Inexact[Array, "t n"] | None = None

    @staticmethod
    def of(dof: Array, **totals: Any) -> "View":
        """A view that has nothing for each row or coefficient."""
        unknown: Any = None
        return View(unknown, unknown, dof, unknown, unknown, unknown, **totals)


class Modes(eqx.Module):
    """The targets against the factor, so that a whole grid of residuals is one matrix product.

    Rows are scaled by √p. If `orthonormal`, the columns of `vectors` are orthonormal and the residual is
    rest + Σ (1 − φₖ) cₖuₖ, which has no cancellation however small λ is. Otherwise they are √μₖ uₖ, which
    a Gram matrix gives well even where it has lost μₖ, `rest` is y, and the sum is subtracted from it.
    """

    factor: Spectral
    weights: Float[Array, " n"]
    vectors: Inexact[Array, "n m"]
    coefficients: Inexact[Array, "t m"]
    rest: Inexact[Array, "t n"]
    slack: Float[Array, " n"]  # The diagonal of the map from y to `rest`.
    orthonormal: Bool[Array, ""]
    free: Array | int  # The dimension of the unpenalized part.
    count: Array  # The number of rows that have weight.

    @property
    def interpolated(self) -> Bool[Array, " n"]:
        """The rows that the fit passes through at λ = 0, whatever y is."""
        return self.orthonormal & (self.slack <= 0)

    @property
    def picard(self) -> Float[Array, "t m"]:
        """|uₖᴴ√P y|, for the unit vectors."""
        return jnp.abs(self.coefficients) * where(self.orthonormal, 1, safe_divide(1, self.factor.lengths))

    def _squares_times(self, v: Float[Array, " m"]) -> Float[Array, " n"]:
        product = lambda U: times(abs2(U), v)  # noqa: E731
        return product(self.vectors) if self.vectors.size < _UNCACHED else while_cached(product, self.vectors)

    def view(self, filter: Filter) -> View:
        factor, c, n = self.factor, self.coefficients, self.count
        counted = (factor.kind == ACTIVE) | ((factor.kind == NULL) & ~self.orthonormal)
        unweight = safe_divide(1, jnp.sqrt(self.weights))
        if isinstance(filter, Tikhonov):
            filter = filter._with(factor.finite(filter.lam))
        gains = where(counted, factor.gains(filter), 0)
        dof = self.free + jnp.sum(factor.mu * gains)
        spare = n - self.free - jnp.sum(counted)  # Dimensions that no λ fits.
        vector = gains * c * where(self.orthonormal, jnp.sqrt(jnp.abs(factor.mu)), 1)
        squared_norm = lambda z: inner(z, z)  # noqa: E731
        rest = where(self.interpolated, 0, self.rest)

        def mean_square(rest: Array, weights: Array) -> Array:
            """‖rest + Σ weightsₖcₖuₖ‖². If the vectors are orthonormal, no pass over the rows is needed."""
            z = weights * c
            by_rows = lambda: jnp.sum(abs2(rest + times(self.vectors, z)), -1)  # noqa: E731
            return lax.cond(self.orthonormal, lambda: inner(rest, rest) + inner(z, z), by_rows)

        if not isinstance(filter, Tikhonov):
            left = where(counted, filter._at_top(factor.mu[0])._remainder(jnp.maximum(factor.mu, 0)), 0)
            room, left = (spare + jnp.sum(left)) / n, where(self.orthonormal, left, -gains)
            residual, misfit = unweight * (rest + times(self.vectors, left * c)), mean_square(rest, left)
            gcv = where(room > 4 * eps(room), safe_divide(misfit, room**2), jnp.inf)
            leverage = where(self.weights > 0, 1 - self.slack - times(abs2(self.vectors), left), 0)
            inflated = safe_divide(residual, room)
            return View(residual, inflated, dof, leverage, vector, squared_norm, misfit=misfit, gcv=gcv)

        # 1 − φ = λg. Where `rest` and `slack` vanish the factor λ cancels, which gives the limit at λ = 0.
        scale = jnp.sqrt(frozen(filter.lam) + factor.top) * jnp.sqrt(frozen(filter.lam) + factor.bottom)
        lam, unit = filter.lam / scale, gains * scale
        part, diagonal = times(self.vectors, unit * c), self._squares_times(unit)
        weight = where(self.orthonormal, lam, -1 / scale)
        residual = unweight * (rest + weight * part)
        slack = where(self.interpolated, 0, self.slack)
        per_row = where(self.interpolated, 1, weight)
        left_out = (rest + per_row * part) / where(self.weights > 0, slack + per_row * diagonal, 1)
        left_out = where(self.weights > 0, unweight * left_out, 0)  # XLA sums it faster after a `where`.

        whole = self.orthonormal & (spare == 0)
        common = where(whole, 1, lam)
        reduced = where(whole, unweight * part, residual)
        inflation = n / (spare + common * jnp.sum(unit))
        misfit = mean_square(rest, weight * unit)
        gcv = inflation**2 * where(whole, inner(unit * c, unit * c), misfit)

        # The objective is Σ p·e² + λ‖f‖², or λ Σ gₖcₖ² where the fit can interpolate.
        objective = where(
            self.orthonormal,
            where(whole, 0, inner(rest, rest)) + common * inner(c, unit * c),
            misfit + filter.lam * squared_norm(vector),
        )
        log_det = -jnp.sum(jnp.log(where(counted, common * unit, 1)))
        leverage = where(self.weights > 0, 1 - slack - weight * diagonal, 0)
        shares = where(self.orthonormal, factor.mu, 1) * gains
        own = times(abs2(self.vectors), shares)
        whole_y = self.rest + self.orthonormal * times(self.vectors, counted * c)
        prediction = unweight * safe_divide(times(self.vectors, shares * c) - own * whole_y, 1 - own)
        view = View(residual, inflation * reduced, dof, leverage, vector, squared_norm, left_out)
        return view._replace(
            objective=objective, log_det=log_det, misfit=misfit, gcv=gcv, loo_prediction=prediction
        )


def off_zero(factor: Direct, lam: Array, interpolates: Bool[Array, ""] | None) -> Array:
    """The λ at which the slow way differentiates.

    At λ = 0, some rows may be interpolated and others not, and the equations then give 0/0 for one of the
    two sets. A little above 0 they do not; this λ balances the bias against the rounding error.
    """
    lam = factor.finite(lam)
    if interpolates is None:
        return lam
    factor = cast(Spectral, factor)
    least = jnp.minimum(jnp.sqrt(eps(factor.mu) * factor.top) * jnp.sqrt(factor.bottom), factor.bottom / 100)
    return lam + frozen(where(interpolates, jnp.maximum(least - lam, 0), 0))


# How a filtered matrix changes with the matrix, to first order: the formula of Daleckii and Krein. Only
# eigenvalues appear in denominators, in divided differences that have a limit at ties.


def change(M: Inexact[Array, "m m"]) -> Inexact[Array, "m m"]:
    """The first-order change of a matrix that is diagonal in the frozen basis."""
    return first_order("second derivatives in the data, except for ridge", M)


def eigenvalues(factor: Spectral, dG: Array, dOmega: Array | None = None) -> Float[Array, " m"]:
    """μ, given the changes. At a tie, only symmetric functions of the tied values are meaningful."""
    mu = jnp.maximum(factor.mu, 0)
    shift = jnp.diagonal(dG).real - (0 if dOmega is None else mu * jnp.diagonal(dOmega).real)
    return mu + where(factor.kind == ACTIVE, shift, 0)


def divided_differences(g: Callable[[Array], Array], mu: Float[Array, " m"]) -> Float[Array, "m m"]:
    """(g(μⱼ) − g(μₖ))/(μⱼ − μₖ), or the mean of the two slopes where that would cancel."""
    values, slopes = jax.jvp(g, (mu,), (jnp.ones_like(mu),))
    gap, rise = mu[:, None] - mu, values[:, None] - values
    scale = jnp.maximum(mu[:, None], mu) + jnp.minimum(1 / jnp.max(jnp.abs(values)), mu[0])
    jump = jnp.abs(rise) > jnp.maximum(jnp.abs(values[:, None]), jnp.abs(values)) / 10
    tie = (jnp.abs(gap) <= eps(mu) ** (1 / 3) * scale) & ~jump | (gap == 0)
    return where(tie, (slopes[:, None] + slopes) / 2, safe_divide(rise, gap))


def response(
    factor: Spectral, filter: Filter, dG: Array, dOmega: Array | None = None
) -> tuple[Inexact[Array, "m m"], Float[Array, ""]]:
    """The matrix diag(g(μ)) and the sum of φ over the penalized modes, both with their first-order changes.

    `dG` and `dOmega` are the changes of the Gram matrix and of the penalty.
    """
    mu, live = jnp.maximum(factor.mu, 0), eigenvalues(factor, dG, dOmega)
    gain = filter._at_top(mu[0])._gain
    g, moved = gain(mu), filter._at_top(live[0])._gain(live)
    F = divided_differences(gain, mu)
    distinct = ~jnp.eye(len(mu), dtype=bool) | (factor.kind != ACTIVE)
    H = add_diagonal(F * distinct * dG, moved)
    if dOmega is not None:
        H -= (g[:, None] + F * distinct * mu) * dOmega
        # A free mode is the limit μ → ∞, at which φ = 1.
        free = factor.kind == FREE
        kept, left = where(free, 1, g), where(free, 0, 1 - mu * g)
        mixed = jnp.diag(free) - kept[:, None] * kept * dG - (left[:, None] + left) * dOmega
        present = factor.kind != ABSENT
        H = where(free[:, None] | free, mixed, H) * (present[:, None] & present)
    return H, jnp.sum(live * moved)


def tangent_at_zero_weight(
    factor: Spectral, filter: Filter, rise: Float[Array, " n"], K: Array, basis: Array, Y: Array
) -> Inexact[Array, "t n"]:
    """The change of α = g(PK)Py as weights `rise` from zero, which the symmetric form √P K √P misses."""
    gain = filter._at_top(factor.mu[0])._gain
    mu, c = jnp.maximum(factor.mu, 0), adjoint_times(basis, Y)
    at_zero = gain(jnp.append(mu, 0))[-1]
    # With g(μ) = g(0) + μh(μ). Eigenvalues near 0 are held off it, where h would be all rounding.
    nodes = jnp.maximum(mu, eps(mu) ** (1 / 3) * jnp.minimum(safe_divide(1, at_zero), factor.top))
    h = lambda mu: safe_divide(gain(mu) - at_zero, mu)  # noqa: E731
    Z = matmul(K, basis) * (factor.kind == ACTIVE)
    F = divided_differences(h, nodes) * matmul(adjoint(Z) * rise, Z)
    inside = h(nodes) * adjoint_times(Z, rise * Y) + times(F, c)
    return rise * (at_zero * Y + times(Z, h(nodes) * c)) + times(basis, inside)
