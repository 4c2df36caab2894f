"""Scores along a grid."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._base.batching import in_batches
from .._base.jit import compiled
from .._base.public import public, with_status
from .._base.status import Status, first, flag, poison
from .._linear.plan import Method
from .._model.checks import Options
from ..criteria import Criterion
from ..features import FeatureMap
from ..kernels import Kernel
from ..losses import Loss, Squared
from ..penalties import Penalty
from .plan import make_scorer
from .scorer import Scorer


@public
def evaluate(
    X: Any,
    y: Any,
    grid: Any,
    criterion: Criterion | None = None,
    *,
    intercept: bool = False,
    sample_weight: Any = None,
    kernel: Kernel | None = None,
    features: FeatureMap | None = None,
    penalty: Penalty | None = None,
    prior_mean: Any = None,
    loss: Loss = Squared(),
    method: Method = "auto",
    per_target: bool = False,
    batch_size: int | None = None,
) -> Float[Array, "..."]:
    """The criterion's score at each entry of `grid`, in the grid's shape. Lower is better.

    A score that cannot be trusted is NaN, and outside `jit` a warning says why.

    Args:
        grid: λ of any shape, or a filter whose first field is an array.
        criterion: from `tj.criteria`. The default is the first of `LOO`, `ApproximateLOO` and `KFold(5)`
            that applies, or `GCV` for an operator or a `Summary`. `ApproximateLOO` must fit in memory and,
            for several classes, cost no more than the folds, which are then stratified.
        penalty: as in `ridge`. `Groups` may hold a row of weights for each of several candidates, whose
            axis then leads the result.
        loss: the loss to fit, as in `tikhonov`.
        per_target: whether each target gets its own scores, on a last axis. Otherwise they are averaged.
        batch_size: how many pairs of a grid entry and a target to work on at once. It bounds memory.

    The other arguments are those of `ridge`.

    >>> import tikhojax as tj
    >>> print(tj.evaluate([[1.0], [2.0]], [1.0, 1.0], [0.0, 0.5]).round(3))
    [0.625 0.18 ]
    """
    if grid is None:
        raise TypeError("`grid` must be λ or a filter, got None. `select` can search without a grid.")
    options = Options(intercept, sample_weight, kernel, features, penalty, prior_mean, method)
    scorer, candidates = make_scorer(X, y, grid, criterion, per_target, batch_size, options, loss)
    return with_status(*_evaluate(scorer, candidates, bool(per_target)))


@compiled("per_target")
def _evaluate(scorer: Scorer, candidates: Array | None, per_target: bool) -> tuple[Array, Array]:
    def one(scorer: Scorer) -> tuple[Array, Array]:
        scorer, grid = scorer.cleaned()
        parameter = grid.reshape(-1, 1)
        statistic, status = scorer.prepared(parameter).scores(parameter, per_target)
        scores = scorer.in_units(rescaled := scorer.criterion._finish(statistic))
        lost = ((scores == 0) != (rescaled == 0)) | (jnp.isinf(scores) != jnp.isinf(rescaled))
        status = first(status, flag(lost, Status.OUT_OF_RANGE))
        scores = poison(scores, status != Status.OK)
        shape = grid.shape + scores.shape[1:] * per_target
        return scores.reshape(shape), status.reshape(shape)

    if candidates is None:
        return one(scorer)
    return in_batches(with_candidate(one, scorer, len(candidates)), candidates, 1)


def with_candidate(function: Callable[[Scorer], Any], scorer: Scorer, count: int) -> Callable[[Array], Any]:
    """`function` of the scorer, as a function of the weights of its `Groups`, for so many calls."""
    scorer = scorer.replace(problem=scorer.problem.banded(count))
    return lambda p: function(eqx.tree_at(lambda s: s.problem.model.penalty.p, scorer, p))
