"""The posterior of a fit that a fast transform diagonalizes."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._backend.linalg import abs2, safe_divide, safe_sqrt
from .._base.arrays import where
from .._dense.factor import ABSENT, NULL
from .._jax.derivatives import frozen
from .._model.harmonics import Harmonics
from .._model.predictor import Predictor
from .._model.uncertainty import NewRows, Pairs, Posterior
from ..operators import Convolution
from ..penalties import Penalty
from .transform import Diagonalized, Symbols


class FromTransform(Posterior):
    """As `FromFactor`. The eigenvalues are found anew from the psf, which carries their derivatives."""

    X: Convolution
    penalty: Penalty | None
    spare: Float[Array, ""]
    intercept: bool = eqx.field(static=True)

    def _factored(self, lam: Float[Array, " l"]) -> tuple[Symbols, Diagonalized, Float[Array, "l 1"]]:
        symbols = Symbols.of(self.X, self.penalty, self.intercept)
        factor = Diagonalized.from_symbols(Harmonics.of(self.X), frozen(symbols))
        return symbols, factor, factor.finite(lam)[:, None]

    def noise(self, lam: Array) -> Array:
        return safe_sqrt(len(self.X) / self.spare)

    def dof(self, lam: Array) -> Array:
        symbols, _, lam = self._factored(lam)
        return len(self.X) - self.spare + jnp.sum(safe_divide(symbols.mu, symbols.mu + lam), -1)

    def covariance(
        self, predictor: Predictor, lam: Array, pairs: Pairs, estimated: bool, new: NewRows
    ) -> Array:
        ((h, omega, _), factor, lam), n = self._factored(lam), len(self.X)
        null, mean = factor.kind == NULL, self.intercept * jnp.sum(self.X.psf) / n
        gains = safe_divide((factor.kind != ABSENT) & ~(null & (lam == 0)), abs2(h) + lam * omega)

        def at(X: Array, _: Array | None) -> Array:
            x = jnp.conj(X) - mean
            # With no prior at all, nothing is known along a direction that the data do not see.
            z = null * factor.denoised(frozen(x))
            unseen, spread = pairs.inner(z, z).real, pairs.weighted(factor.harmonics.analyse(x), gains)
            endless = pairs.spread(lam[:, 0] == 0) & (unseen != 0)
            spread = where(endless, jnp.copysign(jnp.inf, unseen), spread)
            return (spread + self.intercept) / (self.spare if estimated else n)

        return new.each(at)
