"""Sums and a normal prior, as one least-squares problem for the solver.

The prior is so many more rows of data. Its matrix is merged in as such, and its diagonal is added
in place. A coefficient is *tight* if its prior outweighs the data. Such a one is measured from its
prior mean and in its prior standard deviations, which keeps the values, and the derivative in its
variance, right all the way down to a variance of 0.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import largest, total
from jaxreg._arithmetic.triangular import root_or_zero
from jaxreg._jax.records import replace, zero_unless
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.factor import Factor, identity_like
from jaxreg._least_squares.problem import Method, Solution
from jaxreg._least_squares.solve import solve
from jaxreg._least_squares.status import Status
from jaxreg._least_squares.sums import (
    Columns,
    Sums,
    combine,
    diagonal,
    or_one,
    reciprocal,
    tangent_only,
    unit_for,
)
from jaxreg._model.penalty import Penalty
from jaxreg._model.reduction import posed

MOST_MAGNIFIED = (accuracy.STANDARD_ERRORS / 3) ** 2


class Penalised(NamedTuple):
    """`factor` is in the units of `sums`, and its `rss` includes the penalty."""

    sums: Sums
    factor: Factor
    design_status: Int[Array, ""]
    log_root: Float[Array, ""]  # half the log of the prior's determinant over the posterior's
    is_settled: Bool[Array, ""]


class Scales(NamedTuple):
    """Of each slope's prior, in the new `unit` of its column."""

    unit: Float[Array, " p"]
    is_tight: Bool[Array, " p"]
    precision: Float[Array, " p"]  # capped, and a constant where it is tight
    stretch: Float[Array, " p"]  # 1, with the derivatives of a tight one's standard deviation
    narrowing: Float[Array, " p"]  # the true variance over the capped one
    log_root: Float[Array, " p"]


def penalised(
    sums: Sums,
    count: Double,
    penalty: Penalty,
    intercept: bool,
    columns: Array | None,
    only: Method | None,
) -> Penalised:
    sums = sums.only(columns)
    if penalty.matrix:
        sums = combine(sums, _as_rows(penalty, intercept))
    weight, slopes = sums.weight.value, slice(int(intercept), None)
    of_data, of_prior, level_variance = penalty.shares(weight)
    scales = _scales(sums, penalty, slopes, weight * (of_prior if intercept else 1))
    mean, level_mean = penalty.mean[slopes], penalty.mean[:1]
    sums = sums.in_units(scales.unit, _y_unit(sums, penalty, scales, intercept, of_prior))
    per_y = reciprocal(sums.y.unit)

    mean = mean.map(lambda word: word * scales.unit * per_y)
    shift = lax.stop_gradient(zero_unless(scales.is_tight, mean))
    work, target = sums, None
    if not penalty.has_flat_intercept:
        work, target = _less_fitted(sums, shift), mean - shift
        if intercept:
            work = _with_level_prior(work, level_mean, of_data, of_prior, level_variance)
    work = _with_diagonal(work, scales, target)
    if intercept:  # the level's variance is known already, so any weight will do
        work = replace(work, weight=Double.of(jnp.ones_like(weight)))
    solution = solve(posed(work, count, intercept, columns, only))

    factor = _with_tight_restored(solution.factor, scales, mean, target)
    if target is not None:
        effects = _effects(solution.factor, work, shift.high / scales.stretch, intercept)
        factor = replace(factor, effects=effects)
    log_root = solution.log_root + total(jnp.where(factor.columns, scales.log_root, 0))
    status = solution.design_status
    if intercept:
        centre, level = sums.x.mean, sums.y.mean
        if not penalty.has_flat_intercept:
            centre, level = _drawn_to_prior(sums, level_mean, of_data, level_variance)
        factor = replace(factor, centre=centre, level=level[0], level_variance=level_variance)
        log_root += log_level_root(penalty, of_prior, level_variance)
        status = jnp.where(lacks_level(penalty, weight), jnp.int8(Status.TOO_FEW_ROWS), status)
    if penalty.matrix:
        log_root += penalty.matrix.log_root
    is_settled = solution.is_settled
    if penalty.scale:
        of_rows, of_ours = _magnified(sums, factor, solution, count.value, penalty, intercept)
        is_settled &= of_ours < MOST_MAGNIFIED
        is_blurred = (status == Status.OK) & ~(jnp.maximum(of_rows, of_ours) < MOST_MAGNIFIED)
        status = jnp.where(is_blurred, jnp.int8(Status.IMPRECISE), status)
    flags = {name: getattr(solution.sums, name) for name in ("x_is_finite", "y_is_finite")}
    return Penalised(replace(sums, **flags), factor, status, log_root, is_settled)


def _magnified(
    sums: Sums, factor: Factor, solved: Solution, count: Array, penalty: Penalty, intercept: bool
) -> tuple[Array, Array]:
    """The squared errors, in standard errors, that come of a `σ` held below the residuals.

    The solver weighs rounding against the residuals, so what it allows grows by their excess over
    `σ`. The first is the rounding of the data. The second is ours, which double words remove.
    """
    rss, n, dtype = jnp.maximum(factor.rss, 0), count - penalty.n_flat, count.dtype
    beyond = penalty.excess(rss, n, penalty.variance(rss, n, sums.y.unit[0])[1]) - 1
    of_rows = total(accuracy.rounding(sums.x, sums, intercept) * factor.variances()[1])

    squares = accuracy.model_squares(solved.sums, intercept)
    loss = jnp.maximum(largest(solved.factor.amplification(squares[0])), 1)
    size = solved.factor.cancelled(*squares)
    size += factor.cancelled(*accuracy.model_squares(sums, intercept))
    moved = accuracy.run_error(jnp.minimum(count, accuracy.BLOCK_ROWS), dtype) ** 2 * size * loss
    of_ours = jnp.fmin(moved / rss * jnp.maximum(n, 1), accuracy.TOLERANCES[dtype][2] ** 2)
    is_exact = (sums.rss_error == 0) & (solved.method == Method.DOUBLE_WORDS)
    return of_rows * beyond, jnp.where(is_exact | penalty.is_for_evidence, 0, of_ours * beyond)


def log_level_root(penalty: Penalty, of_prior: Array, level_variance: Array) -> Array:
    """Half the log of `of_prior`, or if that is flat of `level_variance`."""
    strength, spread = penalty.strength[0], penalty.spread[0]
    is_tight = of_prior > 0.5
    is_loose = (strength > 0) & ~is_tight  # in factors, since its share may underflow
    logs = jnp.log(jnp.where(is_loose, strength, 1)) - jnp.log(jnp.where(is_loose, spread, 1))
    return (logs + jnp.log(jnp.where(is_tight, of_prior, level_variance))) / 2


def lacks_level(penalty: Penalty, weight: Array) -> Array:
    """Whether neither a row nor the prior says anything of the intercept."""
    return (penalty.strength[0] == 0) & ~(weight > 0)


def _scales(sums: Sums, penalty: Penalty, slopes: slice, offset_weight: Array) -> Scales:
    """`offset_weight` is that with which the means count in `X'X`."""
    x, spread, strength = sums.x, penalty.spread[slopes], penalty.strength[slopes]
    a, b, offset_weight = lax.stop_gradient((spread, strength, offset_weight))
    size = x.unit * jnp.sqrt(x.about_zero(Double.of(offset_weight)))
    root = jnp.sqrt(b) / jnp.sqrt(a)
    # Beyond the cap, the data move a coefficient by less than rounding does.
    cap = x.unit * jnp.sqrt(x.about_zero(sums.weight)) / jnp.finfo(a.dtype).eps
    capped = jnp.where(cap > 0, jnp.minimum(root, cap), jnp.where(a > 0, root, 1))
    is_tight, unit = root > size, unit_for(jnp.maximum(size, capped))

    def relative(value: Array, counts: Array) -> Array:
        """1, with the derivatives of `value` over itself, where a plain ratio would underflow."""
        return 1 + jnp.where(counts, tangent_only(value), 0) / jnp.where(
            counts, lax.stop_gradient(value), 1
        )

    per_strength = jnp.where(is_tight, capped / jnp.sqrt(jnp.where(is_tight, b, 1)), 0)
    moved = (spread / relative(strength, is_tight) - a) * per_strength * per_strength
    safe_a, per_unit = jnp.where(is_tight, 1, a), reciprocal(unit)
    loose = strength / safe_a * per_unit * per_unit / relative(spread, ~is_tight)
    is_loose = ~is_tight & (b > 0)
    logs = jnp.log(jnp.where(is_loose, strength, 1)) - jnp.log(jnp.where(is_loose, spread, 1))
    narrowing = jnp.where(capped < root, (capped / jnp.where(is_tight, root, 1)) ** 2, 1)
    return Scales(
        unit=unit,
        is_tight=is_tight,
        precision=jnp.where(is_tight, (capped * per_unit) ** 2, loose),
        stretch=jnp.sqrt(1 + moved),
        narrowing=(narrowing + moved) / (1 + moved),
        log_root=logs / 2 + jnp.log(jnp.where(is_tight, capped, 1) * per_unit),
    )


def _y_unit(
    sums: Sums, penalty: Penalty, scales: Scales, intercept: bool, of_prior: Array
) -> Array:
    """One in which the data, their misfit to the prior's mean and its `s` can be squared."""
    x, y, root_weight = sums.x, sums.y, jnp.sqrt(sums.weight.high)
    size = y.unit * jnp.sqrt(y.square if intercept else y.about_zero(sums.weight))
    if not penalty.has_flat_intercept:
        of_data = x.unit * jnp.sqrt(x.about_zero(sums.weight))
        pull = jnp.minimum(of_data, scales.unit * jnp.sqrt(scales.precision))
        size += total(jnp.abs(penalty.mean.high[int(intercept) :]) * pull)
        if intercept:
            size += root_weight * jnp.sqrt(of_prior) * jnp.abs((y.mean - penalty.mean[:1]).high)
    size = size + penalty.scale[1] if penalty.scale else size
    return unit_for(lax.stop_gradient(size), y.mean.high * root_weight)


def _less_fitted(sums: Sums, slopes: Double) -> Sums:
    """Of the response less the columns times these `slopes`."""
    xy = sums.xy - total(sums.xx * slopes[None])
    fitted = total(sums.x.scaled_mean() * slopes)[None].map(lambda word: word * sums.y.unit)
    yy = sums.yy - total((sums.xy + xy) * slopes)[None]
    return replace(sums, xy=xy, yy=yy, y=replace(sums.y, mean=sums.y.mean - fitted))


def _with_level_prior(
    sums: Sums, mean: Double, of_data: Double, of_prior: Array, level_variance: Array
) -> Sums:
    """The intercept's prior is one more row, at `x = 0`."""
    gap = (sums.y.mean - mean).map(lambda word: word * reciprocal(sums.y.unit))
    joined = sums.joined_at(sums.weight * of_prior, sums.x.scaled_mean(), gap, sums.entering())
    centre, level = _drawn_to_prior(sums, mean, of_data, level_variance)
    return replace(joined, x=replace(sums.x, mean=centre), y=replace(sums.y, mean=level))


def _drawn_to_prior(
    sums: Sums, mean: Double, of_data: Double, level_variance: Array
) -> tuple[Double, Double]:
    """The means of `x` and `y` with that row among the others."""
    of_x, of_y = sums.entering()
    return (
        sums.x.mean * of_data[None] + of_x * sums.x.unit * level_variance,
        mean + (sums.y.mean - mean) * of_data[None] + of_y * sums.y.unit * level_variance,
    )


def _with_diagonal(sums: Sums, scales: Scales, mean: Double | None) -> Sums:
    stretch, precision = scales.stretch, scales.precision
    xx = sums.xx.map(lambda word: word * (stretch[:, None] * stretch[None]))
    xx += identity_like(xx.high) * precision[None]
    xy, yy = sums.xy.map(lambda word: word * stretch), sums.yy
    if mean is not None:
        mean = mean.map(lambda word: word / stretch)
        xy, yy = xy + mean * precision, yy + total(mean * precision * mean)[None]
    of_x, of_y = lax.stop_gradient((jnp.abs(diagonal(xx.high)), jnp.abs(yy.high)))
    x = replace(sums.x, mean=sums.x.mean.map(lambda word: word * stretch), square=of_x)
    return replace(sums, x=x, xx=xx, y=replace(sums.y, square=of_y), xy=xy, yy=yy)


def _with_tight_restored(
    solved: Factor, scales: Scales, mean: Double, target: Double | None
) -> Factor:
    """Measured from 0 again, and with the variances that were capped."""
    step = solved.slopes * scales.stretch - (0 if target is None else target.value)
    return replace(
        solved,
        inverse=solved.inverse * (scales.stretch * root_or_zero(scales.narrowing))[None],
        slopes=jnp.where(scales.is_tight, mean.value + step * scales.narrowing, solved.slopes),
    )


def _effects(solved: Factor, work: Sums, shift: Array, intercept: bool) -> Array:
    """With those of the slopes' `shift`, which was taken off the response in `work`."""
    moved = total(work.xx.value * shift[None])
    if not intercept:
        x = work.x.scaled_mean().value
        moved += work.weight.value * x * total(x * shift)
    return solved.effects + total(solved.inverse * moved[None])


def _as_rows(penalty: Penalty, intercept: bool) -> Sums:
    """The sums of the imaginary rows that would have led from a flat prior to its matrix."""
    assert penalty.matrix
    mean, matrix = penalty.mean, penalty.matrix.precision
    if not intercept:
        mean, matrix = (words.map(lambda word: jnp.pad(word, (1, 0))) for words in (mean, matrix))
    weight, totals = matrix[0, 0], matrix[0, 1:]
    centre = totals / or_one(weight)[None]
    unit = unit_for(jnp.sqrt(lax.stop_gradient(jnp.diagonal(matrix.high)[1:])))
    y_unit = unit_for(total(jnp.abs(mean.high[1:]) * unit))[None]
    slopes = mean[1:].map(lambda word: word * unit / y_unit)
    xx = matrix[1:, 1:] - totals[:, None] * centre[None]
    xx = xx.map(lambda word: word / unit[:, None] / unit[None, :])
    xy = total(xx * slopes[None, :])
    yy, level = total(xy * slopes)[None], (total(centre * mean[1:]) + mean[0])[None]
    level = zero_unless(weight.high > 0, level)
    # Their rounding is judged by the prior itself.
    x, y = (
        replace(Columns.of(at, own, square, weight), magnitude=jnp.zeros_like(own))
        for at, own, square in ((centre, unit, diagonal(xx.high)), (level, y_unit, yy.high))
    )
    return Sums.of(weight, x, xx, y, xy, yy)
