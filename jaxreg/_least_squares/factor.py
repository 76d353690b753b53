"""From sums to the triangular factor and the least-squares solution."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import apply, joined, total
from jaxreg._jax.records import choose, record
from jaxreg._least_squares.products import partners, squares
from jaxreg._least_squares.sums import Sums

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Unrolled code fuses across a batch, where LAPACK pays a call a matrix, but it is slow to compile.
UNROLLED_PREDICTORS = 15
LARGE_BATCH = 64


@record
class Factor:
    """The solution for columns measured in the sums' units.

    `root` is lower triangular and makes the centred design orthonormal, so the slopes' `V` is
    `root' root`. `lever` is `-root @ mean(X)`, and `effects` is the response in the new basis.
    Without an intercept nothing is centred, and `lever` and `intercept` are zero.
    """

    root: Float[Array, "p p"]
    lever: Float[Array, " p"]
    slopes: Float[Array, "*m p"]
    intercept: Float[Array, " *m"]
    effects: Float[Array, "*m p"]
    rss: Float[Array, " *m"]

    def of_response(self, i: int) -> Factor:
        own = (self.slopes, self.intercept, self.effects, self.rss)
        return Factor(self.root, self.lever, *(leaf[i] for leaf in own))

    @staticmethod
    def stand_in(p: int, dtype: np.dtype) -> Factor:
        """Harmless values for a failed fit, whose own would put NaN into shared gradients."""
        zeros, one = jnp.zeros(p, dtype), jnp.ones((), dtype)
        return Factor(jnp.eye(p, dtype=dtype), zeros, zeros, one, zeros, one)


def plain_scatter(sums: Sums, intercept: bool) -> Array:
    """The cross-products that the model needs: about the mean, or about zero."""
    if intercept:
        return sums.scatter.high
    mean = sums.root_mean()
    return sums.scatter.high + mean[:, None] * partners(mean, sums.scatter.high.shape[1])


def inverse_cholesky(matrix: Float[Array, "p p"], batch: int) -> Float[Array, "p p"]:
    unrolled = 0 < len(matrix) <= UNROLLED_PREDICTORS and batch >= LARGE_BATCH
    return (unrolled_inverse_cholesky if unrolled else lapack_inverse_cholesky)(matrix)


def lapack_inverse_cholesky(matrix: Array) -> Array:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def unrolled_inverse_cholesky(matrix: Array) -> Array:
    """Gaussian elimination on `[matrix | I]`, a row at a time."""
    p = len(matrix)
    done: list[tuple[Array, tuple[Array, ...]]] = []
    for j, row in enumerate(jnp.unstack(joined(matrix, jnp.eye(p, dtype=matrix.dtype)))):
        for earlier, entries in done:
            row = lax.sub(row, lax.mul(earlier, entries[j]))
        row = lax.optimization_barrier(row * lax.rsqrt(row[j]))  # or XLA recomputes it for each use
        done.append((row, jnp.unstack(row[:p])))
    return jnp.stack([row[p:] for row, _ in done])


def plain_factor(sums: Sums, root: Array, intercept: bool) -> Factor:
    """In working precision, given the design's `root`. The sums' units must be 1."""
    p = len(root)
    scatter = plain_scatter(sums, intercept)
    effects = apply(root, scatter[p:, :p])
    slopes = apply(root.T, effects)
    mean = sums.mean.high if intercept else jnp.zeros_like(sums.unit)
    return Factor(
        root=root,
        lever=-apply(root, mean[None, :p])[0],
        slopes=slopes,
        intercept=mean[p:] - apply(slopes, mean[None, :p])[0],
        effects=effects,
        rss=scatter[p:, p] - total(effects**2),
    )


def exact_factor(sums: Sums, intercept: bool) -> Factor:
    """By elimination in double words.

    Each step takes one predictor out of the rows below it, and stores the row operation in the
    column that it clears. So every row ends as minus its regression on the earlier predictors.
    """
    height, width = sums.scatter.high.shape
    p = width - 1
    mean, scatter = sums.for_model(intercept)
    work = Double(
        jnp.column_stack([scatter.high, mean.high]), jnp.column_stack([scatter.low, mean.low])
    )
    row, column = np.arange(height)[:, None], np.arange(width + 1)[None, :]

    def eliminate(j: Array, state: tuple[Double, Array]) -> tuple[Double, Array]:
        work, effects = state
        below, pivot = work.map(lambda word: word[:, j][:, None]), work[j, j][None, None]
        one = Double.of(jnp.ones_like(pivot.high))
        ratio = lax.optimization_barrier(below / choose(pivot.high > 0, pivot, one))
        source = choose(column == j, one, choose(column == p, below, work[j][None]))
        cleared = work.map(lambda word: jnp.where(column == j, 0, word))
        effect = below.high[p:] * lax.rsqrt(pivot.high)
        return (
            choose(row > j, cleared - ratio * source, work),
            jnp.where(column[:, :p] == j, effect, effects),
        )

    effects = jnp.zeros_like(work.high[p:, :p])
    if p:
        work, effects = lax.fori_loop(0, p, eliminate, (work, effects))
    done = work.high
    pivots = squares(done[:, :width])
    info = jnp.finfo(done.dtype)
    scale = lax.rsqrt(jnp.maximum(pivots, info.eps**4 * squares(scatter.high) + info.tiny)[:p])
    return Factor(
        root=jnp.where(row[:p] == column[:, :p], 1, jnp.tril(done[:p, :p])) * scale[:, None],
        lever=-done[:p, -1] * scale,
        slopes=-done[p:, :p],
        intercept=done[p:, -1],
        effects=effects,
        rss=pivots[p:],
    )


def amplification(factor: Factor, norms: Float[Array, " p"]) -> Float[Array, " p"]:
    """For each predictor, the squared size of the terms that cancel in it, over what remains."""
    return total((factor.root * norms[None, :]) ** 2)


def cancelled(slopes: Float[Array, "m p"], norms: Float[Array, " p+m"]) -> Float[Array, " m"]:
    """For each response, the squared size of the terms that cancel in its residual."""
    p = slopes.shape[1]
    return norms[p:] ** 2 + total((slopes * norms[None, :p]) ** 2)


def variances(factor: Factor, weight: Array) -> tuple[Array, Float[Array, " p"]]:
    """The diagonal of `V`: the intercept's entry, and the slopes'."""
    return 1 / weight + total(factor.lever**2), total(factor.root**2, axis=0)
