"""Student's T distribution, and its limit, the normal."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

from jaxreg._distributions.univariate import Univariate
from jaxreg._jax.records import record
from jaxreg._special import student, variates

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


class TFamily(Univariate):
    """`loc + scale * T`, with `T` on `df` degrees of freedom, which may be infinite."""

    df: Float[Array, "..."]
    loc: Float[Array, "..."]
    scale: Float[Array, "..."]

    def _validity(self) -> list[Array]:
        return [abs(self.loc) < jnp.inf, (self.scale > 0) & (self.scale < jnp.inf)]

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


@record
class StudentT(TFamily):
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
        return [self.df > 0, *super()._validity()]

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.loc + self.scale * variates.student(key, self.df, shape)


@record
class Normal(TFamily):
    """The normal distribution with mean `loc` and standard deviation `scale`.

    Its draws are exact in the far tails, and quicker than those of `jax.random.normal`.

    >>> print(f"{jaxreg.Normal(100, 15).sf(130):.4f}")
    0.0228
    """

    loc: Float[Array, "..."]
    scale: Float[Array, "..."]

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0):
        self._initialise("a finite loc and a positive, finite scale", loc=loc, scale=scale)

    @property
    def df(self) -> Float[Array, "..."]:  # type: ignore[override]
        return jnp.full((1,) * self.loc.ndim, jnp.inf, self.loc.dtype)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.loc + self.scale * variates.normal(key, shape, self.loc.dtype)


def with_variance(squared_scale: Array, df: Array) -> Array:
    """`squared_scale * df / (df - 2)`: infinite from 2 df down, and undefined from 1."""
    inflated = squared_scale / (1 - 2 / jnp.where(df > 2, df, 3))
    return jnp.where(df > 2, inflated, jnp.where(df > 1, jnp.inf, jnp.nan))
