"""Tests run in float64 unless they ask for float32 data."""

import gc
import os
import shutil
import tempfile

import jax
import numpy as np
import pytest

from .emulation import emulating, use_older_emitters

jax.config.update("jax_enable_x64", True)

# These modules test accuracy, so they compile as users do. The others test logic on tiny problems, where
# nearly all the time goes to compiling, and do without XLA's optimizations.
ACCURACY = "accelerators float32 fractions hard_data kernels reference ridge shortcuts spectrum summary sweep"

# Collecting garbage and recording source locations are a good part of the time that tracing takes.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_addoption(parser):
    parser.addoption(
        "--emulate", choices=["gpu", "tpu"], help="take an accelerator's branches and arithmetic"
    )


@pytest.fixture(autouse=True, scope="session")
def _platform(request):
    with emulating(request.config.getoption("--emulate")):
        yield


def pytest_configure(config):
    # Compiling is half the time, and many programs come again. The workers inherit one cache, for this run.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = directory = tempfile.mkdtemp()
        config.add_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True))
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A hang must fail, not wait for ever. Plugins are optional, so that a bare pytest runs the suite too.
    if config.pluginmanager.hasplugin("timeout") and config.option.timeout is None:
        config.option.timeout = 300
        config.option.timeout_method = "thread"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True, scope="module")
def _compiler(request):
    quick = request.path.stem.removeprefix("test_") not in ACCURACY.split()
    jax.config.update("jax_disable_most_optimizations", quick)
    with pytest.MonkeyPatch.context() as patch:
        if quick and jax.__version_info__ < (0, 11):
            use_older_emitters(patch)
        yield
    jax.clear_caches()  # Thousands of live executables exhaust the memory maps of a process.
