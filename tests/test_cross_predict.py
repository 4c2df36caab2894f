"""Held-out predictions, against refits."""

import jax
import numpy as np
import pytest

import tikhojax as tj
from tikhojax.criteria import GCV, LOO, ApproximateLOO, KFold

from .helpers import direct_kernel_ridge, direct_ridge, error, regression

N, LAMS = 24, np.array([0.01, 1.0])
X, Y = regression(np.random.default_rng(0), N, 4, (2,))
S = np.random.default_rng(1).uniform(0.5, 2, N) * (np.arange(N) % 10 != 3)
IDS = np.random.default_rng(2).integers(0, 3, N)


def refits(ids, lam, s=S, K=None):
    f = np.zeros_like(Y)
    for j in np.unique(ids):
        rest = s * (ids != j)
        if K is None:
            w, b = direct_ridge(X, Y, lam * s.sum(), rest, True)
        else:
            w, b = direct_kernel_ridge(K, Y, lam * s.sum(), rest, True)
        f[ids == j] = ((X if K is None else K) @ w + b)[ids == j]
    return f


@pytest.mark.parametrize(("criterion", "ids"), [(None, np.arange(N)), (KFold(ids=IDS), IDS)])
def test_against_refits_with_unlabelled_and_empty_rows(criterion, ids):
    junk_X, junk_Y = X.copy(), np.where(S[:, None] > 0, Y, np.nan)
    junk_X[3, 0] = np.nan
    found = np.array(tj.cross_predict(junk_X, 1e3 * junk_Y, LAMS, criterion, intercept=True, sample_weight=S))
    expected = 1e3 * np.stack([refits(ids, lam) for lam in LAMS])
    assert np.isnan(found[:, 3]).all() and error(np.delete(found, 3, 1), np.delete(expected, 3, 1)) < 1e-12


def test_many_folds_of_a_kernel_with_a_lambda_for_each_target():
    K, ids = np.asarray(tj.kernels.RBF(2.0)(X, X)), np.arange(N) % 12
    options = dict(intercept=True, kernel=tj.kernels.Precomputed(), per_target=True)
    for s in (S + 1, S):
        expected = np.stack([refits(ids, lam, s, K)[:, t] for t, lam in enumerate(LAMS)], 1)
        assert (
            error(tj.cross_predict(K, Y, LAMS, KFold(ids=ids), sample_weight=s, **options), expected) < 1e-11
        )


def test_against_scikit_learn():
    sklearn = pytest.importorskip("sklearn")
    pytest.importorskip("sklearn.model_selection"), pytest.importorskip("sklearn.linear_model")
    model = sklearn.linear_model.LogisticRegression(C=1 / (2 * N * 0.1), solver="newton-cholesky", tol=1e-12)
    folds = sklearn.model_selection.KFold(5)
    expected = sklearn.model_selection.cross_val_predict(model, X, IDS, cv=folds, method="predict_proba")
    logits = tj.cross_predict(X, IDS, 0.1, KFold(5), loss=tj.losses.Softmax(3), intercept=True)
    assert error(jax.nn.softmax(logits), expected) < 1e-8


def test_one_newton_step_comes_near_the_refits():
    options, y = dict(loss=tj.losses.Logistic(), intercept=True), jax.nn.sigmoid(Y[:, 0] - 1)
    refit = lambda s: tj.tikhonov(X, y, 0.1 * N / (N - 1), sample_weight=s, **options).predict(X)  # noqa: E731
    exact = np.diag([refit(s) for s in 1 - np.eye(N)] @ np.eye(N))
    found = tj.cross_predict(X, y, 0.1, ApproximateLOO(), **options)
    assert error(found, exact) < 0.05 * error(refit(np.full(N, (N - 1) / N)), exact)


def test_conformal_intervals_cover():
    """With heavy tails, and so many features that the residuals of the fit itself would not."""
    rng, n = np.random.default_rng(0), 39
    X = rng.standard_normal((400, n + 20, 20))
    y = X.sum(-1) + rng.standard_t(3, X.shape[:2])

    def covered(X, y):
        held_out = tj.cross_predict(X[:n], y[:n], 0.01)
        width = jax.numpy.sort(abs(y[:n] - held_out))[35]  # The 90% point of n + 1.
        return abs(y[n:] - tj.ridge(X[:n], y[:n], 0.01).predict(X[n:])) <= width

    assert 0.885 < jax.jit(jax.vmap(covered))(X, y).mean() < 0.92


def test_ids_give_the_number_of_folds():
    assert KFold().k == 5 and KFold(ids=np.arange(N) % 7).k == 7 and KFold(9, IDS).k == 9
    assert KFold(ids=[2021, 1999, -1, 2021]).ids.tolist() == [1, 0, -1, 1]
    with pytest.raises(ValueError, match="at least 2 folds"):
        KFold(ids=[3, 3])


def test_refusals():
    with pytest.raises(ValueError, match="GCV does not hold out each row"):
        tj.cross_predict(X, Y, 0.1, GCV())
    with pytest.raises(ValueError, match="must pair with the 2 targets"):
        tj.cross_predict(X, Y, 0.1, LOO(), per_target=True)
    with pytest.raises(ValueError, match="BAD_PARAMETER at 1 of 2"):
        tj.cross_predict(X, Y, LAMS - 0.5, intercept=True, sample_weight=S)
