"""From the rows as they were given to the solver's problem, for one response or for many."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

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
from jaxreg._least_squares.tuning import CPU, PADDED_ROWS
from jaxreg._model.batch import stored_once
from jaxreg._model.padding import Padding, unchecked_values


def each_response[T](function: Callable[..., T], data: Data, *shared: Any) -> T:
    """`function(rows, *shared)` for each column of `y`."""

    def of_all(data: Data, *shared: Any) -> T:
        if not len(data.X):
            data = _one_row_out(data)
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
    return Problem(rows, sums, None, count.value, mask, intercept, independent, only, False)


@jax.tree_util.register_static
class Independent:
    """`columns="independent"`, in a form that passes through `jit`."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Independent)

    def __hash__(self) -> int:
        return 0


def on_rows[T](
    run: Callable[[Data, Method | None], tuple[T, Any]], data: Data, padding: Padding | None
) -> T:
    """`run(data, only)`, which also says whether it is settled, with any padding."""
    if is_traced(data) or is_spread(data):
        return run(data, None)[0]
    data = padding.data(data) if padding else data
    (n, p), methods = data.X.shape, list[Method | None](Method)
    if (data.X.size + data.y.size) * (p + 1) <= CPU.small_work:
        methods.remove(Method.RESIDUALS)
    elif any(own is not None and own.ndim == 2 for own in (data.weights, data.mask)):
        methods = [Method.ONE_PASS, None]  # so that one hard design does not slow the others
    elif n > PADDED_ROWS[-1]:  # so many rows mostly need their residuals
        methods.remove(Method.ONE_PASS)
    return one_by_one(functools.partial(run, data), methods)


def one_by_one[T](
    run: Callable[[Method | None], tuple[T, Any]], methods: Sequence[Method | None]
) -> T:
    """The methods for hard data take most of the time to compile, so try without them."""
    for method in methods[:-1]:
        with unchecked_values():
            result, is_settled = run(method)
        if is_traced(is_settled):  # constants, inside a transformation
            return run(None)[0]
        if np.asarray(is_settled).all():
            return result
    return run(methods[-1])[0]


def _one_row_out(data: Data) -> Data:
    """In place of no rows at all."""
    weights = data.row_weights()
    X, y, weights = (
        jnp.zeros((1, *array.shape[1:]), array.dtype)
        for array in (data.X, data.y, np.zeros(0, bool) if weights is None else weights)
    )
    return Data(X, y, weights, None, data.digits)
