"""The method of multipliers, for a steep ramp in the loss and for bounds. Frozen.

Each is eased into a parabola of finite curvature, shifted by a multiplier. At the right multipliers the
minimum of the eased problem is the true one, however mild the curvature. A stiffer one only finds them
in fewer rounds, so it is raised while they settle slowly.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from .._base.arrays import eps
from .hessian import Mask, Number, Values, Vector, largest, total
from .objective import Objective, Point

_GROWTH = 5.0
_FIRST = 1e3  # At first a ramp is at most this much stiffer than the penalty. Newton then meets few corners.


class Multipliers(NamedTuple):
    slope: Values | float
    sigma: Number | None  # The ramp's steepness.
    push: Vector | None
    rho: Number  # The bounds' curvature, over the Hessian's diagonal.
    usual: Number
    miss: Number  # How far the eased problem was from the true one, when the multipliers last moved.

    @staticmethod
    def of(objective: Objective, start: Point) -> "Multipliers":
        frame, lam, usual, ramp = objective.frame, objective.lam, objective.usual(start), objective.ramp
        slope, sigma = 0.0, None
        if ramp is not None:
            sigma = jnp.where(lam > 0, jnp.minimum(usual, _FIRST * lam / frame.top), usual)
            sigma = sigma if objective.kinked else jnp.minimum(ramp.rate, 8 * usual)
            slope, sigma = start.slope, jnp.maximum(sigma, start.sigma / _GROWTH**2)
        one = jnp.ones_like(lam)
        return Multipliers(slope, sigma, start.push, one, usual, jnp.inf * one)

    def stiffness(self, objective: Objective) -> Vector:
        """The curvature that eases each bound."""
        level = self.usual if self.sigma is None else self.sigma
        diagonal = level * objective.frame.gram + 2 * objective.lam * objective.frame.omega
        return self.rho * jnp.where(diagonal > 0, diagonal, 1)

    def slope_at(self, objective: Objective, f: Values) -> Values:
        """The derivative of the eased loss."""
        return objective.slope(f, self.slope, self.sigma)

    def push_at(self, objective: Objective, x: Vector) -> Vector | None:
        """The derivative of the eased bounds."""
        if objective.bounds is None or self.push is None:
            return None
        below, above = (self.push + self.stiffness(objective) * (x - bound) for bound in objective.bounds)
        return jnp.minimum(below, 0) + jnp.maximum(above, 0)

    def moved(
        self, objective: Objective, point: Point, left: Number, settled: Mask, going: Mask, tol: Array | float
    ) -> tuple["Multipliers", Mask, Mask]:
        """The next multipliers, where they have moved, and where there was no need: the problem is solved.

        `left` is about what the eased objective has still to lose, and `settled` marks where that is nothing.
        """
        frame, p, tiny, x, f = objective.frame, objective.frame.weights, eps(left), point.x, point.f
        sharp = tol**1.5  # Once the right rows and bounds are pinned, each further digit costs little.
        floor = 8 * tiny * objective.rms(objective.prediction(f))
        met, (miss, outside, gain) = settled, (jnp.zeros_like(left),) * 3
        if (ramp := objective.ramp) is not None and self.sigma is not None:
            change = (p > 0) * (point.slope - self.slope)
            apart = change * (1 / self.sigma - 1 / ramp.rate)
            miss, gain = largest(apart), total(p * change * apart)
            spread = jnp.sqrt(total(frame.gram * x**2 * (frame.omega > 0)))
            met &= miss <= sharp * jnp.minimum(spread, objective.scale(f)) + floor
            if objective.kinked:
                # The slopes are a dual point, feasible since the gradient is zero. This is its duality gap.
                losses = jnp.where(f > 0, ramp.most, ramp.least) * f
                value = total(p * losses) + objective.lam * objective.norm(x) ** 2
                met &= total(p * (losses - point.slope * f)) + left <= tol * value + floor
        if point.push is not None and self.push is not None:
            change = point.push - self.push
            beyond = change / self.stiffness(objective)
            units = jnp.sqrt(frame.gram + 2 * objective.lam * frame.omega / self.usual)
            outside, gain = largest(beyond * units), gain + total(change * beyond)
            near = (largest(beyond) <= sharp * largest(x)) & (outside <= sharp * largest(x * units))
            met &= near | (outside <= floor)

        ready, worse = going & ~met & (settled | (left < gain / 100)), jnp.maximum(miss, outside)
        growth = jnp.where(ready & (worse > self.miss / 10), _GROWTH, jnp.ones_like(miss))
        rho = jnp.minimum(self.rho * jnp.where(outside >= miss, growth, 1), tiny**-0.5)
        new = self._replace(rho=rho, miss=jnp.where(ready, worse, self.miss))
        if ramp is not None and self.sigma is not None:
            sigma = jnp.minimum(
                self.sigma * jnp.where(outside >= miss, 1, growth), jnp.minimum(ramp.rate, self.usual / tiny)
            )
            new = new._replace(slope=jnp.where(ready, point.slope, self.slope), sigma=sigma)
        if point.push is not None and self.push is not None:
            new = new._replace(push=jnp.where(ready, point.push, self.push))
        return new, ready, met
