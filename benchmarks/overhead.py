"""What a plain call costs beyond the jitted one: sorting the arguments, and reading the status."""

import functools

import jax
import numpy as np

import tikhojax as tj

from .harness import Trial, Workload, relative_error
from .spectral import regression


def plain_call(function, large):
    args, jitted = jax.device_put((*regression(50, 10), np.geomspace(1e-4, 1, 20))), jax.jit(function)
    return Trial(function, args, {"the same under jax.jit": lambda: jitted(*args)}, error, jit=False)


def error(*results):
    return relative_error(*(getattr(result, "fit", result).coef for result in results))


WORKLOADS = [
    Workload(f"a plain call of {name}, 50 × 10, 20 λ{more}", functools.partial(plain_call, function))
    for name, function, more in [
        ("ridge", tj.ridge, ""),
        ("gradient_descent", functools.partial(tj.gradient_descent, steps=10), ", 10 steps"),
        ("select", tj.select, ""),
    ]
]
