"""A regression for each window of a series.

The rows are cut into blocks of one window's length, so a window is the end of one block and the
start of the next. Both parts are running sums. Nothing is ever subtracted, so nothing drifts, and a
row leaves no trace in a window that it is not in. A step takes many blocks: in working precision,
and again in double words if the solver finds that too coarse for any of its windows.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from jaxreg._arithmetic.double import Double, high
from jaxreg._arithmetic.reductions import every
from jaxreg._inputs.data import Labels, as_given
from jaxreg._inputs.options import as_count, as_flag
from jaxreg._jax.chunks import in_chunks_under_vmap
from jaxreg._jax.derivatives import with_derivative_of
from jaxreg._jax.elementwise import anywhere
from jaxreg._jax.records import choose, is_traced, zero_unless
from jaxreg._least_squares.accuracy import BLOCK_ROWS
from jaxreg._least_squares.rows import take
from jaxreg._least_squares.sums import reciprocal, stored, unit_for
from jaxreg._least_squares.tuning import TABLE_CHUNK
from jaxreg._model.fit import REFERENCE
from jaxreg._model.groups import for_members
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior, as_prior
from jaxreg._model.reduction import counted
from jaxreg._model.table import (
    NEGATIVE_WEIGHT,
    X_NOT_FINITE,
    Y_NOT_FINITE,
    Digits,
    Screened,
    Table,
    as_table,
    mask_of,
    member_sums,
    of_each_response,
    pairs,
    plainly_summed,
    posteriors,
    screened,
    with_ones,
)

_FAULTS = X_NOT_FINITE, Y_NOT_FINITE, NEGATIVE_WEIGHT  # the worst first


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
    window holds NaN fails alone. If `y` is `(n, m)`, the batch is `(n, m)`.

    Args:
        X, y: the rows in their order, shaped as for `fit`.
        window: a number of rows, or None for all the rows so far.
        weights, mask: as for `fit`. A row that is out still takes up its place in a window.
        intercept, columns, prior: as for `fit`.

    >>> posts = jaxreg.fit_rolling([1, 2, 3, 4, 5], [1.0, 2.5, 3.0, 6.5, 9.0], 3)
    >>> print(np.array(posts.coef[:, 1]).round(3))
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
        (n, p), mask = table.X.shape, mask_of(columns)
        blocks, units = -(-n // window), _units(table, mask)
        steps = -(-blocks // max(1, TABLE_CHUNK // (window * len(pairs(p + 2)[0]))))
        each = -(-blocks // steps)
        fit = functools.partial(
            _of_blocks, intercept=intercept, is_weighted=table.weights is not None
        )

        def exactly(*arguments: Any) -> Posterior:
            return fit(*arguments, is_exact=True)[0]

        def quickly(*arguments: Any) -> Posterior:
            posts, is_settled = fit(*arguments, is_exact=False)
            return lax.cond(anywhere(~is_settled), lambda: exactly(*arguments), lambda: posts)

        # The first windows always need double words, so one step alone has nothing to gain.
        method = exactly if steps == 1 else with_derivative_of(exactly, quickly)

        @jax.checkpoint
        def step(last: Screened, rows: Table) -> tuple[Screened, Posterior]:
            own = screened(rows, mask)
            before = jax.tree.map(lambda a, b: jnp.concatenate([a, b[:-1]]), last, own)
            posts = method(own, before if window < n else None, units, digits, prior, columns)
            posts = jax.tree.map(
                lambda a: a.reshape(window, each, *a.shape[1:]).swapaxes(0, 1), posts
            )
            return jax.tree.map(lambda a: a[-1:], own), posts

        def in_blocks(leaf: Array) -> Array:
            """The last step is filled up with rows from the start, which are no harder to fit."""
            widths = [(0, steps * each * window - n)] + [(0, 0)] * (leaf.ndim - 1)
            return jnp.pad(leaf, widths, "wrap").reshape(steps, each, window, *leaf.shape[1:])

        rows = jax.tree.map(in_blocks, table)
        nothing = zero_unless(False, screened(jax.tree.map(lambda a: a[0, :1], rows), mask))
        posts = lax.scan(step, nothing, rows)[1]
        return jax.tree.map(lambda a: a.reshape(steps * each * window, *a.shape[3:])[:n], posts)

    of_a_few = in_chunks_under_vmap(of_response, 2 * TABLE_CHUNK // (table.X.shape[1] + 3))
    return of_each_response(of_a_few, table, digits, prior, columns)


def _of_blocks(
    own: Screened,
    before: Screened | None,
    units: Array,
    digits: Digits,
    prior: Prior,
    columns: Any,
    *,
    intercept: bool,
    is_weighted: bool,
    is_exact: bool,
) -> tuple[Posterior, Array]:
    """The windows that end in these blocks, by row and then by block, and which are settled."""
    q, window = len(units), own.weights.shape[1]
    terms = functools.partial(_products, units=units, is_exact=is_exact)
    found = _totals(terms, own, before, is_weighted), _tallies(own, before, is_weighted)
    (products, origins), (count, log_weights, fault) = jax.tree.map(
        lambda a: a.reshape(*a.shape[:-2], -1), found
    )
    products = Double.of(products)
    # The units are the whole series', and one window may be too small to square in them.
    squares, info = products.high[np.diagonal(pairs(q)[2])], jnp.finfo(units.dtype)
    underflows = ~every((squares == 0) | (squares >= info.tiny / info.eps**2))
    fault = jnp.where(underflows, X_NOT_FINITE, fault)
    units = jnp.broadcast_to(units[:, None], squares.shape)
    sums = member_sums(products if is_exact else products.high, origins, units, fault, digits)
    run = window if window <= BLOCK_ROWS else BLOCK_ROWS
    summed = None if is_exact else plainly_summed(squares, jnp.full_like(squares[0], run))
    return posteriors(sums, count, log_weights, prior, intercept, columns, summed)


def _units(table: Table, columns: Array | None) -> Array:
    """Powers of two near the typical step in each column of `[1, X, y]`, whatever the outliers."""
    sample = jax.tree.map(lambda leaf: leaf[:: -(-len(leaf) // 1024)], lax.stop_gradient(table))
    rows = screened(sample, columns)
    is_in = rows.weights > 0
    # From the last row that counts, which need not be the one just before.
    last = lax.cummax(jnp.where(is_in, lax.iota(np.int32, len(is_in)), -1))
    last = jnp.pad(last[:-1], (1, 0), constant_values=-1)
    steps = (rows.values - rows.values.map(lambda word: take(word, jnp.maximum(last, 0)))).high
    steps = jnp.where((is_in & (last >= 0))[:, None], steps, 0)
    sizes = jnp.abs(jnp.column_stack([jnp.sqrt(rows.weights), steps]))
    typical = jnp.nan_to_num(jnp.nanmedian(jnp.where(sizes > 0, sizes, jnp.nan), 0), nan=1)
    return unit_for(typical.at[1:].multiply(typical[0]))


def _totals(
    terms: Callable[[Screened, Double], Any],
    own: Screened,
    before: Screened | None,
    is_weighted: bool,
) -> tuple[Any, Double]:
    """For the window that ends at each row of these blocks, its totals and its origin.

    Rows come as `(block, row)`, and both results have the axes `(entry, row, block)`.
    """
    length = own.weights.shape[1]

    def row_of(rows: Screened, at: Array) -> Double:
        words = rows.values.map(lambda word: jnp.take_along_axis(word, at[:, None, None], 1))
        return lax.stop_gradient(words)

    def for_each_row(origin: Double) -> Double:
        return origin.map(lambda word: jnp.repeat(word.transpose(1, 2, 0), length, 0))

    # A block's first row that counts is in every window that has any of the block's.
    origin = row_of(own, jnp.argmax(own.weights > 0, 1))
    totals, origins = _running(terms(own, origin)), for_each_row(origin)
    if before is not None:
        rest = _after_each(terms(before, origin))
        if is_weighted:
            other = row_of(before, length - 1 - jnp.argmax(before.weights[:, ::-1] > 0, 1))
            has_begun = high(totals)[:, :1] > 0
            rest = choose(has_begun, rest, _after_each(terms(before, other)))
            origins = choose(has_begun, origins, for_each_row(other))
        totals += rest
    return jax.tree.map(lambda a: a.swapaxes(0, 1), (totals, origins))


def _products(rows: Screened, origin: Double, units: Array, is_exact: bool) -> Any:
    """Each row's distinct products, as `(row, entry, block)`, in two words or in one."""
    (first, second, _), per_weight = pairs(len(units)), reciprocal(units[0])
    Z = with_ones(rows.shifted(origin))
    Z = Z.map(lambda word: word.transpose(1, 2, 0) * (reciprocal(units) * units[0])[None, :, None])
    own: Any = Z if is_exact else Z.high
    own, weighted = stored((own, own * (rows.weights.T * per_weight * per_weight)[:, None]))
    return weighted[:, first] * own[:, second]


def _tallies(
    own: Screened, before: Screened | None, is_weighted: bool
) -> tuple[Double, Array, Array]:
    """Each window's count, the sum of its weights' logs, and its worst fault, as `(row, block)`."""

    def over_windows(field: Callable[[Screened], Any]) -> Any:
        def terms(rows: Screened) -> Any:
            return jax.tree.map(jnp.transpose, field(rows))

        totals = _running(terms(own))
        return totals if before is None else totals + _after_each(terms(before))

    count = over_windows(lambda rows: rows.counts.astype(np.int32))
    logs = jnp.zeros(count.shape, own.weights.dtype)
    if is_weighted:
        logs = over_windows(lambda rows: Double.of(rows.log_weights)).value

    def has(fault: int) -> Array:
        return over_windows(lambda rows: (rows.fault == fault).astype(np.int32)) > 0

    def worst() -> Array:
        return jnp.select(list(map(has, _FAULTS)), list(map(np.int32, _FAULTS)), 0)

    is_faulty = (own.fault if before is None else own.fault + before.fault) > 0
    fault = lax.cond(anywhere(is_faulty), worst, lambda: jnp.zeros_like(count))
    return counted(count, logs.dtype), logs, fault


def _after_each(terms: Any) -> Any:
    """The total of the later entries along the first axis."""
    later = jax.tree.map(lambda a: jnp.pad(a[:0:-1], [(1, 0)] + [(0, 0)] * (a.ndim - 1)), terms)
    return _running(later)[::-1]


def _running(terms: Any) -> Any:
    """Running sums along the first axis. A long one is cut up, so that no loop is long."""
    n, *rest = high(terms).shape
    if n <= BLOCK_ROWS:
        start = zero_unless(False, terms[0])
        return lax.scan(lambda done, term: (done + term,) * 2, start, terms)[1]
    length, others = BLOCK_ROWS // 4, [(0, 0)] * len(rest)

    def cut(a: Array) -> Array:
        return jnp.moveaxis(
            jnp.pad(a, [(0, -n % length), *others]).reshape(-1, length, *rest), 0, -1
        )

    parts = _running(jax.tree.map(cut, terms))
    ends = _running(jax.tree.map(lambda a: jnp.moveaxis(a[-1], -1, 0), parts))
    starts = jax.tree.map(
        lambda a: jnp.pad(jnp.moveaxis(a[:-1], 0, -1), [*others, (1, 0)])[None], ends
    )
    return jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0).reshape(-1, *rest)[:n], parts + starts)
