"""Leave-one-out for a smooth loss, by one Newton step from the fit to all rows.

With gᵢ and Wᵢ the gradient and the Hessian of row i's term in the objective, and Cᵢ the response of its
prediction to a force on it, leaving the row out moves that prediction by (I − CᵢWᵢ)⁻¹Cᵢgᵢ.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._base.arrays import eps
from .._base.batching import in_batches, in_chunks, one_at_a_time
from .._base.derivatives import frozen
from .._base.status import Status, flag, worst
from .._linear.problem import Problem
from .._model.design import Dense
from .._numerics import linalg
from .._numerics.linalg import inverse, matmul
from ..losses import Loss
from .fitting import predictions
from .scorer import Scorer, Sums

# (each row's Hessian, λ) ↦ each row's response, and the condition number of the system that gave it.
Response = Callable[[Float[Array, "n c c"], Float[Array, ""]], tuple[Float[Array, "n c c"], Float[Array, ""]]]


def by_newton_step(scorer: Scorer, parameter: Array, by_row: bool) -> tuple[Sums, Array]:
    data, loss, anchor = scorer.problem.data, scorer.loss, scorer.anchor()
    labels, respond, paired = loss._encode(data.Y), _response(scorer.problem), parameter.shape[1] > 1

    def chunk(lam: Array) -> tuple[Sums, Array]:
        fit = scorer.fit(lam if paired else lam[:, 0], paired)
        f = predictions(fit, data.X)
        # One problem for each λ and target. A coupled loss has a single target, of several rows.
        groups = f.reshape(-1, len(labels) if loss._coupled else 1, f.shape[-1])
        targets = jnp.broadcast_to(labels, f.shape).reshape(groups.shape)
        lams = jnp.broadcast_to(lam, (len(lam), len(anchor)))
        step = lambda item: _left_out(loss, data.weights, respond, *item)  # noqa: E731
        moved, condition = in_batches(step, (groups, targets, lams.ravel()), 1)
        unresolved = flag(condition.reshape(lams.shape) * eps(lam) > 0.01, Status.UNRESOLVED)
        sums = scorer.summed(moved.reshape(f.shape), data.Y, data.weights, anchor, by_row)
        return sums, worst(fit.status[:, None], unresolved)

    return in_chunks(chunk, parameter, max(scorer.pairs(len(data)) // len(labels), 1))


def _left_out(
    loss: Loss, weights: Array, respond: Response, f: Float[Array, "c n"], Y: Float[Array, "c n"], lam: Array
) -> tuple[Float[Array, "c n"], Float[Array, ""]]:
    # Softmax ignores a common shift of the logits, so the step is taken in an orthonormal basis of the rest.
    basis = np.linalg.svd(np.ones((1, len(f))))[2][1:] if loss._coupled else np.ones((1, 1))
    basis = jnp.asarray(basis, f.dtype)
    turned = jax.vmap(lambda v: matmul(basis, loss._hessian_times(f, Y, v[:, None] * jnp.ones_like(f))))(
        basis
    )
    W, g = (weights * turned).T, (weights * matmul(basis, loss._slope(f, Y))).T[..., None]
    C, condition = respond(W, jnp.minimum(lam, float(jnp.finfo(lam.dtype).max) ** 0.4))
    rest = jnp.eye(len(basis), dtype=f.dtype) - matmul(C, W)
    step = C * g / rest if len(basis) == 1 else matmul(jax.vmap(_inverse)(rest), matmul(C, g))
    return f + matmul(step[..., 0], basis).T, condition


def _inverse(M: Float[Array, "m m"]) -> Float[Array, "m m"]:
    return inverse(M, one_at_a_time(jnp.linalg.inv)(frozen(M)))


def _balanced_inverse(M: Float[Array, "m m"], size: Float[Array, " m"]) -> tuple[Array, Array]:
    """M⁻¹, and the condition number of M with its rows and columns divided by `size`."""
    size = frozen(jnp.where(size > 0, size, 1))
    unit = M / size / size[:, None]
    S = _inverse(unit)
    return S / size / size[:, None], frozen(jnp.max(jnp.abs(unit)) * jnp.max(jnp.abs(S)))


def _response(problem: Problem) -> Response:
    form = problem.system
    if form.dual:
        return _by_rows(form)
    k, d = int(form.intercept), problem.model.width
    A = jnp.hstack(
        [jnp.ones((len(form.weights), k), problem.dtype), Dense.of(problem.data, problem.model).centred().A]
    )
    penalty = jnp.pad(form.metric(jnp.eye(d, dtype=A.dtype)), (k, 0))

    def respond(W: Array, lam: Array) -> tuple[Array, Array]:
        c, m = W.shape[1], A.shape[1]
        entries = in_batches(lambda w: matmul(A.T * w, A), W.reshape(len(A), -1).T, 1).reshape(c, c, m, m)
        H = entries.transpose(0, 2, 1, 3).reshape(c * m, -1) + 2 * lam * jnp.kron(
            jnp.eye(c, dtype=A.dtype), penalty
        )
        S, condition = _balanced_inverse(H, jnp.sqrt(jnp.diagonal(frozen(H))))
        S = S.reshape(c, m, c, m).transpose(0, 2, 1, 3).reshape(-1, m, m)
        return in_batches(lambda S: linalg.inner(A, matmul(A, S)), S, 1).T.reshape(W.shape), condition

    return respond


def _by_rows(form) -> Response:
    """For f = Kα + Nβ, a force v gives (WK + 2λ)α + WNβ = v and Nᵀα = ωβ."""
    K, N = form.matrix(), form.N
    (n, k), both = N.shape, jnp.hstack([K, N])
    border = jnp.hstack([N.T, -form.omega - jnp.diag(jnp.all(N == 0, 0))])

    def respond(W: Array, lam: Array) -> tuple[Array, Array]:
        c, eye = W.shape[1], jnp.eye(W.shape[1], dtype=K.dtype)
        # In these units α is of order 1 for every λ.
        unit = frozen(2 * lam + jnp.max(jnp.abs(K)) * jnp.max(W))
        top = (
            W.transpose(1, 0, 2)[..., None] * both[:, None]
            + 2 * lam * eye[:, None, :, None] * jnp.eye(n, n + k, dtype=K.dtype)[:, None]
        )
        B = jnp.concatenate([top, eye[:, None, :, None] * border[:, None]], 1)
        columns = jnp.concatenate([jnp.full(n, unit), jnp.full(k, frozen(jnp.max(W)))])
        B = B / columns * jnp.concatenate([jnp.ones(n, K.dtype), jnp.full(k, unit)])[:, None, None]
        S, condition = _balanced_inverse(B.reshape(c * (n + k), -1), jnp.ones(c * (n + k), K.dtype))
        S = S.reshape(c, n + k, c, n + k)[..., :n] / columns[:, None, None]
        return jnp.sum(both.T[:, None] * S, 1).transpose(2, 0, 1), condition

    return respond
