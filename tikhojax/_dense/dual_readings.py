"""What scores and predictions read from the factor of a `Dual` system. See `Offers`."""

import functools
from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .._backend import linalg
from .._backend.linalg import abs2, adjoint, adjoint_times, inner, matmul, safe_divide, times
from .._base.arrays import eps, where
from .._base.status import poison
from .._jax.derivatives import frozen, linear_solve, with_value
from ..filters import Filter, Tikhonov
from . import diagnostics
from .diagnostics import Modes, View, off_zero
from .dual import Dual
from .factor import NULL, Cholesky, Direct, Spectral
from .route import Offers


def forecast(system: Dual, factor: Spectral, Y: Array, rows: Array) -> tuple[Array, Array, Array]:
    Y, level = system.centre(Y)
    base = level[:, None] + times(system.at(rows), adjoint_times(system.N, system.weights * Y))
    return system.left_at(factor, rows), system.coordinates(factor, Y), base


def modes(system: Dual, factor: Spectral, Y: Array) -> Modes:
    U, null = factor.basis, factor.kind == NULL
    c = adjoint_times(U, system.reduced(system.centre(Y)[0]))
    slack = times(abs2(U), null.astype(factor.mu.dtype))
    slack = where(slack > jnp.minimum(system.drift(factor), 10 * eps(slack)), slack, 0)
    rest, free = times(U, null * c), system.free_count()
    return Modes(factor, system.weights, U, c, rest, slack, jnp.array(True), free, system.count)


def views(system: Dual, factor: Direct, Y: Array, *, triangle: bool = False) -> Callable[[Filter], View]:
    (Y, level), K = system.centre(Y), system.matrix()
    squared_norm = lambda alpha: inner(alpha, times(K, alpha))  # noqa: E731

    def by_inverse(lam: Array) -> View:
        (n, k), (q, lams) = system.N.shape, system.scalings(lam)
        B = jnp.block([[linalg.add_diagonal(K * q, lams), system.N], [adjoint(system.N) * q, -system.omega]])
        inverse = functools.partial(Dual.inverse, frozen(system), factor, frozen(lam)[None])
        beyond = jnp.asarray(system.beyond_matrix(factor, frozen(lam)))
        solve = lambda v, adjoint=False: poison(inverse(v, adjoint=adjoint), beyond)  # noqa: E731
        # The inverse itself is computed only if its diagonal is read, or a derivative of its volume.
        T = linalg.inverse(B, known_inverse := solve(jnp.eye(n + k, dtype=B.dtype)).T)
        x = linear_solve(
            lambda x: times(B, x), Dual._packed(system, Y), solve, functools.partial(solve, adjoint=True)
        )
        (u, beta), diagonal = system.split(x), jnp.diagonal(T)[:n].real
        trace, spare = jnp.sum(system.live * diagonal), system.count - system.free_count()
        if system.padded:  # The leverage of a row of weight zero is 0, but has a derivative.
            trace -= safe_divide(with_value(jnp.sum(~system.live * (1 - diagonal)), 0 * trace), lam)
        log_det = linalg.log_det(B, known_inverse) - linalg.log_det(*system.block_gram)
        if triangle:  # It holds the absent modes too, at its scale.
            log_det += cast(Cholesky, factor).log_det - (n - spare) * jnp.log(factor.top + frozen(lam))
        read = lams * u, u * system.count / trace, system.count - lam * trace, 1 - lams * diagonal, q * u
        view = View(*read, squared_norm, solution=system.solution(q * u, beta, level), left_out=u / diagonal)
        return view._replace(objective=inner(q * u, Y), log_det=log_det)

    def by_filter(factor: Spectral, filter: Filter) -> View:
        centred, basis, dM = _rotated(system, factor, K)
        H, penalized = diagnostics.response(factor, filter, dM)
        H = poison(H, jnp.asarray(system.beyond_matrix(factor, 1 / factor.amplification(frozen(filter)))))
        alpha = times(basis, times(H, adjoint_times(basis, left := _remove(system, Y))))
        block, dof = matmul(system.N, linalg.inverse(*system.block_gram)), system.free_count() + penalized
        leverage = system.weights * inner(system.N, block) + inner(basis, matmul(centred, matmul(basis, H)))
        if system.padded:
            still = frozen((centred, basis, jnp.eye(len(K), dtype=K.dtype)))
            more = functools.partial(diagnostics.tangent_at_zero_weight, factor, filter, _rise(system))
            gained = jnp.sum(still[0] * more(*still), -1).real
            alpha, leverage, dof = (alpha + more(*still[:2], left), leverage + gained, dof + jnp.sum(gained))
        unexplained = Y - times(K, alpha)
        residual = _remove(system, unexplained)
        solution = system.solution(alpha, _regress(system, unexplained), level)
        inflated = residual / (1 - dof / system.count)
        return View(residual, inflated, dof, leverage, alpha, squared_norm, solution=solution)

    def view(filter: Filter) -> View:
        if isinstance(filter, Tikhonov):
            return by_inverse(off_zero(factor, filter.lam, factor.singular(jnp.zeros_like(factor.top))))
        return by_filter(cast(Spectral, factor), filter)

    return view


def _regress(system: Dual, v: Inexact[Array, "*b n"]) -> Inexact[Array, "*b k"]:
    """The least-squares coefficients of v on the unpenalized block."""
    return times(linalg.inverse(*system.block_gram), adjoint_times(system.N, system.weights * v))


def _remove(system: Dual, v: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
    return v - times(system.N, _regress(system, v))


def _rise(system: Dual) -> Float[Array, " n"]:
    """The change of the weights that are zero."""
    return diagnostics.change(where(system.live, 0, system.weights))


def _rotated(system: Dual, factor: Spectral, K: Array) -> tuple[Array, Array, Array]:
    """K without the unpenalized block, √P W, and the change of M in the basis W."""
    K, basis = _remove(system, adjoint(_remove(system, jnp.conj(K)))).T, system.root[:, None] * factor.basis
    return K, basis, diagnostics.change(matmul(adjoint(basis), matmul(K, basis)))


def eigenvalues(system: Dual, factor: Spectral) -> Array:
    K, basis, dM = _rotated(system, factor, system.matrix())
    if system.padded:
        dM = linalg.add_diagonal(
            dM, safe_divide(matmul(_rise(system), abs2(frozen(matmul(K, basis)))), factor.mu)
        )
    return diagnostics.eigenvalues(factor, dM)


SPECTRUM = Offers(modes, views, forecast, eigenvalues)
TRIANGLE = Offers(views=functools.partial(views, triangle=True), triangle=True)
SUBSPACE = Offers(forecast=forecast, subspace=True)
