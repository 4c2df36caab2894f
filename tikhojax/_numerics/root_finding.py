"""The minimum of a convex function along a line, from its derivative alone, for a batch of lines."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._base.batching import anywhere

Number = Float[Array, "*s"]
Mask = Bool[Array, "*s"]

_TRIALS = 60
# For each trial: whether it bisects whatever the secant says, and how far, if no length has proved too short.
_BISECTS = np.arange(_TRIALS + 1) % 3 == 2
_SHRINKS = 8.0 ** -(1 + np.arange(_TRIALS + 1) // 4)


class _Bracket(NamedTuple):
    length: Number
    ends: Float[Array, "2 2 *s"]  # The length and the slope, below the minimum and beyond it.
    going: Mask
    steps: Array


def line_search(
    derivative: Callable[[Number], Number], decrement: Number, tol: float, wanted: Mask
) -> Number:
    """A length that meets the strong Wolfe condition on the slope, by safeguarded regula falsi.

    `derivative` is −`decrement` at 0, and within `tol` times that of zero at the end. 1 if not `wanted`.
    """

    def step(state: _Bracket) -> _Bracket:
        t, slope = state.length, derivative(state.length)
        short = slope < 0  # NaN, from an overflow, counts as too long.
        ends = jnp.where(jnp.stack([short, ~short])[:, None], jnp.stack([t, slope]), state.ends)
        (low, left), (high, right) = ends
        beyond = t * jnp.clip(decrement / jnp.maximum(decrement + slope, 0), 1.5, 8)
        secant = low + (high - low) * left / (left - right)
        # The length may be wrong by many orders of magnitude, so the fallback halves its logarithm.
        shrunk = high * jnp.asarray(_SHRINKS, t.dtype)[state.steps]
        middle = jnp.where(low > 0, jnp.sqrt(low) * jnp.sqrt(high), shrunk)
        trusted = ~jnp.asarray(_BISECTS)[state.steps] & (secant > low) & (secant < high)
        trial = jnp.where(jnp.isinf(high), beyond, jnp.where(trusted, secant, middle))
        found = jnp.abs(slope) <= tol * decrement
        going = state.going & ~found & (high > low * (1 + 1e-4)) & (state.steps < _TRIALS)
        return _Bracket(jnp.where(going, trial, t), ends, going, state.steps + 1)

    zero = jnp.zeros_like(decrement)
    ends = jnp.array([[zero, -decrement], [zero + jnp.inf, decrement]])
    start = _Bracket(zero + 1, ends, wanted, jnp.zeros((), jnp.int32))
    return lax.while_loop(lambda state: anywhere(state.going), step, start).length
