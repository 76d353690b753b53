"""One regression's solver, which sees through `vmap` and sharding to the whole batch.

Left to itself, `vmap` would make every member pay for every method in `methods`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxreg._jax.chunks import map_responses
from jaxreg._jax.devices import Spread, fold
from jaxreg._jax.records import unchecked
from jaxreg._least_squares.factor import exact_factor
from jaxreg._least_squares.jobs import Jobs
from jaxreg._least_squares.methods import Solution, solve_batch
from jaxreg._least_squares.rows import Rows
from jaxreg._least_squares.sums import Sums, combine

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Shaped


def solve(
    X: Float[Array, "n p"],
    y: Float[Array, " n"],
    weights: Shaped[Array, " n"] | None,
    intercept: bool,
) -> Solution:
    """Not differentiable: see `tangents`. A singular or non-finite problem gives junk."""
    batch = jax.tree.map(lambda leaf: leaf[None], Rows(X, y[:, None], weights))
    return jax.tree.map(lambda leaf: leaf[0, 0], _batch_solver(intercept)(batch))


@functools.cache
def _batch_solver(intercept: bool) -> Callable[[Rows], Solution]:
    @jax.custom_batching.custom_vmap
    def solver(batch: Rows) -> Solution:
        return _solve_on_devices(batch, intercept)

    @solver.def_vmap
    def fold_axis(size: int, mapped: list[Rows], batch: Rows) -> tuple[Solution, Solution]:
        """Fold the new axis into the responses if the designs are shared, else into the designs."""
        (is_mapped,) = mapped
        pairs = zip(jax.tree.leaves(batch), jax.tree.leaves(is_mapped), strict=True)
        designs = max(leaf.shape[int(flag)] for leaf, flag in pairs)
        if not size:
            one = jax.tree.map(lambda a, flag: jnp.zeros(a.shape[flag:], a.dtype), batch, is_mapped)
            solved = jax.tree.map(lambda a: a[None][:0], solver(one))
        elif is_mapped.X or is_mapped.weights:

            def fold(leaf: Array, flag: bool) -> Array:
                if not flag and len(leaf) == 1:
                    return leaf
                rest = leaf.shape[1 + flag :]
                return jnp.broadcast_to(leaf, (size, designs, *rest)).reshape(size * designs, *rest)

            solved = solver(jax.tree.map(fold, batch, is_mapped))
            solved = jax.tree.map(lambda a: a.reshape(size, designs, *a.shape[1:]), solved)
        else:
            _, holders, n, m = batch.Y.shape
            # In this form XLA cancels it against the transposition that `vmap` made.
            Y = batch.Y.reshape(size, -1).T.reshape(holders, n, m * size)
            solved = solver(Rows(batch.X, Y, batch.weights))
            solved = jax.tree.map(
                lambda a: jnp.moveaxis(a.reshape(designs, m, size, *a.shape[2:]), 2, 0), solved
            )
        return solved, jax.tree.map(lambda _: True, solved)

    return solver


def _solve_on_devices(batch: Rows, intercept: bool) -> Solution:
    """Devices share out the designs if there are enough, else the responses or the rows."""
    spread, jobs = Spread(batch), Jobs(batch)

    def solve_part(part: Rows) -> Solution:
        return _solve_in_chunks(part, intercept)

    if spread.devices == 1:
        return solve_part(batch)

    if jobs.count >= spread.devices:
        axes = jax.tree.map(lambda leaf: 0 if len(leaf) > 1 else None, batch)
        batch = jax.tree.map(lambda leaf: spread.padded(leaf, 0) if len(leaf) > 1 else leaf, batch)
        return jax.tree.map(lambda leaf: leaf[: jobs.count], spread.share(solve_part, batch, axes))
    if jobs.m > jobs.n:
        axes = unchecked(Rows, X=None, Y=2, weights=None)
        batch = Rows(batch.X, spread.padded(batch.Y, 2), batch.weights)
        solved = spread.share(lambda part: _swap_leading(solve_part(part)), batch, axes)
        return jax.tree.map(lambda leaf: leaf[: jobs.m].swapaxes(0, 1), solved)

    def sums_of(part: Rows) -> tuple[Sums, Array]:
        solved = solve_part(part)
        return jax.tree.map(lambda leaf: leaf[None], (solved.sums, solved.in_double_words))

    def joined(parts: Sums, in_double_words: Array) -> Solution:
        sums = fold(combine, parts)
        return Solution(sums, exact_factor(sums, intercept).of_response(0), in_double_words.all())

    if extra := -jobs.n % spread.devices:
        weights = jnp.ones((1, jobs.n), bool) if batch.weights is None else batch.weights
        batch = Rows(
            spread.padded(batch.X, 1),
            spread.padded(batch.Y, 1),
            jnp.pad(weights, ((0, 0), (0, extra))),
        )
    parts = spread.share(sums_of, batch, jax.tree.map(lambda _: 1, batch))
    return jax.vmap(jax.vmap(joined, 1), 1)(*parts)


def _solve_in_chunks(batch: Rows, intercept: bool) -> Solution:
    """For responses that `vmap` or a derivative hands over all at once."""

    def of_responses(rows: Rows, Y: Array) -> Solution:
        return _swap_leading(solve_batch(dataclasses.replace(rows, Y=Y), intercept))

    return _swap_leading(map_responses(of_responses, batch, batch.Y))


def _swap_leading(solved: Solution) -> Solution:
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), solved)
