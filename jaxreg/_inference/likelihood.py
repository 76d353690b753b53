"""The likelihood at any parameter values, and the statistics of its maximum."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import total
from jaxreg._distributions.multivariate_t import as_point
from jaxreg._inputs.arrays import as_numbers, as_parameters, known, require, same_rank
from jaxreg._inputs.digits import in_two_words
from jaxreg._inputs.formula_fits import takes_formula_fits
from jaxreg._jax.records import record, replace, show
from jaxreg._least_squares.sums import Sums
from jaxreg._model.batch import batched, compiled, each_member, nan_unless
from jaxreg._model.moments import in_full
from jaxreg._model.padding import sharing
from jaxreg._model.posterior import (
    Posterior,
    as_posterior,
    as_reference,
    df_of,
    factor_of,
    has_estimates,
    log_weights_of,
    n_coefficients,
    n_slopes_in,
    standard_effects,
    sums_of,
)


@record
class FitStatistics:
    """As R counts them: σ is a parameter, and without an intercept deviances are about zero."""

    r2: Float[Array, ""]
    adj_r2: Float[Array, ""]
    log_likelihood: Float[Array, ""]
    aic: Float[Array, ""]
    bic: Float[Array, ""]
    sigma2_mle: Float[Array, ""]
    """`RSS / n`. The MLE of `β` is `coef`."""
    total_deviance: Float[Array, ""]
    explained_deviance: Float[Array, ""]
    residual_deviance: Float[Array, ""]

    def __repr__(self) -> str:
        return show(self, *vars(self))


def fit_statistics(post: Posterior) -> FitStatistics:
    """R², the deviances, the maximised likelihood and the information criteria.

    Args:
        post: a fit under the reference prior, or a batch of them.

    >>> print(jaxreg.fit_statistics(jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])).r2.round(4))
    0.9475
    """
    return _fit_statistics(as_reference(post, "fit_statistics"))


@takes_formula_fits
def deviance(post: Posterior, beta: ArrayLike) -> Float[Array, "..."]:
    """`Q(β) = Σ w (y - x'β)²`, from the moments alone.

    Args:
        post: a fit, or a batch of them.
        beta: `(..., k)`. Leading axes broadcast as in draws.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> print(jaxreg.deviance(post, [0, 1]).round(4))
    9.5
    """
    as_point(beta, n_coefficients(as_posterior(post)), "beta")
    post = replace(post, moments=in_full(post.moments))
    return _deviance(post, in_two_words(as_numbers(beta, "beta"), post.s.dtype))


@takes_formula_fits
def log_likelihood(post: Posterior, beta: ArrayLike, phi: ArrayLike) -> Float[Array, "..."]:
    """`(n log(ϕ / 2π) + Σ log w - ϕ Q(β)) / 2`.

    Args:
        post: a fit, or a batch of them.
        beta: `(..., k)`. Leading axes broadcast as in draws.
        phi: the error precision, `1/σ²`, of shape `(...)`.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> print(np.array(jaxreg.log_likelihood(post, [0, 1], 1.0)).round(4))
    -8.4258
    """
    (precision,) = as_parameters(phi=phi)
    require(~(known(precision) <= 0), "phi is a precision, and must be positive.", phi=phi)
    return _log_likelihood(post, deviance(post, beta), precision)


@compiled
def _deviance(post: Posterior, beta: Double) -> Array:
    def at(sums: Sums, usable: Array, beta: Double) -> Array:
        slopes, unit = beta[post.intercept :], sums.y.unit[0]
        scaled = slopes.map(lambda word: word * (sums.x.unit / unit))
        left = sums.xy - total(sums.xx * scaled[None])
        about_mean = (sums.yy[0] - total((sums.xy + left) * scaled)).value
        miss = sums.y.mean[0] - total(sums.x.mean * slopes)
        miss = (miss - beta[0] if post.intercept else miss).value
        return nan_unless(
            usable, jnp.maximum(about_mean, 0) * unit * unit + sums.weight.value * miss**2
        )

    batch = post.status.shape
    shape = jnp.broadcast_shapes(beta.high.shape[:-1], batch)
    extra = (None,) * (len(shape) - len(batch))
    fitted = jax.tree.map(lambda leaf: leaf[extra], (sums_of(post), has_estimates(post)))
    return each_member(
        at, shape, *fitted, beta.map(lambda word: word[(None,) * (len(shape) + 1 - word.ndim)])
    )


@compiled
def _log_likelihood(post: Posterior, deviance: Array, phi: Array) -> Array:
    parts = post.moments.count, log_weights_of(post), deviance, phi.astype(deviance.dtype)
    n, log_weights, deviance, phi = same_rank(*parts)
    valid = (phi > 0) & ~jnp.isnan(deviance)
    phi, deviance = jnp.where(valid, phi, 1), jnp.where(valid, deviance, 0)
    return nan_unless(valid, (n * jnp.log(phi / (2 * math.pi)) + log_weights - phi * deviance) / 2)


@sharing
@batched
def _fit_statistics(post: Posterior) -> FitStatistics:
    n, parameters = post.moments.count, n_slopes_in(post) + int(post.intercept) + 1
    residual, explained = post.df * post.s**2, total(factor_of(post).effects ** 2)
    odds = total(standard_effects(post, factor_of(post).effects) ** 2) / df_of(post)
    unexplained = jnp.where(post.ok, 1 / (1 + odds), nan_unless(explained > 0, 0 * odds))
    log_s = jnp.where(post.ok, jnp.log(jnp.where(post.ok, post.s, 1)), -jnp.inf)
    log_variance = 2 * log_s + jnp.log(2 * math.pi * post.df / n)
    best = (log_weights_of(post) - n * (log_variance + 1)) / 2
    statistics = FitStatistics(
        r2=jnp.where(post.ok, odds / (1 + odds), 1 - unexplained),
        adj_r2=1 - unexplained * (n - int(post.intercept)) / post.df,
        log_likelihood=best,
        aic=2 * parameters - 2 * best,
        bic=jnp.log(n) * parameters - 2 * best,
        sigma2_mle=residual / n,
        total_deviance=residual + explained,
        explained_deviance=explained,
        residual_deviance=residual,
    )
    return nan_unless(has_estimates(post), statistics)
