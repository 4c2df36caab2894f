"""What scores and predictions read from the factor of a `Primal` system. See `Offers`."""

import functools
from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .._backend import linalg
from .._backend.linalg import adjoint, adjoint_times, inner, matmul, times
from .._base.arrays import eps
from .._jax.derivatives import frozen
from .._model.design import Design
from ..filters import Filter, Tikhonov
from . import diagnostics
from .diagnostics import Modes, View, off_zero
from .factor import ACTIVE, FREE, NULL, Direct, Spectral
from .primal import Primal
from .route import Offers


def forecast(system: Primal, factor: Spectral, Y: Array, rows: Array) -> tuple[Array, Array, Array]:
    Y, level = system.centre(Y)
    return matmul(system.design.at(rows), factor.basis), system.moments(factor, Y), level[:, None]


def modes(system: Primal, factor: Spectral, Y: Array) -> Modes:
    assert factor.left is not None
    U, slack, orthonormal = factor.left
    root = jnp.sqrt(system.weights)
    b = root * system.centre(Y)[0]
    # Projected twice, since U from a Gram matrix is only nearly orthonormal.
    c = adjoint_times(U, b)
    rest = b - times(U, orthonormal * c)
    correction = orthonormal * adjoint_times(U, rest)
    constant = system.design.free.apply(system.design.free.adjoint(root * rest))
    rest -= times(U, correction) + orthonormal * root * constant
    free = system.free_count(factor)
    return Modes(factor, system.weights, U, c + correction, rest, slack, orthonormal, free, system.count)


def _rotated(system: Primal, factor: Direct) -> tuple[Design, Array, Array]:
    """AW, and the Gram matrix and the penalty in the basis W, where both are diagonal."""
    W, A = factor.W, system.design.rotated(factor.W)
    return A, _live_gram(A), matmul(adjoint(W), system.metric(W.T).T)


def eigenvalues(system: Primal, factor: Spectral) -> Array:
    return diagnostics.eigenvalues(factor, *_changes(system, *_rotated(system, factor)[1:]))


def views(system: Primal, factor: Direct, Y: Array, *, spectral: bool = True) -> Callable[[Filter], View]:
    (Y, level), p, n = system.centre(Y), system.weights, system.count
    A, G, Omega = _rotated(system, factor)
    moments, free = -A.gradient(Y, None), system.free_count(factor)
    left = cast(Spectral, factor).left if spectral else None
    interpolates = None if left is None else jnp.any(system.live & (left.slack < eps(p) ** 0.5))

    def read(H: Array, dof: Array) -> View:
        z = times(H, moments)
        w, residual, leverage = times(factor.W, z), Y - A.apply(z), p * (system.intercept + A.row_forms(H))
        inflated, solution = residual / (1 - dof / n), system.solution(w, level)
        return View(residual, inflated, dof, leverage, w, system.squared_norm, solution=solution)

    def view(filter: Filter) -> View:
        if not isinstance(filter, Tikhonov):
            H, penalized = diagnostics.response(cast(Spectral, factor), filter, *_changes(system, G, Omega))
            return read(H, free + penalized)
        lam = off_zero(factor, filter.lam, interpolates)
        M, resolvent = G + lam * Omega, jnp.diag(factor.resolvent(frozen(lam)[None])).astype(G.dtype)
        H = linalg.inverse(M, resolvent)
        found = read(H, system.intercept + jnp.sum(H * G.T).real)
        objective = inner(found.residual, p * found.residual) + lam * system.squared_norm(found.vector)
        log_det = linalg.log_det(M, resolvent) - (
            log_prior(system, cast(Spectral, factor), G, Omega) if spectral else 0
        )
        return found._replace(
            left_out=found.residual / (1 - found.leverage), objective=objective, log_det=log_det
        )

    return view


def log_prior(system: Primal, factor: Spectral, G: Array, Omega: Array) -> Float[Array, ""] | float:
    """The part of log det(G + λΩ) that does not belong to the evidence, which reads only spectra."""
    if system.penalty is None:
        return 0.0
    penalized, free = (factor.kind == ACTIVE) | (factor.kind == NULL), factor.kind == FREE
    inverse = linalg.inverse(Omega * (penalized[:, None] & penalized), jnp.diag(penalized).astype(G.dtype))
    null = (jnp.eye(len(G)).astype(G.dtype) - matmul(inverse, Omega)) * free  # It turns as Ω changes.
    pairs = (Omega, penalized), (matmul(adjoint(null), matmul(G, null)), free)
    return sum(linalg.log_det(M, jnp.diag(mask).astype(M.dtype)) for M, mask in pairs)


def _changes(system: Primal, G: Array, Omega: Array) -> tuple[Array, Array | None]:
    return diagnostics.change(G), None if system.penalty is None else diagnostics.change(Omega)


def _live_gram(A: Design) -> Inexact[Array, "d d"]:
    return A.gram() if A.entries is None else matmul(adjoint(A.entries) * A.weights, A.entries)


SPECTRUM = Offers(modes, views, forecast, eigenvalues)
TRIANGLE = Offers(views=functools.partial(views, spectral=False), triangle=True)
SUBSPACE = Offers(forecast=forecast, subspace=True)
