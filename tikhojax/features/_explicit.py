"""Features that are written out: given functions, and monomials."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from .._base import arrays
from .._base.settings import own_settings
from .._jax.jit import compiled
from ._map import FeatureMap, _Adapted, _points

_MOST_MONOMIALS = 1_000_000


class Dictionary(FeatureMap):
    """The values of the given functions, side by side.

    Each function takes one point, of shape (d,), and returns a number or an array of them. One that
    indexes columns, as in `X[:, 0]`, is given the point as a matrix of one row. Make the functions once:
    a new `lambda` compiles anew. For parameters to differentiate, subclass `FeatureMap`.

    >>> import jax.numpy as jnp, tikhojax as tj
    >>> print(tj.features.Dictionary(jnp.abs, lambda x: x[0] * x[1])([[2.0, -3.0]]))
    [[ 2.  3. -6.]]
    """

    functions: tuple[Callable[[Array], Any], ...] = eqx.field(static=True)

    def __init__(self, *functions: Callable[[Array], Any]) -> None:
        if not functions or not all(map(callable, functions)):
            raise TypeError(
                f"Dictionary takes one or more functions, as separate arguments; got {functions}."
            )
        self.functions = functions

    _holds_functions = True

    def _for_rows(self, X: Inexact[Array, "n *row"]) -> FeatureMap:
        return _Adapted.of(self, X, 1)

    def __call__(self, X: Any, /) -> Inexact[Array, "n m"]:
        def values(function: Callable[[Array], Any], x: Array) -> Array:
            try:
                out = function(x)
            except IndexError:
                out = function(x[None])
            return arrays.as_inexact(out, "A Dictionary function's value", x.dtype).ravel()

        X = _points(X, any_row=True)
        with own_settings():
            return jax.vmap(lambda x: jnp.concatenate([values(f, x) for f in self.functions]))(X)


class Polynomial(FeatureMap):
    """Every monomial up to `degree`, lowest degree first, in scikit-learn's order.

    The first is the constant 1. With `intercept=True` its coefficient is 0; `constant=False` leaves it out.
    """

    degree: int = eqx.field(static=True)
    constant: bool = eqx.field(static=True)

    def __init__(self, degree: int, *, constant: bool = True) -> None:
        self.degree = arrays.as_static_count(degree, "degree", least=0 if constant else 1)
        self.constant = bool(constant)

    def __call__(self, X: Any, /) -> Inexact[Array, "n m"]:
        X = _points(X)
        d = X.shape[1]
        if (count := math.comb(d + self.degree, d)) > _MOST_MONOMIALS:
            raise ValueError(
                f"Degree {self.degree} in {d} inputs makes {count:,} features. "
                f"Use kernel=tj.kernels.Polynomial({self.degree}) instead."
            )
        # Each monomial is a product of `degree` columns of [1, X].
        monomials = itertools.combinations_with_replacement(range(d + 1), self.degree)
        factors = np.array(list(monomials), int)[0 if self.constant else 1 :]
        return _products(X, factors)

    @property
    def _in_any_precision(self) -> bool:
        return True


@compiled()
def _products(X: Inexact[Array, "n d"], factors: Any) -> Inexact[Array, "n m"]:
    columns = jnp.hstack([jnp.ones((len(X), 1), X.dtype), X])
    return math.prod((columns[:, j] for j in factors.T), start=jnp.ones((len(X), len(factors)), X.dtype))
