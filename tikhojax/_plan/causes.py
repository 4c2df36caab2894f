"""Which argument a bad status is about. The program reports only its kind, so the host looks again."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._base import arrays
from .._base.status import Status
from .._external.convert import is_operator
from ..filters import Filter, Tikhonov

_NOT_NEGATIVE = "lam", "grid", "radius", "noise", "steps", "tol"
_OPTIONS = "kernel", "features", "penalty", "criterion", "grid", "filter"


def cause(given: dict[str, Any], status: Status) -> str | None:
    """A sentence on the first argument that explains the status, or None if none does."""
    search = {Status.BAD_PARAMETER: _bad_parameters, Status.BAD_DATA: _bad_data}.get(status)
    if search is None or any(map(arrays.is_traced, jax.tree.leaves(given))):
        return None
    return next(search(given), None)


def _values(value: Any) -> np.ndarray:
    """The numbers of an argument. An option or an operator has none."""
    value = value.lam if isinstance(value, Tikhonov) else value
    try:
        return np.zeros(0) if is_operator(value) else np.asarray(arrays.numbers(value, "value"))
    except TypeError:
        return np.zeros(0)


def _bad_parameters(given: dict[str, Any]) -> Iterator[str]:
    for name in _NOT_NEGATIVE:
        for value in (values := _values(given.get(name)))[~(values >= 0)]:
            yield f"`{name}` must be at least 0, got {value:g}."
    for value in (values := _values(given.get("step_size")))[~((values > 0) & (values < np.inf))]:
        yield f"The step size `step_size` must be positive and finite, got {value:g}."
    for value in (values := _values(given.get("momentum")))[~((values >= 0) & (values < 1))]:
        if values.dtype != bool:
            yield f"`momentum` must be at least 0 and below 1, got {value:g}."
    if not np.isfinite(_values(given.get("init"))).all():
        yield "`init` must be finite."
    lower, upper = map(_values, given.get("bounds") or (None, None))
    if lower.size and upper.size and np.any(lower.T > upper.T):
        yield "In `bounds`, a lower bound is above its upper bound."
    for name in _OPTIONS:
        if _is_invalid(option := given.get(name)):
            yield f"`{name}` {type(option).__name__} has a parameter that is NaN, negative or out of range."


def _is_invalid(option: Any) -> bool:
    """A function has no parameters to judge, even as a part of a kernel."""
    plain = isinstance(option, Filter) or not any(map(callable, jax.tree.leaves(option)))
    return plain and hasattr(option, "_is_valid") and not np.all(option._is_valid())


def _bad_data(given: dict[str, Any]) -> Iterator[str]:
    weights = _values(given.get("sample_weight"))
    for name in ("X", "y", "offset"):
        values = np.atleast_1d(_values(given.get(name)))
        bad = ~np.isfinite(values)
        if weights.shape == values.shape[:1]:
            bad = (bad.T & (weights > 0)).T
        if bad.any():
            place = np.unravel_index(np.argmax(bad), bad.shape)
            entry = f"row {place[0]}" + (f", column {place[1]}" if len(place) == 2 else "")
            yield f"`{name}` is {values[place]} in {entry}. Mend it, or give the row a `sample_weight` of 0."
    if not np.isfinite(_values(given.get("prior_mean"))).all():
        yield "`prior_mean` must be finite."
