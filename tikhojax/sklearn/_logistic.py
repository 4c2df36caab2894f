"""Logistic regression with its C chosen by cross-validation."""

import dataclasses
import numbers
from typing import Any, Self

import numpy as np
from sklearn import linear_model
from sklearn.metrics import get_scorer
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from .._solvers.tikhonov import tikhonov
from ..losses import Logistic, Softmax
from ._data import Data, Estimator, as_grid, groups_of, scored, supported, validated


class LogisticRegressionCV(Estimator, linear_model.LogisticRegressionCV):
    """Minimize C Σ sᵢℓᵢ + ½‖w‖² for the best of `Cs` or `alphas`, as scikit-learn's estimator does.

    Only the ℓ2 penalty is supported, and several classes are always multinomial. `solver` may be "auto",
    "lbfgs", "newton-cg" or "newton-cholesky"; each means `tikhonov`, which solves for every C at once. It
    runs to convergence, whatever `tol` is, within `max_iter` steps. `n_iter_` holds ones.

    >>> import numpy as np
    >>> from tikhojax.sklearn import LogisticRegressionCV
    >>> X, y = np.float32([[0], [1], [2], [3], [4], [5]]), ["a", "a", "b", "a", "b", "b"]
    >>> print(LogisticRegressionCV(Cs=[1.0], cv=3).fit(X, y).predict_proba([[2.5]]).round(3))
    [[0.5 0.5]]
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose `C_` and fit. `params` may hold the `groups` for a splitter."""
        X, y, weights = validated(self, X, y, sample_weight)
        supported(self, solver=("lbfgs", "newton-cg", "newton-cholesky", "auto"))
        supported(self, dual=(False, "deprecated"), intercept_scaling=(1, "deprecated"))
        supported(self, penalty=("l2", "deprecated"), l1_ratios=(None, (0,), "warn"))
        supported(self, multi_class=("auto", "deprecated"))
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        counts = np.bincount(labels, weights)
        if np.count_nonzero(counts) < 2:
            raise ValueError(
                "The data must hold at least 2 classes with some weight, but hold only one class."
            )
        if self.class_weight == "balanced":
            balance = counts.sum() / (len(counts) * np.where(counts > 0, counts, np.inf))
        else:
            balance = compute_class_weight(self.class_weight, classes=self.classes_, y=y)

        by_alpha = isinstance(self.Cs, str)  # From scikit-learn 1.10, `alphas` = 1/`Cs` takes their place.
        name = "alphas" if by_alpha else "Cs"
        given = getattr(self, name)
        if not by_alpha and not np.array_equal(getattr(self, "alphas", 10), 10):
            raise ValueError("Set either `alphas` or `Cs`, not both.")
        grid = (
            np.logspace(-4, 4, given)[:: -1 if by_alpha else 1]
            if isinstance(given, numbers.Integral)
            else as_grid(given, name)
        )
        if not np.all(grid > 0):
            raise ValueError(f"`{name}` must be positive, got {given!r}.")
        Cs = 1 / grid if by_alpha else grid

        data, paths, scores = Data(X, labels, weights, self.fit_intercept), [], []
        scorer = get_scorer("accuracy" if self.scoring in (None, "warn") else self.scoring)
        model = self._stand_in(data)
        for train, test, truth in data.folds(self, y, groups_of(params)):
            paths.append(self._path(train, balance, Cs))
            if hasattr(self, "alphas"):  # From scikit-learn 1.10, the class weights count in the score too.
                test = self._balanced(test, balance)
            scores.append([scored(scorer, model._adopt(w), test.X, truth, test.weights) for w in paths[-1]])
        paths, scores = np.array(paths), np.array(scores)  # Folds, then Cs.

        if self.refit:
            C = Cs[np.argmax(scores.sum(0))]
            self._adopt(self._path(data, balance, C[None])[0])
        else:
            best = np.argmax(scores, 1)
            C = 1 / grid[best].mean() if by_alpha else Cs[best].mean()
            self._adopt(paths[np.arange(len(best)), best].mean(0))
        self._record(Cs, C, paths, scores)
        return self

    def _balanced(self, data: Data, balance: np.ndarray) -> Data:
        if self.class_weight is None:
            return data
        return dataclasses.replace(
            data, weights=balance[data.Y] * (1 if data.weights is None else data.weights)
        )

    def _path(self, data: Data, balance: np.ndarray, Cs: np.ndarray) -> np.ndarray:
        """The coefficients, with any intercept in the last column: (Cs, classes or 1, columns)."""
        data = self._balanced(data, balance)
        loss = Logistic() if len(self.classes_) == 2 else Softmax(len(self.classes_))
        coef, intercept = data.solve(tikhonov, 1 / (2 * Cs), loss=loss, max_steps=self.max_iter)
        return np.concatenate([coef, intercept[..., None]], -1) if self.fit_intercept else coef

    def _adopt(self, w: np.ndarray) -> Self:
        self.coef_ = w[:, :-1] if self.fit_intercept else w
        self.intercept_ = w[:, -1] if self.fit_intercept else np.zeros(len(w), w.dtype)
        return self

    def _record(self, Cs: np.ndarray, C: float, paths: np.ndarray, scores: np.ndarray) -> None:
        """The attributes of the search, in whichever of its two layouts scikit-learn is using."""
        ratios = None if isinstance(self.l1_ratios, str) else self.l1_ratios
        self.l1_ratios_ = np.array([None] if ratios is None else ratios)
        # Versions from before the switch between the layouts still have `multi_class`.
        legacy = getattr(self, "use_legacy_attributes", hasattr(self, "multi_class")) in (True, "warn")
        classes = self.classes_[-len(self.coef_) :]
        chosen = np.full(len(classes), C) if legacy else float(C)
        if hasattr(self, "alphas"):  # There `Cs_` and `C_` are properties that warn.
            self._Cs_, self._C_, self.alphas_, self.alpha_ = Cs, chosen, 1 / Cs, 1 / chosen
            self.solver_ = "newton-cg" if self.solver == "auto" else self.solver
        else:
            self.Cs_, self.C_ = Cs, chosen
        if not legacy:
            self.l1_ratio_ = 0.0
            self.coefs_paths_, self.scores_ = paths[:, None], scores[:, None]
            self.n_iter_ = np.ones(self.scores_.shape, int)
            return
        if ratios is not None:
            paths, scores = paths[:, :, None], scores[:, :, None]
        self.l1_ratio_ = np.tile(self.l1_ratios_, len(classes))
        self.coefs_paths_ = dict(zip(classes, np.moveaxis(paths, -2, 0), strict=True))
        self.scores_, self.n_iter_ = dict.fromkeys(classes, scores), np.ones((1, *scores.shape), int)
