"""Weighted cross-products of the columns `[1, X - shift, Y - shift]`.

Responses are never multiplied by each other, so the result is tall: a row for each column, and a
column for the constant, for each predictor, and for the row's own response. With one response that
is the whole symmetric matrix.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._arithmetic.double import Double, exact_sum, on_grid
from jaxreg._arithmetic.reductions import matmul, reduce_each
from jaxreg._least_squares.rows import (
    BLOCK_ROWS,
    Rows,
    block_columns,
    sum_blocks,
    sum_leading,
    take,
)

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Up to here fused loops beat a matmul, which needs a shifted copy of the rows.
FUSED_PREDICTORS = 23
# XLA stops fusing at 256 operands, and each sum takes three.
SUMS_IN_A_LOOP = 80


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


def is_fused(p: int, m: int, is_large: bool) -> bool:
    """More than one loop is slow to compile, so it takes a large job on a CPU to repay it."""
    if is_large and jax.default_backend() == "cpu":
        return m == 1 and p <= FUSED_PREDICTORS
    return m == 1 and (p + 2) * (p + 3) // 2 <= SUMS_IN_A_LOOP


def products(rows: Rows, shift: Float[Array, " p+m"], fused: bool) -> Float[Array, "1+p+m p+2"]:
    """In working precision."""
    if fused:
        return fused_products(rows, shift)
    return (matmul_products if rows.Y.shape[1] == 1 else tall_products)(rows, shift)


def fused_products(rows: Rows, shift: Array) -> Array:
    """Of one response, straight from the rows, with no temporary.

    Once the running sums outnumber the registers, adding two rows at a time halves their traffic.
    """
    size = len(shift) + 1
    parts, rest = block_columns(rows, together=min(len(rows.X), 2 if size > 5 else 1))
    # One copy for each block. Against a scalar, XLA moves the blocks' reshape and stops fusing.
    blocks = len(parts[0].values[0])
    copies = lax.optimization_barrier(jnp.broadcast_to(shift[:, None, None], (size - 1, blocks, 1)))
    origin = jnp.unstack(copies if blocks > 1 else shift)
    factors = [part.factors(list(map(lax.sub, part.values, origin))) for part in parts]
    terms = [
        functools.reduce(lax.add, [lax.mul(z[i], z[j]) for z in factors])
        for i, j in zip(*np.tril_indices(size), strict=True)
    ]
    loops = np.array_split(np.arange(len(terms)), -(-len(terms) // SUMS_IN_A_LOOP))
    sums = [s for loop in loops for s in reduce_each([terms[i] for i in loop], lax.add, axis=1)]
    row, column = np.sort(np.indices((size, size)), axis=0)[::-1]
    place = row * (row + 1) // 2 + column
    if size <= 6:  # quicker than the gather, but a long stack is slow to compile
        matrix = sum_leading(jnp.stack([sums[i] for i in place.flat]).T).reshape(size, size)
    else:
        matrix = take(sum_leading(jnp.stack(sums).T), place)
    if rest is None:
        return matrix
    Z = rest.scaled(beside_ones(rest.X - shift[None, :-1], rest.Y - shift[-1], size))
    return matrix + (Z.T * Z if len(Z) == 1 else matmul(Z.T, Z))


def matmul_products(rows: Rows, shift: Array) -> Array:
    """Of one response."""
    p = rows.X.shape[1]
    width = p + 2 + -(p + 2) % 8  # whole SIMD vectors

    def prepare(chunk: Rows) -> Array:
        return chunk.scaled(beside_ones(chunk.X - shift[None, :p], chunk.Y - shift[p], width))

    return sum_blocks(lambda Z: matmul(Z.T, Z), rows, width, prepare)[: p + 2, : p + 2]


def tall_products(rows: Rows, shift: Array) -> Array:
    p = rows.X.shape[1]

    def total_of(block: Rows) -> Array:
        X, Y = block.X - shift[None, :p], block.Y - shift[None, p:]
        design, responses = block.scaled(beside_ones(X, Y[:, :1], p + 2)), block.scaled(Y)
        responses = lax.optimization_barrier(responses)  # or each use shifts them again
        lower = matmul(design.T, responses).at[-1].set(jnp.sum(responses * responses, axis=0))
        return jnp.concatenate([matmul(design.T, design)[:-1], lower.T])

    return sum_blocks(total_of, rows, len(shift) + 1)


def exact_products(rows: Rows, shift: Array, unit: Float[Array, " 1+p+m"]) -> Double:
    """In double words, of the columns divided by `unit`, which must bound their scaled values.

    Each column is cut into three slices. The first two are so short that their products add up
    without rounding in an ordinary matmul, and the third is too small for its rounding to matter.
    """
    p = rows.X.shape[1]
    bits = (jnp.finfo(shift.dtype).nmant + 2 - BLOCK_ROWS.bit_length()) // 2
    origin = jnp.concatenate([jnp.zeros_like(shift[:1]), shift])

    def total_of(block: Rows) -> Double:
        Z = jnp.concatenate([jnp.ones_like(block.Y[:, :1]), block.X, block.Y], axis=1)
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
        if block.Y.shape[1] > 1:
            own = jnp.sum(slices[:, :, p + 1 :, None] * slices[:, None, :, p + 1 :].mT, axis=0)
            pairs = pairs.at[:, p + 1 :, :, -1].set(own)
        (aa, ab, ac), (ba, bb, bc), (ca, cb, cc) = (
            [pairs[s, :, t] for t in range(3)] for s in range(3)
        )
        return exact_sum(aa, ab + ba) + exact_sum(bb, (ac + ca) + ((bc + cb) + cc))

    return sum_blocks(total_of, rows, 5 * len(unit))


def beside_ones(X: Float[Array, "n p"], y: Float[Array, "n 1"], width: int) -> Array:
    """`[1 X y 1 ...]`. A padded select vectorises, where a concatenation does not."""
    p = X.shape[1]
    column = np.arange(width)[None, :]
    padded = jnp.pad(X, ((0, 0), (1, width - p - 1)), constant_values=1)
    return jnp.where(column == p + 1, y, padded)
