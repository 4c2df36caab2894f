"""Try the quickest way, and go on to the next where that is not trusted."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool

from .._base.arrays import is_traced
from .._jax.branch import if_anywhere

R = TypeVar("R")
F = TypeVar("F")
T = TypeVar("T")
Branch = Callable[[Bool[Array, ""], Callable[[], T], Callable[[], T]], T]

_FACTOR = "tikhojax_factor"


def kept(factor: F) -> F:
    """A factor, marked for reverse mode to keep on any rung."""

    def marked(x: Array) -> Array:
        if jnp.iscomplexobj(x):  # JAX rounds what is marked, by an operation that takes real numbers only.
            return lax.complex(marked(lax.real(x)), marked(lax.imag(x)))
        return checkpoint_name(x, _FACTOR)

    return jax.tree.map(marked, factor)


def together(failed: Bool[Array, ""], onward: Callable[[], T], finish: Callable[[], T]) -> T:
    """Under `vmap`, all problems go on if one must, so that each rung is one batched call.

    A branch stores what reverse mode needs even when it is not taken. So the higher rungs keep only their
    factors, and compute the rest again.
    """
    if not is_traced(failed):
        return onward() if failed else finish()
    policy = jax.checkpoint_policies.save_only_these_names(_FACTOR)
    return if_anywhere(failed, jax.checkpoint(onward, prevent_cse=False, policy=policy), finish)


def climb(
    rungs: Sequence[R],
    attempt: Callable[[R], tuple[Bool[Array, ""], F]],
    finish: Callable[[F], Any] = lambda found: found,
    branch: Branch = together,
) -> Any:
    """`finish` of what the first rung that does not fail has found, or else of what the last has.

    `attempt(rung)` says whether it has failed, and what it has found. That must have no derivative, or else
    come from a `sealed` call. Outside `jit`, a rung that is not reached is never compiled.
    """
    failed, found = attempt(rungs[0])
    if len(rungs) == 1:
        return finish(found)
    return branch(failed, lambda: climb(rungs[1:], attempt, finish, branch), lambda: finish(found))
