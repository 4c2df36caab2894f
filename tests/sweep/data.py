"""Tables made of the kinds of column, row and weight that real ones have."""

from typing import NamedTuple

import numpy as np


def dummies(rng, n):
    levels = rng.integers(2, 5)
    return np.eye(levels)[rng.permutation(n) % levels]


def sorted_groups(rng, n):
    return np.eye(3)[np.sort(np.r_[0:3, rng.integers(0, 3, n - 3)])]


def rare_flag(rng, n):
    return np.eye(n)[rng.integers(n)]


def ids(rng, n):
    return 10.0 ** rng.integers(0, 7) + np.arange(n)


def timestamps(rng, n):
    return 1.7e9 + np.sort(rng.integers(0, rng.choice([600, 86_400, 30_000_000]), n))


def counts(rng, n):
    return rng.poisson(rng.choice([0.5, 3, 200]), n)


def heavy_tails(rng, n):
    return rng.standard_cauchy(n) if rng.random() < 0.5 else rng.lognormal(0, 3, n)


def other_units(rng, n):
    return (rng.standard_normal(n) + rng.choice([0, 5])) * 10.0 ** rng.integers(-6, 7)


def repeated_column(rng, n):
    return np.tile(rng.standard_normal((n, 1)), 2)


def collinear(rng, n):
    return rng.standard_normal((n, 1)) + 10.0 ** rng.integers(-4, 0) * rng.standard_normal((n, 2))


def powers(rng, n):
    return rng.uniform(0, 10, (n, 1)) ** np.arange(1, 5)


def constant(rng, n):
    return np.full(n, rng.choice([0, 1, 0.1, 2024]))


def gaussian(rng, n):
    return rng.standard_normal(n)


COLUMNS = [dummies, sorted_groups, rare_flag, ids, timestamps, counts, heavy_tails, other_units]
COLUMNS += [repeated_column, collinear, powers, constant]


class Table(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    story: str


def weights(rng, n):
    kind = rng.choice(["equal", "counts", "some zero", "wide-ranging"])
    if kind == "wide-ranging":
        return 10 ** rng.uniform(-5, 5, n), kind
    s = np.ones(n) if kind == "equal" else rng.integers(1, 20, n).astype(float)
    return s * (rng.permutation(n) >= n // 8) if kind == "some zero" else s, kind


def table(rng, n, d):
    """One to three awkward kinds of column, filled up with ordinary ones."""
    kinds = list(rng.choice(COLUMNS, rng.integers(1, 4)))
    X = np.column_stack([kind(rng, n) for kind in kinds + [gaussian] * d])[:, :d].astype(float)
    rows = rng.choice(["", "", "", "an outlying row", "an outlying y", "repeated rows"])
    if rows == "repeated rows":
        X[1::5] = X[::5][: len(X[1::5])]
    spread = np.where(X.std(0) > 1e-12 * np.abs(X).max(0), X.std(0), np.inf)
    y = (X - X.mean(0)) / spread @ rng.standard_normal(d) + rng.choice([0, 3, 1000])
    y += rng.choice([1e-3, 0.3, 0.3, 3]) * rng.standard_normal(n)
    i = rng.integers(n)
    if rows == "an outlying row":
        X[i], y[i] = (x[i] + 1e4 * (x[i] - np.median(x, 0)) for x in (X, y))
    elif rows == "an outlying y":
        y[i] = 1e5
    s, weighting = weights(rng, n)
    unit = rng.choice([1, 1, 1, 1e-9, 1e9])
    return Table(X, y * unit, s, ", ".join([*(kind.__name__ for kind in kinds), rows, weighting]))


def sites(rng, n):
    """One input: even, random, in clusters far apart, repeated, or timestamps."""
    kind = rng.choice(["even", "random", "clusters", "repeats", "timestamps"])
    u = np.linspace(0, 1, n) if kind == "even" else rng.random(n)
    u = np.round(u, 1) if kind == "repeats" else u
    x = u + 10.0 ** rng.integers(1, 6) * (np.arange(n) % 2) if kind == "clusters" else u
    x = 1.7e9 + np.round(3e7 * u) if kind == "timestamps" else x
    s, weighting = weights(rng, n)
    return Table(x[:, None], np.sin(8 * u) + 0.1 * rng.standard_normal(n), s, f"{kind}, {weighting}")
