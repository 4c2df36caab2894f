"""Evidence, GCV, UPRE and the posterior of smooth losses, against Laplace's approximation in NumPy."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.special
import scipy.stats

import tikhojax as tj
from tikhojax.criteria import GCV, UPRE, Evidence
from tikhojax.losses import Gamma, Hinge, Huber, Logistic, Poisson, Softmax
from tikhojax.penalties import Diagonal, Difference

from .helpers import error, finite_difference

LAMS = np.array([1e-3, 0.3])


def table(rng, n=40, d=5):
    """Dummies that sum to 1, a timestamp, whole weights with a zero, and an offset."""
    X = rng.standard_normal((n, d))
    X[:, :2] = np.eye(2)[rng.integers(2, size=n)]
    f, s = X[:, 0] + X[:, 3] / 2, rng.integers(1, 4, n).astype(float)
    X[:, 2], s[7] = 1e5 + X[:, 2], 0
    return X, f, s, rng.standard_normal(n) / 4


def laplace(A, Omega, f, w, s, curvature, information, new):
    """With the constant last in A: dof, the log determinants of REML, and the covariance at new rows."""
    A, new = (np.c_[Z[:, :-1] - s @ A[:, :-1] / s.sum(), Z[:, -1]] for Z in (A, new))
    F, H = (A.T * (s * weight) @ A + Omega for weight in (information, curvature))
    mu, V = np.linalg.eigh(Omega)
    kept = mu > 1e-9 * mu[-1]
    N = A @ V[:, ~kept]
    volume = np.linalg.slogdet(H)[1] - np.log(mu[kept]).sum() - np.linalg.slogdet(N.T * s @ N)[1]
    return np.trace(np.linalg.solve(F, F - Omega)), volume, np.sum(~kept), new @ np.linalg.solve(F, new.T)


FAMILIES = {
    "poisson": (Poisson(), lambda y, f, s, phi: s * scipy.stats.poisson.logpmf(y, np.exp(f))),
    "binomial": (
        Logistic(),
        lambda y, f, s, phi: scipy.stats.binom.logpmf(np.round(s * y), s, scipy.special.expit(f)),
    ),
    "gamma": (Gamma(), lambda y, f, s, phi: scipy.stats.gamma.logpdf(y, s / phi, scale=np.exp(f) * phi / s)),
}


@pytest.mark.parametrize(
    ("family", "d", "penalty"),
    [("poisson", 5, None), ("gamma", 5, Difference(1)), ("binomial", 45, Diagonal(np.arange(45) / 9))],
)
def test_scores_and_posterior_of_a_likelihood(family, d, penalty, rng):
    X, truth, s, offset = table(rng, d=d)
    (loss, log_density), live = FAMILIES[family], s > 0
    y = {
        "poisson": rng.poisson(np.exp(truth)).astype(float),
        "gamma": rng.gamma(4, np.exp(truth) / 4),
        "binomial": rng.binomial(s.astype(int), scipy.special.expit(truth)) / np.maximum(s, 1),
    }[family]
    if family == "poisson":  # Whose weights are exposures, unless they are 1.
        s = 1.0 * live
    new, n = X[:6] + rng.standard_normal((6, d)), live.sum()
    options = dict(loss=loss, intercept=True, sample_weight=s, offset=offset, penalty=penalty)

    @jax.jit
    def ours(X, y):
        path = tj.tikhonov(X, y, LAMS, **options)
        scores = [tj.evaluate(X, y, LAMS, criterion, **options) for criterion in (Evidence(), GCV())]
        return path, scores, path.dof, path.noise, path.predict_std(new), path.predict_cov(new, 2.0)

    path, scores, *posterior = ours(X, y)
    L = np.eye(d) if penalty is None else np.asarray(jax.vmap(penalty)(np.eye(d))).T
    for k, lam in enumerate(LAMS):
        w, f = np.asarray(path.coef[k]), (np.asarray(path[k].predict(X)) + offset)[live]
        mean, on = scipy.special.expit(f) if family == "binomial" else np.exp(f), (y[live], f, s[live])
        information = {"poisson": mean, "binomial": mean * (1 - mean), "gamma": 1 + 0 * f}[family]
        curvature = y[live] / mean if family == "gamma" else information
        Omega = 2 * lam * s.sum() * np.pad(L.T @ L, (0, 1))
        A, B = np.c_[X[live], np.ones(n)], np.c_[new, np.ones(6)]
        dof, volume, free, C = laplace(A, Omega, f, w, s[live], curvature, information, B)

        def restricted(phi, on=on, prior=w @ Omega[:-1, :-1] @ w, volume=volume, free=free):
            return -log_density(*on, phi).sum() + (prior / phi + volume - free * np.log(2 * np.pi * phi)) / 2

        phi = scipy.optimize.minimize_scalar(restricted, bounds=(0.01, 9), options={"xatol": 1e-9}).x
        phi = phi if family == "gamma" else 1.0
        with np.errstate(divide="ignore"):
            best = np.clip(scipy.special.logit(y) if family == "binomial" else np.log(y), -40, 40)[live]
        deviance = 2 * np.sum(log_density(y[live], best, s[live], 1.0) - log_density(*on, 1.0))
        assert abs(scores[0][k] - restricted(phi) / n) < 1e-8
        assert abs(scores[1][k] / (n * deviance / (n - dof) ** 2) - 1) < 1e-7
        for found, expected in zip(posterior, (dof, phi**0.5, np.sqrt(phi * np.diag(C)), 4 * C), strict=True):
            assert error(found[k], expected) < 1e-6


def test_huber_with_a_large_delta_is_ridge(rng):
    """For two targets, and a spline, whose lines are free."""
    X = rng.uniform(size=(30, 1))
    Y, new = np.sin(6 * X) + rng.standard_normal((30, 2)) * [0.1, 1], np.linspace(-0.2, 1.2, 5)[:, None]

    def read(loss):
        options = dict(kernel=tj.kernels.CubicSpline(), loss=loss, sample_weight=1 + X[:, 0])
        fit = tj.tikhonov(X, Y, LAMS / 100, **options)
        scores = [
            tj.evaluate(X, Y, LAMS / 100, c, per_target=True, **options) for c in (Evidence(), UPRE(0.3))
        ]
        return *scores, fit.noise, fit.predict_std(new, observation=True), fit.dof.reshape(2, -1)[:, -1]

    for found, expected in zip(read(Huber(1e3)), read(tj.losses.Squared()), strict=True):
        assert error(found, expected) < 1e-7


class CrossEntropy(tj.losses.VectorLoss):
    def __call__(self, f, y):
        return -y @ jax.nn.log_softmax(f)


@pytest.mark.parametrize("kernel", [None, tj.kernels.Linear()])
def test_classes_are_one_problem(kernel, rng):
    """With the logits centred. The loss is ready-made for the linear model, and a user's for the kernel."""
    X, labels = rng.standard_normal((30, 2)), np.arange(30) % 3
    Y, loss = (labels, Softmax(3)) if kernel is None else (np.eye(3)[labels], CrossEntropy())
    options, new = dict(loss=loss, intercept=True, kernel=kernel), X[:2] + 1
    fit = tj.tikhonov(X, Y, 0.02, **options)

    P, U = np.asarray(jax.nn.softmax(fit.predict(X))), scipy.linalg.null_space(np.ones((1, 3)))
    A, B = (np.c_[Z - X.mean(0), np.ones(len(Z))] for Z in (X, new))
    G = sum(
        np.kron(U.T @ (np.diag(p) - np.outer(p, p)) @ U, np.outer(a, a)) for p, a in zip(P, A, strict=True)
    )
    H = G + 2 * 0.02 * 30 * np.diag([1, 1, 0] * 2)
    C, dof = np.kron(U, B) @ np.linalg.solve(H, np.kron(U, B).T), np.trace(np.linalg.solve(H, G))
    assert abs(fit.dof - dof) < 1e-7 and fit.noise == 1
    assert error(fit.predict_std(new), np.sqrt(np.diag(C)).reshape(3, 2).T) < 1e-7
    draws = np.asarray(fit.sample(jax.random.key(0), new, 20_000)).swapaxes(1, 2).reshape(-1, 6)
    assert error(np.cov(draws.T), C) < 0.04

    fitted = -np.log(P[range(30), labels]).sum()
    volume = np.linalg.slogdet(H)[1] - 4 * np.log(2 * 0.02 * 30) - 2 * np.log(2 * np.pi * 30)
    evidence = (fitted + 0.02 * 30 * fit.norm**2 + volume / 2) / 30
    criterion, expected = (
        (GCV(), 60 * 2 * fitted / (60 - dof) ** 2) if kernel is None else (Evidence(), evidence)
    )
    assert abs(tj.evaluate(X, Y, 0.02, criterion, **options) - expected) < 1e-7
    assert error(pickle.loads(pickle.dumps(fit)).predict_std(new), fit.predict_std(new)) < 1e-14


class Counts(tj.losses.Loss):
    def __call__(self, f, y):
        return jnp.exp(f) - y * f


def test_a_loss_of_ones_own_is_a_likelihood_whose_deviance_is_found(rng):
    X, truth, *_ = table(rng)
    y = rng.poisson(np.exp(3 * truth))
    own, ready = (tj.select(X, y, None, GCV(), loss=loss, intercept=True) for loss in (Counts(), Poisson()))
    assert np.any(y == 0) and not ready.at_edge and abs(own.score / ready.score - 1) < 1e-9
    assert error(own.fit.predict_std(X), ready.fit.predict_std(X)) < 1e-5


@pytest.mark.parametrize("kernel", [False, True])
def test_derivatives(kernel, rng):
    X = rng.standard_normal((20, 3))
    y = rng.gamma(4, np.exp(X[:, 0]) / 4)

    def read(args):
        X, y, lam, s, L = args
        options = dict(kernel=tj.kernels.RBF(L[0, 0])) if kernel else dict(penalty=tj.penalties.Matrix(L))
        options |= dict(loss=Gamma(), intercept=True, sample_weight=s)
        if kernel:
            return tj.evaluate(X, y, lam, Evidence(), **options)
        fit = tj.tikhonov(X, y, lam, **options)
        return fit.dof + fit.predict_std(X[0] + 1)

    at = X, y, 0.05, rng.uniform(1, 2, 20), 1 + rng.random((2, 3))
    along, both = (
        jax.tree.map(lambda x: x * rng.standard_normal(np.shape(x)), at),
        jax.jit(jax.value_and_grad(read)),
    )
    slope = sum(map(np.vdot, both(at)[1], along))
    assert abs(slope / finite_difference(lambda at: both(at)[0], at, along) - 1) < 1e-6


def test_limits_and_bad_values_in_float32(rng):
    """At λ = 0 the model is the plain GLM, though its dummies sum to the constant."""
    X, truth, *_ = table(rng)
    X, y = np.delete(X, 2, 1).astype(np.float32), rng.poisson(np.exp(truth)).astype(np.float32)

    @jax.jit
    def read(lam):
        path = tj.tikhonov(X, y, lam, loss=Poisson(), intercept=True)
        return path.dof, path.predict_std(X), path.predict(X)

    dof, std, f = read(np.array([0, np.inf, -1], np.float32))
    A = X.astype(float)
    plain = np.sqrt(np.sum(A.T * np.linalg.solve(A.T * np.exp(f[0]) @ A, A.T), 0))
    assert std.dtype == np.float32 and np.all(np.isnan(std[2])) and np.allclose(dof[:2], [4, 1], atol=1e-4)
    assert error(std[0], plain) < 1e-4 and error(std[1], np.full(40, y.sum() ** -0.5)) < 1e-4


def test_what_a_fit_keeps():
    X, y = (jax.ShapeDtypeStruct(shape, float) for shape in [(50_000, 40), (50_000,)])

    def size(function):
        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(function, X, y)))

    fit = lambda X, y, lam: tj.tikhonov(X, y, lam, loss=Logistic())  # noqa: E731
    assert size(lambda X, y: fit(X, y, 1.0)) < 4 * 41**2
    # A Hessian for each λ, and two matrices for each path, and no copy of the rows.
    assert size(lambda X, y: jax.vmap(lambda lam: fit(X, y, lam))(jnp.ones((10, 3)))) < 10 * 5 * 41**2


def test_no_new_rows(rng):
    X, y = rng.standard_normal((10, 2)), np.arange(10) % 2
    std = jax.eval_shape(lambda: tj.tikhonov(X, y, LAMS, loss=Logistic()).predict_std(X[:0]))
    assert std.shape == (2, 0)


def test_refusals(rng):
    X, y = rng.standard_normal((10, 2)), np.arange(10) % 2
    with pytest.raises(ValueError, match="Evidence cannot be combined with `loss` Hinge: it is for a smooth"):
        tj.evaluate(X, y, 1.0, Evidence(), loss=Hinge())
    with pytest.raises(TypeError, match="GCV needs a dense array"):
        tj.evaluate(X, y, 1.0, GCV(), loss=Logistic(), method="cg")
