"""Weighted means and centred cross-products: how they come from rows, and how they combine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._arithmetic.double import Double, exact_sum, power_of_two_above
from jaxreg._arithmetic.reductions import joined, largest, largest_magnitude, total
from jaxreg._jax.records import choose, record
from jaxreg._least_squares.products import exact_products, partners, products, squares
from jaxreg._least_squares.rows import BLOCK_ROWS, Rows

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@record
class Sums:
    """Of the columns `[X Y]`. `scatter` is tall (see `products`), and square for one response.

    Column `j` enters `scatter` divided by `unit[j]`, a power of two, so that no square overflows.
    """

    weight: Double
    mean: Double
    scatter: Double
    unit: Float[Array, " p+m"]

    def root_mean(self) -> Array:
        """The mean as one more row of the data: `√weight * mean / unit`."""
        return jnp.sqrt(self.weight.value) * self.mean.value / self.unit

    def norms(self) -> Array:
        return jnp.sqrt(jnp.abs(squares(self.scatter.high)))

    def uncentred_norms(self) -> Array:
        return jnp.sqrt(jnp.abs(squares(self.scatter.high)) + self.root_mean() ** 2)

    def is_finite(self) -> Array:
        return (
            total(squares(self.scatter.high) * 0 + self.mean.high * 0) + self.weight.high < jnp.inf
        )

    def select(self, predictors: Sequence[int]) -> Sums:
        """These predictors, in this order, and the response."""
        at = np.array([*predictors, len(self.unit) - 1])
        return Sums(self.weight, self.mean[at], self.scatter[np.ix_(at, at)], self.unit[at])

    def for_model(self, intercept: bool) -> tuple[Double, Double]:
        """The model's centre, which is zero without an intercept, and the products about it."""
        mean = self.mean.map(lambda word: word / self.unit)
        if intercept:
            return mean, self.scatter
        about_zero = self.scatter + outer(
            mean * self.weight[None], mean, self.scatter.high.shape[1]
        )
        return mean.map(jnp.zeros_like), about_zero

    @staticmethod
    def empty(columns: int, dtype: np.dtype) -> Sums:
        zeros = [Double.of(jnp.zeros((columns,) * rank, dtype)) for rank in range(3)]
        return Sums(*zeros, jnp.ones(columns, dtype))  # type: ignore[call-arg, arg-type]


def typical_row(rows: Rows) -> Float[Array, " p+m"]:
    """A cheap point near the mean, and exactly on it in a constant column."""
    n = len(rows.X)
    if rows.weights is None:
        anchor = joined(rows.X[0], rows.Y[0])
    else:
        heaviest = rows.pick(rows.heaviest()[None])
        anchor = heaviest.present(joined(heaviest.X, heaviest.Y))[0]
    if n <= BLOCK_ROWS:
        return anchor
    some = rows.pick(np.linspace(0, n - 1, 8).astype(np.int32))
    offsets = jnp.concatenate([some.X, some.Y], axis=1) - anchor[None, :]
    if some.weights is None:
        return anchor + total(offsets, axis=0) / len(offsets)
    share, top = (jnp.abs(part.weights).astype(anchor.dtype) for part in (some, heaviest))  # type: ignore[arg-type]
    share /= share.sum() + top
    return anchor + jnp.sum(some.present(share[:, None] * offsets), axis=0)


def plain_sums(
    rows: Rows, shift: Float[Array, " p+m"], fused: bool
) -> tuple[Sums, Float[Array, " p+m"]]:
    """The sums in working precision, and the column norms that scale their rounding errors."""
    raw = products(rows, shift, fused)
    weight, totals = raw[0, 0], raw[1:, 0]
    pull = totals * lax.rsqrt(weight)
    scatter = raw[1:, 1:] - pull[:, None] * partners(pull, raw.shape[1] - 1)
    mean = exact_sum(shift, totals / weight)
    sums = Sums(Double.of(weight), mean, Double.of(scatter), jnp.ones_like(shift))
    return sums, jnp.sqrt(squares(raw)[1:])


def exact_sums(rows: Rows, shift: Float[Array, " p+m"]) -> Sums:
    """The sums in double words, at any scale. `shift` is a point among the rows."""
    units = _units(rows, shift)
    raw = exact_products(rows, shift, units)
    weight, totals = raw[0, :1], raw[1:, 0]
    offset = totals / _or_one(weight)
    scatter = raw[1:, 1:] - outer(totals, offset, raw.high.shape[1] - 1)
    mean = offset.map(lambda word: word * (units[1:] / units[0])) + shift
    return Sums(weight[0].map(lambda word: word * units[0] * units[0]), mean, scatter, units[1:])


def outer(left: Double, right: Double, width: int) -> Double:
    return left[:, None] * right.map(lambda word: partners(word, width))


def combine(a: Sums, b: Sums) -> Sums:
    """The sums of two sets of rows together, by Chan's update. Either may be empty."""
    a, b = choose(a.weight.high >= b.weight.high, (a, b), (b, a))  # step from the heavier one
    weight = a.weight + b.weight
    share = (b.weight / _or_one(weight))[None]
    gap = b.mean - a.mean
    pull = a.weight[None] * share
    spreads = [sums.unit * sums.norms() for sums in (a, b)] + [abs(gap.high) * jnp.sqrt(pull.high)]
    unit = unit_for(jnp.stack(spreads).max(0), a.mean.high * jnp.sqrt(weight.high))
    step = gap.map(lambda word: word / unit)
    between = outer(step * pull, step, len(unit))
    return Sums(weight, a.mean + gap * share, _in_unit(a, unit) + _in_unit(b, unit) + between, unit)


def unit_for(spread: Array, offset: Array | float = 0.0) -> Array:
    """A power of two above `spread`, in which `offset` too can be squared."""
    size = lax.stop_gradient(jnp.maximum(spread, jnp.abs(offset) * jnp.finfo(spread.dtype).eps))
    return jnp.where(size == 0, 1, power_of_two_above(size))


def _or_one(weight: Double) -> Double:
    return choose(weight.high > 0, weight, Double.of(jnp.ones_like(weight.high)))


def _in_unit(sums: Sums, unit: Array) -> Double:
    ratio = sums.unit / unit
    return sums.scatter.map(lambda word: word * ratio[:, None] * ratio[None, :])


def _units(rows: Rows, shift: Array) -> Array:
    """A power of two above every scaled value of each column of `[1, X - shift, Y - shift]`."""
    p = rows.X.shape[1]
    constant = jnp.sqrt(largest(rows.precisions())) if rows.weighted else jnp.ones((), shift.dtype)
    spread = [
        largest_magnitude(rows.scaled(shifted), axis=0)
        for shifted in (rows.X - shift[None, :p], rows.Y - shift[None, p:])
    ]
    return jnp.append(unit_for(constant), unit_for(jnp.concatenate(spread), constant * shift))
