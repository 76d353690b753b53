"""From the rows as they were given to the solver's problem, for one response or for many."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import long_total
from jaxreg._inputs.data import Data
from jaxreg._jax.devices import is_spread, whatever_the_sharding
from jaxreg._jax.records import is_traced, replace
from jaxreg._least_squares.problem import Method, Problem, Rows
from jaxreg._least_squares.tuning import CPU, PADDED_VALUES
from jaxreg._model.batch import stored_once

T = TypeVar("T")


def each_response(function: Callable[..., T], data: Data, *shared: Any) -> T:
    """`function(rows, *shared)` for each column of `y`."""

    def of_all(data: Data, *shared: Any) -> T:
        if not len(data.X):
            data = _with_rows(data, 1, jnp)
        of_X, of_y = data.digits or (None, None)
        weights = data.row_weights()
        if data.y.ndim == 1:
            return function(Rows(data.X, data.y, weights, of_X, of_y, False), *shared)

        def of_one(y: Array, weights: Array | None, of_y: Any) -> T:
            of_y = jax.tree.map(lambda leaf: leaf[None], of_y)
            return function(Rows(data.X, y, weights, of_X, of_y, True), *shared)

        has_own = weights is not None and weights.ndim == 2
        results = jax.vmap(of_one, (1, 1 if has_own else None, 0))(data.y, weights, of_y)
        return results if has_own else stored_once(results)

    return whatever_the_sharding(of_all, data, *shared)


def tally(rows: Rows) -> tuple[Double, Double]:
    """How many rows count, and the sum of their weights' logs."""
    weights, dtype = rows.weights, rows.X.dtype
    count, log_weights = jnp.int32(len(rows.X)), jnp.zeros((), dtype)
    if weights is not None:
        flags = lax.stop_gradient(weights).astype(bool).astype(jnp.int32)
        count = long_total(flags, 0)
    if weights is not None and weights.dtype != bool:
        log_weights = jnp.log(jnp.where((weights > 0) & (weights < jnp.inf), weights, 1)).sum()
    return counted(count, dtype), Double.of(log_weights)


def counted(count: Array, dtype: np.dtype) -> Double:
    high = count.astype(dtype)  # one float32 would stall at 2²⁴
    return Double(high, (count - high.astype(jnp.int32)).astype(dtype))


def posed(
    source: Any, count: Double, intercept: bool, columns: Any, only: Method | None
) -> Problem:
    """`source` is rows or sums, and `columns` is as for `fit`."""
    rows, sums = (source, None) if isinstance(source, Rows) else (None, source)
    independent = isinstance(columns, Independent)
    mask = None if independent else columns
    if sums is not None:
        is_whole = ~(sums.is_absent if mask is None else sums.is_absent & mask).any()
        flags = {
            "x_is_finite": sums.x_is_finite & is_whole,
            "y_is_finite": sums.y_is_finite & is_whole,
        }
        sums = replace(sums.only(mask), **flags)
    return Problem(rows, sums, None, count.value, mask, intercept, independent, only)


@jax.tree_util.register_static
class Independent:
    """`columns="independent"`, in a form that passes through `jit`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Independent)

    def __hash__(self) -> int:
        return 0


def on_rows(run: Callable[[Data, Method | None], tuple[T, Array]], data: Data, *others: Any) -> T:
    """`run(data, only)`, which also says whether it is settled.

    In a modest call outside any transformation, compiling takes far longer than running. So its
    rows are padded to one of a few lengths, which other calls share, and methods come one by one.
    """
    (n, p), values = data.X.shape, data.X.size + data.y.size
    if values > PADDED_VALUES or is_traced((data, others)) or is_spread(data):
        return run(data, None)[0]
    step = max(32, 2 ** max(n - 1, 1).bit_length() // (1 if n <= 1024 else 8))
    data = _with_rows(data, max(1, -(-n // step)) * step, np)
    return one_by_one(functools.partial(run, data), is_small=values * (p + 1) <= CPU.small_work)


def one_by_one(run: Callable[[Method | None], tuple[T, Array]], is_small: bool) -> T:
    """The methods for hard data take most of the time to compile, so try without them."""
    with jax.debug_nans(False), jax.debug_infs(False):  # failing here says nothing of the data
        result, is_settled = run(Method.ONE_PASS)
    if is_traced(is_settled):  # constants, inside a transformation
        return run(None)[0]
    return (
        result
        if np.asarray(is_settled).all()
        else run(Method.DOUBLE_WORDS if is_small else None)[0]
    )


def _with_rows(data: Data, rows: int, xp: Any) -> Data:
    weights = data.row_weights(xp)
    weights = xp.ones(len(data.X), bool) if weights is None else weights

    def pad(array: Any) -> Any:
        return xp.concatenate(
            [xp.asarray(array), xp.zeros((rows - len(array), *array.shape[1:]), array.dtype)]
        )

    weights, mask = (None, pad(weights)) if weights.dtype == bool else (pad(weights), None)
    return Data(pad(data.X), pad(data.y), weights, mask, data.digits)
