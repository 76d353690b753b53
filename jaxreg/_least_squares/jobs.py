"""Loops over the designs of a batch: all of them, or the few that need more work."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg._arithmetic.reductions import largest
from jaxreg._jax.chunks import chunk_values
from jaxreg._least_squares.rows import Rows, take

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int

T = TypeVar("T")


class Jobs:
    """A job is one design with all its responses.

    Each array of `batch` has a leading axis over the jobs, of length 1 if they share it.
    """

    def __init__(self, batch: Rows):
        self.batch = batch
        self.count = max(len(leaf) for leaf in jax.tree.leaves(batch))
        _, self.n, self.p = batch.X.shape
        self.m = batch.Y.shape[2]
        self.products = self.count * self.n * (self.p + 1) * (self.p + self.m)

    def map(self, work: Callable[..., T], *given: Array, cost: int) -> T:
        """`work` on every job. It holds `cost` numbers for each one that it reads."""
        steps, size = self._chunks(cost)
        if steps == 1:
            return jax.vmap(work)(self.rows(), *given)
        index = lax.iota(jnp.int32, steps * size).reshape(steps, size)
        done = lax.map(
            lambda index: jax.vmap(work)(self.rows(index), *(take(a, index) for a in given)), index
        )
        return jax.tree.map(lambda a: a.reshape(steps * size, *a.shape[2:])[: self.count], done)

    def redo(
        self,
        work: Callable[..., T],
        needed: Bool[Array, " jobs"],
        results: T,
        given: Any,
        cost: int,
    ) -> T:
        """Replace the `needed` results by `work(rows, result, given)`. The others cost nothing."""
        _, size = self._chunks(cost)

        def redo_only_job() -> T:
            return jax.vmap(work)(self.rows(), results, given)

        def redo_gathered() -> T:
            every = lax.iota(jnp.int32, self.count)
            order = lax.sort(jnp.where(needed, every, self.count), is_stable=False)

            def following(start: Array, size: int) -> Array:
                return order.at[start + every[:size]].get(mode="fill", fill_value=self.count)

            def chunk(state: tuple[Array, T]) -> tuple[Array, T]:
                start, results = state
                index = following(start, size)
                inputs = jax.tree.map(lambda leaf: take(leaf, index), (results, given))
                done = jax.vmap(work)(self.rows(index), *inputs)
                results = jax.tree.map(lambda a, b: a.at[index].set(b, mode="drop"), results, done)
                return start + size, results

            def any_left(state: tuple[Array, T]) -> Array:
                return following(state[0], 1)[0] < self.count

            return lax.while_loop(any_left, chunk, (jnp.int32(0), results))[1]

        redo = redo_only_job if self.count == 1 else redo_gathered
        return lax.cond(largest(needed.astype(jnp.float32)) > 0, redo, lambda: results)

    def _chunks(self, cost: int) -> tuple[int, int]:
        values = cost * (self.n + self.p) * (self.p + self.m + 1)
        steps = -(-self.count // max(1, chunk_values() // values)) if cost else 1
        return steps, -(-self.count // steps)

    def rows(self, index: Int[Array, " jobs"] | None = None) -> Rows:
        if index is not None:
            return self.batch.pick(index)
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (self.count, *a.shape[1:])), self.batch)
