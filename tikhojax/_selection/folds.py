"""K-fold cross-validation, by one factorization for each fold or by one for all."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._base.arrays import eps
from .._base.batching import anywhere
from .._base.derivatives import frozen, known
from .._base.status import Status, flag, worst
from .._linear.primal import Primal
from .._linear.spectrum import filter_status, form_of
from .._linear.system import Form
from .._numerics import blocks
from .._numerics.linalg import abs2, inner
from ..criteria import KFold
from ..filters import Filter, Tikhonov
from .deletion import deleted_residuals
from .held_out import Refitter, Rows, Split
from .scorer import over_grid
from .validation import Sums

_FEW = 10  # Up to so many folds, reverse mode keeps every fold's factors rather than make them again.
_LOSS = 8  # A fold is subtracted from the Gram matrix only if no diagonal entry falls by more than this.


class Folds(NamedTuple):
    ids: Int[Array, " n"]
    rows: Int[Array, "k f"]  # Each fold's rows, filled up to one length,
    held: Bool[Array, "k f"]  # and which of those are its own.
    smallest: int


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
        smallest, largest = n // k, -(-n // k)
    else:
        if criterion.ids.shape != (n,):
            raise ValueError(f"KFold's `ids` must have shape ({n},), got {criterion.ids.shape}.")
        ids, (smallest, largest) = jnp.clip(criterion.ids, 0, k - 1), criterion._sizes or (0, n)
    sizes = jnp.bincount(ids, length=k)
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
        return filter._with(jnp.where(finite, jnp.where(finite, parameter, 0) / share, parameter))
    return filter._with(parameter) if filter._depends_on_y else _Diluted(parameter, filter, share)


class CrossValidated(Refitter):
    def _folds(self) -> Folds:
        return assign(self.criterion, self.problem.weights > 0)

    def status(self) -> Array:
        ids, k = self.criterion.ids, self.criterion.k
        if ids is None:
            return super().status()
        folds, stray = self._folds(), jnp.any(((ids < 0) | (ids >= k)) & (self.problem.weights > 0))
        sizes = jnp.bincount(folds.ids, length=k)  # They outgrow their bounds if `ids` has been swapped.
        stray |= (jnp.min(sizes) < folds.smallest) | (jnp.max(sizes) > folds.rows.shape[1])
        return worst(super().status(), flag(stray, Status.BAD_PARAMETER))

    def sums(self, parameter: Array, by_unit: bool) -> tuple[Sums, Array]:
        problem, (k, f) = self.problem, self._folds().rows.shape
        n, d = len(self.y), problem.width
        m = n if problem.kernel is not None else min(n, d)
        by_deletion = 2 * parameter.size * k * f * f * (m + f) + 4 * n * m * m
        by_refits = k * ((10 if parameter.size > 1 else 1) * m**3 + 20 * n * m)
        ridge = self.spectral and isinstance(self.filter, Tikhonov) and problem.features is None
        if not (ridge and k > _FEW and by_deletion < by_refits):
            return self._by_refits(parameter, by_unit)

        still, grid = frozen((self, parameter))
        sums, status, unsafe = still._by_deletion(grid, by_unit)
        sums, status = lax.cond(unsafe, lambda: still._by_refits(grid, by_unit), lambda: (sums, status))
        return known(lambda args: args[0]._by_refits(args[1], by_unit)[0], (self, parameter), sums), status

    def _by_deletion(self, parameter: Array, by_unit: bool) -> tuple[Sums, Array, Bool[Array, ""]]:
        """Every fold from the factors of the whole problem, and whether that has lost too many digits."""
        problem, form, folds = self.problem, form_of(self.problem), self._folds()
        Y, factors = problem.beyond_prior(self.Y), self.factors
        if factors is None or isinstance(factors.extra, jax.Array):
            factors = form.factor(self.filter._with(parameter), Y, problem.method, rows=True)
        weights = problem.weights[folds.rows] * folds.held

        def reader(targets: tuple[Array, ...]) -> Any:
            residuals = deleted_residuals(form, form.modes(factors, targets[0]), folds.rows, weights > 0)
            Y = jnp.moveaxis(targets[1][:, folds.rows], 1, 0)

            def one(lam: Array) -> tuple[Sums, Array]:
                r, unsafe = residuals(lam)
                fold = lambda Y, r, weights: self.summed(Y - r, Y, weights, targets[2], False, r)  # noqa: E731
                sums = jax.vmap(fold, out_axes=-1)(Y, r, weights)
                return sums if by_unit else tuple(jnp.sum(x, -1) for x in sums), jnp.full(Y.shape[1], unsafe)

            return one

        # Each λ takes an array the size of X here, so they go one at a time.
        pairs = min(len(Y), self.pairs(len(self.y))) if parameter.shape[1] == 1 else 1
        sums, unsafe = over_grid(reader, (Y, self.Y, self.anchor()), parameter, pairs)
        status = filter_status(factors, self.filter._with(parameter))
        unsafe |= self.reads_faint_fits & (parameter * eps(parameter) ** 0.25 > factors.top)
        return sums, status, anywhere(unsafe & (status == Status.OK))

    def _by_refits(self, parameter: Array, by_unit: bool) -> tuple[Sums, Array]:
        problem, folds, Y, anchor = self.problem, self._folds(), self.Y, self.anchor()
        weights, whole = problem.weights, None
        if self.spectral and type(form := frozen(form_of(problem))) is Primal:
            whole = form._gram(frozen(problem.beyond_prior(Y)))

        def one(j: Array) -> tuple[Sums, Array]:
            rows, kept = folds.rows[j], jnp.where(folds.ids == j, 0, weights)
            train, targets, test = self._divide(folds, j, kept, Y)
            held = weights[rows] * folds.held[j]
            filter, factors = _diluted(self.filter, parameter, jnp.sum(kept)), None
            if self.spectral:
                form, beyond = form_of(train), train.beyond_prior(targets)
                gram = whole and _without(whole, *frozen((form, beyond, rows, held, jnp.sum(kept))))
                factors = form.factor(filter, beyond, train.method, gram=gram)
            scored = (
                Rows(test, Y, weights - kept, anchor)
                if problem.matrix_free
                else Rows(test, Y[:, rows], held, anchor)
            )
            return self.score_split(Split(train, factors, targets, filter, scored), False)

        def add(total: Any, j: Array) -> tuple[Any, Any]:
            sums, status = one(j)
            return (jax.tree.map(jnp.add, total[0], sums), worst(total[1], status)), sums if by_unit else None

        count, shape = len(folds.rows), (len(parameter), len(Y))
        nothing = jax.eval_shape(lambda: self.summed(self.loss._encode(Y)[None], Y, weights, anchor, False))
        start = tuple(jnp.zeros(shape, x.dtype) for x in nothing), jnp.zeros(parameter.shape, jnp.int32)
        (sums, status), each = lax.scan(
            add if count <= _FEW else jax.checkpoint(add), start, jnp.arange(count)
        )
        return tuple(jnp.moveaxis(x, 0, -1) for x in each) if by_unit else sums, status

    def _divide(self, folds: Folds, j: Array, kept: Float[Array, " n"], Y: Array) -> tuple[Any, Array, Any]:
        """The problem without fold j, its targets, and the fold's inputs."""
        problem, n = self.problem, len(kept)
        test = problem.X if problem.matrix_free else problem.X[folds.rows[j]]
        if problem.matrix_free or (problem.kernel is None and problem.width <= n):
            return problem.replace(sample_weight=kept), Y, test
        # The work grows as the cube of the rows here, so the fold's are taken out and not just ignored.
        rows = jnp.argsort(folds.ids == j)[: n - folds.smallest]
        X, test = (
            (problem.X[rows][:, rows], test[:, rows]) if problem.precomputed else (problem.X[rows], test)
        )
        return (problem.replace(X=X, sample_weight=kept[rows]), Y[:, rows], test)


def _without(
    whole: Any,
    form: Form,
    Y: Inexact[Array, "t n"],
    rows: Int[Array, " f"],
    held: Float[Array, " f"],
    share: Array,
) -> Any:
    """The Gram matrix and moments of `form`, from those of all rows less those of a fold."""
    assert isinstance(form, Primal)
    direct, gone = form._gram(Y), whole.Y[:, rows]
    G, moments = blocks.gram(whole.X[rows], whole.mean, held, gone)
    shift, drop = form.mean - whole.mean, -jnp.sum(held * gone, -1) * form.intercept / share
    G = (whole.G - G) / share - jnp.conj(shift)[:, None] * shift
    moments = (whole.moments - moments) / share - jnp.conj(shift) * drop[:, None]

    energy = inner(whole.Y, whole.weights * whole.Y)
    left = energy - inner(gone, held * gone) - share * abs2(drop)
    cancels = jnp.any(_LOSS * share * jnp.diagonal(G).real < jnp.diagonal(whole.G).real) | jnp.any(
        _LOSS**2 * left < energy
    )
    G, moments = lax.cond(anywhere(cancels), lambda: _sums(form._gram(Y)), lambda: (G, moments))
    return dataclasses.replace(direct, G=G, moments=moments)


def _sums(gram: Any) -> tuple[Array, Array]:
    return gram.G, gram.moments
