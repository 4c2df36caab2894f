"""The table of public functions that test_transformations.py crosses with JAX's transformations.

Each module here lists its rows in `CASES`.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple


class Case(NamedTuple):
    """`function(X, y, value)` returns one floating array. X is 12 × 4 and y a noisy real vector."""

    name: str
    function: Callable
    values: tuple[float, float] = (0.1, 0.3)  # Two settings of a continuous parameter.


def rows():
    modules = (importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__))
    return [case for module in modules for case in module.CASES]
