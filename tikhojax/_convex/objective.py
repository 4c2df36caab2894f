"""Σ p ℓ(Zx + offset) + λ xᵀΩx within bounds, for a batch of e problems with c classes each."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._base.arrays import eps
from .._numerics.linalg import safe_divide
from ..losses import Loss, Ramp, _BuiltIn
from .frame import Frame
from .hessian import Curvature, Hessian, Mask, Number, Values, Vector, largest, total, weighted


class Point(NamedTuple):
    """A solution, or the start for one."""

    x: Vector
    f: Values  # Zx + offset. If the loss has a `Ramp`, f is measured from y, where its digits matter.
    slope: Values  # ℓ′(f), or at a kink the multiplier that stands for it.
    push: Vector | None  # The multipliers of the bounds.
    status: Int[Array, "e 1 1"]
    # What the solver has learned, for the next warm start.
    sigma: Number  # The steepness at which the ramp was solved, or 0.
    weakest: Number  # The least curvature met along a step, over what the preconditioner expected.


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
    def ramp(self) -> Ramp | None:
        return self.loss._ramp(self.Y)

    @property
    def kinked(self) -> bool:
        return not self.loss._smooth

    @property
    def pinned(self) -> bool:
        """Whether rows or coefficients can be pinned, at a kink or at a bound."""
        return self.kinked or self.bounds is not None

    @property
    def cornered(self) -> bool:
        """Whether the curvature jumps, at the ends of a ramp or at bounds."""
        return self.ramp is not None or self.bounds is not None

    @property
    def loose(self) -> Bool[Array, "e 1 m"]:
        """The coordinates on which the penalty has no hold."""
        return self.lam * self.frame.omega == 0

    def shifted(self, Zx: Values) -> Values:
        """`Point.f`, from Zx."""
        f = Zx if self.offset is None else Zx + self.offset
        return f if self.ramp is None else f - self.Y

    def prediction(self, f: Values) -> Values:
        """Zx + offset, from `Point.f`."""
        return f if self.ramp is None else f + self.Y

    def start(self, x: Vector | None = None) -> Point:
        """The point at x, or at zero."""
        (_, c, n), one = self.Y.shape, jnp.ones_like(self.lam)
        cold = x is None and self.bounds is None
        if x is None:
            x = jnp.zeros((len(one), c, len(self.frame.gram)), one.dtype)
        elif self.loss._coupled:
            x -= jnp.mean(x, -2, keepdims=True)
        push = None if self.bounds is None else jnp.zeros_like(x)
        x = x if self.bounds is None else jnp.clip(x, *self.bounds)
        f = self.shifted(jnp.zeros((len(one), c, n), one.dtype) if cold else self.frame.apply(x))
        # A start from elsewhere may lie far out along a direction of little curvature.
        weakest = one if cold else one * eps(one) ** 0.5
        return Point(x, f, jnp.zeros_like(f), push, jnp.zeros(one.shape, jnp.int32), 0 * one, weakest)

    def rms(self, f: Values) -> Number:
        return jnp.sqrt(weighted(f**2, self.frame.weights))

    def scale(self, f: Values) -> Number:
        """The mean of |f|, or 1 if that is zero."""
        scale = total(self.frame.weights * jnp.abs(f))
        return jnp.where(scale > 0, scale, 1)

    def norm(self, x: Vector) -> Number:
        """√(xᵀΩx)."""
        unit = largest(x)
        x = safe_divide(x, unit)
        return unit * jnp.sqrt(jnp.maximum(total(x * self.frame.metric(x)), 0))

    def slope(self, f: Values, multiplier: Values | float = 0.0, sigma: Number | None = None) -> Values:
        """ℓ′(f). A ramp may be eased to the steepness σ, with a multiplier to make up for that."""
        if (ramp := self.ramp) is None:
            return self._tamed(self.loss._slope(f, self.Y))
        line = ramp.rate * f if sigma is None else (1 - sigma / ramp.rate) * multiplier + sigma * f
        return jnp.clip(line, ramp.least, ramp.most)

    def on_ramp(self, slope: Values) -> Bool[Array, "e c n"]:
        ramp = self.ramp
        assert ramp is not None
        return (slope > ramp.least) & (slope < ramp.most) & (self.frame.weights > 0)

    def curvature(self, f: Values, slope: Values, sigma: Number | None = None) -> Curvature:
        """The derivative of `slope`."""
        if (ramp := self.ramp) is not None:
            return Curvature(
                jnp.where(self.on_ramp(slope), ramp.rate if sigma is None else sigma, jnp.zeros_like(f))
            )
        if self.loss._coupled:
            return Curvature(q=jax.nn.softmax(f, -2))
        return Curvature(self._tamed(self.loss._curvature(f, self.Y)))

    def _tamed(self, terms: Values) -> Values:
        """A user's loss may overflow on a row of weight zero."""
        if isinstance(self.loss, _BuiltIn):
            return terms
        return jnp.where((self.frame.weights > 0) | jnp.isfinite(terms), terms, 0)

    def usual(self, point: Point) -> Number:
        """A curvature of the right size: the mean at `point`, or a ramp's height over the rows' distance."""
        p, ramp = self.frame.weights, self.ramp
        if ramp is None:
            level = self.curvature(point.f, point.slope).mean(p)
            return jnp.where(level > 0, level, 1)
        cold = self.shifted(jnp.zeros_like(point.f))
        distance = jnp.maximum(total(p * jnp.abs(cold - total(p * cold))), self.scale(point.f))
        return jnp.minimum(ramp.rate, jnp.max(ramp.most - ramp.least) / distance)

    def hessian(
        self, curvature: Curvature, usual: Number, damping: Number | float, extra: Vector | None
    ) -> Hessian:
        """The Hessian with `damping` added to each row's curvature, taken as `usual` if all are zero."""
        level = curvature.mean(self.frame.weights)
        damping = jnp.maximum(damping, eps(level) * jnp.where(level > 0, level, usual))
        level, gauge = level + damping, None
        if self.loss._coupled:
            # The minimum has a mean of 0 over the classes, or can be given one, unless bounds interfere.
            gauge = level * self.frame.gram
            if self.bounds is not None:
                unbounded = jnp.isinf(self.bounds[0]) & jnp.isinf(self.bounds[1])
                gauge *= jnp.all(self.loose & unbounded, -2, keepdims=True)
        return Hessian(self.frame, curvature, level, damping, extra, self.lam, gauge)

    def unhindered(self, x: Vector) -> Mask:
        """Whether neither the penalty nor a bound resists the direction x."""
        held = ~self.loose
        if self.bounds is not None:
            held |= jnp.isfinite(jnp.where(x > 0, self.bounds[1], self.bounds[0]))
        size = x * jnp.sqrt(self.frame.gram)
        return largest(size * held) < eps(x) ** 0.6 * largest(size)

    def violation(self, f: Values) -> Number:
        """The most by which f puts a row on the wrong side. For a `Point.f` on a ramp, of its margin."""
        return largest((self.frame.weights > 0) * self.loss._wrong_side(f, self.Y))

    def separates(self, f: Values) -> Mask:
        """Whether the direction with the values f puts no row on the wrong side."""
        return self.violation(f) < eps(f) ** 0.6 * largest((self.frame.weights > 0) * f)
