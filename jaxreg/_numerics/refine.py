"""A second pass for close fits, whose residual is lost in the difference of two large sums.

The first pass's slopes, cut short, give residuals with no rounding error to speak of. Regressing
those cancels nothing.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg._numerics.double import Double, exact_sum, on_grid, power_of_two_above
from jaxreg._numerics.factor import Factor, cancelled, plain_factor
from jaxreg._numerics.fused import apply, matmul, reduce_each, total
from jaxreg._numerics.guard import responses_hold
from jaxreg._numerics.products import is_fused
from jaxreg._numerics.rows import BLOCK_ROWS, Rows, sum_blocks
from jaxreg._numerics.sums import Sums

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def refine(
    rows: Rows, sums: Sums, factor: Factor, norms: Array, loss: Array, intercept: bool
) -> tuple[Sums, Factor, Array]:
    """Better sums and a better factor, and whether they now hold."""
    n, p = rows.X.shape
    bits = (jnp.finfo(norms.dtype).nmant - 4) // 2
    root_weight = jnp.sqrt(sums.weight.high)
    size = jnp.sqrt(cancelled(factor.slopes, norms))
    # On these grids every product of a slope and a predictor is a short multiple of one spacing.
    spacing = power_of_two_above(norms[:p] / root_weight) * 2.0**-bits
    common = power_of_two_above(size / root_weight) * 2.0 ** (-2 * bits)
    pilot = on_grid(factor.slopes, common[:, None] / spacing[None, :])
    origin = sums.mean.high if intercept else jnp.zeros_like(norms)
    centre, level = on_grid(origin[:p], spacing), origin[p:]

    def total_of(block: Rows) -> Array:
        coarse = on_grid(block.X, spacing[None, :])
        response = exact_sum(block.Y, -level[:, None])
        leading, rest = _fitted(coarse - centre[None, :], block.X - coarse, pilot)
        residuals = (response.high - leading) + (response.low - rest)
        return _residual_products(block, block.X - centre[None, :], residuals)

    raw = sum_blocks(total_of, rows, len(norms))
    offset = sums.mean[:p] - centre
    residual_mean = raw[:, 0] / sums.weight.high
    cross = raw[:, 1:-1] - raw[:, :1] * offset.high[None, :]
    own = raw[:, -1] - raw[:, 0] * residual_mean
    of_residuals = _with_responses(sums, Double.of(residual_mean), Double.of(cross), Double.of(own))
    step = plain_factor(of_residuals, factor.root, intercept)

    # Undo the change of variable in double words: y = residual + level + (x - centre)'pilot.
    mean = _dot(offset[None], pilot) + level + residual_mean
    design = sums.scatter.high[:p, :p]
    design = (design + design.T) / 2
    full_cross = _dot(Double.of(design)[None], pilot[:, None, :]) + cross
    refined = _with_responses(sums, mean, full_cross, _dot(full_cross + cross, pilot) + own, design)
    constant = (-_dot(Double.of(centre)[None], pilot) + level + step.intercept).high
    factor = dataclasses.replace(
        factor, slopes=pilot + step.slopes, intercept=constant, rss=step.rss
    )

    # Residuals have no common sign, so errors in their sums do not pile up from block to block.
    residual_norms = jnp.sqrt(raw[:, -1] * min(1, 16 * BLOCK_ROWS / n)) + size * 2.0**-bits
    norms = jnp.concatenate([norms[:p], residual_norms])
    return refined, factor, responses_hold(sums, factor, cancelled(step.slopes, norms), loss, n)


def _fitted(coarse: Array, fine: Array, pilot: Float[Array, "m p"]) -> tuple[Array, ...]:
    if len(pilot) > 1:
        return apply(coarse, pilot), apply(fine, pilot)
    if is_fused(pilot.shape[1], 1):  # written out, they fuse into the sums over rows
        return tuple(
            sum(jnp.unstack(x * pilot, axis=1), jnp.zeros(len(x), x.dtype))[None]
            for x in (coarse, fine)
        )
    leading, rest = reduce_each([coarse * pilot, fine * pilot], lax.add, axis=1)
    return leading[None], rest[None]


def _residual_products(rows: Rows, X: Array, residuals: Float[Array, "m n"]) -> Array:
    """The weighted sums of each residual times `[1 X residual]`."""
    R = rows.present(residuals.T)
    weighted = R * rows.precisions()[:, None] if rows.weighted else R
    X = rows.present(X)
    if is_fused(X.shape[1], len(residuals)):
        terms = (weighted[:, 0], *(weighted[:, 0] * z for z in (*jnp.unstack(X, axis=1), R[:, 0])))
        return jnp.stack(reduce_each(terms, lax.add, axis=0))[None]
    return jnp.column_stack([total(weighted, 0), matmul(weighted.T, X), total(weighted * R, 0)])


def _dot(a: Double, b: Array) -> Double:
    return (a * b).sum(-1)


def _with_responses(
    sums: Sums, mean: Double, cross: Double, own: Double, design: Array | None = None
) -> Sums:
    p = cross.high.shape[1]
    block = sums.scatter[:p, :p] if design is None else Double.of(design)

    def tall(design: Array, cross: Array, own: Array) -> Array:
        return jnp.block([[design, cross[:1].T], [cross, own[:, None]]])

    mean = jax.tree.map(jnp.append, sums.mean[:p], mean)
    return Sums(sums.weight, mean, jax.tree.map(tall, block, cross, own), sums.unit)
