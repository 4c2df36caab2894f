"""New rows in the coordinates of a factorization, so that each prediction is one short product."""

import jax.numpy as jnp
from jaxtyping import Array, Inexact

from .._linear.factor import Factors
from .._linear.kernel import KernelDual
from .._linear.primal import Primal
from .._linear.system import Form
from .._linear.wide import Wide
from .._model.problem import Problem
from .._numerics.linalg import adjoint, adjoint_times, matmul, times


def can_forecast(problem: Problem) -> bool:
    """Not with features, which may be too many to hold, nor with a spline, whose design lacks its lines."""
    spline = problem.kernel is not None and problem.kernel._leaves_lines_free()
    return problem.inputs[0] is None and not spline


def forecast(
    form: Form, factors: Factors, Y: Inexact[Array, "t n"], design: Inexact[Array, "k d"]
) -> tuple[Inexact[Array, "k m"], Inexact[Array, "t m"], Inexact[Array, "t #k"]]:
    """(Z, c, base), such that gains g predict base + Z(g∘c) at the rows of `design`. Frozen."""
    if isinstance(form, Primal):
        Y, offset = form._centre(Y)
        return matmul(design - form.mean, factors.basis), form._moments(factors, Y), offset[:, None]

    assert isinstance(form, KernelDual | Wide)
    Y, offset = form._centre(Y)
    regress = adjoint(form.N) * form.weights
    if isinstance(form, Wide):
        block = form.block_at(design - form.mean)
        vectors = matmul(design - form.mean - matmul(block, matmul(regress, form.A)), form.right(factors).T)
    else:
        block = jnp.ones((len(design), form.N.shape[1]), design.dtype)
        vectors = matmul((design - matmul(block, adjoint(form._KN))) * form._root, factors.basis)
    base = offset[:, None] + times(block, adjoint_times(form.N, form.weights * Y))
    return vectors, factors.analyse(form._project(Y)), base
