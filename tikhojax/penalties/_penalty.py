"""What a penalty is, and what the solvers find out about it from L alone."""

import abc
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._backend.factorizations import svd
from .._backend.linalg import adjoint, inner, safe_divide
from .._base import arrays
from .._base.arrays import where
from .._jax.derivatives import frozen
from .._jax.jit import compiled
from .._numerics.operator import probe


class Scaled(NamedTuple):
    """The singular values and right singular vectors of L/sizes."""

    sigma: Float[Array, " d"]
    V: Inexact[Array, "d d"]
    sizes: Float[Array, " d"]

    @staticmethod
    def of(L: Inexact[Array, "k d"], sizes: Float[Array, " d"]) -> "Scaled":
        sizes = where(sizes != 0, sizes, 1)
        _, sigma, Vh = svd(jnp.pad(L / sizes, ((0, max(len(sizes) - len(L), 0)), (0, 0))))
        return Scaled(sigma, adjoint(Vh), sizes)


class Penalty(eqx.Module):
    """The penalty ‖Lw‖² = wᴴΩw. A subclass defines `__call__`, which applies L."""

    @abc.abstractmethod
    def __call__(self, w: Inexact[Array, " d"], /) -> Inexact[Array, " k"]:
        """Lw, which must be linear in w."""

    @property
    def _separable(self) -> bool:
        """Whether Ω is diagonal."""
        return False

    @property
    def _rounded(self) -> bool:
        """Whether L is the root of a rounded Ω, whose null space is known to less than all digits."""
        return False

    @property
    def _in_any_precision(self) -> bool:
        """Whether rounding its arrays has left its null space as it was."""
        return self._separable

    def _ready(self) -> Self:
        """This penalty, with whatever does not depend on w computed once."""
        return self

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

    def _rows(self, w: Inexact[Array, " d"]) -> tuple[Inexact[Array, " k"], Float[Array, " k"]]:
        """Values r and weights s, with wᴴΩw = Σ s|r|². Unlike L, s has a derivative where it is 0."""
        return (Lw := self(w)), jnp.ones_like(Lw.real)

    def _rank(self, sigma: Float[Array, " d"]) -> Int[Array, ""] | int:
        """The rank of L, given its singular values."""
        return jnp.sum(sigma > 10 * arrays.eps(sigma) * sigma[0])

    def _root(self, d: int, dtype: np.dtype) -> tuple[Inexact[Array, "k d"], Float[Array, " d"]]:
        """L, and the size of each column, by which its rounding errors are judged. Frozen."""
        L = frozen(jax.vmap(frozen(self), out_axes=1)(jnp.eye(d, dtype=dtype)))
        return L, jnp.max(jnp.abs(L), 0, initial=0)

    def _svd(self, d: int, dtype: np.dtype) -> Scaled:
        """That of L with each column at unit size, so that units decide no rank. Frozen."""
        return Scaled.of(*self._root(d, dtype))

    def _whiten(self, d: int, dtype: np.dtype) -> tuple[Inexact[Array, "d d"], Bool[Array, " d"]]:
        """A frozen, invertible T and a mask `free`, such that TᴴΩT = diag(not free)."""
        sigma, V, sizes = self._svd(d, dtype)
        free = jnp.arange(d) >= self._rank(sigma)
        return V / sizes[:, None] / where(free, 1, sigma), free

    def _null_error(self, d: int, dtype: np.dtype) -> Float[Array, ""] | float:
        """How many times eps the `free` columns of `_whiten` may lie off the null space."""
        sigma = self._svd(d, dtype).sigma
        condition = safe_divide(sigma[0], sigma[jnp.maximum(self._rank(sigma) - 1, 0)])
        return condition**2 if self._rounded else condition

    # For a score that jumps with the rank. If L is the root of a rounded Ω, its zeros come out near √eps.

    def _truncated(self) -> "Penalty":
        """This penalty, with those zeros made exact if there is no doubt of them."""
        return self

    def _rank_in_doubt(self, d: int, dtype: np.dtype) -> Bool[Array, ""] | bool:
        if self._known_free(d) or self._separable:
            return False
        sigma = self._svd(d, dtype).sigma
        return near_null(sigma, self._rank(sigma), 4)[-1]


def near_null(sigma: Float[Array, " d"], rank: Int[Array, ""] | int, gap: float) -> Bool[Array, " d"]:
    """The singular values that may be zeros of a rounded Ω, and that a gap of this factor sets apart."""
    above = jnp.sum(sigma > 4 * arrays.eps(sigma) ** 0.5 * sigma[0])
    apart = (above < rank) & (sigma[above - 1] > gap * sigma[above])
    return apart & (jnp.arange(len(sigma)) >= above)


@compiled("d")
def _is_linear(penalty: Penalty, d: int) -> Bool[Array, ""]:
    a, b = probe(2 * d, jnp.result_type(float)).reshape(2, d)
    La, Lb, mixed = (arrays.cast(penalty, a.dtype)(w) for w in (a, b, 3 * a - 7 * b))
    gap, size = (jnp.sum(jnp.abs(x)) for x in (mixed - 3 * La + 7 * Lb, mixed))
    return (gap <= 0.01 * size) | ~arrays.all_finite(penalty)  # The status tells of bad parameters.
