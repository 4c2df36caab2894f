"""From the caller's rows, a batch at a time, to a `Summary`."""

import copy
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._backend import limit
from .._backend.devices import host
from .._base import arrays, narrowing
from .._base.labels import names_of
from .._base.status import report
from .._external.convert import is_operator
from .._model.checks import Options, prepare, with_targets
from .._numerics.operator import Operator, refusal
from ..features import Additive, _FeaturesLike
from ..penalties import Penalty
from .summary import Summary, of_rows

_BATCH = 2**23  # Host arrays go to the device in batches of about this many entries.
_AHEAD, _AHEAD_ENTRIES = 8, 2**25  # The host waits only when it is so many batches, or entries, ahead.


def summarize(
    X: Any,
    y: Any,
    *,
    intercept: bool = False,
    sample_weight: Any = None,
    features: _FeaturesLike | None = None,
    penalty: Penalty | None = None,
    batch_size: int | None = None,
) -> Summary:
    """The mean and covariance of [X y], as a `Summary` to merge with others and to use in place of X.

    The covariance is kept in float64, and for float64 rows as a square root. So it is as accurate as a QR
    factorization of the rows, however far they lie from the origin. `features` and `sample_weight` are bound
    here; `intercept` and `penalty` may be given here or to the solver. A NumPy array, memory-mapped or not,
    is read `batch_size` rows at a time. First derivatives in the data pass through the result.

    >>> import tikhojax as tj
    >>> summary = tj.summarize([[0.0], [1.0]], [1.0, 3.0]).merge(tj.summarize([[2.0]], [5.0]))
    >>> print(tj.ridge(summary, None, 0.0, intercept=True).coef.round(3))
    [2.]
    """
    options: dict[str, Any] = dict(intercept=intercept, features=features, penalty=penalty)
    if not is_operator(X):
        used = features._used if isinstance(features, Additive) else None
        narrowing.require_digits(X, "X", dtype := arrays.precision(X=X, y=y), sample_weight, used)
        narrowing.require_digits(y, "y", dtype, sample_weight)
    if batch_size is not None:
        batch_size = arrays.as_static_count(batch_size, "batch_size", least=1)
    if isinstance(X, np.ndarray) and X.ndim and X.size:
        rows = batch_size or max(_BATCH // X[0].size, 8 * X[0].size if X.ndim == 2 else 1)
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
    return dataclasses.replace(of_rows(data, model), _names=data.names, _target_names=names_of(y))


def summarize_batches(
    batches: Iterable[Any],
    *,
    intercept: bool = False,
    features: _FeaturesLike | None = None,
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
    unread, entries, last = {}, 0, []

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
        batch = last = [_own_copy(x) for x in batch]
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
    summary = functools.reduce(Summary.merge, [summary for _, summary in reversed(pending)])
    summary._require_digits(*last[:2])
    return summary


def _own_copy(x: Any) -> Any:
    """The device reads a batch later, when the iterable may have filled the same memory again."""
    if hasattr(x, "__dlpack__") and not isinstance(x, jax.Array):  # A deep copy of a view holds all its base.
        return np.asanyarray(x).copy()
    if not isinstance(x, jax.Array):
        return copy.deepcopy(x)
    return jax.block_until_ready(jnp.copy(x)) if host().on_host else x


def _with_bar(batches: Iterable[Any]) -> Iterator[Any]:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError('`progress=True` needs tqdm: pip install "tikhojax[progress]".') from None
    yield from tqdm(batches, desc="summarize", unit="batch")
