"""The search for λ, its flags, and its derivatives."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import tikhojax as tj
from tikhojax._selection import curve as rules
from tikhojax.criteria import GCV, LOO, ApproximateLOO, Discrepancy, Evidence, Holdout, KFold, LCurve

from .helpers import check_derivatives, direct_ridge, error, regression


def loo(X, y, lam):
    w, b = direct_ridge(X, np.eye(len(X)), len(X) * lam, intercept=True)
    H = X @ w + b
    return np.mean(((y - H @ y) / (1 - np.diag(H))) ** 2)


@pytest.mark.parametrize("noise", [1e-4, 0.3, 1.0])
def test_the_search_finds_the_minimum_in_any_units(rng, noise):
    X, y = regression(rng, 30, 8, noise=noise)
    best = tj.select(X, y, intercept=True)
    logs = np.linspace(-30, 5, 71)
    start = logs[np.argmin([loo(X, y, np.exp(t)) for t in logs])]
    theirs = scipy.optimize.minimize_scalar(lambda t: loo(X, y, np.exp(t)), (start - 1, start + 1), tol=1e-10)
    assert best.score == pytest.approx(theirs.fun, rel=1e-9) and not best.at_edge and best.n_minima == 1
    assert best.parameter == pytest.approx(np.exp(theirs.x), rel=1e-3)
    assert error(best.fit.coef, direct_ridge(X, y, 30 * best.parameter, intercept=True)[0]) < 1e-10
    scaled = tj.select(1000 * X, 1e-6 * y, intercept=True)
    assert error(1e6 * scaled.fit.predict(1000 * X), best.fit.predict(X)) < 1e-9


def test_edges(rng):
    X, y = regression(rng, 30, 8)
    noise = np.random.default_rng(3).standard_normal(30)
    assert tj.select(X, noise, np.geomspace(1e-4, 1e-2, 5), intercept=True).at_edge
    assert not tj.select(X, y, np.geomspace(1e-4, 10, 5), intercept=True).at_edge
    for targets, expected in [(noise, noise.mean() + 0 * y), (X[:, 0], X[:, 0]), (0 * y + 7, 0 * y + 7)]:
        best = tj.select(X, targets, intercept=True)
        assert best.at_edge and np.abs(best.fit.predict(X) - expected).max() < 1e-3


@pytest.mark.parametrize(
    ("scores", "least", "smoothest", "count", "edge"),
    [
        ([3, 1, 2, 1.5, 4], 1, 3, 2, False),
        ([0, 2, 1, 3, 2.5], 0, 2, 2, True),
        ([3, 1, 2, 1, 0], 4, 4, 2, True),
        ([2, 1, 1, 1, 2], 3, 3, 1, False),
        ([1, 1, 1, 1, 1], 4, 4, 1, True),
        ([np.nan, 1, 2, 3, 4], 1, 1, 1, True),
        ([2, 1 + 4e-16, 1, 1 + 4e-16, 1 + 2e-16], 2, 2, 1, True),
    ],
)
def test_reading_a_curve(scores, least, smoothest, count, edge):
    scores = np.array(scores, float)
    assert jax.jit(rules.minima)(scores) == (least, smoothest, count)
    assert jax.jit(rules.at_edge)(scores, least) == edge


def test_bad_entries_are_skipped_under_jit_and_refused_outside(rng):
    X, y = regression(rng, 30, 8)
    grid = np.array([np.nan, 1e-4, 0.03, -1.0, 5.0])
    best = tj.select(X, y, grid[[1, 2, 4]], intercept=True)
    slope, found = jax.jit(
        jax.grad(lambda y: ((s := tj.select(X, y, grid, intercept=True)).score, s), has_aux=True)
    )(y)
    assert found.parameter == best.parameter and found.fit.status == 0 and np.isfinite(slope).all()
    assert np.isnan(found.scores).tolist() == [True, False, False, True, False]
    with pytest.raises(ValueError, match="select: BAD_PARAMETER"):
        tj.select(X, y, grid, intercept=True)
    with pytest.raises(ValueError, match="select: BAD_DATA"):
        tj.select(X, y * np.nan, grid[[1, 2, 4]], intercept=True)


@pytest.mark.parametrize("criterion", [LOO(), GCV(), Evidence()], ids=lambda c: type(c).__name__)
def test_float32_is_not_fooled_by_rounding(criterion):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X = rng.uniform(-1, 1, (150, 1))
        y = np.sin(3 * X[:, 0]) + 0.1 * rng.standard_normal(150)
        best = tj.select(
            X.astype(np.float32), y.astype(np.float32), None, criterion, kernel=tj.kernels.RBF(0.5)
        )
        assert best.parameter.dtype == np.float32
        assert np.sqrt(np.mean((best.fit.predict(X) - np.sin(3 * X[:, 0])) ** 2)) < 0.04


def test_a_search_for_each_target_equals_separate_searches(rng):
    X, y = regression(rng, 30, 8, (3,))
    y += rng.standard_normal((30, 3)) * [0, 0.5, 1]
    for criterion, rule in [(None, "min"), (KFold(3), "one_se")]:
        best = tj.select(X, y, None, criterion, rule, intercept=True, per_target=True, batch_size=40)
        for j in range(3):
            alone = tj.select(X, y[:, j], None, criterion, rule, intercept=True)
            assert (
                error(best.parameter[j], alone.parameter) < 1e-8
                and error(best.fit.coef[:, j], alone.fit.coef) < 1e-8
            )


def test_early_stopping_for_each_target(rng):
    X, y = regression(rng, 45, 20, (3,))
    y += rng.standard_normal((45, 3)) * [0, 1, 3]
    steps, held = tj.filters.Landweber(2 ** np.arange(9)), Holdout(X[30:], y[30:])
    best = tj.select(X[:30], y[:30], steps, held, per_target=True)
    path = tj.spectral(X[:30], y[:30], steps)
    place = np.mean((path.predict(X[30:]) - y[30:]) ** 2, 1).argmin(0)
    assert np.array_equal(best.parameter, 2**place) and len(set(place.tolist())) > 1
    assert error(best.fit.coef, path.coef[place, :, np.arange(3)].T) < 1e-12


def test_memory_does_not_grow_with_the_grid_times_the_targets():
    X, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(500, 50), (500, 100_000)])
    choose = jax.jit(
        lambda X, y: tj.select(X, y, np.geomspace(1e-3, 1, 40), KFold(5), per_target=True).fit.coef
    )
    assert choose.lower(X, y).compile().memory_analysis().temp_size_in_bytes < 5 * 500 * 100_000 * 4


@pytest.mark.parametrize("criterion", [LOO(), Discrepancy(0.4)], ids=lambda c: type(c).__name__)
def test_the_chosen_lambda_has_its_implicit_derivative(rng, criterion):
    X, y = regression(rng, 14, 2)

    def chosen(args):
        best = tj.select(args[0], args[1], None, criterion, kernel=tj.kernels.RBF(args[2]), intercept=True)
        return jnp.append(best.fit.coef, jnp.log(best.parameter))

    check_derivatives(chosen, (X, y, 2.0), tol=1e-5)


@pytest.mark.parametrize(
    "criterion",
    [LOO(), GCV(), Evidence(), LCurve(), KFold(3), ApproximateLOO()],
    ids=lambda c: type(c).__name__,
)
def test_hyper_gradients(rng, criterion):
    (X, y), s = regression(rng, 14, 3), rng.random(14) + 0.5
    loss = tj.losses.Logistic() if isinstance(criterion, ApproximateLOO) else tj.losses.Squared()

    def scores(args):
        options = dict(
            sample_weight=args[1], penalty=tj.penalties.Diagonal(args[2]), loss=loss, intercept=True
        )
        return tj.evaluate(args[0], y > 1, args[3], criterion, **options)

    check_derivatives(scores, (X, s, np.array([1, 2, 0.5]), np.array([0.01, 0.2])))


def test_a_ridge_head_trains_inside_a_network(rng):
    """Tasks of different sizes, padded with zero weights."""
    x = rng.uniform(-3, 3, (8, 16, 1))
    s = np.arange(16) < rng.integers(9, 17, (8, 1))
    y = np.where(s, np.sin(x[..., 0] + rng.uniform(0, 6, (8, 1))), np.nan)
    net, rest = eqx.partition(eqx.nn.MLP(1, 4, 16, 1, jnp.tanh, key=jax.random.key(0)), eqx.is_array)

    def loss(net):
        task = lambda x, y, s: tj.evaluate(jax.vmap(eqx.combine(net, rest))(x), y, 1e-3, sample_weight=s)  # noqa: E731
        return jnp.mean(jax.vmap(task)(x, y, s))

    tuned = jax.jit(
        lambda net: tj.tune(loss, net, optimizer=optax.adam(0.03), positive=False, max_steps=150)
    )(net)
    assert tuned.value < tuned.history[0] / 20
