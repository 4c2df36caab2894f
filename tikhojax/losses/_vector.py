"""A user's loss of a row's outputs together, and what the solvers must find out about it by probing."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._backend import blocks, factorizations, linalg
from .._backend.linalg import matmul, safe_divide
from .._base.arrays import eps, where
from .._jax.derivatives import frozen
from .._numerics.operator import probe
from ._loss import Curvature, Gauge, Loss

_TILT = 2**-15  # A relative slope that is taken for rounding, as of probabilities that were float32.
_DISTANCES = np.outer(2 ** np.arange(-12, 20, 0.5), [1, -1]).ravel()


class Blocks(Curvature):
    """Each row's Hessian by its entries: d has shape (*b, c, c, n)."""

    def times(self, v: Array) -> Array:
        return jnp.sum(self.d * v[..., None, :, :], -2)

    def blocks(self) -> Array:
        return self.d

    @property
    def shares(self) -> Array:
        return jnp.diagonal(self.d, 0, -3, -2).mT / self.d.shape[-2]


class VectorLoss(Loss):
    """A loss of one row's outputs together, convex and smooth in them. A subclass defines `__call__`.

    y has shape (n, c), and the model has an output for each column. Give classes as one-hot rows. If the
    loss ignores a direction, as a cross-entropy does a shift of all logits, the fit has no part in it.

    >>> import jax, tikhojax as tj
    >>> class CrossEntropy(tj.losses.VectorLoss):
    ...     def __call__(self, f, y):
    ...         return -y @ jax.nn.log_softmax(f)
    >>> fit = tj.tikhonov([[0.0]], [[0.2, 0.8]], 1.0, loss=CrossEntropy(), intercept=True)
    >>> print(fit.intercept.round(3))
    [-0.693  0.693]
    """

    _coupled = True

    @abc.abstractmethod
    def __call__(self, f: Float[Array, " c"], y: Float[Array, " c"], /) -> Float[Array, ""]:
        """ℓ(f, y) of one row."""

    def _check(self, y: Array, *data: Any) -> None:
        super()._check(y, *data)
        if y.ndim != 2 or y.shape[1] < 2:
            raise ValueError(
                f"With the VectorLoss {type(self).__name__}, `y` must have a column for each output, two or "
                f"more; got shape {y.shape}. For classes, pass jax.nn.one_hot(y, num_classes)."
            )

    def _magnitudes(self, sizes: Array) -> Array:
        return jnp.max(sizes, keepdims=True)

    def _value(self, f: Array, Y: Array) -> Array:
        f, Y = (x.mT for x in jnp.broadcast_arrays(f, Y))

        def row(f: Array, y: Array) -> Array:
            if (value := jnp.asarray(self(f, y))).shape:
                raise ValueError(
                    f"A VectorLoss must give a scalar for a row, but for f and y of shape {f.shape} "
                    f"{type(self).__name__} gave shape {value.shape}."
                )
            return value.astype(f.dtype)

        return jnp.vectorize(row, signature="(c),(c)->()")(f, Y)[..., None, :]

    def _hessian(self, f: Array, Y: Array) -> Blocks:
        column = lambda v: self._bend(f, Y, jnp.broadcast_to(v, f.shape))  # noqa: E731
        return Blocks(
            jax.vmap(column, out_axes=-2)(jnp.eye(f.shape[-2], dtype=f.dtype)[..., None]), coupled=True
        )

    def _bend(self, f: Array, Y: Array, v: Array) -> Array:
        """Each row's Hessian times v."""
        return jax.jvp(lambda f: self._slope(f, Y), (f,), (v,))[1]

    def _curvature(self, f: Array, Y: Array) -> Array:
        return self._hessian(f, Y).shares * f.shape[-2]

    def _gauge(self, Y: Array, weights: Array) -> Gauge:
        """The directions in which no row has a slope, at random points near and far."""
        self, Y, weights = frozen((self, Y, weights))
        (c, n), Y = Y.shape, where(weights > 0, Y, blocks.heaviest(Y.T, weights).T)
        far = 1 + jnp.max(jnp.abs(Y))
        reach = jnp.tile(jnp.array([0, 1, 16, 16 * far, 4096 * far], Y.dtype), -(-2 * c // n))
        slopes = self._slope(reach[:, None, None] * _noise((len(reach), c, n), Y), Y)
        # Each is measured from the first, in units that suit its own distance and each output.
        slopes = where(jnp.all(jnp.isfinite(slopes), 1, keepdims=True), slopes, jnp.nan_to_num(slopes[0]))
        sizes = jnp.max(jnp.abs(slopes) + jnp.abs(slopes[0]), -1, keepdims=True)
        by_distance = jnp.max(sizes, 1, keepdims=True)
        by_output = jnp.max(safe_divide(sizes, by_distance), 0)
        by_output = where(by_output > 0, by_output, 1)
        changes = safe_divide(slopes - slopes[0], by_distance) / by_output

        V = factorizations.eigh(jnp.sum(matmul(changes, changes.mT), 0))[1][:, ::-1]
        straight = jnp.max(jnp.abs(matmul(V.T, changes)), (0, 2)) <= eps(Y) ** 0.75
        tilt = safe_divide(matmul(V.T, slopes[0] / by_output), by_distance[1])
        flat = straight & (jnp.max(jnp.abs(tilt), 1) <= _TILT)
        order = jnp.argsort(~flat)
        Q = factorizations.qr((V / by_output)[:, order])[0] * flat[order]
        return Gauge(matmul(Q, Q.T))

    def _smoothness(self, start: Array, Y: Array, weights: Array) -> Array:
        """The greatest curvature that the power method meets on lines through `start` and through Y."""
        self, start, Y, weights = frozen((self, start, Y, weights))
        lines = jnp.stack([self._slope(start, Y), _noise(Y.shape, Y), _noise(Y.shape, Y)])
        lines, anchors = linalg.normalized(lines.mT)[0].mT, jnp.stack([start, start, Y])
        distances, first = jnp.asarray(np.append(0, _DISTANCES), Y.dtype), self._value(start, Y)

        def lower(least: Array, distance: Array) -> tuple[Array, None]:
            return jnp.fmin(least, jnp.nanmin(self._value(anchors + distance * lines, Y), 0)), None

        least = lax.scan(lower, first, distances)[0]
        ceiling = least + jnp.sum(weights * (first - least)) / weights

        def steepest(distance: Array) -> Array:
            f = anchors + distance * lines

            def power(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                return linalg.normalized(self._bend(f, Y, state[0].mT).mT)

            top = lax.fori_loop(0, 8, power, ((lines + lines[1, ::-1] / 2).mT, jnp.zeros_like(f[:, 0])))[1]
            within = (self._value(f, Y) <= jnp.maximum(ceiling, first))[:, 0] & (weights > 0)
            return jnp.max(where(within & (top < jnp.inf), top, 0))

        return jnp.max(lax.map(steepest, distances))


def _noise(shape: tuple[int, ...], like: Array) -> Array:
    return probe(int(np.prod(shape)), like.dtype).reshape(shape)
