"""When an iterative solver stops."""

from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Array

from . import arrays
from .arrays import eps
from .status import Status, flag


class Stop(eqx.Module):
    """When to stop. None stands for the default."""

    tol: Array | None = None
    max_steps: int | None = eqx.field(static=True, default=None)

    @staticmethod
    def of(tol: Any, max_steps: Any, dtype: np.dtype, least: int = 1) -> "Stop":
        return Stop(
            None if tol is None else arrays.as_scalar(tol, "tol", dtype),
            None if max_steps is None else arrays.as_static_count(max_steps, "max_steps", least),
        )

    def tolerance(self, like: Array) -> Array | float:
        return eps(like) ** 0.5 if self.tol is None else self.tol

    def status(self) -> Array:
        return flag(self.tol is not None and ~(self.tol >= 0), Status.BAD_PARAMETER)
