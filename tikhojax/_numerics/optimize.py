"""An optax optimizer in one loop, which evaluates the objective in one place.

optax's own line search would compile a second copy of the objective and its gradient, which is most of the
time of a first call. So the loop tries a point on each pass, and then either steps on or tries again.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from .._backend.linalg import inner, safe_divide
from .._backend.loops import choose
from .._base.arrays import all_finite, cast, eps, where

_REACH = 3.0  # No logarithm moves further at once, since a score is flat far from its minimum.
_TRIALS = 30
_FLAT = 1e-4  # A logarithm is on a plateau if it moves the objective by less than this share.
_SHIFTS = _REACH * np.r_[1:11, -1:-11:-1]  # By which to look for the plateau's end.
_LINES = 8  # The most leaves that look by themselves.
_SUFFICIENT, _FLATTER = 1e-4, 0.9  # Wolfe's conditions.


class Run(NamedTuple):
    best: Any
    least: Float[Array, ""]
    history: Float[Array, " steps"]
    steps: Int[Array, ""]
    started: Bool[Array, ""]
    converged: Bool[Array, ""]
    walled: Bool[Array, ""]  # Whether the last line ran into NaN.


class _Line(NamedTuple):
    """The search along `direction` from the last point accepted."""

    x: Float[Array, " m"]
    value: Float[Array, ""]
    direction: Float[Array, " m"]
    slope: Float[Array, ""]
    memory: Any  # The optimizer's state.
    length: Float[Array, ""]
    short: Float[Array, ""]  # The longest length that was too short,
    long: Float[Array, ""]  # and the shortest that was too long.
    trials: Int[Array, ""]


class _State(NamedTuple):
    line: _Line
    run: Run
    first: Float[Array, ""]  # The size of the first gradient,
    last: Float[Array, ""]  # and of that at the best point.
    done: Bool[Array, ""]
    flat: Bool[Array, " m"]  # Which parameters start on a plateau,
    looks: Int[Array, ""]  # and how many points have been tried beyond it.


def optimize(
    objective: Callable[[Any], Array],
    start: Any,
    logged: Any,
    optimizer: Any,
    max_steps: int,
    tol: Array | None,
    show: Any,
) -> Run:
    """Minimize from `start`. With no optimizer, by L-BFGS under Wolfe's weak conditions.

    `logged` says of each leaf whether it is a logarithm.
    """
    import optax

    search = optimizer is None
    optimizer = optax.with_extra_args_support(optax.lbfgs(1.0, linesearch=None) if search else optimizer)
    given, own = objective, ravel_pytree(start)[0]
    noise = max(eps(own), eps(jax.eval_shape(given, start)))
    # optax's line searches compute at JAX's default precision, whatever that of the parameters.
    narrow = functools.partial(jax.tree.map, lambda like, x: x.astype(like.dtype), start)
    objective = lambda x: given(narrow(x)).astype(float)  # noqa: E731
    x0, unravel = ravel_pytree(start := cast(start, jnp.result_type(float)))
    tolerance = noise**0.5 if tol is None else tol.astype(x0.dtype)
    value_and_grad = jax.value_and_grad(lambda x: objective(unravel(x)))
    zero = jnp.zeros((), x0.dtype)

    logs = ravel_pytree(jax.tree.map(jnp.full_like, start, logged))[0] > 0
    sizes = [leaf.size for leaf in jax.tree.leaves(start)]
    leaves = np.repeat(np.arange(len(sizes)), sizes)

    def reach(x: Array, direction: Array) -> Array:
        """The longest move to try from x. What is not a logarithm may double."""
        return jnp.min(where(logs, _REACH, jnp.maximum(_REACH, jnp.abs(x))) / jnp.abs(direction))

    def turn(line: _Line, x: Array, value: Array, gradient: Array, first: Array) -> _Line:
        # Scaled, the first step of L-BFGS has length 1 whatever the objective's units.
        seen = unravel(safe_divide(gradient, first) if search else gradient)
        update, memory = optimizer.update(
            seen, line.memory, unravel(x), value=value, grad=seen, value_fn=objective
        )
        direction = ravel_pytree(update)[0].astype(x.dtype)
        length = zero + 1
        if search:
            direction = where(inner(gradient, direction) < 0, direction, -safe_divide(gradient, first))
            length = jnp.minimum(1, reach(x, direction))
        slope, trials = inner(gradient, direction), jnp.zeros((), int)
        return _Line(x, value, direction, slope, memory, length, zero, zero + jnp.inf, trials)

    def retry(line: _Line, too_long: Array) -> _Line:
        short = where(too_long, line.short, line.length)
        long = where(too_long, line.length, line.long)
        further = short + jnp.minimum(short, reach(line.x + short * line.direction, line.direction))
        length = where(long < jnp.inf, (short + long) / 2, further)
        return line._replace(length=length, short=short, long=long, trials=line.trials + 1)

    def lines(flat: Array) -> tuple[Array, Array]:
        """How many lines cross a plateau: one for all that is flat, and then one for each leaf. Its rank."""
        ranks = jnp.cumsum(jnp.zeros(len(sizes), bool).at[leaves].max(flat))
        return 1 + where(ranks[-1] > 1, jnp.minimum(ranks[-1], _LINES), 0), ranks[leaves]

    def attempt(state: _State) -> _State:
        x = state.line.x + state.line.length * state.line.direction
        value, gradient = value_and_grad(x)
        flat = where(state.looks == 0, logs & (jnp.abs(gradient) <= _FLAT * jnp.abs(value)), state.flat)
        state = state._replace(flat=flat, looks=state.looks + 1)
        looking = jnp.any(flat) & (state.looks <= len(_SHIFTS) * lines(flat)[0] + 1)
        state = choose(looking, look(state, x, value, gradient), advance(state, x, value, gradient))
        if show is not None:
            jax.debug.callback(show, state.run.steps, state.run.least, state.done)
        return state

    def look(state: _State, x: Array, value: Array, gradient: Array) -> _State:
        """No gradient leads off a plateau. So points far across it are tried, and the best is the start."""
        run, first = state.run, state.looks == 1
        better = first | all_finite((value, gradient)) & (value < run.least - 10 * _FLAT * jnp.abs(run.least))
        best, least = choose(better, (x, value), (run.best, run.least))
        (count, ranks), (number, k) = lines(state.flat), divmod(state.looks - 1, len(_SHIFTS))
        beyond = x0 + (state.flat & ((number == 0) | (ranks == number))) * jnp.asarray(_SHIFTS, x.dtype)[k]
        line = state.line._replace(x=where(number < count, beyond, best))
        return state._replace(line=line, run=run._replace(best=best, least=least))

    def advance(state: _State, x: Array, value: Array, gradient: Array) -> _State:
        line, run, opening = state.line, state.run, state.run.steps < 0
        finite, size = all_finite((value, gradient)), jnp.sqrt(inner(gradient, gradient))
        first, better = where(opening, size, state.first), finite & (opening | (value < run.least))

        too_long, too_short, blur = ~finite, jnp.array(False), 8 * noise * jnp.abs(line.value)
        if search:
            too_long |= ~opening & (value > line.value + _SUFFICIENT * line.length * line.slope + blur)
            too_short = ~opening & (inner(gradient, line.direction) < _FLATTER * line.slope)
            too_short &= (line.trials + 1 < _TRIALS) | run.walled
        accepted = ~too_long & ~too_short
        moved = turn(line, x, value, gradient, first)
        after = choose(accepted, moved, retry(line, too_long))

        settled = size <= (noise if search else tolerance) * first
        if search:
            settled |= ~opening & (
                jnp.maximum(line.value - value, -moved.slope) <= tolerance * jnp.abs(value)
            )
        stuck = ~accepted & (
            opening | (after.trials >= _TRIALS) | search & (-line.slope * (after.long - after.short) < blur)
        )
        converged = accepted & settled | stuck & finite & (after.long < jnp.inf) & ~run.walled
        steps = run.steps + (accepted | stuck)
        run = Run(
            where(better, x, run.best),
            where(better, value, run.least),
            run.history.at[run.steps + 1].min(where(finite, value, jnp.inf)),
            steps,
            run.started | finite,
            converged,
            ~accepted & (run.walled | ~finite),
        )
        done = converged | stuck | (steps >= max_steps)
        return _State(after, run, first, where(better, size, state.last), done, state.flat, state.looks)

    no, endless = jnp.array(False), zero + jnp.inf
    line = _Line(
        x0, zero, jnp.zeros_like(x0), zero, optimizer.init(start), zero, zero, endless, jnp.zeros((), int)
    )
    run = Run(x0, endless, jnp.full(max_steps + 1, endless), jnp.array(-1, int), no, no, no)
    end = lax.while_loop(
        lambda state: ~state.done, attempt, _State(line, run, zero, endless, no, logs, line.trials)
    )

    run = end.run
    history = where(run.history < jnp.inf, run.history, run.least)
    level = end.last <= max(noise**0.25, 1e-3) * end.first  # A fixed-step optimizer gets no closer.
    run = cast(run._replace(history=history, converged=run.converged | level & (not search)), own.dtype)
    return run._replace(best=narrow(unravel(end.run.best)))
