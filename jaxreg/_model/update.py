"""From moments and a prior to one posterior."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxreg._arithmetic.reductions import total
from jaxreg._arithmetic.triangular import root_or_zero
from jaxreg._jax.records import replace
from jaxreg._least_squares.accuracy import STANDARD_ERRORS
from jaxreg._least_squares.estimates import estimate, judge
from jaxreg._least_squares.factor import Factor
from jaxreg._least_squares.problem import Estimates, Method, Rows, Solution
from jaxreg._least_squares.solve import solve
from jaxreg._least_squares.status import Status
from jaxreg._model.conjugate import Penalising
from jaxreg._model.moments import Moments
from jaxreg._model.penalised import Penalised, penalised
from jaxreg._model.penalty import MOST_DF, Penalty
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Faults, GPrior, Prior, log_scale_integral, shrunk
from jaxreg._model.reduction import Independent, posed, tally
from jaxreg._model.wide import WideFactor, wide


class Outcome(NamedTuple):
    """`log_marginal` lacks the weights' own term, and is a stand-in unless `status` is `OK`."""

    estimates: Estimates
    df: Array
    log_marginal: Array
    status: Array
    columns: Array | None
    factor: Factor  # in the data's units


def update(
    moments: Moments,
    prior: Prior,
    intercept: bool,
    columns: Any = None,
    solution: Solution | None = None,
    only: Method | None = None,
) -> tuple[Posterior, Array]:
    """Also whether it is settled. `solution` is that of the data's own sums, if it is at hand."""
    sums, count = moments._sums, moments._count
    if isinstance(prior, Penalising):
        penalty = prior._penalty(moments._p, intercept, columns, count.high.dtype)
        found = penalised(sums, count, penalty, intercept, columns, only)
        outcome = _under_penalty(found, count.value, penalty, intercept, columns)
        is_settled = (
            found.is_settled if solution is None else found.is_settled & solution.is_settled
        )
    else:
        solution = solution or solve(posed(sums, count, intercept, columns, only))
        outcome = _unpenalised(solution, count.value, prior, intercept, columns)
        is_settled = solution.is_settled
    sums = sums.only(None if isinstance(columns, Independent) else columns)
    return _posterior(outcome, replace(moments, _sums=sums), prior, intercept), is_settled


def update_wide(rows: Rows, prior: Penalising, intercept: bool, columns: Array | None) -> Posterior:
    """Of more columns than rows, with no `p × p` matrix."""
    (count, log_weights), dtype = tally(rows), rows.X.dtype
    penalty = prior._penalty(rows.X.shape[1], intercept, columns, dtype)
    found = wide(rows, count.value, penalty, intercept)
    moments = Moments(count, log_weights, found.sums, rows, dtype.name, None, None)
    outcome = _under_penalty(found, count.value, penalty, intercept, columns)
    return _posterior(outcome, moments, prior, intercept)


def _unpenalised(
    solution: Solution, count: Array, prior: Prior, intercept: bool, columns: Any
) -> Outcome:
    sums, factor = solution.sums, solution.factor
    is_in = factor.columns if isinstance(columns, Independent) else columns
    slopes = len(factor.columns) if is_in is None else total(is_in.astype(count.dtype))
    df, status, estimates = count - int(intercept), solution.status, solution.estimates
    if isinstance(prior, GPrior):
        g, faults = prior._checked(count.dtype)
        factor, log_root = shrunk(factor, sums, g), -slopes / 2 * jnp.log1p(g)
        status = judge(sums, factor, count, df, solution.design_status, intercept, True)
        status = _unless_faulty(status, faults)
        estimates = estimate(sums, factor, df, status, intercept)
    else:
        df -= slopes
        log_root = solution.log_root - total(jnp.log(jnp.where(factor.columns, sums.x.unit, 1)))
    if intercept:
        log_root += jnp.log(factor.level_variance) / 2
    s = jnp.where(status == Status.OK, estimates.s, 1)
    log_marginal = log_root + log_scale_integral(jnp.where(df > 0, df, 1), s)
    return Outcome(estimates, df, log_marginal, status, is_in, factor.in_data_units(sums))


def _under_penalty(
    found: Penalised, count: Array, penalty: Penalty, intercept: bool, columns: Array | None
) -> Outcome:
    sums, rss, n = found.sums, jnp.maximum(found.factor.rss, 0), count - penalty.n_flat
    df, variance = penalty.variance(rss, n, sums.y.unit[0])
    finite_df = jnp.minimum(df, MOST_DF)
    factor = replace(found.factor, rss=variance * finite_df)
    status = judge(sums, factor, count, finite_df, found.design_status, intercept, True, True)
    if penalty.scale:  # a proper prior on σ leaves a residual, which rounding hid
        is_hidden = (status == Status.EXACT_FIT) & (penalty.scale[0] > 0)
        status = jnp.where(is_hidden, jnp.int8(Status.IMPRECISE), status)
    coef, se, s = estimate(sums, factor, finite_df, status, intercept)
    is_precise = (s > jnp.finfo(s.dtype).tiny / jnp.finfo(s.dtype).eps) & (s < jnp.inf)
    # A wide fit bounds its variances itself, since they cost as much as all the rest.
    is_precise &= (jnp.abs(coef) + (0 if isinstance(factor, WideFactor) else se) < jnp.inf).all()
    is_precise &= penalty.rounding_error(coef, se, s) < STANDARD_ERRORS
    status = jnp.where((status == Status.OK) & ~is_precise, jnp.int8(Status.IMPRECISE), status)
    status = _unless_faulty(status, penalty.faults)

    ok, estimates = status == Status.OK, estimate(sums, factor, finite_df, status, intercept)
    root_rss = root_or_zero(jnp.where(ok, rss, 0)) * sums.y.unit[0]
    of_scale = penalty.log_scale_integral(root_rss, n, jnp.where(ok, estimates.s, 1))
    return Outcome(
        estimates, df, found.log_root + of_scale, status, columns, factor.in_data_units(sums)
    )


def _unless_faulty(status: Array, faults: Faults) -> Array:
    is_faulty = functools.reduce(jnp.logical_or, faults.values())
    return jnp.where(is_faulty, jnp.int8(Status.NON_FINITE), status)


def _posterior(outcome: Outcome, moments: Moments, prior: Prior, intercept: bool) -> Posterior:
    estimates, df, log_marginal, status, columns, factor = outcome
    ok = status == Status.OK
    return Posterior(
        *estimates,
        df=jnp.where(ok | (status == Status.EXACT_FIT), df, jnp.nan),
        log_marginal=jnp.where(ok, log_marginal + moments._log_weights.value / 2, -jnp.inf),
        status=status,
        moments=moments,
        prior=prior,
        _columns=columns,
        _factor=factor,
        _df=jnp.where(df > 0, df, 1),
        intercept=intercept,
    )
