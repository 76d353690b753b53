"""Empirical Bayes variances across a batch, after Smyth (2004)."""

import jax.numpy as jnp
from jax.scipy.special import digamma, polygamma
from jaxtyping import Array

from jaxreg._inputs.arrays import known, require
from jaxreg._jax.records import replace, unchecked
from jaxreg._model.batch import compiled, each_member, stored_once
from jaxreg._model.conjugate import Conjugate
from jaxreg._model.posterior import Posterior, as_posterior
from jaxreg._model.priors import Reference
from jaxreg._model.update import update


def moderate(posts: Posterior) -> Posterior:
    """The batch again, under the prior on `σ` that its members' own `s` suggest, as in limma.

    Each `s²` is drawn towards the common one, and gains its degrees of freedom. The prior is a
    `Conjugate` with flat coefficients, so `coef` is unchanged, and `.prior.df` and `.prior.s` hold
    the estimate. Members that are not `ok` take no part in it. One that lacked only residuals gets
    the prior's `s` and `df`, or is drawn towards them from 0; any other keeps its status.

    Args:
        posts: a batch under the reference prior, such as `fit(X, Y)` with a gene in each column.

    >>> Y = np.array([[1.0, 2, 4, 5], [0, 1, 1, 2], [3, 1, 9, 2]]).T
    >>> print(jaxreg.moderate(jaxreg.fit([0, 0, 1, 1], Y)).df.round(1))
    [3.8 3.8 3.8]
    """
    posts = as_posterior(posts)
    if not isinstance(posts.prior, Reference):
        raise ValueError(
            f"moderate finds a prior itself, and these fits have a {type(posts.prior).__name__} "
            "one. Fit them with none."
        )
    message = "moderate needs a batch with at least two sound members, such as jaxreg.fit(X, Y)."
    require(posts.status.size > 1 and (known(posts.status) == 0).sum() > 1, message)
    return _moderate(posts)._labelled(posts._labels)


@compiled
def _moderate(posts: Posterior) -> Posterior:
    df, s = _suggested(
        posts.ok, jnp.where(posts.ok, posts.s, 1), jnp.broadcast_to(posts._df, posts._batch)
    )
    zero, names = jnp.zeros_like(s), (None, None)
    forms = {"precision": zero, "covariance": None, "root": None}
    prior = unchecked(Conjugate, mean=zero, df=df, s=s, _mean_low=zero, _names=names, **forms)

    def refit(one: Posterior) -> Posterior:
        new = update(one.moments, prior, one.intercept, one._columns)[0]
        return replace(new, status=jnp.where(new.ok | one.ok, new.status, one.status))

    return stored_once(each_member(refit, posts._batch, posts), posts.moments)


def _suggested(ok: Array, s: Array, df: Array) -> tuple[Array, Array]:
    """By the mean and variance of `log s²`. The `df` is NaN with fewer than two members."""
    count = ok.sum(dtype=s.dtype)

    def mean(values: Array) -> Array:
        return jnp.where(ok, values, 0).sum() / jnp.maximum(count, 1)

    logs = 2 * jnp.log(s) - digamma(df / 2) + jnp.log(df / 2)
    centre = mean(logs)
    variance = mean((logs - centre) ** 2) * count / jnp.maximum(count - 1, 1)
    excess = variance - mean(polygamma(1, df / 2))
    half = _inverse_trigamma(jnp.where(excess > 0, excess, 1))
    typical = jnp.exp(centre / 2)
    pooled = typical * jnp.sqrt(mean((s / typical) ** 2) + (count == 0).astype(s.dtype))
    scale = jnp.where(excess > 0, typical * jnp.exp((digamma(half) - jnp.log(half)) / 2), pooled)
    return jnp.where(count > 1, jnp.where(excess > 0, 2 * half, jnp.inf), jnp.nan), scale


def _inverse_trigamma(value: Array) -> Array:
    """Newton's method on the reciprocal, which is nearly a straight line."""
    x = (1 + jnp.sqrt(1 + 4 * value)) / (2 * value)  # the root of 1/x + 1/x², which lies above
    for _ in range(5):
        found = polygamma(1, x)
        x += found * (1 - found / value) / polygamma(2, x)
    return x
