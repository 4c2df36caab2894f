"""`if_anywhere` is `lax.cond` under every transformation, and stores no array that it was given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tikhojax._jax.batching import anywhere
from tikhojax._jax.branch import if_anywhere


def by_cond(condition, then, otherwise):
    return lax.cond(anywhere(condition), then, otherwise)


def sides(branch, x, w):
    """Each side has a result that is constant, and reads an argument that the other does not."""
    y, z, count = branch(
        x[0] > 0,
        lambda: (jnp.sin(x) * w, jnp.ones(3), jnp.int32(1)),
        lambda: (x**3, jnp.exp(x), jnp.int32(2)),
    )
    return count * jnp.sum(y * z)


def in_scan(f):
    return lambda x, w: lax.scan(lambda x, _: (x + f(x, w) / 100, None), x, length=2)[0].sum()


def inside_cond(f):
    return lambda x, w: lax.cond(x[1] > 0.3, lambda: f(x, w), lambda: 0.0)


def over(f, axes):
    def mapped(*args):
        args = [x if axis is None else jnp.stack([x, 2 * x]) for x, axis in zip(args, axes, strict=True)]
        return jax.vmap(f, axes)(*args)

    return mapped


TRANSFORMATIONS = {
    "forward": lambda f: jax.jacfwd(f, (0, 1)),
    "reverse": lambda f: jax.grad(f, (0, 1)),
    "forward over reverse": lambda f: jax.hessian(f, (0, 1)),
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(in_scan(f), (0, 1))),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f), 1),
    "vmap of grad": lambda f: over(jax.grad(f, (0, 1)), (0, None)),
    "vmap over pullbacks": lambda f: over(jax.grad(inside_cond(f), (0, 1)), (0, None)),
    "grad of vmap": lambda f: jax.jacrev(over(f, (None, 0)), (0, 1)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_it_agrees_with_cond(name):
    ours, theirs = (
        jax.jit(TRANSFORMATIONS[name](lambda x, w, branch=branch: sides(branch, x, w)))
        for branch in (if_anywhere, by_cond)
    )
    for first in (0.5, -0.5):
        args = np.array([first, 0.2, -1.0]), np.array([2.0, 3.0, 0.7])
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-13), ours(*args), theirs(*args))


def test_reverse_mode_holds_no_copy_of_an_operand():
    def loss(w, X):
        return if_anywhere(w[0] > 0, lambda: jnp.sum(jnp.tanh(X @ w)), lambda: jnp.sum((X @ w) ** 2))

    X = np.ones((1000, 500))
    assert (
        jax.jit(jax.grad(loss)).lower(X[0], X).compile().memory_analysis().temp_size_in_bytes < X.nbytes / 10
    )


def test_a_batch_of_unknown_size_is_exported():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), float)
    program = jax.export.export(jax.jit(jax.vmap(lambda x: sides(if_anywhere, x, x))))(shape)
    x = np.array([[0.5, 0.2, -1.0], [1.0, 2.0, 3.0]])
    np.testing.assert_allclose(program.call(x), np.sum(np.sin(x) * x, 1))
