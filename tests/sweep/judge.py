"""The verdict on one answer."""

import decimal
import functools
from typing import NamedTuple

import jax
import numpy as np

import tikhojax as tj

from . import exact


class Outcome(NamedTuple):
    verdict: str  # "right", "flagged" or "wrong".
    quantity: str
    detail: str
    ratio: float  # The error, over what the promise allows.


def distance(a, b):
    """Relative to b. Both are scaled first, so that no square leaves the range."""
    a, b = (np.asarray(x, float) for x in (a, b))
    unit = np.max(np.abs(b)) or 1
    return np.linalg.norm((a - b) / unit) / (np.linalg.norm(b / unit) or 1)


def spread(X, s, centred=True):
    """The root mean square of each column."""
    p, X = s / s.sum(dtype=float), X.astype(float)
    return np.sqrt(p @ (X - centred * (p @ (X - X[0]) + X[0])) ** 2)


def judge(ours, reference, dtype, story, *, alike=lambda quantity: True):
    """Hold each (value, status) to the promise: √eps, or 25 times what a stable solver's rounding does.

    `reference(move)` gives the answers for data that it has read by `move(values, size)`.
    """
    eps, rng = float(np.finfo(dtype).eps), np.random.default_rng(0)

    @functools.cache
    def moved(draw, alike):
        return reference(functools.partial(exact.rounded, eps=eps, rng=rng, alike=alike))

    with decimal.localcontext(prec=exact.DIGITS):
        right = reference(lambda values, _: exact.exact(values))
        for name, (value, status) in jax.device_get(ours).items():
            if (quantity := name.split(", ")[0]) not in right:
                continue
            error, allowed = distance(value, right[quantity]), eps**0.5
            for draw in range(12):
                if status == tj.Status.OK and error > allowed:
                    shift = distance(moved(draw, alike(quantity))[quantity], right[quantity])
                    allowed = max(allowed, 25 * shift)
            verdict = "flagged" if status or np.isnan(error) else "right" if error <= allowed else "wrong"
            detail = f"{story}: {error:.1e} for {allowed:.1e}, {tj.Status(status).name}"
            yield Outcome(verdict, name, detail, error / allowed)
