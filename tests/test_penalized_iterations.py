"""The iterations with a `penalty`, against NumPy's steps and the converged solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg

import tikhojax as tj
from tikhojax.penalties import Diagonal, Difference, Matrix, Penalty, Quadratic, Sum

from .helpers import check_derivatives, direct_ridge, error, regression

N, D = 30, 8
X, Y = regression(np.random.default_rng(0), N, D)
SECOND, P = np.diff(np.eye(D), 2, 0), np.array([0, 0, 1, 2, 3, 0.5, 40, 1.0])
LAMS = np.array([0.0, 0.03, 5.0])


class Scaled(Penalty):
    size: jax.Array

    def __call__(self, w):
        return self.size * jnp.diff(w, 2)


def gradient(X, y, L, lam, w):
    return 2 * (X.conj().T @ (X @ w - y) / len(X) + lam * L.conj().T @ (L @ w))


def default_step(X, L, lam):
    return 1 / (2 * np.linalg.norm(X, 2) ** 2 / len(X) + 2 * lam * np.linalg.norm(L, 2) ** 2)


def nearest(L, z, radius):
    def shrunk(nu):
        return np.linalg.solve(np.eye(len(z)) + nu * L.T @ L, z)

    if radius == 0:
        return z - np.linalg.pinv(L) @ L @ z
    if np.linalg.norm(L @ z) <= radius:
        return z
    return shrunk(
        scipy.optimize.brentq(lambda nu: np.linalg.norm(L @ shrunk(nu)) - radius, 0, 1e8, xtol=1e-15)
    )


@pytest.mark.parametrize(
    ("rows", "penalty", "L"),
    [
        (N, Scaled(jnp.array(3.0)), 3 * SECOND),
        (6, Diagonal(P), np.diag(P**0.5)),
        (N, Matrix(SECOND + 1j * np.eye(D - 2, D)), SECOND + 1j * np.eye(D - 2, D)),
    ],
)
def test_gradient_descent_takes_euclidean_steps(rows, penalty, L):
    A, y = X[:rows], Y[:rows]
    fit = tj.gradient_descent(A, y, LAMS, 20, penalty=penalty)
    for i, lam in enumerate(LAMS):
        w = np.zeros(D)
        for _ in range(20):
            w = w - default_step(A, L, lam) * gradient(A, y, L, lam, w)
        norm = np.linalg.norm(L @ w)
        assert error(fit.coef[i], w) < 1e-12
        assert error(fit.norm[i], norm) < 1e-12
        assert error(fit.objective[i], np.mean(np.abs(A @ w - y) ** 2) + lam * norm**2) < 1e-12


def test_the_default_step_allows_for_a_large_sparse_penalty(rng):
    A, y = regression(rng, 10, 600)
    L = scipy.sparse.csr_array(np.diff(np.eye(600), 1, 0))
    fit = tj.gradient_descent(scipy.sparse.csr_array(A), y, 100.0, 1, penalty=Matrix(L))
    assert error(fit.coef, default_step(A, L.toarray(), 100) * 2 * A.T @ y / 10) < 1e-4


def test_a_step_that_only_the_penalty_makes_too_long_diverges():
    with pytest.warns(tj.TroubleWarning, match="DIVERGED"):
        fit = tj.gradient_descent(X, Y, LAMS, 30, step_size=0.05, penalty=Difference(2))
    assert list(fit.status) == [tj.Status.OK, tj.Status.OK, tj.Status.DIVERGED]


def test_momentum_and_newton_reach_tikhonov(rng):
    labels, weights = rng.integers(3, size=N), rng.integers(3, size=N) * 1.0
    options = {"loss": tj.losses.Softmax(3), "penalty": Difference(1), "intercept": True}
    options |= {"sample_weight": weights, "prior_mean": np.arange(D) ** 2 / 50}
    best = tj.tikhonov(X, labels, 0.1, tol=1e-12, **options)
    for fit in (
        tj.gradient_descent(X, labels, 0.1, 4000, momentum=0.9, **options),
        tj.newton(X, labels, 0.1, 20, **options),
    ):
        assert error(fit.predict(X), best.predict(X)) < 1e-8
        assert error(fit.norm, best.norm) < 1e-8


@pytest.mark.parametrize(("penalty", "L"), [(Difference(2), SECOND), (Diagonal(P), np.diag(P**0.5))])
def test_projected_descent_takes_the_nearest_point_and_reaches_ivanov(penalty, L):
    radii = np.array([0.0, 0.2, 100.0])
    fit = tj.projected_gradient_descent(X, Y, radii, [5, 3000], penalty=penalty)
    for radius, coef in zip(radii, fit.coef[:, 0], strict=True):
        w = np.zeros(D)
        for _ in range(5):
            w = nearest(L, w - default_step(X, L, 0) * gradient(X, Y, L, 0, w), radius)
        assert error(coef, w) < 1e-11
    assert error(fit.coef[:, 1], tj.ivanov(X, Y, radii, penalty=penalty).coef) < 1e-10
    assert error(fit.norm[:2, 1], radii[:2]) < 1e-12


def test_a_projection_too_large_to_factor_is_refused():
    with pytest.raises(ValueError, match=r"100,000 × 100,000.*SVD of L.*`ivanov`"):
        tj.projected_gradient_descent(np.ones((2, 10**5)), Y[:2], 1.0, 5, penalty=Difference())


def test_subgradient_descent_moves_along_the_null_space():
    options = {"loss": tj.losses.Absolute(), "penalty": Difference(2)}
    fit = tj.subgradient_descent(X, Y, 5.0, [10, 100_000], **options)
    w, sigma = np.zeros(D), np.mean(np.abs(Y)) * N / np.linalg.norm(X, 2) ** 2
    for k in range(1, 11):
        slope = X.T @ np.sign(X @ w - Y) / N + 10 * SECOND.T @ SECOND @ w
        w = w - slope / (k**0.5 / sigma + 10 * np.linalg.norm(SECOND, 2) ** 2)
    assert error(fit.coef[0], w) < 1e-12
    assert error(fit.coef[1], tj.tikhonov(X, Y, 5.0, **options).coef) < 1e-2


@pytest.mark.parametrize(
    ("method", "peer"),
    [(tj.conjugate_gradient, scipy.sparse.linalg.lsqr), (tj.minimal_residual, scipy.sparse.linalg.lsmr)],
)
def test_krylov_iterates_are_those_of_the_stacked_problem(method, peer):
    A, y, lams = X[:5], Y[:5], LAMS[1:]  # The run takes more steps than there are rows.
    fit = method(A, y, lams, [3, 30], penalty=Quadratic(SECOND.T @ SECOND))
    for i, lam in enumerate(lams):
        stacked, target = np.vstack([A, (5 * lam) ** 0.5 * SECOND]), np.pad(y, (0, D - 2))
        w = peer(stacked, target, **{"iter_lim" if method is tj.conjugate_gradient else "maxiter": 3})[0]
        assert error(fit.coef[i, 0], w) < 1e-11
        assert error(fit.objective[i, 0], np.sum((stacked @ w - target) ** 2) / 5) < 1e-11
        assert error(fit.coef[i, 1], direct_ridge(A, y, 5 * lam, L=SECOND)[0]) < 1e-11


@pytest.mark.parametrize("kind", ["wide", "sparse", "spectrum", "summary"])
def test_every_kind_of_x_reaches_ridge(kind):
    A, y = (X[:6], Y[:6]) if kind == "wide" else (X, Y)
    L = SECOND + 1j * np.eye(D - 2, D) if kind == "wide" else SECOND
    options = {"penalty": Matrix(L) if kind == "wide" else Difference(2), "intercept": True}
    if kind == "spectrum":
        fit = tj.conjugate_gradient(tj.decompose(A, **options), y, 0.1, 20)
    elif kind == "summary":
        fit = tj.gradient_descent(tj.summarize(A, y, **options), None, 0.1, 2000)
    else:
        fit = tj.newton(scipy.sparse.csr_array(A) if kind == "sparse" else A, y, 0.1, 1, **options)
    w, b = direct_ridge(A, y, 0.1 * len(A), intercept=True, L=L)
    assert error(np.append(fit.coef, fit.intercept), np.append(w, b)) < 1e-10


@pytest.mark.parametrize("method", [tj.newton, tj.conjugate_gradient])
def test_a_large_lam_is_right_or_flagged(method):
    lams, lines = np.array([1e3, 1e4, 1e5, 1e6, 1e7, 1e12, np.inf]), np.vander(np.arange(D), 2)
    with pytest.warns(tj.TroubleWarning, match="UNRESOLVED"):
        fit = method(X.astype("f"), Y.astype("f"), lams, 20, penalty=Difference(2))
    assert fit.coef.dtype == np.float32
    assert fit.status[0] == tj.Status.OK
    limit = lines @ np.linalg.lstsq(X @ lines, Y)[0]
    for lam, coef, status in zip(lams, fit.coef, fit.status, strict=True):
        best = limit if lam > 1e9 else direct_ridge(X, Y, N * lam, L=SECOND)[0]
        assert status == tj.Status.UNRESOLVED or error(coef, best) < 3e-4


def test_infinite_lam_gives_zero_if_no_feature_is_free():
    fit = tj.gradient_descent(X[:6], Y[:6], [0, 1, np.inf], 20, penalty=Diagonal(P + 1))
    assert not fit.coef[2].any()
    assert error(fit.objective[2], np.mean(Y[:6] ** 2)) < 1e-12


def test_derivatives_of_the_step_size_and_the_projection():
    def coef(args):
        L, radius, lam = args
        return tj.projected_gradient_descent(X, Y, radius, 4, lam, penalty=Matrix(L)).coef

    check_derivatives(coef, (SECOND, 0.1, 0.1))


def test_krylov_derivative_in_weights_of_zero():
    def coef(t):
        penalty = Sum([Matrix(SECOND + t), Diagonal(P + t), Difference()], [1, 2, t])
        return tj.conjugate_gradient(X, Y, 0.1, [3, 20], penalty=penalty).coef

    along = jax.jit(lambda t: jax.jvp(coef, (t,), (1.0,)))
    w, slope = along(0.0)
    assert error(slope, (along(1e-8)[0] - w) / 1e-8) < 1e-5


def test_a_feature_that_is_off_takes_no_part():
    p = np.where(np.arange(D) == 2, np.inf, 1.0 + np.arange(D))
    on = p < np.inf
    fit = tj.projected_gradient_descent(X, Y, 0.5, 3, penalty=Diagonal(p), init=np.ones(D))
    assert error(fit.norm**2, p[on] @ np.asarray(fit.coef)[on] ** 2) < 1e-12 and abs(fit.norm - 0.5) < 1e-9
    with pytest.raises(ValueError, match="BAD_PARAMETER"):
        to_sum = lambda w, total: w + (total - w.sum()) / len(w)  # noqa: E731
        tj.projected_gradient_descent(X, Y, 1.0, 3, penalty=Diagonal(p), projection=to_sum)
