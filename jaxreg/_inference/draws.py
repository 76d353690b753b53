"""Exact draws from the joint posterior."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg._arithmetic.low_rank import LowRank
from jaxreg._arithmetic.triangular import times
from jaxreg._distributions.multivariate_t import MultivariateT, draw_with_mixing
from jaxreg._distributions.univariate import as_shape
from jaxreg._inputs.arrays import USE_FLOAT64
from jaxreg._jax.records import is_traced, record
from jaxreg._least_squares.accuracy import STANDARD_ERRORS
from jaxreg._model.batch import batched, compiled
from jaxreg._model.posterior import Posterior, as_posterior, df_of, factor_of, unit_factor


@record
class Draws:
    """The result of `sample`: the coefficients `beta`, each drawn given its `sigma`."""

    beta: Float[Array, "*shape k"]
    sigma: Float[Array, " *shape"]

    @property
    def phi(self) -> Float[Array, " *shape"]:
        """The error precision, `1 / sigma²`."""
        return self.sigma**-2


def sample(key: PRNGKeyArray, post: Posterior, shape: int | tuple[int, ...] = ()) -> Draws:
    """Independent draws of `σ`, then of `β | σ ~ N(β̂, σ² V)`, differentiable in the data.

    `sigma` has shape `shape + batch`, and `beta` has `shape + batch + (k,)`.

    Args:
        key: from `jax.random.key`.
        post: a fit, or a batch of them.
        shape: of the draws, or their number. By default there is one.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> jaxreg.sample(jax.random.key(0), post, (1000,)).beta.shape
    (1000, 2)
    """
    if isinstance(key, Posterior):
        raise TypeError("The key comes first: jaxreg.sample(key, post, shape).")
    draws, is_coarse = _sample(key, as_posterior(post), as_shape(shape))
    if is_coarse is not None and not is_traced(is_coarse) and not is_coarse.ndim and is_coarse:
        raise ValueError(
            "float32 cannot hold draws of these coefficients: rounding the intercept would move "
            "the line off the data. Draw from predict_mean or predict, centre X and y before the "
            f"fit, or use float64. {USE_FLOAT64}"
        )
    return draws


@functools.partial(compiled, static=(2,))
def _sample(key: Array, post: Posterior, shape: tuple[int, ...]) -> tuple[Draws, Array | None]:
    if isinstance(factor_of(post).inverse, LowRank):
        beta, mixing = _with_no_matrix(key, post, shape)
    else:
        beta, mixing = draw_with_mixing(post.beta, key, shape)
    sigma, is_coarse = jnp.broadcast_to(post.s, mixing.shape) / mixing, None
    if post.intercept and beta.dtype == jnp.float32:
        rounding = jnp.finfo(beta.dtype).eps / 4 * (jnp.abs(post.coef) + post.se)[..., 0]
        is_coarse = post.ok & (
            rounding > STANDARD_ERRORS * post.s * (1 + factor_of(post).level_variance) ** 0.5
        )
        beta = jnp.where(lax.expand_dims(is_coarse[..., None], range(len(shape))), jnp.nan, beta)
    return Draws(beta, sigma), is_coarse


def _with_no_matrix(key: Array, post: Posterior, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Of a wide fit: a spherical T, and then the factor."""
    zeros, df = jnp.zeros_like(post.coef), jnp.broadcast_to(df_of(post), post.s.shape)
    spherical = MultivariateT._of(df, zeros, zeros[..., None], zeros + post.s[..., None])
    steps, mixing = draw_with_mixing(spherical, key, shape)
    steps = times(batched(unit_factor)(post), steps)
    return jnp.broadcast_to(post.coef, steps.shape) + steps, mixing
