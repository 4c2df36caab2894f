"""A user's kernel or feature map in a pickle. A trace cannot be pickled, so what it was taken of is.

With it go the arrays that it read, and its values at a few made-up rows. Those show if anything else that it
reads has changed by the time that the pickle is opened.
"""

import pickle
import pkgutil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._jax.by_row import Traced, import_path, made_up_rows
from .._jax.jit import compiled

_SCALES = 4.0 ** np.arange(-8, 13)  # Of the made-up rows. A length scale shows only at rows of its own size.
_TOLERANCE = 2e-3
_KEPT = 64  # Values at each scale.


class _Named(NamedTuple):
    """A function by its name. Pickle would take one such as `jax.nn.relu` apart, and fail."""

    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.path,)


def _by_name(tree: Any) -> Any:
    return jax.tree.map(lambda x: _Named(path) if callable(x) and (path := import_path(x)) else x, tree)


def stored(option: Any) -> Any:
    """What an `Adapter` holds, as pickle takes it."""
    if not isinstance(option, Traced):
        return _by_name(option)
    if option.path is None and option.source is None:
        raise pickle.PicklingError(
            "A `kernel` or `features` that is, or holds, a lambda or a local function cannot be pickled. "
            "Define it at the top of a module, or keep its arrays in a subclass of Kernel or FeatureMap."
        )
    single = _first(option)
    now = Traced(_function(option.path, single.given), option.row, option.count)
    then, program = option.closure.program, now.closure.program
    if program != then and str(program.jaxpr) != str(then.jaxpr):
        message = f"{_title(single)} has changed since it was given as `kernel` or `features`."
        raise pickle.PicklingError(message)
    fields = {
        "shape": option.row.shape,
        "dtype": option.row.dtype,
        "path": option.path,
        "count": option.count,
    }
    return fields | {
        "arrays": jax.tree.leaves(option),
        "function": _by_name(single.given),
        "values": np.asarray(_values(single)),
    }


def opened(
    path: str | None,
    shape: tuple[int, ...],
    dtype: Any,
    count: int,
    arrays: list[Any],
    function: Any = None,
    values: np.ndarray | None = None,
) -> Traced:
    """The inverse of `stored`. Format 1 has no `function` and no `values`."""
    row = jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype))
    traced = Traced(_function(path, function), row, count)
    if len(traced.types) != len(arrays) or any(
        new.shape != np.shape(old)[np.ndim(old) - new.ndim :]
        for new, old in zip(traced.types, arrays, strict=True)
    ):
        raise pickle.UnpicklingError(f"{_title(traced)} reads other arrays than when it was pickled.")
    traced = traced.holding(arrays)
    if values is not None and not _agree(values, np.asarray(_values(_first(traced)))):
        raise pickle.UnpicklingError(
            f"{_title(traced)} gives other values than when it was pickled. Restore its code, and the "
            "globals that it reads."
        )
    return traced


def _function(path: str | None, given: Any) -> Any:
    return pkgutil.resolve_name(path or "") if given is None else given


def _title(traced: Traced) -> str:
    given = traced.given
    return traced.path or getattr(given, "func", type(given)).__name__


def _first(traced: Traced) -> Traced:
    """Without the axes that `vmap` has put on its arrays."""
    pairs = zip(jax.tree.leaves(traced), traced.types, strict=True)
    return traced.holding([x[(0,) * extra] if (extra := np.ndim(x) - kind.ndim) else x for x, kind in pairs])


@compiled()
def _values(traced: Traced) -> Array:
    """At each scale, some values; and the same at rows that are nudged, which show what rounding may do."""
    rows = made_up_rows(traced.row, traced.count)

    def at(scale: Array) -> Array:
        values = 1.0 * traced(*(scale * x for x in rows)).ravel()
        return values[:: -(-len(values) // _KEPT)]

    scales = jnp.asarray(np.outer([1, 1 + 2**-16], _SCALES).ravel(), jnp.finfo(traced.row.dtype).dtype)
    return jax.lax.map(at, scales).reshape(2, len(_SCALES), -1)


def _agree(old: np.ndarray, new: np.ndarray) -> bool:
    if old.shape != new.shape:
        return False
    with np.errstate(all="ignore"):
        size, noise = (np.max(abs(x), -1, keepdims=True) for x in (old[0], old[1] - old[0]))
        allowed = _TOLERANCE * size + 4 * noise + np.finfo(np.float32).eps
        return not np.any((abs(new[0] - old[0]) > allowed) & np.isfinite(new[0]))
