"""The loop that drives every iteration, and keeps only the iterates asked for."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from . import arrays
from .batching import along_path, anywhere
from .derivatives import frozen, known
from .jit import compiled

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_LEAST_LIMIT = 32


class Steps(eqx.Module):
    """The iteration counts asked for, in any order and shape, and a static bound on them."""

    counts: Int[Array, "*steps"]
    limit: int = eqx.field(static=True)

    _checked_already: ClassVar[bool] = True  # For `public`.

    @property
    def valid(self) -> Bool[Array, "*steps"]:
        return (self.counts >= 0) & (self.counts <= self.limit)

    def up_to(self, limit: int) -> "Steps":
        """These counts, brought into the range from 0 to `limit`."""
        limit = min(limit, self.limit)
        return Steps(jnp.clip(self.counts, 0, limit), limit)


def as_steps(steps: Any, max_steps: Any) -> Steps:
    """Check the arguments of these names. The bound is rounded up, so most new counts reuse a program."""
    if isinstance(steps, Steps):
        return steps
    given = arrays.numbers(steps, "steps")
    if not arrays.is_traced(given):
        given = np.asarray(given)
        if given.size and np.abs(given).max() > 2**30:
            raise ValueError(f"`steps` must lie between 0 and 2³⁰, got {given.flat[np.abs(given).argmax()]}.")
    # Integers on the host stay there: `jit` takes them in faster than `jnp.asarray` does.
    on_host = isinstance(given, np.ndarray) and given.dtype.kind in "iu"
    counts: Any = given.astype(int) if on_host else arrays.as_counts(given, "steps")
    if max_steps is not None:
        return Steps(counts, arrays.as_static_count(max_steps, "max_steps"))
    if arrays.is_traced(given):
        raise TypeError(
            "`steps` is traced, so pass the plain integer `max_steps` as a bound on it, or give `steps` as "
            "an integer, a tuple or a NumPy array."
        )
    return Steps(counts, round_up(given))


def round_up(counts: Any) -> int:
    """A power of two that bounds concrete counts."""
    return 1 << (int(np.max(np.asarray(counts), initial=_LEAST_LIMIT)) - 1).bit_length()


class Stepper(eqx.Module):
    """An iteration. Every array that it reads must be one of its fields."""

    @abc.abstractmethod
    def start(self) -> Any:
        """The state that holds iterate 0."""

    @abc.abstractmethod
    def step(self, k: Int[Array, ""], state: Any) -> Any:
        """The state after the one that holds iterate k."""

    @abc.abstractmethod
    def keep(self, state: Any) -> Any:
        """The part of a state that `iterate` returns. It should cost nothing to compute."""


def iterate(stepper: Stepper, steps: Steps) -> Any:
    """What the stepper keeps after each count of steps, with the counts' axes leading.

    There is one trajectory, which ends at the greatest count, even if a `vmap` maps the counts.
    """
    steps = steps.up_to(steps.limit)
    kept = along_path(_walk)(frozen(stepper), steps.counts.ravel())
    kept = jax.tree.map(lambda x: x.reshape(steps.counts.shape + x.shape[1:]), kept)
    return known(lambda args: _march(*args), (stepper, steps), kept)


def choose(condition: Bool[Array, ""], new: T, old: T) -> T:
    """One of two states."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)


def _pick(kept: T, ordered: Int[Array, " s"], counts: Int[Array, "*steps"]) -> T:
    """From the order of the trajectory to the order asked for."""
    place = jnp.searchsorted(ordered, counts)
    return jax.tree.map(lambda x: x[place], kept)


@compiled()
def _walk(stepper: Stepper, counts: Int[Array, " s"]) -> Any:
    """From each count to the next, by loops that have no overhead, and no reverse mode either."""

    def leg(carry: tuple[Array, Any], count: Array) -> tuple[tuple[Array, Any], Any]:
        state = lax.fori_loop(carry[0], count, lambda k, state: stepper.step(k, state), carry[1])
        return (count, state), stepper.keep(state)

    ordered = jnp.sort(counts)
    return _pick(lax.scan(leg, (jnp.zeros((), counts.dtype), stepper.start()), ordered)[1], ordered, counts)


@compiled()
def _march(stepper: Stepper, steps: Steps) -> Any:
    """The same by √limit blocks of √limit steps. Reverse mode stores a state for each, and recomputes."""
    ordered = jnp.sort(steps.counts.ravel())
    width = math.isqrt(steps.limit) + 1

    def wanted(k: Array) -> Bool[Array, ""]:
        return anywhere(k < ordered)

    @jax.checkpoint
    def advance(k: Array, state: Any) -> Any:
        return lax.cond(wanted(k), lambda: stepper.step(k, state), lambda: state)

    def step(carry: tuple[Any, Any], k: Array) -> tuple[tuple[Any, Any], None]:
        state = advance(k, carry[0])
        # Each slot is overwritten until its count is reached. The spare last one takes the rest.
        slot = jnp.sum(ordered <= k)
        kept = jax.tree.map(
            lambda x, new: lax.dynamic_update_index_in_dim(x, new, slot, 0), carry[1], stepper.keep(state)
        )
        return (state, kept), None

    @jax.checkpoint
    def block(carry: tuple[Any, Any], first: Array) -> tuple[tuple[Any, Any], None]:
        ks = first + jnp.arange(width)
        return lax.cond(wanted(first), lambda: lax.scan(step, carry, ks)[0], lambda: carry), None

    start = stepper.start()
    kept = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(ordered) + 1, *x.shape)), stepper.keep(start))
    (_, kept), _ = lax.scan(block, (start, kept), jnp.arange(0, steps.limit, width))
    return _pick(kept, ordered, steps.counts)
