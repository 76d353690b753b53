"""Results in batches, and the compiled functions that take them.

Every leaf of a batch starts with the batch's axes. Those of `fit(X, Y)` that belong to the design
are stored once, under an axis of length 1.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._inputs.data import Labels
from jaxreg._inputs.names import positions
from jaxreg._jax.records import is_traced, roles, unchecked
from jaxreg._model.padding import Trimmed, Untrimmed


class Named(Trimmed):
    """A result that carries the names of its data's columns, as static fields."""

    _names: tuple[str, ...] | None
    _responses: tuple[str, ...] | None

    @property
    def _labels(self) -> Labels:
        """The responses' names hold only while the batch is as `fit` made it."""
        is_whole = self._responses is not None and self._batch == (len(self._responses),)
        return Labels(self._names, self._responses if is_whole else None)

    @property
    def _batch(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _labelled(self, labels: Labels) -> Self:
        return self._with_labels(_names=labels.predictors, _responses=labels.responses)

    def _with_labels(self, **changes: Any) -> Self:
        """Unlike `replace`, it still stands for any padded record."""
        return unchecked(type(self), **vars(self) | changes)


def compiled[T](function: Callable[..., T], static: tuple[int, ...] = ()) -> Callable[..., T]:
    """`jax.jit`, with the names taken off the arguments so that they cost no compilation."""

    @functools.partial(jax.jit, static_argnums=static)
    @functools.wraps(function)
    def jitted(*arguments: Any) -> T:
        return function(*(a.record() if isinstance(a, Untrimmed) else a for a in arguments))

    def bare(result: Named) -> Any:
        return result._untrimmed(result._padded) if result._padded else result._labelled(Labels())

    @functools.wraps(function)
    def unnamed(*arguments: Any) -> T:
        return jitted(*(bare(a) if isinstance(a, Named) else a for a in arguments))

    return unnamed


def each_member[T](function: Callable[..., T], shape: tuple[int, ...], *results: Any) -> T:
    """`function` of each member of `results`. What is stored once is worked on once."""
    if not shape:
        return function(*results)
    if not {len(leaf) for leaf in jax.tree.leaves(results)} <= {1, shape[0]}:
        raise ValueError(
            "This batch was joined or cut leaf by leaf, but fit(X, Y) stores its design once. Pick "
            "members with posts[i], or make each batch with jax.vmap(jaxreg.fit, (None, 1))(X, Y)."
        )
    axes = jax.tree.map(lambda leaf: 0 if len(leaf) == shape[0] else None, results)
    own = jax.tree.map(lambda leaf: leaf if len(leaf) == shape[0] else leaf[0], results)
    return jax.vmap(lambda *one: each_member(function, shape[1:], *one), axes)(*own)


def batched[T](function: Callable[..., T], static: tuple[int, ...] = ()) -> Callable[..., T]:
    """Compile a function of one result and some shared arguments, for a batch of any shape."""

    @functools.wraps(function)
    def over_batch(result: Any, *shared: Any) -> T:
        return each_member(lambda one: function(one, *shared), result._batch, result)

    return compiled(over_batch, static)


def stored_once[T](result: T, *like: Any) -> T:
    """With one copy of the `shared` fields, along each batch axis where all of `like` have one."""
    shapes = [moments._sums.weight.high.shape for moments in like]
    at = tuple(map(slice, np.broadcast_shapes(*shapes) if like else (1,)))
    return jax.tree.map(lambda leaf, once: leaf[at] if once else leaf, result, roles(result))


def member(result: Any, index: Any) -> Any:
    """`result[index]`, along the axes of the batch."""
    batch, labels = result._batch, result._labels
    if not batch:
        raise TypeError("This is one fit, not a batch. For a coefficient, index its .coef.")
    if isinstance(index, str):
        (index,) = positions((index,), labels.responses or (), "The batch")
    elif isinstance(index, list) and index and isinstance(index[0], str):
        index = positions(tuple(index), labels.responses or (), "The batch")
    if is_traced(index):
        if isinstance(index, tuple) or not jnp.issubdtype(index.dtype, jnp.integer):
            raise TypeError("A traced index must be whole numbers, along the batch's first axis.")
        places = [index]
    else:
        index = tuple(map(_on_host, index)) if isinstance(index, tuple) else _on_host(index)
        places = [axis[index] for axis in np.broadcast_arrays(*np.indices(batch, sparse=True))]
    chosen = _take(result, places)
    if labels.responses and not is_traced(index) and np.ndim(places[0]) == 1:
        return chosen._labelled(
            labels._replace(responses=tuple(labels.responses[i] for i in places[0]))
        )
    return chosen._labelled(labels._replace(responses=None))


def _on_host(index: Any) -> Any:
    return np.asarray(index) if hasattr(index, "__array__") else index


@compiled
def _take(result: Any, places: list[Any]) -> Any:
    """A traced index that is out of range gives NaN and a failed status."""
    rank, is_shared = len(places), result._batch[: len(places)] != (1,) * len(places)

    def take(leaf: Any) -> Any:
        if is_shared and leaf.shape[:rank] == (1,) * rank:
            return leaf.reshape((1,) * places[0].ndim + leaf.shape[rank:])
        at = tuple(
            place * int(size == whole)
            for place, size, whole in zip(places, leaf.shape, result._batch, strict=False)
        )
        fill = (
            np.nan
            if jnp.issubdtype(leaf.dtype, jnp.floating)
            else leaf.dtype.type(leaf.dtype != bool).item()
        )
        return leaf.at[at].get(mode="fill", fill_value=fill)

    return jax.tree.map(take, result)


def nan_unless[T](condition: Any, tree: T) -> T:
    return jax.tree.map(lambda leaf: jnp.where(condition, leaf, jnp.nan), tree)
