"""How objects are pickled: as a format number, a stable name and their fields.

Every pickle calls `tikhojax.storage.restore`, so that function never moves. A class may move or be renamed,
but its stable name stays. When a stored field changes its name or meaning, raise `FORMAT`, and let `restore`
convert the fields of the formats before.
"""

import contextlib
import copyreg
import enum
import functools
import importlib
import pickle
from typing import Any

import jax

from . import datasets, kernels
from ._linear import factor
from ._model.data import Data
from ._model.fit import Predictor
from ._model.model import Model
from ._model.recent import Recent
from ._numerics import operator
from ._solvers import posterior

FORMAT = 1

# The stable name of a public class is its path below `tikhojax`.
_PUBLIC = {
    "": "Fit Selection Spectrum Status Summary Tuned",
    "criteria.": "ApproximateLOO Diagnostics Discrepancy Evidence GCV Holdout KFold LCurve LOO "
    "QuasiOptimality UPRE",
    "datasets.": "InverseProblem Regression Sample",
    "features.": "Dictionary Nystrom Polynomial RandomFourier",
    "filters.": "ConjugateGradient Cutoff DualTikhonov GradientFlow IteratedTikhonov Landweber "
    "MinimalResidual Nu Tikhonov Truncated",
    "kernels.": "CubicSpline Exponential Linear Matern Polynomial Precomputed RBF",
    "losses.": "Absolute Hinge Huber Logistic Softmax Squared SquaredHinge",
    "metrics.": "ArgmaxErrorRate Correlation ErrorRate R2",
    "penalties.": "Diagonal Difference Groups Matrix",
    "sklearn.": "KernelRidgeCV LogisticRegressionCV Ridge RidgeCV RidgeClassifierCV",
    "theory.": "Diagnosis ExcessRisk LossConstants OperationCounts SampleBound",
}
_PRIVATE: dict[str, type] = {
    "Data": Data,
    "Model": Model,
    "Predictor": Predictor,
    "Recent": Recent,
    "datasets.Separable": datasets._Separable,
    "factor.Joined": factor.Joined,
    "factor.Left": factor.Left,
    "factor.Right": factor.Right,
    "factor.Spectral": factor.Spectral,
    "factor.StreamedPass": factor.StreamedPass,
    "kernels.Multiple": kernels._Multiple,
    "kernels.Product": kernels._Product,
    "kernels.Sum": kernels._Sum,
    "operator.Array": operator.ArrayOperator,
    "operator.Lineax": operator._Lineax,
    "operator.Sparse": operator._Sparse,
    "posterior.FromData": posterior.FromData,
    "posterior.FromFactor": posterior.FromFactor,
    "posterior.Unknown": posterior.Unknown,
}
_NAMES = [prefix + name for prefix, names in _PUBLIC.items() for name in names.split()] + list(_PRIVATE)


def restore(format: int, name: str, fields: dict[str, Any]) -> Any:
    """The object that a pickle describes. Its fields are taken as they are, with no check or conversion."""
    if format > FORMAT or name not in _NAMES:
        raise pickle.UnpicklingError(
            f"This pickle holds a {name} in format {format}, from a newer tikhojax than this one, which "
            f"writes format {FORMAT}. Upgrade tikhojax to open it."
        )
    cls = _find(name)
    if issubclass(cls, tuple | enum.Enum):
        return cls(**fields)
    if name == "operator.Lineax" and not isinstance(tree := fields["rest"][0], jax.tree_util.PyTreeDef):
        fields = fields | {"rest": (jax.tree.structure(tree), fields["rest"][1])}
    thing = object.__new__(cls)
    vars(thing).update(fields)
    return thing


def _find(name: str) -> Any:
    if name in _PRIVATE:
        return _PRIVATE[name]
    module, _, attribute = f"tikhojax.{name}".rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def _reduce(name: str, thing: Any) -> tuple[Any, ...]:
    if name.startswith("sklearn."):  # Mutable, so its state may refer back to it, and has to be set later.
        return restore, (FORMAT, name, {}), thing.__getstate__()
    if isinstance(thing, enum.Enum):
        return restore, (FORMAT, name, {"value": thing.value})
    fields = thing._asdict() if issubclass(type(thing), tuple) else vars(thing)
    if name == "operator.Lineax":
        # A tree stands in for its definition, which names classes by path and which Equinox cannot reopen.
        structure, others = fields["rest"]
        with contextlib.suppress(TypeError):  # One that came from format 0 is passed on as it is.
            fields = fields | {"rest": (structure.unflatten([0] * len(others)), others)}
    return restore, (FORMAT, name, fields)


def _register(*, estimators: bool) -> None:
    """Have the estimators, or all other classes, pickled by name. A subclass pickles as any class does."""
    for name in _NAMES:
        if name.startswith("sklearn.") == estimators:
            copyreg.pickle(_find(name), functools.partial(_reduce, name))
