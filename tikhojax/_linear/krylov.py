"""Conjugate gradients and minimal residuals on a Krylov basis, and their filter factors."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._base.arrays import eps
from .._base.batching import anywhere
from .._base.derivatives import frozen, with_value
from .._base.loop import Stepper, Steps, choose, iterate
from .._base.status import Status, flag, worst
from .._model.design import Dense, Design, Free, KernelDesign
from .._numerics.lanczos import Basis, Bidiagonal, Process, Tridiagonal
from .._numerics.linalg import abs2, safe_divide
from ..filters import Filter, _Krylov


class _Objective(NamedTuple):
    """A linear model's F, as a sum of positive parts that cost no product (Paige and Saunders's)."""

    pending: Float[Array, ""]  # What later steps can still reduce.
    settled: Float[Array, ""]  # What they cannot.
    lag: Float[Array, ""]  # How much higher F is at the iterate of minimal residuals.

    def after(self, old: "_State", lam: Array, diagonal: Array, pivot: Array, share: Array) -> "_Objective":
        part = safe_divide(self.pending, old.handed + lam)
        lag = (1 - share) ** 2 * (self.lag + old.residual**2 / pivot)
        return _Objective(part * old.handed * (diagonal / pivot), self.settled + part * lam, lag)


class _State(NamedTuple):
    """The part that depends on λ, for y scaled to norm 1."""

    x: Inexact[Array, " m"]  # The iterate of conjugate gradients.
    smooth: Inexact[Array, " m"]  # That of minimal residuals.
    direction: Inexact[Array, " m"]
    residual: Float[Array, ""]  # The residual of x is this times the next basis vector.
    handed: Float[Array, ""]
    share: Float[Array, ""]  # The squared ratio of the two iterates' residuals.
    objective: _Objective
    taken: Int[Array, ""]
    running: Bool[Array, ""]


class _Kept(NamedTuple):
    x: Inexact[Array, "*s m"]
    objective: Float[Array, "*s"]
    taken: Int[Array, "*s"]
    left: Float[Array, "*s"]  # The least squared residual so far.
    top: Float[Array, "*s"]


class _Elimination(Stepper):
    """The tridiagonal matrix plus λ is factored as LDLᴴ, a row at a step.

    The iterate with the least residual is the mean of all the conjugate-gradient iterates so far, weighted
    by 1/‖residual‖². So the two methods differ by one line.
    """

    process: Process
    lam: Float[Array, ""]
    minimal: bool = eqx.field(static=True)

    def start(self) -> tuple[Basis, _State]:
        basis, _, residual, handed = self.process.start()
        x, zero, one = jnp.zeros_like(basis.v), jnp.zeros_like(handed), jnp.ones_like(handed)
        objective = _Objective(one, zero, zero)
        return basis, _State(x, x, basis.v, residual, handed, one, objective, jnp.int32(0), residual > 0)

    def step(self, k: Array, state: tuple[Basis, _State]) -> tuple[Basis, _State]:
        def advance() -> tuple[Basis, _State]:
            basis = self.process.step(k, state[0])
            return basis, self._eliminate(basis, state[1])

        return lax.cond(anywhere(state[1].running), advance, lambda: state)

    def _eliminate(self, basis: Basis, old: _State) -> _State:
        process, rest = self.process, old.handed + self.lam
        pivot = rest + basis.diagonal  # The curvature along the direction.
        running = old.running & (jnp.abs(pivot) > process.floor(basis) * self.square(old.direction))
        pivot = jnp.where(running, pivot, 1)
        ratio = jnp.where(running, basis.coupling, 0) / pivot

        x = old.x + old.residual / pivot * old.direction
        share = old.share / (old.share + ratio**2)
        smooth = old.smooth + share * (x - old.smooth) if self.minimal else old.smooth
        residual, handed = -ratio * old.residual, process.hand_on(basis, pivot, rest)
        done = process.converged(*frozen((basis, residual, handed)))
        objective = old.objective.after(*frozen((old, self.lam, basis.diagonal, pivot, share)))
        direction = basis.v - ratio * old.direction
        new = _State(x, smooth, direction, residual, handed, share, objective, old.taken + 1, ~done)
        return choose(running, new, old._replace(running=running))

    def square(self, x: Array) -> Array:
        return jnp.sum(self.process.metric * abs2(x), -1)

    def keep(self, state: tuple[Basis, _State]) -> _Kept:
        basis, own = state
        x = own.smooth if self.minimal else own.x
        pending, settled, lag = own.objective
        objective = pending + settled + self.minimal * lag
        return _Kept(x, objective, own.taken, own.residual**2 * own.share, self.process.top(basis))


def krylov(
    space: Design, y: Inexact[Array, " n"], lam: Float[Array, ""], steps: Steps, minimal: bool, stored: bool
) -> tuple[Inexact[Array, "s m"], Float[Array, " s"] | None, Int[Array, " s"]]:
    """The coefficients after each count of steps from 0, F if it comes free (frozen), and a status.

    The space and y are centred. `stored` keeps the basis, to orthogonalize each new vector against it.
    """
    within = steps.up_to(min(space.size, len(y))) if stored else steps
    process = (Tridiagonal if isinstance(space, KernelDesign) else Bidiagonal)(
        space, y, stored * within.limit
    )
    stepper = _Elimination(process, lam, minimal)
    kept = iterate(stepper, within)
    past = steps.counts > kept.taken

    # Beyond a vanishing pivot, conjugate gradients have no iterate. The least residual stays what it is,
    # but is only known if rounding errors have not blown the iterate up.
    singular = isinstance(process, Tridiagonal) & past & (kept.left > eps(lam))
    blown = stepper.square(kept.top[:, None] * kept.x) * eps(lam) > kept.left
    status = flag(singular & (blown | (not minimal)), Status.UNRESOLVED)
    size = process.start()[1]
    x = kept.x * size
    x = _as_solution(process, lam, x, (past & ~singular)[:, None], jnp.max(kept.top, initial=0))
    objective = frozen(kept.objective * size**2) if isinstance(process, Bidiagonal) else None
    return process.coefficients(x), objective, status


def _as_solution(process: Process, lam: Array, x: Array, solved: Bool[Array, "s 1"], top: Array) -> Array:
    """x, differentiated as the solution of the equations where the iteration has ended in one.

    With X = I it ends after one step, but with any X nearby it goes on. So the steps taken do not have the
    whole derivative, and a Newton step, whose value is dropped, supplies the rest.
    """
    metric = frozen(jnp.asarray(process.metric, lam.dtype))
    if isinstance(process, Tridiagonal):  # The derivative in a weight of zero is that row's residual over λ.
        idle = solved & (metric == 0)
        x = jnp.where(idle, frozen(safe_divide(-process.image(x, process.y), lam)), x)
    root = jnp.sqrt(metric)
    # With a floor on λ, M⁻¹ is taken as (M + floor)⁻¹M(M + floor)⁻¹, which leaves alone the directions in
    # which M is singular. Repeating the step removes what the floor takes from the others.
    shift = jnp.maximum(lam, eps(lam) ** 0.75 * jnp.where(top > 0, top, 1))

    def shifted(by: Array, z: Array) -> Array:
        return root * process.image(safe_divide(z, root)) + by * z

    def solve(z: Array) -> Array:
        return cg(functools.partial(shifted, shift), z, tol=eps(lam) ** 0.75)[0]

    def newton(x: Array, solved: Array) -> Array:
        def step(_: int, x: Array) -> Array:
            excess = jnp.where(solved, root * (process.image(x, process.y) + lam * x), 0)
            return x - jnp.where(solved, safe_divide(solve(shifted(lam, solve(excess))), root), 0)

        return lax.fori_loop(0, 3, step, x)

    return with_value(jax.vmap(newton)(x, solved), x)


def krylov_factors(
    filter: Filter, mu: Float[Array, " m"], picard: Float[Array, "m *t"], *, kernel: bool
) -> tuple[Float[Array, "..."], Int[Array, "*path"]]:
    """φ = μq(μ) for a filter that depends on y, given `Spectrum.picard(y)`."""
    assert isinstance(filter, _Krylov)
    gains, status = krylov_gains(filter, mu, picard.reshape(len(mu), -1).T, kernel=kernel)
    return (mu * gains).mT.reshape(status.shape + picard.shape), status


def krylov_gains(
    filter: _Krylov, mu: Float[Array, " m"], c: Float[Array, "t m"], *, kernel: bool
) -> tuple[Float[Array, "*path t m"], Int[Array, "*path"]]:
    """The polynomial q with x = q(M)b, at each eigenvalue, for targets whose coordinates have the sizes c.

    It is read off a run on the diagonal problem. The product over its roots would lose every digit.
    """
    steps, m, mu = filter.steps, len(mu), jnp.maximum(mu, 0)
    free = Free(jnp.zeros((0, m), mu.dtype), jnp.zeros((0, 2), mu.dtype), jnp.ones_like(mu))
    gain = jnp.ones_like(mu) if kernel else jnp.sqrt(mu)
    space = KernelDesign(free, jnp.diag(mu), False) if kernel else Dense(free, jnp.diag(gain), None)

    def one(c: Array) -> tuple[Array, Array]:
        c = safe_divide(c, frozen(jnp.max(c)))
        c = jnp.where(c > 0, c, eps(c) ** 2 * jnp.max(c))  # A mode that y lacks has a factor too.
        x, _, status = krylov(
            space, c, jnp.zeros((), mu.dtype), Steps(steps.ravel(), m + 1), filter._minimal, True
        )
        return safe_divide(x, gain * c), status

    gains, status = jax.vmap(one, out_axes=1)(c)
    status = worst(jnp.max(status, 1).reshape(steps.shape), flag(~filter._is_valid(), Status.BAD_PARAMETER))
    return gains.reshape(steps.shape + c.shape), status
