"""The size beyond which a dense job is refused."""

import contextlib
import contextvars
import math
from collections.abc import Iterator

import numpy as np

_LONGEST = 32_000  # Beyond this side, LAPACK's workspace for an eigendecomposition overflows its integers.

current = contextvars.ContextVar("dense_limit", default=2.2)


@contextlib.contextmanager
def dense_limit(gigabytes: float) -> Iterator[None]:
    """Within this block, allow a kernel or Gram matrix of up to so many gigabytes.

    The default is 2.2, a side of 16,583 in float64 and 23,452 in float32. A fit needs up to four times the
    matrix. A larger job is refused before any work, with the route to take instead.

    >>> import tikhojax as tj
    >>> with tj.dense_limit(8):
    ...     fit = tj.ridge([[0.0], [1.0]], [0.0, 1.0], 0.1, kernel=tj.kernels.RBF())
    """
    if not isinstance(gigabytes, int | float | np.integer | np.floating) or not gigabytes > 0:
        raise ValueError(f"`gigabytes` must be a positive number, got {gigabytes!r}.")
    token = current.set(float(gigabytes))
    try:
        yield
    finally:
        current.reset(token)


def check(side: int, dtype: np.dtype, limit: float, route: str, *, factored: bool = True) -> None:
    """Raise if a square matrix is too large to hold, or to factor."""
    size = side**2 * dtype.itemsize / 1e9
    need = f"This needs a {side:,} × {side:,} matrix, {size:{'.3g' if size < 100 else ',.0f'}} GB"
    if factored and side > _LONGEST:
        raise ValueError(
            f"{need} of memory, and no side beyond {_LONGEST:,} can be factored, whatever `tj.dense_limit` "
            f"allows. {route}"
        )
    if size > limit:
        raise ValueError(
            f"{need} of memory, and a few times that to work in; the limit is {limit:g} GB. {route} "
            f"To raise the limit, call it inside `with tj.dense_limit({math.ceil(size)}):`."
        )


def check_held(rows: int, width: int, dtype: np.dtype, limit: float) -> None:
    """Raise if the features of all the rows are too many to hold."""
    size = rows * width * dtype.itemsize / 1e9
    if size > limit:
        raise ValueError(
            f"This needs the whole {rows:,} × {width:,} matrix of features, {size:.3g} GB of memory; the "
            f"limit is {limit:g} GB. Every squared-loss solver takes `summarize(X, y, features=...)`, and "
            "`ridge`, `evaluate` and `select` compute Nystrom and RandomFourier features in row blocks. To "
            f"raise the limit, call it inside `with tj.dense_limit({math.ceil(size)}):`."
        )
