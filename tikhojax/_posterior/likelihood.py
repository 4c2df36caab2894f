"""A loss as the likelihood of one problem: its deviance, its dispersion and its restricted form."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._backend.linalg import inner
from .._base.arrays import where
from .._base.record import Record
from .._jax.derivatives import frozen
from .._model.data import Data
from ..losses import Loss


class Likelihood(Record):
    """A row has the density exp(−sℓ/φ), or exp(−sℓ/2φ) if the loss is `_gaussian`, for a dispersion φ.

    Below, `misfit` is the mean `_excess` of the loss, and `objective` is that plus the penalty.
    """

    loss: Loss
    sample_weight: Float[Array, " n"]
    n: Float[Array, ""]  # The rows that have weight.
    free: Float[Array, ""]  # The unpenalized dimensions, of all outputs together.

    @staticmethod
    def of(loss: Loss, data: Data, free: Array | int) -> "Likelihood":
        s = jnp.ones(len(data), data.dtype) if data.sample_weight is None else data.sample_weight
        return Likelihood(loss, s, data.count.astype(s.dtype), jnp.asarray(free, s.dtype))

    @property
    def total(self) -> Float[Array, ""]:
        return jnp.sum(self.sample_weight)

    def deviance(self, misfit: Float[Array, ""], Y: Float[Array, "c n"]) -> Float[Array, ""]:
        """Over n. A Gaussian's is the mean squared residual, whatever the weights sum to."""
        if self.loss._gaussian:
            return misfit
        return 2 * (self.total * misfit - jnp.sum(inner(self.sample_weight, self.loss._least(Y)))) / self.n

    def dispersion(self, objective: Float[Array, ""], Y: Float[Array, "c n"]) -> Float[Array, ""]:
        """That at which the evidence is greatest."""
        if self.loss._gaussian:
            return self.total * objective / (self.n - self.free)
        return jnp.exp(-self._log_precision(objective, Y))

    def restricted(self, objective: Array, volume: Array, Y: Float[Array, "c n"]) -> Float[Array, ""]:
        """Minus the log of the evidence at that dispersion, for a loss that is not `_gaussian`."""
        return self._at(objective, Y, self._log_precision(objective, Y)) + volume / 2

    def _at(self, objective: Array, Y: Float[Array, "c n"], log_precision: Array) -> Float[Array, ""]:
        precision, live = jnp.exp(log_precision), self.sample_weight > 0
        rows = live * self.loss._saturated(Y, where(live, self.sample_weight, 1) * precision)
        flat = self.free * (log_precision - jnp.log(jnp.pi)) / 2
        return self.total * objective * precision + jnp.sum(rows) + flat

    def _log_precision(self, objective: Float[Array, ""], Y: Float[Array, "c n"]) -> Float[Array, ""]:
        if not self.loss._dispersed:
            return jnp.zeros_like(objective)

        def newton(args: tuple[Likelihood, Array, Array], x: Array) -> Array:
            self, objective, Y = args
            slope, curvature = jax.jvp(
                jax.grad(lambda x: self._at(objective, Y, x)), (x,), (jnp.ones_like(x),)
            )
            return x - jnp.clip(slope / curvature, -1, 1)

        # A Gaussian's is within a factor 2. One more step from the minimum has its first derivative, and so
        # gives the evidence its first three.
        args = self, objective, Y
        start, still = frozen((jnp.log((self.n - self.free) / (2 * self.total * objective)), args))
        return newton(args, lax.fori_loop(0, 6, lambda _, x: newton(still, x), start))
