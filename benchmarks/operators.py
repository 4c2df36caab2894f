"""Deblurring by an operator, and kernel ridge without the kernel matrix."""

import functools

import jax.numpy as jnp
import numpy as np

import tikhojax as tj

from .floor import Work
from .harness import Trial, Workload, relative_error

TOL = 1e-6


def deblurring(large, streak):
    """A periodic Gaussian blur of width 2. With `streak` it trails to one side, and is not symmetric."""
    import lineax

    side, rng = 1024 if large else 256, np.random.default_rng(0)
    n, offsets = side**2, np.fft.fftfreq(side, 1 / side)
    bell, trail = np.exp(-(offsets**2) / 8), np.where(offsets >= 0, 0.6 ** np.abs(offsets), 0)
    spread = np.outer(bell, trail if streak else bell)
    transfer = np.fft.rfft2(spread / spread.sum())
    image = np.kron(rng.uniform(size=(16, 16)), np.ones((side // 16, side // 16)))

    def filtered(fft, gains, w):
        return fft.irfft2(gains * fft.rfft2(w.reshape(side, side)), (side, side)).ravel()

    y = filtered(np.fft, transfer, image) + 0.01 * rng.standard_normal(n)
    lams = np.geomspace(1e-4, 1, 50) / n
    exact = [filtered(np.fft, transfer.conj() / (np.abs(transfer) ** 2 + n * lam), y) for lam in lams]

    def ours(transfer, y, lams):
        X = lineax.FunctionLinearOperator(functools.partial(filtered, jnp.fft, transfer), y)
        return tj.ridge(X, y, lams, tol=TOL).coef

    def scipy_lsqr():
        import scipy.fft
        from scipy.sparse.linalg import LinearOperator, lsqr

        X = LinearOperator(
            (n, n), *(functools.partial(filtered, scipy.fft, h) for h in (transfer, transfer.conj()))
        )
        # Its test is on the residual. This is the loosest power of ten that brings every λ within TOL.
        return np.stack([lsqr(X, y, np.sqrt(n * lam), atol=1e-9, btol=1e-9)[0] for lam in lams])

    # Each product is two real transforms of 2.5 n log₂n operations, and passes over 8 vectors.
    steps, products, vectors = (700, 2, 2) if streak else (120, 1, 3)
    work = Work(steps * n * (products * 5 * np.log2(n) + 2 * vectors * len(lams)), steps * products * 64 * n)
    return Trial(
        ours,
        (transfer, y, lams),
        {"SciPy lsqr per λ": scipy_lsqr},
        error=lambda ours, theirs: max(relative_error(list(np.asarray(w)), exact) for w in (ours, theirs)),
        tolerance=TOL,
        work=work,
    )


def exact_kernel(large):
    n, d, lam, rng = 200_000 if large else 30_000, 8, 1e-5, np.random.default_rng(0)
    X = rng.standard_normal((n, d)).astype(np.float32)
    y = (np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * rng.standard_normal(n)).astype(np.float32)

    def residual(alpha, _):
        """Of (K + nλI)α = y on 500 rows, in float64."""
        from scipy.spatial.distance import cdist

        alpha = np.asarray(alpha, float)
        f = np.concatenate([np.exp(-cdist(x, X, "sqeuclidean") / 8) @ alpha for x in np.split(X[:500], 10)])
        return relative_error(f + n * lam * alpha[:500], y[:500])

    return Trial(
        lambda X, y, lam: tj.ridge(X, y, lam, kernel=tj.kernels.RBF(2.0), method="cg").coef,
        (X, y, np.float32(lam)),
        {},
        error=residual,
        tolerance=np.finfo(np.float32).eps ** 0.5,
        work=Work(flops=3 * n * 1024**2 + 10 * n * n * (d + 2), eigh=(1024,), dtype="float32"),
    )


WORKLOADS = [
    Workload("deblurring 256 × 256, 50 λ, symmetric blur", functools.partial(deblurring, streak=False), 20),
    Workload("deblurring 256 × 256, 50 λ, one-sided blur", functools.partial(deblurring, streak=True), 20),
    Workload("exact RBF ridge, n = 30,000, float32", exact_kernel),
]
