"""How `vmap` and sharding reach the solver as one batch of designs and responses.

Left to itself, `vmap` would make every member pay for every method. Here each new axis is folded
into the designs, or into the responses if it leaves the designs alone.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._jax.deferred import deferred
from jaxreg._jax.devices import Spread, fold
from jaxreg._jax.records import replace, roles
from jaxreg._least_squares.problem import Problem, Solution
from jaxreg._least_squares.schedule import batch_shape, solve_batch
from jaxreg._least_squares.sums import combine


def solve_one(problem: Problem) -> Solution:
    batch = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None, None], problem)
    return jax.tree.map(lambda leaf: leaf[0, 0], _solve(batch))


@jax.custom_batching.custom_vmap
def _solve(batch: Problem) -> Solution:
    spread = Spread(batch)
    return _on_one_device(batch) if spread.devices == 1 else _on_devices(batch, spread)


@_solve.def_vmap
def _fold_axis(size: int, mapped: list[Problem], batch: Problem) -> tuple[Solution, Solution]:
    (is_mapped,) = mapped
    of_design = jax.tree.leaves(jax.tree.map(lambda a, b: a and b, is_mapped, roles(batch)))
    axis = 0 if any(of_design) else 1
    pairs = zip(jax.tree.leaves(batch), jax.tree.leaves(is_mapped), strict=True)
    before = max(leaf.shape[flag + axis] for leaf, flag in pairs)

    def folded(leaf: Array, flag: bool) -> Array:
        if not flag and leaf.shape[axis] == 1:
            return leaf
        shape = list(leaf.shape[flag:])
        shape[axis] = before
        leaf = (
            jnp.broadcast_to(leaf, (size, *shape)) if size else jnp.zeros((1, *shape), leaf.dtype)
        )
        shape[axis] *= len(leaf)
        return jnp.moveaxis(leaf, 0, axis).reshape(shape)

    def unfolded(leaf: Array, flag: bool) -> Array:
        shape = (*leaf.shape[:axis], max(size, 1), before, *leaf.shape[axis + 1 :])
        return jnp.moveaxis(leaf.reshape(shape), axis, 0)[:size] if flag else leaf

    solved = _solve(jax.tree.map(folded, batch, is_mapped))
    varies = jax.tree.map(lambda is_shared: not (is_shared and axis), roles(solved))
    return jax.tree.map(unfolded, solved, varies), varies


def _on_one_device(batch: Problem) -> Solution:
    designs, responses = batch_shape(batch)

    def in_batch(leaf: Any, is_shared: bool) -> Any:
        shape = (designs, 1 if is_shared else responses, *leaf.shape)
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    layout = Solution.layout(batch)
    return deferred(solve_batch, batch, jax.tree.map(in_batch, layout, roles(layout)))


def _on_devices(batch: Problem, spread: Spread) -> Solution:
    """Devices share out the designs if there are enough, else the responses or the rows."""
    designs, responses = batch_shape(batch)
    rows = batch.rows
    n = rows.y.shape[2] if rows else 0
    if designs >= spread.devices or responses > max(n, spread.devices):
        axis, count = (0, designs) if designs >= spread.devices else (1, responses)
        axes = jax.tree.map(lambda leaf: axis if leaf.shape[axis] > 1 else None, batch)
        batch = jax.tree.map(lambda a: spread.padded(a, axis) if a.shape[axis] > 1 else a, batch)
        solved = spread.share(_on_one_device, batch, axes, axis)
        return jax.tree.map(
            lambda leaf, is_shared: jax.lax.slice_in_dim(
                leaf, 0, 1 if is_shared and axis else count, axis=axis
            ),
            solved,
            roles(solved),
        )
    if rows is None:
        return _on_one_device(batch)

    weights = rows.weights
    if weights is None and n % spread.devices:
        weights = jnp.ones((1, 1, n), bool)
    X, y, weights = jax.tree.map(lambda leaf: spread.padded(leaf, 2), (rows.X, rows.y, weights))
    parts = replace(batch, rows=replace(rows, X=X, y=y, weights=weights), independent=False)
    axes = jax.tree.map(lambda _: None, parts)
    axes = replace(axes, rows=replace(axes.rows, X=2, y=2, weights=None if weights is None else 2))
    pieces = spread.share(
        lambda part: jax.tree.map(lambda a: a[None], _on_one_device(part).sums), parts, axes
    )
    of_responses = jax.tree.map(lambda is_shared: None if is_shared else 1, roles(pieces))
    pieces = jax.tree.map(
        lambda leaf, is_shared: leaf[:, :, 0] if is_shared else leaf, pieces, roles(pieces)
    )
    out = jax.tree.map(lambda is_shared: None if is_shared else 0, roles(pieces))
    sums = jax.vmap(jax.vmap(lambda own: fold(combine, own), (of_responses,), out), 1)(pieces)
    sums = jax.tree.map(
        lambda leaf, is_shared: leaf[:, None] if is_shared else leaf, sums, roles(sums)
    )
    return _on_one_device(replace(batch, rows=None, sums=sums))
