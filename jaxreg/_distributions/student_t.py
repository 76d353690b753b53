"""Student's T distribution, and its limit, the normal."""

import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxreg._distributions.univariate import Univariate
from jaxreg._jax.records import record, replace, unchecked
from jaxreg._special import host_tails, normal, student, variates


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
        return self._tails.log_density(self._standard(x), self.df) - jnp.log(self.scale)

    @property
    def _tails(self) -> Any:
        return student if isinstance(self.loc, Array) else host_tails

    def _cdf(self, x: Array) -> Array:
        return self._tails.sf(-self._standard(x), self.df)

    def _sf(self, x: Array) -> Array:
        return self._tails.sf(self._standard(x), self.df)

    def _log_cdf(self, x: Array) -> Array:
        return self._tails.log_sf(-self._standard(x), self.df)

    def _log_sf(self, x: Array) -> Array:
        return self._tails.log_sf(self._standard(x), self.df)

    def _p_value(self) -> Array:
        """Of zero."""
        return 2 * self._tails.sf(abs(self.loc) / self.scale, self.df)

    def _log_p_value(self) -> Array:
        log_p = math.log(2) + self._tails.log_sf(abs(self.loc) / self.scale, self.df)
        return log_p.clip(max=0)

    def _quantile(self, q: Array) -> Array:
        return self.loc - self.scale * self._tails.isf(q, self.df)

    def _interval(self, tail: Array) -> tuple[Array, Array]:
        reach = self.scale * self._tails.isf(tail, self.df)
        return self.loc - reach, self.loc + reach


@record
class StudentT(TFamily):
    """`loc + scale * T`, with `T` on `df` degrees of freedom. Infinite `df` gives the normal.

    `scale` is not the standard deviation, which is `scale * √(df / (df - 2))`.

    Args:
        df: positive. The three arguments may be arrays that broadcast together.
        loc: the centre, which is finite.
        scale: positive and finite.

    >>> print(f"{jaxreg.StudentT(10).quantile(0.975):.4f}")
    2.2281
    """

    df: Float[Array, "..."]
    loc: Float[Array, "..."]
    scale: Float[Array, "..."]
    _status: Float[Array, "..."] = dataclasses.field(repr=False)  # see `status_like`

    _ON_HOST = (
        "_cdf",
        "_sf",
        "_log_cdf",
        "_log_sf",
        "_p_value",
        "_log_p_value",
        "_quantile",
        "_interval",
    )

    def __init__(self, df: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0):
        rule = "a positive df, a finite loc and a positive, finite scale"
        self._initialise(rule, df=df, loc=loc, scale=scale)

    @classmethod
    def _of(cls, status: Array | None = None, **parameters: Any) -> Self:
        law = super()._of(**parameters)
        return replace(law, _status=status_like(law.df, status))

    def _alone(self) -> StudentT:
        return unchecked(StudentT, df=self.df, loc=self.loc, scale=self.scale, _status=None)

    def _validity(self) -> list[Array]:
        return [self.df > 0, *super()._validity()]

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.loc + self.scale * variates.student(key, self.df, shape)


@record
class Normal(TFamily):
    """The normal distribution with mean `loc` and standard deviation `scale`.

    Its draws are quicker than those of `jax.random.normal`, and reach further into the tails.

    Args:
        loc: any finite number, or an array of them.
        scale: positive. It broadcasts against `loc`.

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

    @property
    def _tails(self) -> Any:
        return normal

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.loc + self.scale * variates.normal(key, shape, self.loc.dtype)


def status_like(df: Array, status: Array | None) -> Any:
    """The `Status` of the fit behind a distribution, or 0 if there is none, shaped as its `df`.

    It is a float, so that a distribution can still be the argument of `jax.grad`.
    """
    if status is None:
        return np.zeros(df.shape, np.float32)
    return jnp.broadcast_to(status, df.shape).astype(np.float32)


def with_variance(squared_scale: Array, df: Array) -> Array:
    """`squared_scale * df / (df - 2)`: infinite from 2 df down, and undefined from 1."""
    inflated = squared_scale / (1 - 2 / jnp.where(df > 2, df, 3))
    return jnp.where(df > 2, inflated, jnp.where(df > 1, jnp.inf, jnp.nan))
