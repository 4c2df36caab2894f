"""The λ at which the minimum of any loss has a given norm: secants in log λ, each solve warm. Frozen."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._backend.loops import choose
from .._base.arrays import eps, where
from .._base.status import Status, flag, worst
from .._base.stop import Stop
from .._jax.batching import anywhere
from .._numerics.root_finding import Secant
from .hessian import Mask, Number
from .minimize import minimize
from .objective import Objective, PrimalDual

_TRIALS = 100
_STRIDE = 4.0  # In log λ.


class Found(NamedTuple):
    point: PrimalDual
    lam: Number  # The λ of `point`.
    slack: Mask  # Whether the bound does not bind. `lam` is then 0, or as good as 0.


class _State(NamedTuple):
    found: Found
    secant: Secant  # On log(norm / radius), against log λ over the scale of λ.
    trial: Number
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
    scale = objective.typical_curvature(start) * frame.top

    def step(state: _State) -> _State:
        lam, last = state.trial, state.found
        here = objective.replace(lam=lam)
        point = minimize(here, last.point, stop, state.going)
        norm, separable = here.norm(point.x), point.status == Status.SEPARABLE
        excess = jnp.log(norm / radius)
        within, zero = norm <= radius, lam == 0

        # Below this, λ no longer moves the solution, unless the loss is flat or has no minimum.
        negligible = tol * here.typical_curvature(point) * frame.bottom
        spent = lam < (tol**0.5 if objective.kinked else tiny) * negligible
        if objective.loss._classifies and objective.ramp is not None:  # Once the loss is 0, it cannot fall.
            spent |= objective.violation(point.f) <= close
        refused = zero & (radius < jnp.inf) & (separable | ~within)
        slack = ~refused & (zero | within & spent) | (norm == 0) & ~separable & (lam <= negligible)
        secant = choose(zero, state.secant, state.secant.seen(jnp.log(lam / scale), excess))
        pinched = secant.high - secant.low <= jnp.maximum(close, 2 * tiny * jnp.abs(secant.place))
        met = (jnp.abs(excess) <= close) | pinched | (radius == 0) & (norm > 0) | separable
        done = slack | met & ~zero

        # A longer step down would lose the benefit of a warm start.
        ahead = secant.ahead(_STRIDE, _STRIDE + jnp.maximum(excess, 0))
        trial = where(refused, last.lam * jnp.exp(-_STRIDE), lam * jnp.exp(ahead - secant.place))
        if not objective.kinked:
            untried = jnp.isinf(secant.low) & (state.unpenalized < 0) & ~zero
            trial = where(untried & within & (lam < negligible), 0, trial)

        status = worst(
            point.status,
            flag(pinched & (jnp.abs(excess) > 25 * tol), Status.NOT_CONVERGED),
            flag(slack & (state.unpenalized == Status.SEPARABLE), Status.SEPARABLE),
        )
        found = choose(state.going & ~refused, Found(point._replace(status=status), lam, slack), last)
        unpenalized = where(zero, point.status, state.unpenalized)
        return _State(found, secant, trial, unpenalized, state.going & ~done, state.turns + 1)

    trial = where(radius == 0, vanishing(scale), where(jnp.isposinf(radius), 0, scale / 100))
    found = Found(start, scale * jnp.ones_like(radius), jnp.zeros_like(wanted))
    state = _State(found, Secant.start(radius), trial, start.status - 1, wanted, jnp.zeros((), int))
    end = lax.while_loop(lambda state: anywhere(state.going) & (state.turns < _TRIALS), step, state)
    unfinished = where(end.going, jnp.maximum(end.unpenalized, Status.NOT_CONVERGED.value), 0)
    point = end.found.point
    return end.found._replace(point=point._replace(status=worst(point.status, unfinished)))
