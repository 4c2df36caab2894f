"""Reading a curve of scores. Its entries run from the least regularized to the most, and NaN is no score."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._base.arrays import eps
from .._base.loop import choose
from .._numerics.linalg import reduce_together

_FLAT = 32  # Scores that differ by less than this many times eps are taken to be equal.


class Minima(NamedTuple):
    least: Int[Array, ""]  # The place of the least score, and of equal ones the most regularized.
    smoothest: Int[Array, ""]  # That of the last local minimum, if that lies beyond it.
    number: Int[Array, ""]  # The interior ones, and the least even if it lies at an end.


class _Lowest(NamedTuple):
    score: Float[Array, ""]
    place: Int[Array, ""]

    def beside(self, new: "_Lowest") -> "_Lowest":
        return choose(new.score <= self.score, new, self)


class _Reading(NamedTuple):
    least: _Lowest
    basin: _Lowest  # Since the last clear fall.
    falling: Bool[Array, ""]  # Whether the last clear move was a fall. A rise then ends a basin.
    open: Bool[Array, ""]  # Whether the least score lies in a basin that has yet to end,
    inside: Bool[Array, ""]  # or in one that has.
    smoothest: Int[Array, ""]
    number: Int[Array, ""]


def last(where: Bool[Array, " l"]) -> Int[Array, ""]:
    """The last place that is marked, or the last of all if none is."""
    return len(where) - 1 - jnp.argmax(where[::-1])


def _above(a: Array, b: Array) -> Bool[Array, "..."]:
    return (a > b + _FLAT * eps(b) * jnp.abs(b)) & jnp.isfinite(a)


def minima(scores: Float[Array, " l"]) -> Minima:
    """One pass along the curve. A loop of scalars compiles as a single kernel."""

    def read(place: Array, old: _Reading) -> _Reading:
        before, here = scores[jnp.maximum(place - 1, 0)], _Lowest(scores[place], place)
        falls, rises = _above(before, here.score), _above(here.score, before)
        ends, falling, lower = (
            rises & old.falling,
            falls | old.falling & ~rises,
            here.score <= old.least.score,
        )
        return _Reading(
            old.least.beside(here),
            choose(falls, here, old.basin.beside(here)),
            falling,
            jnp.where(lower, falling, old.open & ~ends),
            ~lower & (old.inside | old.open & ends),
            jnp.where(ends, old.basin.place, old.smoothest),
            old.number + ends,
        )

    zero, no = jnp.int32(0), jnp.array(False)
    nothing = _Lowest(jnp.full((), jnp.inf, scores.dtype), jnp.int32(len(scores) - 1))
    end = lax.fori_loop(zero, np.int32(len(scores)), read, _Reading(nothing, nothing, no, no, no, zero, zero))
    least = end.least.place
    return Minima(
        least, jnp.maximum(end.smoothest, least), end.number + (~end.inside & ~jnp.isnan(scores[least]))
    )


def at_edge(scores: Float[Array, " l"], chosen: Int[Array, ""]) -> Bool[Array, ""]:
    """Whether the curve fails to rise on both sides of a minimum, or has no score next to it."""
    away, higher = jnp.arange(len(scores)) - chosen, _above(scores, scores[chosen])
    tests = ~jnp.isfinite(scores) & (jnp.abs(away) <= 1), higher & (away < 0), higher & (away > 0)
    unknown, before, after = reduce_together(*[(lax.bitwise_or, False, test) for test in tests])
    return unknown | ~before | ~after
