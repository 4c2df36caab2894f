"""Reading a curve of scores. Its entries run from the least regularized to the most, and NaN is no score."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._base.arrays import eps

_FLAT = 32  # Scores that differ by less than this many times eps are taken to be equal.


class Minima(NamedTuple):
    least: Int[Array, ""]
    smoothest: Int[Array, ""]
    number: Int[Array, ""]  # The interior ones, and the least even if it lies at an end.


def last(where: Bool[Array, " l"]) -> Int[Array, ""]:
    """The last place that is marked, or the last of all if none is."""
    return len(where) - 1 - jnp.argmax(where[::-1])


def _least(scores: Float[Array, " l"]) -> Int[Array, ""]:
    """The place of the least score, and of equal ones the most regularized."""
    return last(scores == jnp.nanmin(scores))


def _above(a: Array, b: Array) -> Bool[Array, "..."]:
    return (a > b + _FLAT * eps(b) * jnp.abs(b)) & jnp.isfinite(a)


def minima(scores: Float[Array, " l"]) -> Minima:
    place, before = jnp.arange(len(scores)), jnp.concatenate([scores[:1], scores[:-1]])
    falls, rises = _above(before, scores), _above(scores, before)
    # A basin ends where the curve rises, if its last clear move was a fall.
    last_fall, last_rise = (lax.cummax(jnp.where(moves, place, -1)) for moves in (falls, rises))
    ends = rises & (jnp.roll(last_fall > last_rise, 1) & (place > 0))
    least, end = _least(scores), last(ends)
    inside = (last_fall[least] > last_rise[least]) & jnp.any(ends & (place > least))
    basin = _least(jnp.where((place >= last_fall[end]) & (place < end), scores, jnp.nan))
    count = jnp.sum(ends) + (~inside & ~jnp.isnan(scores[least]))
    return Minima(least, jnp.where(jnp.any(ends) & (basin > least), basin, least), count.astype(jnp.int32))


def at_edge(scores: Float[Array, " l"], chosen: Int[Array, ""]) -> Bool[Array, ""]:
    """Whether the curve fails to rise on both sides of a minimum, or has no score next to it."""
    place, higher = jnp.arange(len(scores)), _above(scores, scores[chosen])
    known = jnp.all(jnp.isfinite(scores) | (jnp.abs(place - chosen) > 1))
    return ~(known & jnp.any(higher & (place < chosen)) & jnp.any(higher & (place > chosen)))
