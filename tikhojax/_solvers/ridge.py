"""Ridge regression in closed form."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact, Int

from .._base import arrays
from .._base.batching import in_batches
from .._base.jit import compiled
from .._base.shortcut import shortcut
from .._base.status import Status, flag, report, worst
from .._linear.factor import Factors
from .._linear.kernel_cg import solve_kernel
from .._linear.matrix_free import solve_matrix_free
from .._linear.posterior import posterior
from .._linear.spectrum import data_status, filter_status, form_of
from .._linear.system import Form
from .._model.fit import Fit, Solution, assemble
from .._model.problem import Method, Problem, as_flag
from ..features import FeatureMap
from ..filters import _tikhonov
from ..kernels import Kernel
from ..penalties import Penalty
from .call import gather


@shortcut
def ridge(
    X: Any,
    y: Any,
    lam: Any,
    *,
    intercept: bool = False,
    sample_weight: Any = None,
    kernel: Kernel | None = None,
    features: FeatureMap | None = None,
    penalty: Penalty | None = None,
    prior_mean: Any = None,
    method: Method = "auto",
    per_target: bool = False,
    tol: Any = None,
    max_steps: int | None = None,
) -> Fit:
    """Minimize (1/n) Σ |f(xᵢ) − yᵢ|² + λ‖f‖²: w = (XᵀX + nλI)⁻¹Xᵀy, or α = (K + nλI)⁻¹y with a kernel.

    One λ is solved by Cholesky where that is safe. An array of λ, or a `vmap` over λ, factors once. If X
    is an operator or a sparse matrix, one Krylov run serves every λ.

    Args:
        X: inputs of shape (n, d), dense, sparse or a lineax operator; or a `Spectrum` or a `Summary`.
        y: targets of shape (n,) or (n, t).
        lam: λ ≥ 0, of any shape, whose axes lead the result. 0 gives the minimum-norm least-squares
            fit, and ∞ the unpenalized part alone.
        intercept: whether to fit an unpenalized constant.
        sample_weight: shape (n,). A row of weight zero may hold anything.
        kernel: from `tj.kernels`.
        features: from `tj.features`.
        penalty: from `tj.penalties`, in place of ‖w‖².
        prior_mean: the w to shrink toward.
        method: "auto", or "cholesky", "gram" or "svd" to force a route. "cg" uses only products with X,
            or with blocks of the kernel matrix, which is never held whole.
        per_target: whether the last axis of `lam` pairs with the targets.
        tol: for the routes that iterate, the relative error of `coef` to stop at. By default √eps or less.
        max_steps: for the same routes, the most steps to take. By default 20,000, or 1,000 with a kernel.

    >>> import tikhojax as tj
    >>> print(tj.ridge([[1.0, 1.0]], [1.0], [0.0, 2.0]).coef.round(3))
    [[0.5  0.5 ]
     [0.25 0.25]]
    """
    options = dict(kernel=kernel, features=features, penalty=penalty, prior_mean=prior_mean, method=method)
    problem, factors, y = gather(X, y, intercept=intercept, sample_weight=sample_weight, **options)
    lam = arrays.as_real(lam, "lam", problem.dtype)
    if as_flag(per_target, "per_target") and y.ndim == 2 and lam.shape[-1:] != y.shape[1:]:
        raise ValueError(
            f"With `per_target`, the last axis of `lam` must pair with the {y.shape[1]} targets; "
            f"got shape {lam.shape}."
        )
    if per_target and y.ndim == 1:
        raise ValueError(f"With `per_target`, `y` must have shape (n, t); got {y.shape}.")
    tol = None if tol is None else arrays.as_scalar(tol, "tol", problem.dtype)
    max_steps = None if max_steps is None else arrays.as_static_count(max_steps, "max_steps")
    fit = ridge_fit(problem, factors, y, lam, bool(per_target), tol, max_steps)
    report(fit.status, "ridge")
    return fit


@compiled("per_target", "max_steps")
def ridge_fit(
    problem: Problem,
    factors: Factors | None,
    y: Array,
    lam: Array,
    per_target: bool,
    tol: Array | None = None,
    max_steps: int | None = None,
) -> Fit:
    """`ridge`, after the checks. `factors` are a Spectrum's, or None."""
    problem = problem.cleaned()
    Y, lams = problem.beyond_prior(problem.targets(y)), lam if per_target else lam[..., None]
    if problem.matrix_free or problem.method == "cg":
        solve = solve_matrix_free if problem.matrix_free else solve_kernel
        solution, status = solve(problem, Y, lams, tol, max_steps)
        status = worst(status, problem.status(Y), flag(tol is not None and ~(tol >= 0), Status.BAD_PARAMETER))
        return assemble(problem, solution, lam, status, one_target=y.ndim == 1)
    form = form_of(problem)
    if problem.method == "cholesky" and lam.size > 1:
        (solution, status), belief = _each_by_cholesky(problem, form, Y, lams), None
    else:
        factors = factors or form.factor(_tikhonov(lam), Y, problem.method)
        solution, status = solve_ridge(problem, form, factors, Y, lams)
        belief = posterior(problem, form, factors)
    status = worst(status, data_status(problem, form, Y))
    return assemble(problem, solution, lam, status, one_target=y.ndim == 1, posterior=belief)


def solve_ridge(
    problem: Problem, form: Form, factors: Factors, Y: Inexact[Array, "t n"], lam: Float[Array, "*path #t"]
) -> tuple[Solution, Int[Array, "*path"]]:
    """The solution and its status for each λ, which may differ from target to target."""
    solution = form.ridge(factors, Y, factors.finite(lam)[..., None])
    if problem.penalty is None:  # At λ = ∞, exactly zero rather than nearly.
        some = ~jnp.isposinf(lam)
        solution = solution.replace(coef=solution.coef * some[..., None], norm=solution.norm * some)
    return solution, jnp.max(
        filter_status(factors, _tikhonov(lam), null_matters=problem.kernel is not None), -1
    )


def _each_by_cholesky(problem: Problem, form: Form, Y: Array, lam: Array) -> tuple[Solution, Array]:
    def one(lam: Array, Y: Array) -> tuple[Solution, Array]:
        return solve_ridge(problem, form, form.factor(_tikhonov(lam), Y, "cholesky"), Y, lam)

    def entry(lam: Array) -> tuple[Solution, Array]:
        if len(lam) == 1:
            return one(lam, Y)
        solution, status = in_batches(lambda pair: one(*pair), (lam[:, None], Y[:, None]), 8)
        return jax.tree.map(lambda x: x[:, 0], solution), jnp.max(status)

    out = in_batches(entry, lam.reshape(-1, lam.shape[-1]), 8)
    return jax.tree.map(lambda x: x.reshape(lam.shape[:-1] + x.shape[1:]), out)
