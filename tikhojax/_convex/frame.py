"""Coordinates x for an iterative solver: values f = Zx at the rows, and the penalty xᵀΩx.

The unpenalized functions are coordinates like any other, on which Ω is zero.
"""

import abc
from typing import cast

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._backend.linalg import adjoint_times, materialized, matmul, safe_divide, safe_sqrt, times
from .._base.arrays import where
from .._dense.factor import ACTIVE, FREE
from .._jax.derivatives import frozen
from .._model.design import Design, OperatorDesign
from .._model.harmonics import Approximation, diagonalizes
from .._plan.problem import Problem
from ..operators import Convolution
from ..penalties import Penalty

_PROBES = 16
_WORTH_COARSE = 2**18  # Entries of Z.


class Frame(eqx.Module):
    """`gram` and `omega` are the frozen diagonals of ZᵀPZ and Ω, or estimates of them."""

    weights: Float[Array, " n"]
    gram: Float[Array, " m"]
    omega: Float[Array, " m"]
    coarse: Float[Array, "n m"] | None  # Z with unit columns, in single precision, if that would save time.
    near: Approximation | None = eqx.field(default=None, kw_only=True)  # Nearer than the diagonals.

    @abc.abstractmethod
    def apply(self, x: Float[Array, "*b m"]) -> Float[Array, "*b n"]:
        """Zx."""

    @abc.abstractmethod
    def adjoint(self, r: Float[Array, "*b n"]) -> Float[Array, "*b m"]:
        """Zᵀr."""

    @abc.abstractmethod
    def metric(self, x: Float[Array, "*b m"]) -> Float[Array, "*b m"]:
        """Ωx."""

    def matrix(self) -> Float[Array, "n m"] | None:
        """Z, if its entries are at hand."""
        return None

    def diagonalized(self) -> Array | bool:
        """Whether `near` is exact."""
        return False

    @property
    def top(self) -> Float[Array, ""]:
        """The largest ratio of data to penalty along a coordinate, or 1: the scale of λ."""
        top = jnp.max(safe_divide(self.gram, self.omega))
        return where(top > 0, top, 1)

    @property
    def bottom(self) -> Float[Array, ""]:
        """The smallest such ratio that is not zero."""
        ratios = safe_divide(self.gram, self.omega)
        return jnp.min(where(ratios > 0, ratios, self.top))


class Modal(Frame):
    """The modes of the squared loss, in which ZᵀPZ and Ω are both diagonal. Frozen.

    Kernels, wide X, penalties and splines all look alike here. Rows of weight zero are zero.
    """

    Z: Float[Array, "n m"]

    @staticmethod
    def of(problem: Problem) -> "Modal":
        problem = frozen(problem)
        system, factor, p = problem.system, problem.spectrum, problem.system.weights
        modes = problem.modes(jnp.zeros((1, len(p)), p.dtype))
        free, active = factor.kind == FREE, (factor.kind == ACTIVE) & (factor.mu > 0)
        gram, N = where(free, 1, active * factor.mu), system.block
        Z = modes.vectors * where(modes.orthonormal, safe_sqrt(gram), gram > 0)
        Z = jnp.hstack([Z * safe_divide(1, jnp.sqrt(p))[:, None], N])
        gram, coarse = jnp.concatenate([gram, matmul(p, N**2)]), None
        if Z.dtype == jnp.float64 and Z.size >= _WORTH_COARSE:
            coarse = (Z * safe_divide(1, jnp.sqrt(gram))).astype(jnp.float32)
        return Modal(p, gram, jnp.pad(where(free, 0, 1).astype(p.dtype), (0, N.shape[1])), coarse, Z)

    def apply(self, x: Array) -> Array:
        return times(self.Z, x)

    def adjoint(self, r: Array) -> Array:
        return adjoint_times(self.Z, r)

    def metric(self, x: Array) -> Array:
        return self.omega * x

    def matrix(self) -> Array:
        return self.Z

    def fit(self, f: Float[Array, "*b n"]) -> Float[Array, "*b m"]:
        """The coordinates of a function of this frame, given its values."""
        resolved = self.gram > jnp.finfo(f.dtype).eps * self.top * self.omega
        return resolved * safe_divide(self.adjoint(self.weights * f), self.gram)


class Plain(Frame):
    """A linear model's own coefficients, then its intercept. Differentiable, and needs only products."""

    design: Design  # Centred.
    penalty: Penalty | None

    @staticmethod
    def of(design: Design, penalty: Penalty | None) -> "Plain":
        design, k = design.centred(), len(design.free)
        still, p, rng = frozen(design), frozen(design.weights), np.random.default_rng(0)
        if still.entries is not None:
            gram = matmul(p, still.entries**2)
        else:  # Hutchinson's estimate.
            signs = rng.choice(np.array([-1, 1], np.int8), (_PROBES, len(p)))
            signs = materialized(signs)  # Or XLA would multiply them as it compiles, slowly.
            gram = _pooled(jnp.mean(still.adjoint(jnp.sqrt(p) * signs) ** 2, 0))
        omega = jnp.ones_like(gram)
        if penalty is not None and penalty._separable:
            omega = frozen(penalty)._times(omega)
        elif penalty is not None:
            signs = rng.choice(np.array([-1, 1], np.int8), design.size).astype(p.dtype)
            omega *= frozen(penalty)._value(jnp.asarray(signs)) / design.size
        gram, omega = jnp.pad(gram, (0, k), constant_values=1), jnp.pad(omega, (0, k))
        near = Approximation.of(design, penalty)
        return Plain(design.weights, gram, omega, None, design, penalty, near=near)

    def split(self, x: Float[Array, "*b m"]) -> tuple[Float[Array, "*b d"], Float[Array, "*b k"]]:
        return x[..., : self.design.size], x[..., self.design.size :]

    def apply(self, x: Array) -> Array:
        w, b = self.split(x)
        return self.design.apply(w) + self.design.free.apply(b)

    def adjoint(self, r: Array) -> Array:
        return jnp.concatenate([self.design.adjoint(r), self.design.free.adjoint(r)], -1)

    def metric(self, x: Array) -> Array:
        w, b = self.split(x)
        return jnp.concatenate([w if self.penalty is None else self.penalty._times(w), jnp.zeros_like(b)], -1)

    def diagonalized(self) -> Array | bool:
        X, free = cast(OperatorDesign, self.design).X, self.design.free
        plain = free.uniform and not len(free) and diagonalizes(X, self.penalty)
        return plain and cast(Convolution, X)._is_as_made()

    def matrix(self) -> Array | None:
        A = self.design.entries
        return None if A is None else jnp.hstack([A, self.design.free.basis.T])


def _pooled(estimate: Float[Array, " d"]) -> Float[Array, " d"]:
    """One value for all the columns of about the mean size. Noise in a preconditioner would slow CG."""
    mean = jnp.mean(estimate)
    return where((estimate > mean / 30) & (estimate < mean * 30), mean, estimate)
