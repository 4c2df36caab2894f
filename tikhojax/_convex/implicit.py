"""Derivatives of a minimum, from the conditions that it meets.

The rows on a kink and the coefficients at a bound are the *active set*: a small change of the problem leaves
them there, and moves their multipliers instead.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._backend.linalg import safe_divide
from .._base.arrays import eps, where
from .._jax.batching import anywhere
from ..losses._loss import Curvature
from .hessian import Hessian, Number, Values, Vector, largest
from .objective import Objective, PrimalDual

_REFINEMENTS = 40


class Unknowns(NamedTuple):
    """x, with the multipliers of the active rows (times their weights) and of the active bounds."""

    x: Vector
    rows: Values | None
    bounds: Vector | None


class Linearized(eqx.Module):
    """The symmetric Jacobian of the Karush–Kuhn–Tucker conditions. Frozen."""

    smooth: Hessian  # Without the active constraints,
    stiff: Hessian  # and with each replaced by a steep quadratic penalty.
    sigma: Number
    rows: Bool[Array, "e c n"] | None
    bounds: Bool[Array, "e c m"] | None

    @staticmethod
    def at(objective: Objective, point: PrimalDual) -> "Linearized":
        frame, lam, one = objective.frame, objective.lam, jnp.ones_like(objective.lam)
        stiffness = eps(lam) ** -0.7
        sigma = where(lam > 0, stiffness * 2 * lam / frame.top, 1)
        curvature = objective.curvature(point.f, point.slope, sigma if objective.kinked else None)
        level, typical = curvature.mean(frame.weights), sigma if objective.kinked else one
        stiff = smooth = objective.hessian(curvature, level, typical, 0 * one, None)
        rows = bounds = None
        if objective.kinked:
            rows = objective.on_ramp(point.slope)
            smooth = dataclasses.replace(smooth, curvature=Curvature(0 * one), damping=0 * one)
        if point.bound_slope is not None:
            bounds = point.bound_slope != 0
            penalties = stiffness * where(stiff.diagonal > 0, stiff.diagonal, 1) * bounds
            stiff = dataclasses.replace(stiff, extra=penalties)
        return Linearized(smooth, stiff, sigma, rows, bounds)

    def solve(self, v: Unknowns) -> Unknowns:
        """The solution, or NaN where it cannot be found."""
        if self.rows is None and self.bounds is None:
            return self._penalized_solve(v)

        # A penalty leaves its constraint slightly violated. Each refinement removes most of that.
        def refine(state: tuple[Unknowns, Number, Array]) -> tuple[Unknowns, Number, Array]:
            step = self._penalized_solve(jax.tree.map(jnp.subtract, v, self._times(state[0])))
            z = jax.tree.map(jnp.add, state[0], step)
            change = largest(units * step.x) / jnp.maximum(largest(units * z.x), floor)
            return z, where(state[2] == 0, jnp.inf, change), state[2] + 1

        units, tiny = jnp.sqrt(self.smooth.frame.gram), eps(v.x)
        floor = largest(units * safe_divide(v.x, self.smooth.diagonal)) * tiny**0.25
        z, change, _ = lax.while_loop(
            lambda state: anywhere(state[1] > 4 * tiny**0.75) & (state[2] < _REFINEMENTS),
            refine,
            (jax.tree.map(jnp.zeros_like, v), jnp.full_like(self.sigma, jnp.inf), jnp.zeros((), int)),
        )
        return jax.tree.map(lambda part: where(change > tiny**0.35, jnp.nan, part), z)

    def _times(self, z: Unknowns) -> Unknowns:
        frame, f = self.smooth.frame, self.smooth.frame.apply(z.x)
        forces, first = frame.weights * self.smooth.curvature.times(f), self.smooth.penalize(z.x)
        rows = bounds = None
        if self.rows is not None and z.rows is not None:
            forces, rows = forces + self.rows * z.rows, where(self.rows, f, z.rows)
        if self.bounds is not None and z.bounds is not None:
            first, bounds = first + self.bounds * z.bounds, where(self.bounds, z.x, z.bounds)
        return Unknowns(first + frame.adjoint(forces), rows, bounds)

    def _penalized_solve(self, v: Unknowns) -> Unknowns:
        frame, extra, rhs = self.stiff.frame, self.stiff.extra, v.x
        weight = self.sigma * frame.weights
        if self.rows is not None and v.rows is not None:
            rhs += frame.adjoint(weight * self.rows * v.rows)
        if extra is not None and v.bounds is not None:
            rhs += extra * v.bounds
        active = self.rows is not None or self.bounds is not None
        x, solved = self.stiff.solve(rhs, eps(rhs) ** 0.75, largest(rhs) != 0, stiff=active)
        rows = bounds = None
        if self.rows is not None and v.rows is not None:
            rows = where(self.rows, weight * (frame.apply(x) - v.rows), v.rows)
        if self.bounds is not None and extra is not None and v.bounds is not None:
            bounds = where(self.bounds, extra * (x - v.bounds), v.bounds)
        return Unknowns(where(solved & jnp.isfinite(largest(rhs)), x, jnp.nan), rows, bounds)
