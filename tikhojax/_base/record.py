"""What an Equinox module lacks: copies with changes, defaults for old pickles, and methods for `jit`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import equinox as eqx
import jax

F = TypeVar("F", bound=Callable[..., Any])


class Record(eqx.Module):
    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


def set_fields(thing: Any, stored: dict[str, Any]) -> None:
    """A `__setstate__` that gives their defaults to the fields that a class has gained since."""
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    vars(thing).update(defaults | stored)


class _Method:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __get__(self, instance: Any, _: type | None = None) -> Callable[..., Any]:
        if instance is None:
            return self.function
        bound: Any = jax.tree_util.Partial(self.function, instance)
        bound.__name__, bound.__doc__ = self.function.__name__, self.function.__doc__
        return bound


def jittable(method: F) -> F:
    """Decorator for a method that `jax.jit` takes. Equinox's own hash their arrays, which raises."""
    return cast(F, _Method(method))
