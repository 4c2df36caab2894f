"""Leave-one-out on a chain whose rows of X each read one state, by Fraser and Potter's two filters.

One sweep reduces all that lies left of each state to a triangle, and one all that lies right of it. A row of
X that is then rotated in last leaves its leave-one-out residual and 1 − leverage, neither as a difference.
The rotations are those of `banded_qr`, but in sequence and written out entry by entry, which suits a CPU.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Float

from .._jax.jit import compiled
from .banded_qr import least_weight

# A weight, and the entries followed by two targets. A triangle's rows begin after their diagonal 1.
Row = tuple[Any, list[Any]]


def _absorb(triangle: list[Row], rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """The triangle with these rows in it, and of each row the share of its weight and the targets left."""
    left = []
    for weight, x in rows:
        old, triangle, share = triangle, [], 1.0
        for d, u in old:
            entry, *x = x
            total = d + weight * share * entry * entry
            cosine, sine = d / total, weight * share * entry / total
            triangle.append((total, [cosine * a + sine * b for a, b in zip(u, x, strict=True)]))
            x, share = [b - entry * a for a, b in zip(u, x, strict=True)], share * cosine
        left.append((share, x))
    return triangle, left


def _sweeps(X: list[Row], L: list[Row]) -> Any:
    b, zero = len(X[0][1]) - 2, jnp.zeros_like(X[0][0][0])
    empty = [(zero + least_weight(zero), [zero] * (b + 1 - k)) for k in range(b)]

    def across(triangle: list[Row], L: list[Row]) -> tuple[list[Row], list[Row]]:
        return _absorb([(d, u[:-2] + [zero] * b + u[-2:]) for d, u in triangle] + empty, L)

    def rightward(before: list[Row], group: tuple[list[Row], list[Row]]) -> Any:
        triangle, of_X = _absorb(before, group[0])
        triangle, of_L = across(triangle, group[1])
        pairs = zip(group[0] + group[1], of_X + of_L, strict=True)
        minimum = sum(weight * share * rest[0] * rest[0] for (weight, _), (share, rest) in pairs)
        return triangle[b:], (before, minimum, [d for d, _ in triangle[:b]])

    def leftward(after: list[Row], group: tuple[list[Row], list[Row], list[Row]]) -> Any:
        X, L, before = group
        after = across(after, [(weight, x[b:-2] + x[:b] + x[-2:]) for weight, x in L])[0][b:]
        both = _absorb(before, [(d, [0.0] * k + [1.0] + u) for k, (d, u) in enumerate(after)])[0]
        last = [_absorb(both, [*X[:i], *X[i + 1 :], row])[1][-1] for i, row in enumerate(X)]
        return _absorb(after, X)[0], [(share, share * rest[0], share * rest[1]) for share, rest in last]

    end, (before, minimum, pivots) = lax.scan(rightward, empty, (X, L))
    return lax.scan(leftward, empty, (X, L, before), reverse=True)[1], minimum, pivots, [d for d, _ in end]


@compiled("k")
def smoothed(
    rows: Float[Array, "K 2b m"], weights: Float[Array, "K m"], Y: Float[Array, "K t m"], k: int
) -> tuple[Float[Array, "k t m"], Float[Array, "k m"], Float[Array, " t"], Float[Array, ""]]:
    """The residuals and 1 − leverage of the first k rows, which are X's, and a `QR`'s minimum and log_det.

    The last target goes with each of the others, and gets no minimum. Not differentiable.
    """
    b = rows.shape[1] // 2

    def one(y: Float[Array, "K m"]) -> Any:
        X = [(weights[i], [*rows[i, :b], y[i], Y[i, -1]]) for i in range(k)]
        L = [(weights[i], [*rows[i], y[i], Y[i, -1]]) for i in range(k, len(rows))]
        # XLA then compiles both loops as one kernel, where it would launch a hundred at each trip.
        found: Any = set_xla_metadata(jax.jit(_sweeps)(X, L), xla_cpu_small_call="true", inlineable="false")
        slack, e, check = map(jnp.stack, zip(*found[0], strict=True))
        return e, jnp.sum(found[1]), (check, slack, sum(jnp.sum(jnp.log(d)) for d in found[2] + found[3]))

    e, minimum, (check, slack, log_det) = jax.vmap(one, 1, (1, 0, None))(Y[:, :-1])
    return jnp.hstack([e, check[:, None]]), slack, minimum, log_det
