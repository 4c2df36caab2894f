"""Roots of monotone functions, for a batch of them in step: along a line, in log λ, and to the last bit."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._backend.loops import repeat
from .._base.arrays import eps, where
from .._jax.batching import anywhere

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
        ends = where(jnp.stack([short, ~short])[:, None], jnp.stack([t, slope]), state.ends)
        (low, left), (high, right) = ends
        beyond = t * jnp.clip(decrement / jnp.maximum(decrement + slope, 0), 1.5, 8)
        secant = low + (high - low) * left / (left - right)
        # The length may be wrong by many orders of magnitude, so the fallback halves its logarithm.
        shrunk = high * jnp.asarray(_SHRINKS, t.dtype)[state.steps]
        middle = where(low > 0, jnp.sqrt(low) * jnp.sqrt(high), shrunk)
        trusted = ~jnp.asarray(_BISECTS)[state.steps] & (secant > low) & (secant < high)
        trial = where(jnp.isinf(high), beyond, where(trusted, secant, middle))
        found = jnp.abs(slope) <= tol * decrement
        going = state.going & ~found & (high > low * (1 + 1e-4)) & (state.steps < _TRIALS)
        return _Bracket(where(going, trial, t), ends, going, state.steps + 1)

    zero = jnp.zeros_like(decrement)
    ends = jnp.array([[zero, -decrement], [zero + jnp.inf, decrement]])
    start = _Bracket(zero + 1, ends, wanted, jnp.zeros((), jnp.int32))
    return repeat(lambda state: anywhere(state.going), step, start).length


class Secant(NamedTuple):
    """The safeguarded secant method, for a gap that falls at a slope between −1 and 0.

    The log of a fit's norm does so in log λ, and so does minus the log of its residual.
    """

    place: Number  # The last one tried.
    gap: Number
    slope: Number
    slow: Mask  # Whether the gap has failed to halve.
    low: Number  # The root lies between these two.
    high: Number

    @staticmethod
    def start(like: Number) -> "Secant":
        zero = jnp.zeros_like(like)
        return Secant(zero, zero + jnp.inf, zero - 1, zero > 0, zero - jnp.inf, zero + jnp.inf)

    def seen(self, place: Number, gap: Number) -> "Secant":
        slope, rises = (gap - self.gap) / (place - self.place), gap > 0
        slope = where(jnp.isfinite(slope), jnp.clip(slope, -1, -eps(gap)), -1)
        bracket = where(rises, place, self.low), where(rises, self.high, place)
        return Secant(place, gap, slope, ~(jnp.abs(gap) < jnp.abs(self.gap) / 2), *bracket)

    @property
    def distance(self) -> Number:
        """From the last place to the root, as the secant has it."""
        return -self.gap / self.slope

    def ahead(self, down: Number | float, up: Number | float) -> Number:
        """The place to try next, at most so far from the last. Where the secant fails, it bisects."""
        secant = self.place + jnp.clip(self.distance, -down, up)
        fails = self.slow | (secant <= self.low) | (secant >= self.high)
        return where(fails & (self.high - self.low < jnp.inf), (self.low + self.high) / 2, secant)


def least_where(holds: Callable[[Array], Array], like: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """The least number from 0 to ∞ at which a monotone condition holds, to the last bit.

    Positive floats are in the order of their bit patterns, so halving those needs no bracket.
    """
    bits = jnp.finfo(like.dtype).bits
    as_float = functools.partial(lax.bitcast_convert_type, new_dtype=like.dtype)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = ends[0] + (ends[1] - ends[0]) // 2
        below = holds(as_float(middle))
        return where(below, ends[0], middle), where(below, middle, ends[1])

    top = lax.bitcast_convert_type(jnp.full_like(like, jnp.inf), jnp.dtype(f"int{bits}"))
    found = as_float(lax.fori_loop(0, bits - 1, halve, (jnp.zeros_like(top), top))[1])
    return where(holds(jnp.zeros_like(like)), 0, found)
