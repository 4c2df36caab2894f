"""Ridge paths, one solve, and many small problems."""

import jax
import jax.numpy as jnp
import numpy as np

import tikhojax as tj

from .floor import Work
from .harness import Trial, Workload, correlated
from .peers import by_hand, on_torch


def regression(n, d, targets=(), dtype=np.float64):
    rng = np.random.default_rng(0)
    X = correlated(rng, n, d)
    y = X @ rng.standard_normal((d, *targets)) + 3 * rng.standard_normal((n, *targets))
    return X.astype(dtype), y.astype(dtype)


def shifted_solves(G, b, lams):
    mu, V = jnp.linalg.eigh(G)
    return (b @ V / (mu + lams[:, None])) @ V.T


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

    def plain(X, y, lams):
        X, y = X - X.mean(0), y - y.mean()
        mu, V = jnp.linalg.eigh(X.T @ X)
        U, gains = X @ V, 1 / (mu + n * lams[:, None])
        z = gains * (y @ U)
        scores = jnp.mean(((y - z @ U.T) / (1 - 1 / n - gains @ (U**2).T)) ** 2, 1)
        return V @ z[jnp.argmin(scores)], jnp.min(scores)

    peers = {"scikit-learn RidgeCV": sklearn}
    if large:
        peers["eigh in plain JAX"] = by_hand(plain, X, y, lams)
        peers["scikit-learn RidgeCV on torch"] = on_torch(
            lambda models: models.RidgeCV(alphas=n * lams), X, y, lambda fit: (fit.coef_, -fit.best_score_)
        )
    work = Work(flops=3 * n * d * d + 4 * n * d * len(lams), bytes=2 * X.nbytes, eigh=(d,))
    return Trial(ours, (X, y, lams), peers, work=work)


def ridge_path(large):
    n, d = (40_000, 4000) if large else (4000, 1000)
    args = X, _, lams = (*regression(n, d), np.geomspace(1e-6, 1, 200))

    def cholesky(X, y, lams):
        G, b = X.T @ X / n, X.T @ y / n
        return jax.lax.map(lambda lam: jax.scipy.linalg.solve(G + lam * jnp.eye(d), b, assume_a="pos"), lams)

    peers = {"jitted Cholesky per λ": by_hand(cholesky, *args)}
    if large:
        peers["eigh in plain JAX"] = by_hand(
            lambda X, y, lams: shifted_solves(X.T @ X, y @ X, n * lams), *args
        )
    return Trial(
        lambda X, y, lams: tj.ridge(X, y, lams).coef,
        args,
        peers,
        work=Work(flops=n * d * d + 2 * d * d * len(lams), bytes=X.nbytes, eigh=(d,)),
    )


def kernel_path(large):
    n = 5000 if large else 2000
    (X, y), lams = regression(n, 10), np.geomspace(1e-6, 1, 50)

    def sklearn():
        from sklearn.kernel_ridge import KernelRidge

        return np.stack([KernelRidge(n * lam, kernel="rbf", gamma=0.5).fit(X, y).dual_coef_ for lam in lams])

    def plain(X, y, lams):
        return shifted_solves(jnp.exp(-jnp.sum((X[:, None] - X) ** 2, -1) / 2), y, n * lams)

    peers = {"scikit-learn KernelRidge per λ": sklearn}
    if large:
        peers["eigh in plain JAX"] = by_hand(plain, X, y, lams)
    return Trial(
        lambda X, y, lams: tj.ridge(X, y, lams, kernel=tj.kernels.RBF(1.0)).coef,
        (X, y, lams),
        peers,
        work=Work(flops=2 * n * n * len(lams), bytes=16 * n * n, eigh=(n,)),
    )


def one_solve(large):
    n, d = (40_000, 4000) if large else (4000, 1000)
    X, y = regression(n, d)

    def sklearn():
        from sklearn.linear_model import Ridge

        return Ridge(n * 1e-3).fit(X, y).coef_

    def plain(X, y):
        X = X - X.mean(0)
        return jax.scipy.linalg.solve(X.T @ X + n * 1e-3 * jnp.eye(d), y @ X, assume_a="pos")

    peers = {"scikit-learn Ridge": sklearn}
    if large:
        peers["Cholesky in plain JAX"] = by_hand(plain, X, y)
    return Trial(
        lambda X, y, lam: tj.ridge(X, y, lam, intercept=True).coef,
        (X, y, 1e-3),
        peers,
        work=Work(flops=n * d * d + d**3 / 3, bytes=X.nbytes),
    )


def small_problems(large):
    count, n, d = 100_000 if large else 10_000, 50, 10
    X, y = regression(count * n, d)
    args = X.reshape(count, n, d), y.reshape(count, n), np.geomspace(1e-4, 1, 20)

    def solves(X, y, lams):
        G, b = X.T @ X / n, X.T @ y / n
        return jax.vmap(lambda lam: jnp.linalg.solve(G + lam * jnp.eye(d), b))(lams)

    def with_gradients(path):
        size = jax.value_and_grad(lambda X, y, lams: jnp.sum(path(X, y, lams) ** 2), (0, 1, 2))
        return jax.vmap(size, (0, 0, None))

    return Trial(
        with_gradients(lambda X, y, lams: tj.ridge(X, y, lams).coef),
        args,
        {"vmap of jnp.linalg.solve": by_hand(with_gradients(solves), *args)},
        work=Work(flops=count * (3 * n * d * d + 8 * 20 * d * d + 9 * d**3), bytes=3 * X.nbytes),
    )


WORKLOADS = [
    Workload("LOO over 100 λ, 20,000 × 500, intercept", loo_path, 40),
    Workload("ridge path of 200 λ, 4,000 × 1,000", ridge_path, 6),
    Workload("RBF path of 50 λ, n = 2,000", kernel_path, 12),
    Workload("one ridge solve, 4,000 × 1,000", one_solve, 1),
    Workload("10,000 problems of 50 × 10, 20 λ, with gradients", small_problems, 1),
]
