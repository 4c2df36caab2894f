"""What a `Fit` reads from its posterior: the noise, variances, covariances and draws."""

import abc
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Shaped

from .._backend import blocks, factorizations, linalg
from .._backend.linalg import abs2, adjoint, matmul, safe_divide, safe_sqrt, times
from .._base.arrays import all_finite, eps, where
from .._base.status import is_bad, poison
from .._jax.derivatives import first_order, frozen, with_value
from .._jax.jit import compiled

if TYPE_CHECKING:
    from .fit import Fit
    from .predictor import Predictor

_BLOCK = 2**22  # `predict_std` holds this many entries of a kernel or feature matrix at once.


class Pairs(NamedTuple):
    """Among k new rows: every pair if `joint`, in shape (k, k), or else each row with itself, in (k,).

    A posterior writes its covariance once, in these operations, and so gives variances too.
    """

    joint: bool
    across: bool = False  # Whether the outputs of a coupled loss are paired too, as k rows for each.

    def inner(self, a: Inexact[Array, "*#b k m"], b: Inexact[Array, "*#b k m"]) -> Inexact[Array, "..."]:
        """aᵢᴴbⱼ."""
        return matmul(jnp.conj(a), b.mT) if self.joint else linalg.inner(a, b)

    def weighted(self, z: Inexact[Array, "k m"], gains: Float[Array, "l m"]) -> Inexact[Array, "l ..."]:
        """zᵢᴴ diag(g) zⱼ for each row g of gains."""
        return self.inner(z, gains[:, None] * z) if self.joint else times(abs2(z), gains)

    def diagonal(self, values: Inexact[Array, "..."]) -> Float[Array, "*b k"]:
        return jnp.diagonal(values, 0, -2, -1).real if self.joint else values

    def either(self, values: Shaped[Array, "*b k"]) -> Array:
        """The greater of each pair's values: for booleans, whether either row is marked."""
        return jnp.maximum(values[..., None], values[..., None, :]) if self.joint else values

    def spread(self, values: Float[Array, " l"]) -> Float[Array, "l ..."]:
        """A number for each λ, to broadcast against its pairs."""
        return values[:, None, None] if self.joint else values[:, None]


# From k rows, and their own kernel values if those are given, to f's covariance at the pairs, for each λ.
Covariance = Callable[[Inexact[Array, "k d"], Array | None], Inexact[Array, "l ..."]]


class NewRows(eqx.Module):
    """Those that a posterior is asked about."""

    X: Any  # An array of shape (k, d), or for a banded fit an `Operator`.
    prior: Array | None
    size: int | None = eqx.field(static=True, default=None)  # How many to take at once, if not all.

    def each(self, covariance: Covariance) -> Inexact[Array, "l ..."]:
        if self.size is None:
            return covariance(self.X, self.prior)
        if self.prior is None:
            return blocks.each(lambda X: covariance(X, None).T, self.X, size=self.size).T
        return blocks.each(lambda X, prior: covariance(X, prior).T, self.X, self.prior, size=self.size).T


# A question. It may close over no array: (posterior, predictor, λ, new rows or None) ↦ the answer for each λ.
Read = Callable[["Posterior", "Predictor", Float[Array, " l"], Any], Inexact[Array, "l ..."]]


class Posterior(eqx.Module):
    """What the uncertainty of a fit is found from, for the solvers that offer it."""

    observable: ClassVar[bool] = True  # Whether y is f plus noise.
    banded: ClassVar[bool] = False  # Whether it takes an operator as new rows.

    @abc.abstractmethod
    def covariance(
        self, predictor: "Predictor", lam: Float[Array, " l"], pairs: Pairs, estimated: bool, new: NewRows
    ) -> Inexact[Array, "l ..."]:
        """For a noise of 1, or if `estimated` for the noise that a `Solution.rms` of 1 suggests."""

    @abc.abstractmethod
    def noise(self, lam: Float[Array, " l"]) -> Float[Array, " #l"]:
        """That noise."""

    @abc.abstractmethod
    def dof(self, lam: Float[Array, " l"]) -> Float[Array, " l"]:
        """The trace of the map from y to the fitted values."""

    def read(self, fit: "Fit", read: Read, new: NewRows | None) -> Inexact[Array, "..."]:
        """`read` at the fit's λ, with the axes of its path, and one for the targets or of length 1."""
        out = self.answer(read, fit._model.replace(posterior=None), fit.lam.ravel(), new)
        return out.reshape(*fit.shape, math.prod(fit.lam.shape[len(fit.shape) :]), *out.shape[1:])

    def answer(
        self, read: Read, predictor: "Predictor", lam: Float[Array, " l"], new: NewRows | None
    ) -> Array:
        """`read`, in the precision that it needs."""
        return read(self, predictor, lam, new)

    def unshared(self) -> "Posterior | None":
        """This posterior for a mapped fit, less what is large and would be copied for each entry."""
        return self


def predictions(fit: "Fit", X: Array) -> Inexact[Array, "*path t k"]:
    """f at the rows of X, in the solvers' layout."""
    rows = X if len(fit._model.row) == 1 else X.reshape(len(X), *fit._model.row)
    outputs = math.prod(fit.intercept.shape[len(fit.shape) :])
    return fit._mixed().predict(rows).reshape(*fit.shape, len(X), outputs).mT


def centred_rows(
    predictor: "Predictor", X: Array, mean: Inexact[Array, "2 d"]
) -> tuple[Inexact[Array, "k d"], Float[Array, "k d"]]:
    """New rows of a design, conjugated and less a mean in two parts; and the frozen size of their errors."""
    x = jnp.conj(predictor.design(X) - mean[0] - mean[1])
    size = frozen(jnp.abs(x) + eps(x) ** 0.5 * jnp.abs(mean[0]))
    if predictor.off is not None:  # The null modes of those columns hold rounding errors of the rest.
        size += predictor.off * jnp.sum(size, -1, keepdims=True)
    return x, size


def on_each_model(function: Callable[["Fit"], Any], fit: "Fit") -> Any:
    """`function` of a fit that `vmap` may have given several models."""
    for _ in range(fit._model.mapped.ndim):
        function = jax.vmap(function)
    return function(fit)


def _by_lam(fit: "Fit", read: Read, new: NewRows | None = None) -> Inexact[Array, "..."]:
    one = lambda fit: fit._model.posterior.read(fit, read, new)  # noqa: E731
    return poison(on_each_model(one, fit), is_bad(fit.status))


def _covariance_of(pairs: Pairs, estimated: bool) -> Read:
    return lambda posterior, predictor, lam, new: posterior.covariance(predictor, lam, pairs, estimated, new)


def _level(fit: "Fit", noise: Array | None) -> Float[Array, "*path t"]:
    """What the posterior's standard deviations are proportional to."""
    level: Any = fit._misfit if noise is None else jnp.broadcast_to(poison(noise, noise < 0), fit.norm.shape)
    return level.reshape(*fit.shape, math.prod(fit.norm.shape[len(fit.shape) :]))


def _unit_noise(fit: "Fit") -> Float[Array, "*path #t"]:
    return _by_lam(fit, lambda posterior, _, lam, __: jnp.broadcast_to(posterior.noise(lam), lam.shape))


def _shaped(fit: "Fit", values: Array, rows: tuple[int, ...]) -> Array:
    """From path, targets and rows to the shape of `predict`."""
    axis = len(fit.shape)
    return jnp.moveaxis(values, axis, -1).reshape(fit.shape + rows + fit.intercept.shape[axis:])


def _nothing(fit: "Fit", rows: tuple[int, ...], dtype: Any) -> Array:
    """The answer for no rows at all."""
    return jnp.zeros(fit.shape + rows + fit.intercept.shape[len(fit.shape) :], dtype)


@compiled()
def noise_of(fit: "Fit") -> Float[Array, "..."]:
    return (_level(fit, None) * _unit_noise(fit)).reshape(fit.norm.shape)


@compiled()
def dof_of(fit: "Fit") -> Float[Array, "..."]:
    dof = _by_lam(fit, lambda posterior, _, lam, __: posterior.dof(lam))
    return dof.reshape(fit.lam.shape if dof.size == fit.lam.size else fit.norm.shape)


@compiled("observation")
def std(fit: "Fit", X: Array, noise: Array | None, prior: Array | None, observation: bool) -> Array:
    X, rows = fit._model.flattened(X)
    if not len(X):
        return _nothing(fit, rows, fit.norm.dtype)
    if prior is not None:
        prior = (prior.ravel() if prior.shape == rows else jnp.diagonal(prior.reshape(len(X), len(X)))).real
    size = max(_BLOCK // fit.coef.shape[len(fit.shape)], 1)

    unit = _by_lam(fit, _covariance_of(Pairs(False), noise is None), NewRows(X, prior, size))
    if observation:
        unit += _unit_noise(fit)[..., None] ** 2 if noise is None else 1
    return _shaped(fit, safe_sqrt(unit) * _level(fit, noise)[..., None], rows)


def _joint(
    fit: "Fit", X: Array, estimated: bool, prior: Array | None, pairs: Pairs = Pairs(True)
) -> Inexact[Array, "*path #t k k"]:
    prior = None if prior is None else prior.reshape(len(X), len(X))
    unit = _by_lam(fit, _covariance_of(pairs, estimated), NewRows(X, prior))
    unit = unit / 2 + adjoint(unit) / 2
    if prior is None:
        return unit
    # A correlation far beyond 1 shows that `prior` is not the matrix of the same kernel.
    size = safe_sqrt(pairs.diagonal(frozen(unit)))
    most = 2 * size[..., None] * size[..., None, :]
    return poison(unit, jnp.any((jnp.abs(unit) > most) & (most > 0), (-2, -1)))


@compiled()
def covariance(fit: "Fit", X: Array, noise: Array | None, prior: Array | None) -> Inexact[Array, "..."]:
    X, rows = fit._model.flattened(X)
    if not len(X):
        return _nothing(fit, rows + rows, fit.coef.dtype)
    level = _level(fit, noise)[..., None, None]
    return _shaped(fit, _joint(fit, X, noise is None, prior) * level * level, rows + rows)


@compiled("shape")
def draws(
    fit: "Fit", key: Array, X: Array, noise: Array | None, prior: Array | None, shape: tuple[int, ...]
) -> Inexact[Array, "..."]:
    mean, (X, rows), level = fit.predict(X), fit._model.flattened(X), _level(fit, noise)
    if not mean.size:
        return jnp.zeros(shape + mean.shape, mean.dtype)
    C, count = _joint(fit, X, noise is None, prior, Pairs(True, across=True)), math.prod(shape)
    root, k = jnp.vectorize(_root, signature="(k,k)->(k,k)")(C), C.shape[-1]
    narrow = jnp.complex64 if jnp.iscomplexobj(mean) else jnp.float32  # The same draws in either precision.
    z = jax.random.normal(key, (*root.shape[:-2], level.shape[-1] // root.shape[-3] * count, k), narrow)
    f = matmul(z.astype(mean.dtype), root.mT).reshape(*level.shape, count, k) * level[..., None, None]
    f = f.reshape(*level.shape, count, k // len(X), len(X)).swapaxes(-2, -3)
    f = f.reshape(*fit.shape, level.shape[-1] * k // len(X), count, len(X))
    return mean + jax.vmap(lambda f: _shaped(fit, f, rows), -2)(f).reshape(shape + mean.shape)


def _root(C: Inexact[Array, "k k"]) -> Inexact[Array, "k k"]:
    """R with RRᴴ = C, from the Hermitian root, which has a derivative at ties and at constant rank.

    Variances are first brought halfway to one size. A huge one would otherwise drown the rest, and at the
    same size the rounding errors of a tiny one would.
    """
    size = safe_sqrt(safe_sqrt(jnp.diagonal(C).real))
    C = safe_divide(safe_divide(C, size), size[:, None])
    s, V = factorizations.eigh(frozen(C))
    r = jnp.sqrt(where(s > 4 * eps(s) * s[0], s, 0))
    change = matmul(adjoint(V), matmul(first_order("second derivatives of `sample` in its covariance", C), V))
    live = matmul(V, matmul(safe_divide(change, r[:, None] + r), adjoint(V)))
    return poison(size[:, None] * with_value(live, matmul(V * r, adjoint(V))), ~all_finite(C))
