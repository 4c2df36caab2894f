"""A summary that grows inside `lax.scan`."""

import pickle

import jax
import numpy as np
import pytest
from jax import lax

import tikhojax as tj

from .helpers import direct_ridge, error, regression

N, D = 150, 5
X, Y = regression(np.random.default_rng(0), N, D, (2,))
PRIOR = np.arange(2.0 * D).reshape(D, 2) / 10


@jax.jit
def grown(summary, X, y, s, decay):
    return lax.scan(lambda summary, row: (summary.update(*row, decay=decay), None), summary, (X, y, s))[0]


def test_against_recursive_least_squares():
    """Its prior fades with the rows. Each step predicts before it learns, so the first sees no rows."""
    decay, delta, w, P, expected = 0.97, 2.0, PRIOR, np.eye(D) / 2.0, []
    for x, y in zip(X, Y, strict=True):
        expected.append([*x @ w, np.sqrt(x @ P @ x)])
        gain = P @ x / (decay + x @ P @ x)
        w, P = w + np.outer(gain, y - x @ w), (P - np.outer(gain, x @ P)) / decay

    def step(summary, row):
        x, y, lam = row
        fit = tj.ridge(summary, None, lam, prior_mean=PRIOR)
        out = jax.numpy.append(fit.predict(x[None]), fit.predict_std(x[None], 1.0)[0, 0])
        return summary.update(x, y, decay=decay), out

    fade = decay ** np.arange(N)
    lams = delta * fade / np.maximum((1 - fade) / (1 - decay), 1)
    found = lax.scan(step, tj.Summary.empty(D, 2), (X, Y, lams))[1]
    assert error(found, np.array(expected)) < 1e-12


def test_any_start_any_batches_and_padding(rng):
    s = rng.uniform(0, 2, N) * (np.arange(N) % 7 > 0)
    junk = np.where(s[:, None] > 0, X + 1e6, np.nan)
    w, b = direct_ridge(
        X + 1e6, Y, 0.1 * np.sum(faded := s * np.repeat([0.25, 0.5, 1], [10, 70, 70])), faded, True
    )
    for start in (tj.Summary.empty(D, (2,)), tj.summarize(junk[:1], Y[:1], sample_weight=[0])):
        summary = start.update(junk[:10], Y[:10], s[:10]).update(junk[10:80], Y[10:80], s[10:80], 0.5)
        summary = grown(summary.update(X[:0], Y[:0], decay=0.5), junk[80:], Y[80:], s[80:], 1.0)
        summary = pickle.loads(pickle.dumps(summary))
        assert jax.tree.structure(summary) == jax.tree.structure(start)
        assert summary.count == np.sum(faded[s > 0] / s[s > 0])
        fit = tj.ridge(summary, None, 0.1, intercept=True)
        assert error(fit.coef, w) < 1e-9 and error(fit.intercept, b) < 1e-9


def test_float32_keeps_its_accuracy_in_a_long_or_ill_conditioned_stream(rng):
    solve = jax.jit(lambda summary, lam: tj.ridge(summary, None, lam, intercept=True))
    X, y = (x.astype(np.float32) for x in regression(rng, 20_000, D))
    s, empty = np.full(len(X), 0.1, np.float32), tj.Summary.empty(D, dtype=np.float32)
    near = X + np.float32(300) * X[:, :1]  # Its Gram matrix would leave no digit.
    for A, lam, tol in [(X, 1.0, 1e-5), (near, 0.0, 3e-4)]:
        fit = solve(grown(empty, A, y, s, 1.0), lam)
        w, b = direct_ridge(A.astype(float), y.astype(float), lam * len(A), None, True)
        assert fit.coef.dtype == np.float32 and fit.status == 0
        assert error(fit.coef, w) < tol and error(fit.intercept, b) < 10 * tol
    assert tj.Summary.empty(D).update(X[0], y[0])._moments.like.dtype == np.float64

    # Rounding errors do not add up over the updates.
    fit = solve(grown(tj.summarize(near[:9], y[:9], sample_weight=s[:9]), near[9:], y[9:], s[9:], 1.0), 0.0)
    assert fit.status == 0 and error(fit.coef, w) < 1e-6


def test_a_summary_keeps_its_feature_map():
    square = tj.features.Polynomial(2)
    summary = tj.summarize(X[1:], Y[1:], features=square).update(X[0], Y[0])
    assert (
        error(tj.ridge(summary, None, 0.1).coef, direct_ridge(np.asarray(square(X)), Y, 0.1 * N)[0]) < 1e-11
    )


def test_a_fit_to_no_rows_is_the_prior():
    empty = tj.Summary.empty(D, 2)
    forgotten = empty.update(X[0], Y[0]).update(X[0], Y[0], 0.0, decay=1e-200)
    for summary in (empty, forgotten):
        fit = tj.ridge(summary, None, 0.1, intercept=True, prior_mean=PRIOR)
        assert summary.count == 0 and np.all(fit.coef == PRIOR) and np.all(fit.intercept == 0)
        assert error(fit.predict_std(X)[:, 0], np.sqrt(1 + np.sum(X**2, 1) / 0.1)) < 1e-12


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X[0, :3], Y[0]), r"`X` must have shape \(5,\) or \(n, 5\)"),
        ((X[0], Y[0, 0]), r"`y` must have shape \(2,\)"),
        ((X[0], Y[0], [1, 1]), "`sample_weight` must be a number"),
        ((X[0], Y[0], -1.0), "BAD_WEIGHTS"),
        ((X[0] * np.nan, Y[0]), "BAD_DATA"),
        ((X[0], Y[0], None, 1.5), "`decay` must be from 0 to 1"),
    ],
)
def test_bad_rows(args, message):
    with pytest.raises(ValueError, match=message):
        tj.Summary.empty(D, 2).update(*args)


def test_the_noise_is_one_while_the_intercept_takes_up_the_only_row():
    fit = tj.ridge(tj.Summary.empty(2).update([1.0, 2.0], 3.0, 4.0), None, 0.5, intercept=True)
    assert fit.intercept == 3 and not fit.coef.any() and abs(fit.noise - 1) < 1e-12
    assert error(fit.predict_std([[1.0, 2.0], [2.0, 2.0]]), np.sqrt([1 / 4, 3 / 4])) < 1e-12
