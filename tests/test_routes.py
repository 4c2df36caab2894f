"""One problem gives one answer, however it is asked and however its data are held."""

import jax
import numpy as np
import pytest
import scipy.sparse

import tikhojax as tj

from .helpers import direct_ridge, error, regression
from .sweep.data import sorted_groups

FIELDS = "coef", "intercept", "lam", "norm", "status"
OPTIONS = {
    "free features": (20, 12, dict(penalty=tj.penalties.Diagonal(np.arange(12) >= 8))),
    "differences": (20, 12, dict(penalty=tj.penalties.Difference(2), intercept=True)),
    "a matrix": (20, 12, dict(penalty=tj.penalties.Matrix(np.diff(np.eye(12), 3, 0)))),
    "wide": (8, 12, dict(penalty=tj.penalties.Diagonal(np.arange(12) >= 2), intercept=True)),
    "kernel": (20, 2, dict(kernel=tj.kernels.RBF(), intercept=True)),
    "wide, nothing free": (8, 12, {}),
    "kernel, nothing free": (20, 2, dict(kernel=tj.kernels.RBF())),
    "spline": (20, 1, dict(kernel=tj.kernels.CubicSpline())),
}


def read(fit, new):
    answers = {"predict": fit.predict(new), "std": fit.predict_std(new), "known": fit.predict_std(new, 0.3)}
    return (
        answers
        | {name: getattr(fit, name) for name in FIELDS}
        | {"slope": 0 if fit.slope is None else fit.slope}
    )


@pytest.mark.parametrize("name", OPTIONS)
def test_one_lambda_an_array_and_a_vmap(name, rng):
    n, d, options = OPTIONS[name]
    (X, y), new, lams = regression(rng, n, d), rng.standard_normal((3, d)), np.array([0.1, 0.1])
    solve = lambda lam: tj.ridge(X, y, lam, **options)  # noqa: E731
    one = read(solve(0.1), new)
    for path in solve(lams), jax.jit(jax.vmap(solve))(lams):
        for field, value in read(path[1], new).items():
            assert error(value, one[field]) < 1e-10, field


@pytest.mark.parametrize(("dtype", "tol"), [(np.float32, 3e-4), (np.float64, 1e-8)])
def test_dense_sparse_summarized_and_decomposed(dtype, tol, rng):
    X = np.column_stack([sorted_groups(rng, 3000), rng.poisson(3, 3000), rng.lognormal(0, 1, 3000)]).astype(
        dtype
    )
    y, s = (X @ [1, 2, 3, 0.1, -0.2] + rng.standard_normal(3000)).astype(dtype), rng.integers(0, 5, 3000)
    lams, options = np.array([0, 1e-3]), dict(intercept=True, sample_weight=s)
    exact = [direct_ridge(X.astype(float), y.astype(float), lam * s.sum(), s, True) for lam in lams]
    for fit in (
        tj.ridge(X, y, lams, **options),
        tj.ridge(scipy.sparse.csr_array(X), y, lams, **options),
        tj.ridge(tj.summarize(X, y, batch_size=1000, **options), None, lams),
        tj.ridge(tj.decompose(X, **options), y, lams),
    ):
        assert (
            error(fit.coef, [w for w, _ in exact]) < tol and error(fit.intercept, [b for _, b in exact]) < tol
        )
        assert error(fit.norm, [np.linalg.norm(w) for w, _ in exact]) < tol


def test_differences_on_very_wide_data(rng):
    """They take a standard form of their own. Their second differences, as features, are the reference."""
    (X, y), d, new = regression(rng, 12, 2100), 2100, rng.standard_normal((3, 2100))
    T, lams = np.maximum(np.arange(1.0, d + 1)[:, None] - np.arange(d), 0), np.array([1e3, 1e6])
    penalty, plain = tj.penalties.Difference(2), tj.penalties.Diagonal(np.arange(d) >= 2)
    assert error(np.diff(T, 2, 0), np.eye(d)[2:]) == 0
    ours, theirs = (
        tj.select(X, y, lams, penalty=penalty, intercept=True),
        tj.select(X @ T, y, lams, penalty=plain, intercept=True),
    )
    assert error(ours.scores, theirs.scores) < 1e-8 and error(ours.fit.coef, T @ theirs.fit.coef) < 1e-8
    assert error(ours.fit.predict(new), theirs.fit.predict(new @ T)) < 1e-8
    assert error(ours.fit.predict_std(new), theirs.fit.predict_std(new @ T)) < 1e-8
    assert error(ours.fit.norm, np.linalg.norm(np.diff(ours.fit.coef, 2))) < 1e-6
