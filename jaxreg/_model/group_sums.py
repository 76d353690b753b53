"""The sums of each group, by scattering each row's products to it.

A first pass adds them up in working precision, and the solver says for which groups that is enough.
The rows of the others are added up again, exactly: as integers, a slice of their digits at a time.

Work goes by *blocks* of one group's rows. A narrow design's blocks are single rows, in the order
given. A wide one's rows are sorted first, so that a matmul can do most of the work.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._arithmetic.double import Double, on_grid
from jaxreg._arithmetic.reductions import exact_gram, largest, matmul, total
from jaxreg._jax.derivatives import with_derivative_of
from jaxreg._jax.elementwise import anywhere
from jaxreg._jax.records import choose, replace
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.problem import Method, Summed
from jaxreg._least_squares.rows import take
from jaxreg._least_squares.solve import solve
from jaxreg._least_squares.sums import Sums, reciprocal, tangent_only, unit_for
from jaxreg._least_squares.tuning import CPU, TABLE_CHUNK
from jaxreg._model.reduction import posed
from jaxreg._model.table import X_NOT_FINITE, Digits, Screened, Table, member_sums, pairs, screened

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int


class Blocks(NamedTuple):
    """A group that is out of range, or a row that is, stands for none."""

    groups: Int[Array, " b"]
    rows: Int[Array, "b length"] | None  # None where each row is a block


class Work(NamedTuple):
    table: Table
    columns: Array | None
    blocks: Blocks
    anchors: Double  # (size, p + 1)

    def read(self, at: Int[Array, " r"]) -> tuple[Array, Screened, Double]:
        """The groups of these blocks, their rows, and those less their anchors."""
        size, n = len(self.anchors.high), len(self.table.X)
        groups = self.blocks.groups.at[at].get(mode="fill", fill_value=size)
        rows = at[:, None] if self.blocks.rows is None else take(self.blocks.rows, at)
        own = jax.tree.map(lambda leaf: take(leaf, rows), self.table)
        if self.blocks.rows is not None:
            weights = jnp.ones_like(own.y) if own.weights is None else own.weights
            own = own._replace(weights=jnp.where(rows < n, weights, 0))
        found = screened(own, self.columns)
        return groups, found, found.shifted(self.anchors.map(lambda a: take(a, groups)[:, None]))

    def in_steps(self, step: Callable[[Any, Array], Any], start: Any, count: Any) -> Any:
        """`step(done, positions)` for the first `count` positions, and a few past them."""
        length, q = (
            1 if self.blocks.rows is None else self.blocks.rows.shape[1],
            self.table.X.shape[1] + 2,
        )
        size = max(1, min(len(self.blocks.groups), TABLE_CHUNK // (q * max(q // 2, length))))
        return lax.fori_loop(
            np.int32(0),
            -(-count // np.int32(size)),
            lambda i, done: step(done, i * size + lax.iota(np.int32, size)),
            start,
        )


def group_sums(
    table: Table, digits: Digits, groups: Array, size: int, columns: Array | None
) -> tuple[Sums, Double, Array]:
    """With each group's count, and the sum of its weights' logs. A label of -1 is not valid."""
    rows, dtype, q = screened(table, columns), table.X.dtype, table.X.shape[1] + 2
    is_lost = (rows.counts & (groups < 0)).any()
    groups = jnp.where(groups < 0, size, groups)
    counts, fault, log_weights, anchors = _tallies(table, rows, groups, size, columns)
    fault = jnp.where(is_lost, X_NOT_FINITE, fault)
    count = Double.of(counts.astype(dtype))
    count = Double(count.high, (counts - count.high.astype(np.int32)).astype(dtype))
    work = Work(table, columns, _blocks(groups, size, q), anchors)

    def sums_of(products: Double, units: Array) -> Sums:
        return jax.vmap(lambda *one: member_sums(*one, digits))(products, anchors, units, fault)

    plain, run = _plain_products(work, counts)
    fixed, ones = lax.stop_gradient(plain), jnp.ones((size, q), dtype)
    squares = fixed.high[:, np.diagonal(pairs(q)[2])]
    summed = Summed(accuracy.run_error(run.astype(dtype), dtype), squares[:, 1:-1], squares[:, -1:])

    def is_settled(sums: Sums, count: Double, summed: Summed) -> Array:
        return solve(
            replace(posed(sums, count, True, columns, Method.ONE_PASS), summed=summed)
        ).is_settled

    is_hard = (
        ~jax.vmap(is_settled)(sums_of(fixed, ones), count, summed) & (fault == 0) & (counts > 0)
    )

    def mended() -> tuple[Double, Array]:
        exact = _exact_products(lax.stop_gradient(work), is_hard, counts)
        return choose(is_hard[:, None], exact, (fixed, ones))

    products, units = lax.cond(anywhere(is_hard), mended, lambda: (fixed, ones))
    first, second, _ = pairs(q)
    moving = jnp.where(jnp.isfinite(fixed.high), tangent_only(plain.value), 0)
    moving = moving * reciprocal(units[:, first]) * reciprocal(units[:, second])
    return sums_of(Double(products.high, products.low + moving), units), count, log_weights


def _tallies(
    table: Table, rows: Screened, groups: Array, size: int, columns: Array | None
) -> tuple[Array, Array, Array, Double]:
    """Each group's count, worst fault, sum of its weights' logs, and heaviest row."""
    zeros, n = jnp.zeros(size, np.int32), len(groups)
    counts = zeros.at[groups].add(rows.counts.astype(np.int32), mode="drop")
    fault = lax.cond(
        anywhere(rows.fault > 0),
        lambda: zeros.at[groups].max(rows.fault, mode="drop"),
        lambda: zeros,
    )
    log_weights, is_top = jnp.zeros(size, rows.weights.dtype), rows.is_usable
    if table.weights is not None:
        weights = lax.stop_gradient(rows.weights)
        top = log_weights.at[groups].max(weights, mode="drop")
        is_top = (weights > 0) & (weights == take(top, groups))
        # About the heaviest, so that equal weights add up with no rounding.
        log_top = jnp.log(jnp.where(top > 0, top, 1))
        relative = jnp.where(weights > 0, rows.log_weights - take(log_top, groups), 0)
        log_weights = (
            log_weights.at[groups].add(relative, mode="drop") + counts.astype(top.dtype) * log_top
        )
    at = (zeros - 1).at[groups].max(jnp.where(is_top, lax.iota(np.int32, n), -1), mode="drop")
    anchors = screened(
        jax.tree.map(lambda leaf: take(leaf, jnp.maximum(at, 0)), table), columns
    ).values
    anchors = anchors.map(lambda word: jnp.where(at[:, None] >= 0, word, 0))
    return counts, fault, log_weights, lax.stop_gradient(anchors)


def _blocks(groups: Array, size: int, q: int) -> Blocks:
    n = len(groups)
    length = min(accuracy.BLOCK_ROWS, n // size // 2)
    if q - 2 <= CPU.fused_predictors or length < 4:
        return Blocks(groups, None)
    sizes = jnp.zeros(size + 1, np.int32).at[groups].add(1)
    own = -(-sizes // length)
    ordered, order = lax.sort((groups, lax.iota(np.int32, n)), num_keys=1)
    shift = (jnp.cumsum(own, dtype=np.int32) - own) * length - (
        jnp.cumsum(sizes, dtype=np.int32) - sizes
    )
    places, count = lax.iota(np.int32, n) + take(shift, ordered), n // length + size + 1
    rows = jnp.full(count * length, n, np.int32).at[places].set(order).reshape(count, length)
    return Blocks(groups.at[rows[:, 0]].get(mode="fill", fill_value=size), rows)


def _plain_products(work: Work, counts: Array) -> tuple[Double, Array]:
    """And each group's longest run of plain additions. Large groups are spread over `lanes`."""
    size, blocks, dtype = len(counts), len(work.blocks.groups), work.table.X.dtype
    first, second, _ = pairs(work.table.X.shape[1] + 2)
    lanes = max(1, min(blocks // (size * 128), 4096))

    def cells(groups: Array, at: Array) -> Array:
        """By a hash, since labels often repeat in a cycle."""
        lane = (at.astype(np.uint32) * np.uint32(2654435761) >> 16) % lanes
        return groups * lanes + lane.astype(np.int32)

    def step(work: Work, done: Array, at: Array) -> Array:
        groups, rows, shifted = work.read(at)
        Z = jnp.pad(shifted.high, ((0, 0), (0, 0), (1, 0)), constant_values=1)
        weighted = Z * rows.weights[..., None]
        if work.blocks.rows is None:
            terms = (
                jnp.stack(
                    [weighted[:, 0, i] * Z[:, 0, j] for i, j in zip(first, second, strict=True)], 1
                )
                if len(first) < 80
                else weighted[:, 0, first] * Z[:, 0, second]
            )
        else:
            terms = matmul(weighted.mT, Z)[:, first, second]
        return done.at[cells(groups, at)].add(terms, mode="drop")

    def start() -> Array:
        return jnp.zeros((size * lanes, len(first)), dtype)

    found = with_derivative_of(
        lambda work: step(work, start(), lax.iota(np.int32, blocks)),
        lambda work: work.in_steps(
            lambda done, at: step(work, done, at), start(), np.int32(blocks)
        ),
    )(work)
    if lanes == 1 and work.blocks.rows is None:
        return Double.of(found), counts
    everywhere = cells(work.blocks.groups, lax.iota(np.int32, blocks))
    runs = jnp.zeros(size * lanes, np.int32).at[everywhere].add(1, mode="drop").reshape(size, lanes)
    within = 0 if work.blocks.rows is None else work.blocks.rows.shape[1]
    return total(Double.of(found.reshape(size, lanes, -1)), 1), runs.max(1) + within


def _exact_products(
    work: Work, is_hard: Bool[Array, " size"], counts: Array
) -> tuple[Double, Array]:
    """Of the groups that are hard, and their columns' units, in which no value is above 1."""
    (size, q), dtype, blocks = (
        np.add(work.anchors.high.shape, (0, 1)).tolist(),
        work.table.X.dtype,
        len(work.blocks.groups),
    )
    first, second, _ = pairs(q)
    is_wanted = is_hard.at[work.blocks.groups].get(mode="fill", fill_value=False)
    places = jnp.where(is_wanted, jnp.cumsum(is_wanted, dtype=np.int32) - 1, blocks)
    wanted = (
        jnp.full(blocks, blocks, np.int32).at[places].set(lax.iota(np.int32, blocks), mode="drop")
    )
    count = is_wanted.sum(dtype=np.int32)

    def read(at: Array) -> tuple[Array, Double]:
        groups, rows, shifted = work.read(wanted.at[at].get(mode="fill", fill_value=blocks))
        ones = Double(
            *(
                jnp.pad(word, ((0, 0), (0, 0), (1, 0)), constant_values=value)
                for word, value in ((shifted.high, 1), (shifted.low, 0))
            )
        )
        return (
            groups,
            ones
            if work.table.weights is None and work.blocks.rows is None
            else ones * jnp.sqrt(rows.weights)[..., None],
        )

    def widened(done: Array, at: Array) -> Array:
        groups, Z = read(at)
        return done.at[groups].max(largest(jnp.abs(Z.high), 1), mode="drop")

    spread = work.in_steps(widened, jnp.zeros((size, q), dtype), count)
    units = unit_for(spread, jnp.pad(work.anchors.high, ((0, 0), (1, 0))) * spread[:, :1])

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
