"""NaN in some entries of a result, and in just those derivatives that read them.

A product with NaN would spoil the gradient of every other entry too, though its cotangent there is 0.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jaxtyping import Array, Bool

from .primitives import define_batching, mapped_first

T = TypeVar("T")


def blanked(tree: T, marked: Bool[Array, "*path"]) -> T:
    """`tree`, with NaN in the marked entries of its leading axes."""
    return jax.tree.map(lambda x: _blank_p.bind(x, marked, change=False), tree)


def _blank(x: Array, marked: Array, *, change: bool) -> Array:
    """Of a tangent or a cotangent, which is a `change`, zeros stay."""
    marked = lax.broadcast_in_dim(marked, x.shape, range(marked.ndim))
    return lax.select(marked & (x != 0) if change else marked, lax.full_like(x, jnp.nan), x)


def _tangent(dx: Array, _: Array, marked: Array, *, change: bool) -> Array:
    return _blank_p.bind(dx, marked, change=True)


def _cotangent(pull: Any, _: Any, marked: Array, *, change: bool) -> list[Any]:
    return [None if type(pull) is ad.Zero else _blank_p.bind(pull, marked, change=True), None]


def _batched(args: Sequence[Array], dims: Sequence[int | None], *, change: bool) -> tuple[Array, int]:
    return _blank_p.bind(*mapped_first(args, dims), change=change), 0


_blank_p = Primitive("blank")
_blank_p.def_impl(_blank)
_blank_p.def_abstract_eval(lambda x, _, *, change: x)
mlir.register_lowering(_blank_p, mlir.lower_fun(_blank, multiple_results=False))
ad.defjvp(_blank_p, _tangent, None)
ad.primitive_transposes[_blank_p] = _cotangent
define_batching(_blank_p, _batched)
