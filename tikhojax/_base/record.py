"""An Equinox module that can be copied with some fields changed."""

import dataclasses
from typing import Any, Self

import equinox as eqx


class Record(eqx.Module):
    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)
