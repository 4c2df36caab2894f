"""A signal's level and trend, which its penalty leaves free. The fit is solved for what is left of y.

Rounding errors, and an iteration's tolerance, are then relative to that rest.
"""

from typing import cast

import jax.numpy as jnp
from jaxtyping import Array, Inexact

from .._backend.linalg import inner, safe_divide
from .._base.arrays import where
from .._jax.derivatives import at_rest, frozen
from .._numerics.operator import probe
from ..penalties import Difference, Penalty, Sum
from .data import Data
from .model import Model, zeroed

_SEEN = 1e-4  # X sees a function if its values have this share of the mean square of a random one's.


def trend(data: Data, model: Model) -> Inexact[Array, "t d"]:
    """The least-squares fit among constant and straight w, as far as the penalty is 0 on those. Frozen.

    As a prior mean it changes no solution. The data are cleaned, and X is an operator.
    """
    penalty = cast(Penalty, model.penalty)
    steady = _has_fixed_rows(penalty) | at_rest(penalty)  # Else L's null space may turn.
    data, model = frozen((data, model))
    d, p, Y = model.width, data.weights, data.response
    # Whole numbers, so that differences of them are exactly 0.
    W = jnp.stack([jnp.ones(d, data.dtype), 2 * jnp.arange(d, dtype=data.dtype) - (d - 1)]).astype(
        data.X.dtype
    )
    free = (frozen(penalty)._value(W) == 0) & steady & (model.off is None or ~jnp.any(model.off))
    W = W * (free / jnp.array([1, d], data.dtype))[:, None]
    B = data.X.apply(jnp.vstack([W, zeroed(probe(d, W.dtype), model.off)]))
    least = _SEEN * inner(B[2], p * B[2])
    if model.intercept:
        B, Y = (x - jnp.sum(p * x, -1, keepdims=True) for x in (B, Y))

    def shares(b: Array, V: Array) -> Array:
        size = inner(b, p * b)
        return safe_divide(jnp.sum(jnp.conj(b) * p * V, -1, keepdims=True), where(size > least, size, 0))

    lean = shares(B[0], B[1])
    line, values = W[1] - lean * W[0], B[1] - lean * B[0]
    level = shares(B[0], Y)
    w = level * W[0] + shares(values, Y - level * B[0]) * line
    return where(jnp.isfinite(w), w, 0)


def _has_fixed_rows(penalty: Penalty) -> bool:
    return (
        all(map(_has_fixed_rows, penalty.terms)) if isinstance(penalty, Sum) else type(penalty) is Difference
    )
