"""The sums of each group, by scattering each row's products to it.

A first pass adds them up in working precision, and the solver says for which groups that is enough.
The rows of the others are added up again, exactly: as integers, a slice of their digits at a time.

Work goes by *blocks* of one group's rows. A narrow design's blocks are single rows, in the order
given. A wide one's rows are sorted first, so that a matmul can do most of the work.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxreg._arithmetic.double import Double, on_grid
from jaxreg._arithmetic.reductions import exact_gram, largest, matmul, some, total
from jaxreg._jax.derivatives import with_derivative_of
from jaxreg._jax.elementwise import anywhere
from jaxreg._jax.records import choose, zero_unless
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.rows import take
from jaxreg._least_squares.sums import Sums, reciprocal, stored, tangent_only, unit_for
from jaxreg._least_squares.tuning import CPU, TABLE_CHUNK
from jaxreg._model.reduction import counted
from jaxreg._model.table import (
    NEGATIVE_WEIGHT,
    X_NOT_FINITE,
    Digits,
    Table,
    member_sums,
    one_pass_solution,
    pairs,
    plainly_summed,
    screened,
    with_ones,
)


class Blocks(NamedTuple):
    """A group that is out of range, or a row that is, stands for none."""

    groups: Int[Array, " b"]
    rows: Int[Array, "b length"] | None  # None where each row is a block


class Work(NamedTuple):
    table: Table
    columns: Array | None
    blocks: Blocks
    origins: Double  # (size, p + 1)

    def read(self, at: Int[Array, " r"], in_order: bool = False) -> tuple[Array, Table, Double]:
        """The groups of these blocks, their rows as `(block, row)`, and their origins.

        Rows `in_order` are read with no gather. At the end they start earlier, with no group.
        """
        size, n = len(self.origins.high), len(self.table.X)
        if self.blocks.rows is None and in_order:
            start = jnp.minimum(at[0], n - len(at))
            groups, own = jax.tree.map(
                lambda leaf: lax.dynamic_slice_in_dim(leaf, start, len(at)),
                (self.blocks.groups, self.table),
            )
            groups = jnp.where(start + lax.iota(np.int32, len(at)) < at[0], size, groups)
            own = jax.tree.map(lambda leaf: leaf[:, None], own)
        else:
            groups = self.blocks.groups.at[at].get(mode="fill", fill_value=size)
            rows = at[:, None] if self.blocks.rows is None else take(self.blocks.rows, at)
            own = jax.tree.map(lambda leaf: take(leaf, rows), self.table)
            if self.blocks.rows is not None:
                weights = jnp.ones_like(own.y) if own.weights is None else own.weights
                own = own._replace(weights=jnp.where(rows < n, weights, 0))
        return groups, own, self.origins.map(lambda word: take(word, groups)[:, None])

    def in_steps(self, step: Callable[[Any, Array], Any], start: Any, count: Any) -> Any:
        """`step(done, positions)` for the first `count` positions, and a few past them."""
        length = 1 if self.blocks.rows is None else self.blocks.rows.shape[1]
        q = self.table.X.shape[1] + 2
        size = max(1, min(len(self.blocks.groups), TABLE_CHUNK // (q * max(q, length))))

        def turn(i: Array, done: Any) -> Any:
            return step(done, i * size + lax.iota(np.int32, size))

        return lax.fori_loop(np.int32(0), -(-count // np.int32(size)), turn, start)


def group_sums(
    table: Table, digits: Digits, groups: Array, size: int, columns: Array | None
) -> tuple[Sums, Double, Array]:
    """With each group's count, and the sum of its weights' logs. The groups are the last axis.

    A label of -1 is not valid, and fails them all if its row counts.
    """
    dtype, q = table.X.dtype, table.X.shape[1] + 2
    has_bad_label = some(
        groups < 0 if table.weights is None else (groups < 0) & (table.weights != 0)
    )
    log_weights_for, origins = _heaviest(table, groups, size, columns)
    work = Work(table, columns, _blocks(groups, size, q), origins)
    plain, counts, run = _plain_products(work, groups)
    count, log_weights = counted(counts, dtype), log_weights_for(counts.astype(dtype))
    plain, (first, second, place) = plain.map(jnp.transpose), pairs(q)
    fixed, ones = lax.stop_gradient(plain), jnp.ones((q, size), dtype)
    fault = jnp.where(has_bad_label, X_NOT_FINITE, _faults(table, groups, fixed.high, columns))

    def sums_of(products: Any, units: Array) -> Sums:
        return member_sums(products, origins.map(jnp.transpose), units, fault, digits)

    summed = plainly_summed(fixed.high[np.diagonal(place)], run.astype(dtype))
    trial = jax.vmap(functools.partial(one_pass_solution, columns=columns), -1)(
        sums_of(fixed.high, ones), count, summed
    )
    is_hard = ~trial.is_settled & (fault == 0) & (counts > 0)

    def summed_exactly() -> tuple[Double, Array]:
        exact = _exact_products(lax.stop_gradient(work), is_hard, counts)
        return choose(is_hard[None], jax.tree.map(jnp.transpose, exact), (fixed, ones))

    products, units = lax.cond(anywhere(is_hard), summed_exactly, lambda: (fixed, ones))
    is_finite = (fault <= NEGATIVE_WEIGHT)[None]
    products = zero_unless(is_finite, products)
    tangent = jnp.where(is_finite & jnp.isfinite(fixed.high), tangent_only(plain.value), 0)
    tangent = tangent * reciprocal(units[first]) * reciprocal(units[second])
    return sums_of(Double(products.high, products.low + tangent), units), count, log_weights


def _into(array: Array, groups: Array, operation: str, values: Any) -> Array:
    """Scatter, where a label out of range at either end is no group."""
    return getattr(array.at[groups], operation)(values, mode="drop", wrap_negative_indices=False)


def _faults(table: Table, groups: Array, products: Array, columns: Array | None) -> Array:
    """The worst of each group's rows. They are looked at only if the sums or weights show one."""
    table, zeros = lax.stop_gradient(table), jnp.zeros(products.shape[1], np.int32)
    is_suspect = some(~jnp.isfinite(products)) | (
        table.weights is not None and some(table.weights < 0)
    )
    return lax.cond(
        anywhere(is_suspect),
        lambda: _into(zeros, groups, "max", screened(table, columns).fault),
        lambda: zeros,
    )


def _heaviest(
    table: Table, groups: Array, size: int, columns: Array | None
) -> tuple[Callable[[Array], Array], Double]:
    """The sum of each group's weights' logs, given its count; and its heaviest row."""
    weights, rows = table.weights, lax.iota(np.int32, len(groups))
    logs = log_top = jnp.zeros(size, table.X.dtype)
    if weights is not None:
        is_in = (weights > 0) & (weights < jnp.inf)
        top = _into(logs, groups, "max", lax.stop_gradient(jnp.where(is_in, weights, 0)))
        rows = jnp.where(is_in & (weights == take(top, groups)), rows, -1)
        # Beside the heaviest, so that equal weights add up with no rounding.
        log_top = jnp.log(jnp.where(top > 0, top, 1))
        own = jnp.log(jnp.where(is_in, weights, 1)) - take(log_top, groups)
        logs = _into(logs, groups, "add", jnp.where(is_in, own, 0))
    at = _into(jnp.full(size, -1, np.int32), groups, "max", rows)
    chosen = screened(jax.tree.map(lambda leaf: take(leaf, jnp.maximum(at, 0)), table), columns)
    origins = lax.stop_gradient(zero_unless(at[:, None] >= 0, chosen.values))
    return lambda count: logs + count * log_top, origins


def _blocks(groups: Array, size: int, q: int) -> Blocks:
    n = len(groups)
    length = min(accuracy.BLOCK_ROWS, n // size // 2)
    if q - 2 <= CPU.fused_predictors or length < 4:
        return Blocks(groups, None)
    groups = jnp.where(groups < 0, size, groups)
    sizes = jnp.zeros(size + 1, np.int32).at[groups].add(1)
    own = -(-sizes // length)
    ordered, order = lax.sort((groups, lax.iota(np.int32, n)), num_keys=1)
    shift = (jnp.cumsum(own, dtype=np.int32) - own) * length - (
        jnp.cumsum(sizes, dtype=np.int32) - sizes
    )
    places, count = lax.iota(np.int32, n) + take(shift, ordered), n // length + size + 1
    rows = jnp.full(count * length, n, np.int32).at[places].set(order).reshape(count, length)
    return Blocks(groups.at[rows[:, 0]].get(mode="fill", fill_value=size), rows)


def _plain_products(work: Work, groups: Array) -> tuple[Double, Array, Array]:
    """With each group's count and longest run of additions. Large groups spread over `lanes`."""
    size, blocks, dtype = len(work.origins.high), len(work.blocks.groups), work.table.X.dtype
    first, second, _ = pairs(work.table.X.shape[1] + 2)
    lanes = max(1, min(blocks // (size * 128), 4096))

    def cells(groups: Array, at: Array) -> Array:
        """By a hash, since labels often repeat in a cycle."""
        lane = (at.astype(np.uint32) * np.uint32(2654435761) >> 16) % lanes
        return groups * lanes + lane.astype(np.int32)

    def step(work: Work, done: Array, at: Array, is_screened: bool = False) -> Array:
        """Only derivatives need rows screened. Otherwise a NaN stays in its own group's sums."""
        groups, rows, origins = work.read(at, in_order=True)
        (Z, low), weights = rows.joined(work.columns), rows.weights
        Z = Z - origins.high if low is None else Z - origins.high + (low - origins.low)
        if is_screened:
            own = screened(rows, work.columns)
            Z, weights = own.shifted(origins).value, own.weights
            mark = jnp.where((own.fault > NEGATIVE_WEIGHT).any(1), np.nan, 0).astype(dtype)
            marks = jnp.where(np.arange(len(first))[None] > 0, mark[:, None], 0)
            done = _into(done, cells(groups, at), "add", marks)
        elif weights is not None:
            Z = jnp.where(weights[..., None] != 0, Z, 0)
        Z = lax.optimization_barrier(with_ones(Z))
        weighted = Z if weights is None else Z * weights[..., None]
        if work.blocks.rows is None:
            terms = weighted[:, 0, first] * Z[:, 0, second]
        else:
            terms = matmul(weighted.mT, Z)[:, first, second]
        return _into(done, cells(groups, positions(at)), "add", terms)

    def positions(at: Array) -> Array:
        return at - jnp.maximum(at[-1] + 1 - blocks, 0) if work.blocks.rows is None else at

    def start() -> Array:
        return jnp.zeros((size * lanes, len(first)), dtype)

    found = with_derivative_of(
        lambda work: step(work, start(), lax.iota(np.int32, blocks), True),
        lambda work: work.in_steps(functools.partial(step, work), start(), np.int32(blocks)),
    )(work)
    weights, is_plain = work.table.weights, lanes == 1 and work.blocks.rows is None
    if is_plain and weights is None and blocks < 1 / jnp.finfo(dtype).eps:
        counts = lax.stop_gradient(found[:, 0]).astype(np.int32)
    else:
        flags = 1 if weights is None else (weights != 0).astype(np.int32)
        counts = _into(jnp.zeros(size, np.int32), groups, "add", flags)
    if is_plain:
        return Double.of(found), counts, counts
    everywhere = cells(work.blocks.groups, lax.iota(np.int32, blocks))
    runs = _into(jnp.zeros(size * lanes, np.int32), everywhere, "add", 1).reshape(size, lanes)
    within = 0 if work.blocks.rows is None else work.blocks.rows.shape[1]
    return total(Double.of(found.reshape(size, lanes, -1)), 1), counts, runs.max(1) + within


def _exact_products(
    work: Work, is_hard: Bool[Array, " size"], counts: Array
) -> tuple[Double, Array]:
    """Of the groups that are hard, and their columns' units, in which no value is above 1."""
    size, blocks, dtype = len(is_hard), len(work.blocks.groups), work.table.X.dtype
    q = work.table.X.shape[1] + 2
    first, second, _ = pairs(q)
    is_wanted = is_hard.at[work.blocks.groups].get(
        mode="fill", fill_value=False, wrap_negative_indices=False
    )
    places = jnp.where(is_wanted, jnp.cumsum(is_wanted, dtype=np.int32) - 1, blocks)
    wanted = (
        jnp.full(blocks, blocks, np.int32).at[places].set(lax.iota(np.int32, blocks), mode="drop")
    )
    count = is_wanted.sum(dtype=np.int32)

    def read(at: Array) -> tuple[Array, Double]:
        groups, rows, origins = work.read(wanted.at[at].get(mode="fill", fill_value=blocks))
        own = screened(rows, work.columns)
        Z = with_ones(own.shifted(origins))
        return groups, stored(Z if rows.weights is None else Z * jnp.sqrt(own.weights)[..., None])

    def running_max(done: Array, at: Array) -> Array:
        groups, Z = read(at)
        return done.at[groups].max(largest(jnp.abs(Z.high), 1), mode="drop")

    spread = work.in_steps(running_max, jnp.zeros((size, q), dtype), count)
    units = unit_for(spread, jnp.pad(work.origins.high, ((0, 0), (1, 0))) * spread[:, :1])

    # Each round takes as many bits of the products as can be added up with no overflow.
    integer, info = jnp.dtype(f"int{8 * dtype.itemsize}"), jnp.finfo(dtype)
    most = jnp.where(is_hard, counts, 1).max().astype(dtype)
    headroom = jnp.ceil(jnp.log2(most + 1)).astype(np.int32)
    bits = jnp.maximum(info.bits - 3 - headroom, 1)

    def spacing(turn: Array) -> Array:
        return jnp.ldexp(jnp.ones((), dtype), -bits * (turn + 1))

    def add_slice(turn: Array, so_far: Double) -> Double:
        def step(done: Array, at: Array) -> Array:
            groups, Z = read(at)
            Z = Z.map(lambda word: word * reciprocal(take(units, groups))[:, None])
            if work.blocks.rows is None:
                terms = Z[:, 0, first] * Z[:, 0, second]
            else:
                cross = matmul(Z.high.mT, Z.low)
                terms = (jax.vmap(exact_gram)(Z.high) + (cross + cross.mT))[:, first, second]
            rests = (
                word - jnp.where(turn > 0, on_grid(word, spacing(turn - 1)), 0)
                for word in (terms.high, terms.low)
            )
            digits = sum(jnp.round(rest / spacing(turn)).astype(integer) for rest in rests)
            return done.at[groups].add(digits, mode="drop")

        found = work.in_steps(step, jnp.zeros((size, len(first)), integer), count)
        high = found.astype(dtype)
        words = Double(high, (found - high.astype(integer)).astype(dtype))
        return so_far + words.map(lambda word: word * spacing(turn))

    turns = -(-(2 * info.nmant + 2 + headroom // 2) // bits)
    start = Double.of(jnp.zeros((size, len(first)), dtype))
    return lax.fori_loop(np.int32(0), turns, add_slice, start), units
