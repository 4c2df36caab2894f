"""Choosing ridge's alpha as scikit-learn does: by leave-one-out, or over a splitter's folds."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.metrics import get_scorer

from .._base.jit import compiled
from .._linear.problem import Problem
from .._model.checks import Options
from .._selection.select import select
from .._solvers.gather import gather
from .._solvers.ridge import ridge
from ..criteria import LOO
from ..filters import _tikhonov
from ._data import Data, Path, as_grid, groups_of, scored


class _Known(BaseEstimator):
    """Hands a scorer predictions that are already made, and are passed in place of X."""

    def predict(self, X: np.ndarray) -> np.ndarray:
        return X


class _KnownValues(RegressorMixin, _Known):
    pass


class _KnownMargins(ClassifierMixin, _Known):
    def __init__(self, classifier: Any) -> None:
        self.classifier, self.classes_ = classifier, classifier.classes_

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        return X

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.classifier._label_binarizer.inverse_transform(X)


class _Choice(NamedTuple):
    place: np.ndarray  # Among the alphas: a scalar, or one for each target.
    score: np.ndarray
    model: Path


def search(estimator: Any, data: Data, y: np.ndarray, params: dict[str, Any]) -> None:
    """Give the estimator its best model, `alpha_`, `best_score_`, and `cv_results_` if it keeps them."""
    alphas, groups = as_grid(estimator.alphas, "alphas"), groups_of(params)
    for name in ("store_cv_results", "alpha_per_target"):
        if estimator.cv is not None and getattr(estimator, name, False):
            raise ValueError(f"`cv` and {name}=True are incompatible: it is for leave-one-out, cv=None.")
    each = bool(getattr(estimator, "alpha_per_target", False)) and data.Y.shape[1] > 1

    if estimator.cv is not None:
        scores = [_fold_scores(estimator, *fold, alphas) for fold in data.folds(estimator, y, groups)]
        used, choice = data, _by_scores(data, alphas, np.mean(scores, 0))
    elif len(y) < 2:
        raise ValueError("Leave-one-out needs at least 2 samples, got 1 sample.")
    elif estimator.scoring is None and not estimator.store_cv_results:
        choice = _by_squared_error(used := data.dense(), alphas, each)
    else:
        choice = _by_scores(used := data.dense(), alphas, _left_out_scores(estimator, used, y, alphas, each))
    estimator.alpha_, estimator.best_score_ = alphas[choice.place], choice.score[()]
    coef, intercept = (x[0] for x in choice.model)
    estimator._adopt(coef if used.kernel == data.kernel else coef @ data.X, intercept, y)


def _by_scores(data: Data, alphas: np.ndarray, scores: np.ndarray) -> _Choice:
    index = np.argmax(np.where(np.isnan(scores), -np.inf, scores), 0)
    model = data.solve(ridge, np.atleast_1d(alphas[index]), per_target=scores.ndim == 2)
    return _Choice(index, np.take_along_axis(scores, index[None], 0)[0], model)


def _by_squared_error(data: Data, alphas: np.ndarray, each: bool) -> _Choice:
    (X, Y, lam), options = data.arguments(alphas)
    best, (n, t) = select(X, Y, lam, LOO(), per_target=each, **options), data.Y.shape
    score, chosen = np.asarray(best.score, float), np.asarray(best.parameter)
    score, chosen = (score[:t], chosen[:t]) if each else (score * Y.shape[1] / t, chosen)
    index = np.argmax(lam.astype(chosen.dtype) == chosen[..., None], -1)
    return _Choice(index, -np.asarray(score * data.total / n), data.path(best.fit))


@compiled()
def _left_out(problem: Problem, lam: Any) -> Array:
    problem = problem.cleaned().factored(_tikhonov(lam), rows=True)
    modes = problem.system.modes(problem.factor, problem.data.Y)
    return jax.lax.map(lambda lam: modes.view(_tikhonov(lam)).left_out, lam)


def _left_out_scores(estimator: Any, data: Data, y: np.ndarray, alphas: np.ndarray, each: bool) -> np.ndarray:
    (X, Y, lam), options = data.arguments(alphas)
    problem, (n, t) = gather(X, Y, "spectrum", Options(**options)), data.Y.shape
    residuals = np.asarray(_left_out(problem, lam.astype(problem.dtype)))[: len(alphas), :t, :n].T
    if estimator.scoring is None:
        results = residuals**2 * (1 if data.weights is None else data.weights[:, None, None])
        scores = -results.mean(0 if each else (0, 1)).T
    else:
        results, scorer = data.Y[..., None] - residuals, get_scorer(estimator.scoring)
        known = _KnownMargins(estimator) if is_classifier(estimator) else _KnownValues()
        pairs = (
            [(results[:, j], y[:, j]) for j in range(t)]
            if each
            else [(results[:, 0] if t == 1 else results, y)]
        )
        scores = [
            [scored(scorer, known, f[..., k], y, data.weights) for f, y in pairs] for k in range(len(alphas))
        ]
        scores = np.array(scores) if each else np.ravel(scores)
    if estimator.store_cv_results:
        estimator.cv_results_ = results[:, 0] if y.ndim == 1 and not is_classifier(estimator) else results
    return scores


def _fold_scores(estimator: Any, train: Data, test: Data, y: np.ndarray, alphas: np.ndarray) -> list[float]:
    scorer = get_scorer(estimator.scoring or ("accuracy" if is_classifier(estimator) else "r2"))
    model, scores = estimator._stand_in(train), []
    for coef, intercept in zip(*train.solve(ridge, alphas), strict=True):
        model._adopt(coef, intercept, y)
        scores.append(scored(scorer, model, test.X, y, test.weights))
    return scores
