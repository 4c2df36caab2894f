"""`offset`, and the losses with a log link."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import GammaRegressor, PoissonRegressor

import tikhojax as tj
from tikhojax.criteria import Holdout, KFold
from tikhojax.losses import Gamma, Poisson

from .helpers import error, regression

RBF, PRIOR = tj.kernels.RBF(2.0), np.array([1.0, -2.0, 0.5])
CALLS = {
    "ridge": lambda X, y, **o: tj.ridge(X, y, [0.1, 1.0], prior_mean=PRIOR, intercept=True, **o).coef,
    "kernel": lambda X, y, **o: tj.ridge(X, y, 0.1, kernel=RBF, **o).coef,
    "morozov": lambda X, y, **o: tj.morozov(X, y, 50.0, kernel=RBF, **o).coef,
    "descent": lambda X, y, **o: tj.gradient_descent(X, y, 0.1, 5, kernel=RBF, **o).coef,
    "krylov": lambda X, y, **o: tj.conjugate_gradient(X, y, 0.1, 2, **o).coef,
    "LOO": lambda X, y, **o: tj.evaluate(X, y, [0.1, 1.0], kernel=RBF, **o),
    "KFold": lambda X, y, **o: tj.evaluate(X, y, tj.filters.Truncated([1, 2]), KFold(2), **o),
    "Holdout": lambda X, y, offset, **o: tj.evaluate(
        X, y, tj.filters.ConjugateGradient(2), Holdout(X[1:7], y[1:7], offset=offset[1:7]), offset=offset, **o
    ),
    "cross_predict": lambda X, y, offset, **o: (tj.cross_predict(X, y, 0.1, offset=offset, **o) - offset)[1:],
}


@pytest.mark.parametrize("name", CALLS)
def test_under_the_squared_loss_an_offset_is_a_shift_of_y(rng, name):
    X, y = regression(rng, 16, 3, (2,))
    offset, s = 100 * rng.standard_normal((16, 2)), np.arange(16.0) % 5
    offset[0] = np.nan  # At weight zero.
    shifted = CALLS[name](X, y - offset, offset=np.zeros((16, 2)), sample_weight=s)
    assert error(CALLS[name](X, y, offset=offset, sample_weight=s), shifted) < 1e-10


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("loss", [Poisson(), Gamma()], ids=["Poisson", "Gamma"])
def test_rates_against_scikit_learn(rng, loss, size):
    X, exposure = regression(rng, 60, 3)[0], size * rng.uniform(0.5, 2, 60)
    mean = np.exp(X @ [0.5, -0.3, 0.1])
    y = rng.poisson(mean).astype(float) if isinstance(loss, Poisson) else rng.gamma(3, mean)
    fit = tj.tikhonov(X, y, 0.01, loss=loss, offset=np.log(exposure), intercept=True)
    if isinstance(loss, Poisson):
        peer, s = PoissonRegressor(alpha=0.02 * size / exposure.mean(), tol=1e-12), exposure
    else:
        peer, s = GammaRegressor(alpha=0.02, tol=1e-12), None
    peer.set_params(solver="newton-cholesky").fit(X, y * size / exposure, sample_weight=s)
    assert (
        error(np.append(fit.coef, fit.intercept + np.log(size)), np.append(peer.coef_, peer.intercept_))
        < 1e-7
    )


@pytest.mark.parametrize("name", ["ApproximateLOO", "KFold", "Holdout"])
def test_an_intercept_takes_up_a_constant_offset(rng, name):
    X = regression(rng, 60, 3)[0]
    y = rng.poisson(np.exp(X @ [0.5, -0.3, 0.1]))

    def scores(offset):
        criterion = {"KFold": KFold(2), "Holdout": Holdout(X[:9], y[:9], offset=offset[:9])}.get(name)
        return tj.evaluate(X, y, [0.01, 1.0], criterion, loss=Poisson(), offset=offset, intercept=True)

    assert error(scores(np.full(60, 3.0)), scores(np.zeros(60))) < 1e-8


def test_large_counts_in_float32(rng):
    """Their curvature makes λ count for less, so the factor must be good to far below it."""
    X = (np.linspace(0, 1, 200)[:, None] ** np.arange(1, 8)).astype(np.float32)
    y = rng.poisson(1e5 * np.exp(np.sin(5 * X[:, 0]))).astype(np.float32)
    peer = PoissonRegressor(alpha=0.2, solver="newton-cholesky", tol=1e-6).fit(
        X.astype(float), y.astype(float)
    )
    assert error(tj.tikhonov(X, y, 0.1, loss=Poisson(), intercept=True).coef, peer.coef_) < 1e-4


def test_bad_counts_get_their_status(rng):
    X, group = regression(rng, 60, 2)[0], np.arange(60) < 10
    y = np.stack([1 + rng.poisson(3, 60), ~group * (1 + rng.poisson(3, 60)), rng.poisson(3, 60) - 3])

    def status(y):
        penalty = tj.penalties.Diagonal([1, 1, 0])
        return tj.tikhonov(np.c_[X, group], y, 0.1, loss=Poisson(), penalty=penalty, intercept=True).status

    assert jax.jit(jax.vmap(status))(y).tolist() == [0, tj.Status.SEPARABLE, tj.Status.BAD_LABELS]


def test_a_bad_offset_is_named(rng):
    X, y = regression(rng, 16, 3)
    with pytest.raises(ValueError, match=r"`offset` must have shape \(16,\)"):
        tj.ridge(X, y, 0.1, offset=y[1:])
    with pytest.raises(ValueError, match="BAD_DATA"):
        tj.conjugate_gradient(X, y, 0.1, 2, offset=y * np.inf)
    with pytest.raises(ValueError, match="the Holdout needs its own"):
        tj.evaluate(X, y, 0.1, Holdout(X, y), offset=y)
    with pytest.raises(ValueError, match="`offset` cannot be combined with a Summary"):
        tj.ridge(tj.summarize(X, y), None, 0.1, offset=y)
