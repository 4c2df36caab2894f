"""Ridge with a banded X and a banded penalty, as least squares on the stacked rows [√P X; √λ L].

Each λ takes a QR factorization of its own, in O(n). The normal equations, whose condition number is the
square, are never formed.
"""

# A system is handed only the factors of its own routes, so its methods name those.
# pyright: reportIncompatibleMethodOverride=false

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._backend.devices import Device, by_device
from .._backend.linalg import inner, safe_sqrt
from .._backend.loops import side_by_side
from .._base.arrays import eps, where
from .._base.status import INEXACT, Status, flag, poison, worst
from .._dense.diagnostics import View
from .._dense.factor import Factor
from .._dense.primal import Primal, capped_objective
from .._dense.route import Request
from .._jax.derivatives import frozen, implicit, known, with_value
from .._jax.sharding import parts
from .._model.data import Data
from .._model.model import Model, zeroed
from .._model.predictor import Solution
from .._numerics.operator import WIDEST, Band, Operator
from ..filters import Filter
from ..penalties import Difference, Matrix, Penalty, Sum
from . import banded_qr, two_filter


class BandRows(NamedTuple):
    """A banded matrix, by its products, with a weight for each row."""

    band: Band
    apply: Callable[[Float[Array, "c d"]], Float[Array, "c k"]]
    weights: Any

    def grouped(self, b: int, d: int, dtype: Any) -> tuple[Array, Array, Int[Array, "2 k"]]:
        """The rows and weights in groups, for states of b columns, and each row's slot and group."""
        (first, rank), width, depth, _ = self.band
        slot, group, turn = first % b * depth + rank, first // b, jnp.arange(width)[:, None]
        # A row meets every width-th column once, so that many products give all the entries.
        values = self.apply((jnp.arange(d) % width == turn).astype(dtype))
        rows = jnp.zeros((b * depth, 2 * b, -(-d // b)), dtype)
        rows = rows.at[slot, first % b + (turn - first) % width, group].set(values)
        return rows, jnp.zeros_like(rows[:, 0]).at[slot, group].set(self.weights), jnp.stack([slot, group])


def penalty_rows(penalty: Any, d: int, dtype: Any) -> list[BandRows] | None:
    """The rows of L, for each term, if they are banded."""
    if penalty is None or penalty._separable:
        weights = 1 if penalty is None else penalty._times(jnp.ones(d, dtype))
        return [BandRows(Band.regular(d, 1), lambda w: w, weights)]
    if type(penalty) is Difference and len(penalty.shape or [d]) == 1 and penalty.order < min(WIDEST, d):
        band = Band.regular(d - penalty.order, penalty.order + 1)
        return None if getattr(penalty, "periodic", False) else [BandRows(band, jax.vmap(penalty), 1)]
    if type(penalty) is Matrix and isinstance(penalty.L, Operator) and (band := penalty.L.band):
        return [BandRows(band, penalty.L.apply, 1)]
    if type(penalty) is not Sum:
        return None
    terms: Any = [(weight, penalty_rows(term, d, dtype)) for weight, term in penalty._pairs()]
    if any(term is None for _, term in terms):
        return None
    return [rows._replace(weights=weight * rows.weights) for weight, term in terms for rows in term]


def is_banded(data: Data, model: Model) -> bool:
    """Whether `Banded` serves. It takes an intercept only if a constant w would do the same for free."""

    def frees_constants(penalty: Penalty | None) -> bool:
        if isinstance(penalty, Sum):
            return all(map(frees_constants, penalty.terms))
        return isinstance(penalty, Difference) and penalty.order > 0

    if not isinstance(data.X, Operator) or not (band := data.X.band):
        return False
    if model.intercept and not (band.even and frees_constants(model.penalty)):
        return False
    return jax.eval_shape(lambda p: penalty_rows(p, model.width, data.dtype) and 0, model.penalty) is not None


def is_whittaker(data: Data, model: Model) -> bool:
    """Whether a banded problem has one solution at every λ, unless weights of zero leave next to no data."""
    (n, d), band, penalty = data.X.shape, data.X.band, model.penalty
    compact = band.width == 1 and band.depth <= 2 + 8 * n / d  # Each column has room for `depth` rows.
    return compact and type(penalty) is Difference and n > band.depth * (penalty.order - 1)


def worth_trying(data: Data, model: Model) -> bool:
    """Whether bands beat products, which take one run for a diagonal penalty and few steps for a wide X."""
    if model.penalty is None or model.penalty._separable:
        return False
    return 2 * len(data) > model.width or is_whittaker(data, model)


class Chain(Factor):
    """The stacked rows, as `banded_qr` takes them. Those of X and of L are each scaled to a size near 1."""

    rows: Float[Array, "K 2b m"]
    data: Float[Array, "K m"]  # The weights of X's rows,
    penalty: Float[Array, "K m"]  # and those of L's.
    places: Int[Array, "2 n"]  # The slot and the group of each row of X.
    # A smooth solution, and the targets that it fits exactly. To solve for those measures the error.
    truth: Float[Array, " d"]
    check: Float[Array, "K m"]
    scale: Float[Array, ""]  # What X has been divided by,
    unit: Float[Array, ""]  # and λ.
    weakest: Float[Array, ""]  # In that unit, the λ at which the fit begins to move,
    least: Float[Array, ""]  # what stands for 0,
    most: Float[Array, ""]  # what stands for ∞,
    span: Float[Array, " 2"]  # and the range of a search.
    seen: Int[Array, ""]  # X's rank is at most this.
    free: int | None = eqx.field(static=True)  # The dimension of L's null space, if it is known.
    # How many slots X has, if each of its rows reads one unknown. Else 0, and rows can cancel each other and
    # leave rounding errors that pass for a row.
    local: int = eqx.field(static=True)

    @staticmethod
    def of(X: list[BandRows], L: list[BandRows], d: int, dtype: Any, free: int | None) -> "Chain":
        """Any matrix after the first of `X` holds new rows, of weight zero."""
        b = max(2, *(rows.band.width for rows in X + L)) - 1
        rows, weights, places = zip(*(part.grouped(b, d, dtype) for part in X + L), strict=True)
        places = jnp.hstack([x.at[0].add(sum(map(len, rows[:i]))) for i, x in enumerate(places[: len(X)])])
        p, omega = jnp.concatenate(weights[: len(X)]), jnp.concatenate(weights[len(X) :])
        A, B = jnp.concatenate(rows[: len(X)]), jnp.concatenate(rows[len(X) :])
        scale, size, heaviest = (_largest(x) for x in (A * (p > 0)[:, None], B, omega))
        rows = jnp.concatenate([A / scale, B / size])
        data, penalty = jnp.pad(p, ((0, len(B)), (0, 0))), jnp.pad(omega / heaviest, ((len(A), 0), (0, 0)))

        truth, e, level = 1 + jnp.arange(d, dtype=dtype) / 2 ** d.bit_length(), eps(p), _largest(p)
        states = jnp.pad(truth, (0, b + -d % b)).reshape(-1, b).T
        check = jnp.sum(frozen(rows) * jnp.concatenate([states[:, :-1], states[:, 1:]]), 1)
        seen = jnp.sum(frozen(p)[:, None] * frozen(A / scale) ** 2, 0)
        seen = jnp.pad(seen[:b], ((0, 0), (0, 1))) + jnp.pad(seen[b:], ((0, 0), (1, 0)))
        weakest = jnp.min(seen, initial=level, where=seen > 0)
        least = jnp.clip(e * weakest, e**3.5, e**2 * level)
        # Rows of L that may depend on each other leave rounding errors, which a greater λ would make count.
        most = level * e ** (-3 if len(B) == b else -1.5)
        span = level * jnp.array([e ** (0.75 if X[0].band.width > 1 else 0.4), e**-1.25], dtype)
        sizes = scale, (scale / size) ** 2 / heaviest, weakest, least, most, span
        more = jnp.minimum(jnp.sum(seen > 0), jnp.sum(p > 0)), free, len(A) * (X[0].band.width == 1)
        return Chain(jnp.array(True), rows, data, penalty, places, truth, check, *sizes, *more)

    @property
    def top(self) -> Array:
        """A search for a bound's λ reaches top/eps."""
        return self.unit * self.span[1] * eps(self.unit)

    @property
    def may_be_singular(self) -> Bool[Array, ""] | bool:
        """False if rounding alone can have left a fit unresolved, so that products would do no better."""
        return not (self.local and self.free) or self.seen < self.free

    def finite(self, lam: Array) -> Array:
        huge = jnp.minimum(self.unit * self.most, jnp.finfo(lam.dtype).max / 64)
        return where(lam > huge, huge, poison(lam, ~(lam >= 0)))

    def _unresolved(self, filter: Any, null_matters: bool) -> Array:
        """Where the fit still moves beyond `least` or `most`. A smooth w has ‖Lw‖ of about (π/d)ᵇ‖w‖."""
        lam, smooth = filter.lam / self.unit, (math.pi / len(self.truth)) ** self.rows.shape[1]
        low = (lam < self.least) & (16 * self.least > eps(lam) ** 0.5 * self.weakest)
        return low | (filter.lam > self.finite(filter.lam)) & ~self._outweighs(min(smooth, 1))

    def _outweighs(self, share: float = 1) -> Bool[Array, ""]:
        """Whether at the greatest λ this share of L's lightest row leaves the data no say."""
        lightest = jnp.min(self.penalty, initial=1, where=self.penalty > 0)
        return self.most * share * lightest * eps(lightest) ** 0.5 > jnp.max(self.data)

    def capped(self, lam: Array) -> Array:
        return jnp.minimum(lam, self.top / eps(lam))

    def undefined(self, lam: Array, moving: bool, turning: bool) -> Array:
        """As for `Krylov`."""
        return (self.seen < len(self.truth)) & self.negligible(lam) | turning & (self.capped(lam) < lam)

    def negligible(self, lam: Array, power: float = 0.75) -> Array:
        """Whether the penalty weighs less than this power of eps, beside the data."""
        return lam / self.unit < eps(lam) ** power * jnp.max(self.data)

    def reduced(self, lam: Float[Array, ""]) -> Float[Array, ""]:
        """λ in its `unit`, and above 0. Derivatives err by eps in log λ, so near 0 that in λ is NaN."""
        return with_value(
            poison(lam, self.negligible(lam)) / self.unit, jnp.maximum(lam / self.unit, self.least)
        )

    def stiffness(self, lam: Float[Array, ""]) -> Float[Array, "K m"]:
        """The `reduced` λ for each row of L, or less if its weight would be out of range."""
        return jnp.minimum(self.reduced(lam), float(jnp.finfo(lam.dtype).max) ** 0.65 / frozen(self.penalty))

    def _stacked(self, lam: Float[Array, ""], Y: Float[Array, "t n"] | None) -> tuple[Array, Array, Array]:
        """The rows and their weights, with these targets and after them the `check`."""
        targets = self.check[:, None]
        if Y is not None:
            spread = jnp.zeros((len(targets), len(Y), targets.shape[-1]), Y.dtype)
            targets = jnp.concatenate([spread.at[self.places[0], :, self.places[1]].set(Y.T), targets], 1)
        return self.rows, self.data + self.stiffness(lam) * self.penalty, targets

    def factored(self, lam: Float[Array, ""], Y: Float[Array, "t n"] | None = None) -> banded_qr.QR:
        return banded_qr.factored(*self._stacked(lam, Y))

    def residuals(self, qr: banded_qr.QR) -> tuple[Float[Array, "K t m"], Float[Array, "K m"]]:
        return banded_qr.residuals(qr, *self.data.shape)

    @property
    def sequential(self) -> bool:
        """Whether `two_filter` serves. With larger states it compiles slowly, and loses more digits."""
        K, columns, _ = self.rows.shape
        return 0 < self.local <= 4 and K <= 8 and columns <= 4

    def smoothed(self, lam: Float[Array, ""], Y: Float[Array, "t n"]) -> tuple[Array, ...]:
        """The residuals and 1 − leverage in X's slots at least, the least objective, and log det."""

        def by_qr(args: tuple[Chain, Array, Array]) -> tuple[Array, ...]:
            e, slack = args[0].residuals(qr := args[0].factored(*args[1:]))
            return e[: self.local or None], slack[: self.local or None], qr.minimum[:-1], qr.log_det

        if not self.sequential or parts(0, self.rows, Y) > 1:  # Its kernel cannot reach other devices.
            return by_qr((self, lam, Y))

        def by_sweeps(args: tuple[Chain, Array, Array]) -> tuple[Array, ...]:
            return tuple(two_filter.smoothed(*args[0]._stacked(*args[1:]), args[0].local))

        # In halves, so that a criterion does not pay for the one that it does not read.
        args, halves = (self, lam, Y), (slice(2), slice(2, 4))
        found = by_device(lambda device: by_sweeps if device.scalar else by_qr, lambda by: by(frozen(args)))
        return sum((known(lambda args, k=k: by_qr(args)[k], args, found[k]) for k in halves), ())

    def at_rows(self, x: Float[Array, "K *t m"]) -> Float[Array, "*t n"]:
        return x[self.places[0], ..., self.places[1]].T

    def squared_norm(self, lam: Float[Array, ""], e: Float[Array, "K t+1 m"]) -> Float[Array, " t"]:
        """‖Lw‖², from the residuals of all rows. Those of L's are −Lw, with no cancellation."""
        e = jnp.moveaxis(e[:, :-1], 1, 0).reshape(-1, self.penalty.size)
        return inner(e, (self.penalty * (self.stiffness(lam) / self.reduced(lam))).ravel() * e) / self.unit

    def coefficients(self, qr: banded_qr.QR) -> tuple[Float[Array, "t d"], Int[Array, " t"]]:
        """The solution, and its status."""
        w = qr.solution()[:, : len(self.truth)]
        error, size = (inner(x, x) for x in (frozen(w[-1]) - self.truth, self.truth))
        return w[:-1] / self.scale, jnp.full(len(w) - 1, _judged(error, size))

    def along(self, function: Callable, lam: Float[Array, "*#b #t 1"], V: Float[Array, "*#b t k"]) -> Any:
        """`function(one λ, its vectors)`, whose results lead with those vectors' axis."""
        shape = jnp.broadcast_shapes(lam.shape[:-1], V.shape[:-1])
        lead = shape[:-1] if lam.shape[-2] == 1 else shape
        lam = jnp.broadcast_to(lam, (*shape[:-1], *lam.shape[-2:])).ravel()
        each = math.prod(shape[len(lead) :]), V.shape[-1]
        V = jnp.broadcast_to(V, (*shape, V.shape[-1])).reshape(len(lam), *each)
        out = self.each(lambda pair: function(*pair), (lam, V))
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[2:]), out)

    def _batch(self, device: Device) -> int:
        """How many factorizations to make at once. On a CPU they are quickest while they fit the cache."""
        return max(device.banded_batch // self.rows.size, 1)

    def lanes(self, device: Device) -> int:
        """How many λ to score at once."""
        return max(self._batch(device), 8 * (self.sequential and device.scalar))

    def each(self, function: Callable[[Any], Any], items: Any) -> Any:
        return side_by_side(function, items, self._batch)

    def solve(self, lam: Array, v: Array) -> Array:
        return self.along(lambda lam, v: self.factored(lam).whitened(v / self.scale)[1] / self.scale, lam, v)

    def variances(self, lam: Float[Array, ""]) -> Float[Array, "K m"]:
        """x(XᵀPX + λΩ)⁻¹xᵀ for each row x."""
        return banded_qr.variances(self.factored(lam), self.rows)

    def dof(self, lam: Float[Array, ""]) -> Float[Array, ""]:
        return jnp.sum(self.data * self.variances(lam))

    def free_count(self) -> Any:
        """The dimension of L's null space, or NaN if the greatest λ does not tell it."""
        if self.free is not None:
            return self.free
        dof = frozen(self).dof(frozen(self.finite(self.unit * jnp.inf)))
        return where((jnp.abs(dof - jnp.round(dof)) < 0.01) & self._outweighs(), jnp.round(dof), jnp.nan)

    def volume(self, lam: Float[Array, ""], log_det: Float[Array, ""], free: Any) -> Float[Array, ""]:
        """Σ log(1 + μ/λ), up to a constant."""
        capped = jnp.sum(jnp.log(self.stiffness(lam) / self.reduced(lam)))
        return log_det - capped - (len(self.truth) - free) * jnp.log(self.reduced(lam))


def _judged(error: Float[Array, "*s"], size: Float[Array, "*s"]) -> Int[Array, "*s"]:
    """The status of a solution, from the squares of its measured error and of its size."""
    inexact, lost = (~(error <= share * size) for share in (eps(error), 0.01))
    return worst(flag(inexact, INEXACT), flag(lost, Status.UNRESOLVED))


def _largest(x: Array) -> Float[Array, ""]:
    size = frozen(jnp.max(jnp.abs(x)))
    return where(size > 0, size, 1)


def banded_route(system: Any, request: Request) -> Chain:
    return system.chain


class Banded(Primal):
    """An intercept adds nothing to the fit here. It takes the mean of w, as the least norm has it."""

    chain: Chain

    @classmethod
    def of(cls, design: Any, data: Data, model: Model) -> Self:
        return cls(design.centred(), model.penalty, data.count, cls.chained(data, model), digits=data.digits)

    @staticmethod
    def chained(data: Data, model: Model, new: Any = None) -> Chain:
        """With the `new` rows too, at weight zero, if they are banded."""

        def rows(X: Any, weights: Any) -> BandRows:
            return BandRows(X.band, lambda w: X.apply(zeroed(w, model.off)), weights)

        X, d, penalty = [rows(data.X, data.weights)], model.width, model.penalty
        if isinstance(new, Operator) and new.band:
            X.append(rows(new, 0))
        free = 0 if penalty is None else penalty._known_free(d) if isinstance(penalty, Difference) else None
        return Chain.of(X, penalty_rows(penalty, d, data.dtype) or [], d, data.dtype, free)

    def _least_norm(self, w: Array) -> Array:
        return w - jnp.mean(w, -1, keepdims=True) if self.intercept else w

    def inverse(self, factor: Factor, lam: Array, v: Array, *, adjoint: bool = False) -> Array:
        return self._least_norm(factor.solve(lam, self._least_norm(v)))

    def refinable(self, factor: Chain, lam: Array) -> bool:
        return False

    def known_slope(self, factor: Chain, Y: Array, lam: Array) -> None:
        return None

    def free_count(self, factor: Chain) -> Any:
        return factor.free_count()

    def _ridge(self, factor: Chain, Y: Array, level: Array, lam: Array) -> tuple[Solution, Array]:
        def one(lam: Array, Y: Array) -> tuple[Array, Array, Array]:
            w, status = factor.coefficients(qr := factor.factored(lam, Y))
            # Beside a null space a residual magnifies errors, and `check` has none. Refinement shows them.
            if not factor.local:
                still, e = frozen(self), eps(lam)
                step = qr.whitened(still.residual(Y, lam, w) / factor.scale)[1] / factor.scale
                exposed = factor.negligible(lam, 0.5) & (still.misfit(Y, w) > e * inner(Y, still.weights * Y))
                status = worst(status, exposed * _judged(inner(step, step), inner(w, w)))
            return w, status, qr.minimum[:-1]

        w, status, minimum = factor.along(one, *frozen((lam, Y)))
        w = self.differentiable(factor, Y, lam, self._least_norm(w))
        minimum = known(lambda args: capped_objective(*args), ((self, factor, Y, lam), w), minimum)
        return self.solution(w, level, safe_sqrt(minimum)), status


def views(system: Any, factor: Chain, Y: Array) -> Callable[[Filter], View]:
    """What cannot be trusted is NaN."""
    chain, Y, p, n = system.chain, system.centre(Y)[0], system.weights, system.count
    free, huge = factor.free_count(), factor.finite(jnp.array(jnp.inf, p.dtype))
    limit = chain.volume(huge, chain.smoothed(huge, Y)[3], free)

    def view(filter: Filter) -> View:
        lam = factor.finite(filter._parameter)
        e, slack, minimum, log_det = chain.smoothed(lam, Y)
        trusted = jnp.sum(chain.data[: len(e)] * e[:, -1] ** 2) < eps(p)
        if not chain.local:
            trusted &= chain.coefficients(frozen(chain.factored(lam, Y)))[1][0] == Status.OK
        if not system.design.free.uniform:
            idle = implicit(_leverage_tangent, (chain, lam), jnp.zeros_like(slack))
            slack = where(chain.data[: len(e)] > 0, slack, 1 - idle)
        residual, slack = where(trusted, chain.at_rows(e[:, :-1]), jnp.nan), chain.at_rows(slack)
        spare = jnp.sum(slack - ~system.live)
        log_det = where(trusted, chain.volume(lam, log_det, free) - limit, jnp.nan)
        norm = lambda Y: chain.squared_norm(lam, chain.residuals(chain.factored(lam, Y))[0])  # noqa: E731
        fit = residual, residual / (spare / n), n - spare, 1 - slack, Y, norm
        return View(*fit, left_out=residual / slack, objective=minimum, log_det=log_det)

    return view


def _leverage_tangent(params: tuple[Chain, Array], change: tuple[Chain, Any], zeros: Array) -> Array:
    """At a weight of zero, where that of 1 − leverage would cancel."""
    return (
        zeros if change[0].data is None else (change[0].data * params[0].variances(params[1]))[: len(zeros)]
    )
