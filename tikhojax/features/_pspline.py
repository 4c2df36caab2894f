"""Cubic P-splines (Eilers and Marx), in the eigenbasis of their penalty.

A spline is Σ βⱼBⱼ(x), with the penalty ‖Dβ‖² of second differences. For β = Uw and DᵀD = U diag(e) Uᵀ that is
Σ eⱼwⱼ². U depends on the number of B-splines alone, so it is found on the host, in float64.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._backend.linalg import matmul
from .._base.arrays import where
from .._jax.batching import anywhere
from .._jax.derivatives import frozen

_SAMPLE = 4096  # The knots are placed by so many values, and the two ends.
# Even knots miss the data if a quarter of the distinct values take less than this share of the range,
_CROWDED = 0.04
_EMPTY = 0.35  # or if one gap takes more than this.
_STRAY = 0.9  # The share of an interval that a gap counts for at most.


class Margin(NamedTuple):
    """The splines of one column. The first function of the basis is the constant."""

    size: int
    cyclic: bool

    @property
    def eigenvalues(self) -> Float[np.ndarray, " size"]:
        """The penalty of each function: exactly 0 for the constant and, unless cyclic, for the line."""
        return _eigenbasis(self)[0]

    def __call__(self, x: Float[Array, "n j"], span: Array, knots: Array | None, first: int) -> Array:
        """The functions from `first` on, at j columns of x from their first knots, in shape (n, j, k).

        A row of `knots` is what `knots_for` gives, padded.
        """
        even = functools.partial(self._on_even_knots, x, span, first)
        if knots is None or self.cyclic or self.size == 4:
            return even()
        knots = frozen(knots[:, : self.size - 2])
        uneven = knots[:, -1:] > 0
        knots = where(uneven, knots, jnp.linspace(0, 1, self.size - 2, dtype=knots.dtype))
        each = jax.vmap(lambda u, knots: _on_knots(self, u, knots, first), (1, 0), 1)
        return lax.cond(anywhere(uneven), lambda: where(uneven, each(x / span, knots), even()), even)

    def _on_even_knots(self, x: Float[Array, "*s"], span: Float[Array, "*#s"], first: int) -> Array:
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


def knots_for(x: Float[Array, " n"], span: Float[Array, ""], size: int) -> Float[Array, " size-2"]:
    """The knots for values from 0 to `span`, as shares of that; or zeros, if even ones serve.

    They are evenly spaced in the sum of the roots of the gaps between distinct values, which puts more where
    the data are. No gap counts for as much as an interval, so a stray value takes just one. Frozen.
    """
    ends = jnp.array([0, 1], x.dtype)
    x = jnp.sort(jnp.concatenate([ends, frozen(x[:: -(-len(x) // _SAMPLE)] / span)]))
    gaps, intervals = jnp.diff(x), size - 3

    def at_shares(weights: Array, shares: Any) -> Array:
        total = jnp.cumulative_sum(weights, include_initial=True)
        return jnp.interp(jnp.asarray(shares, x.dtype) * total[-1], total, x)

    quartiles, distinct = at_shares((gaps > 0).astype(x.dtype), np.linspace(0, 1, 5)), jnp.sum(gaps > 0)
    crowded = (jnp.min(jnp.diff(quartiles)) < _CROWDED) | (jnp.max(gaps) > _EMPTY)
    capped = lambda _, w: jnp.minimum(w, _STRAY * jnp.sum(w) / intervals)  # noqa: E731
    inner = at_shares(lax.fori_loop(0, 16, capped, jnp.sqrt(gaps)), np.arange(1, intervals) / intervals)
    knots = jnp.concatenate([ends[:1], inner, ends[1:]])
    uneven = crowded & (distinct > 3) & (intervals > 1) & jnp.all(jnp.diff(knots) > 0)
    return where(uneven, knots, 0)


def _on_knots(margin: Margin, u: Float[Array, " n"], knots: Float[Array, " k"], first: int) -> Array:
    """A margin's functions on any knots, at u in the same unit.

    Each has the value and the slope at the middle knot that it has on even knots, and it turns by as much
    about each knot, over the shorter interval there. So the penalty is the same, and leaves lines free.
    """
    U, gaps = _eigenbasis(margin)[1][:, first:], jnp.diff(knots)
    m, unit = len(gaps) // 2, jnp.sort(gaps)[(len(gaps) - 1) // 2]
    u, knots, gaps, right = u[:, None] / unit, knots / unit, gaps / unit, np.arange(len(gaps)) >= m
    widths = (jnp.append(gaps, gaps[-1]) + jnp.append(gaps[0], gaps)) / 2
    shorter = jnp.pad(jnp.minimum(gaps[1:], gaps[:-1]), 1, "edge")
    curvature = jnp.asarray(np.diff(U, 2, axis=0), u.dtype) / (widths * shorter)[:, None]

    # f″ is linear on each interval. It is integrated twice, outward from the middle, so that little cancels.
    reach = where(right, u - knots[:-1], knots[1:] - u)
    t = where(reach < 0, 0, where(reach > gaps, gaps, reach))
    far = t * t * (reach / 2 - t / 3) / gaps
    near = t * (reach - t / 2) - far
    bend = matmul(where(right, near, far), curvature[:-1]) + matmul(where(right, far, near), curvature[1:])
    value, slope = (U[m] + 4 * U[m + 1] + U[m + 2]) / 6, (U[m + 2] - U[m]) / 2
    return value.astype(u.dtype) + slope.astype(u.dtype) * (u - knots[m]) + bend
