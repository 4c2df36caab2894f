"""Write a release's archive: copy this folder into a checkout of it, and run `python -m tests.stored.make`.

Only 11e21ba may write format 0, and only d7f8d3d format 1. Use the oldest JAX that is supported, whose
pickles the later ones open. A `Dictionary` of lambdas or of functions such as `jnp.sin` is left out: those
releases cannot pickle it.

A sample is (its label, the object, the argument of its questions), and then perhaps which questions to ask.
Its public attributes are always read.
"""

import dataclasses
import operator
import pickle
import pickletools
import zipfile
from unittest import mock

import jax
import numpy as np
import pandas as pd
import scipy.sparse
from jax.experimental.sparse import BCOO

import tikhojax as tj
from tikhojax import criteria, datasets, features, filters, kernels, losses, metrics, penalties, theory
from tikhojax import sklearn as estimators

from . import answers as own
from .answers import ARCHIVES, LABELS, LAMS, QUESTIONS, X, Y, ask, made_up, read

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)

FORMAT = tj.storage.FORMAT if hasattr(tj, "storage") else 0

# Few shapes, so that the test compiles few programs.
NEW, TARGETS, CLASSES = made_up(2, 4, 3), made_up(3, 12, 2), np.arange(12) % 3
WIDE, WIDE_NEW = made_up(4, 12, 14), made_up(5, 4, 14)
MANY, MANY_Y = made_up(6, 2050, 3), made_up(7, 2050)
TWIN, STEEP = X[:, [0, 1, 1]], np.c_[X[:, :2], X[:, 1] + 1e-5 * X[:, 2]]
WEIGHTS, L = np.arange(12.0) % 4, np.array([[1.0, -2.0, 0.0], [0.0, 1.0, 0.5]])
SPARSE, STACK = scipy.sparse.csr_array(X * (X > -0.5)), np.stack([X, X**2, X + 1])
RBF, KEY = kernels.RBF(1.3), jax.random.key(0)
NYSTROM, FOURIER = features.Nystrom(RBF, X[:5]), features.RandomFourier(RBF, 3, 6, KEY)
SOME_FREE = penalties.Diagonal(np.arange(14.0) % 5)


def ridge(X=X, y=Y, lam=0.1, **options):
    return tj.ridge(X, y, lam, **{"intercept": True} | options)


# Format 0.


def fits():
    yield "cholesky", ridge(), NEW
    yield "no intercept", ridge(intercept=False), NEW
    yield "fell back to the svd", ridge(STEEP, lam=1e-13), NEW
    yield "path", ridge(lam=LAMS), NEW
    for method in ("cholesky", "gram", "svd", "cg"):
        yield f"method {method}", ridge(method=method), NEW
    yield "path by cholesky", ridge(lam=LAMS, method="cholesky"), NEW
    yield "wide", ridge(WIDE), WIDE_NEW
    yield "wide path", ridge(WIDE, lam=LAMS), WIDE_NEW
    yield "wide with free columns", ridge(WIDE, penalty=SOME_FREE), WIDE_NEW
    yield "kernel", ridge(kernel=RBF), NEW
    yield "kernel with weights", ridge(kernel=RBF, sample_weight=WEIGHTS), NEW
    yield "kernel cg", ridge(kernel=RBF, method="cg"), NEW
    yield "spline", ridge(X[:, :1], kernel=kernels.CubicSpline()), NEW[:, :1]
    yield "precomputed", ridge(RBF(X, X), kernel=kernels.Precomputed()), np.asarray(RBF(NEW, X))
    yield "weights", ridge(sample_weight=WEIGHTS), NEW
    yield "prior mean", ridge(prior_mean=np.array([1.0, -2.0, 0.5])), NEW
    yield "per target", ridge(y=TARGETS, lam=LAMS[:2], per_target=True), NEW
    yield "complex", ridge(X + 1j * X[::-1], Y + 1j * Y[::-1]), NEW + 0.5j
    yield "float32", ridge(np.float32(X), np.float32(Y)), np.float32(NEW)
    yield "rank deficient at zero", ridge(TWIN, lam=0.0), np.r_[NEW[:2], NEW[2:, [0, 1, 1]]]
    yield "infinite lam", ridge(lam=np.inf), NEW
    yield "bad entry", jax.jit(lambda lam: ridge(lam=lam))(LAMS * [-1, 1, 1]), NEW
    yield "diagonal", ridge(penalty=penalties.Diagonal(np.array([0.0, 1.0, 2.0]))), NEW
    yield "difference", ridge(penalty=penalties.Difference(1)), NEW
    yield "matrix", ridge(penalty=penalties.Matrix(L)), NEW
    yield "sparse matrix", ridge(penalty=penalties.Matrix(scipy.sparse.csr_array(L))), NEW
    yield "sparse X", ridge(SPARSE), NEW
    yield "polynomial features", ridge(features=features.Polynomial(2, constant=False)), NEW
    yield "nystrom", ridge(features=NYSTROM), NEW
    yield "streamed nystrom", ridge(MANY, MANY_Y, features=NYSTROM), NEW
    yield "random fourier", ridge(features=FOURIER), NEW
    yield "from a summary", ridge(tj.summarize(X, Y), None), NEW
    yield "from a spectrum", tj.ridge(tj.decompose(X, intercept=True), Y, LAMS), NEW
    yield "vmap over lam", jax.vmap(lambda lam: ridge(lam=lam))(LAMS), NEW
    yield "vmap over X", jax.vmap(ridge)(STACK), NEW
    yield "kernel vmap over X", jax.vmap(lambda X: ridge(X, kernel=RBF))(STACK), NEW
    yield "spectral", tj.spectral(X, Y, filters.Cutoff(5 * LAMS), intercept=True), NEW
    yield "logistic", tj.tikhonov(X, LABELS, LAMS, loss=losses.Logistic(), intercept=True), NEW
    yield "softmax", tj.tikhonov(X, CLASSES, 0.1, loss=losses.Softmax(3), intercept=True), NEW
    yield "bounds", tj.tikhonov(X, Y, 0.1, bounds=(0, None)), NEW
    yield "ivanov", tj.ivanov(X, Y, 0.05), NEW
    yield "morozov", tj.morozov(X, X[:, 0] + 0.1 * Y, 0.3), NEW
    yield "gradient descent", tj.gradient_descent(X, Y, 0.1, (1, 3, 9)), NEW
    yield "conjugate gradient", tj.conjugate_gradient(X, Y, 0.1, (1, 2, 3), kernel=RBF), NEW


def selections():
    y, groups = X[:, 0] + 0.5 * Y, penalties.Groups([0, 0, 1], np.array([[1.0, 1.0], [0.1, 10.0]]))
    yield "grid", tj.select(X, y, LAMS, intercept=True), NEW
    yield "no grid", tj.select(X, y, intercept=True), NEW
    yield "k-fold", tj.select(X, y, LAMS, criteria.KFold(3), intercept=True), NEW
    yield "groups", tj.select(X, y, LAMS, intercept=True, penalty=groups), NEW
    yield "kernel", tj.select(X, y, LAMS, intercept=True, kernel=RBF), NEW


def tuned():
    yield "dict", tj.tune(lambda p: p["a"] + 4 / p["a"], {"a": 30.0}, max_steps=20), None
    yield "kernel", tj.tune(lambda k: k.lengthscale + 4 / k.lengthscale, RBF, max_steps=20), None


def spectra():
    yield "tall", tj.decompose(X, intercept=True), Y
    yield "rank deficient", tj.decompose(TWIN, intercept=True), Y
    yield "wide by the gram matrix", tj.decompose(WIDE, intercept=True), Y
    yield "wide by the svd", tj.decompose(WIDE * np.geomspace(1, 1e-6, 14), intercept=True), Y
    yield "kernel", tj.decompose(X, intercept=True, kernel=RBF), Y
    yield "penalty", tj.decompose(X, intercept=True, penalty=penalties.Difference(1)), Y
    yield "weights", tj.decompose(X, intercept=True, sample_weight=WEIGHTS), Y
    yield "streamed nystrom", tj.decompose(MANY, features=NYSTROM), MANY_Y
    yield "vmap", jax.vmap(lambda X: tj.decompose(X, intercept=True))(STACK), Y


def summaries():
    yield "plain", tj.summarize(X, Y), (True, NEW, {})
    yield "weights", tj.summarize(X, Y, sample_weight=WEIGHTS), (True, NEW, {})
    summary = tj.summarize(X, Y, features=features.Polynomial(2), penalty=penalties.Difference(1))
    yield "features and penalty", summary, (False, NEW, dict(degree=2, order=1))


def named(argument, *things, **others):
    pairs = [(type(thing).__name__, thing) for thing in things]
    return [(name.replace("_", " "), thing, argument) for name, thing in [*pairs, *others.items()]]


def options():
    k, f, p, c, linear = kernels, filters, penalties, criteria, kernels.Linear()
    simple = RBF, k.Exponential(0.7), k.Matern(np.array([1.0, 2.0, 0.5]), 2.5), linear, k.Polynomial(3, 0.5)
    combined = dict(sum=RBF + linear, product=RBF * linear, multiple=2.5 * RBF, nested=(RBF + linear) * 2.0)
    yield "kernel", named(NEW, *simple, k.Precomputed(), **combined) + named(NEW[:, :1], k.CubicSpline())
    maps = features.Dictionary(operator.neg, abs), features.Polynomial(2), NYSTROM, FOURIER
    yield "features", named(NEW, *maps)
    simple = p.Diagonal(LAMS), p.Groups([0, 1, 0], LAMS[:2]), p.Difference(2), p.Matrix(L)
    sparse = dict(sparse=p.Matrix(scipy.sparse.csr_array(L)), BCOO=p.Matrix(BCOO.fromdense(L)))
    yield "penalty", named(NEW[0], *simple, **sparse) + named(Y, image=p.Difference(1, (3, 4)))
    simple = losses.Squared(), losses.Huber(0.4), losses.Absolute(), losses.Logistic(), losses.Hinge()
    pair = X[:, 0], LABELS
    yield "loss", named(pair, *simple, losses.SquaredHinge()) + named((X, CLASSES), losses.Softmax(3))
    yield "metric", named(None, metrics.R2(), metrics.Correlation(), metrics.ErrorRate())
    simple = f.Tikhonov(0.1), f.IteratedTikhonov(0.1, 3), f.DualTikhonov(0.1), f.Cutoff(0.05), f.Truncated(2)
    steps = f.GradientFlow(2.0), f.Landweber(3, 0.5), f.Nu(3, 1.5), f.ConjugateGradient(2)
    yield "filter", named(None, *simple, *steps, f.MinimalResidual(2), path=f.Tikhonov(LAMS))
    simple = c.LOO(), c.ApproximateLOO(), c.GCV(), c.Evidence(), c.UPRE(0.5), c.Discrepancy(0.7), c.LCurve()
    held_out = dict(
        KFold_with_ids=c.KFold(3, np.arange(12) ** 2 % 5 % 3),
        KFold_with_a_key=c.KFold(3, key=KEY),
        GCV_with_a_key=c.GCV(4, jax.random.PRNGKey(1)),
        Holdout_with_a_metric=c.Holdout(NEW, Y[:4], WEIGHTS[1:5], metric=metrics.R2()),
        sparse_Holdout=c.Holdout(scipy.sparse.csr_array(NEW), Y[:4], metric=losses.Huber(0.4)),
    )
    yield "criterion", named(None, *simple, c.QuasiOptimality(), c.KFold(3), **held_out)


def results():
    return named(
        None,
        theory.diagnose(X, Y),
        theory.excess_risk(X, Y, 0.5, (X + 0.1, Y, X[:, 0])),
        theory.loss_constants(losses.Hinge(), 1.0),
        theory.operation_counts(100, 10, 5),
        theory.sample_error_bound(losses.Hinge(), 1.0, 100, 3),
        datasets.shaw(4),
        datasets.regression(6, LAMS, KEY),
        datasets.noisy_function(6, KEY),
        criteria.Diagnostics(*LAMS, 12.0, Y, Y**2, WEIGHTS),
        tj.Status.NOT_CONVERGED,
    )


def fitted_estimators():
    e, frame = estimators, pd.DataFrame(X, columns=list("abc"))
    logistic = dict(Cs=3, cv=2, l1_ratios=(0,), scoring="neg_log_loss")
    return named(
        NEW,
        e.Ridge(0.5).fit(X, Y),
        e.RidgeCV(store_cv_results=True).fit(X, Y),
        e.RidgeClassifierCV().fit(X, np.array(list("xyz"))[CLASSES]),
        e.KernelRidgeCV(kernel="rbf", fit_intercept=True).fit(X, Y),
        e.LogisticRegressionCV(**logistic, use_legacy_attributes=False).fit(X, CLASSES),
        legacy_logistic=e.LogisticRegressionCV(**logistic, use_legacy_attributes=True).fit(X, LABELS),
        named_columns=e.Ridge().fit(frame, TARGETS),
        not_fitted=e.RidgeCV(alphas=LAMS, cv=3),
    )


def format_0():
    yield from {"Fit": fits(), "Selection": selections(), "Tuned": tuned(), "Spectrum": spectra()}.items()
    yield from {"Summary": summaries(), "result": results(), "estimator": fitted_estimators()}.items()
    yield from options()
    yield "operator", [("blur", datasets.blur((3, 4), 0.8), Y)]


# Format 1. Compiling is nearly all of the test's time, so a variant is asked only what tells it apart.

ALL = "predict", "predict_std", "predict_cov", "dof", "noise"
STD, MEAN = ("predict", "predict_std", "noise"), ("predict",)
COUNTS, SIGNAL, PSF = np.round(3 + 3 * Y), made_up(9, 12), np.array([0.2, 0.6, 0.2])
SMOOTH, PIXELS = penalties.Difference(1), np.eye(12)[::3]


def blocks(d):
    """(X, y, new rows). X is centred without rounding to blocks of 4 columns, so its factors compress."""
    B = np.kron(np.eye(65), np.round(8 * made_up(10, 4, 4)) + 8 * np.eye(4))[:d, :d]
    return np.r_[B, -B, np.zeros((1024 - 2 * d, d))] + np.arange(d) % 3, made_up(11, 1024), made_up(12, 4, d)


def factor_of(fit):
    return fit._model.posterior.factor


def linear_fits():
    """Those whose posterior is `FromFactor`."""
    yield "cholesky", ridge(), NEW, ALL
    yield "fell back to the svd", ridge(STEEP, lam=1e-13), NEW, ALL
    yield "rank deficient at zero", ridge(TWIN, lam=0.0), np.r_[NEW[:2], NEW[2:, [0, 1, 1]]], STD
    yield "infinite lam", ridge(lam=np.inf), NEW, ALL
    yield "weights", ridge(sample_weight=WEIGHTS), NEW, ALL
    yield "prior mean", ridge(prior_mean=np.array([1.0, -2.0, 0.5])), NEW, ALL
    yield "named columns", ridge(pd.DataFrame(X, columns=list("abc"))), NEW, MEAN
    path = *ALL, "[1].predict_std"
    yield "path", ridge(lam=LAMS), NEW, path
    yield "path by the svd", ridge(lam=LAMS, method="svd"), NEW, path
    yield "bad entry", jax.jit(lambda lam: ridge(lam=lam))(LAMS * [-1, 1, 1]), NEW, path
    yield "from a summary", ridge(tj.summarize(X, Y), None, LAMS), NEW, path
    yield "per target", ridge(y=TARGETS, lam=LAMS[:2], per_target=True, intercept=False), NEW, STD
    yield "complex", ridge(X + 1j * X[::-1], Y + 1j * Y[::-1]), NEW + 0.5j, STD
    free = penalties.Diagonal(np.array([0.0, 1.0, 2.0]))
    yield "free column by cholesky", ridge(penalty=free), NEW, (*STD, "dof")
    yield "free column by the svd", ridge(penalty=free, method="svd"), NEW, (*STD, "dof")
    groups = penalties.Groups([0, 0, 1], np.array([2.0, np.inf]))
    yield "a group switched off", ridge(penalty=groups), NEW, (*STD, "predict by group")
    yield "nystrom", ridge(features=NYSTROM), NEW, ALL
    yield "streamed nystrom", ridge(MANY, MANY_Y, features=NYSTROM), NEW, ALL
    yield "own features", ridge(features=own.embedded), NEW, MEAN
    yield "vmap over lam", jax.vmap(lambda lam: ridge(lam=lam))(LAMS), NEW, (*STD, "dof")
    yield "vmap over X", jax.vmap(ridge)(STACK), NEW, (*STD, "dof", "[1].predict_std")


def large_fits():
    """A Cholesky factor is inverted up to a side of 256. A partial factor holds the Gram matrix instead."""
    for d in (256, 257):
        A, y, new = blocks(d)
        fit = ridge(A, y)
        assert factor_of(fit).triangular
        yield f"cholesky of side {d}", fit, new, ALL if d == 257 else STD
    fit = ridge(A, y, method="gram")
    assert not factor_of(fit).triangular
    yield "eigenvectors of side 257", fit, new, ALL

    with mock.patch.multiple("tikhojax._plan.plan", _SHIFTS_FROM=0, _SHIFTS_EACH=257):
        path = ridge(A, y, LAMS)
        chosen = tj.select(A, y, LAMS, criteria.Holdout(new, Y[:4]), intercept=True).fit
    for label, fit in {"partial path": path, "partial at one lam": chosen}.items():
        assert factor_of(fit).kind[-1] == tj._linear.factor.UNEXPLORED, label
        yield label, fit, new, ALL if fit is path else STD


def dual_fits():
    """Those whose posterior is `FromData`."""
    yield "wide", ridge(WIDE), WIDE_NEW, ALL
    yield "wide path with free columns", ridge(WIDE, lam=LAMS, penalty=SOME_FREE), WIDE_NEW, STD
    yield "kernel", ridge(kernel=RBF), NEW, ALL
    yield "kernel at infinite lam", ridge(kernel=RBF, lam=np.inf), NEW, ALL
    yield "kernel path with weights", ridge(lam=LAMS, kernel=RBF, sample_weight=WEIGHTS), NEW, STD
    yield "kernel vmap over X", jax.vmap(lambda X: ridge(X, kernel=RBF))(STACK), NEW, STD
    yield "own kernel", ridge(kernel=own.Bell(1.5, 2)), NEW, MEAN
    yield "spline", ridge(X[:, :1], kernel=kernels.CubicSpline()), NEW[:, :1], STD
    given = dict(kernel=kernels.Precomputed())
    yield (
        "precomputed",
        ridge(RBF(X, X), **given),
        np.asarray(RBF(NEW, X)),
        (*MEAN, "predict_std with a prior"),
    )
    both = [np.stack([RBF(A, X), A @ X.T]) for A in (X, NEW)]
    fit = ridge(both[0], penalty=penalties.Groups([0, 1], LAMS[1:]), **given)
    yield "stack of kernels", fit, both[1], (*MEAN, "predict by group")

    A, y = MANY[:257], MANY_Y[:257]
    mapped = jax.vmap(lambda scale: ridge(A, y, kernel=kernels.RBF(scale)))(np.array([0.7, 1.3]))
    for label, fit in {"kept factor": ridge(A, y, kernel=RBF), "kept factors from vmap": mapped}.items():
        assert fit._model.posterior.kept is not None
        yield label, fit, NEW, ("predict_std",) if fit is mapped else ALL


def structured_fits():
    """Those whose posterior is `FromBands` or `FromTransform`."""
    identity, blur = scipy.sparse.eye_array(12), tj.operators.Convolution(PSF, 12)
    yield "whittaker", tj.ridge(identity, SIGNAL, 0.5, penalty=SMOOTH, sample_weight=WEIGHTS), PIXELS, ALL
    yield "banded spline", ridge(MANY[:130, :1], MANY_Y[:130], kernel=kernels.CubicSpline()), NEW[:, :1], STD
    yield "deconvolution", tj.ridge(blur, SIGNAL, LAMS, penalty=SMOOTH), PIXELS, ALL


def laplace_fits():
    """Those whose posterior is `FromHessian` or `FromRows`."""

    def smooth(loss, y, lam=0.1, X=X, **options):
        return tj.tikhonov(X, y, lam, loss=loss, intercept=True, **options)

    logistic = losses.Logistic()
    yield "logistic", smooth(logistic, LABELS), NEW, ALL
    yield "softmax", smooth(losses.Softmax(3), CLASSES), NEW, STD
    yield "gamma", smooth(losses.Gamma(), COUNTS + 1), NEW, (*STD, "dof")
    yield "logistic vmap over X", jax.vmap(lambda X: smooth(logistic, LABELS, X=X))(STACK), NEW, STD
    yield "poisson path with an offset", smooth(losses.Poisson(), COUNTS, LAMS, offset=X[:, 0] ** 2), NEW, ALL
    yield "kernel logistic", smooth(logistic, LABELS, kernel=RBF), NEW, STD
    basis = features.Additive(MANY[:130], [0, 1], [2], {1: 2.0}, size=5)
    counts = np.round(
        np.exp(1 + np.sin(3 * MANY[:130, 0]) + np.cos(np.pi * MANY[:130, 1]) + MANY_Y[:130] / 2)
    )
    options = dict(loss=losses.Poisson(), features=basis, penalty=basis.penalty, intercept=True)
    yield "additive", tj.select(MANY[:130], counts, **options).fit, NEW, (*STD, "dof")


def other_fits():
    yield "spectral", tj.spectral(X, Y, filters.Cutoff(5 * LAMS), intercept=True), NEW, (*MEAN, "dof")
    yield "ivanov", tj.ivanov(X, Y, 0.05, intercept=True), NEW, STD
    yield "bounds", tj.tikhonov(X, Y, 0.1, bounds=(0, None)), NEW, MEAN
    yield "sparse X", ridge(SPARSE), NEW, MEAN
    yield "gradient descent", tj.gradient_descent(X, Y, 0.1, (1, 3, 9)), NEW, MEAN
    for label, questions in {"cholesky": ALL, "kernel": ALL, "precomputed": MEAN}.items():
        stored, new, _ = read(f"Fit/{label}", 0)
        yield f"{label} from format 0", pickle.loads(stored), new, questions


def asking(questions, samples):
    return [(*sample, questions) for sample in samples]


READ = "eigenvalues", "eigenvectors", "rank", "ridge", "ridge.noise", "evaluate"


def more_spectra():
    def both(label, X, y=Y, questions=READ, **options):
        for route, method in {"fast": "auto", "stable": "svd"}.items():
            yield f"{label}, {route}", tj.decompose(X, intercept=True, method=method, **options), y, questions

    yield from both("tall", X, questions=tuple(QUESTIONS["Spectrum"]))
    yield "rank deficient", tj.decompose(TWIN, intercept=True), Y, READ
    yield "rank deficient, forced", tj.decompose(TWIN, intercept=True, method="gram"), Y, READ
    yield from both("wide", WIDE)
    yield from both("streamed nystrom", MANY, MANY_Y, features=NYSTROM)
    refined = tj.decompose(MANY, intercept=True, features=features.Nystrom(kernels.RBF(6.0), X[:5]))
    assert refined._factors.streamed.refine
    yield "streamed nystrom, refined", refined, MANY_Y, READ
    yield from both("spline", X[:, :1], kernel=kernels.CubicSpline())
    yield "kernel", tj.decompose(X, intercept=True, kernel=RBF), Y, READ
    yield "penalty and weights", tj.decompose(X, penalty=SMOOTH, sample_weight=WEIGHTS), Y, READ
    yield "vmap", jax.vmap(lambda X: tj.decompose(X, intercept=True))(STACK), Y, ("eigenvalues", "evaluate")


def stream(n, decay=1.0):
    """Rows wait until there are 64."""
    summary = tj.Summary.empty(3)
    for i in range(n):
        summary = summary.update(MANY[i] + 2, MANY_Y[i], 1.0 + i % 3, decay)
    return summary


def more_summaries():
    every, plain = tuple(QUESTIONS["Summary"]), (True, NEW, {})
    yield from asking(every, summaries())
    yield "decayed", tj.summarize(X, Y).update(MANY[:12], MANY_Y[:12], decay=0.5), plain, every
    yield "empty", stream(0), plain, ("merge.count", "merge with fresh rows", "update")
    yield "all rows pending", stream(12), plain, every
    yield "no row pending", stream(64), plain, every
    yield "decayed with rows pending", stream(122, 0.98), plain, every  # The update passes 128.
    yield "vmap", jax.vmap(lambda X: tj.summarize(X, Y))(STACK), plain, ("ridge", "merge.count")


def in_float32():
    """Each sample follows its kind. All are well conditioned."""
    narrow, every = kernels.RBF(0.6), tuple(QUESTIONS["Summary"])
    yield "Fit", "cholesky", ridge(), NEW, ALL
    yield "Fit", "path", ridge(lam=LAMS), NEW, ALL
    yield "Fit", "wide", ridge(WIDE), WIDE_NEW, ALL
    yield "Fit", "kernel", ridge(kernel=narrow), NEW, ALL
    yield "Fit", "nystrom", ridge(features=features.Nystrom(narrow, X[:5])), NEW, ALL
    yield "Fit", "logistic", tj.tikhonov(X, LABELS, 0.1, loss=losses.Logistic(), intercept=True), NEW, ALL
    yield "Spectrum", "tall", tj.decompose(X, intercept=True), Y, READ
    yield "Spectrum", "kernel", tj.decompose(X, intercept=True, kernel=narrow), Y, ("eigenvalues", "ridge")
    yield "Summary", "plain", tj.summarize(X, Y), (True, NEW, {}), every
    yield "Summary", "decayed with rows pending", stream(122, 0.98), (True, NEW, {}), every


def more_options():
    """Those that format 0 lacks."""
    from tikhojax._numerics.operator import ArrayOperator  # No public call leaves one in its result.

    p, blur = penalties, tj.operators.Convolution(PSF, 3, "periodic")
    operators = dict(
        on_the_host=own.OnHost(L), convolution=blur, array=ArrayOperator(L.shape, jax.numpy.array(L))
    )
    matrices = {f"Matrix_{label}": p.Matrix(L) for label, L in operators.items()}
    others = p.Quadratic(L.T @ L, 2), p.Sum([SMOOTH, p.Diagonal(LAMS)], [3.0, 1.0])
    yield "penalty", named(NEW[0], *others, periodic=p.Difference(1, periodic=True), **matrices)
    yield "penalty", named(Y, Matrix_of_lineax=p.Matrix(datasets.blur((3, 4), 0.8)))
    yield "features", named(NEW, features.Additive(X, [0], [1], size=5))
    yield "loss", named((X[:, 0], COUNTS + 1), losses.Gamma(), losses.Poisson())
    yield "metric", asking((), named(None, metrics.ArgmaxErrorRate()))


def format_1():
    for group in (linear_fits, large_fits, dual_fits, structured_fits, laplace_fits, other_fits):
        yield "Fit", group()
    yield "Selection", asking(("fit.predict", "fit.predict_std"), selections())
    yield from {"Tuned": tuned(), "Spectrum": more_spectra(), "Summary": more_summaries()}.items()
    yield from {"result": results(), "estimator": fitted_estimators()}.items()
    for kind, group in options():
        for label, *rest in group:  # Attributes tell all about most of those that are slow to ask.
            told = kind in ("filter", "metric", "criterion") and label not in (
                "KFold with ids",
                "sparse Holdout",
            )
            yield kind, [(label, *rest, () if told else None)]
    yield from more_options()
    yield "operator", [("blur", datasets.blur((3, 4), 0.8), Y)]
    with jax.enable_x64(False):  # This holds while the samples are asked, too.
        for kind, label, *rest in in_float32():
            yield kind, [(f"{label} without x64", *rest)]


def attributes(thing):
    """The dotted names of the public data in `thing`. It is [""] for what is data itself."""
    if isinstance(thing, tj.Status):
        return ["name", "value"]
    if hasattr(thing, "get_params"):
        names = list(vars(thing))
    elif type(thing).__module__.partition(".")[0] != "tikhojax":
        return [""] if plain_data(thing) else []
    elif type(thing).__name__.startswith("_") or (FORMAT and type(thing) in tj.storage._PRIVATE.values()):
        return []
    else:
        names = list(getattr(thing, "_fields", None) or (field.name for field in dataclasses.fields(thing)))
        names += [name for name in ("shape", "total", "well_posed") if hasattr(type(thing), name)]
    names = [name for name in names if not name.startswith("_")]
    return [f"{name}.{rest}".rstrip(".") for name in names for rest in attributes(getattr(thing, name))]


def plain_data(thing):
    return not any(map(callable, jax.tree.leaves(thing, is_leaf=callable)))


def answers(name, thing, argument, questions=None):
    if questions is not None:
        asked = filter(None, [*attributes(thing), *questions])
        return {question: ask(name, thing, question, argument) for question in asked}
    found = {}
    for question in [*attributes(thing), *QUESTIONS[name.partition("/")[0]]]:
        try:
            if question:
                found[question] = ask(name, thing, question, argument)
        except IndexError:  # One model, not a path.
            continue
        except (ValueError, TypeError, AttributeError, NotImplementedError) as refusal:
            print(f"{name} does not offer {question}: {str(refusal)[:70]}")
    return found


def main():
    samples, words = {0: format_0, 1: format_1}[FORMAT], set()
    with zipfile.ZipFile(ARCHIVES[FORMAT], "w") as archive:
        for kind, group in samples():
            for label, thing, argument, *questions in group:
                name = f"{kind}/{label}"
                try:
                    stored = pickle.dumps(thing)
                    pickle.loads(stored)
                except (pickle.PickleError, TypeError, AttributeError) as refusal:
                    print(f"{name} CANNOT BE PICKLED: {refusal}")
                    continue
                beside = pickle.dumps((argument, answers(name, thing, argument, *questions)))
                words |= {word for _, word, _ in pickletools.genops(stored) if isinstance(word, str)}
                for suffix, data in (("pickle", stored), ("answers", beside)):
                    archive.writestr(zipfile.ZipInfo(f"{name}.{suffix}"), data, zipfile.ZIP_DEFLATED)
    if FORMAT:
        missing = set(tj.storage._NAMES) - words
        assert not missing, f"No sample holds {missing}."


if __name__ == "__main__":
    main()
