"""The rows of one regression, and sums over them in blocks that fit the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import largest_magnitude, total
from jaxreg._jax.chunks import chunk_values
from jaxreg._jax.records import record

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int, Shaped

Words = TypeVar("Words", "Array", Double)

# The longest run of plain additions. Rounding grows with it, and exact sums need 8 spare bits.
BLOCK_ROWS = 256


def take(array: Array, index: Int[Array, "..."] | np.ndarray) -> Array:
    """A gather, which XLA fuses into its consumer better than it does a dynamic slice."""
    return jnp.take(array, index, axis=0, mode="clip")


@record
class Rows:
    """A design and `m` responses. Weights are absent, boolean, or numbers.

    A negative weight fails the fit elsewhere. Here it only has to leave the sums finite.
    """

    X: Float[Array, "n p"]
    Y: Float[Array, "n m"]
    weights: Shaped[Array, " n"] | None

    def pick(self, index: Int[Array, " r"] | np.ndarray) -> Rows:
        return jax.tree.map(lambda leaf: take(leaf, index), self)

    def between(self, start: int, stop: int) -> Rows:
        return jax.tree.map(lambda leaf: leaf[start:stop], self)

    def padded(self, n: int) -> Rows:
        """With rows that are out, to make `n` in all."""
        extra = n - len(self.X)
        if not extra:
            return self
        X, Y = (jnp.pad(values, ((0, extra), (0, 0))) for values in (self.X, self.Y))
        if self.weights is None:
            return Rows(X, Y, jnp.arange(n) < len(self.X))
        return Rows(X, Y, jnp.pad(self.weights, (0, extra)))

    def split(self, blocks: int) -> Rows:
        length = len(self.X) // blocks
        return jax.tree.map(lambda leaf: leaf.reshape(blocks, length, *leaf.shape[1:]), self)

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
        return jnp.abs(self.weights)

    def heaviest(self) -> Int[Array, ""]:
        """The position of a row with the largest weight. `argmax` does not vectorise."""
        assert self.weights is not None
        is_top = self.weights == self.weights.max() if self.weighted else self.weights
        positions = jnp.where(is_top, lax.iota(jnp.int32, len(is_top)), 0)
        return largest_magnitude(positions, axis=0)

    def scaled(self, values: Array) -> Array:
        """`values` times the root of each row's weight."""
        if not self.weighted:
            return self.present(values)
        return self.present(values) * self._beside(jnp.sqrt(self.precisions()), values)

    @staticmethod
    def _beside(column: Array, values: Array) -> Array:
        return column.reshape(-1, *[1] * (values.ndim - 1))


class Columns(NamedTuple):
    """The predictors and one response, each as an array of its own."""

    values: list[Float[Array, "blocks length"]]
    weights: Shaped[Array, "blocks length"] | None

    def factors(self, values: list[Array]) -> list[Array]:
        """A one and `values`, times the root of each row's weight, which may hide a NaN."""
        values = [jnp.ones_like(self.values[-1]), *values]
        if self.weights is None:
            return values
        present, zero = self.weights.astype(bool), jnp.zeros_like(values[0])
        values = [lax.select(present, z, zero) for z in values]
        if self.weights.dtype == bool:
            return values
        root = jnp.sqrt(jnp.abs(self.weights))
        return [root, *(lax.mul(root, z) for z in values[1:])]


def block_length(n: int) -> int:
    """Rows in each of the fewest equal blocks that cover `n`."""
    return -(-n // -(-n // BLOCK_ROWS))


def block_columns(rows: Rows, together: int) -> tuple[list[Columns], Rows | None]:
    """Each column cut into equal blocks, as slices that XLA never copies, and any rows left over.

    The rows are dealt out in turn to `together` parts, each with at most `BLOCK_ROWS` to a block.
    """
    n, p = rows.X.shape
    steps = n // together
    length = steps // -(-steps // BLOCK_ROWS)
    covered = n - n % (length * together)

    def column(values: Array, first: int, j: int) -> Array:
        taken = lax.slice(values, (first, j), (covered, j + 1), (together, 1))
        return lax.reshape(taken, (len(taken) // length, length))

    parts = [
        Columns(
            [column(rows.X, first, j) for j in range(p)] + [column(rows.Y, first, 0)],
            None if rows.weights is None else column(rows.weights[:, None], first, 0),
        )
        for first in range(together)
    ]
    return parts, rows.between(covered, n) if covered < n else None


def sum_leading(terms: Words) -> Words:
    if isinstance(terms, Double):
        return terms.sum(0)
    return total(terms, 0) if len(terms) <= 8 else Double.of(terms).sum(0).high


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
        return sum_leading(jax.vmap(total_of)(prepared.reshape(blocks, length, -1)))

    if steps == 1:
        # A reshape fuses with the gather that chose these rows. A second gather does not.
        padded = rows.padded(covered)
        if prepare:
            return of_prepared(padded)
        return sum_leading(jax.vmap(total_of)(padded.split(blocks)))

    def at(index: Array) -> Rows:
        return rows.pick(index) if steps * covered == n else rows.pick(index).only(index < n)

    def chunk(start: Array) -> Words:
        index = start + lax.iota(jnp.int32, covered)
        if prepare:
            return of_prepared(at(index))
        return sum_leading(
            jax.vmap(lambda index: total_of(at(index)))(index.reshape(blocks, length))
        )

    return sum_leading(lax.map(chunk, lax.iota(jnp.int32, steps) * covered))
