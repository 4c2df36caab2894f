"""Cubic P-splines (Eilers and Marx) on evenly spaced knots, in the eigenbasis of their penalty.

A spline is Σ βⱼBⱼ(x), with the penalty ‖Dβ‖² of second differences. For β = Uw and DᵀD = U diag(e) Uᵀ that is
Σ eⱼwⱼ². U depends on the number of B-splines alone, so it is found on the host, in float64.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._backend.linalg import matmul
from .._base.arrays import where


class Margin(NamedTuple):
    """The splines of one column. The first function of the basis is the constant."""

    size: int
    cyclic: bool

    @property
    def eigenvalues(self) -> Float[np.ndarray, " size"]:
        """The penalty of each function: exactly 0 for the constant and, unless cyclic, for the line."""
        return _eigenbasis(self)[0]

    def __call__(self, x: Float[Array, "*s"], span: Float[Array, "*#s"], first: int) -> Float[Array, "*s k"]:
        """The functions from `first` on, at x from the first knot. The knots cover `span`."""
        U, j = _eigenbasis(self)[1][:, first:], np.arange(self.size, dtype=x.dtype) - 1
        if self.cyclic:
            gap = jnp.mod(x, span)[..., None] / span[..., None] * self.size - j
            return matmul(_bell(gap - self.size * jnp.round(gap / self.size)), jnp.asarray(U, x.dtype))
        # Beyond the ends, two more functions carry on the tangents.
        u, end = (x / span * (self.size - 3))[..., None], self.size - 3
        inside, place = where(u < 0, 0, where(u > end, end, u)), np.arange(self.size + 2)
        beyond = where((u > end) == (place > self.size), u - inside, 0)
        B = where(place < self.size, _bell(inside - np.pad(j, (0, 2))), beyond)
        return matmul(B, jnp.asarray(np.vstack([U, (U[2] - U[0]) / 2, (U[-1] - U[-3]) / 2]), x.dtype))


def _bell(gap: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """The cubic B-spline, at so many intervals from its centre."""
    t = where(gap < 0, -gap, gap)
    return where(t > 2, 0, where(t > 1, (2 - t) ** 3 / 6, 2 / 3 - t * t * (1 - t / 2)))


@functools.cache
def _eigenbasis(margin: Margin) -> tuple[Float[np.ndarray, " size"], Float[np.ndarray, "size size"]]:
    """e, ascending, and U. No sign or rotation is left to LAPACK, as stored coefficients depend on U."""
    j = np.arange(margin.size)
    if margin.cyclic:
        # DᵀD is circulant, so U holds the constant, then a cosine and a sine of each frequency.
        angle = 2 * np.pi * ((j + 1) // 2) / margin.size
        U = np.where((j % 2 == 1) | (j == 0), np.cos(np.outer(j, angle)), np.sin(np.outer(j, angle)))
        e = (2 * np.sin(angle / 2)) ** 4
    else:
        _, sigma, V = np.linalg.svd(np.diff(np.eye(margin.size), 2, axis=0), full_matrices=False)
        U = np.column_stack([np.ones(margin.size), j - j.mean(), (V * np.sign(V[:, :1]))[::-1].T])
        e = np.concatenate([[0, 0], sigma[::-1] ** 2])
    return e, U / np.linalg.norm(U, axis=0)
