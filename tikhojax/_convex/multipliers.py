"""The method of multipliers (Hestenes and Powell), for a steep ramp in the loss and for bounds. Frozen.

Each is smoothed into a parabola of finite curvature, shifted by a multiplier. At the right multipliers the
minimum of this augmented Lagrangian is the true one, however mild the curvature. A stiffer one only finds
them in fewer rounds, so it is raised while they settle slowly.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from .._backend.loops import choose, repeat
from .._base.arrays import eps, where
from .._jax.batching import anywhere
from ..losses._regression import _Square
from .hessian import Mask, Number, Values, Vector, reduce_together, total
from .objective import Objective, PrimalDual

Tol = Array | float

_GROWTH = 5.0
_FIRST = 1e3  # At first a ramp is at most this much stiffer than the penalty. Newton then meets few corners.
_WORST = 1e7  # The condition number up to which `by_splitting` is tried.


class Multipliers(NamedTuple):
    """Whatever a problem has no use for is None."""

    slope: Values | None
    sigma: Number | None  # The ramp's steepness.
    bound_slope: Vector | None
    rho: Number | None  # The bounds' curvature, over the Hessian's diagonal.
    typical: Number  # The loss's curvature.
    infeasibility: Number | None  # That of the smoothed problem's minimum, when the multipliers last moved.

    @staticmethod
    def of(objective: Objective, start: PrimalDual) -> "Multipliers":
        lam, typical, ramp = objective.lam, objective.typical_curvature(start), objective.ramp
        slope, sigma, one = None, None, jnp.ones_like(lam)
        if ramp is not None:
            sigma = where(lam > 0, jnp.minimum(typical, _FIRST * lam / objective.frame.top), typical)
            sigma = sigma if objective.kinked else jnp.minimum(ramp.rate, 8 * typical)
            slope, sigma = start.slope, jnp.maximum(sigma, start.sigma / _GROWTH**2)
        rho = None if objective.bounds is None else one
        infeasibility = jnp.inf * one if objective.piecewise_curvature else None
        return Multipliers(slope, sigma, start.bound_slope, rho, typical, infeasibility)

    def stiffness(self, objective: Objective) -> Vector:
        """The curvature of each smoothed bound."""
        assert self.rho is not None
        level = self.typical if self.sigma is None else self.sigma
        diagonal = level * objective.frame.gram + 2 * objective.lam * objective.frame.omega
        return self.rho * where(diagonal > 0, diagonal, 1)

    def slopes(self, objective: Objective, x: Vector, f: Values) -> tuple[Values, Vector | None]:
        """The derivatives of the smoothed loss and of the smoothed bounds."""
        slope = objective.slope(f, 0.0 if self.slope is None else self.slope, self.sigma)
        if objective.bounds is None or self.bound_slope is None:
            return slope, None
        below, above = (self.bound_slope + self.stiffness(objective) * (x - end) for end in objective.bounds)
        return slope, jnp.minimum(below, 0) + jnp.maximum(above, 0)

    def updated(
        self, objective: Objective, x: Vector, f: Values, excess: Number, settled: Mask, going: Mask, tol: Tol
    ) -> tuple["Multipliers", Mask, Mask]:
        """The next multipliers, where they have moved, and where there was no need: the problem is solved.

        `excess` is about what the smoothed objective has still to lose. `settled` marks where it is nothing.
        """
        assert self.infeasibility is not None
        frame, p, ramp, tiny = objective.frame, objective.weights, objective.ramp, eps(excess)
        slope, bound_slope = self.slopes(objective, x, f)
        sharp = tol**1.5  # Once the active set is right, each further digit costs little.
        squares = p * objective.prediction(f) ** 2
        met, (off_ramp, outside, gain) = settled, (jnp.zeros_like(excess),) * 3
        if ramp is None or self.sigma is None or self.slope is None:
            floor = 8 * tiny * jnp.sqrt(*reduce_together(sums=[squares]))
        else:
            change = (p > 0) * (slope - self.slope)
            apart = change * (1 / self.sigma - 1 / ramp.rate)
            losses = where(f > 0, ramp.most, ramp.least) * f  # They mean something only for a kink.
            square, size, gain, risk, gap, off_ramp = reduce_together(
                sums=[squares, p * jnp.abs(f), p * change * apart, p * losses, p * (losses - slope * f)],
                largest=[apart],
            )
            terms = frame.gram * x**2 * (frame.omega > 0), objective.lam * x * frame.metric(x)
            variance, penalty = reduce_together(sums=terms)
            floor = 8 * tiny * jnp.sqrt(square)
            met &= off_ramp <= sharp * jnp.minimum(jnp.sqrt(variance), where(size > 0, size, 1)) + floor
            if objective.kinked:
                # The slopes are a dual point, feasible since the gradient is zero. This is its duality gap.
                met &= gap + excess <= tol * (risk + penalty) + floor
        if bound_slope is not None and self.bound_slope is not None:
            change = bound_slope - self.bound_slope
            beyond = change / self.stiffness(objective)
            units = jnp.sqrt(frame.gram + 2 * objective.lam * frame.omega / self.typical)
            more, outside, scaled, farthest, size = reduce_together(
                sums=[change * beyond], largest=[beyond * units, x * units, beyond, x]
            )
            gain += more
            met &= (farthest <= sharp * size) & (outside <= sharp * scaled) | (outside <= floor)

        ready = going & ~met & (settled | (excess < gain / 100))
        infeasibility = jnp.maximum(off_ramp, outside)
        growth = where(ready & (infeasibility > self.infeasibility / 10), _GROWTH, jnp.ones_like(excess))
        new = self._replace(infeasibility=where(ready, infeasibility, self.infeasibility))
        if ramp is not None and self.sigma is not None and self.slope is not None:
            sigma = self.sigma * where(outside >= off_ramp, 1, growth)
            sigma = jnp.minimum(sigma, jnp.minimum(ramp.rate, self.typical / tiny))
            new = new._replace(slope=where(ready, slope, self.slope), sigma=sigma)
        if bound_slope is not None and self.bound_slope is not None and self.rho is not None:
            rho = jnp.minimum(self.rho * where(outside >= off_ramp, growth, 1), tiny**-0.5)
            new = new._replace(bound_slope=where(ready, bound_slope, self.bound_slope), rho=rho)
        return new, ready, met


def by_splitting(objective: Objective, start: PrimalDual, tol: Tol, wanted: Mask) -> tuple[PrimalDual, Mask]:
    """A better start, and where it is not yet the minimum: Peaceman and Rachford's alternating directions.

    It serves bounded least squares whose Hessian a transform diagonalizes. Each step then shrinks the error
    by a known factor, which also bounds what is left. One of Newton's steps can cost as much as all of these.
    """
    frame, near, bounds = objective.frame, objective.frame.near, objective.bounds
    if near is None or bounds is None or start.bound_slope is None or not isinstance(objective.loss, _Square):
        return start, wanted
    if (exact := frame.diagonalized()) is False:
        return start, wanted
    values, tiny = 2 * (near.gram + objective.lam * near.omega), eps(start.x)
    low, high = (jnp.sqrt(end(values, -1, keepdims=True)) for end in (jnp.min, jnp.max))
    rho, root, tried = low * high, high / low, wanted & exact & (high < _WORST**0.5 * low)
    b = -frame.adjoint(frame.weights * objective.slope(objective.shifted(jnp.zeros_like(start.f)))) / rho
    gains, unit = rho / (values + rho), jnp.maximum(*reduce_together(largest=[b, jnp.clip(0, *bounds)]))
    sure = tried & (root**2 < 100 * tiny**-0.5)  # Beyond, the rounding errors of b take Newton to mend.

    def step(state: tuple[Array, Vector, Mask]) -> tuple[Array, Vector, Mask]:
        k, s, unmet = state
        x = jnp.clip(s, *bounds)
        change = 2 * (near.harmonics.filtered(gains, b + 2 * x - s) - x)
        met = (root / 2) ** 2 * total((change / unit) ** 2) < tol**2 * total((x / unit) ** 2)
        return k + 1, where(unmet & tried, s + change, s), unmet & ~(sure & met)

    def going(state: tuple[Array, Vector, Mask]) -> Array:
        return anywhere(state[2] & tried & (state[0] < 2 - root / 2 * math.log(tiny)))

    _, s, unmet = repeat(going, step, (jnp.int32(0), start.x + start.bound_slope / rho, wanted))
    point = objective.start(s)
    point = point._replace(slope=objective.slope(point.f), bound_slope=rho * (s - point.x))
    return choose(tried, point, start), unmet
