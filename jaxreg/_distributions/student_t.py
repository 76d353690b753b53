"""Student's T distribution."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxreg._distributions.univariate import Univariate
from jaxreg._jax.records import record
from jaxreg._special import student
from jaxreg._special.gamma_draws import unit_gamma

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


@record
class StudentT(Univariate):
    """`loc + scale * T`, with `T` on `df` degrees of freedom. Infinite `df` gives the normal.

    `scale` is not the standard deviation, which is `scale * √(df / (df - 2))`.

    >>> print(f"{jaxreg.StudentT(10).quantile(0.975):.4f}")
    2.2281
    """

    df: Float[Array, "..."]
    loc: Float[Array, "..."]
    scale: Float[Array, "..."]

    def __init__(self, df: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0):
        rule = "a positive df, a finite loc and a positive, finite scale"
        self._initialise(rule, df=df, loc=loc, scale=scale)

    def _validity(self) -> list[Array]:
        return [self.df > 0, abs(self.loc) < jnp.inf, (self.scale > 0) & (self.scale < jnp.inf)]

    def _standard(self, x: Array) -> Array:
        return (x - self.loc) / self.scale

    def _mean(self) -> Array:
        return jnp.where(self.df > 1, self.loc, jnp.nan)

    def _variance(self) -> Array:
        return with_variance(self.scale**2, self.df)

    def _log_prob(self, x: Array) -> Array:
        return student.log_density(self._standard(x), self.df) - jnp.log(self.scale)

    def _cdf(self, x: Array) -> Array:
        return student.sf(-self._standard(x), self.df)

    def _sf(self, x: Array) -> Array:
        return student.sf(self._standard(x), self.df)

    def _log_cdf(self, x: Array) -> Array:
        return student.log_sf(-self._standard(x), self.df)

    def _log_sf(self, x: Array) -> Array:
        return student.log_sf(self._standard(x), self.df)

    def _quantile(self, q: Array) -> Array:
        return self.loc - self.scale * student.isf(q, self.df)

    def _interval(self, tail: Array) -> tuple[Array, Array]:
        reach = self.scale * student.isf(tail, self.df)
        return self.loc - reach, self.loc + reach

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        normal_key, gamma_key = jax.random.split(key)
        normal = jax.random.normal(normal_key, shape, self.df.dtype)
        return self.loc + self.scale * normal / jnp.sqrt(unit_gamma(gamma_key, self.df / 2, shape))


def with_variance(squared_scale: Array, df: Array) -> Array:
    """`squared_scale * df / (df - 2)`: infinite from 2 df down, and undefined from 1."""
    inflated = squared_scale / (1 - 2 / jnp.where(df > 2, df, 3))
    return jnp.where(df > 2, inflated, jnp.where(df > 1, jnp.inf, jnp.nan))
