"""A grid of penalties times iteration counts, by gradient descent."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tikhojax as tj

from .data import regression
from .harness import Trial, Workload, jitted


def descent_grid(large):
    """The peers that iterate are handed the largest eigenvalue, which ours has to find."""
    n, d = (200_000, 1000) if large else (20_000, 200)
    X, *_ = args = *regression(n, d), np.geomspace(1e-6, 1, 32)
    counts, top = np.arange(10, 1001, 10), np.linalg.eigvalsh(X.T @ X / n)[-1]

    def on_the_gram_matrix(X, y, lams):
        G, b, lams = X.T @ X / n, y @ X / n, lams[:, None]

        def ten_steps(w, _):
            w = jax.lax.fori_loop(0, 10, lambda _, w: w - (w @ G + lams * w - b) / (top + lams), w)
            return w, w

        return jax.lax.scan(ten_steps, jnp.zeros((len(lams), d)), length=len(counts))[1].swapaxes(0, 1)

    def in_closed_form(X, y, lams):
        mu, V = jnp.linalg.eigh(X.T @ X / n)
        mu = mu + lams[:, None, None]
        return (1 - (1 - mu / mu[..., -1:]) ** counts[:, None]) / mu * (y @ X @ V / n) @ V.T

    def by_optax(X, y, lams):
        def trajectory(lam):
            gradient = jax.grad(lambda w: jnp.mean((X @ w - y) ** 2) + lam * w @ w)
            solver, start = optax.sgd(1 / (2 * (top + lam))), jnp.zeros(d)

            def step(w, _):
                w = optax.apply_updates(w, solver.update(gradient(w), solver.init(start))[0])
                return w, w

            return jax.lax.scan(step, start, length=counts[-1])[1][counts - 1]

        return jax.vmap(trajectory)(lams)

    return Trial(
        lambda X, y, lams: tj.gradient_descent(X, y, lams, counts).coef,
        args,
        [on_the_gram_matrix, in_closed_form],
        {"optax sgd": jitted(by_optax, *args)},
    )


WORKLOADS = [Workload("gradient descent, 20,000 × 200, 32 λ × 100 counts to 1,000", descent_grid)]
