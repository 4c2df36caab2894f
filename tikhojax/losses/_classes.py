"""The ready-made losses of labels, and of probabilities in their place."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float

from .._base import arrays
from .._base.arrays import where
from .._base.status import Status, flag
from .._jax.derivatives import frozen
from ._loss import Curvature, Gauge, Ramp, _BuiltIn, _weighed

# By how much a probability may leave [0, 1], and a row's sum miss 1. That lets through the rounding of
# float16, a bfloat16 softmax that has been smoothed, and finite differences.
_STRAY, _SUM = 2**-11, 2**-7
_SUM_IN_BFLOAT16 = 2**-6


def _is_probability(y: Float[Array, "*s"]) -> Bool[Array, "*s"]:
    return jnp.abs(y - 0.5) <= 0.5 + _STRAY


def _x_log_x(y: Float[Array, "*s"]) -> Float[Array, "*s"]:
    return y * jnp.log(where(y > 0, y, 1))


def _entropy(y: Float[Array, "*s"]) -> Float[Array, "*s"]:
    return -(_x_log_x(y) + (1 - y) * jnp.log1p(-where(y < 1, y, 0)))


class _TwoClass:
    """A function of the margin y·f, with y = ±1. It is mixed into a loss."""

    def _public(self: Any, f: Array, y: Array) -> Array:
        known = (y == 0) | (jnp.abs(y) == 1)
        return self._value(f, self._encode(y)) * where(known, 1, jnp.nan).astype(f.dtype)

    def _encode(self, Y: Array) -> Array:
        return where(Y > 0, 1, -1).astype(Y.dtype)

    def _status(self, Y: Array, counted: Array) -> Array:
        zero_one, signs = (jnp.all((Y == 1) | (other == Y) | ~counted, -1) for other in (0, -1))
        return flag(~jnp.all(zero_one | signs), Status.BAD_LABELS)

    def _wrong_side(self, f: Array, Y: Array) -> Array:
        return jax.nn.relu(-Y * f)


class Logistic(_BuiltIn):
    """log(1 + exp(−y·f)) for labels y = ±1. The probability of the positive class is `jax.nn.sigmoid(f)`.

    In place of labels {0, 1} it takes any probabilities y in [0, 1], and is the cross-entropy
    log(1 + exp(f)) − y·f.
    """

    _analytic = _classifies = _recedes = _of_margin = True
    _bound = 0.25

    def _public(self, f: Array, y: Array) -> Array:
        known = _is_probability(y) | (y == -1)
        return self._value(f, self._encode(y)) * where(known, 1, jnp.nan).astype(f.dtype)

    def _encode(self, Y: Array) -> Array:
        """The probability of the positive class."""
        return where(_is_probability(Y), Y, 0)

    def _status(self, Y: Array, counted: Array) -> Array:
        soft, signs = (jnp.all(known | ~counted, -1) for known in (_is_probability(Y), jnp.abs(Y) == 1))
        return flag(~jnp.all(soft | signs), Status.BAD_LABELS)

    @staticmethod
    def _nearest(Y: Array) -> tuple[Array, Array]:
        """The likelier label, as ±1, and its probability less Y. From there, nothing cancels."""
        label = (Y > 0.5).astype(Y.dtype)
        return 2 * label - 1, label - Y

    def _value(self, f: Array, Y: Array) -> Array:
        sign, gap = self._nearest(Y)
        return jax.nn.softplus(-sign * f) + _weighed(gap, f)

    def _slope(self, f: Array, Y: Array) -> Array:
        sign, gap = self._nearest(Y)
        return gap - sign * jax.nn.sigmoid(-sign * f)

    def _curvature(self, f: Array, Y: Array) -> Array:
        small = jax.nn.sigmoid(where(f > 0, -f, f))  # The larger probability would round to 1.
        return small * (1 - small)

    def _wrong_side(self, f: Array, Y: Array) -> Array:
        return jnp.abs(f) * where(f > 0, Y < 1, Y > 0)

    def _excess(self, f: Array, Y: Array) -> Array:
        return self._value(f, Y) - _entropy(Y)

    def _saturated(self, Y: Array, precision: Array) -> Array:
        """The weights are trials."""
        choices = gammaln(precision + 1) - gammaln(precision * Y + 1) - gammaln(precision * (1 - Y) + 1)
        return precision * _entropy(Y) - choices


class Hinge(_TwoClass, _BuiltIn):
    """max(0, 1 − y·f), the loss of the support vector machine."""

    _classifies = _recedes = _of_margin = True
    _smooth = False
    _bound = float("inf")

    def _value(self, f: Array, Y: Array) -> Array:
        return jax.nn.relu(1 - Y * f)

    def _ramp(self, Y: Array) -> Ramp:
        return Ramp(jnp.inf, jnp.minimum(-Y, 0), jnp.maximum(-Y, 0))


class SquaredHinge(_TwoClass, _BuiltIn):
    """max(0, 1 − y·f)²."""

    _classifies = _recedes = _of_margin = True
    _bound = 2.0

    def _value(self, f: Array, Y: Array) -> Array:
        return jax.nn.relu(1 - Y * f) ** 2

    def _ramp(self, Y: Array) -> Ramp:
        zero = jnp.zeros_like(Y)
        return Ramp(2.0, where(Y > 0, -jnp.inf, zero), where(Y > 0, zero, jnp.inf))


class Softmax(_BuiltIn):
    """log Σ exp(fₖ) − f_y, for logits f of shape (..., num_classes) and labels 0 to num_classes − 1.

    In place of labels it takes probabilities y with a column for each class, and is the cross-entropy
    −Σ yₖ log softmax(f)ₖ. A row must sum to 1 within 0.008, or 0.016 if it was rounded to bfloat16, and the
    solvers divide it by its sum. Called directly, the loss reads y as probabilities if it is floating and has
    all the axes of f, or if its shape would not do for labels.
    """

    num_classes: int = eqx.field(static=True)
    _analytic = _coupled = _classifies = _recedes = True
    _bound = 0.5

    def __init__(self, num_classes: int) -> None:
        self.num_classes = arrays.as_static_count(num_classes, "num_classes", least=2)

    @property
    def _outputs(self) -> int:
        return self.num_classes

    def _arranged(self, f: Array, y: Array, floating: bool) -> Array:
        """A label or the probabilities along the last axis but one."""
        c = self.num_classes
        if f.shape[-1:] != (c,):
            raise ValueError(f"`f` must have shape (..., {c}), got {f.shape}.")
        labels = _broadcasts(f.shape[:-1], y.shape)
        soft = y.shape[-1:] == (c,) and _broadcasts(f.shape, y.shape)
        if not labels and not soft:
            raise ValueError(
                f"`y` must hold labels of shape {f.shape[:-1]} or probabilities of shape {f.shape}, "
                f"got {y.shape}."
            )
        soft = soft and (not labels or (floating and y.ndim >= f.ndim))
        return y[..., None] if soft else y[..., None, None]

    def _public(self, f: Array, y: Array) -> Array:
        mass = jnp.sum(y, -2, keepdims=True) if y.shape[-2] > 1 else jnp.ones_like(y)
        known = where(self._known(y), 1, jnp.nan).astype(f.dtype)
        return (self._value(f[..., None], self._encode(y)) * mass * known)[..., 0, 0]

    def _check(self, y: Array, *data: Any) -> None:
        super()._check(y, *data)
        if y.shape[1:] not in ((), (1,), (self.num_classes,)):
            raise ValueError(
                f"With Softmax, `y` must hold one integer label per row, or probabilities of shape "
                f"({len(y)}, {self.num_classes}); got shape {y.shape}."
            )

    def _known(self, Y: Float[Array, "*b #c n"]) -> Bool[Array, "*b 1 n"]:
        """Which rows hold a label, or probabilities."""
        if Y.shape[-2] == 1:
            return (jnp.round(Y) == Y) & (Y >= 0) & (self.num_classes > Y)
        Y = frozen(Y)
        coarse = jnp.all(lax.reduce_precision(Y, 8, 7) == lax.reduce_precision(Y, 8, 52), -2, keepdims=True)
        sums = jnp.abs(jnp.sum(Y, -2, keepdims=True) - 1) <= where(coarse, _SUM_IN_BFLOAT16, _SUM)
        return sums & jnp.all(Y >= -_STRAY, -2, keepdims=True)

    def _encode(self, Y: Float[Array, "*b #c n"]) -> Float[Array, "*b c n"]:
        if Y.shape[-2] > 1:
            Y = where(self._known(Y), Y, 1)
            return Y / jnp.sum(Y, -2, keepdims=True)
        labels = jnp.clip(jnp.round(Y), 0, self.num_classes - 1)
        return (labels == jnp.arange(self.num_classes, dtype=Y.dtype)[:, None]).astype(Y.dtype)

    def _status(self, Y: Array, counted: Array) -> Array:
        return flag(~jnp.all(self._known(Y) | ~counted), Status.BAD_LABELS)

    # A class that has most of a row's probability is its `label`. Its terms are written so as not to cancel.

    def _value(self, f: Array, Y: Array) -> Array:
        label, top = Y > 0.75, frozen(jnp.max(f, -2, keepdims=True))
        labelled = jnp.any(label, -2, keepdims=True)
        excess = f - where(labelled, jnp.sum(where(label, f, 0), -2, keepdims=True), top)
        top = frozen(jnp.max(excess, -2, keepdims=True))
        # log1p keeps the digits of a loss near 0, where the label's own term is the largest.
        terms = jnp.sum(where(label, jnp.expm1(-top), jnp.exp(excess - top)), -2, keepdims=True)
        return top + jnp.log1p(terms - ~labelled) - jnp.sum(_weighed(Y, excess), -2, keepdims=True)

    def _slope(self, f: Array, Y: Array) -> Array:
        label = (Y > 0.75).astype(Y.dtype)
        others = (jax.nn.softmax(f, -2) - Y) * (1 - label)
        return others - label * jnp.sum(others, -2, keepdims=True)

    def _curvature(self, f: Array, Y: Array) -> Array:
        return jax.nn.softmax(f, -2) * (1 - jax.nn.softmax(f, -2))

    def _hessian(self, f: Array, Y: Array) -> Curvature:
        return Curvature(jax.nn.softmax(f, -2), coupled=True)

    def _excess(self, f: Array, Y: Array) -> Array:
        return self._value(f, Y) + jnp.sum(_x_log_x(Y), -2, keepdims=True)

    def _saturated(self, Y: Array, precision: Array) -> Array:
        """The weights are trials."""
        each = gammaln(precision * Y + 1) - precision * _x_log_x(Y)
        return jnp.sum(each, -2, keepdims=True) - gammaln(precision + 1)

    def _gauge(self, Y: Array, weights: Array) -> Gauge:
        return Gauge()

    def _wrong_side(self, f: Array, Y: Array) -> Array:
        return jnp.max(f, -2, keepdims=True) - jnp.min(where(Y > 0, f, jnp.inf), -2, keepdims=True)


def _broadcasts(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return all(i == j or 1 in (i, j) for i, j in zip(a[::-1], b[::-1], strict=False))
