"""From a factor to a status, and to the coefficients and their scales in the data's units."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp

from jaxreg._arithmetic.reductions import every, joined
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.factor import Factor
from jaxreg._least_squares.status import Status, first_fault
from jaxreg._least_squares.sums import Sums, reciprocal

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


class Estimates(NamedTuple):
    """NaN if the fit failed. An exact fit has its `coef`, and zeros for the scales."""

    coef: Float[Array, " k"]
    se: Float[Array, " k"]
    s: Float[Array, ""]


def judge(
    sums: Sums,
    factor: Factor,
    count: Array,
    df: Array,
    design_status: Array,
    intercept: bool,
    coarse: bool,
) -> Int[Array, ""]:
    """The status of a regression, given that of its design alone."""
    exact, precise = accuracy.judge_residual(sums, factor, count, df, intercept, coarse)
    coef, se, _ = _scaled(sums, factor, df, intercept)
    precise &= every(jnp.abs(coef) + se < jnp.inf)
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
    of_intercept, of_slopes = factor.variances()
    s = jnp.sqrt(jnp.where(factor.rss > 0, factor.rss, 1) * (1 / jnp.where(df > 0, df, 1)))
    unit = sums.y.unit * reciprocal(sums.x.unit)
    spreads = jnp.where(factor.columns, jnp.sqrt(jnp.where(factor.columns, of_slopes, 1)), 0)
    coef, se = factor.slopes * unit, s[None] * spreads * unit
    if intercept:
        coef = joined(factor.intercept[None] * sums.y.unit, coef)
        se = joined((s * jnp.sqrt(of_intercept))[None] * sums.y.unit, se)
    return Estimates(coef, se, s * sums.y.unit[0])
