"""Short summaries of results, for `repr`."""

from typing import Any

import jax
import numpy as np

from .arrays import is_traced
from .status import Status


def describe(result: Any, **fields: Any) -> str:
    """`Name(field=…, …)`, with each array cut down to its value or its range. None is left out."""
    parts = [
        f"{name}={_brief(value, name == 'status')}" for name, value in fields.items() if value is not None
    ]
    line = f"{type(result).__name__}({', '.join(parts)})"
    return (
        line
        if len(line) <= 100
        else f"{type(result).__name__}(\n  " + ",\n  ".join(p.replace("\n", "\n  ") for p in parts) + ",\n)"
    )


def _brief(value: Any, is_status: bool) -> str:
    if is_traced(value):
        return f"<traced {value.shape}>"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_brief(item, False)}" for key, item in value.items()) + "}"
    if not isinstance(value, jax.Array | np.ndarray):
        return repr(value)
    x = np.asarray(value)
    if is_status and x.size:
        codes, counts = np.unique(x, return_counts=True)
        names = [Status(code).name for code in codes]
        return names[0] if len(names) == 1 else f"<{', '.join(map('{} {}'.format, counts, names))}>"
    if x.dtype == bool:
        return f"<{x.sum()} of {x.size}>" if x.ndim else str(x)
    if not x.ndim:
        return f"{x:.4g}"
    known = x[~np.isnan(x)]
    return f"<{x.shape} from {known.min():.3g} to {known.max():.3g}>" if known.size else f"<{x.shape}>"
