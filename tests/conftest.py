"""Tests run in float64 unless they ask for float32 data."""

import gc

import jax
import numpy as np
import pytest

jax.config.update("jax_enable_x64", True)

# These modules test accuracy, so they compile as users do. The others test logic on tiny problems, where
# nearly all the time goes to compiling, and do without XLA's optimizations.
ACCURACY = "fractions hard_data kernels reference ridge shortcuts spectrum summary sweep"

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
    quick = request.path.stem.removeprefix("test_") not in ACCURACY.split()
    jax.config.update("jax_disable_most_optimizations", quick)
    with pytest.MonkeyPatch.context() as patch:
        if quick and jax.__version_info__ < (0, 11):
            _use_older_emitters(patch)
        yield
    jax.clear_caches()  # Thousands of live executables exhaust the memory maps of a process.


def _use_older_emitters(patch):
    """They halve the time again. The public way to them, XLA_FLAGS, would hold for every module."""
    from jax._src import compiler

    def options(*args, given=compiler.get_compile_options, **kwargs):
        found = given(*args, **kwargs)
        quick = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
        found.env_option_overrides = list((dict(found.env_option_overrides) | quick).items())
        return found

    patch.setattr(compiler, "get_compile_options", options)
