"""The core's statuses, reported for the caller's own grid, without the padding."""

import contextlib
import re
import warnings
from collections.abc import Iterator

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._base.status import Status, TroubleWarning, is_bad, without_warnings

_UNCONVERGED = {
    Status.NOT_CONVERGED: "The solver did not converge. Raise `max_iter`, regularize more, or scale X.",
    Status.SEPARABLE: "The loss has no minimum: a class is absent, or no penalty holds separable classes.",
}


class ConvergenceTroubleWarning(TroubleWarning, ConvergenceWarning):
    """A solver stopped short of a minimum. A filter for either base class catches it."""


@contextlib.contextmanager
def unreported() -> Iterator[None]:
    """Hold back the core's warnings, and take the count of padded entries out of its errors."""
    with without_warnings():
        try:
            yield
        except ValueError as error:
            error.args = (re.sub(r" at \d+ of \d+ entries, first \[.*?\]", "", str(error)),)
            raise


def report(status: np.ndarray, caller: str, name: str, grid: np.ndarray) -> None:
    """Raise for a bad value and warn for trouble. `status` has a code for each of `grid`, or one for all."""
    if is_bad(gravest := status.max()):
        raise ValueError(f"{caller}: {Status(gravest).name}. {Status(gravest).message}")
    for code in map(Status, np.unique(status[status != Status.OK])):
        place = ""
        if status.ndim:
            found = grid[status == code]
            place = f" at {len(found)} of {len(grid)} entries, first {name}={found[0]:g}"
        category = ConvergenceTroubleWarning if code in _UNCONVERGED else TroubleWarning
        warnings.warn(f"{caller}: {code.name}{place}. {_UNCONVERGED.get(code, code.message)}", category, 2)
