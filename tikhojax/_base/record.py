"""Equinox modules that can be copied with some fields changed, or unpickled with some missing."""

import dataclasses
from typing import Any, Self

import equinox as eqx


class Record(eqx.Module):
    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


def set_fields(thing: Any, stored: dict[str, Any]) -> None:
    """A `__setstate__` that gives their defaults to the fields that a class has gained since."""
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    defaults = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
    vars(thing).update(defaults | stored)
