"""Conjugate gradients and minimal residuals, for the squared loss."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Inexact

from .._base.arrays import as_flag
from .._base.status import worst
from .._convex.risk import Point, Pointwise
from .._dense.factor import ACTIVE
from .._jax.derivatives import no_derivative, with_value
from .._model.checks import Options
from .._model.design import Design
from .._model.fit import Fit
from .._numerics.krylov import GolubKahan, Lanczos, krylov, krylov_gains
from .._numerics.loop import Steps
from .._plan.problem import Problem
from .._plan.public import public
from ..features import _FeaturesLike
from ..filters import _Krylov, _tikhonov
from ..kernels import _KernelLike
from ..losses import Squared
from ..penalties import Penalty
from .iteration import Iterates, Iteration, dimension, fit_iterates, run_iteration, side_by_side


class _Stacked(eqx.Module):
    """A above L. λ is the weight of L's rows, and not a factor √λ, which has no derivative at 0."""

    design: Design
    penalty: Penalty
    lam: Float[Array, ""]

    @property
    def weights(self) -> Float[Array, " rows"]:
        below = self.penalty._rows(jnp.zeros(self.size, self.lam.dtype))[1]
        return jnp.append(self.design.weights, self.lam * below)

    @property
    def size(self) -> int:
        return self.design.size

    def _below(self, w: Inexact[Array, "*b d"]) -> Inexact[Array, "*b k"]:
        return jnp.vectorize(lambda w: self.penalty._rows(w)[0], signature="(d)->(k)")(w)

    def apply(self, w: Inexact[Array, "*b d"]) -> Inexact[Array, "*b rows"]:
        return jnp.concatenate([self.design.apply(w), self._below(w)], -1)

    def adjoint(self, r: Inexact[Array, "*b rows"]) -> Inexact[Array, "*b d"]:
        above, below = jnp.split(r, [len(self.design.weights)], -1)
        w = self.design.adjoint(above)
        return w + jnp.conj(jax.vjp(self._below, jnp.zeros_like(w))[1](jnp.conj(below))[0])


class KrylovIteration(Iteration):
    minimal: bool = eqx.field(static=True)
    reorthogonalize: bool = eqx.field(static=True)

    def run(self, risk: Pointwise, start: Point, steps: Steps, lam: Array, radius: Array | None) -> Iterates:
        A, y, shift = risk.design, risk.Y[0], lam
        if risk.penalty is None:
            process = Lanczos(A, y, A.free) if A.dual else GolubKahan(A, y, A.held)
        else:  # λΩ is no shift, so each λ has a Krylov space of its own.
            stacked, shift = _Stacked(A, risk.penalty, lam), jnp.zeros_like(lam)
            process = GolubKahan(stacked, jnp.pad(y, (0, len(stacked.weights) - len(y))), A.held)
        w, objective, status = krylov(process, shift, steps, self.minimal, self.reorthogonalize)
        iterates = Iterates.of(risk, Point(w[:, None], jnp.zeros((len(w), *start.b.shape), w.dtype)), status)
        if objective is None:
            return iterates
        return iterates._replace(risk=with_value(iterates.risk, objective - lam * iterates.square))

    def check_size(self, problem: Problem, steps: Steps, shape: tuple[int, int]) -> None:
        length = problem.model.size(problem.data)
        count = shape[0] * min(steps.limit, dimension(problem))
        size = count * length * problem.data.X.dtype.itemsize / 1e9
        if self.reorthogonalize and size > problem.plan.gigabytes:
            raise ValueError(
                f"This keeps {count:,} basis vectors of length {length:,}, {size:.3g} GB of memory, and the "
                f"limit is {problem.plan.gigabytes:g} GB. Lower `steps` or `max_steps`, fit fewer targets, "
                "pass reorthogonalize=False to `conjugate_gradient` or `minimal_residual`, or raise "
                "`tj.dense_limit`."
            )

    def width(self, problem: Problem, classes: int) -> int | None:
        own_bases = self.reorthogonalize and problem.model.penalty is not None
        return side_by_side(problem.data.Y.shape[0] * dimension(problem) ** 2) if own_bases else None


def krylov_fit(problem: Problem, filter: _Krylov, limit: int | None) -> Fit:
    """`spectral` with a Krylov filter, on a cleaned problem. Only a `penalty` calls for a factorization."""
    zero, Y = jnp.zeros((), problem.dtype), problem.data.response
    if problem.model.penalty is None:
        # A run ends within as many steps as there are rows, and one more stands for any count beyond.
        limit = limit or len(problem.data) + 1
        steps = Steps(jnp.minimum(filter.steps, limit), limit)
        fit = run_iteration(
            KrylovIteration(filter._minimal, True), problem, Squared(), None, zero, None, steps
        )
        return dataclasses.replace(fit, objective=None)

    what = "derivatives of a Krylov filter with a `penalty`, except in y"
    problem = problem.factored(_tikhonov(zero), rows=True)
    problem = problem.replace(equations=no_derivative(what, problem.system))
    system, factor = problem.system, problem.spectrum
    active = factor.kind == ACTIVE
    mu, sizes = active * factor.mu, active * problem.modes(Y).picard
    gains, status = krylov_gains(filter.steps, filter._minimal, mu, sizes, kernel=False)
    status = worst(status, problem.status())
    return problem.fit(
        system.filtered(factor, Y, factor.by_kind(gains)), jnp.zeros_like(status, zero.dtype), status
    )


@public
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
    kernel: _KernelLike | None = None,
    features: _FeaturesLike | None = None,
    penalty: Penalty | None = None,
    prior_mean: Any = None,
    offset: Any = None,
) -> Fit:
    """Conjugate gradients on (XᵀX + nλI)w = Xᵀy, or on (K + nλI)α = y. Returns iterate number `steps`.

    For a linear model this is CGLS, and at λ = 0 partial least squares with `steps` components. One run
    serves every λ, unless a `penalty` puts LᵀL in place of I. Past convergence the iterate stays at the
    ridge solution.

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
    options = Options(intercept, sample_weight, kernel, features, penalty, prior_mean, offset=offset)
    method = KrylovIteration(False, as_flag(reorthogonalize, "reorthogonalize"))
    return fit_iterates(method, X, y, lam, steps, options)


@public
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
    kernel: _KernelLike | None = None,
    features: _FeaturesLike | None = None,
    penalty: Penalty | None = None,
    prior_mean: Any = None,
    offset: Any = None,
) -> Fit:
    """The least ‖Xᵀy − (XᵀX + nλI)w‖, or ‖y − (K + nλI)α‖, over the Krylov space of dimension `steps`.

    For a linear model this is LSMR, and with a kernel MINRES, whose matrix may be singular or indefinite.
    The arguments are those of `conjugate_gradient`.

    >>> import tikhojax as tj
    >>> print(tj.minimal_residual([[1.0, 0.0], [0.0, 0.5]], [1.0, 1.0], 0.0, [1, 2]).coef.round(3))
    [[1.046 0.523]
     [1.    2.   ]]
    """
    options = Options(intercept, sample_weight, kernel, features, penalty, prior_mean, offset=offset)
    method = KrylovIteration(True, as_flag(reorthogonalize, "reorthogonalize"))
    return fit_iterates(method, X, y, lam, steps, options)
