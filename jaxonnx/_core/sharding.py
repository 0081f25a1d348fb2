"""Running where sharding is part of a value's type: under a mesh with Explicit axes, and in `shard_map`."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


def varying_like(tree: Tree, *others: Any) -> Tree:
    """`tree`, with each array marked as differing between devices wherever one in it or in `others` does.

    Inside `shard_map`, a loop's carry must start with the marks that it will end with, and all branches
    of a `cond` must give the same. A marked array's cotangent is summed over the devices, so mark what
    a branch reads before the `cond`: a sum inside it would wait for devices that took the other branch.
    Outside `shard_map` this does nothing.
    """
    everywhere = frozenset().union(*map(_varying_axes, jax.tree.leaves((tree, others))))

    def marked(leaf: Any) -> Any:
        missing = everywhere - _varying_axes(leaf)
        return lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

    return jax.tree.map(marked, tree) if everywhere else tree


def _varying_axes(leaf: Any) -> frozenset[Any]:
    is_typed = isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct)
    return jax.typeof(leaf).manual_axis_type.varying if is_typed else frozenset()


def with_automatic_axes(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` while tracing, leaving the sharding inside it to the compiler.

    Explicit axes need a sharding for each result. It takes that of the first sharded argument on
    the leading axes where their sizes agree, so a split batch stays split.
    """
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(args)]
    explicit = [t for t in types if t.sharding.mesh.explicit_axes]
    mesh = explicit[0].sharding.mesh if explicit else jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes:
        return function(*args)
    leader = next((t for t in explicit if any(t.sharding.spec)), None)

    def sharding_of(result: Any) -> NamedSharding:
        axes = []
        for size, leading_size, axis in (
            zip(result.shape, leader.shape, leader.sharding.spec) if leader else ()
        ):
            if size != leading_size:
                break
            axes.append(axis)
        return NamedSharding(mesh, PartitionSpec(*axes))

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        results = jax.eval_shape(function, *jax.tree.map(_without_sharding, args))
    with jax.sharding.use_abstract_mesh(mesh):
        shardings = jax.tree.map(sharding_of, results)
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)(*args)


def _without_sharding(leaf: Any) -> jax.ShapeDtypeStruct:
    type_ = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(type_.shape, type_.dtype, weak_type=type_.weak_type)
