"""One table of rows that many regressions draw on, as groups and windows do.

Each member is summed about one of its own rows, its *origin*. So with float64 off, float64 data
on the host need no common shift: they come in two words, and the origin comes off both.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg._arithmetic.double import Double, exact_sum, high
from jaxreg._arithmetic.reductions import largest
from jaxreg._inputs.arrays import rounded_to
from jaxreg._inputs.data import Given
from jaxreg._inputs.digits import in_two_words, is_wider
from jaxreg._jax.devices import whatever_the_sharding
from jaxreg._jax.records import replace
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.centring import from_products
from jaxreg._least_squares.problem import Method, Solution, Summed
from jaxreg._least_squares.products import Products
from jaxreg._least_squares.solve import solve
from jaxreg._least_squares.sums import Sums, reciprocal, stored
from jaxreg._model.moments import Moments
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior
from jaxreg._model.reduction import Independent, posed
from jaxreg._model.update import update

# What can be wrong with a row that counts. The worst of a member's rows is the member's.
NEGATIVE_WEIGHT, Y_NOT_FINITE, X_NOT_FINITE = 1, 2, 3


class Table(NamedTuple):
    """The rows. The lower words are None unless float64 data have been rounded."""

    X: Float[Array, "n p"]
    y: Float[Array, " n"]
    weights: Float[Array, " n"] | None
    X_low: Float[Array, "n p"] | None
    y_low: Float[Array, " n"] | None

    def joined(self, columns: Array | None) -> tuple[Array, Array | None]:
        """The words of `[X y]`, with zeros for the columns that are out."""

        def word(X: Any, y: Any) -> Array:
            X, y = (jnp.zeros_like(b) if a is None else a for a, b in ((X, self.X), (y, self.y)))
            X = X if columns is None else jnp.where(jnp.broadcast_to(columns, X.shape), X, 0)
            X = jnp.pad(X, [(0, 0)] * y.ndim + [(0, 1)])  # which fuses, unlike a concatenation
            is_last = jax.lax.broadcasted_iota(np.int32, X.shape, y.ndim) == X.shape[-1] - 1
            return jnp.where(is_last, y[..., None], X)

        is_split = self.X_low is not None or self.y_low is not None
        return word(self.X, self.y), word(self.X_low, self.y_low) if is_split else None


class Digits(NamedTuple):
    """Of each column, the response last. The second axis is 1 if the members share them."""

    eps: Float[Array, "p+1 members"]
    has_two_words: Bool[Array, "p+1 members"]


class Screened(NamedTuple):
    """Rows that are safe to sum. One whose values cannot be used has zeros, and no weight."""

    values: Double  # (r, p + 1), the response last
    weights: Float[Array, " r"]
    is_usable: Bool[Array, " r"]
    counts: Bool[Array, " r"]
    fault: Array

    def shifted(self, origins: Double) -> Double:
        gaps = exact_sum(self.values.high, -origins.high) + (self.values.low - origins.low)
        return gaps.map(lambda word: jnp.where(self.is_usable[..., None], word, 0))

    @property
    def log_weights(self) -> Array:
        return jnp.log(jnp.where(self.weights > 0, self.weights, 1))


def as_table(given: Given) -> tuple[Table, tuple[Digits, Digits]]:
    """`given.eps` may have a second axis, over members that came in different types."""
    rows, dtype = given.rows, given.dtype
    words, digits = [], []
    for values, eps in zip(rows[:2], given.eps, strict=True):
        eps, is_split = eps[:, None] if eps.ndim == 1 else eps, is_wider(values, dtype)
        split = in_two_words(values, dtype) if is_split else None
        words.append((split.high, split.low) if split else (rounded_to(values, dtype), None))
        digits.append(
            Digits(np.maximum(eps, np.finfo(dtype).eps).astype(dtype), (eps == 0) & is_split)
        )
    weights = rows.row_weights()
    (X, X_low), (y, y_low) = words
    table = Table(X, y, None if weights is None else weights.astype(dtype), X_low, y_low)
    return table, (digits[0], digits[1])


def of_each_response(
    function: Callable[..., Posterior], table: Table, digits: tuple[Digits, Digits], *shared: Any
) -> Posterior:
    """`function(table, digits, *shared)`. Several responses are the batch's second axis."""

    def of_all(table: Table, of_X: Digits, of_y: Digits, *shared: Any) -> Posterior:
        def of_one(table: Table, of_y: Digits) -> Posterior:
            return function(
                table, jax.tree.map(lambda *both: jnp.vstack(both), of_X, of_y), *shared
            )

        if table.y.ndim == 1:
            return of_one(table, of_y)
        has_own = table.weights is not None and table.weights.ndim == 2
        axes: Any = None, 1, 1 if has_own else None, None, 1
        return jax.vmap(of_one, (Table(*axes), 0), 1)(table, of_y)

    return whatever_the_sharding(of_all, table, *digits, *shared)


def screened(rows: Table, columns: Array | None) -> Screened:
    """The rows may have any leading axes."""
    leading, low = rows.joined(columns)
    low = jnp.zeros_like(leading) if low is None else low
    weights = jnp.ones_like(rows.y) if rows.weights is None else rows.weights
    counts, of_x = weights != 0, largest(jnp.abs(leading[..., :-1])) + jnp.abs(weights)
    fault = jnp.where(weights < 0, np.int32(NEGATIVE_WEIGHT), 0)
    fault = jnp.where(counts & ~jnp.isfinite(rows.y), Y_NOT_FINITE, fault)
    fault = jnp.where(counts & ~(of_x < jnp.inf), X_NOT_FINITE, fault)
    # A row of weight 0 stays, for the derivative in that weight, if its products cannot overflow.
    is_usable = jnp.where(
        counts, fault == 0, of_x + jnp.abs(rows.y) < float(jnp.finfo(leading.dtype).max) ** 0.4
    )
    values = Double(leading, low).map(lambda word: jnp.where(is_usable[..., None], word, 0))
    return Screened(values, jnp.where(is_usable, weights, 0), is_usable, counts, fault)


def pairs(q: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct pairs among `q` columns, and each entry's place among them."""
    first, second = np.triu_indices(q)
    place = np.zeros((q, q), np.int32)
    place[first, second] = place[second, first] = np.arange(len(first))
    return first, second, place


def member_sums(products: Any, origin: Double, units: Array, fault: Array, digits: Digits) -> Sums:
    """From the distinct `products` of the columns `[1, X, y]`, over their `units`.

    The members are the last axis of each argument, and of the result.
    """
    p, (eps, has_two_words) = len(units) - 2, digits
    x, y, place = slice(p), slice(p, None), pairs(p + 2)[2]
    found = stored(
        Products(*(products[at] for at in (place[:-1, :-1], place[:-1, -1], place[-1:, -1])))
    )
    own_units = units[:1], units[1:-1], units[-1:]
    sums = from_products(found, (origin[x], origin[y]), own_units, (eps[x], eps[y]))
    # Two words were rounded only once the origin was off, apart from the second word itself.
    error = accuracy.ROUNDINGS * jnp.finfo(units.dtype).eps * origin.high * reciprocal(units[1:])
    squares = high(products)[np.diagonal(place)[1:]] + sums.weight.high[None] * error**2
    squares = jax.lax.stop_gradient(squares)
    of_x, of_y = (
        replace(own, magnitude=jnp.where(has_two_words[at], squares[at], own.magnitude))
        for own, at in ((sums.x, x), (sums.y, y))
    )
    flags = {
        "x_is_finite": fault < X_NOT_FINITE,
        "y_is_finite": fault < Y_NOT_FINITE,
        "has_negative_weight": fault == NEGATIVE_WEIGHT,
    }
    return replace(sums, x=of_x, y=of_y, **flags).checked()


def plainly_summed(squares: Array, run: Array) -> Summed:
    """From the `squares` of `[1, X, y]` about the origins, and the longest `run` of additions."""
    return Summed(accuracy.run_error(run, squares.dtype), squares[1:-1], squares[-1:])


def one_pass_solution(sums: Sums, count: Double, summed: Summed, columns: Array | None) -> Solution:
    """Of one member by the first method, which says whether its plain sums are good enough."""
    return solve(replace(posed(sums, count, True, columns, Method.ONE_PASS), summed=summed))


def posteriors(
    sums: Sums,
    count: Double,
    log_weights: Array,
    prior: Prior,
    intercept: bool,
    columns: Any,
    summed: Summed | None = None,
) -> tuple[Posterior, Array]:
    """A batch, of the members along the last axis, and whether each is settled."""

    def of_member(one: Moments, summed: Summed | None) -> tuple[Posterior, Array]:
        if summed is None:
            return update(one, prior, intercept, columns)
        found = one_pass_solution(one._sums, one._count, summed, mask_of(columns))
        own = found if intercept and not isinstance(columns, Independent) else None
        post, is_settled = update(one, prior, intercept, columns, own, Method.ONE_PASS)
        return post, is_settled & found.is_settled

    batch = Moments(count, Double.of(log_weights), sums, None, count.high.dtype.name, None, None)
    return jax.vmap(of_member, -1)(batch, summed)


def with_ones(values: Any) -> Any:
    """With a first column of ones, in one word or in two."""
    if isinstance(values, Double):
        return Double(with_ones(values.high), jnp.pad(values.low, ((0, 0), (0, 0), (1, 0))))
    return jnp.pad(values, ((0, 0), (0, 0), (1, 0)), constant_values=1)


def mask_of(columns: Any) -> Array | None:
    """`columns="independent"` reads them all."""
    return None if isinstance(columns, Independent) else columns
