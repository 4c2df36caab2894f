"""The `jax.jit` that each public call enters, on one device or on several.

On a mesh the compiler divides the work; this only keeps it able to.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import find_top_trace
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

F = TypeVar("F", bound=Callable[..., Any])

with jax.ensure_compile_time_eval():
    _EAGER = find_top_trace(())

# XLA's older CPU emitters compile a kernel in half the time. The option is gone from JAX 0.11 on.
_QUICK = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None


def _types(tree: Any) -> list[Any]:
    return [jax.typeof(leaf) for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def _mesh(tree: Any) -> AbstractMesh:
    """The mesh that the arrays lie on, which may be the empty one."""
    meshes = [kind.sharding.mesh for kind in _types(tree)]
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def parts(n: int, *arrays: Any) -> int:
    """Into how many equal runs to cut n rows, so that no run crosses from one device to another.

    A loop over rows would fetch them from other devices, but a loop within each run does not. With
    automatic axes a tracer does not say how its rows are divided, so this allows for every way.
    """
    mesh = _mesh(arrays)
    return math.gcd(n, math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes))


def on_any_mesh(function: F) -> F:
    """`function`, with the explicit axes of its arguments' mesh made automatic while it runs.

    Explicit axes want every product told where its result goes. Here only the final results are: an axis
    is sharded like the first sharded axis of the arguments that has its length.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        mesh = _mesh((args, kwargs))
        if not mesh.explicit_axes:
            return function(*args, **kwargs)
        leaves, structure = jax.tree.flatten((args, kwargs))
        places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
        sharded = {
            length: names
            for kind in reversed(_types(leaves))
            for length, names in zip(kind.shape, kind.sharding.spec, strict=True)
            if names is not None
        }

        @jax.jit  # So that it is traced once, for its shapes and for its work.
        def call(*arrays: jax.Array) -> Any:
            given = dict(zip(places, arrays, strict=True))
            args, kwargs = structure.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
            return function(*args, **kwargs)

        arrays = [leaves[i] for i in places]
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = functools.partial(jax.sharding.auto_axes, call, axes=mesh.explicit_axes)
            shapes = jax.eval_shape(automatic(out_sharding=PartitionSpec()), *arrays)
            layout = jax.tree.map(lambda x: NamedSharding(mesh, _spec(x.shape, sharded)), shapes)
            return automatic(out_sharding=layout)(*arrays)

    return cast(F, wrapped)


def _spec(shape: tuple[int, ...], sharded: dict[int, Any]) -> PartitionSpec:
    """The layout of a result. Each axis of the mesh serves once at most."""
    spec, used = [], set()
    for length in shape:
        names = set(jax.tree.leaves(sharded.get(length)))
        spec.append(None if names & used else sharded.get(length))
        used |= names
    return PartitionSpec(*spec)


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Allow broadcasting and real-times-complex, whatever the caller asks of their own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def tracing() -> bool:
    """Whether a transformation is in force, such as a caller's `jit`, `vmap` or `grad`."""
    return find_top_trace(()) is not _EAGER


def compiled(*static: str) -> Callable[[F], F]:
    """Decorator: `jax.jit` with the named arguments static."""

    def decorate(function: F) -> F:
        jit = functools.partial(jax.jit, on_any_mesh(standard_promotion()(function)), static_argnames=static)
        nested, outermost = jit(), jit(compiler_options=_QUICK)  # Only the outermost takes options.

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return (nested if tracing() else outermost)(*args, **kwargs)

        return cast(F, call)

    return decorate
