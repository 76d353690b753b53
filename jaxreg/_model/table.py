"""One table of rows that many regressions draw on, as groups and windows do.

Each member is summed about one of its own rows, its *anchor*. So float64 data on the host need no
common origin with float64 off: they come in two words, and the anchor comes off both.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._arithmetic.double import Double, exact_sum
from jaxreg._arithmetic.reductions import largest
from jaxreg._inputs.arrays import rounded_to
from jaxreg._inputs.data import Given
from jaxreg._inputs.digits import in_two_words, is_wider
from jaxreg._jax.devices import whatever_the_sharding
from jaxreg._jax.records import replace
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.centring import from_exact_products
from jaxreg._least_squares.products import Products
from jaxreg._least_squares.sums import Sums, diagonal, reciprocal
from jaxreg._model.moments import Moments
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior
from jaxreg._model.update import update

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

# What can be wrong with a row that counts. The worst of a member's rows is the member's.
NEGATIVE_WEIGHT, Y_NOT_FINITE, X_NOT_FINITE = 1, 2, 3


class Table(NamedTuple):
    """The rows. The lower words are None unless float64 data have been rounded."""

    X: Float[Array, "n p"]
    y: Float[Array, " n"]
    weights: Float[Array, " n"] | None
    X_low: Float[Array, "n p"] | None
    y_low: Float[Array, " n"] | None


class Digits(NamedTuple):
    """Of each column, the response last."""

    eps: Float[Array, " p+1"]
    has_two_words: Bool[Array, " p+1"]


class Screened(NamedTuple):
    """Rows that are safe to sum. One whose values cannot be used has zeros, and no weight."""

    values: Double  # (r, p + 1), the response last
    weights: Float[Array, " r"]
    is_usable: Bool[Array, " r"]
    counts: Bool[Array, " r"]
    fault: Array

    def shifted(self, anchors: Double) -> Double:
        gaps = exact_sum(self.values.high, -anchors.high) + (self.values.low - anchors.low)
        return gaps.map(lambda word: jnp.where(self.is_usable[..., None], word, 0))

    @property
    def log_weights(self) -> Array:
        return jnp.log(jnp.where(self.weights > 0, self.weights, 1))


def as_table(given: Given) -> tuple[Table, tuple[Digits, Digits]]:
    rows, dtype = given.rows, given.dtype
    words, digits = [], []
    for values, eps in zip(rows[:2], given.eps, strict=True):
        is_split = is_wider(values, dtype)
        split = in_two_words(values, dtype) if is_split else None
        words.append((split.high, split.low) if split else (rounded_to(values, dtype), None))
        digits.append(
            Digits(np.maximum(eps, np.finfo(dtype).eps).astype(dtype), (eps == 0) & is_split)
        )
    weights = rows.row_weights()
    (X, X_low), (y, y_low) = words
    return Table(X, y, None if weights is None else weights.astype(dtype), X_low, y_low), (
        digits[0],
        digits[1],
    )


def of_each_response(
    function: Callable[..., Posterior], table: Table, digits: tuple[Digits, Digits], *shared: Any
) -> Posterior:
    """`function(table, digits, *shared)`. Several responses are the batch's second axis."""

    def of_all(table: Table, of_X: Digits, of_y: Digits, *shared: Any) -> Posterior:
        def of_one(table: Table, of_y: Digits) -> Posterior:
            return function(table, jax.tree.map(jnp.append, of_X, of_y), *shared)

        if table.y.ndim == 1:
            return of_one(table, of_y)
        axes: Any = None, 1, 1 if np.ndim(table.weights) == 2 else None, None, 1
        return jax.vmap(of_one, (Table(*axes), 0), 1)(table, of_y)

    return whatever_the_sharding(of_all, table, *digits, *shared)


def screened(rows: Table, columns: Array | None) -> Screened:
    """The rows may have any leading axes."""

    def joined(X: Array, y: Array) -> Array:
        X = X if columns is None else jnp.where(jnp.broadcast_to(columns, X.shape), X, 0)
        return jnp.concatenate([X, y[..., None]], axis=-1)

    high, weights = (
        joined(rows.X, rows.y),
        jnp.ones_like(rows.y) if rows.weights is None else rows.weights,
    )
    lows = ((rows.X_low, rows.X), (rows.y_low, rows.y))
    low = joined(*(jnp.zeros_like(like) if word is None else word for word, like in lows))
    counts, of_x = weights != 0, largest(jnp.abs(high[..., :-1])) + jnp.abs(weights)
    fault = jnp.where(weights < 0, np.int32(NEGATIVE_WEIGHT), 0)
    fault = jnp.where(counts & ~jnp.isfinite(rows.y), Y_NOT_FINITE, fault)
    fault = jnp.where(counts & ~(of_x < jnp.inf), X_NOT_FINITE, fault)
    # A row of weight 0 stays, for the derivative in that weight, if its products cannot overflow.
    is_usable = jnp.where(
        counts, fault == 0, of_x + jnp.abs(rows.y) < float(jnp.finfo(high.dtype).max) ** 0.4
    )
    values = Double(high, low).map(lambda word: jnp.where(is_usable[..., None], word, 0))
    return Screened(values, jnp.where(is_usable, weights, 0), is_usable, counts, fault)


def pairs(q: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct pairs among `q` columns, and each entry's place among them."""
    first, second = np.triu_indices(q)
    place = np.zeros((q, q), np.int32)
    place[first, second] = place[second, first] = np.arange(len(first))
    return first, second, place


def member_sums(
    products: Double, anchor: Double, units: Array, fault: Array, digits: Digits
) -> Sums:
    """From the distinct `products` of one member's columns `[1, X, y]`, over their `units`."""
    p = len(units) - 2
    square = products[pairs(p + 2)[2]]
    found = Products(square[:-1, :-1], square[:-1, -1], square[-1:, -1])
    x, y = slice(p), slice(p, None)
    sums = from_exact_products(
        found,
        (anchor[x], anchor[y]),
        (units[:1], units[1:-1], units[-1:]),
        (digits.eps[x], digits.eps[y]),
    )
    # Two words were rounded only once the anchor was off, apart from the second word itself.
    lost = accuracy.ROUNDINGS * jnp.finfo(units.dtype).eps * anchor.high * reciprocal(units[1:])
    near = jax.lax.stop_gradient(diagonal(square.high)[1:] + sums.weight.high * lost**2)
    of_x, of_y = (
        replace(own, magnitude=jnp.where(digits.has_two_words[at], near[at], own.magnitude))
        for own, at in ((sums.x, x), (sums.y, y))
    )
    flags = {
        "x_is_finite": fault < X_NOT_FINITE,
        "y_is_finite": fault < Y_NOT_FINITE,
        "has_negative_weight": fault == NEGATIVE_WEIGHT,
    }
    return replace(sums, x=of_x, y=of_y, **flags).checked()


def member_posterior(
    sums: Sums, count: Double, log_weights: Array, prior: Prior, intercept: bool, columns: Any
) -> Posterior:
    moments = Moments(count, Double.of(log_weights), sums, None, count.high.dtype.name, None, None)
    return update(moments, prior, intercept, columns)[0]


def mask_of(columns: Any) -> Array | None:
    """`columns="independent"` reads them all."""
    return columns if isinstance(columns, jax.Array | np.ndarray) else None
