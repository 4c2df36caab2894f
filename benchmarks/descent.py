"""A grid of penalties times iteration counts, by gradient descent."""

import jax
import jax.numpy as jnp
import numpy as np

import tikhojax as tj

from .floor import Work
from .harness import Trial, Workload, correlated, relative_error
from .peers import by_hand


def descent_grid(large):
    n, d = (200_000, 1000) if large else (20_000, 200)
    rng = np.random.default_rng(0)
    X = correlated(rng, n, d)
    y = X @ rng.standard_normal(d) + 3 * rng.standard_normal(n)
    X, y, lams = args = jax.device_put((X, y, np.geomspace(1e-6, 1, 32)))
    counts, top = np.arange(10, 1001, 10), np.linalg.eigvalsh(X.T @ X / n)[-1]

    def scans(X, y, lams):
        """It is handed the largest eigenvalue, which ours has to find."""

        def trajectory(lam):
            gradient = jax.grad(lambda w: jnp.mean((X @ w - y) ** 2) + lam * w @ w)

            def step(w, _):
                w = w - gradient(w) / (2 * (top + lam))
                return w, w

            return jax.lax.scan(step, jnp.zeros(d), length=counts[-1])[1][counts - 1]

        return jax.vmap(trajectory)(lams)

    kept = len(lams) * len(counts)
    return Trial(
        lambda X, y, lams: tj.gradient_descent(X, y, lams, counts),
        args,
        {"vmap of a scan over jax.grad": by_hand(scans, *args)},
        error=lambda fit, theirs: relative_error(fit.coef, theirs),
        work=Work(flops=n * d * d + 2 * d * d * kept, bytes=X.nbytes + 8 * d * kept, eigh=(d,)),
    )


WORKLOADS = [Workload("gradient descent, 20,000 × 200, 32 λ × 100 counts to 1,000", descent_grid, 80)]
