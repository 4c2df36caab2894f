"""The `jax.jit` that each public call enters, and the settings that hold inside it."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.core
from jax.extend.core import find_top_trace

from .._base.settings import own_settings
from .sharding import on_any_mesh, on_each_device

F = TypeVar("F", bound=Callable[..., Any])

with jax.core.eval_context():  # The first import may be inside a caller's `jit`.
    _EAGER = find_top_trace(())

# XLA's older CPU emitters compile a kernel in half the time. The option is gone from JAX 0.11 on.
_QUICK = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None
# They scatter in a loop of one term a trip, though, which doubles the time of a large sparse product.
scattering: contextvars.ContextVar[bool] = contextvars.ContextVar("scattering", default=False)
_outside: contextvars.ContextVar[Hashable] = contextvars.ContextVar("outside", default=())
_STATES = 32  # The programs of so many states of the outside are kept.


@contextlib.contextmanager
def reading(outside: Hashable) -> Iterator[None]:
    """In this block, reuse only programs that were traced while a user's code read the same values."""
    token = _outside.set(outside)
    try:
        yield
    finally:
        _outside.reset(token)


def tracing() -> bool:
    """Whether a transformation is in force, such as a caller's `jit`, `vmap` or `grad`."""
    return find_top_trace(()) is not _EAGER


def compiled(*static: str) -> Callable[[F], F]:
    """Decorator: `jax.jit` with the named arguments static."""

    def decorate(function: F) -> F:
        @functools.lru_cache(_STATES)
        def programs(_: Hashable) -> tuple[Callable[..., Any], Callable[..., Any]]:
            portable = on_each_device(on_any_mesh(own_settings()(function)))
            jit = functools.partial(jax.jit, portable, static_argnames=static)
            return jit(), jit(compiler_options=_QUICK)  # Only the outermost takes options.

        usual = programs(())

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            nested, outermost = programs(outside) if (outside := _outside.get()) else usual
            return (nested if tracing() or scattering.get() else outermost)(*args, **kwargs)

        return cast(F, call)

    return decorate
