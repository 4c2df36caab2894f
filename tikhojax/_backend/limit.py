"""The size beyond which a dense job is refused."""

import contextlib
import contextvars
import math
from collections.abc import Iterator

import jax
import numpy as np

from .devices import host

_DEFAULT = 2.2
_WORKING = 5
LONGEST_SVD = 23_000  # Beyond this side, its workspace of 4n² overflows the library's integers.
MOST_ENTRIES = 2**30  # Of a matrix that is not square.

_given: contextvars.ContextVar[float | None] = contextvars.ContextVar("dense_limit", default=None)


def current() -> float:
    """The limit in force: the caller's, or a sixth of what JAX may use of an accelerator's memory."""
    if (given := _given.get()) is not None:
        return given
    if host().on_host:
        return _DEFAULT
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return round(memory / (_WORKING + 1) / 1e9, 2) if memory else _DEFAULT


@contextlib.contextmanager
def dense_limit(gigabytes: float) -> Iterator[None]:
    """Within this block, allow a kernel or Gram matrix of up to so many gigabytes.

    On a CPU the default is 2.2, a side of 16,583 in float64 and 23,452 in float32. On a GPU or TPU it is a
    sixth of the memory that JAX may use. A job may work in five times the limit, beside a few copies of its
    data. A larger one takes a leaner route, or is refused before any work with the route to take instead.

    >>> import tikhojax as tj
    >>> with tj.dense_limit(8):
    ...     fit = tj.ridge([[0.0], [1.0]], [0.0, 1.0], 0.1, kernel=tj.kernels.RBF())
    """
    if not isinstance(gigabytes, int | float | np.integer | np.floating) or not gigabytes > 0:
        raise ValueError(f"`gigabytes` must be a positive number, got {gigabytes!r}.")
    token = _given.set(float(gigabytes))
    try:
        yield
    finally:
        _given.reset(token)


def fits(size: float, limit: float) -> bool:
    """Whether a job may work in so many bytes."""
    return size <= _WORKING * limit * 1e9


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:{'.3g' if size < 1e11 else ',.0f'}} GB"


def check(
    side: int, dtype: np.dtype, limit: float, route: str, *, copies: int = _WORKING, factored: bool = True
) -> None:
    """Raise if a square matrix is too large to hold, or to factor in so many `copies` of it."""
    size = side**2 * dtype.itemsize
    need = f"This needs a {side:,} × {side:,} matrix, {_gigabytes(size)} of memory"
    longest = host().longest
    if factored and side > longest:
        refusal = f"no side beyond {longest:,} can be factored, whatever `tj.dense_limit` allows"
        raise ValueError(f"{need}, and {refusal}. {route}")
    need += f", and {_gigabytes(copies * size)} to work in"
    check_working(max(copies, _WORKING) * size, limit, need, route)


def has_svd(*shape: int) -> bool:
    """Whether a library can take the SVD of a matrix of this shape within its 32-bit sizes."""
    return min(shape) <= LONGEST_SVD and math.prod(shape) <= MOST_ENTRIES


def check_svd(*shape: int) -> None:
    """Raise unless a matrix of this shape `has_svd`."""
    if not has_svd(*shape):
        raise ValueError(
            f"This needs the SVD of a {shape[0]:,} × {shape[1]:,} matrix, which overflows the 32-bit sizes "
            "of LAPACK and cuSOLVER. Use `ridge` or `tikhonov`, and leave `method` at 'auto' or use 'cg'."
        )


def check_working(size: float, limit: float, need: str, route: str) -> None:
    """Raise unless a job of so many bytes `fits`."""
    if not fits(size, limit):
        raise ValueError(
            f"{need}; the limit is {limit:g} GB for a matrix, and {_WORKING} times that in all. {route} "
            f"To raise the limit, call it inside `with tj.dense_limit({math.ceil(size / _WORKING / 1e9)}):`."
        )


def check_path(shape: tuple[int, ...], dtype: np.dtype, limit: float, what: str = "coefficients") -> None:
    """Raise if the results of a path, and a copy to work in, are too many to hold."""
    size = math.prod(shape) * dtype.itemsize
    need = f"This needs {' × '.join(map('{:,}'.format, shape))} {what}, {_gigabytes(size)} of memory"
    check_working(2 * size, limit, need, "Fit fewer λ or targets at once, or let `select` choose.")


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
