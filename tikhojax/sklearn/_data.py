"""From scikit-learn's conventions to the core's, and back.

JAX compiles once for each shape, which takes far longer than solving a small problem. So every small problem
is padded to one shape: with rows of weight zero, columns and targets of zeros, and repeats of the last λ.
"""

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
from sklearn.base import is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from .._model.fit import Fit
from ..kernels import Precomputed

_ROWS, _COLUMNS, _WIDTH = 256, 32, 16  # The shape of a small problem. The last is for targets and for λ.
_MOST_DENSE = 2**26  # A sparse X with more entries than this stays sparse.


def supported(estimator: Any, **choices: Sequence[Any]) -> None:
    """Raise unless each named parameter is one of its choices."""
    for name, allowed in choices.items():
        value = getattr(estimator, name, allowed[0])
        if not any(np.array_equal(value, choice) for choice in allowed):
            raise ValueError(
                f"tikhojax's {type(estimator).__name__} does not support {name}={value!r}. "
                f"Use {' or '.join(map(repr, allowed))}."
            )


def validated(estimator: Any, X: Any, y: Any, sample_weight: Any, **checks: Any) -> tuple[Any, Any, Any]:
    """X, y and the weights after scikit-learn's checks, which also record the features' names."""
    estimator._validate_params()
    X, y = validate_data(estimator, X, y, accept_sparse="csr", dtype=[np.float64, np.float32], **checks)
    if jax.dtypes.canonicalize_dtype(X.dtype) != X.dtype:
        warnings.warn(
            f"{type(estimator).__name__} will compute in float32, though scikit-learn would use float64 for "
            "this X. For float64, call jax.config.update('jax_enable_x64', True) first, or set "
            "JAX_ENABLE_X64=1. To keep float32 and silence this, pass X.astype('float32').",
            stacklevel=3,
        )
    if sample_weight is None:
        return X, y, None
    s = np.full(len(y), sample_weight) if np.isscalar(sample_weight) else sample_weight
    s = check_array(s, ensure_2d=False, input_name="sample_weight").astype(float)
    if s.shape != (len(y),):
        raise ValueError(f"`sample_weight` must have shape ({len(y)},), got {s.shape}.")
    if np.any(s < 0) or not np.any(s):
        raise ValueError("`sample_weight` must not be negative, and not every weight may be zero.")
    return X, y, s


def as_grid(values: Any, name: str) -> np.ndarray:
    """One or more strengths of regularization."""
    grid = np.atleast_1d(np.asarray(values, float))
    if grid.ndim != 1 or not grid.size or not np.all(grid >= 0):
        raise ValueError(f"`{name}` must be one or more numbers that are not negative, got {values!r}.")
    return grid


def groups_of(params: dict[str, Any]) -> Any:
    """The `groups` for a splitter, which is all that `fit` passes on."""
    if unknown := sorted(params.keys() - {"groups"}):
        raise TypeError(f"`fit` takes `sample_weight` and `groups`; it does not support {unknown}.")
    return params.get("groups")


def scored(scorer: Callable[..., Any], model: Any, X: Any, y: Any, weights: np.ndarray | None) -> float:
    """A scorer's verdict, with the weights if it takes them."""
    metric = getattr(scorer, "_score_func", scorer)
    takes = {"sample_weight", "kwargs"} & inspect.signature(metric).parameters.keys()
    return float(scorer(model, X, y, **({"sample_weight": weights} if takes and weights is not None else {})))


class Path(NamedTuple):
    """Fitted models along the first axis, each as scikit-learn lays it out."""

    coef: np.ndarray  # (k, t, d)
    intercept: np.ndarray  # (k, t)


@dataclasses.dataclass(frozen=True)
class Data:
    """A training set. `Y` has a column for each target, or is a vector of class numbers."""

    X: Any
    Y: np.ndarray
    weights: np.ndarray | None
    intercept: bool
    kernel: bool = False  # Whether X is a kernel matrix.
    least_rows: int = 0  # Pad to this many, so that all the folds have one shape.

    @property
    def total(self) -> float:
        """Σs, the ratio of scikit-learn's alpha to λ."""
        return len(self.Y) if self.weights is None else float(self.weights.sum())

    def dense(self) -> "Data":
        """These data with no sparse X. A large, wide one gives way to its linear kernel's matrix."""
        if not scipy.sparse.issparse(self.X):
            return self
        n, d = self.X.shape
        wide = d > n and n * d > _MOST_DENSE
        return dataclasses.replace(self, X=(self.X @ self.X.T if wide else self.X).toarray(), kernel=wide)

    def part(self, rows: np.ndarray, train: np.ndarray) -> "Data":
        """Some of the rows, for a model that is trained on the rows `train`."""
        X = self.X[np.ix_(rows, train)] if self.kernel else self.X[rows]
        weights = None if self.weights is None else self.weights[rows]
        return dataclasses.replace(self, X=X, Y=self.Y[rows], weights=weights)

    def folds(self, estimator: Any, y: np.ndarray, groups: Any) -> Iterator[tuple["Data", "Data", Any]]:
        """The training set, the test set and the test set's y, for each of the estimator's splits."""
        splitter: Any = check_cv(estimator.cv, y, classifier=is_classifier(estimator))
        rows = np.arange(len(y))
        splits = [(rows[train], rows[test]) for train, test in splitter.split(self.X, y, groups)]
        if not splits:
            raise ValueError("`cv` gave no splits. A generator can be used only once: make it a list.")
        largest = max(len(train) for train, _ in splits)
        for train, test in splits:
            yield (
                dataclasses.replace(self.part(train, train), least_rows=largest),
                self.part(test, train),
                y[test],
            )

    def arguments(self, alphas: np.ndarray) -> tuple[tuple[Any, np.ndarray, np.ndarray], dict[str, Any]]:
        """X, y and λ, and the options, for a function of the core."""
        (n, d), data, lam = self.X.shape, self, alphas / self.total
        small = n <= _ROWS and (self.kernel or d <= _COLUMNS) and self.Y.size <= n * _WIDTH
        rows = max(self.least_rows, _ROWS if small else n)
        if small or rows > n:
            index = np.minimum(np.arange(rows), n - 1)
            weights = np.pad(np.ones(n) if self.weights is None else self.weights, (0, rows - n))
            data = dataclasses.replace(self.part(index, index), weights=weights)
        X, Y = data.X, data.Y.astype(self.X.dtype)
        if scipy.sparse.issparse(X) and rows * d <= _MOST_DENSE:
            X = X.toarray()
        if small:
            X = X if self.kernel else np.pad(X, [(0, 0), (0, _COLUMNS - d)])
            Y = Y if Y.ndim == 1 else np.pad(Y, [(0, 0), (0, _WIDTH - Y.shape[1])])
            lam = np.pad(lam, (0, -len(lam) % _WIDTH), "edge")
        options = {"intercept": bool(self.intercept), "sample_weight": data.weights}
        return (X, Y, lam), options | ({"kernel": Precomputed()} if self.kernel else {})

    def path(self, fit: Fit, count: int = 1) -> Path:
        """The first `count` entries of a fit, without the padding."""
        lead, t = int(np.prod(fit.shape)), None if self.Y.ndim == 1 else self.Y.shape[1]
        intercept = np.array(fit.intercept, self.X.dtype).reshape(lead, -1)
        coef = np.array(fit.coef, self.X.dtype).reshape(lead, -1, intercept.shape[1])
        return Path(coef[:count, : self.X.shape[1], :t].swapaxes(1, 2), intercept[:count, :t])

    def solve(self, solver: Callable[..., Fit], alphas: np.ndarray, **more: Any) -> Path:
        """The models that `solver` fits at scikit-learn's `alphas`."""
        arguments, options = self.arguments(alphas)
        return self.path(solver(*arguments, **options, **more), len(alphas))


class Estimator:
    """What the estimators add to scikit-learn's classes."""

    def _stand_in(self, train: Data) -> Any:
        """A copy to hold a fold's model, which is scored on plain arrays."""
        model = copy.copy(self)
        vars(model).pop("feature_names_in_", None)
        return model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # pyright: ignore[reportAttributeAccessIssue]
        tags.array_api_support, tags.input_tags.sparse = False, True
        return tags
