"""Running on several devices: under the compiler's division of the work, or inside `shard_map`."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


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


def _of_arrays(function: Callable[..., T], args: tuple, kwargs: dict) -> tuple[Callable[..., T], list[Any]]:
    """A call as a function of the arrays in its arguments, and those arrays."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]

    def call(*arrays: jax.Array) -> T:
        given = dict(zip(places, arrays, strict=True))
        args, kwargs = structure.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
        return function(*args, **kwargs)

    return call, [leaves[i] for i in places]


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
        call, arrays = _of_arrays(function, args, kwargs)
        call = jax.jit(call)  # So that it is traced once, for its shapes and for its work.
        sharded = {
            length: names
            for kind in reversed(_types(arrays))
            for length, names in zip(kind.shape, kind.sharding.spec, strict=True)
            if names is not None
        }
        with jax.sharding.use_abstract_mesh(mesh):
            automatic = functools.partial(jax.sharding.auto_axes, call, axes=mesh.explicit_axes)
            shapes = jax.eval_shape(automatic(out_sharding=PartitionSpec()), *arrays)
            layout = jax.tree.map(lambda x: NamedSharding(mesh, _spec(x.shape, sharded)), shapes)
            return automatic(out_sharding=layout)(*arrays)

    return cast(F, wrapped)


def off_mesh() -> contextlib.AbstractContextManager:
    """A block in which to trace what `on_any_mesh` will run. A trace keeps the explicit axes that it saw."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes or mesh.empty:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def _spec(shape: tuple[int, ...], sharded: dict[int, Any]) -> PartitionSpec:
    """The layout of a result. Each axis of the mesh serves once at most."""
    spec, used = [], set()
    for length in shape:
        names = set(jax.tree.leaves(sharded.get(length)))
        spec.append(None if names & used else sharded.get(length))
        used |= names
    return PartitionSpec(*spec)


def varying(tree: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which any of these arrays differs from device to device."""
    return frozenset().union(*(kind.manual_axis_type.varying for kind in _types(tree)))


def vary(tree: T, axes: frozenset[Any]) -> T:
    """`tree`, with a copy of its own on each device along `axes`. Their gradients are summed."""
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying(x)), to="varying"), tree)


def retyped(tree: T, axes: frozenset[Any] = frozenset()) -> T:
    """`tree`, declared to vary along just these axes. Nothing travels, in reverse mode either."""

    mesh = jax.sharding.get_abstract_mesh()

    def one(x: Any) -> Any:
        return (
            _retyped_p.bind(x, axes=axes, mesh=mesh) if isinstance(x, jax.Array) and varying(x) != axes else x
        )

    return jax.tree.map(one, tree)


def _retyped_type(x: Any, *, axes: frozenset[Any], mesh: AbstractMesh) -> Any:
    kind = x.manual_axis_type.update(varying=axes)
    return x.update(manual_axis_type=kind, sharding=x.sharding.update(mesh=mesh))


_retyped_p = Primitive("retyped")
_retyped_p.def_impl(lambda x, **_: x)
_retyped_p.def_abstract_eval(_retyped_type)
mlir.register_lowering(_retyped_p, lambda _, x, **__: [x], cacheable=False)
ad.deflinear2(_retyped_p, lambda ct, x, **_: [retyped(ct, x.aval.manual_axis_type.varying)])
batching.defvectorized(_retyped_p)


def on_each_device(function: F) -> F:
    """`function`, which inside `shard_map` sees plain arrays. Its results vary as any of its arguments do.

    `shard_map` wants each loop's start and each branch to vary as the data do. No solver talks to another
    device, so that is settled here once. Reverse mode recomputes, since it would take an array that it kept
    from inside to be the same on every device.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not (axes := varying((args, kwargs))):
            return function(*args, **kwargs)
        call, arrays = _of_arrays(function, args, kwargs)
        local = jax.checkpoint(lambda arrays: retyped(call(*retyped(arrays)), axes), prevent_cse=False)
        return local(vary(arrays, axes))

    return cast(F, wrapped)
