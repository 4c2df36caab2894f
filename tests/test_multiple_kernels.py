"""Groups that are switched off, stacks of kernels, and weights for each target."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse

import tikhojax as tj
from tikhojax.criteria import Evidence, Holdout, KFold
from tikhojax.penalties import Diagonal, Groups

from .helpers import direct_ridge, error, finite_difference, no_compiling, regression

N, T, INF = 20, 24, np.inf
LAMS, GRID = np.array([0.0, 0.1, INF]), np.array([0.01, 0.3, 10.0])
P = np.array([2.0, INF, 0.5])
CANDIDATES = np.array([[1.0, 1.0, 1.0], [0.5, INF, 4.0], [INF, 0.3, 5.0]])
STACK = {"kernel": tj.kernels.Precomputed(), "intercept": True}


def spaces(d, targets=(), n=N + 5):
    """Training rows, new rows and the groups of three feature spaces."""
    X, y = regression(np.random.default_rng(0), n, d, targets)
    return X[:-5], y[:-5], X[-5:], y[-5:], np.arange(d) % 3


def stack(A, B, ids):
    return np.stack([A[:, ids == j] @ B[:, ids == j].T for j in range(3)])


def by_lstsq(X, y, lam, p, s=None):
    """(w, b) for a weight of each feature, by leaving out those whose weight is ∞."""
    on, w = p < INF, np.zeros((len(p), *y.shape[1:]))
    total = len(X) if s is None else s.sum()
    scaled, b = direct_ridge(X[:, on] / p[on] ** 0.5, y, total * min(lam, 1e12), s, intercept=True)
    w[on] = (scaled.T / p[on] ** 0.5).T
    return w, b


# A weight of ∞.


@pytest.mark.parametrize("d", [6, 24, 45], ids=["tall", "tall once left out", "wide"])
def test_a_group_that_is_off_is_left_out(d):
    X, y, new, _, ids = spaces(d)
    X, on = X * np.where(ids == 1, 1e9, 1), ids != 1
    fit = tj.ridge(X, y, LAMS, penalty=Groups(ids, P), intercept=True)
    assert not fit.coef[:, ~on].any() and not fit.status.any()
    for lam, one in zip(LAMS[:2], fit, strict=False):
        w, b = by_lstsq(X, y, lam, P[ids])
        assert error(one.coef, w) < 1e-9 and error(one.intercept, b) < 1e-9
        assert error(one.norm**2, np.sum(P[ids][on] * w[on] ** 2)) < 1e-9
    assert error(fit[2].predict(new), np.full(5, y.mean())) < 1e-12


def test_the_posterior_and_the_evidence_know_nothing_of_it():
    X, y, new, _, ids = spaces(6)
    on, options = ids != 1, {"penalty": Diagonal(P[ids]), "intercept": True}
    fit, A = tj.ridge(X, y, LAMS, **options), np.c_[X[:, on], np.ones(N)]
    B, Omega = np.c_[new[:, on], np.ones(5)], np.diag(np.append(P[ids][on], 0))
    for lam, std, dof in zip(LAMS[:2], fit.predict_std(new, 1.0), fit.dof, strict=False):
        inverse = np.linalg.inv(A.T @ A + N * lam * Omega)
        assert error(std**2, np.diag(B @ inverse @ B.T)) < 1e-9
        assert error(dof, np.trace(A @ inverse @ A.T)) < 1e-9
    without = tj.evaluate(X[:, on] / P[ids][on] ** 0.5, y, GRID, Evidence(), intercept=True)
    assert error(tj.evaluate(X, y, GRID, Evidence(), **options), without) < 1e-9


@pytest.mark.parametrize("route", ["summary", "spectrum", "sparse", "features"])
def test_every_route_leaves_it_at_its_prior_mean(route):
    X, y, _, _, ids = spaces(6)
    mean, options = np.linspace(1, 2, 6), {"penalty": Groups(ids, P), "intercept": True}
    arguments, options = {
        "summary": lambda: ((tj.summarize(X, y, **options), None), {}),
        "spectrum": lambda: ((tj.decompose(X, **options), y), {}),
        "sparse": lambda: ((scipy.sparse.csr_array(X), y), options | {"tol": 1e-11}),
        "features": lambda: ((X / 2, y), options | {"features": lambda X: 2 * X}),
    }[route]()
    fit = tj.ridge(*arguments, 0.1, prior_mean=mean, **options)
    w, b = by_lstsq(X, y - X @ mean, 0.1, P[ids])
    assert np.array_equal(fit.coef[ids == 1], mean[ids == 1])
    assert error(fit.coef, w + mean) < 1e-9 and error(fit.intercept, b) < 1e-9


def test_its_bounds_are_of_no_account():
    X, y, _, _, ids = spaces(6)
    fit = tj.tikhonov(X, y, 0.1, penalty=Groups(ids, P), bounds=(0.1, None))
    on, root = ids != 1, P[ids][ids != 1] ** 0.5
    A, b = np.vstack([X[:, on], np.diag((N * 0.1) ** 0.5 * root)]), np.append(y, np.zeros(4))
    w = scipy.optimize.lsq_linear(A, b, (0.1, INF), "bvls").x
    assert not fit.coef[~on].any() and error(fit.coef[on], w) < 1e-7
    assert error(fit.norm, np.linalg.norm(root * w)) < 1e-7


# Stacks of kernels, and weights for each target.


def test_a_stack_is_its_feature_spaces():
    X, y, new, held, ids = spaces(45)
    K, across, own = stack(X, X, ids), stack(new, X, ids), stack(new, new, ids)
    fit, (w, b) = tj.ridge(K, y, 0.1, penalty=Groups(range(3), P), **STACK), by_lstsq(X, y, 0.1, P[ids])
    assert error(pickle.loads(pickle.dumps(fit)).predict(across), new @ w + b) < 1e-10
    assert error(fit.predict(across, split=True), [new @ (w * (ids == j)) for j in range(3)]) < 1e-10
    w, b = by_lstsq(X, y, 0.1, np.ones(45))
    assert error(tj.ridge(K, y, 0.1, **STACK).predict(across), new @ w + b) < 1e-10

    s = np.array([1.0, 0.0, 2.0, 1.0, 3.0])
    options = {"penalty": Groups(range(3), CANDIDATES), **STACK}
    best = tj.select(K, y, GRID, Holdout(across, held, s), **options)
    fits = [[by_lstsq(X, y, lam, p[ids]) for lam in GRID] for p in CANDIDATES]
    scores = np.array([[s @ (new @ w + b - held) ** 2 / s.sum() for w, b in row] for row in fits])
    i, j = np.unravel_index(scores.argmin(), scores.shape)
    assert error(best.scores, scores[i]) < 1e-9 and np.array_equal(best.group_weights, CANDIDATES[i])
    assert error(best.fit.predict(across, split=True).sum(0), new @ fits[i][j][0]) < 1e-9
    on = CANDIDATES[i][ids] < INF
    A, B = (np.c_[Z[:, on], np.ones(len(Z))] for Z in (X, new))
    inverse = np.linalg.inv(A.T @ A + N * GRID[j] * np.diag(np.append(CANDIDATES[i][ids][on], 0)))
    assert error(best.fit.predict_std(across, 1.0, prior=own) ** 2, np.diag(B @ inverse @ B.T)) < 1e-8


@pytest.mark.filterwarnings("ignore:divide by zero encountered in log")
@pytest.mark.parametrize("kernels", [True, False], ids=["stack", "feature spaces"])
def test_against_himalaya(kernels):
    himalaya = pytest.importorskip("himalaya.kernel_ridge")
    X, Y, new, _, ids = spaces(45, (T,))
    K, across = stack(X, X, ids), stack(new, X, ids)
    search = {"n_iter": 1 / CANDIDATES, "alphas": N * GRID, "progress_bar": False, "local_alpha": True}
    theirs = himalaya.MultipleKernelRidgeCV("precomputed", solver_params=search, cv=4).fit(K, Y)
    train, test, groups = (K, across, range(3)) if kernels else (X, new, ids)
    options = {"per_target": True, "kernel": STACK["kernel"] if kernels else None}

    best = tj.select(train, Y, GRID, KFold(4), penalty=Groups(groups, CANDIDATES), **options)
    assert len(np.unique(best.group_weights, axis=1).T) == 3
    assert error(1 / (N * best.parameter * best.group_weights), np.exp(theirs.deltas_)) < 1e-12
    again = tj.ridge(train, Y, best.parameter, penalty=Groups(groups, best.group_weights), **options)
    for fit in (best.fit, again):
        assert error(fit.predict(test), theirs.predict(across)) < 1e-9
        assert error(fit.predict(test, split=True), theirs.predict(across, split=True)) < 1e-9

    # Weights that no two targets share.
    deltas = np.random.default_rng(1).normal(size=(3, T))
    solver = {"solver": "conjugate_gradient", "solver_params": {"tol": 1e-14, "max_iter": 200}}
    theirs = himalaya.WeightedKernelRidge(1.0, deltas, "precomputed", **solver).fit(K, Y)
    arguments = train, Y, best.parameter * 0 + 1 / N
    penalty = Groups(groups, np.where(deltas > 2, INF, np.exp(-deltas)))
    with no_compiling():
        tj.ridge(*arguments, penalty=penalty, **options)
    fit = tj.ridge(*arguments, penalty=Groups(groups, np.exp(-deltas)), **options)
    assert error(fit.predict(test, split=True), theirs.predict(across, split=True)) < 1e-7


def test_many_targets_in_float32_with_junk_at_weight_zero():
    X, Y, _, _, ids = spaces(6, (300,))
    s, lam = np.arange(N) % 3.0, np.stack([GRID[np.arange(300) % 3], np.zeros(300)])
    columns = CANDIDATES[np.minimum(np.arange(300) % 7, 2)].T
    junk = (np.where(s[:, None] > 0, Z, np.nan).astype("float32") for Z in (X, Y))
    fit = tj.ridge(*junk, lam, penalty=Groups(ids, columns), per_target=True, intercept=True, sample_weight=s)
    assert fit.coef.dtype == "float32" and not fit.coef[:, np.isinf(columns[ids])].any()
    found = np.concatenate([fit.coef, fit.intercept[:, None]], 1)
    for k, j in np.ndindex(2, 300):
        w, b = by_lstsq(X, Y[:, j], lam[k, j], columns[ids, j], s)
        assert error(found[k, :, j], np.append(w, b)) < 3e-4


@pytest.mark.parametrize("kernels", [True, False], ids=["stack", "feature spaces"])
def test_targets_that_share_weights_have_their_own_gradients(kernels):
    X, Y, new, _, ids = spaces(45, (8,))
    train, test, groups = (stack(X, X, ids), stack(new, X, ids), range(3)) if kernels else (X, new, ids)
    options = {"per_target": True, "intercept": True, "kernel": STACK["kernel"] if kernels else None}

    def ours(columns):
        return jnp.sum(
            tj.ridge(train, Y, np.full(8, 0.1), penalty=Groups(groups, columns), **options).predict(test)
        )

    def direct(columns):
        fits = [by_lstsq(X, y, 0.1, np.asarray(p)[ids]) for y, p in zip(Y.T, columns.T, strict=True)]
        return sum(np.sum(new @ w + b) for w, b in fits)

    columns, direction = np.tile(P[:, None], 8), np.random.default_rng(1).normal(size=(3, 8))
    gradient = jax.jit(jax.grad(ours))(columns)
    assert not gradient[1].any()
    assert error(np.sum(gradient * direction), finite_difference(direct, columns, direction)) < 1e-6


def test_what_is_refused():
    X, y, new, _, ids = spaces(45)
    K, across = stack(X, X, ids), stack(new, X, ids)
    for weight in (0.0, -1.0, np.nan):
        with pytest.raises(ValueError, match="BAD_PARAMETER"):
            tj.ridge(K, y, 0.1, penalty=Diagonal([1.0, weight, 1.0]), **STACK)
    fit, columns = tj.ridge(K, y, 0.1, **STACK), Groups(ids, np.ones((3, 3)))
    for call, message in [
        (lambda: fit.predict(across.sum(0)), "stack of 3 kernels"),
        (lambda: fit.predict_std(across, prior=np.ones(5)), "lead with its 3 kernels"),
        (lambda: tj.evaluate(K, y, 0.1, Holdout(across[0], y[:5]), **STACK), "stack of 3 kernels"),
        (lambda: tj.ridge(K.T, y, 0.1, **STACK), r"\(m, n, n\)"),
        (lambda: tj.ridge(K, y, 0.1, penalty=Groups(ids, P), **STACK), "each of the 3"),
        (
            lambda: tj.ridge(X, np.c_[y, y], [1, 1], penalty=columns, per_target=True),
            "column for each target",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
