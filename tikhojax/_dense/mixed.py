"""The routes of tall float32 data that factor in float64, and take no SVD of the rows.

The stable route takes a root of their Gram matrix in float64. The graded route keeps the float32 sums.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._backend import factorizations, linalg
from .._backend.ladder import climb
from .._backend.linalg import abs2, adjoint_times, inner, matmul, safe_divide, times
from .._backend.precision import in_float64, is_single, narrowed
from .._base.arrays import eps, where
from .._jax.batching import anywhere
from .._numerics import gram_svd
from .._numerics.roots import Graded, column_sizes
from ..filters import _tikhonov
from . import svd
from .factor import ABSENT, ACTIVE, FREE, NOISE, NULL, Spectral
from .gram import bounded_condition, gram_limit, has_many_targets, primal_eigh
from .primal import Primal, Sums
from .route import Request
from .svd import Whitening, whitening

_FOLD = 12  # About the condition number at unit diagonal of a fold, times the excess of its sums.
_HEAVY = 1e16  # A free column is made so many times as long as any other. Its weakest part then still leads.


def primal_stable(system: Primal, request: Request) -> Spectral:
    """By the root for float32 data, and by the SVD for float64 data or on a device with no float64."""
    whiten, rows = whitening(system, request.sums), request.rows
    if system.digits == "double":
        factor = _by_root(system, request.sums, whiten)
        return _finished(
            system, request.sums, factor, _left_vectors(system, factor, lambda U: U) if rows else None
        )
    if not is_single(system.weights):
        return svd.primal_svd(system, request)

    def by_svd(args: tuple[Primal, Request, Whitening | None]) -> Spectral:
        return svd.primal_svd(args[0], args[1]._replace(rows=rows))

    args = system, request._replace(rows=None), whiten
    return in_float64(functools.partial(_for_float32, rows), args, by_svd)


def _for_float32(rows: bool, args: tuple[Primal, Request, Whitening | None]) -> Spectral:
    """A factor that is as good in float32 as the SVD's. The penalty's rank was decided in float32."""
    given, request, whiten = args
    system = given.replace(design=given.design.recentred(), digits="double")
    Y, zero = request.sums.Y, _tikhonov(jnp.zeros((), system.weights.dtype))
    few = not rows and len(Y) <= system.design.size
    sums = system.sums(Y if few else Y[:0])

    def by_eigh() -> Spectral:
        factor = primal_eigh(system, request._replace(sums=sums, filter=zero, rows=False), whiten=whiten)
        resolved = factor.floor < system.given_eps * factor.lowest
        return factor.replace(trusted=factor.trusted & resolved, floor=0 * factor.floor, moments=None)

    ways = by_eigh, lambda: _by_root(system, sums, whiten)
    factor = climb(ways, lambda way: (~(factor := way()).trusted, factor))
    if few:
        return _finished(system, sums, factor, None)
    # What is as large as X or as y is never held in float64.
    U = _left_vectors(system, factor, narrowed)
    given, sums, factor, Y = narrowed((given, sums, factor, Y))
    if rows:
        return _finished(given, sums, factor, U)
    return factor.replace(moments=factor.lengths * adjoint_times(U, jnp.sqrt(given.weights) * Y))


def _by_root(system: Primal, sums: Sums, whiten: Whitening | None) -> Spectral:
    if whiten is None or whiten.diagonal:
        return _with_diagonal_penalty(sums, _sizes(system, sums), whiten)
    return svd.from_root(
        gram_svd.echelon_root(sums.G, _sizes(system, sums)), sums.mean, whiten, system.digits
    )[0]


def _sizes(system: Primal, sums: Sums) -> Float[Array, " d"]:
    return column_sizes(linalg.diagonal(sums.G).real, sums.mean, system.digits)


def _seen(factor: Spectral) -> Bool[Array, " d"]:
    return (factor.kind == ACTIVE) | (factor.kind == FREE)


def _left_vectors(
    system: Primal, factor: Spectral, stored: Callable[[Array], Array]
) -> Inexact[Array, "n d"]:
    W = factor.basis * safe_divide(_seen(factor), factor.lengths)
    return system.design.lazily.each(
        lambda A, root: stored(root[:, None] * matmul(A, W)), jnp.sqrt(system.weights)
    )


def _finished(system: Primal, sums: Sums, factor: Spectral, U: Inexact[Array, "n d"] | None) -> Spectral:
    """The factor with its left vectors, or else with the targets' moments."""
    if U is None:
        return factor.replace(moments=_seen(factor) * factor.analyse(sums.moments))
    return factor.replace(left=svd.left_of(system, factor, U, _sizes(system, sums)))


def _with_diagonal_penalty(sums: Sums, sizes: Float[Array, " d"], whiten: Whitening | None) -> Spectral:
    """The SVD minds no units. So a penalty only rescales the columns, and a free one is merely very long."""
    if whiten is None:
        sigma, V = gram_svd.right_vectors(sums.G, sizes)
        found = Graded(V, sigma, V, gram_svd.uncertainty(V * safe_divide(1, sigma), sizes))
        return svd.from_svd(found, V, where(sigma > 0, ACTIVE, NULL))

    free, scale = whiten.free, linalg.diagonal(whiten.T).real
    longest = jnp.max(sizes * scale * ~free)
    shortest = jnp.min(sizes, initial=jnp.inf, where=free & (sizes > 0))
    heavy = _HEAVY * longest / shortest
    scale = where(free, where(heavy > 0, heavy, 1), scale)
    sigma, V = gram_svd.right_vectors(scale[:, None] * sums.G * scale, scale * sizes, free)
    unpenalized, W = matmul(1.0 * free, abs2(V)) > 0.5, scale[:, None] * V
    angle = gram_svd.uncertainty(W * safe_divide(1, sigma), sizes)

    kind = where(sigma > 0, where(unpenalized, FREE, ACTIVE), where(unpenalized, ABSENT, NULL))
    W *= where(unpenalized, safe_divide(1, sigma), 1)
    order = jnp.argsort(kind != ACTIVE, stable=True)  # So that μ descends.
    W, sigma = W[:, order], (sigma * ~unpenalized)[order]
    return svd.from_svd(Graded(W, sigma, W, angle), W, kind[order])


# The graded route.


def may_grade(system: Primal, sums: Sums) -> bool:
    return has_many_targets(system, sums) and system.penalty is None


def eigh_or_graded(system: Primal, request: Request) -> Spectral:
    """They are one route, since XLA copies the targets for each branch that holds the stable one."""
    sums, is_path = request.sums, request.only and request.filter._parameter.size > 1
    if not (is_path and may_grade(system, sums)):
        return primal_eigh(system, request)
    diagonal = linalg.diagonal(sums.G).real + request.least
    graded = anywhere(_pays(system, jnp.max(diagonal) / jnp.min(diagonal)))
    return lax.cond(graded, lambda: primal_graded(system, request), lambda: primal_eigh(system, request))


def _pays(system: Primal, condition: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether `eigh` in float32 may fail at this condition number, where this route would not."""
    limit = gram_limit(system)
    return (condition > limit / 2) & (condition < (limit / _FOLD) ** 2)


def primal_graded(system: Primal, request: Request) -> Spectral:
    """For many targets, and a Gram matrix that owes its condition number to its diagonal.

    Such sums hold each entry to its own precision, and only `eigh` would lose that. So no product with the
    targets runs in float64. Rows on their principal axes give every fold such a matrix.
    """
    sums: Sums = request.sums
    lam, cancelled = request.least, system.offset_share * inner(sums.mean, sums.mean)
    factor = in_float64(_spectrum, (sums.G, cancelled), _untrusted)
    M, top = linalg.add_diagonal(sums.G, lam), factor.mu[0] + cancelled
    size = jnp.sqrt(linalg.diagonal(M).real)
    # That bounds the error of size·w. All of it may fall on the coefficient of the shortest column.
    condition = sums.excess * bounded_condition(factor, M, size, lam=lam) * jnp.sqrt(top) / jnp.min(size)
    floor = NOISE * eps(lam) * sums.excess * top
    trusted = factor.trusted & (condition < gram_limit(system)) & (floor < factor.lowest + lam)
    return factor.replace(trusted=trusted, floor=floor, moments=factor.analyse(sums.moments))


def _spectrum(args: tuple[Array, Array]) -> Spectral:
    return Spectral.of(*args, 0, cut=False)


def _untrusted(args: tuple[Array, Array]) -> Spectral:
    return _spectrum(args).replace(trusted=jnp.array(False))


def principal_axes(
    system: Primal, sums: Sums, lam: Float[Array, ""], wanted: Bool[Array, ""]
) -> tuple[Bool[Array, ""], Inexact[Array, "d d"]]:
    """Whether it pays to turn the rows onto them for a path from this λ, and the axes if so. Frozen."""
    G = sums.G
    top = linalg.top_eigenvalue(lambda v: times(G, v), linalg.probes(len(G), G.dtype))

    def axes() -> tuple[Array, Array]:
        mu, V = factorizations.eigh(G)
        return _pays(system, (mu[0] + lam) / (mu[-1] + lam)), V

    # Turning blurs the exact null space of a fold, which only a λ above rounding hides.
    may_pay = wanted & (top > gram_limit(system) / 2 * lam) & (lam > eps(lam) * top)
    return lax.cond(anywhere(may_pay), axes, lambda: (jnp.array(False), jnp.zeros_like(G)))
