"""Deblurring by an operator, and kernel ridge without the kernel matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import tikhojax as tj

from .harness import Trial, Workload, along_path, relative_error
from .spectral import rbf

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

    def plain(transfer, y, lams):
        """Conjugate gradients from each λ to the next smaller one. Like ours, it has only the products."""
        blur = functools.partial(filtered, jnp.fft, transfer)
        back = functools.partial(filtered, jnp.fft, transfer.conj())

        def solve(w, lam):
            tol = 0.8 * TOL * n * lam  # The loosest, to a tenth, that brings every λ within TOL.
            w = jax.scipy.sparse.linalg.cg(lambda w: back(blur(w)) + n * lam * w, back(y), w, tol=tol)[0]
            return w, w

        return jax.lax.scan(solve, jnp.zeros(n), lams, reverse=True)[1]

    def error(ours, theirs):
        return max(along_path(w, exact) for w in (ours, theirs))

    return Trial(ours, (transfer, y, lams), [plain], {"SciPy lsqr for each λ": scipy_lsqr}, error, TOL)


def exact_kernel(large):
    n, d, lam, rng = 40_000 if large else 15_000, 8, 1e-5, np.random.default_rng(0)
    X = rng.standard_normal((n, d)).astype(np.float32)
    y = (np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.1 * rng.standard_normal(n)).astype(np.float32)

    def plain(X, y):
        M = rbf(X, X, 2.0) + n * lam * jnp.eye(n, dtype=X.dtype)
        return jax.scipy.linalg.cho_solve((jax.lax.linalg.cholesky(M, symmetrize_input=False), True), y)

    def sklearn():
        from sklearn.kernel_ridge import KernelRidge

        return KernelRidge(n * lam, kernel="rbf", gamma=1 / 8).fit(X, y).dual_coef_

    def ours(X, y):
        return tj.ridge(X, y, lam, kernel=tj.kernels.RBF(2.0), method="cg").coef

    return Trial(ours, (X, y), [plain], {"scikit-learn KernelRidge": sklearn}, relative_error, 1e-3)


WORKLOADS = [
    Workload(
        "deblurring 256 × 256 by products, 50 λ",
        deblurring,
        cases={"symmetric blur": {"streak": False}, "one-sided blur": {"streak": True}},
    ),
    Workload("exact RBF ridge without the matrix, n = 15,000, float32", exact_kernel),
]
