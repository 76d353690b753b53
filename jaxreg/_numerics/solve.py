"""Least squares from rows, each regression by the cheapest method that is accurate for it.

1. One pass in working precision settles most.
2. A close fit on a sound design gets a second pass over its residuals.
3. The rest are summed and factored again in double words.

`vmap` would make every member pay for every method, so batches get a rule of their own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxreg._numerics.devices import Spread, fold
from jaxreg._numerics.factor import (
    Factor,
    cancelled,
    exact_factor,
    inverse_cholesky,
    plain_factor,
    plain_scatter,
)
from jaxreg._numerics.guard import design_holds, design_loss, error_norms, responses_hold
from jaxreg._numerics.jobs import Jobs
from jaxreg._numerics.products import is_fused
from jaxreg._numerics.pytree import record
from jaxreg._numerics.refine import refine
from jaxreg._numerics.rows import BLOCK_ROWS, Rows
from jaxreg._numerics.sums import Sums, combine, exact_sums, plain_sums, typical_row

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Shaped


# Below this many products, double words are so quick that a second pass is not worth compiling.
SMALL_WORK = 200_000


@record
class Solution:
    """`in_double_words` says whether the last method was needed."""

    sums: Sums
    factor: Factor
    in_double_words: Bool[Array, ""]


def solve(
    X: Float[Array, "n p"],
    y: Float[Array, " n"],
    weights: Shaped[Array, " n"] | None,
    intercept: bool,
) -> Solution:
    """Not differentiable: see `tangents`. A singular or non-finite problem gives junk."""
    batch = jax.tree.map(lambda leaf: leaf[None], Rows(X, y[None], weights))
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
        if is_mapped.X or is_mapped.weights:

            def fold(leaf: Array, flag: bool) -> Array:
                if not flag and len(leaf) == 1:
                    return leaf
                rest = leaf.shape[1 + flag :]
                return jnp.broadcast_to(leaf, (size, designs, *rest)).reshape(size * designs, *rest)

            solved = solver(jax.tree.map(fold, batch, is_mapped))
            solved = jax.tree.map(lambda a: a.reshape(size, designs, *a.shape[1:]), solved)
        else:
            _, holders, m, n = batch.Y.shape
            Y = batch.Y.swapaxes(0, 1).reshape(holders, size * m, n)
            solved = solver(Rows(batch.X, Y, batch.weights))
            solved = jax.tree.map(
                lambda a: a.reshape(designs, size, m, *a.shape[2:]).swapaxes(0, 1), solved
            )
        return solved, jax.tree.map(lambda _: True, solved)

    return solver


def _solve_on_devices(batch: Rows, intercept: bool) -> Solution:
    """Devices share out the designs if there are enough, else the responses or the rows."""
    spread, jobs = Spread(batch), Jobs(batch)
    if spread.devices == 1:
        return _solve_batch(batch, intercept)

    def solve_part(part: Rows) -> Solution:
        return _solve_batch(part, intercept)

    if jobs.designs >= spread.devices:
        axes = jax.tree.map(lambda leaf: 0 if len(leaf) > 1 else None, batch)
        batch = jax.tree.map(lambda leaf: spread.padded(leaf, 0) if len(leaf) > 1 else leaf, batch)
        return jax.tree.map(
            lambda leaf: leaf[: jobs.designs], spread.share(solve_part, batch, axes)
        )
    if jobs.responses > jobs.n:

        def by_response(part: Rows) -> Solution:
            return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), solve_part(part))

        batch = Rows(batch.X, spread.padded(batch.Y, 1), batch.weights)
        solved = spread.share(by_response, batch, Rows.axes(None, 1, None))
        return jax.tree.map(lambda leaf: leaf[: jobs.responses].swapaxes(0, 1), solved)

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
            spread.padded(batch.Y, 2),
            jnp.pad(weights, ((0, 0), (0, extra))),
        )
    parts = spread.share(sums_of, batch, Rows.axes(1, 2, None if batch.weights is None else 1))
    return jax.vmap(jax.vmap(joined, 1), 1)(*parts)


def _solve_batch(batch: Rows, intercept: bool) -> Solution:
    jobs = Jobs(batch)
    n, p = jobs.n, jobs.p

    def whiten(sums: Sums) -> Array:
        return inverse_cholesky(plain_scatter(sums, intercept)[:p, :p], jobs.designs)

    def judge(sums: Sums, root: Array, norms: Array) -> tuple[Factor, Array, Array, Array]:
        factor, norms = plain_factor(sums, root, intercept), error_norms(sums, norms, intercept)
        loss = design_loss(sums, factor, norms)
        size = cancelled(factor.slopes, norms)
        return (
            factor,
            norms,
            loss,
            design_holds(loss, n) & responses_hold(sums, factor, size, loss, n),
        )

    def second_pass(rows: Rows, first: tuple[Sums, Factor, Array], given: tuple) -> tuple:
        return refine(rows, first[0], first[1], given[0], given[1], intercept)

    def double_words(rows: Rows, earlier: tuple[Sums, Factor], shift: Array) -> tuple[Sums, Factor]:
        mean = earlier[0].mean.high
        sums = exact_sums(rows, jnp.where(jnp.isfinite(mean), mean, shift))
        return sums, exact_factor(sums, intercept)

    shifts = jax.vmap(typical_row)(jobs.rows())
    if n <= p + intercept:  # nothing is left over to judge the first pass by
        sums = jobs.map(exact_sums, shifts, cost=3)
        factor, holds = (
            jax.vmap(exact_factor, (0, None))(sums, intercept),
            jnp.zeros(jobs.count, bool),
        )
    else:
        no_temporary = is_fused(p, jobs.group) and n <= BLOCK_ROWS
        sums, norms = jobs.map(plain_sums, shifts, cost=0 if no_temporary else 1)
        roots = jax.vmap(whiten)(jax.tree.map(lambda leaf: leaf[:: jobs.groups], sums))
        factor, norms, loss, holds = jax.vmap(judge)(sums, roots.repeat(jobs.groups, axis=0), norms)
        if jobs.count * n * (p + jobs.group) ** 2 > SMALL_WORK:
            close = design_holds(loss, n) & ~holds
            sums, factor, holds = jobs.redo(
                second_pass, close, (sums, factor, holds), (norms, loss), cost=1
            )
        sums, factor = jobs.redo(double_words, ~holds, (sums, factor), shifts, cost=3)
    members = jax.vmap(_each_response)(Solution(sums, factor, ~holds))
    return jax.tree.map(jobs.by_member, members)


def _each_response(job: Solution) -> Solution:
    """A job's solution as one square solution for each of its responses."""
    sums, factor = job.sums, job.factor
    m, p = factor.slopes.shape
    if m == 1:
        only = Solution(sums, factor.of_response(0), job.in_double_words)
        return jax.tree.map(lambda leaf: leaf[None], only)

    def shared(leaf: Array) -> Array:
        return jnp.broadcast_to(leaf, (m, *leaf.shape))

    def vector(leaf: Array) -> Array:
        return jnp.concatenate([shared(leaf[:p]), leaf[p:, None]], axis=1)

    def square(tall: Array) -> Array:
        upper = jnp.concatenate([shared(tall[:p, :p]), tall[p:, :p, None]], axis=2)
        return jnp.concatenate([upper, tall[p:, None]], axis=1)

    return Solution(
        Sums(
            sums.weight.map(shared),
            sums.mean.map(vector),
            sums.scatter.map(square),
            vector(sums.unit),
        ),
        Factor(
            shared(factor.root),
            shared(factor.lever),
            factor.slopes,
            factor.intercept,
            factor.effects,
            factor.rss,
        ),
        shared(job.in_double_words),
    )
