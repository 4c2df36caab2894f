"""The linear estimators with the squared loss."""

import dataclasses
import warnings
from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn import linear_model
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import column_or_1d
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets

from .._solvers.ridge import ridge
from .._solvers.tikhonov import tikhonov
from ._data import Data, Estimator, Path, as_grid, validated
from ._search import search


class _Linear(Estimator):
    fit_intercept: bool

    def _adopt(self, coef: np.ndarray, intercept: np.ndarray, y: np.ndarray) -> None:
        self.coef_ = coef[0] if len(coef) == 1 else coef
        flat = y.ndim == 1 and not hasattr(self, "classes_")
        self.intercept_ = (intercept[0] if flat else intercept) if self.fit_intercept else 0.0


class Ridge(_Linear, linear_model.Ridge):
    """Minimize Σ sᵢ(xᵢ·w + b − yᵢ)² + alpha ‖w‖², as scikit-learn's `Ridge` does.

    Every `solver` leads to the same minimum: "svd" forces that factorization, and the others mean "auto".
    `positive` goes with "auto" or "lbfgs". Every solve runs to convergence, whatever `tol` is, and its steps
    are not counted: `n_iter_` is 1. `max_iter` applies with `positive`.

    >>> import numpy as np
    >>> from tikhojax.sklearn import Ridge
    >>> print(Ridge(alpha=2.0).fit(np.float32([[-1], [1]]), [0, 4]).predict([[3]]).round(3))
    [5.]
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X of shape (n, d) and y of shape (n,) or (n, t)."""
        X, y, weights, masked = validated(self, X, y, sample_weight, multi_output=True, y_numeric=True)
        if self.solver != "auto" and self.positive != (self.solver == "lbfgs"):
            raise ValueError(f"solver={self.solver!r} does not support positive={self.positive}. Use 'auto'.")
        data = Data(X, y.reshape(len(y), -1), weights, self.fit_intercept, masked)
        alphas = as_grid(self.alpha, "alpha")
        t = data.Y.shape[1]
        if len(alphas) not in (1, t):
            raise ValueError(
                f"`alpha` must be one number, or one for each of the {t} targets; got {len(alphas)}."
            )
        if self.positive:
            limit = {} if self.max_iter is None else {"max_steps": self.max_iter}
            values, index = np.unique(np.broadcast_to(alphas, t), return_inverse=True)
            data = dataclasses.replace(data, grid_width=1)  # Each λ costs a solve for every target.
            path = data.solve(tikhonov, values, bounds=(0, None), **limit)
            path = Path(*(x[index, np.arange(t)][None] for x in path))
        else:
            method = "svd" if self.solver == "svd" else "auto"
            path = data.solve(ridge, alphas, per_target=len(alphas) > 1, method=method)
        self._adopt(path.coef[0], path.intercept[0], y)
        self.solver_, self.n_iter_ = self.solver, np.ones(t, int)
        return self


class RidgeCV(_Linear, linear_model.RidgeCV):
    """`Ridge` with the best of `alphas`, by exact leave-one-out or by `cv`, as scikit-learn's `RidgeCV`.

    One factorization serves all the alphas, in each fold. `gcv_mode` has no effect on the answer.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose `alpha_` and fit. `params` may hold the `groups` for a splitter, or metadata to route."""
        given = X, y
        X, y, weights, masked = validated(self, X, y, sample_weight, multi_output=True, y_numeric=True)
        if self.gcv_mode == "svd" and self.cv is None and scipy.sparse.issparse(X):
            text = "The 'svd' mode is not supported for sparse X in scikit-learn. Leave `gcv_mode` unset."
            warnings.warn(text, FutureWarning, stacklevel=2)
        search(self, Data(X, y.reshape(len(y), -1), weights, self.fit_intercept, masked), X, y, params, given)
        return self


class RidgeClassifierCV(_Linear, linear_model.RidgeClassifierCV):
    """`RidgeCV` on targets of ±1, one for each class or label, as scikit-learn's `RidgeClassifierCV`.

    >>> import numpy as np
    >>> from tikhojax.sklearn import RidgeClassifierCV
    >>> model = RidgeClassifierCV().fit(np.float32([[0], [1], [4], [5]]), ["no", "no", "yes", "yes"])
    >>> print(model.predict([[2], [3]]))
    ['no' 'yes']
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose `alpha_` and fit. `params` may hold the `groups` for a splitter, or metadata to route."""
        X, y, weights, masked = validated(self, X, y, sample_weight, multi_output=True)
        check_classification_targets(y)
        self._label_binarizer = LabelBinarizer(neg_label=-1)
        Y = np.asarray(self._label_binarizer.fit_transform(y))
        self.classes_ = self._label_binarizer.classes_
        if not self._label_binarizer.y_type_.startswith("multilabel"):
            y = column_or_1d(y, warn=True)
        if self.class_weight:
            rows, balance = np.delete(np.arange(len(y)), masked), np.zeros(len(y))
            balance[rows] = compute_sample_weight(self.class_weight, y[rows])
            weights = balance * (1 if weights is None else weights)
        search(self, Data(X, Y, weights, self.fit_intercept, masked), X, y, params)
        return self
