"""Choosing ridge's alpha as scikit-learn does: by leave-one-out, or over a splitter's folds."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.metrics import get_scorer

from .._base.status import Status, first, flag, worst
from .._model.checks import Options
from .._plan.call import Call, Reported
from .._plan.problem import Problem
from .._selection.select import select
from .._solvers.gather import gather
from .._solvers.ridge import ridge
from ..criteria import LOO
from ..filters import _tikhonov
from ._data import Data, Path, as_grid
from ._scoring import Scoring
from ._status import report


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


def search(estimator: Any, data: Data, X: Any, y: Any, params: dict[str, Any], given: tuple = ()) -> None:
    """Give the estimator its best model, `alpha_`, `best_score_`, and `cv_results_` if it keeps them.

    Where the X and y that were `given` to `fit` are data frames, the folds are scored on those.
    """
    alphas = as_grid(estimator.alphas, "alphas")
    scorer = get_scorer(estimator.scoring or ("accuracy" if is_classifier(estimator) else "r2"))
    scoring = Scoring.of(estimator, scorer, X, y, data.weights, params)
    for name in ("store_cv_results", "alpha_per_target"):
        if estimator.cv is not None and getattr(estimator, name, False):
            raise ValueError(f"`cv` and {name}=True are incompatible: it is for leave-one-out, cv=None.")
    each = bool(getattr(estimator, "alpha_per_target", False)) and data.Y.shape[1] > 1

    if estimator.cv is not None:
        frames = {k: v for k, v in zip("Xy", given, strict=False) if {"columns", "iloc"} & set(dir(v))}
        scores = list(_fold_scores(estimator, data, scoring._replace(**frames), alphas))
        used, choice = data, _by_scores(data, alphas, np.mean(scores, 0))
    elif len(y) < 2:
        raise ValueError("Leave-one-out needs at least 2 samples, got 1 sample.")
    elif estimator.scoring is None and not estimator.store_cv_results:
        choice = _by_squared_error(used := data.dense(), alphas, each)
    else:
        scores = _left_out_scores(estimator, used := data.dense(), scoring, alphas, each)
        choice = _by_scores(used, alphas, scores, default=np.argmax(alphas))
    estimator.alpha_, estimator.best_score_ = alphas[choice.place], choice.score[()]
    coef, intercept = (x[0] for x in choice.model)
    coef = coef if used.kernel == data.kernel else coef @ data.X
    estimator._adopt(coef.astype(data.X.dtype), intercept.astype(data.X.dtype), y)


def _by_scores(data: Data, alphas: np.ndarray, scores: np.ndarray, default: Any = 0) -> _Choice:
    """The best alpha, or where none has a score, the one at the index `default`."""
    missing = np.isnan(scores)
    index = np.where(missing.all(0), default, np.argmax(np.where(missing, -np.inf, scores), 0))
    model = data.solve(ridge, np.atleast_1d(alphas[index]), per_target=scores.ndim == 2)
    return _Choice(index, np.take_along_axis(scores, index[None], 0)[0], model)


def _by_squared_error(data: Data, alphas: np.ndarray, each: bool) -> _Choice:
    (X, Y, lam), options = data.arguments(alphas)
    best, (n, t) = select(X, Y, lam, LOO(), per_target=each, **options), data.Y.shape
    score, chosen = np.asarray(best.score, float), np.asarray(best.parameter)
    score, chosen = (score[:t], chosen[:t]) if each else (score * Y.shape[1] / t, chosen)
    index = np.argmax(lam.astype(chosen.dtype) == chosen[..., None], -1)
    return _Choice(index, -np.asarray(score * data.total / n), data.path(best.fit))


def _left_out(problem: Problem, lam: Any) -> Reported:
    """The leave-one-out residuals, and the status, at each λ."""
    problem = problem.cleaned().factored(_tikhonov(lam), rows=True)
    modes = problem.modes(problem.data.Y)
    residuals = jax.lax.map(lambda lam: modes.view(_tikhonov(lam)).left_out, lam)
    status = worst(problem.status(), problem.factor.status(_tikhonov(lam)))
    return Reported(residuals, first(status, flag(~jnp.isfinite(residuals).all((1, 2)), Status.OUT_OF_RANGE)))


def _left_out_scores(estimator: Any, data: Data, scoring: Scoring, alphas: Any, each: bool) -> np.ndarray:
    (X, Y, lam), options = data.arguments(alphas)
    problem, (n, t) = gather(X, Y, "spectrum", Options(**options)), data.Y.shape
    residuals, status = (
        np.asarray(x)[: len(alphas)] for x in Call(_left_out, (problem, lam.astype(problem.dtype))).run()
    )
    report(status, "leave-one-out", "alpha", alphas)
    residuals = np.where(status == Status.OK, residuals[:, :t, :n].T, np.nan)
    weights = np.ones(n) if data.weights is None else data.weights
    if estimator.scoring is None:
        results = residuals**2 * weights[:, None, None]
        scores = -results.mean(0 if each else (0, 1)).T
    else:
        results = data.Y[..., None] - residuals
        if not weights.all():  # The fit to all the rows is the one that leaves out a row of weight zero.
            coef, intercept = data.solve(ridge, alphas)
            results[weights == 0] = (coef @ data.X[weights == 0].T + intercept[..., None]).T
        results[data.masked] = results[..., status != Status.OK] = np.nan
        known = _KnownMargins(estimator) if is_classifier(estimator) else _KnownValues()
        test = scoring._replace(X=results).part(data.unmasked(np.arange(n)))
        scores = np.full((len(alphas), t if each else 1), np.nan)
        for k in np.flatnonzero(status == Status.OK):
            f = test.X[..., k]
            pairs = zip(f.T, test.y.T, strict=True) if each else [(f[:, 0] if t == 1 else f, test.y)]
            scores[k] = [test._replace(X=f, y=y).scored(known) for f, y in pairs]
        scores = scores if each else scores[:, 0]
    if estimator.store_cv_results:
        flat = scoring.y.ndim == 1 and not is_classifier(estimator)
        estimator.cv_results_ = (results[:, 0] if flat else results).astype(scoring.X.dtype, copy=False)
    return scores


def _fold_scores(estimator: Any, data: Data, scoring: Scoring, alphas: np.ndarray) -> Iterator[list[float]]:
    # A metric reads only predictions, so for one the kernel need not be evaluated again at each alpha.
    metric = hasattr(scoring.scorer, "_score_func")
    precomputed = data.kernel and (metric or estimator.kernel == "precomputed")
    for train, train_rows, rows in scoring.folds(estimator, data):
        test, scores = scoring.part(rows), []
        test = test._replace(X=data.part(rows, train_rows).X) if precomputed else test
        model = estimator._stand_in(test.X)
        if precomputed:
            model.kernel, model.X_fit_, model.n_features_in_ = "precomputed", train.X, len(train.X)
        elif data.kernel:
            model.X_fit_ = model.X_fit_[train_rows]
        for model.alpha, coef, intercept in zip(alphas, *train.solve(ridge, alphas), strict=True):
            model._adopt(coef, intercept, test.y)
            scores.append(test.scored(model))
        yield scores
