"""Derivatives of a minimum, from the conditions that it meets.

The rows on a kink and the coefficients at a bound are *pinned*: a small change of the problem leaves them
there, and moves their multipliers instead.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._base.arrays import eps
from .._base.batching import anywhere
from .._numerics.linalg import safe_divide
from .hessian import Curvature, Hessian, Number, Values, Vector, largest
from .objective import Objective, Point

_REFINEMENTS = 40


class Unknowns(NamedTuple):
    """x, with the multipliers of the pinned rows (times their weights) and of the pinned coefficients."""

    x: Vector
    rows: Values | None
    bounds: Vector | None


class Linearized(eqx.Module):
    """The symmetric Jacobian of the conditions. Frozen."""

    smooth: Hessian  # Without the pins,
    stiff: Hessian  # and with each replaced by a stiff spring.
    sigma: Number
    rows: Bool[Array, "e c n"] | None
    bounds: Bool[Array, "e c m"] | None

    @staticmethod
    def at(objective: Objective, point: Point) -> "Linearized":
        frame, lam, one = objective.frame, objective.lam, jnp.ones_like(objective.lam)
        stiffness = eps(lam) ** -0.7
        sigma = jnp.where(lam > 0, stiffness * 2 * lam / frame.top, 1)
        curvature = objective.curvature(point.f, point.slope, sigma if objective.kinked else None)
        stiff = smooth = objective.hessian(curvature, sigma if objective.kinked else one, 0.0, None)
        rows = bounds = None
        if objective.kinked:
            rows = objective.on_ramp(point.slope)
            smooth = dataclasses.replace(smooth, curvature=Curvature(), damping=0 * one)
        if point.push is not None:
            bounds = point.push != 0
            springs = stiffness * jnp.where(stiff.diagonal > 0, stiff.diagonal, 1) * bounds
            stiff = dataclasses.replace(stiff, extra=springs)
        return Linearized(smooth, stiff, sigma, rows, bounds)

    def solve(self, v: Unknowns) -> Unknowns:
        """The solution, or NaN where it cannot be found."""
        if self.rows is None and self.bounds is None:
            return self._with_springs(v)

        # The springs give a little. Each refinement takes back all but a small part of that.
        def refine(state: tuple[Unknowns, Number, Array]) -> tuple[Unknowns, Number, Array]:
            step = self._with_springs(jax.tree.map(jnp.subtract, v, self._times(state[0])))
            z = jax.tree.map(jnp.add, state[0], step)
            change = largest(units * step.x) / jnp.maximum(largest(units * z.x), floor)
            return z, jnp.where(state[2] == 0, jnp.inf, change), state[2] + 1

        units, tiny = jnp.sqrt(self.smooth.frame.gram), eps(v.x)
        floor = largest(units * safe_divide(v.x, self.smooth.diagonal)) * tiny**0.25
        z, change, _ = lax.while_loop(
            lambda state: anywhere(state[1] > 4 * tiny**0.75) & (state[2] < _REFINEMENTS),
            refine,
            (jax.tree.map(jnp.zeros_like, v), jnp.full_like(self.sigma, jnp.inf), jnp.zeros((), int)),
        )
        return jax.tree.map(lambda part: jnp.where(change > tiny**0.35, jnp.nan, part), z)

    def _times(self, z: Unknowns) -> Unknowns:
        frame, f = self.smooth.frame, self.smooth.frame.apply(z.x)
        forces, first = frame.weights * self.smooth.curvature.times(f), self.smooth.beside_rows(z.x)
        rows = bounds = None
        if self.rows is not None and z.rows is not None:
            forces, rows = forces + self.rows * z.rows, jnp.where(self.rows, f, z.rows)
        if self.bounds is not None and z.bounds is not None:
            first, bounds = first + self.bounds * z.bounds, jnp.where(self.bounds, z.x, z.bounds)
        return Unknowns(first + frame.adjoint(forces), rows, bounds)

    def _with_springs(self, v: Unknowns) -> Unknowns:
        frame, extra, load = self.stiff.frame, self.stiff.extra, v.x
        spring = self.sigma * frame.weights
        if self.rows is not None and v.rows is not None:
            load += frame.adjoint(spring * self.rows * v.rows)
        if extra is not None and v.bounds is not None:
            load += extra * v.bounds
        pinned = self.rows is not None or self.bounds is not None
        x, solved = self.stiff.solve(load, eps(load) ** 0.75, largest(load) != 0, rough=pinned)
        rows = bounds = None
        if self.rows is not None and v.rows is not None:
            rows = jnp.where(self.rows, spring * (frame.apply(x) - v.rows), v.rows)
        if self.bounds is not None and extra is not None and v.bounds is not None:
            bounds = jnp.where(self.bounds, extra * (x - v.bounds), v.bounds)
        return Unknowns(jnp.where(solved & jnp.isfinite(largest(load)), x, jnp.nan), rows, bounds)
