"""Each picture holds the numbers that it claims to."""

import numpy as np
import pytest

import tikhojax as tj

from .helpers import error, regression

pytest.importorskip("matplotlib")

from matplotlib import pyplot

from tikhojax import plot

X, Y = regression(np.random.default_rng(0), 12, 4, (2,))
y, LAMS = Y[:, 0], np.array([0.0, 1e-3, 1.0, 0.1, np.inf])  # Out of order, and with both ends.


@pytest.fixture(autouse=True)
def _no_display():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def curves(ax):
    ax.figure.canvas.draw()
    return [np.array(line.get_data()) for line in ax.lines]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_path():
    fit, given = tj.ridge(X, Y, LAMS), pyplot.subplots()[1]
    ax = plot.path(fit, labels=list("abcd"), target=1, ax=given, linewidth=3)
    assert ax is given and legend(ax) == list("abcd") and ax.lines[0].get_linewidth() == 3
    assert np.array_equal(curves(ax)[2], [np.sort(LAMS), fit.coef[np.argsort(LAMS), 2, 1]])
    assert ax.get_xscale() == "symlog" and ax.get_xlim()[0] <= 0 and len(curves(plot.path(fit))) == 8


def test_the_path_of_a_filter():
    grid = tj.filters.Truncated([1, 2, 4])
    fit = tj.spectral(X, y, grid)
    ax = plot.path(fit, grid)
    assert ax.get_xlabel() == "rank" and np.array_equal(curves(ax)[0], [[1, 2, 4], fit.coef[:, 0]])
    assert plot.path(fit).get_xlabel() == "position in the path"


def test_filters():
    ax = plot.filters(tj.filters.Tikhonov([0.1, 0.5]), tj.filters.Landweber(3))
    assert legend(ax) == ["Tikhonov, λ = 0.1", "Tikhonov, λ = 0.5", "Landweber, steps = 3"]
    _, (mu, tikhonov), (_, landweber) = curves(ax)
    assert error(tikhonov, mu / (mu + 0.5)) < 1e-12 and error(landweber, 1 - (1 - mu) ** 3) < 1e-12
    ((mu, phi),) = curves(plot.filters(tj.filters.ConjugateGradient(4), spectrum=tj.decompose(X), y=y))
    assert error(mu, np.linalg.svd(X)[1] ** 2 / 12) < 1e-12 and error(phi, np.ones(4)) < 1e-8


def test_selection():
    lams = np.geomspace(1e-3, 10, 9)
    best = tj.select(X, Y, lams, per_target=True)
    *lines, marks = curves(plot.selection(best))
    assert np.array_equal(lines[1], [lams, best.scores[:, 1]])
    assert np.array_equal(marks, [best.parameter, best.score])
    ax = plot.selection(tj.select(X, Y, 1e4 * lams, per_target=True), target=0)
    assert legend(ax) == ["λ = 10, at the grid's edge"] and len(ax.lines) == 2


def test_a_long_level_stretch_is_left_out_of_view():
    best = tj.select(X, Y, np.geomspace(1e-14, 100, 9), per_target=True)
    left, right = plot.selection(best).get_xlim()
    assert 1e-10 < left < best.parameter.min() and right >= 100


def test_lcurve():
    fit, s = tj.ridge(X, Y, LAMS), np.arange(12.0)
    curve, mark = curves(plot.lcurve(fit, X, Y, sample_weight=s, mark=fit[2]))
    residual = np.sqrt(np.mean((X @ np.asarray(fit.coef) - Y) ** 2, -1) @ s / s.sum())
    assert error(curve, [residual, np.linalg.norm(fit.coef, axis=(1, 2)) / np.sqrt(2)]) < 1e-12
    assert error(mark[:, 0], curve[:, 2]) < 1e-12


def test_picard():
    U, sigma, _ = np.linalg.svd(X, full_matrices=False)
    assert error([c[1] for c in curves(plot.picard(X, y))], [sigma, abs(y @ U), abs(y @ U) / sigma]) < 1e-10


def test_convergence():
    fit = tj.gradient_descent(X, y, [0.1, 1.0], (1, 5, 100))
    ax = plot.convergence(fit, (1, 5, 100), optimum=[0.1, 0.2])
    assert legend(ax) == ["λ = 0.1", "λ = 1"] and ax.get_yscale() == "log"
    assert np.array_equal(curves(ax)[1], [(1, 5, 100), fit.objective[1] - 0.2])
    tuned = tj.tune(lambda p: (p - 3) ** 2, 1.0)
    assert curves(plot.convergence(tuned))[0][1, 0] == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: plot.path(fit[0]), "must be a path with one axis"),
        (lambda fit: plot.path(fit, [1, 2]), "`grid` must have the path's shape"),
        (lambda fit: plot.path(fit, labels="ab"), "`labels` must name the 4 coefficients"),
        (lambda fit: plot.filters(0.1), "must be a Filter"),
        (lambda fit: plot.filters(tj.filters.Truncated(2)), "Truncated counts eigenvalues"),
        (lambda fit: plot.selection(fit), "got Fit"),
        (lambda fit: plot.lcurve(fit, X, y), r"`y` must have the shape \(12, 2\)"),
        (lambda fit: plot.convergence(fit), "must come from `tune`, or from an iteration"),
    ],
)
def test_bad_arguments_draw_nothing(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(tj.ridge(X, Y, LAMS))
    assert not pyplot.get_fignums()
