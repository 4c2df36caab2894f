"""Criteria that score a regularization parameter, for `evaluate` and `select`. Lower is better.

A criterion of your own is a subclass with one method, which reads the `Diagnostics` of a fit:

>>> import jax.numpy as jnp, tikhojax as tj
>>> class AIC(tj.criteria.Criterion):
...     def __call__(self, fit):
...         return jnp.log(fit.misfit) + 2 * fit.dof / fit.n
>>> print(tj.evaluate([[1.0], [1.0]], [0.0, 2.0], 0.0, AIC()).round(3))
1.0
"""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, Int

from ._base import arrays
from ._base.record import set_fields
from ._linear.diagnostics import View
from ._model.checks import as_matrix, as_weights
from ._model.labels import Names, names_of, require_aligned
from ._numerics.linalg import inner, safe_divide, safe_sqrt
from .filters import Cutoff, Filter, Tikhonov, _Stepped
from .losses import Loss, Squared
from .metrics import _Metric

__all__ = [
    "GCV",
    "LOO",
    "UPRE",
    "ApproximateLOO",
    "Criterion",
    "Diagnostics",
    "Discrepancy",
    "Evidence",
    "Holdout",
    "KFold",
    "LCurve",
    "QuasiOptimality",
]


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
    _holds_out: ClassVar[bool] = False  # Whether it scores rows by a model that has not seen them.
    _analytic: ClassVar[bool] = False  # Whether a polynomial in log λ follows it to the last digit.
    _level: ClassVar[float | None] = None  # If set, the best parameter is where the statistic equals it.

    @abc.abstractmethod
    def __call__(self, fit: Diagnostics, /) -> Float[Array, ""]:
        """The score."""

    def _refuse(self, what: str, value: Any, advice: str) -> ValueError:
        names = f"`criterion` {type(self).__name__} cannot be combined with `{what}` {type(value).__name__}"
        return ValueError(f"{names}: {advice}.")

    def _check(self, filter: Filter, loss: Loss) -> None:
        """Raise unless this criterion has a meaning for the filter and the loss."""
        if not isinstance(loss, Squared):
            raise self._refuse(
                "loss", loss, "it is for the squared loss. Use ApproximateLOO, KFold or Holdout"
            )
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


class _BuiltIn(Criterion):
    _power: ClassVar[int] = 0

    def _degree(self, loss: Loss) -> int | None:
        return self._power

    def __call__(self, fit: Diagnostics, /) -> Array:
        raise TypeError(f"{type(self).__name__} is not called directly: pass it to `evaluate` or `select`.")


class _Validation(_BuiltIn):
    """Scores rows by a model that has not seen them. By default the metric is the model's own loss."""

    metric: Any

    _holds_out = True

    def __init__(self, metric: Any = None) -> None:
        if not isinstance(metric, _Metric | None):
            arrays.require(metric, Loss, "metric", "tj.losses.Absolute(), or a score such as tj.metrics.R2()")
        self.metric = metric

    def _check(self, filter: Filter, loss: Loss) -> None:
        pass

    def _degree(self, loss: Loss) -> int | None:
        return (self.metric or loss)._degree if loss._quadratic else None


class LOO(_Validation):
    """Leave-one-out cross-validation of ridge: exact, and for the price of one fit."""

    __init__ = _Validation.__init__

    def _check(self, filter: Filter, loss: Loss) -> None:
        if not isinstance(loss, Squared):
            raise self._refuse("loss", loss, "it is exact for ridge only. Use ApproximateLOO or KFold")
        if not isinstance(filter, Tikhonov):
            raise self._refuse("grid", filter, "it is exact for ridge only. Use KFold or GCV")


class ApproximateLOO(_Validation):
    """Leave-one-out for a smooth loss, by one Newton step from the fit to all rows. Exact for ridge."""

    __init__ = _Validation.__init__

    def _check(self, filter: Filter, loss: Loss) -> None:
        if not loss._smooth:
            raise self._refuse("loss", loss, "a Newton step needs a smooth loss. Use KFold")
        if not isinstance(filter, Tikhonov):
            raise self._refuse("grid", filter, "it needs a penalty. Use KFold or GCV")


def _as_key(key: Any) -> Array | None:
    if key is not None and not isinstance(key, jax.Array):
        raise TypeError(f"`key` must be a JAX random key, such as jax.random.key(0); got {key!r}.")
    return key


class KFold(_Validation):
    """Cross-validation in k folds, with λΣs held fixed as rows leave.

    Args:
        k: the number of folds, by default 5. They are contiguous runs of the rows of positive weight, unless:
        ids: each row's fold, from 0 to k − 1. Folds may differ in size. Without `k`, each distinct id that
            is not negative makes a fold. Traced ids cannot be counted, so give `k` with them.
        key: a JAX random key, to shuffle the rows.
        metric: a loss, or a score from `tj.metrics`.
    """

    k: int = eqx.field(static=True)
    ids: Int[Array, " n"] | None
    key: Array | None
    _sizes: tuple[int, int] | None = eqx.field(static=True, repr=False)  # Bounds on a fold's size.
    _spare_ids: ClassVar[int] = 0  # From k up, for rows that are always fitted.

    def __init__(self, k: int | None = None, ids: Any = None, key: Any = None, *, metric: Any = None) -> None:
        super().__init__(metric)
        if ids is not None and key is not None:
            raise ValueError("`ids` and `key` cannot be combined: `ids` already fixes the folds.")
        self.ids, self.key = None if ids is None else arrays.as_counts(ids, "ids"), _as_key(key)
        known = None if ids is None else arrays.numbers(ids, "ids")
        if k is None and known is not None and not arrays.is_traced(known):
            known = np.asarray(known)
            if (k := len(distinct := np.unique(known[known >= 0]))) < 2:
                raise ValueError(f"`ids` must name at least 2 folds, got {distinct.tolist()}.")
            known = np.where(known < 0, -1, np.searchsorted(distinct, known))
            self.ids = arrays.as_counts(known, "ids")
        self.k = arrays.as_static_count(5 if k is None else k, "k", least=2)
        if known is None or arrays.is_traced(known):
            self._sizes = None
        elif np.max(known, initial=0) >= self.k:
            raise ValueError(
                f"`ids` must be less than `k` = {self.k}, got {np.max(known)}. Pass the number of folds."
            )
        else:
            sizes = np.bincount(np.clip(np.ravel(np.asarray(known, int)), 0, self.k - 1), minlength=self.k)
            self._sizes = _size_bounds(sizes)


def _size_bounds(sizes: np.ndarray) -> tuple[int, int]:
    """Bounds on the folds' sizes. They set shapes, so they are the same for any folds that are about even."""
    mean = sizes.mean()
    slack = math.ceil(mean / 8 + 4 * mean**0.5)
    least, most = max(int(mean) - slack, 0), int(mean) + slack
    if sizes.min() < least or sizes.max() > most:
        least, most = 0, most * 8 ** math.ceil(math.log(max(sizes.max() / most, 2), 8))
    return least, min(most, int(sizes.sum()))


class Holdout(_Validation):
    """The score on other rows: X, y, any weights and any offset. With `Precomputed()`, X is n_new × n."""

    X: Any
    y: Inexact[Array, "n *t"]
    sample_weight: Float[Array, " n"] | None
    _names: Names = eqx.field(default=None, repr=False)
    offset: Inexact[Array, "n *c"] | None = None
    __setstate__ = set_fields

    def __init__(
        self, X: Any, y: Any, sample_weight: Any = None, *, metric: Any = None, offset: Any = None
    ) -> None:
        super().__init__(metric)
        require_aligned(X, y=y, sample_weight=sample_weight, offset=offset)
        self.X, self._names = as_matrix(X, y=y), names_of(X)
        self.y = arrays.as_inexact(y, "y", self.X.dtype)
        self.sample_weight = as_weights(sample_weight, len(jnp.atleast_1d(self.y)), self.X.dtype)
        self.offset = None if offset is None else arrays.as_inexact(offset, "offset", self.X.dtype)


class GCV(_BuiltIn):
    """Generalized cross-validation: the mean squared residual over (1 − dof/n)².

    Args:
        probes: if X is an operator, dof is estimated from so many vectors of random signs, each at the cost
            of a fit. The default is from 4 to 32, fewer for more rows; up to 128 rows, dof is exact.
        key: a JAX random key for them. Without one they are the same at every call.
    """

    probes: int | None = eqx.field(static=True)
    key: Array | None

    _analytic = _by_products = True
    _power = 2

    def __init__(self, probes: int | None = None, key: Any = None) -> None:
        self.probes = None if probes is None else arrays.as_static_count(probes, "probes", least=1)
        self.key = _as_key(key)

    def _statistic(self, probe: _Probe) -> Any:
        return probe.at().gcv


class Evidence(_BuiltIn):
    """The negative log marginal likelihood per row, of the Gaussian process whose mean is the ridge fit.

    The noise variance σ² is set to its best value, and the prior covariance is σ²K/(nλ). The unpenalized
    part is integrated out under a flat prior (REML).
    """

    _analytic = _reads_spectrum = _reads_rank = True

    def _check(self, filter: Filter, loss: Loss) -> None:
        super()._check(filter, loss)
        if not isinstance(filter, Tikhonov):
            raise self._refuse("grid", filter, "only ridge is a posterior mean. Use GCV or KFold")

    def _statistic(self, probe: _Probe) -> Array:
        view, n = probe.at(), probe.n
        assert view.log_volume is not None
        spare = n - probe.free
        return (view.log_volume + spare * (1 + jnp.log(2 * jnp.pi * n / spare) + 2 * jnp.log(probe.unit))) / (
            2 * n
        )


class _KnownNoise(_BuiltIn):
    noise: Float[Array, ""]

    _analytic = _by_products = True

    def __init__(self, noise: Any) -> None:
        self.noise = arrays.as_scalar(noise, "noise")

    def _is_valid(self) -> Bool[Array, ""]:
        return (self.noise >= 0) & (self.noise < jnp.inf)


class UPRE(_KnownNoise):
    """The unbiased estimate of the risk (Mallows' Cp): mean squared residual + noise²(2 dof/n − 1).

    `noise` is the noise's root mean square.
    """

    _power = 2
    __init__ = _KnownNoise.__init__

    def _statistic(self, probe: _Probe) -> Array:
        view = probe.at()
        return view.misfit + (self.noise / probe.unit) ** 2 * (2 * view.dof / probe.n - 1)


class Discrepancy(_KnownNoise):
    """Morozov's principle: the most regularized fit whose root-mean-square residual is within `noise`.

    With q the residual over `noise`, the score is 1 − q where q ≤ 1, and q beyond.
    """

    _reads_dof = False
    _level = 1.0
    __init__ = _KnownNoise.__init__

    def _is_valid(self) -> Bool[Array, ""]:
        return super()._is_valid() & (self.noise > 0)

    def _statistic(self, probe: _Probe) -> Array:
        return probe.at().misfit / (self.noise / probe.unit) ** 2

    def _finish(self, statistic: Array) -> Array:
        q = safe_sqrt(statistic)
        return jnp.where(q <= 1 + arrays.eps(q) ** 0.75, jnp.abs(1 - q), q)


class _Geometric(_BuiltIn):
    """Reads how the fit moves along the path."""

    _reads_dof = False

    def _check(self, filter: Filter, loss: Loss) -> None:
        super()._check(filter, loss)
        if isinstance(filter, Cutoff):
            raise self._refuse("grid", filter, "that fit stands still between eigenvalues. Use Truncated")


def _pace(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """The derivative of `function` in the logarithm of its argument."""
    return lambda x: jax.jvp(function, (x,), (jnp.where(jnp.isinf(x), 0, x),))[1]


class LCurve(_Geometric):
    """Minus the signed curvature of log ‖f‖ against log residual, so that the corner scores least.

    For a count it is the curvature of the circle through a point and its two neighbours.
    """

    _by_products = True

    def _statistic(self, probe: _Probe) -> Array:
        def point(parameter: Array) -> Array:
            view = probe.at(parameter)
            squares = view.misfit, view.squared_norm(view.vector)
            return jax.lax.complex(*(jnp.log(x + jnp.finfo(x.dtype).tiny) / 2 for x in squares))

        here = probe.filter._parameter
        if probe.discrete:
            more, less = map(point, probe.neighbours())
            first, second = point(here) - less, more - point(here)
            turn, lengths = 2 * (jnp.conj(first) * second).imag, jnp.abs(first * second * (first + second))
            return -safe_divide(turn, lengths)
        velocity, acceleration = _pace(point)(here), _pace(_pace(point))(here)
        speed = safe_sqrt(velocity.real**2 + velocity.imag**2)
        direction = jnp.sign(probe.filter._with(jnp.ones_like(here))._strength())
        return -direction * safe_divide(safe_divide(jnp.conj(velocity) * acceleration, speed).imag, speed**2)

    def _is_doubtful(self, score: Array) -> Array:
        return score >= 0


class QuasiOptimality(_Geometric):
    """‖λ df/dλ‖, or for a count the distance to the fit before it.

    Far enough along any path the fit stands still, so the score is ∞ for λ beyond μmax (where the filter
    keeps less than half of the first mode) and for a count that changes nothing.
    """

    _reads_spectrum = True
    _power = 1

    def _statistic(self, probe: _Probe) -> Array:
        view, filter = probe.at(), probe.filter
        if probe.discrete:
            change = view.vector - probe.at(probe.neighbours()[0]).vector
        else:
            change = _pace(lambda parameter: probe.at(parameter).vector)(filter._parameter)
        size = safe_sqrt(view.squared_norm(change))
        if filter._depends_on_y:
            return jnp.where(size > 0, size, jnp.inf)
        kept = probe.top * filter._at_top(probe.top)._gain(probe.top[None])[0]
        return jnp.where((size == 0) | (kept < 0.5 - 100 * arrays.eps(kept)), jnp.inf, size)
