"""Choosing the parameter."""

import dataclasses
from typing import Any, Literal, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._base.derivatives import frozen, known
from .._base.jit import compiled
from .._base.public import public, with_status
from .._base.status import RETRY, Status, describe, flag, is_bad, poison, worst
from .._linear.plan import Method
from .._model.fit import Fit, Predictor
from ..criteria import Criterion
from ..features import FeatureMap
from ..kernels import Kernel
from ..losses import Loss, Squared
from ..penalties import Penalty
from . import rules
from .evaluate import with_candidate
from .plan import make_scorer
from .scorer import Scorer
from .search import polish, search_grid

Rule = Literal["min", "one_se", "smoothest"]


class Selection(eqx.Module):
    """What `select` chose. With `per_target`, all but `fit` and `grid` gain a last axis of targets.

    Attributes:
        fit: the model at the chosen parameter, fitted to all rows.
        parameter: the chosen λ, or the chosen value of the filter's first field.
        score: the criterion there.
        grid: the parameters that were scored.
        scores: their scores. Those that were skipped are NaN.
        at_edge: whether a better parameter may lie beyond the grid, or beyond what the dtype resolves:
            the scores do not rise on both sides of the choice.
        n_minima: how many local minima the scores have. More than one is a reason to look at them.
        group_weights: of the candidates in `Groups`, the row chosen; otherwise None. `scores` are its.
    """

    fit: Fit
    parameter: Array
    score: Float[Array, "..."]
    grid: Array
    scores: Float[Array, "..."]
    at_edge: Bool[Array, "..."]
    n_minima: Int[Array, "..."]
    group_weights: Float[Array, "..."] | None = None

    def __repr__(self) -> str:
        return describe(
            self,
            parameter=self.parameter,
            score=self.score,
            at_edge=self.at_edge,
            n_minima=self.n_minima,
            grid=self.grid,
            fit=self.fit,
        )


@public
def select(
    X: Any,
    y: Any,
    grid: Any = None,
    criterion: Criterion | None = None,
    rule: Rule = "min",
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
) -> Selection:
    """Choose the regularization by a criterion, and fit with it.

    With no grid, λ is scanned over the whole resolved spectrum and a margin, and then polished between
    grid points. That λ has its implicit derivative in the data and the options.

    Args:
        rule: "min" takes the least score, "one_se" the most regularized entry within a standard error
            of it, and "smoothest" the most regularized local minimum.
        penalty: as in `ridge`. If `Groups` holds rows of candidate weights, the best row is chosen too.
        per_target: whether each target gets its own choice.

    The other arguments are those of `evaluate`.

    >>> import tikhojax as tj
    >>> best = tj.select([[1.0], [2.0]], [1.0, 1.0], [0.0, 0.5, 50.0])
    >>> print(best.parameter, best.at_edge)
    0.5 False
    """
    if rule not in get_args(Rule):
        raise ValueError(f"`rule` must be one of {get_args(Rule)}, got {rule!r}.")
    if grid is None and method == "cholesky":
        raise ValueError(
            "`grid=None` cannot be combined with `method='cholesky'`: the search reads the spectrum."
        )
    options: Any = dict(
        kernel=kernel, features=features, penalty=penalty, prior_mean=prior_mean, loss=loss, method=method
    )
    scorer, candidates = make_scorer(
        X,
        y,
        grid,
        criterion,
        per_target,
        batch_size,
        intercept=intercept,
        sample_weight=sample_weight,
        **options,
    )
    return with_status(*_select(scorer, candidates, grid is None, rule, bool(per_target)))


@compiled("search", "rule", "per_target")
def _select(
    scorer: Scorer, candidates: Array | None, search: bool, rule: Rule, per_target: bool
) -> tuple[Selection, Int[Array, ""]]:
    """The selection, and the gravest status met on the way."""
    one = lambda scorer: _choose(scorer, search, rule, per_target)  # noqa: E731
    if candidates is None:
        return one(scorer)

    def candidate(p: Array) -> tuple[Selection, Array]:
        found, status = with_candidate(one, scorer)(p)
        weights = jnp.broadcast_to(p.astype(found.score.dtype), (*found.score.shape, len(p))).T
        grid = found.grid[:, None] * jnp.ones_like(found.score) if search and per_target else found.grid
        return dataclasses.replace(
            found, fit=dataclasses.replace(found.fit, _model=None), grid=grid, group_weights=weights
        ), status

    def keep_better(best: tuple[Selection, Array], p: Array) -> tuple[tuple[Selection, Array], None]:
        (old, seen), (new, status) = best, candidate(p)
        better = (new.score < old.score) | jnp.isnan(old.score)
        # Every array has the targets last, but for the fit's status and a grid that the user gave.
        parts = [
            dataclasses.replace(
                x, grid=x.grid if search else None, fit=dataclasses.replace(x.fit, status=None)
            )
            for x in (new, old)
        ]
        merged = jax.tree.map(lambda new, old: jnp.where(better, new, old), *parts)
        code = worst(
            jnp.where(jnp.any(better), new.fit.status, 0), jnp.where(jnp.all(better), 0, old.fit.status)
        )
        merged = dataclasses.replace(
            merged, grid=merged.grid if search else new.grid, fit=dataclasses.replace(merged.fit, status=code)
        )
        return (merged, worst(seen, status)), None

    blank, status = jax.tree.map(jnp.zeros_like, jax.eval_shape(candidate, candidates[0]))
    start = dataclasses.replace(blank, score=blank.score + jnp.nan), status
    (best, status), _ = lax.scan(jax.checkpoint(keep_better), start, candidates)
    problem = scorer.cleaned()[0].problem
    fit = dataclasses.replace(best.fit, _model=Predictor.of(problem.data, problem.model))
    return dataclasses.replace(best, fit=fit), status


class _Choice(NamedTuple):
    """For each target, or for all together."""

    parameter: Array
    statistic: Float[Array, " t"]
    at_edge: Bool[Array, " t"]


def _choose(scorer: Scorer, search: bool, rule: Rule, per_target: bool) -> tuple[Selection, Array]:
    scorer, grid = scorer.cleaned()
    scorer, grid = search_grid(scorer) if search else (scorer.prepared(grid.reshape(-1, 1)), grid)
    statistics, status = scorer.scores(grid.reshape(-1, 1), per_target)
    scores = poison(scorer.criterion._finish(statistics), status != Status.OK)

    filter = scorer.filter._with(frozen(grid).ravel())
    order = jnp.arange(grid.size) if search else jnp.lexsort((filter._strength(), filter._is_valid()))
    curve = _Curve(
        scorer, grid.ravel()[order], *frozen((statistics[order], scores[order])), search, per_target
    )
    minima = jax.vmap(rules.minima, 1)(curve.scores)
    place = minima.smoothest if rule == "smoothest" else minima.least
    choice = curve.minimum(place)
    if rule == "one_se":
        choice = curve.within(choice, place, scorer.standard_error(choice.parameter[None], per_target))

    def statistic(args: tuple[Scorer, Array]) -> Array:
        return args[0].scores(args[1][None], per_target)[0][0]

    args = scorer, choice.parameter
    exact = not search or scorer.analytic or scorer.stepwise
    failed = jnp.all(~(curve.scores < jnp.inf), 0)
    score = scorer.criterion._finish(known(statistic, args, choice.statistic) if exact else statistic(args))
    score = poison(score, jnp.isnan(curve.take(curve.scores, place)))

    # With no score at all, the most regularized fit stands in, and its status says so.
    reason = jnp.max(jnp.where(failed, worst(jnp.min(status, 0), flag(True, Status.UNRESOLVED)), 0))
    fit = scorer.fit(choice.parameter if per_target else choice.parameter[0], per_target)
    parts = poison((fit.coef, fit.intercept, fit.norm), is_bad(reason))
    fit = dataclasses.replace(
        fit, coef=parts[0], intercept=parts[1], norm=parts[2], status=worst(fit.status, reason)
    )

    results = choice.parameter, score, choice.at_edge | scorer.criterion._is_doubtful(score), minima.number
    parameter, score, at_edge, count = results if per_target else (x[0] for x in results)
    scores = scores.reshape(grid.shape + scores.shape[1:] * per_target)
    selection = Selection(fit, parameter, score, grid, scores, at_edge, count)
    # A search passes over what it cannot score, but not over a route that was not trusted.
    return selection, worst(fit.status, jnp.max(flag(status == RETRY, RETRY) if search else status))


class _Curve(NamedTuple):
    """The scores of a grid, from the least regularized entry to the most."""

    scorer: Scorer
    grid: Array
    statistics: Float[Array, "l t"]
    scores: Float[Array, "l t"]
    search: bool
    per_target: bool

    def take(self, values: Array, place: Int[Array, " t"]) -> Array:
        return jnp.take_along_axis(values, place[None], 0)[0]

    def minimum(self, place: Int[Array, " t"]) -> _Choice:
        """The minimum at this place, polished if this is a search."""
        at_edge, level = jax.vmap(rules.at_edge, (1, 0))(self.scores, place), self.scorer.criterion._level
        choice = _Choice(self.grid[place], self.take(self.statistics, place), at_edge)
        if level is None:
            return self._polished(choice, self.grid[jnp.maximum(place - 1, 0)], place, None)
        return self._polished(choice, choice.parameter, place, jnp.full(1, level, self.scores.dtype))

    def within(self, least: _Choice, place: Int[Array, " t"], margin: Float[Array, " t"]) -> _Choice:
        """The most regularized parameter whose score is within `margin` of the least."""
        level = least.statistic + margin
        near = jnp.maximum(
            jax.vmap(rules.last, 1)((self.scores <= level) | (jnp.arange(len(self.grid))[:, None] == place)),
            place,
        )
        open_ended = ~jnp.isfinite(
            self.take(jnp.pad(self.scores, ((0, 1), (0, 0)), constant_values=jnp.nan), near + 1)
        )
        choice = _Choice(self.grid[near], self.take(self.statistics, near), open_ended)
        choice = self._polished(
            choice, jnp.where(near == place, least.parameter, choice.parameter), near, level
        )
        return choice._replace(at_edge=open_ended | least.at_edge)

    def _polished(self, choice: _Choice, low: Array, place: Array, level: Array | None) -> _Choice:
        if not self.search or self.scorer.stepwise:
            return choice
        # At an edge the stretch shrinks to a point, where the score is known to exist.
        high = self.grid[jnp.minimum(place + 1, len(self.grid) - 1)]
        low, high = (jnp.where(choice.at_edge, choice.parameter, end) for end in (low, high))
        parameter, statistic = polish(
            lambda lam: self.scorer.scores(lam, self.per_target)[0], low, high, level
        )
        found = ~choice.at_edge & jnp.isfinite(statistic)
        return _Choice(
            jnp.where(found, parameter, choice.parameter),
            jnp.where(found, statistic, choice.statistic),
            choice.at_edge,
        )
