"""Coefficients one at a time: their T statistics, p-values and intervals."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxreg._distributions.student_t import StudentT
from jaxreg._distributions.univariate import as_tail, evaluate


class Marginals:
    """A result in which each coefficient is `coef + se * T`, on `_df` degrees of freedom."""

    coef: Float[Array, " k"]
    se: Float[Array, " k"]
    status: Array
    _df: Float[Array, ""]

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether the posterior is proper and accurate."""
        return self.status == 0

    @property
    def t(self) -> Float[Array, " k"]:
        """`coef / se`."""
        return _t(self.coef, self.se)

    @property
    def p_values(self) -> Float[Array, " k"]:
        """For each coefficient, the mass with less density than at zero: `2 P(T > |t|)`."""
        return _p_values(self._df, self.coef, self.se)

    @property
    def log_p_values(self) -> Float[Array, " k"]:
        """Their logs, which keep their digits where a p-value would round to 0."""
        return _log_p_values(self._df, self.coef, self.se)

    def interval(self, level: ArrayLike = 0.95) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
        """`(lower, upper)` for each coefficient: equal-tailed and of highest density at once."""
        return _interval(self._df, self.coef, self.se, as_tail(as_scalar_level(level)))


def as_scalar_level(level: ArrayLike) -> Any:
    if not isinstance(level, float) and np.ndim(level):
        raise ValueError("level must be one number, as in level=0.95. For several, use jax.vmap.")
    as_tail(level)
    return level


def _marginals(df: Array, coef: Array, se: Array) -> StudentT:
    return StudentT._of(df=df[..., None], loc=coef, scale=se)


@jax.jit
def _t(coef: Array, se: Array) -> Array:
    return jnp.where(se > 0, coef / jnp.where(se > 0, se, 1), jnp.nan)


@jax.jit
def _p_values(df: Array, coef: Array, se: Array) -> Array:
    return 2 * _marginals(df, jnp.abs(coef), se).cdf(0.0)


@jax.jit
def _log_p_values(df: Array, coef: Array, se: Array) -> Array:
    return jnp.minimum(math.log(2) + _marginals(df, jnp.abs(coef), se).log_cdf(0.0), 0)


@jax.jit
def _interval(df: Array, coef: Array, se: Array, tail: Array) -> tuple[Array, Array]:
    return evaluate(_marginals(df, coef, se), "_interval", tail)
