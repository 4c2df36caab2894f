"""How a filtered matrix changes with the matrix, to first order (the formula of Daleckii and Krein).

Only eigenvalues appear in denominators, in divided differences that have a limit at ties.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .._base.arrays import eps
from .._base.derivatives import first_order
from .._numerics.linalg import add_diagonal, adjoint, adjoint_times, matmul, safe_divide, times
from ..filters import Filter
from .factor import ABSENT, ACTIVE, FREE, Spectral


def change(M: Inexact[Array, "m m"]) -> Inexact[Array, "m m"]:
    """The first-order change of a matrix that is diagonal in the frozen basis."""
    return first_order("second derivatives in the data, except for ridge", M)


def eigenvalues(factor: Spectral, dG: Array, dOmega: Array | None = None) -> Float[Array, " m"]:
    """μ, given the changes. At a tie, only symmetric functions of the tied values are meaningful."""
    mu = jnp.maximum(factor.mu, 0)
    shift = jnp.diagonal(dG).real - (0 if dOmega is None else mu * jnp.diagonal(dOmega).real)
    return mu + jnp.where(factor.kind == ACTIVE, shift, 0)


def divided_differences(g: Callable[[Array], Array], mu: Float[Array, " m"]) -> Float[Array, "m m"]:
    """(g(μⱼ) − g(μₖ))/(μⱼ − μₖ), or the mean of the two slopes where that would cancel."""
    values, slopes = jax.jvp(g, (mu,), (jnp.ones_like(mu),))
    gap, rise = mu[:, None] - mu, values[:, None] - values
    scale = jnp.maximum(mu[:, None], mu) + jnp.minimum(1 / jnp.max(jnp.abs(values)), mu[0])
    jump = jnp.abs(rise) > jnp.maximum(jnp.abs(values[:, None]), jnp.abs(values)) / 10
    tie = (jnp.abs(gap) <= eps(mu) ** (1 / 3) * scale) & ~jump | (gap == 0)
    return jnp.where(tie, (slopes[:, None] + slopes) / 2, safe_divide(rise, gap))


def response(
    factor: Spectral, filter: Filter, dG: Array, dOmega: Array | None = None
) -> tuple[Inexact[Array, "m m"], Float[Array, ""]]:
    """The matrix diag(g(μ)) and the sum of φ over the penalized modes, both with their first-order changes.

    `dG` and `dOmega` are the changes of the Gram matrix and of the penalty.
    """
    mu, live = jnp.maximum(factor.mu, 0), eigenvalues(factor, dG, dOmega)
    gain = filter._at_top(mu[0])._gain
    g, moved = gain(mu), filter._at_top(live[0])._gain(live)
    F = divided_differences(gain, mu)
    distinct = ~jnp.eye(len(mu), dtype=bool) | (factor.kind != ACTIVE)
    H = add_diagonal(F * distinct * dG, moved)
    if dOmega is not None:
        H -= (g[:, None] + F * distinct * mu) * dOmega
        # A free mode is the limit μ → ∞, at which φ = 1.
        free = factor.kind == FREE
        kept, left = jnp.where(free, 1, g), jnp.where(free, 0, 1 - mu * g)
        mixed = jnp.diag(free) - kept[:, None] * kept * dG - (left[:, None] + left) * dOmega
        present = factor.kind != ABSENT
        H = jnp.where(free[:, None] | free, mixed, H) * (present[:, None] & present)
    return H, jnp.sum(live * moved)


def tangent_at_zero_weight(
    factor: Spectral, filter: Filter, rise: Float[Array, " n"], K: Array, basis: Array, Y: Array, c: Array
) -> Inexact[Array, "t n"]:
    """The change of α = g(PK)Py as weights `rise` from zero, which the symmetric form √P K √P misses."""
    gain = filter._at_top(factor.mu[0])._gain
    mu = jnp.maximum(factor.mu, 0)
    at_zero = gain(jnp.append(mu, 0))[-1]
    # With g(μ) = g(0) + μh(μ). Eigenvalues near 0 are held off it, where h would be all rounding.
    nodes = jnp.maximum(mu, eps(mu) ** (1 / 3) * jnp.minimum(safe_divide(1, at_zero), factor.top))
    h = lambda mu: safe_divide(gain(mu) - at_zero, mu)  # noqa: E731
    Z = matmul(K, basis) * (factor.kind == ACTIVE)
    F = divided_differences(h, nodes) * matmul(adjoint(Z) * rise, Z)
    inside = h(nodes) * adjoint_times(Z, rise * Y) + times(F, c)
    return rise * (at_zero * Y + times(Z, h(nodes) * c)) + times(basis, inside)
