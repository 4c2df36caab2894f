"""What rounding host data to float32 would destroy: the spread of a column that lies far from 0."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from .arrays import is_traced, numbers, rounding_error

_WIDE = frozenset(map(np.dtype, ["f8", "i4", "i8", "u4", "u8"]))
_SAMPLE = 33  # Rows.
_FAR = 32  # A column is far if it lies so many times its spread from 0.
_LOST = 0.01  # Its spread is lost if rounding moves an entry by this share of it,
_HARMLESS = 1e-5  # and by this much, or this share of a typical column's spread. A saturated unit is not.


class Columns(NamedTuple):
    origin: Float[np.ndarray, " d"]  # In float32: the middle of each column that is far, and else 0.
    spread: Float[np.ndarray, " d"]
    error: Float[np.ndarray, " d"]  # Of rounding.

    @property
    def lost(self) -> Bool[np.ndarray, " d"]:
        typical = np.median(spreads) if len(spreads := self.spread[self.spread > 0]) else 1
        return (self.spread > 0) & (self.error > np.maximum(_LOST * self.spread, _HARMLESS * min(typical, 1)))


def host_digits(value: Any, dtype: Any) -> np.ndarray | None:
    """Real host data as they are, if `dtype` is float32 and may have too few digits for them."""
    if isinstance(value, jax.Array) or jax.dtypes.canonicalize_dtype(dtype) not in (np.float32, np.complex64):
        return None
    array = numbers(value, "X")
    wide = isinstance(array, np.ndarray) and array.dtype in _WIDE
    return array if wide and array.ndim else None


def columns(X: np.ndarray, weights: Any = None) -> Columns:
    """From a sample of the rows that have weight, less its extremes, so that strays hide nothing."""
    s = np.ones(()) if weights is None else numbers(weights, "sample_weight")
    rows: Any = (
        np.flatnonzero(np.asarray(s)) if s.shape == X.shape[:1] and not is_traced(s) else range(len(X))
    )
    if len(rows) > _SAMPLE:
        rows = [rows[i * (len(rows) - 1) // (_SAMPLE - 1)] for i in range(_SAMPLE)]
    if len(rows) < 3:  # Two numbers may be close by chance.
        return Columns(*np.zeros((3, X[:1].size), np.float32))
    sample = np.sort(X[np.asarray(rows)].reshape(len(rows), -1), 0)
    sample = sample[len(rows) // 8 : len(rows) - len(rows) // 8].astype(float)
    with np.errstate(all="ignore"):
        middle, spread = sample[len(sample) // 2], sample[-1] - sample[0]
        spread[~((spread > 64 * np.finfo(float).eps * abs(middle)) & (spread < np.inf))] = 0
        error = np.max(abs(rounding_error(sample)), 0)
        far = (abs(middle) > _FAR * spread) & (spread > 0) & (error > 0)
        return Columns(np.where(far, middle, 0).astype(np.float32), spread, error)


def require_digits(value: Any, name: str, dtype: Any, weights: Any = None) -> None:
    """Raise if rounding to `dtype` would lose the spread of a column."""
    if (array := host_digits(value, dtype)) is not None:
        refuse_lost(columns(array, weights), name)


def refuse_lost(found: Columns, name: str) -> None:
    if found.error.any() and (lost := found.lost).any():
        j = np.argmax(lost)
        what = f"Column {j} of `{name}`" if len(lost) > 1 else f"`{name}`"
        advice = f"Subtract {found.origin[j]:.9g} from it" if found.origin[j] else "Rescale it"
        raise ValueError(
            f"{what} varies by about {found.spread[j]:.3g}, and rounding it to float32 would move it by "
            f"{found.error[j]:.3g}. {advice} first, or use float64 with jax_enable_x64."
        )
