"""Weighted cross-products of the columns `[1, X - shift, Y - shift]`.

Responses are never multiplied by each other, so the result is tall: a row for each column, and a
column for the constant, for each predictor, and for the row's own response. With one response that
is the whole symmetric matrix.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._numerics.double import Double, exact_sum, on_grid
from jaxreg._numerics.fused import matmul, reduce_each, total
from jaxreg._numerics.rows import BLOCK_ROWS, Rows, sum_blocks, take

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Up to here one fused loop beats a matmul. XLA stops fusing at about 128 sums.
FUSED_PREDICTORS = 11


def partners(column: Array, width: int) -> Array:
    """What each entry of `column` is multiplied by in a tall matrix of this width."""
    if len(column) == width:
        return column[None, :]
    own = jnp.where(np.arange(len(column)) < width, column[width - 1], column)
    return jnp.where(np.arange(width)[None, :] < width - 1, column[None, :width], own[:, None])


def squares(tall: Array) -> Array:
    """Each column's product with itself."""
    rows, width = tall.shape
    own = np.minimum(np.arange(rows), width - 1)
    return tall.at[np.arange(rows), own].get(mode="promise_in_bounds")


def is_fused(p: int, m: int) -> bool:
    return m == 1 and p <= FUSED_PREDICTORS


def products(rows: Rows, shift: Float[Array, " p+m"]) -> Float[Array, "1+p+m p+2"]:
    """In working precision."""
    if is_fused(rows.X.shape[1], len(rows.Y)):
        return sum_blocks(lambda block: fused_products(block, shift), rows, len(shift) + 1)
    if len(rows.Y) == 1:
        return matmul_products(rows, shift)
    return sum_blocks(lambda block: tall_products(block, shift), rows, len(shift) + 1)


def fused_products(rows: Rows, shift: Array) -> Array:
    """Every sum in one pass over the rows, with no temporary."""
    columns = [*jnp.unstack(rows.X, axis=1), rows.Y[0]]
    shifted = [rows.present(z - at) for z, at in zip(columns, jnp.unstack(shift), strict=True)]
    factors = [rows.present(jnp.ones_like(rows.Y[0])), *shifted]
    weighted = [lax.mul(rows.precisions(), z) for z in factors] if rows.weighted else factors
    size = len(factors)
    pairs = [(i, j) for i in range(size) for j in range(i + 1)]
    sums = reduce_each([lax.mul(weighted[j], factors[i]) for i, j in pairs], lax.add, axis=0)
    place = [[pairs.index((max(i, j), min(i, j))) for j in range(size)] for i in range(size)]
    if size <= 6:  # a long stack is slow to compile
        return jnp.stack([sums[i] for row in place for i in row]).reshape(size, size)
    return take(jnp.stack(sums), np.array(place))


def matmul_products(rows: Rows, shift: Array) -> Array:
    """Of one response."""
    p = rows.X.shape[1]
    width = p + 2 + -(p + 2) % 8  # whole SIMD vectors

    def prepare(chunk: Rows) -> Array:
        return chunk.scaled(_beside_ones(chunk.X - shift[None, :p], chunk.Y[0] - shift[p], width))

    return sum_blocks(lambda Z: matmul(Z.T, Z), rows, width, prepare)[: p + 2, : p + 2]


def tall_products(rows: Rows, shift: Array) -> Array:
    p = rows.X.shape[1]
    X, Y = rows.X - shift[None, :p], rows.Y - shift[p:, None]
    design, responses = rows.scaled(_beside_ones(X, Y[0], width=p + 2)), rows.scaled(Y.T).T
    lower = matmul(responses, design).at[:, -1].set(total(responses * responses))
    return jnp.concatenate([matmul(design.T, design)[:-1], lower])


def exact_products(rows: Rows, shift: Array, unit: Float[Array, " 1+p+m"]) -> Double:
    """In double words, of the columns divided by `unit`, which must bound their scaled values.

    Each column is cut into three slices. The first two are so short that their products add up
    without rounding in an ordinary matmul, and the third is too small for its rounding to matter.
    """
    p = rows.X.shape[1]
    bits = (jnp.finfo(shift.dtype).nmant + 2 - BLOCK_ROWS.bit_length()) // 2
    origin = jnp.concatenate([jnp.zeros_like(shift[:1]), shift])

    def total_of(block: Rows) -> Double:
        Z = jnp.concatenate([jnp.ones_like(block.Y[:1]), block.X.T, block.Y]).T
        shifted = exact_sum(Z, -origin[None, :]).map(block.present)
        if block.weighted:  # Rounding a weight moves the fit by roundings of a standard error only.
            shifted = shifted * jnp.sqrt(block.precisions())[:, None]
        high, low = shifted.high * (1 / unit)[None, :], shifted.low * (1 / unit)[None, :]
        coarse, fine = on_grid(high, 2.0**-bits), on_grid(high, 2.0 ** (-2 * bits))
        part = np.arange(3)[None, :, None]
        slices = jnp.where(
            part == 0,
            coarse[:, None],
            jnp.where(part == 1, (fine - coarse)[:, None], (high - fine + low)[:, None]),
        )
        left, right = (s.reshape(len(Z), -1) for s in (slices, slices[..., : p + 2]))
        pairs = matmul(left.T, right).reshape(3, -1, 3, p + 2)
        if len(block.Y) > 1:
            own = jnp.sum(slices[:, :, p + 1 :, None] * slices[:, None, :, p + 1 :].mT, axis=0)
            pairs = pairs.at[:, p + 1 :, :, -1].set(own)
        (aa, ab, ac), (ba, bb, bc), (ca, cb, cc) = (
            [pairs[s, :, t] for t in range(3)] for s in range(3)
        )
        return exact_sum(aa, ab + ba) + exact_sum(bb, (ac + ca) + ((bc + cb) + cc))

    return sum_blocks(total_of, rows, 5 * len(unit))


def _beside_ones(X: Array, y: Array, width: int) -> Array:
    """`[1 X y 1 ...]`. A padded select vectorises, where a concatenation does not."""
    p = X.shape[1]
    column = np.arange(width)[None, :]
    padded = jnp.pad(X, ((0, 0), (1, width - p - 1)), constant_values=1)
    return jnp.where(column == p + 1, y[:, None], padded)
