"""The passes over the rows: weighted products of the columns `[1, X - shift]` and the responses.

Responses are never multiplied by each other. Three kernels work in one word: `_fused` for a narrow
design, `_matmul` for a wide one, and `_crossed` for many responses. `exact_products` works in two.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxreg._arithmetic.double import Double, exact_product, exact_sum, halves, high, on_grid
from jaxreg._arithmetic.reductions import largest, largest_magnitude, matmul, reduce_each, total
from jaxreg._jax.chunks import Chunk
from jaxreg._least_squares.accuracy import BLOCK_ROWS
from jaxreg._least_squares.rows import (
    Window,
    beside_rows,
    in_blocks,
    sum_blocks,
    sum_over_rows,
    take,
)
from jaxreg._least_squares.sums import each_number, reciprocal, unit_for
from jaxreg._least_squares.tuning import Tuning


class Products(NamedTuple):
    """With `Z = [1, X - shift]`: `Z'Z`, `Z'y` and `y'y`, in one word or in two."""

    design: Any  # (1 + p, 1 + p)
    cross: Any  # (1 + p,)
    own: Any  # (1,)


def products(window: Window, x_shift: Array, y_shift: Array, tuning: Tuning) -> Products:
    """In working precision."""

    def response(part: Window, y_shift: Array) -> Array:
        if part.by_row:  # subtracting in the order of memory lets the transpositions cancel
            return (part.Y().mT - beside_rows(y_shift).mT).mT
        return part.Y() - beside_rows(y_shift)

    return _plain_products(window, x_shift, response, y_shift, True, tuning)


def residual_products(
    window: Window,
    x_shift: Array,
    scale: Array,
    constant: Double,
    slopes: Array,
    columns: Array | None,
    tuning: Tuning,
) -> Products:
    """The same without `design`, of `scale * y - constant - x'slopes` found in double words."""

    def residual(part: Window, line: tuple[Array, Double, Any, Array | None]) -> Array:
        scale, constant, slopes, columns = line
        left = Double.of(part.Y() * beside_rows(scale)) - constant.map(beside_rows)
        slopes, columns = jax.tree.map(lambda a: a.transpose(2, 0, 1)[:, None], (slopes, columns))

        def fitted(X: Array, at: Any) -> Double:
            X = X if columns is None else jnp.where(columns[:, :, at], X, 0)  # it may hold NaN
            return exact_product(halves(X), (slopes[0][:, :, at], slopes[1][:, :, at]))

        if not _is_written_out(window, tuning):
            left -= fitted(part.X()[..., None], slice(None)).sum(2)
        else:  # written out, it is vectorised over the rows or the responses
            for j in range(len(x_shift)):
                left -= fitted(part.X(j), j)
        if part.shape[3] > 1:
            return left.high
        found = part.present(left.high)[..., 0]  # a last axis of 1 would not vectorise
        return lax.optimization_barrier(found)[..., None]

    line = scale, constant, lax.optimization_barrier(halves(slopes)), columns
    return _plain_products(window, x_shift, residual, line, False, tuning)


def _is_written_out(window: Window, tuning: Tuning) -> bool:
    """Whether residuals are found a column at a time, with no temporary."""
    _, _, p, m = window.shape
    return p <= (tuning.fused_predictors if m > 1 else 4)


def _plain_products(
    window: Window, shift: Array, response: Callable, given: Any, with_design: bool, tuning: Tuning
) -> Products:
    _, _, p, m = window.shape
    kernel, held = (_matmul if m == 1 and with_design else _crossed), p + m + 8.0
    if m == 1 and p <= tuning.fused_predictors * (1 if with_design else 3):  # fewer sums a column
        kernel = functools.partial(_fused, in_one_loop=tuning.sums_share_a_loop)
        held = (p + 2) ** 2 / BLOCK_ROWS if with_design else 2.0
    if not with_design and not _is_written_out(window, tuning):
        held += p  # it stores about `4 p`, but XLA gives a piece of that size only one thread

    def of_part(part: Window, both: tuple[Array, Any]) -> Products:
        return kernel(part, both[0], lambda rows: response(rows, both[1]), with_design)

    return each_number(high, sum_over_rows(of_part, window, (shift, given), held, tuning.chunk))


def _fused(
    window: Window, shift: Array, response: Callable, with_design: bool, in_one_loop: bool
) -> Products:
    """Straight from the rows, with no temporary."""
    d, n, p, _ = window.shape
    length = n // -(-n // BLOCK_ROWS)
    covered = n - n % length
    part = window.within(rows=window.rows._replace(start=0, size=covered))
    columns = [part.X(j) - beside_rows(shift[j : j + 1]) for j in range(p)] + [response(part)]
    if not with_design:  # residuals are zero already in the rows that repeat
        part = part.within(rows=Chunk(0, covered))
    blocks = (d, length) if length == covered else (d, covered // length, length)
    factors = [
        part.scaled(column).reshape(blocks) for column in (jnp.ones_like(columns[-1]), *columns)
    ]
    pairs = [(i, j) for i in range(0 if with_design else p + 1, p + 2) for j in range(i + 1)]
    terms = [lax.mul(factors[i], factors[j]) for i, j in pairs]
    sums: Any = (
        reduce_each(terms, lax.add, axis=-1) if in_one_loop else [term.sum(-1) for term in terms]
    )
    if length < covered:
        sums = sum_blocks(jnp.stack(sums), 2)

    def stacked(rows: Sequence[int], columns: Sequence[int]) -> Array:
        places = [pairs.index((max(i, j), min(i, j))) for i in rows for j in columns]
        if length < covered:
            entries = take(sums, np.array(places))
        else:  # many times quicker than a gather, which counts where the rows are few
            entries = lax.optimization_barrier(jnp.stack([sums[i] for i in places]))
        return entries.reshape(len(rows), len(columns), 1, d)

    design = stacked(range(p + 1), range(p + 1)) if with_design else None
    found = Products(design, stacked([p + 1], range(p + 1))[0], sums[-1][None, None])
    if covered == n:
        return found
    repeats = None if window.rows.repeats is None else window.rows.repeats - covered
    rest = window.within(rows=Chunk(covered, n - covered, repeats))
    kernel = _matmul if with_design else _crossed
    return jax.tree.map(lax.add, found, kernel(rest, shift, response, with_design))


def _matmul(window: Window, shift: Array, response: Callable, with_design: bool) -> Products:
    """Of one response, as the last column of the design."""
    q = len(shift) + 1
    width = q + 1 + -(q + 1) % 8  # whole SIMD vectors
    Z = _design(window, shift, width)
    Z = in_blocks(window.scaled(jnp.where(np.arange(width)[None, None] == q, response(window), Z)))
    found = sum_blocks(matmul(Z.mT, Z), 1).transpose(1, 2, 0)[:, :, None]
    return Products(found[:q, :q], found[:q, q], found[q, q][None])


def _crossed(window: Window, shift: Array, response: Callable, with_design: bool) -> Products:
    Z, Y = window.scaled(_design(window, shift, len(shift) + 1)), window.scaled(response(window))
    Z, Y = in_blocks(Z), jnp.moveaxis(in_blocks(Y.mT, 2), 1, 3) if window.by_row else in_blocks(Y)
    design = sum_blocks(matmul(Z.mT, Z), 1).transpose(1, 2, 0)[:, :, None] if with_design else None
    own, cross = (
        sum_blocks((Y * Y).sum(2), 1),
        matmul(Z.mT, Y) if Y.shape[3] > 1 else (Z * Y).sum(2)[..., None],
    )
    return Products(design, sum_blocks(cross, 1).transpose(1, 2, 0), own.T[None])


def _design(window: Window, shift: Array, width: int) -> Array:
    """`[1, X - shift, 1, ...]`. Padding vectorises, where a concatenation does not."""
    widths = (0, 0), (0, 0), (1, width - len(shift) - 1)
    return jnp.pad(window.X() - beside_rows(shift), widths, constant_values=1)


def weight_unit(window: Window) -> Float[Array, " 1"]:
    """A power of two above the root of every weight."""
    top = jnp.ones((window.shape[0], 1), window.all_X.dtype)
    top = jnp.sqrt(largest(window.weights(), 1)) if window.is_weighted else top  # type: ignore[arg-type]
    return window.inward(unit_for(top).T[None])


def column_units(window: Window, values: Array, shift: Array) -> Array:
    """A power of two above every shifted and scaled value, with the shape of `shift`."""
    spread = largest_magnitude(window.scaled(values - beside_rows(window.outward(shift))), 1)
    return unit_for(spread.T.reshape(shift.shape), weight_unit(window) * shift)


def exact_products(window: Window, shifts: tuple, units: tuple, tuning: Tuning) -> Products:
    """In double words, of the columns `[1, X, Y]` less their `shifts` and over their `units`.

    Each column is cut into three slices. The first two are so short that their products add up
    without rounding in an ordinary matmul, and the third is too small for its rounding to matter.
    """
    _, _, p, m = window.shape
    q, bits = p + 1, (jnp.finfo(window.all_X.dtype).nmant + 2 - BLOCK_ROWS.bit_length()) // 2

    def kernel(part: Window, given: tuple[Array, Array]) -> Products:
        shift, scale = (jnp.concatenate([beside_rows(a) for a in parts], axis=2) for parts in given)
        Z = jnp.concatenate([jnp.ones_like(part.Y()[..., :1]), part.X(), part.Y()], axis=2)
        shifted = exact_sum(Z, -shift).map(part.present)
        if part.is_weighted:  # rounding a weight moves the fit by roundings of a standard error
            shifted = shifted * jnp.sqrt(part.weights())  # type: ignore[arg-type]
        leading, rest = shifted.high * scale, shifted.low * scale
        coarse, fine = on_grid(leading, 2.0**-bits), on_grid(leading, 2.0 ** (-2 * bits))
        slices = in_blocks(jnp.concatenate([coarse, fine - coarse, leading - fine + rest], axis=2))
        apart = slices.reshape(*slices.shape[:3], 3, q + m)
        left = slices if m == 1 else apart[..., :q].reshape(*slices.shape[:3], 3 * q)
        pairs = matmul(left.mT, slices).reshape(*slices.shape[:2], 3, -1, 3, q + m)
        found = _rejoined(pairs.transpose(2, 4, 1, 3, 5, 0))
        if m == 1:
            own = found[q:, q:]
        else:
            squares = (apart[..., None, q:] * apart[..., None, :, q:]).sum(2)
            own = _rejoined(squares.transpose(2, 3, 1, 4, 0))[None]
        return Products(found[:q, :q, None], found[:q, q:], own)

    given = (jnp.zeros_like(units[0]), *shifts), tuple(map(reciprocal, units))
    return sum_over_rows(
        kernel, window, given, 4 * (q + m) + 9 * q * (q + m) / window.shape[1], tuning.hard_chunk
    )


def _rejoined(pairs: Float[Array, "3 3 blocks ..."]) -> Double:
    (aa, ab, ac), (ba, bb, bc), (ca, cb, cc) = pairs
    return total(exact_sum(aa, ab + ba) + exact_sum(bb, (ac + ca) + ((bc + cb) + cc)), 0)
