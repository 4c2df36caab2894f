"""Leave-one-out for ridge, which is exact: each row's residual over one minus its leverage."""

import functools
from typing import Any, cast

import jax.numpy as jnp
from jaxtyping import Array

from ..._base.arrays import eps, where
from ..._jax.batching import in_chunks
from ..._jax.derivatives import frozen
from ..._streams.streamed import StreamedModes
from ...criteria._criterion import _Probe
from . import in_sample
from .in_sample import Scored
from .scorer import Scorer, Sums


def _targets(scorer: Scorer) -> tuple[Array, ...]:
    return scorer.problem.data.response, scorer.problem.data.Y, scorer.anchor()


def _sums(scorer: Scorer, probe: _Probe, targets: Any, by_row: bool = False) -> Sums:
    (_, Y, anchor), view = targets, probe.at()
    r = view.left_out
    assert r is not None
    f = Y - r
    if scorer.reads_small_fits:
        small = view.loo_prediction
        small = where(view.dof > 1000 * eps(view.dof), f, jnp.nan) if small is None else small
        f = where(view.dof < 0.5, where(jnp.isinf(probe.filter._parameter), 0, small), f)
    return scorer.summed(f, Y, probe.weights, anchor, by_row, r)


def by_modes(scorer: Scorer, parameter: Array, by_row: bool) -> Scored:
    return in_sample.by_modes(scorer, parameter, functools.partial(_sums, by_row=by_row), _targets)


def at_one(scorer: Scorer, parameter: Array, by_row: bool) -> Scored:
    return in_sample.at_one(scorer, parameter, functools.partial(_sums, by_row=by_row), _targets)


def by_cholesky(scorer: Scorer, parameter: Array, by_row: bool) -> Scored:
    return in_sample.by_cholesky(scorer, parameter, functools.partial(_sums, by_row=by_row), _targets)


def by_bands(scorer: Scorer, parameter: Array, by_row: bool) -> Scored:
    return in_sample.by_bands(scorer, parameter, functools.partial(_sums, by_row=by_row), _targets)


def in_one_pass(scorer: Scorer, parameter: Array, by_row: bool) -> Scored:
    """For streamed rows: each block is scored at the whole grid while it is at hand."""
    if by_row or scorer.reads_small_fits:
        return by_modes(scorer, parameter, by_row)
    still = frozen(scorer)
    response, Y, anchor = _targets(still)
    modes = cast(StreamedModes, still.problem.modes(response))
    rows = modes.A.rows()

    def block(p: Array, B: Array, centred: Array, Y: Array) -> Sums:
        def some(lam: Array) -> Sums:
            r = modes.left_out(lam, p, A, centred.T)
            return still.summed(Y.T - r, Y.T, p, anchor, False, r)

        A = rows(B)
        return in_chunks(some, parameter, max(still.pairs(max(B.shape)) // len(anchor), 1))

    return in_sample.differentiable(modes.A.total(block, modes.Y.T, Y.T), scorer, parameter, _sums, _targets)
