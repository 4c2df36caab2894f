"""The posterior standard deviation of a ridge fit, from as little as will do: a Fit carries it around."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from .._base.arrays import eps
from .._base.batching import anywhere
from .._base.derivatives import frozen, known, linear_solve, with_value
from .._base.loop import choose
from .._linear.dual import for_each
from .._linear.factor import NULL, UNEXPLORED, Joined, Spectral
from .._linear.plan import make_plan
from .._linear.problem import Problem
from .._model.data import Data
from .._model.fit import Posterior, Predictor
from .._model.model import Model
from .._numerics.linalg import abs2, inner, safe_sqrt, times
from .._numerics.rational import CAPACITY
from ..filters import _tikhonov
from ..penalties import Penalty

Deviations = Callable[[Array], tuple[Array, Array]]


def posterior(problem: Problem, one_lam: bool) -> Posterior:
    """The posterior of a factored problem. Its structure does not depend on the route that was taken."""
    data, system, factor = problem.data, problem.system, problem.factor
    spare = jnp.asarray(system.count - system.free_count(factor), data.dtype)
    if data.pairwise:
        return Unknown()
    if system.dual:
        inputs = data.replace(y=None, offset=None, unit=None)
        return FromData(inputs, problem.model.replace(prior_mean=None), data.total_weight, spare)
    factor, design = factor.joined() if one_lam else factor, system.design
    basis = factor.basis
    if problem.sums is not None:  # See `_whole`.
        basis = jnp.where(factor.kind[-1] == UNEXPLORED, problem.sums.G, basis)
    # One d × d array serves twice: its value is the frozen basis, and its derivative is the Gram matrix's.
    basis = known(lambda design: design.gram(), design, basis)
    factor = factor.replace(basis=basis, moments=None, left=None, streamed=None)
    mean = jnp.stack([design.centre, -design.at(design.centre)])
    return FromFactor(factor, mean, system.penalty, data.total_weight, spare, system.intercept)


class FromFactor(Posterior):
    """Var f(x) = (noise²/Σs)·(xᴴ(G + λΩ)⁻¹x + 1), the 1 for an intercept."""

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

    def std(self, predictor: Predictor, lam: Array) -> Deviations:
        self = self._whole()
        factor, spare = frozen(self.factor), self.spare
        lam = factor.finite(lam)
        if self.penalty is not None and isinstance(factor, Joined):  # A Cholesky factor counts none.
            spare -= factor.triangular * self.penalty._free_count(len(factor.mu), factor.basis.dtype)

        def deviations(X: Array) -> tuple[Array, Array]:
            x = jnp.conj(predictor.design(X) - self.mean[0] - self.mean[1])
            squares = abs2(
                factor.denoised(*frozen((x, jnp.abs(x) + eps(lam) ** 0.5 * jnp.abs(self.mean[0]))))
            )
            spread = known(_spread, (self, lam, x), times(squares, factor.resolvent(frozen(lam)[:, None])))
            # With no prior at all, nothing is known along a direction that the data do not see.
            unseen = (lam[:, None] == 0) & jnp.any((squares > 0) & (factor.kind == NULL), -1)
            spread = jnp.where(unseen, jnp.inf, spread) + self.intercept
            return safe_sqrt(spread / self.total), safe_sqrt(spread / spare)

        return deviations


def _spread(args: tuple[FromFactor, Array, Array]) -> Float[Array, "l k"]:
    posterior, lam, x = args
    factor, penalty = frozen(posterior.factor), posterior.penalty

    def one(lam: Array) -> Array:
        def matvec(v: Array) -> Array:
            """Its value is never read."""
            return times(posterior.factor.basis - factor.basis, v) + lam * (
                v if penalty is None else penalty._times(v)
            )

        return inner(x, linear_solve(matvec, x, lambda v: factor.solve(frozen(lam), v)))

    return for_each(one, lam, x.size)


class FromData(Posterior):
    """Var f(x) = (noise²/λΣs)·(k(x, x) − k̃ᴴB⁻¹k̃), with B the dual equations, factored anew."""

    data: Data
    model: Model
    total: Float[Array, ""]
    spare: Float[Array, ""]

    def std(self, predictor: Predictor, lam: Array) -> Deviations:
        data, model = self.data, self.model
        plan = make_plan(data, model, "auto", "ridge", jnp.inf, "both")._replace(shortcuts=())
        problem = Problem(data, model, plan).on(data).factored(_tikhonov(lam))
        at = problem.factor.finite(lam)[:, None]
        # The dual's objective is divided by λ, so it has no limit at λ = 0 unless the fit interpolates.
        spare = jnp.where((at == 0) & (problem.factor.count(NULL) > 0), jnp.nan, self.spare)

        def deviations(X: Array) -> tuple[Array, Array]:
            error, passed = problem.system.uncertainty(problem.factor, at[:, 0], predictor, X)
            known_noise = (error / jnp.where(error > 0, at, 1) + passed) / self.total
            return safe_sqrt(known_noise), safe_sqrt((error + at * passed) / spare)

        return deviations


class Unknown(Posterior):
    def std(self, predictor: Predictor, lam: Array) -> Deviations:
        raise ValueError(
            "`predict_std` needs k(x, x) at the new points, which kernel=Precomputed() does not give."
        )
