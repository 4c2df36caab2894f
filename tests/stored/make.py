"""Write the archive: `PYTHONPATH=<a checkout of 11e21ba> python tests/stored/make.py`.

Only that release may write it. Use the oldest JAX that is supported, whose pickles the later ones open.
A `Dictionary` of lambdas or of functions such as `jnp.sin` is left out: the release cannot pickle those.
"""

import dataclasses
import operator
import pickle
import zipfile

import jax
import numpy as np
import pandas as pd
import scipy.sparse
from answers import ARCHIVE, LABELS, LAMS, QUESTIONS, X, Y, ask, made_up
from jax.experimental.sparse import BCOO

import tikhojax as tj
from tikhojax import criteria, datasets, features, filters, kernels, losses, metrics, penalties, theory
from tikhojax import sklearn as estimators

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_disable_most_optimizations", True)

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


def fits():
    def ridge(X=X, y=Y, lam=0.1, **options):
        return tj.ridge(X, y, lam, **{"intercept": True} | options)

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


def samples():
    yield from {"Fit": fits(), "Selection": selections(), "Tuned": tuned(), "Spectrum": spectra()}.items()
    yield from {"Summary": summaries(), "result": results(), "estimator": fitted_estimators()}.items()
    yield from options()
    yield "operator", [("blur", datasets.blur((3, 4), 0.8), Y)]


def attributes(thing):
    """The dotted names of the public data in `thing`. It is [""] for what is data itself."""
    if isinstance(thing, tj.Status):
        return ["name", "value"]
    if hasattr(thing, "get_params"):
        names = list(vars(thing))
    elif type(thing).__module__.partition(".")[0] != "tikhojax":
        return [""] if plain_data(thing) else []
    elif type(thing).__name__.startswith("_"):
        return []
    else:
        names = list(getattr(thing, "_fields", None) or (field.name for field in dataclasses.fields(thing)))
        names += [name for name in ("shape", "total", "well_posed") if hasattr(type(thing), name)]
    names = [name for name in names if not name.startswith("_")]
    return [f"{name}.{rest}".rstrip(".") for name in names for rest in attributes(getattr(thing, name))]


def plain_data(thing):
    return not any(callable(leaf) for leaf in jax.tree.leaves(thing))


def answers(name, thing, argument):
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
    with zipfile.ZipFile(ARCHIVE, "w") as archive:
        for kind, group in samples():
            for label, thing, argument in group:
                name = f"{kind}/{label}"
                try:
                    stored = pickle.dumps(thing)
                    pickle.loads(stored)
                except (pickle.PickleError, TypeError, AttributeError) as refusal:
                    print(f"{name} CANNOT BE PICKLED: {refusal}")
                    continue
                beside = pickle.dumps((argument, answers(name, thing, argument)))
                for suffix, data in (("pickle", stored), ("answers", beside)):
                    archive.writestr(zipfile.ZipInfo(f"{name}.{suffix}"), data, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main()
