"""Newton's method, against steps taken by hand and scikit-learn."""

import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.metrics.pairwise import rbf_kernel

import tikhojax as tj

from .helpers import check_derivatives, direct_ridge, error, regression

N, D = 30, 4
X, y = regression(np.random.default_rng(4), N, D, noise=1.5)
labels, classes = y > np.median(y), np.arange(N) % 3
STEPS = np.array([0, 1, 2, 3, 60])
OPTIONS = dict(loss=tj.losses.Logistic(), intercept=True)


def by_hand(X, lam, steps):
    A, ridge = np.c_[X, np.ones(len(X))], np.diag([2 * lam] * X.shape[1] + [0])
    trajectory = [np.zeros(A.shape[1])]
    for _ in range(max(steps)):
        q = scipy.special.expit(A @ trajectory[-1])
        gradient = A.T @ (q - labels) / N + ridge @ trajectory[-1]
        trajectory.append(trajectory[-1] - np.linalg.solve(A.T * (q * (1 - q)) @ A / N + ridge, gradient))
    return np.array(trajectory)[steps]


@pytest.mark.parametrize("units", [np.ones(D), np.geomspace(1e-3, 1e3, D), np.geomspace(1e-9, 1e9, D)])
@pytest.mark.parametrize("lam", [0.0, 0.01])
def test_iterates_in_any_units(units, lam):
    fit, expected = tj.newton(X * units, labels, lam, STEPS, **OPTIONS), by_hand(X * units, lam, STEPS)
    assert error(fit.coef * units, expected[:, :-1] * units) < 1e-12
    assert error(fit.intercept, expected[:, -1]) < 1e-12


def test_dependent_columns_give_the_least_norm():
    A = np.c_[X[:, :3], 30 * X[:, 0] + X[:, 1]]
    fit, best = tj.newton(A, labels, 0.0, STEPS, **OPTIONS), by_hand(X[:, :3], 0.0, [20])[0]
    assert error(fit.coef[-1], np.linalg.lstsq(A, X[:, :3] @ best[:-1])[0]) < 1e-11


def test_separable_classes_stay_finite():
    fit = tj.newton(X, X[:, 0] > 0.5, 0.0, STEPS, **OPTIONS)
    assert np.all(np.diff(fit.objective) < 0) and fit.objective[-1] < 1e-15 and np.isfinite(fit.coef).all()


def test_damping_descends_from_where_the_loss_is_straight():
    fit = tj.newton(X, y, 0.0, np.arange(40), loss=tj.losses.Huber(0.1), init=np.full(D, 1e3))
    assert np.all(np.diff(fit.objective) <= 1e-15)
    assert np.linalg.norm(X.T @ np.clip(X @ np.asarray(fit.coef[-1]) - y, -0.1, 0.1)) < 1e-12


def test_an_outlier_that_swamps_the_objective():
    options = dict(loss=tj.losses.Huber(0.1), init=np.full(D, 1e3))
    near, far = (tj.newton(X, np.r_[size, y[1:]], 0.0, np.arange(40), **options) for size in (1e3, 1e15))
    assert error(far.coef[-1], near.coef[-1]) < 1e-12


def test_a_loss_of_ones_own_with_no_bound_on_its_curvature(rng):
    class Poisson(tj.losses.Loss):
        def __call__(self, f, y):
            return jax.numpy.exp(f) - y * f

    counts = rng.poisson(np.exp(y / 2 + 4))
    fit = tj.newton(X, counts, 0.01, 30, loss=Poisson(), intercept=True)
    model = PoissonRegressor(alpha=0.02, solver="newton-cholesky", tol=1e-12).fit(X, counts)
    assert error(fit.coef, model.coef_) < 1e-10


def test_one_step_is_ridge_for_wide_complex_data(rng):
    (A, Y), s = regression(rng, 8, 12, (2,)), np.array([1, 2, 0, 1, 3, 1, 0, 1])
    A = A + 1j * rng.standard_normal(A.shape)
    fit = tj.newton(A, Y, [0.0, 0.3], (1, 9), intercept=True, sample_weight=s)
    for path, lam in zip(fit, [0.0, 0.3], strict=True):
        w, b = direct_ridge(A, Y, lam * s.sum(), s, True)
        assert error(path.coef, np.stack([w, w])) < 1e-12 and error(path.intercept, np.stack([b, b])) < 1e-12


@pytest.mark.parametrize("kernel", [None, tj.kernels.RBF(2.0)], ids=["linear", "kernel"])
def test_softmax_against_scikit_learn(rng, kernel):
    s, lams = rng.integers(0, 3, N), [0.01, 0.0 if kernel is None else 1e-5]
    fit = tj.newton(
        X, classes, lams, 30, loss=tj.losses.Softmax(3), intercept=True, sample_weight=s, kernel=kernel
    )
    A = X if kernel is None else np.linalg.cholesky(rbf_kernel(X, gamma=1 / 8))
    for logits, lam in zip(fit.predict(X), lams, strict=True):
        C = 1 / (2 * lam * s.sum()) if lam else np.inf
        model = LogisticRegression(C=C, solver="newton-cg", tol=1e-13, max_iter=1000).fit(A, classes, s)
        assert error(logits, model.decision_function(A)) < 1e-7


def test_sparse_input():
    fit, expected = (
        tj.newton(scipy.sparse.csr_array(X), labels, 0.01, STEPS, **OPTIONS),
        by_hand(X, 0.01, STEPS),
    )
    assert error(np.c_[fit.coef, fit.intercept], expected) < 1e-11


def test_derivatives_with_a_kernel(rng):
    def run(args):
        scale, lam, s = args
        return tj.newton(
            X, labels, lam, (2, 30), kernel=tj.kernels.RBF(scale), sample_weight=s, **OPTIONS
        ).coef

    check_derivatives(run, (2.0, 0.01, rng.uniform(1, 2, N)))


def test_a_system_beyond_the_precision_is_reported():
    x = np.linspace(0, 1, N)[:, None]
    with pytest.warns(tj.TroubleWarning, match="UNRESOLVED.*Regularize more"):
        tj.newton(x, y, 0.0, 1, kernel=tj.kernels.RBF(0.5))


def test_refusals():
    with pytest.raises(ValueError, match=r"Absolute.*kink"):
        tj.newton(X, y, 0.1, 3, loss=tj.losses.Absolute())
    shapes = jax.ShapeDtypeStruct((10_000, 2), float), jax.ShapeDtypeStruct((10_000,), float)
    options = dict(loss=tj.losses.Softmax(5), kernel=tj.kernels.RBF())
    with pytest.raises(ValueError, match="50,000 × 50,000"):
        jax.eval_shape(lambda X, y: tj.newton(X, y, 0.1, 3, **options), *shapes)
