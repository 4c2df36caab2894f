"""Newton's method with a line search, for a whole batch of convex problems in step. Frozen.

With kinks or bounds it is the inner loop of the method of multipliers. No value of the objective steers
it, only slopes, which keep their digits near the minimum.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._base import arrays
from .._base.arrays import eps
from .._base.batching import anywhere
from .._base.linalg import safe_divide
from .._base.status import Status, flag, worst
from .hessian import Mask, Number, Values, Vector, largest, total
from .objective import Objective, Point

_TRIALS = 60
_GROWTH = 5.0


class Stop(NamedTuple):
    """When to stop. None stands for the default."""

    tol: Array | None = None
    max_steps: Array | None = None

    @staticmethod
    def of(tol: Any, max_steps: Any, dtype: np.dtype) -> "Stop":
        steps = None if max_steps is None else arrays.as_counts(max_steps, "max_steps")
        if steps is not None and steps.ndim:
            raise ValueError(f"`max_steps` must be a single integer, got shape {steps.shape}.")
        return Stop(None if tol is None else arrays.as_scalar(tol, "tol", dtype), steps)

    def tolerance(self, like: Array) -> Array | float:
        return eps(like) ** 0.5 if self.tol is None else self.tol

    def status(self) -> Array:
        return flag(~jnp.all(jnp.array([x >= 0 for x in self if x is not None], bool)), Status.BAD_PARAMETER)


class _State(NamedTuple):
    point: Point  # Its `slope` and `push` are the multipliers.
    slope: Values  # The slope at `point.f`.
    sigma: Number  # The curvature that rounds off a kink,
    rho: Number  # and the one that rounds off a bound, in units of the Hessian's diagonal.
    damping: Number
    stride: Number  # The relative size of the last step.
    miss: Number  # By how much the constraints were missed, when the multipliers last moved.
    reach: Number  # The largest f has been since it was last computed afresh.
    going: Mask
    count: Array


class _Bracket(NamedTuple):
    length: Number
    slope: Values
    ends: tuple[Number, Number]
    rates: tuple[Number, Number]
    going: Mask
    count: Array


def _line_search(
    along: Callable[[Number], tuple[Number, Values]], fall: Number, slope: Values, tol: float, wanted: Mask
) -> tuple[Number, Values]:
    """A length at which the rising function `along`, which is −`fall` at 0, is near 0; and ℓ′ there."""

    def step(state: _Bracket) -> _Bracket:
        t = state.length
        rate, slope = along(t)
        short = rate < 0
        low, high = jnp.where(short, t, state.ends[0]), jnp.where(short, state.ends[1], t)
        left, right = jnp.where(short, rate, state.rates[0]), jnp.where(short, state.rates[1], rate)
        secant = low + (high - low) * left / (left - right)
        middle = jnp.where(low > 0, jnp.sqrt(low) * jnp.sqrt(high), high / 8.0 ** (1 + state.count // 4))
        trusted = (state.count % 3 != 2) & (secant > low) & (secant < high)
        beyond = t * jnp.clip(fall / jnp.maximum(fall + rate, 0), 1.5, 8)
        trial = jnp.where(jnp.isinf(high), beyond, jnp.where(trusted, secant, middle))
        going = (
            state.going & ~(jnp.abs(rate) <= tol * fall) & (high > low * (1 + 1e-4)) & (state.count < _TRIALS)
        )
        return _Bracket(jnp.where(going, trial, t), slope, (low, high), (left, right), going, state.count + 1)

    one = jnp.ones_like(fall)
    start = _Bracket(one, slope, (0 * one, jnp.inf * one), (-fall, one), wanted, jnp.zeros((), jnp.int32))
    end = lax.while_loop(lambda state: (state.count == 0) | anywhere(state.going), step, start)
    return end.length, end.slope


def minimize(objective: Objective, start: Point, stop: Stop, wanted: Mask) -> Point:
    """The minimum, to a relative error of `tol` in f and in the penalized part. Others keep their `start`."""
    frame, p, lam, tiny = objective.frame, objective.frame.weights, objective.lam, eps(start.f)
    tol = stop.tolerance(lam)
    sharp = tol**1.5  # Once the right constraints bind, each further digit costs next to nothing.
    max_steps = (2000 if objective.constrained else 200) if stop.max_steps is None else stop.max_steps
    usual = objective.usual(start)
    diagonal = usual * frame.gram + 2 * lam * frame.omega
    diagonal = jnp.where(diagonal > 0, diagonal, 1)

    def pushed(state: _State, x: Vector) -> Vector:
        assert state.point.push is not None
        return objective.push(x, state.point.push, state.rho * diagonal)

    def step(state: _State) -> _State:
        (x, f, multiplier, _, status), slope, going = state.point, state.slope, state.going
        pull = 2 * lam * frame.metric(x)
        gradient, push, extra = frame.adjoint(p * slope) + pull, None, None
        if objective.bounds is not None:
            push = pushed(state, x)
            gradient, extra = gradient + push, state.rho * diagonal * (push != 0)
        curvature = objective.curvature(f, slope, state.sigma)
        hessian = objective.hessian(curvature, usual, state.damping, extra)
        forcing = jnp.clip(jnp.sqrt(state.stride) / 4, 0.002, 0.1)
        dx, df, solved = hessian.solve(-gradient, forcing, going, rough=objective.constrained)
        dx, df = jnp.where(going, dx, 0), jnp.where(going, df, 0)

        # Has it converged? Only if the step is small, and not because it was damped.
        fall, moved = -total(gradient * dx), objective.rms(df)
        size = objective.rms(f + objective.Y if objective.kinked else f)
        stride = jnp.maximum(moved / size, objective.norm(dx) / objective.norm(x))
        stride = jnp.where(jnp.isnan(stride), jnp.where(size > 0, moved / size, jnp.inf), stride)
        honest = solved & (state.damping * moved**2 <= fall / 2)
        forces = objective.rms(slope) + hessian.level * (0 if objective.kinked else size)
        noise = 8 * tiny * (jnp.sqrt(frame.gram) * forces + jnp.abs(pull))
        stalled = (largest(safe_divide(gradient, noise)) <= 1) & ~(stride < state.stride / 2)
        exact = moved <= 4 * tiny * size
        settled = stalled | honest & ((stride <= tol) | exact)

        bend = 2 * lam * total(dx * frame.metric(dx))

        def along(t: Number) -> tuple[Number, Values]:
            new = objective.slope(f + t * df, multiplier, state.sigma)
            rate = total(p * (new - slope) * df) + t * bend - fall
            return (rate if push is None else rate + total((pushed(state, x + t * dx) - push) * dx)), new

        searching = going & (fall > 0) & ~stalled & (objective.constrained | ~settled)
        t, new_slope = _line_search(along, fall, slope, 0.01 if objective.constrained else 0.1, searching)
        kept = stalled | ~(fall > 0)
        t, new_slope = jnp.where(kept, 0, t), jnp.where(kept, slope, new_slope)
        if objective.constrained:  # A short step that crosses a kink may hide a long one.
            settled &= kept | exact | (jnp.abs(t - 1) < 0.1)
        x, f = x + t * dx, f + t * df

        # The damping that would have given the length found, if that was short.
        wish = state.damping + safe_divide(fall * (1 / t - 1), moved**2)
        damping = jnp.where((t > 0) & (t < 0.1), wish / 64, state.damping / 16)

        if objective.loss._recession(f, objective.Y) is not None and not objective.kinked:
            check = lambda: objective.runs_off(dx, df) | objective.runs_off(x, frame.apply(x))  # noqa: E731
            suspect = going & (objective.unhindered(dx) | objective.unhindered(x))
            off = suspect & lax.cond(anywhere(suspect), check, lambda: suspect)
            status, going = worst(status, flag(off, Status.SEPARABLE)), going & ~off
        going &= jnp.isfinite(fall)
        status = worst(status, flag(state.going & ~jnp.isfinite(fall), Status.NOT_CONVERGED))
        state = state._replace(
            point=state.point._replace(x=x, f=f, status=status),
            slope=new_slope,
            damping=damping,
            stride=stride,
            reach=jnp.maximum(state.reach, size),
            going=going if objective.constrained else going & ~settled,
            count=state.count + 1,
        )
        if objective.constrained:
            state = move_multipliers(state, going & settled, size)
        return refresh(state, size)

    def move_multipliers(state: _State, ready: Mask, size: Number) -> _State:
        (x, f, multiplier, before, _), miss = state.point, jnp.zeros_like(size)
        point, met = state.point, ready
        if objective.kinked:
            miss = largest((p > 0) * (state.slope - multiplier)) / state.sigma
            value = total(p * objective.loss._value(f + objective.Y, objective.Y))
            least, most = objective.loss._slopes(objective.Y)
            gap = total(p * (jnp.where(f > 0, most, least) - state.slope) * f)
            spread = jnp.sqrt(total(frame.gram * x**2 * (frame.omega > 0)))
            floor = 8 * tiny * size
            met &= miss <= sharp * jnp.minimum(spread, objective.scale(f)) + floor
            met &= gap <= tol * (value + lam * objective.norm(x) ** 2) + floor
            point = point._replace(slope=jnp.where(ready, state.slope, multiplier))
        if before is not None:
            push = pushed(state, x)
            beyond = (push - before) / (state.rho * diagonal)
            units = jnp.sqrt(diagonal / usual)
            met &= (largest(beyond) <= sharp * largest(x)) & (
                largest(beyond * units) <= sharp * largest(x * units)
            ) | (largest(beyond * units) <= 8 * tiny * size)
            miss = jnp.maximum(miss, largest(beyond * units))
            point = point._replace(push=jnp.where(ready, push, before))
        ready &= ~met
        growth = jnp.where(ready & (miss > state.miss / 10), _GROWTH, 1)
        sigma, rho = (
            jnp.minimum(state.sigma * growth, usual / tiny),
            jnp.minimum(state.rho * growth, tiny**-0.5),
        )
        return state._replace(
            point=point,
            slope=jnp.where(ready, objective.slope(f, point.slope, sigma), state.slope),
            sigma=sigma,
            rho=rho,
            stride=jnp.where(ready, jnp.inf, state.stride),
            miss=jnp.where(ready, miss, state.miss),
            going=state.going & ~met,
        )

    def refresh(state: _State, size: Number) -> _State:
        """f is a running sum. Once it has shrunk, the rounding errors of its past must go."""
        stale = state.reach > 4 * size

        def afresh() -> _State:
            f = jnp.where(stale, objective.shifted(frame.apply(state.point.x)), state.point.f)
            return state._replace(
                point=state.point._replace(f=f),
                slope=jnp.where(stale, objective.slope(f, state.point.slope, state.sigma), state.slope),
                reach=jnp.where(stale, 0, state.reach),
            )

        return lax.cond(anywhere(stale), afresh, lambda: state)

    one, point = jnp.ones_like(lam), start._replace(status=jnp.where(wanted, 0, start.status))
    slope = objective.slope(start.f, start.slope, usual)
    state = _State(
        point, slope, usual * one, one, 0 * one, jnp.inf * one, 0 * one, 0 * one, wanted, jnp.zeros((), int)
    )
    end = lax.while_loop(lambda state: anywhere(state.going) & (state.count < max_steps), step, state)
    status = worst(end.point.status, flag(end.going, Status.NOT_CONVERGED))
    point = end.point._replace(slope=end.slope, status=status)
    return jax.tree.map(lambda new, old: jnp.where(wanted, new, old), point, start)
