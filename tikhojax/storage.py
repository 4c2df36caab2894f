"""How objects are pickled: as a format number, a stable name and their fields.

Every pickle calls `tikhojax.storage.restore`, so that function never moves. A class may move or be renamed,
but its stable name stays. When a stored field changes its name or meaning, raise `FORMAT`, and let `restore`
convert the fields of the formats before. A new field needs a default, which older pickles are given.
"""

import contextlib
import copyreg
import dataclasses
import enum
import functools
import importlib
import pickle
import pkgutil
from typing import Any, NamedTuple

import jax

from . import _upgrade, datasets, features, kernels
from ._banded.posterior import FromBands
from ._base.record import set_fields
from ._dense import factor
from ._external import foreign, lineax, sparse
from ._jax.closure import Adapter, Traced, import_path
from ._model.data import Data
from ._model.model import Model
from ._model.predictor import Predictor
from ._numerics import operator
from ._posterior import gaussian as posterior
from ._posterior import hessian
from ._posterior import laplace as laplace
from ._posterior.dual import FromData, refactored
from ._streams.moments import InParts, Moments, Rooted
from ._streams.recent import Recent
from ._transform.posterior import FromTransform

FORMAT = 2

# The stable name of a public class is its path below `tikhojax`.
_PUBLIC = {
    "": "Fit Selection Spectrum Status Summary Tuned",
    "criteria.": "ApproximateLOO Diagnostics Discrepancy Evidence GCV Holdout KFold LCurve LOO "
    "QuasiOptimality UPRE",
    "datasets.": "InverseProblem Regression Sample",
    "features.": "Additive Dictionary Nystrom Polynomial RandomFourier",
    "filters.": "ConjugateGradient Cutoff DualTikhonov GradientFlow IteratedTikhonov Landweber "
    "MinimalResidual Nu Tikhonov Truncated",
    "kernels.": "CubicSpline Exponential Linear Matern Polynomial Precomputed RBF",
    "losses.": "Absolute Gamma Hinge Huber Logistic Poisson Softmax Squared SquaredHinge",
    "metrics.": "ArgmaxErrorRate Correlation ErrorRate R2",
    "operators.": "Convolution",
    "penalties.": "Diagonal Difference Groups Matrix Quadratic Sum",
    "sklearn.": "KernelRidgeCV LogisticRegressionCV Ridge RidgeCV RidgeClassifierCV",
    "theory.": "Diagnosis ExcessRisk LossConstants OperationCounts SampleBound",
}
_PRIVATE: dict[str, type] = {
    "Data": Data,
    "Model": Model,
    "Predictor": Predictor,
    "Recent": Recent,
    "moments.Moments": Moments,
    "moments.InParts": InParts,
    "moments.Rooted": Rooted,
    "datasets.Separable": datasets._Separable,
    "features.Adapted": features._Adapted,
    "factor.Left": factor.Left,
    "factor.Right": factor.Right,
    "factor.Spectral": factor.Spectral,
    "factor.StreamedPass": factor.StreamedPass,
    "kernels.Adapted": kernels._Adapted,
    "kernels.Multiple": kernels._Multiple,
    "kernels.Product": kernels._Product,
    "kernels.Sum": kernels._Sum,
    "laplace.Columns": hessian.Columns,
    "laplace.FromHessian": laplace.FromHessian,
    "laplace.FromRows": laplace.FromRows,
    "laplace.Outputs": hessian.Outputs,
    "operator.Array": operator.ArrayOperator,
    "operator.Foreign": foreign.Foreign,
    "operator.Lineax": lineax.Lineax,
    "operator.Sparse": sparse.Sparse,
    "posterior.FromBands": FromBands,
    "posterior.FromData": FromData,
    "posterior.FromFactor": posterior.FromFactor,
    "posterior.FromTransform": FromTransform,
    "posterior.Unknown": posterior.Unknown,
}
_NAMES = [prefix + name for prefix, names in _PUBLIC.items() for name in names.split()] + list(_PRIVATE)


def restore(format: int, name: str, fields: dict[str, Any]) -> Any:
    """The object that a pickle describes. Its fields are taken as they are, with no check or conversion."""
    if format == 1:
        name, fields = _upgrade.from_format_1(name, fields)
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
    if issubclass(cls, Adapter):
        option = fields["option"]
        return cls.holding(_traced(**option) if isinstance(option, dict) else option, fields["row"])
    thing = object.__new__(cls)
    set_fields(thing, fields)
    if cls is FromData and (lam := fields["kept"]) is not None:
        vars(thing)["kept"] = refactored(dataclasses.replace(thing, kept=None), lam)
    return _upgrade.in_present_precision(thing) if cls is Rooted else thing


class _Named(NamedTuple):
    """A function by its name. Pickle would take one such as `jax.nn.relu` apart, and fail."""

    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.path,)


def _stored_option(option: Any) -> Any:
    """What an `Adapter` holds. A trace cannot be pickled, so its function is, with the arrays it found."""
    if not isinstance(option, Traced):
        named = lambda x: _Named(path) if callable(x) and (path := import_path(x)) else x  # noqa: E731
        return jax.tree.map(named, option)
    if option.path is None:
        raise pickle.PicklingError(
            "A `kernel` or `features` that is, or holds, a lambda or a local function cannot be pickled. "
            "Define it at the top of a module, or keep its arrays in a subclass of Kernel or FeatureMap."
        )
    now = Traced(pkgutil.resolve_name(option.path), option.row, option.count)
    if str(now.closure.program.jaxpr) != str(option.closure.program.jaxpr):
        raise pickle.PicklingError(f"{option.path} has changed since it was given as `kernel` or `features`.")
    row = {"shape": option.row.shape, "dtype": option.row.dtype}
    return row | {"path": option.path, "count": option.count, "arrays": option.closure.captured}


def _traced(path: str, shape: tuple[int, ...], dtype: Any, count: int, arrays: list[Any]) -> Traced:
    row = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
    traced = Traced(pkgutil.resolve_name(path), row, count)
    found = traced.closure.captured
    if len(found) != len(arrays) or any(
        new.shape != old.shape[old.ndim - new.ndim :] for new, old in zip(found, arrays, strict=True)
    ):
        raise pickle.UnpicklingError(f"{path} reads other arrays than when it was pickled.")
    return traced.holding(arrays)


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
    fields: dict[str, Any] = thing._asdict() if issubclass(type(thing), tuple) else vars(thing)
    if isinstance(thing, Adapter):
        fields = {"option": _stored_option(thing.option), "row": thing.row}
    if isinstance(thing, FromData) and thing.kept is not None:
        fields = fields | {"kept": thing.kept.lam}  # The factor is n × n, and can be made again.
    if isinstance(rows := fields.get("posterior"), laplace.FromRows):
        fields = fields | {"posterior": rows.stored()}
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
