"""A user's kernel or feature map as the solvers want it: a pytree of arrays that takes flat rows."""

import cmath
import sys
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from .closure import Closure
from .jit import standard_promotion


def is_function(option: Any) -> bool:
    """Whether this is a plain function: not a class, and not an option of some other kind."""
    own = any(base.__module__.startswith("tikhojax.") for base in type(option).__mro__)
    return callable(option) and not isinstance(option, type) and not own


def import_path(function: Any) -> str | None:
    """`module:name`, for a function that is defined at the top of a module."""
    module = getattr(function, "__module__", "")
    names = getattr(sys.modules.get(module), "__dict__", {}).copy()
    return next((f"{module}:{name}" for name, value in names.items() if value is function), None)


def _is_dynamic(leaf: Any) -> bool:
    """An integer may set a shape, and the −∞ from which pooling starts must be known, so those are static."""
    return eqx.is_array(leaf) or (isinstance(leaf, float | complex) and cmath.isfinite(leaf))


def _batches(row: jax.ShapeDtypeStruct, *sizes: int) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct((size, *row.shape), row.dtype) for size in sizes)


class Traced(eqx.Module):
    """A function of `count` batches of rows, with the arrays that it closes over as leaves.

    A trace holds for one shape. So it is taken on batches of one row, and mapped over each argument in turn.
    What depends on one argument alone, such as a network's output, is still computed once for each row.
    """

    closure: Closure
    dtypes: tuple[np.dtype, ...] = eqx.field(static=True)  # Of the closure's arrays.
    path: str | None = eqx.field(static=True)  # For pickles. The function itself would keep tracers alive.
    row: jax.ShapeDtypeStruct = eqx.field(static=True)
    count: int = eqx.field(static=True)

    def __init__(self, function: Callable[..., Any], row: jax.ShapeDtypeStruct, count: int) -> None:
        with standard_promotion():
            self.closure = Closure(lambda args: jnp.asarray(function(*args)), _batches(row, *[1] * count))
        self.dtypes = tuple(map(jnp.result_type, self.closure.captured))
        self.path = None if getattr(function, "__name__", "") == "<lambda>" else import_path(function)
        self.row, self.count = row, count

    def holding(self, arrays: list[Any]) -> Self:
        return jax.tree.structure(self).unflatten(arrays)

    def __call__(self, *batches: Array) -> Array:
        # Options are cast to the data's precision, but a trace takes only what it was made with.
        pairs = zip(self.closure.captured, self.dtypes, strict=True)
        closure = self.holding([x if jnp.result_type(x) == t else x.astype(t) for x, t in pairs]).closure

        def one(*rows: Array) -> Array:
            return closure([row[None].astype(self.row.dtype) for row in rows])[(0,) * self.count]

        for i in reversed(range(self.count)):
            one = jax.vmap(one, [0 if j == i else None for j in range(self.count)])
        return one(*batches)


class Adapter(eqx.Module):
    """An option with its static leaves set aside, and the shape that it wants each row in."""

    leaves: list[Any]
    rest: tuple[Any, tuple] = eqx.field(static=True)  # The tree's structure, and its other leaves.
    row: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, option: Any, X: Inexact[Array, "n *row"], count: int) -> Any:
        """An option that is called on `count` batches of rows like those of X, adapted if it needs it."""
        row, leaves = jax.ShapeDtypeStruct(X.shape[1:], X.dtype), jax.tree.leaves(option)
        if is_function(option):
            _check(option, row, count)
            return cls.holding(Traced(option, row, count), row.shape)
        if row.ndim == 1 and all(map(_is_dynamic, leaves)):
            return option
        if any(callable(leaf) and not import_path(leaf) for leaf in leaves) and _closes(option, row, count):
            option = Traced(option, row, count)
        return cls.holding(option, row.shape)

    @classmethod
    def holding(cls, option: Any, row: tuple[int, ...]) -> Self:
        leaves, structure = jax.tree.flatten(option)
        rest = tuple(None if _is_dynamic(x) else x for x in leaves)
        return cls([x for x in leaves if _is_dynamic(x)], (structure, rest), row)

    @property
    def option(self) -> Any:
        own = iter(self.leaves)
        return self.rest[0].unflatten([next(own) if x is None else x for x in self.rest[1]])

    def __call__(self, *batches: Inexact[Array, "_ d"]) -> Any:
        shaped = {id(X): X.reshape(len(X), *self.row) for X in batches}  # A kernel may ask whether A is B.
        return self.option(*(shaped[id(X)] for X in batches))

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # It never changes, and a trace cannot be copied.


def _check(function: Callable[..., Any], row: jax.ShapeDtypeStruct, count: int) -> None:
    """Raise unless a plain function gives a matrix. On batches of one row its mistakes would not show."""
    name, result = [("features", "(3, m)"), ("kernel", "(3, 2)")][count - 1]
    batches = _batches(row, *(3, 2)[:count])
    wanted = f"`{name}` must map {' and '.join(f'shape {x.shape}' for x in batches)} to {result}"
    advice = "It takes batches of rows: wrap a function of single rows in jax.vmap."
    try:
        with standard_promotion():
            shape = jax.eval_shape(lambda *args: jnp.asarray(function(*args)), *batches).shape
    except (TypeError, ValueError, IndexError) as error:
        error.add_note(f"{wanted}, with jax.numpy. {advice}")
        raise
    if len(shape) != 2 or shape[:count] != (3, 2)[:count]:
        raise ValueError(f"{wanted}, but gave {shape}. {advice}")


def _closes(option: eqx.Module, row: jax.ShapeDtypeStruct, count: int) -> bool:
    """Whether functions among a module's leaves close over arrays, which no derivative rule would see."""
    arrays, rest = eqx.partition(option, _is_dynamic)
    trace = jax.make_jaxpr(lambda arrays, *batches: eqx.combine(arrays, rest)(*batches))
    with standard_promotion():
        return any(isinstance(x, jax.Array) for x in trace(arrays, *_batches(row, *[1] * count)).consts)


def row_shape(options: Any) -> tuple[int, ...] | None:
    """The shape of a row, if any of these options has been adapted to one."""
    found = jax.tree.leaves(options, is_leaf=lambda x: isinstance(x, Adapter))
    return next((x.row for x in found if isinstance(x, Adapter)), None)


def flat(X: Inexact[Array, "n *row"]) -> Inexact[Array, "n d"]:
    return X if X.ndim == 2 else X.reshape(len(X), int(np.prod(X.shape[1:])))
