"""The ready-made losses of a residual f − y."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend.linalg import abs2, inner, safe_divide
from .._base import arrays
from .._base.arrays import where
from .._base.status import Status, flag
from ._loss import Loss, Ramp, _BuiltIn


class _Square:
    """The formulas of |f − y|². They are mixed into a loss."""

    def _check(self, y: Array, *data: Any) -> None:
        pass

    def _value(self, f: Array, Y: Array) -> Array:
        return abs2(f - Y)

    def _slope(self, f: Array, Y: Array) -> Array:
        return 2 * (f - Y)

    def _curvature(self, f: Array, Y: Array) -> Array:
        return jnp.full_like(f.real, 2)

    def _ramp(self, Y: Array) -> Ramp:
        return Ramp(2.0, jnp.full((), -jnp.inf, Y.dtype), jnp.full((), jnp.inf, Y.dtype))


class Squared(_Square, _BuiltIn):
    """|f − y|², with no factor ½."""

    _analytic = True
    _quadratic = _gaussian = _dispersed = True
    _degree = 2
    _bound = 2.0


class SquaredInBounds(_Square, _BuiltIn):
    """The same loss where bounds leave it no closed form, so that it is scored as any other is."""

    _gaussian = _dispersed = True
    _degree = 2
    _bound = 2.0


def _by_secant(self: Loss, Y: Array, weights: Array, intercept: bool) -> Array:
    """A typical curvature where ℓ″ may be 0 on every row: the slopes' size over the residuals'."""
    start = jnp.sum(weights * Y, -1, keepdims=True) * intercept + jnp.zeros_like(Y)
    slope, spread = (jnp.sum(inner(x, weights * x)) for x in (self._slope(start, Y), Y - start))
    curvature = jnp.sqrt(safe_divide(slope, spread))
    return where(curvature > 0, curvature, 1)


class Huber(_BuiltIn):
    """r² for |r| ≤ delta and 2 delta |r| − delta² beyond, with r = f − y.

    Like `Squared`, which it becomes as delta grows, it has no factor ½.
    """

    delta: Float[Array, ""]
    _gaussian = _dispersed = True
    _bound = 2.0
    _typical_curvature = _by_secant

    def __init__(self, delta: Any = 1.0) -> None:
        self.delta = arrays.as_scalar(delta, "delta")

    def _status(self, Y: Array, counted: Array) -> Array:
        return flag(~(self.delta > 0), Status.BAD_PARAMETER)

    def _clipped(self, r: Array) -> Array:
        return where(jnp.abs(r) <= self.delta, r, where(r > 0, self.delta, -self.delta))

    def _value(self, f: Array, Y: Array) -> Array:
        clipped = self._clipped(f - Y)
        return clipped * (2 * (f - Y) - clipped)

    def _slope(self, f: Array, Y: Array) -> Array:
        return 2 * self._clipped(f - Y)

    def _ramp(self, Y: Array) -> Ramp:
        return Ramp(2.0, -2 * self.delta, 2 * self.delta)


class Absolute(_BuiltIn):
    """|f − y|."""

    _degree = 1
    _dispersed = True
    _smooth = False
    _bound = float("inf")
    _typical_curvature = _by_secant

    def _value(self, f: Array, Y: Array) -> Array:
        return jnp.sign(f - Y) * (f - Y)

    def _ramp(self, Y: Array) -> Ramp:
        return Ramp(jnp.inf, -jnp.ones((), Y.dtype), jnp.ones((), Y.dtype))
