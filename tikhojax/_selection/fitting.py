"""The solver that a filter and a loss call for."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from .._base.batching import in_batches
from .._linear.problem import Problem
from .._model.fit import Fit, Predictor
from .._solvers.spectral import spectral_fit
from .._solvers.tikhonov import tikhonov_fit
from ..filters import Filter, Tikhonov
from ..losses import Loss

_TARGETS = 256  # So many targets, each with a filter of its own, are solved at once.


def fit_path(problem: Problem, filter: Filter, loss: Loss, per_target: bool, limit: int | None) -> Fit:
    """The fits along a filter's path. With `per_target`, its last axis pairs with the targets."""
    if isinstance(filter, Tikhonov):
        return tikhonov_fit(problem, filter.lam, loss, per_target)
    if not per_target:
        return spectral_fit(problem, filter, limit)

    if problem.plan.spectral:
        problem = problem.factored(filter, rows=True)  # That factor serves any y.
    Y, prior_mean = problem.data.response, problem.model.prior_mean

    def one(target: tuple[Array, Array]) -> Fit:
        fit = spectral_fit(problem.fitting(target[0]), filter._with(target[1]), limit)
        return dataclasses.replace(fit, _model=None)

    each = in_batches(one, (Y, jnp.moveaxis(filter._parameter, -1, 0)), _TARGETS)
    each = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), each)
    coef = each.coef if prior_mean is None else each.coef + jnp.atleast_2d(prior_mean).T
    predictor = Predictor.of(problem.data, problem.model)
    return dataclasses.replace(each, coef=coef, status=jnp.max(each.status, -1), _model=predictor)


def predictions(fit: Fit, X: Array) -> Inexact[Array, "*path t k"]:
    """f at the rows of X, in the solvers' layout."""
    return fit.predict(X).reshape(*fit.shape, len(X), -1).mT
