"""Every error bound and verdict: which method is good enough, and whether a fit has failed.

Two kinds of rounding are bounded here, both from the sums alone.

- Ours, in adding up products. A sum is off by `sum_error` times the size of its terms, and the
  result by that times the share of those terms that cancels. If that is too much, a dearer method
  runs.
- The data's own, before they came here. No method can undo it. A column that it could explain is
  dependent. In float32 it can also move a fit that is exact for the numbers given away from the fit
  for the numbers meant, which is then `IMPRECISE`.

Sizes are sums of squares, in the sums' units.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg._arithmetic.reductions import every, largest, total
from jaxreg._jax.records import joined
from jaxreg._least_squares.factor import Factor
from jaxreg._least_squares.sums import Columns, Sums, reciprocal

# The longest run of plain additions. Rounding grows with it, and exact sums need 8 spare bits.
BLOCK_ROWS = 256
# Errors allowed: relative in s and se, and in a coefficient relative to itself or to its se.
TOLERANCES = {np.dtype("float64"): (1e-12, 1e-12, 1e-12), np.dtype("float32"): (1e-3, 0.0, 1e-2)}
# For an added column's coefficient, in its se. That bound is for residuals all of one sign, so it
# is far from tight.
ADDED_TOLERANCES = {np.dtype("float64"): 1e-10, np.dtype("float32"): 1e-2}
# A remainder counts as nothing within this many roundings of the values themselves, or within the
# noise of double-word sums, which is this many roundings of the centred values.
ROUNDINGS = 4
SUM_NOISE = 24
# What the rounding of float32 data may do: to a result, in its standard errors, and to what a
# column adds to the others, as a share of that.
STANDARD_ERRORS = 0.05
BLUR = 0.02
EXACT_FIT_SPREAD = 1000
# Beyond this many rows, a log density in one float32 is too coarse to compare or to sample.
EVIDENCE_ROWS = 250_000
# Above this, rounding may well land on a whole number.
WHOLE_NUMBERS = 2**17
_SINGLE = float(np.finfo(np.float32).eps)


def block_length(n: int) -> int:
    """Rows in each of the fewest equal blocks that cover `n`."""
    return -(-n // -(-n // BLOCK_ROWS))


def sum_error(n: int, dtype: np.dtype) -> float:
    """A bound on the relative error of a sum. Repeats round alike, so it is linear in length."""
    return run_error(block_length(n), dtype)


def run_error(length: Any, dtype: np.dtype) -> Any:
    """The same of one run of plain additions, whose `length` may be traced."""
    return float(jnp.finfo(dtype).eps) * (2 + length / 20)


def typical_error(n: int, dtype: np.dtype) -> float:
    """What that error mostly is. The blocks' errors average out."""
    return float(jnp.finfo(dtype).eps) * (1 + 4 * min(n / BLOCK_ROWS, BLOCK_ROWS / n) ** 0.5)


def in_range(squares: Array) -> Array:
    """Whether working precision can multiply such sums without overflow or underflow."""
    limit = float(jnp.finfo(squares.dtype).tiny) ** 0.5
    return (squares > limit) & (squares < 1 / limit)


def is_zero_or_in_range(mean: Array) -> Array:
    return (mean == 0) | in_range(mean * mean)


def model_squares(sums: Sums, intercept: bool) -> list[Array]:
    """Of `x` and of `y`, about the model's centre."""
    return [c.square if intercept else c.about_zero(sums.weight) for c in (sums.x, sums.y)]


def design_loss(sums: Sums, factor: Factor, squares: Array, intercept: bool, error: float) -> Array:
    """By how much the design magnifies an `error` in sums of these `squares`.

    It is too large for `design_holds` if a column may be dependent, or a sum out of range.
    """
    margin = jnp.asarray(TOLERANCES[squares.dtype][0] / error, squares.dtype)
    floor = noise(sums.x, sums, intercept) * jnp.broadcast_to(margin, squares.shape)
    loss = jnp.maximum(largest(factor.amplification(squares + floor), 0), 1)
    is_safe = every(in_range(squares) | ~factor.columns) & in_range(sums.weight.high)
    return jnp.where(is_safe, loss, jnp.inf)


def design_holds(loss: Array, error: float) -> Bool[Array, ""]:
    return loss * error < TOLERANCES[loss.dtype][0]


def response_holds(factor: Factor, size: Array, loss: Array, error: float, count: Array) -> Array:
    """Whether the coefficients and `rss` are accurate, if terms of this `size` cancelled."""
    of_spread, of_itself, of_se = TOLERANCES[loss.dtype]
    moved = error**2 / 4 * size * loss  # squared, and in units of each coefficient's own √V
    within = moved * count <= of_se**2 * factor.rss
    if of_itself:
        of_intercept, of_slopes = factor.variances()
        weakest = jnp.maximum(
            largest(of_slopes / jnp.where(factor.columns, factor.slopes**2, 1), 0),
            of_intercept / jnp.where(of_intercept == 0, 1, factor.intercept**2),
        )
        within |= moved * weakest < of_itself**2
    return within & (error * size < of_spread * factor.rss)


def candidate_holds(rss: Array, size: Array, error: Any, count: Array) -> Array:
    """Whether a candidate's `rss`, and its slope on a fit's residuals, are accurate.

    Those are orthogonal to the other columns, so the design's conditioning plays no part.
    """
    within = error**2 / 4 * size * count <= ADDED_TOLERANCES[rss.dtype] ** 2 * rss
    return within & (error * size < TOLERANCES[rss.dtype][0] * rss)


def evidence_holds(factor: Factor, rss_error: Array, count: Array, least: float) -> Array:
    """Whether `rss` gives the evidence to 0.01, or to `least` roundings for each row."""
    allowed = jnp.maximum(0.02, least * _SINGLE * count) * factor.rss
    return (rss_error * count <= allowed) | (count > EVIDENCE_ROWS)


def evidence_error(sums: Sums, count: Array, slopes: Array, s: Array, value: Array) -> Array:
    """About how far rounding has moved a log marginal likelihood of this `value`."""
    eps, scale = jnp.finfo(s.dtype).eps, sums.y.unit[0] / s
    of_x, of_y = (jnp.where(c.ties > 0, rounding(c, sums, True), 0) for c in (sums.x, sums.y))
    of_data = jnp.sqrt(of_y[0] * scale**2 + total(of_x * (slopes * sums.x.unit / s) ** 2, 0)) / 3
    of_terms = eps / 2 * (count * (1 + jnp.abs(jnp.log(s))) + jnp.abs(value))
    return of_terms + sums.rss_error * scale**2 / 2 + of_data


def noise(columns: Columns, sums: Sums, intercept: bool) -> Array:
    """For each column, the size of a change too small to mean anything."""
    of_sums = (SUM_NOISE * float(jnp.finfo(columns.unit.dtype).eps)) ** 2 * columns.square
    return (ROUNDINGS * columns.eps) ** 2 * _magnitude(columns, sums, intercept) + of_sums


def rounding(columns: Columns, sums: Sums, intercept: bool) -> Array:
    """For each column, the size of one float32 rounding in every row; 0 if it came in float64."""
    return jnp.where(columns.eps < _SINGLE, 0, _SINGLE**2 * _magnitude(columns, sums, intercept))


def _magnitude(columns: Columns, sums: Sums, intercept: bool) -> Array:
    """A shift before rounding helps only a model that is itself centred."""
    if intercept:
        return columns.magnitude
    return jnp.maximum(columns.magnitude, sums.weight.high[None] * columns.scaled_mean().high ** 2)


def inexact(values: Array, ties: Array | float = 1.0) -> Array:
    """Whether each may have been rounded. `ties` is 0 for a column that held whole numbers."""
    return (jnp.round(values) != values) | (
        jnp.abs(values) > jnp.where(ties == 0, 2**24, WHOLE_NUMBERS).astype(values.dtype)
    )


def column_test(sums: Sums, intercept: bool, drop_blurred: bool) -> Callable[..., Any]:
    """For `eliminate`: whether a column is independent of those before it."""
    floor, blur = noise(sums.x, sums, intercept), rounding(sums.x, sums, intercept)

    def keeps(weights: Array, pivot: Array, variances: Array) -> Array:
        is_independent = pivot > total(weights**2 * floor, 0)
        return (
            is_independent & every(blur * variances < BLUR**2) if drop_blurred else is_independent
        )

    return keeps


def sharp_columns(sums: Sums, factor: Factor, intercept: bool) -> Bool[Array, " p"]:
    """Whether rounding is small beside what each column adds to the others."""
    return rounding(sums.x, sums, intercept) * factor.variances()[1] < BLUR**2


def each_column_is_sharp(sums: Sums, count: Array, intercept: bool, least_share: Array) -> Array:
    """For a singular design, which has no factor. RSS is at least `least_share` of `S_yy`."""
    sharp, effect = jnp.array(True), jnp.zeros_like(count)
    for c in (sums.x, sums.y):
        blur = rounding(c, sums, intercept) / jnp.where(c.square > 0, c.square, jnp.inf)
        sharp, effect = (
            sharp & every(blur < BLUR**2),
            effect + total(blur * (1 + count * c.ties), 0),
        )
    return sharp & (effect <= STANDARD_ERRORS**2 * least_share)


def is_clear_of_underflow(columns: Columns, sums: Sums) -> Array:
    info, size = jnp.finfo(columns.unit.dtype), columns.about_zero(sums.weight)
    least = sums.weight.high[None] * (reciprocal(columns.unit) * float(info.tiny / info.eps)) ** 2
    return every((size == 0) | (size >= least))


def suits_intercept(sums: Sums, factor: Factor) -> Array:
    """Whether sums that may have been checked only about zero are good enough about the mean."""
    loss = largest(factor.amplification(sums.x.square), 0)
    return sums.suits_intercept | design_holds(loss, sum_error(BLOCK_ROWS, loss.dtype))


def judge_residual(
    sums: Sums, factor: Factor, count: Array, df: Array, intercept: bool, coarse: bool
) -> tuple[Array, Array]:
    """Whether the fit is exact, and whether rounding leaves that verdict, or `s`, sound.

    `coarse` says that some of the data may have come in a narrower type than float64.
    """
    parts = sums.x, sums.y
    floors = [noise(columns, sums, intercept) for columns in parts]
    exact = ~(factor.rss > factor.cancelled(*floors))
    if not coarse:
        return exact, jnp.ones_like(exact)
    errors = [rounding(columns, sums, intercept) for columns in parts]
    # Errors average out over the rows, except where they are tied.
    effects = [
        e * (1 / jnp.maximum(count, 1)[None] + c.ties) for e, c in zip(errors, parts, strict=True)
    ]
    is_sharp = factor.cancelled(*effects) * df <= STANDARD_ERRORS**2 * factor.rss
    # An exact fit leaves no more than one rounding, of a response that varies by far more.
    own = [
        jnp.where(c.eps < _SINGLE, floor, e * (c.eps / _SINGLE) ** 2)
        for c, floor, e in zip(parts, floors, errors, strict=True)
    ]
    is_credible = (factor.rss <= factor.cancelled(*own)) & (
        sums.y.square[0] >= EXACT_FIT_SPREAD**2 * factor.cancelled(*errors)
    )
    return exact, jnp.where(exact, is_credible, is_sharp)


def residuals_add_up(share: Array, noise: Array) -> Array:
    """Whether squared residuals with this `noise`, as a `share` of the RSS, can be the fit's."""
    return (
        jnp.abs(share - 1)
        < 100 * TOLERANCES[share.dtype][0] ** 1.5 + 4 * jnp.sqrt(noise) + 64 * noise + 1e-9
    )


def residuals_hold(factor: Factor, sums: Sums, s: Array, intercept: bool) -> Bool[Array, ""]:
    """Whether working precision finds them well enough to test a column against.

    The `factor` is in the data's units. Each term of a fitted value is rounded twice.
    """
    of_x, of_y = model_squares(sums, intercept)
    terms = total(jnp.sqrt(of_x) * jnp.abs(factor.slopes) * sums.x.unit)
    size = terms + jnp.sqrt(of_y[0]) * sums.y.unit[0]
    return 2 * jnp.finfo(s.dtype).eps * size <= ADDED_TOLERANCES[s.dtype] * s


def rows_match(sums: Sums, X: Array, y: Array, weights: Array) -> Array:
    """Whether rows, less the means and in the units of `sums`, have those means and products."""
    c, weight = jax.tree.map(joined, sums.x, sums.y), sums.weight
    spread, size = jnp.sqrt(c.square), jnp.sqrt(c.about_zero(weight))
    # They may have been rounded from another origin than in the fit.
    slack = jnp.minimum(0.01 * spread, c.eps * size) + ROUNDINGS * c.eps * jnp.sqrt(c.magnitude)
    slack += 1000 * jnp.finfo(y.dtype).eps * spread

    X, y = jnp.where(weights[:, None] != 0, X, 0), jnp.where(weights != 0, y, 0)
    totals = joined((weights[:, None] * X).sum(0), (weights * y).sum()[None])
    cross = ((weights * y)[:, None] * X).sum(0) - sums.xy.high
    of_cross = slack[:-1] * (spread[-1] + slack[-1]) + slack[-1] * spread[:-1]
    return every(jnp.abs(joined(totals, cross)) <= joined(slack * jnp.sqrt(weight.high), of_cross))


def leverage_error(factor: Factor, sums: Sums, intercept: bool) -> Float[Array, ""]:
    """From a `factor` in the data's units, and from applying it to a row."""
    squares = model_squares(sums, intercept)[0]
    dtype, sizes = squares.dtype, jnp.sqrt(squares) * sums.x.unit
    loss = 1 + total(total((factor.inverse * sizes[None]) ** 2))
    in_factor = jnp.minimum(loss * sum_error(BLOCK_ROWS, dtype), TOLERANCES[dtype][0])
    return jnp.maximum(in_factor, 8 * jnp.finfo(dtype).eps * jnp.sqrt(loss))
