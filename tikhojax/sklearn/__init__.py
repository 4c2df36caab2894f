"""scikit-learn's estimators, solved by tikhojax. They need `pip install "tikhojax[sklearn]"`.

Parameters, conventions and fitted attributes are scikit-learn's, so changing the import is enough. A setting
that is not supported raises when `fit` is called. Fitted attributes are NumPy arrays.

>>> import numpy as np
>>> from tikhojax.sklearn import RidgeCV
>>> X, y = np.float32([[0, 0], [0, 1], [1, 0], [1, 1]]), [0, -1, 1, 3]
>>> model = RidgeCV(alphas=[0.1, 1, 10, 1000]).fit(X, y)
>>> print(model.alpha_, f"{model.best_score_:.3f}")
10.0 -3.839
"""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ImportError('tikhojax.sklearn needs scikit-learn: pip install "tikhojax[sklearn]".')

from .. import storage
from ._kernel import KernelRidgeCV
from ._logistic import LogisticRegressionCV
from ._ridge import Ridge, RidgeClassifierCV, RidgeCV

__all__ = ["KernelRidgeCV", "LogisticRegressionCV", "Ridge", "RidgeCV", "RidgeClassifierCV"]

storage._register(estimators=True)
