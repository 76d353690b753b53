"""Bayes factors, between fits whose evidence can be compared."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

from jaxreg._distributions.univariate import common_type
from jaxreg._inputs.arrays import USE_FLOAT64, known, require, same_rank
from jaxreg._jax.records import is_traced
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.status import Status
from jaxreg._model.batch import batched, compiled, nan_unless
from jaxreg._model.diagnosis import FitError
from jaxreg._model.posterior import Posterior, as_posterior, log_weights_of, sums_of
from jaxreg._model.priors import GPrior, Reference

if TYPE_CHECKING:
    from jaxtyping import Array, Float


TOLERANCE = 0.05


def log_bayes_factor(first: Posterior, second: Posterior) -> Float[Array, ""]:
    """`log p(y | first) - log p(y | second)`, for two `Conjugate` fits or two `GPrior` fits.

    Both must be of the same response, rows and weights. The answer is right to 0.05. Where float32
    cannot promise that, one concrete pair raises `FitError`, and otherwise the answer is NaN.

    >>> y, prior = [1.0, 3.5, 4.0, 6.5], jaxreg.GPrior(4)
    >>> line, flat = (jaxreg.fit(X, y, prior=prior) for X in ([1, 2, 3, 4], np.empty((4, 0))))
    >>> print(np.array(jaxreg.log_bayes_factor(line, flat)).round(3))
    1.324
    """
    kinds = {type(as_posterior(post).prior) for post in (first, second)}
    if Reference in kinds:
        raise ValueError(
            "The reference prior's log_marginal holds an arbitrary constant for each coefficient, "
            "so a difference would depend on the units of X. Fit both models with GPrior or with "
            "Conjugate, or compare them by f_test or leave_one_out."
        )
    if len(kinds) > 1:
        raise ValueError(
            "A GPrior's evidence holds an arbitrary constant that a Conjugate's does not. "
            "Fit both models with the same kind of prior."
        )
    if GPrior in kinds and first.intercept != second.intercept:
        raise ValueError(
            "Under a GPrior the intercept is flat, which adds an arbitrary constant. "
            "Give both models an intercept, or neither."
        )
    log_factor, comparable, is_precise = _compare(first, second)
    require(known(comparable), "The two fits must be of the same response, rows and weights.")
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
    slopes = post.coef[post.intercept :]
    return accuracy.evidence_error(
        sums_of(post), post.moments.count, slopes, post.s, post.log_marginal
    )


@compiled
def _compare(first: Posterior, second: Posterior) -> tuple[Array, Array, Array]:
    dtype = common_type(first.s, second.s)
    parts = [
        (post.log_marginal.astype(dtype), evidence_error(post).astype(dtype), post.ok)
        for post in (first, second)
    ]
    a, error_a, ok_a, b, error_b, ok_b = same_rank(*parts[0], *parts[1])
    same, ok, is_precise = same_response(first, second), ok_a & ok_b, error_a + error_b <= TOLERANCE
    return nan_unless(same & ok & is_precise, a - b), same | ~ok, is_precise | ~ok
