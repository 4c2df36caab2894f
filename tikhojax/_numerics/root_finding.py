"""The minimum of a convex function along a line, from its derivative alone, for a batch of lines."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._base.batching import anywhere

Number = Float[Array, "*s"]
Mask = Bool[Array, "*s"]

_TRIALS = 60


class _Bracket(NamedTuple):
    length: Number
    ends: tuple[Number, Number]
    rates: tuple[Number, Number]
    going: Mask
    turns: Array


def line_search(derivative: Callable[[Number], Number], fall: Number, tol: float, wanted: Mask) -> Number:
    """A length at which `derivative`, −`fall` at 0, is within `tol` times that of zero. 1 if not `wanted`."""

    def step(state: _Bracket) -> _Bracket:
        t, rate = state.length, derivative(state.length)
        short = rate < 0  # NaN, from an overflow, counts as too long.
        low, high = jnp.where(short, t, state.ends[0]), jnp.where(short, state.ends[1], t)
        left, right = jnp.where(short, rate, state.rates[0]), jnp.where(short, state.rates[1], rate)
        beyond = t * jnp.clip(fall / jnp.maximum(fall + rate, 0), 1.5, 8)
        secant = low + (high - low) * left / (left - right)
        # The length may be wrong by many orders of magnitude, so the fallback halves its logarithm.
        middle = jnp.where(
            low > 0, jnp.sqrt(low) * jnp.sqrt(high), high / 8 ** (1 + state.turns // 4).astype(t.dtype)
        )
        trusted = (state.turns % 3 != 2) & (secant > low) & (secant < high)
        trial = jnp.where(jnp.isinf(high), beyond, jnp.where(trusted, secant, middle))
        going = (
            state.going & ~(jnp.abs(rate) <= tol * fall) & (high > low * (1 + 1e-4)) & (state.turns < _TRIALS)
        )
        return _Bracket(jnp.where(going, trial, t), (low, high), (left, right), going, state.turns + 1)

    ends = jnp.zeros_like(fall), jnp.full_like(fall, jnp.inf)
    start = _Bracket(jnp.ones_like(fall), ends, (-fall, fall), wanted, jnp.zeros((), jnp.int32))
    return lax.while_loop(lambda state: anywhere(state.going), step, start).length
