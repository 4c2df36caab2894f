"""The roughness of a signal or an image."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact

from .._base import arrays
from .._base.record import set_fields
from ._penalty import Penalty


def as_sides(shape: Any) -> tuple[int, ...]:
    """An image's `shape`, or a signal's length."""
    return tuple(arrays.as_static_count(k, "shape", 1) for k in (shape if np.ndim(shape) else [shape]))


class Difference(Penalty):
    """The summed squares of w's differences of the given order. Polynomials of lower degree are free.

    With `shape`, w is a flattened image of that shape, and differences are taken along every axis. With
    `periodic` they wrap around, and only the constant is free.
    """

    order: int = eqx.field(static=True)
    shape: tuple[int, ...] | None = eqx.field(static=True)
    periodic: bool = eqx.field(static=True, default=False)

    __setstate__ = set_fields

    def __init__(
        self, order: int = 1, shape: int | Sequence[int] | None = None, periodic: bool = False
    ) -> None:
        self.order = arrays.as_static_count(order, "order")
        self.shape = None if shape is None else as_sides(shape)
        self.periodic = arrays.as_flag(periodic, "periodic")

    def __call__(self, w: Inexact[Array, " d"], /) -> Inexact[Array, " k"]:
        if self.order == 0:
            return w
        image = w.reshape(self.shape or -1)
        return jnp.concatenate([self._along(image, axis).ravel() for axis in range(image.ndim)])

    @property
    def _in_any_precision(self) -> bool:
        return True

    def _along(self, image: Array, axis: int) -> Array:
        if not self.periodic:
            return jnp.diff(image, self.order, axis)
        for _ in range(self.order):
            image = jnp.roll(image, -1, axis) - image
        return image

    def _check(self, d: int) -> None:
        if self.shape is not None and math.prod(self.shape) != d:
            raise ValueError(f"`shape` {self.shape} does not hold the {d} features.")

    def _known_free(self, d: int) -> int:
        return math.prod(min(self.order, 1 if self.periodic else k) for k in self.shape or (d,))

    def _whiten(self, d: int, dtype: np.dtype) -> tuple[Inexact[Array, "d d"], Bool[Array, " d"]]:
        """With the polynomials themselves. An SVD would lose the condition number of L in them."""
        (T, free), sides = super()._whiten(d, dtype), self.shape or (d,)
        degrees = [min(self.order, 1 if self.periodic else k) for k in sides]
        powers = (np.vander(np.linspace(-1, 1, k), j, True) for k, j in zip(sides, degrees, strict=True))
        N = jnp.asarray(np.linalg.qr(functools.reduce(np.kron, powers))[0], dtype)
        return jnp.hstack([T[:, : d - N.shape[1]], N]), free

    def _null_error(self, d: int, dtype: np.dtype) -> float:
        return 1.0

    def _rank(self, sigma: Float[Array, " d"]) -> int:
        return len(sigma) - self._known_free(len(sigma))
