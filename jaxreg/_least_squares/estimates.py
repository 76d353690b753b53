"""From what a method found to a solution: its status, and its estimates in the data's units.

`concluded` runs on each chunk, once for each method. It leaves out whatever `completed` can work
out afterwards for the whole batch, since XLA compiles a kernel for each array in each method.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import every, total
from jaxreg._arithmetic.triangular import root_or_zero
from jaxreg._jax.records import joined, replace
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.factor import Factor
from jaxreg._least_squares.methods import State
from jaxreg._least_squares.problem import Estimates, Problem, Solution
from jaxreg._least_squares.rows import Window
from jaxreg._least_squares.status import Status, first_fault
from jaxreg._least_squares.sums import Columns, Sums, diagonal, reciprocal
from jaxreg._least_squares.ties import tie_rates


def concluded(problem: Problem, window: Window | None, state: State) -> Solution:
    sums, factor, method, is_settled, is_dependent, is_in_range = state
    intercept, coarse, count = problem.intercept, problem.is_coarse, problem.count
    found: Any = None
    if window:
        x, y = (replace(c, magnitude=None, eps=None, ties=None) for c in (sums.x, sums.y))
        if coarse:
            x, y = (
                replace(c, ties=ties)
                for c, ties in zip((x, y), tie_rates(window, problem.independent), strict=True)
            )
        sums = replace(
            sums,
            x=x,
            y=y,
            x_is_finite=None,
            y_is_finite=None,
            has_negative_weight=window.has_negative(),
        )
        found = replace(sums, is_absent=None, x=replace(x, square=None), y=replace(y, square=None))
    bare = replace(factor, centre=None, level=None, level_variance=None)
    sums, factor = _as_given(problem, sums, factor)

    precise = jnp.ones(sums.weight.high.shape, bool)
    if is_in_range:
        sums = replace(sums, x_is_finite=precise, y_is_finite=~jnp.isnan(sums.y.mean.high[0]))
    else:
        precise &= accuracy.is_clear_of_underflow(sums.x, sums)
    if coarse:
        precise &= every(accuracy.sharp_columns(sums, factor, intercept))
    if intercept and not window:
        precise &= accuracy.suits_intercept(sums, factor)
    wanted = factor.columns if problem.independent else problem.columns
    faults = {
        Status.NON_FINITE: ~sums.x_is_finite,
        Status.RANK_DEFICIENT: False if is_dependent is None else is_dependent,
        Status.IMPRECISE: ~precise,
    }
    design_status = first_fault(faults)
    df = (
        count
        - int(intercept)
        - (len(factor.columns) if wanted is None else total(wanted.astype(count.dtype), 0))
    )
    status = judge(sums, factor, count, df, design_status, intercept, coarse, is_in_range)
    estimates = estimate(sums, factor, df, status, intercept)
    later: Any = None
    return Solution(found, bare, later, design_status, status, estimates, method, is_settled)


def completed(problem: Problem, solution: Solution) -> Solution:
    sums = solution.sums
    if problem.rows:
        sums = replace(
            sums,
            x=replace(sums.x, square=diagonal(sums.xx.high)),
            y=replace(sums.y, square=sums.yy.high),
        )
    sums, factor = _as_given(problem, sums, solution.factor)
    sums = sums.checked() if problem.rows else sums
    # An imprecise design keeps its factor, which is finite and shows what is blurred.
    is_sound = (solution.design_status == Status.OK) | (solution.design_status == Status.IMPRECISE)
    factor = factor.with_stand_ins(is_sound, is_sound & sums.y_is_finite).about(
        sums, problem.intercept
    )
    log_root = total(jnp.log(jnp.where(factor.columns, diagonal(factor.inverse), 1)), 0)
    return replace(solution, sums=sums, factor=factor, log_root=log_root)


def _as_given(problem: Problem, sums: Sums, factor: Factor) -> tuple[Sums, Factor]:
    """Note how the rows had been rounded and whether they were finite, and undo any shift.

    The methods have done that for the intercept, which needs the slopes before they are rounded.
    """
    if problem.sums is not None:
        return problem.sums, factor
    weight, digits, found = sums.weight, problem.digits, (sums.x, sums.y)
    x, y = (
        Columns.of(c.mean, c.unit, c.square, weight, d and d.eps)
        for c, d in zip(found, digits, strict=True)
    )
    of_x = x.is_finite() & (weight.high < jnp.inf)
    is_negative = (
        jnp.zeros_like(of_x) if sums.has_negative_weight is None else sums.has_negative_weight
    )
    sums = replace(
        sums,
        x=x,
        y=y,
        x_is_finite=of_x,
        y_is_finite=y.is_finite() & of_x,
        has_negative_weight=is_negative,
    )
    is_absent = jnp.zeros(x.unit.shape, bool) if problem.columns is None else ~problem.columns
    sums = replace(sums, is_absent=is_absent)
    if not problem.is_coarse:
        return sums, factor

    def moved(columns: Columns, origin: Double, ties: Array) -> tuple[Columns, Array]:
        scaled = origin.high * reciprocal(columns.unit)
        of_mean = (
            weight.high[None] * (accuracy.ROUNDINGS * jnp.finfo(scaled.dtype).eps * scaled) ** 2
        )
        return replace(
            columns, mean=columns.mean + origin, magnitude=columns.magnitude + of_mean, ties=ties
        ), scaled

    (x, x_origin), (y, _) = map(
        moved, (x, y), (d.origin for d in digits), (c.ties for c in found), strict=True
    )
    return replace(sums, x=x, y=y).only(problem.columns), replace(
        factor,
        origin=factor.origin - total(factor.inverse * x_origin[None], 1),
    )


def judge(
    sums: Sums,
    factor: Factor,
    count: Array,
    df: Array,
    design_status: Array,
    intercept: bool,
    coarse: bool,
    is_in_range: bool = False,
) -> Int[Array, ""]:
    """The status of a regression, given that of its design alone."""
    exact, precise = accuracy.judge_residual(sums, factor, count, df, intercept, coarse)
    if not is_in_range:
        coef, se, _ = _scaled(sums, factor, df, intercept)
        precise &= accuracy.is_clear_of_underflow(sums.y, sums) & every(
            jnp.abs(coef) + se < jnp.inf
        )
        precise &= every((se[intercept:] > 0) | ~factor.columns) | exact
    faults = {
        Status.NON_FINITE: ~sums.y_is_finite | (design_status == Status.NON_FINITE),
        Status.NEGATIVE_WEIGHT: sums.has_negative_weight,
        Status.TOO_FEW_ROWS: ~(df > 0),
        Status.RANK_DEFICIENT: design_status == Status.RANK_DEFICIENT,
    }
    precise &= design_status == Status.OK
    return first_fault(faults | {Status.EXACT_FIT: exact & precise, Status.IMPRECISE: ~precise})


def estimate(sums: Sums, factor: Factor, df: Array, status: Array, intercept: bool) -> Estimates:
    """The selects also keep any NaN in a failed member's cotangents from reaching shared inputs."""
    ok = status == Status.OK
    has_estimates = ok | (status == Status.EXACT_FIT)
    coef, se, s = _scaled(sums, factor, df, intercept)
    no_scale = jnp.where(has_estimates, 0, jnp.nan).astype(s.dtype)
    return Estimates(
        jnp.where(has_estimates[None], coef, jnp.nan),
        jnp.where(ok[None], se, no_scale[None]),
        jnp.where(ok, s, no_scale),
    )


def _scaled(sums: Sums, factor: Factor, df: Array, intercept: bool) -> Estimates:
    of_intercept, variances = factor.variances()
    s = jnp.sqrt(jnp.where(factor.rss > 0, factor.rss, 1) * (1 / jnp.where(df > 0, df, 1)))
    coef, per_x = factor.slopes, reciprocal(sums.x.unit)
    if intercept:
        coef, variances = (
            joined(factor.intercept[None], coef),
            joined(of_intercept[None], variances),
        )
        per_x = jnp.pad(per_x, [(1, 0)] + [(0, 0)] * s.ndim, constant_values=1)
    unit = sums.y.unit * per_x
    coef, se = coef * unit, s[None] * root_or_zero(variances) * unit
    return Estimates(coef, se, s * sums.y.unit[0])
