"""A fit with a λ for each term, and its Laplace approximation, differentiable to any order.

The coordinates are the modes of the problem at its starting weights. At each ρ = log(λ/start) a frozen basis
makes the Hessian the identity, so no ratio of the λ costs digits, in a solve or in a determinant.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._backend import blocks, factorizations, linalg
from ..._backend.linalg import adjoint_times, inner, matmul, safe_divide, times
from ..._backend.precision import in_float64, is_single
from ..._base.arrays import eps, where
from ..._base.record import Record
from ..._base.status import Status, flag
from ..._base.stop import Stop
from ..._convex.frame import Frame
from ..._convex.minimize import minimize
from ..._convex.objective import Objective
from ..._jax.derivatives import directional, implicit, with_value
from ..._numerics.roots import rewhitening
from ...losses import Loss, Squared
from ..scoring.laplace import Laplace


class Rows(Record):
    """The mean loss of one target, less its least value: Σ p ℓ(Zx + offset, y) + rest."""

    loss: Loss
    Z: Float[Array, "n m"]
    y: Float[Array, " n"]
    weights: Float[Array, " n"]
    offset: Float[Array, " n"] | None = None
    rest: Float[Array, ""] | float = 0.0

    def predict(self, x: Float[Array, " m"]) -> Float[Array, " n"]:
        f = times(self.Z, x) if self.offset is None else times(self.Z, x) + self.offset
        return f if self.loss._quadratic else where(self.weights == 0, 0, f)  # There it may overflow.

    def value(self, x: Float[Array, " m"]) -> Float[Array, ""]:
        return inner(self.weights, self.loss._excess(self.predict(x), self.y)) + self.rest

    def half_gradient(self, x: Float[Array, " m"]) -> Float[Array, " m"]:
        return adjoint_times(self.Z, self.weights * self.loss._slope(self.predict(x), self.y)) / 2

    def half_hessian(self, x: Float[Array, " m"], *, fisher: bool = False) -> Float[Array, "m m"]:
        curvature = (self.loss._information if fisher else self.loss._curvature)(self.predict(x), self.y)
        return matmul(self.Z.T, (self.weights * curvature / 2)[:, None] * self.Z)

    def working(self, x: Array, C: Array, lengths: Array, known: tuple[Array, Array] | None = None) -> "Rows":
        """The least-squares problem of m rows with this value and half gradient at x, which may be `known`.

        See `TermModes.root`.
        """
        value, gradient = known or (self.value(x), self.half_gradient(x))
        pull = factorizations.solve_lower(C, safe_divide(gradient, lengths), adjoint=False)
        # Below the rounding of y there is nothing to fit.
        least = (eps(x) * jnp.max(jnp.abs(self.y) * (self.weights > 0))) ** 2 + jnp.finfo(x.dtype).tiny ** 0.5
        R, rest = C.T * lengths, jnp.maximum(value - inner(pull, pull), least)
        return Rows(Squared(), R, times(R, x) - pull, jnp.ones_like(x), None, rest)


def _weighed(rho: Float[Array, " J"], terms: Float[Array, "J m m"]) -> Float[Array, "m m"]:
    return matmul(jnp.exp(rho), terms.reshape(len(rho), -1)).reshape(terms.shape[1:])


class TermModes(Record):
    """The terms in coordinates where their sum is diag(penalized). Those that are not come last."""

    roots: Float[Array, "J k m"]  # Frozen.
    change: Float[Array, "J m m"] | None  # Zero, with the derivatives of the terms, if those are wanted.
    lengths: Float[Array, " m"]  # The root mean square of each mode's values.
    free: Bool[Array, " m"]
    absent: Bool[Array, " m"]  # Seen by neither the data nor a term. A unit penalty holds them.

    def root(self, rows: Rows, x: Float[Array, " m"]) -> Float[Array, "m m"]:
        """A lower triangle C, such that Cᵀ·diag(lengths) is a root of half the Hessian of the loss."""
        if rows.loss._quadratic:
            return jnp.eye(len(x), dtype=x.dtype)
        scale = safe_divide(1, self.lengths)
        weights = rows.weights * rows.loss._curvature(rows.predict(x), rows.y) / 2
        G = blocks.Centred(rows.Z, 0 * x).gram(weights, weights[None][:0]).G * scale * scale[:, None]
        return factorizations.cholesky(linalg.add_diagonal(G, 16 * eps(G) * jnp.max(G) + (self.lengths == 0)))


class Basis(NamedTuple):
    """For one ρ. V whitens the penalty and the loss together. Its first columns are not penalized."""

    T: Float[Array, "m m"]  # Whitens the penalty alone.
    R: Float[Array, "m m"]  # Upper triangular, and V = TR⁻¹.
    V: Float[Array, "m m"]
    terms: Float[Array, "J m m"]  # In that basis, each at ρⱼ = 0.
    held: Float[Array, "m m"]  # What holds the absent modes.

    @staticmethod
    def of(modes: TermModes, rho: Float[Array, " J"], C: Float[Array, "m m"]) -> "Basis":
        J, k, m = modes.roots.shape
        factors = jnp.repeat(jnp.exp(rho / 2), k)
        T = rewhitening(modes.roots.reshape(J * k, m), factors, modes.free | modes.absent)[:, ::-1]
        stacked = jnp.vstack([matmul(C.T * modes.lengths, T), jnp.diag(~modes.free[::-1]).astype(T.dtype)])
        R = factorizations.qr(stacked)[1]
        V = factorizations.solve_lower(R.T, T, adjoint=False)
        roots, held = matmul(modes.roots, V), modes.absent[:, None] * V
        return Basis(T, R, V, matmul(roots.mT, roots), matmul(held.T, held))

    def penalty(self, rho: Float[Array, " J"], change: Float[Array, "m m"] | None = None) -> Array:
        P = _weighed(rho, self.terms) + self.held
        return P if change is None else P + matmul(self.V.T, matmul(change, self.V))


class Point(NamedTuple):
    """A minimum. Frozen."""

    x: Float[Array, " m"]
    C: Float[Array, "m m"]  # See `TermModes.root`.
    basis: Basis
    z: Float[Array, " m"]  # x = Vz.
    status: Int[Array, ""]


class _Turned(Frame):
    """The coordinates z, in which the Hessian is about the identity."""

    Z: Float[Array, "n m"]
    V: Float[Array, "m m"]
    P: Float[Array, "m m"]

    def apply(self, x: Array) -> Array:
        return times(self.Z, times(self.V, x))

    def adjoint(self, r: Array) -> Array:
        return adjoint_times(self.V, adjoint_times(self.Z, r))

    def metric(self, x: Array) -> Array:
        return times(self.P, x)


def solve(
    rows: Rows, modes: TermModes, rho: Float[Array, " J"], x: Array, C: Array, stop: Stop = Stop()
) -> Point:
    """The minimum at ρ, from a nearby point x with its root C."""

    def nearest(C: Array, x: Array) -> tuple[Basis, Array, Array]:
        """The basis, the loss's root in it, and the coordinates of a minimum that is known to be x."""
        basis = Basis.of(modes, rho, C)
        B = matmul(C.T * modes.lengths, basis.V)
        # There the penalty's gradient is minus the loss's, so no rounding of x meets a large λ.
        return (
            basis,
            B,
            adjoint_times(B, times(C.T, modes.lengths * x)) - times(basis.V.T, rows.half_gradient(x)),
        )

    basis, B, z = nearest(C, x)  # For any other x, that is a step of Newton's method.
    if rows.loss._quadratic:
        return Point(times(basis.V, z), C, basis, z, flag(False, Status.OK))

    P, f, one = basis.penalty(rho), rows.predict(x), jnp.ones((1, 1, 1), x.dtype)
    level = inner(rows.weights, rows.loss._curvature(f, rows.y))
    omega = where(modes.free[::-1], 0, linalg.diagonal(P))
    frame = _Turned(rows.weights, 2 * inner(B.T, B.T) / level, omega, None, rows.Z, basis.V, P)
    Y, offset = jax.tree.map(lambda v: v[None, None], (rows.y, rows.offset))
    objective = Objective(rows.loss, Y, offset, None, frame, one, None)
    # A step from far away may overflow, and is then shortened.
    reach = jnp.max(jnp.abs(rows.predict(times(basis.V, z))))
    start = objective.start((z * jnp.minimum(1, (jnp.max(jnp.abs(f)) + 4) / reach))[None, None])
    found = minimize(objective, start, stop, one > 0)
    x = times(basis.V, found.x[0, 0])
    basis, _, z = nearest(C := modes.root(rows, x), x)
    return Point(times(basis.V, z), C, basis, z, found.status[0, 0, 0])


def glanced(rows: Rows, modes: TermModes, rhos: Float[Array, "K J"]) -> Laplace:
    """What the criteria read of a least-squares problem at many ρ, by its normal equations. Frozen.

    That is tens of times as quick as `solve`. In float64 it has a few digits at any ρ that a scan reaches.
    """

    def each(args: tuple[Rows, TermModes, Array]) -> Laplace:
        rows, modes, rhos = args
        A, b = jnp.sqrt(rows.weights)[:, None] * rows.Z, jnp.sqrt(rows.weights) * rows.y
        G, terms, pull = matmul(A.T, A), matmul(modes.roots.mT, modes.roots), adjoint_times(A, b)

        def one(rho: Array) -> Laplace:
            P = _weighed(rho, terms)
            L = factorizations.cholesky(linalg.add_diagonal(G + P, modes.absent.astype(G.dtype)))
            prior = factorizations.cholesky(
                linalg.add_diagonal(P, (modes.free | modes.absent).astype(G.dtype))
            )
            x = factorizations.solve_lower(
                L, factorizations.solve_lower(L, pull, adjoint=False), adjoint=True
            )
            misfit = jnp.sum((times(A, x) - b) ** 2) + rows.rest
            penalty = inner(jnp.exp(rho), jnp.sum(matmul(modes.roots, x) ** 2, 1))
            dof = jnp.sum(factorizations.solve_lower(L, A, adjoint=False) ** 2)
            volume = 2 * jnp.sum(jnp.log(linalg.diagonal(L) / linalg.diagonal(prior)))
            return Laplace(misfit, misfit + penalty, dof, volume)

        return lax.map(one, rhos)

    return in_float64(each, (rows, modes, rhos)) if is_single(rhos) else each((rows, modes, rhos))


def separates(rows: Rows, modes: TermModes) -> Bool[Array, ""]:
    """Whether the free functions alone let the loss fall for ever, as then they do at every λ. Frozen.

    `solve` cannot tell, since its basis shrinks such a direction as the curvature along it vanishes.
    """
    free, one = modes.free.astype(rows.Z.dtype), jnp.ones((1, 1, 1), rows.Z.dtype)
    frame = _Turned(rows.weights, free, 1 - free, None, rows.Z, jnp.diag(free), jnp.diag(1 - free))
    Y, offset = jax.tree.map(lambda v: v[None, None], (rows.y, rows.offset))
    objective = Objective(rows.loss, Y, offset, None, frame, one, None)
    return minimize(objective, objective.start(), Stop(), one > 0).status[0, 0, 0] == Status.SEPARABLE


def laplace(
    rows: Rows, modes: TermModes, rho: Float[Array, " J"], point: Point, once: bool = False
) -> tuple[Float[Array, " m"], Laplace]:
    """The minimum that `solve` found for this ρ, and what the criteria read of it.

    With `once`, the volume has only its first derivative in ρ, which takes one product with Z and not two.
    """
    basis = point.basis
    identity = jnp.eye(len(basis.V), dtype=rho.dtype)
    change = None if modes.change is None else _weighed(rho, modes.change)
    turned, P = rows.replace(Z=matmul(rows.Z, basis.V)), basis.penalty(rho, change)
    z = implicit(_minimum_tangent, (rows, basis.V, P), point.z)
    misfit, G = rows.value(x := times(basis.V, z)), turned.half_hessian(z, fisher=True)

    roots, penalized = matmul(modes.roots, basis.T), ~(modes.free | modes.absent)[::-1]
    prior = _weighed(rho, matmul(roots.mT, roots))
    prior = prior if change is None else prior + matmul(basis.T.T, matmul(change, basis.T))
    mask = jnp.diag(penalized).astype(rho.dtype)
    volume = 2 * jnp.sum(jnp.log(jnp.abs(linalg.diagonal(basis.R))))
    if once:  # The Hessian is the identity, so its log determinant changes as its trace does.
        leverages = blocks.while_cached(lambda Z: jnp.sum(matmul(Z, basis.V) ** 2, 1), rows.Z)
        trace = inner(rows.weights * rows.loss._curvature(rows.predict(x), rows.y) / 2, leverages)
        volume += with_value(trace + jnp.trace(P), jnp.zeros_like(volume))
    else:
        volume += linalg.log_det(turned.half_hessian(z) + P, identity)
    volume -= linalg.log_det(prior, mask)
    if change is not None:  # The flat prior is measured by the free functions' values, and those turn.
        inverse = linalg.inverse(prior * (penalized & penalized[:, None]), mask)
        free = jnp.diag(modes.free[::-1]).astype(rho.dtype)
        N = matmul(rows.Z, matmul(basis.T, matmul(identity - matmul(inverse, prior), free)))
        volume -= linalg.log_det(matmul(N.T * rows.weights, N), free)
    return x, Laplace(
        misfit, misfit + inner(z, times(P, z)), jnp.sum(factorizations.inverted(G + P) * G.T), volume
    )


def _minimum_tangent(params: tuple[Rows, Array, Array], dparams: Any, z: Array) -> Array:
    def half_gradient(params: tuple[Rows, Array, Array]) -> Array:
        rows, V, P = params
        return adjoint_times(V, rows.half_gradient(times(V, z))) + times(P, z)

    (rows, V, P), identity = params, jnp.eye(len(z), dtype=z.dtype)
    H = rows.replace(Z=matmul(rows.Z, V)).half_hessian(z) + P
    return -times(linalg.inverse(H, identity), directional(half_gradient, params, dparams))
