"""Penalties with a weight for each coefficient."""

import abc
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._backend.linalg import flushed, inner, matmul
from .._base import arrays
from .._base.arrays import where
from .._base.labels import labels_of
from .._base.record import set_fields
from .._jax.derivatives import frozen, known
from ._penalty import Penalty


class _Weighted(Penalty):
    """Σ pⱼwⱼ². It is written in p and not √p, which has no derivative at 0."""

    p: eqx.AbstractVar[Array]

    @property
    def _separable(self) -> bool:
        return True

    @abc.abstractmethod
    def _diagonal(self) -> Float[Array, " d"]: ...

    def __call__(self, w: Inexact[Array, " d"], /) -> Inexact[Array, " d"]:
        return jnp.sqrt(self._diagonal()) * w

    def _check(self, d: int) -> None:
        if (shape := jax.eval_shape(self._diagonal).shape) != (d,):
            raise ValueError(
                f"`penalty` must have one entry for each of the {d} features or kernels, got shape {shape}."
            )

    def _known_free(self, d: int) -> int:
        with jax.ensure_compile_time_eval():
            count = jnp.sum(self._diagonal() == 0)
        return 0 if arrays.is_traced(count) else int(count)

    def _off(self) -> Bool[Array, " d"] | None:
        """The features whose weight is ∞. None if all are known to be finite, which spares a copy of X."""
        possible = arrays.is_traced(self.p) or np.isposinf(self.p).any()
        return jnp.isposinf(self._diagonal()) if possible else None

    def _finite(self) -> Self:
        """This penalty with the largest of its other weights for each ∞, which keeps their range."""
        infinite = jnp.isposinf(self.p)
        most = jnp.max(where(infinite, 0, frozen(self.p)))
        return eqx.tree_at(lambda it: it.p, self, where(infinite, where(most > 0, most, 1), self.p))

    def _is_valid(self) -> Bool[Array, ""]:
        return jnp.all((self._diagonal() >= 0) & (self._diagonal() < jnp.inf))

    def _times(self, w: Inexact[Array, "*b d"]) -> Inexact[Array, "*b d"]:
        return self._diagonal() * w

    def _value(self, w: Inexact[Array, "*b d"]) -> Float[Array, "*b"]:
        return inner(w, self._times(w))

    def _rows(self, w: Inexact[Array, " d"]) -> tuple[Inexact[Array, " k"], Float[Array, " k"]]:
        return w, self._diagonal()

    def _whiten(self, d: int, dtype: np.dtype) -> tuple[Inexact[Array, "d d"], Bool[Array, " d"]]:
        p = frozen(self._diagonal())
        return jnp.diag(where(p == 0, 1, p) ** -0.5).astype(dtype), p == 0


def _static_labels(values: Any) -> tuple[int, ...] | None:
    """Those of a Series. As a leaf of integers they would stop `jax.grad` of the penalty."""
    return None if (labels := labels_of(values)) is None else tuple(np.asarray(labels).tolist())


class Diagonal(_Weighted):
    """Σ pⱼwⱼ². A feature with pⱼ = 0 is free, and one with pⱼ = ∞ is left out."""

    p: Float[Array, " d"]
    _labels: tuple[int, ...] | None = eqx.field(static=True, repr=False, default=None)

    __setstate__ = set_fields

    def __init__(self, p: Any) -> None:
        self.p, self._labels = arrays.as_real(p, "p"), _static_labels(p)

    def _diagonal(self) -> Float[Array, " d"]:
        return flushed(self.p)


class Groups(_Weighted):
    """`Diagonal(p[ids])`: feature j is in group `ids[j]`, counted from 0, and each group has a weight.

    With a stack of `Precomputed()` kernels, j counts those, and the kernel is Σ Kⱼ/p[ids[j]].
    """

    ids: Int[Array, " d"]
    p: Float[Array, " groups"]
    _labels: tuple[int, ...] | None = eqx.field(static=True, repr=False, default=None)

    __setstate__ = set_fields

    def __init__(self, ids: Any, p: Any) -> None:
        self.ids, self._labels = arrays.as_counts(ids, "ids"), _static_labels(ids)
        self.p = arrays.as_real(p, "p")

    def _check(self, d: int) -> None:
        if self.p.ndim != 1:
            raise ValueError(
                f"`p` must have one entry for each group, got shape {self.p.shape}. "
                "Only `evaluate` and `select` take rows of candidates, and `ridge` with `per_target` a "
                "column for each target."
            )
        super()._check(d)

    def _diagonal(self) -> Float[Array, " d"]:
        listed = (self.ids >= 0) & (self.ids < len(self.p))
        return where(arrays.pad_axes(listed, self.p.ndim), flushed(self.p)[self.ids], jnp.nan)

    def _loosest(self, axis: int) -> "Groups":
        """Each group's least weight along an axis. A route that suits its free features suits them all."""
        with jax.ensure_compile_time_eval():
            return Groups(self.ids, jnp.min(self.p, axis, initial=jnp.inf))

    def _inverse(self) -> Float[Array, "m *t"]:
        """The factor of each kernel in a stack. It is NaN unless the weight is positive."""
        p = self._diagonal()
        return where(p > 0, 1 / where(jnp.isposinf(p), jnp.inf, p), jnp.nan)

    def _mix(self, stack: Inexact[Array, "m *s"]) -> Inexact[Array, "*s"]:
        """Σ Kⱼ/pⱼ. Junk in the stack stays in the result, for cleaning to find, but not in its derivative."""

        def mix(inverse: Array, stack: Array) -> Array:
            return matmul(inverse, stack.reshape(len(stack), stack[0].size)).reshape(stack.shape[1:])

        args = arrays.cast(self._inverse(), stack.dtype), stack
        return known(lambda x: mix(x[0], where(jnp.isfinite(x[1]), x[1], 0)), args, mix(*frozen(args)))
