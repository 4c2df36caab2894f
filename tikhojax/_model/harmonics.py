"""The cosine and Hartley transforms, which diagonalize convolutions and differences, or nearly do."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact

from .._backend.linalg import abs2, materialized
from .._backend.loops import unless_idle
from .._base.arrays import eps, where
from .._jax.derivatives import frozen
from ..operators import Convolution
from ..penalties import Difference, Penalty
from .design import Design

_STIFF = 1000  # Beyond this λ, at unit norms, to even out a penalty alone saves more than it costs.


class Harmonics(eqx.Module):
    """An orthonormal real basis H of flattened images: the DCT-II's, or if `periodic` Hartley's cos + sin."""

    sides: tuple[int, ...] = eqx.field(static=True)
    periodic: bool = eqx.field(static=True)

    @staticmethod
    def of(X: Convolution) -> "Harmonics":
        return Harmonics(X._sides, X.boundary == "periodic")

    def suits(self, penalty: Penalty | None) -> bool:
        """Whether `roughness` is near the penalty."""
        if type(penalty) is not Difference:
            return penalty is None
        return penalty.order == 0 or (penalty.shape or (math.prod(self.sides),)) == self.sides

    def roughness(self, penalty: Any, dtype: np.dtype) -> Float[Array, " d"]:
        """The eigenvalues of no penalty, or of differences that wrap around or are reflected as H is."""
        if penalty is None or penalty.order == 0:
            return jnp.ones(math.prod(self.sides), dtype)
        total: Any = 0
        for side in self.sides:
            k = np.arange(side)
            angles = np.pi / side * (np.minimum(k, side - k) if self.periodic else k / 2)
            values = jnp.asarray((2 * np.sin(angles)) ** (2 * penalty.order), dtype)
            # Without the barrier, XLA would take the sum as it compiles.
            total = jnp.expand_dims(total, -1) + materialized(values)
        return total.ravel()

    def analyse(self, v: Inexact[Array, "*b d"]) -> Inexact[Array, "*b d"]:
        """Hᵀv."""
        return self._on_images(_hartley if self.periodic else _dct, v)

    def synthesize(self, z: Inexact[Array, "*b d"]) -> Inexact[Array, "*b d"]:
        """Hz."""
        return self._on_images(_hartley if self.periodic else _inverse_dct, z)

    def filtered(self, gains: Float[Array, "*#b d"], v: Inexact[Array, "*b d"]) -> Inexact[Array, "*b d"]:
        return self.synthesize(gains * self.analyse(v))

    def convolved(self, h: Inexact[Array, " d"], z: Inexact[Array, "*b d"]) -> Inexact[Array, "*b d"]:
        """HᵀAHz, for the A of eigenvalues h. A shift mixes each Hartley mode with its opposite."""
        if not self.periodic:
            return h * z
        return h.real * z - h.imag * self._on_images(lambda x: _opposite(x, *range(1, x.ndim)), z)

    def diagonal(self, values: Float[Array, " d"]) -> Float[Array, " d"]:
        """That of H diag(values) Hᵀ, if opposite modes have equal values."""
        if self.periodic:
            return jnp.full_like(values, jnp.mean(values))
        x = values.reshape(self.sides)
        for axis, side in enumerate(self.sides):  # As 2 cos² θ = 1 + cos 2θ.
            waves = x * _along(x, axis, (np.arange(side) > 0) * _twiddles(side) ** 2)
            x = (jnp.sum(x, axis, keepdims=True) + jnp.fft.fft(waves, axis=axis).real) / side
        return x.ravel()

    def _on_images(self, function: Callable[[Array], Array], v: Array) -> Array:
        if jnp.iscomplexobj(v):
            return lax.complex(*self._on_images(function, jnp.stack([v.real, v.imag])))
        return function(v.reshape(math.prod(v.shape[:-1]), *self.sides)).reshape(v.shape)


# These take a batch of real images, and one real FFT. JAX's own DCT takes several times as long.


def _opposite(x: Array, *axes: int) -> Array:
    """The entry at −k, for each frequency k."""
    return jnp.roll(jnp.flip(x, axes), 1, axes) if axes else x


def _along(x: Array, axis: int, values: np.ndarray) -> Array:
    """Constants at the precision of x, to multiply it by along an axis."""
    dtype = np.result_type(x.real.dtype, np.complex64 if np.iscomplexobj(values) else np.float32)
    return jnp.asarray(values.astype(dtype).reshape(-1, *[1] * (x.ndim - 1 - axis)))


def _twiddles(side: int) -> np.ndarray:
    return np.exp(-0.5j * np.pi * np.arange(side) / side)


def _unfolded(low: Array, high: Array, side: int) -> Array:
    """Frequencies from 0 to side/2 along the last axis, and then the rest, given at their opposites."""
    return jnp.concatenate([low, jnp.flip(high[..., 1 : (side + 1) // 2], -1)], -1)


def _hartley(x: Array) -> Array:
    V = jnp.fft.rfftn(x, axes=range(1, x.ndim), norm="ortho")
    return _unfolded(V.real - V.imag, _opposite(V.real + V.imag, *range(1, x.ndim - 1)), x.shape[-1])


def _shuffle(side: int) -> np.ndarray:
    return np.concatenate([np.arange(0, side, 2), np.arange(1, side, 2)[::-1]])


def _scales(side: int) -> np.ndarray:
    return np.sqrt(np.where(np.arange(side) > 0, 2, 1) / side)


def _dct(x: Array) -> Array:
    """Makhoul's method: the FFT of the even entries followed by the odd ones in reverse."""
    *others, (last, side) = axes = list(enumerate(x.shape))[1:]
    for axis, k in axes:
        x = jnp.take(x, _shuffle(k), axis, mode="clip")
    V = jnp.fft.rfftn(x, axes=range(1, x.ndim))
    for axis, k in others:
        w = _along(V, axis, _scales(k) * _twiddles(k) / 2)
        V = w * V + jnp.conj(w) * _opposite(V, axis)
    V *= _along(V, last, (_scales(side) * _twiddles(side))[: side // 2 + 1])
    return _unfolded(V.real, -V.imag, side)


def _inverse_dct(z: Array) -> Array:
    axes, V = list(enumerate(z.shape))[1:], z
    for axis, k in reversed(axes):
        w, half = np.conj(_twiddles(k)) / _scales(k), slice(k // 2 + 1 if V is z else k)
        own, opposite = (x[..., half] if V is z else x for x in (V, _opposite(V, axis)))
        V = _along(z, axis, w[half]) * own - _along(z, axis, (1j * (np.arange(k) > 0) * w)[half]) * opposite
    x = jnp.fft.irfftn(V, z.shape[1:], range(1, z.ndim))
    for axis, k in axes:
        x = jnp.take(x, np.argsort(_shuffle(k)), axis, mode="clip")
    return x


class Approximation(eqx.Module):
    """Matrices near AᴴPA and Ω that H diagonalizes, to precondition with. Frozen."""

    harmonics: Harmonics
    gram: Float[Array, " #d"]
    omega: Float[Array, " d"]
    useful: Float[Array, " 2"]  # The λ, at unit norms, between which it saves more than it costs.

    @staticmethod
    def of(design: Design, penalty: Penalty | None, norm: Array | None = None) -> "Approximation | None":
        """None if there are none. Given its `norm`, any other design passes for a multiple of I."""
        X, p = frozen((getattr(design, "X", None), design.weights))
        if isinstance(X, Convolution) and (harmonics := Harmonics.of(X)).suits(penalty):
            gram = abs2(X._transfer([side * (1 if harmonics.periodic else 2) for side in X._sides]))
            for axis, side in enumerate(() if harmonics.periodic else X._sides):
                gram = lax.slice_in_dim(gram + _opposite(gram, axis), 0, side, axis=axis) / 2
            # Under a mask, only a blur that passes fewer modes than rows are left is the main obstacle.
            rows, passed = jnp.sum(p > 0) / len(p), jnp.mean(gram > jnp.max(gram) / 100)
            suits = (passed < rows / 2) | (jnp.all(p > 0) if penalty is None else rows > 0.75)
            gram, useful = gram.ravel() / len(p), (4 * ~suits, 0.003 if penalty is None else np.inf)
        elif norm is not None and type(penalty) is Difference:
            harmonics = Harmonics(penalty.shape or (design.size,), penalty.periodic)
            gram, useful = norm[None], (_STIFF, np.inf)
        else:
            return None
        omega = harmonics.roughness(penalty, p.dtype)
        return Approximation(harmonics, gram, omega, jnp.array(useful, p.dtype))

    def gains(self, level: Array, lam: Array, shift: Array | float = 0.0) -> Float[Array, "*b d"]:
        """The eigenvalues of (level·AᴴPA + λΩ)⁻¹, with a `shift` relative to the first term's norm."""
        top = level * jnp.max(self.gram)
        # The constant is never magnified, since both terms may annihilate it.
        least = top * where(jnp.arange(len(self.omega)) == 0, 1, 16 * eps(top))
        values = jnp.maximum(level * self.gram + lam * self.omega + shift * top, least)
        return 1 / where(values > 0, values, 1)

    def times(self, gains: Array, v: Array, marked: Bool[Array, ""], otherwise: Array) -> Array:
        """H diag(gains) Hᵀv, `where` that pays."""
        filtered = lambda: where(marked, self.harmonics.filtered(gains, v), otherwise)  # noqa: E731
        return unless_idle(marked, filtered, lambda: otherwise)


def diagonalizes(X: Any, penalty: Any) -> bool:
    """Whether one transform diagonalizes both."""
    if not (isinstance(X, Convolution) and Harmonics.of(X).suits(penalty)):
        return False
    order, wraps = (0, False) if penalty is None else (penalty.order, penalty.periodic)
    if X.boundary == "periodic":
        return order == 0 or wraps
    return X.boundary == "reflect" and X.symmetric and (order == 0 or (order == 1 and not wraps))
