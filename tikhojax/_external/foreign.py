"""Operators that run on the host, as those of SciPy and PyLops do."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact

from .._base import arrays
from .._jax.primitives import linear_map
from .._numerics.operator import Operator


class Foreign(Operator):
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
        return _foreign(v, X=self, transpose=transpose)[0]


def _on_host(v: Inexact[Array, "*b _"], *, X: Foreign, transpose: bool) -> list[Inexact[Array, "*b _"]]:
    """Vectors travel as bits, since the thread of a callback may have x64 off and would round them."""
    shape, dtype, real = (*v.shape[:-1], X.shape[transpose]), v.dtype, jnp.finfo(v.dtype).dtype

    def products(bits: Any) -> np.ndarray:
        v = np.array(bits).reshape(*shape[:-1], -1).view(dtype)  # A copy, which the operator may overwrite.
        out = np.empty(shape, dtype)
        for i in np.ndindex(v.shape[:-1]):
            out[i] = np.ravel(np.conj(X.rmatvec(v[i].conj())) if transpose else X.matvec(v[i]))
        return out.view(np.uint32).reshape(result.shape)

    parts = jnp.stack([v.real, v.imag], -1) if dtype != real else v[..., None]
    bits = lax.bitcast_convert_type(parts, np.uint32)
    result = jax.ShapeDtypeStruct((*shape, *bits.shape[v.ndim :]), np.uint32)
    parts = lax.bitcast_convert_type(jax.pure_callback(products, result, bits), real)
    return [lax.complex(parts[..., 0], parts[..., 1]) if dtype != real else parts[..., 0]]


# A callback has no derivative. This one is known to be linear, so it has them all.
_foreign = linear_map("foreign_product", _on_host, lambda r, X, transpose: [X._product(r, not transpose)])


def from_foreign(X: Any, name: str) -> Operator:
    """Its products are tried here, on the host, where an error can be raised even under `jit`."""
    (n, d), rng = map(int, X.shape), np.random.default_rng(0)
    given = np.dtype(getattr(X, "dtype", None))
    kind = np.dtype(arrays.precision(**{name: np.zeros(0, given)}))
    kind = np.result_type(kind, np.complex64) if given.kind == "c" else kind

    def tried(method: str, size: int, image: int) -> tuple[np.ndarray, np.ndarray]:
        v = rng.standard_normal(size) + (1j * rng.standard_normal(size) if kind.kind == "c" else 0)
        v, what = v.astype(kind), f"The `{method}` of the operator `{name}`"
        try:
            with jax.ensure_compile_time_eval():  # The operator may compute with JAX.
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
    return Foreign((n, d), X.matvec, X.rmatvec, kind)
