"""From moments and a prior to one posterior."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jaxreg._arithmetic.reductions import total
from jaxreg._arithmetic.triangular import root_or_zero
from jaxreg._jax.records import replace
from jaxreg._least_squares.estimates import estimate, judge
from jaxreg._least_squares.problem import Method, Solution
from jaxreg._least_squares.solve import solve
from jaxreg._least_squares.status import Status
from jaxreg._least_squares.sums import combine, diagonal
from jaxreg._model.moments import Moments
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Marginal, Prior, Reference
from jaxreg._model.reduction import Independent, posed

if TYPE_CHECKING:
    from jaxtyping import Array


def update(
    moments: Moments,
    prior: Prior,
    intercept: bool,
    columns: Any = None,
    solution: Solution | None = None,
    only: Method | None = None,
) -> tuple[Posterior, Array]:
    """Also whether it is settled. `solution` is that of the data's own sums, if it is at hand."""
    p, count, dtype = moments._p, moments._count, moments._count.high.dtype
    safe_prior, prior_is_valid = prior._for_model(p + intercept, dtype)
    prior_rows = safe_prior._as_rows(
        p, intercept, None if isinstance(columns, Independent) else columns
    )
    is_settled = jnp.array(True) if solution is None else solution.is_settled
    if prior_rows is not None or solution is None:
        sums = moments._sums if prior_rows is None else combine(moments._sums, prior_rows)
        solution = solve(posed(sums, count, intercept, columns, only))
    sums, solved = solution.sums, solution.factor
    is_in = solved.columns if isinstance(columns, Independent) else columns
    slopes = p if is_in is None else total(is_in.astype(dtype))
    df = safe_prior._df(count, slopes, intercept)

    factor, status, estimates = solved, solution.status, solution.estimates
    if not isinstance(prior, Reference):
        factor = safe_prior._with_factor(solved, sums, intercept)
        status = judge(sums, factor, count.value, df, solution.design_status, intercept, True)
        if prior_rows is not None:  # a proper prior on σ leaves a residual, which rounding hid
            status = jnp.where(status == Status.EXACT_FIT, jnp.int8(Status.IMPRECISE), status)
        status = jnp.where(prior_is_valid, status, jnp.int8(Status.NON_FINITE))
        estimates = estimate(sums, factor, df, status, intercept)

    ok, safe_df = status == Status.OK, jnp.where(df > 0, df, 1)
    log_level_root = jnp.log(solved.level_variance) / 2 if intercept else jnp.zeros((), dtype)
    pivots = jnp.where(solved.columns, diagonal(solved.inverse) / sums.x.unit, 1)
    marginal = Marginal(
        n=count.value,
        df=safe_df,
        s=jnp.where(ok, estimates.s, 1),
        slopes=slopes,
        columns=solved.columns if is_in is None else is_in,
        intercept=intercept,
        root_rss=root_or_zero(jnp.maximum(solved.rss, 0)) * sums.y.unit[0],
        log_root=total(jnp.log(pivots)) + log_level_root,
        log_level_root=log_level_root,
    )
    log_marginal = safe_prior._log_marginal(marginal) + moments._log_weights.value / 2
    post = Posterior(
        *estimates,
        df=jnp.where(ok | (status == Status.EXACT_FIT), df, jnp.nan),
        log_marginal=jnp.where(ok, log_marginal, -jnp.inf),
        status=status,
        moments=replace(
            moments, _sums=moments._sums.only(None if isinstance(columns, Independent) else columns)
        ),
        prior=prior,
        _columns=is_in,
        _factor=factor.in_data_units(sums),
        _df=safe_df,
        intercept=intercept,
    )
    return post, is_settled & solution.is_settled
