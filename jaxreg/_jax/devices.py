"""Work on sharded arrays, arranged so that devices exchange sums and never rows."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


class Spread:
    """The mesh axes, if any, that some arrays may be spread over and no `shard_map` has taken."""

    def __init__(self, tree: Any):
        shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(tree)]
        self.mesh = max((sharding.mesh for sharding in shardings), key=lambda m: len(m.axis_names))
        stated = jax.tree.leaves([tuple(sharding.spec) for sharding in shardings])
        kinds = dict(zip(self.mesh.axis_names, self.mesh.axis_types, strict=True))
        self.explicit = tuple(name for name in kinds if name in stated)
        self.axes = tuple(
            name for name, kind in kinds.items() if kind == AxisType.Auto or name in stated
        )
        self.devices = math.prod(self.mesh.shape[name] for name in self.axes)

    def share[T](self, function: Callable[[Any], T], tree: Any, axes: Any, joined: int = 0) -> T:
        """`function` of each device's equal part, with the results `joined` along that axis.

        `axes` gives the axis to cut in each leaf, or None for a leaf that every device needs whole.
        """
        leaves, structure = jax.tree.flatten(tree)
        specs = [
            PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, self.axes)
            for axis in structure.flatten_up_to(axes)  # type: ignore[attr-defined]
        ]
        return jax.shard_map(
            lambda *parts: function(jax.tree.unflatten(structure, parts)),
            mesh=self.mesh,
            in_specs=tuple(specs),
            out_specs=PartitionSpec(*[None] * joined, self.axes),
            axis_names=frozenset(self.axes),
            check_vma=False,
        )(*leaves)

    def padded(self, array: jax.Array, axis: int) -> jax.Array:
        widths = [(0, -size % self.devices * (i == axis)) for i, size in enumerate(array.shape)]
        return jnp.pad(array, widths)


def is_spread(arrays: Iterable[Any]) -> bool:
    """For arrays that are not traced, and much quicker than `Spread`."""
    return any(isinstance(a, jax.Array) and not jax.typeof(a).sharding.mesh.empty for a in arrays)


def whatever_the_sharding[T](function: Callable[..., T], *arguments: Any) -> T:
    """Leave the layout inside `function` to the compiler, also on a mesh with explicit axes."""
    spread = Spread(arguments)
    if not spread.explicit:
        return function(*arguments)
    everywhere = NamedSharding(spread.mesh, PartitionSpec())
    with jax.sharding.use_abstract_mesh(spread.mesh):
        return jax.sharding.auto_axes(function, axes=spread.explicit, out_sharding=everywhere)(
            *arguments
        )


def from_all[T](tree: T, axis_name: Any) -> T:
    """Every device's `tree`, stacked. Unlike a gather, a sum is known to be the same everywhere."""
    size, own = lax.axis_size(axis_name), lax.axis_index(axis_name)

    def stacked(leaf: jax.Array) -> jax.Array:
        is_own = lax.broadcasted_iota(own.dtype, (size, *leaf.shape), 0) == own
        placed = jnp.where(is_own, leaf[None], jnp.zeros((), leaf.dtype))
        return lax.psum(placed, axis_name).astype(leaf.dtype)

    return jax.tree.map(stacked, tree)


def fold[T](combine: Callable[[T, T], T], stacked: T) -> T:
    first, rest = (
        jax.tree.map(lambda leaf, at=at: leaf[at], stacked) for at in (0, slice(1, None))
    )
    return lax.scan(lambda done, piece: (combine(done, piece), None), first, rest)[0]
