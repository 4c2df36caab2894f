"""The posterior standard deviation of a ridge fit, from as little as will do: a Fit carries it around."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .._base.arrays import eps
from .._base.derivatives import frozen, known, linear_solve, with_value
from .._linear.factor import NULL, Spectral
from .._linear.plan import make_plan
from .._linear.problem import Problem
from .._model.data import Data
from .._model.fit import Posterior, Predictor
from .._model.model import Model
from .._numerics.linalg import abs2, adjoint, inner, matmul, safe_sqrt, times
from ..filters import _tikhonov
from ..penalties import Penalty


def posterior(problem: Problem, one_lam: bool) -> Posterior:
    """The posterior of a factored problem. Its structure does not depend on the route that was taken."""
    data, system, factor = problem.data, problem.system, problem.factor
    spare = jnp.asarray(system.count - system.free_count(factor), data.dtype)
    if data.pairwise:
        return Unknown()
    if system.dual:
        inputs = data.replace(y=None, offset=None)
        return FromData(inputs, problem.model.replace(prior_mean=None), data.total_weight, spare)
    factor = factor.joined() if one_lam else factor
    # One d × d array serves twice: its value is the frozen basis, and its derivative is the Gram matrix's.
    basis = known(lambda design: design.gram(), system.design, factor.basis)
    factor = factor.replace(basis=basis, moments=None, left=None, streamed=None)
    return FromFactor(
        factor, system.design.centre, system.penalty, data.total_weight, spare, system.intercept
    )


class FromFactor(Posterior):
    """Var f(x) = (noise²/Σs)·(xᴴ(G + λΩ)⁻¹x + 1), the 1 for an intercept."""

    factor: Spectral
    mean: Inexact[Array, " d"]
    penalty: Penalty | None
    total: Float[Array, ""]  # Σs.
    spare: Float[Array, ""]  # The rows, less the unpenalized dimensions.
    intercept: bool = eqx.field(static=True)

    def std(self, predictor: Predictor, X: Array, lam: Array, minimum: Array, noise: Array | None) -> Array:
        factor, change = frozen(self.factor), self.factor.basis - frozen(self.factor.basis)
        x, lam = jnp.conj(predictor.design(X) - self.mean), factor.finite(lam)[..., None]
        gains = factor.resolvent(frozen(lam))
        v = linear_solve(
            lambda v: times(change, v) + lam * (v if self.penalty is None else self.penalty._times(v)),
            jnp.broadcast_to(x, gains.shape[:-2] + x.shape),
            lambda v: factor.synthesize(gains * factor.analyse(v)),
        )
        spread = with_value(inner(x, v), matmul(gains[..., 0, :], abs2(factor.analyse(frozen(x))).T))
        # With no prior at all, nothing is known along a direction that the data do not see.
        unseen = inner(x, factor.onto_null(x)) > eps(lam) ** 0.5 * inner(x, x)
        spread = jnp.where((lam[..., 0] == 0) & unseen, jnp.inf, spread)
        variance = minimum / self.spare if noise is None else noise**2 / self.total
        return safe_sqrt(variance * (spread + self.intercept))


class FromData(Posterior):
    """Var f(x) = (noise²/λΣs)·(k(x, x) − k̃ᴴB⁻¹k̃), with B the dual equations, factored anew."""

    data: Data
    model: Model
    total: Float[Array, ""]
    spare: Float[Array, ""]

    def std(self, predictor: Predictor, X: Array, lam: Array, minimum: Array, noise: Array | None) -> Array:
        data, model = self.data, self.model
        problem = Problem(data, model, make_plan(data, model, "auto", "ridge", jnp.inf, "both"))
        problem = problem.on(data).factored(_tikhonov(lam))
        system, factor, rows = problem.system, problem.factor, predictor.design(X)
        if model.kernel is None:
            block, rows = system.at(rows), system.design.at(rows)
            cross = matmul(rows * system.prior, adjoint(system.design.A))
            own = inner(rows, rows * system.prior)
        else:
            cross, own, block = rows, model.kernel._diagonal(X), system.design.free.at(X)
        lam, k = factor.finite(lam), jnp.conj(jnp.hstack([cross, block]))
        u, beta = system.split(
            system.solve(factor, lam[..., None], jnp.broadcast_to(k, lam.shape[:-1] + k.shape))
        )
        alpha = system.scalings(lam[..., None])[0] * u
        weights = jnp.concatenate([alpha, beta], -1)
        # The spread is an interpolation error plus λ times the noise passed on. At a training point the
        # first is zero as λ vanishes, and its rounding error must not be divided by λ.
        passed = inner(u, alpha)
        gap = own - inner(k, weights) - lam * passed
        gap = jnp.where(gap > 16 * eps(gap) * (jnp.abs(own) + inner(jnp.abs(k), jnp.abs(weights))), gap, 0)
        # The dual's minimum is the objective over λ, which has no limit at λ = 0 unless the fit interpolates.
        minimum = jnp.where((lam == 0) & (factor.count(NULL) > 0), jnp.nan, minimum)
        if noise is None:
            return safe_sqrt((gap + lam * passed) * minimum / self.spare)
        return safe_sqrt((gap / jnp.where(gap > 0, lam, 1) + passed) * noise**2 / self.total)


class Unknown(Posterior):
    def std(self, predictor: Predictor, X: Array, lam: Array, minimum: Array, noise: Array | None) -> Array:
        raise ValueError(
            "`predict_std` needs k(x, x) at the new points, which kernel=Precomputed() does not give."
        )
