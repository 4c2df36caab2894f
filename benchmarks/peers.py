"""Peers that run on the device. Each has its data there before the clock starts."""

import functools
import importlib

import jax

CARD = "cuda"


def by_hand(function, *args):
    """A function written in plain JAX."""
    jitted, placed = jax.jit(function), functools.cache(lambda: jax.device_put(args))
    return lambda: jitted(*placed())


def on_torch(make, X, y, read):
    """`read` of the estimator `make(sklearn.linear_model)`, fitted to torch arrays."""
    placed = functools.cache(
        lambda: [importlib.import_module("torch").asarray(a, device=CARD) for a in (X, y)]
    )

    def peer():
        import sklearn.linear_model

        with sklearn.config_context(array_api_dispatch=True):
            found = read(make(sklearn.linear_model).fit(*placed()))
        return jax.tree.map(lambda x: x.cpu().numpy() if hasattr(x, "cpu") else x, found)

    return peer
