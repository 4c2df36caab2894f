"""What a plain call costs beyond the jitted one: sorting the arguments, and reading the status."""

import jax
import numpy as np

import tikhojax as tj

from .harness import Trial, Workload, relative_error
from .spectral import regression


def plain_call(large):
    args, jitted = jax.device_put((*regression(50, 10), np.geomspace(1e-4, 1, 20))), jax.jit(tj.ridge)
    peers = {"the same under jax.jit": lambda: jitted(*args)}
    return Trial(
        tj.ridge, args, peers, lambda ours, theirs: relative_error(ours.coef, theirs.coef), jit=False
    )


WORKLOADS = [Workload("a plain call of ridge, 50 × 10, 20 λ", plain_call)]
