"""Every cross-validation score against brute-force refits."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, r2_score

import tikhojax as tj
from tikhojax.criteria import LOO, ApproximateLOO, Holdout, KFold

from .helpers import direct_kernel_ridge, direct_ridge, error, regression

LAMS = np.array([1e-3, 0.05, 2.0])


def rbf(A, B):
    return np.exp(-np.sum(np.abs(A[:, None] - B) ** 2, -1) / 8)


def refitted(X, y, a, ids, s=None, intercept=True, kernel=False, L=None):
    """Each row's prediction by the ridge fit, with nλ = a, to the other folds."""
    s, f = np.ones(len(X)) if s is None else s, np.zeros_like(y)
    for fold in np.unique(ids):
        out = ids == fold
        if kernel:
            alpha, b = direct_kernel_ridge(rbf(X[~out], X[~out]), y[~out], a, s[~out], intercept)
            f[out] = rbf(X[out], X[~out]) @ alpha + b
        else:
            w, b = direct_ridge(X[~out], y[~out], a, s[~out], intercept, L)
            f[out] = X[out] @ w + b
    return f


def brute(X, y, lams, ids, s=None, **options):
    total = len(X) if s is None else s.sum()
    errors = [np.abs(refitted(X, y, total * lam, ids, s, **options) - y) ** 2 for lam in lams]
    return np.average(errors, 1, s)


def contiguous(n, k):
    return np.concatenate([np.full(len(part), j) for j, part in enumerate(np.array_split(range(n), k))])


MODELS = {"tall": (5, {}), "wide": (40, {}), "kernel": (3, {"kernel": tj.kernels.RBF(2.0)})}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("folds", [24, 3, 12], ids=["loo", "uneven", "many"])
def test_weighted_folds_equal_refits(rng, model, folds):
    d, options = MODELS[model]
    (X, y), s = regression(rng, 24, d, (3,)), rng.integers(0, 4, 24).astype(float)
    ids = np.arange(24) if folds == 24 else rng.integers(0, folds, 24)
    expected = brute(X, y, LAMS, ids, s, kernel=model == "kernel")
    X[s == 0], y[s == 0] = np.nan, np.inf
    criterion = LOO() if folds == 24 else KFold(folds, ids)
    scores = tj.evaluate(
        X, y, LAMS, criterion, intercept=True, sample_weight=s, per_target=True, batch_size=2, **options
    )
    assert error(scores, expected) < 1e-10


@pytest.mark.parametrize("model", MODELS)
def test_many_targets_in_contiguous_folds(rng, model):
    d, options = MODELS[model]
    X, y = regression(rng, 23, d, (9,))
    scores = tj.evaluate(X + 100, y, LAMS, KFold(4), intercept=True, **options)
    assert error(scores, brute(X, y, LAMS, contiguous(23, 4), kernel=model == "kernel").mean(1)) < 1e-10


def test_padding_moves_no_row_to_another_fold(rng):
    (X, y), s = regression(rng, 24, 5), rng.integers(0, 3, 24).astype(float)
    shuffled = KFold(3, key=jax.random.key(1))
    padded = tj.evaluate(X, y, LAMS, shuffled, sample_weight=s)
    assert error(padded, tj.evaluate(X[s > 0], y[s > 0], LAMS, shuffled, sample_weight=s[s > 0])) < 1e-12
    in_order = tj.evaluate(X, y, LAMS, KFold(3), sample_weight=s)
    ids = contiguous(np.sum(s > 0), 3)
    assert error(in_order, brute(X[s > 0], y[s > 0], LAMS, ids, s[s > 0], intercept=False)) < 1e-10
    assert error(padded, in_order) > 1e-3


@pytest.mark.parametrize("d", [5, 50])
@pytest.mark.parametrize("criterion", [LOO(), KFold(20)], ids=["loo", "kfold"])
def test_the_end_of_the_path(rng, d, criterion):
    X, y = regression(rng, 20, d)
    X[:, 0] = np.arange(20) == 7
    lams = np.array([1e-6, 1e-9, 1e-12, 0]) / 20
    scores = tj.evaluate(X, y, lams, criterion, intercept=True)
    assert error(scores, brute(X, y, lams, np.arange(20))) < 1e-8


def test_an_outlying_fold_is_not_subtracted(rng):
    X, y = regression(rng, 23, 5, (9,))
    X[0] *= 1e7
    scores = tj.evaluate(X, y, LAMS, KFold(4), intercept=True)
    assert error(scores, brute(X, y, LAMS, contiguous(23, 4)).mean(1)) < 1e-7


def test_integer_data_and_gcv_is_not_loo():
    scores = tj.evaluate(
        [[0, 0], [0, 1], [1, 0], [1, 1]], [0, -1, 1, 3], np.array([0.1, 1, 10, 1000]) / 4, intercept=True
    )
    np.testing.assert_allclose(scores, [6.597633, 3.875, 3.838710, 3.888297], atol=1e-6)
    assert tj.evaluate([[1], [2]], [1, 1], 0.5) == pytest.approx(0.18)
    assert tj.evaluate([[1], [2]], [1, 1], 0.5, tj.criteria.GCV()) == pytest.approx(18 / 49)


def test_per_target_choices_equal_scikit_learns_and_himalayas(rng):
    X, y = regression(rng, 40, 12, (6,))
    y, lams = y + rng.standard_normal((40, 6)) * np.geomspace(0.1, 5, 6), np.geomspace(1e-3, 10, 9)
    best = tj.select(X, y, lams, intercept=True, per_target=True)
    theirs = RidgeCV(40 * lams, alpha_per_target=True).fit(X, y)
    assert error(40 * best.parameter, theirs.alpha_) < 1e-12 and len(set(theirs.alpha_)) > 2
    assert error(best.fit.coef, theirs.coef_.T) < 1e-10 and error(best.score, -theirs.best_score_) < 1e-10

    theirs = pytest.importorskip("himalaya.ridge").RidgeCV(40 * lams, cv=5).fit(X, y)
    best = tj.select(X, y, lams, KFold(5), per_target=True)
    assert (
        error(40 * best.parameter, theirs.best_alphas_) < 1e-6 and error(best.fit.coef, theirs.coef_) < 1e-6
    )


def test_complex_data_a_penalty_and_a_prior_mean(rng):
    X, y = regression(rng, 23, 5, (9,))
    X, y, prior = X + 1j * rng.standard_normal(X.shape), y * np.exp(1j * rng.random(y.shape)), rng.random(5)
    options = dict(intercept=True, penalty=tj.penalties.Difference(1), prior_mean=prior)
    for criterion, ids in [(LOO(), np.arange(23)), (KFold(4), contiguous(23, 4))]:
        expected = brute(X, y - (X @ prior)[:, None], LAMS, ids, L=np.diff(np.eye(5), axis=0)).mean(1)
        assert error(tj.evaluate(X, y, LAMS, criterion, **options), expected) < 1e-10


def test_a_filter_is_refitted_and_not_shortcut(rng):
    X, y = regression(rng, 23, 5, (2,))
    ids, f = contiguous(23, 5), np.zeros((3, 23, 2))
    for fold in range(5):
        U, sigma, Vh = np.linalg.svd(X[ids != fold], full_matrices=False)
        for i, time in enumerate([0.3, 1, 9]):
            gains = -np.expm1(-time * sigma**2 / 23) / sigma
            f[i, ids == fold] = X[ids == fold] @ (Vh.T * gains) @ U.T @ y[ids != fold]
    scores = tj.evaluate(X, y, tj.filters.GradientFlow([0.3, 1, 9]))
    assert error(scores, np.mean((f - y) ** 2, (1, 2))) < 1e-10


def test_holdout_with_each_metric(rng):
    X, y = regression(rng, 40, 4)
    y, s = np.sign(y - np.median(y)), rng.random(15)
    fits = [direct_ridge(X[:25], y[:25], 25 * lam, intercept=True) for lam in LAMS]
    f, truth = np.stack([X[25:] @ w + b for w, b in fits]), y[25:]
    covariances = [np.cov(row, truth, aweights=s) for row in f]
    expected = {
        tj.losses.Absolute(): np.average(np.abs(f - truth), 1, s),
        tj.metrics.ErrorRate(): np.average(np.sign(f) != truth, 1, s),
        tj.metrics.R2(): [1 - r2_score(truth, row, sample_weight=s) for row in f],
        tj.metrics.Correlation(): [1 - C[0, 1] / np.sqrt(C[0, 0] * C[1, 1]) for C in covariances],
    }
    spectrum = tj.decompose(X[:25], intercept=True)
    for metric, scores in expected.items():
        assert (
            error(tj.evaluate(spectrum, y[:25], LAMS, Holdout(X[25:], truth, s, metric=metric)), scores)
            < 1e-10
        )


@pytest.mark.parametrize("criterion", [LOO, lambda metric: KFold(40, metric=metric)], ids=["loo", "kfold"])
def test_a_fit_far_smaller_than_y_keeps_its_signs(rng, criterion):
    X, y = regression(rng, 40, 4)
    X, y, lams = X - X.mean(0), np.sign(y - np.median(y)), [1, 1e4, 1e8, 1e10]
    expected = [
        np.mean(np.sign(refitted(X, y, 40 * lam, np.arange(40), intercept=False)) != y) for lam in lams
    ]
    scores = tj.evaluate(
        X.astype(np.float32), y.astype(np.float32), [*lams, np.inf], criterion(tj.metrics.ErrorRate())
    )
    np.testing.assert_allclose(scores, [*expected, 0.5], rtol=1e-6)


def logistic_refits(X, y, lam, ids):
    probabilities = np.zeros((len(y), y.max() + 1))
    for fold in np.unique(ids):
        model = LogisticRegression(C=1 / (2 * len(y) * lam), solver="newton-cholesky", tol=1e-12)
        probabilities[ids == fold] = model.fit(X[ids != fold], y[ids != fold]).predict_proba(X[ids == fold])
    return log_loss(y, probabilities)


def classes(rng, count):
    X = rng.standard_normal((90, 4))
    return X, np.argmax(X @ rng.standard_normal((4, count)) + rng.gumbel(size=(90, count)), 1)


def test_logistic_folds_equal_refits(rng):
    X, y = classes(rng, 2)
    scores = tj.evaluate(X, y, LAMS, KFold(4), loss=tj.losses.Logistic(), intercept=True)
    assert error(scores, [logistic_refits(X, y, lam, contiguous(90, 4)) for lam in LAMS]) < 1e-7


def newton_steps(X, y, lam):
    """The softmax loss of each row, after one Newton step of the problem without it from the full fit."""
    model = LogisticRegression(C=1 / (2 * len(y) * lam), solver="newton-cholesky", tol=1e-12).fit(X, y)
    A, q, losses = np.hstack([X, np.ones((len(X), 1))]), model.predict_proba(X), []
    terms = [np.kron(np.diag(p) - np.outer(p, p), np.outer(a, a)) for p, a in zip(q, A, strict=True)]
    H = sum(terms) + 2 * len(y) * lam * np.kron(np.eye(3), np.diag([1] * X.shape[1] + [0]))
    for a, p, label, term, f in zip(A, q, y, terms, model.decision_function(X), strict=True):
        f = f + (np.linalg.pinv(H - term, 1e-12) @ np.kron(p - np.eye(3)[label], a)).reshape(3, -1) @ a
        losses.append(np.log(np.exp(f).sum()) - f[label])
    return np.mean(losses)


@pytest.mark.parametrize("count", [2, 3])
def test_approximate_loo(rng, count):
    """It is one Newton step exactly, and that step is within 2% of the refits on these 90 rows."""
    X, y = classes(rng, count)
    options = dict(loss=tj.losses.Logistic() if count == 2 else tj.losses.Softmax(3), intercept=True)
    scores = tj.evaluate(X, y, LAMS, **options)
    np.testing.assert_allclose(scores, [logistic_refits(X, y, lam, np.arange(90)) for lam in LAMS], rtol=0.02)
    assert count == 2 or error(scores, [newton_steps(X, y, lam) for lam in LAMS]) < 1e-8
    by_rows = tj.evaluate(X, y, LAMS, ApproximateLOO(), kernel=tj.kernels.Linear(), **options)
    assert error(by_rows, scores) < 1e-7


def test_one_standard_error_rule(rng):
    X, y = regression(rng, 23, 5, noise=1.0)
    lams = np.geomspace(1e-3, 100, 40)
    for criterion, ids in [(LOO(), np.arange(23)), (KFold(4), contiguous(23, 4))]:
        scores = brute(X, y, lams, ids)
        losses, sizes = (refitted(X, y, 23 * lams[scores.argmin()], ids) - y) ** 2, np.bincount(ids)
        spread = np.average((np.bincount(ids, losses) / sizes - scores.min()) ** 2, weights=sizes)
        expected = lams[scores <= scores.min() + np.sqrt(spread / (len(sizes) - 1))].max()
        assert tj.select(X, y, lams[::-1], criterion, "one_se", intercept=True).parameter == expected
        assert expected > lams[scores.argmin()]


def test_banded_ridge_picks_weights_for_each_target(rng):
    X, ids = rng.standard_normal((30, 6)), np.repeat([0, 1], 3)
    y = np.stack([X[:, :3].sum(1), X[:, 3:].sum(1), X.sum(1)], 1) + rng.standard_normal((30, 3))
    candidates = np.array([[1, 100], [1, 1], [100, 1.0]])
    scores = np.stack([brute(X, y, LAMS, np.arange(30), L=np.diag(np.sqrt(p[ids]))) for p in candidates])
    options = dict(penalty=tj.penalties.Groups(ids, candidates), per_target=True, intercept=True)
    assert error(tj.evaluate(X, y, LAMS, **options), scores) < 1e-10

    best = tj.select(X, y, LAMS, **options)
    row, place = np.unravel_index(scores.reshape(9, 3).argmin(0), (3, 3))
    assert len(set(row)) == 3 and error(best.group_weights, candidates[row].T) == 0
    for j in range(3):
        w, b = direct_ridge(
            X, y[:, j], 30 * LAMS[place[j]], None, True, np.diag(np.sqrt(candidates[row[j], ids]))
        )
        assert error(best.fit.predict(X)[:, j], X @ w + b) < 1e-10
