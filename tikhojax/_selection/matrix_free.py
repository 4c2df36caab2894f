"""The criteria that read the fit to all rows, from products with X alone."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int

from .._base.arrays import eps
from .._base.batching import in_chunks
from .._base.status import Status, flag, worst
from .._linear.diagnostics import View
from .._linear.matrix_free import Equations
from .._numerics.linalg import inner, safe_divide
from ..criteria import GCV, UPRE, Discrepancy, LCurve, _Probe
from .scorer import Scorer

_EXACT = 128  # Up to this many rows, every row is probed by itself, and the trace is exact.


class MatrixFree(Scorer):
    """One Krylov run for each target and each probe serves the whole grid."""

    criteria: ClassVar[tuple[type, ...]] = (GCV, UPRE, Discrepancy, LCurve)

    @property
    def analytic(self) -> bool:
        return not isinstance(self.criterion, LCurve)

    def statistics(self, parameter: Array) -> tuple[Float[Array, "l t"], Int[Array, "l t"]]:
        equations, Y = Equations.of(self.problem), self.problem.beyond_prior(self.Y)
        read = self._corner if isinstance(self.criterion, LCurve) else self._misfit
        items = Y, jnp.broadcast_to(parameter, (len(parameter), len(Y))).T
        value, status = (x.T for x in self._in_chunks(lambda some: read(equations, *some), items, parameter))
        if isinstance(self.criterion, LCurve):
            return value, status

        n, room = self.problem.count.astype(value.dtype), jnp.ones_like(parameter)
        if self.criterion._reads_dof:
            spare, trouble = (x.reshape(parameter.shape) for x in self._spare(equations, parameter.ravel()))
            room, status = spare / n, worst(status, trouble)
        if isinstance(self.criterion, GCV):  # Where the fit interpolates, this is 0/0.
            status = worst(status, flag(room < eps(room) ** 0.4, Status.UNRESOLVED))
        unknown: Any = None
        view = View(
            unknown, unknown, n * (1 - room), unknown, unknown, unknown, misfit=value, gcv=value / room**2
        )
        return self.criterion._statistic(_Probe(lambda _: view, self.filter, unknown, n, unknown)), status

    def _in_chunks(self, function: Any, items: Any, parameter: Array) -> Any:
        """Whole paths, for as many right-hand sides at once as memory allows."""
        return in_chunks(function, items, max(self.pairs(max(self.problem.X.shape)) // len(parameter), 1))

    def pairs(self, rows: int) -> int:
        return self.batch_size or 2**22 // rows

    def _misfit(self, equations: Equations, Y: Inexact[Array, "t n"], lam: Float[Array, "t l"]) -> tuple:
        w, status = equations.coefficients(Y, lam.T)
        return equations.misfit(Y, w).T, status.T

    def _corner(self, equations: Equations, Y: Inexact[Array, "t n"], lam: Float[Array, "t l"]) -> tuple:
        """Minus the L-curve's curvature. Since dρ = −λ dη for misfit ρ and squared norm η, η′ is enough."""
        (w, status), finite = equations.coefficients(Y, lam.T), jnp.where(jnp.isinf(lam), 0, lam).T
        misfit, size = equations.misfit(Y, w), equations.squared_norm(w)
        a = safe_divide(finite * size, misfit)
        pace = -safe_divide(finite * inner(equations.metric(w), equations.slope(Y, finite, w)), size)
        curvature = safe_divide(a * (1 - 2 * pace * (1 + a)), pace * (1 + a**2) ** 1.5)
        # A residual that has sunk into rounding errors stops falling, which would look like a corner.
        sunk = (finite > 0) & (misfit < eps(a) ** 1.2 * inner(Y, equations.free.weights * Y))
        return -curvature.T, worst(status, flag(sunk, Status.UNRESOLVED)).T

    def _spare(self, equations: Equations, lam: Float[Array, " l"]) -> tuple[Array, Array]:
        """n − dof = tr(I − H), by Hutchinson's estimate.

        For targets z/√p, the least value of the objective is zᵀ(I − H)z. As a minimum it is insensitive to
        the error of the solution, so these runs can be shorter.
        """
        p, system = equations.free.weights, equations.system
        n, live = len(p), p > 0
        count, key = getattr(self.criterion, "probes", None), getattr(self.criterion, "key", None)
        count = count or (n if n <= _EXACT else min(max(2**15 // n, 4), 32))
        if count >= n:
            Z = jnp.eye(n, dtype=p.dtype)
        else:  # A row's signs do not depend on the rows of weight zero before it.
            signs = jax.random.rademacher(jax.random.key(0) if key is None else key, (n, count), jnp.int8)
            Z = signs[jnp.cumsum(live) - 1].T.astype(p.dtype) / count**0.5
        if count < n:  # With a penalty, `tol` already has a margin of 100.
            tol = eps(p) ** (3 / 8 if system.penalty is None else 1 / 4)
            equations = dataclasses.replace(equations, system=dataclasses.replace(system, tol=tol))

        def some(Z: Array) -> tuple[Array, Array]:
            targets = (Z * live / jnp.sqrt(jnp.where(live, p, 1))).astype(self.problem.X.dtype)
            value, status = equations.least(targets, lam[:, None])
            return value.T, status.T

        value, status = self._in_chunks(some, Z, lam)
        return jnp.sum(value, 0), jnp.max(status, 0)
