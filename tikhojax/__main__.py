"""`python -m tikhojax`: ridge and kernel paths on scikit-learn's digits and diabetes data."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tikhojax as tj
from tikhojax._backend.devices import host


def timed(function: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, str]:
    """The result, and how long the first call took, which compiles, and the second."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args, **options))
    between = time.perf_counter()
    jax.block_until_ready(function(*args, **options))
    return result, f"first call {between - start:.1f} s, then {1000 * (time.perf_counter() - between):.2f} ms"


def show(title: str, kernel: tj.kernels.Kernel | None, train: tuple[Any, Any], test: tuple[Any, Any]) -> Any:
    def r2(fit: tj.Fit) -> Any:
        return 1 - np.mean((np.asarray(fit.predict(test[0])) - test[1]) ** 2, -1) / np.var(test[1])

    path, seconds = timed(tj.ridge, *train, np.logspace(-4, 2, 200), intercept=True, kernel=kernel)
    print(f"\n{title}\n  path of {len(path)} lambdas, coef {path.coef.shape}: {seconds}")
    for lam, norm, score in np.column_stack([path.lam, path.norm, r2(path)])[::66]:
        print(f"    lambda {lam:8.2e}   norm {norm:8.2f}   held-out R2 {score:6.3f}")
    best, seconds = timed(tj.select, *train, intercept=True, kernel=kernel)
    print(f"  leave-one-out, with no grid: {seconds}")
    print(
        f"    picks lambda {best.parameter:.3e}, score {best.score:.1f}, with held-out R2 {r2(best.fit):.3f}"
    )
    return float(best.parameter)


def digits(images: np.ndarray, labels: np.ndarray) -> None:
    """Some pixels are blank in every image, so in float32 the normal equations lose the least λ."""
    X, Y, n = (images / 16).astype(np.float32), np.eye(10, dtype=np.float32)[labels], 1200
    lams = np.logspace(-10, 1, 100, dtype=np.float32)
    print(f"\ndigits (Alpaydin and Kaynak, 1998), float32 under jit: {n} rows to fit, {len(X) - n} held out")

    @jax.jit
    def path(X: Any, Y: Any, new: Any) -> Any:
        fits = tj.ridge(X, Y, lams, intercept=True)
        return fits.coef, jnp.argmax(fits.predict(new), -1)

    (coef, guesses), seconds = timed(path, X[:n], Y[:n], X[n:])
    print(f"  path of {len(lams)} lambdas, coef {coef.shape} in {coef.dtype}: {seconds}")
    for lam, accuracy in np.column_stack([lams, np.mean(np.asarray(guesses) == labels[n:], 1)])[::33]:
        print(f"    lambda {lam:8.2e}   held-out accuracy {accuracy:.3f}")

    U, sigma, Vt = np.linalg.svd(X[:n] - X[:n].mean(0, np.float64), full_matrices=False)
    exact = Vt.T * (sigma / (sigma**2 + n * lams[:, None].astype(np.float64)))[:, None] @ (U.T @ Y[:n])
    errors = np.linalg.norm(np.asarray(coef) - exact, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))
    print(f"  largest relative error along the path, against an SVD in float64: {errors.max():.0e}")


def diabetes(X: np.ndarray, y: np.ndarray) -> None:
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [3 * len(y) // 4])
    X = (X - X[train].mean(0)) / X[train].std(0)
    title = f"diabetes (Efron et al., 2004), {jnp.result_type(float)}"
    print(f"\n{title}: {len(train)} rows to fit, {len(test)} held out")
    train, test, kernel = (X[train], y[train]), (X[test], y[test]), tj.kernels.RBF(5.0)
    show("ridge", None, train, test)
    lam = show("kernel ridge, RBF with length scale 5", kernel, train, test)

    def scores(lams: Any, X: Any, y: Any) -> Any:
        return jnp.sum(tj.evaluate(X, y, lams, intercept=True, kernel=kernel))

    slopes, seconds = timed(jax.jit(jax.grad(scores)), lam * np.array([0.1, 1, 10]), *train)
    print(f"  the score's gradient in lambda: {seconds}")
    print(
        "    {:.4g} at a tenth of that lambda, {:.2g} there, and {:.4g} at ten times".format(*slopes.tolist())
    )


def main() -> None:
    try:
        from sklearn.datasets import load_diabetes, load_digits
    except ImportError:
        raise SystemExit('The demonstration needs scikit-learn: pip install "tikhojax[examples]"') from None

    print(f"device: {jax.devices()[0].device_kind}")
    with jax.enable_x64(False):
        digits(*map(np.asarray, load_digits(return_X_y=True)))
    with jax.enable_x64(host().float64):
        diabetes(*map(np.asarray, load_diabetes(return_X_y=True)))


if __name__ == "__main__":
    main()
