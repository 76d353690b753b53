"""The sufficient statistics of a regression, and how pieces of data add up."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import reduce_each
from jaxreg._inputs.arrays import as_parameters, known, require
from jaxreg._inputs.data import Data, as_data
from jaxreg._jax.chunks import chunked_under_vmap, map_responses
from jaxreg._jax.devices import fold, from_all, whatever_the_sharding
from jaxreg._jax.records import choose, record, show
from jaxreg._least_squares.factor import Factor
from jaxreg._least_squares.methods import Solution
from jaxreg._least_squares.rows import Rows
from jaxreg._least_squares.sums import Sums, combine
from jaxreg._least_squares.tangents import solve_rows
from jaxreg._model.batch import each_member
from jaxreg._model.rounding import tie_rate
from jaxreg._model.status import Status, first_fault

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float, Int

T = TypeVar("T")


@record
class Moments:
    """All that a posterior needs from the rows of `[X y]`, in a size that does not depend on `n`.

    Sums are held in two words each. If a row was not finite, or a weight negative, the statistics
    are NaN and `posterior` reports it.
    """

    _count: Double
    _sums: Sums
    _log_weights: Double
    _ties: Float[Array, " p+1"]  # see rounding.tie_rate
    _fault: Int[Array, ""]
    _suits_intercept: Bool[Array, ""]  # False if only checked for a model without one

    @staticmethod
    def empty(p: int, dtype: Any = float) -> Moments:
        """The moments of no rows of `p` predictors: the start of a `lax.scan`."""
        return moments(np.empty((0, p), dtype), np.empty(0, dtype))

    @property
    def count(self) -> Float[Array, ""]:
        """The number of rows that count."""
        return self._count.value

    @property
    def mean(self) -> Float[Array, " p+1"]:
        """The weighted mean of each predictor, and last of the response."""
        return _describe(self)[0]

    @property
    def covariance(self) -> Float[Array, "p+1 p+1"]:
        """The weighted mean of centred products, times `n / (n - 1)`."""
        return _describe(self)[1]

    @property
    def correlation(self) -> Float[Array, "p+1 p+1"]:
        """NaN in the row and column of a constant."""
        return _describe(self)[2]

    @property
    def _predictors(self) -> int:
        return self._ties.shape[-1] - 1

    def _select(self, predictors: Sequence[int]) -> Moments:
        ties = self._ties[np.array([*predictors, -1])]
        return dataclasses.replace(self, _sums=self._sums.select(predictors), _ties=ties)

    def __repr__(self) -> str:
        return show(self, "count", "mean")


def moments(
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> Moments:
    """Reduce rows to their moments. The arguments are those of `fit`, and any `n` will do.

    Inside `jax.shard_map`, `axis_name` merges the rows of all the devices along that axis.

    >>> print(jaxreg.moments([1, 2, 3], [2, 4, 9]).mean)
    [2. 5.]
    """
    own = _moments(as_data(X, y, weights, mask))
    return own if axis_name is None else fold(_merge, from_all(own, axis_name))


def merge(first: Moments, *others: Moments) -> Moments:
    """The moments of all the pieces' rows together. One piece may be shared by a batch.

    >>> both = jaxreg.merge(jaxreg.moments([1, 2], [2, 4]), jaxreg.moments([3], [9]))
    >>> print(both.count, both.mean)
    3.0 [2. 5.]
    """
    pieces = [
        as_moments(piece, "merge(moments(X1, y1), moments(X2, y2))") for piece in (first, *others)
    ]
    kinds = {(piece._predictors, piece._ties.dtype.name) for piece in pieces}
    if len(kinds) > 1:
        found = " and ".join(f"{p} in {dtype}" for p, dtype in sorted(kinds))
        raise ValueError(f"Pieces must have the same predictors and floating type. Got {found}.")
    batches = {piece._fault.shape for piece in pieces} - {()}
    if len(batches) > 1:
        raise ValueError(f"Batches of moments must have one shape. Got {sorted(batches)}.")
    return functools.reduce(_merge, pieces)


def discount(moments: Moments, factor: ArrayLike) -> Moments:
    """Forget: every row so far counts as `factor` of a row, in the count as well as the sums.

    >>> print(jaxreg.discount(jaxreg.moments([1, 2], [2, 4]), 0.75).count)
    1.5
    """
    (kept,) = as_parameters(factor=factor)
    if kept.ndim:
        raise ValueError("factor must be one number, as in discount(moments, 0.99).")
    valid = (known(kept) >= 0) & (known(kept) <= 1)
    require(valid, "factor must lie from 0 to 1, as in discount(moments, 0.99).", factor=factor)
    return _discount(as_moments(moments, "discount(moments(X, y), 0.99)"), kept)


def as_moments(value: Any, example: str) -> Moments:
    if not isinstance(value, Moments):
        raise TypeError(f"Expected Moments, as in {example}. Got {type(value).__name__}.")
    return value


def each_response(function: Callable[[Data, Any], T], data: Data, shared: Any = None) -> T:
    """`function(data, shared)` for each column of `y`."""

    def of_columns(rest: tuple[Data, Any], Y: Array) -> T:
        return jax.vmap(lambda y: function(rest[0]._replace(y=y), rest[1]), in_axes=1)(Y)

    def of_all(data: Data, shared: Any) -> T:
        if data.y.ndim == 2:
            return map_responses(of_columns, (data, shared), data.y)
        return chunked_under_vmap(function, held=6 * (data.X.shape[1] + 1) ** 2)(data, shared)

    return whatever_the_sharding(of_all, data, shared)


def reduce_rows(
    data: Data, intercept: bool, solve: Callable[..., Solution] = solve_rows
) -> tuple[Moments, Factor]:
    """The moments of one response, and the least-squares solution that vouched for them."""
    X, y, weights = data.X, data.y, data.row_weights()
    if not len(X):
        X, y, weights = jnp.pad(X, ((0, 1), (0, 0))), jnp.pad(y, (0, 1)), jnp.zeros(1, bool)
    count, negative, log_weights = _tally_weights(weights, X)
    solution = solve(intercept, X, y, weights)
    finite = solution.sums.is_finite()
    reduced = Moments(
        _count=_in_two_words(count, X.dtype),
        _sums=choose(finite, solution.sums, Sums.empty(X.shape[1] + 1, X.dtype)),
        _log_weights=Double.of(log_weights),
        _ties=tie_rate(lax.stop_gradient(Rows(X, y[:, None], weights))),
        _fault=first_fault({Status.NON_FINITE: ~finite, Status.NEGATIVE_WEIGHT: negative}),
        _suits_intercept=solution.in_double_words | intercept,
    )
    return reduced, solution.factor


@jax.jit
def _moments(data: Data) -> Moments:
    return each_response(lambda one, _: reduce_rows(one, intercept=True)[0], data)


@jax.jit
def _merge(a: Moments, b: Moments) -> Moments:
    if a._fault.shape != b._fault.shape:
        batch, shared = (a, b) if a._fault.shape else (b, a)
        return each_member(lambda one: merge_pair(one, shared), batch._fault.shape, batch)
    return each_member(merge_pair, a._fault.shape, a, b)


def merge_pair(a: Moments, b: Moments) -> Moments:
    count, sums = a._count + b._count, combine(a._sums, b._sums)
    weight = sums.weight.high
    share = lax.stop_gradient(b._sums.weight.high / jnp.where(weight > 0, weight, 1))
    faults = {
        fault: (a._fault == fault) | (b._fault == fault)
        for fault in (Status.NON_FINITE, Status.NEGATIVE_WEIGHT)
    }
    faults[Status.NON_FINITE] |= ~sums.is_finite()
    return Moments(
        _count=count,
        _sums=sums,
        _log_weights=a._log_weights + b._log_weights,
        _ties=a._ties + share * (b._ties - a._ties),
        _fault=first_fault(faults),
        _suits_intercept=a._suits_intercept & b._suits_intercept,
    )


@jax.jit
def _discount(batch: Moments, factor: Array) -> Moments:
    valid = (factor >= 0) & (factor <= 1)
    factor = jnp.where(valid, factor, 1).astype(batch._ties.dtype)

    def fade(amount: Double) -> Double:
        return amount * jnp.broadcast_to(factor, amount.high.shape)

    sums = batch._sums
    return dataclasses.replace(
        batch,
        _count=fade(batch._count),
        _sums=dataclasses.replace(sums, weight=fade(sums.weight), scatter=fade(sums.scatter)),
        _log_weights=fade(batch._log_weights),
        _fault=jnp.where(valid, batch._fault, jnp.int8(Status.NON_FINITE)),
    )


def _tally_weights(weights: Array | None, X: Array) -> tuple[Array | int, Array | bool, Array]:
    """How many rows count, whether a weight is negative, and the sum of the weights' logs."""
    log_weights = jnp.zeros((), X.dtype)
    if weights is None:
        return len(X), False, log_weights
    numbers = lax.stop_gradient(weights.astype(X.dtype))
    flags = [flag.astype(jnp.int32) for flag in (numbers != 0, numbers < 0)]
    count, negatives = reduce_each(flags, lax.add, axis=0)
    if weights.dtype != bool:
        log_weights = jnp.log(jnp.where((weights > 0) & (weights < jnp.inf), weights, 1)).sum()
    return count, negatives > 0, log_weights


def _in_two_words(rows: int | Array, dtype: np.dtype) -> Double:
    """Exactly, where one float32 would stall at 2²⁴."""
    whole = jnp.asarray(rows, jnp.int32)
    high = whole.astype(dtype)
    return Double(high, (whole - high.astype(jnp.int32)).astype(dtype))


@jax.jit
def _describe(batch: Moments) -> tuple[Array, Array, Array]:
    def describe(one: Moments) -> tuple[Array, Array, Array]:
        sums, n = one._sums, one.count
        sound = (one._fault == Status.OK) & (n > 0)
        spread = sound & (n > 1)
        scatter = (sums.scatter.value + sums.scatter.value.T) / 2
        scale = sums.unit * lax.rsqrt(
            jnp.where(spread, sums.weight.value * (n - 1) / jnp.maximum(n, 1), 1)
        )
        varies = spread & (jnp.diagonal(scatter) > 0)
        shrink = lax.rsqrt(jnp.where(varies, jnp.diagonal(scatter), 1))
        correlation = jnp.clip(scatter * shrink[:, None] * shrink[None, :], -1, 1)
        return (
            jnp.where(sound, sums.mean.value, jnp.nan),
            jnp.where(spread, scatter * scale[:, None] * scale[None, :], jnp.nan),
            jnp.where(varies[:, None] & varies[None, :], correlation, jnp.nan),
        )

    return each_member(describe, batch._fault.shape, batch)
