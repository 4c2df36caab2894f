"""The largest eigenvalue of the data, which sets the default step size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact

from .._base.arrays import eps
from .._base.derivatives import first_order, frozen
from .._model.design import Dense, Design, Free, KernelDesign
from .._numerics import linalg
from .._numerics.linalg import eigh, inner, matmul, normalized, safe_divide, times

DENSE = 512  # Up to this size, a whole eigendecomposition costs less than finding one vector by products.
_WINDOW = 32
_RESTARTS = 30


def top_with_slope(value: Float[Array, ""], quotient: Float[Array, ""]) -> Float[Array, ""]:
    """`value`, with the derivative of the Rayleigh quotient at a frozen eigenvector, which is its own."""
    what = "second derivatives of the default step size in the data; pass `step_size`"
    return frozen(value) + first_order(what, quotient)


def top(space: Design, free: Free) -> Float[Array, ""]:
    """The greatest mean of |f|² over the f = Aw + Nb with ⟨w, w⟩ + |b|² = 1, where N is `free`."""

    def quotient(f: Array) -> Array:
        r = space.weights * f
        w, b = space.adjoint(r), free.adjoint(r)
        return safe_divide(space.inner(w, w) + inner(b, b), inner(f, r))

    value, f = _top_function(*frozen((space, free)))
    return top_with_slope(value, quotient(safe_divide(f, jnp.max(jnp.abs(f)))))


def _top_function(space: Design, free: Free) -> tuple[Float[Array, ""], Inexact[Array, " n"]]:
    """The eigenvalue, and its eigenfunction's values at the rows."""
    p, root, m = space.weights, jnp.sqrt(space.weights), space.size
    if isinstance(space, Dense) and m <= min(DENSE, len(p)):
        cross = space.adjoint(p * free.basis)
        G = jnp.block([[space.gram(), cross.T], [jnp.conj(cross), free.fit(free.basis)]])
        mu, V = eigh(G)
        return mu[0], space.apply(V[:m, 0]) + free.apply(V[m:, 0])

    def extend(v: Array) -> Array:
        return space.apply(space.adjoint(root * v)) + free.apply(free.adjoint(root * v))

    if isinstance(space, Dense | KernelDesign) and len(p) <= DENSE // 2:
        mu, V = eigh(root[:, None] * (space.row_gram() + matmul(free.basis.T, free.basis)) * root)
        return mu[0], extend(V[:, 0])
    probe = np.random.default_rng(0).standard_normal(len(p)).astype(jax.eval_shape(extend, root).dtype)
    value, v = _lanczos(lambda v: root * extend(v), jnp.asarray(probe))
    return value, extend(v)


def _lanczos(
    apply: Callable[[Array], Array], v: Inexact[Array, " n"]
) -> tuple[Float[Array, ""], Inexact[Array, " n"]]:
    """The top eigenpair by restarted Lanczos. If it stops short, the residual is added as a margin."""
    tol = eps(v) ** (2 / 3)

    def grow(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        v, basis, images = carry
        image = apply(v)
        basis, images = basis.at[j].set(v), images.at[j].set(image)
        v = normalized(image)[0]
        for _ in range(2):
            v = v - matmul(jnp.conj(times(basis, jnp.conj(v))), basis)
        v, length = normalized(v)
        return jnp.where(length > 10 * eps(v), v, 0), basis, images

    def restart(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        empty = jnp.zeros((_WINDOW, len(v)), v.dtype)
        _, basis, images = lax.fori_loop(0, _WINDOW, grow, (carry[3], empty, empty))
        theta, S = eigh(linalg.adjoint(matmul(jnp.conj(images), basis.T)))
        ritz = matmul(S[:, 0], basis)
        return carry[0] + 1, theta[0], normalized(matmul(S[:, 0], images) - theta[0] * ritz)[1], ritz

    def unsettled(carry: tuple[Array, ...]) -> Array:
        return (carry[2] > tol * carry[1]) & (carry[0] < _RESTARTS)

    zero = jnp.zeros((), v.real.dtype)
    _, theta, residual, v = lax.while_loop(
        unsettled, restart, (jnp.int32(0), zero, zero + 1, normalized(v)[0])
    )
    return theta + jnp.where(residual > tol * theta, residual, 0), v
