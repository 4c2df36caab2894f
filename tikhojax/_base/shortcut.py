"""Checking a call's arguments once for each signature, and not at every call.

The checks take some hundreds of microseconds, which is longer than a small fit. Where they read only shapes
and types, they can run under `jit` with the rest, and so only when it traces.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import numpy as np

from . import limit, status
from .arrays import is_traced

F = TypeVar("F", bound=Callable[..., Any])

_FLOATS = frozenset(map(np.dtype, ["float32", "float64"]))


def _is_setting(value: Any) -> bool:
    return value is None or type(value) in (bool, str)


def _is_data(value: Any) -> bool:
    """Whether `jit` takes this as it is, and no check reads its values."""
    if type(value) is np.ndarray:
        return value.dtype in _FLOATS
    if isinstance(value, eqx.Module):
        if getattr(value, "_checked", False):
            return not any(map(is_traced, jax.tree.leaves(value)))
        # A Krylov filter's counts, and the zeros of a penalty, choose a route if they are known.
        chooses = getattr(value, "_depends_on_y", False) or hasattr(value, "_known_free")
        own = type(value).__module__.startswith("tikhojax.")
        return own and not chooses and all(map(_is_data, jax.tree.leaves(value)))
    return type(value) is float or (isinstance(value, jax.Array) and not is_traced(value))


def shortcut(function: F) -> F:
    """Decorator for a public function that reports under its own name: compile it whole, checks included."""
    name = function.__name__

    def quietly(args: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        with status.withheld(name) as held:
            return function(*args, **options), held[name]

    def whole(gigabytes: float, settings: tuple, data: dict[str, Any]) -> tuple[Any, Any]:
        given = dict(settings) | data
        return quietly([given.pop(key) for key in sorted(given) if key.isdigit()], given)

    whole.__name__ = name
    jitted = jax.jit(whole, static_argnums=(0, 1))

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        given = {str(i): value for i, value in enumerate(args)} | options
        settings = tuple(item for item in given.items() if _is_setting(item[1]))
        data = {key: value for key, value in given.items() if not _is_setting(value)}
        if all(map(_is_data, data.values())):
            result, codes = jitted(limit.current.get(), settings, data)
        else:
            result, codes = quietly(args, options)
        status.report(codes, name)
        return result

    return cast(F, call)
