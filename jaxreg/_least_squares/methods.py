"""The three ways to a chunk of regressions. Each says which of them it could not settle.

1. One pass in working precision, about a point near the means, settles most.
2. A close fit, whose residual is lost in the difference of two large sums, is refined: its
   residuals are found in double words, and regressing those cancels nothing.
3. What is left, mostly ill-conditioned designs, is summed and factored in double words.

From sums there are no rows to go back to, so only the first and the third apply. Shapes are as in
`sums.py`.
"""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxreg._arithmetic.double import Double, exact_sum
from jaxreg._arithmetic.reductions import every, largest, some, total
from jaxreg._jax.records import replace, zero_unless
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.centring import about_means, assembled, from_products
from jaxreg._least_squares.factor import Factor, exact_factor, plain_factor, regress, unshifted
from jaxreg._least_squares.problem import Method, Problem
from jaxreg._least_squares.products import (
    column_units,
    exact_products,
    products,
    residual_products,
    weight_unit,
)
from jaxreg._least_squares.rows import Window, typical_row
from jaxreg._least_squares.sums import Columns, Sums, diagonal, reciprocal, unit_for
from jaxreg._least_squares.tuning import Tuning

MOST_REFINEMENTS = 3


class State(NamedTuple):
    """The best results so far."""

    sums: Sums
    factor: Factor
    method: Int[Array, ""]
    is_settled: Bool[Array, ""]
    is_dependent: Bool[Array, ""] | None = None  # only double words can tell
    is_in_range: bool = False  # True if no fit that is settled can overflow or underflow


def in_working_precision(problem: Problem, window: Window | None, tuning: Tuning) -> State:
    """The first method, and then the second where the job is large enough to repay compiling it."""
    dtype, intercept, count = problem.count.dtype, problem.intercept, problem.count
    n = window.shape[1] if window else 1
    error: Any = accuracy.sum_error(n, dtype)
    if window:
        sums, of_x, of_y = _plain_sums(problem, window, tuning)
    else:
        sums = problem.given_sums
        of_x, of_y = sums.x.square, sums.y.square
    typical: Any = accuracy.typical_error(n, dtype)
    if summed := problem.summed:
        error, typical, of_x, of_y = summed.error, summed.error / 4, summed.of_x, summed.of_y
    is_flat, in_range = of_y[0] == 0, accuracy.in_range(of_y[0])
    if not intercept:
        of_x, of_y = of_x + sums.x.about_zero(sums.weight), of_y + sums.y.about_zero(sums.weight)
    factor = plain_factor(sums, intercept, problem.columns, tuning)
    loss = accuracy.design_loss(sums, factor, of_x, intercept, error)
    is_sound = accuracy.design_holds(loss, error)
    if problem.independent and problem.is_coarse:
        is_sound &= every(accuracy.sharp_columns(sums, factor, intercept))

    size = factor.cancelled(of_x, of_y)
    rss_error = typical * size
    if problem.is_candidate:
        holds = accuracy.candidate_holds(factor.rss, size, error, count) & in_range
    else:
        holds = accuracy.response_holds(factor, size, loss, error, count) & in_range
        if dtype == jnp.float32:
            holds &= accuracy.evidence_holds(factor, rss_error, count, 16 if window else 0)
    # No method can do more for a NaN, or for a constant, and many responses often include one.
    holds |= jnp.isnan(sums.y.mean.high[0])
    if is_flat.shape != is_sound.shape:
        holds |= (
            is_flat
            & (largest(jnp.abs(factor.slopes), 0) == 0)
            & (factor.rss == 0)
            & accuracy.is_zero_or_in_range(sums.y.mean.high[0])
        )
    if window:
        sums = replace(
            sums, rss_error=rss_error, suits_intercept=jnp.full_like(is_sound, intercept)
        )
    if origins := _origins(problem, sums):
        rough = origins[0].high, origins[1].high  # the bound allows for a rounding of each slope
        factor = replace(factor, intercept=unshifted(factor.intercept, factor.slopes, rough))
    state = State(sums, factor, jnp.full(holds.shape, Method.ONE_PASS, jnp.int8), holds)
    if window and problem.only != Method.ONE_PASS and window.work > tuning.small_work:
        state = _refined(problem, window, state, ~holds & is_sound & in_range, loss, tuning)
    return state._replace(is_settled=state.is_settled & is_sound, is_in_range=window is not None)


def in_double_words(problem: Problem, window: Window | None, tuning: Tuning) -> State:
    intercept = problem.intercept
    sums = _exact_sums(problem, window, tuning) if window else problem.given_sums
    keeps = accuracy.column_test(sums, intercept, problem.independent and problem.is_coarse)
    factor = exact_factor(sums, intercept, keeps, _origins(problem, sums))
    if window and window.shape[1] > 2:
        # A fit can be so close that even these sums leave `rss` short of digits.
        rss, size = factor.rss, factor.cancelled(*accuracy.model_squares(sums, intercept))
        is_blurred = rss < jnp.finfo(size.dtype).eps * size

        def from_residuals() -> Array:
            return jnp.where(
                is_blurred, _regress_residuals(problem, window, sums, factor, tuning)[0].rss, rss
            )

        factor = replace(factor, rss=lax.cond(some(is_blurred), from_residuals, lambda: rss))
    method = jnp.full(factor.rss.shape, Method.DOUBLE_WORDS, jnp.int8)
    is_kept = factor.columns if problem.columns is None else factor.columns == problem.columns
    is_dependent = None if problem.independent else ~every(is_kept)
    return State(sums, factor, method, jnp.ones(method.shape, bool), is_dependent)


def _origins(problem: Problem, sums: Sums) -> tuple[Double, Double] | None:
    """What was taken from `x` and `y` before they were rounded, in the sums' units."""
    if problem.rows is None or not problem.is_coarse:
        return None
    x, y = (
        digits.origin.map(functools.partial(operator.mul, reciprocal(columns.unit)))
        for digits, columns in zip(problem.digits, (sums.x, sums.y), strict=True)
    )
    return x, y


def _plain_sums(problem: Problem, window: Window, tuning: Tuning) -> tuple[Sums, Array, Array]:
    """Also the sums of squares about the shifts, which scale the rounding errors."""
    shifts = typical_row(window)
    found = products(window, *shifts, tuning)
    weight = found.design[0, 0]
    if window.all_weights is None:  # as a constant, it saves a division and a kernel
        weight = jnp.full_like(weight, window.shape[1])
    offsets, centred = about_means(found, 1 / weight)
    means = tuple(map(exact_sum, shifts, offsets, strict=True))
    units = tuple(map(jnp.ones_like, offsets))
    sums = assembled(Double.of(weight), tuple(map(Double.of, centred)), means, units, problem.eps)
    sums = sums.only(problem.columns)
    squares = diagonal(found.design)[1:]
    return (
        sums,
        squares if problem.columns is None else jnp.where(problem.columns, squares, 0),
        found.own,
    )


def _exact_sums(problem: Problem, window: Window, tuning: Tuning) -> Sums:
    if window.shape[1] == 1:
        return _of_one_row(problem, window)
    shifts, constant = typical_row(window, sampled=False), weight_unit(window)
    units = column_units(window, window.X(), shifts[0]), column_units(window, window.Y(), shifts[1])
    found = exact_products(window, shifts, (constant, *units), tuning)
    return from_products(found, shifts, (constant, *units), problem.eps).only(problem.columns)


def _of_one_row(problem: Problem, window: Window) -> Sums:
    """It is its own mean and has no spread, which saves most of an update row by row."""
    means, weights = typical_row(window), window.weights()
    weights = jnp.ones((window.shape[0], 1, 1)) if weights is None else weights
    weight = Double.of(window.inward(weights[:, 0].T.astype(means[0].dtype)))
    x, y = map(jnp.zeros_like, means)
    centred = tuple(map(Double.of, (x[:, None] * x[None], x * y, y)))
    units = tuple(unit_for(jnp.abs(mean) * weight_unit(window)) for mean in means)
    return assembled(weight, centred, tuple(map(Double.of, means)), units, problem.eps).only(
        problem.columns
    )


def _regress_residuals(
    problem: Problem, window: Window, sums: Sums, factor: Factor, tuning: Tuning
) -> tuple[Factor, Sums, Double]:
    """Their fit, with the whole intercept; their sums; and the mean of `y` that they imply."""
    intercept = problem.intercept
    x, y, weight, per_x = sums.x, sums.y, sums.weight, reciprocal(sums.x.unit)
    origins = _origins(problem, sums)
    fitted_mean = total(x.scaled_mean() * factor.slopes, 0)[None]
    constant = zero_unless(intercept, y.scaled_mean() - fitted_mean)
    line = reciprocal(y.unit), constant, factor.slopes * per_x, problem.columns
    _, cross, own = residual_products(window, x.mean.high, *line, tuning)
    mean = cross[:1] * (1 / weight.high)[None]
    xy = jnp.where(factor.columns, (cross[1:] - cross[:1] * x.mean.low) * per_x, 0)
    yy = own - cross[:1] * mean
    y = Columns.of(Double.of(mean), jnp.ones_like(y.unit), yy, weight)
    sums = replace(sums, y=y, xy=Double.of(xy), yy=Double.of(yy))
    step = regress(sums, factor.inverse, factor.columns, intercept)
    slopes = exact_sum(factor.slopes, step.slopes)
    step = replace(step, intercept=unshifted(constant[0] + step.intercept, slopes, origins))
    return step, sums, y.mean + (constant + fitted_mean)


def _symmetric(matrix: Array) -> Double:
    return Double.of((matrix + matrix.swapaxes(0, 1)) / 2)


def _refined(
    problem: Problem, window: Window, state: State, is_open: Array, loss: Array, tuning: Tuning
) -> State:
    """Regress the residuals of each open fit and add the two fits, until that cancels nothing."""
    intercept, n, dtype = problem.intercept, window.shape[1], loss.dtype

    # The new sums hold the residual only beside the very same `xx`, to the last bit.
    first_xx = lax.optimization_barrier(state.sums.xx.high)
    state = state._replace(sums=replace(state.sums, xx=_symmetric(first_xx)))

    def improved(state: State, turns: Array) -> tuple:
        sums, factor = state.sums, state.factor
        # Tied to the loop, or XLA would start on these even if it never turns.
        given = window.all_X, window.all_Y, sums.x.mean, factor.inverse, first_xx
        X, Y, mean, inverse, xx = (lax.optimization_barrier((turns, part))[1] for part in given)
        rows = dataclasses.replace(window, all_X=X, all_Y=Y)
        sums, factor = replace(sums, x=replace(sums.x, mean=mean)), replace(factor, inverse=inverse)
        step, left, mean = _regress_residuals(problem, rows, sums, factor, tuning)

        # Undo the change of variable in double words, so that the sums agree with the fit.
        xy = total(_symmetric(xx) * factor.slopes[None], 1) + left.xy
        yy = total((xy + left.xy) * factor.slopes, 0)[None] + left.yy
        squares = left.y.magnitude
        rss_error = accuracy.typical_error(n, dtype) * squares[0]
        factor = replace(
            factor, slopes=factor.slopes + step.slopes, intercept=step.intercept, rss=step.rss
        )

        # Residuals have no common sign, so only the part of them that the step explains cancels.
        size = step.cancelled(
            accuracy.model_squares(sums, intercept)[0], jnp.abs(squares - step.rss[None])
        )
        holds = accuracy.response_holds(
            factor, size, loss, accuracy.sum_error(n, dtype), problem.count
        )
        is_settled = holds | (squares[0] == 0) | (turns + 1 == MOST_REFINEMENTS)
        method = jnp.full_like(state.method, Method.RESIDUALS)
        return (
            (mean, xy, yy, rss_error),
            (factor.slopes, factor.intercept, factor.rss),
            method,
            is_settled,
        )

    # Only what changes goes round the loop, since XLA stores each array that does.
    def whole(own: tuple) -> State:
        (mean, xy, yy, rss_error), (slopes, constant, rss), method, is_settled = own
        sums = replace(
            state.sums, y=replace(state.sums.y, mean=mean), xy=xy, yy=yy, rss_error=rss_error
        )
        return State(
            sums,
            replace(state.factor, slopes=slopes, intercept=constant, rss=rss),
            method,
            is_settled,
        )

    def turn(carry: tuple[Array, Array, tuple]) -> tuple[Array, Array, tuple]:
        turns, is_open, earlier = carry
        later = improved(whole(earlier), turns)
        chosen = jax.tree.map(
            lambda a, b: lax.select(jnp.broadcast_to(is_open, b.shape), a, b), later, earlier
        )
        return turns + 1, is_open & ~later[-1], chosen

    sums, factor = state.sums, state.factor
    own = (
        (sums.y.mean, sums.xy, sums.yy, sums.rss_error),
        (factor.slopes, factor.intercept, factor.rss),
    )
    start = jnp.int32(0), is_open, (*own, state.method, state.is_settled)
    return whole(lax.while_loop(lambda carry: some(carry[1]), turn, start)[2])
