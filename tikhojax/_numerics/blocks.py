"""Passes over the rows of a tall matrix, a block at a time, each device through its own rows.

On a CPU this beats one large product twice over: a block stays in cache, so no centred copy of X is
written, and XLA multiplies about twice as fast when the left factor is already transposed in memory.
Only `each`, `while_cached`, `total`, `heaviest` and `weighted_mean` are meant to be differentiated.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from .._base.jit import parts
from . import linalg
from .linalg import abs2, adjoint, adjoint_times, matmul, safe_divide

T = TypeVar("T")

_ROWS = 512
_HELD = 2**22  # The most entries of a block.
_CACHED = 2**17  # A matrix of so few entries gains nothing from blocks, if its sums are short too.
_RUN = 64  # Up to this many blocks are simply added in turn.
_PANELS = 4  # Only the upper panels of the Gram matrix are computed: 10 blocks of 16.
_QR_ROWS = 4096
_CHECK = 0.7390851  # Any number with many digits. Terms times this round differently.
_NARROW = 128  # Below this many columns, panels cost more than they save.


def rows_for(width: int) -> int:
    """How many rows of a matrix that is computed on the fly to hold: a cache's worth, or a card's fill."""
    if jax.default_backend() == "cpu":
        return min(max(2**19 // width, _ROWS), 2 * _ROWS)
    return min(max(2**25 // width, _ROWS), 2**16)


def _on_parts(function: Callable[..., T], *rows: Array) -> T:
    """`function` of each device's rows, stacked."""
    count = parts(len(rows[0]), rows)
    if count == 1:
        return jax.tree.map(lambda x: x[None], function(*rows))
    return jax.vmap(function)(*[x.reshape(count, len(x) // count, *x.shape[1:]) for x in rows])


def _summed(stacked: T) -> T:
    return jax.tree.map(lambda x: jnp.sum(x, 0), stacked)


def _joined(stacked: T) -> T:
    return jax.tree.map(lambda x: x.reshape(len(x) * x.shape[1], *x.shape[2:]), stacked)


def _stack(x: Array, size: int, mode: str = "edge") -> Array:
    """The rows of x as even blocks of at most `size`, with the last one filled up."""
    count = -(-len(x) // size)
    size = -(-len(x) // count)
    x = jnp.pad(x, [(0, count * size - len(x))] + [(0, 0)] * (x.ndim - 1), mode=mode)
    return x.reshape(count, size, *x.shape[1:])


def each(function: Callable[..., T], *rows: Array, size: int) -> T:
    """`function(*rows)`, for a function that treats each row alone. Reverse mode holds one block too."""

    def part(*rows: Array) -> T:
        out = lax.map(jax.checkpoint(lambda block: function(*block)), [_stack(x, size) for x in rows])
        return jax.tree.map(lambda x: x[: len(rows[0])], _joined(out))

    return function(*rows) if len(rows[0]) <= size else _joined(_on_parts(part, *rows))


def each_row(values: Callable[[Array], Array], X: Array, width: int) -> Inexact[Array, "*b n"]:
    """`values(X)`, whose last axis is the rows, for a function that takes `width` entries for each."""
    size = max(min(_HELD // width, rows_for(width)), 1)
    return jnp.moveaxis(each(lambda X: jnp.moveaxis(values(X), -1, 0), X, size=size), 0, -1)


def total(function: Callable[..., T], weights: Float[Array, " n"], *rows: Array, size: int) -> T:
    """`function(weights, *rows)`, for a weighted sum over the rows. Reverse mode holds one block too."""
    term = jax.checkpoint(lambda block: function(*block))

    def part(weights: Array, *rows: Array) -> T:
        blocks = [_stack(weights, size, "constant"), *(_stack(x, size) for x in rows)]
        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, [x[0] for x in blocks]))
        return lax.scan(lambda sums, block: (jax.tree.map(jnp.add, sums, term(block)), None), start, blocks)[
            0
        ]

    return _summed(_on_parts(part, weights, *rows))


def _block(i: Array, size: int, *rows: Array) -> list[Array]:
    """Block `i` of each array's rows, with no copy of the rest. The last block overlaps the one before it."""
    return [lax.dynamic_slice_in_dim(x, i * size, size) for x in rows]


def _sum_of(add: Callable[[Array, T], T], count: int, zero: T) -> T:
    """`add` over `count` steps. A long sum is taken in runs, which keeps its rounding error from growing."""
    if count <= _RUN:
        return lax.fori_loop(0, count, add, zero)
    run = math.isqrt(count)

    def add_run(i: Array, sums: T) -> T:
        return jax.tree.map(
            jnp.add, sums, lax.fori_loop(i * run, jnp.minimum(i * run + run, count), add, zero)
        )

    return lax.fori_loop(0, -(-count // run), add_run, zero)


def _by_platform(X: Array, whole: Callable[[], Any], blocked: Callable[[], Any]) -> Any:
    small = len(X) <= (4 * _ROWS if X.size <= _CACHED else _ROWS)
    return whole() if small else lax.platform_dependent(cpu=blocked, default=whole)


class Gram(NamedTuple):
    G: Inexact[Array, "d d"]
    moments: Inexact[Array, "t d"]
    checksum: Float[Array, " d"]  # G's diagonal, summed another way.

    @property
    def error(self) -> Float[Array, ""]:
        """The relative error of the sums, as the checksum shows it. Repeated values make it many eps."""
        gaps = safe_divide(jnp.abs(_CHECK * linalg.diagonal(self.G).real - self.checksum), self.checksum)
        return linalg.reduce_together((lax.max, 0, gaps))[0]


def gram_of(
    columns: Callable[..., Inexact[Array, "b d"]],
    weights: Float[Array, " n"],
    Y: Inexact[Array, "t n"],
    *rows: Array,
    size: int,
) -> Gram:
    """AᴴPA and AᴴPy for each y, with A = `columns(*rows)`, which is never held, and P = diag(weights)."""
    shape = jax.eval_shape(columns, *[x[:1] for x in rows])
    d, dtype = shape.shape[1], shape.dtype
    panels = _PANELS if d >= _NARROW else 1
    spans = list(itertools.pairwise([8 * round(i * d / panels / 8) for i in range(panels)] + [d]))

    def part(weights: Array, Y: Array, *rows: Array) -> tuple:
        n, b = len(weights), min(size, len(weights))

        def add(i: Array, sums: tuple) -> tuple:
            p, y, *block = _block(i, b, weights, Y, *rows)
            p = jnp.where(jnp.arange(b) >= (i + 1) * b - n, p, 0)
            A = columns(*block)
            strips = [
                strip + matmul(lax.optimization_barrier(adjoint(A[:, a:z]) * p), A[:, a:])
                for strip, (a, z) in zip(sums[0], spans, strict=True)
            ]
            return strips, sums[1] + adjoint_times(A, p * y.T), sums[2] + matmul(_CHECK * p, abs2(A))

        moments = jnp.zeros((Y.shape[1], d), jnp.result_type(dtype, Y))
        strips = [jnp.zeros((z - a, d - a), dtype) for a, z in spans]
        return _sum_of(add, -(-n // b), (strips, moments, jnp.zeros(d, weights.dtype)))

    strips, *others = _summed(_on_parts(part, weights, Y.T, *rows))
    upper = jnp.concatenate([jnp.pad(strip, ((0, 0), (d - strip.shape[1], 0))) for strip in strips])
    return Gram(jnp.where(jnp.tri(d, k=-1, dtype=bool), adjoint(upper), upper), *others)


def gram(
    X: Inexact[Array, "n d"],
    mean: Inexact[Array, " d"],
    weights: Float[Array, " n"],
    Y: Inexact[Array, "t n"],
) -> Gram:
    """AᴴPA and AᴴPy for each y, with A = X − mean and P = diag(weights)."""

    def whole() -> Gram:
        A = X - mean
        checksum = jnp.sum(_CHECK * weights[:, None] * abs2(A), 0)
        return Gram(matmul(adjoint(A) * weights, A), adjoint_times(A, weights * Y), checksum)

    return _by_platform(X, whole, lambda: gram_of(lambda X: X - mean, weights, Y, X, size=_ROWS))


def adjoint_times_in_runs(A: Inexact[Array, "n d"], r: Inexact[Array, "*b n"]) -> Inexact[Array, "*b d"]:
    """Aᴴr. In float32 a long sum is taken in runs, since one of like terms drifts."""
    if len(A) <= 4 * _ROWS or jnp.finfo(A.dtype).bits == 64:
        return adjoint_times(A, r)

    def part(A: Array, r: Array) -> Array:
        return jnp.sum(
            matmul(_stack(r, _ROWS // 2, "constant").mT, jnp.conj(_stack(A, _ROWS // 2, "constant"))), 0
        )

    return _summed(_on_parts(part, A, r.reshape(-1, len(A)).T)).reshape(*r.shape[:-1], A.shape[1])


def rotate(
    X: Inexact[Array, "n d"],
    mean: Inexact[Array, " d"],
    scale: Float[Array, " n"],
    V: Inexact[Array, "d m"],
    shares: Float[Array, "k m"],
) -> tuple[Inexact[Array, "n m"], Float[Array, "n k"]]:
    """U = diag(scale) (X − mean) V, and Σⱼ sharesⱼ|Uᵢⱼ|² for each row of shares, while U is in cache."""

    def product(X: Array, scale: Array) -> tuple[Array, Array]:
        U = matmul(scale[:, None] * (X - mean), V)
        return U, jnp.stack([jnp.sum(abs2(U) * row, 1) for row in shares], 1)

    return while_cached(product, X, scale)


def while_cached(function: Callable[..., T], *rows: Array) -> T:
    """`function(*rows)`, for a function that treats each row alone. On a CPU nothing else is written out."""

    def part(*rows: Array) -> T:
        n, b = len(rows[0]), min(_ROWS, len(rows[0]))

        def fill(i: Array, out: T) -> T:
            write = lambda whole, block: lax.dynamic_update_slice_in_dim(whole, block, i * b, 0)  # noqa: E731
            return jax.tree.map(write, out, function(*_block(i, b, *rows)))

        return lax.fori_loop(
            0, -(-n // b), fill, jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *rows))
        )

    return _by_platform(rows[0], lambda: function(*rows), lambda: _joined(_on_parts(part, *rows)))


def qr(A: Inexact[Array, "n d"]) -> tuple[Inexact[Array, "n m"], Inexact[Array, "m d"]]:
    """The thin QR factorization, as a tree: blocks of rows are factored, and then their triangles.

    So only triangles travel between devices, and in float32 no sum is long enough to drift.
    """
    (n, d), devices = A.shape, parts(len(A), A)
    longest = max(_QR_ROWS, 16 * d) if jnp.finfo(A.dtype).bits < 64 else n
    if devices == 1 and n <= longest:
        return linalg.qr(A)
    blocks = _joined(_on_parts(lambda A: _stack(A, longest, "constant"), A))
    # A loop over the blocks would fetch them from other devices.
    local, triangles = (
        jax.vmap(linalg.qr)(blocks) if devices == 1 else lax.linalg.qr(blocks, full_matrices=False)
    )
    Q, R = (qr if devices == 1 else linalg.qr)(_joined(triangles))
    Q = matmul(local, Q.reshape(len(blocks), -1, len(R))).reshape(devices, -1, len(R))
    return _joined(Q[:, : n // devices]), R


def largest(values: Float[Array, " n"], k: int) -> tuple[Float[Array, " k"], Array]:
    """The k largest values and their places. Only each device's own k largest travel."""
    count = parts(len(values), values)
    if count == 1:
        return lax.top_k(values, k)
    runs = (-values).reshape(count, -1), jnp.arange(len(values)).reshape(count, -1)
    negated, places = (x[:, :k].ravel() for x in lax.sort(runs, num_keys=1))
    highest, index = lax.top_k(-negated, k)
    return highest, places[index]


def heaviest(X: Inexact[Array, "n d"], weights: Float[Array, " n"]) -> Inexact[Array, "1 d"]:
    """The row of greatest weight, frozen. Plain indexing would bring every row to every device."""
    return lax.stop_gradient(jnp.take(X, jnp.argmax(weights)[None], 0))


def mean_in_parts(
    X: Inexact[Array, "n d"], weights: Float[Array, " n"], uniform: bool = False
) -> tuple[Inexact[Array, " d"], Inexact[Array, " d"]]:
    """Σ pᵢxᵢ for weights that sum to 1, and what rounding it has lost, which can rival a timestamp's spread.

    Together their error follows the spread and not the offset. A constant column gives its constant exactly.
    """
    origin = lax.stop_gradient(X[0]) if uniform else heaviest(X, weights)[0]
    offset = jnp.sum(weights[:, None] * (X - origin), 0)
    mean = origin + offset
    return mean, lax.stop_gradient(offset - (mean - origin))


def weighted_mean(
    X: Inexact[Array, "n d"], weights: Float[Array, " n"], uniform: bool = False
) -> Inexact[Array, " d"]:
    return mean_in_parts(X, weights, uniform)[0]
