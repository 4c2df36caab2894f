"""What the criteria that hold rows out have in common: a metric, summed over rows and then finished."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int

from .._base.derivatives import frozen
from .._base.status import worst
from .._numerics.linalg import safe_divide, safe_sqrt
from ..metrics import _MeanLoss, _Metric
from .scorer import Scorer

Sums = tuple[Inexact[Array, "l t *units"], ...]  # The weight, and then each of the metric's terms.


class Validator(Scorer):
    @abc.abstractmethod
    def sums(self, parameter: Array, by_unit: bool) -> tuple[Sums, Int[Array, "l #t"]]:
        """The weighted sums over held-out rows, and the status. `by_unit` keeps each fold, or row, apart."""

    @property
    def metric(self) -> _Metric:
        metric = self.criterion.metric or self.loss
        return metric if isinstance(metric, _Metric) else _MeanLoss(metric)

    @property
    def analytic(self) -> bool:
        return self.metric._analytic and _MeanLoss(self.loss)._analytic

    @property
    def stepwise(self) -> bool:
        return self.metric._stepwise

    @property
    def reads_faint_fits(self) -> bool:
        """Whether a large λ leaves an f that matters, but that y − residual would lose to rounding."""
        return self.metric._scale_free and not self.problem.intercept and self.problem.prior_mean is None

    def anchor(self) -> Inexact[Array, "t 2"]:
        return frozen(self.metric._anchor(self.loss, self.Y, self.problem.weights, self.problem.intercept))

    def summed(
        self, f: Array, Y: Array, weights: Array, anchor: Array, by_row: bool, r: Array | None = None
    ) -> Sums:
        """The sums for the predictions f of the targets Y. `r` is Y − f, if that is known better."""
        terms = self.metric._terms(f, Y - f if r is None else r, Y, anchor)
        shape = jnp.broadcast_shapes(*(term.shape for term in terms))
        if by_row:
            return tuple(jnp.broadcast_to(weights * term, shape) for term in (1, *terms))
        return tuple(jnp.broadcast_to(jnp.sum(weights * term, -1), shape[:-1]) for term in (1, *terms))

    def _finished(self, sums: Any) -> Float[Array, "l t"]:
        return self.metric._finish(*(total / sums[0] for total in sums[1:]))

    def statistics(self, parameter: Array) -> tuple[Array, Array]:
        sums, status = self.sums(parameter, False)
        return self._finished(sums), status

    def standard_error(self, parameter: Array, per_target: bool) -> Array:
        """The spread of the units' scores over the root of their number, by the delta method."""
        units, _ = self.sums(parameter, True)
        totals = tuple(jnp.sum(x, -1) for x in units)
        pull = jax.vmap(lambda unit: jax.jvp(self._finished, (totals,), (unit,))[1][0], -1, -1)(units)
        pull = pull if per_target else jnp.mean(pull, 0, keepdims=True)
        share = units[0][0, 0] / totals[0][0, 0]
        return safe_sqrt(jnp.sum(safe_divide(pull**2, share), -1) / jnp.maximum(jnp.sum(share > 0) - 1, 1))

    def status(self) -> Array:
        return worst(super().status(), self.metric._status(self.loss, self.Y, self.problem.weights > 0))
