"""The converged solvers."""

import numpy as np

import tikhojax as tj

from . import Case

LABELS = np.array([0, 1, 1, 0, 1, 0, 0, 1, 1, 1, 0, 1])

CASES = [
    Case(
        "tikhonov-logistic",
        lambda X, y, lam: tj.tikhonov(X, LABELS, lam, loss=tj.losses.Logistic(), sample_weight=y**2).coef,
    ),
    Case(
        "tikhonov-absolute-bounds",
        lambda X, y, lam: tj.tikhonov(X, y, lam, loss=tj.losses.Absolute(), bounds=(0, None)).coef,
        (0.3, 1.0),
    ),
    Case("ivanov", lambda X, y, radius: tj.ivanov(X, y, radius, intercept=True).coef),
    Case("ivanov-huber", lambda X, y, radius: tj.ivanov(X, y, radius, loss=tj.losses.Huber(1.0)).coef),
    Case("morozov", lambda X, y, noise: tj.morozov(X, y, noise, intercept=True).coef, (0.35, 0.45)),
]
