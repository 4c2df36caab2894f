"""The stable route of tall float32 data: a root of their Gram matrix in float64, and no SVD of the rows."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend import linalg
from .._backend.ladder import climb
from .._backend.linalg import abs2, matmul, safe_divide
from .._backend.precision import in_float64
from .._numerics import gram_svd
from .._numerics.roots import Graded, column_sizes
from ..filters import _tikhonov
from . import svd
from .factor import ABSENT, ACTIVE, FREE, NULL, Spectral
from .gram import primal_eigh
from .primal import Primal, Sums
from .route import Request
from .svd import Whitening, whitening

_HEAVY = 1e16  # A free column is made so many times as long as any other. Its weakest part then still leads.


def primal_stable(system: Primal, request: Request) -> Spectral:
    """By the root for float32 data, and by the SVD for float64 data or on a device with no float64."""
    whiten = whitening(system, request.sums)
    if system.digits == "double":
        return _by_root(system, request, whiten)
    if system.given_eps < gram_svd.CUT**2:
        return svd.primal_svd(system, request)
    rest = request._replace(rows=None)
    by_svd = lambda args: svd.primal_svd(args[0], args[1]._replace(rows=request.rows))  # noqa: E731
    return in_float64(functools.partial(_for_float32, request.rows), (system, rest, whiten), by_svd)


def _for_float32(rows: bool, args: tuple[Primal, Request, Whitening | None]) -> Spectral:
    """A factor that is as good in float32 as the SVD's. The penalty's rank was decided in float32."""
    system, request, whiten = args
    system = system.replace(design=system.design.recentred(), digits="double")
    zero = _tikhonov(jnp.zeros((), system.weights.dtype))
    request = request._replace(sums=system.sums(request.sums.Y), filter=zero, rows=rows)

    def attempt(by_root: bool) -> tuple[Array, Spectral]:
        factor = _by_root(system, request, whiten) if by_root else primal_eigh(system, request, whiten=whiten)
        factor = factor if by_root else factor.replace(floor=0 * factor.floor)
        resolved = factor.trusted & (True if factor.left is None else factor.left.orthonormal)
        return ~resolved, factor

    return climb([False, True], attempt)


def _by_root(system: Primal, request: Request, whiten: Whitening | None) -> Spectral:
    sums: Sums = request.sums
    sizes = column_sizes(linalg.diagonal(sums.G).real, sums.mean, system.digits)
    if whiten is None or whiten.diagonal:
        factor = _with_diagonal_penalty(sums, sizes, whiten)
    else:
        factor = svd.from_root(gram_svd.echelon_root(sums.G, sizes), sums.mean, whiten, system.digits)[0]
    seen = (factor.kind == ACTIVE) | (factor.kind == FREE)
    if not request.rows:
        return factor.replace(moments=seen * factor.analyse(sums.moments))
    W, root = factor.basis * safe_divide(seen, factor.lengths), jnp.sqrt(system.weights)
    U = system.design.lazily.each(lambda A, root: root[:, None] * matmul(A, W), root)
    return factor.replace(left=svd.left_of(system, factor, U, sizes))


def _with_diagonal_penalty(sums: Sums, sizes: Float[Array, " d"], whiten: Whitening | None) -> Spectral:
    """The SVD minds no units. So a penalty only rescales the columns, and a free one is merely very long."""
    if whiten is None:
        sigma, V = gram_svd.right_vectors(sums.G, sizes)
        found = Graded(V, sigma, V, gram_svd.uncertainty(V * safe_divide(1, sigma), sizes))
        return svd.from_svd(found, V, jnp.where(sigma > 0, ACTIVE, NULL))

    free, scale = whiten.free, linalg.diagonal(whiten.T).real
    longest = jnp.max(sizes * scale * ~free)
    shortest = jnp.min(sizes, initial=jnp.inf, where=free & (sizes > 0))
    heavy = _HEAVY * longest / shortest
    scale = jnp.where(free, jnp.where(heavy > 0, heavy, 1), scale)
    sigma, V = gram_svd.right_vectors(scale[:, None] * sums.G * scale, scale * sizes, free)
    unpenalized, W = matmul(1.0 * free, abs2(V)) > 0.5, scale[:, None] * V
    angle = gram_svd.uncertainty(W * safe_divide(1, sigma), sizes)

    kind = jnp.where(sigma > 0, jnp.where(unpenalized, FREE, ACTIVE), jnp.where(unpenalized, ABSENT, NULL))
    W *= jnp.where(unpenalized, safe_divide(1, sigma), 1)
    order = jnp.argsort(kind != ACTIVE, stable=True)  # So that μ descends.
    W, sigma = W[:, order], (sigma * ~unpenalized)[order]
    return svd.from_svd(Graded(W, sigma, W, angle), W, kind[order])
