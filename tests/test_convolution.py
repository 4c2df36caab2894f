"""Convolutions, against `scipy.ndimage` and against the same problems with a dense X."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.sparse

import tikhojax as tj
from tikhojax import criteria, filters
from tikhojax._model.checks import Options
from tikhojax._solvers.gather import gather
from tikhojax.operators import Convolution
from tikhojax.penalties import Difference

from .helpers import check_derivatives, direct_ridge, error, no_compiling

MODES = {"reflect": "reflect", "periodic": "wrap", "zero": "constant"}
SHAPE, N = (6, 5), 30
EVEN = np.outer([1, 5, 1], [1, 2, 9, 2, 1]) / 100 + np.outer([1, 0, 1], [0, 1, 0, 1, 0]) / 50
SKEW = np.array([[0.1, 0.5], [0.25, 0.05], [0.0, 0.12]])
LAMS = np.array([1e-5, 1e-3, 0.1])


def dense(psf, shape, boundary):
    images = np.eye(np.prod(shape)).reshape(-1, *shape)
    return np.stack([scipy.ndimage.convolve(x, psf, mode=MODES[boundary]).ravel() for x in images], 1)


def differences(order, shape, periodic):
    n = np.prod(shape)
    images = np.eye(n).reshape(n, *shape)
    if order == 0:
        return np.eye(n)
    wrapped = lambda i: np.pad(images, [(0, order * periodic * (j == i)) for j in range(images.ndim)], "wrap")  # noqa: E731
    return np.hstack([np.diff(wrapped(i), order, i).reshape(n, -1) for i in range(1, images.ndim)]).T


def hat(X, L, a, intercept):
    w, b = direct_ridge(X, np.eye(len(X)), a, intercept=intercept, L=L)
    return X @ w + b


@pytest.mark.parametrize("boundary", MODES)
@pytest.mark.parametrize(
    "shape, size", [((7,), (4,)), ((3,), (11,)), ((23, 4), (3, 10)), ((3, 1, 4), (2, 3, 3))], ids=str
)
def test_products_are_those_of_ndimage(rng, boundary, shape, size):
    psf = rng.standard_normal(size)
    A, X = Convolution(psf, shape, boundary), dense(psf, shape, boundary)
    both = jax.jit(lambda A, eye: (A @ eye, A.adjoint(eye)))(A, np.eye(len(X)))
    assert error(both, (X, X)) < 1e-14


def test_it_serves_wherever_an_operator_does(rng):
    A, X, y = Convolution(SKEW.tolist(), list(SHAPE), "zero"), dense(SKEW, SHAPE, "zero"), rng.normal(size=N)
    assert error(A.mv(np.arange(N)), X @ np.arange(N)) < 1e-14
    penalty = pickle.loads(pickle.dumps(tj.penalties.Matrix(A)))
    assert error(penalty(y), X @ y) < 1e-14
    assert Convolution(EVEN.astype(np.float32), SHAPE).mv(y).dtype == np.float64
    for arguments, message in [
        ((EVEN, 30), "an axis for each"),
        ((EVEN, SHAPE, "wrap"), "`boundary` must be"),
        ((1j * EVEN, SHAPE), "must be real"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            Convolution(*arguments)
    with pytest.raises(ValueError, match="must be flat"):
        A @ y.reshape(SHAPE)
    for call in (
        lambda: tj.spectral(A, y, filters.Cutoff(0.1)),
        lambda: tj.decompose(Convolution(EVEN, SHAPE)),
    ):
        with pytest.raises(TypeError, match="matrix-free"):
            call()


def test_symmetry_is_read_to_rounding():
    bell = np.exp(-(np.linspace(-3.3, 3.3, 23) ** 2))
    assert Convolution(bell, 40).symmetric and Convolution([0, 1, 2, 1], 9).symmetric
    assert not Convolution([1, 1], 9).symmetric and not Convolution([1, 2, 1 + 1e-9], 9).symmetric
    assert not Convolution(np.eye(3), SHAPE).symmetric
    assert error(Convolution([3, 4, 1], 3, symmetric=True) @ [0, 1, 0], [2, 4, 2]) < 1e-14


@pytest.mark.parametrize("order, shape", [(3, (2,)), (2, SHAPE)])
def test_periodic_differences(order, shape):
    L, penalty = differences(order, shape, True), Difference(order, shape, periodic=True)
    assert error(jax.jit(jax.vmap(penalty))(np.eye(L.shape[1])).T, L) == 0
    assert penalty._known_free(L.shape[1]) == L.shape[1] - np.linalg.matrix_rank(L) == 1


def test_periodic_differences_of_a_wide_design_keep_their_closing_term():
    options = Options(penalty=Difference(1, periodic=True))
    assert not gather(np.ones((2, 2100)), [0, 1], "ridge", options).plan.dual


EXACT = {
    "cosines": (EVEN, SHAPE, "reflect", 0, True),
    "a constant that nothing sees": (EVEN[..., None] * [1, 3, 1], (3, 2, 5), "reflect", 1, True),
    "Fourier": (SKEW, SHAPE, "periodic", 2, False),
    "null modes": (np.array([0.5, 0, -0.5]), (N,), "periodic", 1, False),
}


@pytest.mark.parametrize("name", EXACT)
def test_ridge_and_its_scores_are_exact(rng, name):
    psf, shape, boundary, order, intercept = EXACT[name]
    periodic, y, rows = boundary == "periodic", rng.normal(size=(N, 2)) + 1, rng.normal(size=(3, N))
    X, L = dense(psf, shape, boundary), differences(order, shape, periodic)
    options = {"penalty": Difference(order, shape, periodic) if order else None, "intercept": intercept}

    class Mine(criteria.Criterion):
        def __call__(self, fit):
            return jnp.sum(fit.leverage * fit.residual**2) + fit.squared_norm

    @jax.jit
    def run(A, y):
        scores = criteria.GCV(), criteria.LOO(), criteria.Evidence(), Mine()
        fit = tj.ridge(A, y, np.append(LAMS, 0), **options)
        return fit, fit.dof, fit.noise, fit.predict_std(rows, 1.0), [
            tj.evaluate(A, y, LAMS, score, per_target=True, **options) for score in scores
        ]  # fmt: skip

    fit, dof, noise, std, scores = run(Convolution(psf, shape, boundary), y)
    assert not fit.status.any()
    A = X - intercept * X.mean(0)
    w, null = np.linalg.pinv(A, 1e-12) @ y, scipy.linalg.null_space(A, 1e-12)
    assert error(fit.coef[3], w - null @ scipy.linalg.pinv(L @ null, atol=1e-9) @ L @ w) < 1e-10
    for i, a in enumerate(N * LAMS):
        (w, b), H = direct_ridge(X, y, a, intercept=intercept, L=L), hat(X, L, a, intercept)
        r, h, kept = y - H @ y, np.diag(H)[:, None], np.linalg.eigvalsh(np.eye(N) - H)
        kept = kept[kept > 1e-10]
        variance, x = np.sum(y * r, 0) / len(kept), rows - intercept * X.mean(0)
        spread = np.diag(x @ np.linalg.pinv(A.T @ A + a * L.T @ L, 1e-12) @ x.T) + intercept / N
        expected = [
            np.mean(r**2, 0) / (1 - h.mean()) ** 2,
            np.mean((r / (1 - h)) ** 2, 0),
            (len(kept) * (1 + np.log(2 * np.pi * variance)) - np.log(kept).sum()) / (2 * N),
            np.sum(h * r**2, 0) + np.sum((L @ w) ** 2, 0),
        ]
        ours = fit.coef[i], fit.intercept[i] + 1, dof[i], noise[i], std[i, :, 0], *(s[i] for s in scores)
        theirs = w, b + 1, h.sum(), variance**0.5, spread**0.5, *expected
        assert max(map(error, ours, theirs)) < 1e-9


def test_filters_and_bounds(rng):
    A, X = Convolution(SKEW, SHAPE, "periodic"), dense(SKEW, SHAPE, "periodic")
    penalty, L = Difference(2, SHAPE, periodic=True), differences(2, SHAPE, True)
    y = X @ np.cumsum(rng.normal(size=SHAPE), 0).ravel() + 0.1 * rng.normal(size=N)

    @jax.jit
    def run(A, y):
        twice = filters.IteratedTikhonov(1e-3)
        bounded = tj.morozov(A, y, 0.1, penalty=penalty), tj.ivanov(A, y, 2.0, penalty=penalty)
        return tj.spectral(A, y, twice, penalty=penalty), tj.evaluate(A, y, twice, penalty=penalty), *bounded

    fit, gcv, *bounded = run(A, y)
    left = np.linalg.matrix_power(np.eye(N) - hat(X, L, 0.03, False), 2)
    expected = y - left @ y, N - left.trace(), N * np.sum((left @ y) ** 2) / left.trace() ** 2
    assert max(map(error, (fit.predict(A), fit.dof, gcv), expected)) < 1e-10
    w, v = (direct_ridge(X, y, N * fit.lam, L=L)[0] for fit in bounded)
    ours = bounded[0].coef, bounded[1].coef, np.mean((X @ w - y) ** 2) ** 0.5, np.linalg.norm(L @ v)
    assert max(map(error, ours, (w, v, 0.1, 2.0))) < 1e-10


def test_many_modes_are_condensed_with_no_loss(rng):
    n, psf = 2**17 + 1000, np.array([1, 4, 6, 4, 1]) / 16
    y, lams = np.sin(np.arange(n) / 99) + 0.1 * rng.normal(size=n), np.geomspace(1e-12, 1e12, 9)
    gcv = tj.evaluate(Convolution(psf, n, "periodic"), y, lams, penalty=Difference(2, periodic=True))
    angles = np.pi * np.fft.fftfreq(n)
    rough = n * lams[:, None] * (2 * np.sin(angles)) ** 4
    left = rough / (np.cos(angles) ** 8 + rough)
    expected = np.mean(np.abs(left * np.fft.fft(y)) ** 2, 1) / n / left.mean(1) ** 2
    np.testing.assert_allclose(gcv, expected, rtol=1e-10)


def test_derivatives_of_scores_and_filters(rng):
    penalty = Difference(1, SHAPE)

    def function(x):
        psf, y, lam = x
        A = Convolution(psf, SHAPE, symmetric=True)
        fit, other = tj.ridge(A, y, lam, penalty=penalty), tj.spectral(A, y, filters.DualTikhonov(lam))
        score = tj.evaluate(A, y, lam, criteria.Evidence(), penalty=penalty)
        return jnp.hstack([fit.coef, fit.dof, fit.noise, other.coef, 10 * score])

    check_derivatives(function, (SKEW, rng.normal(size=N), 1e-3))


def test_a_psf_that_was_found_symmetric_may_change(rng):
    A, y, skew = Convolution(EVEN, SHAPE), rng.normal(size=N), rng.normal(size=EVEN.shape)
    moved = lambda t: eqx.tree_at(lambda A: A.psf, A, EVEN + t * skew)  # noqa: E731
    up, down = (direct_ridge(dense(EVEN + t * skew, SHAPE, "reflect"), y, 0.03)[0] for t in (1e-6, -1e-6))
    solve = jax.jit(lambda t: jax.jvp(lambda t: tj.ridge(moved(t), y, 1e-3).coef, (t,), (1.0,)))
    assert error(solve(0.0)[1], (up - down) / 2e-6) < 1e-7
    assert np.isnan(solve(1e-9)[0]).all()
    with pytest.raises(NotImplementedError, match="only found to be symmetric"):
        jax.eval_shape(jax.grad(lambda t: tj.evaluate(moved(t), y, 1e-3)), 0.0)


def test_float32_at_the_size_of_a_photograph(rng):
    shape, bell = (256, 200), np.exp(-(np.arange(-20, 21) ** 2) / 18)
    psf, image = np.outer(bell, bell) / bell.sum() ** 2, np.kron(rng.uniform(size=(8, 8)), np.ones((32, 25)))
    blur = lambda w: scipy.ndimage.convolve1d(scipy.ndimage.convolve1d(w, bell, 0), bell, 1) / bell.sum() ** 2  # noqa: E731
    y, A = blur(image) + 0.01 * rng.normal(size=shape), Convolution(psf.astype(np.float32), shape)
    best = tj.select(A, y.ravel().astype(np.float32), penalty=Difference(1, shape))
    assert best.fit.coef.dtype == np.float32 and not best.at_edge
    with no_compiling():
        other = Convolution(2 * psf.astype(np.float32), shape)
        tj.select(other, image.ravel().astype(np.float32), penalty=Difference(1, shape))

    corner = np.zeros(shape)
    corner[0, 0] = 1
    h, c = scipy.fft.dctn(blur(corner)) / scipy.fft.dctn(corner), scipy.fft.dctn(y, norm="ortho")
    omega = np.add.outer(*(2 - 2 * np.cos(np.pi * np.arange(k) / k) for k in shape))
    left = lambda t: np.exp(t) * omega / (h**2 + np.exp(t) * omega)  # noqa: E731
    gcv = scipy.optimize.minimize_scalar(
        lambda t: np.mean((left(t) * c) ** 2) / left(t).mean() ** 2, bounds=(-12, 0)
    )
    a = float(best.parameter) * y.size
    assert abs(np.log(a) - gcv.x) < 0.02 and abs(best.score / gcv.fun - 1) < 1e-5
    assert error(best.fit.coef, scipy.fft.idctn(h * c / (h**2 + a * omega), norm="ortho").ravel()) < 1e-5
    assert error(pickle.loads(pickle.dumps(best.fit)).dof, np.sum(1 - left(np.log(a)))) < 1e-5
    with pytest.warns(tj.TroubleWarning, match="UNRESOLVED"):
        tj.ridge(A, y.ravel(), 0.0)


def test_folds_are_fitted_by_products(rng):
    y, X, penalty = rng.normal(size=N), dense(EVEN, SHAPE, "reflect"), Difference(1, SHAPE)
    L, expected = differences(1, SHAPE, False), np.empty(N)
    for fold in np.arange(N).reshape(5, -1):
        s = ~np.isin(np.arange(N), fold)
        expected[fold] = X[fold] @ direct_ridge(X, y, 0.03, s, L=L)[0]
    assert error(tj.cross_predict(Convolution(EVEN, SHAPE), y, 1e-3, penalty=penalty), expected) < 1e-9


def blurred_patches(rng, boundary, side=48):
    """Too large for a Krylov basis to be kept whole."""
    bell = np.exp(-(np.arange(-4, 5) ** 2) / 4.5) / 3.75
    B = scipy.ndimage.convolve1d(np.eye(side), bell, 0, mode=MODES[boundary])
    image = np.kron(np.maximum(rng.uniform(-1, 1, (4, 4)), 0), np.ones((side // 4,) * 2))
    y = (B @ image @ B.T).ravel() + 0.01 * rng.normal(size=side**2)
    return Convolution(np.outer(bell, bell), (side, side), boundary), np.kron(B, B), y


@pytest.mark.parametrize("order", [0, 2])
def test_the_transform_preconditions_lsqr(rng, order):
    """Without it, `max_steps` would not be enough."""
    A, X, y = blurred_patches(rng, "zero" if order else "reflect")
    s = rng.uniform(0.5, 2, len(y)) * (rng.uniform(size=len(y)) > 0.05)
    options = {"penalty": Difference(order, (48, 48)) if order else None, "intercept": not order}
    fit = tj.ridge(A, np.where(s > 0, y, np.nan), 1e-5 / s.sum(), sample_weight=s, max_steps=300, **options)
    X, L = X - (not order) * (s @ X) / s.sum(), scipy.sparse.csr_array(differences(order, (48, 48), False))
    assert (
        error(fit.coef, scipy.linalg.solve(X.T * s @ X + 1e-5 * L.T @ L, X.T @ (s * y), assume_a="pos"))
        < 1e-8
    )


@pytest.mark.parametrize("boundary", ["reflect", "zero"])
def test_a_non_negative_image(rng, boundary):
    A, X, y = blurred_patches(rng, boundary, 16)
    L, lams = differences(1, (16, 16), False), np.array([1e-4, 1e-2])
    solve = lambda y: tj.tikhonov(A, y, lams / 256, bounds=(0, None), penalty=Difference(1, (16, 16))).coef  # noqa: E731
    v = rng.normal(size=256)
    found, slopes = jax.jit(lambda y: jax.jvp(solve, (y,), (v,)))(y)
    for w, slope, a in zip(found, slopes, lams, strict=True):
        stacked = np.vstack([X, a**0.5 * L])
        expected = scipy.optimize.nnls(stacked, np.pad(y, (0, len(L))))[0]
        assert error(w, expected) < 1.5e-8 and np.array_equal(w > 0, expected > 0)
        assert error(slope[w > 0], np.linalg.lstsq(stacked[:, w > 0], np.pad(v, (0, len(L))))[0]) < 1e-6
