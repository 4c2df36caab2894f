"""Paths of the logistic and hinge losses, and of a bound on the norm."""

import jax
import numpy as np

import tikhojax as tj

from .floor import Work
from .harness import Trial, Workload, correlated
from .spectral import regression


def classification(n, d):
    rng = np.random.default_rng(0)
    X = correlated(rng, n, d)
    score = X @ rng.standard_normal(d)
    return X, (2 * score / score.std() + rng.logistic(size=n) > 0).astype(float)


def logistic_path(large):
    n, d = (200_000, 500) if large else (20_000, 200)
    (X, y), lams = classification(n, d), np.geomspace(1, 1e-6, 50)

    def sklearn():
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(solver="newton-cholesky", tol=1e-8, warm_start=True)
        return np.stack([model.set_params(C=1 / (2 * n * lam)).fit(X, y).coef_[0].copy() for lam in lams])

    # The Gram matrix, the change of basis, and for each λ some 15 passes through X and back.
    work = Work(flops=3 * n * d * d + 15 * 4 * n * d * len(lams), bytes=30 * X.nbytes, eigh=(d,))
    return Trial(
        lambda X, y, lams: tj.tikhonov(X, y, lams, loss=tj.losses.Logistic(), intercept=True).coef,
        (X, y, lams),
        {"scikit-learn newton-cholesky, warm-started": sklearn},
        work=work,
    )


def ivanov_path(large):
    n, d = (40_000, 4000) if large else (4000, 1000)
    X, y, lams = jax.device_put((*regression(n, d), np.geomspace(1e-6, 1, 200)))
    ridge = jax.jit(lambda X, y, lams: tj.ridge(X, y, lams).coef)
    return Trial(
        lambda X, y, radii: tj.ivanov(X, y, radii).coef,
        (X, y, np.linalg.norm(ridge(X, y, lams), axis=1)),
        {"our ridge path": lambda: ridge(X, y, lams)},
        work=Work(flops=n * d * d + 2 * d * d * len(lams), bytes=X.nbytes, eigh=(d,)),
    )


def hinge_path(large):
    n, d = (10_000, 100) if large else (5000, 100)
    (X, y), lams = classification(n, d), np.geomspace(1, 1e-6, 20)

    def objective(coef):
        coef = np.asarray(coef)
        return np.mean(np.maximum(1 - (2 * y - 1) * (coef @ X.T), 0), 1) + lams * np.sum(coef**2, 1)

    def sklearn():
        from sklearn.svm import LinearSVC

        # This leaves its objective some 3e-5 too high. For 3e-6, at tol=1e-3, it takes three times as long.
        model = LinearSVC(loss="hinge", fit_intercept=False, tol=1e-2, max_iter=10**6, random_state=0)
        return np.stack([model.set_params(C=1 / (2 * n * lam)).fit(X, y).coef_[0] for lam in lams])

    return Trial(
        lambda X, y, lams: tj.tikhonov(X, y, lams, loss=tj.losses.Hinge()).coef,
        (X, y, lams),
        {"scikit-learn LinearSVC": sklearn},
        error=lambda ours, theirs: max(float(np.max(objective(ours) / objective(theirs))) - 1, 0),
        work=Work(
            flops=len(lams) * (3 * n * d * d + 40 * (4 * n * d + d**3)), bytes=80 * X.nbytes, eigh=(d,)
        ),
    )


WORKLOADS = [
    Workload("logistic path of 50 λ, 20,000 × 200", logistic_path, 12),
    Workload("Ivanov path of 200 radii, 4,000 × 1,000", ivanov_path, 1 / 1.3),
    Workload("hinge path of 20 λ, 5,000 × 100", hinge_path, 1),
]
