"""The squared-loss problem as linear equations: which route factors them, and how ridge is differentiated."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._base.arrays import eps
from .._base.batching import anywhere, lone
from .._base.derivatives import directional, frozen, implicit, linear_solve, moves, with_value
from .._model.fit import Solution
from .._model.problem import Method
from ..filters import Filter, Tikhonov
from .diagnostics import Modes, View
from .factor import NULL, Factors


def gram_limit(like: Array) -> float:
    """The largest condition number at which a Gram matrix still gives half the digits."""
    return eps(like) ** -0.5


class Form(eqx.Module):
    """The equations (B + λC)x = v(y) of one problem: in the coefficients, or in the residuals.

    Its arrays are live, that is, differentiable, and the equations are polynomials in them, so that a
    weight or a penalty of zero is nothing special. `Factors` are frozen.
    """

    weights: Float[Array, " n"]

    # Factoring. These are called on a frozen form, and share what `_gram` returns.

    @abc.abstractmethod
    def _gram(self, Y: Inexact[Array, "t n"] | None) -> Any: ...

    @abc.abstractmethod
    def _by_cholesky(self, gram: Any, lam: Float[Array, ""]) -> tuple[Factors, Float[Array, ""]]:
        """The factor of one λ, and an estimate of the condition number."""

    @abc.abstractmethod
    def _by_spectrum(self, gram: Any, filter: Filter, method: Method, rows: bool) -> Factors:
        """An eigendecomposition or an SVD that is accurate enough for `filter`."""

    def _cholesky_limit(self) -> float:
        return gram_limit(self.weights)

    def factor(
        self,
        filter: Filter,
        Y: Inexact[Array, "t n"] | None,
        method: Method,
        *,
        rows: bool = False,
        gram: Any = None,
    ) -> Factors:
        """Factor once, by the fastest route that keeps the accuracy promise along `filter`'s whole path.

        With `rows`, the factors serve `modes`, and any targets. Without, they serve `Y` alone.
        `gram` is what `_gram` would return, for a caller who has a cheaper way to it.
        """
        self, filter, Y = frozen((self, filter, Y))
        gram = self._gram(Y) if gram is None else gram
        if not isinstance(filter, Tikhonov):
            if method == "cholesky":
                raise ValueError(
                    f"`method='cholesky'` cannot be combined with `filter` {type(filter).__name__}: "
                    "it solves ridge only."
                )
            return self._by_spectrum(gram, filter, method, rows)

        lowest = jnp.min(jnp.where(filter.lam >= 0, filter.lam, jnp.inf), initial=jnp.inf)
        spectrum = functools.partial(self._by_spectrum, gram, filter._with(lowest), method, rows)
        if method == "cholesky":
            return self._by_cholesky(gram, jnp.minimum(lowest, float(jnp.finfo(lowest.dtype).max) ** 0.5))[0]
        if method != "auto" or rows or filter.lam.size != 1:
            return spectrum()

        lam, alone = lone(jax.tree.leaves(gram)[0].ravel()[0], lowest)
        attempt = lambda: self._by_cholesky(gram, lam)  # noqa: E731
        skip = lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt))  # noqa: E731
        factors, condition = lax.cond(alone, attempt, skip)
        unsafe = ~alone | anywhere(~(condition < self._cholesky_limit()))
        factors = lax.cond(unsafe, spectrum, lambda: factors.replace(triangular=None))
        return factors.replace(triangular=~unsafe)

    # The equations.

    @abc.abstractmethod
    def _operator(self, lam: Array, x: Array) -> Array:
        """(B + λC)x."""

    @abc.abstractmethod
    def _equations(self, Y: Array, lam: Array, x: Array) -> Array:
        """v(y) − (B + λC)x."""

    @abc.abstractmethod
    def _metric(self, x: Array) -> Array:
        """Cx."""

    @abc.abstractmethod
    def _solve(self, factors: Factors, lam: Array, v: Array, *, adjoint: bool) -> Array:
        """(B + λC)⁻¹v, or the same for the adjoint. Frozen."""

    @abc.abstractmethod
    def _onto_null(self, factors: Factors, v: Array) -> Array:
        """The coefficient of 1/λ in (B + λC)⁻¹v."""

    def _unfitted(self, factors: Factors, Y: Array) -> Array | None:
        """`_onto_null` of v(y), or None if that is always zero."""
        return None

    def solve(self, factors: Factors, lam: Array, v: Array) -> Array:
        """(B + λC)⁻¹v, differentiable in everything to any order."""
        solve = functools.partial(frozen(self)._solve, factors, frozen(lam))
        return linear_solve(
            functools.partial(self._operator, lam),
            v,
            functools.partial(solve, adjoint=False),
            functools.partial(solve, adjoint=True),
        )

    def _as_solution(self, factors: Factors, Y: Array, lam: Array, x: Array) -> Array:
        """`x`, differentiated as the solution of the equations."""
        return implicit(_tangent, (self, Y, lam, factors), frozen(x))

    # What the rest of the package uses.

    @abc.abstractmethod
    def ridge(self, factors: Factors, Y: Inexact[Array, "t n"], lam: Float[Array, "*path #t 1"]) -> Solution:
        """The solution for each finite λ, differentiable in everything."""

    @abc.abstractmethod
    def filtered(
        self, factors: Factors, Y: Inexact[Array, "t n"], gains: Float[Array, "*path #t m"]
    ) -> Solution:
        """The solution for given gains, differentiable in those and in Y. Call it on a frozen form."""

    @abc.abstractmethod
    def modes(self, factors: Factors, Y: Inexact[Array, "t n"]) -> Modes:
        """The fast way to a `View`, differentiable in the filter alone. Call it on a frozen form."""

    @abc.abstractmethod
    def twin(self, factors: Factors, Y: Inexact[Array, "t n"]) -> Callable[[Filter], View]:
        """The slow way to a `View`, differentiable in everything."""

    @abc.abstractmethod
    def live_eigenvalues(self, factors: Factors) -> Float[Array, " m"]:
        """μ, with first derivatives."""

    @abc.abstractmethod
    def eigenvectors(self, factors: Factors) -> Inexact[Array, "d m"]: ...

    @abc.abstractmethod
    def squared_norm(self, coef: Inexact[Array, "*b m"]) -> Float[Array, "*b"]:
        """‖f‖²."""

    @abc.abstractmethod
    def free_count(self, factors: Factors) -> Int[Array, ""]:
        """The dimension of the unpenalized part."""

    @abc.abstractmethod
    def status(self) -> Int[Array, ""]:
        """The status of the matrix."""

    @property
    def live(self) -> Bool[Array, " n"]:
        """Which rows have positive weight."""
        return self.weights > 0

    @property
    def count(self) -> Int[Array, ""]:
        """The number of rows."""
        return jnp.sum(self.live)


def _tangent(params: tuple[Form, Array, Array, Factors], dparams: tuple, x: Array) -> Array:
    form, Y, lam, factors = params
    solve = functools.partial(form.solve, factors, lam)
    dx = solve(directional(lambda p: p[0]._equations(p[1], p[2], x), params, dparams))

    # At λ = 0 with null modes, `solve` is a pseudo-inverse D, and the null space turns as B changes.
    # With Z the residue at λ = 0, the two missing terms are Z (dB D C − dC) x and D C D dB Z v.
    singular = (lam == 0) & (factors.count(NULL) > 0)
    if moves(dparams[0]):
        still, pulled = frozen(form), solve(form._metric(x))
        turn = directional(lambda f: f._operator(lam, pulled) - f._metric(x), form, dparams[0])
        extra = still._onto_null(factors, turn)
        if (unfitted := still._unfitted(factors, Y)) is not None:
            leak = directional(
                lambda f: f._operator(jnp.zeros_like(lam), jnp.broadcast_to(unfitted, x.shape)),
                form,
                dparams[0],
            )
            extra += solve(form._metric(solve(leak)))
        dx += jnp.where(singular, extra, 0)

    # Those terms are right to first order only, so there a second derivative in the data is NaN.
    data = sum(jnp.sum(leaf.real) for leaf in jax.tree.leaves(form) if eqx.is_inexact_array(leaf))
    trap = jnp.where(singular, jnp.nan, 0).astype(lam.dtype) * data
    return dx * with_value(trap, jnp.ones_like(trap))
