"""Letting `vmap` over a parameter lengthen a path, rather than repeat the work that the path shares."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array

from .compiled import standard_promotion


def along_path(function: Callable[[Any, Array], Any]) -> Callable[[Any, Array], Any]:
    """`function(data, path)`, whose results all lead with the first axis of `path`. Not differentiable."""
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
