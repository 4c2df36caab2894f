"""`decompose`, the filters, and the accuracy of the default route."""

import jax
import mpmath
import numpy as np
import pytest

import tikhojax as tj
from tikhojax import filters

from .helpers import direct_ridge, error, regression, with_spectrum


@pytest.mark.parametrize("d", [4, 20])
def test_what_a_spectrum_offers(rng, d):
    X, y = regression(rng, 9, d)
    U, sigma, Vh = np.linalg.svd(X - X.mean(0), full_matrices=False)
    rank, spectrum = min(8, d), tj.decompose(X, intercept=True)
    mu = sigma[:rank] ** 2 / 9
    assert spectrum.rank == rank and error(spectrum.eigenvalues[:rank], mu) < 1e-12
    assert spectrum.condition_number == pytest.approx(mu[0] / mu[-1])
    assert error(np.abs(spectrum.eigenvectors[:, :rank]), np.abs(Vh[:rank].T)) < 1e-10
    assert error(spectrum.picard(y)[:rank], np.abs(U.T @ y)[:rank]) < 1e-10
    phi = mu / (mu + np.array([[0.0], [0.3]]))
    assert error(spectrum.dof([0, 0.3]), 1 + phi.sum(1)) < 1e-12
    assert error(spectrum.leverage([0, 0.3]), 1 / 9 + phi @ U[:, :rank].T ** 2) < 1e-12
    assert error(spectrum.filter_factors(filters.Tikhonov([0, 0.3]))[:, :rank], phi) < 1e-12
    with pytest.raises(ValueError, match="`intercept` cannot be combined with a Spectrum"):
        tj.ridge(spectrum, y, 0.1, intercept=True)


def nu_method(mu, steps, nu):
    """Brakhage's recurrence, as Hanke gives it."""
    before = now = 0 * mu
    for k in range(1, steps + 1):
        scale = (2 * k + 2 * nu - 1) / ((k + 2 * nu - 1) * (2 * k + 4 * nu - 1))
        momentum = (k - 1) * (2 * k - 3) * scale / (2 * k + 2 * nu - 3)
        before, now = now, now + momentum * (now - before) + 4 * (k + nu - 1) * scale * mu * (1 - now)
    return now


FORMULAS = [
    (filters.IteratedTikhonov(0.2, 3), lambda mu: 1 - (0.2 / (mu + 0.2)) ** 3),
    (filters.DualTikhonov(0.2), lambda mu: mu**2 / (mu**2 + 0.2)),
    (filters.Cutoff(0.05), lambda mu: 1.0 * (mu > 0.05)),
    (filters.Landweber(7), lambda mu: 1 - (1 - mu / mu.max()) ** 7),
    (filters.GradientFlow(3.0), lambda mu: 1 - np.exp(-3 * mu)),
    (filters.Nu(6, 1.5), lambda mu: nu_method(mu / mu.max(), 6, 1.5)),
]


@pytest.mark.parametrize(("filter", "phi"), FORMULAS, ids=[type(f).__name__ for f, _ in FORMULAS])
def test_each_filter_is_its_formula(rng, filter, phi):
    X, y = regression(rng, 9, 4)
    K = np.exp(-np.sum((X[:, None] - X) ** 2, -1) / 2)
    mu, U = np.linalg.eigh(K / 9)
    assert error(filter(mu), phi(mu)) < 1e-12
    assert (
        error(tj.spectral(X, y, filter, kernel=tj.kernels.RBF()).coef, U * (phi(mu) / mu) @ U.T @ y / 9)
        < 1e-11
    )


def exact_ridge(X, y, a):
    with mpmath.workdps(60):
        A, b = mpmath.matrix(X.tolist()), mpmath.matrix(y.tolist())
        return np.array(mpmath.lu_solve(A.T * A + float(a) * mpmath.eye(A.cols), A.T * b), float).ravel()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(40, 8), (8, 14)])
def test_the_accuracy_promise(dtype, shape):
    """Within √eps, or within 25 times the error of a stable solver, whatever the conditioning."""
    eps = np.finfo(dtype).eps
    for seed, smallest in enumerate(np.geomspace(0.3, 1e-9 if dtype == np.float64 else 1e-4, 12)):
        rng = np.random.default_rng(seed)
        X = with_spectrum(rng, *shape, smallest).astype(dtype)
        y, a = (X @ rng.standard_normal(shape[1])).astype(dtype), smallest**2 * 1e-4
        U, sigma, Vh = np.linalg.svd(
            X.astype(float) * (1 + eps * rng.standard_normal(shape)), full_matrices=False
        )
        exact = exact_ridge(X, y, a)
        allowed = max(eps**0.5, 25 * error(Vh.T * (sigma / (sigma**2 + a)) @ U.T @ y, exact))
        assert error(tj.ridge(X, y, a / shape[0]).coef, exact) < allowed
        assert error(tj.ridge(X, y, [a / shape[0], 1]).coef[0], exact) < allowed


@pytest.mark.parametrize("shape", [(50_000, 10), (10, 50_000)])
def test_no_needless_square(shape):
    X, y = jax.ShapeDtypeStruct(shape, float), jax.ShapeDtypeStruct(shape[:1], float)
    text = (
        jax.jit(lambda X, y: tj.select(X, y, np.geomspace(1e-3, 1, 100), intercept=True))
        .lower(X, y)
        .as_text()
    )
    assert "x50000x" in text and "50000x50000" not in text


@pytest.mark.parametrize("options", [{}, {"kernel": tj.kernels.Linear()}], ids=["linear", "kernel"])
def test_the_posterior_standard_deviation(rng, options):
    (X, y), s, new = regression(rng, 9, 4), rng.random(9) + 0.5, rng.standard_normal((3, 4))
    A, B, a = np.hstack([X, np.ones((9, 1))]), np.hstack([new, np.ones((3, 1))]), 0.1 * s.sum()
    spread = np.diag(B @ np.linalg.solve(A.T * s @ A + a * np.diag([1, 1, 1, 1, 0]), B.T))
    w, b = direct_ridge(X, y, a, s, True)
    noise = np.sqrt((s @ (X @ w + b - y) ** 2 + a * w @ w) / 8)
    fit = tj.ridge(X, y, [0.1, 1], intercept=True, sample_weight=s, **options)
    assert error(fit.predict_std(new, 0.3)[0], 0.3 * np.sqrt(spread)) < 1e-10
    assert error(fit.predict_std(new)[0], noise * np.sqrt(spread)) < 1e-10


def test_an_interpolant_is_as_uncertain_as_the_noise_at_its_rows(rng):
    (X, y), s = regression(rng, 9, 4), rng.random(9) + 0.5
    std = tj.ridge(X, y, [0, 1e-20], kernel=tj.kernels.RBF(), sample_weight=s).predict_std(
        [X[0], X[1], X[0] + 1], 0.5
    )
    assert error(std[:, :2], np.tile(0.5 / np.sqrt(s[:2]), (2, 1))) < 1e-10 and std[0, 2] == np.inf


def test_a_penalty_leaves_its_null_space_free(rng):
    second = tj.penalties.Difference(2)
    assert (
        error(tj.ridge(np.eye(3), [0, 1, 0], [1 / 3, 1, 1], penalty=second).coef[0], np.array([2, 3, 2]) / 7)
        < 1e-13
    )
    assert (
        error(
            tj.ridge(np.eye(3), [1, 2, 3], [0, 1e9, np.inf], penalty=second).coef, np.tile([1, 2, 3], (3, 1))
        )
        < 1e-13
    )

    X, y = regression(rng, 9, 12)
    L = np.vstack(
        [np.kron(np.diff(np.eye(3), axis=0), np.eye(4)), np.kron(np.eye(3), np.diff(np.eye(4), axis=0))]
    )
    fit = tj.ridge(X, y, 0.1, penalty=tj.penalties.Difference(1, (3, 4)), prior_mean=np.arange(12))
    w = direct_ridge(X, y - X @ np.arange(12), 0.9, L=L)[0]
    assert error(fit.coef, w + np.arange(12)) < 1e-11 and fit.norm == pytest.approx(np.linalg.norm(L @ w))
