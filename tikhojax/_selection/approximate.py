"""Leave-one-out for a smooth loss, by one Newton step from the fit to all rows.

With gᵢ and Wᵢ the gradient and the Hessian of row i's term in the objective, and Cᵢ the response of its
prediction to a force on it, leaving the row out moves that prediction by (I − CᵢWᵢ)⁻¹Cᵢgᵢ.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._base.arrays import eps
from .._base.batching import in_batches, in_chunks, one_at_a_time
from .._base.derivatives import frozen
from .._base.status import Status, flag, worst
from .._convex.newton_step import Blocks, bordered_gram, column_matrix, row_matrix
from .._model.design import Dense
from .._numerics import linalg
from .._numerics.linalg import inverse, matmul
from .._plan.problem import Problem
from ..losses._loss import Gauge, Loss
from ..penalties import Penalty
from .scorer import Scorer, Sums, predictions

# (each row's Hessian, λ) ↦ each row's response, and the condition number of the system that gave it.
Response = Callable[[Blocks, Float[Array, ""]], tuple[Blocks, Float[Array, ""]]]


COPIES = 9  # Of the Hessian, to invert it.
_FOLDS = 1000  # Five warm fits take as long as so many operations for each row and coefficient.
_TRIFLE = 2**27  # Operations.


def _rank(problem: Problem, loss: Loss) -> int:
    """The directions in which a row's prediction moves. Classes have one fewer than their number."""
    return loss._width(problem.data.targets) - (loss._coupled and loss._classifies)


def side(problem: Problem, loss: Loss) -> int:
    """That of the Hessian, but for the free functions."""
    system: Any = problem.plan.system
    return _rank(problem, loss) * (len(problem.data) if system.dual else problem.model.width)


def dearer_than_folds(problem: Problem, loss: Loss) -> bool:
    """Whether, for several outputs, the Hessian takes more work at each λ than fits to five folds do."""
    n, m = len(problem.data), side(problem, loss)
    work = 4 * n * m * m + 3 * m**3
    return _rank(problem, loss) > 1 and work > max(_FOLDS * n * m, _TRIFLE)


def by_newton_step(scorer: Scorer, parameter: Array, by_row: bool) -> tuple[Sums, Array]:
    data, loss, anchor = scorer.problem.data, scorer.loss, scorer.anchor()
    labels, respond, paired = loss._encode(data.Y), _response(scorer.problem), parameter.shape[1] > 1
    gauge, problems = loss._gauge(labels, data.weights), 1 if loss._coupled else len(labels)

    def chunk(lam: Array) -> tuple[Sums, Array]:
        fit = scorer.fit(lam if paired else lam[:, 0], paired)
        f = data.shifted(predictions(fit, data.X))
        # One problem for each λ and target. A coupled loss has a single target, of several rows.
        groups = f.reshape(-1, len(labels) if loss._coupled else 1, f.shape[-1])
        targets = jnp.broadcast_to(labels, f.shape).reshape(groups.shape)
        lams = jnp.broadcast_to(lam, (len(lam), problems))
        step = lambda item: _left_out(loss, gauge, data.weights, respond, *item)  # noqa: E731
        moved, condition = in_batches(step, (groups, targets, lams.ravel()), 1)
        unresolved = flag(condition.reshape(lams.shape) * eps(lam) > 0.01, Status.UNRESOLVED)
        sums = scorer.summed(moved.reshape(f.shape), data.Y, data.weights, anchor, by_row)
        return sums, worst(fit.status[:, None], unresolved)

    return in_chunks(chunk, parameter, max(scorer.pairs(len(data)) // len(labels), 1))


def _left_out(
    loss: Loss,
    gauge: Gauge | None,
    weights: Array,
    respond: Response,
    f: Float[Array, "c n"],
    Y: Float[Array, "c n"],
    lam: Array,
) -> tuple[Float[Array, "c n"], Float[Array, ""]]:
    # Softmax ignores a common shift of the logits, so the step is taken in an orthonormal basis of the rest.
    shift = gauge is not None and gauge.projector is None
    basis = jnp.asarray(np.linalg.svd(np.ones((1, len(f))))[2][1:] if shift else np.eye(len(f)), f.dtype)
    hessian = loss._hessian(f, Y)
    W = weights * matmul(basis, jax.vmap(hessian.times)(basis[..., None]))
    if gauge is not None and gauge.projector is not None:  # No slope acts there, so any curvature will do.
        W += weights * frozen(hessian.mean(weights)) * gauge.projector[..., None]
    g = (weights * matmul(basis, loss._slope(f, Y))).T[..., None]
    C, condition = respond(W, jnp.minimum(lam, float(jnp.finfo(lam.dtype).max) ** 0.4))
    C, W = jnp.moveaxis(C, -1, 0), jnp.moveaxis(W, -1, 0)
    rest = jnp.eye(len(basis), dtype=f.dtype) - matmul(C, W)
    step = C * g / rest if len(basis) == 1 else matmul(jax.vmap(_inverse)(rest), matmul(C, g))
    return f + matmul(step[..., 0], basis).T, condition


def _inverse(M: Float[Array, "m m"]) -> Float[Array, "m m"]:
    return inverse(M, one_at_a_time(jnp.linalg.inv)(frozen(M)))


def _scaled_inverse(
    M: Float[Array, "m m"], left: Float[Array, " m"], right: Float[Array, " m"]
) -> tuple[Float[Array, "m m"], Float[Array, ""]]:
    """M⁻¹, and the condition number of M with its rows divided by `left` and its columns by `right`."""
    left, right = (frozen(jnp.where(size > 0, size, 1)) for size in (left, right))
    unit = M / right / left[:, None]
    S = _inverse(unit)
    return S / left / right[:, None], frozen(jnp.max(jnp.abs(unit)) * jnp.max(jnp.abs(S)))


def _response(problem: Problem) -> Response:
    system: Any = problem.system
    if system.dual:
        return functools.partial(_leverage_in_rows, system.matrix(), system.N, system.omega)
    design = Dense.of(*problem.model.masked(problem.data)).centred()
    return functools.partial(_leverage_in_columns, design, problem.model.penalty)


def _leverage_in_columns(
    design: Dense, penalty: Penalty | None, W: Blocks, lam: Float[Array, ""]
) -> tuple[Blocks, Float[Array, ""]]:
    """zH⁻¹zᵀ for each row z of a centred design and its free functions, where H is Newton's matrix."""
    Z = jnp.hstack([design.A, design.free.basis.T])
    c, m = len(W), Z.shape[1]

    def penalize(z: Array) -> Array:
        w, b = jnp.split(z, [design.size], -1)
        return 2 * lam * jnp.concatenate([w if penalty is None else penalty._times(w), jnp.zeros_like(b)], -1)

    H = column_matrix(functools.partial(bordered_gram, design, design.free.basis), W, penalize)
    size = jnp.sqrt(jnp.diagonal(frozen(H)))
    S, condition = _scaled_inverse(H, size, size)
    S = S.reshape(c, m, c, m).swapaxes(1, 2).reshape(-1, m, m)
    return in_batches(lambda S: linalg.inner(Z, matmul(Z, S)), S, 1).reshape(W.shape), condition


def _leverage_in_rows(
    K: Float[Array, "n n"], N: Float[Array, "n k"], omega: Float[Array, "k k"], W: Blocks, lam: Array
) -> tuple[Blocks, Float[Array, ""]]:
    """The same for f = Kα + Nβ, where a force v gives (WK + 2λ)α + WNβ = v and Nᵀα = ωβ."""
    c, (n, k) = len(W), N.shape
    M = row_matrix(K, N.T, omega + jnp.diag(jnp.all(N == 0, 0)), W, 2 * lam)
    # In these units α is of order 1 for every λ.
    unit, is_alpha = 2 * lam + jnp.max(jnp.abs(K)) * jnp.max(W), np.tile(np.arange(n + k) < n, c)
    S, condition = _scaled_inverse(M, jnp.where(is_alpha, 1, 1 / unit), jnp.where(is_alpha, unit, jnp.max(W)))
    S = S.reshape(c, n + k, c, n + k)[..., :n]
    return jnp.sum(jnp.hstack([K, N]).T[:, None] * S, 1), condition
