import jax.numpy as jnp

import tikhojax as tj

from . import Case


def bounds(X, y, radius):
    radius = radius.astype(X.dtype)
    sample = tj.theory.sample_error_bound(tj.losses.Squared(), radius, 500, 4, targets=y)
    rate = tj.theory.optimization_error_bound(tj.theory.gradient_lipschitz(X, y, radius), radius, 10)
    return jnp.stack([*sample, rate, tj.theory.log_covering_number(radius, 0.1, 4)])


CASES = [Case("theory", bounds)]
