"""A large path of ridge from a few shifted Cholesky factors. It has no derivative."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._backend import devices, linalg
from .._backend.linalg import inner, times
from .._base.arrays import eps, where
from .._jax.batching import lone
from .._numerics import rational
from . import dual
from .dual import Dual
from .factor import ABSENT, ACTIVE, NOISE, Ritz
from .gram import gram_limit, kernel_limit
from .primal import Primal, Sums
from .route import Job, Request


def _pays(side: int, targets: int, device: devices.Device) -> bool:
    return side >= device.shifts_from[0] + device.shifts_from[1] * targets


def may_pay(job: Job) -> bool:
    """Whether they beat an eigendecomposition on some device."""
    side = job.model.width if job.form == "tall" else len(job.data)
    if (
        job.form == "tall" and job.digits == "double"
    ):  # Its posterior could not start from a rounded Gram matrix.
        return False
    pays = functools.partial(_pays, side, math.prod(job.data.targets))
    return (
        job.method == "auto"
        and job.need == "ridge"
        and job.model.penalty is None
        and devices.on_some_device(pays)
    )


def _by_shifts(
    apply: Callable[[Array], Array],
    shifted: Callable[[Array], Array],
    gram: Array,
    cancelled: Array,
    B: Array,
    request: Request,
    limit: Array | float,
) -> Ritz:
    """The spectrum on a subspace that holds every solution, if the condition number is under the `limit`."""
    (t, m), dtype = B.shape, jax.eval_shape(shifted, cancelled).dtype
    wanted = request.at_rest & devices.holds(functools.partial(_pays, m, t))
    B = B.astype(dtype) if jnp.can_cast(B.dtype, dtype) else jnp.vstack([B.real, B.imag])
    top = linalg.top_eigenvalue(apply, linalg.probes(m, dtype)) + cancelled
    # A `vmap` over λ or over y shares one eigendecomposition.
    (lam, B), alone = lone(top, (request.filter._parameter, B))
    lam = where(lam >= 0, lam, linalg.least_valid(lam)).ravel()
    ritz = rational.ritz_pairs(
        lambda v: apply(v) / top,
        lambda shift: shifted(shift * top) / top,
        B,
        jnp.minimum(lam / top, 1 / eps(lam)),
        jnp.asarray(2 / limit, lam.dtype),
        alone & wanted,
    )
    found = jnp.arange(len(ritz.values)) < ritz.found
    mu, kind = found * top * ritz.values, where(found, ACTIVE, ABSENT).astype(jnp.int8)
    trusted = alone & wanted & ritz.solved
    return Ritz(trusted, ritz.vectors.T, mu, kind, NOISE * eps(mu) * top, jnp.zeros_like(top), gram=gram)


def primal_shifts(system: Primal, request: Request) -> Ritz:
    sums: Sums = request.sums
    matrix = functools.partial(times, sums.G), functools.partial(linalg.add_diagonal, sums.G), sums.G
    cancelled = system.offset_share * inner(sums.mean, sums.mean)
    factor = _by_shifts(*matrix, cancelled, sums.moments, request, gram_limit(system) / sums.excess)
    return factor.replace(moments=factor.analyse(sums.moments))


def dual_shifts(system: Dual, request: Request) -> Ritz:
    sums: dual.Sums = request.sums
    scale = jnp.max(linalg.diagonal(sums.M).real) + sums.cancelled
    return _by_shifts(
        lambda v: times(sums.M, v) + scale * (v - system.live * system.project(v)),
        functools.partial(system.shifted, sums.M, scale),
        sums.M,
        sums.cancelled,
        system.reduced(system.centre(sums.Y)[0]),
        request,
        kernel_limit(system) if system.null_matters else gram_limit(system),
    )
