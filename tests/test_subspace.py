"""Paths on a shared subspace, and sparse problems that are factored, against dense solves."""

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from jax.experimental import sparse
from scipy.sparse.linalg import LinearOperator

import tikhojax as tj
from benchmarks.tomography import scan

from .helpers import direct_ridge, error, finite_difference, regression

SIDE = 12
GRADIENT = tj.penalties.Difference(1, (SIDE, SIDE))


def worst_error(fit, X, y, s=None, **options):
    total = len(X) if s is None else s.sum()
    lams = np.asarray(fit.lam, float)
    return max(map(error, fit.coef, (direct_ridge(X, y, total * lam, s, **options)[0] for lam in lams)))


def gcv(X, y, lam, s, L):
    w, b = direct_ridge(X, np.eye(len(X)), lam * s.sum(), s, True, L)
    H = X @ w + b
    return s @ (y - H @ y) ** 2 / s.sum() / (1 - np.trace(H) / np.count_nonzero(s)) ** 2


class Counted(LinearOperator):
    def __init__(self, X):
        super().__init__(X.dtype, X.shape)
        self.X, self.count = X, 0

    def _matvec(self, w):
        self.count += 1
        return self.X @ w

    def _rmatvec(self, r):
        return self.X.conj().T @ r


@pytest.mark.parametrize(("side", "dtype"), [(SIDE, np.float64), (24, np.float64), (24, np.float32)])
def test_a_path_takes_a_few_products_for_each_lam(side, dtype):
    """A run takes over a hundred. The smaller image takes the whole space."""
    X, y, L = scan(side, 16)
    A, y = Counted(X.astype(dtype)), np.stack([y, 1e-3 * y[::-1]], 1)
    fit = tj.ridge(A, y, np.geomspace(1e-3, 10, 30), penalty=tj.penalties.Difference(1, (side, side)))
    assert worst_error(fit[::7], X.toarray(), y, L=L.toarray()) < np.finfo(dtype).eps ** 0.5
    assert A.count < 2 * 20 * 30


def test_the_promise_holds_where_residuals_hide_the_error(rng):
    """A direction that both X and L hardly see."""
    d, lams = 144, np.geomspace(1e-4, 1e2, 4)
    (Z, y), Q = regression(rng, d, d), np.linalg.qr(rng.standard_normal((d, d)))[0]
    units = np.r_[1e-4, np.ones(d - 1)]
    fit = tj.ridge(Z * units @ Q, y, lams, penalty=tj.penalties.Matrix(units[:, None] * Q), method="cg")
    exact = [direct_ridge(Z, y, d * lam)[0] / units @ Q for lam in lams]
    assert max(map(error, fit.coef, exact)) < 1.5e-8


def test_options_together_and_the_ends_of_the_path(rng):
    """Runs take over at 0 and at ∞."""
    X, y = rng.standard_normal((30, 200, 2)) @ [1, 1j], rng.standard_normal(30)
    s, p = rng.integers(0, 3, 30).astype(float), np.r_[0, 0, rng.uniform(0.01, 10, 198)]
    lams = np.array([0, 1e-5, 1e-2, 1e3, np.inf, -1])
    options = dict(intercept=True, sample_weight=s, penalty=tj.penalties.Diagonal(p))
    fit = jax.jit(jax.vmap(lambda lam: tj.ridge(X, y, lam, method="cg", **options)))(lams)
    assert fit.status.tolist() == [0] * 5 + [tj.Status.BAD_PARAMETER]
    assert worst_error(fit[1:4], X, y, s, intercept=True, L=np.diag(p**0.5)) < 1e-8
    free = direct_ridge(X[:, :2], y, 0, s, True)[0]
    assert error(fit.coef[4], np.pad(free, (0, 198))) < 1e-8
    assert error(fit.coef[0], direct_ridge(X, y, 1e-10, s, True, np.diag(p**0.5))[0]) < 1e-7


def test_a_small_sparse_problem_has_the_exact_gcv(rng):
    X, y, L = scan(SIDE, 8)
    s = rng.integers(0, 4, len(y)).astype(float)
    exact = lambda lam: gcv(X.toarray(), y, lam, s, L.toarray())  # noqa: E731
    best = tj.select(X, y, intercept=True, sample_weight=s, penalty=GRADIENT)
    assert error(best.scores[::4], np.array([exact(lam) for lam in np.asarray(best.grid[::4])])) < 1e-8
    near = np.log(float(best.parameter))
    lam = np.exp(scipy.optimize.minimize_scalar(lambda x: exact(np.exp(x)), (near - 0.1, near)).x)
    assert error(best.parameter, lam) < 1e-4 and not best.at_edge
    w = direct_ridge(X.toarray(), y, s.sum() * float(best.parameter), s, True, L.toarray())[0]
    assert error(best.fit.coef, w) < 1e-10


def test_the_exact_gcv_has_derivatives(rng):
    X, y = rng.standard_normal((130, 6)) * (rng.random((130, 6)) < 0.5), rng.standard_normal(130)
    pattern, s = sparse.BCOO.fromdense(X), rng.uniform(0.5, 2, 130)

    def ours(args):
        A = sparse.BCOO((args[0], pattern.indices), shape=X.shape)
        return tj.evaluate(A, y, args[1], intercept=True, sample_weight=args[2])

    def exact(args):
        dense = scipy.sparse.coo_array((args[0], tuple(np.asarray(pattern.indices).T)), X.shape).toarray()
        return np.array([gcv(dense, y, lam, args[2], None) for lam in args[1]])

    args = np.asarray(pattern.data), np.array([0.01, 1.0]), s
    direction = tuple(x * rng.standard_normal(x.shape) for x in args)
    value, slope = jax.jit(lambda args: jax.jvp(ours, (args,), (direction,)))(args)
    assert (
        error(value, exact(args)) < 1e-12 and error(slope, finite_difference(exact, args, direction)) < 1e-6
    )


def test_a_plain_call_is_made_again_where_the_factor_does_not_suffice(rng):
    """Two sets of dummies are dependent, so at λ = 0 the fit is the shortest of many."""
    X = np.hstack([np.eye(k)[rng.integers(0, k, 200)] for k in (4, 20)])
    y = rng.standard_normal(200)
    fit = tj.ridge(scipy.sparse.csr_array(X), y, [0, 1e-3, 1e3], tol=1e-10, max_steps=100)
    assert worst_error(fit, X, y) < 1e-8


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_weak_penalty_still_chooses_among_dependent_columns(rng, dtype):
    X, e = np.hstack([np.eye(k)[rng.integers(0, k, 60)] for k in (4, 5)]), np.finfo(dtype).eps
    y, p = X @ rng.standard_normal(9) + rng.standard_normal(60), rng.uniform(0.5, 4, 9)
    lams, penalty = e ** np.array([1.4, 1.2, 1]), tj.penalties.Diagonal(p)
    fit = tj.ridge(X.astype(dtype), y.astype(dtype), lams, penalty=penalty, method="cg")
    assert max(error(w, direct_ridge(X / p**0.5, y, 0)[0] / p**0.5) for w in fit.coef) < e**0.5


@pytest.mark.filterwarnings("ignore::tikhojax.TroubleWarning")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_column_that_is_short_in_the_design_and_the_penalty(rng, dtype):
    (X, y), L, e = regression(rng, 30, 8), np.diff(np.eye(8), axis=0), np.finfo(dtype).eps
    for power in 0.75, 0.95:
        units = np.where(np.arange(8) == 3, float(e) ** power, 1)
        penalty = tj.penalties.Matrix((L * units).astype(dtype))
        fit = tj.ridge((X * units).astype(dtype), y.astype(dtype), 0.1, penalty=penalty, method="cg")
        right = error(fit.coef, direct_ridge(X, y, 3, L=L)[0] / units) < e**0.5
        assert right or (power > 0.75 and fit.status == tj.Status.UNRESOLVED)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_sliced_products(rng, dtype):
    """Rows of every length, a frequent column, and junk in a row of weight zero."""
    X = (rng.random((4000, 60)) < rng.random((4000, 1)) ** 2) * rng.integers(1, 4, (4000, 60)).astype(dtype)
    X[:, 0], y, s = 1, rng.standard_normal((4000, 2)).astype(dtype), np.r_[0, np.ones(3999)]
    expected = direct_ridge(X.astype(float), y.astype(float), 3999 * 0.1, s)[0]
    X[0] = np.nan
    fit = tj.ridge(scipy.sparse.coo_matrix(X), y, 0.1, sample_weight=s, method="cg")
    assert fit.coef.dtype == dtype and error(fit.coef, expected) < np.finfo(dtype).eps ** 0.5
