"""Bayes factors, between fits whose evidence can be compared."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxreg._inputs.arrays import known, require, same_rank
from jaxreg._model.batch import nan_unless
from jaxreg._model.posterior import Posterior, as_posterior
from jaxreg._model.priors import GPrior, Reference

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def log_bayes_factor(first: Posterior, second: Posterior) -> Float[Array, ""]:
    """`log p(y | first) - log p(y | second)`, for two `Conjugate` fits or two `GPrior` fits.

    Both must be of the same response, rows and weights.

    >>> y, prior = [1.0, 3.5, 4.0, 6.5], jaxreg.GPrior(4)
    >>> line, flat = (jaxreg.fit(X, y, prior=prior) for X in ([1, 2, 3, 4], np.empty((4, 0))))
    >>> print(jaxreg.log_bayes_factor(line, flat).round(3))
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
    log_factor, comparable = _compare(first, second)
    require(known(comparable), "The two fits must be of the same response, rows and weights.")
    return log_factor


def same_response(first: Posterior, second: Posterior) -> Array:
    """Whether all that the moments hold about the rows, their weights and `y` agrees."""

    def marks(post: Posterior) -> list[Array]:
        moments, sums = post.moments, post.moments._sums
        spread = (
            jnp.sqrt(jnp.abs(sums.scatter.high[..., -1, -1]) / sums.weight.high)
            * sums.unit[..., -1]
        )
        return [
            moments.count,
            sums.weight.value,
            moments._log_weights.value,
            sums.mean.value[..., -1],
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


@jax.jit
def _compare(first: Posterior, second: Posterior) -> tuple[Array, Array]:
    a, b, ok_a, ok_b = same_rank(first.log_marginal, second.log_marginal, first.ok, second.ok)
    same = same_response(first, second)
    return nan_unless(same & ok_a & ok_b, a - b), same | ~(ok_a & ok_b)
