"""From scikit-learn's conventions to the core's, and back.

JAX compiles once for each shape, which takes far longer than solving a small problem. So every small problem
is padded to a common shape: with rows of weight 0, columns and targets of zeros, and repeats of the last λ.
"""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
from sklearn.utils import check_array, get_tags
from sklearn.utils.validation import validate_data

from .._base import narrowing
from .._model.fit import Fit
from ..kernels import Precomputed
from ._status import report, unreported

_ROWS, _COLUMNS, _WIDTH = 256, 32, 16  # The shape of a small problem. The last is for targets and for λ.
_MORE_ROWS = 1024  # The next size, which a kernel matrix would pay too much for.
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


def validated(estimator: Any, X: Any, y: Any, sample_weight: Any, **checks: Any) -> tuple[Any, Any, Any, Any]:
    """X, y and the weights after scikit-learn's checks, and the rows in which X or y is masked.

    The checks also record the features' names. What lay under a mask is overwritten.
    """
    estimator._validate_params()
    masks = {name: np.ma.getmask(value) for name, value in (("X", X), ("y", y)) if np.ma.is_masked(value)}
    X = X.filled(0) if "X" in masks else X
    y = y.filled(y.compressed()[0]) if "y" in masks and y.count() else y  # So that no class is added.
    X, y = validate_data(estimator, X, y, accept_sparse="csr", dtype=[np.float64, np.float32], **checks)
    if jax.dtypes.canonicalize_dtype(X.dtype) != X.dtype:
        warnings.warn(
            f"{type(estimator).__name__} will compute in float32, though scikit-learn would use float64 for "
            "this X. For float64, call jax.config.update('jax_enable_x64', True) first, or set "
            "JAX_ENABLE_X64=1. To keep float32 and silence this, pass X.astype('float32').",
            stacklevel=3,
        )
    weights = None if sample_weight is None else _as_weights(sample_weight, len(y))
    if not (scipy.sparse.issparse(X) or get_tags(estimator).input_tags.pairwise):
        narrowing.require_digits(X, "X", X.dtype, weights)
    live, masked = np.ones(len(y), bool) if weights is None else weights > 0, np.zeros(len(y), bool)
    for name, mask in masks.items():
        if name == "X" and get_tags(estimator).input_tags.pairwise:
            mask = mask & live  # Such a row's column of a kernel matrix is not read either.
        masked |= np.reshape(mask, (len(y), -1)).any(1)
        if np.any(masked & live):
            raise ValueError(
                f"`{name}` has masked values. Drop those rows, or give them a `sample_weight` of 0."
            )
    return X, y, weights, np.flatnonzero(masked)


def _as_weights(sample_weight: Any, n: int) -> np.ndarray:
    if np.ma.is_masked(sample_weight):
        raise ValueError("`sample_weight` has masked values. To leave those rows out, pass its `.filled(0)`.")
    s = np.full(n, sample_weight) if np.isscalar(sample_weight) else sample_weight
    s = check_array(s, ensure_2d=False, input_name="sample_weight").astype(float)
    if s.shape != (n,):
        raise ValueError(f"`sample_weight` must have shape ({n},), got {s.shape}.")
    if np.any(s < 0) or not np.any(s):
        raise ValueError("`sample_weight` must not be negative, and not every weight may be zero.")
    return s


def as_grid(values: Any, name: str) -> np.ndarray:
    """One or more strengths of regularization."""
    if np.asarray(values).dtype.kind in "SU":
        raise TypeError(f"`{name}` must be numbers, not text; got {values!r}.")
    grid = np.atleast_1d(np.asarray(values, float))
    if grid.ndim != 1 or not grid.size or not np.all(grid >= 0):
        raise ValueError(f"`{name}` must be one or more numbers that are not negative, got {values!r}.")
    return grid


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
    masked: np.ndarray  # Rows of weight zero that hold made-up values, and so are never scored.
    kernel: bool = False  # Whether X is a kernel matrix.
    least_rows: int = 0  # Pad to this many, so that all the folds have one shape.
    grid_width: int = _WIDTH  # A small problem's λ are padded to a multiple of this.

    @property
    def total(self) -> float:
        """Σs, the ratio of scikit-learn's alpha to λ."""
        return len(self.Y) if self.weights is None else float(self.weights.sum())

    def dense(self) -> "Data":
        """These data for leave-one-out, in float64 if it is on, unless X is a kernel matrix already.

        A sparse X becomes dense. A large, wide one gives way to its linear kernel's matrix.
        """
        precise = jax.dtypes.canonicalize_dtype(float) == np.float64 and not self.kernel
        X = self.X.astype(float, copy=False) if precise else self.X
        if not scipy.sparse.issparse(X):
            return dataclasses.replace(self, X=X)
        n, d = X.shape
        wide = d > n and n * d > _MOST_DENSE
        return dataclasses.replace(self, X=(X @ X.T if wide else X).toarray(), kernel=wide)

    def part(self, rows: np.ndarray, train: np.ndarray) -> "Data":
        """Some of the rows, for a model that is trained on the rows `train`."""
        X = self.X[np.ix_(rows, train)] if self.kernel else self.X[rows]
        weights = None if self.weights is None else self.weights[rows]
        return dataclasses.replace(self, X=X, Y=self.Y[rows], weights=weights)

    def unmasked(self, rows: np.ndarray) -> np.ndarray:
        """Those of some rows of the whole set that can be scored."""
        return rows[~np.isin(rows, self.masked)]

    def arguments(self, alphas: np.ndarray) -> tuple[tuple[Any, np.ndarray, np.ndarray], dict[str, Any]]:
        """X, y and λ, and the options, for a function of the core."""
        (n, d), data, lam = self.X.shape, self, alphas / self.total
        rows, narrow = max(self.least_rows, n), self.Y.size <= n * _WIDTH
        small = narrow and (rows <= _ROWS if self.kernel else rows <= _MORE_ROWS and d <= _COLUMNS)
        if small:
            rows = _ROWS if rows <= _ROWS else _MORE_ROWS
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
            lam = np.pad(lam, (0, -len(lam) % self.grid_width), "edge")
        options = {"intercept": bool(self.intercept), "sample_weight": data.weights}
        return (X, Y, lam), options | ({"kernel": Precomputed()} if self.kernel else {})

    def path(self, fit: Fit, count: int = 1) -> Path:
        """The first `count` entries of a fit, without the padding."""
        lead, t = int(np.prod(fit.shape)), None if self.Y.ndim == 1 else self.Y.shape[1]
        intercept = np.array(fit.intercept, self.X.dtype).reshape(lead, -1)
        coef = np.array(fit.coef, self.X.dtype).reshape(lead, -1, intercept.shape[1])
        return Path(coef[:count, : self.X.shape[1], :t].swapaxes(1, 2), intercept[:count, :t])

    def solve(
        self, solver: Callable[..., Fit], alphas: np.ndarray, Cs: np.ndarray | None = None, **more: Any
    ) -> Path:
        """The models that `solver` fits at scikit-learn's `alphas`. Warnings name `Cs`, if they are given."""
        arguments, options = self.arguments(alphas)
        with unreported():
            fit = solver(*arguments, **options, **more)
        status = np.asarray(fit.status)
        grid = ("alpha", alphas) if Cs is None else ("C", Cs)
        report(status[: len(alphas)] if status.ndim else status, solver.__name__, *grid)
        return self.path(fit, len(alphas))


class Estimator:
    """What the estimators add to scikit-learn's classes."""

    def _stand_in(self, test: Any) -> Any:
        """A copy to hold a fold's model, which is to be scored on `test`."""
        model: Any = copy.copy(self)
        model.scoring = None  # A scorer may call `score`, which must not call the scorer.
        if not hasattr(test, "columns"):
            vars(model).pop("feature_names_in_", None)
        return model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # pyright: ignore[reportAttributeAccessIssue]
        tags.array_api_support, tags.input_tags.sparse = False, True
        return tags
