"""What all the iterations share: from a call's arguments to one trajectory, and from there to a Fit.

An `Iteration` is written for one target and one λ. `vmap` makes the path of it, and so computes whatever
does not depend on the target or on λ only once.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._backend.linalg import abs2, safe_sqrt
from .._base import arrays
from .._base.arrays import where
from .._base.status import Status, flag, worst
from .._convex.risk import Point, Pointwise, Risk
from .._jax.batching import in_batches
from .._jax.derivatives import frozen
from .._model.checks import Options
from .._model.design import Design, range_status, targets_status
from .._model.fit import Fit
from .._model.model import zeroed
from .._model.predictor import Solution
from .._numerics.loop import Steps
from .._numerics.operator import probe
from .._plan.problem import Problem
from .._plan.public import later
from ..losses import Loss, Squared
from .gather import gather

_ENTRIES = 2**16  # The predictions of this many rows are held at once, for each λ.
_MATRIX_ENTRIES = 2**24  # The most entries of Hessians, or of Krylov bases, to hold at once.


class Iterates(NamedTuple):
    """The iterates asked for, along one flat axis."""

    x: Point
    risk: Float[Array, " s"]
    square: Float[Array, " s"]  # ⟨w, Ωw⟩.
    status: Int[Array, " s"]

    @staticmethod
    def of(risk: Risk, x: Point, status: Int[Array, " s"]) -> "Iterates":
        """From points in the coordinates of `risk`."""
        value, square = each(risk, lambda x: (risk(x), risk.square(x.w)), x)
        return Iterates(risk.outward(x), value, square, status)


def each(risk: Risk, function: Callable[[Point], Any], x: Point) -> Any:
    """`function` of each of the points x, without holding the predictions of them all."""
    return in_batches(
        function, x, max(_ENTRIES // risk.Y.size, 1) if isinstance(risk, Pointwise) else len(x.w)
    )


class Iteration(eqx.Module):
    """A method with its settings."""

    @abc.abstractmethod
    def run(self, risk: Pointwise, start: Point, steps: Steps, lam: Array, radius: Array | None) -> Iterates:
        """The iterates for one target, one finite λ and a flat array of counts."""

    def status(self) -> Int[Array, ""]:
        """The status of the settings."""
        return flag(False, Status.OK)

    def check_size(self, problem: Problem, steps: Steps, shape: tuple[int, int]) -> None:
        """Raise if the memory needed for (targets, classes) is out of reach."""

    def width(self, problem: Problem, classes: int) -> int | None:
        """How many λ may run side by side, if memory limits that."""
        return None


def dimension(problem: Problem) -> int:
    """That of the space in which w moves. With no penalty, the rows span it."""
    size = problem.model.size(problem.data)
    return min(size, len(problem.data)) if problem.model.penalty is None else size


def side_by_side(entries: int) -> int:
    """How many λ may run at once, if each holds a matrix of so many entries."""
    return max(_MATRIX_ENTRIES // entries, 1)


def fit_iterates(
    method: Iteration,
    X: Any,
    y: Any,
    lam: Any,
    steps: Steps,
    options: Options,
    loss: Loss = Squared(),
    init: Any = None,
    radius: Any = None,
) -> Fit:
    """Check the arguments and run."""
    problem = gather(X, y, "products", options, loss)
    dtype = problem.dtype
    init = None if init is None else arrays.as_inexact(init, "init", dtype)
    loss._check(jnp.asarray(problem.data.y), init)
    lam = arrays.as_real(lam, "lam", dtype)
    radius = None if radius is None else arrays.as_real(radius, "radius", dtype)
    if lam.size == 0:
        raise ValueError(f"`lam` must have at least one entry, got shape {lam.shape}.")
    return later(_run, method, problem, loss, init, lam, radius, steps)


def _run(method: Iteration, problem: Problem, loss: Loss, *args: Any) -> Fit:
    method, loss = arrays.cast((method, loss), problem.dtype)
    return run_iteration(method, problem.cleaned(), loss, *args)


def run_iteration(
    method: Iteration,
    problem: Problem,
    loss: Loss,
    init: Array | None,
    lam: Float[Array, "*lams"],
    radius: Float[Array, "*radii"] | None,
    steps: Steps,
) -> Fit:
    """`fit_iterates`, on a cleaned problem."""
    data, design = problem.data, problem.design()
    labels = data.Y
    Y = loss._encode(labels)
    one_target = data.one_target and not loss._coupled
    origin = _origin(problem, design, Y, init, one_target)
    offset = None if data.offset is None else jnp.broadcast_to(data.offset, Y.shape)
    Y = Y.astype(origin.dtype)
    classes = len(Y) if loss._coupled else 1
    method.check_size(problem, steps, (len(Y) // classes, classes))
    flat = Steps(steps.counts.ravel(), steps.limit)

    def one(lam: Array, radius: Array | None, Y: Array, offset: Array | None, w: Array) -> tuple:
        risk = Pointwise.of(design, loss, Y, offset).replace(penalty=problem.model.penalty)
        start = Point(w, jnp.zeros((classes, len(risk.free)), w.dtype))
        # λ = ∞ runs as a number that dwarfs all else, and what is then left of w is dropped.
        infinite = lam == jnp.inf
        huge = float(jnp.finfo(lam.dtype).max) ** 0.4
        iterates = method.run(risk, start, flat, where(infinite, huge, lam), radius)
        if risk.penalty is not None:
            lost = _loses_null_space(*frozen((risk, lam))) & (flat.counts > 0)
            iterates = iterates._replace(status=worst(iterates.status, flag(lost, Status.UNRESOLVED)))
        if radius is not None and (off := problem.model.off) is not None:
            # A caller's projection may give a share to features that the fit will leave out.
            moved = jnp.any(off & (jnp.abs(iterates.x.w) > 0), (1, 2))
            iterates = iterates._replace(status=worst(iterates.status, flag(moved, Status.BAD_PARAMETER)))
        gone = infinite & (flat.counts > 0) & (iterates.status == Status.OK)
        w = where((flat.counts == 0)[:, None, None], start.w, iterates.x.w)
        x = Point(where(gone[:, None, None], 0, w), iterates.x.b)
        square = where(gone, 0, iterates.square)
        penalty = where(infinite & (square > 0), jnp.inf, where(infinite, 0, lam) * square)
        return x.w, risk.free_part(x), safe_sqrt(square), iterates.risk + penalty, iterates.status

    def each_target(levels: tuple[Array, Array | None]) -> tuple:
        groups = jax.tree.map(lambda x: x.reshape(-1, classes, x.shape[-1]), (Y, offset, origin))
        return jax.vmap(lambda *group: one(*levels, *group), out_axes=1)(*groups)

    radii = () if radius is None else radius.shape
    grid = radii + lam.shape
    levels = (lam, None if radius is None else arrays.pad_axes(radius, len(grid)))
    levels = jax.tree.map(lambda x: jnp.broadcast_to(x, grid).ravel(), levels)
    results = in_batches(each_target, levels, method.width(problem, classes) or math.prod(grid))

    def to_path(x: Array) -> Array:
        """From (grid, steps, ...) to the path's axes. The first argument's lead, then come the steps."""
        x = x.reshape(grid + steps.counts.shape + x.shape[2:])
        axes = range(steps.counts.ndim)
        lead = len(grid if radius is None else radii)
        return jnp.moveaxis(x, [len(grid) + i for i in axes], [lead + i for i in axes])

    w, b, norm, objective, trouble = map(to_path, results)
    path = trouble.shape[:-1]
    w, b = (x.reshape(*path, len(Y), x.shape[-1]) for x in (w, b))
    invalid = ~flat.valid | ~jnp.all(jnp.stack(jax.tree.leaves(levels)) >= 0, 0)[:, None]
    status = worst(
        jnp.max(trouble, -1),
        flag(to_path(invalid), Status.BAD_PARAMETER),
        method.status(),
        loss._status(labels, data.weights > 0),
        problem.model.status(data, range_status(design.magnitude())),
        flag(~arrays.all_finite(origin), Status.BAD_DATA),
        targets_status(loss, data),
    )
    intercept, slope = design.free.line(b)
    if (gauge := loss._gauge(Y, data.weights)) is not None:
        intercept = intercept - gauge(intercept[..., None])[..., 0]
    if one_target or loss._coupled:
        objective = objective[..., 0]
    if loss._coupled:
        norm = norm[..., 0]
    lams = to_path(jnp.broadcast_to(levels[0][:, None], invalid.shape))
    return problem.fit(
        Solution(w, intercept, norm, slope), lams, status, coupled=loss._coupled, objective=objective
    )


def _loses_null_space(risk: Pointwise, lam: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether the data are mere rounding beside λΩ, and Ω may leave something for them alone to decide."""
    z = probe(risk.design.size, lam.dtype)
    swamped = arrays.eps(lam) * lam * risk.square(z) > jnp.sum(risk.weights * abs2(risk.design.apply(z)))
    definite = risk.penalty is not None and risk.penalty._separable and jnp.all(risk.metric(z) != 0)
    return (swamped | (lam == jnp.inf)) & jnp.logical_not(definite)


def _origin(problem: Problem, design: Design, Y: Array, init: Array | None, one_target: bool) -> Array:
    """Where each target's w starts, measured from the prior mean."""
    shape = (len(Y), design.size)
    given = [x for x in (Y, init, problem.data.offset) if x is not None]
    if (penalty := problem.model.penalty) is not None:  # L may be complex.
        given.append(jax.eval_shape(lambda: penalty(jnp.zeros(design.size, problem.dtype))))
    dtype = jnp.result_type(*given, jax.eval_shape(design.adjoint, Y))
    if init is None:
        return jnp.zeros(shape, dtype)
    if init.shape not in [shape[1:]] + ([] if one_target else [shape[::-1]]):
        wanted = shape[1:] if one_target else f"{shape[1:]} or {shape[::-1]}"
        raise ValueError(f"`init` must have shape {wanted}, as one fit's `coef` has; got {init.shape}.")
    w = design.admit(init.T) if problem.model.prior_mean is None else init.T - problem.model.prior_mean
    return jnp.broadcast_to(zeroed(w, problem.model.off), shape).astype(dtype)
