"""Newton's method with a line search, for a whole batch of convex problems in step. Frozen.

With kinks or bounds it is the inner loop of the method of multipliers. No value of the objective steers
it, only slopes, which keep their digits near the minimum.
"""

from typing import Any, NamedTuple

import equinox as eqx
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
from .hessian import Hessian, Mask, Number, Values, Vector, total
from .line_search import line_search
from .multipliers import Multipliers
from .objective import Objective, Point


class Stop(eqx.Module):
    """When to stop. None stands for the default."""

    tol: Array | None = None
    max_steps: int | None = eqx.field(static=True, default=None)

    @staticmethod
    def of(tol: Any, max_steps: Any, dtype: np.dtype) -> "Stop":
        return Stop(
            None if tol is None else arrays.as_scalar(tol, "tol", dtype),
            None if max_steps is None else arrays.as_static_count(max_steps, "max_steps"),
        )

    def tolerance(self, like: Array) -> Array | float:
        return eps(like) ** 0.5 if self.tol is None else self.tol

    def status(self) -> Array:
        return flag(self.tol is not None and ~(self.tol >= 0), Status.BAD_PARAMETER)


class _State(NamedTuple):
    point: Point
    multipliers: Multipliers
    damping: Number  # Added to every row's curvature, after a step that proved far too long.
    stride: Number  # The relative size of the last step.
    reach: Number  # The largest that f has been since it was computed afresh.
    going: Mask
    count: Array


class _Step(NamedTuple):
    """Newton's step, and what it says of the point that it starts from."""

    dx: Vector
    df: Values
    fall: Number  # The rate at which the objective falls along it.
    size: Number  # The root mean square of the predictions,
    moved: Number  # and that of df.
    stride: Number
    weakest: Number
    stalled: Mask  # The gradient is all rounding.
    settled: Mask


def minimize(objective: Objective, start: Point, stop: Stop, wanted: Mask) -> Point:
    """The minimum, to a relative error of `tol` in f and in the penalized part. Others keep their `start`."""
    tol, eased = stop.tolerance(start.f), _cornered(objective)
    max_steps = (2000 if eased else 200) if stop.max_steps is None else stop.max_steps

    def iterate(state: _State) -> _State:
        step = _newton(objective, state, tol)
        state, left, settled = _advance(objective, state, step)
        point, multipliers = state.point, state.multipliers
        trouble = flag(~jnp.isfinite(step.fall), Status.NOT_CONVERGED)
        if objective.loss._classifies:
            trouble = worst(trouble, flag(_separable(objective, state, step), Status.SEPARABLE))
        point = point._replace(status=jnp.where(state.going, trouble, point.status))
        if eased:
            multipliers, moved, settled = multipliers.moved(objective, point, left, settled, tol)
            point = point._replace(
                slope=jnp.where(moved, multipliers.slope_at(objective, point.f), point.slope)
            )
            point = point._replace(push=multipliers.push_at(objective, point.x))
            state = state._replace(stride=jnp.where(moved, jnp.inf, state.stride))
        going = state.going & ~settled & (trouble == Status.OK)
        return _refreshed(
            objective, state._replace(point=point, multipliers=multipliers, going=going), step.size
        )

    multipliers, zero = Multipliers.of(objective, start), jnp.zeros_like(objective.lam)
    point = start._replace(
        slope=multipliers.slope_at(objective, start.f), push=multipliers.push_at(objective, start.x)
    )
    state = _State(point, multipliers, zero, zero + jnp.inf, zero, wanted, jnp.zeros((), int))
    end = lax.while_loop(lambda state: anywhere(state.going) & (state.count < max_steps), iterate, state)

    status = jnp.where(end.going, Status.NOT_CONVERGED.value, end.point.status)
    status = worst(
        status, flag(_unresolved(objective, end, wanted & (status == Status.OK)), Status.UNRESOLVED)
    )
    point = end.point._replace(
        status=status, sigma=zero if end.multipliers.sigma is None else end.multipliers.sigma
    )
    return jax.tree.map(lambda new, old: jnp.where(wanted, new, old), point, start)


def _cornered(objective: Objective) -> bool:
    """Whether the curvature jumps, at the ends of a ramp or at bounds."""
    return objective.ramp is not None or objective.bounds is not None


def _hessian(objective: Objective, state: _State) -> Hessian:
    point, multipliers = state.point, state.multipliers
    extra = None if point.push is None else multipliers.stiffness * (point.push != 0)
    curvature = objective.curvature(point.f, point.slope, multipliers.sigma)
    return objective.hessian(curvature, multipliers.usual, state.damping, extra)


def _rounding(objective: Objective, point: Point, level: Number) -> Vector:
    """A bound on the rounding error in each entry of the gradient, but for a small factor."""
    forces = objective.rms(point.slope)
    if objective.ramp is None:
        forces += level * objective.rms(point.f)
    pull = 2 * objective.lam * objective.frame.metric(point.x)
    return eps(pull) * (jnp.sqrt(objective.frame.gram) * forces + jnp.abs(pull))


def _newton(objective: Objective, state: _State, tol: Array | float) -> _Step:
    frame, point, hessian = objective.frame, state.point, _hessian(objective, state)
    gradient = frame.adjoint(frame.weights * point.slope) + 2 * objective.lam * frame.metric(point.x)
    gradient = gradient if point.push is None else gradient + point.push
    # A small residual hides a long step if some direction has little curvature.
    forcing = jnp.clip(jnp.sqrt(state.stride) / 4, 0.002, 0.1) * jnp.clip(
        8 * point.weakest, eps(gradient) ** 0.5, 1
    )
    dx, df, solved = hessian.solve(-gradient, forcing, state.going, rough=objective.pinned)
    dx, df = jnp.where(state.going, dx, 0), jnp.where(state.going, df, 0)

    fall, moved, size = -total(gradient * dx), objective.rms(df), objective.rms(objective.prediction(point.f))
    stride = jnp.fmax(jnp.where(moved > 0, moved / size, 0), objective.norm(dx) / objective.norm(point.x))
    weakest = jnp.fmin(point.weakest, jnp.where(fall > 0, fall / total(hessian.diagonal * dx**2), 1))
    faint = jnp.all(
        jnp.abs(gradient) <= 4 * _rounding(objective, point, hessian.level), (-2, -1), keepdims=True
    )
    stalled = faint & ~(stride < state.stride / 2)
    undamped = solved & (state.damping * moved**2 <= fall / 2)
    settled = stalled | undamped & (
        (stride <= tol) | (moved <= 4 * eps(size) * size) & (stride >= state.stride / 2)
    )
    return _Step(dx, df, fall, size, moved, stride, weakest, stalled, settled)


def _advance(objective: Objective, state: _State, step: _Step) -> tuple[_State, Number, Mask]:
    """The state at the lowest point along the step, what is left to gain, and whether it has settled."""
    frame, point, multipliers, (dx, df, fall, *_) = objective.frame, state.point, state.multipliers, step
    bend = 2 * objective.lam * total(dx * frame.metric(dx))

    def along(t: Number) -> tuple[Number, Values]:
        slope, push = (
            multipliers.slope_at(objective, point.f + t * df),
            multipliers.push_at(objective, point.x + t * dx),
        )
        rate = total(frame.weights * (slope - point.slope) * df) + t * bend - fall
        if push is not None and point.push is not None:
            rate += total((push - point.push) * dx)
        # A long step suits the flat directions and overshoots in the rest. The next, whole, step mends that.
        return rate if cornered else jnp.where(state.count % 2 == 1, jnp.maximum(rate, 0), rate), slope

    cornered, moves = _cornered(objective), state.going & (fall > 0) & ~step.stalled
    searching = moves if cornered else moves & ~step.settled
    t, slope = line_search(
        along, fall, point.slope, 0.01 if cornered else 0.1, moves.astype(fall.dtype), searching
    )
    x, left, settled = point.x + t * dx, fall, step.settled
    new = point._replace(
        x=x, f=point.f + t * df, slope=slope, push=multipliers.push_at(objective, x), weakest=step.weakest
    )
    if cornered:
        # A short step across a corner may hide a long one. A whole one that meets none leaves little.
        whole = jnp.abs(t - 1) < 0.01
        if objective.ramp is not None:
            whole &= total(objective.on_ramp(slope) != objective.on_ramp(point.slope)) == 0
        if new.push is not None and point.push is not None:
            whole &= total((new.push != 0) != (point.push != 0)) == 0
        left = jnp.where(whole, fall / 1e4, fall)
        settled &= ~moves | whole | (step.moved <= 4 * eps(t) * step.size)

    # After a step that was far too long, part of the damping that would have given the right length.
    wish = state.damping + safe_divide(fall * (1 / t - 1), step.moved**2)
    damping = jnp.where(moves & (t < 0.1), wish / 64, state.damping / 16)
    return (
        state._replace(point=new, damping=damping, stride=step.stride, count=state.count + 1),
        left,
        settled,
    )


def _separable(objective: Objective, state: _State, step: _Step) -> Mask:
    """Whether the point, or the step, is a direction that separates the classes at no cost in penalty."""
    x = state.point.x
    if objective.ramp is not None:  # The loss then has a minimum, of 0, but no single one.
        return (objective.lam == 0) & objective.unhindered(x) & objective.separates(objective.frame.apply(x))
    far, heading = objective.unhindered(x), objective.unhindered(step.dx)

    def check() -> Mask:
        return far & objective.separates(objective.frame.apply(x)) | heading & objective.separates(step.df)

    return lax.cond(anywhere(state.going & (far | heading)), check, lambda: jnp.zeros_like(far))


def _refreshed(objective: Objective, state: _State, size: Number) -> _State:
    """f is a running sum. Once it has shrunk, the rounding errors of its past must go."""
    reach, point = jnp.maximum(state.reach, size), state.point
    stale = state.going & (reach > 4 * size)

    def afresh() -> tuple[Values, Values]:
        f = jnp.where(stale, objective.shifted(objective.frame.apply(point.x)), point.f)
        return f, state.multipliers.slope_at(objective, f)

    f, slope = lax.cond(anywhere(stale), afresh, lambda: (point.f, point.slope))
    return state._replace(point=point._replace(f=f, slope=slope), reach=jnp.where(stale, 0, reach))


def _unresolved(objective: Objective, state: _State, wanted: Mask) -> Mask:
    """Whether an error in the gradient of the size of rounding would move the coefficients much."""
    frame, point, limit = objective.frame, state.point, eps(state.stride) ** (1 / 3)
    wanted &= _cornered(objective) | (point.weakest < 100 * limit**2)

    def probe() -> Mask:
        hessian = _hessian(objective, state._replace(damping=jnp.zeros_like(state.damping)))
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), point.x.shape[1:])
        # The rows' errors average out, but a solver that has stalled has not waited for that.
        share = jnp.where(state.stride > limit, 1, jnp.sqrt(jnp.sum(frame.weights**2)))
        noise = _rounding(objective, point, hessian.level) * signs * share
        error = hessian.solve(noise, 1e-3, wanted, rough=objective.pinned)[0]
        size = jnp.maximum(
            objective.norm(point.x), objective.scale(objective.prediction(point.f)) / jnp.sqrt(frame.top)
        )
        return wanted & (objective.norm(error) > limit * size)

    return lax.cond(anywhere(wanted), probe, lambda: wanted)
