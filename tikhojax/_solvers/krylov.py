"""Conjugate gradients and minimal residuals, for the squared loss."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._base.status import report
from .._core.fit import Fit
from .._core.iteration import Iteration, Trail, fit_iterates
from .._core.krylov import krylov
from .._core.loop import Steps
from .._core.problem import as_flag
from .._core.risk import Point, Pointwise
from ..features import FeatureMap
from ..kernels import Kernel
from ..losses import Squared


class KrylovIteration(Iteration):
    minimal: bool = eqx.field(static=True)
    reorthogonalize: bool = eqx.field(static=True)

    def run(self, risk: Pointwise, start: Point, steps: Steps, lam: Array, radius: Array | None) -> Trail:
        w, status = krylov(risk.space, risk.Y[0], lam, steps, self.minimal, self.reorthogonalize)
        return Trail.of(risk, Point(w[:, None], jnp.zeros((len(w), *start.b.shape), w.dtype)), status)


def conjugate_gradient(
    X: Any,
    y: Any,
    lam: Any,
    steps: Any,
    *,
    reorthogonalize: bool = True,
    max_steps: int | None = None,
    intercept: bool = False,
    sample_weight: Any = None,
    kernel: Kernel | None = None,
    features: FeatureMap | None = None,
    prior_mean: Any = None,
) -> Fit:
    """Conjugate gradients on (XᵀX + nλI)w = Xᵀy, or on (K + nλI)α = y. Returns iterate number `steps`.

    For a linear model this is CGLS, and at λ = 0 partial least squares with `steps` components. One run
    serves every λ. Past convergence the iterate stays at the ridge solution.

    Args:
        lam: λ, or an array of them.
        steps: a count, or an array of them. 0 is the start. The path's shape is `lam.shape + steps.shape`.
        reorthogonalize: whether to keep the basis orthogonal, at the cost of one vector of memory a step.
            Without it, rounding errors delay the iterates of an ill-posed problem after a few steps.
        max_steps: a static bound on `steps`, needed only if that is traced.

    >>> import tikhojax as tj
    >>> print(tj.conjugate_gradient([[1.0, 0.0], [0.0, 0.5]], [1.0, 1.0], 0.0, [1, 2, 10]).coef.round(3))
    [[1.176 0.588]
     [1.    2.   ]
     [1.    2.   ]]
    """
    fit = fit_iterates(
        KrylovIteration(False, as_flag(reorthogonalize, "reorthogonalize")),
        *(X, y, lam, steps),
        loss=Squared(),
        init=None,
        max_steps=max_steps,
        intercept=intercept,
        sample_weight=sample_weight,
        kernel=kernel,
        features=features,
        prior_mean=prior_mean,
    )
    report(fit.status, "conjugate_gradient")
    return fit


def minimal_residual(
    X: Any,
    y: Any,
    lam: Any,
    steps: Any,
    *,
    reorthogonalize: bool = True,
    max_steps: int | None = None,
    intercept: bool = False,
    sample_weight: Any = None,
    kernel: Kernel | None = None,
    features: FeatureMap | None = None,
    prior_mean: Any = None,
) -> Fit:
    """The least ‖Xᵀy − (XᵀX + nλI)w‖, or ‖y − (K + nλI)α‖, over the Krylov space of dimension `steps`.

    For a linear model this is LSMR, and with a kernel MINRES, whose matrix may be singular or indefinite.
    The arguments are those of `conjugate_gradient`.

    >>> import tikhojax as tj
    >>> print(tj.minimal_residual([[1.0, 0.0], [0.0, 0.5]], [1.0, 1.0], 0.0, [1, 2]).coef.round(3))
    [[1.046 0.523]
     [1.    2.   ]]
    """
    fit = fit_iterates(
        KrylovIteration(True, as_flag(reorthogonalize, "reorthogonalize")),
        *(X, y, lam, steps),
        loss=Squared(),
        init=None,
        max_steps=max_steps,
        intercept=intercept,
        sample_weight=sample_weight,
        kernel=kernel,
        features=features,
        prior_mean=prior_mean,
    )
    report(fit.status, "minimal_residual")
    return fit
