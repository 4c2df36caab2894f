"""The least loss within a ball."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from .._base import arrays
from .._base.derivatives import frozen
from .._base.jit import compiled
from .._base.shortcut import shortcut
from .._base.status import Status, flag, is_bad, poison, report, worst
from .._convex.minimize import Stop
from .._convex.search import search
from .._convex.task import Task, by_target
from .._linear.factor import Factors
from .._linear.matching import matched, shrunk, untold
from .._model.fit import Fit, assemble
from .._model.problem import Problem
from .._numerics.linalg import safe_sqrt
from ..features import FeatureMap
from ..kernels import Kernel
from ..losses import Loss, Squared
from ..penalties import Penalty
from .bound import bound_fit
from .call import gather_for


@shortcut
def ivanov(
    X: Any,
    y: Any,
    radius: Any,
    *,
    loss: Loss = Squared(),
    intercept: bool = False,
    sample_weight: Any = None,
    kernel: Kernel | None = None,
    features: FeatureMap | None = None,
    penalty: Penalty | None = None,
    prior_mean: Any = None,
    tol: Any = None,
    max_steps: Any = None,
) -> Fit:
    """Minimize (1/n) Σ ℓ(f(xᵢ), yᵢ) subject to ‖f‖ ≤ radius, for each target.

    `fit.lam` is the λ at which `tikhonov` gives the same fit, with a last axis for several targets. It is
    0 if the bound is slack, and ∞ at radius 0. With the squared loss a path of radii costs about as much
    as a ridge path.

    `radius` may have any shape, whose axes lead the result. The other arguments are those of `tikhonov`;
    `max_steps` limits each solve in the search for λ.

    >>> import tikhojax as tj
    >>> path = tj.ivanov([[1.0, 0.0], [0.0, 1.0]], [3.0, 4.0], [1.0, 10.0])
    >>> print(path.coef.round(3), path.lam.round(3))
    [[0.6 0.8]
     [3.  4. ]] [2. 0.]
    """
    options = dict(kernel=kernel, features=features, penalty=penalty, prior_mean=prior_mean)
    problem, factors, y = gather_for(loss, X, y, intercept=intercept, sample_weight=sample_weight, **options)
    radius, stop = arrays.as_real(radius, "radius", problem.dtype), Stop.of(tol, max_steps, problem.dtype)
    if isinstance(loss, Squared):
        fit = bound_fit(problem, factors, y, radius, "radius")
    else:
        fit = _by_search(problem, factors, y, radius, loss, stop)
    report(fit.status, "ivanov")
    return fit


@compiled()
def _by_search(
    problem: Problem, factors: Factors | None, y: Array, radius: Array, loss: Loss, stop: Stop
) -> Fit:
    problem, loss = problem.cleaned(), arrays.cast(loss, problem.dtype)
    task = Task.of(problem, factors, y, loss, jnp.zeros((), problem.dtype))
    status = worst(task.status, stop.status(), flag(~(radius >= 0), Status.BAD_PARAMETER))

    def solve(task: Task, inputs: tuple[Array, Array]) -> Any:
        radius, wanted = (x[:, None, None] for x in inputs)
        objective = frozen(task).objective(jnp.ones_like(radius))
        point, lam, slack = search(objective, frozen(radius), frozen(stop), wanted)
        lam = matched(_gap, (task, point, radius), lam, ~slack)
        solution, status = task.solution(point, lam)
        lam = jnp.where(slack, 0, jnp.where(radius == 0, jnp.inf, lam))
        if not loss._smooth and problem.intercept:  # Beside the intercept, f is too faint to tell its kinks.
            solution = untold(solution, radius[..., 0] == 0)
        return shrunk(task.problem, solution, jnp.isinf(lam[..., 0])), lam.ravel(), status

    inputs = tuple(
        jnp.broadcast_to(x[..., None], (*radius.shape, len(task.Y))) for x in (radius, ~is_bad(status))
    )
    solution, lam, found = task.over_problems(solve, radius.shape, inputs)
    status = worst(status, jnp.max(found, -1))
    lam = poison(lam[..., 0] if y.ndim == 1 or loss._coupled else lam, is_bad(status))
    return assemble(
        problem, by_target(solution, loss), lam, status, one_target=y.ndim == 1 and not loss._coupled
    )


def _gap(params: Any, lam: Array) -> Array:
    task, point, radius = params
    return safe_sqrt(jnp.sum(task.solution(point, lam)[0].norm ** 2, -1))[:, None, None] - radius
