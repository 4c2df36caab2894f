"""Derivative rules for values computed from frozen factors.

Derivatives of eigenvectors are infinite at repeated eigenvalues, although those of the solution are
not. So factorizations are never differentiated. A value is computed from frozen factors, as accurately
as they allow, and gets its derivative from one of the rules here. No function handed to a rule may
close over an array: arrays travel in the pytree arguments.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Inexact

from .arrays import pad_axes
from .batching import tied
from .compiled import standard_promotion
from .linalg import matmul

T = TypeVar("T")


def frozen(tree: T) -> T:
    """`tree`, with no derivative."""
    return lax.stop_gradient(tree)


def moves(tangents: Any) -> bool:
    """Whether anything is being differentiated, given the tangents that a rule received."""
    return any(not isinstance(t, SymbolicZero) for t in jax.tree.leaves(tangents))


def directional(function: Callable[[Any], T], primals: Any, tangents: Any) -> T:
    """The derivative of `function` along `tangents`, spending nothing on the leaves that stand still."""
    leaves, structure = jax.tree.flatten(primals)
    moving = {i: t for i, t in enumerate(structure.flatten_up_to(tangents)) if moves(t)}

    def partial(changed: dict[int, Array]) -> T:
        return function(structure.unflatten([changed.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(partial, ({i: leaves[i] for i in moving},), (moving,))[1]


def rule(function: Any) -> Callable[[Callable[..., Any]], Any]:
    """Decorator: the JVP rule of a `jax.custom_jvp`, told which tangents are zero."""
    return lambda jvp: function.defjvp(standard_promotion()(jvp), symbolic_zeros=True)


def linear_solve(
    matvec: Callable[[T], T], b: T, solve: Callable[[T], T], solve_adjoint: Callable[[T], T] | None = None
) -> T:
    """`solve(b)`, differentiated to any order as the solution of `matvec(x) = b`.

    `solve` is never differentiated. Leave out `solve_adjoint` if the operator is Hermitian.
    """
    conj = functools.partial(jax.tree.map, jnp.conj)
    backward = solve_adjoint or solve
    return lax.custom_linear_solve(
        standard_promotion()(matvec), b, lambda _, v: solve(v), lambda _, v: conj(backward(conj(v)))
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def implicit(tangent: Callable[[Any, Any, T], T], params: Any, solution: T) -> T:
    """`solution`, differentiated by the implicit function theorem.

    `tangent(params, dparams, solution)` solves the linearized equations; it is usually a `linear_solve`
    of a `directional` derivative. Any derivative that `solution` came with is ignored.
    """
    return tied(solution, params)


@rule(implicit)
def _implicit_jvp(tangent: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    solution = implicit(tangent, *primals)
    return solution, tangent(primals[0], tangents[0], solution)


def known(function: Callable[[Any], T], args: Any, value: T) -> T:
    """`value`, known to be `function(args)`. The function is traced only if a derivative is asked for."""

    def tangent(args: Any, dargs: Any, value: T) -> T:
        return directional(function, args, dargs) if moves(dargs) else jax.tree.map(jnp.zeros_like, value)

    return implicit(tangent, args, frozen(value))


@jax.custom_jvp
def with_value(live: T, value: T) -> T:
    """`value`, with the derivatives of `live`, a less accurate formula for the same thing."""
    return tied(value, live)


@with_value.defjvp
def _with_value_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    return with_value(*primals), tangents[0]


@jax.custom_jvp
def inverse(M: Inexact[Array, "m m"], value: Inexact[Array, "m m"]) -> Inexact[Array, "m m"]:
    """`value`, known to be M⁻¹, differentiated as such to any order."""
    return tied(value, M)


@inverse.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    S = inverse(*primals)
    return S, -matmul(matmul(S, tangents[0]), S)


@jax.custom_jvp
def log_det(M: Inexact[Array, "m m"], known: Inexact[Array, "m m"]) -> Float[Array, ""]:
    """log|det M| less its frozen value, given that M⁻¹ is `known`."""
    return tied(jnp.zeros((), M.real.dtype), (M, known))


@log_det.defjvp
def _log_det_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return log_det(*primals), jnp.sum(inverse(*primals).T * tangents[0]).real


def attach(value: T, twin: Callable[[Any, Array], T], data: Any, grid: Array) -> T:
    """`value`, which is differentiable in `grid` alone, made differentiable in `data` too.

    `twin(data, grid)` is a slower formula for the same thing, in which entry i depends on `grid[i]` only.
    It runs only when `data` is differentiated, so derivatives along the grid stay as cheap as the value.
    """
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), value)
    return jax.tree.map(jnp.add, value, _data_part(twin, lambda: shapes, data, grid))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _data_part(twin: Callable[[Any, Array], T], shapes: Callable[[], T], data: Any, grid: Array) -> T:
    """twin(data, grid) − twin(frozen(data), grid), which is zero but has derivatives."""
    return tied(jax.tree.map(jnp.zeros_like, shapes()), (data, grid))


@rule(_data_part)
def _data_part_jvp(
    twin: Callable[..., Any], shapes: Callable[[], Any], primals: tuple, tangents: tuple
) -> Any:
    (data, grid), (ddata, dgrid) = primals, tangents
    parts = []
    if moves(ddata):
        parts.append(directional(lambda data: twin(data, grid), data, ddata))
    if moves(dgrid):
        # Zero again, but it carries the mixed derivative in the grid and the data.
        def slope(data: Any, grid: Array) -> Any:
            return jax.jvp(lambda grid: twin(data, grid), (grid,), (jnp.ones_like(grid),))[1]

        zero = _data_part(slope, shapes, data, grid)
        parts.append(jax.tree.map(lambda x: x * pad_axes(dgrid, x.ndim), zero))
    return _data_part(twin, shapes, data, grid), jax.tree.map(lambda first, *rest: sum(rest, first), *parts)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def no_derivative(what: str, tree: T) -> T:
    """`tree`; differentiating it raises, saying that `what` is not implemented."""
    return tree


@no_derivative.defjvp
def _no_derivative_jvp(what: str, primals: tuple, tangents: tuple) -> Any:
    raise NotImplementedError(f"tikhojax does not implement {what}.")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def first_order(what: str, x: Array) -> Array:
    """x − frozen(x): zero, with the first derivative of x. A second derivative raises, naming `what`."""
    return tied(jnp.zeros_like(x), x)


@first_order.defjvp
def _first_order_jvp(what: str, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The guard multiplies the tangent, so that no pass can drop it as unused.
    guard = no_derivative(what, primals[0].ravel()[0])
    return jnp.zeros_like(primals[0]), tangents[0] * with_value(guard, jnp.ones_like(guard))
