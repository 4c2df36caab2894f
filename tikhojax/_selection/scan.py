"""The range of a search when the spectrum is not known, and a run costs more the further it goes."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._base.arrays import eps
from .._base.batching import anywhere
from .._base.status import Status
from .._linear.iterative import System
from .._numerics.multishift import whole_basis
from ..losses import Squared

_SURE = 4  # So many decades on each side of the top eigenvalue are always covered.


def scan(scorer: Any) -> Float[Array, " l"]:
    """For a frozen `Scorer`, a geometric grid that reaches a decade past where the scores stop falling."""
    problem, criterion, squared = scorer.problem, scorer.criterion, isinstance(scorer.loss, Squared)
    unit = System.of(problem).unit * (1 if squared else scorer._curvature() / 2)
    unit = jnp.exp2(jnp.round(jnp.log2(unit)))  # So that the grid stands still as the data move.
    digits, penalized = -math.log10(eps(unit)), problem.penalty is not None
    # Only a penalty has eigenvalues far above `unit`.
    most = jnp.array([int(1.25 * digits), int(digits) - 1 if penalized else _SURE])

    def step(carry: tuple) -> tuple:
        """One more decade: downward on side 0, and then upward on side 1."""
        k, ends, best, side = carry
        lam = unit * 10 ** ((2 * side - 1) * k).astype(unit.dtype)
        statistic, status = (x[0] for x in scorer.scores(lam.reshape(1, 1), True))
        score = jnp.where(status == Status.OK, criterion._finish(statistic), jnp.nan)
        falls, best = score < best - 32 * eps(unit) * jnp.abs(score), jnp.fmin(score, best)
        if criterion._level is None:
            onward = (k < _SURE) | jnp.any(falls | (criterion._is_doubtful(best) & (side == 0)))
        else:
            onward = (k < 1) | jnp.any((statistic > criterion._level) == (side == 0))
        known = ~jnp.all(jnp.isnan(score))
        onward = anywhere(onward & known) & (k < most[side])
        ends = ends.at[side].set(jnp.where(known, k, ends[side]))
        return jnp.where(onward, k + 1, 1), ends, best, jnp.where(onward, side, side + 1)

    if squared and not penalized and whole_basis(*problem.X.shape):  # No λ costs more than another.
        ends, count = most, 96
    else:
        zero, best = (
            jnp.zeros((), int),
            jnp.full(1 if scorer.loss._coupled else len(scorer.Y), jnp.inf, unit.dtype),
        )
        start = zero, jnp.array([0, _SURE]), best, zero
        ends = lax.while_loop(lambda carry: carry[3] < 1 + penalized, step, start)[1]
        count = 48 if squared and not penalized else 24
    low, high = ends.astype(unit.dtype)
    return unit * 10 ** (-low + (high + low) * jnp.linspace(0, 1, count, dtype=unit.dtype))
