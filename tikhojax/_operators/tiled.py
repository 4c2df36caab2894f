"""The factor of a kernel matrix that is never held: preconditioned conjugate gradients.

The preconditioner is a low-rank approximation by randomly pivoted Cholesky (Chen, Epperly, Tropp and
Webber), which serves every λ. M is the `Dual` system's: √P K √P, without the unpenalized block.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from .._backend import factorizations
from .._backend.linalg import abs2, adjoint, adjoint_times, inner, matmul, safe_divide, times
from .._base.arrays import eps, where
from .._base.status import Status, flag, poison, worst
from .._dense.dual import Dual
from .._dense.factor import NOISE, Factor
from .._dense.route import Request
from .._numerics.cg import Iterate, conjugate_gradients
from ..filters import Filter, Tikhonov

MAX_STEPS = 1000
_PIVOTS = 128  # The approximation grows by so many columns at a time.


def tiled_route(system: Dual, request: Request) -> "Preconditioned":
    K, root, n, stop = system.design, system.root, len(system.root), request.stop
    size = min(_PIVOTS, n)
    rounds = -(-min(n, max(2**26 // n, 256), 1024) // size)
    # What Q changes is known from one product, with the free functions.
    basis = root * K.free.basis
    image = root * K.times(root * basis) if len(basis) else basis
    cancelled = matmul(basis, image.T)
    diagonal = root**2 * K.diagonal() - jnp.sum(basis * (2 * image - matmul(cancelled, basis)), 0).real
    scale = jnp.sum(jnp.abs(diagonal)) + jnp.sum(jnp.abs(cancelled))

    def grow(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        F, left = carry
        luck = jax.random.gumbel(jax.random.fold_in(jax.random.key(0), k), (n,), left.dtype)
        chosen = lax.top_k(jnp.log(jnp.maximum(left, 0)) + luck, size)[1]
        columns = root[chosen, None] * K.columns(chosen) * root - matmul(basis[:, chosen].T, image)
        columns = system.project(columns) - matmul(adjoint(F[:, chosen]), F)
        values, vectors = factorizations.eigh(columns[:, chosen].T)
        # Repeated or exhausted pivots give directions that hold nothing but rounding errors.
        clear = values > 16 * eps(values) * (values[0] + scale * size**0.5 / n)
        new = matmul((vectors * where(clear, lax.rsqrt(values), 0)).T, columns)
        return lax.dynamic_update_slice_in_dim(F, new, k * size, 0), left - jnp.sum(abs2(new), 0)

    dtype = jax.eval_shape(K.columns, jnp.arange(1)).dtype
    F, left = lax.fori_loop(0, rounds, grow, (jnp.zeros((rounds * size, n), dtype), diagonal))
    values, vectors = factorizations.eigh(matmul(jnp.conj(F), F.T))
    top = values[0] + jnp.sum(jnp.abs(cancelled))
    top = where(top > 0, top, 1)
    # Any less, and the subtraction in `_precondition` would not leave a positive matrix.
    rest = jnp.maximum(jnp.mean(jnp.maximum(left, 0)), 64 * eps(top) * top)
    steps = MAX_STEPS if stop.max_steps is None else stop.max_steps
    low_rank = F, jnp.maximum(values, 0), vectors, rest
    return Preconditioned(jnp.array(True), system, *low_rank, top, stop.tolerance(top), steps)


class Preconditioned(Factor):
    """(M + λ)⁻¹, with M ≈ FᵀF̄ + `rest`·I. All λ and targets share each pass over K."""

    system: Dual
    F: Inexact[Array, "r n"]
    values: Float[Array, " r"]  # The eigenvalues of F̄Fᵀ,
    vectors: Inexact[Array, "r r"]  # and its eigenvectors.
    rest: Float[Array, ""]
    norm: Float[Array, ""]  # That of √P K √P, which sets the size of rounding errors.
    tol: Float[Array, ""] | float
    steps: int = eqx.field(static=True)

    @property
    def top(self) -> Array:
        return self.norm

    @property
    def _floor(self) -> Float[Array, ""]:
        """A λ below this is lost in the rounding errors of K."""
        return NOISE * eps(self.norm) * self.norm

    def finite(self, lam: Array) -> Array:
        return poison(super().finite(lam), ~(lam >= 0))

    def _unresolved(self, filter: Filter, null_matters: bool) -> Array:
        assert isinstance(filter, Tikhonov)
        return filter.lam < self._floor

    def _run(self, lam: Float[Array, "*#b 1"], b: Inexact[Array, "*#b n"]) -> Iterate:
        system, top = self.system, self.norm
        size = jnp.max(jnp.abs(b), -1, keepdims=True)
        b = where(lam >= 0, system.project(safe_divide(b, size)), 0)
        square = lambda v: inner(v, v)[..., None]  # noqa: E731
        # The equations are divided by top + λ, so that no square leaves the dtype's range.
        least, goal = self.tol * jnp.maximum(lam, self._floor) / (top + lam), eps(lam) ** 2 * square(b)

        def matvec(u: Array) -> Array:
            image = system.project(system.root * system.kernel_times(system.root * system.project(u)))
            return (image + lam * u) / (top + lam)

        def precondition(r: Array) -> Array:
            """The inverse of the approximation plus λ, up to a factor, by Woodbury's identity."""
            z = adjoint_times(self.vectors, times(jnp.conj(self.F), r)) / (self.values + self.rest + lam)
            return system.project(r - matmul(times(self.vectors, z), self.F))

        def unsolved(state: Iterate) -> Array:
            return square(state.residual) > jnp.maximum(least**2 * square(state.x), goal)

        end = conjugate_gradients(
            matvec, b, unsolved, self.steps, precondition=precondition, loop=lax.while_loop
        )
        return end._replace(x=end.x / (top + lam) * size)

    def solve(self, lam: Array, v: Array) -> Array:
        end = self._run(lam, v)
        return where(end.active | end.indefinite, jnp.nan, end.x)

    def attempt(self, lam: Array, v: Array) -> tuple[Array, Array]:
        end = self._run(lam, v)
        spoiled = jnp.isnan(self.rest) & self.system.design.kernel._is_valid()
        status = worst(flag(end.indefinite, Status.UNRESOLVED), flag(end.active, Status.NOT_CONVERGED))
        return end.x, worst(status[..., 0], flag(spoiled, Status.BAD_DATA))
