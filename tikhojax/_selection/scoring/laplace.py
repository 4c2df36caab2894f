"""`Evidence`, `GCV` and `UPRE` for any smooth loss, as functions of a Laplace approximation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._base.arrays import where
from ..._base.record import Record
from ..._dense.diagnostics import View
from ..._posterior.likelihood import Likelihood
from ...criteria import UPRE, Evidence
from ...criteria._criterion import _Probe


class Laplace(NamedTuple):
    """What the criteria read of one problem. The compiler drops the rest."""

    misfit: Float[Array, ""]  # The mean `_excess` of the loss.
    objective: Float[Array, ""]  # That and the penalty.
    dof: Float[Array, ""]
    volume: Float[Array, ""]  # log det of half the Hessian, less that of the prior's precision.


class Score(Record):
    """A criterion, and what it reads besides the fit."""

    criterion: Any
    likelihood: Likelihood
    unit: Float[Array, ""] | float = 1.0  # What y has been divided by.
    outputs: Float[Array, ""] | float = 1.0  # The directions in which each row is observed.

    def __call__(self, fit: Laplace, Y: Float[Array, "c n"]) -> Float[Array, ""]:
        """The score, of the rescaled targets. The deviance stands in for the squared residual."""
        likelihood = self.likelihood
        if isinstance(self.criterion, Evidence) and not likelihood.loss._gaussian:
            return likelihood.restricted(fit.objective, fit.volume, Y) / likelihood.n
        n, misfit = likelihood.n * self.outputs, likelihood.deviance(fit.misfit, Y) / self.outputs
        gcv = where(fit.dof < n, where(misfit < 0, jnp.nan, misfit) / (1 - fit.dof / n) ** 2, jnp.inf)
        view = View.of(fit.dof, misfit=misfit, gcv=gcv, objective=fit.objective, log_det=fit.volume)
        return self.criterion._statistic(_Probe.of(view, n, self.unit, likelihood.free))

    def pooled(self, fits: Laplace, Y: Float[Array, "t n"]) -> Float[Array, ""]:
        """The mean over the targets, which lead every array."""
        return jnp.mean(jax.vmap(self)(fits, Y[:, None]))

    def nats(self, fits: Laplace, Y: Float[Array, "t n"]) -> Float[Array, ""]:
        """That, on the scale of a log likelihood, where one tolerance suits all."""
        return in_nats(self.criterion, self.pooled(fits, Y), self.likelihood.n, self.unit)


def in_nats(criterion: Any, score: Float[Array, ""], n: Array, unit: Array | float) -> Float[Array, ""]:
    """`Evidence`, or a score like a mean squared error, as minus a log likelihood."""
    if isinstance(criterion, Evidence):
        return n * score
    least = -((criterion.noise / unit) ** 2) if isinstance(criterion, UPRE) else 0
    return n / 2 * jnp.log(jnp.maximum(score - least, jnp.finfo(score.dtype).tiny ** 0.5))
