"""Conjugate gradients and minimal residuals, as functions and as filters."""

import functools

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import cg, lsmr, lsqr, minres
from sklearn.cross_decomposition import PLSRegression
from sklearn.metrics.pairwise import rbf_kernel

import tikhojax as tj

from .helpers import direct_kernel_ridge, direct_ridge, error, reference, regression, with_spectrum

N, D = 40, 8
X, y = regression(np.random.default_rng(5), N, D)
K = rbf_kernel(X, gamma=1 / 8)
STEPS, LAMS = np.array([1, 2, 3, 5, 100]), np.array([0.0, 0.1])
PRECOMPUTED = tj.kernels.Precomputed()
both = pytest.mark.parametrize("method", [tj.conjugate_gradient, tj.minimal_residual])


@pytest.mark.parametrize(("method", "peer"), [(tj.conjugate_gradient, lsqr), (tj.minimal_residual, lsmr)])
def test_linear_iterates_against_scipy(method, peer):
    for path, lam in zip(method(X, y, LAMS, STEPS), LAMS, strict=True):
        expected = [peer(X, y, np.sqrt(N * lam), 0, 0, 1e99, k)[0] for k in STEPS]
        w = np.array(expected)
        assert error(path.coef, w) < 1e-11
        assert error(path.objective, np.mean((w @ X.T - y) ** 2, 1) + lam * np.sum(w**2, 1)) < 1e-11


@pytest.mark.parametrize(("method", "peer"), [(tj.conjugate_gradient, cg), (tj.minimal_residual, minres)])
def test_kernel_iterates_against_scipy(method, peer):
    for path, lam in zip(method(K, y, LAMS, STEPS, kernel=PRECOMPUTED), LAMS, strict=True):
        A = K + N * lam * np.eye(N)
        assert error(path.coef[:-1], np.array([peer(A, y, rtol=0, maxiter=k)[0] for k in STEPS[:-1]])) < 1e-11
        assert error(path.coef[-1], np.linalg.solve(A, y)) < 1e-11


@pytest.mark.parametrize("name", ["shaw", "phillips", "deriv2", "foxgood"])
@pytest.mark.parametrize("noise", ["n2", "n3"])
def test_toolbox_iterates(name, noise):
    data = np.load(reference(f"regtools/{name}.npz"))
    A, b, steps = data["A"], data[f"{noise}_b"], np.arange(1, 13)
    fit = tj.conjugate_gradient(A, b, 0.0, steps)
    # These matrices are symmetric, and some are indefinite.
    least = tj.minimal_residual(A, b, 0.0, steps, kernel=PRECOMPUTED)
    for k in range(12):
        assert error(fit.coef[k], data[f"{noise}_cgls_x_mp"][:, k]) < 1.5e-8
        assert error(least.coef[k], data[f"{noise}_minres_x_mp"][:, k]) < 1.5e-8
    if (name, noise) == ("shaw", "n2"):  # Semi-convergence.
        residuals = np.sqrt(64 * np.asarray(fit.objective))
        assert np.all(np.diff(residuals) < 0)
        assert steps[np.argmin(np.linalg.norm(fit.coef - data["x_exact"].ravel(), axis=1))] == 4
        assert steps[np.argmax(residuals <= data["n2_delta"].item())] == 4


def test_filter_is_partial_least_squares():
    fit = jax.jit(functools.partial(tj.spectral, intercept=True))(X, y, tj.filters.ConjugateGradient(STEPS))
    expected = [PLSRegression(min(k, D), scale=False).fit(X, y).predict(X) for k in STEPS]
    assert error(fit.predict(X), np.array(expected)) < 1e-12


@both
def test_steps_past_convergence(method):
    identity = np.eye(N, D)
    assert error(method(identity, y, LAMS, STEPS).coef[0], np.tile(y[:D], (5, 1))) < 1e-15
    assert not np.any(method(identity, 0 * y, LAMS, STEPS).coef)
    assert not np.any(method(0 * X, y, LAMS, STEPS).coef)
    assert error(method(np.eye(N), y, LAMS, STEPS, kernel=PRECOMPUTED).coef[0], np.tile(y, (5, 1))) < 1e-15


@both
@pytest.mark.parametrize("seed", range(10))
def test_the_end_is_the_least_norm_solution_whatever_the_rank_and_units(method, seed):
    rng = np.random.default_rng(seed)
    A = rng.standard_normal((N, 4)) * 10 ** rng.uniform(-2, 2, 4) @ rng.integers(-1, 2, (4, D))
    assert error(method(A, y, LAMS, STEPS).coef[0, -1], direct_ridge(A, y, 0)[0]) < 1e-8
    units = 10 ** rng.uniform(-4, 4, D)
    assert error(method(X * units, y, LAMS, STEPS).coef[0, -1] * units, direct_ridge(X, y, 0)[0]) < 1e-7


@both
def test_conditioning_is_not_squared(rng, method):
    A, w = with_spectrum(rng, N, D, 1e-9), rng.standard_normal(D)
    assert error(method(A, A @ w, LAMS, STEPS).coef[0, -1], w) < 1e-6


def test_a_singular_kernel_that_cannot_fit_y():
    fit = tj.minimal_residual(X @ X.T, y, LAMS, STEPS, kernel=PRECOMPUTED)
    assert error(X.T @ fit.coef[0, -1], direct_ridge(X, y, 0)[0]) < 1e-8
    with pytest.warns(tj.TroubleWarning, match=r"UNRESOLVED at 1 of 10 entries, first \[0, 4\]"):
        fit = tj.conjugate_gradient(X @ X.T, y, LAMS, STEPS, kernel=PRECOMPUTED)
    assert np.array_equal(np.isnan(fit.coef).any(-1), fit.status == tj.Status.UNRESOLVED)


def test_weights_are_repeated_rows(rng):
    s, Y = rng.integers(0, 4, N), np.c_[y, 0 * y + 7, X[:, 0] ** 2]
    fit = tj.minimal_residual(X, Y, 0.01, STEPS, kernel=tj.kernels.RBF(2.0), intercept=True, sample_weight=s)
    alpha, b = direct_kernel_ridge(K, Y, 0.01 * s.sum(), s, True)
    assert error(fit.coef[-1], alpha) < 1e-12 and error(fit.intercept[-1], b) < 1e-12

    copies = np.repeat(np.eye(N), s, 0)
    centred = copies - copies.mean(0)
    alpha = minres(centred @ K @ centred.T, centred @ y, shift=-0.01 * s.sum(), rtol=0, maxiter=3)[0]
    assert error(fit.coef[2, :, 0], copies.T @ alpha) < 1e-12


def test_complex_sparse_input_without_reorthogonalization(rng):
    A = X + 1j * rng.standard_normal(X.shape)
    fit = tj.conjugate_gradient(scipy.sparse.csr_array(A), y, 0.1, 500, reorthogonalize=False, intercept=True)
    w, b = direct_ridge(A, y, 0.1 * N, intercept=True)
    assert error(fit.coef, w) < 1e-13 and error(fit.intercept, b) < 1e-13


def test_derivative_past_convergence_is_that_of_the_solution(rng):
    b = rng.standard_normal(3)
    slope = jax.jit(jax.grad(lambda A, b: tj.conjugate_gradient(A, b, 0.0, 10).coef.sum(), (0, 1)))
    in_X, in_y = slope(np.eye(3), b)
    assert error(in_X, -np.outer(np.ones(3), b)) < 1e-7 and error(in_y, np.ones(3)) < 1e-7
    assert error(slope(np.eye(3), 0 * b)[1], np.ones(3)) < 1e-7


def test_filter_with_a_penalty(rng):
    p, filter = rng.uniform(1, 9, D), tj.filters.MinimalResidual(STEPS)
    fit = tj.spectral(X, y, filter, penalty=tj.penalties.Diagonal(p))
    assert error(fit.coef, tj.minimal_residual(X / p**0.5, y, LAMS, STEPS).coef[0] / p**0.5) < 1e-12
    with pytest.raises(NotImplementedError, match="Krylov filter with a `penalty`"):
        jax.eval_shape(
            jax.grad(lambda X: tj.spectral(X, y, filter, penalty=tj.penalties.Diagonal(p)).norm[0]), X
        )


def test_filter_factors():
    spectrum, filter = tj.decompose(X), tj.filters.ConjugateGradient(STEPS)
    U, sigma, Vt = np.linalg.svd(X, full_matrices=False)
    phi = spectrum.filter_factors(filter, y)
    assert error((phi * (U.T @ y) / sigma) @ Vt, tj.conjugate_gradient(X, y, LAMS, STEPS).coef[0]) < 1e-12
    with pytest.raises(ValueError, match="pass `y`"):
        spectrum.filter_factors(filter)
    with pytest.raises(ValueError, match=r"depends on y.*filter_factors"):
        filter(sigma**2)


def test_a_basis_too_large_is_refused():
    with tj.dense_limit(1e-7), pytest.raises(ValueError, match=r"8 basis vectors.*reorthogonalize=False"):
        tj.conjugate_gradient(X, y, 0.0, 100)


@pytest.mark.parametrize("singular_values", [[1, 1, 1e-4, 1e-4], [1, 1, 1, 1]])
def test_past_convergence_the_derivative_is_right_at_small_ties(rng, singular_values):
    U, V = np.linalg.qr(rng.standard_normal((20, 4)))[0], np.linalg.qr(rng.standard_normal((4, 4)))[0]
    A, b, dA = U * singular_values @ V.T, rng.standard_normal(20), rng.standard_normal((20, 4))
    P = np.linalg.pinv(A)
    _, change = jax.jvp(lambda A: tj.conjugate_gradient(A, b, 0.0, 10).coef, (A,), (dA,))
    assert error(change, P @ (P.T @ dA.T @ (b - A @ P @ b) - dA @ P @ b)) < 1e-6
