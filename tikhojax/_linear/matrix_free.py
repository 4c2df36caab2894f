"""Ridge from products with X alone, and its derivatives."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int

from .._base.arrays import eps
from .._base.batching import along_path
from .._base.derivatives import directional, frozen, implicit, known, linear_solve, moves, with_value
from .._base.status import Status, flag, poison, worst
from .._model.design import Free
from .._model.fit import Solution
from .._model.problem import Problem
from .._numerics.linalg import inner, safe_sqrt
from .._numerics.operator import Operator
from ..penalties import Penalty, _Weighted
from .iterative import System


class Equations(eqx.Module):
    """(G + λΩ)w = XᴴP(y − ȳ), with G the centred Gram matrix. They are polynomials in the live arrays."""

    X: Operator
    free: Free
    penalty: Penalty | None
    system: System  # The same, frozen, and able to solve.

    @staticmethod
    def of(problem: Problem, tol: Any = None, max_steps: int | None = None) -> "Equations":
        """The equations of a cleaned problem."""
        return Equations(problem.X, Free.of(problem), problem.penalty, System.of(problem, tol, max_steps))

    def misfit(self, Y: Inexact[Array, "t n"], w: Inexact[Array, "*b t d"]) -> Float[Array, "*b t"]:
        """The mean squared residual, with the best intercept."""
        residual = self.free.remove(Y - self.X.apply(w))
        return inner(residual, self.free.weights * residual)

    def metric(self, w: Inexact[Array, "*b d"]) -> Inexact[Array, "*b d"]:
        """Ωw."""
        return w if self.penalty is None else self.penalty._times(w)

    def squared_norm(self, w: Inexact[Array, "*b d"]) -> Float[Array, "*b"]:
        return inner(w, w) if self.penalty is None else self.penalty._value(w)

    def _pull(self, f: Array) -> Array:
        return self.X.adjoint(self.free.weights * self.free.remove(f))

    def _operator(self, lam: Array, w: Array) -> Array:
        return self._pull(self.X.apply(w)) + lam[..., None] * self.metric(w)

    def solve(self, lam: Float[Array, "*#b"], v: Inexact[Array, "*b d"]) -> Inexact[Array, "*b d"]:
        """(G + λΩ)⁺v, differentiable in everything."""
        system, still = frozen((self.system, self._capped(lam)))
        return linear_solve(lambda w: self._operator(lam, w), v, lambda v: system.inverse(still, v))

    def _capped(self, lam: Array) -> Array:
        return lam if self.penalty is None else jnp.minimum(lam, self.system.unit / eps(lam))

    def coefficients(
        self, Y: Inexact[Array, "t n"], lam: Float[Array, "*path #t"]
    ) -> tuple[Inexact[Array, "*path t d"], Int[Array, "*path t"]]:
        """The solution for each λ, differentiable in everything, and its status."""
        lam, infinite = self._entries(Y, lam), jnp.isposinf(lam)
        w, status = self._along(_solve_path, Y, lam)
        w = self.differentiable(Y, lam, w)
        if self.penalty is None:  # At λ = ∞, exactly zero rather than nearly.
            w *= ~infinite[..., None]
        return w, worst(status, flag(jnp.isnan(lam), Status.BAD_PARAMETER))

    def least(self, Y: Inexact[Array, "t n"], lam: Float[Array, "*path #t"]) -> tuple[Array, Array]:
        """The objective's minimum for each λ and target, and its status. Its slopes need no solve."""
        lam = self._entries(Y, lam)
        w, status = self._along(_solve_path, Y, lam)
        return implicit(_envelope, (self, Y, lam, w), _objective((self, Y, lam), w)), status

    def slope(self, Y: Array, lam: Float[Array, "*b t"], w: Inexact[Array, "*b t d"]) -> Array:
        """dw/dλ at the solution `w`. With no penalty, one more run serves the whole path."""
        if self.penalty is not None:
            return -self.solve(self._capped(lam), self.metric(w))
        value = self._along(_slope_path, Y, lam)
        return known(
            lambda args: -args[0].solve(args[0]._resolved(args[1])[0], args[2]), (self, lam, w), value
        )

    def _entries(self, Y: Array, lam: Array) -> Array:
        """λ for each target: finite, and NaN if bad."""
        lam, huge = poison(lam, ~(lam >= 0)), self.system.usable(jnp.full((), jnp.inf, lam.dtype))
        return jnp.broadcast_to(jnp.where(lam > huge, huge, lam), (*lam.shape[:-1], len(Y)))

    def _along(self, function: Callable[[Any, Array], Any], Y: Array, lam: Float[Array, "*b t"]) -> Any:
        flat = self.system.usable(frozen(lam)).reshape(math.prod(lam.shape[:-1]), len(Y))
        out = function(frozen((self.system, Y)), frozen(flat))
        return jax.tree.map(lambda x: x.reshape(lam.shape + x.shape[2:]), out)

    def _resolved(self, lam: Array) -> tuple[Array, Array]:
        """λ, or 0 where it is as good as 0 beside a null space; and where that is."""
        singular = frozen(self.system).singular(frozen(lam))
        return lam - frozen(jnp.where(singular, lam, 0)), singular

    def differentiable(self, Y: Array, lam: Float[Array, "*b t"], w: Inexact[Array, "*b t d"]) -> Array:
        """`w`, differentiated as the solution at λ."""
        return implicit(_tangent, (self, Y, lam), frozen(w))

    def solution(self, Y: Inexact[Array, "t n"], w: Inexact[Array, "*path t d"]) -> Solution:
        intercept = jnp.zeros(w.shape[:-1], w.dtype)
        if len(self.free):
            mean = self.X.adjoint(self.free.weights)
            intercept = self.free.fit(Y)[:, 0] - jnp.sum(jnp.conj(mean) * w, -1)
        return Solution(w, intercept, safe_sqrt(self.squared_norm(w)))


_solve_path = along_path(lambda data, lam: data[0].solve(data[1], lam))
_slope_path = along_path(lambda data, lam: data[0].slope(data[1], lam))


def _objective(params: tuple[Equations, Array, Array], w: Array) -> Array:
    equations, Y, lam = params
    # With a penalty, ‖Lw‖ stops falling at the level of rounding, and λ‖Lw‖² would grow again.
    lam = jnp.where(equations._capped(lam) < lam, 0, lam)
    return equations.misfit(Y, w) + lam * equations.squared_norm(w)


def _envelope(params: tuple[Equations, Array, Array, Array], dparams: tuple, value: Array) -> Array:
    if not moves(dparams[:3]):
        return jnp.zeros_like(value)
    w = params[0].differentiable(*params[1:])
    return directional(lambda params: _objective(params, w), params[:3], dparams[:3])


def _tangent(params: tuple[Equations, Array, Array], dparams: tuple, w: Array) -> Array:
    (equations, Y, lam), moving = params, dparams[0]
    if equations.penalty is None and not moves(dparams[:2]):
        return equations.slope(Y, lam, w) * dparams[2][..., None]

    def gap(params: tuple[Equations, Array, Array]) -> Array:
        equations, Y, lam = params
        pulled = equations._pull(Y - equations.X.apply(w))
        return pulled - equations._capped(lam)[..., None] * equations.metric(w)

    v, (resolved, singular) = directional(gap, params, dparams), equations._resolved(lam)
    if equations.penalty is not None:
        # At λ = 0 the penalty may pick one of many fits, and at λ = ∞ its null space may turn.
        turns = moves(moving.penalty) and not isinstance(equations.penalty, _Weighted)
        unknown = singular | (turns & (equations._capped(lam) < lam))
        dw = equations.solve(equations._capped(lam), v)
        return dw * jnp.where(unknown, jnp.nan, 1).astype(lam.dtype)[..., None]

    # Where λ is as good as 0, `solve` is the pseudo-inverse of G, and the null space turns as G changes.
    lam, singular = resolved, singular[..., None]
    if not moves(moving.X) and not moves(moving.free):
        return equations.solve(lam, v)
    pulled = equations.solve(lam, jnp.where(singular, w, 0))
    turn = directional(lambda equations: equations._operator(lam, pulled), equations, moving)
    dw = turn + equations.solve(lam, v - equations._operator(lam, turn))
    # That term is right to first order only, so there a second derivative in the data is NaN.
    data = sum(
        jnp.sum(x.real) for x in jax.tree.leaves((equations.X, equations.free)) if eqx.is_inexact_array(x)
    )
    trap = jnp.where(singular, jnp.nan, 0).astype(lam.dtype) * data
    return dw * with_value(trap, jnp.ones_like(trap))


def solve_matrix_free(
    problem: Problem,
    Y: Inexact[Array, "t n"],
    lam: Float[Array, "*path #t"],
    tol: Any = None,
    max_steps: int | None = None,
) -> tuple[Solution, Int[Array, "*path"]]:
    """Ridge on a cleaned problem whose X is an operator, and the status of each λ."""
    equations = Equations.of(problem, tol, max_steps)
    w, status = equations.coefficients(Y, lam)
    return equations.solution(Y, w), jnp.max(status, -1)
