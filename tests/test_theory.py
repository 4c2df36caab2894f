"""The bounds, against brute force and by simulation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import tikhojax as tj
from tikhojax import losses, theory

from .helpers import check_derivatives, error, with_spectrum


def in_ball(rng, n, d):
    x = rng.standard_normal((n, d))
    return x / np.linalg.norm(x, axis=1, keepdims=True) * rng.uniform(size=(n, 1)) ** (1 / d)


@pytest.mark.parametrize("d", [1, 2, 3])
def test_a_greedy_cover_is_no_larger_than_the_covering_number(rng, d):
    for eta in (0.4, 1.0, 3.9, 9.0):
        left, count = np.vstack([np.zeros(d), in_ball(rng, 3000, d)]), 0
        while len(left):
            left, count = left[np.linalg.norm(left - left[0], axis=1) > eta], count + 1
        assert count <= theory.covering_number(1.0, eta, d)
    assert theory.covering_number(2.0, 1.0, d, input_norm=3.0) == pytest.approx(24**d)
    assert theory.log_covering_number(1.0, 0.04, 1000 * d) == pytest.approx(1000 * d * np.log(100))


class Poisson(losses.Loss):
    def __call__(self, f, y):
        return jnp.exp(f) - y * f - 9


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (losses.Squared(), (-0.5, 2)),
        (losses.Huber(0.7), (-0.5, 2)),
        (losses.Absolute(), (-0.5, 2)),
        (losses.Logistic(), (0, 1)),
        (losses.Hinge(), (-1, 1)),
        (losses.SquaredHinge(), (-1, 1)),
        (Poisson(), (0, 2)),  # Negative, and furthest from 0 inside the interval.
    ],
    ids=lambda x: type(x).__name__,
)
def test_loss_constants_are_attained(loss, targets):
    f = np.linspace(-1.5, 1.5, 30001)
    values = np.asarray(loss(f[:, None], np.array([targets], float)))
    L, M = theory.loss_constants(loss, 0.5, input_norm=3.0, targets=targets)
    assert error(M, np.abs(values).max()) < 1e-8
    assert error(L, np.abs(np.diff(values, axis=0)).max() / 1e-4) < 1e-4


def test_softmax_constants_bound_the_loss(rng):
    loss, f, labels = losses.Softmax(3), 2 * in_ball(rng, 5000, 3), np.zeros(5000)
    L, M = theory.loss_constants(loss, 2.0)
    assert 0.8 * M < loss(f, labels).max() <= M
    assert 0.8 * L < np.linalg.norm(jax.nn.softmax(f) - np.eye(3)[:1], axis=1).max() <= L


def test_the_sample_bound_is_at_its_best_eta(rng):
    radius, n, d = 10 ** rng.uniform([-3, 0, 0], [2, 9, 4], (300, 3)).T
    delta, eta = rng.uniform(1e-3, 1, 300), radius * np.geomspace(1e-9, 4, 4001)[:, None]

    def formula(eta):
        log_count = d * np.log(np.maximum(4 * radius / eta, 1))
        return 2 * eta + 2 * np.sqrt(2 * (1 + radius) ** 2 * (np.log(2 / delta) + log_count) / n)

    best = theory.sample_error_bound(losses.Hinge(), radius, n, d, delta=delta)
    np.testing.assert_allclose(best.value, formula(np.asarray(best.eta)), rtol=1e-9)
    assert np.all(best.value <= formula(eta).min(0) * (1 + 1e-12))
    given = theory.sample_error_bound(losses.Hinge(), radius, n, d, delta=delta, eta=eta[3000])
    assert error(given.value, formula(eta[3000])) < 1e-12


def test_derivatives_of_the_sample_bound():
    def bound(p):
        return jnp.stack(theory.sample_error_bound(losses.Huber(p[4]), p[0], p[1], p[2], delta=p[3]))

    check_derivatives(bound, np.array([1.5, 500.0, 4.0, 0.1, 0.7]))
    value, slope = jax.value_and_grad(lambda r: theory.sample_error_bound(losses.Hinge(), r, 8, 2).value)(0.0)
    assert value == pytest.approx(np.sqrt(np.log(40))) and np.isfinite(slope)


def test_the_gradient_lipschitz_constant_is_the_largest_hessian(rng):
    X, y = rng.standard_normal((12, 4)), rng.integers(0, 2, 12)
    for loss in (losses.Squared(), losses.Logistic()):  # Both are most curved at 0.
        H = jax.jit(jax.hessian(lambda w, loss=loss: jnp.mean(loss(X @ w, y)) + 0.3 * w @ w))(np.zeros(4))
        assert error(theory.gradient_lipschitz(X, y, 0.3, loss=loss), np.linalg.eigvalsh(H)[-1]) < 1e-12
    assert np.isposinf(theory.gradient_lipschitz(X, y, loss=losses.Hinge()))


def test_the_default_step_is_its_reciprocal(rng):
    X, y = rng.standard_normal((12, 4)) + 1, rng.integers(0, 2, 12)
    options = dict(loss=losses.Logistic(), intercept=True)
    L = theory.gradient_lipschitz(X, y, 0.3, **options)
    assert error(tj.gradient_descent(X, y, 0.3, 1, **options).coef, X.T @ (y - 0.5) / 12 / L) < 1e-12


def test_descent_keeps_to_the_optimization_bound(rng):
    X, y = with_spectrum(rng, 12, 4, 0.05), rng.standard_normal(12)
    L, best = float(theory.gradient_lipschitz(X, y)), scipy.linalg.lstsq(X, y)[0]
    w, gaps = np.zeros(4), []
    for _ in range(3000):
        w = w - 2 * X.T @ (X @ w - y) / 12 / L
        gaps.append(np.mean((X @ (w - best)) ** 2))
    bound = np.asarray(theory.optimization_error_bound(L, np.linalg.norm(best), np.arange(1, 3001)))
    assert 0.05 < np.max(gaps / bound) <= 1
    steps = int(theory.sufficient_steps(L, np.linalg.norm(best), 0.05))
    assert bound[steps - 1] <= 0.05 < bound[steps - 2]
    assert np.array_equal(theory.optimization_error_bound(1.0, [0.0, 1.0], 0), [0, np.inf])


def test_the_parts_of_the_excess_risk_in_a_case_with_a_formula(rng):
    # The population's covariance is I, and x₁x₂ is orthogonal to every linear function.
    corners, w = np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]]), np.array([3.0, 4.0])
    f = corners @ w + 0.5 * corners.prod(1)
    X, y, radius = corners[[0, 0, 0, 1]], f[[0, 0, 0, 1]] + rng.standard_normal(4), np.array([1.0, 3.0, 9.0])
    parts = theory.excess_risk(X, y, radius, (corners, f + 7, f), steps=(1, 300))
    assert error(parts.irreducible, np.full((3, 2), 0.25)) < 1e-12
    assert error(parts.approximation[:, 0], [16, 4, 0]) < 1e-12
    iterates = tj.projected_gradient_descent(X, y, radius, (1, 300)).coef
    assert error(parts.total, np.sum((iterates - w) ** 2, -1) + 0.25) < 1e-12
    assert np.abs(parts.optimization[:, 1]).max() < 1e-9 < abs(parts.optimization[2, 0])


@pytest.mark.filterwarnings("ignore::tikhojax.TroubleWarning")
def test_a_separable_population_has_no_best_model_to_measure_from():
    X, y = np.array([[1.0], [-1.0]]), np.array([1.0, 0.0])
    parts = theory.excess_risk(X, y, 1.0, (X, y, 30 * X[:, 0]), loss=losses.Logistic())
    assert np.isnan(parts.approximation) and np.isnan(parts.irreducible) and abs(parts.sample) < 1e-9


def test_the_sample_bound_holds_where_a_poor_fit_would_break_it(rng):
    x, loss, radius, n = rng.uniform(-1, 1, 50), losses.Logistic(), np.array([2.0, 8.0]), 4000
    population = np.tile(x, 2)[:, None], np.repeat([1.0, 0.0], 50), np.tile(4 * x, 2)
    p = np.concatenate([jax.nn.sigmoid(4 * x), jax.nn.sigmoid(-4 * x)]) / 50
    margins = np.linspace(-radius, radius, 2001)[..., None] * np.concatenate([x, -x])
    risks = np.logaddexp(0, -margins) @ p  # Of every model in each ball.
    bound = np.asarray(theory.sample_error_bound(loss, radius, n, 1).value)
    assert np.all(bound < np.ptp(risks, axis=0) / 2)

    def trial(rows):
        X, y = (jnp.asarray(part)[rows] for part in population[:2])
        return theory.excess_risk(X, y, radius, population, loss=loss, probability=p).sample

    assert np.all(jax.lax.map(trial, rng.choice(100, (20, n), p=p)) <= bound)


def test_the_parts_of_the_excess_risk_in_simulation(rng):
    points, loss, radius, n = in_ball(rng, 50, 3), losses.Logistic(), np.array([0.5, 2.0, 8.0]), 200
    logits = 4 * points[:, 0] + 3 * points[:, 1] ** 2
    population = np.tile(points, (2, 1)), np.repeat([1.0, 0.0], 50), np.tile(logits, 2)
    p = np.concatenate([jax.nn.sigmoid(logits), jax.nn.sigmoid(-logits)]) / 50

    def trial(rows):
        X, y = (jnp.asarray(part)[rows] for part in population[:2])
        return theory.excess_risk(X, y, radius, population, loss=loss, probability=p)

    parts = jax.lax.map(trial, rng.choice(100, (100, n), p=p))
    assert parts.sample.min() > 0 and parts.irreducible.min() > 0 and not np.any(parts.optimization)
    assert np.all(np.diff(parts.sample.mean(0)) > 0) and np.all(np.diff(parts.approximation[0]) < 0)


def test_operation_counts():
    tall, wide = (
        theory.operation_counts(1e5, 1e3, 50, lams=20),
        theory.operation_counts(1e3, 1e5, 50, lams=20),
    )
    assert tall == wide == (1e11 + 1e9 + 2e7, 1e11 + 1e9, 2e11)
    assert theory.operation_counts(10**6, 10**6, 1).closed_form > 2e18  # Beyond any 32-bit integer.


def test_diagnosis(rng):
    good, w = with_spectrum(rng, 12, 4, 0.1), rng.standard_normal(4)
    twin, steep = good[:, [0, 1, 2, 2]], with_spectrum(rng, 12, 4, 1e-9)
    X = np.stack([good, good, twin, steep, 0 * good])
    y = np.stack([good @ w, rng.standard_normal(12), twin @ w, steep @ w, np.ones(12)])
    found = jax.jit(jax.vmap(theory.diagnose))(X, y)
    assert np.array_equal(found[:3], [[1, 0, 1, 1, 0], [1, 1, 0, 1, 0], [1, 1, 1, 0, 1]])
    assert np.array_equal(found.well_posed, [1, 0, 0, 0, 0]) and np.array_equal(found.rank, [4, 4, 3, 4, 0])
    np.testing.assert_allclose(np.asarray(found.amplification)[[0, 3]], [10, 1e9], rtol=1e-5)
    assert error(found.residual[1], np.sqrt(np.linalg.lstsq(good, y[1])[1][0] / (y[1] @ y[1]))) < 1e-12
    with pytest.raises(ValueError, match="BAD_DATA"):
        theory.diagnose(good, np.full(12, np.nan))
    with pytest.raises(NotImplementedError, match="derivatives of `diagnose`"):
        jax.grad(lambda y: theory.diagnose(good, y).residual)(y[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.covering_number(1.0, 0.0, 2), "`eta` must be positive"),
        (lambda: theory.covering_number([1, 2], [1, 2, 3], 2), r"`radius` \(2,\), `eta` \(3,\)"),
        (lambda: theory.sample_error_bound(losses.Hinge(), 1, 9, 2, delta=5), "`delta` must be between"),
        (lambda: theory.loss_constants(losses.Hinge(), 1.0, targets=(1, 2)), "BAD_LABELS"),
        (lambda: theory.loss_constants(losses.Hinge, 1.0), "the class Hinge itself"),
        (lambda: theory.gradient_lipschitz(np.eye(2), [1.0, np.nan]), "BAD_DATA"),
        (lambda: theory.sufficient_steps(1.0, -1.0, 1.0), "`distance` must be at least 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_traced_bad_value_spoils_only_its_entry():
    found = jax.jit(lambda r: theory.sample_error_bound(losses.Hinge(), r, 100, 2))(np.array([-1.0, 1.0]))
    assert np.array_equal(np.isnan(found), [[True, False]] * 2)
