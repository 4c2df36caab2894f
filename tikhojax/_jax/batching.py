"""Keeping work shared, and memory bounded, under `vmap` and along a grid."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array, Bool

from .._base.settings import own_settings
from .primitives import define_batching

T = TypeVar("T")
Run = Callable[[list], list]

_LARGE = 2**26  # Entries.


def anywhere(condition: Bool[Array, "..."] | bool) -> Bool[Array, ""]:
    """Whether `condition` holds for any entry, across every enclosing `vmap` too.

    `lax.cond` on a batched predicate runs both branches, batched. On this one it stays a branch.
    """
    return _anywhere_p.bind(jnp.any(condition) if np.ndim(condition) else condition)


_anywhere_p = Primitive("anywhere")
_anywhere_p.def_impl(lambda x: x)
_anywhere_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_anywhere_p, lambda _, x: [x], cacheable=False)
define_batching(_anywhere_p, lambda args, _: (anywhere(args[0]), None))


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


def either(condition: Bool[Array, ""], first: Callable[[], T], second: Callable[[], T]) -> T:
    """`lax.cond`, which under `vmap` runs a branch only if some problem takes it."""

    def zeros_unless(wanted: Array, function: Callable[[], T]) -> T:
        function = jax.jit(function)  # So that it is traced once.
        zeros = lambda: jax.tree.map(jnp.zeros_like, function.eval_shape())  # noqa: E731
        return lax.cond(anywhere(wanted), lambda: lax.cond(wanted, function, zeros), zeros)

    return jax.tree.map(jnp.add, zeros_unless(condition, first), zeros_unless(~condition, second))


def redone(function: Callable[[], T], needed: Bool[Array, ""], matrix: Array, value: T) -> T:
    """`function()` if it is `needed`, else `value`. Not differentiable.

    A `vmap` that maps `matrix` calls it for the problems that need it, one by one. Libraries loop over a
    batch of such factorizations anyway, so the others would only wait. Any other `vmap` shares one call.
    """
    traced = jax.make_jaxpr(function)()
    leaves, structure = jax.tree.flatten(value)
    run = jax.jit(lambda inputs: jax.core.eval_jaxpr(traced.jaxpr, inputs))
    return structure.unflatten(_redone(run, needed, matrix, list(traced.consts), leaves))


def _redone(run: Run, needed: Array, matrix: Array, inputs: list, value: list) -> list:
    @custom_vmap
    def wrapped(needed: Array, matrix: Array, inputs: list, value: list) -> list:
        if sum(map(np.size, value)) < _LARGE:
            return lax.cond(needed, lambda: run(inputs), lambda: value)

        # A loop of at most one trip overwrites `value`, where a GPU's branch has a buffer of its own. The
        # barriers keep XLA from lifting the work out of it. An input that is not read goes with its own.
        def once(state: tuple[Array, list]) -> tuple[Array, list]:
            return ~state[0], run([lax.optimization_barrier((state[0], x))[1] for x in inputs])

        return lax.while_loop(lambda state: state[0], once, (needed, value))[1]

    @wrapped.def_vmap
    def _batched(size: int, batched: list[Any], needed: Array, matrix: Array, *args: list) -> Any:
        (inputs, value), axes = args, [0 if mapped else None for mapped in batched[2]]
        flags = [True] * len(value) if batched[1] else mapped_results(run, axes, inputs, size)
        flags = [a or b for a, b in zip(flags, batched[3], strict=True)]
        value = [
            lax.broadcast(x, [size]) if new and not old else x
            for x, old, new in zip(value, batched[3], flags, strict=True)
        ]
        if not batched[1]:
            each = jax.vmap(run, (axes,), [0 if mapped else None for mapped in flags], axis_size=size)
            return _redone(each, jnp.any(needed), matrix, inputs, value), flags

        def step(state: tuple[Array, list]) -> tuple[Array, list]:
            pending, out = state
            i = jnp.argmax(pending)
            own = [x[i] if mapped else x for x, mapped in zip(inputs, batched[2], strict=True)]
            new = wrapped(pending[i], matrix[i], own, [x[i] for x in out])
            return pending.at[i].set(False), [x.at[i].set(one) for x, one in zip(out, new, strict=True)]

        start = jnp.broadcast_to(needed, size), value
        return lax.while_loop(lambda state: anywhere(state[0]), step, start)[1], flags

    return wrapped(needed, matrix, inputs, value)


def mapped_results(run: Run, axes: Sequence[int | None], inputs: Sequence[Any], size: int = 0) -> list[bool]:
    """Which of a function's results depend on the inputs that are mapped, along an axis of this `size`."""
    size = next((x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None), size)
    found, probe = [], custom_vmap(lambda results, index: index)
    probe.def_vmap(lambda _, batched, results, index: (found.extend(batched[0]) or index, True))
    mapped = jax.vmap(lambda inputs, index: probe(run(inputs), index), (list(axes), 0))
    jax.eval_shape(mapped, list(inputs), jax.ShapeDtypeStruct((size,), np.int32))
    return found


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
    function = own_settings()(function)  # A batching rule is traced after the caller has returned.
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
