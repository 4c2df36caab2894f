"""Held-out errors by partial fractions, against a prediction at every λ."""

import jax
import numpy as np
import pytest

import tikhojax as tj
from tikhojax._dense.factor import ABSENT, ACTIVE, FREE, NULL, Spectral
from tikhojax._selection.scoring import fractions

from .helpers import regression
from .test_cross_validation import brute, contiguous

M = 40
SPECTRA = {
    "graded": np.geomspace(1, 1e-8, M),
    "repeated": np.repeat([1.0, 0.1], M // 2),
    "ever closer": 1 + np.geomspace(1, 1e-12, M),
}
squared_errors = jax.jit(fractions.squared_errors, static_argnums=6)


def errors(rng, mu, kind, lam, dtype, noise=0.1):
    """(ours, whether it is sure, the sum of squared residuals in double precision)."""

    def normal(*shape):
        return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype == "complex128" else 0)

    real, w = np.finfo(dtype).dtype, normal(3, M)
    Z = (normal(30, M) * np.sqrt(mu)).astype(dtype)
    c = (np.where(kind == FREE, 1, mu) * w + noise * np.sqrt(mu) * normal(3, M)).astype(dtype)
    Y, weights = (w @ Z.T + noise * normal(3, 30)).astype(dtype), rng.uniform(size=30).astype(real)
    mu, lam = mu.astype(real), lam.astype(real)
    factors = Spectral(True, np.eye(M, dtype=dtype), mu, kind, 0 * mu[0], 0 * mu[0])
    found, sure = squared_errors(factors, Z, c, Y, weights, lam, 64)
    with np.errstate(divide="ignore", invalid="ignore"):
        gains = np.select([kind == FREE, kind == ABSENT], [1, 0], 1 / (mu + lam.astype(float)[..., None]))
        return np.asarray(found), np.asarray(sure), np.abs(Y - (gains * c) @ Z.T) ** 2 @ weights


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_any_spectrum(rng, spectrum, dtype):
    kind = np.array([ACTIVE] * (M - 3) + [FREE, FREE, ABSENT], np.int8)
    lam = np.append(np.geomspace(1e-3, 1e3, 12), np.inf)[:, None]
    found, sure, exact = errors(rng, SPECTRA[spectrum], kind, lam, dtype)
    assert (
        sure.any() if spectrum == "ever closer" else sure.all()
    )  # Some of its gaps are the worst there are.
    np.testing.assert_allclose(found[sure], exact[sure], np.finfo(dtype).eps ** (2 / 3))


@pytest.mark.parametrize("x, y", [(1e8, 1e-12), (1e-12, 1e-6), (1e12, 1e8)])
def test_units_do_not_matter(rng, x, y):
    Z, c, Y = (rng.standard_normal(shape) for shape in [(30, M), (3, M), (3, 30)])
    c /= 10
    mu, lam, kind = np.geomspace(1, 0.1, M), np.geomspace(1, 1e3, 13)[:, None], np.full(M, ACTIVE, np.int8)
    exact = np.sum((Y - (c / (mu + lam[..., None])) @ Z.T) ** 2, -1)
    mu, *args = map(np.float32, (mu * x**2, Z * x**2, c * y, Y * y, np.ones(30), lam * x**2))  # A kernel's.
    found, sure = squared_errors(
        Spectral(True, np.eye(M, dtype="float32"), mu, kind, 0 * mu[0], 0 * mu[0]), *args, 64
    )
    assert sure.all()
    np.testing.assert_allclose(np.asarray(found, float) / y**2, exact, 3e-5)


def test_a_flat_stretch_does_not_jitter(rng):
    """The error at the least λ is far above that at the largest, and the grid is in no order."""
    lam = rng.permutation(np.append(1e-9, np.geomspace(1e16, 1e24, 12)))[:, None]
    Z, Y = rng.standard_normal((30, M)), rng.standard_normal((3, 30))
    mu, kind = np.geomspace(1, 1e-2, M), np.full(M, ACTIVE, np.int8)
    factors = Spectral(True, np.eye(M), mu, kind, 0 * mu[0], 0 * mu[0])
    found, sure = squared_errors(factors, Z, np.full((3, M), 0.1), Y, np.ones(30), lam, 64)
    flat = np.asarray(found)[lam[:, 0] > 1]
    assert sure.all() and np.all(found[np.argmin(lam)] > 100 * flat)
    np.testing.assert_allclose(flat, flat[:1].repeat(12, 0), 4 * np.finfo(float).eps)
    np.testing.assert_allclose(flat[0], np.sum(Y**2, 1), 1e-11)


def test_it_knows_when_it_has_lost_digits(rng):
    """At the least λ the noise is fitted along tiny modes, and the error dwarfs the one at the best λ."""
    kind, lam = np.full(M, ACTIVE, np.int8), np.geomspace(1e-9, 1, 13)[:, None]
    Z, Y = rng.standard_normal((30, M)).astype("float32"), rng.standard_normal((3, 30)).astype("float32")
    mu, c = SPECTRA["graded"].astype("float32"), np.full((3, M), 1e-4, "float32")
    factors = Spectral(True, np.eye(M, dtype="float32"), mu, kind, 0 * mu[0], 0 * mu[0])
    found, sure = squared_errors(factors, Z, c, Y, np.ones(30, "float32"), lam.astype("float32"), 64)
    wrong = np.abs(found / np.sum((Y - (c / (mu + lam[..., None])) @ Z.T) ** 2, -1) - 1) > 3e-5
    assert wrong.any() and sure.any() and not (wrong & sure).any()

    kind[-1], mu[-1] = NULL, 0  # The solution at λ = 0 has no trace of this mode.
    assert not errors(rng, mu, kind, np.append(0, lam[1:])[:, None], "float32")[1].any()


@pytest.mark.parametrize("d, kernel", [(8, None), (50, None), (3, tj.kernels.RBF(2.0))])
def test_a_search_for_each_target_equals_refits(rng, monkeypatch, d, kernel):
    calls = []
    monkeypatch.setattr(fractions, "pays", lambda *sizes: calls.append(sizes) or True)
    (X, y), s = regression(rng, 33, d, (7,)), rng.uniform(0.5, 2, 33)
    criterion = tj.criteria.KFold(3, metric=tj.metrics.R2())
    best = tj.select(X, y, None, criterion, intercept=True, sample_weight=s, kernel=kernel, per_target=True)
    variance = np.average((y - np.average(y, 0, s)) ** 2, 0, s)
    lams = np.append(best.parameter, best.grid[48::8])
    exact = brute(X, y, lams, contiguous(33, 3), s, kernel=kernel is not None) / variance
    assert calls
    np.testing.assert_allclose(best.score, np.diagonal(exact), 1e-9)
    np.testing.assert_allclose(best.scores[48::8], exact[7:], 1e-8)
