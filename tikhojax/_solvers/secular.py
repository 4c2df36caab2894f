"""The λ at which ridge meets a bound on its norm or on its residual: the root of the secular equation."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._backend.linalg import abs2, inner, safe_divide, safe_sqrt
from .._base.arrays import eps, pad_axes, where
from .._base.status import RETRY, Status, flag, poison, worst
from .._dense.factor import ACTIVE
from .._dense.primal import Primal
from .._jax.batching import anywhere
from .._jax.derivatives import directional, frozen, implicit, with_value
from .._model.predictor import Solution
from .._numerics.root_finding import Secant, least_where
from .._plan.problem import Problem

Kind = Literal["radius", "noise"]


def size_of(problem: Problem, solution: Solution, kind: Kind) -> Float[Array, "*path t"]:
    """What is bounded: the norm, or the root-mean-square residual."""
    if kind == "radius":
        return solution.norm
    residual = problem.data.response - problem.system.fitted(solution)
    return safe_sqrt(inner(residual, problem.system.weights * residual))


class Secular(NamedTuple):
    """Ridge's norm and residual as functions of λ, at the cost of a sum over the modes. Frozen."""

    mu: Float[Array, " m"]
    sizes: Float[Array, "t m"]  # |uₖᵀy|, in the mean.
    rest: Float[Array, " t"]  # The least residual. Negative if modes at the level of rounding claim too much.
    trusted: Float[Array, " t"] | float = 0.0  # Below this λ, rounding decides the residual.

    @staticmethod
    def of(problem: Problem) -> "Secular":
        system, factor, Y = frozen((problem.system, problem.spectrum, problem.data.response))
        active, mu = factor.kind == ACTIVE, jnp.maximum(factor.mu, 0)
        if system.dual:
            modes = frozen(problem).modes(Y)
            return Secular(mu, active * jnp.abs(modes.coefficients), jnp.sqrt(inner(modes.rest, modes.rest)))
        system = cast(Primal, system)
        sizes = active * safe_divide(jnp.abs(system.moments(factor, system.centre(Y)[0])), jnp.sqrt(mu))

        # As |y|² less the squared sizes, the least residual would lose half its digits. So it is read from
        # the objective at a fit, less what the modes explain and what the fit's rounding errors add.
        lam = (factor.top * jnp.array([0, eps(mu)], mu.dtype))[:, None, None]
        fit = system.ridge(factor, Y, lam[..., 0])[0]
        residual = system.centre((Y - system.fitted(fit)).reshape(-1, Y.shape[1]))[0].reshape(2, *Y.shape)
        gradient = -system.design.gradient(residual, None) - lam * system.metric(fit.coef)
        objective = inner(residual, system.weights * residual) + lam[..., 0] * fit.norm**2
        excess = abs2(factor.analyse(gradient)) * factor.resolvent(lam)
        sharp, safe = objective - jnp.sum(excess + sizes**2 * safe_divide(lam, mu + lam), -1)
        # The fit at λ = 0 tells it best, unless that fit is so large that its residual is all rounding.
        rounding = (32 * eps(mu)) ** 2 * inner(Y, system.weights * Y)
        agree = jnp.abs(sharp - safe) <= eps(mu) ** 0.5 * objective[1] + rounding
        square = where(agree, jnp.maximum(sharp, 0), safe)
        trusted = where(agree, 0, eps(mu) ** 0.5 * lam[1, 0, 0])
        return Secular(mu, sizes, jnp.sign(square) * jnp.sqrt(jnp.abs(square)), trusted)

    def for_radius(self, radius: Float[Array, "*path t"]) -> Float[Array, "*path t"]:
        """The least λ at which the norm is within `radius`."""
        moments = self.sizes * jnp.sqrt(self.mu)
        moments = where(moments > 0, moments / radius[..., None], 0)
        return least_where(
            lambda lam: ~(jnp.sum(safe_divide(moments, self.mu + lam[..., None]) ** 2, -1) > 1), radius
        )

    def for_noise(self, noise: Float[Array, "*path t"]) -> Float[Array, "*path t"]:
        """The greatest λ at which the residual is within `noise`, or 0 if there is none."""
        sizes = safe_divide(self.sizes, noise[..., None])
        room = 1 - jnp.sign(self.rest) * safe_divide(self.rest, noise) ** 2

        def beyond(lam: Array) -> Array:
            return jnp.sum((sizes / (1 + self.mu / lam[..., None])) ** 2, -1) > room

        slack = self.rest * jnp.abs(self.rest) + inner(self.sizes, self.sizes) <= noise**2
        return where(slack, jnp.inf, where(jnp.maximum(self.rest, 0) < noise, least_where(beyond, noise), 0))


def matched(
    gap: Callable[[Any, Array], Array], params: Any, lam: Float[Array, "*s"], binds: Bool[Array, "*s"]
) -> Float[Array, "*s"]:
    """`lam`, differentiated as the root of `gap(params, lam)` where the bound `binds`.

    Each entry of the gap depends on its own λ only. `gap` may not close over an array.
    """
    return implicit(functools.partial(_tangent, gap), (params, binds), lam)


def _tangent(
    gap: Callable[[Any, Array], Array], params: tuple[Any, Array], dparams: Any, lam: Array
) -> Array:
    unit = where(params[1], lam, 0)  # The slope is taken in log λ, where it stays in range.
    slope = jax.jvp(functools.partial(gap, params[0]), (lam,), (unit,))[1]
    change = directional(lambda params: gap(params[0], lam), params, dparams)
    return -unit * safe_divide(change, where(params[1], slope, 0))


def zero_at_radius_zero(problem: Problem, solution: Solution, marked: Bool[Array, "*path #t"]) -> Solution:
    """`solution`, with exact zeros for the values that `vanishing` has left tiny."""
    coef = solution.coef if problem.model.penalty is not None else where(marked[..., None], 0, solution.coef)
    return with_value(solution, solution.replace(coef=coef, norm=where(marked, 0, solution.norm)))


def with_nan_derivative(solution: Solution, marked: Bool[Array, "*path #t"]) -> Solution:
    """`solution`, with derivatives of NaN in the marked entries."""
    return with_value(poison(solution, marked), solution)


_RUNS = 80
_DECADE = math.log(10)


class _Search(NamedTuple):
    """For each bound and target. A place is log(λ/top), and its gap is positive if λ is too small."""

    next: Float[Array, "*s"]
    secant: Secant
    w: Inexact[Array, "*s d"]
    status: Int[Array, "*s"]
    active: Bool[Array, "*s"]


def secant_root(
    solve: Callable[[Array, Array], tuple[Array, Array, Array]],
    start: Inexact[Array, "*s d"],
    top: Float[Array, ""],
    tol: Array | float,
    bound: Float[Array, "*s"],
    kind: Kind,
) -> tuple[Array, Array, Array]:
    """The secant method on log size against log λ, for all bounds at once. Frozen.

    `solve(λ, the last coefficients)` gives the new ones, their size and their status. That costs more the
    smaller λ is, so the root is approached from above, a decade at a time from `top`.
    """
    e = eps(bound)
    lowest, highest, close = 2 * math.log(e), -math.log(e), jnp.maximum(tol, e**0.75)

    def step(carry: tuple[Array, _Search]) -> tuple[Array, _Search]:
        k, old = carry
        place = where(old.active, old.next, 0)
        w, size, status = solve(top * jnp.exp(place), old.w)
        ratio = jnp.log(size / bound)
        gap = where(jnp.isnan(ratio), -jnp.inf, ratio) * (1 if kind == "radius" else -1)
        secant = old.secant.seen(place, gap)
        # Below the spectrum the curve flattens tenfold a decade, and runs get no dearer.
        hurry = (k > 0) & ((5 * secant.slope > old.secant.slope) | (secant.slope >= -e) | (place > 0))
        reach = jnp.maximum(2 * jnp.abs(place - old.secant.place) * (hurry | jnp.isinf(gap)), _DECADE)
        ahead = jnp.clip(secant.ahead(reach, reach), lowest, highest)

        near = jnp.minimum(jnp.abs(ahead - place), jnp.abs(secant.distance)) <= close
        stuck = (status != Status.OK) & jnp.isinf(secant.low) | (status == RETRY)
        new = _Search(ahead, secant, w, status, ~((jnp.abs(gap) <= 4 * e) | (k > 0) & near | stuck))
        return k + 1, jax.tree.map(lambda a, b: where(pad_axes(old.active, a.ndim), a, b), new, old)

    zero = jnp.zeros_like(bound)
    first = _Search(zero, Secant.start(zero), start, flag(zero > 0, Status.OK), bound >= 0)
    unfinished = lambda carry: (carry[0] < _RUNS) & anywhere(carry[1].active)  # noqa: E731
    _, end = lax.while_loop(unfinished, step, (jnp.int32(0), first))

    place = end.secant.place
    lam = where(place <= lowest, 0, where(place >= highest, jnp.inf, top * jnp.exp(place)))
    return lam, end.w, worst(end.status, flag(end.active, Status.NOT_CONVERGED))
