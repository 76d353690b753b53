"""The loop that does long work a chunk at a time.

On a CPU, temporaries that outgrow the cache are slow, and those past about 32 MB are slower still,
because the allocator then takes fresh pages from the system on every call.
"""

import math
import operator
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._jax.derivatives import with_derivative_of
from jaxreg._jax.devices import Spread
from jaxreg._jax.records import depending_on

# Each chunk repeats the work on shared arguments, so its own are at least this much larger.
_OWN_OVER_SHARED = 8


class Chunk(NamedTuple):
    """`size` entries from `start`. All have one size, so the last may `repeat` some entries."""

    start: Any
    size: int
    repeats: Array | None = None

    def of(self, array: Array, axis: int = 0) -> Array:
        """Its part of `array`. An axis of length 1 is shared by all the entries."""
        if array.shape[axis] in (1, self.size):
            return array
        return lax.dynamic_slice_in_dim(array, self.start, self.size, axis)


def map_chunks[T](
    function: Callable[[Chunk], T],
    count: int,
    size: int,
    axis: int = 0,
    add: Callable[[T, T], T] | None = None,
    over: T | None = None,
    multiple: int = 1,
) -> T:
    """`function` of chunks that cover `count` entries, joined along `axis` or else `add`ed up.

    A chunk has at most `size` entries, in whole `multiple`s. Joined results can be written `over`
    earlier ones. Reverse-mode derivatives take quadratic time: see `with_derivative_of`.
    """
    if count <= max(size, 1):
        return function(Chunk(np.int32(0), count))
    size = -(-count // (-(-count // max(size, 1)) * multiple)) * multiple  # as even as may be
    steps = -(-count // size)

    @jax.jit  # so that it is traced once, for its type and for the loop
    def chunk(step: Array) -> T:
        start = lax.min(step * size, np.int32(count - size))
        return function(Chunk(start, size, step * size - start if count % size else None))

    def blank(part: Any) -> Array:
        shape = list(part.shape)
        if add is None and shape[axis] == size:
            shape[axis] = count
        return jnp.zeros_like(part, shape=tuple(shape))

    def next_chunk(step: Array, done: T) -> T:
        def place(whole: Array, part: Array) -> Array:
            # A start past the end is clamped, as in `chunk`.
            return lax.dynamic_update_slice_in_dim(whole, part, step * size, axis % part.ndim)

        return add(done, chunk(step)) if add else jax.tree.map(place, done, chunk(step))

    start = over or jax.tree.map(blank, chunk.eval_shape(np.int32(0)))
    return lax.scan(lambda done, i: (next_chunk(i, done), None), start, lax.iota(jnp.int32, steps))[
        0
    ]


def in_chunks_on_a_cpu[T](function: Callable[..., T], size: int, shared: Any, *arrays: Any) -> T:
    """`function(shared, *arrays)`, which treats each entry of their first axis by itself."""
    count = len(arrays[0])
    if count <= size or Spread((shared, arrays)).devices > 1:
        return function(shared, *arrays)

    def in_chunks(shared: Any, *arrays: Any) -> T:
        return map_chunks(lambda own: function(shared, *jax.tree.map(own.of, arrays)), count, size)

    def by_platform(*arguments: Any) -> T:
        return lax.platform_dependent(*arguments, cpu=in_chunks, default=function)

    return with_derivative_of(function, by_platform)(shared, *arrays)


def in_chunks_under_vmap[T](function: Callable[..., T], values: int) -> Callable[..., T]:
    """The same function, but under `vmap` a CPU takes about so many `values` at a time."""
    chunked = jax.custom_batching.custom_vmap(function)

    @chunked.def_vmap
    def rule(size: int, mapped: list[Any], *arguments: Any) -> tuple[T, Any]:
        (leaves, structure), flags = jax.tree.flatten(arguments), jax.tree.leaves(mapped)

        def of_member(shared: list[Any], own: tuple[Any, ...]) -> T:
            parts = {False: iter(shared), True: iter(own)}
            return function(*jax.tree.unflatten(structure, [next(parts[flag]) for flag in flags]))

        def of_members(shared: list[Any], *own: Any) -> T:
            return jax.vmap(of_member, (None, 0))(shared, own)

        shared = list(compress(leaves, map(operator.not_, flags)))
        own = list(compress(leaves, flags))
        each = sum(math.prod(leaf.shape[1:]) for leaf in own)
        members = max(values, _OWN_OVER_SHARED * sum(leaf.size for leaf in shared)) // max(each, 1)
        found = in_chunks_on_a_cpu(of_members, max(members, 1), shared, *own)
        return found, jax.tree.map(lambda _: True, found)

    def whole(*arguments: Any) -> T:
        """With every result batched where any argument is, as that rule has them."""
        flag = depending_on(arguments)
        return jax.tree.map(lambda leaf: lax.select(flag, leaf, leaf), function(*arguments))

    return with_derivative_of(whole, chunked)
