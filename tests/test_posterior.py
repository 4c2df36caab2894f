"""The whole posterior of a fit, against closed forms, scikit-learn and simulation."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tikhojax as tj

from .helpers import check_derivatives, error, finite_difference, regression

RBF, KEY, LAMS = tj.kernels.RBF(1.5), jax.random.key(0), np.array([0.03, 0.2])


def rbf(A, B):
    return np.exp(-np.sum((A[:, None] - B) ** 2, -1) / 4.5)


def cubic(A, B):
    return np.abs(A - B.T) ** 3 / 12


def by_weights(X, y, s, lam, new, L):
    """(covariance at a noise of 1, noise, dof) of a linear model with an intercept."""
    A, B, L = np.c_[X, np.ones(len(X))], np.c_[new, np.ones(len(new))], np.c_[L, np.zeros(len(L))]
    H = np.linalg.inv(A.conj().T * s @ A + lam * s.sum() * L.T @ L)
    w = H @ A.conj().T * s @ y
    least = s @ np.abs(A @ w - y) ** 2 + lam * s.sum() * np.sum(np.abs(L @ w) ** 2, 0)
    spare = np.sum(s > 0) - (A.shape[1] - np.linalg.matrix_rank(L))
    return B @ H @ B.conj().T, np.sqrt(least / spare), np.trace(H @ A.conj().T * s @ A).real


def by_kriging(X, y, s, lam, new, kernel, free=1):
    """The same for a kernel, with so many of the constant and the line unpenalized."""
    X, y, s, a = X[s > 0], y[s > 0], s[s > 0], lam * s.sum()
    N, M, n = *(np.c_[np.ones(len(Z)), Z[:, 0]][:, :free] for Z in (X, new)), len(X)
    T = np.linalg.inv(np.block([[kernel(X, X) + np.diag(a / s), N], [N.T, np.zeros((free, free))]]))
    k, least = np.c_[kernel(new, X), M], a * np.sum(y * (T[:n, :n] @ y), 0)
    return (kernel(new, new) - k @ T @ k.T) / a, np.sqrt(least / (n - free)), n - a * np.diag(T)[:n] @ (1 / s)


def problem(rng, n, d, targets=()):
    s = rng.random(n) + 0.5
    s[1] = 0
    X, y = regression(rng, n, d, targets)
    return X, y, s, np.r_[2 * rng.standard_normal((3, d)), X[:1]]


def linear(L):
    return lambda *args: by_weights(*args, L)


def kernel(*how):
    return lambda *args: by_kriging(*args, *how)


MODELS = {
    "tall": (12, 4, 0.1, {}, linear(np.eye(4))),
    "penalty": (12, 4, LAMS, {"penalty": tj.penalties.Difference(1)}, linear(np.diff(np.eye(4), 1, 0))),
    "wide": (6, 9, 0.1, {}, linear(np.eye(9))),
    "kernel path": (12, 4, LAMS, {"kernel": RBF}, kernel(rbf)),
    "kept factor": (260, 4, 1e-3, {"kernel": RBF}, kernel(rbf)),
    "spline": (12, 1, 0.1, {"kernel": tj.kernels.CubicSpline()}, kernel(cubic, 2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_closed_forms(name, rng):
    n, d, lam, options, exact = MODELS[name]
    X, Y, s, new = problem(rng, n, d, (2,))
    fit = tj.ridge(X, Y, lam, intercept=True, sample_weight=s, **options)
    read = lambda fit: (fit.predict_cov(new), fit.noise, fit.dof, fit.predict_std(new, 0.3, observation=True))  # noqa: E731
    found = jax.jit(read)(fit)
    for i in np.ndindex(np.shape(lam)):
        unit, noise, dof = exact(X, Y, s, np.asarray(lam)[i], new)
        wanted = unit[..., None] * noise**2, noise, dof, np.outer(np.sqrt(np.diag(unit) + 1), [0.3, 0.3])
        assert all(error(a[i], b) < 1e-9 for a, b in zip(found, wanted, strict=True))


def test_scikit_learns_gaussian_process_and_a_precomputed_kernel(rng):
    processes = pytest.importorskip("sklearn.gaussian_process")
    X, y, _, new = problem(rng, 12, 4)
    theirs = processes.GaussianProcessRegressor(processes.kernels.RBF(1.5), alpha=0.09, optimizer=None)
    mean, covariance = theirs.fit(X, y).predict(new, return_cov=True)
    fit = tj.ridge(rbf(X, X), y, 0.09 / 12, kernel=tj.kernels.Precomputed())
    across, own = rbf(new, X), rbf(new, new)
    assert error(fit.predict(across), mean) < 1e-12
    assert error(fit.predict_cov(across, 0.3, prior=own), covariance) < 1e-12
    assert error(fit.predict_std(across, 0.3, prior=np.ones(4)), np.diag(covariance) ** 0.5) < 1e-12
    assert np.isnan(fit.predict_std(across, 0.3, prior=np.array([1, 1, np.nan, 0.1]))[2:]).all()
    for wrong, message in (None, "as `prior`"), (np.ones(4), r"`prior` must have shape \(4, 4\)"):
        with pytest.raises(ValueError, match=message):
            fit.sample(KEY, across, prior=wrong)


def test_draws_have_the_posteriors_moments_where_rows_repeat(rng):
    X, Y, s, new = problem(rng, 12, 4, (2,))
    new[1] = new[0]
    fit = tj.ridge(X, Y, LAMS, intercept=True, sample_weight=s, kernel=RBF)
    draws = np.asarray(fit.sample(KEY, new.reshape(2, 2, 4), (200, 200)))
    assert draws.shape == (200, 200, 2, 2, 2, 2)
    assert error(draws[..., 0, 0, :], draws[..., 0, 1, :]) < 1e-7
    offsets = (draws.reshape(-1, 2, 4, 2) - fit.predict(new)).transpose(0, 1, 3, 2).reshape(-1, 16)
    wanted = np.zeros((2, 2, 4, 2, 2, 4))
    for i, j in np.ndindex(2, 2):
        unit, noise, _ = by_kriging(X, Y, s, LAMS[i], new, rbf)
        wanted[i, j, :, i, j] = unit * noise[j] ** 2
    scale = np.diag(wanted := wanted.reshape(16, 16)) ** 0.5
    assert np.max(np.abs(offsets.T @ offsets / len(offsets) - wanted) / np.outer(scale, scale)) < 0.03


def test_intervals_cover_what_the_prior_draws(rng):
    """Each of 4,000 targets is a function from the prior, with noise. The level is estimated from 40 rows."""
    X = rng.standard_normal((41, 2))
    f = 3 + 2 * rng.multivariate_normal(np.zeros(41), rbf(X, X), 4000).T
    y = f + 0.5 * rng.standard_normal(f.shape)
    fit = tj.ridge(X[:40], y[:40], 0.25 / 4 / 40, kernel=RBF, intercept=True)
    assert abs(np.mean(fit.noise**2) - 0.25) < 0.005
    for truth, observation in (f[40], False), (y[40], True):
        inside = np.abs(truth - fit.predict(X[40])) < 1.685 * fit.predict_std(X[40], observation=observation)
        assert abs(inside.mean() - 0.9) < 0.015  # Student's quantile, at 39 degrees of freedom.


def test_one_point_under_vmap_and_grad(rng):
    X, y, s, new = problem(rng, 260, 4)
    fit = tj.ridge(X, y, 1e-3, intercept=True, sample_weight=s, kernel=RBF)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda x: fit.predict_std(x, 1.0))))(new)
    exact = lambda new: np.diag(by_kriging(X, y, s, 1e-3, new, rbf)[0]) ** 0.5  # noqa: E731
    differences = np.stack([(exact(new + h) - exact(new - h)) / 2e-4 for h in 1e-4 * np.eye(4)], 1)
    assert error(values, exact(new)) < 1e-10 and error(slopes, differences) < 1e-6
    assert fit.predict(new[0]).shape == () and fit.predict(np.zeros((2, 0, 3, 4))).shape == (2, 0, 3)


def test_derivatives_pass_through_a_kept_factor(rng):
    X, y, _, new = problem(rng, 260, 4)

    def std(args):
        X, lam, scale = args
        return tj.ridge(X, y, lam, kernel=tj.kernels.RBF(scale)).predict_std(new)

    check_derivatives(std, (X, 1e-3, 1.5))


def test_a_kernel_that_float32_barely_resolves_has_a_derivative():
    x = np.linspace(0, 1, 12)[:, None]

    def first(scale, x):
        return tj.ridge(x, x[:, 0] ** 2, 2e-5, kernel=tj.kernels.RBF(scale)).predict(x[0] - 1)

    def exact(scale):
        K = rbf(np.r_[x, [[-1]]] * 1.5 / scale, x * 1.5 / scale)
        return K[-1] @ np.linalg.solve(K[:-1] + 24e-5 * np.eye(12), x[:, 0] ** 2)

    assert error(jax.jit(jax.grad(first))(0.7, np.float32(x)), finite_difference(exact, 0.7, 1.0)) < 0.01


def test_a_kept_factor_is_not_pickled_or_copied_by_vmap(rng):
    X, y, s, new = problem(rng, 260, 4)
    solve = lambda y: tj.ridge(X, y, 1e-3, intercept=True, sample_weight=s, kernel=RBF)  # noqa: E731
    size = lambda tree: sum(x.size for x in jax.tree.leaves(tree))  # noqa: E731
    fit = solve(y)
    again = pickle.loads(stored := pickle.dumps(fit))
    assert len(stored) < 260**2 < size(fit) and jax.tree.structure(again) == jax.tree.structure(fit)
    assert error(again.predict_std(new), fit.predict_std(new)) < 1e-10
    assert size(jax.eval_shape(jax.vmap(solve), np.stack([y, y]))) < 260**2
    with tj.dense_limit(0.005):
        assert size(jax.eval_shape(lambda y: solve(y), y)) < 260**2
    kept = fit._model.posterior.kept.factor.basis
    doubled = jax.tree.map(lambda x: 2 * x if x is kept else x, fit)  # The answer comes of that factor.
    assert error(doubled.predict_std(new), fit.predict_std(new)) > 0.1


def test_degrees_of_freedom_of_filters_and_bounds(rng):
    X, y, s, new = problem(rng, 12, 4)
    assert error(tj.spectral(X, y, tj.filters.Truncated([1, 3]), intercept=True).dof, [2.0, 4.0]) < 1e-12
    path = tj.ivanov(X, y, [0.0, 0.3], intercept=True, sample_weight=s, kernel=RBF)
    _, noise, dof = by_kriging(X, y, s, float(path.lam[1]), new, rbf)
    spread = np.sqrt(s @ (y - s @ y / s.sum()) ** 2 / 10)
    assert error(path.dof, [1, dof]) < 1e-9 and error(path.noise, [spread, noise]) < 1e-9


def test_split_predictions(rng):
    X, Y, _, new = problem(rng, 12, 4, (2,))
    path = tj.ridge(X, Y, LAMS, penalty=tj.penalties.Groups([2, 0, 2, 0], [1.0, 2.0, 3.0]), intercept=True)
    parts = [
        new[:, columns] @ path.coef[:, columns] for columns in (slice(1, 4, 2), slice(0), slice(0, 4, 2))
    ]
    assert error(path.predict(new, split=True), np.stack(parts, 1)) < 1e-13

    X, new = X[:, :1], new[:, :1]
    fit = tj.ridge(X, Y, 0.1, kernel=2.0 * (RBF + tj.kernels.CubicSpline()) + (lambda A, B: A**2 @ B.T**2))
    parts = fit.predict(new, split=True)
    assert error(parts[0], 2 * rbf(new, X) @ fit.coef) < 1e-13 and len(parts) == 3
    assert error(parts.sum(0) + fit.intercept, fit.predict(new)) < 1e-13


def test_what_a_fit_cannot_tell(rng):
    X, y, _, new = problem(rng, 12, 4)
    fit, iterate = tj.ridge(X, y, 0.1), tj.gradient_descent(X, y > 1, 0.1, 2, loss=tj.losses.Logistic())
    assert iterate.noise == 1
    for ask, message in [
        (lambda: iterate.dof, "`dof` needs a Fit from `spectral`"),
        (lambda: iterate.sample(KEY, new), "`sample` needs a Fit from `ridge`"),
        (lambda: fit.predict(new, split=True), "Groups"),
        (lambda: fit.predict(new[:, 0][:3]), "must have 4 columns"),
        (lambda: fit.predict_std(new, prior=jnp.ones(4)), "`prior` is for"),
        (lambda: fit.predict_cov(new, [1.0, 2.0]), "`noise` must be a scalar"),
        (lambda: fit.sample(KEY, new, noise=-1.0), "BAD_PARAMETER"),
    ]:
        with pytest.raises(ValueError, match=message):
            ask()


def test_a_prior_that_is_not_the_kernels_gives_nan(rng):
    X, new, kernel = rng.standard_normal((12, 1)), np.array([[0.0], [0.3], [0.6]]), tj.kernels.RBF()
    fit, rows = tj.ridge(kernel(X, X), np.sin(X[:, 0]), 1e-3, kernel=tj.kernels.Precomputed()), kernel(new, X)
    assert np.isnan(fit.sample(jax.random.key(0), rows, prior=np.eye(3))).all()
    assert (
        error(fit.predict_std(rows, prior=1.0) ** 2, np.diag(fit.predict_cov(rows, prior=kernel(new, new))))
        < 1e-9
    )
