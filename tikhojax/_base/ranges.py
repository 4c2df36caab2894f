"""Range checks for the functions whose result carries no status."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from . import arrays
from .compiled import standard_promotion

_RANGES: dict[str, Callable[[Any], Any]] = {
    "at least 0": lambda x: x >= 0,
    "at least 1": lambda x: x >= 1,
    "positive": lambda x: x > 0,
    "between 0 and 1": lambda x: (x > 0) & (x <= 1),
}


def within(value: Any, name: str, bounds: str, dtype: Any = float) -> Float[Array, "..."]:
    """A real parameter as a floating array. Entries out of range raise if concrete, and are NaN if traced."""
    holds, array = _RANGES[bounds], arrays.numbers(value, name)
    if not arrays.is_traced(array) and not jnp.iscomplexobj(array):
        known = np.asarray(array)
        if not np.all(holds(known)):
            raise ValueError(f"`{name}` must be {bounds}, got {known[~holds(known)][0]}.")
        return arrays.as_real(array, name, dtype)
    array = arrays.as_real(array, name, dtype)
    with standard_promotion():
        return array * jnp.where(holds(array), 1, jnp.nan).astype(array.dtype)
