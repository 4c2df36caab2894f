"""A cubic spline as a chain, whose state is (f, f′) at each knot.

Over a gap h, the least ∫f″² is (Δf′)²/h + 12(Δf − h·mean f′)²/h³: two rows, whose weights are as great as
h is small. The rotations do not mind that, so a tie is only a very heavy row. But Ωx would be all rounding,
so here the solution is differentiated through them, and not by its equations.
"""

# A system is handed only the factors of its own routes, so its methods name those.
# pyright: reportIncompatibleMethodOverride=false

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._backend.linalg import safe_divide, safe_sqrt
from .._base.arrays import eps, where
from .._base.status import worst
from .._dense.primal import Primal
from .._jax.derivatives import first_order, frozen
from .._model import spline
from .._model.data import Data
from .._model.design import range_status
from .._model.model import Model
from .._model.predictor import Solution
from .banded import Chain


class Knots(Chain):
    """Group j holds the site at knot j, and the gap after it. Lengths are in units of `spacing`."""

    knots: Float[Array, " n"]
    spacing: Float[Array, ""]

    def bent(self, x: Float[Array, "*b n"]) -> Float[Array, "*b n"]:
        """x·u³/3, for a site of weight zero at u beyond the knots: the prior's variance about the tangent."""
        u = jnp.abs(frozen(self.rows[0, 1]))
        return x * u * u * u / 3

    def variances(self, lam: Float[Array, ""]) -> Float[Array, "3 n"]:
        more = jnp.minimum(self.bent(1 / frozen(self.reduced(lam))), jnp.finfo(lam.dtype).max)
        return super().variances(lam).at[0].add(more)

    def volume(self, lam: Float[Array, ""], log_det: Float[Array, ""], free: Any) -> Float[Array, ""]:
        return super().volume(lam, log_det + jnp.sum(self.bent(self.data[0] / self.reduced(lam))), free)

    def jumps(self, e: Float[Array, "3 t n"]) -> Float[Array, "t n"]:
        """α, as the jumps of f‴. At λ = 0 the residuals do not tell it, and tied sites share theirs."""
        p, apart = self.data[0], jnp.diff(self.knots, append=self.knots[-1]) > 0
        tie = jnp.cumsum(apart) - apart
        jump = jnp.diff(apart * self.penalty[1] * e[1], prepend=0).T
        total, weight = (jax.ops.segment_sum(x, tie, len(p))[tie] for x in (jump, p))
        return (total.T * safe_divide(p, weight))[:, self.places[1]]


class BandedSpline(Primal):
    """Its design only holds the sites."""

    chain: Knots

    @classmethod
    def of(cls, design: Any, data: Data, model: Model) -> Self:
        return cls(design.centred(), None, data.count, cls.chained(data, model), digits=data.digits)

    def free_count(self, factor: Knots) -> int:
        return 2

    @staticmethod
    def chained(data: Data, model: Model, new: Any = None) -> Knots:
        x, p, live = data.X[:, 0], data.weights, data.weights > 0
        if new is not None:  # Each is a knot, so that none of its variance is missed.
            x, p, live = jnp.append(x, new), jnp.pad(p, (0, len(new))), jnp.append(live, jnp.isfinite(new))
        at = spline.clipped(where(jnp.isnan(x), 0, x), live)
        order, n, e = jnp.argsort(at), len(x), eps(x)
        knots, places = at[order], jnp.zeros((2, n), int).at[1, order].set(jnp.arange(n))
        h = jnp.diff(knots, append=knots[-1])
        logs, count = jnp.log(where(h > 0, h, 1)), jnp.sum(h > 0, dtype=h.dtype)
        spacing = jnp.exp(safe_divide(jnp.sum(logs), count))
        h, length = h / spacing, (knots[-1] - knots[0]) / spacing

        # The knots are frozen, and a site that is off its own reads the tangent there.
        off = frozen(x) - at + first_order("second derivatives of a long spline in its sites", x)
        off, one, zero = where(jnp.isfinite(off), off, 0)[order] / spacing, jnp.ones_like(h), 0 * h
        rows = jnp.array([[one, off, zero, zero], [-one, -h / 2, one, -h / 2], [zero, -one, zero, one]])
        penalty = jnp.stack([zero, 1 / jnp.maximum(h**3 / 12, e**4), 1 / jnp.maximum(h, e**4)])

        slope = safe_divide(1, length)
        line = 1 + slope * (knots - knots[0]) / spacing
        truth = jnp.stack([jnp.append(line, line[-1]), jnp.full(n + 1, slope)], 1).ravel()
        check = jnp.stack([line + frozen(off) * slope, zero, zero])
        top, level = jnp.maximum(length, 1) ** 3, frozen(jnp.max(p))
        lightest, closest = jnp.min(frozen(p), initial=1, where=p > 0), jnp.min(h, initial=1, where=h > 0)
        most = jnp.minimum(top / e**2, jnp.finfo(h.dtype).max / 64)
        span = jnp.stack([e**0.4 * level, 20 * top])
        sizes = one[0], spacing**3, lightest * closest**3 / 12, e**2 * level, most, span
        weights = jnp.stack([p[order], zero, zero]), penalty
        more = jnp.sum(p > 0), 2, 1, knots, spacing
        return Knots(jnp.array(True), rows, *weights, places, truth, check, *sizes, *more)

    def status(self) -> Int[Array, ""]:
        length = self.chain.knots[-1] - self.chain.knots[0]
        return worst(super().status(), range_status(length**1.5))

    def _ridge(self, factor: Knots, Y: Array, level: Array, lam: Array) -> tuple[Solution, Array]:
        chain = self.chain

        def one(lam: Array, Y: Array) -> tuple[Array, ...]:
            qr = chain.factored(lam, Y)
            e = chain.residuals(qr)[0]
            alpha = self.weights * (chain.at_rows(e[:, :-1]) / chain.reduced(lam))
            alpha = where(lam == 0, chain.jumps(e[:, :-1]), alpha) / chain.unit
            squared_norm = chain.squared_norm(lam, e)
            return *chain.coefficients(qr), alpha, squared_norm, qr.minimum[:-1]

        states, status, alpha, squared_norm, minimum = chain.along(one, lam, Y)
        f, slopes = states[..., ::2] + level[:, None], states[..., 1::2] / chain.spacing
        first, last = (f[..., k] - slopes[..., k] * chain.knots[k] for k in (0, -1))
        u = chain.at_rows(frozen(chain.rows[:, 1])) * chain.spacing
        lift, turn = spline.outer_turn(alpha, frozen(self.design.X.X[:, 0]), u)
        height, slope = (first + last) / 2 + lift, (slopes[..., 0] + slopes[..., -1]) / 2 + turn
        # `intercept` and `slope` go with the kernel's form, whose line is the mean of the two outer ones.
        line = height, safe_sqrt(squared_norm), slope
        pieces = jnp.stack([f, slopes], -1).reshape(states.shape)
        return Solution(alpha, *line, safe_sqrt(minimum), spline=pieces), status

    def fitted(self, solution: Solution) -> Array:
        assert solution.spline is not None
        return spline.hermite(self.chain.knots, solution.spline, self.design.X.X[:, 0])
