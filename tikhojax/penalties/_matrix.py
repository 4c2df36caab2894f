"""Penalties given as a matrix: L, or Ω itself."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._backend.factorizations import eigh
from .._backend.linalg import adjoint, diagonal, inner, matmul, safe_divide, times
from .._base import arrays
from .._base.arrays import where
from .._base.record import set_fields
from .._external.convert import as_operator, is_operator
from .._jax.derivatives import frozen
from .._numerics.operator import Operator
from ._penalty import Penalty, Scaled, near_null

_INDEFINITE = 2**-12  # An eigenvalue further below zero than this, beside the largest, is not rounding.


class _Ranked(Penalty):
    """A penalty whose rank the user may have stated."""

    rank: eqx.AbstractVar[int | None]

    def _check_rank(self, most: int) -> None:
        if self.rank is not None and self.rank > most:
            raise ValueError(f"`rank` can be at most {most} for a matrix of this shape, got {self.rank}.")

    def _known_free(self, d: int) -> int:
        return 0 if self.rank is None else d - self.rank

    def _rank(self, sigma: Float[Array, " d"]) -> Int[Array, ""] | int:
        return super()._rank(sigma) if self.rank is None else self.rank


def _as_rank(rank: int | None) -> int | None:
    return None if rank is None else arrays.as_static_count(rank, "rank", least=1)


def _both(sizes: Float[Array, " d"]) -> Float[Array, "2 d"]:
    """Each column at its own size, which suits mixed units; and all at one, if a column may be mere noise."""
    return jnp.stack([sizes, where(sizes > 0, jnp.max(sizes), 0)])


def _gap(values: Float[Array, "2 d"], rank: int) -> Float[Array, " 2"]:
    """How far the values beyond `rank` lie below the others."""
    rest = jnp.max(jnp.abs(values[:, rank:]), 1, initial=0)
    return safe_divide(values[:, rank - 1], jnp.maximum(rest, 10 * arrays.eps(values) * values[:, 0]))


class Matrix(_Ranked):
    """‖Lw‖², for a matrix L of shape (k, d): dense, sparse, or an operator.

    If a dense L has singular values that only rounding keeps from zero, state its `rank`.
    """

    L: Any
    rank: int | None = eqx.field(static=True, default=None)

    __setstate__ = set_fields

    def __init__(self, L: Any, rank: int | None = None) -> None:
        self.L = as_operator(L, "L") if is_operator(L) else arrays.as_inexact(L, "L", arrays.precision(L=L))
        self.rank = _as_rank(rank)
        if rank is not None and is_operator(L):
            raise ValueError("`rank` is for a dense `L`, not for a sparse matrix or an operator.")

    def __call__(self, w: Inexact[Array, " d"], /) -> Inexact[Array, " k"]:
        return self.L.apply(w) if isinstance(self.L, Operator) else times(self.L, w)

    @property
    def _rounded(self) -> bool:
        return self.rank is not None

    def _root(self, d: int, dtype: np.dtype) -> tuple[Inexact[Array, "k d"], Float[Array, " d"]]:
        L, sizes = super()._root(d, dtype)
        if self.rank is None:
            return L, sizes
        gaps = _gap(jax.vmap(Scaled.of, (None, 0))(L, _both(sizes)).sigma, self.rank)
        return L, _both(sizes)[jnp.argmax(gaps)]

    def _ready(self) -> Self:
        return self if self.rank is None else self._truncated()

    def _truncated(self) -> Self:
        if isinstance(self.L, Operator):
            return self
        sigma, V, sizes = self._svd(d := self.L.shape[1], self.L.dtype)
        V *= near_null(sigma, self._rank(sigma), 1000) if self.rank is None else jnp.arange(d) >= self.rank
        return eqx.tree_at(
            lambda p: p.L, self, self.L - frozen(times(V.conj(), times(V.T, self.L / sizes)) * sizes)
        )

    def _rank_in_doubt(self, d: int, dtype: np.dtype) -> Bool[Array, ""] | bool:
        return self.rank is None and super()._rank_in_doubt(d, dtype)

    def _is_valid(self) -> Bool[Array, ""]:
        if isinstance(self.L, Operator):
            return arrays.all_finite(self.L.magnitude())
        if self.rank is None:
            return arrays.all_finite(self.L)
        sigma = self._svd(self.L.shape[1], self.L.dtype).sigma
        return arrays.all_finite(self.L) & (sigma[self.rank - 1] > arrays.eps(sigma) * sigma[0])

    def _check(self, d: int) -> None:
        shape = self.L.shape
        if len(shape) != 2 or shape[1] != d:
            raise ValueError(f"`L` must have shape (k, {d}), one column for each feature; got {shape}.")
        self._check_rank(min(shape))


class Quadratic(_Ranked):
    """wᴴSw, for a positive semidefinite S of shape (d, d), such as a penalty matrix from mgcv.

    Eigenvalues at the level of rounding count as zero, or with `rank` all but the largest so many. S holds
    half the digits of its root, so prefer `Matrix(L)` if you have L.

    >>> import tikhojax as tj
    >>> penalty = tj.penalties.Quadratic([[1, -1], [-1, 1]])
    >>> print(tj.ridge([[1, 0], [0, 1]], [0, 3], 0.5, penalty=penalty).coef.round(3))
    [1. 2.]
    """

    S: Inexact[Array, "d d"]
    rank: int | None = eqx.field(static=True)
    _kept: tuple[Array, ...] | None = eqx.field(repr=False)  # From `_ready`.

    def __init__(self, S: Any, rank: int | None = None) -> None:
        self.S, self.rank = arrays.as_inexact(S, "S", arrays.precision(S=S)), _as_rank(rank)
        self._kept = None

    @property
    def _rounded(self) -> bool:
        return True

    def _decomposed(self) -> tuple[Array, ...]:
        """A `Scaled` root with exact zeros, whether S is valid, and whether its rank is in doubt. Frozen."""
        if self._kept is not None:
            return self._kept
        S = frozen(self.S + adjoint(self.S)) / 2
        sizes = _both(jnp.sqrt(jnp.abs(diagonal(S).real)))
        units = where(sizes > 0, sizes, where(jnp.any(sizes > 0), jnp.max(sizes), 1))
        mu, V = jax.vmap(eigh)(S / units[:, None] / units[..., None])
        # What has come out negative shows the size of the rounding, as when S has been float32.
        noise = 10 * jnp.maximum(arrays.eps(mu) * mu[:, :1], -mu[:, -1:])
        definite, ranks = mu[:, -1] >= -_INDEFINITE * mu[:, 0], jnp.sum(mu > noise, 1)
        if self.rank is None:
            which = where(definite[0], 0, 1)
            rank = ranks[which]
            doubt = (rank != ranks[1]) | ((rank > 0) & (mu[which, rank - 1] < 100 * noise[which, 0]))
            # If all its zeros have been through float32, or seven digits, they stand apart at that level.
            low, high = mu[which, 1:], mu[which, :-1]
            apart = (low > noise[which]) & (low < 1e-6 * mu[which, 0]) & (high > 100 * low)
            doubt |= jnp.any(apart) & (rank == jnp.sum(sizes[0] > 0))
        else:
            which = jnp.argmax(_gap(mu, self.rank) * definite)
            rank, doubt = self.rank, jnp.array(False)
        valid = definite[which] & ((rank == 0) | (mu[which, rank - 1] > noise[which, 0] / 10))
        sigma = jnp.sqrt(where(jnp.arange(len(S)) < rank, jnp.maximum(mu[which], 0), 0))
        return sigma, V[which], units[which], sizes[which], valid & arrays.all_finite(S), doubt

    def _ready(self) -> Self:
        return eqx.tree_at(lambda p: p._kept, self, self._decomposed(), is_leaf=lambda x: x is None)

    def _svd(self, d: int, dtype: np.dtype) -> Scaled:
        sigma, V, units = self._decomposed()[:3]
        return Scaled(sigma, V.astype(dtype), units)

    def _root(self, d: int, dtype: np.dtype) -> tuple[Inexact[Array, "k d"], Float[Array, " d"]]:
        sigma, V, _, sizes = self._decomposed()[:4]
        return (sigma[:, None] * adjoint(V) * sizes).astype(dtype), sizes

    def __call__(self, w: Inexact[Array, " d"], /) -> Inexact[Array, " k"]:
        # With Π the projector on S's range, dS = ΠdS(I − Π/2) + its adjoint, if the rank stays as it is.
        (sigma, V, units), R = self._decomposed()[:3], self._root(len(w), self.S.dtype)[0]
        change = matmul(adjoint(V), self._change() / units[:, None] / units)
        change -= matmul(matmul(change, V) * (sigma > 0), adjoint(V)) / 2
        return times(R + safe_divide(change, sigma[:, None]) * units, w)

    def _change(self) -> Inexact[Array, "d d"]:
        """Zero, with the derivatives of S."""
        change = self.S - frozen(self.S)
        return (change + adjoint(change)) / 2

    # S itself would leak its rounding errors, times λ, into the directions that are free.

    def _times(self, w: Inexact[Array, "*b d"]) -> Inexact[Array, "*b d"]:
        R = self._root(len(self.S), self.S.dtype)[0]
        return times(adjoint(R), times(R, w)) + times(self._change(), w)

    def _value(self, w: Inexact[Array, "*b d"]) -> Float[Array, "*b"]:
        Rw = times(self._root(len(self.S), self.S.dtype)[0], w)
        return inner(Rw, Rw) + inner(w, times(self._change(), w))

    def _is_valid(self) -> Bool[Array, ""]:
        return self._decomposed()[4]

    def _rank_in_doubt(self, d: int, dtype: np.dtype) -> Bool[Array, ""]:
        return self._decomposed()[5]

    def _check(self, d: int) -> None:
        if self.S.shape != (d, d):
            raise ValueError(f"`S` must have shape ({d}, {d}), to match the features; got {self.S.shape}.")
        self._check_rank(d)
