"""Polynomial methods for (M + λ)x = b: conjugate gradients, minimal residuals, and Brakhage's ν-method.

The first two factor the tridiagonal matrix of a Krylov basis. A shift leaves that basis as it is, so one
run serves a whole path of λ. Everything here may be differentiated.
"""

import abc
from typing import NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._backend.linalg import abs2, inner, safe_divide, safe_sqrt
from .._backend.loops import choose, repeat
from .._base.arrays import eps, where
from .._base.status import Status, flag, worst
from .._jax.derivatives import frozen, implicit, with_value
from .cg import solve_hermitian
from .lanczos import NOISE, Recurrence, Scalar, Vector, golub_kahan_step, lanczos_step, reorthogonalize
from .loop import Stepper, Steps, iterate


class LinearMap(Protocol):
    """A pytree that multiplies by A and by its adjoint A*, with weights P on the rows."""

    @property
    def weights(self) -> Float[Array, " n"]: ...

    @property
    def size(self) -> int: ...

    def apply(self, w: Inexact[Array, "*b m"], /) -> Inexact[Array, "*b n"]: ...

    def adjoint(self, r: Inexact[Array, "*b n"], /) -> Inexact[Array, "*b m"]: ...


class Projection(Protocol):
    """A pytree that takes the unpenalized functions out of a vector."""

    def remove(self, f: Inexact[Array, "*b n"], /) -> Inexact[Array, "*b n"]: ...


class _Basis(NamedTuple):
    last: Recurrence
    scale: Float[Array, " #m"]  # The size of the data, as far as the run has seen it. Frozen.
    stored: Inexact[Array, "rows m"]  # The vectors so far, then zeros. No rows, if they are not kept.


def _unit(v: Vector, weights: Array | float) -> tuple[Vector, Scalar]:
    """v/‖v‖ and ‖v‖ in a weighted norm, without squaring anything large or small. 0 stays 0."""
    size = frozen(jnp.max(jnp.abs(v) * jnp.sqrt(weights)))
    # An entry of weight zero is not bounded by the norm, and must not overflow.
    v = safe_divide(where(jnp.abs(v) * eps(v) ** 2 > size, 0, v), size)
    length = safe_sqrt(jnp.sum(weights * abs2(v)))
    return safe_divide(v, length), size * length


class Process(eqx.Module):
    """The equations for one centred target, and the recurrence that makes them tridiagonal.

    In T + λ = LDLᴴ, pivot k is λ, plus αₖ for Lanczos or βₖ₊₁² for Golub–Kahan, plus a term `carried` over
    from the pivot before.
    """

    A: LinearMap
    y: Inexact[Array, " n"]

    @property
    @abc.abstractmethod
    def metric(self) -> Array | float:
        """The weights of the inner product in which M is Hermitian."""

    @abc.abstractmethod
    def image(self, x: Vector, y: Array | float = 0.0) -> Vector:
        """Mx, less the right-hand side of the target y."""

    @abc.abstractmethod
    def start(self) -> tuple[Recurrence, Float[Array, " #m"], Scalar, Scalar]:
        """The first vector; the scale; ‖b‖/‖y‖; and what is carried to the first pivot."""

    @abc.abstractmethod
    def step(self, basis: _Basis) -> _Basis: ...

    @abc.abstractmethod
    def entries(self, last: Recurrence) -> tuple[Scalar, Scalar]:
        """The pivot's own term, and the entry of T beside it."""

    @abc.abstractmethod
    def carried(self, last: Recurrence, pivot: Scalar, rest: Scalar) -> Scalar:
        """What a pivot adds to the next. `rest` is the pivot less its own term."""

    @abc.abstractmethod
    def converged(self, basis: _Basis, residual: Scalar, carried: Scalar) -> Bool[Array, ""]:
        """Whether rounding errors are all that is left of a residual, given relative to ‖y‖."""

    @abc.abstractmethod
    def norm(self, basis: _Basis) -> tuple[Scalar, Scalar | float]:
        """Roughly ‖M‖, and the least Rayleigh quotient of M + λ that is not a rounding error."""

    def square(self, x: Inexact[Array, "*b m"]) -> Float[Array, "*b"]:
        return jnp.sum(self.metric * abs2(x), -1)

    def orthonormal(self, v: Vector, stored: Inexact[Array, "rows m"]) -> tuple[Vector, Scalar]:
        return _unit(reorthogonalize(v, stored[None], weights=self.metric) if len(stored) else v, self.metric)


class GolubKahan(Process):
    """M = A*PA and b = A*Py, without squaring A's condition number. The iterates are CGLS's and LSMR's."""

    columnwise: bool = eqx.field(static=True)  # Whether rounding errors follow A's columns, as if dense.

    @property
    def metric(self) -> float:
        return 1.0

    def _adjoint(self, r: Array) -> Array:
        return self.A.adjoint(self.A.weights * r)

    def image(self, x: Array, y: Array | float = 0.0) -> Array:
        return self._adjoint(self.A.apply(x) - y)

    def start(self) -> tuple[Recurrence, Array, Array, Array]:
        u, beta = _unit(self.y, self.A.weights)
        image = self._adjoint(u)
        v, alpha = _unit(image, 1.0)
        return Recurrence(v, u, alpha, beta), frozen(jnp.abs(image)), alpha, alpha**2

    def step(self, basis: _Basis) -> _Basis:
        left, right = lambda u: _unit(u, self.A.weights), lambda v: self.orthonormal(v, basis.stored)
        last, image = golub_kahan_step(self.A.apply, self._adjoint, basis.last, left, right)
        return _Basis(last, jnp.maximum(basis.scale, frozen(jnp.abs(image))), basis.stored)

    def entries(self, last: Recurrence) -> tuple[Array, Array]:
        return last.beta**2, last.alpha * last.beta

    def carried(self, last: Recurrence, pivot: Array, rest: Array) -> Array:
        return last.alpha**2 * (rest / pivot)

    def converged(self, basis: _Basis, residual: Array, carried: Array) -> Array:
        # √carried is ‖A*r‖/‖r‖. It is compared with the columns that v combines, so that units do not
        # decide the rank.
        gain, tiny = jnp.sqrt(carried), eps(carried)
        columns = inner(jnp.abs(basis.last.v), basis.scale if self.columnwise else jnp.max(basis.scale))
        return (gain <= NOISE * tiny * columns) | (jnp.abs(residual) <= tiny * gain)

    def norm(self, basis: _Basis) -> tuple[Array, float]:
        return jnp.sum(basis.scale**2), 0.0


class Lanczos(Process):
    """M = KP and b = y, where A is a kernel matrix K. The coefficients are A*Px."""

    free: Projection | None

    @property
    def metric(self) -> Array:
        return self.A.weights

    def coefficients(self, x: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        return self.A.adjoint(self.metric * x)

    def image(self, x: Array, y: Array | float = 0.0) -> Array:
        return self.A.apply(self.coefficients(x)) - y

    def start(self) -> tuple[Recurrence, Array, Array, Array]:
        v, size = _unit(self.y, self.metric)
        zero = jnp.zeros_like(size)
        return Recurrence(v, jnp.zeros_like(v), zero, zero), zero[None], (size > 0).astype(size.dtype), zero

    def step(self, basis: _Basis) -> _Basis:
        def normalize(v: Array) -> tuple[Array, Array]:
            return self.orthonormal(v if self.free is None else self.free.remove(v), basis.stored)

        last = lanczos_step(self.image, basis.last, normalize, lambda a, b: inner(a, self.metric * b))
        return _Basis(last, jnp.maximum(basis.scale, frozen(jnp.abs(last.alpha) + last.beta)), basis.stored)

    def entries(self, last: Recurrence) -> tuple[Array, Array]:
        return last.alpha, last.beta

    def carried(self, last: Recurrence, pivot: Array, rest: Array) -> Array:
        return -last.beta * (last.beta / pivot)

    def converged(self, basis: _Basis, residual: Array, carried: Array) -> Array:
        return jnp.abs(residual) <= eps(residual)

    def norm(self, basis: _Basis) -> tuple[Array, Array]:
        return basis.scale[0], NOISE / 4 * eps(basis.scale) * basis.scale[0]


class _Objective(NamedTuple):
    """A linear model's F, as a sum of positive parts that cost no product (Paige and Saunders)."""

    reducible: Scalar  # By later steps.
    irreducible: Scalar
    excess: Scalar  # How much higher F is at the iterate of minimal residuals.

    def after(self, old: "_State", lam: Scalar, own: Scalar, pivot: Scalar, share: Scalar) -> "_Objective":
        part = safe_divide(self.reducible, old.carried + lam)
        excess = (1 - share) ** 2 * (self.excess + old.residual**2 / pivot)
        return _Objective(part * old.carried * (own / pivot), self.irreducible + part * lam, excess)


class _State(NamedTuple):
    """The part that depends on λ, for y scaled to norm 1."""

    x: Vector  # The iterate of conjugate gradients.
    smoothed: Vector  # That of minimal residuals.
    direction: Vector
    residual: Scalar  # The residual of x is this times the next basis vector.
    carried: Scalar
    share: Scalar  # The squared ratio of the two iterates' residuals.
    objective: _Objective
    taken: Int[Array, ""]
    running: Bool[Array, ""]


class _Elimination(Stepper):
    """T + λ is factored as LDLᴴ, a row at a step.

    The iterate with the least residual is the mean of all the conjugate-gradient iterates so far, weighted
    by 1/‖residual‖² (Schönauer and Weiss's residual smoothing). So the two methods differ by one line.
    """

    process: Process
    lam: Scalar
    minimal: bool = eqx.field(static=True)
    rows: int = eqx.field(static=True)  # How many vectors to keep for reorthogonalization.

    def start(self) -> tuple[_Basis, _State]:
        first, scale, residual, carried = self.process.start()
        x, zero, one = jnp.zeros_like(first.v), jnp.zeros_like(carried), jnp.ones_like(carried)
        own = _State(
            x, x, first.v, residual, carried, one, _Objective(one, zero, zero), jnp.int32(0), residual > 0
        )
        return _Basis(first, scale, jnp.zeros((self.rows, len(x)), x.dtype)), own

    def step(self, k: Array, state: tuple[_Basis, _State]) -> tuple[_Basis, _State]:
        basis, old = state
        if self.rows:
            basis = basis._replace(stored=basis.stored.at[k].set(basis.last.v, mode="drop"))
        basis = self.process.step(basis)
        return basis, self._eliminate(basis, old)

    def going(self, state: tuple[_Basis, _State]) -> Array:
        return state[1].running

    def _eliminate(self, basis: _Basis, old: _State) -> _State:
        process, rest = self.process, old.carried + self.lam
        own, beside = process.entries(basis.last)
        pivot = rest + own  # The curvature along the direction.
        running = old.running & (jnp.abs(pivot) > process.norm(basis)[1] * process.square(old.direction))
        pivot = where(running, pivot, 1)
        ratio = where(running, beside, 0) / pivot

        x = old.x + old.residual / pivot * old.direction
        share = old.share / (old.share + ratio**2)
        smoothed = old.smoothed + share * (x - old.smoothed) if self.minimal else old.smoothed
        residual, carried = -ratio * old.residual, process.carried(basis.last, pivot, rest)
        done = process.converged(*frozen((basis, residual, carried)))
        objective = old.objective.after(*frozen((old, self.lam, own, pivot, share)))
        direction = basis.last.v - ratio * old.direction
        new = _State(x, smoothed, direction, residual, carried, share, objective, old.taken + 1, ~done)
        return choose(running, new, old._replace(running=running))

    def keep(self, state: tuple[_Basis, _State]) -> tuple[Array, ...]:
        """The iterate, F, the steps taken, the least squared residual so far, and ‖M‖."""
        basis, own = state
        reducible, irreducible, excess = own.objective
        x = own.smoothed if self.minimal else own.x
        objective = reducible + irreducible + self.minimal * excess
        return x, objective, own.taken, own.residual**2 * own.share, self.process.norm(basis)[0]


def krylov(
    process: Process, lam: Scalar, steps: Steps, minimal: bool, stored: bool
) -> tuple[Inexact[Array, "s m"], Float[Array, " s"] | None, Int[Array, " s"]]:
    """The coefficients after each count of steps from 0, F if it comes free (frozen), and a status.

    `stored` keeps the basis, to reorthogonalize each new vector against it.
    """
    within = steps.up_to(min(process.A.size, len(process.y))) if stored else steps
    x, objective, taken, least, top = iterate(
        _Elimination(process, lam, minimal, stored * within.limit), within
    )
    past = steps.counts > taken

    # Beyond a vanishing pivot, conjugate gradients have no iterate. The least residual stays what it is,
    # but is only known if rounding errors have not blown the iterate up.
    singular = isinstance(process, Lanczos) & past & (least > eps(lam))
    blown = process.square(top[:, None] * x) * eps(lam) > least
    status = flag(singular & (blown | (not minimal)), Status.UNRESOLVED)
    size = _unit(process.y, process.A.weights)[1]
    x = _as_solution(process, lam, x * size, (past & ~singular)[:, None], jnp.max(top, initial=0))
    if isinstance(process, Lanczos):
        return process.coefficients(x), None, status
    return x, frozen(objective * size**2), status


def _as_solution(
    process: Process, lam: Scalar, x: Inexact[Array, "s m"], solved: Bool[Array, "s 1"], top: Scalar
) -> Inexact[Array, "s m"]:
    """x, differentiated as the solution of the equations where the iteration has ended in one.

    With X = I it ends after one step, but with any X nearby it goes on. So the steps taken do not have the
    whole derivative, and a Newton step, whose value is dropped, supplies the rest.
    """
    metric = frozen(jnp.asarray(process.metric, lam.dtype))
    if isinstance(process, Lanczos):  # The derivative in a weight of zero is that row's residual over λ.
        x = where(solved & (metric == 0), frozen(safe_divide(-process.image(x, process.y), lam)), x)
    root, tol = jnp.sqrt(metric), eps(lam) ** 0.75
    # With a floor on λ, M⁻¹ is taken as (M + floor)⁻¹M(M + floor)⁻¹, which leaves alone the directions in
    # which M is singular. Repeating the step removes what the floor takes from the others.
    shift = jnp.maximum(lam, tol * where(top > 0, top, 1))

    def shifted(by: Array, z: Array) -> Array:
        return root * process.image(safe_divide(z, root)) + by * z

    def solve(z: Array) -> Array:
        return solve_hermitian(lambda z: shifted(shift, z), z, tol)

    def newton(_: int, x: Array) -> Array:
        residual = where(solved, root * (process.image(x, process.y) + lam * x), 0)
        return x - where(solved, safe_divide(solve(shifted(lam, solve(residual))), root), 0)

    return with_value(lax.fori_loop(0, 3, newton, x), x)


class _Diagonal(eqx.Module):
    """A = diag(entries), with rows of weight 1. For a kernel matrix, A* is the identity."""

    entries: Float[Array, " m"]
    weights: Float[Array, " m"]
    size: int = eqx.field(static=True)
    kernel: bool = eqx.field(static=True)

    def apply(self, w: Array) -> Array:
        return self.entries * w

    def adjoint(self, r: Array) -> Array:
        return r if self.kernel else self.entries * r


def krylov_factors(
    steps: Int[Array, "*path"],
    minimal: bool,
    mu: Float[Array, " m"],
    picard: Float[Array, "m *t"],
    *,
    kernel: bool,
) -> tuple[Float[Array, "..."], Int[Array, "*path"]]:
    """The filter factors φ = μq(μ), given `Spectrum.picard(y)`, and their status."""
    gains, status = krylov_gains(steps, minimal, mu, picard.reshape(len(mu), -1).T, kernel=kernel)
    return (mu * gains).mT.reshape(status.shape + picard.shape), status


def krylov_gains(
    steps: Int[Array, "*path"], minimal: bool, mu: Float[Array, " m"], c: Float[Array, "t m"], *, kernel: bool
) -> tuple[Float[Array, "*path t m"], Int[Array, "*path"]]:
    """The polynomial q with x = q(M)b, at each eigenvalue, for targets whose coordinates have the sizes c.

    It is read off a run on the diagonal problem. The product over its roots would lose every digit.
    """
    m, mu = len(mu), jnp.maximum(mu, 0)
    A = _Diagonal(mu if kernel else jnp.sqrt(mu), jnp.ones_like(mu), m, kernel)

    def one(c: Array) -> tuple[Array, Array]:
        c = safe_divide(c, frozen(jnp.max(c)))
        c = where(c > 0, c, eps(c) ** 2 * jnp.max(c))  # A mode that y lacks has a factor too.
        process = Lanczos(A, c, None) if kernel else GolubKahan(A, c, True)
        x, _, status = krylov(process, jnp.zeros((), mu.dtype), Steps(steps.ravel(), m + 1), minimal, True)
        return safe_divide(x, A.adjoint(c)), status

    gains, status = jax.vmap(one, out_axes=1)(c)
    status = worst(jnp.max(status, 1).reshape(steps.shape), flag(steps < 0, Status.BAD_PARAMETER))
    return gains.reshape(steps.shape + c.shape), status


def _nu_recurrence(x: Array, steps: Array, nu: Array) -> Array:
    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, g, change = state
        k = count.astype(x.dtype)
        shared = (2 * k + 2 * nu - 1) / ((k + 2 * nu - 1) * (2 * k + 4 * nu - 1))
        momentum = shared * (k - 1) * (2 * k - 3) / where(count == 1, 1, 2 * k + 2 * nu - 3)
        change = momentum * change + 4 * shared * (k + nu - 1) * (1 - x * g)
        return count + 1, g + change, change

    start = jnp.ones_like(steps), jnp.zeros_like(x), jnp.zeros_like(x)
    return repeat(lambda state: state[0] <= steps, step, start)[1]


def _nu_derivative(orders: tuple[int, ...], x: Array, steps: Array, nu: Array) -> Array:
    """The recurrence, differentiated in each of the listed arguments in turn."""

    def function(orders: tuple[int, ...], *args: Array) -> Array:
        if not orders:
            return _nu_recurrence(*args)
        i = orders[0]
        along = lambda value: function(orders[1:], *args[:i], value, *args[i + 1 :])  # noqa: E731
        return jax.jvp(along, (args[i],), (jnp.ones_like(args[i]),))[1]

    def tangent(args: tuple, dargs: tuple, _: Array) -> Array:
        # A `while_loop` has no reverse mode, but this acts entry by entry, so forward mode serves both.
        parts = [_nu_derivative((*orders, i), *args) * dargs[i] for i in (0, 2) if dargs[i] is not None]
        return sum(parts[1:], parts[0])

    return implicit(tangent, (x, steps, nu), function(orders, *frozen((x, steps, nu))))


def nu_gain(x: Float[Array, " m"], steps: Int[Array, ""], nu: Float[Array, ""]) -> Float[Array, " m"]:
    """Iterate number `steps` of the ν-method on the equations x·g = 1, for x in [0, 1]."""
    return _nu_derivative((), x, steps, nu)
