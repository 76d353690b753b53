"""Small results between the host and the device, at less cost than a buffer for each leaf."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._jax.devices import is_spread
from jaxreg._jax.records import is_concrete

T = TypeVar("T")

SMALL = 2**16  # numbers in a leaf that is still worth working on with NumPy
TINY = 64

_identity = jax.jit(lambda tree: tree)


def is_small(*arrays: Any) -> bool:
    """Whether they are arrays of a few numbers each, which the host can read."""
    return is_concrete(arrays) and all(a.size <= SMALL for a in arrays) and not is_spread(arrays)


def on_host_if_small(*arrays: Any) -> tuple[Any, ...]:
    """There, reshaping and arithmetic need no program."""
    return tuple(map(np.asarray, arrays)) if is_small(*arrays) else arrays


def to_device(tree: T) -> T:
    """In the types that they have, and concrete even inside a transformation.

    A compiled identity is five times quicker than `device_put`, but is compiled for each shape.
    """
    is_tiny = all(leaf.size <= TINY for leaf in jax.tree.leaves(tree))
    with jax.core.eval_context(), jax.enable_x64(True):
        return _identity(tree) if is_tiny else jax.device_put(tree)


class Slot(NamedTuple):
    start: int
    stop: int
    shape: tuple[int, ...]
    dtype: np.dtype


@jax.tree_util.register_static
class Layout:
    """Where each leaf of a tree lies in one array. Equal layouts are one object."""

    def __init__(self, structure: Any, types: tuple[tuple[tuple[int, ...], np.dtype], ...]):
        stops = itertools.accumulate(math.prod(shape) for shape, _ in types)
        self.structure = structure
        self.slots = [
            Slot(stop - math.prod(shape), stop, shape, dtype)
            for stop, (shape, dtype) in zip(stops, types, strict=True)
        ]
        self.indices = jax.tree.unflatten(structure, range(len(types)))


_layout = functools.cache(Layout)


class Packed(NamedTuple):
    """A tree in one array. Its leaves are of one floating type, or are flags and small codes."""

    numbers: Any
    layout: Layout

    @staticmethod
    def of(tree: Any) -> Packed:
        leaves, structure = jax.tree.flatten(tree)
        dtype = max((leaf.dtype for leaf in leaves), key=lambda dtype: dtype.itemsize)
        return Packed(
            jnp.concatenate([leaf.astype(dtype).ravel() for leaf in leaves]),
            _layout(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)),
        )

    def leaf(self, index: int) -> Any:
        start, stop, shape, dtype = self.layout.slots[index]
        return self.numbers[start:stop].reshape(shape).astype(dtype)

    def unpacked(self) -> Any:
        return jax.tree.map(self.leaf, self.layout.indices)
