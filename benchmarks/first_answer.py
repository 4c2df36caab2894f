"""The wait for the first answer in a fresh process: tracing, compiling and one run."""

import jax
import jax.numpy as jnp
import numpy as np

import tikhojax as tj

from .harness import Trial, Workload
from .spectral import regression


def beside(ours, plain, args, **options):
    jitted = jax.jit(plain)
    return Trial(ours, args, {"plain JAX": lambda: jitted(*args)}, jit=False, **options)


def one_ridge(large):
    def ours(X, y, lam):
        fit = tj.ridge(X, y, lam, intercept=True)
        return fit.coef, fit.intercept

    def plain(X, y, lam):
        A, (n, d) = X - X.mean(0), X.shape
        w = jax.scipy.linalg.solve(A.T @ A + n * lam * jnp.eye(d), y @ A, assume_a="pos")
        return w, y.mean() - X.mean(0) @ w

    return beside(ours, plain, (*regression(1000, 50), 0.01))


def one_selection(large):
    def ours(X, y, lams):
        best = tj.select(X, y, lams, intercept=True)
        return best.fit.coef, best.fit.intercept, best.score

    def plain(X, y, lams):
        A, b, n = X - X.mean(0), y - y.mean(), len(X)
        mu, V = jnp.linalg.eigh(A.T @ A)
        U, gains = A @ V, 1 / (mu + n * lams[:, None])
        z = gains * (b @ U)
        scores = jnp.mean(((b - z @ U.T) / (1 - 1 / n - gains @ (U**2).T)) ** 2, 1)
        w = V @ z[jnp.argmin(scores)]
        return w, y.mean() - X.mean(0) @ w, jnp.min(scores)

    return beside(ours, plain, (*regression(1000, 50), np.geomspace(1e-6, 1, 100)))


def heads(large):
    rng, lam = np.random.default_rng(0), 0.1
    features = tuple(rng.standard_normal((2, 256, 25, 64), np.float32))
    targets = tuple(np.eye(5, dtype=np.float32)[rng.integers(0, 5, (2, 256, 25))])

    def gradient(predict):
        def loss(features, targets):
            (support, query), (known, wanted) = features, targets
            return jnp.mean((jax.vmap(predict)(support, known, query) - wanted) ** 2)

        return jax.grad(loss)

    def ours(X, Y, query):
        return tj.ridge(X, Y, lam).predict(query)

    def plain(X, Y, query):
        K = X @ X.T + len(X) * lam * jnp.eye(len(X), dtype=X.dtype)
        return query @ (X.T @ jax.scipy.linalg.solve(K, Y, assume_a="pos"))

    return beside(jax.jit(gradient(ours)), gradient(plain), (features, targets), tolerance=1e-4)


WORKLOADS = [
    Workload("first answer of ridge, 1,000 × 50", one_ridge, 1 / 4, cold=True),
    Workload("first answer of select, 1,000 × 50, 100 λ", one_selection, 1 / 5, cold=True),
    Workload("first answer of a gradient through 256 heads, 25 × 64, float32", heads, 1 / 5, cold=True),
]
