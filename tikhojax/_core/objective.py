"""Σ p ℓ(Zx + offset) + λ xᵀΩx within bounds, for a batch of e problems with c classes each.

A kink in the loss and a bound on x are treated alike, by the method of multipliers: each is replaced by
a parabola of curvature σ, shifted by a multiplier. At the right multipliers the minimum is the true one.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from .._base.arrays import eps
from .._base.linalg import safe_divide
from ..losses import Loss, _BuiltIn
from .frame import Frame
from .hessian import Curvature, Hessian, Mask, Number, Values, Vector, largest, total


class Point(NamedTuple):
    """A solution, or the start for one."""

    x: Vector
    f: Values  # Zx + offset. For a loss with a kink it is measured from there, where the digits matter.
    slope: Values  # ℓ′(f), or at a kink the multiplier that stands for it.
    push: Vector | None  # The multipliers of the bounds.
    status: Int[Array, "e 1 1"]


class Objective(eqx.Module):
    frame: Frame
    loss: Loss
    Y: Values  # Encoded. This and the arrays below may have one entry for all problems.
    offset: Values | None
    lam: Number
    bounds: tuple[Vector, Vector] | None

    def replace(self, **changes: Any) -> "Objective":
        return dataclasses.replace(self, **changes)

    @property
    def kinked(self) -> bool:
        return not self.loss._smooth

    @property
    def constrained(self) -> bool:
        """Whether there are multipliers to find."""
        return self.kinked or self.bounds is not None

    def shifted(self, Zx: Values) -> Values:
        """`Point.f`, from Zx."""
        f = Zx if self.offset is None else Zx + self.offset
        return f - self.Y if self.kinked else f

    def start(self, x: Vector) -> Point:
        if self.loss._coupled:
            x -= jnp.mean(x, -2, keepdims=True)
        x = x if self.bounds is None else jnp.clip(x, *self.bounds)
        f, push = self.shifted(self.frame.apply(x)), None if self.bounds is None else jnp.zeros_like(x)
        return Point(x, f, jnp.zeros_like(f), push, jnp.zeros(self.lam.shape, jnp.int32))

    def rms(self, f: Values) -> Number:
        return jnp.sqrt(total(self.frame.weights * f**2))

    def slope(self, f: Values, multiplier: Values, sigma: Number) -> Values:
        """The derivative of the loss, with its kink rounded off."""
        if not self.kinked:
            return self._tamed(self.loss._slope(f, self.Y))
        return jnp.clip(multiplier + sigma * f, *self.loss._slopes(self.Y))

    def on_kink(self, slope: Values) -> Array:
        least, most = self.loss._slopes(self.Y)
        return (slope > least) & (slope < most) & (self.frame.weights > 0)

    def curvature(self, f: Values, slope: Values, sigma: Number) -> Curvature:
        if self.kinked:
            return Curvature(sigma * self.on_kink(slope))
        if self.loss._coupled:
            return Curvature(jnp.zeros((len(f), 1, 1), f.dtype), jax.nn.softmax(f, -2))
        return Curvature(self._tamed(self.loss._curvature(f, self.Y)))

    def _tamed(self, terms: Values) -> Values:
        """A user's loss may overflow on a row of weight zero."""
        if isinstance(self.loss, _BuiltIn):
            return terms
        return jnp.where((self.frame.weights > 0) | jnp.isfinite(terms), terms, 0)

    def push(self, x: Vector, multiplier: Vector, stiffness: Vector) -> Vector:
        """The derivative of the bounds' barrier, rounded off."""
        assert self.bounds is not None
        below, above = (multiplier + stiffness * (x - bound) for bound in self.bounds)
        return jnp.minimum(below, 0) + jnp.maximum(above, 0)

    def scale(self, f: Values) -> Number:
        """The distance from a kink at which rows lie, typically."""
        scale = total(self.frame.weights * jnp.abs(f))
        return jnp.where(scale > 0, scale, 1)

    def usual(self, point: Point) -> Number:
        """A curvature of the right size: the mean at `point`, or for a kink the slope over the distance."""
        p = self.frame.weights
        if not self.kinked:
            level = self.curvature(point.f, point.slope, self.lam).mean(p)
            return jnp.where(level > 0, level, 1)
        cold = self.shifted(jnp.zeros_like(point.f))
        spread = total(p * jnp.abs(cold - total(p * cold)))
        return 1 / jnp.maximum(spread, self.scale(point.f))

    @property
    def loose(self) -> Vector:
        """The coordinates on which the penalty has no hold."""
        return self.lam * self.frame.omega == 0

    def hessian(
        self, curvature: Curvature, usual: Number, damping: Number | float, extra: Vector | None
    ) -> Hessian:
        """The Hessian with `damping` added to each row's curvature, taken as `usual` if all are zero."""
        level = curvature.mean(self.frame.weights)
        damping = jnp.maximum(damping, eps(level) * jnp.where(level > 0, level, usual))
        level, gauge = level + damping, None
        if self.loss._coupled:
            unbounded = True if self.bounds is None else jnp.isinf(self.bounds[0]) & jnp.isinf(self.bounds[1])
            gauge = level * self.frame.gram * jnp.all(self.loose & unbounded, -2, keepdims=True)
        return Hessian(
            self.frame, curvature._replace(own=curvature.own + damping), level, self.lam, extra, gauge
        )

    def runs_off(self, x: Vector, f: Values) -> Mask:
        """Whether the direction x, whose values are f, separates classes at no cost."""
        margin = eps(f) ** 0.6
        rise = self.loss._recession(f, self.Y)
        assert rise is not None
        harmless = largest(rise * (self.frame.weights > 0)) < margin * largest(f)
        return harmless & self.unhindered(x)

    def unhindered(self, x: Vector) -> Mask:
        """Whether neither the penalty nor a bound resists the direction x."""
        held = ~self.loose
        if self.bounds is not None:
            held |= jnp.isfinite(jnp.where(x > 0, self.bounds[1], self.bounds[0]))
        size = x * jnp.sqrt(self.frame.gram)
        return largest(size * held) < eps(x) ** 0.6 * largest(size)

    def norm(self, x: Vector) -> Number:
        """√(xᵀΩx)."""
        unit = largest(x)
        x = safe_divide(x, unit)
        return unit * jnp.sqrt(jnp.maximum(total(x * self.frame.metric(x)), 0))
