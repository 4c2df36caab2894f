"""The test problems, against the toolbox's matrices and against their own integrals."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.ndimage
import scipy.special

from tikhojax import datasets

from .helpers import check_derivatives, error, reference

KEY = jax.random.key(0)


@pytest.mark.parametrize("name", ["shaw", "phillips", "deriv2", "foxgood"])
def test_equal_to_the_toolbox(name):
    known = np.load(reference(f"regtools/{name}.npz"))
    for ours, theirs in zip(getattr(datasets, name)(64), ("A", "b_exact", "x_exact"), strict=True):
        assert error(ours, known[theirs]) < 1e-13


def test_phillips_at_a_size_that_cuts_its_support():
    def phi(t):
        return (1 + np.cos(np.pi * t / 3)) * (abs(t) < 3)

    h = 12 / 7

    def entry(k):
        return scipy.integrate.quad(
            lambda u: (1 - abs(u) / h) * phi(k * h + u), -h, h, points=[0, 3 - k * h]
        )[0]

    assert error(datasets.phillips(7).A[0], [entry(k) for k in range(7)]) < 1e-9


def test_baart_has_the_known_right_hand_side():
    edges = np.linspace(0, np.pi / 2, 65)
    exact = np.diff(2 * scipy.special.shichi(edges)[0]) / np.sqrt(edges[1])  # b(s) = 2 sinh(s)/s
    assert error(datasets.baart(64).b, exact) < 2e-4


def test_gravity_is_its_integral():
    def pull(s):
        def integrand(t):
            return 0.3 / (0.09 + (s - t) ** 2) ** 1.5 * (np.sin(np.pi * t) + np.sin(2 * np.pi * t) / 2)

        return scipy.integrate.quad(integrand, 0, 1)[0]

    assert error(datasets.gravity(64, depth=0.3).b, [pull(s) for s in (np.arange(64) + 0.5) / 64]) < 3e-4


def test_heat_answers_a_step_with_the_error_function():
    A, _, x = datasets.heat(64, kappa=0.8)
    assert error(A.sum(1), scipy.special.erfc(1 / (1.6 * np.sqrt(np.arange(1, 65) / 64)))) < 5e-4
    assert not np.any(np.triu(A, 1)) and not np.any(x[32:]) and 0.99 < x.max() <= 1


def test_noise_has_the_level_asked_for():
    b = datasets.shaw(64).b
    noisy, noise = datasets.add_noise(b, 0.01, KEY)
    assert error(noisy, b) == pytest.approx(0.01) and noise == pytest.approx(
        np.sqrt(np.mean((noisy - b) ** 2))
    )


def test_noisy_function():
    X, y, f = datasets.noisy_function(4000, KEY, noise=0.2)
    assert error(f, np.sin(2 * np.pi * X[:, 0])) < 1e-14 and np.std(y - f) == pytest.approx(0.2, rel=0.05)
    assert datasets.noisy_function(4000, KEY, function=jnp.sin).y.shape == (4000,)


@pytest.mark.parametrize(("n", "mu"), [(30, [4.0, 1.0, 1e-8]), (2, [4.0, 1.0, 0.0])])
def test_regression_has_the_spectrum_asked_for(n, mu):
    X, y, w = datasets.regression(n, mu, KEY, noise=0.0)
    np.testing.assert_allclose(np.linalg.svd(X)[1] ** 2 / n, mu[:n], rtol=1e-9)
    assert error(y, X @ w) < 1e-14 and np.linalg.norm(w) == pytest.approx(1)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("reflect", "reflect"), ("periodic", "wrap"), ("zero", "constant")]
)
def test_blur_equals_scipy(rng, ours, theirs):
    image = rng.standard_normal((5, 8))
    for width in (0.0, 0.7, 8.0):
        operator = datasets.blur(image.shape, width, boundary=ours)
        expected = scipy.ndimage.gaussian_filter(image, width, mode=theirs, truncate=12)
        assert error(operator.mv(image.ravel()), expected.ravel()) < 1e-12
    matrix = np.asarray(operator.as_matrix())
    assert error(matrix, matrix.T) < 1e-14


def test_a_new_width_does_not_recompile():
    chex.clear_trace_counter()
    apply = jax.jit(chex.assert_max_traces(lambda operator: operator.mv(jnp.arange(40.0)), n=1))
    assert error(apply(datasets.blur((5, 8), 1.0)), apply(datasets.blur((5, 8), 2.0))) > 0.01


def test_derivatives():
    def everything(p):
        parts = (
            datasets.blur((3, 4), p).mv(jnp.arange(12.0) ** 2),
            datasets.gravity(4, depth=p).b,
            datasets.heat(4, kappa=p).A.ravel(),
            datasets.add_noise(jnp.stack([p, 2 * p]), p, KEY)[0],
            datasets.regression(4, jnp.stack([p, p]), KEY, noise=p).y,
        )
        return jnp.concatenate(parts)

    check_derivatives(everything, np.float64(0.8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: datasets.shaw(0), "`n` must be at least 1"),
        (lambda: datasets.gravity(4, depth=0), "`depth` must be positive, got 0"),
        (lambda: datasets.blur((4, 4), -1.0), "`width` must be at least 0"),
        (lambda: datasets.blur(4, 1.0), r"`shape` must be \(rows, columns\)"),
        (lambda: datasets.blur((4, 4), 1.0, boundary="wrap"), "`boundary` must be one of"),
        (lambda: datasets.regression(1, [1.0, 1.0], KEY), "must be 0 after the first 1"),
        (lambda: datasets.regression(3, [1.0], KEY, coef=[1.0, 2.0]), "`coef` must have shape"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_traced_bad_value_is_nan():
    assert np.isnan(jax.jit(lambda width: datasets.blur((2, 2), width).mv(jnp.ones(4)))(-1.0)).all()
