"""Keeping work shared, and memory bounded, under `vmap` and along a grid."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float

F = TypeVar("F", bound=Callable[..., Any])


@custom_vmap
def anywhere(condition: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Whether `condition` holds for any entry, across every enclosing `vmap` too.

    `lax.cond` on a batched predicate runs both branches, batched. On this one it stays a branch.
    """
    return jnp.any(condition)


@anywhere.def_vmap
def _anywhere_batched(size: int, batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return anywhere(condition), False


@custom_vmap
def lone(data: Array, lam: Float[Array, "..."]) -> tuple[Float[Array, "..."], Bool[Array, ""]]:
    """`(lam, True)`, or an unbatched `(1, False)` if a `vmap` maps `lam` but not `data`.

    This is how one λ gets a Cholesky factor while many λ share one eigendecomposition.
    """
    return lam, jnp.ones((), bool)


@lone.def_vmap
def _lone_batched(size: int, batched: list[bool], data: Array, lam: Array) -> Any:
    if not batched[0]:
        return (jnp.ones(lam.shape[1:], lam.dtype), jnp.zeros((), bool)), (False, False)
    return lone(data, lam), (batched[1], False)  # Asked again, for any outer `vmap`.


@custom_vmap
def tied(value: Any, others: Any) -> Any:
    """`value`, mapped by any `vmap` that maps one of `others`.

    JAX takes the batch axes of a `custom_jvp` from its value, and fails later if the derivative has more.
    """
    return value


@tied.def_vmap
def _tied_batched(size: int, batched: list[Any], value: Any, others: Any) -> Any:
    spread = lambda x, mapped: x if mapped else jnp.broadcast_to(x, (size, *x.shape))  # noqa: E731
    return tied(jax.tree.map(spread, value, batched[0]), others), jax.tree.map(lambda _: True, value)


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
            pairs = list(zip(args, batched, strict=True))
            return lax.map(
                lambda i: wrapped(*[x[i] if mapped else x for x, mapped in pairs]), jnp.arange(size)
            )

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
