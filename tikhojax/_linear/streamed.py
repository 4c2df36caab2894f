"""The normal equations of features BT that are computed a block of rows at a time, and never held.

B is cheap to compute and T is small, so sums are taken of B and mixed afterwards. That magnifies their
rounding errors. So the error of the result is estimated, and if it breaks the accuracy promise the solution
is refined by one more pass, or else the rows are factored stably.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._base.arrays import all_finite, eps
from .._base.batching import anywhere
from .._base.derivatives import frozen, known
from .._base.limit import check_held
from .._model.problem import Method, Problem, range_status
from .._numerics import blocks
from .._numerics.linalg import abs2, adjoint, adjoint_times, inner, matmul, safe_divide, svd, times
from .._numerics.roots import accurate_root
from ..features import _Expansion
from ..filters import Filter, Tikhonov, _tikhonov
from . import spectral as tall
from .factor import NOISE, Factors, over_path
from .primal import Primal
from .streamed_view import StreamedModes, StreamedRotated

T = TypeVar("T")

_SAMPLE = 128  # So many rows show roughly what B's mean and largest directions are.
_ROUNDING = 2  # A sum over the rows is typically off by this many times eps, for terms of size 1.
_CHEAP = 2**24  # Up to this many entries another pass takes no time, so more is asked than is promised.
_MOST_REFINED = 4  # With more targets than this, refining a path costs more than factoring stably.


class _Sums(NamedTuple):
    """What the factors keep of the rows."""

    centre: Inexact[Array, " d"]  # The mean of B − shift.
    moments: Inexact[Array, "t d"] | None  # WᴴAᴴPy, or None if the factors are to serve any targets.
    stable: Bool[Array, ""]
    rough: Bool[Array, ""]  # Whether a solution needs refining.
    weakest: Float[Array, ""]  # A λ near the least that the factors were made for.


class Streamed(Primal):
    """`inputs` are the rows before the feature map. `shift` is near B's mean if there is an intercept."""

    features: _Expansion
    gigabytes: float = eqx.field(static=True)

    @staticmethod
    def of(problem: Problem) -> "Streamed":
        X, p, features = problem.X, problem.weights, problem.features
        assert isinstance(features, _Expansion)
        shift = blocks.weighted_mean(*_sample(features, X, p)) * problem.intercept
        return Streamed(
            p, X, shift, problem.penalty, problem.count, problem.intercept, features, problem.gigabytes
        )

    # Passes over the rows.

    @property
    def _size(self) -> int:
        return blocks.rows_for(len(self.shift))

    def _block(self, X: Array) -> Inexact[Array, "b d"]:
        return self.features._columns(X) - self.shift

    def _each(self, function: Callable[[Array], T]) -> T:
        return blocks.each(lambda X: function(self._block(X)), self.inputs, size=self._size)

    def _total(self, function: Callable[..., T], *rows: Array | None) -> T:
        """Σ `function(weights, B, *rows)`."""
        given = [x for x in rows if x is not None]
        term = lambda p, X, *rest: function(p, self._block(X), *rest)  # noqa: E731
        return blocks.total(term, self.weights, self.inputs, *given, size=self._size)

    def _live_centre(self) -> Inexact[Array, " d"]:
        return self._total(matmul) if self.intercept else jnp.zeros_like(self.shift)

    def _known_centre(self, factors: Factors) -> Inexact[Array, " d"]:
        return known(Streamed._live_centre, self, factors.extra.centre)

    @property
    def X(self) -> Inexact[Array, "n d"]:
        check_held(len(self.inputs), len(self.shift), self.inputs.dtype, self.gigabytes)
        return self._each(lambda B: self.features._mix(B + self.shift))

    @property
    def mean(self) -> Inexact[Array, " d"]:
        return self.features._mix(self.shift + self._live_centre())

    def known_mean(self, factors: Factors) -> Inexact[Array, " d"]:
        return self.features._mix(self.shift + self._known_centre(factors))

    def _live_gram(self, factors: Factors) -> Inexact[Array, "d d"]:
        return self._in_basis(factors, jnp.eye(len(self.shift), dtype=self.shift.dtype)).gram()

    def _in_basis(self, factors: Factors, W: Array) -> Any:
        return StreamedRotated(self, self._known_centre(factors), W, self.features._unmix(W.T).T)

    def _pull(self, Y: Array | None, x: Array | None) -> Array:
        alpha = None if x is None else self.features._unmix(x)

        def sums(p: Array, B: Array, y: Array | None = None) -> tuple[Array, Array, Array]:
            r = p * ((0 if y is None else y.T) - (0 if alpha is None else times(B, alpha)))
            return adjoint_times(B, r), jnp.sum(r, -1, keepdims=True), matmul(p, B)

        pull, residual, centre = self._total(sums, None if Y is None else Y.T)
        return self.features._unmix(pull - residual * jnp.conj(centre) if self.intercept else pull)

    # Factoring.

    def factor(
        self, filter: Filter, Y: Array | None, method: Method, *, rows: bool = False, gram: Any = None
    ) -> Factors:
        assert gram is None
        if method == "cholesky" or not isinstance(filter, Tikhonov):
            factors = super().factor(filter, Y, method, rows=rows)
        else:  # Beside a pass over the rows, a Cholesky factor would save nothing.
            self, lam, Y = frozen((self, filter.lam, Y))
            lowest = jnp.min(jnp.where(lam >= 0, lam, jnp.inf), initial=jnp.inf)
            factors = self._by_spectrum(self._gram(Y), filter._with(lowest), method, rows)
        return factors.replace(extra=factors.extra._replace(moments=None)) if rows else factors

    def _gram(self, Y: Array | None) -> Any:
        return jnp.zeros((0, len(self.inputs)), self.shift.dtype) if Y is None else self._centre(Y)[0]

    def _sums(self, columns: Callable[[Array], Array], Y: Array) -> tuple[Array, Array, Array]:
        """The Gram matrix, the moments and the mean of `columns(X)`, centred if there is an intercept."""
        ones = jnp.full((1, Y.shape[1]), self.intercept, Y.dtype)
        G, moments = blocks.gram_of(
            columns, self.weights, jnp.vstack([Y, ones]), self.inputs, size=self._size
        )
        mean = jnp.conj(moments[-1] if jnp.iscomplexobj(G) else moments[-1].real)
        return G - jnp.conj(mean)[:, None] * mean, moments[:-1], mean

    def _mixed(self, G: Array, moments: Array, centre: Array, Y: Array) -> tall.Gram:
        mean = self.features._mix(self.shift + centre)
        return tall.Gram(G, moments, self.inputs, mean, self.weights, Y, self.penalty, self.intercept)

    def _plainly(self, Y: Array) -> tuple[tall.Gram, Array]:
        """The Gram matrix of the features themselves, for the routes that are forced."""
        centre = self._live_centre()
        G, moments, _ = self._sums(lambda X: self.features._mix(self._block(X) - centre), Y)
        return self._mixed(G, moments, centre, Y), centre

    def _by_cholesky(self, gram: Any, lam: Array) -> tuple[Factors, Array]:
        gram, centre = self._plainly(gram)
        factors, condition = tall.by_cholesky(gram, lam)
        return _keep(factors, _tikhonov(lam), centre, factors.extra), condition

    def _largest(self) -> tuple[Inexact[Array, "d r"], Float[Array, " r"]]:
        """B's largest directions, so few that they add a twentieth to a pass, and how far to damp each."""
        count = min(len(self.shift) // 60, _SAMPLE // 4)
        if not count:
            return jnp.zeros((len(self.shift), 0), self.shift.dtype), jnp.ones(0, self.weights.dtype)
        B, p = _sample(self.features, self.inputs, self.weights)
        _, sigma, Vh = svd(jnp.sqrt(p)[:, None] * (B - self.shift))
        return adjoint(Vh[:count]), jnp.maximum(safe_divide(sigma[count], sigma[:count]), 0.01)

    def _by_spectrum(self, gram: Any, filter: Filter, method: Method, rows: bool) -> Factors:
        Y, mix = gram, self.features._mix
        whiten = None if self.penalty is None else self.penalty._whiten(len(self.shift), self.shift.dtype)
        if method == "gram" and whiten is None:
            gram, centre = self._plainly(Y)
            factors = tall.diagonalized(gram, None, method)
            return _keep(factors, filter, centre, factors.analyse(gram.moments))

        # The errors follow the size of what is summed, so B's few largest directions are damped meanwhile.
        V, damping = self._largest()
        scaled = lambda B, scale: B + matmul(matmul(B, V) * (scale - 1), adjoint(V))  # noqa: E731
        G, moments, centre = self._sums(lambda X: scaled(self._block(X), damping), Y)
        sizes, centre = jnp.diagonal(G).real + abs2(centre), scaled(centre, 1 / damping)
        T = mix(scaled(jnp.eye(len(G), dtype=G.dtype), 1 / damping))
        gram = self._mixed(matmul(adjoint(T), matmul(G, T)), adjoint_times(T, moments), centre, Y)

        def stably() -> Factors:
            columns = lambda X: self._block(X) - centre  # noqa: E731
            rough = scaled(adjoint(scaled(G, 1 / damping)), 1 / damping)
            R, c = accurate_root(columns, rough, self.weights, Y, self.inputs, size=self._size)
            factors, U = tall.from_root(mix(R), gram.mean, whiten)
            moments = tall.lengths(factors) * adjoint_times(U, c) * jnp.where(all_finite(G), 1, jnp.nan)
            return _keep(factors, filter, centre, moments.astype(gram.moments.dtype), stable=True)

        if method == "svd":
            return stably()
        factors = tall.diagonalized(gram, whiten, "auto")
        moments = factors.analyse(gram.moments)
        error, rate = self._errors(factors, filter, T, sizes, moments, Y)
        tolerance = eps(error) ** (0.5 if len(self.inputs) * len(G) > _CHEAP else 0.8)
        refinable = isinstance(filter, Tikhonov) and len(Y) <= _MOST_REFINED
        rough = ~(error < tolerance)
        unsafe = rough & ~(refinable & (rate < tolerance**0.5) & (error * rate < tolerance))
        if rows:  # The residuals are differences, so they must not be small.
            total, gains = inner(Y, self.weights * Y), over_path(factors.gains, filter)
            misfit = total - times(abs2(moments), gains * (2 - factors.mu * gains))
            unsafe |= jnp.any(misfit < tolerance**0.5 * total) | ~(rate < tolerance**0.5)
        unsafe |= whiten is not None and jnp.any(whiten[1])  # Only the stable route provides for free modes.
        factors = _keep(factors, filter, centre, moments, rough=anywhere(rough))
        return lax.cond(anywhere(unsafe), stably, lambda: factors)

    def _errors(
        self, factors: Factors, filter: Filter, T: Array, sizes: Array, moments: Array, Y: Array
    ) -> tuple:
        """The solution's relative error, and the factor by which a refinement shrinks it.

        Entry (i, j) of the matrix that T mixed is taken to be off at random, as √(sizesᵢ·sizesⱼ).
        """
        unit, amplification = eps(sizes), jnp.max(factors.amplification(filter), initial=0)
        directions = times(T, factors.basis.T)
        exposure, gains = times(abs2(directions), sizes), over_path(factors.gains, filter)
        slopes = jnp.abs(gains) if isinstance(filter, Tikhonov) else amplification
        ordinary = factors.floor / NOISE * amplification
        rate = ordinary + _ROUNDING * unit * jnp.sum(slopes * exposure)
        if not len(Y):
            return rate, rate
        z = gains[..., None, :] * moments
        push = matmul(abs2(matmul(z, directions)), sizes) + inner(Y, self.weights * Y)
        error = jnp.sqrt(jnp.max(safe_divide(push, inner(z, z)), initial=0) * jnp.sum(slopes**2 * exposure))
        return ordinary + _ROUNDING * unit * error, rate

    # Solving.

    def _refined(self, factors: Factors, lam: Array, x: Array, defect: Callable[[], Array]) -> Array:
        solve = super()._solve
        return lax.cond(
            factors.extra.rough, lambda: x + solve(factors, lam, defect(), adjoint=False), lambda: x
        )

    def _polished(self, factors: Factors, Y: Array, lam: Array, w: Array) -> Array:
        return self._refined(factors, lam, w, lambda: self._equations(Y, lam, w))

    def _solve(self, factors: Factors, lam: Array, v: Array, *, adjoint: bool) -> Array:
        x = super()._solve(factors, lam, v, adjoint=adjoint)
        return self._refined(factors, lam, x, lambda: v - self._operator(lam, x))

    def _moments(self, factors: Factors, centred: Array) -> Array:
        if factors.extra.moments is not None:
            return factors.extra.moments
        moments = factors.analyse(self._pull(centred, None))

        def corrected() -> Array:
            """Taken again from a residual, so that their error follows its size and not that of y."""
            z = factors.resolvent(eps(factors.mu) * factors.top) * moments
            return tall.lengths(factors) ** 2 * z + factors.analyse(
                self._pull(centred, factors.synthesize(z))
            )

        return lax.cond(factors.extra.stable, corrected, lambda: moments)

    def status(self) -> Array:
        return range_status(self.inputs)

    def modes(self, factors: Factors, Y: Array) -> Any:
        Y = self._centre(Y)[0]
        return StreamedModes.of(self._in_basis(factors, factors.basis), factors, self._moments(factors, Y), Y)


def _keep(
    factors: Factors,
    filter: Filter,
    centre: Array,
    moments: Array,
    *,
    stable: bool = False,
    rough: Any = False,
) -> Factors:
    weakest = jnp.maximum(
        1 / jnp.max(factors.amplification(filter), initial=0), eps(factors.mu) * factors.top
    )
    return factors.replace(extra=_Sums(centre, moments, jnp.asarray(stable), jnp.asarray(rough), weakest))


def _sample(features: _Expansion, X: Array, p: Array) -> tuple[Inexact[Array, "k d"], Float[Array, " k"]]:
    """B at the heaviest row and at some evenly spaced ones, and their weights, which sum to 1. Frozen."""
    some = jnp.append(np.linspace(0, len(X) - 1, _SAMPLE - 1).astype(int), jnp.argmax(p))
    B, p = frozen((features._columns(jnp.take(X, some, 0)), jnp.take(p, some)))
    return B, p / jnp.sum(p)
