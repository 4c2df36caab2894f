"""The one `jax.jit` that each public call enters."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax

from .sharding import on_any_mesh

F = TypeVar("F", bound=Callable[..., Any])


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Allow broadcasting and real-times-complex, whatever the caller asks of their own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def compiled(*static: str) -> Callable[[F], F]:
    """Decorator: `jax.jit` with the named arguments static."""

    def decorate(function: F) -> F:
        return cast(F, jax.jit(on_any_mesh(standard_promotion()(function)), static_argnames=static))

    return decorate
