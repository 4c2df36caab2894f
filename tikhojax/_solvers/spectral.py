"""Regularization by filtering the spectrum."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._base import arrays
from .._base.batching import in_batches
from .._base.derivatives import attach, frozen
from .._base.jit import compiled
from .._base.loop import round_up
from .._base.shortcut import shortcut
from .._base.status import report, worst
from .._linear.factor import Factors
from .._linear.spectrum import data_status, filter_status, form_of
from .._linear.system import Form
from .._model.fit import Fit, Solution, assemble
from .._model.problem import Method, Problem
from ..features import FeatureMap
from ..filters import Filter, Tikhonov, _Krylov
from ..kernels import Kernel
from ..penalties import Penalty
from .call import gather
from .krylov import krylov_fit
from .ridge import ridge_fit


@shortcut
def spectral(
    X: Any,
    y: Any,
    filter: Filter,
    *,
    intercept: bool = False,
    sample_weight: Any = None,
    kernel: Kernel | None = None,
    features: FeatureMap | None = None,
    penalty: Penalty | None = None,
    prior_mean: Any = None,
    method: Method = "auto",
) -> Fit:
    """α = (1/n) U g(D) Uᵀy, where K/n = UDUᵀ and g(μ) = φ(μ)/μ. A linear model has K = XXᵀ and w = Xᵀα.

    An array in the filter's first field makes a path, from one factorization. The other arguments are
    those of `ridge`.

    >>> import tikhojax as tj
    >>> path = tj.spectral([[2.0, 0.0], [0.0, 1.0]], [2.0, 3.0], tj.filters.Truncated([1, 2]))
    >>> print(path.coef.round(3) + 0)
    [[1. 0.]
     [1. 3.]]
    """
    arrays.require(filter, Filter, "filter", "tj.filters.Tikhonov(0.1)")
    options = dict(kernel=kernel, features=features, penalty=penalty, prior_mean=prior_mean, method=method)
    problem, factors, y = gather(X, y, intercept=intercept, sample_weight=sample_weight, **options)
    known = isinstance(filter, _Krylov) and not arrays.is_traced(filter.steps)
    fit = spectral_fit(problem, factors, y, filter, round_up(filter._parameter) if known else None)
    report(fit.status, "spectral")
    return fit


@compiled("limit")
def spectral_fit(
    problem: Problem, factors: Factors | None, y: Array, filter: Filter, limit: int | None = None
) -> Fit:
    """`spectral`, after the checks. `factors` are a Spectrum's, or None.

    `limit` is a bound on a Krylov filter's steps, if one is known. It saves memory.
    """
    filter = arrays.cast(filter, problem.dtype)
    if isinstance(filter, Tikhonov):
        return ridge_fit(problem, factors, y, filter.lam, False)
    if isinstance(filter, _Krylov):
        return krylov_fit(problem, factors, y, filter, limit)
    problem = problem.cleaned()
    form, Y = form_of(problem), problem.beyond_prior(problem.targets(y))
    factors = factors or form.factor(filter, Y, problem.method)
    status = worst(filter_status(factors, filter), data_status(problem, form, Y))
    lam = getattr(filter, "lam", jnp.zeros((), problem.dtype))
    solution = solve_filtered(form, factors, Y, filter)
    return assemble(problem, solution, jnp.broadcast_to(lam, status.shape), status, one_target=y.ndim == 1)


def solve_filtered(form: Form, factors: Factors, Y: Array, filter: Filter) -> Solution:
    """The solution along a filter's path, with first derivatives in everything."""
    grid, rest = filter._parameter, filter._with(jnp.zeros((), filter._parameter.dtype))
    gains = jax.vmap(lambda value: factors.gains(frozen(rest)._with(value)))(grid.ravel())
    solution = frozen(form).filtered(factors, frozen(Y), gains[:, None])
    solution = attach(solution, _twin, (form, factors, Y, rest), grid.ravel())
    return jax.tree.map(lambda x: x.reshape(grid.shape + x.shape[1:]), solution)


def _twin(data: tuple[Form, Factors, Array, Filter], grid: Array) -> Solution:
    form, factors, Y, filter = data
    view = form.twin(factors, Y)
    return in_batches(lambda value: view(filter._with(value)).solution, grid, 1)
