"""Ridge with other weights of `Groups` for each target."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from .._base.arrays import where
from .._base.status import worst
from .._jax.batching import anywhere
from .._jax.derivatives import at_rest, frozen
from .._model.fit import Fit
from .._model.predictor import Solution
from ..filters import _tikhonov
from .problem import Problem

_SHARED = 8  # An eigendecomposition pays if it stands for so many Cholesky factors.
_BLOCK = 128  # So many targets are solved from it at once.

Solved = tuple[Solution, Int[Array, "l t"]]


def ridge_by_target(problem: Problem, P: Float[Array, "groups t"], lam: Float[Array, "*path t"]) -> Fit:
    """The fit of a problem, not yet cleaned, at each target's own weights and λ."""
    whole, t = problem.cleaned("each"), P.shape[1]
    bare = problem.with_group_grams(t).fitting(whole.data.response[:1])
    args = bare, P.T, whole.data.response, lam.reshape(-1, t)
    one_by_one = jax.jit(_one_by_one)  # So that it is traced once.
    if problem.plan.spectral and t >= _SHARED:
        ordered, shapes = frozen(P)[:, jnp.lexsort(frozen(P))], one_by_one.eval_shape(*args)
        distinct = 1 + jnp.sum(jnp.any(ordered[:, 1:] != ordered[:, :-1], 0))
        # Equal weights have different derivatives, so those cannot share a factor.
        apart = anywhere(~at_rest(args) | (distinct * _SHARED > t))
        found = lax.cond(apart, lambda: one_by_one(*args), lambda: _by_equal_weights(*frozen(args), shapes))
    else:
        found = one_by_one(*args)
    solution, status = jax.tree.map(lambda x: x.reshape(lam.shape + x.shape[2:]), found)
    whole = whole.replace(model=whole.model.for_targets(P))
    return whole.in_units(whole.fit(solution, lam, worst(jnp.max(status, -1), whole.status())))


def _solved(problem: Problem, lam: Float[Array, "*l t"]) -> Solved:
    solution, status = problem.ridge(lam)
    return solution, jnp.broadcast_to(worst(status, problem.status()), lam.shape)


def _one_by_one(
    problem: Problem, P: Float[Array, "t groups"], Y: Inexact[Array, "t n"], lam: Float[Array, "l t"]
) -> Solved:
    @jax.checkpoint
    def one(target: tuple[Array, Array, Array]) -> Solved:
        own, lam = problem.fitting(target[1][None]).weighted(target[0]).cleaned(), target[2][:, None]
        solve = lambda lam: own.solved(_tikhonov(lam), lambda own: _solved(own, lam))  # noqa: E731
        return lax.map(solve, lam) if problem.plan.each else solve(lam)

    return jax.tree.map(lambda x: jnp.swapaxes(x[:, :, 0], 0, 1), lax.map(one, (P, Y, lam.T)))


def _by_equal_weights(problem: Problem, P: Array, Y: Array, lam: Array, shapes: Any) -> Solved:
    """The same, from one factor for each distinct row of weights. Frozen."""
    problem, size = problem.replace(data=problem.data.replace(y=None)), min(len(Y), _BLOCK)

    def next_row(state: tuple[Array, Solved]) -> tuple[Array, Solved]:
        pending, found = state
        first = jnp.argmax(pending)
        equal = jnp.all(P[first] == P, 1).at[first].set(True)  # Even if it holds NaN.
        own = problem.weighted(P[first]).cleaned()
        own = own.factored(_tikhonov(where(equal, lam, jnp.inf)), rows=True)
        targets = jnp.flatnonzero(equal, size=len(Y) + size, fill_value=first)

        def block(k: Array, found: Solved) -> Solved:
            some = lax.dynamic_slice_in_dim(targets, k * size, size)
            new = _solved(own.fitting(Y[some]), lam[:, some])
            return jax.tree.map(lambda x, new: x.at[:, some].set(new), found, new)

        return pending & ~equal, lax.fori_loop(0, -(-jnp.sum(equal) // size), block, found)

    start = jnp.ones(len(Y), bool), jax.tree.map(jnp.zeros_like, shapes)
    return lax.while_loop(lambda state: jnp.any(state[0]), next_row, start)[1]
