"""SciPy's and JAX's sparse matrices."""

import dataclasses
import functools
import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact, Int

from .._base import arrays
from .._base.arrays import where
from .._jax.batching import in_chunks
from .._jax.jit import compiled
from .._numerics.operator import WIDEST, Band, Operator

_RUN = 1024
_SLICED = 2**15  # From so many entries, a SciPy matrix is sliced.
_GATHERED = 2**22  # A sparse product holds this many terms at once, or those of one vector.


class Sparse(Operator):
    """Coordinates and values. Repeats add up, and coordinates out of range are padding.

    To scatter a term takes several times as long as to gather it. So the entries may be sliced, as in the
    format SELL: laid out in `width` lines, those that stand above each other belong to one row.
    """

    values: Inexact[Array, " k"]
    rows: Int[Array, " k"]
    columns: Int[Array, " k"]
    places: Int[Array, "2 n"] | None = None  # Those of its `Band`,
    extent: tuple[int, int, bool] | None = eqx.field(static=True, default=None)  # and the rest of that.
    width: int = eqx.field(static=True, default=1)
    transposed: "Sparse | None" = None  # Sliced in its turn.

    @property
    def band(self) -> Band | None:
        return None if self.places is None or self.extent is None else Band(self.places, *self.extent)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def stored(self) -> int:
        return len(self.values)

    def _product(self, v: Array, transpose: bool) -> Array:
        if transpose and self.transposed is not None:
            return self.transposed._product(v, False)
        source, target = (self.rows, self.columns) if transpose else (self.columns, self.rows)
        count = self.stored // self.width
        values, source = (x.reshape(self.width, count) for x in (self.values, source))
        target = target[:count]
        # A scatter adds its terms in turn, and a long run of like terms drifts in float32. So each sum is
        # split among lanes, as far as that takes no more memory than the matrix.
        size, longest, lanes = self.shape[transpose], self.shape[not transpose], 1
        if jnp.finfo(v.dtype).bits < 64:
            lanes = max(min(longest // _RUN, 2 * count // size), 1)
        if lanes > 1:
            target = (
                target.astype(int) * lanes + (source[0] if self.width == 1 else jnp.arange(count)) % lanes
            )

        def block(v: Array) -> Array:
            v = jnp.pad(v.T, ((0, 1), (0, 0)))  # Padding reads this zero. That of slices needs no clipping.
            mode = "clip" if self.width == 1 else "promise_in_bounds"
            pairs = zip(values, source, strict=True)
            terms = sum(x[:, None] * v.at[j].get(mode=mode, wrap_negative_indices=False) for x, j in pairs)
            totals = jnp.zeros((size * lanes, v.shape[1]), v.dtype)
            totals = totals.at[target].add(terms, mode="drop", wrap_negative_indices=False)
            return jnp.sum(totals.reshape(size, lanes, v.shape[1]), 1).T

        return in_chunks(block, v, max(_GATHERED // max(count, 1), self.width))

    def cleaned(self, idle: Array) -> Operator:
        def clean(X: Sparse, rows: Array) -> Sparse:
            return dataclasses.replace(X, values=where(idle[rows] & ~arrays.ordinary(X.values), 0, X.values))

        transposed = None if (T := self.transposed) is None else clean(T, T.columns)
        return dataclasses.replace(clean(self, self.rows), transposed=transposed)


def from_scipy(X: Any, name: str, dtype: np.dtype | None, data: dict[str, Any]) -> Sparse:
    dtype = dtype or arrays.precision(**{name: np.zeros(0, X.dtype)}, **data)
    if not np.issubdtype(X.dtype, np.inexact):  # Repeats add up in their own type, where True + True is True.
        X = X.tocsr(copy=True)
        X.sum_duplicates()
    coo = functools.cache(X.tocoo)
    band = _band(coo()) if X.nnz <= 4 * WIDEST * X.shape[0] else ()  # That leaves room for repeats.
    if not band and data and X.nnz >= max(_SLICED, 8 * min(X.shape)):  # A fit takes many products.
        return dataclasses.replace(_sliced(X, dtype), transposed=_sliced(X.T, dtype))
    entries = coo()
    (n, d), count = map(int, X.shape), entries.nnz
    spare = 0, max(min(_rounded_up(count), n * d) - count, 0)
    rows, columns = (np.pad(x, spare, constant_values=k) for x, k in ((entries.row, n), (entries.col, d)))
    return Sparse(
        (n, d),
        arrays.as_inexact(np.pad(entries.data, spare), name, dtype),
        jnp.asarray(rows),
        jnp.asarray(columns),
        *band,
    )


def from_jax(X: Any, name: str, dtype: np.dtype | None, data: dict[str, Any]) -> Sparse:
    values, rows, columns = _coordinates(X)
    values = arrays.as_inexact(values, name, dtype or arrays.precision(**{name: values}, **data))
    n, d = map(int, X.shape)
    return Sparse((n, d), values, _from_start(rows, n), _from_start(columns, d))


@compiled("size")
def _from_start(indices: Int[Array, " k"], size: int) -> Int[Array, " k"]:
    """JAX counts a negative index from the end, and reads one that is still negative as padding."""
    indices = indices.astype(jnp.int32)
    return where(indices < -size, size, where(indices < 0, indices + size, indices))


def _band(X: Any) -> tuple:
    """The fields of `Sparse` that describe the band of a SciPy COO matrix, or none if it has none."""
    (n, d), first = X.shape, np.full(X.shape[0], X.shape[1], X.col.dtype)
    np.minimum.at(first, X.row, X.col)
    width = int(np.max(X.col - first[X.row], initial=0)) + 1
    if not X.nnz or width > min(WIDEST, max(d / 2, 1)):
        return ()
    first = np.where(first < d, first, np.arange(n) * d // n)  # An empty row may lie anywhere.
    counts, rank = np.bincount(first, minlength=d), np.empty(n, int)
    rank[np.argsort(first, kind="stable")] = np.arange(n) - np.repeat(np.cumsum(counts) - counts, counts)
    depth = 1 << int(rank.max()).bit_length()  # A shape, so it is rounded up.
    if depth * d > max(8 * (n + d), 2**20):  # Every column has room for that many rows.
        return ()
    sums = np.bincount(X.row, X.data.real, n)
    with np.errstate(invalid="ignore"):
        even = bool(np.ptp(sums) < 8 * np.finfo(np.result_type(X.dtype, np.float32)).eps * abs(sums[0]))
    return jnp.asarray(np.stack([first, rank])), (width, depth, even)


def _rounded_up(count: int) -> int:
    """A count of entries is a shape, so it is rounded up: to a power of 2, or if large of 2^¼."""
    steps = 1 if count < 2**16 else 4
    return math.ceil(2 ** (math.ceil(steps * math.log2(max(count, 2048))) / steps))


def _sliced(X: Any, dtype: np.dtype) -> Sparse:
    X, (n, d) = X.tocsr(), map(int, X.shape)
    width, lengths = 2 ** int(np.clip(np.log2(X.nnz / n / 2), 0, 4)), np.diff(X.indptr)
    slices = -(-lengths // width)
    count = -(-_rounded_up(width * int(slices.sum())) // width)
    place = np.arange(X.nnz) + np.repeat(width * (np.cumsum(slices) - slices) - X.indptr[:-1], lengths)
    values, columns = np.zeros((count, width), X.dtype), np.full((count, width), d, X.indices.dtype)
    values.ravel()[place], columns.ravel()[place] = X.data[: X.nnz], X.indices[: X.nnz]
    rows = np.repeat(np.arange(n + 1, dtype=np.int32), np.append(slices, count - slices.sum()))
    coordinates = jnp.asarray(np.tile(rows, width)), jnp.asarray(columns.T.ravel().astype(np.int32))
    return Sparse((n, d), arrays.as_inexact(values.T.ravel(), "X", dtype), *coordinates, width=width)


def _coordinates(X: Any) -> tuple[Array, Array, Array]:
    from jax.experimental import sparse

    if isinstance(X, sparse.COO):
        return X.data, X.row, X.col
    if isinstance(X, sparse.CSC):
        values, columns, rows = _coordinates(X.T)
        return values, rows, columns
    if isinstance(X, sparse.CSR):
        X = sparse.BCSR((X.data, X.indices, X.indptr), shape=X.shape)
    if isinstance(X, sparse.BCSR):
        X = X.to_bcoo()
    if X.n_batch or X.n_dense:
        X = X.update_layout(n_batch=0, n_dense=0)
    return X.data, X.indices[:, 0], X.indices[:, 1]
