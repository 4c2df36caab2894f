"""Weighted least squares on a chain of states, by a partitioned QR factorization.

There are m groups of K rows, and group j reads the states j and j + 1, each of b unknowns. The chain is cut
into about √m runs, which are eliminated side by side. Each leaves 2b rows between its ends, and those make
a chain of their own. So no loop has more than about √m trips, and the runs lie along the last axis.
If K is large, each group is first folded into 2b rows, in the same way.

The rotations are Gentleman's, with no square roots: AᵀWA = UᵀDU for a unit triangle U. A row keeps its
digits however light it is. All is rational in the rows and weights, so unlike eigenvectors it may be
differentiated, at a weight of zero too.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._base.arrays import eps, where
from .._jax.jit import compiled

_SHORT = 32  # A chain of up to so many groups is one run, and a group of so many rows a column is one part.


class Triangle(NamedTuple):
    """Rows of U − I, with the targets last, and their weights in D."""

    rows: Float[Array, "*steps k columns runs"]
    weights: Float[Array, "*steps k runs"]


class Rotations(NamedTuple):
    """How a row went into a triangle."""

    weight: Float[Array, "*s runs"]
    entries: Float[Array, "*s k runs"]  # What it held at each pivot,
    cosines: Float[Array, "*s k runs"]  # the squared cosine there,
    sines: Float[Array, "*s k runs"]  # and the multiple of it that the pivot's row took, over `weight`.
    share: Float[Array, "*s runs"]  # Of its weight, that was left at the end,
    rest: Float[Array, "*s t runs"]  # with these targets.


class QR(NamedTuple):
    pivots: list[Triangle]  # For each level, and last for the two ends of the chain.
    rotations: list[Rotations]

    @property
    def log_det(self) -> Float[Array, ""]:
        """log det AᵀWA, up to a constant."""
        return jnp.sum(jnp.stack([jnp.sum(jnp.log(part.weights)) for part in self.pivots]))

    @property
    def minimum(self) -> Float[Array, " t"]:
        """The least weighted sum of squares."""
        terms = [(r.weight * r.share)[:, :, None] * r.rest * r.rest for r in self.rotations]
        return jnp.sum(jnp.stack([jnp.sum(x, (0, 1, 3)) for x in terms]), 0)

    def solution(self) -> Float[Array, "t unknowns"]:
        """The states in order, and some padding."""
        t = self.rotations[0].rest.shape[2]
        return _substitute(self.pivots, [part.rows[..., -t:, :] for part in self.pivots])

    def whitened(self, v: Float[Array, "k d"]) -> tuple[Float[Array, "k _"], Float[Array, "k d"]]:
        """z with zᵢ·zⱼ = vᵢᵀ(AᵀWA)⁻¹vⱼ, and (AᵀWA)⁻¹v."""
        D = [jnp.repeat(part.weights[..., None, :], len(v), -2) for part in self.pivots]
        inverse = lambda z: _substitute(self.pivots, z)[:, : v.shape[1]]  # noqa: E731
        (z,) = jax.vjp(inverse, D)[1](v)
        flat = [
            jnp.moveaxis(_over(x, jnp.sqrt(d)), -2, 0).reshape(len(v), -1) for x, d in zip(z, D, strict=True)
        ]
        return jnp.hstack(flat), inverse(list(map(_over, z, D)))


@jax.custom_jvp
def _over(a: Array, b: Array) -> Array:
    """a/b, whose derivative does not square b."""
    return a / b


@_over.defjvp
def _over_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    ratio = _over(*primals)
    return ratio, _over(tangents[0] - ratio * tangents[1], primals[1])


def least_weight(like: Array) -> float:
    """The weight by which a new row of U holds its unknown at 0. It only keeps a pivot from being 0."""
    return eps(like) ** 4.25


def _empty(size: int, like: Float[Array, "columns runs"]) -> Triangle:
    zero = jnp.zeros_like(like)
    return Triangle(jnp.tile(zero, (size, 1, 1)), jnp.tile(zero[0] + least_weight(zero), (size, 1)))


def _in_runs(x: Float[Array, "*s m"], runs: int) -> Float[Array, "steps *s runs"]:
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % runs)])
    return jnp.moveaxis(x.reshape(*x.shape[:-1], runs, -1), -1, 0)


def _in_order(x: Float[Array, "steps *s runs"]) -> Float[Array, "*s m"]:
    return jnp.moveaxis(x, 0, -1).reshape(*x.shape[1:-1], -1)


def _taken(x: Array, index: np.ndarray, axis: int = 0, fill: float = 0.0) -> Array:
    """These entries along an axis, and `fill` for an index of −1."""
    known = np.expand_dims(index >= 0, tuple(range(1, x.ndim - axis)))
    return where(known, jnp.take(x, np.maximum(index, 0), axis, mode="clip"), fill)


def _absorb(triangle: Triangle, row: tuple[Array, Array]) -> tuple[Triangle, Rotations]:
    (x, weight), size = row, len(triangle.rows)

    def rotate(left: tuple[Array, Array], pivot: tuple[Array, Triangle]) -> tuple[Any, Any]:
        (x, share), (k, (u, d)) = left, pivot
        entry = lax.dynamic_index_in_dim(x, k, keepdims=False, allow_negative_indices=False)
        total = d + weight * share * entry * entry
        cosine, sine = _over(d, total), _over(share * entry, total)
        row = where(jnp.arange(len(x))[:, None] > k, cosine * u + weight * sine * x, 0)
        return (x - entry * u, share * cosine), (Triangle(row, total), (entry, cosine, sine))

    (x, share), (triangle, turns) = lax.scan(rotate, (x, 1 + 0 * x[0]), (jnp.arange(size), triangle))
    return triangle, Rotations(weight, turns[0], turns[1], turns[2], share, x[size:])


def _sweep(rows: Array, weights: Array, b: int) -> tuple[Triangle, tuple[Triangle, Rotations]]:
    """Along each run. The columns are the state that goes, the next state, the run's first, and targets."""
    least, count = least_weight(rows), rows.shape[2] + b
    shift = np.r_[b : 2 * b, [-1] * b, 2 * b : count]

    def step(old: Triangle, group: tuple[Array, Array]) -> tuple[Triangle, Any]:
        moved = _taken(_taken(old.rows, shift[: 3 * b]), shift, 1)
        new, rotations = lax.scan(
            _absorb, Triangle(moved, _taken(old.weights, shift[: 3 * b], 0, least)), group
        )
        return new, (Triangle(new.rows[:b], new.weights[:b]), rotations)

    first = np.r_[[-1] * b, b : 2 * b, :b, 2 * b : count - b]
    later = np.r_[: 2 * b, [-1] * b, 2 * b : count - b]
    rows = _taken(rows, later, 2).at[0].set(_taken(rows[0], first, 1))
    ends, level = lax.scan(step, _empty(3 * b, weights[0, 0] * rows[0, 0]), (rows, weights))
    return Triangle(ends.rows[b:, b:], ends.weights[b:]), level


def _fold(rows: Array, weights: Array, b: int) -> tuple[Triangle, Rotations]:
    """Along runs whose groups all read the same two states."""
    start = _empty(2 * b, weights[0, 0] * rows[0, 0])
    return lax.scan(functools.partial(lax.scan, _absorb), start, (rows, weights))


def _parts(K: int, b: int) -> int:
    """Into how many parts each group is split, to be folded side by side."""
    return math.isqrt(K // (2 * b)) if _SHORT * b < K else 1


@compiled()
def factored(rows: Float[Array, "K 2b m"], weights: Float[Array, "K m"], Y: Float[Array, "K t m"]) -> QR:
    b, (K, m), rows, pivots, rotations = rows.shape[1] // 2, weights.shape, jnp.hstack([rows, Y]), [], []
    unit = np.eye(2 * b, rows.shape[1], dtype=rows.dtype)[..., None]
    ends: Any = None
    if (parts := _parts(K, b)) > 1:
        padded = (jnp.pad(x, [(0, -K % parts)] + [(0, 0)] * (x.ndim - 1)) for x in (rows, weights))
        rows, weights = (_in_order(x.reshape(parts, -1, *x.shape[1:])) for x in padded)
        for runs in (parts * m, m):
            (rows, weights), level = _fold(_in_runs(rows, runs), _in_runs(weights, runs), b)
            rows, rotations = rows + unit, [*rotations, level]
    for runs in [math.isqrt(m)] * (m > _SHORT) + [1]:
        ends, level = _sweep(_in_runs(rows, runs), _in_runs(weights, runs), b)
        rows, weights = (ends.rows + unit)[:, np.r_[b : 2 * b, :b, 2 * b : rows.shape[1]]], ends.weights
        pivots, rotations = [*pivots, level[0]], [*rotations, level[1]]
    return QR([*pivots, ends], rotations)


def _back(rows: Float[Array, "k c runs"], z: Array, known: Float[Array, "j t runs"]) -> Array:
    """The unknowns of these rows of U, and after them the `known` ones."""

    def solve(x: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        return x.at[row[0]].add(-jnp.sum(row[1][: len(x), None] * x, 0)), None

    return lax.scan(solve, jnp.concatenate([z, known]), (jnp.arange(len(z)), rows), reverse=True)[0]


@compiled()
def _substitute(pivots: list[Triangle], z: list[Array]) -> Float[Array, "t unknowns"]:
    """U⁻¹z."""
    b, ends = len(z[-1]) // 2, _back(pivots[-1].rows, z[-1], z[-1][:0])
    states = jnp.concatenate([ends[b:], ends[:b]], -1)

    def step(known: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        return known.at[:b].set(_back(*given, known)[:b]), known[:b]

    for level, targets in zip(pivots[-2::-1], z[-2::-1], strict=True):
        start = jnp.concatenate([states[..., 1:], states[..., :-1]])
        found = lax.scan(step, start, (level.rows, targets), reverse=True)[1]
        states = jnp.concatenate([states[..., :1], _in_order(found)], -1)
    return jnp.moveaxis(states, 0, -1).reshape(states.shape[1], -1)


def _unrotated(r: Rotations, G: Float[Array, "j c runs"], u: Float[Array, "c runs"]) -> tuple[Array, Array]:
    """The rows of G before the rotations, and over its weight that of the row that went in and left as `u`.

    If G has more rows than the triangle, that row is pushed onto those.
    """

    def rotate(u: Array, pivot: tuple[Array, ...]) -> tuple[Array, Array]:
        row, entry, cosine, sine = pivot
        return u + sine * row, cosine * row - r.weight * entry * u

    size = len(r.entries)
    u, rows = lax.scan(rotate, u, (G[:size], r.entries, r.cosines, r.sines), reverse=True)
    return rows if len(G) == size else jnp.concatenate([rows, r.weight * u[None], G[size:-1]]), u


def _release(held: tuple[Array, Array], r: Rotations) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Undo `_absorb` for the weighted residuals g, and for their covariance N = W − WA(AᵀWA)⁻¹AᵀW."""
    (N, g), size = held, len(r.entries)
    g, residual = _unrotated(r, g, r.share * r.rest)
    N, u = _unrotated(r, N, jnp.zeros_like(N[0]))
    slack = r.share + r.weight * sum(r.sines[k] * u[k] for k in range(size))
    rest = jnp.concatenate([-r.entries, jnp.ones_like(u[:1]), jnp.zeros_like(u[size:])])[: len(N)]
    return (_unrotated(r, jnp.swapaxes(N, 0, 1), r.share * rest)[0], g), (residual, slack)


def _rearranged(held: tuple[Array, Array], index: np.ndarray) -> tuple[Array, Array]:
    return _taken(_taken(held[0], index), index, 1), _taken(held[1], index)


@compiled("K", "m")
def residuals(qr: QR, K: int, m: int) -> tuple[Float[Array, "K t m"], Float[Array, "K m"]]:
    """Each row's residual and 1 − leverage, by the rotations in reverse: neither is found as a difference."""
    b, ends = len(qr.pivots[-1].rows) // 2, jnp.zeros_like(qr.pivots[-1].rows)
    held = ends[:, : 2 * b], ends[:, 2 * b :]

    def step(held: tuple[Array, Array], rotations: Rotations) -> Any:
        size, room = rotations.entries.shape[1], len(held[0])
        if size > 2 * b:  # The shift of `_sweep` is undone.
            held = _rearranged(held, np.r_[[-1] * b, :b, 2 * b : room])
        (N, g), each = lax.scan(_release, held, rotations, reverse=True)
        return (N, g), (N[size:, size:], g[size:]) if room > size else each

    for depth, rotations in reversed(list(enumerate(qr.rotations))):
        size, runs = rotations.entries.shape[2:]
        more = 2 * b * (depth > 0)  # The rows of an upper level are triangles, and need their covariances.
        index = np.r_[:b, np.full(size - 2 * b, -1), b : 2 * b, np.full(more, -1)]
        start = _rearranged((held[0][..., :runs], held[1][..., :runs]), index)
        held = jax.tree.map(_in_order, lax.scan(step, start, rotations, reverse=True)[1])
    parts = _parts(K, b)
    return jax.tree.map(lambda x: _in_runs(x[..., : parts * m], m).reshape(-1, *x.shape[1:-1], m)[:K], held)


@compiled()
def variances(qr: QR, rows: Float[Array, "K 2b m"]) -> Float[Array, "K m"]:
    """a(AᵀWA)⁻¹aᵀ for each row a.

    The covariance of two states is carried back as Σ wᵥxᵥxᵥᵀ, over 3b vectors. Takahashi's recurrence for
    the matrix itself would square the condition number.
    """
    b, ends = rows.shape[1] // 2, qr.pivots[-1]
    noise = jnp.eye(3 * b, dtype=rows.dtype)[..., None]

    def step(held: tuple[Array, Array], given: tuple[Triangle, Array]) -> tuple[Any, Any]:
        (x, w), (pivots, first) = held, given
        root, w = lax.scan(_absorb, _empty(2 * b, x[:, 0]), (jnp.swapaxes(x, 0, 1), w))[0]
        known = jnp.pad(jnp.swapaxes(root, 0, 1), ((0, 0), (0, b), (0, 0))) + noise[: 2 * b]
        x = _back(pivots.rows, noise[2 * b :] + 0 * known[:b], known)
        this = where(first, x[2 * b :], x[:b])
        w = jnp.concatenate([w, _over(1 + 0 * w[:b], pivots.weights)])
        return (jnp.concatenate([this, x[2 * b :]]), w), (jnp.concatenate([x[b : 2 * b], this]), w)

    x = _back(ends.rows, noise[: 2 * b] + 0 * ends.weights[:, None], noise[:0])
    held = x, jnp.pad(_over(jnp.ones_like(ends.weights), ends.weights), ((0, b), (0, 0)))
    for level in qr.pivots[-2::-1]:
        given = level, np.arange(len(level.rows)) == 0
        held = jax.tree.map(_in_order, lax.scan(step, held, given, reverse=True)[1])
    x, w = (part[..., : rows.shape[2]] for part in held)
    values = jnp.sum(jnp.roll(rows, b, 1)[:, :, None] * x, 1)
    return jnp.sum(w * values * values, 1)
