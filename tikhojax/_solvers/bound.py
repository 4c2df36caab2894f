"""Ridge at the λ that meets a bound: what `ivanov` and `morozov` are for the squared loss."""

from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int

from .._base.arrays import eps
from .._base.derivatives import frozen
from .._base.jit import compiled
from .._base.status import Status, flag, is_bad, poison, worst
from .._linear.factor import Factors
from .._linear.matching import Secular, fitted, matched, shrunk, vanishing
from .._linear.spectrum import data_status, form_of
from .._model.fit import Fit, Solution, assemble
from .._model.problem import Problem
from .._numerics.linalg import inner, safe_sqrt
from ..filters import _tikhonov
from .bounded import meet_bound
from .ridge import solve_ridge

Kind = Literal["radius", "noise"]


@compiled("kind")
def bound_fit(problem: Problem, factors: Factors | None, y: Array, bound: Array, kind: Kind) -> Fit:
    """The fit whose norm is at most a radius, or whose residual is at most a noise level."""
    problem = problem.cleaned()
    Y = problem.beyond_prior(problem.targets(y))
    if problem.matrix_free:
        solution, lam, status = meet_bound(problem, Y, bound, kind)
    else:
        solution, lam, status = _by_spectrum(problem, factors, Y, bound, kind)
    status = worst(status, flag(~(bound >= 0), Status.BAD_PARAMETER))
    lam = poison(lam[..., 0] if y.ndim == 1 else lam, is_bad(status))
    return assemble(problem, solution, lam, status, one_target=y.ndim == 1)


def _by_spectrum(
    problem: Problem,
    factors: Factors | None,
    Y: Inexact[Array, "t n"],
    bound: Float[Array, "*path"],
    kind: Kind,
) -> tuple[Solution, Float[Array, "*path t"], Int[Array, "*path"]]:
    form = form_of(problem)
    # λ is not known yet, so the factors have to serve them all.
    factors = factors or form.factor(_tikhonov(jnp.zeros(2, problem.dtype)), Y, problem.method)
    secular, status = Secular.of(problem, form, factors, Y), data_status(problem, form, Y)
    bound = jnp.broadcast_to(bound[..., None], (*bound.shape, len(Y)))
    params = problem, form, factors, Y, bound
    if kind == "radius":
        root = secular.for_radius(frozen(bound))
        lam = jnp.where(jnp.isinf(root), vanishing(factors.top), root)
        lam = matched(_norm_gap, params, lam, root > 0)
        solution, trouble = solve_ridge(problem, form, factors, Y, lam)
        # Modes at the level of rounding can hold much of a kernel fit's norm.
        missed = (
            (root > 0) & (root < jnp.inf) & (jnp.abs(solution.norm - bound) > 4 * eps(root) ** 0.5 * bound)
        )
        trouble = worst(trouble, flag(jnp.any(missed, -1), Status.UNRESOLVED))
        solution, lam = shrunk(problem, solution, jnp.isinf(root)), jnp.where(jnp.isinf(root), jnp.inf, lam)
    else:
        root = secular.for_noise(frozen(bound))
        lam = matched(_residual_gap, params, root, (root > 0) & (root < jnp.inf))
        solution, trouble = solve_ridge(problem, form, factors, Y, lam)
        trouble = worst(trouble, flag(jnp.any(root < secular.trusted, -1), Status.UNRESOLVED))
        rounding = 32 * eps(root) * jnp.sqrt(inner(Y, form.weights * Y))
        trouble = worst(trouble, flag(jnp.any(secular.rest > bound + rounding, -1), Status.INFEASIBLE))
    return solution, lam, worst(status, trouble)


def _norm_gap(params: Any, lam: Array) -> Array:
    problem, form, factors, Y, radius = params
    return solve_ridge(problem, form, factors, Y, lam)[0].norm - radius


def _residual_gap(params: Any, lam: Array) -> Array:
    problem, form, factors, Y, noise = params
    residual = Y - fitted(problem, form, solve_ridge(problem, form, factors, Y, lam)[0])
    return safe_sqrt(inner(residual, form.weights * residual)) - noise
