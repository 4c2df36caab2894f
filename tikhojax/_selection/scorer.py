"""What `evaluate` and `select` need of a problem: scores along a grid, a range to search, and a fit."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int

from .._base.arrays import eps
from .._base.batching import in_batches, in_chunks
from .._base.derivatives import frozen, known
from .._base.status import Status, flag, worst
from .._linear.factor import ACTIVE, NULL, Factors
from .._linear.spectrum import data_status, form_of
from .._model.fit import Fit
from .._model.problem import Problem
from .._numerics.linalg import inner, safe_divide
from ..criteria import QuasiOptimality
from ..filters import Filter
from ..losses import Absolute, Huber, Loss, Squared
from .fitting import fit_path
from .scan import scan

_ABOVE = 1e4  # A search reaches this far above μmax, where the fit is all but the unpenalized part.


class Scorer(eqx.Module):
    """One way to score a cleaned problem. A parameter of shape (l, 1) is shared by the targets."""

    problem: Problem
    factors: Factors | None
    y: Inexact[Array, "n *t"]
    loss: Loss
    criterion: Any  # A `Criterion`, of the kind that the subclass serves.
    filter: Filter  # Its first field is replaced by each parameter in turn.
    batch_size: int | None = eqx.field(static=True)
    limit: int | None = eqx.field(static=True, default=None)  # A bound on a Krylov filter's steps.

    needs_rows: ClassVar[bool] = True  # Whether the factors must serve `Form.modes`.

    @abc.abstractmethod
    def statistics(self, parameter: Array) -> tuple[Float[Array, "l t"], Int[Array, "l #t"]]:
        """The criterion's statistic for each parameter and target, and its status."""

    def standard_error(self, parameter: Array, per_target: bool) -> Float[Array, " #t"]:
        """That of the score at one parameter, of shape (1, #t)."""
        raise ValueError(
            f"`rule='one_se'` cannot be combined with `criterion` {type(self.criterion).__name__}: only "
            "cross-validation and hold-out scores have a standard error."
        )

    def prepared(self, parameter: Array) -> Self:
        """This scorer, having done the work that all of these parameters, and the final fit, can share."""
        return self

    def factored(self, parameter: Array) -> Self:
        """This scorer, with factors of the whole problem that are accurate for these parameters."""
        if self.factors is not None:
            return self
        problem, rows = self.problem, self.needs_rows or not isinstance(self.loss, Squared)
        method = "gram" if problem.method == "cholesky" else problem.method
        Y = problem.beyond_prior(self.Y)
        factors = form_of(problem).factor(self.filter._with(parameter), Y, method, rows=rows)
        return dataclasses.replace(self, factors=factors)

    def search(self) -> tuple[Self, Float[Array, " l"]]:
        """This scorer prepared for any λ, and a geometric grid over all that the spectrum resolves."""
        if self.problem.matrix_free:
            return self, scan(frozen(self))
        self = self.factored(jnp.zeros(2, self.problem.dtype))  # One λ alone would get a Cholesky factor.
        factors = self.factors
        assert factors is not None
        mu = known(lambda p: form_of(p[0]).live_eigenvalues(p[1]), (self.problem, factors), factors.mu)
        top = jnp.where(factors.mu[0] > 0, mu[0], 1)
        lowest = jnp.min(jnp.where(factors.kind == ACTIVE, factors.mu, factors.top))
        bottom = jnp.where(lowest > 0, mu[jnp.maximum(factors.count(ACTIVE) - 1, 0)], 0)
        blurred = (lowest < 2 * factors.floor) | (self.problem.kernel is not None) & (factors.count(NULL) > 0)
        floor = jnp.where(blurred, (2 * factors.floor - jnp.minimum(lowest, 0)) / factors.top, 0) * top
        return self, self.spanning(jnp.where(factors.mu[0] > 0, bottom, 1), top, floor)

    def spanning(self, bottom: Array, top: Array, floor: Array) -> Float[Array, " l"]:
        """A geometric grid around the eigenvalues from `bottom` to `top`, with no λ below `floor`."""
        if isinstance(self.criterion, QuasiOptimality):  # It falls to 0 on both sides of the spectrum.
            low, high, count = jnp.maximum(bottom, floor), top, self.points
        elif isinstance(self.loss, Squared):
            # With little noise the best λ lies far below μmin, and its bias still shows.
            low, high, count = jnp.maximum(bottom * eps(top) ** 0.75, floor), top * _ABOVE, self.points
        else:
            scale = self._curvature() / 2
            low, high, count = scale * jnp.maximum(bottom / _ABOVE, floor), scale * top * _ABOVE, 48
        low, high = jnp.log(jnp.maximum(low, jnp.finfo(top.dtype).tiny * _ABOVE)), jnp.log(high)
        return jnp.exp(low + (high - low) * jnp.linspace(0, 1, count, dtype=top.dtype))

    @property
    def points(self) -> int:
        """How many λ a search can afford."""
        return 128

    def _curvature(self) -> Float[Array, ""]:
        """A typical second derivative of the loss, which converts an eigenvalue into a λ."""
        Y, p = self.loss._encode(self.Y), self.problem.weights
        if isinstance(self.loss, Absolute | Huber):
            start = jnp.sum(p * Y, -1, keepdims=True) * self.problem.intercept + jnp.zeros_like(Y)
            slope, spread = (jnp.sum(inner(x, p * x)) for x in (self.loss._slope(start, Y), Y - start))
            curvature = jnp.sqrt(safe_divide(slope, spread))
        else:
            curvature = jnp.mean(jnp.sum(p * self.loss._curvature(jnp.zeros_like(Y), Y), -1))
        return jnp.where(curvature > 0, curvature, 1)

    def fit(self, parameter: Array, per_target: bool) -> Fit:
        """The fit to all rows."""
        return fit_path(
            self.problem,
            self.factors,
            self.y,
            self.filter._with(parameter),
            self.loss,
            per_target,
            self.limit,
        )

    def status(self) -> Int[Array, ""]:
        """The status of the data and the options."""
        problem, Y = self.problem, self.Y
        unfactored = problem.matrix_free or problem.method == "cg"
        return worst(
            problem.status(Y) if unfactored else data_status(problem, form_of(problem), Y),
            self.loss._status(Y, problem.weights > 0),
            flag(~self.criterion._is_valid(), Status.BAD_PARAMETER),
        )

    @property
    def analytic(self) -> bool:
        """Whether a polynomial in log λ follows the statistic to the last digit, over a short stretch."""
        return False

    @property
    def stepwise(self) -> bool:
        """Whether the statistic is piecewise constant, so that there is nothing to polish."""
        return False

    @property
    def Y(self) -> Inexact[Array, "t n"]:
        return self.problem.targets(self.y)

    def pairs(self, rows: int) -> int:
        """How many pairs of a parameter and a target to work on at once, if each takes so many rows."""
        entries = 2**22 if jax.default_backend() == "cpu" else 2**27
        return self.batch_size or max(entries // rows, min(self.problem.X.shape[1] // 2, rows), 1)

    def scores(self, parameter: Array, per_target: bool) -> tuple[Array, Array]:
        """The statistics and statuses, of shape (l, t) if `per_target`, else pooled to (l, 1)."""
        statistic, status = self.statistics(parameter)
        status = jnp.broadcast_to(worst(status, self.status()), statistic.shape)
        if not per_target:
            statistic, status = jnp.mean(statistic, 1, keepdims=True), jnp.max(status, 1, keepdims=True)
        return statistic, worst(
            status, flag(~(statistic > -jnp.inf) & (status == Status.OK), Status.OUT_OF_RANGE)
        )


def over_grid(
    reader: Callable[[Any], Callable[[Array], Any]], targets: Any, parameter: Array, pairs: int
) -> Any:
    """`reader(some targets)(one parameter)` for all of both, as arrays of shape (l, t, ...).

    `targets` is a pytree with the targets on its leading axes. At most `pairs` pairs are held at once.
    """
    if parameter.shape[1] == 1:
        size = min(len(jax.tree.leaves(targets)[0]), pairs)
        chunk = lambda some: _swap(in_batches(reader(some), parameter[:, 0], pairs // size))  # noqa: E731
        return _swap(in_chunks(chunk, targets, size))

    def one(item: tuple[Any, Array]) -> Any:
        out = in_batches(reader(jax.tree.map(lambda x: x[None], item[0])), item[1], pairs)
        return jax.tree.map(lambda x: x[:, 0], out)

    return _swap(in_batches(one, (targets, parameter.T), max(pairs // len(parameter), 1)))


def _swap(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), tree)
