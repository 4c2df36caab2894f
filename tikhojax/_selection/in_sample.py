"""Scores that one factorization gives: the criteria that read the fit to all rows, and leave-one-out."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jaxtyping import Array, Int

from .._base.arrays import eps
from .._base.derivatives import attach, frozen
from .._linear.diagnostics import View
from .._linear.spectrum import filter_status, form_of
from .._model.design import Design
from .._solvers.spectral import spectral_fit
from ..criteria import GCV, UPRE, Discrepancy, Evidence, QuasiOptimality, _Probe
from ..filters import Filter
from .fitting import predictions
from .scorer import Scorer, over_grid
from .validation import Sums, Validator

# (scorer, probe, the targets' own rows of `_targets`) ↦ arrays whose first axis is the targets.
Read = Callable[[Any, _Probe, Any], Any]


class Viewer(Scorer):
    """Reads `View`s of the whole problem."""

    def prepared(self, parameter: Array) -> Self:
        unfactored = self.problem.method == "cholesky" or self.filter._depends_on_y
        return self if unfactored else self.factored(parameter)

    def _targets(self) -> tuple[Array, ...]:
        return (self.problem.beyond_prior(self.Y),)

    def _probe(self, view: Callable[[Filter], View], parameter: Array, top: Array) -> _Probe:
        n = self.problem.count.astype(self.problem.dtype)
        return _Probe(view, self.filter._with(parameter), self.problem.weights, n, top)

    def read(self, read: Read, parameter: Array) -> tuple[Any, Int[Array, "l #t"]]:
        if self.problem.method == "cholesky":
            return self._each_by_cholesky(read, parameter)
        if self.filter._depends_on_y:
            return self._by_fits(read, parameter)
        assert self.factors is not None
        value = frozen(self)._by_modes(read, parameter)
        value = attach(value, lambda scorer, parameter: scorer._by_twin(read, parameter), self, parameter)
        return value, filter_status(self.factors, self.filter._with(parameter))

    def _reader(self, read: Read, viewer: Callable[..., Any], targets: Any) -> Callable[[Array], Any]:
        assert self.factors is not None
        view, top = viewer(self.factors, targets[0]), self.factors.top
        return lambda parameter: read(self, self._probe(view, parameter, top), targets)

    def _by_modes(self, read: Read, parameter: Array) -> Any:
        form = form_of(self.problem)
        reader = functools.partial(self._reader, read, lambda *args: form.modes(*args).view)
        return over_grid(reader, self._targets(), parameter, self.pairs(len(self.y)))

    def _by_twin(self, read: Read, parameter: Array) -> Any:
        # Each parameter takes a square matrix here, so they go one at a time.
        reader, targets = functools.partial(self._reader, read, form_of(self.problem).twin), self._targets()
        return over_grid(reader, targets, parameter, len(targets[0]) if parameter.shape[1] == 1 else 1)

    def _each_by_cholesky(self, read: Read, parameter: Array) -> tuple[Any, Array]:
        if isinstance(self.criterion, QuasiOptimality | Evidence):
            name = type(self.criterion).__name__
            raise ValueError(f"`criterion` {name} reads the spectrum, which `method='cholesky'` lacks.")
        form, targets = form_of(self.problem), self._targets()

        def reader(targets: Any) -> Callable[[Array], Any]:
            def one(lam: Array) -> Any:
                factors = form.factor(self.filter._with(lam), targets[0], "cholesky")
                out = read(self, self._probe(form.twin(factors, targets[0]), lam, factors.top), targets)
                return out, jnp.full(len(targets[0]), filter_status(factors, self.filter._with(lam)))

            return one

        return over_grid(reader, targets, parameter, len(targets[0]) if parameter.shape[1] == 1 else 1)

    def _by_fits(self, read: Read, parameter: Array) -> tuple[Any, Array]:
        """For the filters that depend on y, of which only the residual and the norm can be read."""
        problem = self.problem.replace(prior_mean=None)
        if problem.summarized:  # Its rows have been through the feature map already.
            problem = problem.replace(mapping=None, columns=problem.width)
        space = Design.of(problem)
        squared_norm = problem.penalty._value if problem.penalty else lambda w: space.inner(w, w)

        def reader(targets: Any) -> Callable[[Array], Any]:
            Y, fit = (
                targets[0],
                functools.partial(spectral_fit, problem, self.factors, targets[0].T, limit=self.limit),
            )

            def view(filter: Filter) -> View:
                found, unknown = fit(filter), jnp.full((), jnp.nan, problem.dtype)
                residual = Y - predictions(found, problem.X)
                return View(residual, unknown * residual, unknown, unknown, found.coef.T, squared_norm)

            def one(steps: Array) -> Any:
                out = read(self, self._probe(view, steps, jnp.ones((), problem.dtype)), targets)
                return out, jnp.full(len(Y), fit(self.filter._with(steps)).status)

            return one

        return over_grid(reader, self._targets(), parameter, self.pairs(len(self.y)))


class InSample(Viewer):
    @property
    def points(self) -> int:
        return 256

    @property
    def analytic(self) -> bool:
        return isinstance(self.criterion, GCV | Evidence | UPRE | Discrepancy)

    def statistics(self, parameter: Array) -> tuple[Array, Array]:
        return self.read(lambda scorer, probe, _: scorer.criterion._statistic(probe), parameter)


class LeaveOneOut(Viewer, Validator):
    def _targets(self) -> tuple[Array, ...]:
        return *super()._targets(), self.Y, self.anchor()

    def sums(self, parameter: Array, by_unit: bool) -> tuple[Sums, Array]:
        return self.read(functools.partial(left_out_sums, by_row=by_unit), parameter)


def left_out_sums(scorer: LeaveOneOut, probe: _Probe, targets: Any, by_row: bool = False) -> Sums:
    (_, Y, anchor), view = targets, probe.at()
    r = view.left_out
    assert r is not None
    f = Y - r
    if scorer.reads_faint_fits:
        faint = jnp.where(view.dof > 1000 * eps(view.dof), f, jnp.nan) if view.faint is None else view.faint
        f = jnp.where(view.dof < 0.5, jnp.where(jnp.isinf(probe.filter._parameter), 0, faint), f)
    return scorer.summed(f, Y, probe.weights, anchor, by_row, r)
