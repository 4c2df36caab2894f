"""A linear model through its d × d normal equations: (AᴴPA + λΩ)w = AᴴPy, with A the centred X."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int

from .._base.arrays import eps
from .._base.derivatives import frozen, known
from .._model.fit import Solution
from .._model.problem import Method, Problem, range_status
from .._numerics import blocks
from .._numerics.linalg import abs2, adjoint, adjoint_times, inner, inverse, log_det, matmul, safe_sqrt, times
from ..filters import Filter, Tikhonov
from ..penalties import Penalty
from . import matrix_function as perturbation
from . import spectral as tall
from .diagnostics import Modes, View, nudged
from .factor import ACTIVE, FREE, NULL, Factors
from .system import Form


class Rotated(eqx.Module):
    """AW, the centred design in the factors' basis."""

    A: Inexact[Array, "n d"]
    weights: Float[Array, " n"]

    def gram(self) -> Inexact[Array, "d d"]:
        return matmul(adjoint(self.A) * self.weights, self.A)

    def moments(self, Y: Inexact[Array, "t n"]) -> Inexact[Array, "t d"]:
        return adjoint_times(self.A, self.weights * Y)

    def read(self, z: Inexact[Array, "t d"], H: Inexact[Array, "d d"]) -> tuple[Array, Float[Array, " n"]]:
        """az and aHaᴴ for each row a."""
        return times(self.A, z), inner(self.A, matmul(self.A, H))


class Primal(Form):
    inputs: Inexact[Array, "n d"]
    shift: Inexact[Array, " d"]
    penalty: Penalty | None
    rows: Array  # How many the data have.
    intercept: bool = eqx.field(static=True)

    @staticmethod
    def of(problem: Problem) -> "Primal":
        X, weights = problem.design(), problem.weights
        mean = blocks.weighted_mean(X, weights) if problem.intercept else jnp.zeros(X.shape[1], X.dtype)
        return Primal(weights, X, mean, problem.penalty, problem.count, problem.intercept)

    @property
    def count(self) -> Array:
        return self.rows

    @property
    def X(self) -> Inexact[Array, "n d"]:
        return self.inputs

    @property
    def mean(self) -> Inexact[Array, " d"]:
        return self.shift

    def known_mean(self, factors: Factors) -> Inexact[Array, " d"]:
        """`mean`, for a form to which it is not free until it has been factored."""
        return self.mean

    def as_gram(self, factors: Factors, value: Inexact[Array, "d d"]) -> Inexact[Array, "d d"]:
        """`value`, with the derivatives of AᴴPA."""
        return known(lambda args: args[0]._live_gram(args[1]), (self, factors), value)

    def _live_gram(self, factors: Factors) -> Inexact[Array, "d d"]:
        return Rotated(self.centred, self.weights).gram()

    @property
    def centred(self) -> Inexact[Array, "n d"]:
        return self.X - self.mean if self.intercept else self.X

    def _centre(self, Y: Inexact[Array, "t n"]) -> tuple[Inexact[Array, "t n"], Inexact[Array, " t"]]:
        offset = blocks.weighted_mean(Y.T, self.weights) if self.intercept else jnp.zeros(len(Y), Y.dtype)
        return Y - offset[:, None], offset

    def _gram(self, Y: Inexact[Array, "t n"] | None) -> tall.Gram:
        Y = jnp.zeros((0, len(self.X)), self.X.dtype) if Y is None else self._centre(Y)[0]
        G, moments = blocks.gram(self.X, self.mean, self.weights, Y)
        return tall.Gram(G, moments, self.X, self.mean, self.weights, Y, self.penalty, self.intercept)

    def _by_cholesky(self, gram: tall.Gram, lam: Array) -> tuple[Factors, Array]:
        return tall.by_cholesky(gram, lam)

    def _by_spectrum(self, gram: tall.Gram, filter: Filter, method: Method, rows: bool) -> Factors:
        return tall.by_spectrum(gram, filter, method, rows)

    def _metric(self, x: Array) -> Array:
        return x if self.penalty is None else self.penalty._times(x)

    def _pull(self, Y: Array | None, x: Array | None) -> Array:
        """AᴴP(y − Ax), where None stands for zero."""
        A = self.centred
        if x is not None and x.size > A.shape[1] ** 2:  # With more vectors than columns, AᴴPA is the cheaper.
            return (0 if Y is None else self._pull(Y, None)) - times(Rotated(A, self.weights).gram(), x)
        return adjoint_times(A, self.weights * ((0 if Y is None else Y) - (0 if x is None else times(A, x))))

    def _equations(self, Y: Array, lam: Array, x: Array) -> Array:
        return self._pull(Y, x) - lam * self._metric(x)

    def _operator(self, lam: Array, x: Array) -> Array:
        return lam * self._metric(x) - self._pull(None, x)

    def _solve(self, factors: Factors, lam: Array, v: Array, *, adjoint: bool) -> Array:
        return factors.synthesize(factors.resolvent(lam) * factors.analyse(v))

    def _onto_null(self, factors: Factors, v: Array) -> Array:
        return factors.onto_null(v)

    def _moments(self, factors: Factors, centred: Inexact[Array, "t n"]) -> Inexact[Array, "t d"]:
        """WᴴAᴴPy."""
        rows = factors.extra
        if not isinstance(rows, tall.Rows):
            return rows
        sigma = jnp.where(rows.split, tall.lengths(factors), 1)
        return sigma * adjoint_times(rows.vectors, jnp.sqrt(self.weights) * centred)

    def _polished(self, factors: Factors, Y: Array, lam: Array, w: Array) -> Array:
        """The solution that the factors gave, to full accuracy. Frozen."""
        return w

    def _solution(
        self, factors: Factors, w: Array, offset: Array, objective: Array | None = None
    ) -> Solution:
        intercept = offset - matmul(w, self.known_mean(factors))
        return Solution(w, intercept, safe_sqrt(self.squared_norm(w)), misfit=objective)

    def ridge(self, factors: Factors, Y: Array, lam: Array) -> Solution:
        Y, offset = self._centre(Y)
        moments = frozen(self)._moments(factors, frozen(Y))
        z = factors.resolvent(frozen(lam)) * moments
        w = frozen(self)._polished(factors, frozen(Y), frozen(lam), factors.synthesize(z))
        w = self._as_solution(factors, Y, lam, w)
        explained = known(_explained, (self, Y, w), inner(moments, z))
        return self._solution(factors, w, offset, inner(Y, self.weights * Y) - explained)

    def filtered(self, factors: Factors, Y: Array, gains: Array) -> Solution:
        Y, offset = self._centre(Y)
        return self._solution(factors, factors.synthesize(gains * self._moments(factors, Y)), offset)

    def modes(self, factors: Factors, Y: Array) -> Modes:
        U, slack, split = factors.extra
        b = jnp.sqrt(self.weights) * self._centre(Y)[0]
        # Projected twice, since U from a Gram matrix is only nearly orthonormal.
        c = adjoint_times(U, b)
        rest = b - times(U, split * c)
        correction = split * adjoint_times(U, rest)
        rest -= times(U, correction)
        free = self.free_count(factors)
        return Modes(factors, self.weights, U, c + correction, rest, slack, split, free, self.count)

    def _in_basis(self, factors: Factors, W: Inexact[Array, "d d"]) -> Rotated:
        return Rotated(matmul(self.centred, W), self.weights)

    def _rotated(self, factors: Factors) -> tuple[Array, Rotated, Array, Array]:
        """W, AW, and the Gram matrix and the penalty in that basis, where both are diagonal."""
        W = (
            factors.basis
            if factors.triangular is None
            else factors.synthesize(jnp.eye(len(self.shift), dtype=self.shift.dtype)).T
        )
        A = self._in_basis(factors, W)
        return W, A, A.gram(), matmul(adjoint(W), self._metric(W.T).T)

    def _changes(self, G: Array, Omega: Array) -> tuple[Array, Array | None]:
        return perturbation.change(G), None if self.penalty is None else perturbation.change(Omega)

    def twin(self, factors: Factors, Y: Array) -> Callable[[Filter], View]:
        (Y, offset), p, n = self._centre(Y), self.weights, self.count
        W, A, G, Omega = self._rotated(factors)
        moments, free = A.moments(Y), self.free_count(factors)
        rows = factors.extra
        degenerate = isinstance(rows, tall.Rows) and jnp.any(self.live & (rows.slack < eps(p) ** 0.5))

        def read(H: Array, dof: Array) -> View:
            z = times(H, moments)
            fitted, spread = A.read(z, H)
            w, residual, leverage = times(W, z), Y - fitted, p * (self.intercept + spread)
            inflated, solution = residual / (1 - dof / n), self._solution(factors, w, offset)
            return View(residual, inflated, dof, leverage, w, self.squared_norm, solution=solution)

        def view(filter: Filter) -> View:
            if not isinstance(filter, Tikhonov):
                H, penalized = perturbation.response(factors, filter, *self._changes(G, Omega))
                return read(H, free + penalized)
            lam = nudged(factors, filter.lam, jnp.asarray(degenerate))
            M, resolvent = G + lam * Omega, jnp.diag(factors.resolvent(frozen(lam))).astype(G.dtype)
            H = inverse(M, resolvent)
            found = read(H, self.intercept + jnp.sum(H * G.T).real)
            objective = inner(found.residual, p * found.residual) + lam * self.squared_norm(found.vector)
            volume = (
                (n - free) * jnp.log(objective) + log_det(M, resolvent) - self._log_prior(factors, G, Omega)
            )
            return found._replace(left_out=found.residual / (1 - found.leverage), log_volume=volume)

        return view

    def _log_prior(self, factors: Factors, G: Array, Omega: Array) -> Array | float:
        """The part of log det(G + λΩ) that does not belong to the evidence."""
        if self.penalty is None:
            return 0.0
        if factors.triangular is not None:
            raise ValueError(
                "`Evidence` with a `penalty` reads the spectrum, which `method='cholesky'` lacks."
            )
        penalized, free = (factors.kind == ACTIVE) | (factors.kind == NULL), factors.kind == FREE
        return sum(log_det(M, jnp.diag(mask).astype(M.dtype)) for M, mask in [(Omega, penalized), (G, free)])

    def live_eigenvalues(self, factors: Factors) -> Array:
        return perturbation.eigenvalues(factors, *self._changes(*self._rotated(factors)[2:]))

    def eigenvectors(self, factors: Factors) -> Array:
        return factors.basis

    def squared_norm(self, coef: Array) -> Float[Array, "*b"]:
        return jnp.sum(abs2(coef), -1) if self.penalty is None else self.penalty._value(coef)

    def free_count(self, factors: Factors) -> Int[Array, ""]:
        return self.intercept + factors.count(FREE)

    def status(self) -> Int[Array, ""]:
        # NaN and ∞ show in a mean, which spares two passes over X.
        mean = self.shift if self.intercept else matmul(self.weights, self.inputs)
        return range_status(jnp.append(0 * jnp.abs(mean), jnp.max(jnp.abs(self.inputs))))


def _explained(args: tuple[Primal, Array, Array]) -> Array:
    form, Y, w = args
    return inner(form._pull(Y, None), w)
