"""The λ at which a matrix-free fit meets a bound on its norm or on its residual."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._base.arrays import eps
from .._base.batching import anywhere
from .._base.derivatives import frozen
from .._base.status import Status, flag, worst
from .._linear.matching import matched, shrunk, vanishing
from .._linear.matrix_free import Equations
from .._model.fit import Solution
from .._model.problem import Problem
from .._numerics.linalg import inner, safe_sqrt

_RUNS = 80
_DECADE = math.log(10)


class _Search(NamedTuple):
    """For each bound and target. A place is log(λ/unit), and its gap is positive if λ is too small."""

    next: Float[Array, "*s"]
    place: Float[Array, "*s"]
    gap: Float[Array, "*s"]
    slope: Float[Array, "*s"]
    low: Float[Array, "*s"]
    high: Float[Array, "*s"]
    w: Inexact[Array, "*s d"]
    status: Int[Array, "*s"]
    active: Bool[Array, "*s"]


def meet_bound(
    problem: Problem, Y: Inexact[Array, "t n"], bound: Float[Array, "*path"], kind: str
) -> tuple[Solution, Float[Array, "*path t"], Int[Array, "*path"]]:
    """The solution, its λ and its status, for a `kind` of "radius" or "noise"."""
    equations, bound = Equations.of(problem), jnp.broadcast_to(bound[..., None], (*bound.shape, len(Y)))
    root, w, status = _root(*frozen((equations, Y, bound)), kind)
    infinite, unit = jnp.isinf(root), equations.system.unit
    if kind == "radius":  # A radius of 0 still has a derivative, which a λ that is merely huge carries.
        lam, binds = jnp.where(infinite, vanishing(unit), root), root > 0
    else:
        lam, binds = equations.system.usable(root), (root > 0) & ~infinite
        size = frozen(_size(equations, Y, w, kind))
        rounding = jnp.maximum(256 * eps(root), equations.system.tol) * jnp.sqrt(
            inner(Y, problem.weights * Y)
        )
        unmet = (root == 0) & (size > bound + rounding) & (status == Status.OK)
        status = worst(status, flag(unmet, Status.INFEASIBLE))
    lam = matched(functools.partial(_gap, kind), (equations, Y, bound, w), lam, binds)
    solution = equations.solution(Y, equations.differentiable(Y, lam, w))
    status = worst(jnp.max(status, -1), problem.status(Y))
    return shrunk(problem, solution, infinite), jnp.where(infinite, jnp.inf, lam), status


def _size(equations: Equations, Y: Array, w: Array, kind: str) -> Array:
    return safe_sqrt(equations.squared_norm(w) if kind == "radius" else equations.misfit(Y, w))


def _gap(kind: str, params: Any, lam: Array) -> Array:
    equations, Y, bound, w = params
    return _size(equations, Y, equations.differentiable(Y, lam, w), kind) - bound


def _root(equations: Equations, Y: Array, bound: Array, kind: str) -> tuple[Array, Array, Array]:
    """The secant method on log size against log λ, for all bounds in each Krylov run.

    A run costs more the smaller its λ, so the root is approached from above, a decade at a time.
    """
    system, e = equations.system, eps(bound)
    lowest, highest = 2 * math.log(e), -math.log(e)
    close = jnp.maximum(system.tol, e**0.75)

    def step(carry: tuple[Array, _Search]) -> tuple[Array, _Search]:
        k, old = carry
        place = jnp.where(old.active, old.next, 0)
        w, status = equations.coefficients(Y, system.unit * jnp.exp(place))
        ratio = jnp.log(_size(equations, Y, w, kind) / bound)
        gap = jnp.where(jnp.isnan(ratio), -jnp.inf, ratio) * (1 if kind == "radius" else -1)
        low, high = jnp.where(gap > 0, place, old.low), jnp.where(gap > 0, old.high, place)

        stride, slope = jnp.abs(place - old.place), (gap - old.gap) / (place - old.place)
        secant = place - gap / jnp.where(k == 0, -1, slope)
        # Below the spectrum the curve flattens tenfold a decade, and runs get no dearer.
        hurry = (k > 0) & (~(jnp.abs(5 * slope) > jnp.abs(old.slope)) | (place > 0))
        reach = jnp.where(hurry, jnp.maximum(2 * stride, _DECADE), _DECADE)
        least = jnp.where(jnp.isinf(low), place - reach, low)
        most = jnp.where(jnp.isinf(high), place + reach, high)
        fallback = jnp.where(jnp.isinf(low), least, jnp.where(jnp.isinf(high), most, (low + high) / 2))
        ahead = jnp.clip(jnp.where((secant > least) & (secant < most), secant, fallback), lowest, highest)

        found = (jnp.abs(gap) <= 4 * e) | ((k > 0) & (jnp.abs(ahead - place) <= close))
        stuck = (status != Status.OK) & jnp.isinf(low)
        new = _Search(ahead, place, gap, slope, low, high, w, status, ~(found | stuck))
        pairs = zip(new, old, strict=True)
        return k + 1, _Search(
            *(jnp.where(old.active[..., None] if a is w else old.active, a, b) for a, b in pairs)
        )

    zero, w = jnp.zeros_like(bound), jnp.zeros((*bound.shape, equations.X.shape[1]), Y.dtype)
    start = _Search(
        zero, zero, zero, zero, zero - jnp.inf, zero + jnp.inf, w, flag(zero > 0, Status.OK), bound >= 0
    )
    unfinished = lambda carry: (carry[0] < _RUNS) & anywhere(carry[1].active)  # noqa: E731
    _, end = lax.while_loop(unfinished, step, (jnp.int32(0), start))

    lam = jnp.where(end.place <= lowest, 0, system.unit * jnp.exp(end.place))
    lam = jnp.where(end.place >= highest, jnp.inf, lam)
    return lam, end.w, worst(end.status, flag(end.active, Status.NOT_CONVERGED))
