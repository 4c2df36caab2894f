"""The routes that use products alone."""

import tikhojax as tj

from . import Case

CASES = [
    Case(
        "deconvolution",
        lambda X, y, lam: tj.ridge(tj.operators.Convolution(X[:3, 0], len(y), symmetric=True), y, lam).coef,
    ),
    Case("ridge by products", lambda X, y, lam: tj.ridge(X, y, lam, intercept=True, method="cg").coef),
    Case(
        "kernel ridge by tiles",
        lambda X, y, lam: tj.ridge(X, y, lam, kernel=tj.kernels.RBF(2.0), method="cg").coef,
    ),
]
