"""Tests run in float64 unless they ask for float32 data."""

import gc
import os

import jax
import numpy as np
import pytest

jax.config.update("jax_enable_x64", True)

# The problems are tiny, so nearly all the time goes to compiling. These settings cut that tenfold.
jax.config.update("jax_disable_most_optimizations", True)
if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it no longer knows.
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}"

# The rest goes to tracing, where collecting garbage and recording source locations are a good part.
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
def _release_compiled_programs():
    """Thousands of live executables exhaust the memory maps of a process."""
    yield
    jax.clear_caches()
