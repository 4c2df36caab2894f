"""Kernel ridge regression with its alpha chosen by cross-validation."""

from typing import Any, Self

import numpy as np
import scipy.sparse
from sklearn import kernel_ridge, linear_model

from ._data import Data, Estimator, validated
from ._search import search

_PLAIN, _SEARCH = kernel_ridge.KernelRidge._parameter_constraints, linear_model.RidgeCV._parameter_constraints


class KernelRidgeCV(Estimator, kernel_ridge.KernelRidge):
    """scikit-learn's `KernelRidge`, α = (K + alpha·I)⁻¹y, with the best of `alphas` chosen as by `RidgeCV`.

    It has the parameters of both, and the attributes `dual_coef_`, `X_fit_`, `intercept_`, `alpha_` and
    `best_score_`. As in `KernelRidge`, the kernel is linear and there is no intercept unless you ask.

    >>> import numpy as np
    >>> from tikhojax.sklearn import KernelRidgeCV
    >>> X = np.linspace(0, 6, 30, dtype="float32")[:, None]
    >>> model = KernelRidgeCV([1e-2, 1, 100], kernel="rbf", gamma=0.5).fit(X, np.sin(X[:, 0]))
    >>> print(model.alpha_, model.predict([[np.pi / 2]]).round(2))
    0.01 [1.]
    """

    _parameter_constraints = {  # noqa: RUF012
        name: constraint
        for name, constraint in (_PLAIN | _SEARCH).items()
        if name not in ("alpha", "gcv_mode")
    }

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        kernel: Any = "linear",
        gamma: float | None = None,
        degree: Any = 3,
        coef0: Any = 1,
        kernel_params: dict[str, Any] | None = None,
        fit_intercept: bool = False,
        scoring: Any = None,
        cv: Any = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
    ) -> None:
        self.alphas = alphas
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.store_cv_results = store_cv_results
        self.alpha_per_target = alpha_per_target

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> Self:
        """Choose `alpha_` and fit. `params` may hold the `groups` for a splitter, or metadata to route."""
        given = X, y
        X, y, weights, masked = validated(self, X, y, sample_weight, multi_output=True, y_numeric=True)
        K: Any = self._get_kernel(X)
        K, self.X_fit_ = K.toarray() if scipy.sparse.issparse(K) else K, X
        data = Data(K, y.reshape(len(y), -1), weights, self.fit_intercept, masked, kernel=True)
        search(self, data, X, y, params, given)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The fitted function at the rows of X."""
        return super().predict(X) + self.intercept_

    def get_metadata_routing(self) -> Any:
        """How `fit` routes metadata to the scorer and the splitter: as `RidgeCV` does."""
        router: Any = linear_model.RidgeCV(scoring=self.scoring, cv=self.cv).get_metadata_routing()
        router.owner = type(self).__name__
        return router.add_self_request(self)

    def _adopt(self, coef: np.ndarray, intercept: np.ndarray, y: np.ndarray) -> None:
        self.dual_coef_, self.intercept_ = (coef[0], intercept[0]) if y.ndim == 1 else (coef.T, intercept)
