"""`tikhonov` against scikit-learn, SciPy, and the conditions that a minimum must meet."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.special
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import tikhojax as tj
from tikhojax import Status, TroubleWarning
from tikhojax.losses import Absolute, Hinge, Huber, Logistic, Loss, Softmax, SquaredHinge

from .helpers import check_derivatives, error, regression, with_spectrum

# Tests share these shapes, and with them their compiled programs.
N, D = 100, 5
X, y = regression(np.random.default_rng(0), N, D, noise=1.0)
TWO, THREE = (y > np.median(y)).astype(float), np.digitize(y, np.quantile(y, [0.3, 0.7]))
LAMS = np.array([1.0, 1e-2, 1e-5])
quiet = pytest.mark.filterwarnings("ignore::tikhojax.TroubleWarning")


def fit(X, y, lams, loss, **options):
    return tj.tikhonov(X, y, np.asarray(lams, float), loss=loss, intercept=True, **options)


def logistic_regression(X, y, lam):
    return LogisticRegression(C=1 / (2 * len(X) * lam), solver="newton-cholesky", tol=1e-14).fit(X, y)


@pytest.mark.parametrize("scales", [1, np.logspace(-3, 3, D)], ids=["even", "graded"])
def test_logistic_is_scikit_learns(scales):
    path = fit(X * scales, TWO, LAMS, Logistic())
    for ours, lam in zip(path, LAMS, strict=True):
        theirs = logistic_regression(X * scales, TWO, lam)
        np.testing.assert_allclose(ours.coef, theirs.coef_[0], rtol=1e-7)
        assert error(ours.intercept, theirs.intercept_[0]) < 1e-8
    np.testing.assert_array_equal(fit(X * scales, 2 * TWO - 1, LAMS, Logistic()).coef, path.coef)


def test_a_large_logistic_path_keeps_its_digits_through_single_precision(rng):
    X, y = regression(rng, 6000, 50, noise=1.0)
    path = fit(X, y > 1, LAMS, Logistic())
    assert error(path.coef, np.stack([logistic_regression(X, y > 1, lam).coef_[0] for lam in LAMS])) < 1e-9


def test_softmax_is_scikit_learns():
    path = fit(X, THREE, LAMS, Softmax(3))
    assert (path.coef.shape, path.intercept.shape, path.norm.shape) == ((3, D, 3), (3, 3), (3,))
    for ours, lam in zip(path, LAMS, strict=True):
        theirs = logistic_regression(X, THREE, lam)
        assert error(ours.coef, theirs.coef_.T) < 1e-8
        assert error(jax.nn.softmax(ours.predict(X)), theirs.predict_proba(X)) < 1e-8
        assert abs(ours.intercept.sum()) < 1e-12
        assert error(ours.norm, np.linalg.norm(theirs.coef_)) < 1e-8


@pytest.mark.parametrize("kernel", [None, tj.kernels.RBF(2.0)], ids=["linear", "rbf"])
def test_hinge_is_the_support_vector_machine(kernel):
    lams, signs = [0.03, 1e-2, 1e-4], 2 * TWO - 1
    K = X @ X.T if kernel is None else np.asarray(kernel(X, X))
    for ours, lam in zip(fit(X, TWO, lams, Hinge(), kernel=kernel), lams, strict=True):
        theirs = SVC(C=1 / (2 * N * lam), kernel="precomputed", tol=1e-10).fit(K, TWO)
        assert error(ours.predict(X), theirs.decision_function(K)) < 1e-4  # It caches K in float32.
        # Its dual point bounds the minimum from below.
        alpha, rows = theirs.dual_coef_[0], theirs.support_
        dual = 2 * lam * np.abs(alpha).sum() - lam * alpha @ K[np.ix_(rows, rows)] @ alpha
        primal = np.mean(np.maximum(1 - signs * ours.predict(X), 0)) + lam * ours.norm**2
        assert -1e-12 < primal - dual < 1e-8


@quiet
@pytest.mark.parametrize("seed", range(4))
def test_absolute_loss_solves_the_linear_program(seed):
    rng = np.random.default_rng(seed)
    A = rng.integers(0, 3, (N, D)).astype(float) if seed % 2 else X  # Whole numbers make many ties.
    b = np.round(A @ rng.standard_normal(D) + rng.standard_cauchy(N), 6 * (seed % 3)) * 10.0 ** (3 * seed - 4)
    ours = fit(A, b, [0, 0, 0], Absolute())[0]
    assert ours.status <= Status.UNRESOLVED  # With ties there may be many minima.
    unit = np.abs(b).mean()
    dual = scipy.optimize.linprog(b / unit, A_eq=np.c_[A, np.ones(N)].T, b_eq=np.zeros(D + 1), bounds=(-1, 1))
    assert error(np.abs(ours.predict(A) - b).sum(), -dual.fun * unit) < 1e-9


@pytest.mark.parametrize("n, d, smallest", [(30, 20, 1.0), (30, 20, 1e-4)])
def test_nonnegative_least_squares(rng, n, d, smallest):
    A, b = with_spectrum(rng, n, d, smallest), rng.standard_normal(n)
    for ours, lam in zip(tj.tikhonov(A, b, [0, 1e-3], bounds=(0, None)), [0, 1e-3], strict=True):
        theirs = scipy.optimize.nnls(np.r_[A, np.sqrt(n * lam) * np.eye(d)], np.r_[b, np.zeros(d)])[0]
        assert error(ours.coef, theirs) < 1e-9
        np.testing.assert_array_equal(ours.coef == 0, theirs == 0)


def test_bounds_with_every_other_option(rng):
    Y, s = np.c_[y, -y], rng.integers(0, 4, N).astype(float)
    lower, upper, prior = (
        rng.uniform(-0.4, 0, (D, 2)),
        np.array([0.1, np.inf, 0.3, 0.2, 0.1]),
        np.full(D, 0.7),
    )
    options = dict(sample_weight=s, penalty=tj.penalties.Difference(1), prior_mean=prior)
    ours = tj.tikhonov(X, Y, 0.1, bounds=(lower, upper), intercept=True, **options)
    L = np.sqrt(0.1 * s.sum()) * np.diff(np.eye(D), axis=0)
    A = np.r_[np.sqrt(s)[:, None] * np.c_[X, np.ones(N)], np.c_[L, np.zeros(D - 1)]]
    for k in range(2):
        box = np.r_[lower[:, k], -np.inf], np.r_[upper, np.inf]
        theirs = scipy.optimize.lsq_linear(A, np.r_[np.sqrt(s) * Y[:, k], L @ prior], box, method="bvls").x
        assert error(np.r_[ours.coef[:, k], ours.intercept[k]], theirs) < 1e-9
    assert np.all((ours.coef >= lower) & (ours.coef <= upper[:, None]))


def huber_slope(f, y):
    return 2 * np.clip(f - y, -0.3, 0.3)


@pytest.mark.parametrize(
    "d, penalty, omega",
    [
        (D, tj.penalties.Difference(2), np.diff(np.eye(D), 2, axis=0).T @ np.diff(np.eye(D), 2, axis=0)),
        (120, tj.penalties.Diagonal(np.arange(120.0)), np.diag(np.arange(120.0))),
    ],
    ids=["tall", "wide"],
)
def test_the_gradient_vanishes_with_all_options_together(rng, d, penalty, omega):
    (X, Y), s, prior = regression(rng, N, d, (2,)), rng.integers(0, 3, N), rng.standard_normal((d, 2))
    junk = np.where(s[:, None] > 0, X, np.nan)
    path = fit(junk, Y, LAMS[:2], Huber(0.3), sample_weight=s, penalty=penalty, prior_mean=prior)
    for ours, lam in zip(path, LAMS, strict=False):
        forces = s[:, None] / s.sum() * huber_slope(ours.predict(X), Y)
        assert error(X.T @ forces, -2 * lam * omega @ (ours.coef - prior)) < 1e-7
        assert np.abs(forces.sum(0)).max() < 1e-9
        assert error(ours.norm**2, np.sum((ours.coef - prior) * (omega @ (ours.coef - prior)), 0)) < 1e-12


def test_a_logistic_spline(rng):
    x = rng.uniform(0, 6, (N, 1))
    labels = np.sin(x[:, 0]) + 0.3 * rng.logistic(size=N) > 0
    ours = tj.tikhonov(x, labels, 1e-3, loss=Logistic(), kernel=tj.kernels.CubicSpline())
    assert error(ours.coef, (labels - scipy.special.expit(ours.predict(x))) / (2 * N * 1e-3)) < 1e-7
    assert abs(ours.coef.sum()) + abs(ours.coef @ x[:, 0]) < 1e-9


def test_problems_in_several_batches(monkeypatch):
    monkeypatch.setattr("tikhojax._convex.task._HELD", 3 * N)
    labels, lams = np.c_[TWO, 1 - TWO], LAMS[:2]
    both, alone = fit(X, labels, lams, Logistic()), fit(X, TWO, LAMS, Logistic()).coef[:2]
    assert error(both.coef, np.stack([alone, -alone], -1)) < 1e-8


def test_a_sparse_matrix_and_a_spectrum_stand_in_for_x():
    dense = fit(X, TWO, LAMS, Logistic())
    assert error(fit(scipy.sparse.csr_array(X), TWO, LAMS, Logistic()).coef, dense.coef) < 1e-8
    assert (
        error(tj.tikhonov(tj.decompose(X, intercept=True), TWO, LAMS, loss=Logistic()).coef, dense.coef)
        < 1e-8
    )


def test_the_squared_loss_is_ridge_and_a_start_is_no_prior():
    assert error(tj.tikhonov([[1.0]], [2.0], 1.0, init=[4.0]).coef, [1.0]) < 1e-12
    assert error(tj.tikhonov([[1.0]], [2.0], 1.0, prior_mean=[4.0]).coef, [3.0]) < 1e-12
    far = fit(X, TWO, LAMS, Logistic(), init=np.full(D, 1e3))
    assert error(far.coef, fit(X, TWO, LAMS, Logistic()).coef) < 1e-8


@pytest.mark.parametrize("loss, expected", [(Logistic(), np.log(9)), (SquaredHinge(), 0.8), (Hinge(), 1.0)])
def test_the_intercept_is_not_penalized(loss, expected):
    path = fit(X, (np.arange(N) < 90).astype(float), [1e12, 1e30, np.inf], loss)
    np.testing.assert_allclose(path.intercept, expected, rtol=1e-9)
    assert not path[2].coef.any()


def test_huber_on_targets_far_larger_than_delta():
    ours = fit(X, 1e6 * y, 1e-7 * LAMS, Huber(0.5))  # It is then the absolute loss, to 1e-6.
    assert error(ours.coef, fit(X, 1e6 * y, 1e-7 * LAMS, Absolute()).coef) < 1e-5


class Poisson(Loss):
    def __call__(self, f, y):
        return jnp.exp(f) - y * f


def test_a_loss_of_ones_own(rng):
    counts = rng.poisson(1000 * np.exp(X[:, 0]))
    for ours, lam in zip(fit(X, counts, LAMS, Poisson()), LAMS, strict=True):
        forces = (np.exp(ours.predict(X)) - counts) / N
        assert np.abs(np.r_[X.T @ forces + 2 * lam * ours.coef, forces.sum()]).max() < 1e-7


class Pinball(Loss):
    def __call__(self, f, y):
        return jnp.maximum(0.8 * (y - f), 0.2 * (f - y))


def test_a_kink_in_a_loss_of_ones_own_is_reported():
    with pytest.warns(TroubleWarning, match="NOT_CONVERGED"):
        assert np.all(fit(X, y, LAMS, Pinball()).status == Status.NOT_CONVERGED)


def test_float32_keeps_half_the_digits():
    narrow = X.astype(np.float32)
    ours = fit(narrow, TWO.astype(np.float32), LAMS, Hinge())
    assert ours.coef.dtype == np.float32
    assert error(ours.coef, fit(narrow.astype(float), TWO, LAMS, Hinge()).coef) < 1e-4


# Derivatives. The table of transformations covers more.


def test_derivatives_of_a_kernel_machine():
    def predict(args):
        X, scales, lam = args
        return tj.tikhonov(
            X, TWO[:30], lam, loss=Hinge(), kernel=tj.kernels.RBF(scales), intercept=True
        ).predict(X)

    check_derivatives(predict, (X[:30], np.full(D, 2.0), np.float64(0.01)))


def test_the_derivative_in_a_weight_of_zero_and_second_derivatives():
    @jax.jit
    def slopes(s, lam):
        def size(s, lam):
            return fit_softmax(s, lam).norm

        return jax.jvp(lambda lam: jax.value_and_grad(size)(s, lam), (lam,), (1.0,))

    def fit_softmax(s, lam):
        return tj.tikhonov(X, THREE, lam, loss=Softmax(3), intercept=True, sample_weight=s)

    s, h = np.r_[0.0, np.ones(N - 1)], 1e-6
    (size, gradient), (_, mixed) = slopes(s, 0.1)
    assert error(gradient[0], (slopes(s + h * np.eye(N)[0], 0.1)[0][0] - size) / h) < 1e-5
    difference = (slopes(s, 0.1 + h)[0][1] - slopes(s, 0.1 - h)[0][1]) / (2 * h)
    assert error(mixed, difference) < 1e-6 and error(mixed[0], difference[0]) < 1e-5


# Trouble and bad input.


@pytest.mark.parametrize("loss", [Logistic(), Hinge(), SquaredHinge()])
def test_separable_classes_need_a_penalty(loss):
    with pytest.warns(TroubleWarning, match=r"SEPARABLE at 1 of 3 entries, first \[2\].*positive `lam`"):
        path = fit(X, (X[:, 0] > 0.5).astype(float), [1e-3, 1e-9, 0], loss)
    assert np.all((path.predict(X) > 0) == (X[:, 0] > 0.5), 1)[1:].all()


@quiet
def test_classes_that_are_only_partly_separable_or_absent():
    marked = np.c_[X[:, 1:], TWO * (np.arange(N) < 10)]  # This feature is 1 in a few positive rows alone.
    assert fit(marked, TWO, [1e-3, 1e-9, 0], Logistic()).status.tolist() == [0, 0, Status.SEPARABLE]
    assert np.all(fit(X, np.ones(N), LAMS, Logistic()).status == Status.SEPARABLE)
    assert np.all(fit(X, THREE // 2 * 2, LAMS, Softmax(3)).status == Status.SEPARABLE)


def test_an_empty_path():
    assert jax.eval_shape(lambda: fit(X, THREE, [], Softmax(3)).coef).shape == (0, D, 3)


def test_too_few_steps():
    with pytest.warns(TroubleWarning, match="NOT_CONVERGED.*Raise `max_steps`"):
        assert np.isfinite(fit(X, TWO, LAMS, Logistic(), max_steps=2).coef).all()


def test_bad_values():
    with pytest.raises(ValueError, match=r"BAD_LABELS.*\{0, 1\} or \{-1, 1\}"):
        fit(X, TWO + 1, LAMS, Logistic())
    with pytest.raises(ValueError, match="BAD_LABELS"):
        fit(X, THREE + 1, LAMS, Softmax(3))
    with pytest.raises(ValueError, match="BAD_DATA"):
        fit(np.where(X > 2, np.nan, X), TWO, LAMS, Hinge())
    with pytest.raises(ValueError, match=r"BAD_PARAMETER at 2 of 3 entries, first \[1\]"):
        fit(X, TWO, [1, -1, np.nan], Logistic())
    with pytest.raises(ValueError, match="lower bound is above its upper bound"):
        tj.tikhonov(np.ones((30, 20)), np.ones(30), [0, 1e-3], bounds=(1, 0))


@pytest.mark.parametrize(
    "options, kind, message",
    [
        (dict(loss=Logistic), TypeError, "`loss` must be a Loss.*the class Logistic itself"),
        (dict(bounds=0), TypeError, r"`bounds` must be a pair"),
        (dict(bounds=(np.zeros(2), None)), ValueError, r"`bounds`.*\(5,\).*got \(2,\)"),
        (dict(bounds=(0, 1), kernel=tj.kernels.RBF(1.0)), ValueError, "`kernel` and `bounds`"),
        (dict(init=np.zeros(2)), ValueError, r"`init` must have the shape.*got \(2,\)"),
        (dict(max_steps=0), ValueError, "`max_steps` must be at least 1"),
        (dict(tol=[1, 2]), ValueError, "`tol` must be a scalar"),
        (dict(loss=Huber(), prior_mean=1j * X[0]), TypeError, "Complex data work only with the squared loss"),
    ],
)
def test_wrong_arguments(options, kind, message):
    with pytest.raises(kind, match=message):
        tj.tikhonov(X, y, 1.0, **options)
