"""Scores of a smooth loss from its Hessian at the fit to all rows.

`Evidence`, `GCV` and `UPRE` read Laplace's approximation. Leave-one-out takes one Newton step: with gᵢ and Wᵢ
half the gradient and the Hessian of row i's term, and Cᵢ the response of its prediction to a force on it,
leaving the row out moves that prediction by (I − CᵢWᵢ)⁻¹Cᵢgᵢ.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..._backend.factorizations import inverted
from ..._backend.linalg import matmul
from ..._base.arrays import eps
from ..._base.status import Status, flag, worst
from ..._jax.batching import in_batches, in_chunks
from ..._model.fit import Fit
from ..._model.model import Model
from ..._plan.problem import Problem
from ..._posterior.hessian import Columns, Outputs, Space, rank, side
from ..._posterior.laplace import Entry, entries, objective
from ..._posterior.likelihood import Likelihood
from ..._solvers.tikhonov import tikhonov_fit
from ...losses import Loss
from .in_sample import Scored
from .laplace import Laplace, Score
from .scorer import Scorer, Sums

_FOLDS = 1000  # Five warm fits take as long as so many operations for each row and coefficient.
_TRIFLE = 2**27  # Operations.


def dearer_than_folds(problem: Problem, loss: Loss) -> bool:
    """Whether, for several outputs, the Hessian takes more work at each λ than fits to five folds do."""
    n, m = len(problem.data), side(problem, loss)
    work = 4 * n * m * m + 3 * m**3
    return rank(problem, loss) > 1 and work > max(_FOLDS * n * m, _TRIFLE)


def _over_fits(scorer: Scorer, parameter: Array, read: Callable, finish: Callable[[Array], Any]) -> Scored:
    """`finish` of `read(scorer, space, outputs, entry, norm)`, which is given the axes (l, targets)."""
    problem, loss, paired = scorer.problem, scorer.loss, parameter.shape[1] > 1
    data, outputs = problem.data, Outputs.of(loss, problem.data)
    whole = Space.of(problem) if problem.model.bounds is None else None

    def one(item: tuple[Entry, Array, Any]) -> Any:
        return read(scorer, whole or Columns.of_some(problem, item[2]), outputs, *item[:2])

    def chunk(lam: Array) -> Scored:
        fit, status = tikhonov_fit(problem, lam if paired else lam[:, 0], loss, paired)
        found = in_batches(one, (entries(data, loss, fit), fit.norm.ravel(), _inside(problem.model, fit)), 1)
        value, unresolved = (x.reshape(len(lam), -1, *x.shape[1:]) for x in found)
        return finish(value), worst(status, flag(unresolved, Status.UNRESOLVED))

    return in_chunks(chunk, parameter, max(scorer.pairs(len(data)) // len(loss._encode(data.Y)), 1))


def _inside(model: Model, fit: Fit) -> Bool[Array, "e d"] | None:
    """The coefficients that are not at a bound. Those alone respond to a small change of the data."""
    if model.bounds is None:
        return None
    w = fit.coef.reshape(len(fit), model.width, -1).mT
    margin = 0 if model.prior_mean is None else 4 * eps(w) * jnp.abs(model.prior_mean)
    return ((w > model.bounds[0] + margin) & (w < model.bounds[1] - margin)).reshape(-1, model.width)


def by_newton_step(scorer: Scorer, parameter: Array, by_row: bool) -> Scored:
    data, anchor = scorer.problem.data, scorer.anchor()

    def summed(f: Float[Array, "l t c n"]) -> Sums:
        return scorer.summed(f.reshape(len(f), -1, len(data)), data.Y, data.weights, anchor, by_row)

    return _over_fits(scorer, parameter, _left_out, summed)


def _left_out(
    scorer: Scorer, space: Space, outputs: Outputs, entry: Entry, _: Array
) -> tuple[Float[Array, "c n"], Bool[Array, ""]]:
    (f, Y, lam), loss, p, basis = entry, scorer.loss, scorer.problem.data.weights, outputs.basis
    W = outputs.weights(loss, p, f, Y, fisher=False)
    g = (p / 2 * matmul(basis, loss._slope(f, Y))).T[..., None]
    inverse = space.inverse(space.summed(W), outputs, lam)
    C, W = jnp.moveaxis(inverse.response(), -1, 0), jnp.moveaxis(W, -1, 0)
    rest = jnp.eye(len(basis), dtype=f.dtype) - matmul(C, W)
    step = C * g / rest if len(basis) == 1 else matmul(jax.vmap(inverted)(rest), matmul(C, g))
    return f + matmul(step[..., 0], basis).T, inverse.condition * eps(lam) > 0.01


def by_laplace(scorer: Scorer, parameter: Array) -> Scored:
    return _over_fits(scorer, parameter, _laplace, lambda scores: scores)


def _laplace(
    scorer: Scorer, space: Space, outputs: Outputs, entry: Entry, norm: Array
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    (f, Y, lam), loss, problem = entry, scorer.loss, scorer.problem
    W = outputs.weights(loss, problem.data.weights, f, Y, fisher=not scorer.criterion._reads_rank)
    inverse = space.inverse(space.summed(W), outputs, lam)
    fit = Laplace(*objective(problem.data, loss, entry, norm), inverse.dof, inverse.volume)
    free = problem.system.free_count(problem.spectrum) if scorer.criterion._reads_rank else 0
    likelihood = Likelihood.of(loss, problem.data, outputs.count * free)
    return Score(scorer.criterion, likelihood, outputs=outputs.count)(fit, Y), inverse.unresolved
