"""Additive models, against P-splines built by hand from SciPy's B-splines."""

import dataclasses
import pickle

import jax
import numpy as np
import pytest
from scipy.interpolate import BSpline
from scipy.linalg import block_diag, null_space

import tikhojax as tj
from tikhojax.features import Additive
from tikhojax.penalties import Sum

from .helpers import error, finite_difference

RNG = np.random.default_rng(0)
X = RNG.uniform([-1, 0, 5, 0, 0], [2, 72, 6, 1, 1], (120, 5))
y = np.sin(2 * X[:, 0]) + np.cos(X[:, 1] * np.pi / 12) + (X[:, 2] - 5) * X[:, 3] + X[:, 4]
y += 0.1 * RNG.normal(size=len(y))
NEW = 1.6 * X[::-1] - 0.6 * X.mean(0)  # On both sides of every range.
SIZE, WEIGHTS = 6, np.array([1e-3, 1e-2, 1e-1, 1e-4])
MODEL = dict(smooth=[0, 1, (2, 3)], linear=[4], periods={1: 24}, size=SIZE)


def bsplines(x, column, period=None):
    low, high = X[:, column].min(), X[:, column].max()
    if period:
        B = BSpline(period / SIZE * np.arange(-3, SIZE + 4), np.eye(SIZE + 3), 3)((x - low) % period)
        return B[:, :SIZE] + np.pad(B[:, SIZE:], [(0, 0), (0, SIZE - 3)])
    spline = BSpline(low + (high - low) / (SIZE - 3) * np.arange(-3, SIZE + 1), np.eye(SIZE), 3)
    inside = np.clip(x, low, high)
    return spline(inside) + (x - inside)[:, None] * spline(inside, 1)


def design(Z):
    """The intercept, the B-splines of each smooth under the constraint of a zero sum, and the line."""

    def parts(Z):
        product = bsplines(Z[:, 2], 2)[:, :, None] * bsplines(Z[:, 3], 3)[:, None]
        return bsplines(Z[:, 0], 0), bsplines(Z[:, 1], 1, 24), product.reshape(len(Z), -1)

    constraints = [null_space(B.sum(0, keepdims=True)) for B in parts(X)]
    return np.hstack([np.ones((len(Z), 1)), *map(np.matmul, parts(Z), constraints), Z[:, 4:]]), constraints


def by_hand():
    """The coefficients, and their covariance for a noise of 1."""
    (A, constraints), eye = design(X), np.eye(SIZE)
    D, C = np.diff(eye, 2, axis=0), np.roll(eye, 1, 0) - 2 * eye + np.roll(eye, -1, 0)
    S, (a, b, c, d) = D.T @ D, WEIGHTS
    penalties = a * S, b * C.T @ C, c * np.kron(S, eye) + d * np.kron(eye, S)
    penalty = block_diag(0, *(Z.T @ P @ Z for Z, P in zip(constraints, penalties, strict=True)), 0)
    covariance = np.linalg.inv(A.T @ A + len(A) * penalty)
    return covariance @ A.T @ y, covariance


def fitted(f, X, y):
    return tj.ridge(X, y, 1.0, features=f, penalty=Sum(f.penalty.terms, WEIGHTS), intercept=True)


@pytest.fixture(scope="module")
def f():
    return Additive(X, **MODEL)


@pytest.fixture(scope="module")
def fit(f):
    return fitted(f, X, y)


@pytest.fixture
def plot():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    yield pytest.importorskip("tikhojax.plot")
    pyplot.close("all")


def test_the_fit_is_that_of_p_splines_within_and_beyond_the_range(fit):
    for Z in (X, NEW):
        assert error(fit.predict(Z), design(Z)[0] @ by_hand()[0]) < 1e-9


def test_the_share_of_each_smooth_and_linear_column(fit):
    terms = design(NEW)[0] * by_hand()[0]
    expected = np.add.reduceat(terms, [1, 6, 11, 46], 1).T
    assert error(fit.predict(NEW, split=True), expected) < 1e-9


def test_the_layout_and_the_penalty(f):
    B, p = np.asarray(f(X)), np.array([term.p for term in f.penalty.terms])
    assert f.slices == (slice(0, 5), slice(5, 10), slice(10, 45)) and f.penalty.weights is None
    assert np.abs(B[:, :-1].mean(0)).max() < 1e-14 and np.array_equal(B[:, -1], X[:, 4])
    # A line; nothing of the cyclic smooth; two lines and their product; the linear column.
    assert p.shape == (4, 46) and list(np.flatnonzero(p.sum(0) == 0)) == [0, 10, 15, 16, 45]


def test_a_cyclic_smooth_joins_up_and_the_others_go_straight_on(f):
    assert error(f(X + np.array([0, -48, 0, 0, 0])), f(X)) < 1e-13
    Z = np.tile(X[0], (len(X), 1))
    Z[:6, 0], Z[6:9, 1] = [2, 12, 22, -1, -11, -21], X[:, 1].min() + np.array([-1e-5, 0, 1e-5])
    for a, b, c in np.asarray(f(Z))[:9].reshape(3, 3, -1):
        assert np.abs(a - 2 * b + c).max() < 1e-10 < np.abs(a - c).max()


def test_a_tensor_product_leaves_out_what_other_smooths_have():
    f = Additive(X, [(0, 1), 0, (1, 2)], size=4)
    assert [place.stop - place.start for place in f.slices] == [12, 3, 12]
    assert np.linalg.matrix_rank(f(X)) == 27


def test_smooths_that_are_computed_together_keep_their_order():
    together, alone = Additive(X, [2, 0], size=4), [Additive(X, [j], size=4) for j in (2, 0)]
    assert error(together(NEW), np.hstack([f(NEW) for f in alone])) < 1e-13


def test_derivatives_in_the_points_and_in_the_training_inputs(f):
    direction = RNG.normal(size=X.shape)
    for function in (f, lambda Z: Additive(Z, **MODEL)(NEW)):
        tangent = jax.jvp(function, (X,), (direction,))[1]  # Some of these points are the end knots.
        assert error(tangent, finite_difference(function, X, direction, 1e-7)) < 1e-6


def test_traced_inputs(f):
    samples = np.stack([X, X, X])
    samples[1, :, 1], samples[2, 7, 0] = 3.0, np.nan

    def one(X):
        f = Additive(X, **MODEL)
        return f(NEW), f._is_valid(), f.penalty.terms[0].p

    B, valid, p = jax.jit(jax.vmap(one))(samples)
    assert error(B[0], f(NEW)) < 1e-13 and valid.tolist() == [True, False, False]
    assert np.array_equal(p[0], f.penalty.terms[0].p)


def test_timestamps_in_float32_and_few_distinct_values():
    steps = np.column_stack([np.arange(120) * 128, np.arange(120) % 2])
    stamps = (steps + np.array([1_700_000_000, 0])).astype(np.float32)  # These are exact.
    narrow, wide = Additive(stamps, [0, 1])(stamps), Additive(steps.tolist(), [0, 1])(steps)
    assert narrow.dtype == np.float32 and error(narrow, wide) < 2e-6
    assert np.linalg.matrix_rank(wide[:, 9:], 1e-10) == 1


def test_the_program_does_not_grow_with_the_smooths():
    def length(d):
        program = jax.make_jaxpr(lambda X: Additive(X, range(d))._columns(X))(np.zeros((50, d)))
        return str(program).count(" = ")

    assert length(2) == length(12)


def test_names_and_pickles(f, fit):
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcde"))
    named = Additive(frame, ["a", 1, ("c", -2)], "e", {"b": 24}, SIZE)
    assert named.smooth == f.smooth and np.array_equal(named(frame), f(X))
    with pytest.raises(ValueError, match="Column 'b' of `X` is at position 0, but was at 1"):
        named(frame[list("bacde")])
    with pytest.raises(ValueError, match="Column 'b' of `X` is at position 0"):
        tj.ridge(frame[list("bacde")], X[:, 0], 1.0, features=named)
    with pytest.raises(ValueError, match="names column 'z', but `X` has 0 of that name"):
        Additive(frame, ["z"])
    stored = pickle.dumps(fit)
    assert b"tikhojax.features" not in stored
    assert np.array_equal(pickle.loads(stored).predict(NEW), fit.predict(NEW))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(smooth=[]), "at least one column"),
        (dict(smooth=[5]), "names column 5, but `X` has 5 columns"),
        (dict(smooth=["a"]), "has no names"),
        (dict(smooth=[0.5]), "by position or by name"),
        (dict(smooth=[True, False]), "by position or by name"),
        (dict(smooth=[(0, 1), (1, 0)]), "twice"),
        (dict(smooth=[(0, 0)]), "distinct columns"),
        (dict(smooth=[(0, 1, 2, 3)], size=20), "160,000 features"),
        (dict(linear=[0]), "both `smooth` and `linear`"),
        (dict(linear=[1, 1]), "column 1 twice"),
        (dict(periods={1: 24}), "column 1, which is not in `smooth`"),
        (dict(periods={0: 0}), "must be positive"),
        (dict(periods={0: np.inf}), "one finite number"),
        (dict(periods=[24]), "must be a Mapping"),
        (dict(size=3), "at least 4"),
        (dict(size=[5, 5]), "one for each of the 1 smooths"),
        (dict(X=X[:1]), "at least two rows"),
        (dict(X=X + 0j), "real inputs"),
        (dict(X=X[:, 0]), r"shape \(n, d\)"),
        (dict(X=[[1], [1]]), "Column 0 of `X` is constant, so"),
        (dict(X=[[1], [np.nan]]), "Column 0 of `X` is nan in row 1"),
        (dict(X=[[2**60], [2**60 + 1]]), "constant once rounded to float64"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Additive(**dict(X=X, smooth=[0]) | arguments)


def test_other_columns_are_refused(f):
    for call in (f, lambda X: fitted(f, X, y)):
        with pytest.raises(ValueError, match="takes inputs of 5 columns"):
            call(X[:, :4])


def test_the_picture_holds_each_smooth_and_its_band(plot, fit):
    (w, covariance), axes = by_hand(), plot.terms(fit, X, color="red")
    assert [ax.get_ylabel() for ax in axes] == ["f(x0)", "f(x1)", "x3"]
    axes[0].figure.canvas.draw()
    for j, place in enumerate([slice(1, 6), slice(6, 11)]):
        (x, curve), rug = axes[j].lines[0].get_data(), axes[j].lines[1].get_xdata()
        B = design(np.tile(x[:, None], 5))[0][:, place]
        band = 2 * float(fit.noise) * np.sqrt(np.sum(B @ covariance[place, place] * B, 1))
        edge = axes[j].collections[0].get_paths()[0].vertices
        assert error(curve, B @ w[place]) < 1e-9 and axes[j].lines[0].get_color() == "red"
        assert error(np.array([np.ptp(edge[edge[:, 0] == at, 1]) for at in x]), 2 * band) < 1e-8
        assert len(rug) == len(X) and x[0] <= rug.min() and rug.max() <= x[-1]
        assert np.ptp(x) == pytest.approx([np.ptp(X[:, 0]), 24][j])
    Z = np.tile(X[0], (4, 1))  # The surface is nearly bilinear, so its extremes are at corners.
    Z[:, 2:4] = [(a, b) for a in axes[2].get_xlim() for b in axes[2].get_ylim()]
    corners, contours = design(Z)[0][:, 11:46] @ w[11:46], axes[2].collections[0]
    assert contours.zmax == pytest.approx(corners.max(), abs=0.05)


def test_the_picture_of_a_fit_with_no_posterior_and_its_errors(plot, fit):
    bare = dataclasses.replace(fit, _model=fit._model.replace(posterior=None))
    axes = plot.terms(bare, X)
    assert len(axes[0].lines) == 2 and not axes[0].collections
    with pytest.raises(ValueError, match="each of the 3 smooths, got 2"):
        plot.terms(fit, X, ax=axes[:2])
    with pytest.raises(ValueError, match="not a path"):
        plot.terms(fit[None], X)
    with pytest.raises(TypeError, match="Additive"):
        plot.terms(dataclasses.replace(fit, _model=fit._model.replace(features=None)), X)
