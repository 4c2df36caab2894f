"""The roughness of a signal or an image."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Inexact

from .._base import arrays
from ._penalty import Penalty


class Difference(Penalty):
    """The summed squares of w's differences of the given order. Polynomials of lower degree are free.

    With `shape`, w is a flattened image of that shape, and differences are taken along every axis.
    """

    order: int = eqx.field(static=True)
    shape: tuple[int, ...] | None = eqx.field(static=True)

    def __init__(self, order: int = 1, shape: int | Sequence[int] | None = None) -> None:
        self.order = arrays.as_static_count(order, "order")
        sides: Any = [shape] if shape is not None and np.ndim(shape) == 0 else shape
        self.shape = None if shape is None else tuple(arrays.as_static_count(k, "shape", 1) for k in sides)

    def __call__(self, w: Inexact[Array, " d"], /) -> Inexact[Array, " k"]:
        if self.order == 0:
            return w
        image = w.reshape(self.shape or -1)
        return jnp.concatenate([jnp.diff(image, self.order, axis).ravel() for axis in range(image.ndim)])

    def _check(self, d: int) -> None:
        if self.shape is not None and math.prod(self.shape) != d:
            raise ValueError(f"`shape` {self.shape} does not hold the {d} features.")

    def _known_free(self, d: int) -> int:
        return math.prod(min(self.order, k) for k in self.shape or (d,))

    def _smoother(self, v: Inexact[Array, " d"], lam: Float[Array, ""]) -> Inexact[Array, " d"]:
        """Mirrored at its edges an image is periodic, and the FFT diagonalizes its differences."""
        image = v.reshape(self.shape or -1)
        mirrored = jnp.pad(image, [(0, k) for k in image.shape], mode="symmetric")
        angles = np.ix_(*(np.pi * np.fft.fftfreq(k) for k in mirrored.shape))
        mu = sum(jnp.asarray((2 * np.sin(angle)) ** (2 * self.order), lam.dtype) for angle in angles)
        out = jnp.fft.ifftn(jnp.fft.fftn(mirrored) / jnp.sqrt(1 + lam * mu))[*map(slice, image.shape)].ravel()
        return out if jnp.iscomplexobj(v) else out.real

    def _rank(self, sigma: Float[Array, " d"]) -> int:
        return len(sigma) - self._known_free(len(sigma))
