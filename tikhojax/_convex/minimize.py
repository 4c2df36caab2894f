"""Newton's method with a line search, for a whole batch of convex problems in step. Frozen.

With kinks or bounds it is the inner loop of the method of multipliers. No value of the objective steers
it, only slopes, which keep their digits near the minimum.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._base.arrays import eps
from .._base.batching import anywhere
from .._base.status import Status, flag, worst
from .._base.stop import Stop
from .._numerics.linalg import safe_divide
from .._numerics.root_finding import line_search
from .hessian import Mask, Number, Values, Vector, total, weighted
from .multipliers import Multipliers
from .objective import Objective, Point


class _State(NamedTuple):
    point: Point
    multipliers: Multipliers
    damping: Number  # Added to the curvature, after a step that proved far too long.
    stride: Number  # The relative size of the last step.
    reach: Number  # The largest that f has been since it was computed afresh.
    going: Mask
    probing: Mask  # Converged, but it remains to be seen how far rounding could have moved the answer.
    turns: Array


class _Step(NamedTuple):
    """Newton's step, and what it says of the point that it starts from."""

    dx: Vector
    df: Values
    fall: Number  # The rate at which the objective falls along it.
    bulk: Number  # Its square, as damping measures it.
    size: Number  # The root mean square of the predictions.
    stride: Number
    weakest: Number
    faint: Mask  # It changes f by no more than rounding.
    stalled: Mask  # The gradient is all rounding.
    settled: Mask


def minimize(objective: Objective, start: Point, stop: Stop, wanted: Mask) -> Point:
    """The minimum, to a relative error of `tol` in f and in the penalized part. Others keep their `start`."""
    tol, cornered, doubt = stop.tolerance(start.f), objective.cornered, _doubt(start.f)
    max_steps = (2000 if cornered else 200) if stop.max_steps is None else stop.max_steps

    def iterate(state: _State) -> _State:
        going, step = state.going, _newton(objective, state, tol)
        unresolved = state.probing & _shaken(objective, state.point, step)
        point, damping, left, settled = _advance(objective, state, step)
        multipliers, stride = state.multipliers, step.stride
        if cornered:
            multipliers, moved, settled = multipliers.moved(objective, point, left, settled, going, tol)
            slope = jnp.where(moved, multipliers.slope_at(objective, point.f), point.slope)
            point = point._replace(slope=slope, push=multipliers.push_at(objective, point.x))
            stride = jnp.where(moved, jnp.inf, stride)

        spent = state.turns + 1 >= max_steps
        status = worst(
            point.status,
            flag(unresolved, Status.UNRESOLVED),
            flag(going & (~jnp.isfinite(step.fall) | spent & ~settled), Status.NOT_CONVERGED),
            flag(going & _separable(objective, point, step, tol), Status.SEPARABLE),
        )
        going &= status == Status.OK
        probing = going & settled & (cornered | (point.weakest < 100 * doubt**2))
        going &= ~settled
        point, reach = _refreshed(objective, point, multipliers, state.reach, step.size, going)
        point, damping = point._replace(status=status), going * damping
        return _State(point, multipliers, damping, stride, reach, going, probing, state.turns + 1)

    multipliers, zero = Multipliers.of(objective, start), jnp.zeros_like(objective.lam)
    point = start._replace(
        slope=multipliers.slope_at(objective, start.f),
        push=multipliers.push_at(objective, start.x),
        status=jnp.zeros_like(start.status),
    )
    state = _State(point, multipliers, zero, zero + jnp.inf, zero, wanted, zero > 0, jnp.zeros((), int))
    end = lax.while_loop(lambda state: anywhere(state.going | state.probing), iterate, state)
    point = end.point._replace(sigma=zero if end.multipliers.sigma is None else end.multipliers.sigma)
    return jax.tree.map(lambda new, old: jnp.where(wanted, new, old), point, start)


def _doubt(like: Array) -> float:
    """The relative error from rounding beyond which a result is called unresolved."""
    return eps(like) ** (1 / 3)


def _newton(objective: Objective, state: _State, tol: Array | float) -> _Step:
    """The step. For a problem that is `probing`, the one that a gradient of rounding errors would cause."""
    frame, point, multipliers, tiny = objective.frame, state.point, state.multipliers, eps(state.stride)
    extra = None if point.push is None else multipliers.stiffness(objective) * (point.push != 0)
    curvature = objective.curvature(point.f, point.slope, multipliers.sigma)
    hessian = objective.hessian(curvature, multipliers.usual, state.damping, extra)
    pull = 2 * objective.lam * frame.metric(point.x)
    gradient = frame.adjoint(frame.weights * point.slope) + pull
    gradient = gradient if point.push is None else gradient + point.push

    size, forces = objective.rms(objective.prediction(point.f)), objective.rms(point.slope)
    forces = forces + curvature.mean(frame.weights) * size if objective.ramp is None else forces
    rounding = tiny * (jnp.sqrt(frame.gram) * forces + jnp.abs(pull))
    # The rows' errors average out, but a solver that has stalled has not waited for that.
    share = jnp.where(state.stride > _doubt(size), 1, jnp.sqrt(jnp.sum(frame.weights**2)))
    noise = share * rounding * np.random.default_rng(0).choice(np.array([-1, 1], np.int8), pull.shape[1:])

    # A small residual hides a long step if some direction has little curvature.
    forcing = jnp.clip(jnp.sqrt(state.stride) / 4, 0.002, 0.1) * jnp.clip(8 * point.weakest, tiny**0.5, 1)
    load, wanted = jnp.where(state.probing, noise, -gradient), state.going | state.probing
    dx, solved = hessian.solve(load, forcing, wanted, rough=objective.pinned)
    dx = jnp.where(wanted, dx, 0)
    df = frame.apply(jnp.where(state.going, dx, 0))

    fall, bulk, moved = -total(gradient * dx), total(frame.gram * dx**2), objective.rms(df)
    stride = jnp.fmax(jnp.where(moved > 0, moved / size, 0), objective.norm(dx) / objective.norm(point.x))
    bend = jnp.where(state.going & (fall > 0), fall / total(hessian.diagonal * dx**2), 1)
    stuck, faint = ~(stride < state.stride / 2), moved <= 4 * tiny * size
    stalled = stuck & jnp.all(jnp.abs(gradient) <= 4 * rounding, (-2, -1), keepdims=True)
    settled = stalled | solved & (state.damping * bulk <= fall / 2) & ((stride <= tol) | faint & stuck)
    return _Step(dx, df, fall, bulk, size, stride, jnp.fmin(point.weakest, bend), faint, stalled, settled)


def _advance(objective: Objective, state: _State, step: _Step) -> tuple[Point, Number, Number, Mask]:
    """The lowest point along the step, the next damping, what is left to gain, and whether it has settled."""
    frame, point, multipliers, (dx, df, fall, *_) = objective.frame, state.point, state.multipliers, step
    bend = 2 * objective.lam * total(dx * frame.metric(dx))
    moves = state.going & (fall > 0) & ~step.stalled

    def at(t: Number) -> Point:
        x, f = point.x + t * jnp.where(moves, dx, 0), point.f + t * df
        slope, push = multipliers.slope_at(objective, f), multipliers.push_at(objective, x)
        return point._replace(x=x, f=f, slope=slope, push=push, weakest=step.weakest)

    def rate(t: Number) -> Number:
        new = at(t)
        rate = weighted((new.slope - point.slope) * df, frame.weights) + t * bend - fall
        if new.push is not None and point.push is not None:
            rate += total((new.push - point.push) * dx)
        # A long step suits the flat directions and overshoots in the rest. The next, whole, step mends that.
        capped = (state.turns % 2 == 1) & (t >= 1)
        return rate if objective.cornered else jnp.where(capped, jnp.maximum(rate, 0), rate)

    left, settled = fall, step.settled
    if objective.cornered:
        new = at(t := moves * line_search(rate, fall, 0.01, moves))
        # A short step across a corner may hide a long one. A whole one that meets none leaves little.
        whole = jnp.abs(t - 1) < 0.01
        if objective.ramp is not None:
            whole &= total(objective.on_ramp(new.slope) != objective.on_ramp(point.slope)) == 0
        if new.push is not None and point.push is not None:
            whole &= total((new.push != 0) != (point.push != 0)) == 0
        left, settled = jnp.where(whole, fall / 1e4, fall), settled & (~moves | whole | step.faint)
    else:
        new = at(t := moves * line_search(rate, fall, 0.1, moves & ~settled))

    # After a step that was far too long, part of the damping that would have given the right length.
    wish = state.damping + safe_divide(fall * (1 / t - 1), step.bulk)
    return new, jnp.where(moves & (t < 0.1), wish / 64, state.damping / 16), left, settled


def _shaken(objective: Objective, point: Point, step: _Step) -> Mask:
    """Whether a step is a sizeable part of the coefficients, or of what they would be to matter."""
    size = jnp.maximum(objective.norm(point.x), step.size / jnp.sqrt(objective.frame.top))
    return (objective.norm(step.dx) > _doubt(size) * size) & (size > 0)


def _separable(objective: Objective, point: Point, step: _Step, tol: Array | float) -> Mask | bool:
    """Whether the point, or the step, is a direction that separates the classes at no cost in penalty."""
    if not objective.loss._classifies:
        return False
    far = objective.unhindered(point.x)
    if objective.ramp is not None:  # The loss then has a minimum, of 0, but no single one.
        return far & (objective.lam == 0) & (objective.violation(point.f) <= tol)
    heading = objective.unhindered(step.dx)

    def check() -> Mask:
        f = point.f if objective.offset is None else point.f - objective.offset
        return far & objective.separates(f) | heading & objective.separates(step.df)

    return lax.cond(anywhere(far | heading), check, lambda: jnp.zeros_like(far))


def _refreshed(
    objective: Objective, point: Point, multipliers: Multipliers, reach: Number, size: Number, going: Mask
) -> tuple[Point, Number]:
    """f is a running sum. Once it has shrunk, the rounding errors of its past must go."""
    stale = going & (reach > 4 * size)

    def afresh(state: tuple[Values, Values, Array]) -> tuple[Values, Values, Array]:
        f = jnp.where(stale, objective.shifted(objective.frame.apply(point.x)), state[0])
        return f, multipliers.slope_at(objective, f), jnp.array(False)

    # A loop of at most one turn, since `cond` would copy its operands.
    f, slope, _ = lax.while_loop(lambda state: state[2], afresh, (point.f, point.slope, anywhere(stale)))
    return point._replace(f=f, slope=slope), jnp.where(stale, 0, jnp.maximum(reach, size))
