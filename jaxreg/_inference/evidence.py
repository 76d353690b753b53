"""Bayes factors, between fits whose evidence can be compared."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxreg._distributions.univariate import common_type
from jaxreg._inputs.arrays import USE_FLOAT64, known, require, same_rank
from jaxreg._inputs.formula_fits import takes_formula_fits
from jaxreg._jax.records import is_traced
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.status import Status
from jaxreg._model.batch import batched, compiled, nan_unless
from jaxreg._model.diagnosis import FitError
from jaxreg._model.posterior import (
    Posterior,
    as_posterior,
    log_weights_of,
    n_coefficients,
    penalty_of,
    sums_of,
)
from jaxreg._model.priors import Reference

TOLERANCE = 0.05
_ROOT_TAU = math.sqrt(math.tau)


@takes_formula_fits
def log_bayes_factor(first: Posterior, second: Posterior) -> Float[Array, ""]:
    """`log p(y | first) - log p(y | second)`, for fits under `Ridge`, `Conjugate` or `GPrior`.

    Both must be of the same response, rows and weights. An improper prior adds an arbitrary
    constant, so both must also be flat on the same columns, and have `df=0` if either has. The
    answer is right to 0.05. Where float32 cannot promise that, one concrete pair raises
    `FitError`, and otherwise the answer is NaN.

    Args:
        first, second: fits, or batches of them that broadcast. A positive answer favours `first`.

    >>> y, prior = [1.0, 3.5, 4.0, 6.5], jaxreg.GPrior(4)
    >>> line, flat = (jaxreg.fit(X, y, prior=prior) for X in ([1, 2, 3, 4], np.empty((4, 0))))
    >>> print(np.array(jaxreg.log_bayes_factor(line, flat)).round(3))
    1.324
    """
    first, second = as_posterior(first), as_posterior(second)
    if isinstance(first.prior, Reference) or isinstance(second.prior, Reference):
        raise ValueError(
            "The reference prior's log_marginal holds an arbitrary constant for each coefficient, "
            "so a difference would depend on the units of X. Fit both models with Ridge, "
            "Conjugate or GPrior, or compare them by f_test or leave_one_out."
        )
    log_factor, (same_rows, same_constant), is_precise = _compare(first, second)
    require(known(same_rows), "The two fits must be of the same response, rows and weights.")
    require(
        known(same_constant),
        "Each flat coefficient, and df=0, adds an arbitrary constant to the evidence, and these "
        "two fits differ in them. Ridge and GPrior have df=0 and leave any intercept flat. Fit "
        "both with the same kind of prior, flat on the same columns.",
    )
    if not is_traced(is_precise) and not is_precise.ndim and not is_precise:
        raise FitError(
            Status.IMPRECISE,
            f"float32 cannot give this Bayes factor to {TOLERANCE}: the log evidence grows with "
            f"the rows, and its rounding with it. {USE_FLOAT64}",
        )
    return log_factor


def same_response(first: Posterior, second: Posterior) -> Array:
    """Whether all that the moments hold about the rows, their weights and `y` agrees."""

    def marks(post: Posterior) -> list[Array]:
        sums = sums_of(post)
        spread = jnp.sqrt(sums.y.square[..., 0] / sums.weight.high) * sums.y.unit[..., 0]
        return [
            post.moments.count,
            sums.weight.value,
            log_weights_of(post),
            sums.y.mean.value[..., 0],
            spread,
        ]

    arrays = same_rank(*(mark.astype(first.s.dtype) for mark in marks(first) + marks(second)))
    (n, weight, logs, mean, spread), other = arrays[:5], arrays[5:]
    eps = max(float(jnp.finfo(post.s.dtype).eps) for post in (first, second))
    sizes = [0 * n, weight, n + jnp.abs(logs), spread + jnp.abs(mean) / 256, spread]
    pairs = zip(arrays[:5], other, sizes, strict=True)
    return ~jnp.stack(
        jnp.broadcast_arrays(*(jnp.abs(a - b) > 512 * eps * size for a, b, size in pairs))
    ).any(0)


@batched
def evidence_error(post: Posterior) -> Array:
    """About how far rounding has moved `log_marginal`."""
    slopes, penalty = post.coef[post.intercept :], penalty_of(post)
    of_prior = (
        penalty.rounding_error(post.coef, post.se, post.s) if penalty and penalty.matrix else 0
    )
    return of_prior + accuracy.evidence_error(
        sums_of(post), post.moments.count, slopes, post.s, post.log_marginal
    )


@batched
def misfit(post: Posterior) -> Array:
    """About how far the squared residuals exceed `s²`, as they can where a prior holds `σ` low."""
    n = jnp.maximum(post.moments.count, 1)
    each = (log_weights_of(post) - 2 * post.log_marginal) / n - 2 * jnp.log(_ROOT_TAU * post.s)
    return jnp.fmax(jnp.minimum(each, post.df / n), 1)


@batched
def _improper_parts(post: Posterior) -> tuple[Array, Array]:
    """Marks of what the prior leaves flat, whatever the columns' order, and the slack in each."""
    sums, penalty, dtype = sums_of(post), penalty_of(post), post.s.dtype
    flat = jnp.zeros(n_coefficients(post), dtype).at[: int(post.intercept)].set(1)
    lacks_scale = jnp.ones((), dtype)
    if penalty:
        flat = jnp.where(penalty.flat > 100 * jnp.finfo(dtype).eps, penalty.flat, 0)
        lacks_scale = (penalty.scale[0] == 0).astype(dtype) if penalty.scale else lacks_scale
    root_weight, x, y = jnp.sqrt(sums.weight.high), sums.x, sums.y
    spread = jnp.sqrt(x.square)
    size = jnp.where(spread > 0, spread, jnp.abs(x.scaled_mean().high) * root_weight)
    size = jnp.where(size > 0, size, 1)
    correlations = sums.xy.high / size / jnp.sqrt(jnp.where(y.square > 0, y.square, 1))
    of_columns = jnp.stack(
        [
            jnp.log(size / root_weight) + jnp.log(x.unit),
            jnp.arcsinh(jnp.abs(x.scaled_mean().high) * root_weight / size),
            jnp.abs(correlations),
        ]
    )
    terms = jnp.where(
        flat[None, post.intercept :] > 0, of_columns * flat[None, post.intercept :], 0
    )
    # Two roots can leave the same share of each coefficient flat, but in different combinations.
    probe = jnp.pad(correlations, (int(post.intercept), 0), constant_values=1)
    probe = jnp.where(flat > 0, probe, 0)
    combined = penalty.flat_square(probe) if penalty else probe.sum()
    marks = jnp.concatenate([jnp.stack([lacks_scale, flat.sum(), combined]), terms.sum(1)])
    return marks, jnp.finfo(dtype).eps ** 0.5 * (1 + flat.sum()) ** 0.5 * jnp.ones(1, dtype)


@compiled
def _compare(first: Posterior, second: Posterior) -> tuple[Array, tuple[Array, Array], Array]:
    dtype = common_type(first.s, second.s)
    parts = [
        (
            post.log_marginal.astype(dtype),
            (evidence_error(post) * jnp.sqrt(misfit(post))).astype(dtype),
            post.ok,
        )
        for post in (first, second)
    ]
    a, error_a, ok_a, b, error_b, ok_b = same_rank(*parts[0], *parts[1])
    same, ok, is_precise = same_response(first, second), ok_a & ok_b, error_a + error_b <= TOLERANCE
    marks, slack, other, other_slack = same_rank(
        *(part.astype(dtype) for post in (first, second) for part in _improper_parts(post))
    )
    alike = (jnp.abs(marks - other) <= slack + other_slack).all(-1)
    log_factor = nan_unless(same & alike & ok & is_precise, a - b)
    return log_factor, (same | ~ok, alike | ~ok), is_precise | ~ok
