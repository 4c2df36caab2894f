"""Ridge regression in closed form."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._base import arrays
from .._base.status import worst
from .._base.stop import Stop
from .._jax.batching import anywhere, in_batches
from .._jax.derivatives import frozen, with_value
from .._jax.jit import compiled
from .._model.checks import Options
from .._model.fit import Fit
from .._model.predictor import Solution
from .._plan.groups import ridge_by_target
from .._plan.plan import Method
from .._plan.problem import Problem
from .._plan.public import public
from .._posterior.gaussian import posterior
from .._streams.stand_in import quick_ridge
from .._streams.summary import Summary
from ..features import _FeaturesLike
from ..filters import _tikhonov
from ..kernels import _KernelLike
from ..penalties import Groups, Penalty
from .gather import gather


@public
def ridge(
    X: Any,
    y: Any,
    lam: Any,
    *,
    intercept: bool = False,
    sample_weight: Any = None,
    kernel: _KernelLike | None = None,
    features: _FeaturesLike | None = None,
    penalty: Penalty | None = None,
    prior_mean: Any = None,
    offset: Any = None,
    method: Method = "auto",
    per_target: bool = False,
    tol: Any = None,
    max_steps: int | None = None,
) -> Fit:
    """Minimize (1/n) Σ |f(xᵢ) − yᵢ|² + λ‖f‖²: w = (XᵀX + nλI)⁻¹Xᵀy, or α = (K + nλI)⁻¹y with a kernel.

    One λ is solved by Cholesky where that is safe. An array of λ, or a `vmap` over λ, shares one
    eigendecomposition, and a large path a few Cholesky factors. A banded X costs O(n) for each λ, and a
    `Convolution` a pair of transforms. Other operators and sparse matrices take one Krylov space for all λ.

    Args:
        X: inputs of shape (n, d), dense, sparse or an operator; or a `Spectrum` or a `Summary`.
            For your own `kernel` or `features`, its rows may have any shape.
        y: targets of shape (n,) or (n, t).
        lam: λ ≥ 0, of any shape, whose axes lead the result. 0 gives the minimum-norm least-squares
            fit, and ∞ the unpenalized part alone.
        intercept: whether to fit an unpenalized constant.
        sample_weight: shape (n,). A row of weight zero may hold anything.
        kernel: from `tj.kernels`, or a function of two batches of rows.
        features: from `tj.features`, or a function of a batch of rows.
        penalty: from `tj.penalties`, in place of ‖w‖².
        prior_mean: the w to shrink toward.
        offset: of shape (n,), or that of `predict(X)`. The loss adds it to f, and `predict` does not.
        method: "auto", or "cholesky", "gram" or "svd" to force a route. "cg" uses only products with X,
            or with blocks of the kernel matrix, which is never held whole.
        per_target: whether the last axis of `lam` pairs with the targets. The weights of `Groups` may
            then have a column for each target too, as `select` leaves its `group_weights`.
        tol: for the routes that iterate, the relative error of `coef` to stop at. By default √eps or less.
        max_steps: for the same routes, the most steps to take. By default 20,000, or 1,000 with a kernel.

    >>> import tikhojax as tj
    >>> print(tj.ridge([[1.0, 1.0]], [1.0], [0.0, 2.0]).coef.round(3))
    [[0.5  0.5 ]
     [0.25 0.25]]
    """
    columns = None
    if arrays.as_flag(per_target, "per_target") and isinstance(penalty, Groups) and penalty.p.ndim == 2:
        columns, penalty = penalty.p, penalty._loosest(1)
    options = Options(intercept, sample_weight, kernel, features, penalty, prior_mean, method, offset=offset)
    problem = gather(X, y, "ridge", options)
    y = problem.data.y
    lam = arrays.as_real(lam, "lam", problem.dtype)
    if per_target and y.ndim == 2 and lam.shape[-1:] != y.shape[1:]:
        raise ValueError(
            f"With `per_target`, the last axis of `lam` must pair with the {y.shape[1]} targets; "
            f"got shape {lam.shape}."
        )
    if per_target and y.ndim == 1:
        raise ValueError(f"With `per_target`, `y` must have shape (n, t); got {y.shape}.")
    plan = problem.plan
    growing = isinstance(X, Summary) and X._recent is not None and problem.model.penalty is None
    if growing and lam.ndim == 0 and plan.single is not None and plan.fallback is not None:
        return _online(X, lam, problem.model.prior_mean, problem.model.intercept)
    problem = problem.replace(stop=Stop.of(tol, max_steps, problem.dtype, 0))
    if columns is None:
        return _ridge(problem, lam, bool(per_target))
    if columns.shape[1] != y.shape[1]:
        raise ValueError(
            f"With `per_target`, the weights of `Groups` must have shape (groups,) or "
            f"(groups, {y.shape[1]}), a column for each target; got {columns.shape}."
        )
    return ridge_by_target(problem, arrays.cast(columns, problem.dtype), lam)


@compiled("intercept")
def _online(summary: Summary, lam: Float[Array, ""], prior_mean: Array | None, intercept: bool) -> Fit:
    """For a step of the caller's loop: the usual fit, with its coefficients from `quick_ridge` if it can.

    The rows that stand in for the summary are made inside the branches, so that the compiler drops them,
    unless something else is read or differentiated.
    """
    quick = quick_ridge(summary, lam, prior_mean, intercept)
    options = Options(intercept, prior_mean=None if prior_mean is None else prior_mean.T)

    def by_gram() -> Fit:
        problem = gather(summary, None, "ridge", options)
        problem = problem.replace(plan=problem.plan._replace(fallback=None, checked=False)).cleaned("each")
        sums = frozen(problem.system).sums(frozen(problem.data.response))._replace(G=quick.gram, error=0.0)
        fit = problem.in_units(ridge_fit(problem.factored(_tikhonov(lam), sums=sums), lam, False))
        coef, level = with_value((fit.coef, fit.intercept), (quick.coef, quick.intercept))
        return dataclasses.replace(fit, coef=coef, intercept=level, status=jnp.zeros_like(fit.status))

    by_rows = lambda: _ridge(gather(summary, None, "ridge", options), lam, False)  # noqa: E731
    return lax.cond(anywhere(~quick.trusted), by_rows, by_gram)


@compiled("per_target")
def _ridge(problem: Problem, lam: Array, per_target: bool) -> Fit:
    problem = problem.cleaned("each")
    # To keep a Spectrum's factor would be to copy it, which takes longer than the fit.
    return problem.in_units(ridge_fit(problem, lam, per_target, keep=problem.factor is None))


def ridge_fit(problem: Problem, lam: Float[Array, "..."], per_target: bool, *, keep: bool = True) -> Fit:
    """`ridge`, on a cleaned problem. See `posterior` for `keep`."""
    lams, belief = lam if per_target else lam[..., None], None
    if problem.plan.each and lam.size > 1:
        solution, status = _each_by_cholesky(problem, lams)
    else:
        problem = problem.factored(_tikhonov(lam))
        solution, status = solve_ridge(problem, lams)
        if problem.plan.has_bands or not problem.plan.iterative:
            belief = posterior(problem, lam if lam.size == 1 else None, keep=keep)
    return problem.fit(solution, lam, worst(status, problem.status()), posterior=belief)


def solve_ridge(problem: Problem, lam: Float[Array, "*path #t"]) -> tuple[Solution, Int[Array, "*path"]]:
    """`Problem.ridge`, with one status for all targets."""
    solution, status = problem.ridge(lam)
    return solution, jnp.max(status, -1)


def _each_by_cholesky(problem: Problem, lam: Float[Array, "*path #t"]) -> tuple[Solution, Array]:
    def one(lam: Array, Y: Array) -> tuple[Solution, Array]:
        return solve_ridge(problem.fitting(Y).factored(_tikhonov(lam)), lam)

    def entry(lam: Array) -> tuple[Solution, Array]:
        if len(lam) == 1:
            return one(lam, problem.data.response)
        solution, status = in_batches(
            lambda pair: one(*pair), (lam[:, None], problem.data.response[:, None]), 8
        )
        return jax.tree.map(lambda x: x[:, 0], solution), jnp.max(status)

    out = in_batches(entry, lam.reshape(-1, lam.shape[-1]), 8)
    return jax.tree.map(lambda x: x.reshape(lam.shape[:-1] + x.shape[1:]), out)
