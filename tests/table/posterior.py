"""What a fit tells beside its predictions."""

import jax
import jax.numpy as jnp

import tikhojax as tj

from . import Case


def whole(X, y, lam):
    fit = tj.ridge(X, y, lam, features=lambda X: jnp.tanh(X * y[0]), intercept=True)
    return fit.dof * fit.noise * fit.sample(jax.random.key(0), X[:6] + 1)  # The covariance is singular.


CASES = [Case("posterior", whole)]
