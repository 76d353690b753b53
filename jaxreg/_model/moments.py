"""The sufficient statistics of a regression, and how pieces of data add up."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxreg._arithmetic.double import Double
from jaxreg._inputs.arrays import USE_FLOAT64, as_parameters, floating_type, known, require
from jaxreg._inputs.data import Data, Labels, as_given, check_width
from jaxreg._inputs.names import order_of, positions
from jaxreg._jax.devices import fold, from_all
from jaxreg._jax.records import record, replace, shared, show, static
from jaxreg._least_squares.problem import Method, Rows, Solution
from jaxreg._least_squares.solve import solve
from jaxreg._least_squares.sums import Columns, Sums, bordered, combine
from jaxreg._model.batch import Named, batched, compiled, each_member, member, stored_once
from jaxreg._model.padding import Padding
from jaxreg._model.reduction import each_response, on_rows, posed, tally


@record
class Moments(Named):
    """All that a posterior needs from the rows of `[X y]`, in a size that does not depend on `n`.

    Sums are held in two words each. If a row was not finite, or a weight negative, the statistics
    are NaN and `posterior` reports it.

    >>> jaxreg.moments([1, 2, 3], [2, 4, 9])
    Moments(count=3, mean=[2, 5])
    """

    _count: Double = shared()
    _log_weights: Double = shared()
    _sums: Sums
    _rows: Rows | None  # a wide fit keeps them, in place of the sums' `xx`
    _dtype: str = static()  # that it was made in, since JAX may round the leaves later
    _names: tuple[str, ...] | None = static()
    _responses: tuple[str, ...] | None = static()

    @staticmethod
    def empty(p: int, dtype: Any = float) -> Moments:
        """The moments of no rows of `p` predictors: the start of a `lax.scan`.

        Args:
            p: the number of predictors.
            dtype: the floating type of the moments that it will be merged with.

        >>> print(jaxreg.Moments.empty(1).count)
        0.0
        """
        dtype = floating_type((None, np.empty(0, dtype)))
        nothing, vector, matrix, one = (
            Double(*np.zeros((2, *shape), dtype)) for shape in ((), (p,), (p, p), (1,))
        )
        x, y = (Columns.of(mean, mean.high + 1, mean.high, nothing) for mean in (vector, one))
        sums = Sums.of(nothing, x, matrix, y, vector, one)
        return jax.device_put(Moments(nothing, nothing, sums, None, dtype.name, None, None))

    @property
    def count(self) -> Float[Array, ""]:
        """The number of rows that count."""
        return jnp.broadcast_to(self._count.value, self._batch)

    @property
    def mean(self) -> Float[Array, " p+1"]:
        """The weighted mean of each predictor, and last of the response."""
        return _mean(self)

    @property
    def covariance(self) -> Float[Array, "p+1 p+1"]:
        """The weighted mean of centred products, times `n / (n - 1)`."""
        return _describe(in_full(self))[0]

    @property
    def correlation(self) -> Float[Array, "p+1 p+1"]:
        """NaN in the row and column of a constant."""
        return _describe(in_full(self))[1]

    @property
    def _batch(self) -> tuple[int, ...]:
        return np.shape(self._sums.y_is_finite)

    @property
    def _p(self) -> int:
        return self._sums.x.unit.shape[-1]

    def _select(self, predictors: Sequence[int]) -> Moments:
        return replace(self, _sums=self._sums.select(predictors))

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
    """Reduce rows to their moments.

    Args:
        X, y, weights, mask: as for `fit`, but any number of rows will do.
        axis_name: inside `jax.shard_map`, merge the rows of all the devices along that axis.

    >>> print(jaxreg.moments([1, 2, 3], [2, 4, 9]).mean)
    [2. 5.]
    """
    given = as_given(X, y, weights, mask)
    own = reduced(given.rounded(shift=True))
    return (own if axis_name is None else fold(_merge, from_all(own, axis_name)))._labelled(
        given.labels
    )


def merge(first: Moments, *others: Moments) -> Moments:
    """The moments of all the pieces' rows together. One piece may be shared by a batch.

    Columns that have names are matched by them, and take the order of the first such piece.

    Args:
        first, others: `Moments` with the same predictors and floating type.

    >>> both = jaxreg.merge(jaxreg.moments([1, 2], [2, 4]), jaxreg.moments([3], [9]))
    >>> print(both.count, both.mean)
    3.0 [2. 5.]
    """
    example = "merge(moments(X1, y1), moments(X2, y2))"
    pieces = [in_full(as_moments(piece, example)) for piece in (first, *others)]
    kinds = {(piece._p, piece._dtype) for piece in pieces}
    if len(kinds) > 1:
        found = " and ".join(f"{p} in {dtype}" for p, dtype in sorted(kinds))
        raise ValueError(f"Pieces must have the same predictors and floating type. Got {found}.")
    batches = {piece._batch for piece in pieces} - {()}
    if len(batches) > 1:
        raise ValueError(f"Batches of moments must have one shape. Got {sorted(batches)}.")
    named = zip(*(piece._labels for piece in pieces), strict=True)
    labels = Labels(*(next(filter(None, names), None) for names in named))
    pieces = [_in_order(piece, labels, f"Piece {i}") for i, piece in enumerate(pieces)]
    return functools.reduce(_merge, pieces)._labelled(labels)


def discount(moments: Moments, factor: ArrayLike) -> Moments:
    """Forget: every row so far counts as `factor` of a row, in the count as well as the sums.

    Args:
        moments: of the rows so far.
        factor: one number, from 0 to 1.

    >>> print(jaxreg.discount(jaxreg.moments([1, 2], [2, 4]), 0.75).count)
    1.5
    """
    (kept,) = as_parameters(factor=factor)
    if kept.ndim:
        raise ValueError("factor must be one number, as in discount(moments, 0.99).")
    valid = (known(kept) >= 0) & (known(kept) <= 1)
    require(valid, "factor must lie from 0 to 1, as in discount(moments, 0.99).", factor=factor)
    moments = in_full(as_moments(moments, "discount(moments(X, y), 0.99)"))
    return _discount(moments, kept)._labelled(moments._labels)


def as_moments(value: Any, example: str) -> Moments:
    if not isinstance(value, Moments):
        raise TypeError(f"Expected Moments, as in {example}. Got {type(value).__name__}.")
    leaf = value._padded.packed.numbers if value._padded else value._sums.x.unit
    if value._dtype == "float64" and jax.dtypes.canonicalize_dtype(leaf.dtype) != np.float64:
        raise TypeError(
            "This result was made in float64, and JAX would round it, or did when it was loaded. "
            f"{USE_FLOAT64}. Then load it again."
        )
    return value


def in_full(moments: Moments) -> Moments:
    """With the `p × p` products, which a wide fit leaves until they are asked for."""
    if moments._rows is None:
        return moments
    check_width(moments._p)
    return _from_own_rows(moments)._labelled(moments._labels)


@compiled
def _from_own_rows(batch: Moments) -> Moments:
    def of_one(one: Moments) -> Moments:
        assert one._rows
        return reduce_rows(one._rows, True, ~one._sums.is_absent)[0]

    return stored_once(each_member(of_one, batch._batch, batch), batch)


def reduce_rows(
    rows: Rows, intercept: bool, columns: Any = None, only: Method | None = None
) -> tuple[Moments, Solution]:
    """The moments of one response, and the least-squares solution that vouched for them."""
    count, log_weights = tally(rows)
    solution = solve(posed(rows, count, intercept, columns, only))
    return Moments(count, log_weights, solution.sums, None, rows.X.dtype.name, None, None), solution


@functools.partial(jax.jit, static_argnums=1)
def moments_of(data: Data, only: Method | None = None) -> tuple[Moments, Array]:
    """Also whether they are settled."""

    def of_response(rows: Rows) -> tuple[Moments, Array]:
        reduced, solution = reduce_rows(rows, intercept=True, only=only)
        return reduced, solution.is_settled

    return each_response(of_response, data)


def reduced(data: Data) -> Moments:
    return on_rows(moments_of, data, Padding.of(data))


def _in_order(piece: Moments, labels: Labels, what: str) -> Moments:
    own = piece._labels
    if own.responses and labels.responses and own.responses != labels.responses:
        piece = member(piece, positions(labels.responses, own.responses, what))
    order = order_of(labels.predictors, own.predictors, piece._p, what)
    return piece if order == sorted(order) else _reordered(piece, tuple(order))


@functools.partial(compiled, static=(1,))
def _reordered(batch: Moments, order: tuple[int, ...]) -> Moments:
    return stored_once(each_member(lambda one: one._select(order), batch._batch, batch), batch)


@compiled
def _merge(a: Moments, b: Moments) -> Moments:
    shape = a._batch or b._batch
    a, b = (
        jax.tree.map(lambda leaf: leaf[(None,) * len(shape)], m) if not m._batch else m
        for m in (a, b)
    )

    def merge_pair(a: Moments, b: Moments) -> Moments:
        sums = combine(a._sums, b._sums)
        return replace(
            a, _count=a._count + b._count, _log_weights=a._log_weights + b._log_weights, _sums=sums
        )

    return stored_once(each_member(merge_pair, shape, a, b), a, b)


@compiled
def _discount(batch: Moments, factor: Array) -> Moments:
    valid = (factor >= 0) & (factor <= 1)
    factor = jnp.where(valid, factor, 1).astype(batch._dtype)

    def fade(one: Moments) -> Moments:
        sums = replace(one._sums.scaled(factor), y_is_finite=one._sums.y_is_finite & valid)
        return replace(
            one, _count=one._count * factor, _log_weights=one._log_weights * factor, _sums=sums
        )

    return stored_once(each_member(fade, batch._batch, batch), batch)


def _is_sound(one: Moments) -> Array:
    return one._sums.y_is_finite & ~one._sums.has_negative_weight & (one.count > 0)


@batched
def _mean(one: Moments) -> Array:
    return jnp.where(
        _is_sound(one) & jnp.append(~one._sums.is_absent, True),
        jnp.append(one._sums.x.mean.value, one._sums.y.mean.value),
        jnp.nan,
    )


@batched
def _describe(one: Moments) -> tuple[Array, Array]:
    sums, n = one._sums, one.count
    xx, xy, spread = sums.xx.value, sums.xy.value, _is_sound(one) & (n > 1)
    scatter = bordered((xx + xx.T) / 2, xy, sums.yy.value)
    divisor = jnp.where(spread, sums.weight.value * (n - 1) / jnp.maximum(n, 1), 1)
    scale = jnp.append(sums.x.unit, sums.y.unit) * lax.rsqrt(divisor)
    is_known = spread & jnp.append(~sums.is_absent, True)
    varies = is_known & (jnp.diagonal(scatter) > 0)
    shrink = lax.rsqrt(jnp.where(varies, jnp.diagonal(scatter), 1))
    correlation = jnp.clip(scatter * shrink[:, None] * shrink[None, :], -1, 1)
    return (
        jnp.where(
            is_known[:, None] & is_known[None], scatter * scale[:, None] * scale[None, :], jnp.nan
        ),
        jnp.where(varies[:, None] & varies[None, :], correlation, jnp.nan),
    )
