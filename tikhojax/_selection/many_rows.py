"""Cross-validation of rows that are streamed or sharded, so that they can be neither held nor moved."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .._base.batching import in_chunks
from .._base.derivatives import attach, frozen
from .._base.jit import parts
from .._linear.spectrum import filter_status, form_of
from .._linear.streamed import Streamed
from .._model.expanded import Expanded
from .._model.problem import Problem
from .folds import CrossValidated, _diluted, assign
from .held_out import Rows, Split
from .in_sample import LeaveOneOut, left_out_sums
from .scorer import Scorer
from .validation import Sums


def for_many_rows(scorer: type[Scorer], problem: Problem) -> type[Scorer]:
    """`scorer`, or the variant of it that suits the way in which the rows are kept."""
    if scorer is LeaveOneOut and isinstance(problem, Expanded) and problem.streams:
        return StreamedLeaveOneOut
    tall = problem.kernel is None and not problem.matrix_free and problem.width <= len(problem.X)
    if scorer is CrossValidated and tall and parts(len(problem.X), problem.X) > 1:
        return MaskedFolds
    return scorer


class StreamedLeaveOneOut(LeaveOneOut):
    """One pass over the rows scores the whole grid."""

    def sums(self, parameter: Array, by_unit: bool) -> tuple[Sums, Array]:
        if by_unit or self.factors is None or self.reads_faint_fits:
            return super().sums(parameter, by_unit)
        sums = frozen(self)._in_one_pass(parameter)
        sums = attach(
            sums, lambda scorer, parameter: scorer._by_twin(left_out_sums, parameter), self, parameter
        )
        return sums, filter_status(self.factors, self.filter._with(parameter))

    def _in_one_pass(self, parameter: Array) -> Sums:
        form, (beyond, Y, anchor) = form_of(self.problem), self._targets()
        assert isinstance(form, Streamed) and self.factors is not None
        modes = form.modes(self.factors, beyond)

        def block(p: Array, B: Array, centred: Array, Y: Array) -> Sums:
            def some(lam: Array) -> Sums:
                r = modes.left_out(lam, p, A, centred.T)
                return self.summed(Y.T - r, Y.T, p, anchor, False, r)

            A = modes.A.block(B)
            return in_chunks(some, parameter, max(self.pairs(max(B.shape)) // len(anchor), 1))

        return form._total(block, modes.Y.T, Y.T)


class MaskedFolds(CrossValidated):
    """Each fold is left out, and then scored, by its weights alone."""

    def _ids(self) -> Int[Array, " n"]:
        criterion, live = self.criterion, self.problem.weights > 0
        folds = assign(criterion, live)
        if criterion.ids is not None or criterion.key is not None:
            return folds.ids
        ends = jnp.cumsum((jnp.sum(live) + criterion.k - 1 - jnp.arange(criterion.k)) // criterion.k)
        return jnp.sum(_counted(live)[:, None] > ends, 1)

    def sums(self, parameter: Array, by_unit: bool) -> tuple[Sums, Array]:
        problem, ids, anchor = self.problem, self._ids(), self.anchor()

        @jax.checkpoint
        def one(j: Array) -> tuple[Sums, Array]:
            kept = jnp.where(ids == j, 0, problem.weights)
            train, factors = problem.replace(sample_weight=kept), None
            filter = _diluted(self.filter, parameter, jnp.sum(kept))
            if self.spectral:
                factors = form_of(train).factor(filter, train.beyond_prior(self.Y), train.method)
            scored = Rows(problem.X, self.Y, problem.weights - kept, anchor)
            return self.score_split(Split(train, factors, self.Y, filter, scored), False)

        each, status = lax.map(one, jnp.arange(self.criterion.k))
        return tuple(jnp.moveaxis(x, 0, -1) if by_unit else jnp.sum(x, 0) for x in each), jnp.max(status, 0)


def _counted(live: Bool[Array, " n"]) -> Int[Array, " n"]:
    """The running count, for which each device needs only the totals of the others."""
    runs = jnp.cumsum(live.reshape(parts(len(live), live), -1), 1)
    return (runs + (jnp.cumsum(runs[:, -1]) - runs[:, -1])[:, None]).ravel()
