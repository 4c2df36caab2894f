"""Whether a linear problem is well posed."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._backend import factorizations, linalg
from .._base import arrays
from .._base.arrays import where, within
from .._base.status import Status, flag, is_bad, poison, report, worst
from .._jax.derivatives import no_derivative
from .._jax.jit import compiled
from .._model.checks import as_inputs, as_targets
from .._solvers.spectrum import Spectrum, decompose


class Diagnosis(NamedTuple):
    """Hadamard's three conditions for Xw = y, and the figures behind them.

    Attributes:
        exists: whether some w meets y, to within its noise.
        unique: whether the columns of X are independent, as far as the dtype can tell.
        stable: whether the noise in y, however it falls, moves the least w by less than its own size.
        residual: the least ‖Xw − y‖/‖y‖, at worst over the targets.
        rank: the number of independent columns.
        amplification: σmax/σmin within that rank: the most by which a relative error in y can grow.
    """

    exists: Bool[Array, ""]
    unique: Bool[Array, ""]
    stable: Bool[Array, ""]
    residual: Float[Array, ""]
    rank: Int[Array, ""]
    amplification: Float[Array, ""]

    @property
    def well_posed(self) -> Bool[Array, ""]:
        """Whether all three hold."""
        return self.exists & self.unique & self.stable


def diagnose(X: Any, y: Any, *, level: Any = 1e-3) -> Diagnosis:
    """Whether Xw = y is well posed, when y is known to a relative error of `level`. It has no derivatives.

    In finite dimensions every solution is continuous in y, so stability is a matter of degree: here,
    amplification · level < 1. For kernel interpolation pass `kernel(X, X)`, and for features `features(X)`.

    >>> import tikhojax as tj
    >>> A, b, _ = tj.datasets.deriv2(64)
    >>> print(*tj.theory.diagnose(A, b)[:3])
    True True False
    """
    dtype = arrays.precision(X=X, y=y)
    X = as_inputs(X, "X", dtype)
    y, level = as_targets(y, len(X), dtype), within(level, "level", "between 0 and 1", dtype)
    X, y, level = no_derivative("derivatives of `diagnose`", (X, y, arrays.as_scalar(level, "level", dtype)))
    diagnosis, status = _diagnose(decompose(X), X, y.reshape(len(y), -1).T, level)
    report(status, "diagnose")
    return diagnosis


@compiled()
def _diagnose(spectrum: Spectrum, X: Array, Y: Array, level: Array) -> tuple[Diagnosis, Array]:
    status = worst(spectrum.status, flag(~arrays.all_finite(Y), Status.BAD_DATA))
    rank, sound = spectrum.rank, ~is_bad(status) & ~jnp.isnan(level)
    # A projection, since Xw − y would drown in the rounding of a huge w.
    U = factorizations.svd(linalg.safe_divide(X, jnp.max(jnp.abs(X), 0)))[0]
    U, Y = U * (jnp.arange(U.shape[1]) < rank), linalg.safe_divide(Y, jnp.max(jnp.abs(Y), 1, keepdims=True))
    left = Y - linalg.times(U, linalg.adjoint_times(U, Y))
    residual = jnp.sqrt(jnp.max(linalg.safe_divide(linalg.inner(left, left), linalg.inner(Y, Y))))
    growth = where(rank > 0, jnp.sqrt(spectrum.condition_number), 1)
    residual, growth = poison((residual, growth), ~sound)
    verdicts = residual <= level, sound & (rank == X.shape[1]), growth * level < 1
    return Diagnosis(*verdicts, residual, rank, growth), status
