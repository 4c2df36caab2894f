"""Losses ℓ(f, y) of a prediction f and a target y.

The two-class losses take labels in {0, 1}, in {−1, 1} or as booleans, and read them as y = ±1. A loss
of your own is a subclass with one method, convex in f:

>>> import jax.numpy as jnp, tikhojax as tj
>>> class Poisson(tj.losses.Loss):
...     def __call__(self, f, y):
...         return jnp.exp(f) - y * f
>>> print(Poisson()(jnp.zeros(2), jnp.array([1.0, 3.0])))
[1. 1.]
"""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact, Int

from ._base import arrays
from ._base.derivatives import frozen
from ._base.jit import compiled
from ._base.status import Status, flag
from ._numerics.curvature_bound import greatest_curvature
from ._numerics.linalg import abs2, inner, matmul, safe_divide
from ._numerics.operator import probe

__all__ = ["Absolute", "Hinge", "Huber", "Logistic", "Loss", "Softmax", "Squared", "SquaredHinge"]


class Ramp(NamedTuple):
    """ℓ′ = clip(rate·(f − y), least, most), for a loss made of a parabola and lines. A kink has rate ∞."""

    rate: float
    least: Float[Array, "*#s"]
    most: Float[Array, "*#s"]


class Curvature(eqx.Module):
    """Each row's c × c Hessian: diag(d), or if `coupled`, diag(d) − ddᵀ for class probabilities d."""

    d: Float[Array, "*b c n"]
    coupled: bool = eqx.field(static=True, default=False)

    def times(self, v: Inexact[Array, "*#b c #n"]) -> Inexact[Array, "*b c n"]:
        if not self.coupled:
            return self.d * v
        # A common shift changes nothing. This one spares the digits of 1 − d, for d near 1.
        v = v - jnp.sum(jnp.where(self.d > 0.75, v, 0), -2, keepdims=True)
        # Without `where`, XLA's CPU back end fuses the two sums, at twenty times their cost.
        return self.d * (v - jnp.sum(jnp.where(self.d > 0, self.d * v, 0), -2, keepdims=True))

    def blocks(self) -> Float[Array, "c c n"]:
        """The entries, for a single problem."""
        return jax.vmap(self.times)(jnp.eye(len(self.d), dtype=self.d.dtype)[..., None])

    @property
    def shares(self) -> Float[Array, "*b c n"]:
        """Terms that sum over the classes to the mean eigenvalue, that of a common shift aside."""
        return self.d * (1 - self.d) / (self.d.shape[-2] - 1) if self.coupled else self.d

    def mean(self, weights: Float[Array, " n"]) -> Float[Array, "*b 1 1"]:
        """The mean eigenvalue over all rows."""
        return jnp.sum(matmul(self.shares, weights), -1)[..., None, None]


class Loss(eqx.Module):
    """A loss, convex in the prediction. A subclass defines `__call__`.

    The private methods work in the solvers' layout: predictions (..., t, n), and targets Y (t, n) that
    have been through `_encode`. Each of the t rows is a problem of its own unless `_coupled`.
    """

    _smooth: ClassVar[bool] = True  # Whether the first derivative is continuous.
    _analytic: ClassVar[bool] = False  # Whether it is known to be analytic in f.
    _quadratic: ClassVar[bool] = False  # Whether it is |f − y|².
    _degree: ClassVar[int | None] = None  # If ℓ(cf, cy) = cᵏℓ(f, y), that k.
    _coupled: ClassVar[bool] = False  # Whether the t rows are the classes of one problem.
    _classifies: ClassVar[bool] = False
    _of_margin: ClassVar[bool] = False  # Whether it is a function of y·f, with y = ±1.

    @abc.abstractmethod
    def __call__(self, f: Inexact[Array, "*s"], y: Inexact[Array, "*s"], /) -> Float[Array, "*s"]:
        """ℓ(f, y), entry by entry."""

    @property
    def _outputs(self) -> int | None:
        """How many predictions go with each target, if several do."""
        return None

    def _check(self, y: Inexact[Array, "n *t"], *data: Any) -> None:
        """Raise unless this loss can be used with the targets y and the other data."""
        if any(jnp.iscomplexobj(x) for x in jax.tree.leaves((y, data))):
            raise TypeError(f"Complex data work only with the squared loss, got loss={type(self).__name__}.")
        if not isinstance(self, _BuiltIn) and not arrays.holds_concretely(_acts_by_entry, self, y.shape):
            raise ValueError(
                f"`loss` must act entry by entry, but in {type(self).__name__} one prediction changes the "
                "loss of another. The axes of f are not those of y. For classes, use tj.losses.Softmax."
            )

    def _encode(self, Y: Inexact[Array, "t n"]) -> Inexact[Array, "t n"]:
        """The targets as the methods below want them. Wrong labels become harmless ones."""
        return Y

    def _status(self, Y: Inexact[Array, "t n"], counted: Bool[Array, " n"]) -> Int[Array, ""]:
        """The status of this loss's parameters, and of the labels (not yet encoded) in the counted rows."""
        return flag(False, Status.OK)

    def _value(self, f: Inexact[Array, "*b t n"], Y: Inexact[Array, "t n"]) -> Float[Array, "*b #t n"]:
        """The loss of each entry. If `_coupled`, the axis t comes back with length 1."""
        f, Y = jnp.broadcast_arrays(f, Y)
        value = jnp.asarray(self(f, Y))
        if value.shape != f.shape:
            raise ValueError(f"`loss` must act entry by entry: for shape {f.shape} it gave {value.shape}.")
        return value.astype(jnp.finfo(f.dtype).dtype)

    def _slope(self, f: Inexact[Array, "*b t n"], Y: Inexact[Array, "t n"]) -> Inexact[Array, "*b t n"]:
        """∂ℓ/∂f, or a subgradient."""
        return jax.grad(lambda f: jnp.sum(self._value(f, Y)))(f)

    def _curvature(self, f: Inexact[Array, "*b t n"], Y: Inexact[Array, "t n"]) -> Float[Array, "*b t n"]:
        """∂²ℓ/∂f². If `_coupled`, the diagonal of each row's Hessian."""
        return jax.jvp(lambda f: self._slope(f, Y), (f,), (jnp.ones_like(f),))[1]

    def _hessian(self, f: Inexact[Array, "*b t n"], Y: Inexact[Array, "t n"]) -> Curvature:
        """Each row's Hessian."""
        return Curvature(self._curvature(f, Y))

    def _typical_curvature(
        self, Y: Inexact[Array, "t n"], weights: Float[Array, " n"], intercept: bool
    ) -> Float[Array, ""]:
        """A positive second derivative of the right size, which converts an eigenvalue into a λ."""
        curvature = jnp.mean(jnp.sum(weights * self._curvature(0 * Y, Y), -1))
        return jnp.where(curvature > 0, curvature, 1)

    def _ramp(self, Y: Float[Array, "t n"]) -> Ramp | None:
        """The slope as a `Ramp`, if it is one."""
        return None

    def _wrong_side(self, f: Float[Array, "*b t n"], Y: Float[Array, "t n"]) -> Float[Array, "*b #t n"]:
        """By how much f favours a wrong class in each row, or 0. Only if `_classifies`."""
        raise NotImplementedError

    def _smoothness(
        self, start: Inexact[Array, "t n"], Y: Inexact[Array, "t n"], weights: Float[Array, " n"]
    ) -> Float[Array, ""] | float:
        """A bound on the curvature wherever the mean loss is no greater than at the predictions `start`."""
        self, start, Y, weights = frozen((self, start, Y, weights))
        return greatest_curvature(lambda f: self._value(f, Y), start, Y, weights)


@compiled("shape")
def _acts_by_entry(loss: Loss, shape: tuple[int, ...]) -> Bool[Array, ""]:
    Y = jnp.ones(shape).reshape(shape[0], -1).T
    f = 0.5 + probe(Y.size, Y.dtype).reshape(Y.shape) / 4
    slopes = jax.jvp(
        lambda f: arrays.cast(loss, f.dtype)._value(f, Y), (f,), (jnp.zeros_like(f).at[0, 0].set(1),)
    )[1]
    return ~jnp.any(jnp.abs(slopes.ravel()[1:]) > 0)


class _BuiltIn(Loss):
    """Takes predictions and targets as users hold them."""

    _bound: ClassVar[float]  # The greatest curvature.

    def __call__(self, f: Any, y: Any, /) -> Float[Array, "..."]:
        dtype = arrays.precision(f=f, y=y)
        return _call(self, arrays.as_inexact(f, "f", dtype), arrays.as_inexact(y, "y", dtype))

    def _public(self, f: Array, y: Array) -> Array:
        return self._value(f, y)

    def _smoothness(self, start: Array, Y: Array, weights: Array) -> float:
        return self._bound

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__call__" in vars(cls):
            raise TypeError("To define a new formula, subclass tj.losses.Loss and not a ready-made loss.")


@compiled()
def _call(loss: _BuiltIn, f: Array, y: Array) -> Array:
    return arrays.cast(loss, f.dtype)._public(f, y)


class Squared(_BuiltIn):
    """|f − y|², with no factor ½."""

    _analytic = True
    _quadratic = True
    _degree = 2
    _bound = 2.0

    def _check(self, y: Array, *data: Any) -> None:
        pass

    def _value(self, f: Array, Y: Array) -> Array:
        return abs2(f - Y)

    def _slope(self, f: Array, Y: Array) -> Array:
        return 2 * (f - Y)

    def _curvature(self, f: Array, Y: Array) -> Array:
        return jnp.full_like(f.real, 2)

    def _ramp(self, Y: Array) -> Ramp:
        return Ramp(2.0, jnp.full((), -jnp.inf, Y.dtype), jnp.full((), jnp.inf, Y.dtype))


class _Robust(_BuiltIn):
    """A function of f − y that is straight far from 0."""

    def _typical_curvature(self, Y: Array, weights: Array, intercept: bool) -> Array:
        # ℓ″ may be 0 on every row, so this is a secant: the size of the slopes over that of the residuals.
        start = jnp.sum(weights * Y, -1, keepdims=True) * intercept + jnp.zeros_like(Y)
        slope, spread = (jnp.sum(inner(x, weights * x)) for x in (self._slope(start, Y), Y - start))
        curvature = jnp.sqrt(safe_divide(slope, spread))
        return jnp.where(curvature > 0, curvature, 1)


class Huber(_Robust):
    """r² for |r| ≤ delta and 2 delta |r| − delta² beyond, with r = f − y.

    Like `Squared`, which it becomes as delta grows, it has no factor ½.
    """

    delta: Float[Array, ""]
    _bound = 2.0

    def __init__(self, delta: Any = 1.0) -> None:
        self.delta = arrays.as_scalar(delta, "delta")

    def _status(self, Y: Array, counted: Array) -> Array:
        return flag(~(self.delta > 0), Status.BAD_PARAMETER)

    def _clipped(self, r: Array) -> Array:
        return jnp.where(jnp.abs(r) <= self.delta, r, jnp.where(r > 0, self.delta, -self.delta))

    def _value(self, f: Array, Y: Array) -> Array:
        clipped = self._clipped(f - Y)
        return clipped * (2 * (f - Y) - clipped)

    def _slope(self, f: Array, Y: Array) -> Array:
        return 2 * self._clipped(f - Y)

    def _ramp(self, Y: Array) -> Ramp:
        return Ramp(2.0, -2 * self.delta, 2 * self.delta)


class Absolute(_Robust):
    """|f − y|."""

    _degree = 1
    _smooth = False
    _bound = float("inf")

    def _value(self, f: Array, Y: Array) -> Array:
        return jnp.sign(f - Y) * (f - Y)

    def _ramp(self, Y: Array) -> Ramp:
        return Ramp(jnp.inf, -jnp.ones((), Y.dtype), jnp.ones((), Y.dtype))


class _TwoClass(_BuiltIn):
    """A function of the margin y·f, with y = ±1."""

    _classifies = True
    _of_margin = True

    def _public(self, f: Array, y: Array) -> Array:
        known = (y == 0) | (jnp.abs(y) == 1)
        return self._value(f, self._encode(y)) * jnp.where(known, 1, jnp.nan).astype(f.dtype)

    def _encode(self, Y: Array) -> Array:
        return jnp.where(Y > 0, 1, -1).astype(Y.dtype)

    def _status(self, Y: Array, counted: Array) -> Array:
        zero_one, signs = (jnp.all((Y == 1) | (other == Y) | ~counted, -1) for other in (0, -1))
        return flag(~jnp.all(zero_one | signs), Status.BAD_LABELS)

    def _wrong_side(self, f: Array, Y: Array) -> Array:
        return jax.nn.relu(-Y * f)


class Logistic(_TwoClass):
    """log(1 + exp(−y·f)). The probability of the positive class is `jax.nn.sigmoid(f)`."""

    _analytic = True
    _bound = 0.25

    def _value(self, f: Array, Y: Array) -> Array:
        return jax.nn.softplus(-Y * f)

    def _slope(self, f: Array, Y: Array) -> Array:
        return -Y * jax.nn.sigmoid(-Y * f)

    def _curvature(self, f: Array, Y: Array) -> Array:
        small = jax.nn.sigmoid(jnp.where(f > 0, -f, f))  # The larger probability would round to 1.
        return small * (1 - small)


class Hinge(_TwoClass):
    """max(0, 1 − y·f), the loss of the support vector machine."""

    _smooth = False
    _bound = float("inf")

    def _value(self, f: Array, Y: Array) -> Array:
        return jax.nn.relu(1 - Y * f)

    def _ramp(self, Y: Array) -> Ramp:
        return Ramp(jnp.inf, jnp.minimum(-Y, 0), jnp.maximum(-Y, 0))


class SquaredHinge(_TwoClass):
    """max(0, 1 − y·f)²."""

    _bound = 2.0

    def _value(self, f: Array, Y: Array) -> Array:
        return jax.nn.relu(1 - Y * f) ** 2

    def _ramp(self, Y: Array) -> Ramp:
        zero = jnp.zeros_like(Y)
        return Ramp(2.0, jnp.where(Y > 0, -jnp.inf, zero), jnp.where(Y > 0, zero, jnp.inf))


class Softmax(_BuiltIn):
    """log Σ exp(fₖ) − f_y, for logits f of shape (..., num_classes) and labels 0 to num_classes − 1."""

    num_classes: int = eqx.field(static=True)
    _analytic = True
    _coupled = True
    _classifies = True
    _bound = 0.5

    def __init__(self, num_classes: int) -> None:
        self.num_classes = arrays.as_static_count(num_classes, "num_classes", least=2)

    @property
    def _outputs(self) -> int:
        return self.num_classes

    def _public(self, f: Array, y: Array) -> Array:
        if f.shape[-1:] != (self.num_classes,):
            raise ValueError(f"`f` must have shape (..., {self.num_classes}), got {f.shape}.")
        chosen = y[..., None] == jnp.arange(self.num_classes, dtype=y.dtype)
        value = self._value(f[..., None], chosen[..., None].astype(f.dtype))[..., 0, 0]
        return value * jnp.where(jnp.any(chosen, -1), 1, jnp.nan).astype(f.dtype)

    def _check(self, y: Array, *data: Any) -> None:
        super()._check(y, *data)
        if y.shape[1:] not in ((), (1,)):
            raise ValueError(f"With Softmax, `y` must hold one integer label per row, got shape {y.shape}.")

    def _encode(self, Y: Float[Array, "1 n"]) -> Float[Array, "c n"]:
        labels = jnp.clip(jnp.round(Y), 0, self.num_classes - 1)
        return (labels == jnp.arange(self.num_classes, dtype=Y.dtype)[:, None]).astype(Y.dtype)

    def _status(self, Y: Array, counted: Array) -> Array:
        known = (jnp.round(Y) == Y) & (Y >= 0) & (self.num_classes > Y)
        return flag(~jnp.all(known | ~counted), Status.BAD_LABELS)

    def _value(self, f: Array, Y: Array) -> Array:
        excess = f - jnp.sum(jnp.where(Y > 0, f, 0), -2, keepdims=True)
        top = frozen(jnp.max(excess, -2, keepdims=True))
        # log1p keeps the digits of a loss near 0, where the label's own term is the largest.
        terms = jnp.where(Y > 0, jnp.expm1(-top), jnp.exp(excess - top))
        return top + jnp.log1p(jnp.sum(terms, -2, keepdims=True))

    def _slope(self, f: Array, Y: Array) -> Array:
        wrong = jax.nn.softmax(f, -2) * (1 - Y)
        return wrong - Y * jnp.sum(wrong, -2, keepdims=True)

    def _curvature(self, f: Array, Y: Array) -> Array:
        return jax.nn.softmax(f, -2) * jnp.where(Y > 0, -self._slope(f, Y), 1 - jax.nn.softmax(f, -2))

    def _hessian(self, f: Array, Y: Array) -> Curvature:
        return Curvature(jax.nn.softmax(f, -2), coupled=True)

    def _wrong_side(self, f: Array, Y: Array) -> Array:
        return jnp.max(f, -2, keepdims=True) - jnp.sum(Y * f, -2, keepdims=True)
