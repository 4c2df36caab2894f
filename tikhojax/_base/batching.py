"""Keeping work shared, and memory bounded, under `vmap` and along a grid."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Bool

from .jit import standard_promotion

F = TypeVar("F", bound=Callable[..., Any])


def anywhere(condition: Bool[Array, "..."] | bool) -> Bool[Array, ""]:
    """Whether `condition` holds for any entry, across every enclosing `vmap` too.

    `lax.cond` on a batched predicate runs both branches, batched. On this one it stays a branch.
    """
    return _anywhere_p.bind(jnp.any(condition) if np.ndim(condition) else condition)


_anywhere_p = Primitive("anywhere")
_anywhere_p.def_impl(lambda x: x)
_anywhere_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_anywhere_p, lambda _, x: [x], cacheable=False)
batching.primitive_batchers[_anywhere_p] = lambda args, _: (anywhere(args[0]), None)


@custom_vmap
def lone(matrix: Array, others: Any) -> tuple[Any, Bool[Array, ""]]:
    """`(others, True)`, or unbatched ones and False if a `vmap` maps some of them but not `matrix`.

    This is how one λ gets a Cholesky factor while many λ share one eigendecomposition.
    """
    return others, jnp.ones((), bool)


@lone.def_vmap
def _lone_batched(size: int, batched: list[Any], matrix: Array, others: Any) -> Any:
    if not batched[0]:
        ones = jax.tree.map(lambda x, mapped: jnp.ones(x.shape[mapped:], x.dtype), others, batched[1])
        return (ones, jnp.zeros((), bool)), (jax.tree.map(lambda _: False, ones), False)
    return lone(matrix, others), (batched[1], False)  # Asked again, for any outer `vmap`.


def one_at_a_time(function: F) -> F:
    """Under `vmap` on a CPU, loop over the matrices in the first argument. Not differentiable.

    jaxlib spreads a batched LAPACK call over the thread pool that runs the program, and two such calls
    can wait on each other for ever.
    """
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def _batched(size: int, batched: list[bool], *args: Array) -> Any:
        together = jax.vmap(function, [0 if mapped else None for mapped in batched])

        def in_turn() -> Any:
            def one(entries: list[Array | None]) -> Any:
                return wrapped(
                    *[x if entry is None else entry for x, entry in zip(args, entries, strict=True)]
                )

            return lax.map(one, [x if mapped else None for x, mapped in zip(args, batched, strict=True)])

        if batched[0]:
            out = lax.platform_dependent(cpu=in_turn, default=lambda: together(*args))
        else:  # One matrix so far, but an outer `vmap` may bring more.
            out = one_at_a_time(together)(*args)
        return out, jax.tree.map(lambda _: True, out)

    return cast(F, wrapped)


def in_chunks(function: Callable[[Any], Any], items: Any, size: int) -> Any:
    """`function(items)`, for a function that treats each item apart, on at most `size` items at a time.

    That bounds the memory of intermediates, in reverse mode too.
    """
    count = len(jax.tree.leaves(items)[0])
    if count <= size:
        return function(items)
    # Even chunks, the last filled up with repeats, so that `function` is compiled once.
    chunks = -(-count // size)
    size = -(-count // chunks)
    index = jnp.minimum(jnp.arange(chunks * size), count - 1).reshape(chunks, size)
    one = jax.checkpoint(lambda rows: function(jax.tree.map(lambda x: x[rows], items)))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], lax.map(one, index))


def in_batches(function: Callable[[Any], Any], items: Any, size: int) -> Any:
    """`vmap(function)(items)`, on at most `size` items at a time."""
    return in_chunks(jax.vmap(function), items, size)


def along_path(function: Callable[[Any, Array], Any]) -> Callable[[Any, Array], Any]:
    """`function(data, path)`, whose results all lead with the first axis of `path`. Not differentiable.

    A `vmap` over the path alone makes it longer, so one run still serves it all.
    """
    function = standard_promotion()(function)  # A batching rule is traced after the caller has returned.
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def _batched(size: int, batched: list[Any], data: Any, path: Array) -> Any:
        if not any(jax.tree.leaves(batched[0])):
            out = wrapped(data, path.reshape(-1, *path.shape[2:]))
            out = jax.tree.map(lambda x: x.reshape(*path.shape[:2], *x.shape[1:]), out)
        else:  # Several problems, but an outer `vmap` may still lengthen the path of each.
            leaves, structure = jax.tree.flatten(data)
            axes = [0 if mapped else None for mapped in jax.tree.leaves(batched[0])]
            each = jax.vmap(
                lambda leaves, path: function(structure.unflatten(leaves), path),
                (axes, 1 if batched[1] else None),
                out_axes=1,
            )
            out = along_path(each)(leaves, jnp.swapaxes(path, 0, 1) if batched[1] else path)
            out = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), out)
        return out, jax.tree.map(lambda _: True, out)

    return wrapped
