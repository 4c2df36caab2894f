"""A factorization to use many times."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from .._base import arrays
from .._base.batching import in_batches
from .._base.derivatives import attach, frozen, no_derivative
from .._base.jit import compiled
from .._base.status import Status, flag, is_bad, poison, report, worst
from .._model.expanded import Expanded, expanded
from .._model.problem import Method, Problem, as_targets, prepare
from .._model.summary import Summary
from .._numerics.krylov import krylov_factors
from .._numerics.linalg import safe_divide
from ..filters import Filter, _Krylov, _tikhonov
from ..penalties import _Weighted
from .factor import ACTIVE, FREE, Factors, over_path
from .kernel import KernelDual
from .primal import Primal
from .streamed import Streamed
from .system import Form
from .wide import Wide


def form_of(problem: Problem) -> Form:
    """The cheaper form of a cleaned problem's equations."""
    n, d = len(problem.X), problem.width
    if problem.kernel is not None:
        form, side = KernelDual, n
    elif d > n and not problem.primal and isinstance(problem.penalty, _Weighted | None):
        form, side = Wide, n
    else:
        form, side = Streamed if isinstance(problem, Expanded) and problem.streams else Primal, d
    problem.check_size(side)
    return form.of(problem)


class Spectrum(eqx.Module):
    """The factorization of X or of its kernel matrix. Pass it in place of X, with any y.

    It describes the penalized part: the intercept, and whatever else is free, has been projected out.
    Weights are folded in. Make one with `decompose`.
    """

    status: Int[Array, ""]
    _problem: Problem
    _factors: Factors

    def _finish(self, value: Array) -> Array:
        return poison(value, is_bad(self.status))

    @property
    def eigenvalues(self) -> Float[Array, " m"]:
        """The eigenvalues μ of XᵀX/n or K/n, descending. A linear model has min(n, d) of them."""
        return _eigenvalues(self)

    @property
    def eigenvectors(self) -> Inexact[Array, "d m"]:
        """The eigenvectors, as columns. They have no derivative. For wide X, those with μ = 0 are zero."""
        return _eigenvectors(self)

    @property
    def rank(self) -> Int[Array, "..."]:
        """How many eigenvalues can be told from zero. For a linear model, a column's units do not matter."""
        factors = self._factors
        floor = factors.floor[..., None] if self._problem.kernel is not None else 0
        return jnp.sum((factors.kind == ACTIVE) & (factors.mu > floor), -1)

    @property
    def condition_number(self) -> Float[Array, ""]:
        """μmax/μmin over the `rank` eigenvalues that are not zero: the square of X's condition number."""
        mu = self.eigenvalues
        return mu[0] / mu[jnp.maximum(self.rank - 1, 0)]

    def dof(self, grid: Any) -> Float[Array, "*path"]:
        """The effective degrees of freedom Σφ(μ), plus one for each free dimension, for λ or a filter."""
        return self._read("dof", grid)

    def leverage(self, grid: Any) -> Float[Array, "*path n"]:
        """The diagonal of the map from y to the fitted values, for λ or a filter."""
        return self._read("leverage", grid)

    def _read(self, name: str, grid: Any) -> Array:
        value, status = _read(self, as_filter(grid, self._problem.dtype), name)
        report(status, f"Spectrum.{name}")
        return value

    def picard(self, y: Any) -> Float[Array, "m *t"]:
        """|uₖᵀy|, for the unit left singular vectors. A stable solution needs them to fall faster than √μₖ.

        It has derivatives in y only.
        """
        return _picard(self, as_targets(y, len(self._problem.X), self._problem.dtype))

    def filter_factors(self, filter: Filter, y: Any = None) -> Float[Array, "*path m"]:
        """φ at each eigenvalue. `y` is for the filters that depend on it; several targets add a last axis."""
        arrays.require(filter, Filter, "filter", "tj.filters.Tikhonov(0.1)")
        if not isinstance(filter, _Krylov):
            value, status = _filter_factors(self, filter)
        elif y is None:
            raise ValueError(f"The filter {type(filter).__name__} depends on the targets, so pass `y`.")
        else:
            value, status = _krylov_factors(self, filter, self.picard(y))
        report(status, "Spectrum.filter_factors")
        return value


def _size(problem: Problem) -> int:
    return min(len(problem.X), problem.width) if problem.kernel is None else len(problem.X)


@compiled()
def _eigenvalues(spectrum: Spectrum) -> Array:
    problem = spectrum._problem
    return spectrum._finish(form_of(problem).live_eigenvalues(spectrum._factors)[: _size(problem)])


@compiled()
def _eigenvectors(spectrum: Spectrum) -> Array:
    problem = spectrum._problem
    vectors = frozen(form_of(problem)).eigenvectors(spectrum._factors)[:, : _size(problem)]
    return spectrum._finish(_undifferentiable("derivatives of eigenvectors", vectors, problem))


def _undifferentiable(what: str, value: Array, problem: Problem) -> Array:
    """`value`, raising if it is differentiated in `problem`."""
    return no_derivative(what, (frozen(jnp.ones((), value.dtype)), problem))[0] * value


@compiled("name")
def _read(spectrum: Spectrum, filter: Filter, name: str) -> tuple[Array, Array]:
    problem, factors = spectrum._problem, spectrum._factors
    form, filter = form_of(problem), arrays.cast(filter, problem.dtype)
    Y, grid = jnp.zeros((1, len(problem.X)), problem.X.dtype), filter._parameter

    def twin(data: tuple[Form, Factors, Filter], grid: Array) -> Array:
        view = data[0].twin(data[1], jnp.zeros((1, len(data[0].weights)), data[1].basis.dtype))
        return in_batches(lambda value: getattr(view(data[2]._with(value)), name), grid, 1)

    modes, rest = frozen(form).modes(factors, Y), filter._with(jnp.zeros((), grid.dtype))
    value = jax.vmap(lambda value: getattr(modes.view(frozen(rest)._with(value)), name))(grid.ravel())
    value = attach(value, twin, (form, factors, rest), grid.ravel())
    status = worst(spectrum.status, filter_status(factors, filter))
    return poison(value.reshape(grid.shape + value.shape[1:]), is_bad(status)), status


@compiled()
def _picard(spectrum: Spectrum, y: Array) -> Array:
    problem, factors = spectrum._problem, spectrum._factors
    form = frozen(form_of(problem))
    modes = form.modes(factors, frozen(problem).beyond_prior(problem.targets(y)))
    c = modes.coefficients * jnp.where(modes.split, 1, safe_divide(1, jnp.sqrt(jnp.abs(factors.mu))))
    c = (
        jnp.where(factors.kind < FREE, jnp.abs(c), 0)[:, : _size(problem)]
        * jnp.sum(form.live).astype(problem.dtype) ** 0.5
    )
    return spectrum._finish(
        _undifferentiable("derivatives of `picard` in X", c.T if y.ndim == 2 else c[0], problem)
    )


@compiled()
def _filter_factors(spectrum: Spectrum, filter: Filter) -> tuple[Array, Array]:
    mu = spectrum.eigenvalues
    filter = arrays.cast(filter, mu.dtype)
    status = worst(spectrum.status, flag(~filter._is_valid(), Status.BAD_PARAMETER))
    return poison(over_path(lambda f: mu * f._at_top(mu[0])._gain(mu), filter), is_bad(status)), status


@compiled()
def _krylov_factors(spectrum: Spectrum, filter: _Krylov, picard: Array) -> tuple[Array, Array]:
    kernel = spectrum._problem.kernel is not None
    value, status = krylov_factors(filter.steps, filter._minimal, spectrum.eigenvalues, picard, kernel=kernel)
    status = worst(status, spectrum.status, flag(~arrays.all_finite(picard), Status.BAD_DATA))
    return poison(value, is_bad(status)), status


def filter_status(factors: Factors, filter: Filter, *, null_matters: bool = False) -> Int[Array, "*path"]:
    """The status of each entry of a filter's path."""
    return worst(
        flag(~filter._is_valid(), Status.BAD_PARAMETER),
        flag(factors.diverges(filter), Status.DIVERGED),
        flag(factors.unresolved(filter, null_matters=null_matters), Status.UNRESOLVED),
    )


def data_status(problem: Problem, form: Form, *data: Array) -> Int[Array, ""]:
    """The status of a cleaned problem, its matrix, and any further data."""
    status = problem.status(*data)
    return jnp.where(status == Status.OK, form.status(), status)  # A bad option spoils the matrix too.


def as_filter(grid: Any, dtype: np.dtype, name: str = "grid") -> Filter:
    """A filter as it is, or λ as Tikhonov's."""
    return grid if isinstance(grid, Filter) else _tikhonov(arrays.as_real(grid, name, dtype))


def decompose(
    X: Any,
    *,
    intercept: bool = False,
    sample_weight: Any = None,
    kernel: Any = None,
    features: Any = None,
    penalty: Any = None,
    method: Method = "auto",
) -> Spectrum:
    """Factor X once, accurately enough for every λ down to 0, to use in place of X with any y.

    The options are bound here, and are not given again. Derivatives in X pass through the result.

    >>> import tikhojax as tj
    >>> spectrum = tj.decompose([[2.0, 0.0], [0.0, 1.0]])
    >>> print(spectrum.eigenvalues.round(3), tj.ridge(spectrum, [2.0, 3.0], 0.0).coef.round(3))
    [2.  0.5] [1. 3.]
    """
    if isinstance(X, Summary):
        raise TypeError("`decompose` cannot be combined with a Summary as `X`: new targets need the rows.")
    if method == "cholesky":
        raise ValueError(
            "`decompose` and `method='cholesky'` cannot be combined: a Cholesky factor has no spectrum."
        )
    options: dict[str, Any] = dict(
        intercept=intercept, sample_weight=sample_weight, kernel=kernel, features=features, penalty=penalty
    )
    spectrum = _decompose(expanded(prepare(X, method=method, **options)))
    report(spectrum.status, "decompose")
    return spectrum


@compiled()
def _decompose(problem: Problem) -> Spectrum:
    problem = problem.cleaned()
    form = form_of(problem)
    factors = form.factor(as_filter(0.0, problem.dtype), None, problem.method, rows=True)
    return Spectrum(data_status(problem, form), problem, factors)
