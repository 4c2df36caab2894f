"""The criteria that read the fit to all rows, against formulas, other libraries and outside results."""

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel

import tikhojax as tj
from tikhojax.criteria import GCV, LOO, UPRE, Discrepancy, Evidence, KFold, LCurve, QuasiOptimality

from .helpers import direct_ridge, error, reference, regression

LAMS = np.array([1e-3, 0.05, 0.5])
PROBLEMS = ["shaw", "phillips", "deriv2", "foxgood"]


def toolbox(name):
    return np.load(reference(f"regtools/{name}.npz"))


class Everything(tj.criteria.Criterion):
    def __call__(self, fit):
        cubes = jnp.sum(fit.weights * fit.leverage * fit.residual**3)
        return fit.misfit + 2 * fit.squared_norm + 3 * fit.dof / fit.n + cubes


@pytest.mark.parametrize(("d", "method"), [(4, "auto"), (30, "auto"), (4, "cholesky")])
def test_formulas_with_weights_and_an_intercept(rng, d, method):
    (X, y), s = regression(rng, 20, d), rng.integers(0, 4, 20).astype(float)
    p, n, expected = s / s.sum(), np.sum(s > 0), []
    for lam in LAMS:
        w, b = direct_ridge(X, np.eye(20), s.sum() * lam, s, True)
        H = X @ w + b
        r, dof = y - H @ y, np.trace(H)
        misfit, own = p @ r**2, 2 * np.sum((w @ y) ** 2) + 3 * dof / n + p @ (np.diag(H) * r**3)
        expected.append([misfit / (1 - dof / n) ** 2, misfit + 0.09 * (2 * dof / n - 1), misfit + own])
    options = dict(intercept=True, sample_weight=s, method=method)
    for criterion, scores in zip([GCV(), UPRE(0.3), Everything()], np.transpose(expected), strict=True):
        assert error(tj.evaluate(X, y, LAMS, criterion, **options), scores) < 1e-10


def test_evidence_is_scikit_learns_likelihood_at_the_best_noise(rng):
    X, y = regression(rng, 25, 2)
    scores = tj.evaluate(X, y, LAMS, Evidence(), kernel=tj.kernels.RBF(1.5))
    for lam, score in zip(LAMS, scores, strict=True):
        size = y @ np.linalg.solve(RBF(1.5)(X) + 25 * lam * np.eye(25), y) / 25
        model = GaussianProcessRegressor(
            ConstantKernel(size) * RBF(1.5), alpha=size * 25 * lam, optimizer=None
        )
        assert -25 * score == pytest.approx(model.fit(X, y).log_marginal_likelihood(), rel=1e-10)


def test_evidence_with_an_intercept_is_that_of_the_contrasts(rng):
    X, y = regression(rng, 20, 4)
    Q = np.linalg.svd(np.ones((1, 20)))[2][1:]
    for lam, score in zip(LAMS, tj.evaluate(X, y, LAMS, Evidence(), intercept=True), strict=True):
        C = Q @ X @ X.T @ Q.T / (20 * lam) + np.eye(19)
        noise = Q @ y @ np.linalg.solve(C, Q @ y) / 19
        assert 40 * score == pytest.approx(np.linalg.slogdet(2 * np.pi * noise * C)[1] + 19, rel=1e-10)


@pytest.mark.parametrize(
    ("rule", "penalty"), [("gcv", "I"), ("gcv", "L1"), ("l_curve", "I"), ("quasiopt", "L1"), ("discrep", "I")]
)
def test_the_toolboxes_rules(rule, penalty):
    options = {} if penalty == "I" else {"penalty": tj.penalties.Difference(1)}
    for data, level in [(toolbox(name), level) for name in PROBLEMS for level in ["n2", "n3"]]:
        criterion = {"gcv": GCV(), "l_curve": LCurve(), "quasiopt": QuasiOptimality()}.get(rule)
        criterion = criterion or Discrepancy(data[f"{level}_delta"].item() / 8)
        best = tj.select(data["A"], data[f"{level}_b"], None, criterion, **options)
        theirs = data[f"{level}_{penalty}_{rule}_lambda"].item() ** 2 / 64
        assert best.parameter == pytest.approx(theirs, rel=1e-4) and not best.at_edge


@pytest.mark.filterwarnings("ignore:select. UNRESOLVED")  # Its grids reach down to rounding.
def test_the_smoothest_minimum_is_the_last_on_the_toolboxes_curve():
    moved = []
    for data, level in [(toolbox(name), level) for name in PROBLEMS for level in ["n2", "n3"]]:
        grid, values = data[f"{level}_I_gcv_grid"] ** 2 / 64, data[f"{level}_I_gcv_values"]
        dips = grid[1:-1][(values[1:-1] < values[:-2]) & (values[1:-1] < values[2:])]
        best = tj.select(data["A"], data[f"{level}_b"], grid, GCV(), "smoothest")
        assert best.parameter == dips.max()
        moved.append(best.score > np.nanmin(best.scores) and best.n_minima > 1)
    assert any(moved)


def test_a_corner_that_is_not_there():
    assert tj.select(np.eye(3), [1, 2, 3], criterion=LCurve()).at_edge


def test_stopping_rules_on_shaw():
    data = toolbox("shaw")
    A, b, noise = data["A"], data["n2_b"], data["n2_delta"].item() / 8
    steps = tj.filters.ConjugateGradient(np.arange(13))
    assert tj.select(A, b, steps, Discrepancy(noise)).parameter == 4
    best = error(tj.spectral(A, b, tj.filters.Truncated(5)).coef, data["x_exact"])
    for filter, criterion in [
        (tj.filters.Truncated(np.arange(20)), LCurve()),
        (tj.filters.Landweber(2 ** np.arange(24)), QuasiOptimality()),
        (tj.filters.GradientFlow(2.0 ** np.arange(40)), LCurve()),
    ]:
        assert error(tj.select(A, b, filter, criterion).fit.coef, data["x_exact"]) < 1.5 * best


def test_gcv_of_a_truncation(rng):
    X, y = regression(rng, 6, 9)
    c = np.linalg.svd(X)[0].T @ y
    expected = [np.sum(c[k:] ** 2) / 6 / (1 - k / 6) ** 2 for k in range(6)]
    scores = tj.evaluate(X, y, tj.filters.Truncated(np.arange(7)), GCV())
    assert error(scores[:6], expected) < 1e-12 and scores[6] == np.inf


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (
            (tj.filters.Truncated([1, 2]), LOO()),
            {},
            "`criterion` LOO cannot be combined with `grid` Truncated",
        ),
        ((LAMS, LOO()), {"loss": tj.losses.Huber()}, "LOO cannot be combined with `loss` Huber"),
        ((LAMS, GCV()), {"loss": tj.losses.Absolute()}, "GCV cannot be combined with `loss` Absolute"),
        ((LAMS, tj.criteria.ApproximateLOO()), {"loss": tj.losses.Absolute()}, "smooth loss"),
        ((tj.filters.ConjugateGradient([1, 2]), GCV()), {}, "no degrees of freedom"),
        ((tj.filters.Landweber([1, 2]), Evidence()), {}, "posterior mean"),
        ((tj.filters.Cutoff([1.0]), LCurve()), {}, "Use Truncated"),
        ((tj.filters.Landweber([1, 2]),), {"loss": tj.losses.Huber()}, "`grid` Landweber .* `loss` Huber"),
        ((LAMS, GCV(), "one_se"), {}, "`rule='one_se'` cannot be combined with `criterion` GCV"),
        ((LAMS, None, "best"), {}, "`rule` must be one of"),
        ((LAMS, GCV), {}, "the class GCV itself"),
        ((LAMS, KFold(30)), {}, "at most the number of rows, 20"),
        ((LAMS, KFold(2, [0, 1])), {}, r"`ids` must have shape \(20,\)"),
        ((LAMS, LOO(tj.losses.Softmax(3))), {}, "needs the same `loss`"),
        ((LAMS, tj.criteria.Holdout(np.ones((3, 2)), np.ones(3))), {}, "must have 4 columns"),
        ((LAMS,), {"per_target": True}, r"`per_target`, `y` must have shape \(n, t\)"),
        (([],), {}, "at least one entry"),
    ],
)
def test_what_has_no_meaning_is_refused(rng, arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tj.select(*regression(rng, 20, 4), *arguments, **options)
