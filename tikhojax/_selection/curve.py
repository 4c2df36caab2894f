"""Reading a curve of scores. Its entries run from the least regularized to the most, and NaN is no score."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._backend.linalg import reduce_together
from .._backend.loops import choose
from .._backend.precision import as_given
from .._base.arrays import eps, where
from .scoring.scorer import Scorer
from .search import polish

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


def last(marked: Bool[Array, " l"]) -> Int[Array, ""]:
    """The last place that is marked, or the last of all if none is."""
    return len(marked) - 1 - jnp.argmax(marked[::-1])


def _above(a: Array, b: Array) -> Bool[Array, "..."]:
    return (a > b + _FLAT * eps(b) * jnp.abs(b)) & jnp.isfinite(a)


def minima(scores: Float[Array, " l"]) -> Minima:
    """One pass along the curve. A loop of scalars compiles as a single kernel."""

    def read(place: Array, old: _Reading) -> _Reading:
        before, here = scores[jnp.maximum(place - 1, 0)], _Lowest(scores[place], place)
        falls, rises = _above(before, here.score), _above(here.score, before)
        ends, falling = rises & old.falling, falls | old.falling & ~rises
        lower = here.score <= old.least.score
        return _Reading(
            old.least.beside(here),
            choose(falls, here, old.basin.beside(here)),
            falling,
            where(lower, falling, old.open & ~ends),
            ~lower & (old.inside | old.open & ends),
            where(ends, old.basin.place, old.smoothest),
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


class Choice(NamedTuple):
    """For each target, or for all together."""

    parameter: Array
    statistic: Float[Array, " t"]
    at_edge: Bool[Array, " t"]


class Curve(NamedTuple):
    """The scores of a grid, from the least regularized entry to the most."""

    scorer: Scorer
    grid: Array
    statistics: Float[Array, "l t"]
    scores: Float[Array, "l t"]
    search: bool
    per_target: bool

    @property
    def rounded(self) -> Float[Array, "l t"]:
        """The scores to the digits of the data, which decide what is flat."""
        return as_given(self.scores, self.scorer.problem.data.digits)

    def take(self, values: Array, place: Int[Array, " t"]) -> Array:
        return jnp.take_along_axis(values, place[None], 0)[0]

    def minimum(self, place: Int[Array, " t"]) -> Choice:
        """The minimum at this place, polished if this is a search."""
        edge, level = jax.vmap(at_edge, (1, 0))(self.rounded, place), self.scorer.criterion._level
        choice = Choice(self.grid[place], self.take(self.statistics, place), edge)
        if level is None:
            return self._polished(choice, self.grid[jnp.maximum(place - 1, 0)], place, None)
        return self._polished(choice, choice.parameter, place, jnp.full(1, level, self.scores.dtype))

    def within(self, least: Choice, place: Int[Array, " t"], statistic: Array, margin: Array) -> Choice:
        """The most regularized parameter whose score is within `margin` of the least, `statistic`."""
        level = statistic + margin
        near = jnp.maximum(
            jax.vmap(last, 1)((self.scores <= level) | (jnp.arange(len(self.grid))[:, None] == place)), place
        )
        open_ended = ~jnp.isfinite(
            self.take(jnp.pad(self.scores, ((0, 1), (0, 0)), constant_values=jnp.nan), near + 1)
        )
        choice = Choice(self.grid[near], self.take(self.statistics, near), open_ended)
        choice = self._polished(choice, where(near == place, least.parameter, choice.parameter), near, level)
        return choice._replace(at_edge=open_ended | least.at_edge)

    def _polished(self, choice: Choice, low: Array, place: Array, level: Array | None) -> Choice:
        if not self.search or self.scorer.stepwise:
            return choice
        # At an edge the stretch shrinks to a point, where the score is known to exist.
        high = self.grid[jnp.minimum(place + 1, len(self.grid) - 1)]
        low, high = (where(choice.at_edge, choice.parameter, end) for end in (low, high))
        parameter, statistic = polish(
            lambda lam: self.scorer.scores(lam, self.per_target)[0], low, high, level
        )
        found = ~choice.at_edge & jnp.isfinite(statistic)
        return Choice(
            where(found, parameter, choice.parameter),
            where(found, statistic, choice.statistic),
            choice.at_edge,
        )
