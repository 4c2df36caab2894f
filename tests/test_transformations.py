"""Every public function, under every transformation, in both precisions."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from . import table
from .helpers import check_derivatives, error, regression

pytestmark = pytest.mark.parametrize("case", table.rows(), ids=lambda case: case.name)

X, y = regression(np.random.default_rng(1), 12, 4)


@pytest.fixture(autouse=True)
def _strict():
    """Callers may forbid implicit promotion in their own code."""
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def test_jit_vmap_and_precision(case):
    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(lambda *args: case.function(*args), n=1))
    single = np.stack([jitted(X, y, np.float64(value)) for value in case.values])
    assert single.dtype == np.float64 and error(single[0], single[1]) > 1e-6

    # Float32 data with a float64 parameter, and mapped.
    mapped = jax.jit(jax.vmap(case.function, (None, None, 0)))
    narrow = mapped(X.astype(np.float32), y.astype(np.float32), np.array(case.values))
    assert narrow.dtype == np.float32
    assert error(narrow, single) < np.sqrt(np.finfo(np.float32).eps)


def test_forward_and_reverse_mode(case):
    """Through a `vmap` over the data, so that the rules are batched before they are differentiated."""
    mapped = jax.vmap(case.function, (0, None, None))
    check_derivatives(
        lambda args: mapped(*args), (np.stack([X, X[::-1]]), y, np.float64(case.values[0])), tol=1e-5
    )


def test_exports_for_accelerators_at_full_precision(case):
    gradient = jax.value_and_grad(lambda *args: jnp.sum(case.function(*args)), (0, 1, 2))
    shapes = [jax.ShapeDtypeStruct(np.shape(a), np.float32) for a in (X, y, 0.0)]
    traced = jax.jit(gradient)
    text = jax.export.export(traced, platforms=["cuda", "tpu"])(*shapes).mlir_module()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("HIGHEST" in product for product in products)


def test_inside_shard_map_with_its_checks(case):
    """Each device has an X and a parameter of its own. test_sharding.py has the numbers."""
    mesh = jax.sharding.AbstractMesh((2,), ("seeds",), (jax.sharding.AxisType.Auto,))
    own = jax.P("seeds")
    each = jax.shard_map(
        lambda X, value: case.function(X[0], y, value[0])[None], mesh=mesh, in_specs=own, out_specs=own
    )
    assert len(jax.eval_shape(each, np.stack([X, X]), np.array(case.values))) == 2
