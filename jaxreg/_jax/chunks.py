"""Long maps, done a chunk at a time.

Temporaries that outgrow the cache are slow, and those past about 32 MB are slower still, because
the allocator then takes fresh pages from the system on every call.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from itertools import compress
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxreg._jax.devices import Spread

if TYPE_CHECKING:
    from jaxtyping import Array

T = TypeVar("T")


def chunk_values() -> int:
    """How many numbers one step of a loop should hold: a CPU's cache, or enough to fill a GPU."""
    return 3 * 2**18 if jax.default_backend() == "cpu" else 2**26


def map_chunks(
    function: Callable[[Any, Any], T], shared: Any, mapped: Any, size: int, axis: int = 0
) -> T:
    """`function(shared, mapped)`, which gives a row for each entry of `mapped` along `axis`."""
    count = jax.tree.leaves(mapped)[0].shape[axis]
    if count <= size or Spread((shared, mapped)).devices > 1:
        return function(shared, mapped)
    looped = functools.partial(_loop, function, size=size, axis=axis)
    # Differentiating the loop in reverse would take quadratic time.
    return with_derivative_of(function, looped)(shared, mapped)


def map_rows(function: Callable[..., T], shared: Any, X: Array, *beside: Any) -> T:
    """`function(shared, X, *beside)`, which treats each row by itself."""
    size = max(1, chunk_values() // (3 * X.shape[1] + 1))
    return map_chunks(lambda shared, rows: function(shared, *rows), shared, (X, *beside), size)


def map_responses(function: Callable[[Any, Array], T], shared: Any, Y: Array) -> T:
    """`function(shared, Y)`, which gives a row for each entry along the last axis of `Y`."""
    size = max(chunk_values() // (math.prod(Y.shape[:-1]) + 32), 256)
    return map_chunks(function, shared, Y, size, axis=Y.ndim - 1)


def chunked_under_vmap(function: Callable[..., T], held: int) -> Callable[..., T]:
    """`function`, whose temporaries hold `held` numbers, such that `vmap` bounds their total."""
    traced_once = jax.jit(function)
    return with_derivative_of(traced_once, _chunking(traced_once, held))


def _chunking(function: Callable[..., T], held: int) -> Callable[..., T]:
    chunking = jax.custom_batching.custom_vmap(function)

    @chunking.def_vmap
    def one_more_axis(count: int, is_mapped: list[Any], *arguments: Any) -> tuple[T, Any]:
        flags, varies = jax.tree.leaves(is_mapped), None

        def member(shared: Any, own: list[Array]) -> T:
            return function(*_replaced(shared, flags, own))

        def batch(*arguments: Any) -> T:
            nonlocal varies
            mapped = list(compress(jax.tree.leaves(arguments), flags))
            shared = _replaced(arguments, flags, [np.False_] * len(mapped))
            whole, varies = _map_what_varies(member, shared, mapped)
            # A chunk's arguments are copied, which pays only if they are not much larger.
            copied = sum(leaf.size for leaf in mapped) // max(count, 1)
            if count * held < 5 * chunk_values() or copied > 16 * held:
                return whole
            size = max(1, 3 * chunk_values() // (held + copied))
            chunked = map_chunks(jax.vmap(member, (None, 0)), shared, mapped, size)
            return jax.tree.map(lambda own, a, b: a if own else b, varies, chunked, whole)

        results = _chunking(batch, held * count)(*arguments)
        return results, varies

    return chunking


def _map_what_varies(function: Callable[[Any, Any], T], shared: Any, mapped: Any) -> tuple[T, Any]:
    """Like `vmap`, but results that are the same for all get no axis. Also which ones have it.

    JAX needs this to match the derivative's, and a `df` that is shared makes tails quicker.
    """
    seen = []
    watch = jax.custom_batching.custom_vmap(lambda results: results)

    @watch.def_vmap
    def note(count: int, flags: list[Any], results: T) -> tuple[T, Any]:
        seen.append((results, flags[0]))
        return results, flags[0]

    results = jax.vmap(lambda *both: watch(function(*both)), (None, 0))(shared, mapped)
    return seen[0] if seen else (results, jax.tree.map(lambda _: True, results))


def _loop(function: Callable[[Any, Any], T], shared: Any, mapped: Any, size: int, axis: int) -> T:
    count = jax.tree.leaves(mapped)[0].shape[axis]
    steps = -(-count // size)
    size = -(-count // steps)
    starts = np.minimum(np.arange(steps) * size, count - size).astype(np.int32)

    @jax.jit
    def chunk(shared: Any, mapped: Any, start: Array) -> T:
        return function(shared, jax.tree.map(lambda a: _part(a, start, size, axis), mapped))

    def step(results: T, start: Array) -> tuple[T, None]:
        def place(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, start, 0)

        return jax.tree.map(place, results, chunk(shared, mapped, start)), None

    # Only the type of this first chunk is used. Inside `shard_map` that says where it varies.
    empty = jax.tree.map(
        lambda a: jnp.zeros_like(a, shape=(count, *a.shape[1:])), chunk(shared, mapped, starts[0])
    )
    return lax.scan(step, empty, starts)[0]


def _part(array: Array, start: Array, size: int, axis: int) -> Array:
    part = lax.dynamic_slice_in_dim(array, start, size, axis)
    return lax.optimization_barrier(part) if axis else part  # scattered in memory, so read it once


def with_derivative_of(plain: Callable[..., T], quick: Callable[..., T]) -> Callable[..., T]:
    """`quick`, differentiated as `plain`. Each result must depend on the same arguments in both."""
    wrapped = jax.custom_jvp(lambda *arguments: quick(*arguments))

    def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[T, T]:
        moves = [type(step) is not SymbolicZero for step in jax.tree.leaves(tangents)]
        moving, steps = (list(compress(jax.tree.leaves(t), moves)) for t in (primals, tangents))
        return jax.jvp(lambda own: plain(*_replaced(primals, moves, own)), (moving,), (steps,))

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def _replaced(tree: T, flags: list[bool], new: list[Any]) -> T:
    """With the flagged leaves taken from `new`, in order."""
    (leaves, structure), rest = jax.tree.flatten(tree), iter(new)
    pairs = zip(flags, leaves, strict=True)
    return jax.tree.unflatten(structure, [next(rest) if flag else leaf for flag, leaf in pairs])
