"""A user's function as an argument of `jit`: the arrays that it closes over become leaves."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.extend.core
import numpy as np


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
        steps = tuple(
            (e.primitive, tuple(e.params.items()), *map(name, [*e.invars, *e.outvars])) for e in jaxpr.eqns
        )
        self.jaxpr, self.key = jaxpr, (inputs, steps, *map(name, jaxpr.outvars))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self.key == other.key


class Closure(eqx.Module):
    """A function of one pytree, traced afresh.

    `jit` remembers a function by its identity, so it would miss that a global has changed, and would
    compile closed-over data into the program. This is compiled again only if its equations differ.
    """

    captured: list[Any]
    program: _Program = eqx.field(static=True)

    def __init__(self, function: Callable[[Any], jax.Array], example: Any) -> None:
        closed = jax.make_jaxpr(lambda x: function(x))(example)
        self.captured, self.program = list(closed.consts), _Program(closed.jaxpr)

    def __call__(self, x: Any) -> jax.Array:
        return jax.core.eval_jaxpr(self.program.jaxpr, self.captured, *jax.tree.leaves(x))[0]
