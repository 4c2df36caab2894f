"""The operators of lineax."""

import sys
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base import arrays
from .._numerics.operator import Band, Operator


class Lineax(Operator):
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

    @property
    def holds_code(self) -> bool:
        """Whether a product runs the user's Python, and not only what lineax has traced of it."""
        return any(map(callable, self.rest[1])) or _has_foreign_class(self.rest[0])

    def _product(self, v: Array, transpose: bool) -> Array:
        # Options are cast to the data's precision, but a traced function takes only what it was traced at.
        own = (x if x.dtype == t else x.astype(t) for x, t in zip(self.leaves, self.dtypes[1:], strict=True))
        operator = self.rest[0].unflatten([next(own) if x is None else x for x in self.rest[1]])
        with jax.default_matmul_precision("highest"):
            product = (operator.transpose() if transpose else operator).mv
            return product(v[0])[None] if len(v) == 1 else jax.vmap(product)(v)


def _has_foreign_class(structure: Any) -> bool:
    kind = (structure.node_data() or [tuple])[0]
    known = kind.__module__.partition(".")[0] in ("builtins", "lineax", "equinox")
    return not known or any(map(_has_foreign_class, structure.children()))


def from_lineax(X: Any, name: str) -> Operator:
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
    return Lineax((image.size, source.size), dynamic, rest, (source.dtype, *(x.dtype for x in dynamic)))
