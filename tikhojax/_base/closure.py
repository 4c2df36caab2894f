"""A user's function as an argument of `jit`: the arrays that it closes over become leaves."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from .derivatives import no_derivative
from .jit import standard_promotion
from .sharding import retyped, vary, varying


class _Program:
    """A jaxpr that equals any other with the same equations."""

    def __init__(self, jaxpr: jax.extend.core.Jaxpr) -> None:
        names: dict[Any, int] = {}

        def name(atom: Any) -> Any:
            literal = isinstance(atom, jax.extend.core.Literal)
            return atom.aval, np.asarray(atom.val).tobytes() if literal else names.setdefault(
                atom, len(names)
            )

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
        trace = standard_promotion()(jax.make_jaxpr(lambda x: function(x)))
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
