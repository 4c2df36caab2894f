"""Ridge paths, one solve, and many small problems."""

import jax
import jax.numpy as jnp
import numpy as np

import tikhojax as tj

from .floor import Work
from .harness import Trial, Workload, correlated


def regression(n, d, targets=(), dtype=np.float64):
    rng = np.random.default_rng(0)
    X = correlated(rng, n, d)
    y = X @ rng.standard_normal((d, *targets)) + 3 * rng.standard_normal((n, *targets))
    return X.astype(dtype), y.astype(dtype)


def loo_path(large):
    n, d = (100_000, 1000) if large else (20_000, 500)
    (X, y), lams = regression(n, d), np.geomspace(1e-6, 1, 100)

    def ours(X, y, lams):
        best = tj.select(X, y, lams, intercept=True)
        return best.fit.coef, best.score

    def sklearn():
        from sklearn.linear_model import RidgeCV

        model = RidgeCV(alphas=n * lams).fit(X, y)
        return model.coef_, -model.best_score_

    work = Work(flops=3 * n * d * d + 4 * n * d * len(lams), bytes=2 * X.nbytes, eigh=(d,))
    return Trial(ours, (X, y, lams), {"scikit-learn RidgeCV": sklearn}, work=work)


def ridge_path(large):
    n, d = (40_000, 4000) if large else (4000, 1000)
    X, y, lams = args = jax.device_put((*regression(n, d), np.geomspace(1e-6, 1, 200)))

    @jax.jit
    def cholesky(X, y, lams):
        G, b = X.T @ X / n, X.T @ y / n
        return jax.lax.map(lambda lam: jax.scipy.linalg.solve(G + lam * jnp.eye(d), b, assume_a="pos"), lams)

    return Trial(
        lambda X, y, lams: tj.ridge(X, y, lams).coef,
        args,
        {"jitted Cholesky per λ": lambda: cholesky(X, y, lams)},
        work=Work(flops=n * d * d + 2 * d * d * len(lams), bytes=X.nbytes, eigh=(d,)),
    )


def kernel_path(large):
    n = 5000 if large else 2000
    (X, y), lams = regression(n, 10), np.geomspace(1e-6, 1, 50)

    def sklearn():
        from sklearn.kernel_ridge import KernelRidge

        return np.stack([KernelRidge(n * lam, kernel="rbf", gamma=0.5).fit(X, y).dual_coef_ for lam in lams])

    return Trial(
        lambda X, y, lams: tj.ridge(X, y, lams, kernel=tj.kernels.RBF(1.0)).coef,
        (X, y, lams),
        {"scikit-learn KernelRidge per λ": sklearn},
        work=Work(flops=2 * n * n * len(lams), bytes=16 * n * n, eigh=(n,)),
    )


def one_solve(large):
    n, d = (40_000, 4000) if large else (4000, 1000)
    X, y = regression(n, d)

    def sklearn():
        from sklearn.linear_model import Ridge

        return Ridge(n * 1e-3).fit(X, y).coef_

    return Trial(
        lambda X, y, lam: tj.ridge(X, y, lam, intercept=True).coef,
        (X, y, 1e-3),
        {"scikit-learn Ridge": sklearn},
        work=Work(flops=n * d * d + d**3 / 3, bytes=X.nbytes),
    )


def small_problems(large):
    count, n, d = 100_000 if large else 10_000, 50, 10
    X, y = regression(count * n, d)
    args = jax.device_put((X.reshape(count, n, d), y.reshape(count, n), np.geomspace(1e-4, 1, 20)))

    def by_hand(X, y, lams):
        G, b = X.T @ X / n, X.T @ y / n
        return jax.vmap(lambda lam: jnp.linalg.solve(G + lam * jnp.eye(d), b))(lams)

    def with_gradients(path):
        size = jax.value_and_grad(lambda X, y, lams: jnp.sum(path(X, y, lams) ** 2), (0, 1, 2))
        return jax.vmap(size, (0, 0, None))

    peer = jax.jit(with_gradients(by_hand))
    return Trial(
        with_gradients(lambda X, y, lams: tj.ridge(X, y, lams).coef),
        args,
        {"vmap of jnp.linalg.solve": lambda: peer(*args)},
        work=Work(flops=count * (3 * n * d * d + 8 * 20 * d * d + 9 * d**3), bytes=3 * X.nbytes),
    )


WORKLOADS = [
    Workload("LOO over 100 λ, 20,000 × 500, intercept", loo_path, 40),
    Workload("ridge path of 200 λ, 4,000 × 1,000", ridge_path, 6),
    Workload("RBF path of 50 λ, n = 2,000", kernel_path, 12),
    Workload("one ridge solve, 4,000 × 1,000", one_solve, 1),
    Workload("10,000 problems of 50 × 10, 20 λ, with gradients", small_problems, 1),
]
