"""Penalties ‖Lw‖² in place of ‖w‖². Whatever L maps to zero is left free.

>>> import jax.numpy as jnp, tikhojax as tj
>>> fit = tj.ridge(jnp.eye(3), [0, 1, 0], 1 / 3, penalty=tj.penalties.Difference(2))
>>> print((7 * fit.coef).round(3))
[2. 3. 2.]
"""

import abc
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, Int

from ._base import arrays
from ._base.derivatives import frozen
from ._base.jit import compiled
from ._numerics.linalg import adjoint, flushed, inner, svd, times
from ._numerics.operator import Operator, as_operator, is_operator, probe

__all__ = ["Diagonal", "Difference", "Groups", "Matrix", "Penalty"]


class Penalty(eqx.Module):
    """The penalty ‖Lw‖² = wᴴΩw. A subclass defines `__call__`, which applies L."""

    _separable: ClassVar[bool] = False  # Whether Ω is diagonal.

    @abc.abstractmethod
    def __call__(self, w: Inexact[Array, " d"], /) -> Inexact[Array, " k"]:
        """Lw, which must be linear in w."""

    def _check(self, d: int) -> None:
        """Raise unless this penalty fits d coefficients."""
        if not arrays.holds_concretely(_is_linear, self, d):
            raise ValueError(
                f"`penalty` must be linear in w, and {type(self).__name__} is not: it returns Lw, whose "
                "squared norm is the penalty. To shrink toward a vector, use `prior_mean`."
            )

    def _is_valid(self) -> Bool[Array, ""]:
        return arrays.all_finite(self)

    def _known_free(self, d: int) -> int:
        """The dimension of L's null space, or 0 if that is not known until the program runs."""
        return 0

    def _free_count(self, d: int, dtype: np.dtype) -> Int[Array, ""] | int:
        """The dimension of L's null space."""
        return self._known_free(d) or jnp.sum(self._whiten(d, dtype)[1])

    def _times(self, w: Inexact[Array, "*b d"]) -> Inexact[Array, "*b d"]:
        """Ωw for each vector w."""

        def one(w: Array) -> Array:
            Lw, transpose = jax.vjp(self, w)
            return jnp.conj(transpose(jnp.conj(Lw))[0])

        return jnp.vectorize(one, signature="(d)->(d)")(w)

    def _value(self, w: Inexact[Array, "*b d"]) -> Float[Array, "*b"]:
        """wᴴΩw for each vector w."""
        Lw = jnp.vectorize(self, signature="(d)->(k)")(w)
        return inner(Lw, Lw)

    def _smoother(self, v: Inexact[Array, " d"], lam: Float[Array, ""]) -> Inexact[Array, " d"] | None:
        """About (I + λΩ)^(−½)v, by a Hermitian operator, if there is a cheap one."""
        return None

    def _rank(self, sigma: Float[Array, " d"]) -> Int[Array, ""] | int:
        """The rank of L, given its singular values."""
        return jnp.sum(sigma > 10 * arrays.eps(sigma) * sigma[0])

    def _svd(
        self, d: int, dtype: np.dtype
    ) -> tuple[Float[Array, " d"], Inexact[Array, "d d"], Float[Array, " d"]]:
        """σ and V of L with each column at unit size, so that units decide no rank; and the sizes. Frozen."""
        L = frozen(jax.vmap(frozen(self), out_axes=1)(jnp.eye(d, dtype=dtype)))
        sizes = jnp.where(jnp.any(L != 0, 0), jnp.max(jnp.abs(L), 0, initial=0), 1)
        _, sigma, Vh = svd(jnp.pad(L / sizes, ((0, max(d - len(L), 0)), (0, 0))))
        return sigma, adjoint(Vh), sizes

    def _whiten(self, d: int, dtype: np.dtype) -> tuple[Inexact[Array, "d d"], Bool[Array, " d"]]:
        """A frozen, invertible T and a mask `free`, such that TᴴΩT = diag(not free)."""
        sigma, V, sizes = self._svd(d, dtype)
        free = jnp.arange(d) >= self._rank(sigma)
        return V / sizes[:, None] / jnp.where(free, 1, sigma), free

    # For a score that jumps with the rank. If L is the root of a rounded Ω, its zeros come out near √eps.

    def _near_null(self, sigma: Float[Array, " d"], gap: float) -> Bool[Array, " d"]:
        """The singular values that may be such zeros, and that a gap of this factor sets apart."""
        above = jnp.sum(sigma > 4 * arrays.eps(sigma) ** 0.5 * sigma[0])
        apart = (above < self._rank(sigma)) & (sigma[above - 1] > gap * sigma[above])
        return apart & (jnp.arange(len(sigma)) >= above)

    def _truncated(self) -> "Penalty":
        """This penalty, with those zeros made exact if there is no doubt of them."""
        return self

    def _rank_in_doubt(self, d: int, dtype: np.dtype) -> Bool[Array, ""] | bool:
        return (
            not self._known_free(d) and not self._separable and self._near_null(self._svd(d, dtype)[0], 4)[-1]
        )


@compiled("d")
def _is_linear(penalty: Penalty, d: int) -> Bool[Array, ""]:
    a, b = probe(2 * d, jnp.result_type(float)).reshape(2, d)
    La, Lb, mixed = (arrays.cast(penalty, a.dtype)(w) for w in (a, b, 3 * a - 7 * b))
    gap, size = (jnp.sum(jnp.abs(x)) for x in (mixed - 3 * La + 7 * Lb, mixed))
    return (gap <= 0.01 * size) | ~arrays.all_finite(penalty)  # The status tells of bad parameters.


class _Weighted(Penalty):
    """Σ pⱼwⱼ². It is written in p and not √p, which has no derivative at 0."""

    _separable = True

    @abc.abstractmethod
    def _diagonal(self) -> Float[Array, " d"]: ...

    def __call__(self, w: Inexact[Array, " d"], /) -> Inexact[Array, " d"]:
        return jnp.sqrt(self._diagonal()) * w

    def _check(self, d: int) -> None:
        if (shape := jax.eval_shape(self._diagonal).shape) != (d,):
            raise ValueError(
                f"`penalty` must have one entry for each of the {d} features, got shape {shape}."
            )

    def _known_free(self, d: int) -> int:
        with jax.ensure_compile_time_eval():
            count = jnp.sum(self._diagonal() == 0)
        return 0 if arrays.is_traced(count) else int(count)

    def _is_valid(self) -> Bool[Array, ""]:
        return jnp.all((self._diagonal() >= 0) & (self._diagonal() < jnp.inf))

    def _times(self, w: Inexact[Array, "*b d"]) -> Inexact[Array, "*b d"]:
        return self._diagonal() * w

    def _value(self, w: Inexact[Array, "*b d"]) -> Float[Array, "*b"]:
        return inner(w, self._times(w))

    def _whiten(self, d: int, dtype: np.dtype) -> tuple[Inexact[Array, "d d"], Bool[Array, " d"]]:
        p = frozen(self._diagonal())
        return jnp.diag(jnp.where(p == 0, 1, p) ** -0.5).astype(dtype), p == 0


class Diagonal(_Weighted):
    """Σ pⱼwⱼ². A feature with pⱼ = 0 is free."""

    p: Float[Array, " d"]

    def __init__(self, p: Any) -> None:
        self.p = arrays.as_real(p, "p")

    def _diagonal(self) -> Float[Array, " d"]:
        return flushed(self.p)


class Groups(_Weighted):
    """`Diagonal(p[ids])`: feature j is in group `ids[j]`, counted from 0, and each group has a weight."""

    ids: Int[Array, " d"]
    p: Float[Array, " groups"]

    def __init__(self, ids: Any, p: Any) -> None:
        self.ids = arrays.as_counts(ids, "ids")
        self.p = arrays.as_real(p, "p")

    def _check(self, d: int) -> None:
        if self.p.ndim != 1:
            raise ValueError(
                f"`p` must have one entry for each group, got shape {self.p.shape}. "
                "Only `evaluate` and `select` take rows of candidates."
            )
        super()._check(d)

    def _diagonal(self) -> Float[Array, " d"]:
        known = (self.ids >= 0) & (self.ids < self.p.shape[-1])
        return jnp.where(known, flushed(self.p)[..., self.ids], jnp.nan)


class Matrix(Penalty):
    """‖Lw‖², for a matrix L of shape (k, d): dense, sparse, or a lineax operator."""

    L: Any

    def __init__(self, L: Any) -> None:
        self.L = as_operator(L, "L") if is_operator(L) else arrays.as_inexact(L, "L", arrays.precision(L=L))

    def __call__(self, w: Inexact[Array, " d"], /) -> Inexact[Array, " k"]:
        return self.L.apply(w) if isinstance(self.L, Operator) else times(self.L, w)

    def _truncated(self) -> Penalty:
        if isinstance(self.L, Operator):
            return self
        sigma, V, sizes = self._svd(self.L.shape[1], self.L.dtype)
        V *= self._near_null(sigma, 1000)
        return eqx.tree_at(
            lambda p: p.L, self, self.L - frozen(times(V.conj(), times(V.T, self.L / sizes)) * sizes)
        )

    def _is_valid(self) -> Bool[Array, ""]:
        return arrays.all_finite(self.L.magnitude() if isinstance(self.L, Operator) else self.L)

    def _check(self, d: int) -> None:
        shape = self.L.shape
        if len(shape) != 2 or shape[1] != d:
            raise ValueError(f"`L` must have shape (k, {d}), one column for each feature; got {shape}.")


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
