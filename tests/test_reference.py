"""Ridge and the filters against results from outside: NIST, Regularization Tools and R."""

import numpy as np
import pytest

import tikhojax as tj

from .helpers import error, reference

DIGITS = {"Filip": 6.5, "Longley": 10, "Norris": 10, "Pontius": 10, "NoInt1": 13}
# √eps is 7.8 digits. On the last of these a stable solver reaches 7.2, and the promise is 25 times that.
DIGITS |= {f"Wampler{i}": digits for i, digits in enumerate([7.8, 7.8, 7.8, 7.5, 5.8], 1)}


@pytest.mark.parametrize("name", DIGITS)
def test_nists_certified_coefficients(name):
    lines = reference(f"nist/{name}.dat").read_text("utf-8").splitlines()
    certified = np.array([float(line.split()[1]) for line in lines[30:60] if line.strip()[:1] == "B"])
    data, intercept = np.loadtxt(lines[60:]), not name.startswith("NoInt")
    X = data[:, 1:] if name == "Longley" else data[:, 1:] ** np.arange(1, len(certified) + 1 - intercept)
    fit = tj.ridge(X, data[:, 0], 0.0, intercept=intercept)
    ours = np.append(fit.intercept, fit.coef)[1 - intercept :]
    assert np.max(np.abs(ours / certified - 1)) < 10 ** -DIGITS[name]


@pytest.mark.parametrize("order", [0, 1, 2])
def test_the_toolboxes_tikhonov_and_truncated_solutions(order):
    for name in ["shaw", "phillips", "deriv2", "foxgood"]:
        data, L = np.load(reference(f"regtools/{name}.npz")), f"L{order}" if order else "I"
        spectrum = tj.decompose(data["A"], penalty=tj.penalties.Matrix(data[L]) if order else None)
        lams = data["lambdas_L" if order else "lambdas"] ** 2 / 64
        ranks = tj.filters.Truncated(data["tgsvd_k" if order else "tsvd_k"])
        for level in ["n2", "n3"]:
            b, truncated = data[f"{level}_b"], data[f"{level}_{L}_tgsvd_x" if order else f"{level}_tsvd_x"]
            assert max(map(error, tj.ridge(spectrum, b, lams).coef, data[f"{level}_{L}_tikh_x"].T)) < 1e-8
            assert max(map(error, tj.spectral(spectrum, b, ranks).coef, truncated.T)) < 1e-8


def table(name):
    return np.loadtxt(reference(f"tables/{name}.csv"), delimiter=",", skiprows=1)


def test_rs_longley_path():
    data, theirs = table("longley_r"), table("longley_lmridge_path")
    X, y = data[:, 1:], data[:, 0]
    path = tj.ridge(X, y, theirs[:, 0] / 16, intercept=True, penalty=tj.penalties.Diagonal(X.var(0)))
    assert error(path.coef, theirs[:, 3:]) < 1e-10 and error(path.intercept, theirs[:, 2]) < 1e-10
    scores = tj.evaluate((X - X.mean(0)) / X.std(0), y - y.mean(), theirs[:, 0] / 16, tj.criteria.GCV())
    assert error(scores / 16, theirs[:, 1]) < 1e-10


def test_rs_smoothing_spline_in_any_units():
    data, theirs = table("mcycle"), table("mcycle_smooth_spline_fit")
    summary = np.genfromtxt(reference("tables/mcycle_smooth_spline_summary.csv"), delimiter=",")[1]
    for unit in [1, 1e-3]:
        best = tj.select(
            unit * data[:, :1], data[:, 1], None, tj.criteria.GCV(), kernel=tj.kernels.CubicSpline()
        )
        assert 133 * best.parameter / unit**3 == pytest.approx(summary[3], rel=5e-3)
        assert error(best.fit.predict(unit * theirs[:, :1]), theirs[:, 3]) < 1e-3
        assert best.score == pytest.approx(summary[5], rel=1e-3)
