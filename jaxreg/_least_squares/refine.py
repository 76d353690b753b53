"""A second pass for close fits, whose residual is lost in the difference of two large sums.

The first pass's slopes, cut short, give residuals with no rounding error to speak of. Regressing
those cancels nothing.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg._arithmetic.double import Double, exact_sum, on_grid, power_of_two_above
from jaxreg._arithmetic.reductions import apply, matmul, reduce_each, total
from jaxreg._jax.elementwise import anywhere
from jaxreg._least_squares.factor import Factor, cancelled, plain_factor
from jaxreg._least_squares.guard import responses_hold
from jaxreg._least_squares.rows import BLOCK_ROWS, Rows, block_columns, sum_blocks, sum_leading
from jaxreg._least_squares.sums import Sums

if TYPE_CHECKING:
    from jaxtyping import Array, Float


class Pilot(NamedTuple):
    """The first fit, `level + (x - centre)'slopes`, cut short for predictors on a grid."""

    slopes: Float[Array, "m p"]
    centre: Float[Array, " p"]
    level: Float[Array, " m"]
    spacing: Float[Array, " p"]


def refine(
    rows: Rows, sums: Sums, factor: Factor, norms: Array, loss: Array, intercept: bool, fused: bool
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

    raw = (_fused_sums if fused else _residual_sums)(rows, Pilot(pilot, centre, level, spacing))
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


def with_sharp_rss(rows: Rows, sums: Sums, factor: Factor, intercept: bool) -> Factor:
    """For a fit so close that even sums in double words leave `rss` short of digits."""
    p, mean = len(factor.root), sums.for_model(intercept)[0]
    norms = sums.norms() if intercept else sums.uncentred_norms()
    is_blurred = factor.rss < jnp.finfo(norms.dtype).eps * cancelled(factor.slopes, norms)

    def total_of(block: Rows) -> Array:
        X, Y = (
            (-mean[None, at] + values / sums.unit[None, at]).map(block.present)
            for values, at in ((block.X, slice(p)), (block.Y, slice(p, None)))
        )
        R = block.scaled((Y - _dot(X[:, None], factor.slopes[None])).high)
        return jnp.column_stack([matmul(R.T, block.scaled(X.high)), total(R * R, axis=0)])

    def from_residuals() -> Array:
        raw = sum_blocks(total_of, rows, 5 * len(norms))
        rss = raw[:, p] - total(apply(factor.root, raw[:, :p]) ** 2)
        return jnp.where(is_blurred, rss, factor.rss)

    rss = lax.cond(anywhere(is_blurred), from_residuals, lambda: factor.rss)
    return dataclasses.replace(factor, rss=rss)


def _residual_sums(rows: Rows, pilot: Pilot) -> Float[Array, "m p+2"]:
    """The weighted sums of each residual times `[1, X - centre, residual]`."""

    def total_of(block: Rows) -> Array:
        coarse = on_grid(block.X, pilot.spacing[None, :])
        parts = coarse - pilot.centre[None, :], block.X - coarse
        fitted = [apply(pilot.slopes, part) for part in parts]
        R = block.present(_residual(block.Y, pilot.level[None, :], *fitted))
        weighted = R * block.precisions()[:, None] if block.weighted else R
        cross = matmul(weighted.T, block.present(block.X - pilot.centre[None, :]))
        return jnp.column_stack([weighted.sum(0), cross, (weighted * R).sum(0)])

    return sum_blocks(total_of, rows, 3 * (len(pilot.centre) + len(pilot.level)))


def _fused_sums(rows: Rows, pilot: Pilot) -> Float[Array, "1 p+2"]:
    """The same for one response, in one loop with no temporary."""
    (columns,), rest = block_columns(rows, together=1)
    *predictors, y = columns.values
    centred, leading, remainder = [], jnp.zeros_like(y), jnp.zeros_like(y)
    constants = map(jnp.unstack, (pilot.slopes[0], pilot.centre, pilot.spacing))
    for x, slope, centre, spacing in zip(predictors, *constants, strict=True):
        coarse = on_grid(x, spacing)
        leading, remainder = leading + (coarse - centre) * slope, remainder + (x - coarse) * slope
        centred.append(x - centre)
    factors = columns.factors([*centred, _residual(y, pilot.level[0], leading, remainder)])
    sums = reduce_each([lax.mul(factors[-1], z) for z in factors], lax.add, axis=1)
    raw = sum_leading(jnp.stack(sums).T)[None]
    return raw if rest is None else raw + _residual_sums(rest, pilot)


def _residual(y: Array, level: Array, leading: Array, remainder: Array) -> Array:
    response = exact_sum(y, -level)
    return (response.high - leading) + (response.low - remainder)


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
