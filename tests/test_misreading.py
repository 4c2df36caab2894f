"""Inputs that could be taken for something else, and new values that must not compile."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO

import tikhojax as tj

from .helpers import direct_ridge, error, no_compiling, regression


class CrossEntropy(tj.losses.Loss):
    def __call__(self, f, y):
        return -y * jax.nn.log_softmax(f, -1)


class TotalVariation(tj.penalties.Penalty):
    smoothing: jax.Array

    def __call__(self, w):
        return (jnp.diff(w) ** 2 + self.smoothing) ** 0.25


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_loss_acts_by_entry_and_a_penalty_is_linear(wrap, rng):
    X, y = regression(rng, 12, 4)
    with pytest.raises(ValueError, match="entry by entry"):
        wrap(lambda X: tj.tikhonov(X, np.eye(3)[np.arange(12) % 3], 0.1, loss=CrossEntropy()))(X)
    with pytest.raises(ValueError, match="linear"):
        wrap(lambda e: tj.ridge(X, y, 0.1, penalty=TotalVariation(e)))(jnp.array(1e-3))


def test_labels_that_contradict_positions(rng):
    pandas = pytest.importorskip("pandas")
    X, y = regression(rng, 12, 2)
    table, series = pandas.DataFrame(X, columns=["rooms", "area"]), pandas.Series(y)
    swapped, summary = table[["area", "rooms"]], tj.summarize(table, series)
    fit = tj.ridge(table, series, [0.1, 1])[0]
    for call in (
        lambda: fit.predict(swapped),
        lambda: fit.predict_std(swapped),
        lambda: fit.predict(type("Table", (pandas.DataFrame,), {})(swapped)),
        lambda: fit.predict(swapped.set_axis(pandas.Index(map(np.str_, swapped), object), axis=1)),
        lambda: summary.update(swapped.iloc[0], y[0]),
        lambda: tj.ridge(summary, None, 0.1).predict(swapped),
        lambda: summary.merge(tj.summarize(swapped, series)),
        lambda: tj.evaluate(table, series, 0.1, tj.criteria.Holdout(swapped, series)),
    ):
        with pytest.raises(ValueError, match="another order than in training"):
            call()
    for name in "y", "sample_weight":
        with pytest.raises(ValueError, match=f"`{name}` has the index of `X`, but in another order"):
            tj.ridge(table, lam=0.1, **{"y": series, name: series[::-1] ** 2})
    for same in table, X, table.set_axis(["a", "b"], axis=1):
        assert error(fit.predict(same), X @ direct_ridge(X, y, 1.2)[0]) < 1e-12


def test_a_sparse_matrix_is_read_as_its_own_library_reads_it(rng):
    rows, columns, y = rng.integers(0, 20, 90), rng.integers(0, 4, 90), rng.standard_normal(20)
    from_the_end = np.stack([rows, columns], 1) - rng.integers(0, 3, (90, 2)) * [20, 4]
    for X in (
        scipy.sparse.coo_array((np.ones(90, bool), (rows, columns)), (20, 4)),
        BCOO((rng.standard_normal(90), from_the_end), shape=(20, 4)),
    ):
        dense, fit = np.float64(X.todense()), tj.ridge(X, y, 0.1)
        coef = direct_ridge(dense, y, 2.0)[0]
        assert error(fit.coef, coef) < 1e-10 and error(fit.predict(X), dense @ coef) < 1e-10


def test_a_method_can_be_jitted_or_passed_to_jit(rng):
    X, y = regression(rng, 12, 2)
    fit, expected = tj.ridge(X, y, 0.1), X @ direct_ridge(X, y, 1.2)[0]
    assert error(jax.jit(fit.predict)(X), expected) < 1e-12
    assert error(jax.jit(lambda predict: predict(X))(fit.predict), expected) < 1e-12
    assert error(jax.jit(fit.predict_std)(X), fit.predict_std(X)) < 1e-12
    assert jax.jit(tj.Summary.empty(2).update)(X[0], y[0]).count == 1


def test_padding_may_hold_a_code_for_missing(rng):
    pandas = pytest.importorskip("pandas")
    X, y = (x.astype(np.float32) for x in regression(rng, 12, 2))
    kernel, weights = tj.kernels.Polynomial(3), np.arange(12) < 10
    expected = tj.ridge(X[:10], y[:10], 0.1, kernel=kernel).predict(X)
    coded, missing = np.where(weights[:, None], X, np.float32(9999999)), pandas.DataFrame(X, dtype="Float32")
    missing.iloc[10:] = pandas.NA
    for padded in coded, missing:
        assert (
            error(tj.ridge(padded, y, 0.1, kernel=kernel, sample_weight=weights).predict(X), expected) < 1e-4
        )


def test_the_error_rate_of_one_hot_targets(rng):
    X = rng.standard_normal((30, 3))
    labels = np.argmax(X + rng.standard_normal((30, 3)), 1)
    Y = np.eye(3)[labels]
    guesses = [np.argmax(X[i] @ direct_ridge(X, Y, 3.0, np.arange(30) != i)[0]) for i in range(30)]
    criterion = tj.criteria.LOO(metric=tj.metrics.ArgmaxErrorRate())
    assert tj.evaluate(X, Y, 0.1, criterion, batch_size=1) == pytest.approx(np.mean(guesses != labels))
    with pytest.raises(ValueError, match="per_target"):
        tj.evaluate(X, Y, 0.1, criterion, per_target=True)


def test_tune_leaves_a_plateau(rng):
    X = rng.uniform(0, 2e6, (40, 1))
    y = np.sin(X[:, 0] / 3e5) + 0.05 * rng.standard_normal(40)
    tuned = tj.tune(
        lambda p: tj.evaluate(X, y, p[0], kernel=tj.kernels.RBF(p[1]), intercept=True), [1e-3, 1.0]
    )
    assert tuned.value < 0.01 and 1e5 < tuned.params[1] < 3e6


def test_tune_keeps_float32_under_a_line_search():
    tuned = tj.tune(lambda x: x + 4 / x, np.float32(30), optimizer=optax.lbfgs())
    assert tuned.params.dtype == tuned.value.dtype == np.float32 and tuned.params == pytest.approx(2, 1e-2)


def test_new_folds_and_new_sparse_matrices_compile_nothing(rng):
    X, y = regression(rng, 90, 5)

    def both(density):
        sparse = X * (rng.random(X.shape) < density)
        score = tj.evaluate(X, y, 0.1, tj.criteria.KFold(3, rng.integers(0, 3, 90)))
        return sparse, tj.ridge(scipy.sparse.csr_array(sparse), y, 0.1).coef, score

    both(0.3)
    for density in 0.1, 0.3, 0.6:
        with no_compiling():
            sparse, coef, _ = both(density)
        assert error(coef, direct_ridge(sparse, y, 9.0)[0]) < 1e-10
