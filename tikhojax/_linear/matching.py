"""The λ at which a penalized fit meets a bound on its norm or on its residual."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._base.arrays import eps
from .._base.derivatives import directional, frozen, implicit, with_value
from .._base.status import poison
from .._model.fit import Solution
from .._model.problem import Problem
from .._numerics.linalg import abs2, inner, safe_divide, times
from .factor import ACTIVE, Factors
from .kernel import KernelDual
from .primal import Primal
from .system import Form


def fitted(problem: Problem, form: Form, solution: Solution) -> Inexact[Array, "*b n"]:
    """f at the rows, without the prior mean's part."""
    f = times(form.K, solution.coef) if isinstance(form, KernelDual) else problem.apply(solution.coef)
    f = f + solution.intercept[..., None]
    return f if solution.slope is None else f + solution.slope[..., None] * problem.X[:, 0]


class Secular(NamedTuple):
    """Ridge's norm and residual as functions of λ, at the cost of a sum over the modes. Frozen."""

    mu: Float[Array, " m"]
    sizes: Float[Array, "t m"]  # |uₖᵀy|, in the mean.
    rest: Float[Array, " t"]  # The least residual. Negative if modes at the level of rounding claim too much.
    trusted: Float[Array, " t"] | float = 0.0  # Below this λ, rounding decides the residual.

    @staticmethod
    def of(problem: Problem, form: Form, factors: Factors, Y: Inexact[Array, "t n"]) -> "Secular":
        problem, form, Y = frozen((problem, form, Y))
        active, mu = factors.kind == ACTIVE, jnp.maximum(factors.mu, 0)
        if not isinstance(form, Primal):
            modes = form.modes(factors, Y)
            return Secular(mu, active * jnp.abs(modes.coefficients), jnp.sqrt(inner(modes.rest, modes.rest)))
        sizes = active * safe_divide(jnp.abs(form._moments(factors, form._centre(Y)[0])), jnp.sqrt(mu))

        # As |y|² less the squared sizes, the least residual would lose half its digits. So it is read from
        # the objective at a fit, less what the modes explain and what the fit's rounding errors add.
        lam = (factors.top * jnp.array([0, eps(mu)], mu.dtype))[:, None, None]
        fit = form.ridge(factors, Y, lam)
        residual = form._centre((Y - fitted(problem, form, fit)).reshape(-1, Y.shape[1]))[0].reshape(
            2, *Y.shape
        )
        gradient = form._equations(residual, lam, jnp.zeros_like(fit.coef)) - lam * form._metric(fit.coef)
        objective = inner(residual, form.weights * residual) + lam[..., 0] * fit.norm**2
        excess = abs2(factors.analyse(gradient)) * factors.resolvent(lam) + sizes**2 * safe_divide(
            lam, mu + lam
        )
        sharp, safe = objective - jnp.sum(excess, -1)
        # The fit at λ = 0 tells it best, unless that fit is so large that its residual is all rounding.
        agree = jnp.abs(sharp - safe) <= eps(mu) ** 0.5 * objective[1] + (32 * eps(mu)) ** 2 * inner(
            Y, form.weights * Y
        )
        square = jnp.where(agree, jnp.maximum(sharp, 0), safe)
        trusted = jnp.where(agree, 0, eps(mu) ** 0.5 * lam[1, 0, 0])
        return Secular(mu, sizes, jnp.sign(square) * jnp.sqrt(jnp.abs(square)), trusted)

    def for_radius(self, radius: Float[Array, "*path t"]) -> Float[Array, "*path t"]:
        """The least λ at which the norm is within `radius`."""
        moments = self.sizes * jnp.sqrt(self.mu)
        moments = jnp.where(moments > 0, moments / radius[..., None], 0)
        return _first(
            lambda lam: ~(jnp.sum(safe_divide(moments, self.mu + lam[..., None]) ** 2, -1) > 1), radius
        )

    def for_noise(self, noise: Float[Array, "*path t"]) -> Float[Array, "*path t"]:
        """The greatest λ at which the residual is within `noise`, or 0 if there is none."""
        sizes, room = (
            safe_divide(self.sizes, noise[..., None]),
            1 - jnp.sign(self.rest) * safe_divide(self.rest, noise) ** 2,
        )

        def beyond(lam: Array) -> Array:
            return jnp.sum((sizes / (1 + self.mu / lam[..., None])) ** 2, -1) > room

        slack = self.rest * jnp.abs(self.rest) + inner(self.sizes, self.sizes) <= noise**2
        return jnp.where(
            slack, jnp.inf, jnp.where(jnp.maximum(self.rest, 0) < noise, _first(beyond, noise), 0)
        )


def _first(holds: Callable[[Array], Array], like: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """The least number from 0 to ∞ at which a monotone condition holds, to the last bit.

    Positive floats are in the order of their bit patterns, so halving those needs no bracket.
    """
    bits = jnp.finfo(like.dtype).bits
    as_float = functools.partial(lax.bitcast_convert_type, new_dtype=like.dtype)

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = ends[0] + (ends[1] - ends[0]) // 2
        below = holds(as_float(middle))
        return jnp.where(below, ends[0], middle), jnp.where(below, middle, ends[1])

    top = lax.bitcast_convert_type(jnp.full_like(like, jnp.inf), jnp.dtype(f"int{bits}"))
    found = as_float(lax.fori_loop(0, bits - 1, halve, (jnp.zeros_like(top), top))[1])
    return jnp.where(holds(jnp.zeros_like(like)), 0, found)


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
    unit = jnp.where(params[1], lam, 0)  # The slope is taken in log λ, where it stays in range.
    slope = jax.jvp(functools.partial(gap, params[0]), (lam,), (unit,))[1]
    change = directional(lambda params: gap(params[0], lam), params, dparams)
    return -unit * safe_divide(change, jnp.where(params[1], slope, 0))


def vanishing(top: Float[Array, "..."]) -> Float[Array, "..."]:
    """The λ that stands for radius 0: the fit is zero to the last digit, and still knows its direction."""
    return top / eps(top)


def shrunk(problem: Problem, solution: Solution, where: Bool[Array, "*path #t"]) -> Solution:
    """`solution`, with exact zeros for the values that `vanishing` has left tiny."""
    coef = solution.coef if problem.penalty is not None else jnp.where(where[..., None], 0, solution.coef)
    return with_value(solution, solution.replace(coef=coef, norm=jnp.where(where, 0, solution.norm)))


def untold(solution: Solution, where: Bool[Array, "*path #t"]) -> Solution:
    """`solution`, with derivatives of NaN in the marked entries."""
    return with_value(poison(solution, where), solution)
