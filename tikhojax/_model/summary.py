"""All that the squared loss needs of any number of rows, at a size that does not grow with them."""

import copy
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from .._base import arrays, limit
from .._base.derivatives import frozen, known, with_value
from .._base.jit import compiled
from .._base.status import Status, first, flag, report, worst
from .._numerics import blocks, linalg
from .._numerics.linalg import adjoint, matmul, safe_divide
from .._numerics.operator import Operator, refusal
from .._numerics.roots import accurate_root
from ..features import FeatureMap
from ..penalties import Penalty
from .checks import Options, prepare, with_targets
from .data import Data
from .design import range_status
from .labels import Names, require_same_order
from .model import Model

_BATCH = 2**23  # Host arrays go to the device in batches of about this many entries.
_AHEAD, _AHEAD_ENTRIES = 8, 2**25  # The host waits only when it is so many batches, or entries, ahead.


class Summary(eqx.Module):
    """The mean and a square root of the covariance of [X y]. Pass it in place of X, with `y=None`.

    It serves every squared-loss solver, and the criteria that do not leave rows out. Make one with
    `summarize` or `summarize_batches`. Its size is (features + targets)².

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

    def _covariance(self) -> Inexact[Array, "k k"]:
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


@compiled()
def _merge(a: Summary, b: Summary) -> tuple[Summary, Array]:
    """The covariance is the weighted mean of the two, plus the covariance of the two means."""
    total = a._total + b._total
    p, q = safe_divide(a._total, total), safe_divide(b._total, total)
    origin = jnp.where(p >= q, a._origin, b._origin)
    left, right = (a._origin - origin) + a._offset, (b._origin - origin) + b._offset
    gap = right - left
    live = p * a._covariance() + q * b._covariance() + p * q * jnp.conj(gap)[:, None] * gap
    stacked = jnp.vstack([jnp.sqrt(p) * a._root, jnp.sqrt(q) * b._root, jnp.sqrt(p * q) * gap[None]])
    root = with_value(live, linalg.qr(frozen(stacked))[1])

    options = [jax.tree.leaves((summary._features, summary._penalty)) for summary in (a, b)]
    same = jnp.all(jnp.array([jnp.array_equal(*pair, equal_nan=True) for pair in zip(*options, strict=True)]))
    status = worst(a.status, b.status, flag(~same, Status.BAD_PARAMETER))
    changes = dict(_total=total, _origin=origin, _offset=p * left + q * right, _root=root)
    return dataclasses.replace(a, count=a.count + b.count, status=status, **changes), same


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
def _summarize(data: Data, given: Model) -> Summary:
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
    return Summary(count, status, jnp.sum(s), origin, offset, root, given.features, given.penalty, *statics)


def summarize(
    X: Any,
    y: Any,
    *,
    intercept: bool = False,
    sample_weight: Any = None,
    features: FeatureMap | None = None,
    penalty: Penalty | None = None,
    batch_size: int | None = None,
) -> Summary:
    """The mean and covariance of [X y], as a `Summary` to merge with others and to use in place of X.

    The covariance is kept as a square root, so it is as accurate as a QR factorization of the rows, however
    far they lie from the origin. `features` and `sample_weight` are bound here; `intercept` and `penalty`
    may be given here or to the solver. A NumPy array, memory-mapped or not, is read `batch_size` rows at a
    time. First derivatives in the data pass through the result.

    >>> import tikhojax as tj
    >>> summary = tj.summarize([[0.0], [1.0]], [1.0, 3.0]).merge(tj.summarize([[2.0]], [5.0]))
    >>> print(tj.ridge(summary, None, 0.0, intercept=True).coef.round(3))
    [2.]
    """
    options: dict[str, Any] = dict(intercept=intercept, features=features, penalty=penalty)
    if batch_size is not None:
        batch_size = arrays.as_static_count(batch_size, "batch_size", least=1)
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.size:
        rows = batch_size or max(_BATCH // X.shape[1], 8 * X.shape[1])
        data = [X, arrays.numbers(y, "y")]
        data += [] if sample_weight is None else [arrays.numbers(sample_weight, "sample_weight")]
        if rows < len(X) and all(x.shape[:1] == X.shape[:1] for x in data):
            batches = (tuple(x[i : i + rows] for x in data) for i in range(0, len(X), rows))
            return summarize_batches(batches, progress=False, **options)
    summary = _batch(X, y, sample_weight, **options)
    report(summary.status, "summarize")
    return summary


def _batch(X: Any, y: Any, sample_weight: Any = None, **options: Any) -> Summary:
    data, model = prepare(X, y, Options(sample_weight=sample_weight, **options))
    if isinstance(data.X, Operator):
        raise refusal("`summarize`")
    data = with_targets(data, y)
    side = model.width + math.prod(data.targets)
    limit.check(side, data.X.dtype, limit.current(), "Use fewer features.")
    return dataclasses.replace(_summarize(data, model), _names=data.names)  # Which stay on the host.


def summarize_batches(
    batches: Iterable[Any],
    *,
    intercept: bool = False,
    features: FeatureMap | None = None,
    penalty: Penalty | None = None,
    progress: bool = False,
) -> Summary:
    """The `Summary` of an iterable of `(X, y)` or `(X, y, sample_weight)`, holding only a few batches.

    Each new shape of batch is compiled once. `progress` shows a bar, and needs tqdm.

    >>> import tikhojax as tj
    >>> print(tj.summarize_batches(([[float(i)]], [2.0 * i]) for i in range(5)).count)
    5.0
    """
    # Summaries of like size are merged, so that rounding errors grow with the logarithm of their number.
    pending: list[tuple[int, Summary]] = []
    unread, entries = {}, 0

    def read() -> None:
        for i in list(unread):
            report(unread.pop(i), f"summarize, in batch {i}")

    for i, batch in enumerate(_with_bar(batches) if progress else batches):
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise TypeError(
                f"`batches` must yield (X, y) or (X, y, sample_weight), but batch {i} is a "
                f"{type(batch).__name__}{f' of length {len(batch)}' if hasattr(batch, '__len__') else ''}."
            )
        if np.shape(batch[0])[:1] == (0,):
            continue
        # The device reads a batch later, when the iterable may have filled the same array again.
        batch = [x if isinstance(x, jax.Array) else copy.deepcopy(x) for x in batch]
        level, summary = 0, _batch(*batch, intercept=intercept, features=features, penalty=penalty)
        if len(unread) == _AHEAD or entries > _AHEAD_ENTRIES:
            read()
            entries = 0
        unread[i], entries = summary.status, entries + math.prod(np.shape(batch[0]))
        while pending and pending[-1][0] == level:
            level, summary = level + 1, pending.pop()[1]._merged(summary)[0]
        pending.append((level, summary))
    if not pending:
        raise ValueError("`batches` held no rows. A generator can be read only once.")
    read()
    return functools.reduce(Summary.merge, [summary for _, summary in reversed(pending)])


def _with_bar(batches: Iterable[Any]) -> Iterator[Any]:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError('`progress=True` needs tqdm: pip install "tikhojax[progress]".') from None
    yield from tqdm(batches, desc="summarize", unit="batch")
