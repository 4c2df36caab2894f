"""The mean loss of one target, as a function of the coefficients.

Coefficients have shape (c, m), where c is the number of classes for `Softmax` and otherwise 1.
"""

import abc
import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .._base.arrays import eps
from .._base.derivatives import frozen, with_value
from .._model.design import Dense, Design, Free
from .._numerics import linalg
from .._numerics.linalg import abs2, adjoint_times, eigh, matmul, safe_divide, times
from ..losses import Loss, Squared
from .top import top, top_with_slope


class Point(NamedTuple):
    """A function: its penalized coefficients, and the free ones that are variables."""

    w: Inexact[Array, "*b c m"]
    b: Inexact[Array, "*b c k"]

    def plus(self, factor: Array | float, other: "Point") -> "Point":
        return Point(self.w + factor * other.w, self.b + factor * other.b)


class Risk(eqx.Module):
    """The mean loss R, so that the objective is R + λ⟨w, w⟩."""

    @abc.abstractmethod
    def __call__(self, x: Point) -> Float[Array, ""]: ...

    @abc.abstractmethod
    def gradient(self, x: Point) -> Point:
        """∇R, in the inner product of the space."""

    @abc.abstractmethod
    def inner(self, a: Inexact[Array, "c m"], b: Inexact[Array, "c m"]) -> Float[Array, ""]: ...

    @abc.abstractmethod
    def smoothness(self, start: Point) -> Float[Array, ""]:
        """The Lipschitz constant of ∇R, for a descent from `start`."""

    def inward(self, x: Point) -> Point:
        """A point of the space, in this risk's coordinates."""
        return x

    def outward(self, x: Point) -> Point:
        """The inverse of `inward`."""
        return x

    def objective(self, x: Point, lam: Float[Array, ""]) -> Float[Array, ""]:
        return self(x) + lam * self.inner(x.w, x.w)


class Pointwise(Risk):
    """Σ pᵢ ℓ(f(xᵢ), yᵢ), computed row by row.

    With the squared loss the free functions are projected out: they are the best ones for each w, and a
    `Point` has none. With any other loss they are variables.
    """

    space: Design
    free: Free  # Those that are variables.
    loss: Loss
    Y: Inexact[Array, "c n"]
    offset: Inexact[Array, "c n"] | None  # The prior mean's predictions, unless they are taken out of Y.
    fitted: Inexact[Array, "c k"]  # The free coordinates that are taken out of Y.

    @staticmethod
    def of(space: Design, loss: Loss, Y: Inexact[Array, "c n"], offset: Array | None) -> "Pointwise":
        free = space.free
        if not isinstance(loss, Squared):
            return Pointwise(space, free, loss, Y, offset, jnp.zeros_like(free.fit(Y)))
        Y = Y if offset is None else Y - offset
        none = Free(free.basis[:0], free.lines[:0], free.weights)
        # The second pass removes the rounding error of the first, which follows the size of the mean.
        return Pointwise(space.centred(), none, loss, free.remove(free.remove(Y)), None, free.fit(Y))

    def predict(self, x: Point) -> Inexact[Array, "c n"]:
        f = self.apply(x)
        return f if self.offset is None else f + self.offset

    def apply(self, x: Point) -> Inexact[Array, "c n"]:
        f = self.space.apply(x.w)
        return f + self.free.apply(x.b) if len(self.free) else f

    def adjoint(self, r: Inexact[Array, "c n"]) -> Point:
        return Point(self.space.adjoint(r), self.free.adjoint(r))

    def at(self, f: Inexact[Array, "c n"]) -> Float[Array, ""]:
        """The mean loss of the predictions f."""
        return jnp.sum(self.weighted(self.loss._value(f, self.Y)))

    def slopes(self, f: Inexact[Array, "c n"]) -> Inexact[Array, "c n"]:
        """The gradient of `at`."""
        return self.weighted(self.loss._slope(f, self.Y))

    def weighted(self, terms: Inexact[Array, "*b n"]) -> Inexact[Array, "*b n"]:
        p = self.space.weights
        if isinstance(self.loss, Squared):
            return p * terms
        return p * jnp.where((p == 0) & ~jnp.isfinite(terms), 0, terms)  # A loss may overflow on an idle row.

    def __call__(self, x: Point) -> Array:
        return self.at(self.predict(x))

    def gradient(self, x: Point) -> Point:
        return self.adjoint(self.slopes(self.predict(x)))

    def inner(self, a: Array, b: Array) -> Array:
        return jnp.sum(self.space.inner(a, b))

    def smoothness(self, start: Point) -> Array:
        return self.curvature_bound(start) * top(self.space, self.free)

    def curvature_bound(self, start: Point) -> Float[Array, ""] | float:
        """A bound on ℓ″."""
        bound = self.loss._smoothness(self.predict(start), self.Y, self.space.weights)
        if isinstance(bound, float):
            return bound
        # A bound found by search has no derivative. Rounded up to a power of 2^¼, its derivative is 0.
        return jnp.exp2(jnp.ceil(4 * jnp.log2(bound) - eps(bound) ** 0.5) / 4)

    def centred(self, x: Point) -> tuple["Pointwise", Point]:
        """This risk on centred functions, and x in its coordinates."""
        if not len(self.free):
            return self, x
        space = self.space.centred()
        return dataclasses.replace(self, space=space), Point(x.w, x.b + self.shift(space, x.w))

    def shift(self, space: Design, w: Inexact[Array, "*b m"]) -> Inexact[Array, "*b k"]:
        """How much greater the free coordinates of a function are in `space` than here."""
        return space.removed(w) - self.space.removed(w)

    def free_part(self, x: Point) -> Inexact[Array, "*b c k"]:
        """The coordinates of the free functions that go with the uncentred predictions of w."""
        return (x.b if len(self.free) else self.fitted) - self.space.removed(x.w)


class Quadratic(Risk):
    """The mean squared residual through the Gram matrix, so that a step does not visit the rows.

    In the basis of eigenvectors a step needs no matrix product at all. That basis is frozen, and
    derivatives go through the Gram matrix in it, whose value is diagonal but whose derivative is not.
    """

    gram: Inexact[Array, "m m"]
    moment: Inexact[Array, "1 m"]
    top: Float[Array, ""]
    anchor: Inexact[Array, "1 m"]  # Values are expanded about this good fit, so small ones keep digits.
    base: Float[Array, ""]  # The value there.
    mu: Float[Array, " m"] | None
    basis: Inexact[Array, "m m"] | None

    @staticmethod
    def of(risk: Pointwise, *, rotate: bool) -> "Quadratic":
        space = risk.space
        assert isinstance(space, Dense)
        G, moment = space.gram(), space.adjoint(space.weights * risk.Y)
        mu, V = eigh(frozen(G))
        mu = jnp.maximum(mu, 0)
        largest = top_with_slope(mu[0], linalg.inner(V[:, 0], times(G, V[:, 0])))
        modes = safe_divide(adjoint_times(V, frozen(moment)), mu + eps(mu) ** 0.5 * mu[0])
        anchor = times(V, modes)
        base = jnp.sum(space.weights * abs2(space.apply(anchor) - risk.Y))
        if not rotate:
            return Quadratic(G, moment, largest, anchor, base, None, None)
        G = matmul(linalg.adjoint(V), matmul(G, V))
        return Quadratic(G, adjoint_times(V, moment), largest, modes, base, mu, V)

    def _times(self, w: Array) -> Array:
        dense = times(self.gram, w)
        return dense if self.mu is None else with_value(dense, self.mu * w)

    def __call__(self, x: Point) -> Array:
        away = x.w - self.anchor
        value = self.base + self.inner(away, self._times(away) + 2 * (self._times(self.anchor) - self.moment))
        return with_value(value, jnp.maximum(value, 0))

    def gradient(self, x: Point) -> Point:
        return Point(2 * (self._times(x.w) - self.moment), jnp.zeros_like(x.b))

    def inner(self, a: Array, b: Array) -> Array:
        return jnp.sum(linalg.inner(a, b))

    def smoothness(self, start: Point) -> Array:
        return 2 * self.top

    def inward(self, x: Point) -> Point:
        return x if self.basis is None else Point(adjoint_times(self.basis, x.w), x.b)

    def outward(self, x: Point) -> Point:
        return x if self.basis is None else Point(times(self.basis, x.w), x.b)


class Modal(Risk):
    """The same for a kernel or for wide X, in the eigenvectors of the n × n matrix. It is frozen.

    Only a descent from 0 stays among the functions that these coordinates describe.
    """

    space: Design
    mu: Float[Array, " n"]
    basis: Inexact[Array, "n n"]
    target: Inexact[Array, "1 n"]

    @staticmethod
    def of(risk: Pointwise) -> "Modal":
        root = jnp.sqrt(risk.space.weights)
        mu, V = eigh(root[:, None] * risk.space.row_gram() * root)
        return Modal(risk.space, mu, V, adjoint_times(V, root * risk.Y))

    def __call__(self, x: Point) -> Array:
        return jnp.sum(abs2(self.mu * x.w - self.target))

    def gradient(self, x: Point) -> Point:
        return Point(2 * (self.mu * x.w - self.target), jnp.zeros_like(x.b))

    def inner(self, a: Array, b: Array) -> Array:
        return jnp.sum(linalg.inner(a, self.mu * b))

    def smoothness(self, start: Point) -> Array:
        return 2 * self.mu[0]

    def inward(self, x: Point) -> Point:
        return Point(jnp.zeros_like(self.target), x.b)

    def outward(self, x: Point) -> Point:
        return Point(self.space.adjoint(jnp.sqrt(self.space.weights) * times(self.basis, x.w)), x.b)


def zeros_like(x: Point) -> Point:
    return jax.tree.map(jnp.zeros_like, x)
