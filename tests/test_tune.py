"""Tuning by gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tikhojax as tj

from .helpers import error, no_compiling, regression


def test_it_finds_the_lambda_that_select_finds_from_any_start(rng):
    X, y = regression(rng, 30, 8)
    y *= 1e-6
    best = tj.select(X, y, intercept=True)
    starts = np.array([1e-9, 1e-3, 1.0, 1e4])
    tuned = jax.vmap(lambda lam: tj.tune(lambda lam: tj.evaluate(X, y, lam, intercept=True), lam))(starts)
    np.testing.assert_allclose(tuned.params, best.parameter, rtol=1e-3)
    assert not tuned.status.any() and tuned.steps.max() < 15
    assert np.array_equal(tuned.value, tuned.history.min(1))


def test_length_scales_find_the_feature_that_matters(rng):
    X = rng.standard_normal((40, 3))
    y = np.sin(2 * X[:, 0]) + 0.05 * rng.standard_normal(40)

    def evidence(p):
        return tj.evaluate(X, y, p["lam"], tj.criteria.Evidence(), kernel=p["kernel"])

    tuned = tj.tune(evidence, {"lam": 1e-3, "kernel": tj.kernels.RBF([1, 1, 1])})
    scales = tuned.params["kernel"].lengthscale
    assert scales[0] < 2 and scales[1:].min() > 20


def rosenbrock(p):
    return (1 - p["x"]) ** 2 + 100 * (p["y"] + p["x"] ** 2) ** 2


@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()], ids=["default", "optax"])
def test_positive_is_per_leaf(optimizer):
    tuned = tj.tune(rosenbrock, {"x": 3, "y": 1}, positive={"x": True, "y": False}, optimizer=optimizer)
    assert error([tuned.params["x"], tuned.params["y"]], [1, -1]) < 1e-3


@pytest.mark.parametrize("optimizer", [None, optax.sgd(0.9)], ids=["default", "sgd"])
def test_a_step_into_nan_is_survived(optimizer):
    tuned = tj.tune(
        lambda x: jnp.where(x < 0.7, jnp.nan, (x - 1) ** 2), 1.6, positive=False, optimizer=optimizer
    )
    assert tuned.params == pytest.approx(1, abs=1e-4) and np.isfinite(tuned.history).all()


def test_a_minimum_far_from_the_start():
    assert tj.tune(lambda x: (x - 5e12) ** 2, 0.0, positive=False).params == pytest.approx(5e12)


def test_a_wall_of_nan_is_reported():
    with pytest.warns(tj.TroubleWarning, match="UNRESOLVED.*float64"):
        tuned = tj.tune(lambda x: jnp.where(x < 0.7, jnp.nan, x), 5.0)
    assert tuned.params == pytest.approx(0.7)


def test_the_best_point_is_kept_when_the_optimizer_diverges():
    with pytest.warns(tj.TroubleWarning, match="still falling"):
        tuned = tj.tune(lambda x: x**2, 1.0, positive=False, optimizer=optax.sgd(2.0), max_steps=5)
    assert tuned.params == 1 and tuned.history.tolist() == [9.0**k for k in range(6)]


def test_data_are_read_afresh_and_not_compiled_in(rng):
    def objective(x):
        return jnp.sum((x - data) ** 2)

    data = rng.standard_normal(5)
    tj.tune(objective, np.zeros(5), positive=False)
    for data in rng.standard_normal((2, 5)):
        with no_compiling():
            tuned = tj.tune(objective, np.zeros(5), positive=False)
        assert error(tuned.params, data) < 1e-8


def test_the_progress_bar(capsys):
    tuned = tj.tune(lambda x: x + 4 / x, 30.0, progress=True)
    jax.effects_barrier()
    assert f"{tuned.steps}/200" in capsys.readouterr().err


def test_what_is_refused():
    with pytest.raises(ValueError, match="above 0 wherever `positive`"):
        tj.tune(jnp.square, -1.0)
    with pytest.raises(ValueError, match="not finite at `init`"):
        tj.tune(lambda x: x * jnp.nan, 1.0)
    with pytest.raises(ValueError, match="must be a scalar"):
        tj.tune(jnp.square, np.ones(2))
    with pytest.raises(ValueError, match="structure of `init`"):
        tj.tune(rosenbrock, {"x": 3, "y": 1}, positive={"z": True})
    with pytest.raises(NotImplementedError, match="derivatives of `tune`"):
        jax.jvp(lambda a: tj.tune(lambda x: x + a / x, 1.0).params, (4.0,), (1.0,))
