"""Scores along a grid, and the checks that `evaluate` and `select` share."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._base import arrays
from .._base.batching import in_batches
from .._base.jit import compiled
from .._base.loop import round_up
from .._base.shortcut import shortcut
from .._base.status import Status, poison, report
from .._linear.spectrum import as_filter
from .._model.problem import Method, Problem, as_flag
from .._solvers.call import gather_for
from ..criteria import GCV, LOO, ApproximateLOO, Criterion, Holdout, KFold
from ..features import FeatureMap
from ..filters import Filter, Tikhonov
from ..kernels import Kernel
from ..losses import Loss, Squared
from ..penalties import Groups, Penalty
from .approximate import NewtonStep
from .folds import CrossValidated
from .held_out import HeldOut
from .in_sample import InSample, LeaveOneOut
from .many_rows import for_many_rows
from .matrix_free import MatrixFree
from .scorer import Scorer
from .validation import Validator


@shortcut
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
            that applies, or `GCV` for an operator or a `Summary`.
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
    options = dict(
        intercept=intercept,
        sample_weight=sample_weight,
        kernel=kernel,
        features=features,
        penalty=penalty,
        prior_mean=prior_mean,
        method=method,
    )
    scorer, candidates = plan(X, y, grid, criterion, loss, per_target, batch_size, options)
    scores, status = _evaluate(scorer, candidates, bool(per_target))
    report(status, "evaluate")
    return scores


@compiled("per_target")
def _evaluate(scorer: Scorer, candidates: Array | None, per_target: bool) -> tuple[Array, Array]:
    def one(scorer: Scorer) -> tuple[Array, Array]:
        scorer, grid = cleaned(scorer)
        parameter = grid.reshape(-1, 1)
        statistic, status = scorer.prepared(parameter).scores(parameter, per_target)
        scores = poison(scorer.criterion._finish(statistic), status != Status.OK)
        shape = grid.shape + scores.shape[1:] * per_target
        return scores.reshape(shape), status.reshape(shape)

    return one(scorer) if candidates is None else in_batches(with_candidate(one, scorer), candidates, 1)


def cleaned(scorer: Scorer) -> tuple[Scorer, Array]:
    """The scorer at the data's precision and with a scalar in its filter, and the grid that was there."""
    problem = scorer.problem.cleaned()
    loss, criterion, filter = arrays.cast((scorer.loss, scorer.criterion, scorer.filter), problem.dtype)
    blank = filter._with(jnp.zeros((), filter._parameter.dtype))
    return dataclasses.replace(
        scorer, problem=problem, loss=loss, criterion=criterion, filter=blank
    ), filter._parameter


def with_candidate(function: Callable[[Scorer], Any], scorer: Scorer) -> Callable[[Array], Any]:
    """`function` of the scorer, as a function of the weights of its `Groups`."""
    return lambda p: function(eqx.tree_at(lambda s: s.problem.penalty.p, scorer, p))


def plan(
    X: Any,
    y: Any,
    grid: Any,
    criterion: Any,
    loss: Any,
    per_target: Any,
    batch_size: Any,
    options: dict[str, Any],
) -> tuple[Scorer, Float[Array, "candidates groups"] | None]:
    """Check the arguments, and choose the way to score them."""
    penalty, candidates = options["penalty"], None
    if isinstance(penalty, Groups) and penalty.p.ndim == 2 and len(penalty.p):
        with jax.ensure_compile_time_eval():  # The route must suit the candidate with the most free features.
            candidates, options["penalty"] = penalty.p, Groups(penalty.ids, jnp.min(penalty.p, 0))
    problem, factors, y = gather_for(loss, X, y, **options)
    filter = as_filter(0.0 if grid is None else grid, problem.dtype)
    if filter._parameter.size == 0:
        raise ValueError(f"`grid` must have at least one entry, got shape {filter._parameter.shape}.")

    if not isinstance(loss, Squared) and not isinstance(filter, Tikhonov):
        raise ValueError(
            f"`grid` {type(filter).__name__} cannot be combined with `loss` {type(loss).__name__}: a filter "
            "is for the squared loss. To stop early, score a path from `gradient_descent` on held-out rows."
        )
    if as_flag(per_target, "per_target") and (y.ndim == 1 or loss._coupled):
        raise ValueError(
            f"With `per_target`, `y` must have shape (n, t), of separate targets; got {y.shape}."
        )
    if batch_size is not None:
        batch_size = arrays.as_static_count(batch_size, "batch_size", least=1)
    if problem.method == "cholesky" and not isinstance(filter, Tikhonov):
        raise ValueError(
            f"`method='cholesky'` cannot be combined with `grid` {type(filter).__name__}: "
            "it solves ridge only."
        )

    if problem.matrix_free and not isinstance(filter, Tikhonov) and not filter._depends_on_y:
        raise problem.X.refusal(f"`grid` {type(filter).__name__}")

    criterion = _default(problem, filter, loss) if criterion is None else criterion
    arrays.require(criterion, Criterion, "criterion", "tj.criteria.GCV()")
    criterion._check(filter, loss)
    if isinstance(criterion, LOO | ApproximateLOO | KFold):
        problem.require_rows(f"`criterion` {type(criterion).__name__}")
    kind = for_many_rows(_scorer(problem, filter, criterion, loss), problem)
    counted = filter._depends_on_y and not arrays.is_traced(filter._parameter)
    limit = round_up(np.asarray(filter._parameter) + 1) if counted else None  # The L-curve looks one step on.
    scorer = kind(problem, factors, y, loss, criterion, filter, batch_size, limit)
    if isinstance(scorer, Validator):
        scorer.metric._check(loss, y)
    return scorer, candidates


def _default(problem: Problem, filter: Filter, loss: Loss) -> Criterion:
    if (problem.matrix_free or problem.summarized) and isinstance(loss, Squared):
        return GCV()
    if not isinstance(filter, Tikhonov) or not loss._smooth or problem.matrix_free:
        return KFold(5)
    return LOO() if isinstance(loss, Squared) else ApproximateLOO()


def _scorer(problem: Problem, filter: Filter, criterion: Criterion, loss: Loss) -> type[Scorer]:
    if isinstance(criterion, Holdout):
        return HeldOut
    if isinstance(criterion, KFold):
        return CrossValidated
    if problem.method == "cg" and problem.kernel is not None:
        raise ValueError(
            f"`criterion` {type(criterion).__name__} cannot be combined with `kernel` and `method='cg'`: "
            "it needs a factorization. Give a grid, and Holdout or KFold."
        )
    if problem.matrix_free:
        if not isinstance(criterion, MatrixFree.criteria):
            raise problem.X.refusal(f"`criterion` {type(criterion).__name__}")
        return InSample if filter._depends_on_y else MatrixFree
    if isinstance(criterion, LOO | ApproximateLOO):
        return LeaveOneOut if isinstance(loss, Squared) else NewtonStep
    return InSample
