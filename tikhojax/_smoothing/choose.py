"""From a problem whose penalty is a `Sum` to a λ for each term, with its implicit derivative."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._base.arrays import cast, eps
from .._base.derivatives import directional, frozen, implicit, with_value
from .._base.status import RETRY, Status, flag, worst
from .._convex.frame import Plain
from .._linear.factor import ABSENT, ACTIVE, FREE
from .._model.design import out_of_range
from .._model.fit import Fit
from .._numerics.linalg import inner, matmul, safe_divide, times
from .._plan.problem import Problem
from .._solvers.posterior import Linearized, posterior
from .._solvers.ridge import ridge_fit
from ..criteria import Criterion
from ..filters import _tikhonov
from ..losses import Loss
from ..penalties import Sum
from .laplace import Laplace, Modes, Point, Rows, laplace, solve
from .newton import Look, minimum
from .score import Score

# Up to so many multiplications for each Hessian, a likelihood's is exact. Beyond, where the fit has little
# say in the curvature, the start and the Hessians are those of the least-squares problem that matches it.
_EXACT = 2**28


class Choice(NamedTuple):
    weights: Float[Array, " J"]
    score: Float[Array, ""]
    at_edge: Bool[Array, " J"]
    dispersion: Float[Array, " t"]
    status: Int[Array, ""]
    coef: Float[Array, "t d"]
    level: Float[Array, " t"]  # The intercept of the centred design.


def with_weights(problem: Problem, weights: Float[Array, " J"]) -> Problem:
    """A cleaned problem, with these weights in its `Sum`."""
    model: Any = problem.model
    model = model.replace(penalty=cast(Sum(model.penalty.terms, weights), problem.dtype))
    return problem.replace(model=model).on(problem.data)


def _start(problem: Problem, loss: Loss, roots: list[Array]) -> Float[Array, " J"]:
    """The weights at which each term is as strong as the data, in the geometric mean over its columns."""
    data, model = frozen((problem.data, problem.model))
    level = loss._typical_curvature(loss._encode(data.Y), data.weights, model.intercept) / 2
    gram = level * Plain.of(frozen(problem.system.design), None).gram[: model.width]
    squares = jnp.stack([inner(L.T, L.T) for L in roots])
    counted = (squares > eps(gram) * jnp.max(squares, 1, keepdims=True)) & (gram > 0)
    logs = jnp.log(jnp.where(counted, gram, 1)) - jnp.log(jnp.where(counted, squares, 1))
    return jnp.exp(safe_divide(jnp.sum(logs, 1), jnp.sum(counted, 1, dtype=gram.dtype)))


def _in_modes(problem: Problem, loss: Loss, roots: list[Array]) -> tuple[Rows, Modes, Array]:
    """A factored problem in the coordinates of its modes and its intercept. `roots` are its terms'.

    With it comes each mode's coefficients, and in a last row its constant.
    """
    data, factor, k = problem.data, problem.factor, int(problem.model.intercept)
    penalty: Any = problem.model.penalty
    kind = jnp.pad(factor.kind, (0, k), constant_values=FREE)
    order = jnp.argsort((kind == FREE) | (kind == ABSENT), stable=True)
    lengths = jnp.sqrt(
        jnp.where(kind == FREE, 1, (kind == ACTIVE) * jnp.pad(jnp.maximum(factor.mu, 0), (0, k)))
    )
    kind, lengths, W = kind[order], lengths[order], jnp.pad(factor.basis, ((0, 0), (0, k)))[:, order]
    free, absent = kind == FREE, kind == ABSENT

    W, constant = W * ~absent, order == len(W)
    Z = problem.system.design.apply(W.T).T + constant
    Y = loss._encode(data.Y)
    offset = None if data.offset is None else jnp.broadcast_to(data.offset, Y.shape)
    rows = Rows(loss, with_value(Z, Z * (lengths > 0)), Y, data.weights, offset, jnp.zeros_like(Y[:, 0]))

    most = max(map(len, roots))
    stack = jnp.stack([jnp.pad(L, ((0, most - len(L)), (0, 0))) for L in roots])
    scale = frozen(penalty.weights)[:, None, None]
    terms = scale * jnp.stack([matmul(term._times(W.T), W) for term in penalty.terms])
    stack = matmul(jnp.sqrt(scale) * stack, W * ~(free | absent))
    return (
        rows,
        Modes(stack, with_value(terms, jnp.zeros_like(terms)), lengths, free, absent),
        jnp.vstack([W, constant]),
    )


def _each(function: Any, rows: Rows, *more: Any, out_axes: Any = 0) -> Any:
    """`function` of each target's rows. What they share is computed once."""

    def one(y: Array, offset: Array | None, rest: Any, *more: Any) -> Any:
        return function(rows.replace(y=y, offset=offset, rest=rest), *more)

    return jax.vmap(one, out_axes=out_axes)(rows.y, rows.offset, rows.rest, *more)


def _fits(rows: Rows, modes: Modes, rho: Array, points: Point) -> Any:
    if not rows.loss._quadratic:
        return _each(lambda rows, point: laplace(rows, modes, rho, point), rows, points)
    return _each(lambda rows, z: laplace(rows, modes, rho, points._replace(z=z)), rows, points.z)


def _solved(rows: Rows, modes: Modes, rho: Array, x: Array, C: Array) -> Point:
    """Under the squared loss the targets share a basis and a root."""
    if not rows.loss._quadratic:
        return _each(lambda rows, x, C: solve(rows, modes, rho, x, C), rows, x, C)
    axes = Point(0, None, None, 0, None)  # pyright: ignore[reportArgumentType]
    return _each(lambda rows, x: solve(rows, modes, rho, x, C), rows, x, out_axes=axes)


def _search(rows: Rows, modes: Modes, score: Score) -> tuple[Look, Bool[Array, ""]]:
    """Frozen. The state of a look is its minimum."""
    (n, m), J, lengths, loss = rows.Z.shape, len(modes.roots), modes.lengths, rows.loss
    x, C = jnp.zeros((len(rows.y), m), lengths.dtype), jnp.eye(m, dtype=lengths.dtype)
    if loss._quadratic:
        # The rows are read here for the last time, near the least-squares fit so that nothing cancels.
        gains = safe_divide(lengths > 0, lengths**2 + eps(x) * ~modes.free)
        nearest = -gains * _each(Rows.half_gradient, rows, x)
        axes = Rows(loss, None, 0, None, None, 0)  # pyright: ignore[reportArgumentType]
        rows = _each(lambda rows, x: rows.working(x, C, lengths), rows, nearest, out_axes=axes)
    else:
        C = _each(modes.root, rows, x)

    def by_least_squares(rho: Array, about: Point, at: Point) -> Array:
        def one(rows: Rows, about: Point, at: Point) -> Laplace:
            return laplace(rows.working(about.x, about.C, lengths), modes, rho, at)

        return score.nats(_each(one, rows, about, at))

    def look(rho: Array, last: Point) -> Look:
        points = _solved(rows, modes, rho, x if loss._quadratic else last.x, last.C)
        rough = (lambda rho: by_least_squares(rho, points, points)) if large else None
        found = Look.of(lambda rho: score.nats(_fits(rows, modes, rho, points)), rho, points, rough)
        return found._replace(value=jnp.where(jnp.max(points.status) == Status.OK, found.value, jnp.inf))

    def glance(rho: Array, about: Point) -> Look:
        def one(rows: Rows, about: Point) -> Point:
            return solve(rows.working(about.x, about.C, lengths), modes, rho, about.x, about.C)

        points = _each(one, rows, about)
        return Look.of(lambda rho: by_least_squares(rho, about, points), rho, about)

    rho, large = jnp.zeros(J, x.dtype), not loss._quadratic and n * m * m * J > _EXACT
    if large:
        near = minimum(glance, rho, _solved(rows, modes, rho, x, C), score.n)[0]
        return minimum(look, near.rho, near.state, score.n)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(_solved, rows, modes, rho, x, C))
    return minimum(look, rho, blank._replace(C=C), score.n)


def _rho_tangent(params: tuple[Any, ...], dparams: tuple[Any, ...], rho: Array) -> Array:
    """The score's gradient stays zero. A λ at an edge stays where it is."""
    inside = ~params[-1]

    def gradient(params: tuple[Any, ...], rho: Array) -> Array:
        rows, modes, score, points, _ = params
        return jax.grad(lambda rho: score.nats(_fits(rows, modes, rho, points)))(rho)

    H = jnp.where(inside & inside[:, None], jax.jacfwd(gradient, 1)(params, rho), jnp.diag(~inside))
    H += 16 * eps(H) * jnp.diag(jnp.diag(H))  # Terms may repeat.
    change = directional(lambda params: gradient(params, rho), params, dparams)
    return -times(jnp.linalg.inv(H), jnp.where(inside, change, 0))


def choose(problem: Problem, loss: Loss, criterion: Criterion) -> Choice:
    """The weights of a cleaned problem's `Sum` that score least."""
    data, d, dtype = problem.data, problem.model.width, problem.dtype
    penalty: Any = problem.model.penalty
    roots = [term._root(d, dtype)[0] for term in penalty.terms]
    start = _start(problem, loss, roots)
    problem = with_weights(problem.replace(plan=problem.plan.for_terms()), start).factored(
        _tikhonov(jnp.zeros((), dtype))
    )
    rows, modes, basis = _in_modes(problem, loss, roots)
    weights = jnp.ones(len(data), dtype) if data.sample_weight is None else data.sample_weight
    unit = 1.0 if data.unit is None else data.unit[0]
    counts = data.count.astype(dtype), jnp.sum(modes.free, dtype=dtype)
    score = Score(criterion, loss, *counts, unit, rows.y, weights)

    still = frozen((rows, modes.replace(change=None), score))
    end, reached = _search(*still)
    points: Point = end.state
    rho = implicit(_rho_tangent, (rows, modes, score, points, end.at_edge), end.rho)
    fits = _fits(rows, modes, rho, points)

    large = jnp.any(out_of_range(loss._magnitudes(data.sizes)))
    bad = (
        flag(large, Status.OUT_OF_RANGE),
        loss._status(data.Y, data.weights > 0),
        flag(~criterion._is_valid(), Status.BAD_PARAMETER),
    )
    status = worst(problem.status(), *bad, jnp.max(points.status), flag(~reached, Status.NOT_CONVERGED))
    if criterion._reads_rank:
        doubt = penalty._rank_in_doubt(d, dtype)
        status = worst(status, flag(doubt, Status.UNRESOLVED))
    w = times(basis, fits.x)
    found = score(fits), end.at_edge, score.dispersion(fits), status
    return Choice(start * jnp.exp(rho), *found, w[:, :-1], w[:, -1])


def refit(problem: Problem, loss: Loss, choice: Choice) -> Fit:
    """The fit at the chosen weights. That of a likelihood to one target has its Laplace approximation."""
    data, one, chosen = problem.data, jnp.ones_like(choice.score), with_weights(problem, choice.weights)
    if loss._quadratic:
        return ridge_fit(chosen, one, False)
    fit = chosen.fit(chosen.system.solution(choice.coef, choice.level), one, choice.status)
    if not data.one_target:
        return fit
    f = chosen.system.design.apply(choice.coef) + choice.level[:, None]
    f = f if data.offset is None else f + data.offset
    information = loss._information(jnp.where(data.weights > 0, f, 0), loss._encode(data.Y))[0]
    weighted = data.replace(sample_weight=data.total_weight * data.weights * information)
    weights = choice.weights * 2 / inner(data.weights, information)
    ridge = with_weights(problem.replace(data=weighted), weights).factored(_tikhonov(one))
    belief = Linearized(**vars(posterior(ridge, one)), dispersion=choice.dispersion[0])
    status = worst(fit.status, flag(~ridge.factor.trusted, RETRY))
    return dataclasses.replace(fit, status=status, _misfit=one, _model=fit._model.replace(posterior=belief))
