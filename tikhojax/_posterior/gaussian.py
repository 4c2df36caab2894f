"""The posterior of a ridge fit, from as little as will do: a Fit carries it around."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from .._backend import linalg
from .._backend.linalg import adjoint, inner, matmul, safe_sqrt, times
from .._banded.posterior import FromBands
from .._base.arrays import eps, is_mapped
from .._dense import routes
from .._dense.dual import Dual, for_each
from .._dense.factor import ACTIVE, FREE, INVERTED, NULL, UNEXPLORED, Joined, Spectral
from .._jax.batching import anywhere
from .._jax.derivatives import frozen, known, linear_solve, with_value
from .._jax.jit import compiled
from .._model.data import Data
from .._model.model import Model
from .._model.predictor import Predictor
from .._model.uncertainty import Covariance, Pairs, Posterior, centred_rows
from .._numerics.loop import choose
from .._numerics.rational import CAPACITY
from .._plan.plan import Need, make_plan
from .._plan.problem import Problem
from .._solvers.spectrum import _decompose, _read
from .._transform.transform import FromTransform, Transformed
from ..filters import _tikhonov
from ..penalties import Penalty

_KEPT = 0.1  # A kernel fit keeps a factor of up to this share of the dense limit.


def posterior(
    problem: Problem, lam: Array | None, *, keep: bool = True, huge: Array | None = None
) -> Posterior:
    """The posterior of a factored problem. Its structure does not depend on the route that was taken.

    `lam` is given if it is the only λ. A kernel's factor is then worth a `keep`, unless it is quick to make
    or very large. `huge` has stood for λ = ∞, if the factor's own choice has not.
    """
    data, system, factor = problem.data, problem.system, problem.factor
    inputs = data.replace(y=None, offset=None, given_offset=None, unit=None)
    model = problem.model.replace(prior_mean=None)
    if problem.plan.has_bands:
        return FromBands(inputs, model)
    spare = jnp.asarray(system.count - system.free_count(factor), data.dtype)
    if problem.plan.system is Transformed:
        return FromTransform(data.X, system.penalty, spare, system.intercept)
    if system.dual:
        at_infinity: Any = factor.finite(jnp.array(jnp.inf, data.dtype)) if huge is None else huge
        found = FromData(inputs, model, data.total_weight, spare, at_infinity)
        fits = len(data) ** 2 * factor.basis.dtype.itemsize <= _KEPT * problem.plan.gigabytes * 1e9
        if lam is None or not (keep and type(system) is Dual and len(data) > INVERTED and fits):
            return found
        kept = Kept.of(problem, lam)
        if routes.dual_shifts in problem.plan.shortcuts and type(factor) is Spectral:  # It may be partial.
            fresh = lambda: Kept.of(frozen(found)._factored(kept.lam), lam)  # noqa: E731
            kept = lax.cond(anywhere(factor.kind[-1] == UNEXPLORED), fresh, lambda: kept)
        return dataclasses.replace(found, kept=kept)
    factor, design = factor if lam is None else factor.joined(), system.design
    basis = factor.basis
    if problem.sums is not None:  # See `_whole`.
        basis = jnp.where(factor.kind[-1] == UNEXPLORED, problem.sums.G, basis)
    # One d × d array serves twice: its value is the frozen basis, and its derivative is the Gram matrix's.
    basis = known(lambda design: design.gram(), design, basis)
    factor = factor.replace(basis=basis, moments=None, left=None, streamed=None)
    mean = jnp.stack([design.centre, -design.at(design.centre)])
    return FromFactor(factor, mean, system.penalty, data.total_weight, spare, system.intercept)


class FromFactor(Posterior):
    """Cov(f(x), f(z)) = (noise²/Σs)·(xᵀ(G + λΩ)⁻¹z + 1), the 1 for an intercept."""

    factor: Spectral
    mean: Inexact[Array, "2 d"]  # In two parts.
    penalty: Penalty | None
    total: Float[Array, ""]  # Σs.
    spare: Float[Array, ""]  # The rows, less the unpenalized dimensions that the factor has counted.
    intercept: bool = eqx.field(static=True)

    def _whole(self) -> "FromFactor":
        """A factor that has `UNEXPLORED` modes holds the Gram matrix in place of its basis."""
        given, mean = frozen((self.factor, self.mean[0]))
        if len(given.mu) <= CAPACITY:
            return self
        partial = given.kind[-1] == UNEXPLORED

        def completed() -> Spectral:
            whole = Spectral.of(given.basis, eps(mean) * inner(mean, mean), 0, cut=False)
            return choose(partial, whole.joined() if isinstance(given, Joined) else whole, given)

        factor = lax.cond(anywhere(partial), completed, lambda: given)
        factor = factor.replace(basis=with_value(self.factor.basis, factor.basis))
        return dataclasses.replace(self, factor=factor)

    @property
    def _spare(self) -> Float[Array, ""]:
        factor = self.factor
        if self.penalty is None or not isinstance(factor, Joined):  # A Cholesky factor counts no free mode.
            return self.spare
        return self.spare - factor.triangular * self.penalty._free_count(len(factor.mu), factor.basis.dtype)

    def _metric(self, v: Inexact[Array, "*b d"]) -> Inexact[Array, "*b d"]:
        return v if self.penalty is None else self.penalty._times(v)

    @property
    def _change(self) -> Inexact[Array, "d d"]:
        """Zero, with the derivative of G."""
        return self.factor.basis - frozen(self.factor.basis)

    def noise(self, lam: Array) -> Array:
        return safe_sqrt(self.total / self._spare)

    def covariance(self, predictor: Predictor, lam: Array, pairs: Pairs, estimated: bool) -> Covariance:
        self = self._whole()
        factor, divisor = frozen(self.factor), self._spare if estimated else self.total
        lam = factor.finite(lam)

        def at(X: Array, _: Array | None) -> Array:
            x, size = centred_rows(predictor, X, self.mean)
            z = factor.denoised(frozen(x), size)
            spread = pairs.weighted(z, factor.resolvent(frozen(lam)[:, None]))
            spread = known(functools.partial(_spread, pairs), (self, lam, x), spread)
            # With no prior at all, nothing is known along a direction that the data do not see.
            unseen = pairs.inner(z, (factor.kind == NULL) * z).real
            endless = pairs.spread(lam == 0) & (unseen != 0)
            return (jnp.where(endless, jnp.copysign(jnp.inf, unseen), spread) + self.intercept) / divisor

        return at

    def dof(self, lam: Array) -> Array:
        """tr (G + λΩ)⁻¹G, in the basis W in which that inverse is diagonal."""
        self = self._whole()
        factor, d = frozen(self.factor), len(self.factor.mu)
        lam, triangular = factor.finite(lam), getattr(factor, "triangular", False)
        W = factor.synthesize(jnp.eye(d, dtype=factor.basis.dtype)).T
        Omega, change = matmul(adjoint(W), self._metric(W.T).T), matmul(adjoint(W), matmul(self._change, W))
        mu = jnp.where(factor.kind == FREE, 1, (factor.kind == ACTIVE) * factor.mu)

        def one(lam: Array) -> Array:
            gains, shrunk = factor.resolvent(frozen(lam)), frozen(lam * Omega)
            G = jnp.where(triangular, jnp.eye(d, dtype=W.dtype) - shrunk, jnp.diag(mu)) + change
            live = jnp.sum(linalg.inverse(G + lam * Omega, jnp.diag(gains).astype(G.dtype)) * G.T).real
            shares = jnp.where(triangular, 1 - frozen(lam * inner(W.T, self._metric(W.T))), gains * mu)
            return with_value(live, jnp.sum(shares))

        return self.intercept + for_each(one, lam, d * d)


def _spread(pairs: Pairs, args: tuple[FromFactor, Array, Array]) -> Inexact[Array, "l ..."]:
    posterior, lam, x = args
    factor = frozen(posterior.factor)

    def one(lam: Array) -> Array:
        def matvec(v: Array) -> Array:
            """Its value is never read."""
            return times(posterior._change, v) + lam * posterior._metric(v)

        return pairs.inner(x, linear_solve(matvec, x, lambda v: factor.solve(frozen(lam), v)))

    return for_each(one, lam, x.size)


class Transposed(Joined):
    """A large factor whose `basis` is transposed, as LAPACK reads it. It serves `solve` alone.

    To transpose it at each call would cost several solves.
    """

    def _either(self, v: Array, *, adjoint: bool) -> Array:
        return lax.cond(
            self.triangular,
            lambda: linalg.solve_lower(self.basis.T, v, adjoint=adjoint),
            lambda: matmul(v, self.basis) if adjoint else times(jnp.conj(self.basis), v),
        )


class Kept(eqx.Module):
    """All of a kernel's n × n work for one λ. Frozen."""

    lam: Float[Array, ""]
    factor: Transposed
    KN: Inexact[Array, "n k"]

    @staticmethod
    def of(problem: Problem, lam: Array) -> "Kept":
        factor = Transposed(**vars(problem.factor.joined()) | {"basis": problem.factor.basis.T})
        return Kept(frozen(lam).reshape(()), factor, frozen(problem.system).KN)


class FromData(Posterior):
    """Cov(f(x), f(z)) = (noise²/λΣs)·(k(x, z) − k̃(x)ᴴB⁻¹k̃(z)), with B the dual equations.

    Those are made anew from the data, which carry every derivative, and are factored unless that is `kept`.
    """

    data: Data
    model: Model
    total: Float[Array, ""]
    spare: Float[Array, ""]
    huge: Float[Array, ""]  # What has stood for λ = ∞, and `Solution.rms` is relative to. ∞ if not known.
    kept: Kept | None = None

    def _problem(self, need: Need) -> Problem:
        need = "spectrum" if self.model.is_spline else need  # Not the banded route, which has no `Dual`.
        plan = make_plan(self.data, self.model, "auto", need, jnp.inf, "both")._replace(shortcuts=())
        return Problem(self.data, self.model, plan)

    def _factored(self, lam: Array) -> Problem:
        problem, kept = self._problem("ridge").on(self.data), frozen(self.kept)
        if kept is None:
            return problem.factored(_tikhonov(self._finite(lam)))
        return problem.replace(factor=kept.factor, system=problem.system.replace(known_KN=kept.KN))

    def _finite(self, lam: Array) -> Array:
        return jnp.where(jnp.isposinf(lam), frozen(self.huge), lam)

    def _limits(self, problem: Problem, lam: Array) -> tuple[Float[Array, " l"], Float[Array, " l"]]:
        """A finite λ, and the spare rows. At λ = 0 the objective over λ is finite only for an interpolant."""
        lam = problem.factor.finite(self._finite(lam))
        return lam, jnp.where((lam == 0) & (problem.factor.count(NULL) > 0), jnp.nan, self.spare)

    def noise(self, lam: Array) -> Array:
        at, spare = lax.cond(
            anywhere((lam == 0) | jnp.isinf(self._finite(lam))),
            lambda: self._limits(frozen(self)._factored(frozen(lam)), lam),
            lambda: (self._finite(lam), jnp.broadcast_to(self.spare, lam.shape)),
        )
        return safe_sqrt(at) * safe_sqrt(self.total / spare)

    def dof(self, lam: Array) -> Array:
        return _read(_decompose(self._problem("spectrum")), _tikhonov(lam), "dof")[0]

    def covariance(self, predictor: Predictor, lam: Array, pairs: Pairs, estimated: bool) -> Covariance:
        if self.kept is None:
            return functools.partial(self._exactly, self._factored(lam), predictor, lam, pairs, estimated)

        def exactly(args: tuple[FromData, Predictor, Array, Array, Array | None]) -> Array:
            self, predictor, lam, X, prior = args
            return self._exactly(self._factored(lam), predictor, lam, pairs, estimated, X, prior)

        def by_difference(X: Array, prior: Array | None) -> Array:
            """One triangular solve, where that does not cancel."""
            still = frozen(args := (self, predictor, lam, X, prior))
            problem = still[0]._factored(still[2])
            at, spare = still[0]._limits(problem, still[2])
            value, sure = problem.system.remainder(problem.factor, at, pairs, still[1], *still[3:])
            value /= pairs.spread(spare if estimated else at * still[0].total)
            return known(exactly, args, lax.cond(anywhere(~sure), lambda: exactly(still), lambda: value))

        return by_difference

    def _exactly(
        self,
        problem: Problem,
        predictor: Predictor,
        lam: Array,
        pairs: Pairs,
        estimated: bool,
        X: Array,
        prior: Array | None,
    ) -> Array:
        lam, spare = self._limits(problem, lam)
        error, passed = problem.system.uncertainty(problem.factor, lam, pairs, predictor, X, prior)
        if estimated:
            return (error + pairs.spread(lam) * passed) / pairs.spread(spare)
        return (error / jnp.where(error != 0, pairs.spread(lam), 1) + passed) / self.total

    def unshared(self) -> Posterior:
        shared = self.kept is not None and not is_mapped(self.kept.factor.basis)
        return dataclasses.replace(self, kept=None) if shared else self


@compiled()
def refactored(found: FromData, lam: Float[Array, "*mapped"]) -> Kept:
    """What a pickle has left out."""
    return jax.vmap(refactored)(found, lam) if lam.ndim else Kept.of(found._factored(lam), lam)


class Unknown(Posterior):
    """That of a fit to `Precomputed()` from version 0.1."""

    def covariance(self, predictor: Predictor, lam: Array, pairs: Pairs, estimated: bool) -> Covariance:
        raise ValueError(_REFIT)

    def noise(self, lam: Array) -> Array:
        raise ValueError(_REFIT)

    dof = noise


_REFIT = "This Fit was stored by version 0.1, which did not keep a Precomputed() kernel matrix. Fit it again."
