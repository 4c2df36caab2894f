"""Penalties with a weight for each coefficient."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._base import arrays
from .._base.derivatives import frozen
from .._numerics.linalg import flushed, inner
from ._penalty import Penalty


class _Weighted(Penalty):
    """Σ pⱼwⱼ². It is written in p and not √p, which has no derivative at 0."""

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

    def _rows(self, w: Inexact[Array, " d"]) -> tuple[Inexact[Array, " k"], Float[Array, " k"]]:
        return w, self._diagonal()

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
