"""Nystrom and random Fourier features: the maps, and fits that go through them in blocks of rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.kernel_approximation import Nystroem

import tikhojax as tj
from tikhojax.features import Nystrom, RandomFourier, choose_centers
from tikhojax.kernels import RBF, Exponential, Linear, Matern

from .helpers import check_derivatives, direct_kernel_ridge, direct_ridge, error

KEY = jax.random.key(0)
N, M = 2501, 12  # Enough rows to be streamed, in blocks that do not divide them.
LAMS = np.array([1e-6, 1e-3, 1.0])

_rng = np.random.default_rng(0)
X = _rng.standard_normal((N, 2))
y = np.sin(X[:, 0]) * X[:, 1] + 3 + 0.3 * _rng.standard_normal(N)
s = _rng.integers(0, 3, N).astype(float)
CENTERS = X[:M]


def path(features, X=X, y=y, lam=LAMS, **options):
    return tj.ridge(X, y, lam, features=features, intercept=True, sample_weight=s, **options)


def direct(features, lams=LAMS, y=y, **options):
    Phi = np.asarray(features(X))
    fits = [direct_ridge(Phi, y, lam * s.sum(), s, intercept=True, **options) for lam in lams]
    return Phi, *map(np.array, zip(*fits, strict=True))


def test_nystrom_is_scikit_learns():
    theirs = Nystroem(gamma=0.5, n_components=M, random_state=0).fit(X)
    assert error(Nystrom(RBF(1.0), theirs.components_)(X), theirs.transform(X)) < 1e-10


def test_every_row_as_a_centre_is_kernel_ridge():
    K = np.asarray(RBF(1.0)(CENTERS, CENTERS))
    alpha, b = direct_kernel_ridge(K, y[:M], M * 1e-3, intercept=True)
    fit = tj.ridge(CENTERS, y[:M], 1e-3, features=Nystrom(RBF(1.0), CENTERS), intercept=True)
    assert error(fit.predict(X), RBF(1.0)(X, CENTERS) @ alpha + b) < 1e-9
    assert error(fit.norm**2, alpha @ K @ alpha) < 1e-9


@pytest.mark.parametrize(
    "kernel",
    [RBF([0.7, 2.0]), Exponential(2.0), Matern(1.0, 2.5), 3 * RBF(0.5) * (Matern(2.0) + 0.5 * RBF(3.0))],
    ids=["rbf", "exponential", "matern", "combination"],
)
def test_fourier_features_average_to_the_kernel(kernel):
    Phi, K = np.asarray(RandomFourier(kernel, 2, 40_001, KEY)(CENTERS)), kernel(CENTERS, CENTERS)
    assert np.max(np.abs(Phi @ Phi.T - K)) < 0.025 * K[0, 0]


# From well-conditioned centres to nearly dependent ones: the plain, the refined and the stable route.
@pytest.mark.parametrize("lengthscale", [0.5, 1.5, 2.5, 4.0, 8.0])
def test_streamed_path_keeps_the_accuracy_promise(lengthscale):
    features = Nystrom(RBF(lengthscale), CENTERS)
    (Phi, w, b), fit = direct(features), path(features)
    # No solver does better than the rounding errors in the features allow.
    slack = np.finfo(float).eps * np.linalg.cond(features.kernel(CENTERS, CENTERS))
    assert max(map(error, fit.coef, w)) < 1.5e-8 + slack
    assert error(fit.predict(X), w @ Phi.T + b[:, None]) < 1e-9


def test_many_centres_keep_it_too():
    A = np.c_[X, X[::-1], np.roll(X, 7, 0)]
    for scale in [1.0, 3.0, 9.0]:
        features = Nystrom(RBF(scale), A[:130])
        w = [direct_ridge(np.asarray(features(A)), y, lam * N, intercept=True)[0] for lam in LAMS]
        assert max(map(error, tj.ridge(A, y, LAMS, features=features, intercept=True).coef, w)) < 1.5e-8


@pytest.mark.parametrize("method", ["cholesky", "gram", "svd"])
def test_forced_methods(method):
    features = Nystrom(RBF(4.0), CENTERS)
    assert error(path(features, lam=1e-3, method=method).coef, direct(features, [1e-3])[1][0]) < 1e-8


def test_streamed_fourier_features_with_a_penalty_a_prior_and_several_targets():
    features, Y, prior = RandomFourier(RBF(1.0), 2, M, KEY), np.c_[y, X[:, 0]], np.linspace(0, 1, M)
    fit = path(features, y=Y, penalty=tj.penalties.Difference(1), prior_mean=prior)
    beyond = Y - (features(X) @ prior)[:, None]
    _, w, b = direct(features, y=np.asarray(beyond), L=np.diff(np.eye(M), axis=0))
    assert error(fit.coef, w + prior[:, None]) < 1e-9 and error(fit.intercept, b) < 1e-9


def test_repeated_centres_change_nothing_even_with_no_penalty():
    lams, repeated = np.array([0, 1e-3, np.inf]), np.vstack([CENTERS[:8], CENTERS[:4]])
    Phi, w, b = direct(Nystrom(RBF(1.5), CENTERS[:8]), lams[:2])
    expected = np.vstack([w @ Phi.T + b[:, None], np.full(N, s @ y / s.sum())])
    assert error(path(Nystrom(RBF(1.5), repeated), lam=lams).predict(X), expected) < 1e-9


def test_float32_predictions():
    Phi, w, b = direct(Nystrom(RBF(1.0), CENTERS))
    fit = path(Nystrom(RBF(1.0), CENTERS), X.astype(np.float32), y.astype(np.float32))
    assert fit.coef.dtype == np.float32 and error(fit.coef, w) < 3e-4
    assert error(fit.predict(X), w @ Phi.T + b[:, None]) < 1e-5


def test_complex_data():
    Z = X + 1j * X[::-1] ** 2
    features = Nystrom(tj.kernels.Polynomial(2), Z[:4])
    w, b = direct_ridge(np.asarray(features(Z)), y * 1j + X[:, 0], N * 0.1, intercept=True)
    for method in ["auto", "svd"]:
        fit = tj.ridge(Z, y * 1j + X[:, 0], 0.1, features=features, intercept=True, method=method)
        assert error(fit.coef, w) < 1e-9 and error(fit.intercept, b) < 1e-9


def test_a_spectrum_serves_any_targets():
    features = Nystrom(RBF(2.5), CENTERS)
    spectrum = tj.decompose(X, features=features, intercept=True, sample_weight=s)
    Phi, w, _ = direct(features)
    assert error(tj.ridge(spectrum, y, LAMS).coef, w) < 1e-9
    A = np.sqrt(s / s.sum())[:, None] * (Phi - s @ Phi / s.sum())
    leverage = s / s.sum() + np.sum(A * np.linalg.solve(A.T @ A + 1e-3 * np.eye(M), A.T).T, 1)
    assert error(spectrum.leverage(1e-3), leverage) < 1e-9


def test_junk_at_weight_zero_is_ignored_and_bad_values_are_named():
    features, junk = Nystrom(RBF(1.5), CENTERS), np.where(s[:, None] == 0, np.nan, X)
    assert error(path(features, junk).coef, path(features).coef) < 1e-9
    with pytest.raises(ValueError, match="BAD_DATA"):
        path(features, junk[::-1])
    with pytest.raises(ValueError, match="BAD_DATA"):
        path(Nystrom(RBF(1.5), CENTERS * np.r_[np.nan, 1]))
    with pytest.raises(ValueError, match="BAD_PARAMETER"):
        path(Nystrom(RBF(-1.0), CENTERS))


def test_derivatives_of_a_streamed_fit():
    def fitted(args):
        X, y, scales, centers, lam, weights = args
        features = Nystrom(RBF(scales), centers)
        fit = tj.ridge(X, y, lam, features=features, intercept=True, sample_weight=weights)
        return jnp.concatenate([fit.coef, fit.predict(X[:3]), fit.predict_std(X[:3])])

    check_derivatives(fitted, (X, y, np.array([1.0, 2.0]), CENTERS, 1e-3, s + 1))


@pytest.mark.parametrize(
    ("kernel", "centers"), [(RBF(0.01), 0.01 * X[:4] + np.eye(4, 2)), (RBF(1.0), X[:4]), (Linear(), X[:4])]
)
def test_second_derivatives_in_the_centres_at_ties_and_at_low_rank(kernel, centers):
    size = lambda centers: jnp.sum(jnp.sin(Nystrom(kernel, centers)(0.01 * X[:5] + np.eye(5, 2))))  # noqa: E731
    check_derivatives(jax.grad(size), centers, step=1e-7, tol=1e-5)


def test_streamed_leave_one_out_equals_refitting():
    features, rows = Nystrom(RBF(1.5), CENTERS), np.flatnonzero(s)
    Phi = np.c_[features(X), np.ones(N)]
    G, b = (Phi.T * s) @ Phi, Phi.T @ (s * y)
    without = G - s[rows, None, None] * Phi[rows, :, None] * Phi[rows, None], b - (s * y * Phi.T).T[rows]
    expected = []
    for lam in LAMS:
        w = np.linalg.solve(without[0] + lam * s.sum() * np.diag([1] * M + [0]), without[1][..., None])
        expected.append(s[rows] @ (y[rows] - np.sum(Phi[rows] * w[..., 0], 1)) ** 2 / s.sum())
    scores = tj.evaluate(X, y, LAMS, features=features, intercept=True, sample_weight=s)
    assert error(scores, expected) < 1e-10


@pytest.mark.parametrize(
    "call",
    [
        lambda X, new, **options: tj.select(X, np.c_[y, X[:, 0] * 0 + s], per_target=True, **options).score,
        lambda X, new, **options: tj.evaluate(
            X, y, LAMS, tj.criteria.Holdout(new, y[:50], s[:50]), **options
        ),
        lambda X, new, **options: tj.evaluate(X, y, LAMS, tj.criteria.Evidence(), **options),
        lambda X, new, **options: tj.evaluate(
            X, y, tj.filters.Truncated([3, 9]), tj.criteria.GCV(), **options
        ),
        lambda X, new, **options: tj.morozov(X, y, 0.6, **options).predict(new),
    ],
    ids=["search", "holdout", "evidence", "gcv", "morozov"],
)
def test_streaming_changes_no_answer(call):
    features, options = Nystrom(RBF(2.5), CENTERS), dict(intercept=True, sample_weight=s)
    held = call(features(X), features(X[:50]), **options)
    assert error(call(X, X[:50], features=features, **options), held) < 1e-9


def test_derivatives_of_streamed_leave_one_out():
    def score(args):
        return tj.evaluate(X, y, args[2], features=Nystrom(RBF(args[0]), args[1]), intercept=True)

    check_derivatives(score, (1.0, CENTERS, 1e-3))


def test_a_solver_that_needs_all_the_features_is_refused_when_they_are_too_many():
    features, shapes = Nystrom(RBF(), np.zeros((1000, 2))), [(10**6, 2), (10**6,)]
    descend = lambda X, y: tj.gradient_descent(X, y, 0.1, 5, features=features)  # noqa: E731
    classify = lambda X, y: tj.tikhonov(X, y, 0.1, features=features, loss=tj.losses.Logistic())  # noqa: E731
    for solve in descend, classify:
        with pytest.raises(ValueError, match=r"1,000,000 × 1,000 matrix of features, 8 GB.*summarize"):
            jax.eval_shape(solve, *[jax.ShapeDtypeStruct(shape, float) for shape in shapes])


def test_the_feature_matrix_is_never_held():
    n, m = 10**6, 300

    def loss(scale, centers, X, y):
        best = tj.select(
            X, y, LAMS, features=Nystrom(RBF(scale), centers), intercept=True, sample_weight=y**2
        )
        return best.score + jnp.sum(best.fit.predict(X) ** 2)

    shapes = [jax.ShapeDtypeStruct(shape, float) for shape in [(), (m, 2), (n, 2), (n,)]]
    program = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*shapes).compile()
    assert f"{n},{m}]" not in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 8 * n * m / 4


def test_centres_are_distinct_rows_of_positive_weight():
    for kernel in [None, Linear()]:  # A linear kernel is exhausted after two pivots.
        centers = np.asarray(choose_centers(X[:40], 20, KEY, kernel=kernel, sample_weight=s[:40]))
        assert len({*map(tuple, centers)} & {*map(tuple, X[:40][s[:40] > 0])}) == 20


def test_pivoting_beats_uniform_draws_on_uneven_clusters(rng):
    points = np.repeat(10 * np.arange(8.0), [993] + [1] * 7)[:, None] + 0.01 * rng.standard_normal((1000, 1))

    def unexplained(kernel, key):
        return 1000 - jnp.sum(Nystrom(RBF(1.0), choose_centers(points, 10, key, kernel=kernel))(points) ** 2)

    draws = lambda kernel: jax.vmap(functools.partial(unexplained, kernel))(jax.random.split(KEY, 20))  # noqa: E731
    assert np.max(draws(RBF(1.0))) < 0.1 and np.median(draws(None)) > 6


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: Nystrom(RBF(), 100), ValueError, r"`centers` must be points.*choose_centers"),
        (lambda: Nystrom(RBF, CENTERS), TypeError, "the class RBF itself"),
        (lambda: Nystrom(tj.kernels.CubicSpline(), CENTERS), TypeError, "positive semidefinite"),
        (lambda: path(Nystrom(RBF(), CENTERS[:, :1])), ValueError, r"1 columns, got shape \(2501, 2\)"),
        (lambda: RandomFourier(Linear(), 2, 4, KEY), TypeError, "got Linear. Nystrom takes any"),
        (lambda: RandomFourier(RBF(), 2, 4, 0), TypeError, "`key` must be one JAX random key"),
        (lambda: RandomFourier(RBF([1.0, 2.0]), 3, 4, KEY), ValueError, "each of the 3 inputs"),
        (lambda: choose_centers(CENTERS, 13, KEY), ValueError, "at most the 12 rows"),
    ],
)
def test_messages(call, kind, text):
    with pytest.raises(kind, match=text):
        call()


def test_features_that_cannot_be_held_are_refused():
    X, y = jax.ShapeDtypeStruct((2_000_000, 30), float), jax.ShapeDtypeStruct((2_000_000,), float)
    cubic = tj.features.Polynomial(3)
    with pytest.raises(ValueError, match=r"2,000,000 × 5,45\d matrix of features.*summarize"):
        jax.eval_shape(lambda X, y: tj.ridge(X, y, 0.1, features=cubic), X, y)
    assert jax.eval_shape(lambda X, y: tj.summarize(X, y, features=cubic), X, y).count.shape == ()
    many = tj.features.Nystrom(tj.kernels.RBF(), np.zeros((40_000, 3)))
    with pytest.raises(ValueError, match=r"40,000 × 40,000.*fewer centres"):
        tj.ridge(np.zeros((10, 3)), np.zeros(10), 0.1, features=many)
