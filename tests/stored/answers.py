"""What a user can ask of a stored object. The archives hold the answers, so a question must never change."""

import operator
import pickle
import zipfile
from pathlib import Path

import jax
import numpy as np

import tikhojax as tj

ARCHIVES = {format: Path(__file__).with_name(f"format_{format}.zip") for format in (0, 1)}


def made_up(seed, *shape):
    """Numbers between −1 and 1 that depend on no library's random stream."""
    return np.round(np.sin(seed + 0.7 * np.arange(1.0, np.prod(shape) + 1) ** 2), 3).reshape(shape)


X, Y, LAMS = made_up(0, 12, 3), made_up(1, 12), np.array([0.01, 0.1, 1.0])
LABELS, MIXING = 1.0 * (Y > 0), made_up(8, 3, 3)


# A user's own options. The pickles of format 1 find these here, by name.


def embedded(A):
    return jax.numpy.tanh(A @ MIXING)


class Bell(tj.kernels.Kernel):
    width: float
    power: int

    def __call__(self, A, B):
        return 1 / (1 + ((A[:, None] - B) ** 2).sum(-1) / self.width) ** self.power


class OnHost:
    def __init__(self, A):
        self.A, self.shape, self.dtype = A, A.shape, A.dtype

    def matvec(self, v):
        return self.A @ v

    def rmatvec(self, u):
        return u @ self.A


def each(question):
    """`question` for a Spectrum or a Summary, or for each of those that `vmap` made."""
    return lambda it, y: (jax.vmap(question, (0, None)) if it.status.ndim else question)(it, y)


def fitted(fit, new=None):
    parts = fit.coef.ravel(), fit.intercept.ravel(), fit.norm.ravel()
    return jax.numpy.concatenate(parts if new is None else (*parts, fit.predict(new).ravel()))


SPECTRUM = {
    "eigenvalues": lambda it, _: it.eigenvalues,
    "eigenvectors": lambda it, _: it.eigenvectors,
    "rank": lambda it, _: it.rank,
    "condition_number": lambda it, _: it.condition_number,
    "dof": lambda it, _: it.dof(LAMS),
    "leverage": lambda it, _: it.leverage(LAMS),
    "picard": lambda it, y: it.picard(y),
    "filter_factors": lambda it, _: it.filter_factors(tj.filters.Tikhonov(0.1)),
    "ridge": lambda it, y: fitted(tj.ridge(it, y, LAMS)),
    "evaluate": lambda it, y: tj.evaluate(it, y, LAMS),
    "ridge.noise": lambda it, y: tj.ridge(it, y, LAMS).noise,
}


def solved(summary, new):
    """`new` is (whether to fit an intercept, new rows, the options of `fresh`)."""
    return tj.ridge(summary, None, LAMS, intercept=new[0])


SUMMARY = {
    "ridge": lambda it, new: fitted(solved(it, new), new[1]),
    "merge.count": lambda it, _: it.merge(it).count,
    "merge with fresh rows": lambda it, new: fitted(solved(it.merge(fresh(**new[2])), new)),
    "ridge.predict_std": lambda it, new: solved(it, new).predict_std(new[1]),
    "update": lambda it, new: fitted(solved(it.update(X + 1, Y, decay=0.9), new)),
}

# Each question takes the object, and the argument that is stored beside it.
QUESTIONS = {
    "Fit": {
        "predict": lambda it, new: it.predict(new),
        "predict_std": lambda it, new: it.predict_std(new),
        "predict_std at a noise": lambda it, new: it.predict_std(new, 0.5),
        "check": lambda it, _: it.check().shape,
        "[1].coef": lambda it, _: it[1].coef,
        "[1].lam": lambda it, _: it[1].lam,
        "[1].predict": lambda it, new: it[1].predict(new),
        "[1].predict_std": lambda it, new: it[1].predict_std(new),
        "predict_cov": lambda it, new: it.predict_cov(new),
        "predict_std with a prior": lambda it, new: it.predict_std(new, prior=1.0),
        "predict by group": lambda it, new: it.predict(new, split=True),
    },
    "Selection": {
        "fit.predict": lambda it, new: it.fit.predict(new),
        "fit.predict_std": lambda it, new: it.fit.predict_std(new),
    },
    "Tuned": {},
    "Spectrum": {name: each(question) for name, question in SPECTRUM.items()},
    "Summary": {name: each(question) for name, question in SUMMARY.items()},
    "kernel": {"call": lambda it, new: it(new, new[:2])},
    "features": {"call": lambda it, new: it(new)},
    "penalty": {"call": lambda it, w: it(w)},
    "loss": {"call": lambda it, pair: it(*pair)},
    "filter": {
        "call": lambda it, _: it(LAMS),
        "filter_factors": lambda it, _: tj.decompose(X).filter_factors(it, Y),
    },
    "metric": {
        "evaluate": lambda it, _: tj.evaluate(X, LABELS, LAMS, tj.criteria.Holdout(X, LABELS, metric=it))
    },
    "criterion": {"evaluate": lambda it, _: tj.evaluate(X, Y, LAMS, it)},
    "result": {},
    "operator": {"mv": lambda it, v: it.mv(v)},
    "estimator": {
        "predict": lambda it, new: it.predict(new),
        "decision_function": lambda it, new: it.decision_function(new),
        "predict_proba": lambda it, new: it.predict_proba(new),
    },
}


def fresh(intercept=False, degree=None, order=None):
    """A Summary of other rows, made by the code under test."""
    features, penalty = degree and tj.features.Polynomial(degree), order and tj.penalties.Difference(order)
    return tj.summarize(X[::-1] + 1, Y, intercept=intercept, features=features, penalty=penalty)


def plain(value):
    """`value` in NumPy's and Python's own types."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if value is None or isinstance(value, str):
        return value
    if hasattr(value, "todense"):
        value = value.todense()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value)


def ask(name, thing, question, argument):
    """The answer to one of the `QUESTIONS` of this kind of object, or else the attribute of that name."""
    function = QUESTIONS[name.partition("/")[0]].get(question)
    return plain(function(thing, argument) if function else operator.attrgetter(question)(thing))


def without_x64(name):
    """Whether the object was made and asked with `jax_enable_x64` off."""
    return name.endswith(" without x64")


def names(format=0):
    with zipfile.ZipFile(ARCHIVES[format]) as archive:
        return [name.removesuffix(".pickle") for name in archive.namelist() if name.endswith(".pickle")]


def read(name, format=0):
    """(the object's pickle, the argument of its questions, the release's answers)."""
    with zipfile.ZipFile(ARCHIVES[format]) as archive:
        return archive.read(f"{name}.pickle"), *pickle.loads(archive.read(f"{name}.answers"))
