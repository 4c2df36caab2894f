"""The families off the dense route: summaries, operators, bands, convolutions and Nyström."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.ndimage
import scipy.sparse

import tikhojax as tj

from . import data, exact
from .judge import judge, spread


class Structured(NamedTuple):
    """`draw(rng)` gives what `fit` takes for X, its matrix, y, the weights and a story."""

    tables: int
    draw: Callable
    fit: Callable
    order: int = 0
    intercept: bool = False
    moves: bool = True  # Whether the matrix is data, which rounding may move.

    def program(self, given, y, s, lam):
        penalty = tj.penalties.Difference(self.order) if self.order else None
        fit = self.fit(given, y, s, lam, penalty=penalty, intercept=self.intercept)
        return {"coef": (fit.coef, fit.status)}

    def outcomes(self, dtype, seeds):
        program = jax.jit(self.program)
        for seed in seeds:
            rng = np.random.default_rng([seed, self.order])
            *arrays, story = self.draw(rng)
            given, X, y, s = (np.asarray(x, dtype) for x in arrays)
            L = np.diff(np.eye(X.shape[1]), self.order, 0) if self.order else None
            for lam in (10 ** rng.uniform([-12, -7, -3], [-7, -3, 2])).astype(dtype):

                def reference(move, X=X, y=y, s=s, lam=lam, L=L):
                    size = spread(X, s, self.intercept)
                    problem = (
                        move(X, self.moves * size),
                        move(y, spread(y, s)),
                        exact.exact(s),
                        exact.exact(lam),
                    )
                    return {"coef": exact.coefficients(*problem, self.intercept, L)}

                label = f"seed {seed} ({story}), λ = {lam:.0e}"
                yield from judge(program(given, y, s, lam), reference, dtype, label, alike=lambda _: False)


def _table(rng):
    X, y, s, story = data.table(rng, 40, 8)
    return X, X, y, s, story


def _summary(X, y, s, lam, **options):
    first = tj.summarize(X[:25], y[:25], sample_weight=s[:25])
    return tj.ridge(first.update(X[25:], y[25:], s[25:]), None, lam, **options)


def _by_products(X, y, s, lam, **options):
    return tj.ridge(X, y, lam, sample_weight=s, method="cg", **options)


def _signal(rng, n=32):
    level, trend = rng.choice([0, 3, 101325]), rng.choice([0, 0, 100])
    y = level + trend * np.arange(n) + np.cumsum(rng.standard_normal(n)) + rng.standard_normal(n)
    s, weighting = data.weights(rng, n)
    return np.zeros(()), np.eye(n), y, s, f"level {level}, trend {trend}, {weighting}"


def _whittaker(_, y, s, lam, **options):
    return tj.ridge(scipy.sparse.identity(len(y), y.dtype), y, lam, sample_weight=s, **options)


def _blurred(rng):
    bell = np.exp(-((np.arange(-4, 5) / (width := rng.uniform(0.3, 2))) ** 2) / 2)
    psf, (_, identity, x, _, story) = np.float32(bell / bell.sum()).astype(float), _signal(rng)
    psf = np.round(psf * 2**20) / 2**20  # So that sums of its entries are exact.
    X = scipy.ndimage.convolve1d(identity, psf, 0)
    return psf, X, X @ x + 0.01 * rng.standard_normal(len(x)), np.ones(len(x)), f"width {width:.1f}, {story}"


def _deblurring(psf, y, _, lam, **options):
    return tj.ridge(tj.operators.Convolution(psf, y.shape, symmetric=True), y, lam, **options)


class Nystrom(NamedTuple):
    tables: int
    formula: Callable

    @staticmethod
    def program(X, y, s, lam, new, length):
        features = tj.features.Nystrom(tj.kernels.RBF(length / 4), X[::5])
        fit = tj.ridge(X, y, lam, features=features, intercept=True, sample_weight=s)
        return {"prediction": (fit.predict(new), fit.status)}

    def outcomes(self, dtype, seeds):
        program = jax.jit(self.program)
        for seed in seeds:
            rng = np.random.default_rng([seed, 30])
            X, y, s, story = data.sites(rng, 30)
            length = dtype(3e7 if "timestamps" in story else 1)
            new = X[:6] + 0.02 * length * rng.standard_normal((6, 1))
            X, y, s, new = (x.astype(dtype) for x in (X, y, s, new))
            for lam in (10 ** rng.uniform([-8, -4], [-4, 0])).astype(dtype):
                reference = functools.partial(self.reference, X, y, s, lam, new, length)
                label = f"seed {seed} ({story}), λ = {lam:.0e}"
                yield from judge(program(X, y, s, lam, new, length), reference, dtype, label)

    def reference(self, X, y, s, lam, new, length, move):
        """Among the functions Σ αⱼk(·, cⱼ), of squared norm αᵀk(C, C)α. The data are the kernel's values."""
        centres, p = np.unique(X[::5])[:, None], exact.exact(s) / sum(exact.exact(s))
        K = self.formula(
            abs(exact.exact(np.vstack([X, new, centres])) - exact.exact(centres.T)), exact.exact(length)
        )
        K = K + move(K.astype(float), 1) - exact.exact(K.astype(float))
        (A, B, C), y = np.split(K, [len(X), len(X) + len(new)]), move(y, spread(y, s))
        centred = A - p @ A
        alpha = exact.invert((centred.T * p) @ centred + exact.exact(lam) * C)[0] @ (centred.T @ (p * y))
        return {"prediction": (B - p @ A) @ alpha + p @ y}


def families(rbf):
    return {
        "summary, 40 × 8": Structured(30, _table, _summary, intercept=True),
        "products, 40 × 8": Structured(30, _table, _by_products, intercept=True),
        "products, 40 × 8, first differences": Structured(30, _table, _by_products, 1, intercept=True),
        "bands, 32 points": Structured(20, _signal, _whittaker, 2, moves=False),
        "convolution, 32 points": Structured(20, _blurred, _deblurring, 1),
        "Nyström, 30 sites": Nystrom(30, rbf),
    }
