"""What the criteria read of a streamed form, a block of rows at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact

from .._base.arrays import eps
from .._base.limit import check_held
from .._numerics.linalg import abs2, adjoint_times, inner, matmul, safe_divide, times
from ..filters import Filter, Tikhonov
from . import spectral as tall
from .diagnostics import View
from .factor import ACTIVE, FREE, Factors
from .primal import Rotated

T = TypeVar("T")


class StreamedRotated(eqx.Module):
    """What `Rotated` is, never held."""

    form: Any  # The `Streamed` one.
    centre: Inexact[Array, " d"]
    W: Inexact[Array, "d d"]
    TW: Inexact[Array, "d d"]

    def block(self, B: Inexact[Array, "b d"]) -> Inexact[Array, "b d"]:
        return matmul(B - self.centre, self.TW)

    def each(self, function: Callable[[Array], T]) -> T:
        return self.form._each(lambda B: function(self.block(B)))

    def gram(self) -> Inexact[Array, "d d"]:
        return self.form._total(lambda p, B: Rotated(self.block(B), p).gram())

    def moments(self, Y: Inexact[Array, "t n"]) -> Inexact[Array, "t d"]:
        return adjoint_times(self.W, self.form._pull(Y, None))

    def fitted(self, z: Inexact[Array, "t d"]) -> Inexact[Array, "t n"]:
        alpha = times(self.TW, z)
        return self.form._each(lambda B: times(B - self.centre, alpha).T).T

    def read(self, z: Inexact[Array, "t d"], H: Inexact[Array, "d d"]) -> tuple[Array, Float[Array, " n"]]:
        return self.fitted(z), self.each(lambda A: inner(A, matmul(A, H)))


class StreamedModes(eqx.Module):
    """What `Modes` is, with everything as long as the rows computed only if it is read."""

    factors: Factors
    A: StreamedRotated
    Y: Inexact[Array, "t n"]  # Centred.
    moments: Inexact[Array, "t d"]
    # One fit whose mean squared residual was summed over the rows. Every other's is found from it.
    base: tuple[Inexact[Array, "t d"], Float[Array, " t"]]

    @staticmethod
    def of(A: StreamedRotated, factors: Factors, moments: Array, Y: Array) -> "StreamedModes":
        z = _gains(factors, factors.resolvent(factors.extra.weakest)) * moments
        residual = Y - A.fitted(z)
        return StreamedModes(factors, A, Y, moments, (z, inner(residual, A.form.weights * residual)))

    @property
    def split(self) -> Bool[Array, ""]:
        return self.factors.extra.stable

    @property
    def _unit(self) -> Float[Array, " d"]:
        return jnp.where(self.split, safe_divide(1, tall.lengths(self.factors)), 1)

    @property
    def coefficients(self) -> Inexact[Array, "t d"]:
        return self._unit * self.moments

    @property
    def vectors(self) -> Inexact[Array, "n d"]:
        form = self.A.form
        check_held(len(form.inputs), len(form.shift), form.inputs.dtype, form.gigabytes)
        return jnp.sqrt(form.weights)[:, None] * self.A.each(lambda A: A * self._unit)

    def view(self, filter: Filter) -> View:
        factors, A, n = self.factors, self.A, self.A.form.count
        free = A.form.free_count(factors)
        if isinstance(filter, Tikhonov):
            filter = filter._with(factors.finite(filter.lam))
        active, gains = factors.kind == ACTIVE, _gains(factors, factors.gains(filter))
        z, mu = gains * self.moments, jnp.where(factors.kind == FREE, 1, factors.mu)
        residual, spread = self.Y - A.fitted(z), A.each(lambda A: times(abs2(A), gains))
        leverage = A.form.weights * (A.form.intercept + spread)
        dof = free + jnp.sum(active * factors.mu * gains)
        step = z - self.base[0]
        misfit = jnp.maximum(self.base[1] + inner(step, mu * (z + self.base[0]) - 2 * self.moments), 0)
        view = View(residual, residual / (1 - dof / n), dof, leverage, z * active, lambda z: inner(z, z))
        view = view._replace(misfit=misfit, gcv=misfit / (1 - dof / n) ** 2)
        if not isinstance(filter, Tikhonov):
            return view
        objective = misfit + filter.lam * inner(view.vector, view.vector)
        shrinkage = jnp.sum(jnp.log(jnp.where(active, filter.lam * gains, 1)))
        log_volume = (n - free) * jnp.log(objective) - shrinkage
        return view._replace(left_out=_left_out(residual, leverage), log_volume=log_volume)

    def left_out(self, lam: Float[Array, "l #t"], p: Float[Array, " b"], A: Array, Y: Array) -> Array:
        """The leave-one-out residuals of a block A, whose centred targets are Y, in the shape (l, t, b)."""
        factors = self.factors
        gains = _gains(factors, factors.resolvent(factors.finite(lam)[..., None]))
        leverage = p * (self.A.form.intercept + times(abs2(A), gains))
        return _left_out(Y - times(A, gains * self.moments), leverage)


def _gains(factors: Factors, gains: Float[Array, "*b d"]) -> Float[Array, "*b d"]:
    return jnp.where((factors.kind == ACTIVE) | (factors.kind == FREE), gains, 0)


def _left_out(residual: Array, leverage: Array) -> Array:
    # Where a row is all but interpolated, 1 − leverage is rounding error: better no score than that.
    return residual / jnp.where(1 - leverage > eps(leverage) ** 0.5, 1 - leverage, jnp.nan)
