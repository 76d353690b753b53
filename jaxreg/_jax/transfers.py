"""Between the host and the device: small results in few buffers, and large data in one copy."""

import functools
import itertools
import math
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg._jax.records import is_concrete, is_traced, joined

SMALL = 2**16  # numbers in a leaf that is still worth working on with NumPy
TINY = 64
LARGE = 2**21  # from here a copy takes fresh pages from the system, and that is most of its cost


@jax.jit
def _same[T](tree: T) -> T:
    return tree


def is_staging() -> bool:
    """Whether a `jit` or a `scan` is recording, which makes tracers even of work on constants."""
    return is_traced(_same(np.False_))


def is_small(*arrays: Any) -> bool:
    """Whether they are arrays of a few numbers each, which are free to go by way of the host."""
    for array in arrays:
        if type(array) is not np.ndarray and (not is_concrete([array]) or is_placed([array])):
            return False
        if array.size > SMALL:
            return False
    return True


def is_placed(arrays: Iterable[Any]) -> bool:
    """Whether any is committed to devices, which results must then stay on. None may be traced."""
    return any(isinstance(array, jax.Array) and array.committed for array in arrays)


def on_host_if_small(*arrays: Any) -> tuple[Any, ...]:
    """There, reshaping and arithmetic need no program."""
    return tuple(map(np.asarray, arrays)) if is_small(*arrays) else arrays


def to_device[T](tree: T, shapes_recur: bool = False) -> T:
    """In the types that they have, and concrete even inside a transformation.

    A compiled identity is four times quicker than `device_put`, but is compiled for each shape.
    """
    with jax.core.eval_context(), jax.enable_x64(True):
        return (
            _same(tree) if shapes_recur and not jax.config.jax_disable_jit else jax.device_put(tree)
        )


def staged(values: np.ndarray, dtype: np.dtype, origin: np.ndarray | None = None) -> np.ndarray:
    """A copy of `values - origin` in `dtype`, which JAX on a CPU can read in place.

    JAX's own copy of a large array takes five times as long: it has one thread and small pages.
    """
    copy = aligned(values.shape, dtype)
    step = max(1, 2 * SMALL * len(values) // max(values.size, 1))

    def fill(start: int, step: int = step) -> None:
        rows = slice(start, start + step)
        with np.errstate(over="ignore", invalid="ignore"):  # that is reported as not finite
            if origin is None:
                copy[rows] = values[rows]
            else:
                np.subtract(values[rows], origin, out=copy[rows])

    if values.size < LARGE:
        fill(0, len(values))
    else:
        threads = min(os.cpu_count() or 1, 8)
        with ThreadPoolExecutor(threads) as pool:
            shares = np.array_split(np.arange(0, len(values), step), threads)
            list(pool.map(lambda starts: list(map(fill, starts)), shares))
    return copy


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Zeros that JAX on a CPU can read in place."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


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
        dtype = np.result_type(*(leaf.dtype for leaf in leaves if leaf.dtype.kind == "f"))
        return Packed(
            joined(*(leaf.astype(dtype).ravel() for leaf in leaves)),
            _layout(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)),
        )

    def leaf(self, index: int) -> Any:
        start, stop, shape, dtype = self.layout.slots[index]
        return self.numbers[start:stop].reshape(shape).astype(dtype)

    def unpacked(self) -> Any:
        return jax.tree.map(self.leaf, self.layout.indices)
