"""A batch of regressions cut into jobs, and loops over all the jobs or a few of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg._numerics.fused import largest
from jaxreg._numerics.rows import Rows, chunk_values, take

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int

T = TypeVar("T")

# Responses that share a job. One that needs more care takes the rest of its job along.
GROUP = 1024


class Jobs:
    """A job is one design with a group of its responses.

    Each array of `batch` has a leading axis over the designs, of length 1 if they share it.
    """

    def __init__(self, batch: Rows):
        self.batch = batch
        self.designs = max(len(leaf) for leaf in jax.tree.leaves(batch))
        _, self.n, self.p = batch.X.shape
        self.responses = batch.Y.shape[1]
        self.groups = -(-self.responses // GROUP)
        self.group = -(-self.responses // self.groups)
        self.count = self.designs * self.groups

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

    def by_member(self, leaf: Array) -> Array:
        """From axes (job, response in its group) to axes (design, response)."""
        shape = (self.designs, self.groups * self.group, *leaf.shape[2:])
        return leaf.reshape(shape)[:, : self.responses]

    def _chunks(self, cost: int) -> tuple[int, int]:
        values = cost * (self.n + self.p) * (self.p + self.group + 1)
        steps = -(-self.count // max(1, chunk_values() // values)) if cost else 1
        return steps, -(-self.count // steps)

    def rows(self, index: Int[Array, " jobs"] | None = None) -> Rows:
        if index is None and self.groups == 1:
            return jax.tree.map(
                lambda a: jnp.broadcast_to(a, (self.count, *a.shape[1:])), self.batch
            )
        index = lax.iota(jnp.int32, self.count) if index is None else index
        if self.groups == 1:
            return jax.tree.map(lambda leaf: take(leaf, index), self.batch)
        design, group = jnp.divmod(index, self.groups)
        members = group[:, None] * self.group + lax.iota(index.dtype, self.group)[None, :]
        X, Y, weights = self.batch.X, self.batch.Y, self.batch.weights
        return Rows(
            take(X, design),
            Y.at[design[:, None], members].get(mode="clip"),
            None if weights is None else take(weights, design),
        )
