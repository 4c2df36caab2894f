"""Conjugate gradients and minimal residuals, for the squared loss."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._base.derivatives import no_derivative, with_value
from .._base.loop import Steps, counted
from .._base.status import report, worst
from .._convex.risk import Point, Pointwise
from .._linear.factor import ACTIVE, Factors
from .._linear.spectrum import data_status, form_of
from .._model.design import Dense, KernelDesign
from .._model.fit import Fit, assemble
from .._model.problem import Problem, as_flag
from .._numerics.krylov import GolubKahan, Lanczos, krylov, krylov_gains
from .._numerics.linalg import safe_divide, safe_sqrt
from ..features import FeatureMap
from ..filters import _Krylov, _tikhonov
from ..kernels import Kernel
from ..losses import Squared
from .iteration import Iteration, Trail, fit_iterates, run_iteration


class KrylovIteration(Iteration):
    minimal: bool = eqx.field(static=True)
    reorthogonalize: bool = eqx.field(static=True)

    def run(self, risk: Pointwise, start: Point, steps: Steps, lam: Array, radius: Array | None) -> Trail:
        A, y = risk.space, risk.Y[0]
        process = (
            Lanczos(A, y, A.free) if isinstance(A, KernelDesign) else GolubKahan(A, y, isinstance(A, Dense))
        )
        w, objective, status = krylov(process, lam, steps, self.minimal, self.reorthogonalize)
        trail = Trail.of(risk, Point(w[:, None], jnp.zeros((len(w), *start.b.shape), w.dtype)), status)
        if objective is None:
            return trail
        return trail._replace(risk=with_value(trail.risk, objective - lam * trail.square))

    def check_size(self, problem: Problem, steps: Steps, shape: tuple[int, int]) -> None:
        length = problem.width if problem.kernel is None else len(problem.X)
        count = shape[0] * min(steps.limit, length, len(problem.X))
        size = count * length * problem.X.dtype.itemsize / 1e9
        if self.reorthogonalize and size > problem.gigabytes:
            raise ValueError(
                f"This keeps {count:,} basis vectors of length {length:,}, {size:.3g} GB of memory, and the "
                f"limit is {problem.gigabytes:g} GB. Lower `steps` or `max_steps`, fit fewer targets, "
                "pass reorthogonalize=False to `conjugate_gradient` or `minimal_residual`, or raise "
                "`tj.dense_limit`."
            )


def krylov_fit(
    problem: Problem, factors: Factors | None, y: Array, filter: _Krylov, limit: int | None
) -> Fit:
    """`spectral` with a Krylov filter. Only a `penalty` calls for a factorization."""
    if problem.method == "cholesky":
        raise ValueError(
            f"`method='cholesky'` cannot be combined with `filter` {type(filter).__name__}: "
            "it solves ridge only."
        )
    zero = jnp.zeros((), problem.dtype)
    if problem.penalty is None:
        # A run ends within as many steps as there are rows, and one more stands for any count beyond.
        limit = limit or len(y) + 1
        steps = Steps(jnp.minimum(filter.steps, limit), limit)
        fit = run_iteration(
            KrylovIteration(filter._minimal, True), problem, y, Squared(), None, zero, None, steps
        )
        return dataclasses.replace(fit, objective=None)

    problem = no_derivative("derivatives of a Krylov filter with a `penalty`, except in y", problem.cleaned())
    form, Y = form_of(problem), problem.beyond_prior(problem.targets(y))
    factors = factors or form.factor(_tikhonov(zero), None, problem.method, rows=True)
    modes = form.modes(factors, Y)
    c = jnp.abs(modes.coefficients) * jnp.where(modes.split, 1, safe_divide(1, safe_sqrt(factors.mu)))
    active = factors.kind == ACTIVE
    gains, status = krylov_gains(filter.steps, filter._minimal, active * factors.mu, active * c, kernel=False)
    solution = form.filtered(factors, Y, factors.by_kind(gains))
    status = worst(status, data_status(problem, form, Y))
    return assemble(problem, solution, jnp.zeros_like(status, zero.dtype), status, one_target=y.ndim == 1)


@counted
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


@counted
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
