"""All that the squared loss needs of any number of rows, at a size that does not grow with them."""

import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from .._backend import blocks, limit, linalg
from .._backend.linalg import adjoint, matmul, safe_divide
from .._base import arrays
from .._base.status import Status, first, flag, report, worst
from .._jax.closure import row_shape
from .._jax.derivatives import frozen, known, with_value
from .._jax.jit import compiled
from .._model.data import Data
from .._model.design import range_status
from .._model.labels import Names, names_of, require_aligned, require_same_order
from .._model.model import Model
from .._numerics.roots import accurate_root
from ..features import FeatureMap
from ..penalties import Penalty
from .recent import ROWS, Recent

_ADVICE = {
    Status.BAD_PARAMETER: "`decay` must be from 0 to 1.",
    Status.UNRESOLVED: "The rounding errors of so many updates add up. Use float64, or larger batches.",
}


class Summary(eqx.Module):
    """The mean and a square root of the covariance of [X y]. Pass it in place of X, with `y=None`.

    It serves every squared-loss solver, and the criteria that do not leave rows out. Make one with
    `summarize`, `summarize_batches` or `Summary.empty`. Its size is (features + targets)².

    Attributes:
        count: how many rows of positive weight it stands for, as a float.
        status: a `Status` code.
    """

    count: Float[Array, ""]
    status: Int[Array, ""]
    _total: Float[Array, ""]  # Of the weights.
    _origin: Inexact[Array, " k"]  # A frozen row. The mean is kept as origin + offset, to lose no digits.
    _offset: Inexact[Array, " k"]
    _root: Inexact[Array, "k k"]  # Its value is R, and its derivative is that of the covariance RᴴR.
    _features: FeatureMap | None
    _penalty: Penalty | None
    _columns: int = eqx.field(static=True)
    _targets: tuple[int, ...] = eqx.field(static=True)
    _intercept: bool = eqx.field(static=True)
    _names: Names = None
    _recent: Recent | None = None  # If it began empty: the rows that are not yet in the root's value.
    _folds: Float[Array, ""] | None = None  # How often `update` has factored the root, faded like the rows.

    @staticmethod
    def empty(d: int, targets: Any = (), *, dtype: Any = float) -> "Summary":
        """The summary of no rows, to `update`, for X of `d` columns and rows of y of shape `targets`.

        A fit to it is the prior mean. Since λ is per unit of weight, its posterior is taken at a total weight
        of 1, and at a noise of 1 unless you give another. `dtype` is that of every update and fit.

        >>> import tikhojax as tj
        >>> summary = tj.Summary.empty(1)
        >>> print(tj.ridge(summary, None, 4.0).predict_std([[1.0]]))
        [0.5]
        >>> summary = summary.update([1.0], 0.0).update([1.0], 3.0, decay=0.5)
        >>> print(tj.ridge(summary, None, 0.0).coef.round(3))
        [2.]
        """
        d = arrays.as_static_count(d, "d", least=1)
        targets = tuple(targets) if isinstance(targets, tuple | list) else (targets,)
        if len(targets) > 1:
            raise ValueError(f"`targets` is the shape of a row of y, () or (t,); got {targets}.")
        targets = tuple(arrays.as_static_count(t, "targets", least=1) for t in targets)
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        if not jnp.issubdtype(dtype, jnp.inexact) or jnp.finfo(dtype).bits < 32:
            raise TypeError(f"`dtype` must be float32, float64 or complex, got {dtype}.")
        k = d + math.prod(targets)
        limit.check(k, dtype, limit.current(), "Use fewer features.")
        return _empty(d, targets, dtype)

    def update(self, X: Any, y: Any, sample_weight: Any = None, decay: Any = 1.0) -> "Summary":
        """This summary with more rows, once the weights of the old ones have been multiplied by `decay`.

        The result has this summary's structure and dtypes, whatever those of the rows, so it can be the carry
        of a `lax.scan`. A bad row spoils it for good, unless its weight is 0. `count` does not decay.

        For a stream of single rows, begin with `Summary.empty`, which is several times faster. Rounding
        errors add up: in float32 the status is `UNRESOLVED` once it remembers a million such rows, or 17,000
        updates of a summary from `summarize`.

        Args:
            X: one row, of shape (d,), or several, of shape (n, d).
            y: that row's targets, or those rows'.
            sample_weight: a number, or one for each row.
            decay: from 0 to 1. It acts once for each call.
        """
        require_aligned(X, y=y, sample_weight=sample_weight)
        require_same_order(self._single()._names, names_of(X), "`X`")
        dtype = self._root.dtype
        X, y = arrays.as_inexact(X, "X", dtype), arrays.as_inexact(y, "y", dtype)
        s = arrays.as_real(1 if sample_weight is None else sample_weight, "sample_weight", self._total.dtype)
        rows = y.shape[: y.ndim - len(self._targets)]
        if X.shape[len(rows) :] == row_shape(self._features):
            X = X.reshape(*X.shape[: len(rows)], self._columns)  # A feature map's rows may have any shape.
        rows = X.shape[:-1]
        if X.ndim not in (1, 2) or X.shape[-1] != self._columns:
            row = row_shape(self._features) or (self._columns,)
            raise ValueError(f"`X` must have shape {row} or (n, {', '.join(map(str, row))}), got {X.shape}.")
        if y.shape != rows + self._targets:
            raise ValueError(
                f"`y` must have shape {rows + self._targets} to match `X` and this Summary, got {y.shape}."
            )
        if s.shape not in ((), rows):
            raise ValueError(f"`sample_weight` must be a number or have shape {rows}, got {s.shape}.")
        if (jnp.iscomplexobj(X) or jnp.iscomplexobj(y)) and not jnp.iscomplexobj(self._root):
            raise TypeError(
                "This Summary is real, and `X` or `y` is complex. Give `Summary.empty` a `dtype`."
            )
        updated = _update(self, X, y, jnp.broadcast_to(s, rows), arrays.as_scalar(decay, "decay", s.dtype))
        report(updated.status, "Summary.update", _ADVICE)
        return dataclasses.replace(updated, _names=self._names)

    def merge(self, other: "Summary") -> "Summary":
        """The summary of both sets of rows. The order of merging changes nothing but rounding."""
        arrays.require(other, Summary, "other", "tj.summarize(X, y)")
        merged, same = self._merged(other)
        if not arrays.is_traced(same) and not same:
            raise ValueError(
                "Summaries cannot be merged unless `features` and `penalty` hold the same values."
            )
        report(merged.status, "Summary.merge")
        return merged

    def _merged(self, other: "Summary") -> tuple["Summary", Array]:
        """The same, and whether the options agree, with no wait for the device."""
        for name, describe in _ALIKE.items():
            if describe(self._single()) != describe(other._single()):
                raise ValueError(
                    f"Summaries that differ in {name} cannot be merged: "
                    f"{describe(self)} and {describe(other)}."
                )
        require_same_order(self._names, other._names, "the other summary")
        merged, same = _merge(self, other)
        return dataclasses.replace(merged, _names=self._names), same

    def _single(self) -> "Summary":
        if self.status.ndim:
            raise ValueError(
                f"This Summary holds {self.status.shape} problems. Pass it through jax.vmap again."
            )
        return self

    def _whole_root(self) -> Inexact[Array, "m k"]:
        """A frozen root of the covariance of all the rows."""
        root, recent, total = frozen((self._root, self._recent, self._total))
        return root if recent is None else recent.stacked(root, total)

    def _covariance(self) -> Inexact[Array, "k k"]:
        if self._recent is not None:
            return with_value(self._root, safe_divide(self._recent.scatter, frozen(self._total)))
        R = frozen(self._root)
        return with_value(self._root, matmul(adjoint(R), R))

    def __repr__(self) -> str:
        concrete = not arrays.is_traced(self.count) and np.ndim(self.count) == 0
        rows = f"{float(self.count):,.0f}" if concrete else "some"
        return (
            f"Summary of {rows} rows, with X of {self._columns} columns and y of shape {self._targets} each"
        )


def _layout(tree: Any) -> Any:
    return jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


_ALIKE = {
    "the columns of `X`": lambda summary: summary._columns,
    "the shape of a row of `y`": lambda summary: summary._targets,
    "dtype": lambda summary: summary._root.dtype.name,
    "`intercept`": lambda summary: summary._intercept,
    "`features`": lambda summary: _layout(summary._features),
    "`penalty`": lambda summary: _layout(summary._penalty),
}


def _means(a: Summary, p: Array, q: Array, origin: Array, offset: Array) -> tuple[Array, Array, Array]:
    """The origin and offset of p times a's mean plus q times another, and the gap between the two."""
    heavier = jnp.where(p >= q, a._origin, origin)
    left, right = (a._origin - heavier) + a._offset, (origin - heavier) + offset
    return heavier, p * left + q * right, right - left


@compiled()
def _merge(a: Summary, b: Summary) -> tuple[Summary, Array]:
    """The covariance is the weighted mean of the two, plus the covariance of the two means."""
    total = a._total + b._total
    p, q = safe_divide(a._total, total), safe_divide(b._total, total)
    origin, offset, gap = _means(a, p, q, b._origin, b._offset)
    live = p * a._covariance() + q * b._covariance() + p * q * jnp.conj(gap)[:, None] * gap
    stacked = jnp.vstack(
        [jnp.sqrt(p) * a._whole_root(), jnp.sqrt(q) * b._whole_root(), jnp.sqrt(p * q) * gap[None]]
    )
    root = with_value(live, linalg.qr(frozen(stacked))[1])

    options = [jax.tree.leaves((summary._features, summary._penalty)) for summary in (a, b)]
    same = jnp.all(jnp.array([jnp.array_equal(*pair, equal_nan=True) for pair in zip(*options, strict=True)]))
    status = worst(a.status, b.status, flag(~same, Status.BAD_PARAMETER))
    changes = dict(_total=total, _origin=origin, _offset=offset, _root=root)
    recent = None if a._recent is None else Recent.after(*frozen((root, total)))
    return dataclasses.replace(a, count=a.count + b.count, status=status, _recent=recent, **changes), same


@compiled("d", "targets", "dtype")
def _empty(d: int, targets: tuple[int, ...], dtype: np.dtype) -> Summary:
    k, total = d + math.prod(targets), jnp.zeros((), jnp.finfo(dtype).dtype)
    root, status = jnp.zeros((k, k), dtype), flag(False, Status.OK)
    moments, recent = (total, root[0], root[0], root), Recent.after(root, total)
    return Summary(jnp.zeros((), float), status, *moments, None, None, d, targets, False, None, recent, total)


@compiled()
def _update(a: Summary, X: Array, y: Array, s: Array, decay: Float[Array, ""]) -> Summary:
    # Weights that are about to underflow count as gone.
    gone = (decay < 1) & (decay * a._total < float(jnp.finfo(s.dtype).tiny) ** 0.5)
    status = worst(a.status, flag(~((decay >= 0) & (decay <= 1)), Status.BAD_PARAMETER))
    decay = with_value(decay, jnp.where(gone, 0, decay))
    recent = None if a._recent is None else a._recent.faded(frozen(decay))
    if (folds := a._folds) is not None:  # Each shifts the root by about eps/8, and all to one side.
        folds = frozen(decay) * folds + (1 if recent is None else min(s.size / ROWS, 1))
        status = worst(status, flag(folds * arrays.eps(s) ** 0.5 > 6, Status.UNRESOLVED))
    changes = dict(count=jnp.where(gone, 0, a.count), _total=decay * a._total, _recent=recent, _folds=folds)
    a = dataclasses.replace(a, status=status, **changes)
    if X.size == 0:
        return a
    X = X.reshape(-1, X.shape[-1])
    y, s = y.reshape(len(X), *a._targets), s.ravel()
    if len(X) > ROWS or a._features is not None:
        width = len(a._root) - math.prod(a._targets)
        b = of_rows(
            Data(X.astype(a._root.dtype), y, s),
            Model(None, a._features, a._penalty, None, a._intercept, width),
        )
        return _merge(a, dataclasses.replace(b, count=b.count.astype(a.count.dtype)))[0]

    if recent is None:  # It has room for just these rows, so the last of them moves them all into the root.
        a = dataclasses.replace(a, _recent=Recent.after(*frozen((a._root, a._total)), len(X)))
    rows = jnp.hstack([X, y.reshape(len(X), -1)]).astype(a._root.dtype), s
    a = lax.scan(lambda a, row: (_with_row(a, *row), None), a, rows, unroll=len(X) == 1)[0]
    return dataclasses.replace(a, _recent=None) if recent is None else a


def _with_row(a: Summary, z: Inexact[Array, " k"], s: Float[Array, ""]) -> Summary:
    """`_merge` with a single row, which has no covariance of its own."""
    assert a._recent is not None
    z = jnp.where((s == 0) & ~arrays.ordinary(z), a._origin, z)
    step = s + a._recent.residue
    total = a._total + step
    p, q = safe_divide(a._total, total), safe_divide(s, total)
    origin, offset, gap = _means(a, p, q, frozen(z), z - frozen(z))
    mean = frozen(origin + offset)  # The origin follows the mean, which may drift far from the first row.
    recent = a._recent.with_row(*frozen((gap, p * s))).replace(residue=frozen(step - (total - a._total)))
    recent, R = recent.folded(*frozen((a._root, total)))
    root = with_value(p * a._covariance() + p * q * jnp.conj(gap)[:, None] * gap, R)

    bad = flag(~arrays.all_finite(z), Status.BAD_DATA), flag(~((s >= 0) & (s < jnp.inf)), Status.BAD_WEIGHTS)
    changes = dict(_total=total, _origin=mean, _offset=offset - (mean - origin), _root=root, _recent=recent)
    return dataclasses.replace(a, count=a.count + (s > 0), status=worst(a.status, *bad), **changes)


def _row(features: FeatureMap | None, X: Array, Y: Array) -> Inexact[Array, "n k"]:
    return jnp.hstack([X if features is None else features._columns(X), Y])


def _mixed(features: FeatureMap | None, d: int, Z: Inexact[Array, "n k"]) -> Inexact[Array, "n k"]:
    return Z if features is None else jnp.hstack([features._mix(Z[:, :d]), Z[:, d:]])


def _covariance(d: int, size: int, args: tuple) -> Inexact[Array, "k k"]:
    features, p, X, Y, origin, offset = args

    def scatter(p: Array, X: Array, Y: Array) -> Array:
        Z = _mixed(features, d, _row(features, X, Y) - origin - offset)
        return matmul(adjoint(Z) * p, Z)

    return blocks.total(scatter, p, X, Y, size=size)


@compiled()
def of_rows(data: Data, given: Model) -> Summary:
    data, given = arrays.cast((data, given), data.dtype)
    assert data.y is not None
    s = jnp.ones(len(data), data.dtype) if data.sample_weight is None else data.sample_weight
    empty = jnp.all(s == 0)  # A batch that is all padding is no fault, so it is summarized as zeros.
    if data.sample_weight is not None:
        X, y = (jnp.where(empty, 0, x) for x in (data.X, data.y))
        data = data.replace(X=X, y=y, sample_weight=jnp.where(empty, 1, s))
    model = given.ready()
    data = model.clean(data)
    X, Y, p, features = data.X, data.Y.T, data.weights, model.features
    size, d = blocks.rows_for(model.width + Y.shape[1]), model.width
    unit = jnp.concatenate([jnp.ones(d, p.dtype), linalg.power_of_two(data.sizes)])  # For y's squares.

    origin = _row(frozen(features), blocks.heaviest(X, p), blocks.heaviest(Y, p))
    offset = blocks.total(lambda p, X, Y: matmul(p[None], _row(features, X, Y) - origin), p, X, Y, size=size)
    centred = lambda X, Y: (_row(frozen(features), X, Y) - origin - frozen(offset)) / unit  # noqa: E731
    rows = frozen((p, Y.T[:0], X, Y))
    rough = blocks.gram_of(centred, *rows, size=size)[0]
    R = frozen(_mixed(features, d, accurate_root(centred, rough, *rows, size=size)[0] * unit))
    root = known(functools.partial(_covariance, d, size), (features, p, X, Y, origin, offset), R)

    status = worst(model.status(data, flag(False, Status.OK)), range_status(linalg.magnitude(X)))
    status = first(status, flag(~arrays.all_finite(offset), Status.BAD_DATA))
    status = jnp.where(
        empty, np.int32(Status.OK), worst(status, flag(~arrays.all_finite(R), Status.OUT_OF_RANGE))
    )
    origin, offset = _mixed(features, d, origin)[0], _mixed(features, d, offset)[0]
    moments = frozen(origin), offset + (origin - frozen(origin)), root
    origin, offset, root = (jnp.where(empty, 0, x) for x in moments)
    count, statics = jnp.sum(s > 0).astype(float), (X.shape[1], data.targets, model.intercept, data.names)
    moments, options = (jnp.sum(s), origin, offset, root), (given.features, given.penalty)
    return Summary(count, status, *moments, *options, *statics, None, jnp.zeros((), s.dtype))
