"""Fit on some rows and score on others: `Holdout`, and each fold of `KFold`."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact, Int

from .._base import arrays
from .._base.batching import anywhere, in_chunks
from .._base.derivatives import frozen, known
from .._base.status import Status, flag, worst
from .._linear.factor import Factors
from .._linear.spectrum import filter_status, form_of
from .._model.expanded import expanded
from .._model.fit import Fit, Model, assemble
from .._model.problem import Problem, as_targets
from .._numerics.linalg import times
from .._solvers.ridge import solve_ridge
from ..filters import Filter, Tikhonov
from ..losses import Squared
from . import fractions
from .fitting import fit_path, predictions
from .forecast import can_forecast, forecast
from .scorer import over_grid
from .validation import Sums, Validator


class Rows(NamedTuple):
    """Rows to be scored."""

    X: Any
    Y: Inexact[Array, "t k"]
    weights: Float[Array, " k"]
    anchor: Inexact[Array, "t 2"]


class Split(eqx.Module):
    """A problem to fit, with its factors if it has any, and the rows to score it on."""

    train: Problem
    factors: Factors | None
    Y: Inexact[Array, "t n"]  # Cleaned.
    filter: Filter  # With a parameter of shape (l, #t).
    test: Rows


class Refitter(Validator):
    needs_rows: ClassVar[bool] = False

    @property
    def points(self) -> int:
        return 96

    @property
    def spectral(self) -> bool:
        """Whether each fit is a filter on one factorization, which is then made in advance."""
        factorable = not self.problem.matrix_free and self.problem.method not in ("cholesky", "cg")
        return factorable and isinstance(self.loss, Squared) and not self.filter._depends_on_y

    def score_split(self, split: Split, by_row: bool) -> tuple[Sums, Int[Array, "l #t"]]:
        """The sums over the test rows."""
        count, rows = len(split.filter._parameter) * len(split.test.Y), len(split.test.weights)
        factors = split.factors
        if factors is None or factors.triangular is not None or count < rows or not can_forecast(split.train):
            return self._by_fits(split, by_row)
        # With so many fits it is cheaper to take the test rows to the modes than the modes to the features.
        sums = frozen(self)._by_modes(frozen(split), by_row)
        sums = known(lambda args: args[0]._by_fits(args[1], by_row)[0], (self, split), sums)
        return sums, filter_status(factors, split.filter, null_matters=split.train.kernel is not None)

    def _by_fits(self, split: Split, by_row: bool) -> tuple[Sums, Array]:
        train, factors, test = split.train, split.factors, split.test
        paired, y = split.filter._parameter.shape[1] > 1, split.Y.T.reshape(-1, *self.y.shape[1:])

        def fit(parameter: Array) -> Fit:
            filter = split.filter._with(parameter if paired else parameter[:, 0])
            return fit_path(train, factors, y, filter, self.loss, paired, self.limit)

        if self.spectral and isinstance(split.filter, Tikhonov):  # The same, without checking the data again.
            assert factors is not None
            form, Y = form_of(train), train.beyond_prior(split.Y)

            def fit(parameter: Array) -> Fit:
                solution, status = solve_ridge(train, form, factors, Y, parameter)
                return assemble(train, solution, parameter, status, one_target=False)

        def chunk(parameter: Array) -> tuple[Sums, Array]:
            found = fit(parameter)
            sums = self.summed(predictions(found, test.X), test.Y, test.weights, test.anchor, by_row)
            return sums, jnp.broadcast_to(found.status[:, None], parameter.shape)

        size = self.pairs(max(*train.X.shape, len(test.weights))) // len(test.Y)
        return in_chunks(chunk, split.filter._parameter, max(size, 1))

    def _by_modes(self, split: Split, by_row: bool) -> Sums:
        train, factors, test = split.train, split.factors, split.test
        assert factors is not None
        design = Model.of(train).design(test.X)
        vectors, coordinates, base = forecast(form_of(train), factors, train.beyond_prior(split.Y), design)
        if train.prior_mean is not None:
            base += times(design, train.prior_mean)

        def reader(targets: tuple[Array, ...]) -> Callable[[Array], Sums]:
            coordinates, base, Y, anchor = targets

            def one(parameter: Array) -> Sums:
                f = times(vectors, factors.gains(split.filter._with(parameter)) * coordinates)
                return self.summed(base + f, Y, test.weights, anchor, by_row, (Y - base) - f)

            return one

        grid, pairs = split.filter._parameter, self.pairs(max(vectors.shape))
        by_predictions = lambda: over_grid(reader, (coordinates, base, test.Y, test.anchor), grid, pairs)  # noqa: E731
        quadratic = isinstance(split.filter, Tikhonov) and self.metric._squared and not by_row
        if not (quadratic and fractions.pays(len(vectors), len(factors.mu), len(test.Y), len(grid))):
            return by_predictions()
        error, sure = fractions.squared_errors(
            factors, vectors, coordinates, test.Y - base, test.weights, grid, pairs
        )
        weight, _, *others = self.summed(base, test.Y, test.weights, test.anchor, False)
        sums = tuple(jnp.broadcast_to(x, error.shape) for x in (weight, error, *others))
        return lax.cond(anywhere(~sure), by_predictions, lambda: sums)


class HeldOut(Refitter):
    def prepared(self, parameter: Array) -> Self:
        return self.factored(parameter) if self.spectral else self

    def _test(self) -> tuple[Problem, Array]:
        """The held-out rows as a problem of their own, so that they are cleaned and checked as any are."""
        held, problem = self.criterion, self.problem
        features, columns = problem.inputs
        if held.X.shape[1] != columns:
            raise ValueError(
                f"Holdout's `X` must have {columns} columns, as in training; got shape {held.X.shape}."
            )
        y = as_targets(held.y, len(held.X), problem.dtype)
        if y.shape[1:] != self.y.shape[1:]:
            raise ValueError(f"Holdout's `y` must have shape {(len(y), *self.y.shape[1:])}, got {y.shape}.")
        test = expanded(Problem(held.X, held.sample_weight, None, features, None, None, False, "auto"))
        test = test.cleaned()
        return test, test.targets(y)

    def sums(self, parameter: Array, by_unit: bool) -> tuple[Sums, Array]:
        test, Y = self._test()
        own = frozen(self.metric._anchor(self.loss, Y, test.weights, self.problem.intercept))
        rows = Rows(test.X, Y, test.weights, jnp.stack([own[:, 0], self.anchor()[:, 1]], -1))
        split = Split(self.problem, self.factors, self.Y, self.filter._with(parameter), rows)
        return self.score_split(split, by_unit)

    def status(self) -> Array:
        test, Y = self._test()
        X = Model.of(self.problem).design(test.X) if self.problem.precomputed else test.X
        X = () if test.matrix_free else X  # Its own status covers an operator.
        return worst(
            super().status(),
            test.status(Y),
            flag(~arrays.all_finite(X), Status.BAD_DATA),
            self.metric._status(self.loss, Y, test.weights > 0),
        )
