"""The labels of a table's rows and columns. Everything goes by position, so they must not say otherwise."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, UInt32

from .._base.arrays import is_traced

Names = UInt32[ArrayLike, " d"] | None


def names_of(X: Any, *, row: bool = False) -> Names:
    """A checksum of each column's name, if X has any. As an array it never makes a program compile again.

    With `row`, X may be one row of a table.
    """
    kinds = {base.__name__ for base in type(X).__mro__}
    if "DataFrame" in kinds:
        return _checksums(X.columns)
    return _checksums(X.index) if row and "Series" in kinds and hasattr(X, "loc") else None


def _checksums(names: Iterable[Any]) -> UInt32[np.ndarray, " d"]:
    plain = [name.item() if isinstance(name, np.generic) else name for name in names]
    return np.array([zlib.crc32(repr(name).encode()) for name in plain], np.uint32)


def require_same_order(known: Names, given: Names, name: str) -> None:
    """Raise if a column has a known name, but in another place."""
    if known is None or given is None or is_traced(known) or is_traced(given):
        return
    old, new = (np.asarray(x).reshape(-1, np.shape(x)[-1])[0] for x in (known, given))
    if old.shape == new.shape and (moved := (old != new) & np.isin(new, old)).any():
        place = np.argmax(moved)
        raise ValueError(
            f"The columns of {name} are in another order than in training: column {place} was column "
            f"{np.argmax(old == new[place])}. Select them in the same order, or pass an array."
        )


def require_aligned(X: Any, **others: Any) -> None:
    """Raise if a pandas object has the rows of X, but in another order."""
    for name, other in others.items():
        labelled = hasattr(X, "loc") and hasattr(other, "loc")
        if labelled and not X.index.equals(other.index) and set(X.index) == set(other.index):
            raise ValueError(
                f"`{name}` has the index of `X`, but in another order. Pass {name}.loc[X.index] to pair the "
                f"rows by label, or {name}.to_numpy() to pair them by position."
            )
