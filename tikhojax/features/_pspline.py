"""Cubic P-splines (Eilers and Marx) on evenly spaced knots, in the eigenbasis of their penalty.

A spline is Σ βⱼBⱼ(x), with the penalty ‖Dβ‖² of second differences. For β = Uw and DᵀD = U diag(e) Uᵀ that is
Σ eⱼwⱼ². U depends on the number of B-splines alone, so it is found on the host, in float64.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# The coefficients of 1, t, t² and t³ (rows) in the four B-splines that are not zero on an interval.
_CUBICS = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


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
        table = jnp.asarray(_pieces(self)[..., first:], x.dtype)
        position = jnp.mod(x, span) / span * self.size if self.cyclic else x / span * (self.size - 3) + 1
        piece = jnp.clip(jnp.floor(position), 0, table.shape[1] - 1)
        t = (position - piece)[..., None]
        a, b, c, d = (jnp.take(power, piece.astype(jnp.int32), 0, mode="clip") for power in table)
        return a + t * (b + t * (c + t * d))


@functools.cache
def _eigenbasis(margin: Margin) -> tuple[Float[np.ndarray, " size"], Float[np.ndarray, "size size"]]:
    """e, ascending, and U. No sign or rotation is left to LAPACK, as stored coefficients depend on U."""
    j = np.arange(margin.size)
    if (
        margin.cyclic
    ):  # DᵀD is circulant, so U holds the constant, then a cosine and a sine of each frequency.
        angle = 2 * np.pi * ((j + 1) // 2) / margin.size
        U = np.where((j % 2 == 1) | (j == 0), np.cos(np.outer(j, angle)), np.sin(np.outer(j, angle)))
        e = (2 * np.sin(angle / 2)) ** 4
    else:
        _, sigma, V = np.linalg.svd(np.diff(np.eye(margin.size), 2, axis=0), full_matrices=False)
        U = np.column_stack([np.ones(margin.size), j - j.mean(), (V * np.sign(V[:, :1]))[::-1].T])
        e = np.concatenate([[0, 0], sigma[::-1] ** 2])
    return e, U / np.linalg.norm(U, axis=0)


@functools.cache
def _pieces(margin: Margin) -> Float[np.ndarray, "4 pieces size"]:
    """Each function on each interval, as a cubic in t from 0 to 1.

    Unless the margin is cyclic, the first and the last piece are the tangents at the two ends.
    """
    U, intervals = _eigenbasis(margin)[1], margin.size if margin.cyclic else margin.size - 3
    cubics = np.einsum("pb,ibk->pik", _CUBICS, U[(np.arange(intervals)[:, None] + np.arange(4)) % len(U)])
    if margin.cyclic:
        return cubics
    (value, slope, _, _), last, zero = cubics[:, 0], cubics[:, -1], np.zeros(len(U))
    before = np.stack([value - slope, slope, zero, zero])
    after = np.stack([last.sum(0), np.arange(4) @ last, zero, zero])
    return np.concatenate([before[:, None], cubics, after[:, None]], 1)
