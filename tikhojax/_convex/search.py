"""The λ at which the minimum of any loss has a given norm: secants in log λ, each solve warm. Frozen."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._base.arrays import eps
from .._base.batching import anywhere
from .._base.status import Status, flag, worst
from .._base.stop import Stop
from .hessian import Mask, Number
from .minimize import minimize
from .objective import Objective, PrimalDual

_TRIALS = 100
_DESCENT = 4.0  # The longest step down in log λ. A longer one would lose the benefit of a warm start.


class Found(NamedTuple):
    point: PrimalDual
    lam: Number  # The λ of `point`.
    slack: Mask  # Whether the bound does not bind. `lam` is then 0, or as good as 0.


class _State(NamedTuple):
    found: Found
    excess: Number  # log(norm / radius) at `found`.
    trial: Number
    low: Number  # The root lies between these two.
    high: Number
    unpenalized: Array  # The status at λ = 0, or −1 until that has been tried.
    going: Mask
    turns: Array


def vanishing(top: Float[Array, "..."]) -> Float[Array, "..."]:
    """The λ that stands for radius 0: the fit is zero to the last digit, and still knows its direction."""
    return top / eps(top)


def search(objective: Objective, radius: Number, stop: Stop, wanted: Mask) -> Found:
    """The minimum with norm at most `radius`. `objective.lam` gives only the shape."""
    frame, tiny, tol = objective.frame, eps(radius), stop.tolerance(radius)
    start = objective.start()
    close = jnp.maximum(tol / 100, 16 * tiny)

    def step(state: _State) -> _State:
        lam, last = state.trial, state.found
        here = objective.replace(lam=lam)
        point = minimize(here, last.point, stop, state.going)
        norm, separable = here.norm(point.x), point.status == Status.SEPARABLE
        excess = jnp.log(norm / radius)
        within, zero = norm <= radius, lam == 0

        # Below `faint`, λ no longer moves the solution, unless the loss is flat or has no minimum.
        faint = tol * here.typical_curvature(point) * frame.bottom
        spent = lam < (tol**0.5 if objective.kinked else tiny) * faint
        if objective.loss._classifies and objective.ramp is not None:  # Once the loss is 0, it cannot fall.
            spent |= objective.violation(point.f) <= close
        refused = zero & (radius < jnp.inf) & (separable | ~within)
        slack = ~refused & (zero | within & spent) | (norm == 0) & ~separable & (lam <= faint)
        low, high = jnp.where(within | zero, state.low, lam), jnp.where(within & ~zero, lam, state.high)
        pinched = high <= low * (1 + close)
        met = (jnp.abs(excess) <= close) | pinched | (radius == 0) & (norm > 0) | separable
        done = slack | met & ~zero

        # The norm falls as λ rises, and never faster than 1/λ.
        rate = (excess - state.excess) / jnp.log(lam / last.lam)
        rate = jnp.where(jnp.isfinite(rate), jnp.clip(rate, -1, -tiny), -1)
        secant = lam * jnp.exp(jnp.clip(-excess / rate, -_DESCENT, _DESCENT + excess * (excess > 0)))
        slow = ~(jnp.abs(excess) < jnp.abs(state.excess) / 2) | (secant <= low) | (secant >= high)
        trial = jnp.where(slow & (low > 0) & (high < jnp.inf), jnp.sqrt(low) * jnp.sqrt(high), secant)
        if not objective.kinked:
            trial = jnp.where((low == 0) & within & (lam < faint) & (state.unpenalized < 0), 0, trial)
        trial = jnp.where(refused, last.lam * jnp.exp(-_DESCENT), trial)

        status = worst(
            point.status,
            flag(pinched & (jnp.abs(excess) > 25 * tol), Status.NOT_CONVERGED),
            flag(slack & (state.unpenalized == Status.SEPARABLE), Status.SEPARABLE),
        )
        found, excess = jax.tree.map(
            lambda new, old: jnp.where(state.going & ~refused, new, old),
            (Found(point._replace(status=status), lam, slack), excess),
            (last, state.excess),
        )
        unpenalized = jnp.where(zero, point.status, state.unpenalized)
        return _State(found, excess, trial, low, high, unpenalized, state.going & ~done, state.turns + 1)

    one, scale = jnp.ones_like(radius), objective.typical_curvature(start) * frame.top
    trial = jnp.where(radius == 0, vanishing(scale), jnp.where(jnp.isposinf(radius), 0, scale / 100))
    found = Found(start, scale * one, jnp.zeros_like(wanted))
    state = _State(
        found, jnp.inf * one, trial, 0 * one, jnp.inf * one, start.status - 1, wanted, jnp.zeros((), int)
    )
    end = lax.while_loop(lambda state: anywhere(state.going) & (state.turns < _TRIALS), step, state)
    unfinished = jnp.where(end.going, jnp.maximum(end.unpenalized, Status.NOT_CONVERGED.value), 0)
    return end.found._replace(
        point=end.found.point._replace(status=worst(end.found.point.status, unfinished))
    )
