"""From moments and a prior to one posterior and its status."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from jaxreg._arithmetic.reductions import joined, largest, total
from jaxreg._arithmetic.triangular import root_or_zero
from jaxreg._jax.records import choose
from jaxreg._least_squares import guard, rank
from jaxreg._least_squares.factor import Factor, variances
from jaxreg._least_squares.rows import BLOCK_ROWS
from jaxreg._least_squares.sums import Sums
from jaxreg._least_squares.tangents import solve_sums
from jaxreg._model import rounding
from jaxreg._model.moments import Moments
from jaxreg._model.posterior import Basis, Posterior
from jaxreg._model.priors import Marginal, Prior
from jaxreg._model.status import Status, first_fault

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
    if solved is None or sums is not moments._sums:
        solved = solve_sums(intercept, sums)

    fault = _fault(moments, sums, solved, prior_is_valid, enough_rows)
    sound = fault == Status.OK
    solved = choose(sound, solved, Factor.stand_in(p, dtype))
    factor = safe_prior._with_factor(solved, sums, intercept)
    exact, precise = _judge_residual(moments, sums, factor, df)
    precise &= _design_is_precise(moments, sums, solved, intercept)

    weight = jnp.where(sound & intercept, sums.weight.value, 1)
    spread = jnp.sqrt(jnp.where(exact, 1, factor.rss) / df)
    coef, se, s = _estimates(factor, sums.unit, weight, spread, intercept)
    precise &= largest(jnp.where(exact | (se > 0), jnp.abs(coef) + se, jnp.inf)) < jnp.inf
    last_faults = first_fault({Status.EXACT_FIT: exact & precise, Status.IMPRECISE: ~precise})
    status = jnp.where(sound, last_faults, fault)

    log_level_root = -jnp.log(weight) / 2
    log_root = total(jnp.log(jnp.diagonal(solved.root) / sums.unit[:p])) + log_level_root
    root_rss = root_or_zero(jnp.maximum(solved.rss, 0)) * sums.unit[p]
    parts = Marginal(moments.count, df, s, p, k, root_rss, log_root, log_level_root)
    log_marginal = safe_prior._log_marginal(parts) + moments._log_weights.value / 2

    # These selects also keep any NaN in a failed member's cotangents from reaching shared inputs.
    ok, has_estimates = status == Status.OK, sound & precise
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
        _basis=_basis(sums, factor, weight, df, intercept, has_estimates),
        intercept=intercept,
    )


def _estimates(
    factor: Factor, unit: Array, weight: Array, spread: Array, intercept: bool
) -> tuple[Array, Array, Array]:
    """`coef`, `se` and `s`, taken from the sums' units to the data's."""
    intercept_variance, slope_variances = variances(factor, weight)
    coef = factor.slopes * (unit[-1] / unit[:-1])
    se = spread * jnp.sqrt(slope_variances) * (unit[-1] / unit[:-1])
    if intercept:
        coef = joined(factor.intercept * unit[-1:], coef)
        se = joined(spread * jnp.sqrt(intercept_variance) * unit[-1:], se)
    return coef, se, spread * unit[-1]


def _basis(
    sums: Sums, factor: Factor, weight: Array, df: Array, intercept: bool, usable: Array
) -> Basis:
    centre = sums.mean.map(lambda word: word * int(intercept))
    parts = {
        "centre": centre[:-1],
        "level": centre.value[-1],
        "level_root": lax.rsqrt(weight) * int(intercept),
        "lever": factor.lever,
        "effects": factor.effects * sums.unit[-1],
    }
    identity = jnp.eye(len(factor.root), dtype=df.dtype)
    root = jnp.where(usable, factor.root / sums.unit[None, :-1], identity)
    return Basis(root=root, df=df, **choose(usable, parts, jax.tree.map(jnp.ones_like, parts)))


def _fault(
    moments: Moments,
    sums: Sums,
    factor: Factor,
    prior_is_valid: Array | bool,
    enough_rows: Array | bool,
) -> Array:
    """The faults that leave no estimates at all."""
    dependent = jnp.where(rank.independent(sums, factor), 0, 1).astype(sums.unit.dtype)
    not_finite = (moments._fault == Status.NON_FINITE) | jnp.logical_not(prior_is_valid)
    return first_fault(
        {
            Status.NON_FINITE: not_finite,
            Status.NEGATIVE_WEIGHT: moments._fault == Status.NEGATIVE_WEIGHT,
            Status.TOO_FEW_ROWS: jnp.logical_not(enough_rows),
            Status.RANK_DEFICIENT: largest(dependent) > 0,
        }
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


def _judge_residual(moments: Moments, sums: Sums, factor: Factor, df: Array) -> tuple[Array, Array]:
    """Whether the fit is exact, and whether rounding leaves that verdict and `s` sound."""
    if sums is moments._sums:
        exact, precise = ~rank.leaves_residual(factor, rank.noise(sums)), jnp.array(True)
    else:  # a proper prior on σ always leaves a residual, but rounding may hide it
        of_data = rank.noise(moments._sums) * (moments._sums.unit / sums.unit)
        of_prior = 8 * jnp.finfo(df.dtype).eps * sums.uncentred_norms()
        precise = rank.leaves_residual(factor, of_data + of_prior)
        exact = ~precise
    if rounding.is_single(sums.unit):
        errors = rounding.roundings(moments._sums, sums.unit)
        sharp = rounding.response_is_sharp(errors, moments._ties, moments.count, factor, df)
        precise &= jnp.where(exact, rounding.exact_fit_is_credible(sums, factor), sharp)
    return exact, precise
