"""Tests run in float64 unless they ask for float32 data."""

import gc

import jax
import numpy as np
import pytest

jax.config.update("jax_enable_x64", True)

# Numbers are tested as users get them, with XLA's default optimizations. These modules test interfaces and
# transformations on tiny problems, where nearly all the time goes to compiling, so they do without.
UNOPTIMIZED = ("examples", "inputs", "memory", "plot", "second_order", "sklearn", "transformations")
UNOPTIMIZED += ("storage", "stored")

# Collecting garbage and recording source locations are a good part of the time that tracing takes.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_configure(config):
    # A hang must fail, not wait for ever. Plugins are optional, so that a bare pytest runs the suite too.
    if config.pluginmanager.hasplugin("timeout") and config.option.timeout is None:
        config.option.timeout = 300
        config.option.timeout_method = "thread"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def _compiler(request):
    name = request.path.stem.removeprefix("test_")
    jax.config.update("jax_disable_most_optimizations", name.startswith(UNOPTIMIZED))
    yield
    jax.clear_caches()  # Thousands of live executables exhaust the memory maps of a process.
