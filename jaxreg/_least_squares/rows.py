"""A window on the rows of a batch, and sums over them in pieces that fit the cache.

A window holds the whole arrays and a place in them, and slices only when it is read. So XLA fuses
the slice into whatever reads it, even in an inner loop, and never copies the chunk.
"""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import largest, largest_magnitude, long_total, total
from jaxreg._jax.chunks import Chunk, map_chunks
from jaxreg._least_squares.accuracy import BLOCK_ROWS, block_length
from jaxreg._least_squares.problem import Rows
from jaxreg._least_squares.sums import each_number


@dataclasses.dataclass(frozen=True)
class Window:
    """`d` designs, `n` rows and `m` responses. What it reads has the shape `(d, n, columns)`."""

    all_X: Float[Array, "designs rows p"]
    all_Y: Float[Array, "designs rows responses"]  # with its last two axes swapped, if `by_row`
    all_weights: Shaped[Array, "designs rows 1"] | None
    by_row: bool
    designs: Chunk
    rows: Chunk
    responses: Chunk

    @staticmethod
    def on(rows: Rows, designs: int) -> Window:
        """The whole of a batch, whose leaves start with the axes (designs, responses)."""
        holders, m, n = rows.y.shape
        by_row = m > 1 and not (rows.by_column and holders == 1)
        # In this form XLA cancels it against the transposition that `vmap` made.
        Y = rows.y if by_row else rows.y.reshape(-1, n).T[None] if m > 1 else rows.y.mT
        weights = None if rows.weights is None else rows.weights.mT
        whole = (Chunk(np.int32(0), size) for size in (designs, n, m))
        return Window(rows.X[:, 0], Y, weights, by_row, *whole)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """`d`, `n`, `p` and `m`."""
        return self.designs.size, self.rows.size, self.all_X.shape[2], self.responses.size

    @property
    def work(self) -> int:
        """How many products the whole batch has."""
        n, p = self.all_X.shape[1:]
        arrays = jax.tree.leaves((self.all_X, self.all_Y, self.all_weights))
        return (
            max(self.shape[0], *map(len, arrays))
            * (p + 1)
            * (n * p + math.prod(self.all_Y.shape[1:]))
        )

    def inward(self, values: Any) -> Any:
        """From the last axes `(m, d)` to the solver's, which lack those of length 1."""
        return jax.tree.map(lambda leaf: leaf.squeeze(self._lone_axes), values)

    def outward(self, values: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, self._lone_axes), values)

    @property
    def _lone_axes(self) -> tuple[int, ...]:
        return lone_axes(self.designs.size, self.responses.size)

    def within(self, **chunks: Chunk) -> Window:
        """A part of it, along `designs`, `rows` or `responses`."""
        moved = {
            axis: c._replace(start=getattr(self, axis).start + c.start)
            for axis, c in chunks.items()
        }
        return dataclasses.replace(self, **moved)  # type: ignore[arg-type]

    def pick(self, designs: Int[Array, " d"]) -> Window:
        """Of a window on a whole batch. One design may be large, and is not copied."""
        if len(designs) == 1:
            return self.within(designs=Chunk(designs[0], 1))
        arrays = self.all_X, self.all_Y, self.all_weights
        X, Y, weights = jax.tree.map(lambda a: a if len(a) == 1 else take(a, designs), arrays)
        return Window(
            X, Y, weights, self.by_row, Chunk(np.int32(0), len(designs)), self.rows, self.responses
        )

    def X(self, column: int | None = None) -> Array:
        return self._read(
            self.all_X, self.rows, Chunk(column or 0, self.shape[2] if column is None else 1)
        )

    def Y(self) -> Array:
        if self.by_row:
            return self._read(self.all_Y, self.responses, self.rows).mT
        return self._read(self.all_Y, self.rows, self.responses)

    def weights(self) -> Array | None:
        """Rows that an earlier chunk has counted get none. A negative one fails elsewhere."""
        weights = self.signed_weights()
        weights = jnp.abs(weights) if self.is_weighted else weights  # type: ignore[arg-type]
        if self.rows.repeats is None:
            return weights
        is_new = lax.broadcasted_iota(jnp.int32, (*self.shape[:2], 1), 1) >= self.rows.repeats
        return is_new if weights is None else jnp.where(is_new, weights, jnp.zeros_like(weights))

    def signed_weights(self) -> Array | None:
        return (
            None
            if self.all_weights is None
            else self._read(self.all_weights, self.rows, Chunk(0, 1))
        )

    def has_negative(self) -> Array | None:
        """Whether each design has a negative weight, if it could."""
        if not self.is_weighted:
            return None
        flags = jnp.where(self.signed_weights() < 0, np.float32(1), 0)  # type: ignore[operator]
        return self.inward(largest(flags, 1).T > 0)

    @property
    def is_weighted(self) -> bool:
        return self.all_weights is not None and self.all_weights.dtype != bool

    def present(self, values: Array) -> Array:
        """With zeros in the rows that are out."""
        weights = self.weights()
        return values if weights is None else jnp.where(weights.astype(bool), values, 0)

    def scaled(self, values: Array) -> Array:
        """Times the root of each row's weight."""
        values = self.present(values)
        return values * jnp.sqrt(self.weights()) if self.is_weighted else values  # type: ignore[arg-type]

    def at(self, rows: Int[Array, "d r"]) -> tuple[Array, Array, Array | None]:
        """`X`, `Y` and the weights in some rows, which may differ from design to design."""
        index = jnp.asarray(rows)[..., None]
        return jax.tree.map(
            lambda a: jnp.take_along_axis(a, index, 1, mode="clip"),
            (self.X(), self.Y(), self.weights()),
        )

    def last_heaviest(self) -> Int[Array, "d 1"]:
        """The position of a row with the largest weight. `argmax` does not vectorise."""
        weights: Any = self.weights()
        is_top = weights == largest(weights, 1)[:, None] if self.is_weighted else weights
        return largest_magnitude(
            jnp.where(is_top, lax.broadcasted_iota(jnp.int32, is_top.shape, 1), 0), 1
        )

    def _read(self, array: Array, *inner: Chunk) -> Array:
        designs = self.designs if len(array) > 1 else Chunk(0, 1)
        starts, sizes, _ = zip(designs, *inner, strict=True)
        starts = tuple(np.int32(start) if isinstance(start, int) else start for start in starts)
        if all(isinstance(start, np.integer) for start in starts):
            part = lax.slice(array, starts, np.add(starts, sizes).tolist())
        else:
            part = lax.dynamic_slice(array, starts, sizes, allow_negative_indices=False)
        return jnp.broadcast_to(part, (self.designs.size, *sizes[1:]))


def lone_axes(d: int, m: int) -> tuple[int, ...]:
    return tuple(axis for axis, size in ((-2, m), (-1, d)) if size == 1)


def take(array: Array, index: Int[Array, "..."] | np.ndarray, axis: int = 0) -> Array:
    return jnp.take(array, index, axis=axis, mode="clip")


def typical_row(
    window: Window, sampled: bool = True
) -> tuple[Float[Array, " p"], Float[Array, " 1"]]:
    """A cheap point near the means, and exactly on them in a constant column."""
    d, n, _, _ = window.shape
    if window.all_weights is None:
        first = window.within(rows=Chunk(0, 1))
        X, Y = first.X(), first.Y()
    else:
        X, Y, top = window.at(window.last_heaviest())
        X, Y = (jnp.where(top.astype(bool), values, 0) for values in (X, Y))  # type: ignore[union-attr]
    if n > BLOCK_ROWS or not sampled:
        rows = slice(n // 16, None, n // 8) if sampled else slice(None)
        *some, weights = jax.tree.map(
            lambda a: a[:, rows], [window.X(), window.Y(), window.weights()]
        )
        share = jnp.full((d, some[0].shape[1], 1), 1 / some[0].shape[1], X.dtype)
        if weights is not None:
            share = weights.astype(X.dtype)
            share /= long_total(share, 1)[:, None] + top.astype(X.dtype) * int(sampled)  # type: ignore[union-attr]
        X, Y = (
            anchor + long_total(jnp.where(share > 0, share * (values - anchor), 0), 1)[:, None]
            for anchor, values in zip((X, Y), some, strict=True)
        )
    return window.inward((X.transpose(2, 1, 0), Y.transpose(1, 2, 0)))


def beside_rows(values: Float[Array, "c m d"]) -> Float[Array, "d 1 c*m"]:
    """In a window's order of axes. One of `c` and `m` is 1."""
    return values.transpose(2, 0, 1).reshape(values.shape[2], 1, -1)


def sum_over_rows[T](
    kernel: Callable[..., T], window: Window, given: Any, held: float, chunk: int
) -> T:
    """`kernel(window, given)`, which adds up its rows while it holds `held` numbers for each.

    The kernel's results, and what it is `given`, end in both axes `(m, d)`.
    """
    d, n, _, _ = window.shape
    rows = max(1, int(chunk / held) // BLOCK_ROWS) * BLOCK_ROWS

    def of_designs(designs: Chunk) -> T:
        own, part = (
            jax.tree.map(lambda a: designs.of(a, -1), window.outward(given)),
            window.within(designs=designs),
        )
        if n <= rows:
            return kernel(part, own)
        return map_chunks(
            lambda rows: each_number(Double.of, kernel(part.within(rows=rows), own)),
            n,
            rows,
            add=lambda a, b: each_number(operator.add, a, b),
            multiple=BLOCK_ROWS,
        )

    return window.inward(map_chunks(of_designs, d, int(chunk / (held * n)), axis=-1))


def in_blocks(values: Float[Array, "d n c"], axis: int = 1) -> Float[Array, "d blocks length c"]:
    """A copy in equal blocks of at most `BLOCK_ROWS`, filled up with zeros."""
    n, length = values.shape[axis], block_length(values.shape[axis])
    widths = [(0, -n % length * (i == axis)) for i in range(3)]
    values = lax.optimization_barrier(jnp.pad(values, widths))  # or each use works them out again
    return values.reshape(*values.shape[:axis], -(-n // length), length, *values.shape[axis + 1 :])


def sum_blocks(terms: Any, axis: int) -> Any:
    """A few in working precision, and more in double words."""
    if isinstance(terms, Double) or terms.shape[axis] <= 8:
        return total(terms, axis)
    return Double.of(terms).sum(axis).high
