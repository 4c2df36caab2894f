"""Logistic regression with its C chosen by cross-validation."""

import contextlib
import copy
import dataclasses
import numbers
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn import linear_model
from sklearn.metrics import get_scorer
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from .._base.status import Status
from .._solvers.tikhonov import tikhonov
from ..losses import Logistic, Softmax
from ._data import Data, Estimator, Path, as_grid, supported, validated
from ._scoring import Scoring, metric_parameters
from ._status import report


@np.errstate(divide="ignore")
def _reciprocal(alphas: Any) -> Any:
    return 1 / alphas


class _Checked(Exception):
    """As a splitter, it stops scikit-learn's `fit` when the checks are done and nothing is solved yet."""

    def split(self, *args: Any, **params: Any) -> Any:
        raise self

    get_n_splits = split


class LogisticRegressionCV(Estimator, linear_model.LogisticRegressionCV):
    """Minimize C Σ sᵢℓᵢ + ½‖w‖² for the best of `Cs` or `alphas`, as scikit-learn's estimator does.

    Only the ℓ2 penalty is supported, and several classes are always multinomial. Every `solver` means
    `tikhonov`, which solves for every C at once; "liblinear" takes two classes, and penalizes the intercept
    as it does in scikit-learn. It runs to convergence, whatever `tol` is, within `max_iter` steps. `n_iter_`
    holds ones.

    >>> import numpy as np
    >>> from tikhojax.sklearn import LogisticRegressionCV
    >>> X, y = np.float32([[0], [1], [2], [3], [4], [5]]), ["a", "a", "b", "a", "b", "b"]
    >>> print(LogisticRegressionCV(Cs=[1.0], cv=3).fit(X, y).predict_proba([[2.5]]).round(3))
    [[0.5 0.5]]
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose `C_` and fit. `params` may hold the `groups` for a splitter, or metadata to route."""
        X, y, weights, masked = validated(self, X, y, sample_weight)
        zeros = (0,) * max(np.size(self.l1_ratios), 1)
        supported(self, penalty=("l2", "deprecated"), l1_ratios=(None, zeros, "warn"))
        supported(self, multi_class=("auto", "deprecated"))
        self._check_settings()
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        counts = np.bincount(labels, weights)
        if np.count_nonzero(counts) < 2:
            raise ValueError(
                "The data must hold at least 2 classes with some weight, but hold only one class."
            )
        if self.solver == "liblinear" and len(counts) > 2:
            raise ValueError("The 'liblinear' solver does not support multiclass classification.")
        if self.class_weight == "balanced":
            balance = counts.sum() / (len(counts) * np.where(counts > 0, counts, np.inf))
        else:
            balance = compute_class_weight(self.class_weight, classes=self.classes_, y=y)

        by_alpha = isinstance(self.Cs, str)  # From scikit-learn 1.10, `alphas` = 1/`Cs` takes their place.
        name = "alphas" if by_alpha else "Cs"
        given = getattr(self, name)
        grid = (
            np.logspace(-4, 4, given)[:: -1 if by_alpha else 1]
            if isinstance(given, numbers.Integral)
            else as_grid(given, name)
        )
        if not by_alpha and not np.all(grid > 0):
            raise ValueError(f"`Cs` must be positive, got {given!r}.")
        Cs = _reciprocal(grid) if by_alpha else grid

        data, paths, scores = Data(X, labels, weights, self.fit_intercept, masked), [], []
        if hasattr(self, "alphas"):  # From scikit-learn 1.10, the class weights count in the score too.
            weights = self._balanced(data, balance).weights
        scoring, model = Scoring.of(self, self._scorer(), X, y, weights, params), self._stand_in(X)
        for train, _, rows in scoring.folds(self, data):
            paths.append(self._path(train, balance, Cs))
            test = scoring.part(rows)
            scores.append([test.scored(model._at(C)._adopt(w)) for C, w in zip(Cs, paths[-1], strict=True)])
        paths, scores = np.array(paths), np.array(scores)  # Folds, then Cs.

        if self.refit:
            C = Cs[np.argmax(scores.sum(0))]
            self._adopt(self._path(data, balance, C[None])[0])
        else:
            best = np.argmax(scores, 1)
            C = _reciprocal(grid[best].mean()) if by_alpha else Cs[best].mean()
            self._adopt(paths[np.arange(len(best)), best].mean(0))
        self._record(Cs, C, paths, scores)
        return self

    def _check_settings(self) -> None:
        """Raise or warn as scikit-learn does, since the parameters, and their deprecations, are its own."""
        model = copy.copy(self)
        model.cv, model.class_weight = _Checked(), None
        with contextlib.suppress(_Checked):
            linear_model.LogisticRegressionCV.fit(model, [[0.0], [1.0]], [0, 1])

    def _scorer(self) -> Any:
        """The scorer, with its metric told of all the classes, which a fold may lack."""
        scorer: Any = get_scorer("accuracy" if self.scoring in (None, "warn") else self.scoring)
        takes, classes = metric_parameters(scorer), self.classes_
        # From scikit-learn 1.10 the second of two classes is the positive one for every metric.
        if hasattr(scorer, "_kwargs") and ("labels" in takes or hasattr(self, "alphas")):
            told = {"labels": classes} | ({"pos_label": classes[1]} if len(classes) == 2 else {})
            scorer = copy.copy(scorer)
            scorer._kwargs = {name: told[name] for name in takes & told.keys()} | scorer._kwargs
        return scorer

    def _balanced(self, data: Data, balance: np.ndarray) -> Data:
        if self.class_weight is None:
            return data
        return dataclasses.replace(
            data, weights=balance[data.Y] * (1 if data.weights is None else data.weights)
        )

    def _path(self, data: Data, balance: np.ndarray, Cs: np.ndarray) -> np.ndarray:
        """The coefficients, with any intercept in the last column: (Cs, classes or 1, columns)."""
        data = self._balanced(data, balance)
        if self.fit_intercept and self.solver == "liblinear":  # Its intercept is a constant feature's weight.
            scale = 1.0 if isinstance(self.intercept_scaling, str) else self.intercept_scaling
            blocks = data.X, np.full((len(data.Y), 1), scale, data.X.dtype)
            X = scipy.sparse.hstack(blocks, "csr") if scipy.sparse.issparse(data.X) else np.hstack(blocks)
            w = self._solve(dataclasses.replace(data, X=X, intercept=False), Cs).coef
            w[..., -1] *= scale
            return w
        coef, intercept = self._solve(data, Cs)
        return np.concatenate([coef, intercept[..., None]], -1) if self.fit_intercept else coef

    def _solve(self, data: Data, Cs: np.ndarray) -> Path:
        """The minima. With an intercept and an absent class there is none, so these are the limits.

        There that class has probability 0, for which eps stands in, and the others are fitted without it.
        """
        k = len(self.classes_)
        present = (np.bincount(data.Y, data.weights, k) > 0) | (not data.intercept)
        path: Any = {"alphas": 1 / (2 * Cs), "Cs": Cs, "max_steps": self.max_iter}
        if present.all() or not present.any():  # The core refuses weights that are all zero.
            return data.solve(tikhonov, **path, loss=Logistic() if k == 2 else Softmax(k))
        if not self.refit:  # The folds' intercepts will be averaged, so the stand-in for 0 would matter.
            report(np.array(Status.SEPARABLE), "tikhonov", "C", Cs)
        coef = np.zeros((len(Cs), k, data.X.shape[1]), data.X.dtype)
        intercept = np.tile(~present * np.log(np.finfo(coef.dtype).eps), (len(Cs), 1))
        if (count := int(present.sum())) > 1:
            others = dataclasses.replace(data, Y=np.maximum(np.cumsum(present) - 1, 0)[data.Y])
            coef[:, present], intercept[:, present] = others.solve(tikhonov, **path, loss=Softmax(count))
        return Path(coef[:, 1:], np.diff(intercept)) if k == 2 else Path(coef, intercept)

    def _at(self, C: float) -> Self:
        self.C, self.alpha = C, 1 / C
        return self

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
        paths, scores = (np.repeat(x[:, None], len(self.l1_ratios_), 1) for x in (paths, scores))
        if not legacy:
            self.l1_ratio_, self.coefs_paths_, self.scores_ = 0.0, paths, scores
            self.n_iter_ = np.ones(scores.shape, int)
            return
        paths, scores = (x[:, 0] if ratios is None else x.swapaxes(1, 2) for x in (paths, scores))
        self.l1_ratio_ = np.tile(self.l1_ratios_[0] if self.refit else 0.0, len(classes))
        self.coefs_paths_ = dict(zip(classes, np.moveaxis(paths, -2, 0), strict=True))
        self.scores_, self.n_iter_ = dict.fromkeys(classes, scores), np.ones((1, *scores.shape), int)
