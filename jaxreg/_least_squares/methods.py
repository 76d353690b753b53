"""A batch of regressions, each by the cheapest method that is accurate for it.

1. One pass in working precision, about a point near the means, settles most.
2. A close fit, whose residual is lost in the difference of two large sums, is refined: its
   residuals are found in double words, and regressing those cancels nothing.
3. An ill-conditioned design is summed and factored again in double words.

Whether a design takes the third depends on the design alone, so its responses can share one copy of
its sums. From sums there are no rows to go back to, and the third method serves for the second too.
Both dear methods sit in loops that turn only while some member needs them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._arithmetic.double import Double, exact_sum
from jaxreg._arithmetic.reductions import every, largest, some, total
from jaxreg._jax.chunks import Chunk, map_chunks
from jaxreg._jax.records import replace, roles, zero_unless
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.estimates import estimate, judge
from jaxreg._least_squares.factor import Factor, exact_factor, plain_factor, regress
from jaxreg._least_squares.problem import Method, Problem, Solution
from jaxreg._least_squares.products import (
    column_units,
    exact_products,
    products,
    residual_products,
    weight_unit,
)
from jaxreg._least_squares.rows import Window, lone_axes, take, typical_row
from jaxreg._least_squares.status import Status, first_fault
from jaxreg._least_squares.sums import Columns, Sums, diagonal, or_one, reciprocal
from jaxreg._least_squares.ties import tie_rates
from jaxreg._least_squares.tuning import CPU, GPU, Tuning

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Int

MOST_REFINEMENTS = 3


class State(NamedTuple):
    """The best results so far, for each design and response of a chunk."""

    sums: Sums
    factor: Factor
    method: Int[Array, "d m"]
    is_open: Bool[Array, "d m"]  # whether its residuals are still needed


def solve_batch(batch: Problem, on_cpu: bool) -> Solution:
    """Every leaf, in and out, starts with the axes (designs, responses). One of length 1 is shared."""
    tuning, rows, (designs, responses) = CPU if on_cpu else GPU, batch.rows, batch_shape(batch)
    window = rows and Window.on(rows, designs)
    small = replace(batch, rows=rows and replace(rows, X=None, y=None, weights=None))

    def in_chunks(
        method: Callable[..., State], small: Problem, window: Window | None, designs: int
    ) -> Solution:
        return _in_chunks(method, small, window, (designs, responses), batch.p, tuning)

    if window and batch.columns is None and window.shape[1] <= batch.p + batch.intercept:
        return in_chunks(_double_words, small, window, designs)  # no row is left to judge a pass by
    solved = in_chunks(_in_working_precision, small, window, designs)
    if not batch.thorough:
        return solved
    needed = ~solved.is_settled.all(1)
    if designs == 1:
        return lax.cond(
            needed[0], lambda: in_chunks(_double_words, small, window, 1), lambda: solved
        )

    n = window.shape[1] if window else 0
    held = (batch.p + 1 + responses) * (4 * n + 16 * (batch.p + 1))
    size, position = min(designs, max(1, tuning.hard_chunk // held)), lax.iota(jnp.int32, designs)
    count = total(needed.astype(jnp.float32))
    order = lax.cond(
        count > 0,
        lambda: lax.sort(jnp.where(needed, position, designs), is_stable=False),
        lambda: position,
    )

    def next_few(both: tuple[Array, Solution]) -> tuple[Array, Solution]:
        start, solved = both
        index = lax.dynamic_slice_in_dim(order, start, size)
        picked = jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else take(leaf, index), small)
        done = in_chunks(_double_words, picked, window and window.pick(index), size)
        return start + size, jax.tree.map(
            lambda a, b: a.at[index].set(b, mode="drop"), solved, done
        )

    return lax.while_loop(
        lambda both: both[0].astype(count.dtype) < count, next_few, (jnp.int32(0), solved)
    )[1]


def batch_shape(batch: Problem) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(leaf.shape[:2] for leaf in jax.tree.leaves(batch)))


def _in_chunks(
    method: Callable[..., State],
    small: Problem,
    window: Window | None,
    shape: tuple[int, int],
    p: int,
    tuning: Tuning,
) -> Solution:
    """Each chunk has its batch axes moved to the end for the `method`, and back again."""
    designs, responses = shape
    n = min(window.shape[1], accuracy.BLOCK_ROWS) if window else 0
    width = min(responses, max(tuning.chunk // (n + 8 * p + 32), 4 * p))
    # Only the last axis is vectorised, so many responses take one design at a time.
    height = (
        4 * tuning.chunk // (2 * (p + 1) ** 2 + width * (4 * p + 12))
        if width < tuning.large_batch
        else 1
    )

    def of_designs(these: Chunk) -> Solution:
        def of_responses(those: Chunk) -> Solution:
            lone = lone_axes(those.size, these.size)

            def cut(leaf: Array, is_shared: bool) -> Array:
                shape = (these.size, 1 if is_shared else those.size, *leaf.shape[2:])
                leaf = jnp.broadcast_to(those.of(these.of(leaf), 1), shape)
                return jnp.moveaxis(leaf, (0, 1), (-1, -2)).squeeze(lone)

            problem = jax.tree.map(cut, small, roles(small))
            part = window and window.within(designs=these, responses=those)
            solved = _concluded(problem, part, method(problem, part, tuning))
            return jax.tree.map(
                lambda a: jnp.moveaxis(jnp.expand_dims(a, lone), (-1, -2), (0, 1)), solved
            )

        return map_chunks(of_responses, responses, width, axis=1)

    return map_chunks(of_designs, designs, height)


def _in_working_precision(problem: Problem, window: Window | None, tuning: Tuning) -> State:
    state, is_hard, loss = _one_pass(problem, window, window and typical_row(window), tuning)
    if window and problem.thorough:
        state = _refined(
            problem, window, state._replace(is_open=state.is_open & ~is_hard), loss, tuning
        )
    return state._replace(is_open=state.is_open | is_hard)


def _one_pass(
    problem: Problem, window: Window | None, shifts: Any, tuning: Tuning
) -> tuple[State, Bool[Array, "d 1"], Array]:
    """Also which designs need double words, and by how much each magnifies errors."""
    dtype, intercept, count = problem.count.dtype, problem.intercept, problem.count
    n = window.shape[1] if window else 1
    error = accuracy.sum_error(n, dtype)
    if window:
        sums, of_x, of_y = _plain_sums(problem, window, shifts, tuning)
    else:
        sums = _given_sums(problem)
        of_x, of_y = sums.x.square, sums.y.square
    if not intercept:
        of_x, of_y = of_x + sums.x.about_zero(sums.weight), of_y + sums.y.about_zero(sums.weight)
    factor = plain_factor(sums, intercept, problem.columns, tuning)
    loss = accuracy.design_loss(sums, factor, of_x, intercept, error)
    is_hard = ~accuracy.design_holds(loss, error)
    if problem.independent and problem.is_coarse:
        is_hard |= ~every(accuracy.sharp_columns(sums, factor, intercept))

    size = factor.cancelled(of_x, of_y)
    holds = accuracy.response_holds(factor, size, loss, error, count) & accuracy.in_range(of_y[0])
    rss_error = accuracy.typical_error(n, dtype) * size
    if dtype == jnp.float32:
        holds &= accuracy.evidence_holds(factor, rss_error, count, 16 if window else 0)
    method = jnp.full(holds.shape, Method.ONE_PASS, jnp.int8)
    if window is None:
        fails = ~holds & sums.y_is_finite
        is_hard |= fails if fails.shape == is_hard.shape else fails.any(0, keepdims=True)
        return State(sums, factor, method, jnp.zeros_like(holds)), is_hard, loss
    sums = replace(sums, rss_error=rss_error, suits_intercept=jnp.full_like(is_hard, intercept))
    return State(sums, factor, method, ~holds & ~jnp.isnan(sums.y.mean.high[0])), is_hard, loss


def _plain_sums(
    problem: Problem, window: Window, shifts: Any, tuning: Tuning
) -> tuple[Sums, Array, Array]:
    """Also the sums of squares about the shifts, which scale the rounding errors."""
    design, cross, own = products(window, *shifts, tuning)
    weight = design[0, 0] if window.is_weighted else problem.count
    offsets = design[0, 1:] * (1 / weight)[None], cross[:1] * (1 / weight)[None]
    xx = design[1:, 1:] - design[1:, :1] * offsets[0][None]
    xy, yy = cross[1:] - design[0, 1:] * offsets[1], own - cross[:1] * offsets[1]
    means = map(exact_sum, shifts, offsets)
    units = map(jnp.ones_like, offsets)
    sums = _assembled(problem, *map(Double.of, (weight, xx, xy, yy)), tuple(means), tuple(units))
    squares = diagonal(design)[1:]
    return sums, squares if problem.columns is None else jnp.where(problem.columns, squares, 0), own


def _exact_sums(problem: Problem, window: Window, shifts: Any, tuning: Tuning) -> Sums:
    constant = weight_unit(window)
    units = column_units(window, window.X(), shifts[0]), column_units(window, window.Y(), shifts[1])
    design, cross, own = exact_products(window, shifts, (constant, *units), tuning)
    weight = design[0, 0]
    offsets = design[0, 1:] / or_one(weight)[None], cross[:1] / or_one(weight)[None]
    xx = design[1:, 1:] - design[1:, :1] * offsets[0][None]
    xy, yy = cross[1:] - design[0, 1:] * offsets[1], own - cross[:1] * offsets[1]
    means = tuple(
        offset.map(lambda word, unit=unit: word * (unit * reciprocal(constant))) + shift
        for offset, unit, shift in zip(offsets, units, shifts, strict=True)
    )
    weight = weight.map(lambda word: word * constant[0] * constant[0])
    return _assembled(problem, weight, xx, xy, yy, means, units)


def _assembled(
    problem: Problem, weight: Double, xx: Double, xy: Double, yy: Double, means: tuple, units: tuple
) -> Sums:
    x_eps, y_eps = (digits and digits.eps for digits in _digits(problem))
    x = Columns.of(means[0], units[0], diagonal(xx.high), weight, x_eps)
    y = Columns.of(means[1], units[1], yy.high, weight, y_eps)
    return Sums.of(weight, x, xx, y, xy, yy).only(problem.columns)


def _digits(problem: Problem) -> tuple[Any, Any]:
    assert problem.rows is not None
    return problem.rows.x_digits, problem.rows.y_digits


def _given_sums(problem: Problem) -> Sums:
    assert problem.sums is not None
    return problem.sums


def _double_words(problem: Problem, window: Window | None, tuning: Tuning) -> State:
    intercept, shifts = problem.intercept, window and typical_row(window, sampled=False)
    sums = _exact_sums(problem, window, shifts, tuning) if window else _given_sums(problem)
    keeps = accuracy.column_test(sums, intercept, problem.independent and problem.is_coarse)
    factor = exact_factor(sums, intercept, keeps)
    state = State(
        sums,
        factor,
        jnp.full(factor.rss.shape, Method.DOUBLE_WORDS, jnp.int8),
        jnp.zeros(factor.rss.shape, bool),
    )
    if window is None or window.shape[1] <= 2:
        return state
    # A fit can be so close that even these sums leave `rss` short of digits.
    size = factor.cancelled(*_model_squares(sums, intercept))
    is_blurred = factor.rss < jnp.finfo(size.dtype).eps * size

    def from_residuals() -> Array:
        step = _regress_residuals(window, sums, factor, intercept, tuning)[0]
        return jnp.where(is_blurred, step.rss, factor.rss)

    return state._replace(
        factor=replace(factor, rss=lax.cond(some(is_blurred), from_residuals, lambda: factor.rss))
    )


def _model_squares(sums: Sums, intercept: bool) -> list[Array]:
    return [c.square if intercept else c.about_zero(sums.weight) for c in (sums.x, sums.y)]


def _regress_residuals(
    window: Window, sums: Sums, factor: Factor, intercept: bool, tuning: Tuning
) -> tuple[Factor, Sums, Double]:
    """Their fit and their sums, and the fitted value at the mean that they are measured from."""
    x, y, weight, per_x = sums.x, sums.y, sums.weight, reciprocal(sums.x.unit)
    fitted_mean = total(x.scaled_mean() * factor.slopes, 0)[None]
    constant = zero_unless(intercept, y.scaled_mean() - fitted_mean)
    line = reciprocal(y.unit), constant, factor.slopes * per_x
    _, cross, own = residual_products(window, x.mean.high, *line, tuning)
    mean = cross[:1] * (1 / weight.high)[None]
    xy = jnp.where(factor.columns, (cross[1:] - cross[:1] * x.mean.low) * per_x, 0)
    yy = own - cross[:1] * mean
    y = Columns.of(Double.of(mean), jnp.ones_like(y.unit), yy, weight)
    sums = replace(sums, y=y, xy=Double.of(xy), yy=Double.of(yy))
    step = regress(sums, factor.inverse, factor.columns, intercept)
    step = replace(step, intercept=(constant[0] + step.intercept).high)
    return step, sums, y.mean + (constant + fitted_mean)


def _refined(problem: Problem, window: Window, state: State, loss: Array, tuning: Tuning) -> State:
    """Regress the residuals of each open fit and add the two fits, until that cancels nothing."""
    intercept, n, dtype = problem.intercept, window.shape[1], loss.dtype
    leaves, structure = jax.tree.flatten(state)
    is_shared = jax.tree.leaves(State(roles(state.sums), roles(state.factor), False, False))

    def own(state: State) -> list[Array]:
        return [
            leaf for leaf, flag in zip(jax.tree.leaves(state), is_shared, strict=True) if not flag
        ]

    def whole(own: list[Array]) -> State:
        rest = iter(own)
        return jax.tree.unflatten(
            structure,
            [a if flag else next(rest) for a, flag in zip(leaves, is_shared, strict=True)],
        )

    def refine(both: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        turns, earlier = both[0], whole(both[1])
        sums, factor, _, is_open = earlier
        # Tied to the loop, or XLA would start on these beforehand.
        _, zero, mean, inverse = lax.optimization_barrier(
            (turns, np.int32(0), sums.x.mean, factor.inverse)
        )
        is_in_range = accuracy.in_range(sums.y.square)
        rows = window.within(
            designs=Chunk(zero, window.shape[0]), responses=Chunk(zero, window.shape[3])
        )
        # A response that was out of range starts again from its mean, in a unit of its own.
        unit = column_units(rows, rows.Y(), sums.y.mean.high)
        ratio = sums.y.unit * reciprocal(unit)
        slopes = jnp.where(is_in_range, factor.slopes * ratio, 0)
        sums = replace(sums, x=replace(sums.x, mean=mean), y=replace(sums.y, unit=unit))
        factor = replace(factor, inverse=inverse, slopes=slopes)
        step, left, mean = _regress_residuals(rows, sums, factor, intercept, tuning)

        # Undo the change of variable in double words, so that the sums agree with the fit.
        xx = Double.of((sums.xx.high + sums.xx.high.swapaxes(0, 1)) / 2)
        xy = total(xx * slopes[None], 1) + left.xy
        yy = total((xy + left.xy) * slopes, 0)[None] + left.yy
        square = jnp.where(is_in_range, sums.y.square * ratio * ratio, left.y.square)
        y = replace(sums.y, mean=mean.map(lambda word: word * unit), square=square)
        rss_error = accuracy.typical_error(n, dtype) * left.y.magnitude[0]
        sums = replace(sums, y=y, xy=xy, yy=yy, rss_error=rss_error)
        effects = regress(sums, inverse, factor.columns, intercept).effects
        factor = replace(step, slopes=slopes + step.slopes, effects=effects)

        # Residuals have no common sign, so only the part of them that the step explains cancels.
        size = step.cancelled(
            _model_squares(sums, intercept)[0], jnp.abs(left.y.magnitude - step.rss[None])
        )
        holds = accuracy.response_holds(
            factor, size, loss, accuracy.sum_error(n, dtype), problem.count
        )
        is_left = ~holds & (left.y.magnitude[0] > 0) & (turns + 1 < MOST_REFINEMENTS)
        later = State(sums, factor, jnp.full(is_open.shape, Method.RESIDUALS, jnp.int8), is_left)
        return turns + 1, jax.tree.map(
            lambda a, b: lax.select(jnp.broadcast_to(is_open, b.shape), a, b), own(later), both[1]
        )

    return whole(
        lax.while_loop(lambda both: some(both[1][-1]), refine, (jnp.int32(0), own(state)))[1]
    )


def _concluded(problem: Problem, window: Window | None, state: State) -> Solution:
    sums, factor, intercept = state.sums, state.factor, problem.intercept
    if window:
        sums, factor = _as_given(problem, window, sums, factor)
    else:
        sums = _given_sums(problem)
    problem_p = len(factor.columns)
    wanted = jnp.ones_like(factor.columns) if problem.columns is None else problem.columns
    precise = accuracy.design_is_precise(sums, factor, intercept, problem.is_coarse)
    if intercept and window is None:
        precise &= accuracy.suits_intercept(sums, factor)
    is_dependent = ~(every(factor.columns == wanted) | problem.independent)
    design_status = first_fault(
        {
            Status.NON_FINITE: ~sums.x_is_finite,
            Status.RANK_DEFICIENT: is_dependent,
            Status.IMPRECISE: ~precise,
        }
    )
    columns = factor.columns if problem.independent else problem.columns
    df = (
        problem.count
        - int(intercept)
        - (problem_p if columns is None else total(columns.astype(problem.count.dtype), 0))
    )
    status = judge(sums, factor, problem.count, df, design_status, intercept, problem.is_coarse)
    estimates = estimate(sums, factor, df, status, intercept)
    if window:
        sums = sums.checked()
    is_sound = design_status == Status.OK
    factor = factor.with_stand_ins(is_sound, is_sound & sums.y_is_finite).about(sums, intercept)
    return Solution(sums, factor, design_status, status, estimates, state.method, ~state.is_open)


def _as_given(problem: Problem, window: Window, sums: Sums, factor: Factor) -> tuple[Sums, Factor]:
    """Note how the rows had been rounded and what was wrong with them, and undo any shift."""
    weight, digits = sums.weight, _digits(problem)
    x, y = (
        Columns.of(c.mean, c.unit, c.square, weight, own and own.eps)
        for c, own in zip((sums.x, sums.y), digits, strict=True)
    )
    x_is_finite = x.is_finite() & (weight.high < jnp.inf)
    sums = replace(sums, x=x, y=y, x_is_finite=x_is_finite, y_is_finite=y.is_finite() & x_is_finite)
    if window.is_weighted:
        is_negative = (
            largest(jnp.where(window.signed_weights() < 0, 1, 0).astype(weight.high.dtype), 1) > 0
        )  # type: ignore[operator]
        sums = replace(sums, has_negative_weight=window.inward(is_negative.T))
    if not problem.is_coarse:
        return sums, factor

    def moved(columns: Columns, origin: Double, ties: Array) -> tuple[Columns, Array]:
        scaled = origin.high * reciprocal(columns.unit)
        of_mean = (
            weight.high[None] * (accuracy.ROUNDINGS * jnp.finfo(scaled.dtype).eps * scaled) ** 2
        )
        changes = {"mean": columns.mean + origin, "magnitude": columns.magnitude + of_mean}
        return replace(columns, ties=ties, **changes), scaled

    (x, x_origin), (y, y_origin) = map(moved, (x, y), (d.origin for d in digits), tie_rates(window))
    sums = replace(sums, x=x, y=y).only(problem.columns)
    return sums, replace(
        factor,
        origin=factor.origin - total(factor.inverse * x_origin[None], 1),
        intercept=factor.intercept + (y_origin[0] - total(factor.slopes * x_origin, 0)),
    )
