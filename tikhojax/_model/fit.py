"""What every solver returns."""

import abc
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact, Int

from .._base import arrays
from .._base.derivatives import frozen, known
from .._base.jit import compiled
from .._base.record import Record
from .._base.status import Status, describe, first, flag, is_bad, poison, report
from .._numerics import blocks
from .._numerics.linalg import times
from .._numerics.operator import Operator, as_operator, is_operator, refusal
from ..features import FeatureMap
from ..kernels import Kernel, Precomputed
from . import spline
from .checks import as_inputs
from .data import Data
from .labels import Names, names_of, require_same_order
from .model import Model, linear_values

_BLOCK = 2**22  # `predict_std` holds this many entries of a kernel or feature matrix at once.


class Posterior(eqx.Module):
    """What `predict_std` needs, for the solvers that offer it."""

    @abc.abstractmethod
    def std(self, predictor: "Predictor", lam: Float[Array, " l"]) -> Callable[[Array], tuple[Array, Array]]:
        """The function from k rows to f's standard deviations there, in shape (l, k), two ways.

        The first is for a noise of 1. The second is for the noise that a `Solution.rms` of 1 suggests.
        """


class Predictor(eqx.Module):
    """What `predict` needs besides coefficients. All entries of a path share one."""

    kernel: Kernel | None
    features: FeatureMap | None
    inputs: Array | None  # A kernel's training inputs. For a precomputed one, which columns count.
    posterior: Posterior | None
    mapped: Array  # A scalar, so that its axes are the ones that `vmap` has put on every leaf.
    columns: int = eqx.field(static=True)
    knots: Float[Array, " n"] | None = None  # A spline's.
    names: Names = None

    @staticmethod
    def of(data: Data, model: Model, posterior: Posterior | None = None) -> "Predictor":
        inputs = None if model.kernel is None else data.weights > 0 if data.pairwise else data.X
        features, columns = model.features, data.X.shape[1]
        if data.summarized is not None:
            features, columns = data.summarized.features, data.summarized.columns
        features = None if features is None else features._ready()
        knots = spline.knots(data) if model.is_spline else None
        return Predictor(
            model.kernel, features, inputs, posterior, jnp.zeros((), bool), columns, knots, data.names
        )

    def design(self, X: Inexact[Array, "k d"]) -> Inexact[Array, "k m"]:
        """The matrix that multiplies `coef`."""
        if self.kernel is None or self.inputs is None:
            return X if self.features is None else self.features._mix(self.features._columns(X))
        if isinstance(self.kernel, Precomputed):
            return jnp.where(self.inputs | jnp.isfinite(X), X, 0)
        return self.kernel._checked(X, self.inputs)

    def values(self, X: Any, solution: "Solution") -> Inexact[Array, "*path t k"]:
        """f at the rows of X, which are taken a block at a time."""
        coef = solution.coef
        if (knots := self.knots) is not None and (w := solution.spline) is not None:
            basis = lambda X: jnp.hstack([spline.features(knots, X), jnp.ones_like(X), X - knots[0]])  # noqa: E731
            f = blocks.each_row(lambda X: times(basis(X), w), X, w.shape[-1])
            return f + known(spline.off_knots, (knots, self.inputs, coef, X), jnp.zeros_like(f))
        if self.kernel is None:
            f = linear_values(self.features, X, coef)
        else:
            f = blocks.each_row(lambda X: times(self.design(X), coef), X, coef.shape[-1])
        f = f + solution.intercept[..., None]
        return f if solution.slope is None else f + solution.slope[..., None] * X[:, 0]


class Fit(eqx.Module):
    """A fitted model, or a whole path of them. The path's axes lead every attribute.

    Attributes:
        coef: w, of shape `path + (d,)`, with `+ (t,)` for several targets. With a kernel it is α, with
            n in place of d.
        intercept: the constant, 0 if none was asked for.
        lam: λ, or 0 for a method that has none.
        norm: ‖f‖ for each target, as the penalty measures it.
        status: a `Status` code for each entry of the path.
        objective: F at each iterate returned, for the iterations; otherwise None.
        slope: the free linear term of a spline; otherwise None. A spline predicts from its own pieces, and
            not from `coef`, `intercept` and `slope`, whose sum cancels.

    >>> import tikhojax as tj
    >>> path = tj.ridge([[1.0], [2.0]], [1.0, 2.0], [0.0, 2.5])
    >>> path.shape, round(float(path[1].predict([[4.0]])[0]), 3)
    ((2,), 2.0)
    """

    coef: Inexact[Array, "..."]
    intercept: Inexact[Array, "..."]
    lam: Float[Array, "..."]
    norm: Float[Array, "..."]
    status: Int[Array, "*path"]
    objective: Float[Array, "..."] | None
    slope: Inexact[Array, "..."] | None
    _misfit: Float[Array, "..."] | None  # See `Solution.rms`.
    _model: Predictor
    _spline: Inexact[Array, "..."] | None = None  # See `Solution.spline`.

    @property
    def shape(self) -> tuple[int, ...]:
        """The path's shape."""
        return self.status.shape

    def __repr__(self) -> str:
        return describe(
            self, shape=self.shape, coef=self.coef, lam=self.lam, norm=self.norm, status=self.status
        )

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("This Fit is a single model, not a path, so it has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Fit"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> "Fit":
        """Part of the path, indexed as an array of shape `self.shape` would be."""
        keys = tuple(
            np.asarray(k) if isinstance(k, list) else k for k in (key if isinstance(key, tuple) else (key,))
        )
        # JAX clamps an index that is out of range. NumPy raises, so it does the indexing where it can.
        xp = jnp if any(arrays.is_traced(k) for k in keys) else np
        concrete = tuple(np.asarray(k) if xp is np and isinstance(k, jax.Array) else k for k in keys)
        entries = xp.arange(math.prod(self.shape)).reshape(self.shape)[concrete]

        model, mapped = self._model, self._model.mapped.ndim
        if mapped:
            owners = entries // math.prod(self.shape[mapped:])
            # Keep one model for a run of entries that share it, rather than a copy for each.
            while xp is np and owners.ndim and owners.size and np.all(owners == owners[..., :1]):
                owners = owners[..., 0]
            model = _take(model, owners, mapped)
        return dataclasses.replace(
            _take(dataclasses.replace(self, _model=None), entries, len(self.shape)), _model=model
        )

    def predict(self, X: Any) -> Inexact[Array, "..."]:
        """f at the rows of X, with shape `path + (n_new,)`, and `+ (t,)` for several targets.

        For a linear model, X may be a lineax operator or a sparse matrix.
        """
        return _on_each_model(_predict, self, self._as_inputs(X))

    def predict_std(self, X: Any, noise: Any = None) -> Float[Array, "..."]:
        """The posterior standard deviation of f at the rows of X, in the shape of `predict`. For ridge only.

        Ridge is the posterior mean under Gaussian noise and a Gaussian prior on f. `noise` is the noise's
        standard deviation at weight 1, for all targets or for each; by default it is the value that
        maximizes the evidence. The unpenalized part has a flat prior, and its uncertainty is included.
        """
        if self._model.posterior is None:
            raise ValueError(
                "`predict_std` needs a Fit from `ridge` that factored a dense X: not an operator, a sparse "
                "matrix or method='cg', nor a choice among Groups candidates, and only one λ if "
                "method='cholesky'."
            )
        if is_operator(X):
            raise refusal("`predict_std`")
        if noise is not None:
            noise = arrays.as_real(noise, "noise", self.norm.dtype)
            if noise.shape not in ((), self.norm.shape[len(self.shape) :]):
                raise ValueError(
                    f"`noise` must be a scalar or have one entry per target, got shape {noise.shape}."
                )
            report(flag(~jnp.all(noise >= 0), Status.BAD_PARAMETER), "Fit.predict_std")
        return _on_each_model(_predict_std, self, self._as_inputs(X), noise)

    def check(self) -> "Fit":
        """Raise `ValueError` if any entry had a bad value, warn if any had trouble, and return this fit."""
        if arrays.is_traced(self.status):
            raise TypeError("`check` needs concrete values: return the Fit from jit or vmap, then call it.")
        report(self.status, "Fit.check")
        return self

    def _mapped(self, function: Callable[[Array], Array]) -> "Fit":
        """This fit, with `function` of each attribute that is proportional to y."""
        names = "coef", "intercept", "norm", "slope", "_misfit", "_spline"
        return dataclasses.replace(
            self, **{name: jax.tree.map(function, getattr(self, name)) for name in names}
        )

    def _as_inputs(self, X: Any) -> Any:
        require_same_order(self._model.names, names_of(X), "`X`")
        X = (as_operator if is_operator(X) else as_inputs)(X, "X", self.coef.dtype)
        model = self._model
        if isinstance(X, Operator) and not (model.features is None and model.kernel is None):
            raise refusal("a model with `kernel` or `features`")
        if X.shape[1] != self._model.columns:
            raise ValueError(
                f"`X` must have {self._model.columns} columns, as in training; got shape {X.shape}."
            )
        return X


@compiled("axes")
def _take(tree: Any, index: Any, axes: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[axes:])[index], tree)


@compiled("function")
def _on_each_model(function: Callable[..., Array], fit: Fit, *args: Any) -> Array:
    for _ in range(fit._model.mapped.ndim):
        function = jax.vmap(function, (0,) + (None,) * len(args))
    return function(fit, *args)


def _predict(fit: Fit, X: Inexact[Array, "k d"]) -> Inexact[Array, "..."]:
    axis = len(fit.shape)
    coef, pieces = jax.tree.map(lambda x: jnp.moveaxis(x, axis, -1), (fit.coef, fit._spline))
    solution = Solution(coef, fit.intercept, fit.norm, fit.slope, spline=pieces)
    return jnp.moveaxis(fit._model.values(X, solution), -1, axis)


def _predict_std(fit: Fit, X: Inexact[Array, "k d"], noise: Array | None) -> Float[Array, "..."]:
    assert fit._misfit is not None and fit._model.posterior is not None
    std = fit._model.posterior.std(fit._model, fit.lam.ravel())
    size = max(_BLOCK // fit.coef.shape[len(fit.shape)], 1)
    unit = blocks.each(lambda X: std(X)[noise is None].T, X, size=size).T
    unit = unit.reshape(*fit.shape, math.prod(fit.lam.shape[len(fit.shape) :]), len(X)).mT
    level = fit._misfit.reshape(*fit.shape, 1, -1) if noise is None else poison(noise, noise < 0)
    out = jnp.broadcast_to(unit * level, (*unit.shape[:-1], math.prod(fit.norm.shape[len(fit.shape) :])))
    return poison(out if fit.norm.ndim > len(fit.shape) else out[..., 0], is_bad(fit.status))


class Solution(Record):
    """A solver's answer in its own layout: path axes, then targets, then coefficients."""

    coef: Inexact[Array, "*path t m"]  # Measured from the prior mean.
    intercept: Inexact[Array, "*path t"]  # Likewise.
    norm: Float[Array, "*path t"]
    slope: Inexact[Array, "*path t"] | None = None
    # The root of the objective, from which a posterior estimates the noise. For a `Dual` system, over √λ.
    rms: Float[Array, "*path t"] | None = None
    level: Inexact[Array, "*path t"] | None = None  # The intercept of the centred design, which cancels less.
    # What a spline predicts with: the weights of its `features`, then its value and slope at the first knot.
    spline: Inexact[Array, "*path t k"] | None = None


def assemble(
    data: Data,
    model: Model,
    solution: Solution,
    lam: Float[Array, "..."],
    status: Int[Array, "*path"],
    *,
    coupled: bool = False,
    objective: Float[Array, "..."] | None = None,
    posterior: Posterior | None = None,
) -> Fit:
    """The Fit of a solution: the prior mean added back, bad entries made NaN, overflow flagged.

    `lam` and `objective` are taken as they are. If `coupled`, the targets of the solution are classes.
    """
    coef = solution.coef if model.prior_mean is None else solution.coef + model.prior_mean
    status = jnp.broadcast_to(status, coef.shape[:-2])
    finite = jnp.sum(0 * frozen(coef + solution.intercept[..., None]), (-2, -1)) == 0
    status = first(status, flag(~finite, Status.OUT_OF_RANGE))

    parts = (
        coef.mT,
        solution.intercept,
        solution.norm,
        solution.slope,
        solution.rms,
        jax.tree.map(lambda x: x.mT, solution.spline),
    )
    if data.one_target and not coupled:
        parts = jax.tree.map(lambda x: x[..., 0], parts)
    (coef, intercept, norm, slope, rms, pieces), objective = poison((parts, objective), is_bad(status))
    lam, predictor = arrays.cast(lam, data.dtype), Predictor.of(data, model, posterior)
    return Fit(coef, intercept, lam, norm, status, objective, slope, rms, predictor, pieces)
