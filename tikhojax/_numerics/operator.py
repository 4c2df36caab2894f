"""A matrix known only by its products: a lineax or foreign operator, or a JAX or SciPy sparse matrix."""

import abc
import dataclasses
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._base import arrays
from .._base.batching import in_chunks
from .._base.derivatives import frozen
from .linalg import matmul

_RUN = 1024
_SLICED = 2**15  # From so many entries, a SciPy matrix is sliced.
_GATHERED = 2**22  # A sparse product holds this many terms at once, or those of one vector.
WIDEST = 8  # The most columns that a row of a banded matrix may span.


class Band(NamedTuple):
    """Where the rows of a banded matrix lie."""

    places: Int[Array, "2 n"]  # Each row's first column, and its rank among the rows that start there.
    width: int  # No row spans more columns,
    depth: int  # and no more rows start at one.
    even: bool  # Whether the rows are known to have one sum, which is not 0.

    @staticmethod
    def regular(n: int, width: int, even: bool = False) -> "Band":
        return Band(jnp.stack([jnp.arange(n), jnp.zeros(n, int)]), width, 1, even)


class Operator(eqx.Module):
    """An n × d matrix X. Vectors lie along the last axis, and products may be differentiated."""

    shape: tuple[int, int] = eqx.field(static=True)

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype: ...

    @property
    def stored(self) -> int | None:
        """How many entries a sparse matrix holds."""
        return None

    @abc.abstractmethod
    def _product(self, v: Inexact[Array, "b _"], transpose: bool) -> Inexact[Array, "b _"]:
        """Xv or Xᵀv, for vectors of this operator's dtype."""

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def band(self) -> Band | None:
        """None unless this matrix is known to be banded."""
        return None

    def _times(self, v: Array, transpose: bool) -> Array:
        if jnp.iscomplexobj(v) and not jnp.issubdtype(self.dtype, jnp.complexfloating):
            return jax.lax.complex(*self._times(jnp.stack([v.real, v.imag]), transpose))
        flat = v.reshape(math.prod(v.shape[:-1]), v.shape[-1])
        out = self._product(flat.astype(self.dtype), transpose)
        return arrays.as_inexact(out, "X", v.dtype).reshape(*v.shape[:-1], self.shape[transpose])

    def apply(self, w: Inexact[Array, "*b d"]) -> Inexact[Array, "*b n"]:
        """Xw."""
        return self._times(w, False)

    def adjoint(self, r: Inexact[Array, "*b n"]) -> Inexact[Array, "*b d"]:
        """Xᴴr."""
        return jnp.conj(self._times(jnp.conj(r), True))

    def magnitude(self) -> Float[Array, ""]:
        """About the size of the largest entry, frozen. It is not finite if any entry is not."""
        return jnp.max(jnp.abs(frozen(self).apply(probe(self.shape[1], self.dtype))))

    def cleaned(self, idle: Bool[Array, " n"]) -> "Operator":
        """This matrix with 0 for whatever is not `ordinary` in the `idle` rows, if its entries are known."""
        return self

    def ready(self) -> "Operator":
        """This matrix, with whatever its products share computed once."""
        return self


def refusal(what: str) -> TypeError:
    """The error to raise where `what` needs the entries."""
    return TypeError(
        f"`X` is matrix-free (an operator, a sparse matrix, or method='cg'), but {what} needs a dense "
        "array. Pass one if it fits in memory. Otherwise use ridge, tikhonov, ivanov, morozov or an "
        "iteration, and evaluate or select with GCV, Discrepancy, LCurve or Holdout. A Convolution also "
        "serves filters and every in-sample criterion if it is periodic or symmetric, has no weights, and "
        "any Difference has its shape and edges."
    )


def probe(size: int, dtype: Any) -> Inexact[Array, " size"]:
    """A vector with no structure, the same at every call, with entries between −1 and 1."""
    # A multiplicative hash of the index: jax.random would take longer to compile than a whole solver.
    bits = jnp.arange(1, size + 1, dtype=jnp.uint32)
    for _ in range(3):
        bits = bits * np.uint32(0x9E3779B1)
        bits = bits ^ (bits >> np.uint32(15))
    return (bits.astype(jnp.finfo(dtype).dtype) / 2.0**31 - 1).astype(dtype)


class ArrayOperator(Operator):
    X: Inexact[Array, "n d"]

    @property
    def dtype(self) -> np.dtype:
        return self.X.dtype

    def _product(self, v: Array, transpose: bool) -> Array:
        return matmul(v, self.X if transpose else self.X.T)


class _Sparse(Operator):
    """Coordinates and values. Repeats add up, and coordinates out of range are padding.

    To scatter a term takes several times as long as to gather it. So the entries may be sliced, as in the
    format SELL: laid out in `width` lines, those that stand above each other belong to one row.
    """

    values: Inexact[Array, " k"]
    rows: Int[Array, " k"]
    columns: Int[Array, " k"]
    places: Int[Array, "2 n"] | None = None  # Those of its `Band`,
    extent: tuple[int, int, bool] | None = eqx.field(static=True, default=None)  # and the rest of that.

    @property
    def band(self) -> Band | None:
        return None if self.places is None or self.extent is None else Band(self.places, *self.extent)

    width: int = eqx.field(static=True, default=1)
    transposed: "_Sparse | None" = None  # Sliced in its turn.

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
        values, source, target = (
            *(x.reshape(self.width, count) for x in (self.values, source)),
            target[:count],
        )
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
        def clean(X: _Sparse, rows: Array) -> _Sparse:
            return dataclasses.replace(
                X, values=jnp.where(idle[rows] & ~arrays.ordinary(X.values), 0, X.values)
            )

        transposed = None if (T := self.transposed) is None else clean(T, T.columns)
        return dataclasses.replace(clean(self, self.rows), transposed=transposed)


class _Lineax(Operator):
    """A lineax operator, split so that its arrays pass through `jax.jit` and all else is static."""

    leaves: list[Array]
    rest: tuple[Any, tuple] = eqx.field(static=True)  # The tree's structure, and its other leaves.
    dtypes: tuple[np.dtype, ...] = eqx.field(static=True)  # That of its vectors, then of each array.

    @property
    def dtype(self) -> np.dtype:
        return self.dtypes[0]

    @property
    def band(self) -> Band | None:
        kind = self.rest[0].node_data()[0].__name__
        diagonal = kind in ("IdentityLinearOperator", "DiagonalLinearOperator") and len(self) == self.shape[1]
        return Band.regular(len(self), 1, kind == "IdentityLinearOperator") if diagonal else None

    def _product(self, v: Array, transpose: bool) -> Array:
        # Options are cast to the data's precision, but a traced function takes only what it was traced at.
        own = (x if x.dtype == t else x.astype(t) for x, t in zip(self.leaves, self.dtypes[1:], strict=True))
        operator = self.rest[0].unflatten([next(own) if x is None else x for x in self.rest[1]])
        with jax.default_matmul_precision("highest"):
            product = (operator.transpose() if transpose else operator).mv
            return product(v[0])[None] if len(v) == 1 else jax.vmap(product)(v)


class _Foreign(Operator):
    """An object with `matvec` and `rmatvec` on NumPy vectors, as SciPy and PyLops have.

    Bound methods are equal if they are the same object's. So that object compiles once, and is read anew at
    each product.
    """

    matvec: Callable = eqx.field(static=True)
    rmatvec: Callable = eqx.field(static=True)
    kind: np.dtype = eqx.field(static=True)

    @property
    def dtype(self) -> np.dtype:
        return self.kind

    def _product(self, v: Array, transpose: bool) -> Array:
        return _foreign_p.bind(v, X=self, transpose=transpose)


def _on_host(v: Inexact[Array, "*b _"], *, X: _Foreign, transpose: bool) -> Inexact[Array, "*b _"]:
    result = jax.ShapeDtypeStruct((*v.shape[:-1], X.shape[transpose]), v.dtype)

    def products(v: Any) -> np.ndarray:
        v, out = (
            np.array(v),
            np.empty(result.shape, result.dtype),
        )  # A copy, which the operator may overwrite.
        for i in np.ndindex(v.shape[:-1]):
            out[i] = np.ravel(np.conj(X.rmatvec(v[i].conj())) if transpose else X.matvec(v[i]))
        return out

    return jax.pure_callback(products, result, v)


# A callback has no derivative. This primitive is known to be linear, so it has them all.
_foreign_p = Primitive("foreign_product")
_foreign_p.def_impl(_on_host)
_foreign_p.def_abstract_eval(lambda v, X, transpose: v.update(shape=(*v.shape[:-1], X.shape[transpose])))
mlir.register_lowering(_foreign_p, mlir.lower_fun(_on_host, multiple_results=False), cacheable=False)
ad.deflinear2(_foreign_p, lambda r, _, X, transpose: [X._product(ad.instantiate_zeros(r), not transpose)])
batching.primitive_batchers[_foreign_p] = lambda args, axes, **which: (
    _foreign_p.bind(jnp.moveaxis(args[0], axes[0], 0), **which),
    0,
)


def _is(value: Any, module: str, name: str) -> bool:
    """`isinstance`, with no import: nobody holds an instance of a class that was never loaded."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _is_lineax(value: Any) -> bool:
    return _is(value, "lineax", "AbstractLinearOperator")


def _is_scipy(value: Any) -> bool:
    return _is(value, "scipy.sparse", "sparray") or _is(value, "scipy.sparse", "spmatrix")


def _is_foreign(value: Any) -> bool:
    return callable(getattr(value, "matvec", None))


def is_operator(value: Any) -> bool:
    """Whether `value` is a matrix that must not be made dense."""
    known = isinstance(value, Operator) or _is(value, "jax.experimental.sparse", "JAXSparse")
    return known or _is_lineax(value) or _is_scipy(value) or _is_foreign(value)


def as_operator(X: Any, name: str, dtype: np.dtype | None = None, **data: Any) -> Operator:
    """X, for which `is_operator` holds, as an Operator.

    A sparse matrix takes the precision of `dtype`, or else that which it and `data` call for. An
    operator keeps its own.
    """
    if isinstance(X, Operator):
        return X
    if _is_lineax(X):
        return _from_lineax(X, name)
    if len(shape := getattr(X, "shape", ())) != 2:
        raise ValueError(f"`{name}` must have shape (n, d), got {shape}.")
    if _is_foreign(X):
        return _from_foreign(X, name)
    band = _band(X.tocoo()) if _is_scipy(X) else ()
    if (
        _is_scipy(X) and not band and data and X.nnz >= max(_SLICED, 8 * min(X.shape))
    ):  # A fit takes many products.
        dtype = dtype or arrays.precision(**{name: np.zeros(0, X.dtype)}, **data)
        return dataclasses.replace(_sliced(X, dtype), transposed=_sliced(X.T, dtype))
    if _is_scipy(X):
        X = X.tocoo()
        spare = 0, max(min(_rounded_up(X.nnz), math.prod(X.shape)) - X.nnz, 0)
        rows, columns = (
            np.pad(x, spare, constant_values=k) for x, k in zip((X.row, X.col), X.shape, strict=True)
        )
        values = np.pad(X.data, spare)
    else:
        values, rows, columns = _coordinates(X)
    values = arrays.as_inexact(values, name, dtype or arrays.precision(**{name: values}, **data))
    return _Sparse((int(X.shape[0]), int(X.shape[1])), values, jnp.asarray(rows), jnp.asarray(columns), *band)


def _band(X: Any) -> tuple:
    """The fields of `_Sparse` that describe the band of a SciPy COO matrix, or none if it has none."""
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


def _sliced(X: Any, dtype: np.dtype) -> _Sparse:
    X, (n, d) = X.tocsr(), map(int, X.shape)
    width, lengths = 2 ** int(np.clip(np.log2(X.nnz / n / 2), 0, 4)), np.diff(X.indptr)
    slices = -(-lengths // width)
    count = -(-_rounded_up(width * int(slices.sum())) // width)
    place = np.arange(X.nnz) + np.repeat(width * (np.cumsum(slices) - slices) - X.indptr[:-1], lengths)
    values, columns = np.zeros((count, width), X.dtype), np.full((count, width), d, X.indices.dtype)
    values.ravel()[place], columns.ravel()[place] = X.data[: X.nnz], X.indices[: X.nnz]
    rows = np.repeat(np.arange(n + 1, dtype=np.int32), np.append(slices, count - slices.sum()))
    coordinates = jnp.asarray(np.tile(rows, width)), jnp.asarray(columns.T.ravel().astype(np.int32))
    return _Sparse((n, d), arrays.as_inexact(values.T.ravel(), "X", dtype), *coordinates, width=width)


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


def _from_lineax(X: Any, name: str) -> Operator:
    if arrays.is_narrow(jax.tree.leaves(X.in_structure())[0].dtype):
        X = arrays.widened(X)
    source, image = X.in_structure(), X.out_structure()
    if not all(isinstance(s, jax.ShapeDtypeStruct) and s.ndim == 1 for s in (source, image)):
        raise ValueError(
            f"The operator `{name}` must map flat vectors to flat vectors, but maps {source} to {image}. "
            "Reshape inside its function."
        )
    if source.dtype != image.dtype:
        raise TypeError(
            f"The operator `{name}` must return the dtype that it takes, but maps {source.dtype} to "
            f"{image.dtype}. Cast inside its function, or stack the real and imaginary parts."
        )
    if arrays.is_narrow(source.dtype):
        raise TypeError(f"The operator `{name}` computes in {source.dtype}. Define it on float32 vectors.")
    if any(callable(leaf) for leaf in jax.tree.leaves(X)):  # It may close over what is being differentiated.
        converted, closed = jax.closure_convert(lambda v: X.mv(v), source)
        if closed:
            function = jax.tree_util.Partial(lambda closed, v: converted(v, *closed), closed)
            X = sys.modules["lineax"].FunctionLinearOperator(function, source, closure_convert=False)
    leaves, structure = jax.tree.flatten(X)
    dynamic = [jnp.asarray(x) for x in leaves if eqx.is_array(x)]
    rest = structure, tuple(None if eqx.is_array(x) else x for x in leaves)
    return _Lineax((image.size, source.size), dynamic, rest, (source.dtype, *(x.dtype for x in dynamic)))


def _from_foreign(X: Any, name: str) -> Operator:
    """Its products are tried here, on the host, where an error can be raised even under `jit`."""
    (n, d), rng = map(int, X.shape), np.random.default_rng(0)
    given = np.dtype(getattr(X, "dtype", None))
    kind = np.dtype(arrays.precision(**{name: np.zeros(0, given)}))
    kind = np.result_type(kind, np.complex64) if given.kind == "c" else kind

    def tried(method: str, size: int, image: int) -> tuple[np.ndarray, np.ndarray]:
        v = rng.standard_normal(size) + (1j * rng.standard_normal(size) if kind.kind == "c" else 0)
        v, what = v.astype(kind), f"The `{method}` of the operator `{name}`"
        try:
            out = np.array(getattr(X, method, None)(v.copy()))  # pyright: ignore[reportOptionalCall]
        except Exception as error:
            raise TypeError(
                f"{what} is missing, or fails on a vector of {size} entries: {error!r}"
            ) from error
        if out.size != image:
            raise ValueError(f"{what} must return {image} entries, as its shape is {n, d}; got {out.shape}.")
        if np.iscomplexobj(out) and kind.kind != "c":
            raise TypeError(f"{what} returns complex numbers, but its `dtype` is {given}.")
        return v, out.ravel().astype(np.result_type(kind, float))

    # Claerbout's dot test. For Gaussian vectors, the gap is about the Frobenius norm of the mismatch.
    (v, Xv), (u, XHu) = tried("matvec", d, n), tried("rmatvec", n, d)
    with np.errstate(all="ignore"):  # NaN is left to the status.
        gap = abs(u.conj() @ Xv - XHu.conj() @ v) / max(np.linalg.norm(Xv), np.linalg.norm(XHu))
    if gap > np.finfo(kind).eps ** 0.5:
        raise ValueError(
            f"The `rmatvec` of the operator `{name}` is not the adjoint of its `matvec`: for random vectors, "
            f"⟨u, matvec(v)⟩ and ⟨rmatvec(u), v⟩ differ by {gap:.1g} of their usual size. It must apply the "
            "conjugate transpose, and not an inverse. If the operator computes in float32, say so in `dtype`."
        )
    return _Foreign((n, d), X.matvec, X.rmatvec, kind)
