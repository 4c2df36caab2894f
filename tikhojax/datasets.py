"""Problems whose answer is known.

The seven classic ill-posed problems are integral equations ∫K(s, t) x(t) dt = b(s) on n cells, discretized as
in Hansen's Regularization Tools. Each gives `A, b, x`, where b = Ax exactly, in JAX's default float.

>>> import jax, tikhojax as tj
>>> A, b, x = tj.datasets.shaw(32)
>>> noisy, noise = tj.datasets.add_noise(b, 0.01, jax.random.key(0))
>>> tj.ridge(A, noisy, 1e-4).coef.shape
(32,)
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from ._backend import factorizations
from ._backend.linalg import matmul, safe_sqrt
from ._base import arrays
from ._base.arrays import where, within
from ._jax.jit import compiled
from .operators import _Boundary

if TYPE_CHECKING:
    import lineax

__all__ = [
    "InverseProblem",
    "Regression",
    "Sample",
    "add_noise",
    "baart",
    "blur",
    "deriv2",
    "foxgood",
    "gravity",
    "heat",
    "noisy_function",
    "phillips",
    "regression",
    "shaw",
]


class InverseProblem(NamedTuple):
    """The matrix `A`, the exact data `b` = Ax, and the solution `x`."""

    A: Float[Array, "n n"]
    b: Float[Array, " n"]
    x: Float[Array, " n"]


class Sample(NamedTuple):
    """The inputs `X`, the noisy targets `y`, and the function's own values `f`."""

    X: Float[Array, "n d"]
    y: Float[Array, "n *t"]
    f: Float[Array, "n *t"]


class Regression(NamedTuple):
    """The inputs `X`, the noisy targets `y`, and the true coefficients `coef`."""

    X: Float[Array, "n d"]
    y: Float[Array, "n *t"]
    coef: Float[Array, "d *t"]


def _cells(n: Any, start: float, stop: float) -> tuple[np.ndarray, float]:
    """The midpoints of n equal cells, and their width."""
    n = arrays.as_static_count(n, "n", least=1)
    h = (stop - start) / n
    return start + h * (np.arange(n) + 0.5), h


def _problem(A: Any, x: np.ndarray) -> InverseProblem:
    A = arrays.as_real(A, "A")
    solution = arrays.as_real(x, "x")
    return InverseProblem(A, matmul(A, solution), solution)


def _scalar(value: Any, name: str, bounds: str, dtype: Any = float) -> Float[Array, ""]:
    return arrays.as_scalar(within(value, name, bounds, dtype), name, dtype)


def shaw(n: int) -> InverseProblem:
    """K = (cos s + cos t)² (sin u / u)², with u = π(sin s + sin t): two lights seen through a slit.

    On [−π/2, π/2], by the midpoint rule. Severely ill posed.
    """
    t, h = _cells(n, -np.pi / 2, np.pi / 2)
    s = t[:, None]
    K = ((np.cos(s) + np.cos(t)) * np.sinc(np.sin(s) + np.sin(t))) ** 2
    return _problem(h * K, 2 * np.exp(-6 * (t - 0.8) ** 2) + np.exp(-2 * (t + 0.5) ** 2))


def phillips(n: int) -> InverseProblem:
    """K = φ(s − t) and x = φ, where φ(t) = 1 + cos(πt/3) for |t| < 3 and 0 beyond.

    On [−6, 6], by Galerkin's method with orthonormal box functions. Mildly ill posed.
    """
    t, h = _cells(n, -6, 6)
    k = np.pi / 3

    def once(t: np.ndarray) -> np.ndarray:  # ∫φ
        t = np.clip(t, -3, 3)
        return t + np.sin(k * t) / k

    def twice(t: np.ndarray) -> np.ndarray:  # ∬φ, from the right-hand end of its support.
        inside = np.clip(t, -3, 3)
        return (3 - inside) ** 2 / 2 - (1 + np.cos(k * inside)) / k**2 + 6 * np.maximum(-3 - t, 0)

    gap = np.abs(t[:, None] - t)
    A = (twice(gap + h) - 2 * twice(gap) + twice(gap - h)) / h
    return _problem(A, (once(t + h / 2) - once(t - h / 2)) / np.sqrt(h))


def deriv2(n: int) -> InverseProblem:
    """K = min(s, t)(max(s, t) − 1) and x = t: finding a second derivative.

    On [0, 1], by Galerkin's method with orthonormal box functions. Mildly ill posed.
    """
    t, h = _cells(n, 0, 1)
    K = np.minimum(t[:, None], t) * (np.maximum(t[:, None], t) - 1)
    return _problem(h * K + h**2 / 6 * np.eye(len(t)), np.sqrt(h) * t)  # K has a kink in the diagonal cells.


def baart(n: int) -> InverseProblem:
    """K = exp(s cos t) and x = sin t, for s in [0, π/2] and t in [0, π].

    By Galerkin's method with orthonormal box functions, and Simpson's rule in t. Severely ill posed.
    """
    (s, hs), (t, ht) = _cells(n, 0, np.pi / 2), _cells(n, 0, np.pi)

    def cell_mean(t: np.ndarray) -> np.ndarray:  # Of K over each cell in s. No float is a zero of the cosine.
        z = hs / 2 * np.cos(t)
        return np.exp(s[:, None] * np.cos(t)) * np.sinh(z) / z

    K = (cell_mean(t - ht / 2) + 4 * cell_mean(t) + cell_mean(t + ht / 2)) / 6
    return _problem(np.sqrt(hs * ht) * K, 2 * np.sin(t) * np.sin(ht / 2) / np.sqrt(ht))


def foxgood(n: int) -> InverseProblem:
    """K = √(s² + t²) and x = t.

    On [0, 1], by the midpoint rule. Severely ill posed.
    """
    t, h = _cells(n, 0, 1)
    return _problem(h * np.hypot(t[:, None], t), t)


def gravity(n: int, *, depth: Any = 0.25) -> InverseProblem:
    """K = depth / (depth² + (s − t)²)^(3/2) and x = sin πt + ½ sin 2πt: a buried mass, from its pull.

    On [0, 1], by the midpoint rule. The deeper the mass, the worse posed the problem.
    """
    (t, h), depth = _cells(n, 0, 1), _scalar(depth, "depth", "positive")
    K = depth / (depth**2 + arrays.as_real((t[:, None] - t) ** 2, "t")) ** 1.5
    return _problem(h * K, np.sin(np.pi * t) + np.sin(2 * np.pi * t) / 2)


def heat(n: int, *, kappa: Any = 1.0) -> InverseProblem:
    """K = k(s − t) for s > t, with k(t) = exp(−1/(4κ²t)) / (2κ √(πt³)): a pulse of heat, felt through a wall.

    On [0, 1], by the midpoint rule. It is ill posed at `kappa` = 1 and well conditioned at 5.
    """
    (t, h), kappa = _cells(n, 0, 1), _scalar(kappa, "kappa", "positive")
    time, lag = arrays.as_real(t, "t"), np.subtract.outer(*2 * [np.arange(len(t))])
    k = jnp.exp(-1 / (4 * kappa**2 * time)) / (2 * kappa * jnp.sqrt(np.pi * time**3))
    u = 20 * (np.arange(len(t)) + 1) / len(t)
    pulse = [3 * u**2 / 16, 0.75 + (u - 2) * (3 - u), 0.75 * np.exp(6 - 2 * u)]
    return _problem(h * jnp.tril(k[np.abs(lag)]), np.select([u < 2, u < 3, u <= 10], pulse))


def add_noise(b: Any, level: Any, key: PRNGKeyArray) -> tuple[Float[Array, "..."], Float[Array, ""]]:
    """b + e, where e is white noise scaled to ‖e‖ = level · ‖b‖, and the root mean square of e.

    The second is the `noise` that `morozov` and `Discrepancy` take.

    >>> import jax, tikhojax as tj
    >>> noisy, noise = tj.datasets.add_noise([2.0, -2.0], 0.1, jax.random.key(0))
    >>> print(f"{noise:.3f}")
    0.200
    """
    b = arrays.as_real(b, "b", arrays.precision(b=b))
    return _add_noise(b, _scalar(level, "level", "at least 0", b.dtype), key)


@compiled()
def _add_noise(b: Array, level: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
    e, noise = _normal(key, b.shape, b.dtype), level * safe_sqrt(jnp.mean(b**2))
    return b + noise * e / jnp.sqrt(jnp.mean(e**2)), noise


def _normal(key: PRNGKeyArray, shape: tuple[int, ...], dtype: Any) -> Array:
    """Drawn in float32, so that a key gives the same data in both precisions."""
    return jax.random.normal(key, shape, np.float32).astype(dtype)


def _sine(x: Float[Array, " d"]) -> Float[Array, ""]:
    return jnp.sin(2 * jnp.pi * jnp.mean(x))


def noisy_function(
    n: int, key: PRNGKeyArray, *, function: Callable[[Array], Any] = _sine, noise: Any = 0.1, d: int = 1
) -> Sample:
    """yᵢ = function(xᵢ) + noise · εᵢ, with xᵢ uniform on [0, 1]ᵈ and εᵢ standard normal.

    `function` takes one point, of shape (d,). The default is sin 2πx, of the mean of the point's entries.

    >>> import jax, tikhojax as tj
    >>> X, y, f = tj.datasets.noisy_function(20, jax.random.key(0))
    >>> X.shape, y.shape
    ((20, 1), (20,))
    """
    shape = arrays.as_static_count(n, "n", least=1), arrays.as_static_count(d, "d", least=1)
    noise, (first, second) = _scalar(noise, "noise", "at least 0"), jax.random.split(key)
    X = jax.random.uniform(first, shape, np.float32).astype(noise.dtype)
    f = jax.vmap(lambda x: jnp.squeeze(arrays.as_real(function(x), "function(x)")))(X)
    return Sample(X, f + noise * _normal(second, f.shape, f.dtype), f)


def regression(
    n: int, eigenvalues: Any, key: PRNGKeyArray, *, noise: Any = 0.1, coef: Any = None
) -> Regression:
    """y = Xw + noise · ε, where XᵀX/n has exactly the given `eigenvalues`, and random eigenvectors.

    X has one column for each eigenvalue, so with fewer rows than that, all but the first n must be 0.
    `coef` is w, of shape (d,) or (d, t); by default it is a random vector of norm 1.

    >>> import jax, tikhojax as tj
    >>> X, y, w = tj.datasets.regression(50, [4.0, 1.0, 0.25], jax.random.key(0))
    >>> print(tj.decompose(X).eigenvalues.round(3))
    [4.   1.   0.25]
    """
    n, dtype = arrays.as_static_count(n, "n", least=1), arrays.precision(eigenvalues=eigenvalues)
    mu = within(eigenvalues, "eigenvalues", "at least 0", dtype)
    if mu.ndim != 1 or not mu.size:
        raise ValueError(f"`eigenvalues` must have shape (d,), got {mu.shape}.")
    if not arrays.is_traced(mu) and np.any(np.asarray(mu)[n:]):
        raise ValueError(f"With n = {n} rows, `eigenvalues` must be 0 after the first {n}.")
    if coef is not None:
        coef = arrays.as_real(coef, "coef", dtype)
        if coef.ndim not in (1, 2) or len(coef) != len(mu):
            raise ValueError(f"`coef` must have shape ({len(mu)},) or ({len(mu)}, t), got {coef.shape}.")
    return _regression(n, mu, key, _scalar(noise, "noise", "at least 0", dtype), coef)


@compiled("n")
def _regression(n: int, mu: Array, key: PRNGKeyArray, noise: Array, w: Array | None) -> Regression:
    d, keys = len(mu), jax.random.split(key, 4)

    def frame(key: PRNGKeyArray, rows: int) -> Array:
        Q, R = factorizations.qr(_normal(key, (rows, min(n, d)), mu.dtype))
        return Q * jnp.sign(jnp.diag(R))

    sigma = safe_sqrt(n * mu[:n]) * where(jnp.any(mu[n:] != 0), jnp.nan, 1)
    X = matmul(frame(keys[0], n) * sigma, frame(keys[1], d).T)
    if w is None:
        w = _normal(keys[2], (d,), mu.dtype)
        w = w / jnp.sqrt(jnp.sum(w**2))
    f = matmul(X, w)
    return Regression(X, f + noise * _normal(keys[3], f.shape, f.dtype), w)


def blur(
    shape: tuple[int, int], width: Any, *, boundary: _Boundary = "reflect", dtype: Any = float
) -> "lineax.AbstractLinearOperator":
    """Convolution with exp(−r²/(2 width²)), scaled to sum to 1, as a lineax operator on flattened images.

    It needs lineax: `pip install "tikhojax[operators]"`.

    Args:
        shape: the image's rows and columns.
        width: the standard deviation in pixels, up to the image's size. It can be differentiated.
        boundary: what lies beyond the edge: the mirror image, the other side, or zeros.
        dtype: that of the images.

    >>> import jax.numpy as jnp, tikhojax as tj
    >>> print(tj.datasets.blur((2, 3), 1.5).mv(jnp.ones(6)).round(3))
    [1. 1. 1. 1. 1. 1.]
    """
    try:
        import lineax
    except ImportError as error:
        raise ImportError('`blur` needs lineax: pip install "tikhojax[operators]".') from error
    if np.shape(shape) != (2,):
        raise ValueError(f"`shape` must be (rows, columns), got {shape!r}.")
    if boundary not in get_args(_Boundary):
        raise ValueError(f"`boundary` must be one of {get_args(_Boundary)}, got {boundary!r}.")
    rows, columns = (arrays.as_static_count(side, "shape", least=1) for side in shape)
    width = _scalar(width, "width", "at least 0", dtype)
    function = _Separable(
        *(_blur_matrix(side, max(rows, columns), width, boundary) for side in (rows, columns))
    )
    # Inside `shard_map` it has to name the mesh, and to vary as the width does.
    image = jax.eval_shape(function, jax.ShapeDtypeStruct((rows * columns,), width.dtype))
    # Closure conversion would make each new width a new program.
    return lineax.FunctionLinearOperator(function, image, lineax.symmetric_tag, closure_convert=False)


class _Separable(eqx.Module):
    """One matrix applied down the columns of a flattened image, and another along its rows."""

    down: Float[Array, "a a"]
    along: Float[Array, "b b"]

    def __call__(self, image: Float[Array, " ab"]) -> Float[Array, " ab"]:
        return matmul(matmul(self.down, image.reshape(len(self.down), -1)), self.along.T).ravel()


@compiled("side", "longest", "boundary")
def _blur_matrix(side: int, longest: int, width: Array, boundary: _Boundary) -> Float[Array, "side side"]:
    offsets, i = np.arange(-9 * longest, 9 * longest + 1), np.arange(side)
    # Below a fiftieth of a pixel the neighbours' weights are 0 in every dtype.
    weights = jax.nn.softmax(-((offsets.astype(width.dtype) / jnp.maximum(width, 0.02)) ** 2) / 2)
    if boundary == "zero":
        return weights[9 * longest + i[:, None] - i]
    period = side if boundary == "periodic" else 2 * side
    wrapped = jnp.zeros(period, width.dtype).at[offsets % period].add(weights)
    B = wrapped[(i[:, None] - i) % period]
    return B if boundary == "periodic" else B + wrapped[i[:, None] + i + 1]
