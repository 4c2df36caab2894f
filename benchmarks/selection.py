"""Cross-validation of many targets and of kernels, and tuning by gradient."""

import jax
import jax.numpy as jnp
import numpy as np

import tikhojax as tj

from .floor import Work
from .harness import Trial, Workload
from .peers import by_hand
from .spectral import regression


def on_each_back_end(name, run):
    """himalaya on NumPy, and on torch's CUDA back end if there is a GPU."""

    def on(back_end):
        from himalaya.backend import set_backend

        return run(set_backend(back_end, on_error="raise"))

    back_ends = ["numpy"] if jax.default_backend() == "cpu" else ["torch_cuda"]
    return {f"himalaya {name} ({b})": lambda b=b: on(b) for b in back_ends}


def many_targets(large):
    n, d, t = (10_000, 3000, 20_000) if large else (3000, 1000, 2000)
    (X, y), lams = regression(n, d, (t,), np.float32), np.geomspace(1e-3, 10, 20)

    def ours(X, y, lams):
        best = tj.select(X, y, lams, tj.criteria.KFold(5), per_target=True)
        return best.score, best.parameter, best.fit.coef

    def himalaya(backend):
        from himalaya.ridge import RidgeCV

        model = RidgeCV(n * lams, cv=5).fit(X, y)
        return tuple(map(backend.to_numpy, (-model.cv_scores_, model.best_alphas_ / n, model.coef_)))

    def error(ours, theirs):
        """Of the scores, and of the coefficients where rounding has not broken a tie differently."""
        same = np.isclose(ours[1], theirs[1], rtol=1e-3)
        pairs = [(ours[0], theirs[0]), (np.asarray(ours[2])[:, same], theirs[2][:, same])]
        return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs) + (same.mean() < 0.99)

    flops = 8 * n * d * t + 34 * d * d * t + 5 * n * d * d
    work = Work(flops, X.nbytes + y.nbytes, (d,) * 6, "float32")
    return Trial(ours, (X, y, lams), on_each_back_end("RidgeCV", himalaya), error, 1e-4, work)


def kernel_folds(large):
    n = 10_000 if large else 2000
    (X, y), lams = regression(n, 10), np.geomspace(1e-6, 1, 50)

    def himalaya(backend):
        from himalaya.kernel_ridge import KernelRidgeCV

        model = KernelRidgeCV(n * lams, kernel="rbf", kernel_params={"gamma": 0.5}, cv=5).fit(X, y)
        return backend.to_numpy(model.dual_coef_)

    return Trial(
        lambda X, y, lams: tj.select(X, y, lams, tj.criteria.KFold(5), kernel=tj.kernels.RBF(1.0)).fit.coef,
        (X, y, lams),
        on_each_back_end("KernelRidgeCV", himalaya),
        work=Work(flops=n**3 / 3, bytes=16 * n * n, eigh=(4 * n // 5,) * 5),
    )


def hyper_gradient(large):
    n, d = (400_000, 1000) if large else (16_000, 200)
    X, y = regression(n + n // 4, d)
    args = jax.device_put((np.geomspace(0.1, 10, d), X[:n], y[:n], X[n:], y[n:]))

    def ours(p, X, y, X_held, y_held):
        return tj.evaluate(X, y, 1e-3, tj.criteria.Holdout(X_held, y_held), penalty=tj.penalties.Diagonal(p))

    def cholesky(p, X, y, X_held, y_held):
        factor = jax.scipy.linalg.cho_factor(X.T @ X / n + 1e-3 * jnp.diag(p))
        return jnp.mean((X_held @ jax.scipy.linalg.cho_solve(factor, X.T @ y / n) - y_held) ** 2)

    peer = by_hand(jax.value_and_grad(cholesky), *args)
    work = Work(flops=n * d * d, bytes=X.nbytes)
    return Trial(jax.value_and_grad(ours), args, {"Cholesky under jax.grad": peer}, work=work)


def banded(large):
    n, d = (4000, 400) if large else (1000, 200)
    rng, ids = np.random.default_rng(1), np.repeat(np.arange(4), d // 4)
    X = regression(n, d)[0]
    y = X @ (rng.standard_normal(d) * np.array([1, 0.3, 0.1, 0])[ids]) + rng.standard_normal(n)

    def ours(X, y):
        def score(p):
            return tj.evaluate(X, y, 1.0, tj.criteria.KFold(5), penalty=tj.penalties.Groups(ids, p))

        return tj.tune(score, jnp.full(4, 1e-2), tol=1e-5).value

    def himalaya(backend):
        from himalaya.ridge import solve_group_ridge_random_search as search

        bands, alphas = [backend.asarray(X[:, ids == g]) for g in range(4)], n * np.geomspace(1e-6, 1, 13)
        scores = search(
            bands, y[:, None], n_iter=100, alphas=alphas, cv=5, random_state=0, progress_bar=False
        )[2]
        return -backend.to_numpy(scores).max()

    return Trial(
        ours,
        (X, y),
        on_each_back_end("random search, 100 candidates", himalaya),
        lambda ours, theirs: max(float(ours / theirs) - 1, 0),  # By how much our score is worse.
    )


WORKLOADS = [
    Workload("5-fold, 3,000 × 1,000, 2,000 targets, 20 λ, float32", many_targets, 6),
    Workload("5-fold RBF, n = 2,000, 50 λ", kernel_folds, 5),
    Workload("hold-out gradient in 200 penalties, 16,000 × 200", hyper_gradient, 1 / 1.2),
    Workload("banded ridge by tune, 1,000 × 200, 4 groups", banded, 10),
]
