"""The polynomial of the ν-method, for a step count that may be traced."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._base.derivatives import frozen, implicit


def _recurrence(x: Array, steps: Array, nu: Array) -> Array:
    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, g, change = state
        k = count.astype(x.dtype)
        shared = (2 * k + 2 * nu - 1) / ((k + 2 * nu - 1) * (2 * k + 4 * nu - 1))
        momentum = shared * (k - 1) * (2 * k - 3) / jnp.where(count == 1, 1, 2 * k + 2 * nu - 3)
        change = momentum * change + 4 * shared * (k + nu - 1) * (1 - x * g)
        return count + 1, g + change, change

    start = jnp.ones_like(steps), jnp.zeros_like(x), jnp.zeros_like(x)
    return lax.while_loop(lambda state: state[0] <= steps, step, start)[1]


def _derivative(orders: tuple[int, ...], x: Array, steps: Array, nu: Array) -> Array:
    """The recurrence, differentiated in each of the listed arguments in turn."""

    def function(orders: tuple[int, ...], *args: Array) -> Array:
        if not orders:
            return _recurrence(*args)
        i = orders[0]
        along = lambda value: function(orders[1:], *args[:i], value, *args[i + 1 :])  # noqa: E731
        return jax.jvp(along, (args[i],), (jnp.ones_like(args[i]),))[1]

    def tangent(args: tuple, dargs: tuple, _: Array) -> Array:
        # A `while_loop` has no reverse mode, but this acts entry by entry, so forward mode serves both.
        parts = [_derivative((*orders, i), *args) * dargs[i] for i in (0, 2) if dargs[i] is not None]
        return sum(parts[1:], parts[0])

    return implicit(tangent, (x, steps, nu), function(orders, *frozen((x, steps, nu))))


def nu_gain(x: Float[Array, " m"], steps: Int[Array, ""], nu: Float[Array, ""]) -> Float[Array, " m"]:
    """Iterate number `steps` of the ν-method on the equations x·g = 1, for x in [0, 1]."""
    return _derivative((), x, steps, nu)
