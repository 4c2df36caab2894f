"""K-fold cross-validation, by one factorization for each fold or by one for all."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from ..._backend import factorizations
from ..._backend.ladder import together
from ..._backend.linalg import adjoint, least_valid, matmul, safe_divide, times
from ..._base.arrays import eps, where
from ..._base.status import Status, flag
from ..._dense.diagnostics import Modes
from ..._dense.factor import ACTIVE, FREE, NOISE, NULL
from ..._dense.mixed import may_grade, principal_axes
from ..._dense.primal import Primal
from ..._dense.system import System
from ..._jax.batching import anywhere
from ..._jax.branch import if_anywhere
from ..._jax.derivatives import at_rest, frozen, known
from ..._jax.sharding import parts
from ..._model.data import Data
from ..._plan.problem import Problem
from ...criteria import KFold
from ...filters import Filter, Tikhonov, _tikhonov
from .holdout import Split, has_spectrum, score_split
from .in_sample import Scored
from .scorer import Scorer, Sums, over_grid

FEW = 10  # Up to so many folds, reverse mode keeps every fold's factor rather than make it again.
_WORTH_COMPILING = 2**31  # Operations.


class Folds(NamedTuple):
    ids: Int[Array, " n"]
    rows: Int[Array, "k f"]  # Each fold's rows, filled up to one length,
    held: Bool[Array, "k f"]  # and which of those are its own.
    smallest: int


def stratified(k: int, Y: Float[Array, "c n"], live: Bool[Array, " n"]) -> KFold:
    """Each class is dealt round the folds. The only row of a class gets the id k, and is never held out.

    A row of probabilities is dealt with its likeliest class.
    """
    (classes, n), labels, present = Y.shape, jnp.argmax(Y, 0), live & (Y != 0)
    alone = jnp.any(present & (jnp.sum(present, 1, keepdims=True) == 1), 0)
    ids = where(alone, k, jnp.argsort(jnp.lexsort((labels, ~live, alone))) % k)
    folds = KFold(k)
    vars(folds).update(ids=ids, _sizes=(max(n - classes, 0) // k, -(-n // k)), _spare_ids=1)
    return folds


def _sizes(criterion: KFold, n: int) -> tuple[int, int]:
    """Bounds on the rows of a fold."""
    return (n // criterion.k, -(-n // criterion.k)) if criterion.ids is None else criterion._sizes or (0, n)


def assign(criterion: KFold, live: Bool[Array, " n"]) -> Folds:
    """Deal the rows into folds. The rows of weight zero change no other row's fold."""
    n, k = len(live), criterion.k
    if criterion.ids is None:
        if k > n:
            raise ValueError(f"KFold's `k` must be at most the number of rows, {n}; got {k}.")
        place = jnp.cumsum(live) - 1
        luck = place if criterion.key is None else jax.random.bits(criterion.key, (n,), jnp.uint32)[place]
        rank, count = jnp.argsort(jnp.lexsort((luck, ~live))), jnp.sum(live)
        sizes, own = ((total + k - 1 - jnp.arange(k)) // k for total in (n, count))
        ids = jnp.searchsorted(jnp.cumsum(jnp.concatenate([own, sizes - own])), rank, side="right") % k
    else:
        if criterion.ids.shape != (n,):
            raise ValueError(f"KFold's `ids` must have shape ({n},), got {criterion.ids.shape}.")
        ids = jnp.clip(criterion.ids, 0, k - 1 + criterion._spare_ids)
    sizes, (smallest, largest) = jnp.bincount(ids, length=k), _sizes(criterion, n)
    index = (jnp.cumsum(sizes) - sizes)[:, None] + jnp.arange(largest)
    return Folds(
        ids, jnp.argsort(ids)[jnp.minimum(index, n - 1)], jnp.arange(largest) < sizes[:, None], smallest
    )


class _Diluted(Filter):
    """A filter for rows that keep the weight they had among all the rows: it sees μ·share."""

    parameter: Array
    inner: Filter
    share: Float[Array, ""]

    @property
    def _filter(self) -> Filter:
        return self.inner._with(self.parameter)

    def __call__(self, mu: Array, /) -> Array:
        return mu * self._gain(mu)

    def _gain(self, mu: Array) -> Array:
        return self.share * self._filter._gain(self.share * mu)

    def _is_valid(self) -> Array:
        return self._filter._is_valid()

    def _diverges(self, top: Array) -> Array:
        return self._filter._diverges(self.share * top)

    def _at_top(self, top: Array) -> Self:
        return dataclasses.replace(self, inner=self.inner._at_top(self.share * top))


def _diluted(filter: Filter, parameter: Array, share: Array) -> Filter:
    if isinstance(filter, Tikhonov):
        finite = jnp.isfinite(parameter)
        return filter._with(where(finite, where(finite, parameter, 0) / share, parameter))
    return filter._with(parameter) if filter._depends_on_y else _Diluted(parameter, filter, share)


def _folds(scorer: Scorer) -> Folds:
    return assign(scorer.criterion, scorer.problem.data.weights > 0)


def folds_status(scorer: Scorer) -> Int[Array, ""]:
    ids, k, spare = scorer.criterion.ids, scorer.criterion.k, scorer.criterion._spare_ids
    if ids is None:
        return flag(False, Status.OK)
    folds = _folds(scorer)
    stray = jnp.any(((ids < 0) | (ids >= k + spare)) & (scorer.problem.data.weights > 0))
    sizes = jnp.bincount(folds.ids, length=k)  # They outgrow their bounds if `ids` has been swapped.
    stray |= (jnp.min(sizes) < folds.smallest) | (jnp.max(sizes) > folds.rows.shape[1])
    return flag(stray, Status.BAD_PARAMETER)


# How a fold leaves: (data, folds, j) ↦ the data without it, the rows to score, and their weights.
Divide = Callable[[Data, Folds, Array], tuple[Data, Data, Float[Array, " k"]]]


def by_weight(data: Data, folds: Folds, j: Array) -> tuple[Data, Data, Array]:
    """For rows that cannot be moved: the fold is left out, and then scored, by its weights alone."""
    return data.mask(folds.ids != j), data, where(folds.ids == j, data.weights, 0)


def by_mask(data: Data, folds: Folds, j: Array) -> tuple[Data, Data, Array]:
    """For tall X: the fold stays where it is, at weight zero."""
    return data.mask(folds.ids != j), data.take(folds.rows[j]), data.weights[folds.rows[j]] * folds.held[j]


def by_removal(data: Data, folds: Folds, j: Array) -> tuple[Data, Data, Array]:
    """Where the work grows as the cube of the rows, the fold's are taken out and not just ignored."""
    train, _, weights = by_mask(data, folds, j)
    rows = jnp.argsort(folds.ids == j, stable=True)[: len(data) - folds.smallest]
    return train.take(rows), data.take(folds.rows[j], rows), weights


def by_refits(
    scorer: Scorer, parameter: Array, by_fold: bool, divide: Divide, downdate: bool = False
) -> Scored:
    """A fit for each fold. With `downdate`, its Gram matrix is that of all rows less the fold's."""
    problem, folds, anchor = scorer.problem, _folds(scorer), scorer.anchor()
    spectral = has_spectrum(scorer)
    whole = _sums(problem) if spectral and downdate else None
    if whole is not None and _may_turn(scorer, whole, parameter):
        problem, whole = _on_principal_axes(problem, whole, parameter)
    data = problem.data
    if divide is by_weight:
        folds = folds._replace(ids=_local_ids(scorer.criterion, folds, data.weights > 0))

    def one(j: Array) -> Scored:
        rest, test, weights = divide(data, folds, j)
        train, share = problem.on(rest), jnp.sum(where(folds.ids == j, 0, data.weights))
        filter = _diluted(scorer.filter, parameter, share)

        def score(train: Problem) -> Scored:
            return score_split(scorer, Split(train, filter, test, weights, anchor), False)

        if not spectral:
            return score(train)
        gone = frozen((rest.response, folds.rows[j], weights, share))
        sums = whole and cast(Primal, frozen(train.system)).downdated(whole, *gone)
        return train.solved(filter, score, sums=sums)

    each, status = lax.map(
        one if len(folds.rows) <= FEW else jax.checkpoint(one), jnp.arange(len(folds.rows))
    )
    sums = tuple(jnp.moveaxis(x, 0, -1) if by_fold else jnp.sum(x, 0) for x in each)
    if scorer.predicts and divide is by_weight:  # Each fold has predicted every row.
        sums = (jnp.sum(where(folds.ids[:, None] == jnp.arange(len(folds.rows)), sums[0], 0), -1),)
    elif scorer.predicts:
        sums = (_by_row(folds, sums[0]),)
    return sums, jnp.max(status, 0)


def _may_turn(scorer: Scorer, sums: Any, parameter: Array) -> bool:
    model, plan = scorer.problem.model, scorer.problem.plan
    is_path = isinstance(scorer.filter, Tikhonov) and parameter.size > 1
    is_plain = model.features is None and model.prior_mean is None
    is_auto = plan.form == "tall" and plan.method == "auto"
    return is_path and is_plain and is_auto and may_grade(cast(Primal, scorer.problem.system), sums)


def _on_principal_axes(problem: Problem, sums: Any, lam: Array) -> tuple[Problem, Any]:
    """The problem and its sums, turned if that spares each fold the stable route. No score changes."""
    system, data = cast(Primal, problem.system), problem.data
    resting = at_rest((system, data.response, lam))
    turn, V = principal_axes(frozen(system), sums, least_valid(lam), resting)
    turned = lambda: where(turn, frozen(matmul(system.design.A, V)), data.X)  # noqa: E731
    problem = problem.on(data.replace(X=if_anywhere(turn, turned, lambda: data.X)))
    # The centred targets are as they were. To centre them again would take another copy.
    design = frozen(cast(Primal, problem.system)).design
    G, moments, error = lax.cond(
        anywhere(turn), lambda: design.sums(sums.Y), lambda: (sums.G, sums.moments, sums.error)
    )
    return problem, sums._replace(G=G, moments=moments, mean=design.centre, error=error)


def _by_row(folds: Folds, f: Inexact[Array, "*b f k"]) -> Inexact[Array, "*b n"]:
    """Each fold's predictions, put back in the order of the rows."""
    rows = where(folds.held, folds.rows, len(folds.ids)).T
    return jnp.zeros((*f.shape[:-2], len(folds.ids)), f.dtype).at[..., rows].add(f, mode="drop")


def _sums(problem: Problem) -> Any:
    return frozen(problem.system).sums(frozen(problem.data.response))


def _local_ids(criterion: KFold, folds: Folds, live: Bool[Array, " n"]) -> Int[Array, " n"]:
    """Contiguous folds from a running count, for which each device needs only the totals of the others."""
    if criterion.ids is not None or criterion.key is not None:
        return folds.ids
    ends = jnp.cumsum((jnp.sum(live) + criterion.k - 1 - jnp.arange(criterion.k)) // criterion.k)
    runs = jnp.cumsum(live.reshape(parts(len(live), live), -1), 1)
    return jnp.sum((runs + (jnp.cumsum(runs[:, -1]) - runs[:, -1])[:, None]).ravel()[:, None] > ends, 1)


def deletion_pays(problem: Problem, criterion: KFold, grid: int) -> bool:
    """Whether one factor of all the rows, and a small solve for each fold and λ, beat a factor for each."""
    n, k, (smallest, f) = len(problem.data), criterion.k, _sizes(criterion, len(problem.data))
    d = problem.model.size(problem.data)
    m, wide = min(n, d), d > n

    def factor(rows: int, cubes: int) -> int:
        return cubes * min(rows, d) ** 3 + 20 * rows * m + 2 * wide * rows * rows * d

    deleting = factor(n, 10) + 4 * n * m * m + 2 * grid * k * f * f * (m + f + len(problem.data.Y))
    shifts = any(route.offers.subspace for route in problem.plan.routes)
    refitting = k * factor(n - smallest, 1 if grid == 1 else 3 if shifts else 10)
    # With few folds its derivative is that of the refits, at their whole price, and it is long to compile.
    return deleting < refitting and (k > FEW or (grid > 1 and d >= n and refitting > _WORTH_COMPILING))


def by_deletion(scorer: Scorer, parameter: Array, by_fold: bool, refits: Callable[..., Scored]) -> Scored:
    """For ridge: every fold from the whole problem's factor, if that takes less work."""
    if not deletion_pays(scorer.problem, scorer.criterion, parameter.size):
        return refits(scorer, parameter, by_fold)
    still, grid = frozen((scorer, parameter))
    sums, status, unsafe = _deleted(still, still.problem.factored(_tikhonov(grid), rows=True), grid, by_fold)
    sums, status = together(unsafe, lambda: refits(still, grid, by_fold), lambda: (sums, status))
    return known(lambda args: refits(*args, by_fold)[0], (scorer, parameter), sums), status


def _deleted(
    scorer: Scorer, problem: Problem, lam: Array, by_fold: bool
) -> tuple[Sums, Array, Bool[Array, ""]]:
    """The sums, their status, and whether they have lost too many digits. Frozen."""
    data, system, factor, folds = problem.data, problem.system, problem.spectrum, _folds(scorer)
    weights = data.weights[folds.rows] * folds.held

    def reader(targets: tuple[Array, ...]) -> Any:
        residuals = _deleted_residuals(system, problem.modes(targets[0]), folds.rows, weights > 0)
        Y = jnp.moveaxis(targets[1][:, folds.rows], 1, 0)

        def one(lam: Array) -> tuple[Sums, Array]:
            r, unsafe = residuals(lam)
            fold = lambda Y, r, weights: scorer.summed(Y - r, Y, weights, targets[2], False, r)  # noqa: E731
            sums = jax.vmap(fold, out_axes=-1)(Y, r, weights)
            return sums if by_fold else tuple(jnp.sum(x, -1) for x in sums), jnp.full(Y.shape[1], unsafe)

        return one

    # Each λ takes an array the size of X here, so they go one at a time.
    pairs = min(len(data.Y), scorer.pairs(len(data))) if lam.shape[1] == 1 else 1
    sums, unsafe = over_grid(reader, (data.response, data.Y, scorer.anchor()), lam, pairs)
    status = factor.status(_tikhonov(lam))
    unsafe |= scorer.reads_small_fits & (lam * eps(lam) ** 0.25 > factor.top)
    if scorer.predicts:  # The modes know nothing of a row of weight zero.
        sums, unsafe = (_by_row(folds, sums[0]),), unsafe | jnp.any(data.weights == 0)
    return sums, status, anywhere(unsafe & (status == Status.OK))


def _deleted_residuals(
    system: System, modes: Modes, rows: Int[Array, "k f"], held: Bool[Array, "k f"]
) -> Callable[[Array], tuple[Inexact[Array, "k t f"], Bool[Array, ""]]]:
    """λ ↦ each fold's residuals (I − H_FF)⁻¹e_F, and whether more than half their digits may be lost."""
    factor, root = modes.factor, jnp.sqrt(modes.weights)[rows] * held
    U, identity = modes.vectors[rows] * held[..., None], jnp.eye(rows.shape[1], dtype=root.dtype)

    def residuals(lam: Array) -> tuple[Array, Array]:
        lam = factor.finite(lam)
        gains = factor.resolvent(lam)
        if not system.dual:
            shares = where(modes.orthonormal & (factor.kind != FREE), factor.mu * gains, gains)
            constant = system.intercept * root[:, :, None] * root[:, None]
            M = identity - constant - matmul(U * shares, adjoint(U))
            e = (jnp.sqrt(modes.weights) * modes.view(_tikhonov(lam)).residual)[:, rows]
            noise = 1 + factor.floor / (NOISE * eps(lam)) * jnp.max(gains)
        else:  # The modes are complete, so I − H is a sum with no cancellation, and a factor λ may go.
            scale = where(factor.count(NULL) > 0, lam, lam + factor.bottom)
            left = where(factor.kind == ACTIVE, scale * gains, factor.kind == NULL)
            shrunk = U * left
            M = matmul(shrunk, adjoint(U)) + identity * ~held[:, None]
            e = times(shrunk, modes.coefficients)
            noise = jnp.maximum(
                jnp.max(jnp.diagonal(M, 0, 1, 2).real * held, 1, keepdims=True),
                factor.angle**2 / eps(lam) * (factor.count(NULL) > 0),
            )

        W = jax.vmap(factorizations.inverse_cholesky)(
            M
        )  # Products with it are faster than triangular solves.
        r = matmul(jnp.moveaxis(e * held, 0, 1), matmul(W, adjoint(W)).mT)
        pivots = jnp.diagonal(W, 0, 1, 2).real ** -2
        return r * safe_divide(1, root)[:, None], jnp.any(held & ~(pivots > 4 * eps(lam) ** 0.5 * noise))

    return residuals
