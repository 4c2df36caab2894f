"""Second derivatives inside loops, where JAX can drop a custom rule without a word."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tikhojax as tj

from .helpers import error, regression

LAMS = np.array([0.05, 0.4])
SHAPES = {"tall": (6, 2), "wide": (3, 5), "kernel": (5, 2)}


def jvp_of_grad(function, x, direction):
    return jax.jvp(jax.grad(function), (x,), (direction,))[1]


def hessian(function, x, direction):
    return jnp.tensordot(jax.hessian(function)(x), direction, np.ndim(x))


def check(mode, function, formula, x):
    """The Hessian of `function` times a direction is that of `formula`, which is NumPy, by differences."""
    direction, h = x * np.random.default_rng(1).uniform(0.5, 1.5, np.shape(x)), 1e-5

    def gradient(x):  # By complex steps, which are exact to rounding.
        steps = 1e-30j * np.eye(np.size(x)).reshape(-1, *np.shape(x))
        return np.reshape([formula(x + step).imag / 1e-30 for step in steps], np.shape(x))

    expected = (gradient(x + h * direction) - gradient(x - h * direction)) / (2 * h)
    assert error(jax.jit(lambda x: mode(function, x, direction))(x), expected) < 1e-6


def mapped(function, xs):
    return lax.map(function, xs).sum()


def scanned(function, xs):
    return lax.scan(lambda total, x: (total + function(x), None), 0.0, xs)[0]


def gram(route, A, B):
    return np.exp(-np.sum((A[:, None] - B) ** 2, -1) / 2) if route == "kernel" else A @ B.T


@pytest.mark.parametrize(
    ("route", "variable", "loop", "mode"),
    [  # Each pair of choices is met, in a third of the programs that every combination takes.
        ("tall", "lam", mapped, jvp_of_grad),
        ("tall", "lam", scanned, hessian),
        ("tall", "X", mapped, hessian),
        ("tall", "X", scanned, jvp_of_grad),
        ("wide", "lam", mapped, hessian),
        ("wide", "X", scanned, jvp_of_grad),
        ("kernel", "lam", scanned, jvp_of_grad),
        ("kernel", "X", mapped, hessian),
    ],
)
def test_a_loop_over_ridge(rng, route, variable, loop, mode):
    X, Y = regression(rng, *SHAPES[route], targets=(2,))
    new, kernel = rng.standard_normal((2, X.shape[1])), tj.kernels.RBF() if route == "kernel" else None

    def ours(X, lam):  # X and λ are constants of the loop, as they are in cross-validation.
        return loop(lambda y: jnp.sum(tj.ridge(X, y, lam, kernel=kernel).predict(new) ** 2), Y.T)

    def formula(X, lam):
        alpha = np.linalg.solve(gram(route, X, X) + len(X) * lam * np.eye(len(X)), Y)
        return np.sum((gram(route, new, X) @ alpha) ** 2)

    if variable == "lam":
        check(mode, lambda lam: ours(X, lam), lambda lam: formula(X, lam), np.array(0.3))
    else:
        check(mode, lambda X: ours(X, 0.3), lambda X: formula(X, 0.3), X)


@pytest.mark.parametrize("mode", [jvp_of_grad, hessian])
def test_the_k_fold_score(rng, mode):
    X, y = regression(rng, 9, 2)

    def formula(lams):
        total = 0
        for lam in lams:
            for out in np.repeat(np.eye(3, dtype=bool), 3, axis=1):
                w = np.linalg.solve(X[~out].T @ X[~out] + 9 * lam * np.eye(2), X[~out].T @ y[~out])
                total += np.sum((X[out] @ w - y[out]) ** 2) / 9
        return total

    check(mode, lambda lams: tj.evaluate(X, y, lams, tj.criteria.KFold(3)).sum(), formula, LAMS)


@pytest.mark.parametrize("mode", [jvp_of_grad, hessian])
def test_the_approximate_leave_one_out_score(rng, mode):
    X, y, loss = rng.standard_normal((9, 2)), np.arange(9) % 2, tj.losses.Logistic()

    def score(lam):
        w = np.zeros(2)
        for _ in range(20):
            p = 1 / (1 + np.exp(-X @ w))
            inverse = np.linalg.inv(X.T * (p * (1 - p)) @ X + 18 * lam * np.eye(2))
            w = w - inverse @ (X.T @ (p - y) + 18 * lam * w)
        q = np.sum(X @ inverse * X, 1)
        f = X @ w + (p - y) * q / (1 - p * (1 - p) * q)  # One Newton step without each row.
        return np.mean(np.log(1 + np.exp(f)) - y * f)

    def ours(lams):
        return tj.evaluate(X, y, lams, tj.criteria.ApproximateLOO(), loss=loss).sum()

    check(mode, ours, lambda lams: sum(map(score, lams)), LAMS)
