"""What a user can ask of a stored object. The archive holds the answers, so a change here needs a new one."""

import operator
import pickle
import zipfile
from pathlib import Path

import jax
import numpy as np

import tikhojax as tj

ARCHIVE = Path(__file__).with_name("released.zip")


def made_up(seed, *shape):
    """Numbers between −1 and 1 that depend on no library's random stream."""
    return np.round(np.sin(seed + 0.7 * np.arange(1.0, np.prod(shape) + 1) ** 2), 3).reshape(shape)


X, Y, LAMS = made_up(0, 12, 3), made_up(1, 12), np.array([0.01, 0.1, 1.0])
LABELS = 1.0 * (Y > 0)


def each(question):
    """`question` for a Spectrum, or for each of those that `vmap` made."""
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
    },
    "Selection": {
        "fit.predict": lambda it, new: it.fit.predict(new),
        "fit.predict_std": lambda it, new: it.fit.predict_std(new),
    },
    "Tuned": {},
    "Spectrum": {name: each(question) for name, question in SPECTRUM.items()},
    "Summary": {
        "ridge": lambda it, new: fitted(tj.ridge(it, None, LAMS, intercept=new[0]), new[1]),
        "merge.count": lambda it, _: it.merge(it).count,
        "merge with fresh rows": lambda it, new: fitted(
            tj.ridge(it.merge(fresh(**new[2])), None, LAMS, intercept=new[0])
        ),
    },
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


def names():
    with zipfile.ZipFile(ARCHIVE) as archive:
        return [name.removesuffix(".pickle") for name in archive.namelist() if name.endswith(".pickle")]


def read(name):
    """(the object's pickle, the argument of its questions, the release's answers)."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        return archive.read(f"{name}.pickle"), *pickle.loads(archive.read(f"{name}.answers"))
