"""Bad input gets a short error that names its one cause, and only a job that must be large is refused."""

import jax
import numpy as np
import optax
import pytest
import scipy.sparse.linalg

import tikhojax as tj

from .helpers import direct_ridge, error, regression

X, Y = regression(np.random.default_rng(0), 12, 3)
HOLED = np.where(np.arange(36).reshape(12, 3) == 7, np.nan, X)

BAD = {
    "`lam` must be at least 0, got -1": lambda: tj.ridge(X, Y, -1.0),
    "`X` is nan in row 2, column 1": lambda: tj.ridge(HOLED, Y, 1.0),
    "`kernel` RBF has a parameter": lambda: tj.ridge(X, Y, 1.0, kernel=tj.kernels.RBF(-1.0)),
    "`grid` is a criterion": lambda: tj.select(X, Y, tj.criteria.GCV()),
    "`features` and `method='cg'`": lambda: tj.ridge(X, Y, 1.0, features=jax.numpy.square, method="cg"),
    "must return one number, got a tuple": lambda: tj.tune(lambda p: (p, p), 1.0),
}


@pytest.mark.parametrize("words", BAD)
def test_a_message_names_the_one_cause(words):
    with pytest.raises((TypeError, ValueError), match=words) as caught:
        BAD[words]()
    assert len(str(caught.value).split()) < 25


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def test_oversize_jobs_are_refused_before_any_work():
    fit = tj.ridge(X, Y, 0.1)
    with pytest.raises(ValueError, match=r"100,000 × 100,000 covariances.*predict_std"):
        jax.eval_shape(fit.predict_cov, shaped(100_000, 3))
    with pytest.raises(ValueError, match=r"10,000 × 1,000,000 predictions"):
        jax.eval_shape(tj.cross_predict, shaped(10**6, 3), shaped(10**6), shaped(10**4))
    terms = tj.penalties.Sum([tj.penalties.Diagonal(np.arange(9000) % 6 == j) for j in range(6)])
    with pytest.raises(ValueError, match="9,000 × 9,000 matrix for each of 6 terms"):
        jax.eval_shape(lambda X, y: tj.select(X, y, penalty=terms), shaped(10_000, 9000), shaped(10_000))


@pytest.mark.parametrize("points", [1025, 60_000])
def test_a_linear_model_is_sampled_through_its_coefficients(points, rng):
    fit, new = tj.ridge(X, Y, 0.1, intercept=True), 5 + rng.standard_normal((points, 3)) * [1, 1e-3, 0]
    draws = np.asarray(fit.sample(jax.random.key(0), new, 1000)[:, :4])
    assert error(np.cov(draws.T), fit.predict_cov(new[:4])) < 0.15
    assert np.all(abs(draws.mean(0) - fit.predict(new[:4])) < 4 * draws.std(0) / 1000**0.5)


def test_names_in_another_order_are_refused():
    pd = pytest.importorskip("pandas")
    frame, targets = pd.DataFrame(X, columns=list("abc")), pd.DataFrame(X[:, :2], columns=list("uv"))
    flipped, stream = pd.Series([1.0, 2, 3], list("cba")), tj.Summary.empty(3, 2).update(frame, targets)
    for call in [
        lambda: tj.ridge(frame, Y, 0.1, penalty=tj.penalties.Diagonal(flipped)),
        lambda: tj.ridge(frame, Y, 0.1, penalty=tj.penalties.Groups(flipped - 1, [1, 2, 3])),
        lambda: tj.ridge(frame, Y, 0.1, prior_mean=flipped),
        lambda: tj.tikhonov(frame, Y, 0.1, bounds=(None, flipped)),
        lambda: tj.evaluate(frame, Y, 0.1, tj.criteria.KFold(ids=pd.Series(np.arange(12) % 2)[::-1])),
        lambda: tj.evaluate(frame, targets, 0.1, tj.criteria.Holdout(frame, targets[["v", "u"]])),
        lambda: stream.update(frame[list("cba")], targets),
        lambda: stream.update(frame, targets[["v", "u"]]),
        lambda: stream.update(frame.iloc[0], targets.iloc[0][::-1]),
    ]:
        with pytest.raises(ValueError, match="another order"):
            call()
    fit = tj.ridge(frame, Y, 0.1, penalty=tj.penalties.Diagonal(flipped[::-1]))
    assert error(fit.coef, direct_ridge(X, Y, 1.2, L=np.diag([3.0, 2, 1]) ** 0.5)[0]) < 1e-12


def test_tune_takes_optaxs_multisteps():
    optimizer = optax.MultiSteps(optax.sgd(0.2), 2)
    assert tj.tune(lambda p: p + 4 / p, 3.0, optimizer=optimizer).params == pytest.approx(2, rel=1e-3)


def test_tune_leaves_a_networks_random_keys_alone():
    init = {"p": 3.0, "key": jax.random.key(1), "count": jax.numpy.uint32(7)}
    tuned = tj.tune(lambda it: it["p"] + 4 / it["p"], init).params
    assert abs(tuned["p"] - 2) < 1e-3 and tuned["key"] == init["key"] and tuned["count"].dtype == np.uint32


def test_an_operator_that_computes_with_jax_under_jit():
    A = scipy.sparse.linalg.LinearOperator(
        X.shape, lambda v: jax.numpy.dot(X, v), lambda r: jax.numpy.dot(r, X), dtype=float
    )
    assert error(jax.jit(lambda y: tj.ridge(A, y, 0.1).coef)(Y), direct_ridge(X, Y, 1.2)[0]) < 1e-7
