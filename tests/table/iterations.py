import tikhojax as tj

from . import Case

absolute, huber = tj.losses.Absolute(), tj.losses.Huber(0.5)

CASES = [
    Case("gradient_descent", lambda X, y, lam: tj.gradient_descent(X, y, lam, (2, 9), momentum=True).coef),
    Case(
        "projected_gradient_descent",
        lambda X, y, radius: tj.projected_gradient_descent(X, y, radius, 5, loss=huber).coef,
    ),
    Case(
        "subgradient_descent",
        lambda X, y, lam: tj.subgradient_descent(X, y, lam, 5, loss=absolute, step_size=0.1).coef,
    ),
    Case("newton", lambda X, y, lam: tj.newton(X, y, lam, 2, loss=huber, intercept=True).coef),
    Case("conjugate_gradient", lambda X, y, lam: tj.conjugate_gradient(X, y, lam, (2, 9)).coef),
    Case(
        "minimal_residual",
        lambda X, y, lam: tj.minimal_residual(X, y, lam, 3, kernel=tj.kernels.RBF(2.0), intercept=True).coef,
    ),
]
