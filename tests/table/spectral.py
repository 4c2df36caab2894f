import tikhojax as tj

from . import Case


def by_spectrum(X, y, lam):
    spectrum = tj.decompose(X)
    return spectrum.dof(lam) * tj.ridge(spectrum, y, lam).predict_std(X)


CASES = [
    Case("ridge", lambda X, y, lam: tj.ridge(X, y, lam, intercept=True).coef),
    Case(
        "spectral",
        lambda X, y, t: tj.spectral(X, y, tj.filters.GradientFlow(t), kernel=tj.kernels.RBF(2.0)).coef,
    ),
    Case("decompose", by_spectrum),
    Case("evaluate", lambda X, y, lam: tj.evaluate(X.T, y[:4], lam, intercept=True)),
    Case("select", lambda X, y, noise: tj.select(X, y, None, tj.criteria.UPRE(noise)).fit.coef, (0.5, 0.7)),
]
