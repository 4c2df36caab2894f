"""The posterior standard deviation of a ridge fit, from as little as will do: a Fit carries it around."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .._base.arrays import eps
from .._base.derivatives import frozen, linear_solve, with_value
from .._model.fit import Model
from .._model.problem import Problem, apply_kernel
from .._numerics.linalg import adjoint, inner, matmul, safe_sqrt, times
from ..filters import _tikhonov
from ..penalties import Penalty
from .factor import NULL, Factors
from .kernel import KernelDual
from .primal import Primal
from .system import Form
from .wide import Wide


def posterior(problem: Problem, form: Form, factors: Factors) -> eqx.Module:
    total = (
        jnp.asarray(len(problem.X), problem.dtype)
        if problem.sample_weight is None
        else jnp.sum(problem.sample_weight)
    )
    spare = form.count - form.free_count(factors)
    if not isinstance(form, Primal):
        return _FromData(problem, total, spare) if not problem.precomputed else _Unknown()
    mean = form.known_mean(factors)
    # One d × d array serves twice: its value is the frozen basis, and its derivative is the Gram matrix's.
    factors = factors.replace(basis=form.as_gram(factors, factors.basis), extra=None)
    return _FromFactors(factors, mean, form.penalty, total, spare, form.intercept)


class _FromFactors(eqx.Module):
    """Var f(x) = (noise²/Σs)·(xᴴ(G + λΩ)⁻¹x + 1), the 1 for an intercept."""

    factors: Factors
    mean: Inexact[Array, " d"]
    penalty: Penalty | None
    total: Float[Array, ""]
    spare: Array
    intercept: bool = eqx.field(static=True)

    def std(self, model: Model, X: Array, lam: Array, misfit: Array, noise: Array | None) -> Array:
        factors, change = frozen(self.factors), self.factors.basis - frozen(self.factors.basis)
        x, lam = jnp.conj(model.design(X) - self.mean), factors.finite(lam)[..., None]
        gains = factors.resolvent(frozen(lam))
        v = linear_solve(
            lambda v: times(change, v) + lam * (v if self.penalty is None else self.penalty._times(v)),
            jnp.broadcast_to(x, gains.shape[:-2] + x.shape),
            lambda v: factors.synthesize(gains * factors.analyse(v)),
        )
        spread = with_value(inner(x, v), matmul(gains[..., 0, :], jnp.abs(factors.analyse(frozen(x))).T ** 2))
        # With no prior at all, nothing is known along a direction that the data do not see.
        unseen = inner(x, factors.onto_null(x)) > eps(lam) ** 0.5 * inner(x, x)
        spread = jnp.where((lam[..., 0] == 0) & unseen, jnp.inf, spread)
        variance = misfit / self.spare if noise is None else noise**2 / self.total
        return safe_sqrt(variance * (spread + self.intercept))


class _FromData(eqx.Module):
    """Var f(x) = (noise²/λΣs)·(k(x, x) − k̃ᴴB⁻¹k̃), with B the dual equations, factored anew."""

    problem: Problem
    total: Float[Array, ""]
    spare: Array

    def std(self, model: Model, X: Array, lam: Array, misfit: Array, noise: Array | None) -> Array:
        problem = self.problem
        if problem.kernel is None:
            form = Wide.of(problem)
            X = model.design(X) - form.mean
            cross, own = matmul(X * form.prior, adjoint(form.A)), inner(X, X * form.prior)
        else:
            form, kernel = KernelDual.of(problem), problem.kernel
            cross, own = (
                model.design(X),
                jax.vmap(lambda x: apply_kernel(kernel, x[None], x[None])[0, 0].real)(X),
            )
        factors = form.factor(_tikhonov(lam), None, "auto")
        lam = factors.finite(lam)
        k = jnp.conj(jnp.hstack([cross, form.block_at(X)]))
        u, beta = form._split(
            form.solve(factors, lam[..., None], jnp.broadcast_to(k, lam.shape[:-1] + k.shape))
        )
        alpha = form._scalings(lam[..., None])[0] * u
        weights = jnp.concatenate([alpha, beta], -1)
        # The spread is an interpolation error plus λ times the noise passed on. At a training point the
        # first is zero as λ vanishes, and its rounding error must not be divided by λ.
        passed = inner(u, alpha)
        gap = own - inner(k, weights) - lam * passed
        gap = jnp.where(gap > 16 * eps(gap) * (jnp.abs(own) + inner(jnp.abs(k), jnp.abs(weights))), gap, 0)
        # The dual's misfit is the objective over λ, which has no limit at λ = 0 unless the fit interpolates.
        misfit = jnp.where((lam == 0) & (factors.count(NULL) > 0), jnp.nan, misfit)
        if noise is None:
            return safe_sqrt((gap + lam * passed) * misfit / self.spare)
        return safe_sqrt((gap / jnp.where(gap > 0, lam, 1) + passed) * noise**2 / self.total)


class _Unknown(eqx.Module):
    def std(self, *_: object) -> Array:
        raise ValueError(
            "`predict_std` needs k(x, x) at the new points, which kernel=Precomputed() does not give."
        )
