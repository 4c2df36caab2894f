"""The residuals of ridge with a group of rows deleted, from the fit to all: r = (I − H_FF)⁻¹e_F. Frozen."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Inexact, Int

from .._base.arrays import eps
from .._linear.diagnostics import Modes
from .._linear.factor import ACTIVE, FREE, NOISE, NULL
from .._linear.primal import Primal
from .._linear.system import Form
from .._numerics import linalg
from .._numerics.linalg import adjoint, matmul, safe_divide, times
from ..filters import _tikhonov


def deleted_residuals(
    form: Form, modes: Modes, rows: Int[Array, "k f"], held: Bool[Array, "k f"]
) -> Callable[[Array], tuple[Inexact[Array, "k t f"], Bool[Array, ""]]]:
    """λ ↦ each fold's residuals, and whether more than half their digits may be lost."""
    factors, root = modes.factors, jnp.sqrt(modes.weights)[rows] * held
    U, identity = modes.vectors[rows] * held[..., None], jnp.eye(rows.shape[1], dtype=root.dtype)

    def residuals(lam: Array) -> tuple[Array, Array]:
        lam = factors.finite(lam)
        gains = factors.resolvent(lam)
        if isinstance(form, Primal):
            shares = jnp.where(modes.split & (factors.kind != FREE), factors.mu * gains, gains)
            M = identity - form.intercept * root[:, :, None] * root[:, None] - matmul(U * shares, adjoint(U))
            e = (jnp.sqrt(modes.weights) * modes.view(_tikhonov(lam)).residual)[:, rows]
            noise = 1 + factors.floor / (NOISE * eps(lam)) * jnp.max(gains)
        else:  # The modes are complete, so I − H is a sum with no cancellation, and a factor λ may go.
            scale = jnp.where(factors.count(NULL) > 0, lam, lam + factors.bottom)
            left = jnp.where(factors.kind == ACTIVE, scale * gains, factors.kind == NULL)
            M = matmul(U * left, adjoint(U)) + identity * ~held[:, None]
            e = times(modes.vectors, left * modes.coefficients)[:, rows]
            noise = jnp.maximum(
                jnp.max(jnp.diagonal(M, 0, 1, 2).real * held, 1, keepdims=True),
                factors.blur**2 / eps(lam) * (factors.count(NULL) > 0),
            )

        def solve(M: Array, e: Array) -> tuple[Array, Array]:
            L = linalg.cholesky(M)
            return linalg.solve_lower(L, linalg.solve_lower(L, e, adjoint=False), adjoint=True), jnp.diagonal(
                L
            ).real ** 2

        r, pivots = jax.vmap(solve, (0, 1))(M, e * held)
        return r * safe_divide(1, root)[:, None], jnp.any(held & ~(pivots > 4 * eps(lam) ** 0.5 * noise))

    return residuals
