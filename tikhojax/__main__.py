"""`python -m tikhojax`: ridge and kernel paths on scikit-learn's diabetes data."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tikhojax as tj


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, str]:
    """The result of the jitted function, and how long it took to compile and to run."""
    start = time.perf_counter()
    program = jax.jit(function).lower(*args).compile()
    compiling = time.perf_counter() - start
    jax.block_until_ready(program(*args))
    start = time.perf_counter()
    result = jax.block_until_ready(program(*args))
    return result, f"compile {compiling:.1f} s, run {1000 * (time.perf_counter() - start):.2f} ms"


def show(title: str, kernel: tj.kernels.Kernel | None, train: tuple[Any, Any], test: tuple[Any, Any]) -> None:
    lams = jnp.logspace(-4, 2, 200)

    def r2(fit: tj.Fit) -> Any:
        return 1 - jnp.mean((fit.predict(test[0]) - test[1]) ** 2, -1) / jnp.var(test[1])

    def choose(X: Any, y: Any) -> tuple[tj.Selection, Any]:
        spectrum = tj.decompose(X, intercept=True, kernel=kernel)
        best, slope = tj.select(spectrum, y), jax.grad(lambda lam: tj.evaluate(spectrum, y, lam))
        return best, jax.vmap(slope)(best.parameter * jnp.array([0.1, 1, 10]))

    path, seconds = timed(lambda X, y: tj.ridge(X, y, lams, intercept=True, kernel=kernel), *train)
    print(f"\n{title}\n  path of {len(path.check())} lambdas, coef {path.coef.shape}: {seconds}")
    for fit, score in zip(path[::66], r2(path)[::66], strict=True):
        print(f"    lambda {fit.lam:8.2e}   norm {fit.norm:8.2f}   held-out R2 {score:6.3f}")
    (best, slopes), seconds = timed(choose, *train)
    print(f"  leave-one-out, with no grid: {seconds}")
    print(f"    picks lambda {best.parameter:.3e}, with held-out R2 {r2(best.fit.check()):.3f}")
    print(f"    score {best.score:.1f}, whose gradient in lambda is {slopes[1]:.2g}")
    print(f"    at a tenth of that lambda it is {slopes[0]:.4g}, and at ten times {slopes[2]:.4g}")


def main() -> None:
    try:
        from sklearn.datasets import load_diabetes
    except ImportError:
        raise SystemExit('The demonstration needs scikit-learn: pip install "tikhojax[examples]"') from None

    jax.config.update("jax_enable_x64", jax.default_backend() != "tpu")
    X, y = map(np.asarray, load_diabetes(return_X_y=True))
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [3 * len(y) // 4])
    X = (X - X[train].mean(0)) / X[train].std(0)
    print(f"device: {jax.devices()[0].device_kind}, {jnp.result_type(float)}")
    print(f"diabetes (Efron et al., 2004): {len(train)} rows to fit, {len(test)} held out")
    for title, kernel in [("ridge", None), ("kernel ridge, RBF with length scale 5", tj.kernels.RBF(5.0))]:
        show(title, kernel, (X[train], y[train]), (X[test], y[test]))


if __name__ == "__main__":
    main()
