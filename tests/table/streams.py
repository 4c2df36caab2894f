"""Feature maps that approximate a kernel, and summaries."""

import jax
import jax.numpy as jnp

import tikhojax as tj

from . import Case


def nystrom(X, y, scale):
    """The rows are repeated until they are streamed."""
    features = tj.features.Nystrom(tj.kernels.RBF(10 * scale), X[:5])
    return tj.ridge(jnp.tile(X, (200, 1)), jnp.tile(y, 200), 0.01, features=features).predict(X)


def fourier(X, y, scale):
    return tj.features.RandomFourier(tj.kernels.Matern(10 * scale), 4, 7, jax.random.key(0))(X)


def summary(X, y, lam):
    merged = tj.summarize(X[:6], y[:6]).merge(tj.summarize(X[6:], y[6:]))
    return tj.ridge(merged, None, lam, intercept=True).coef


def centers(X, y, scale):
    kernel = tj.kernels.RBF(10 * scale)
    return kernel(X, tj.features.choose_centers(X, 3, jax.random.key(0), kernel=kernel))


CASES = [
    Case("Nystrom", nystrom),
    Case("RandomFourier", fourier),
    Case("summarize", summary),
    Case("choose_centers", centers),
]
