"""From moments and a prior to one posterior and its status."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg._model import rounding
from jaxreg._model.moments import Moments
from jaxreg._model.posterior import Basis, Posterior
from jaxreg._model.priors import Marginal, Prior
from jaxreg._model.status import Status, first_fault
from jaxreg._numerics import guard, rank
from jaxreg._numerics.factor import Factor, variances
from jaxreg._numerics.fused import largest, total
from jaxreg._numerics.pytree import choose
from jaxreg._numerics.rows import BLOCK_ROWS
from jaxreg._numerics.sums import Sums
from jaxreg._numerics.tangents import solve_sums
from jaxreg._numerics.triangular import root_or_zero

if TYPE_CHECKING:
    from jaxtyping import Array


def update(
    moments: Moments, prior: Prior, intercept: bool, solved: Factor | None = None
) -> Posterior:
    """`solved` is the factor of the data's own sums, if it is at hand."""
    p, dtype = moments._predictors, moments._ties.dtype
    k = p + intercept
    safe_prior, prior_is_valid = prior._for_model(k, dtype)
    df, enough_rows = safe_prior._df(moments._count, k, intercept)
    df = jnp.where(enough_rows, df, 1)
    sums = safe_prior._with_sums(moments._sums, intercept)
    factor = solved if solved is not None and sums is moments._sums else solve_sums(intercept, sums)

    full_rank = largest(jnp.where(rank.independent(sums, factor), 0, 1).astype(dtype)) == 0
    fault = first_fault(
        {
            Status.NON_FINITE: (moments._fault == Status.NON_FINITE)
            | jnp.logical_not(prior_is_valid),
            Status.NEGATIVE_WEIGHT: moments._fault == Status.NEGATIVE_WEIGHT,
            Status.TOO_FEW_ROWS: jnp.logical_not(enough_rows),
            Status.RANK_DEFICIENT: ~full_rank,
        }
    )
    sound = fault == Status.OK
    factor = choose(sound, factor, Factor.stand_in(p, dtype))
    precise = _design_is_precise(moments, sums, factor, intercept)
    before, factor = factor, safe_prior._with_factor(factor, sums, intercept)
    if sums is moments._sums:
        exact = ~rank.leaves_residual(factor, rank.noise(sums))
    else:  # a proper prior on σ leaves a residual, but rounding may hide it
        noise = rank.noise(moments._sums) * (moments._sums.unit / sums.unit)
        exact = ~rank.leaves_residual(
            factor, noise + 8 * jnp.finfo(dtype).eps * sums.uncentred_norms()
        )
        precise &= ~exact
    precise &= _response_is_precise(moments, sums, factor, df, exact)

    weight = jnp.where(sound & intercept, sums.weight.value, 1)
    spread = jnp.sqrt(jnp.where(exact, 1, factor.rss) / df)
    unit, response_unit = sums.unit[:p], sums.unit[p]
    intercept_variance, slope_variances = variances(factor, weight)
    coef = factor.slopes * (response_unit / unit)
    se = spread * jnp.sqrt(slope_variances) * (response_unit / unit)
    if intercept:
        coef = jnp.append(factor.intercept * response_unit, coef)
        se = jnp.append(spread * jnp.sqrt(intercept_variance) * response_unit, se)
    s = spread * response_unit
    precise &= largest(jnp.where(exact | (se > 0), jnp.abs(coef) + se, jnp.inf)) < jnp.inf

    status = jnp.where(
        sound, first_fault({Status.EXACT_FIT: exact & precise, Status.IMPRECISE: ~precise}), fault
    )
    ok, has_estimates = status == Status.OK, sound & precise
    root = factor.root / unit[None, :]
    log_level_root = -jnp.log(weight) / 2
    log_root = total(jnp.log(jnp.diagonal(before.root) / unit)) + log_level_root
    root_rss = root_or_zero(jnp.maximum(before.rss, 0)) * response_unit
    parts = Marginal(moments.count, df, s, p, k, root_rss, log_root, log_level_root)
    log_marginal = safe_prior._log_marginal(parts) + moments._log_weights.value / 2
    centre = sums.mean.map(lambda word: word * int(intercept))
    basis = Basis(
        centre=centre[:p],
        level=centre.value[p],
        level_root=lax.rsqrt(weight) * int(intercept),
        root=root,
        lever=factor.lever,
        effects=factor.effects * response_unit,
        df=df,
    )
    # These selects also keep any NaN in a failed member's cotangents from reaching shared inputs.
    stand_in = jax.tree.map(jnp.ones_like, basis)
    vars(stand_in).update(root=jnp.eye(p, dtype=dtype))
    basis = choose(has_estimates, basis, stand_in)
    vars(basis).update(df=df)
    no_spread = jnp.where(has_estimates, 0, jnp.nan).astype(dtype)
    return Posterior(
        coef=jnp.where(has_estimates, coef, jnp.nan),
        se=jnp.where(ok, se, no_spread),
        s=jnp.where(ok, s, no_spread),
        df=jnp.where(has_estimates, df, jnp.nan),
        log_marginal=jnp.where(ok, log_marginal, -jnp.inf),
        status=status,
        moments=moments,
        prior=prior,
        _basis=basis,
        intercept=intercept,
    )


def _design_is_precise(moments: Moments, sums: Sums, factor: Factor, intercept: bool) -> Array:
    precise = rounding.is_clear_of_underflow(sums)
    if intercept:
        loss = guard.design_loss(sums, factor, sums.norms())
        precise &= moments._suits_intercept | guard.design_holds(loss, BLOCK_ROWS)
    if rounding.is_single(sums.unit):
        precise &= rounding.sharp_columns(
            rounding.roundings(moments._sums, sums.unit), factor
        ).all()
    return precise


def _response_is_precise(
    moments: Moments, sums: Sums, factor: Factor, df: Array, exact: Array
) -> Array | bool:
    if not rounding.is_single(sums.unit):
        return True
    errors = rounding.roundings(moments._sums, sums.unit)
    sharp = rounding.response_is_sharp(errors, moments._ties, moments.count, factor, df)
    return jnp.where(exact, rounding.exact_fit_is_credible(sums, factor), sharp)
