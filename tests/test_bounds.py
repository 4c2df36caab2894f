"""Choosing λ under bounds, against SciPy's bounded least squares."""

import jax
import numpy as np
import pytest
import scipy.optimize

import tikhojax as tj
from tikhojax.criteria import GCV, LOO, ApproximateLOO, Discrepancy, Evidence, KFold, LCurve

from .helpers import error

N, D, NOISE = 30, 12, 0.05
LAMS, L = np.array([1e-5, 1e-3, 1e-1]), np.diff(np.eye(D), axis=0)
OPTIONS = dict(bounds=(0, 0.8), penalty=tj.penalties.Difference(1))


@pytest.fixture(scope="module")
def decay():
    """A distribution with an empty stretch and a capped peak, seen through overlapping bumps."""
    X = np.exp(-(((np.linspace(0, 1, N)[:, None] - np.linspace(0, 1, D)) / 0.1) ** 2))
    return X, X @ np.clip(np.sin(np.arange(D) / 2), 0, 0.8) + NOISE * np.random.default_rng(
        0
    ).standard_normal(N)


def bounded(X, y, lam):
    A, b = np.vstack([X, np.sqrt(N * lam) * L]), np.append(y, np.zeros(D - 1))
    return scipy.optimize.lsq_linear(A, b, (0, 0.8), "bvls", tol=1e-14).x


def hat(X, y, lam):
    """The residual, and the map from y to the fit while the same bounds hold."""
    w = bounded(X, y, lam)
    inside = (w > 1e-12) & (w < 0.8 - 1e-12)
    A, B = X[:, inside], L[:, inside]
    return y - X @ w, A @ np.linalg.solve(A.T @ A + N * lam * B.T @ B, A.T)


def gcv(X, y, lam):
    r, H = hat(X, y, lam)
    return np.mean(r**2) / (1 - np.trace(H) / N) ** 2


def one_step(X, y, lam):
    r, H = hat(X, y, lam)
    return np.mean((r / (1 - np.diag(H))) ** 2)


def folds(X, y, lam):
    held = np.arange(N) // 10 == np.arange(3)[:, None]
    return np.mean([(y[k] - X[k] @ bounded(X[~k], y[~k], lam)) ** 2 for k in held])


def corner(X, y, lam, h=1e-2):
    w = np.stack([bounded(X, y, lam * np.exp(k * h)) for k in (-1, 0, 1)])
    z = np.log(np.linalg.norm(y - w @ X.T, axis=1)) + 1j * np.log(np.linalg.norm(w @ L.T, axis=1))
    velocity, acceleration = (z[2] - z[0]) / (2 * h), (z[2] - 2 * z[1] + z[0]) / h**2
    return -(velocity.conj() * acceleration).imag / abs(velocity) ** 3


@pytest.mark.parametrize(
    ("criterion", "method", "expected"),
    [
        (GCV(), "auto", gcv),
        (GCV(), "cg", gcv),
        (None, "auto", one_step),
        (KFold(3), "auto", folds),
        (LCurve(), "auto", corner),
    ],
)
def test_scores(criterion, method, expected, decay):
    scores = tj.evaluate(*decay, LAMS, criterion, method=method, **OPTIONS)
    assert np.allclose(
        scores, [expected(*decay, lam) for lam in LAMS], rtol=1e-4 if expected is corner else 1e-6
    )


def test_the_discrepancy_principle_and_its_derivative(decay):
    X, y = decay
    noises = np.array([NOISE, 1e-3, 9.0, -1.0])
    path = lambda noises: tj.morozov(X, y, noises, **OPTIONS)  # noqa: E731
    fit, change = jax.jit(lambda noises: jax.jvp(path, (noises,), (np.ones(4),)))(noises)

    def root(noise):
        gap = lambda x: np.sqrt(np.mean((y - X @ bounded(X, y, np.exp(x))) ** 2)) - noise  # noqa: E731
        return np.exp(scipy.optimize.brentq(gap, -20, 5, xtol=1e-13))

    assert fit.status.tolist() == [0, tj.Status.INFEASIBLE, 0, tj.Status.BAD_PARAMETER]
    assert abs(fit.lam[0] / root(NOISE) - 1) < 1e-6 and fit.lam[1:3].tolist() == [0, np.inf]
    assert (
        error(fit.coef[0], bounded(X, y, root(NOISE))) < 1e-6 and error(fit.coef[1], bounded(X, y, 0)) < 1e-6
    )
    assert abs(change.lam[0] * 2e-7 / (root(NOISE + 1e-7) - root(NOISE - 1e-7)) - 1) < 1e-4

    best = tj.select(X, y, None, Discrepancy(NOISE), **OPTIONS)
    assert abs(best.parameter / fit.lam[0] - 1) < 1e-3 and best.score < 1e-6 and best.fit.coef.min() == 0


def test_refusals(decay):
    for criterion in LOO(), Evidence(), tj.criteria.QuasiOptimality():
        with pytest.raises(ValueError, match="cannot be combined with `bounds`"):
            tj.evaluate(*decay, LAMS, criterion, **OPTIONS)
    with pytest.raises(ValueError, match="Cutoff cannot be combined with `bounds`"):
        tj.evaluate(*decay, tj.filters.Cutoff(LAMS), ApproximateLOO(), **OPTIONS)
