"""A user's function or module as an argument of `jit`: its arrays become leaves, and all else is static."""

import cmath
import contextlib
import sys
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.core
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from .._base.arrays import cast, holds_concretely
from .._base.settings import own_settings
from .derivatives import no_derivative
from .jit import compiled
from .sharding import retyped, vary, varying

_NAMES = "features", "kernel"  # By the number of batches that they take.
# A function may read its batch only beyond some threshold, as max(1, max|A|) does. The data may be traced.
_PROBE_SCALES = 1.0, 2.0**-12, 2.0**4, -(2.0**4), 2.0**12
_BFLOAT16_EPS = 2.0**-7


class _Program:
    """A jaxpr that equals any other with the same equations."""

    def __init__(self, jaxpr: jax.extend.core.Jaxpr) -> None:
        names: dict[Any, int] = {}

        def name(atom: Any) -> Any:
            if isinstance(atom, jax.extend.core.Literal):
                return atom.aval, np.asarray(atom.val).tobytes()
            return atom.aval, names.setdefault(atom, len(names))

        inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
        steps = tuple((e.primitive, _settings(e), *map(name, [*e.invars, *e.outvars])) for e in jaxpr.eqns)
        self.jaxpr, self.key = jaxpr, (inputs, steps, *map(name, jaxpr.outvars))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self.key == other.key


def _settings(equation: Any) -> tuple:
    """An equation's parameters. Those of `jax.nn.relu` and its kin are new objects at every trace."""
    body = equation.params.get("call_jaxpr")
    source = "" if body is None else str(body.jaxpr.debug_info.func_src_info).replace("\\", "/")
    if body is not None and "/jax/_src/nn/" in source:
        return source, _Program(body.jaxpr)
    return tuple(equation.params.items())


class Closure(eqx.Module):
    """A function of one pytree, traced afresh.

    `jit` remembers a function by its identity, so it would miss that a global has changed, and would
    compile closed-over data into the program. This is compiled again only if its equations differ.
    """

    captured: list[Any]
    program: _Program = eqx.field(static=True)

    def __init__(self, function: Callable[[Any], jax.Array], example: Any) -> None:
        trace = own_settings()(jax.make_jaxpr(lambda x: function(x)))
        closed = trace(example)
        if axes := closed.out_avals[0].manual_axis_type.varying:  # Inside `shard_map`, x will vary too.
            blank = lambda: vary(jax.tree.map(jnp.zeros_like, example), axes)  # noqa: E731
            closed = trace(jax.eval_shape(blank))
        self.captured, self.program = list(closed.consts), _Program(closed.jaxpr)

    def __call__(self, x: Any) -> jax.Array:
        jaxpr: Any = self.program.jaxpr
        kinds = [atom.aval.manual_axis_type.varying for atom in [*jaxpr.constvars, *jaxpr.invars]]
        captured = as_traced(self.captured, kinds[: len(self.captured)])
        inputs = map(retyped, jax.tree.leaves(x), kinds[len(self.captured) :])
        return retyped(jax.core.eval_jaxpr(jaxpr, captured, *inputs)[0], varying((self.captured, x)))


def as_traced(captured: list[Any], axes: list[frozenset[Any]]) -> list[Any]:
    """What a function closed over inside `shard_map`, varying again as it did when that was traced."""
    what = "derivatives inside shard_map in a shared array that a function closes over beside varying ones"
    every = frozenset().union(*axes)
    pairs = zip(captured, axes, strict=True)
    return [retyped(x if own == every else no_derivative(what, x), own) for x, own in pairs]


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
    copies: int = eqx.field(static=True)  # Of the row in each batch: 2 for a function that squeezes.

    def __init__(self, function: Callable[..., Any], row: jax.ShapeDtypeStruct, count: int) -> None:
        self.path = None if getattr(function, "__name__", "") == "<lambda>" else import_path(function)
        self.row, self.count, whole = row, count, _on_batches(function, row, count)
        for self.copies in (1, 2):
            with contextlib.suppress(TypeError, ValueError, IndexError):
                examples = _batches(row, *[self.copies] * count)
                self.closure = Closure(lambda args: jnp.asarray(function(*args)), examples)
                self.dtypes = tuple(map(jnp.result_type, self.closure.captured))
                parts = whole, self.closure
                if varying(parts) or holds_concretely(_acts_by_row, parts, row, count, self.copies):
                    return
        raise ValueError(
            f"`{_NAMES[count - 1]}` must treat every row alone, but its result for a row changes with the "
            "rest of the batch. Compute means, medians and the like beforehand, and leave jitter to `lam`."
        )

    def holding(self, arrays: list[Any]) -> Self:
        return jax.tree.structure(self).unflatten(arrays)

    def __call__(self, *batches: Array) -> Array:
        # Options are cast to the data's precision, but a trace takes only what it was made with.
        pairs = zip(self.closure.captured, self.dtypes, strict=True)
        closure = self.holding([x if jnp.result_type(x) == t else x.astype(t) for x, t in pairs]).closure
        return _by_row(closure, [x.astype(self.row.dtype) for x in batches], self.copies)


def _by_row(closure: Closure, batches: list[Array], copies: int) -> Array:
    def one(*rows: Array) -> Array:
        return closure([jnp.stack([row] * copies) for row in rows])[(0,) * len(rows)]

    for i in reversed(range(len(batches))):
        one = jax.vmap(one, [0 if j == i else None for j in range(len(batches))])
    return one(*batches)


@compiled("row", "count", "copies")
def _acts_by_row(
    traces: tuple[Closure, Closure], row: jax.ShapeDtypeStruct, count: int, copies: int
) -> Array:
    """Whether the trace on whole batches agrees with that on single rows, to the precision of bfloat16."""
    rng = np.random.default_rng(0)
    # Each row is half the size of the one before. Long random rows would all have the same largest entry.
    draws = [rng.random(x.shape) for x in _batches(row, *(3, 2)[:count])]
    probes = [jnp.asarray((x.T / 2 ** np.arange(len(x))).T, row.dtype) for x in draws]

    def agrees(scale: Array) -> Array:
        whole = 1.0 * traces[0]([scale * x for x in probes])
        by_row, nudged = jax.vmap(lambda s: 1.0 * _by_row(traces[1], [s * x for x in probes], copies))(
            jnp.stack([scale, scale * (1 + _BFLOAT16_EPS)])
        )
        if whole.shape != by_row.shape:
            return jnp.array(False)
        # Far from the unit cube a function may oscillate so fast that rounding decides its value.
        sensitivity = jnp.max(jnp.abs(nudged - by_row)) * (scale != 1)
        return ~jnp.any(jnp.abs(whole - by_row) > 0.02 * jnp.max(jnp.abs(whole)) + 2 * sensitivity)

    return jnp.all(jax.lax.map(agrees, jnp.asarray(_PROBE_SCALES, row.dtype)))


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
            return cls.holding(Traced(option, row, count), row.shape)
        if row.ndim == 1 and all(map(_is_dynamic, leaves)):
            return option
        if any(callable(leaf) and not import_path(leaf) for leaf in leaves):
            arrays, rest = eqx.partition(option, _is_dynamic)
            if _closes(arrays := cast(arrays, row.dtype), rest, row, count):
                option = Traced(eqx.combine(arrays, rest), row, count)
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


def _on_batches(function: Callable[..., Any], row: jax.ShapeDtypeStruct, count: int) -> Closure:
    """A trace on several rows, where mistakes show. It raises unless the function gives a matrix."""
    name, batches = _NAMES[count - 1], _batches(row, *(3, 2)[:count])
    given = " and ".join(f"shape {x.shape}" for x in batches)
    wanted = f"`{name}` must map {given} to {['(3, m)', '(3, 2)'][count - 1]}"
    advice = "It takes batches of rows: wrap a function of single rows in jax.vmap."
    try:
        whole = Closure(lambda args: jnp.asarray(function(*args)), batches)
    except (TypeError, ValueError, IndexError) as error:
        error.add_note(
            f"{wanted}, with jax.numpy. {advice} They arrive as {row.dtype}: cast them if need be."
        )
        raise
    result: Any = whole.program.jaxpr.outvars[0].aval
    if result.ndim != 2 or result.shape[:count] != (3, 2)[:count]:
        raise ValueError(f"{wanted}, but gave {result.shape}. {advice}")
    if count == 2 and jnp.issubdtype(result.dtype, jnp.floating) and result.dtype.itemsize < 4:
        raise TypeError(
            f"`kernel` gave a matrix of {result.dtype}, whose rounding would decide the fit. Cast the "
            "embeddings to float32 before taking their products or distances."
        )
    return whole


def _closes(arrays: Any, rest: Any, row: jax.ShapeDtypeStruct, count: int) -> bool:
    """Whether functions among a module's leaves close over arrays, which no derivative rule would see."""
    trace = jax.make_jaxpr(lambda arrays, *batches: eqx.combine(arrays, rest)(*batches))
    with own_settings():
        return any(isinstance(x, jax.Array) for x in trace(arrays, *_batches(row, *(3, 2)[:count])).consts)


def row_shape(options: Any) -> tuple[int, ...] | None:
    """The shape of a row, if any of these options has been adapted to one."""
    found = jax.tree.leaves(options, is_leaf=lambda x: isinstance(x, Adapter))
    return next((x.row for x in found if isinstance(x, Adapter)), None)


def flat(X: Inexact[Array, "n *row"]) -> Inexact[Array, "n d"]:
    return X if X.ndim == 2 else X.reshape(len(X), int(np.prod(X.shape[1:])))
