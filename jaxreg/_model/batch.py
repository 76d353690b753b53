"""Functions of one result that also take a batch of results."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def each_member(function: Callable[..., T], shape: tuple[int, ...], *results: Any) -> T:
    """`function` of each member of `results`, whose leaves all have the leading axes `shape`."""
    for _ in shape:
        function = jax.vmap(function)
    return function(*results)


def batched(function: Callable[..., T], static: tuple[int, ...] = ()) -> Callable[..., T]:
    """Compile a function of one result and some shared arguments, for a batch of any shape."""

    @functools.wraps(function)
    def over_batch(result: Any, *shared: Any) -> T:
        return each_member(lambda one: function(one, *shared), result.status.shape, result)

    return jax.jit(over_batch, static_argnums=static)


def nan_unless(condition: Any, tree: T) -> T:
    return jax.tree.map(lambda leaf: jnp.where(condition, leaf, jnp.nan), tree)
