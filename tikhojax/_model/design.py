"""The space of functions that a method searches, seen through A: coefficients ↦ values at the rows.

A method that touches the data only through a `Design` serves linear and kernel models alike. Vectors lie
along the last axis, and everything here may be differentiated.
"""

import abc
import dataclasses
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .._base.derivatives import frozen, with_value
from .._numerics import blocks, linalg
from .._numerics.linalg import adjoint_times, matmul, safe_divide, safe_sqrt, times
from .._numerics.operator import Operator
from .problem import Problem


class Free(eqx.Module):
    """The k unpenalized functions (none, the constant, or a spline's lines), orthonormal in the mean."""

    basis: Float[Array, "k n"]
    lines: Float[Array, "k 2"]  # The intercept and the slope of each.
    weights: Float[Array, " n"]

    @staticmethod
    def of(problem: Problem) -> "Free":
        p = problem.weights
        basis, lines = jnp.ones((1, len(p)), p.dtype), jnp.eye(1, 2, dtype=p.dtype)
        if problem.kernel is not None and problem.kernel._leaves_lines_free():
            mean = blocks.weighted_mean(problem.X, p)[0]
            x = problem.X[:, 0] - mean
            slope = safe_divide(1, safe_sqrt(jnp.sum(p * x**2)))
            return Free(
                jnp.vstack([basis, slope * x]), jnp.vstack([lines, jnp.stack([-mean * slope, slope])]), p
            )
        return Free(basis[: problem.intercept], lines[: problem.intercept], p)

    def __len__(self) -> int:
        return len(self.basis)

    def apply(self, b: Inexact[Array, "*b k"]) -> Inexact[Array, "*b n"]:
        """The values at the rows."""
        return jnp.sum(b[..., None] * self.basis, -2)

    def adjoint(self, r: Inexact[Array, "*b n"]) -> Inexact[Array, "*b k"]:
        return jnp.sum(r[..., None, :] * self.basis, -1)

    def fit(self, f: Inexact[Array, "*b n"]) -> Inexact[Array, "*b k"]:
        """The coordinates of the least-squares fit to f."""
        return self.adjoint(self.weights * f)

    def remove(self, f: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        """What that fit leaves of f."""
        return f - self.apply(self.fit(f)) if len(self) else f

    def balance(self, r: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        """The adjoint of `remove`. The result sums to 0 against every free function."""
        return r - self.weights * self.apply(self.adjoint(r)) if len(self) else r

    def line(self, b: Inexact[Array, "*b k"]) -> tuple[Inexact[Array, "*b"], Inexact[Array, "*b"] | None]:
        """The intercept, and the slope if there is one."""
        intercept, slope = (jnp.sum(b * column, -1) for column in self.lines.T)
        return intercept, slope if len(self) == 2 else None


class Design(eqx.Module):
    """Functions f = Aw with norm² ⟨w, w⟩, beside the `free` ones, on rows whose weights p sum to 1."""

    free: Free

    held: ClassVar[bool] = True  # Whether the entries are at hand.
    dual: ClassVar[bool] = False  # Whether there is one coefficient for each row.

    @staticmethod
    def of(problem: Problem) -> "Design":
        """The space of a cleaned problem. Its `penalty` and `prior_mean` play no part."""
        free = Free.of(problem)
        if problem.matrix_free:
            return OperatorDesign(free, problem.X, False)
        if problem.kernel is None:
            return Dense(free, problem.design(), None)
        # A spline's kernel is positive only once its lines are projected out.
        return KernelDesign(free, problem.kernel_matrix(), len(free) == 2)

    @property
    def weights(self) -> Float[Array, " n"]:
        return self.free.weights

    @property
    def entries(self) -> Inexact[Array, "n m"] | None:
        """A, if it is held as a matrix of features."""
        return None

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number m of coefficients."""

    @abc.abstractmethod
    def apply(self, w: Inexact[Array, "*b m"]) -> Inexact[Array, "*b n"]:
        """Aw, the values at the rows."""

    @abc.abstractmethod
    def adjoint(self, r: Inexact[Array, "*b n"]) -> Inexact[Array, "*b m"]:
        """A*r, with ⟨A*r, w⟩ = rᴴAw. So the mean loss has the gradient `adjoint(weights * ℓ′)`."""

    @abc.abstractmethod
    def inner(self, a: Inexact[Array, "*#b m"], b: Inexact[Array, "*#b m"]) -> Float[Array, "*b"]:
        """The real inner product ⟨a, b⟩ whose norm is penalized."""

    @abc.abstractmethod
    def row_gram(self) -> Inexact[Array, "n n"]:
        """AA*, the inner products between rows."""

    @abc.abstractmethod
    def magnitude(self) -> Float[Array, ""]:
        """The size of the largest entry of the data, frozen. It is not finite if any entry is not."""

    @abc.abstractmethod
    def centred(self) -> Self:
        """This space with the free functions projected out of every Aw."""

    @abc.abstractmethod
    def removed(self, w: Inexact[Array, "*b m"]) -> Inexact[Array, "*b k"]:
        """The free coordinates that centring takes out of Aw. Subtract them to predict with w itself."""

    def admit(self, w: Inexact[Array, "*b m"]) -> Inexact[Array, "*b m"]:
        """A user's coefficients as a member of this space."""
        return w

    def norm(self, w: Inexact[Array, "*b m"]) -> Float[Array, "*b"]:
        return safe_sqrt(self.inner(w, w))


class Dense(Design):
    """f = Xw, with the Euclidean norm of w."""

    A: Inexact[Array, "n m"]
    mean: Inexact[Array, " m"] | None  # What centring has taken from each row.

    @property
    def entries(self) -> Array:
        return self.A

    @property
    def size(self) -> int:
        return self.A.shape[1]

    def apply(self, w: Array) -> Array:
        return times(self.A, w)

    def adjoint(self, r: Array) -> Array:
        return adjoint_times(self.A, r)

    def inner(self, a: Array, b: Array) -> Array:
        return linalg.inner(a, b)

    def gram(self, D: Float[Array, " n"] | None = None) -> Inexact[Array, "m m"]:
        """AᴴDA, where D is the diagonal given, or the weights."""
        D = self.weights if D is None else D
        X, p = frozen((self.A, D))
        value, _ = blocks.gram(X, jnp.zeros(self.size, X.dtype), p, jnp.zeros((0, len(X)), X.dtype))
        return with_value(matmul(linalg.adjoint(self.A) * D, self.A), value)

    def row_gram(self) -> Array:
        return matmul(self.A, linalg.adjoint(self.A))

    def magnitude(self) -> Array:
        return jnp.max(jnp.abs(frozen(self.A)))

    def centred(self) -> Self:
        if self.mean is not None or not len(self.free):
            return self
        mean = blocks.weighted_mean(self.A, self.weights)
        return dataclasses.replace(self, A=self.A - mean, mean=mean)

    def removed(self, w: Array) -> Array:
        if self.mean is None:
            return jnp.zeros((*w.shape[:-1], len(self.free)), w.dtype)
        return jnp.sum(self.mean * w, -1, keepdims=True)


class OperatorDesign(Design):
    """f = Xw, where X is known only by its products."""

    X: Operator
    projected: bool = eqx.field(static=True)

    held = False

    @property
    def size(self) -> int:
        return self.X.shape[1]

    def apply(self, w: Array) -> Array:
        f = self.X.apply(w)
        return self.free.remove(f) if self.projected else f

    def adjoint(self, r: Array) -> Array:
        return self.X.adjoint(self.free.balance(r) if self.projected else r)

    def inner(self, a: Array, b: Array) -> Array:
        return linalg.inner(a, b)

    def row_gram(self) -> Array:
        raise self.X.refusal("a Gram matrix")

    def magnitude(self) -> Array:
        return self.X.magnitude()

    def centred(self) -> Self:
        return dataclasses.replace(self, projected=True)

    def removed(self, w: Array) -> Array:
        if not (self.projected and len(self.free)):
            return jnp.zeros((*w.shape[:-1], len(self.free)), w.dtype)
        return times(jnp.conj(self.X.adjoint(self.free.basis * self.weights)), w)


class KernelDesign(Design):
    """f = Kα, with norm² αᴴKα."""

    K: Inexact[Array, "n n"]
    projected: bool = eqx.field(static=True)

    dual = True

    @property
    def size(self) -> int:
        return len(self.K)

    def apply(self, w: Array) -> Array:
        f = times(self.K, w)
        return self.free.remove(f) if self.projected else f

    def adjoint(self, r: Array) -> Array:
        return self.free.balance(r) if self.projected else r

    def inner(self, a: Array, b: Array) -> Array:
        return linalg.inner(a, times(self.K, b))

    def row_gram(self) -> Array:
        return self.free.remove(self.free.remove(self.K).T).T if self.projected else self.K

    def magnitude(self) -> Array:
        return jnp.max(jnp.abs(frozen(self.K)))

    def centred(self) -> Self:
        return dataclasses.replace(self, projected=True)

    def removed(self, w: Array) -> Array:
        if not self.projected:
            return jnp.zeros((*w.shape[:-1], len(self.free)), w.dtype)
        return times(matmul(self.free.basis * self.weights, self.K), w)

    def admit(self, w: Array) -> Array:
        w = jnp.where(self.weights > 0, w, 0)
        return self.free.balance(w) if len(self.free) == 2 else w
