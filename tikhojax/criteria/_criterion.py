"""What a criterion is, and what it may read of a fit."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact

from .._backend.linalg import inner
from .._base import arrays
from .._dense.diagnostics import View
from .._jax.closure import is_own
from ..filters import Filter, _Stepped
from ..losses import Loss
from ..losses._regression import _Square


class Diagnostics(NamedTuple):
    """One fit of one target under the squared loss. What a criterion does not read is never computed.

    Attributes:
        misfit: the weighted mean squared residual.
        squared_norm: ‖f‖², as the penalty measures it.
        dof: the effective degrees of freedom, the unpenalized ones included.
        n: the number of rows of positive weight.
        residual: y − f at each row.
        leverage: ∂fᵢ/∂yᵢ at each row.
        weights: each row's share of the mean. They sum to 1.
    """

    misfit: Float[Array, ""]
    squared_norm: Float[Array, ""]
    dof: Float[Array, ""]
    n: Float[Array, ""]
    residual: Inexact[Array, " n"]
    leverage: Float[Array, " n"]
    weights: Float[Array, " n"]


class _Probe(NamedTuple):
    """A filter with a scalar parameter, and the means to look at its fit and at its neighbours'."""

    view: Callable[[Filter], View]
    filter: Filter
    weights: Float[Array, " n"]
    n: Float[Array, ""]
    top: Float[Array, ""]  # The largest eigenvalue.
    unit: Float[Array, ""] | float = 1.0  # What y has been divided by.
    free: Array | int = 0  # The dimension of the unpenalized part, if the problem has been factored.

    @staticmethod
    def of(view: View, n: Array, unit: Array | float, free: Array | int = 0) -> "_Probe":
        """For the criteria that read the totals of one fit."""
        unknown: Any = None
        return _Probe(lambda _: view, unknown, unknown, n, unknown, unit, free)

    def at(self, parameter: Array | None = None) -> View:
        view = self.view(self.filter if parameter is None else self.filter._with(parameter))
        if view.misfit is not None:
            return view
        misfit, gcv = (inner(e, self.weights * e) for e in (view.residual, view.inflated))
        return view._replace(misfit=misfit, gcv=gcv)

    @property
    def discrete(self) -> bool:
        return not eqx.is_inexact_array(self.filter._parameter)

    def neighbours(self) -> tuple[Array, Array]:
        """The more and the less regularized count next to this one: a factor 2 away for slow iterations."""
        k = self.filter._parameter
        return (k // 2, 2 * k) if isinstance(self.filter, _Stepped) else (jnp.maximum(k - 1, 0), k + 1)


class Criterion(eqx.Module):
    """A score of one fit. A subclass defines `__call__`."""

    _reads_dof: ClassVar[bool] = True
    _reads_spectrum: ClassVar[bool] = False  # Whether a Cholesky factor will not do.
    _reads_rank: ClassVar[bool] = False  # Whether it jumps with the rank of the penalty.
    _by_products: ClassVar[bool] = False  # Whether Krylov runs can give all that it reads.
    _by_laplace: ClassVar[bool] = False  # Whether it serves any smooth loss, by Laplace's approximation.
    _holds_out: ClassVar[bool] = False  # Whether it scores rows by a model that has not seen them.
    _analytic: ClassVar[bool] = False  # Whether a polynomial in log λ follows it to the last digit.
    _level: ClassVar[float | None] = None  # If set, the best parameter is where the statistic equals it.

    @abc.abstractmethod
    def __call__(self, fit: Diagnostics, /) -> Float[Array, ""]:
        """The score."""

    @property
    def _holds_code(self) -> bool:
        return not is_own(self) and type(self).__call__ is not _not_called

    def _on_trial(self, problem: Any) -> Array:
        """A score of made-up numbers. See `outside_state`."""
        residual, weights = problem.data.Y[0], problem.data.weights
        one = weights[0]
        return self(Diagnostics(one, one, one, one, residual, weights, weights))

    def _refuse(self, what: str, value: Any, advice: str) -> ValueError:
        names = f"`criterion` {type(self).__name__} cannot be combined with `{what}` {type(value).__name__}"
        return ValueError(f"{names}: {advice}.")

    def _check(self, filter: Filter, loss: Loss) -> None:
        """Raise unless this criterion has a meaning for the filter and the loss."""
        if not isinstance(loss, _Square) and not (self._by_laplace and loss._smooth):
            kind = "a smooth loss. Use" if self._by_laplace else "the squared loss. Use ApproximateLOO,"
            raise self._refuse("loss", loss, f"it is for {kind} KFold or Holdout")
        if self._reads_dof and filter._depends_on_y:
            advice = (
                "that fit is not linear in y and has no degrees of freedom. Use Discrepancy, KFold or Holdout"
            )
            raise self._refuse("grid", filter, advice)

    def _degree(self, loss: Loss) -> int | None:
        """The power of y's unit that restores a score of rescaled targets, or None if none does."""
        return None

    def _is_valid(self) -> Bool[Array, ""]:
        return jnp.array(True)

    def _statistic(self, probe: _Probe) -> Float[Array, " t"]:
        """What is averaged over the targets, and polished: a smooth function of the parameter."""
        view = probe.at()

        def one(misfit: Array, squared_norm: Array, residual: Array) -> Array:
            score = self(
                Diagnostics(misfit, squared_norm, view.dof, probe.n, residual, view.leverage, probe.weights)
            )
            return arrays.as_scalar(score, "criterion(fit)", misfit.dtype)

        return jax.vmap(one)(view.misfit, view.squared_norm(view.vector), view.residual)

    def _finish(self, statistic: Float[Array, "*s"]) -> Float[Array, "*s"]:
        """The score, from the statistic."""
        return statistic

    def _is_doubtful(self, score: Float[Array, "*s"]) -> Bool[Array, "*#s"]:
        """Where a least score is no choice at all."""
        return jnp.array(False)


def _not_called(self: Criterion, fit: Diagnostics, /) -> Array:
    raise TypeError(f"{type(self).__name__} is not called directly: pass it to `evaluate` or `select`.")


class _BuiltIn(Criterion):
    _power: ClassVar[int] = 0

    __call__ = _not_called

    def _degree(self, loss: Loss) -> int | None:
        return self._power if loss._quadratic else None


def _as_key(key: Any) -> Array | None:
    if key is not None and not isinstance(key, jax.Array):
        raise TypeError(f"`key` must be a JAX random key, such as jax.random.key(0); got {key!r}.")
    return key
