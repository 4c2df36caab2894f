"""The way in for every public function: whatever stands in for X becomes a problem and its targets."""

from typing import Any

import numpy as np
from jaxtyping import Array, Inexact

from .._base import arrays
from .._linear.factor import Factors
from .._linear.spectrum import Spectrum
from .._model.expanded import expanded
from .._model.problem import Problem, as_targets, prepare
from .._model.stand_in import stand_in
from .._model.summary import Summary
from ..losses import Loss, Softmax, Squared

_DEFAULTS = {"intercept": False, "method": "auto"}


def gather(X: Any, y: Any, **options: Any) -> tuple[Problem, Factors | None, Inexact[Array, "n *t"]]:
    """The problem of a call, its factors if X is a Spectrum, and the targets."""
    if isinstance(X, Summary):
        problem, y = stand_in(X, y, **options)
        return problem, None, y
    if not isinstance(X, Spectrum):
        problem = expanded(prepare(X, y, **options))
        return problem, None, as_targets(y, len(problem.X), problem.dtype)
    if X.status.ndim:
        raise ValueError(f"This Spectrum holds {X.status.shape} problems. Pass it through jax.vmap again.")
    prior_mean = options.pop("prior_mean", None)
    for name, value in options.items():
        if value is not None and (name not in _DEFAULTS or value != _DEFAULTS[name]):
            raise ValueError(f"`{name}` cannot be combined with a Spectrum as `X`: give it to `decompose`.")
    problem = X._problem.with_prior_mean(prior_mean, y)
    return problem, X._factors, as_targets(y, len(problem.X), problem.dtype)


def gather_for(
    loss: Loss, X: Any, y: Any, *, prior_mean: Any = None, **options: Any
) -> tuple[Problem, Factors | None, Array]:
    """`gather`, with the checks that depend on the loss."""
    arrays.require(loss, Loss, "loss", "tj.losses.Logistic()")
    if isinstance(loss, Softmax):  # Its prior mean has a column for each class, where y has one in all.
        problem, factors, y = gather(X, y, **options)
        problem = problem.with_prior_mean(prior_mean, np.empty((0, loss.num_classes)))
    else:
        problem, factors, y = gather(X, y, prior_mean=prior_mean, **options)
    loss._check(y, problem.X, problem.prior_mean, problem.penalty)
    if not isinstance(loss, Squared):
        problem.require_rows(f"`loss` {type(loss).__name__}")
    return problem, factors, y
