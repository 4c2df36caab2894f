"""The λ at which a penalized fit meets a bound on its norm or on its residual."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._base.arrays import eps
from .._base.derivatives import directional, frozen, implicit, moves, with_value
from .._base.linalg import abs2, inner, safe_divide, times
from .factors import ACTIVE, Factors
from .fit import Solution
from .form import Form
from .kernel import KernelDual
from .primal import Primal
from .problem import Problem


def fitted(problem: Problem, form: Form, solution: Solution) -> Inexact[Array, "*b n"]:
    """f at the rows, without the prior mean's part."""
    matrix = form.K if isinstance(form, KernelDual) else problem.design()
    f = times(matrix, solution.coef) + solution.intercept[..., None]
    return f if solution.slope is None else f + solution.slope[..., None] * problem.X[:, 0]


class Secular(NamedTuple):
    """Ridge's norm and residual as functions of λ, at the cost of a sum over the modes. Frozen."""

    mu: Float[Array, " m"]
    sizes: Float[Array, "t m"]  # |uₖᵀy|, in the mean.
    rest: Float[Array, " t"]  # The least residual.

    @staticmethod
    def of(problem: Problem, form: Form, factors: Factors, Y: Inexact[Array, "t n"]) -> "Secular":
        problem, form, Y = frozen((problem, form, Y))
        active, mu = factors.kind == ACTIVE, jnp.maximum(factors.mu, 0)
        if not isinstance(form, Primal):
            modes = form.modes(factors, Y)
            return Secular(mu, active * jnp.abs(modes.coefficients), jnp.sqrt(inner(modes.rest, modes.rest)))
        moments = form._moments(factors, form._centre(Y)[0])
        # As a difference of squares the least residual would lose half its digits. So would it if what
        # the rounding errors of the fit leave in it were not taken out.
        residual = Y - fitted(problem, form, form.ridge(factors, Y, jnp.zeros((1, 1), mu.dtype)))
        residual = form._centre(residual)[0]
        left = abs2(
            factors.analyse(form._equations(residual, jnp.zeros_like(mu[0]), jnp.zeros_like(moments)))
        )
        square = inner(residual, form.weights * residual) - jnp.sum(left * factors.resolvent(0 * mu[:1]), -1)
        return Secular(
            mu, active * safe_divide(jnp.abs(moments), jnp.sqrt(mu)), jnp.sqrt(jnp.maximum(square, 0))
        )

    def for_radius(self, radius: Float[Array, "*path t"]) -> Float[Array, "*path t"]:
        """The least λ at which the norm is within `radius`."""
        moments = self.sizes * jnp.sqrt(self.mu)
        moments = jnp.where(moments > 0, moments / radius[..., None], 0)
        return _first(
            lambda lam: ~(jnp.sum(safe_divide(moments, self.mu + lam[..., None]) ** 2, -1) > 1), radius
        )

    def for_noise(self, noise: Float[Array, "*path t"]) -> Float[Array, "*path t"]:
        """The greatest λ at which the residual is within `noise`, or 0 if there is none."""
        sizes, room = safe_divide(self.sizes, noise[..., None]), 1 - safe_divide(self.rest, noise) ** 2

        def beyond(lam: Array) -> Array:
            return jnp.sum((sizes / (1 + self.mu / lam[..., None])) ** 2, -1) > room

        slack = jnp.hypot(self.rest, jnp.sqrt(inner(self.sizes, self.sizes))) <= noise
        return jnp.where(slack, jnp.inf, jnp.where(self.rest < noise, _first(beyond, noise), 0))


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
    if not moves(dparams):
        return jnp.zeros_like(lam)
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
