"""The criteria that choose many λ, as functions of a Laplace approximation."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._base.derivatives import frozen
from .._base.record import Record
from ..criteria import GCV, UPRE, Criterion, Evidence
from ..losses import Loss
from .laplace import Laplace


def check(criterion: Criterion, loss: Loss) -> None:
    """Raise unless this criterion can choose many λ for this loss."""
    advice = "to choose a λ for each term of a Sum. To choose one λ for all, give the Sum `weights`"
    if not isinstance(criterion, Evidence | GCV | UPRE):
        raise ValueError(
            f"`criterion` must be Evidence, GCV or UPRE, not {type(criterion).__name__}, {advice}."
        )
    if not (loss._quadratic or loss._likelihood):
        raise ValueError(
            f"`loss` must be Squared, Logistic, Poisson or Gamma, not {type(loss).__name__}, {advice}."
        )


class Score(Record):
    """A criterion, and what it reads besides the fit. Targets lead every array of a `Laplace`."""

    criterion: Any
    loss: Loss
    n: Float[Array, ""]  # The rows that have weight.
    free: Float[Array, ""]
    unit: Float[Array, ""] | float  # What y has been divided by.
    Y: Float[Array, "t n"]
    sample_weight: Float[Array, " n"]

    def __call__(self, fit: Laplace) -> Float[Array, ""]:
        """The score, of the rescaled targets."""
        if isinstance(self.criterion, Evidence):
            return jnp.mean(jax.vmap(self._evidence)(fit, self.Y)) / self.n
        misfit = 2 * fit.misfit * self._exposure / self.n if self.loss._likelihood else fit.misfit
        if isinstance(self.criterion, GCV):
            return jnp.mean(jnp.where(fit.dof < self.n, misfit / (1 - fit.dof / self.n) ** 2, jnp.inf))
        return jnp.mean(misfit + self._variance * (2 * fit.dof / self.n - 1))

    def nats(self, fit: Laplace) -> Float[Array, ""]:
        """The score on the scale of a log likelihood, where one tolerance suits all."""
        if isinstance(self.criterion, Evidence):
            return self.n * self(fit)
        # UPRE is at least −noise².
        return self.n / 2 * jnp.log(self(fit) + (self._variance if isinstance(self.criterion, UPRE) else 0))

    def dispersion(self, fit: Laplace) -> Float[Array, " t"]:
        """That of a likelihood, at which the evidence is greatest."""
        return jnp.exp(-jax.vmap(self._log_precision)(fit, self.Y))

    @property
    def _exposure(self) -> Float[Array, ""]:
        return jnp.sum(self.sample_weight)

    @property
    def _variance(self) -> Float[Array, ""]:
        return (self.criterion.noise / self.unit) ** 2

    def _evidence(self, fit: Laplace, y: Float[Array, " n"]) -> Float[Array, ""]:
        """Minus the log of the restricted likelihood, at the best dispersion."""
        if not self.loss._quadratic:
            return self._restricted(fit, y, self._log_precision(fit, y))
        spare = self.n - self.free
        variance = self.n / spare * fit.objective
        return (fit.volume + spare * (1 + jnp.log(2 * jnp.pi * variance) + 2 * jnp.log(self.unit))) / 2

    def _restricted(self, fit: Laplace, y: Float[Array, " n"], log_precision: Array) -> Float[Array, ""]:
        precision, live = jnp.exp(log_precision), self.sample_weight > 0
        rows = live * self.loss._saturated(y, jnp.where(live, self.sample_weight, 1) * precision)
        flat = self.free * (log_precision - jnp.log(jnp.pi))
        return self._exposure * fit.objective * precision + jnp.sum(rows) + (fit.volume + flat) / 2

    def _log_precision(self, fit: Laplace, y: Float[Array, " n"]) -> Float[Array, ""]:
        if not self.loss._dispersed:
            return jnp.zeros_like(fit.objective)

        def newton(args: tuple[Score, Laplace, Array], x: Array) -> Array:
            score, fit, y = args
            slope, curvature = jax.jvp(
                jax.grad(lambda x: score._restricted(fit, y, x)), (x,), (jnp.ones_like(x),)
            )
            return x - jnp.clip(slope / curvature, -1, 1)

        # A Gaussian's is within a factor 2. One more step from the minimum has its first derivative, and so
        # gives the score its first three.
        args = self, fit, y
        start, still = frozen((jnp.log((self.n - self.free) / (2 * self._exposure * fit.objective)), args))
        return newton(args, lax.fori_loop(0, 6, lambda _, x: newton(still, x), start))
