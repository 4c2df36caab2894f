"""The solver that a filter and a loss call for."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Inexact

from .._base.batching import in_batches
from .._linear.factor import Factors
from .._linear.spectrum import form_of
from .._model.fit import Fit, Model
from .._model.problem import Problem
from .._solvers.ridge import ridge_fit
from .._solvers.spectral import spectral_fit
from .._solvers.tikhonov import tikhonov_fit
from ..filters import Filter, Tikhonov
from ..losses import Loss, Squared

_TARGETS = 256  # So many targets, each with a filter of its own, are solved at once.


def fit_path(
    problem: Problem,
    factors: Factors | None,
    y: Array,
    filter: Filter,
    loss: Loss,
    per_target: bool,
    limit: int | None,
) -> Fit:
    """The fits along a filter's path. With `per_target`, its last axis pairs with the targets."""
    if not isinstance(loss, Squared):
        return tikhonov_fit(problem, factors, y, filter._parameter, loss, per_target)
    if isinstance(filter, Tikhonov):
        return ridge_fit(problem, factors, y, filter.lam, per_target)
    if not per_target:
        return spectral_fit(problem, factors, y, filter, limit)

    if not filter._depends_on_y and (factors is None or isinstance(factors.extra, jax.Array)):
        factors = form_of(problem).factor(filter, None, problem.method, rows=True)  # These serve any y.
    prior = (
        None
        if problem.prior_mean is None
        else jnp.broadcast_to(problem.prior_mean, (y.shape[1], problem.width))
    )

    def one(target: tuple[Array, Array, Array | None]) -> Fit:
        fit = spectral_fit(
            problem.replace(prior_mean=target[2]), factors, target[0], filter._with(target[1]), limit
        )
        return dataclasses.replace(fit, _model=None)

    each = in_batches(one, (y.T, jnp.moveaxis(filter._parameter, -1, 0), prior), _TARGETS)
    each = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), each)
    return dataclasses.replace(each, status=jnp.max(each.status, -1), _model=Model.of(problem))


def predictions(fit: Fit, X: Array) -> Inexact[Array, "*path t k"]:
    """f at the rows of X, in the solvers' layout."""
    return fit.predict(X).reshape(*fit.shape, len(X), -1).mT
