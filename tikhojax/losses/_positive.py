"""The ready-made losses of counts and of positive amounts: likelihoods with a log link."""

import jax.numpy as jnp
from jax.scipy.special import gammaln, xlogy
from jaxtyping import Array

from .._base.arrays import where
from .._base.status import Status, flag
from ._loss import _BuiltIn, _weighed


class Poisson(_BuiltIn):
    """exp(f) − y·f, for counts y ≥ 0 whose mean is exp(f).

    For rates, give the log of the exposure as `offset`.
    """

    _analytic = True
    _bound = float("inf")
    _recedes = True

    def _encode(self, Y: Array) -> Array:
        return where(Y < 0, 0, Y)

    def _status(self, Y: Array, counted: Array) -> Array:
        return flag(jnp.any((Y < 0) & counted), Status.BAD_LABELS)

    def _value(self, f: Array, Y: Array) -> Array:
        return jnp.exp(f) - _weighed(Y, f)

    def _slope(self, f: Array, Y: Array) -> Array:
        return jnp.exp(f) - Y

    def _curvature(self, f: Array, Y: Array) -> Array:
        return jnp.exp(f) + 0 * Y

    def _typical_curvature(self, Y: Array, weights: Array, intercept: bool) -> Array:
        mean = jnp.mean(jnp.sum(weights * Y, -1))
        return where(mean > 0, mean, 1)

    def _wrong_side(self, f: Array, Y: Array) -> Array:
        return jnp.abs(f) * ((f > 0) | (Y > 0))

    def _excess(self, f: Array, Y: Array) -> Array:
        r = f - jnp.log(where(Y > 0, Y, 1))
        return where(Y > 0, Y * (jnp.expm1(r) - r), self._value(f, Y) - Y)

    def _saturated(self, Y: Array, precision: Array) -> Array:
        count = Y * precision
        return count - xlogy(count, where(count > 0, count, 1)) + gammaln(count + 1)


class Gamma(_BuiltIn):
    """y·exp(−f) + f, for amounts y > 0 whose mean is exp(f), and whose spread is proportional to that."""

    _analytic = True
    _bound = float("inf")
    _dispersed = True

    def _encode(self, Y: Array) -> Array:
        return where(Y <= 0, 1, Y)

    def _status(self, Y: Array, counted: Array) -> Array:
        return flag(jnp.any((Y <= 0) & counted), Status.BAD_LABELS)

    def _value(self, f: Array, Y: Array) -> Array:
        return Y * jnp.exp(-f) + f

    def _slope(self, f: Array, Y: Array) -> Array:
        return 1 - Y * jnp.exp(-f)

    def _curvature(self, f: Array, Y: Array) -> Array:
        return Y * jnp.exp(-f)

    def _typical_curvature(self, Y: Array, weights: Array, intercept: bool) -> Array:
        return jnp.ones((), weights.dtype)

    def _information(self, f: Array, Y: Array) -> Array:
        return jnp.ones_like(f)

    def _excess(self, f: Array, Y: Array) -> Array:
        r = jnp.log(Y) - f
        return jnp.expm1(r) - r

    def _saturated(self, Y: Array, precision: Array) -> Array:
        # Beyond a shape of 30 the terms would cancel, and Stirling's series has every digit.
        small, large = where(precision < 30, precision, 30), where(precision < 30, 30, precision)
        series = (
            jnp.polyval(jnp.array([-1 / 1680, 1 / 1260, -1 / 360, 1 / 12], large.dtype), large**-2) / large
        )
        stirling = jnp.log(2 * jnp.pi / large) / 2 + series
        return jnp.log(Y) + where(precision < 30, gammaln(small) + small * (1 - jnp.log(small)), stirling)
