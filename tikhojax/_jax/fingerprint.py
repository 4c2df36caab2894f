"""Traces that are equal if they compute the same, though JAX makes their parts anew each time."""

import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from .._base.arrays import is_traced
from .._base.settings import own_settings


class Program:
    """A jaxpr that equals any other with the same equations. With `rules`, custom derivatives count too."""

    def __init__(self, jaxpr: Jaxpr, *, rules: bool = True) -> None:
        names: dict[Any, int] = {}

        def name(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return atom.aval, np.asarray(atom.val).tobytes()
            return atom.aval, names.setdefault(atom, len(names))

        def step(equation: Any) -> tuple:
            atoms = [*equation.invars, *equation.outvars]
            return equation.primitive, _settings(equation, rules), *map(name, atoms)

        inputs = tuple(map(name, [*jaxpr.constvars, *jaxpr.invars]))
        self.jaxpr, self.key = jaxpr, (inputs, tuple(map(step, jaxpr.eqns)), *map(name, jaxpr.outvars))

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.key == other.key


def _settings(equation: Any, rules: bool) -> Hashable:
    """An equation's parameters. A custom derivative is a new function each time, so its trace counts."""
    name = equation.primitive.name
    if name.startswith(("custom_jvp_call", "custom_vjp_call")):
        return _key(equation.params["call_jaxpr"], rules), rules and _derivative(equation)
    return _key(tuple(equation.params.items()), rules)


def _key(value: Any, rules: bool) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return Program(value.jaxpr, rules=rules), *map(_digest, value.consts)
    if isinstance(value, Jaxpr):
        return Program(value, rules=rules)
    return tuple(_key(item, rules) for item in value) if isinstance(value, tuple) else value


def _derivative(equation: Any) -> Hashable:
    variables = list({atom: None for atom in equation.invars if not isinstance(atom, Literal)})
    debug = equation.params["call_jaxpr"].jaxpr.debug_info.with_unknown_names()
    alone = Jaxpr([], variables, equation.outvars, [equation], equation.effects, debug)
    constants = equation.invars[: equation.params["num_consts"]]
    moving = [jnp.issubdtype(atom.aval.dtype, jnp.inexact) and atom not in constants for atom in variables]

    def pulled(*args: Any) -> Any:
        def call(*args: Any) -> list[Any]:
            live = [x if moves else jax.lax.stop_gradient(x) for x, moves in zip(args, moving, strict=True)]
            return [x for x in jax.core.eval_jaxpr(alone, [], *live) if jnp.issubdtype(x.dtype, jnp.inexact)]

        out, pull = jax.vjp(call, *args)
        return [x for x, moves in zip(pull(out), moving, strict=True) if moves]

    return _key(jax.make_jaxpr(pulled)(*(atom.aval for atom in variables)), False)


def _digest(array: Any) -> Hashable:
    """A tracer's value is not known, so it equals no other."""
    if is_traced(array):
        return object()
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return hashlib.blake2b(np.asarray(array).tobytes()).digest()


def fingerprint(function: Callable[[Any], Any], example: Any) -> Hashable:
    """A key of what `function` now computes and reads. Of `example`, only the types count."""
    with own_settings():
        return _key(jax.make_jaxpr(lambda x: function(x))(example), True)
