"""Least squares from rows, each regression by the cheapest method that is accurate for it.

1. One pass in working precision settles most.
2. A close fit on a sound design gets a second pass over its residuals.
3. The rest are summed and factored again in double words.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._jax.records import record
from jaxreg._least_squares.factor import (
    LARGE_BATCH,
    Factor,
    cancelled,
    exact_factor,
    inverse_cholesky,
    plain_factor,
    plain_scatter,
)
from jaxreg._least_squares.guard import design_holds, design_loss, error_norms, responses_hold
from jaxreg._least_squares.jobs import Jobs
from jaxreg._least_squares.products import is_fused
from jaxreg._least_squares.refine import refine, with_sharp_rss
from jaxreg._least_squares.rows import Rows
from jaxreg._least_squares.sums import Sums, exact_sums, plain_sums, typical_row

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float


# Below this many products, double words are so quick that a second pass is not worth compiling.
SMALL_WORK = 200_000
# From this many, the quickest kernel is worth its longer compilation.
LARGE_WORK = 20_000_000


@record
class Solution:
    """`in_double_words` says whether the last method was needed."""

    sums: Sums
    factor: Factor
    in_double_words: Bool[Array, ""]


class FirstPass(NamedTuple):
    """Its results, and what the second pass needs to know of their errors."""

    sums: Sums
    factor: Factor
    holds: Bool[Array, ""]
    norms: Float[Array, " p+m"]
    loss: Float[Array, ""]


def solve_batch(batch: Rows, intercept: bool) -> Solution:
    """With leading axes for the designs and for their responses."""
    jobs = Jobs(batch)

    def second_pass(rows: Rows, first: tuple[Sums, Factor, Array], errors: tuple) -> tuple:
        return refine(rows, first[0], first[1], errors[0], errors[1], intercept, _is_fused(jobs))

    def double_words(rows: Rows, earlier: tuple[Sums, Factor], shift: Array) -> tuple[Sums, Factor]:
        mean = earlier[0].mean.high
        sums = exact_sums(rows, jnp.where(jnp.isfinite(mean), mean, shift))
        factor = exact_factor(sums, intercept)
        if jobs.p and mean.dtype == jnp.float64:  # in float32 such a fit fails in any case
            factor = with_sharp_rss(rows, sums, factor, intercept)
        return sums, factor

    shifts = jax.vmap(typical_row)(jobs.rows())
    if jobs.n <= jobs.p + intercept:  # nothing is left over to judge the first pass by
        sums = jobs.map(exact_sums, shifts, cost=3)
        factor = jax.vmap(exact_factor, (0, None))(sums, intercept)
        holds = jnp.zeros(jobs.count, bool)
    else:
        sums, factor, holds, norms, loss = _first_pass(jobs, shifts, intercept)
        if jobs.products > SMALL_WORK:
            close = design_holds(loss, jobs.n) & ~holds
            sums, factor, holds = jobs.redo(
                second_pass, close, (sums, factor, holds), (norms, loss), cost=1
            )
        sums, factor = jobs.redo(double_words, ~holds, (sums, factor), shifts, cost=3)
    return jax.vmap(_each_response)(Solution(sums, factor, ~holds))


def solve_if_easy(intercept: bool, X: Array, y: Array, weights: Array | None) -> Solution:
    """One regression by the first method alone. The sums are NaN unless that was enough."""
    jobs = Jobs(jax.tree.map(lambda leaf: leaf[None], Rows(X, y[:, None], weights)))
    passed = _first_pass(jobs, jax.vmap(typical_row)(jobs.rows()), intercept)
    sums, factor, holds, _, _ = jax.tree.map(lambda leaf: leaf[0], passed)
    weight = sums.weight.map(lambda word: jnp.where(holds, word, jnp.nan))
    return Solution(
        dataclasses.replace(sums, weight=weight), factor.of_response(0), jnp.array(False)
    )


def _first_pass(jobs: Jobs, shifts: Array, intercept: bool) -> FirstPass:
    n, p, fused = jobs.n, jobs.p, _is_fused(jobs)

    def judged(sums: Sums, norms: Array) -> FirstPass:
        root = inverse_cholesky(plain_scatter(sums, intercept)[:p, :p], jobs.count)
        factor, norms = plain_factor(sums, root, intercept), error_norms(sums, norms, intercept)
        loss = design_loss(sums, factor, norms)
        size = cancelled(factor.slopes, norms)
        holds = design_holds(loss, n) & responses_hold(sums, factor, size, loss, n)
        return FirstPass(sums, factor, holds, norms, loss)

    summed = jobs.map(functools.partial(plain_sums, fused=fused), shifts, cost=0 if fused else 1)
    return jax.vmap(judged)(*summed)


def _is_fused(jobs: Jobs) -> bool:
    return is_fused(jobs.p, jobs.m, jobs.products > LARGE_WORK or jobs.count >= LARGE_BATCH)


def _each_response(job: Solution) -> Solution:
    """A job's solution as one square solution for each of its responses."""
    sums, factor = job.sums, job.factor
    m, p = factor.slopes.shape
    if m == 1:
        only = Solution(sums, factor.of_response(0), job.in_double_words)
        return jax.tree.map(lambda leaf: leaf[None], only)

    def shared(leaf: Array) -> Array:
        return jnp.broadcast_to(leaf, (m, *leaf.shape))

    is_own = np.arange(p + 1) == p

    # Selects, unlike concatenations, fuse into whatever reads a part of the result.
    def vector(leaf: Array) -> Array:
        return jnp.where(is_own[None], leaf[p:, None], leaf[None, : p + 1])

    def square(tall: Array) -> Array:
        upper = jnp.where(is_own[None, None], tall[p:, :, None], tall[None, : p + 1])
        return jnp.where(is_own[None, :, None], tall[p:, None], upper)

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
