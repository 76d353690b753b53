"""A regression for each window of a series.

The rows are cut into blocks of one window's length, so a window is the end of one block and the
start of the next. Both parts are running sums in double words. Nothing is ever subtracted, so
nothing drifts, and a row leaves no trace in a window that it is not in.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._arithmetic.double import Double
from jaxreg._inputs.data import Labels, as_given
from jaxreg._inputs.options import as_count, as_flag
from jaxreg._jax.records import choose, is_traced, zero_unless
from jaxreg._least_squares.accuracy import BLOCK_ROWS
from jaxreg._least_squares.sums import reciprocal, unit_for
from jaxreg._least_squares.tuning import TABLE_CHUNK
from jaxreg._model.fit import REFERENCE
from jaxreg._model.groups import for_members
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior, as_prior
from jaxreg._model.table import (
    NEGATIVE_WEIGHT,
    X_NOT_FINITE,
    Y_NOT_FINITE,
    Digits,
    Screened,
    Table,
    as_table,
    mask_of,
    member_posterior,
    member_sums,
    of_each_response,
    pairs,
    screened,
)

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

_FAULTS = NEGATIVE_WEIGHT, Y_NOT_FINITE, X_NOT_FINITE


def fit_rolling(
    X: ArrayLike,
    y: ArrayLike,
    window: int | None,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    columns: ArrayLike | str | None = None,
    prior: Prior = REFERENCE,
) -> Posterior:
    """A batch whose member `i` is the fit to the rows from `max(0, i - window + 1)` to `i`.

    The cost does not depend on the window. The first few members have too few rows, and one whose
    window holds NaN fails alone. The other arguments are those of `fit`. A row that is out still
    takes up its place in a window. If `y` is `(n, m)`, the batch is `(n, m)`.

    Args:
        window: a number of rows, or None for all the rows so far.

    >>> posts = jaxreg.fit_rolling([1, 2, 3, 4, 5], [1.0, 2.5, 3.0, 6.5, 9.0], 3)
    >>> print(posts.coef[:, 1].round(3))
    [nan nan  1.  2.  3.]
    """
    given, intercept = as_given(X, y, weights, mask), as_flag(intercept, "intercept")
    n = len(given.rows.X)
    if is_traced(window):
        raise TypeError("window must be fixed beforehand: jax.jit(fit_rolling, static_argnums=2).")
    if not n:
        raise ValueError("There are no rows, and so no windows.")
    window = n if window is None else min(n, as_count(window, "window"))
    prior, columns = for_members(given, n, as_prior(prior), intercept, columns)
    posts = _fit_rolling(*as_table(given), prior, columns, window, intercept)
    return posts._labelled(Labels(given.labels.predictors))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _fit_rolling(
    table: Table, digits: tuple, prior: Prior, columns: Any, window: int, intercept: bool
) -> Posterior:
    def of_response(table: Table, digits: Digits, prior: Prior, columns: Any) -> Posterior:
        (n, p), mask, is_weighted = table.X.shape, mask_of(columns), table.weights is not None
        units, blocks = _units(table, mask), -(-n // window)
        steps = -(-blocks // max(1, TABLE_CHUNK // (window * len(pairs(p + 2)[0]))))
        each = -(-blocks // steps)

        def fit(total: Double, anchor: Double) -> Posterior:
            products, (count, log_weights, *faults) = total[:-5], (total[i] for i in range(-5, 0))
            fault = jnp.select([f.high > 0 for f in faults[::-1]], np.int32(_FAULTS[::-1]), 0)
            # The units are the whole series', and one window may be too small to square in them.
            squares, info = products.high[np.diagonal(pairs(p + 2)[2])], jnp.finfo(units.dtype)
            is_lost = ((squares > 0) & (squares < info.tiny / info.eps**2)).any()
            sums = member_sums(
                products, anchor, units, jnp.where(is_lost, X_NOT_FINITE, fault), digits
            )
            return member_posterior(sums, count, log_weights.value, prior, intercept, columns)

        @jax.checkpoint
        def step(last: Screened, rows: Table) -> tuple[Screened, Posterior]:
            own = screened(rows, mask)
            before = jax.tree.map(lambda a, b: jnp.concatenate([a, b[:-1]]), last, own)
            found = _totals(own, before if window < n else None, units, is_weighted)
            found = jax.tree.map(lambda a: a.reshape(len(a), -1), found)
            posts = jax.vmap(fit, 1)(*found)
            in_order = jax.tree.map(
                lambda a: a.reshape(window, each, *a.shape[1:]).swapaxes(0, 1), posts
            )
            return jax.tree.map(lambda a: a[-1:], own), in_order

        def in_blocks(leaf: Array) -> Array:
            widths = [(0, steps * each * window - n)] + [(0, 0)] * (leaf.ndim - 1)
            return jnp.pad(leaf, widths).reshape(steps, each, window, *leaf.shape[1:])

        rows = jax.tree.map(in_blocks, table)
        nothing = jax.tree.map(
            jnp.zeros_like, screened(jax.tree.map(lambda a: a[0, :1], rows), mask)
        )
        posts = lax.scan(step, nothing, rows)[1]
        return jax.tree.map(lambda a: a.reshape(steps * each * window, *a.shape[3:])[:n], posts)

    return of_each_response(of_response, table, digits, prior, columns)


def _units(table: Table, columns: Array | None) -> Array:
    """Powers of two near the typical step in each column of `[1, X, y]`, whatever the outliers."""
    sample = jax.tree.map(lambda leaf: leaf[:: -(-len(leaf) // 1024)], lax.stop_gradient(table))
    rows = screened(sample, columns)
    is_in = (rows.weights > 0)[:, None]
    steps = jnp.where(
        is_in & jnp.roll(is_in, 1, 0), rows.values.high - jnp.roll(rows.values.high, 1, 0), 0
    )
    sizes = jnp.abs(jnp.column_stack([jnp.sqrt(rows.weights), steps]))
    logs = jnp.log(jnp.where(sizes > 0, sizes, 1)).sum(0) / jnp.maximum(
        (sizes > 0).sum(0, sizes.dtype), 1
    )
    return unit_for(jnp.exp(logs.at[1:].add(logs[0])))


def _totals(
    own: Screened, before: Screened | None, units: Array, is_weighted: bool
) -> tuple[Double, Double]:
    """For the window that ends at each row of these blocks, its totals and its anchor.

    Rows come as `(block, row)`, and both results have the axes `(entry, row, block)`.
    """
    length = own.weights.shape[1]

    def row_of(rows: Screened, at: Array) -> Double:
        words = rows.values.map(lambda word: jnp.take_along_axis(word, at[:, None, None], 1))
        return lax.stop_gradient(words)

    def rest_of(rows: Screened, anchor: Double) -> Double:
        """The totals of the rows after each."""
        later = _terms(rows, anchor, units).map(
            lambda a: jnp.pad(a[:0:-1], ((1, 0), (0, 0), (0, 0)))
        )
        return _running(later)[::-1]

    # A block's first row that counts is in every window that has any of the block's.
    anchor = row_of(own, jnp.argmax(own.weights > 0, 1))
    totals = _running(_terms(own, anchor, units))
    anchors = anchor.map(
        lambda word: jnp.broadcast_to(
            word.transpose(1, 2, 0), (length, *word.shape[:0:-1][:1], len(word))
        )
    )
    if before is not None:
        rest = rest_of(before, anchor)
        if is_weighted:
            other = row_of(before, length - 1 - jnp.argmax(before.weights[:, ::-1] > 0, 1))
            has_begun = totals.high[:, :1] > 0
            rest = choose(has_begun, rest, rest_of(before, other))
            anchors = choose(has_begun, anchors, other.map(lambda word: word.transpose(1, 2, 0)))
        totals += rest
    return jax.tree.map(lambda a: a.swapaxes(0, 1), (totals, anchors))


def _terms(rows: Screened, anchor: Double, units: Array) -> Double:
    """Each row's distinct products, and then its count, its weight's log and its faults."""
    first, second, _ = pairs(len(units))
    gaps = rows.shifted(anchor).map(lambda word: word.transpose(1, 2, 0))
    Z = Double(
        jnp.pad(gaps.high, ((0, 0), (1, 0), (0, 0)), constant_values=1),
        jnp.pad(gaps.low, ((0, 0), (1, 0), (0, 0))),
    )
    Z = Z.map(lambda word: word * (reciprocal(units) * units[0])[None, :, None])
    weighted = Z * (rows.weights.T * reciprocal(units[0]) * reciprocal(units[0]))[:, None]
    Z, weighted = lax.optimization_barrier((Z, weighted))
    tallies = [rows.counts, rows.log_weights, *(rows.fault == fault for fault in _FAULTS)]
    tallies = Double.of(jnp.stack([a.T.astype(units.dtype) for a in tallies], 1))
    return jax.tree.map(
        lambda *parts: jnp.concatenate(parts, 1), weighted[:, first] * Z[:, second], tallies
    )


def _running(terms: Double) -> Double:
    """Running sums along the first axis. A long one is cut up, so that no loop is long."""
    n = len(terms.high)
    if n <= BLOCK_ROWS:
        return lax.scan(lambda done, term: (done + term,) * 2, zero_unless(False, terms[0]), terms)[
            1
        ]
    length, rest = BLOCK_ROWS // 4, terms.high.shape[1:]
    widths = [(0, -n % length)] + [(0, 0)] * len(rest)
    parts = _running(
        terms.map(lambda a: jnp.moveaxis(jnp.pad(a, widths).reshape(-1, length, *rest), 0, -1))
    )
    ends = _running(parts[-1].map(lambda a: jnp.moveaxis(a, -1, 0)))
    starts = ends.map(
        lambda a: jnp.pad(jnp.moveaxis(a[:-1], 0, -1), [(0, 0)] * len(rest) + [(1, 0)])
    )
    return (parts + starts[None]).map(lambda a: jnp.moveaxis(a, -1, 0).reshape(-1, *rest)[:n])
