"""The rows of one regression, and sums over them in blocks that fit the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._numerics.devices import Spread
from jaxreg._numerics.double import Double
from jaxreg._numerics.fused import total
from jaxreg._numerics.pytree import record, unchecked

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int, Shaped

T = TypeVar("T")
Words = TypeVar("Words", "Array", Double)

# The longest run of plain additions. Rounding grows with it, and exact sums need 8 spare bits.
BLOCK_ROWS = 256


def chunk_values() -> int:
    """How many numbers one step of a loop should hold: a CPU's cache, or enough to fill a GPU."""
    return 3 * 2**18 if jax.default_backend() == "cpu" else 2**26


def take(array: Array, index: Int[Array, "..."] | np.ndarray, axis: int = 0) -> Array:
    """A gather, which XLA fuses into its consumer better than it does a dynamic slice."""
    return jnp.take(array, index, axis=axis, mode="clip")


@record
class Rows:
    """A design and `m` responses. Weights are absent, boolean, or not negative."""

    X: Float[Array, "n p"]
    Y: Float[Array, "m n"]
    weights: Shaped[Array, " n"] | None

    @staticmethod
    def axes(X: int | None, Y: int | None, weights: int | None) -> Rows:
        """An axis for each array, to map over."""
        return unchecked(Rows, X=X, Y=Y, weights=weights)

    def pick(self, index: Int[Array, " r"] | np.ndarray) -> Rows:
        weights = None if self.weights is None else take(self.weights, index)
        return Rows(take(self.X, index), take(self.Y, index, axis=1), weights)

    def padded(self, n: int) -> Rows:
        """With rows that are out, to make `n` in all."""
        extra = n - len(self.X)
        if not extra:
            return self
        X, Y = jnp.pad(self.X, ((0, extra), (0, 0))), jnp.pad(self.Y, ((0, 0), (0, extra)))
        if self.weights is None:
            return Rows(X, Y, jnp.arange(n) < len(self.X))
        return Rows(X, Y, jnp.pad(self.weights, (0, extra)))

    def split(self, blocks: int) -> Rows:
        (n, p), m = self.X.shape, len(self.Y)
        weights = None if self.weights is None else self.weights.reshape(blocks, -1)
        return Rows(self.X.reshape(blocks, n // blocks, p), self.Y.reshape(m, blocks, -1), weights)

    def only(self, wanted: Shaped[Array, " n"]) -> Rows:
        weights = (
            wanted if self.weights is None else self.weights * wanted.astype(self.weights.dtype)
        )
        return Rows(self.X, self.Y, weights)

    def present(self, values: Array) -> Array:
        """`values`, which has a row for each row here, with zeros in the rows that are out."""
        if self.weights is None:
            return values
        return jnp.where(self._beside(self.weights.astype(bool), values), values, 0)

    @property
    def weighted(self) -> bool:
        return self.weights is not None and self.weights.dtype != bool

    def precisions(self) -> Array:
        """The weights of rows that are `weighted`."""
        assert self.weights is not None
        return self.weights

    def scaled(self, values: Array) -> Array:
        """`values` times the root of each row's weight."""
        if not self.weighted:
            return self.present(values)
        return self.present(values) * self._beside(jnp.sqrt(self.precisions()), values)

    @staticmethod
    def _beside(column: Array, values: Array) -> Array:
        return column.reshape(-1, *[1] * (values.ndim - 1))


def block_length(n: int) -> int:
    """Rows in each of the fewest equal blocks that cover `n`."""
    return -(-n // -(-n // BLOCK_ROWS))


def sum_blocks(
    total_of: Callable[[Any], Words],
    rows: Rows,
    values_per_row: int,
    prepare: Callable[[Rows], Array] | None = None,
) -> Words:
    """Add up `total_of` over blocks of rows, holding only a chunk of them at a time.

    If given, `prepare` turns a whole chunk into one array, and `total_of` gets blocks of that.
    """
    n = len(rows.X)
    if n <= BLOCK_ROWS:
        return total_of(prepare(rows) if prepare else rows)
    length = block_length(n)
    blocks = -(-n // length)
    steps = -(-blocks // max(1, chunk_values() // (length * values_per_row)))
    blocks = -(-blocks // steps)
    covered = blocks * length

    def of_prepared(chunk: Rows) -> Words:
        prepared = lax.optimization_barrier(prepare(chunk))  # type: ignore[misc]
        return _sum_leading(jax.vmap(total_of)(prepared.reshape(blocks, length, -1)))

    if (
        steps == 1
    ):  # a reshape fuses with the gather that chose these rows; a second gather does not
        padded = rows.padded(covered)
        if prepare:
            return of_prepared(padded)
        return _sum_leading(jax.vmap(total_of, (Rows.axes(0, 1, 0),))(padded.split(blocks)))

    def at(index: Array) -> Rows:
        return rows.pick(index) if steps * covered == n else rows.pick(index).only(index < n)

    def chunk(start: Array) -> Words:
        index = start + lax.iota(jnp.int32, covered)
        if prepare:
            return of_prepared(at(index))
        return _sum_leading(
            jax.vmap(lambda index: total_of(at(index)))(index.reshape(blocks, length))
        )

    return _sum_leading(lax.map(chunk, lax.iota(jnp.int32, steps) * covered))


def map_rows(function: Callable[..., T], *arrays: Any) -> T:
    """`function`, which treats each row by itself, on a chunk of the rows at a time."""
    n = len(arrays[0])
    steps = -(-arrays[0].size * 6 // chunk_values())
    if steps <= 1 or Spread(arrays).devices > 1:
        return function(*arrays)
    size = -(-n // steps)
    index = lax.iota(jnp.int32, steps * size).reshape(steps, size)
    done = lax.map(lambda at: function(*jax.tree.map(lambda a: take(a, at), arrays)), index)
    return jax.tree.map(lambda a: a.reshape(steps * size, *a.shape[2:])[:n], done)


def map_columns(function: Callable[[Array], T], Y: Float[Array, "n m"]) -> T:
    """`function`, which gives a row for each column, on a chunk of the columns at a time."""
    n, m = Y.shape
    size = max(chunk_values() // (4 * n + 1), 256)
    if m < 2 * size or Spread(Y).devices > 1:
        return function(Y)
    starts = np.arange(0, m, size, dtype=np.int32)  # the last chunk slides back to fit
    done = lax.map(lambda start: function(lax.dynamic_slice_in_dim(Y, start, size, axis=1)), starts)

    def joined(chunks: Array) -> Array:
        rows = chunks.reshape(len(starts) * size, *chunks.shape[2:])
        return jnp.concatenate([rows[: starts[-1]], rows[starts[-1] - m :]])

    return jax.tree.map(joined, done)


def _sum_leading(terms: Words) -> Words:
    if isinstance(terms, Double):
        return terms.sum(0)
    return total(terms, 0) if len(terms) <= 8 else Double.of(terms).sum(0).high
