"""The F distribution, and what it shares with those that are F rescaled."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxreg._distributions.univariate import Univariate
from jaxreg._jax.records import record
from jaxreg._special import host_tails, variance_ratio
from jaxreg._special.gamma_draws import unit_gamma


class ScaledF(Univariate):
    """`unit * F ** _POWER`, with `F` on `2a` and `2b` degrees of freedom."""

    _POWER = 1.0

    if TYPE_CHECKING:

        def _form(self) -> tuple[Array, Array, Array]: ...

    def _finite_form(self) -> tuple[Array, Array, Array]:
        a, b, unit = self._form()
        return variance_ratio.finite(a), variance_ratio.finite(b), unit

    def _ratio(self, x: Array, unit: Array) -> Array:
        return x / unit if self._POWER == 1 else (jnp.maximum(x, 0) / unit) ** (1 / self._POWER)

    def _mean(self) -> Array:
        _, b, unit = self._form()
        return jnp.where(b > 1, unit / (1 - 1 / jnp.where(b > 1, b, 2)), jnp.inf)

    def _variance(self) -> Array:
        a, b, unit = self._form()
        step = 1 / jnp.where(b > 2, b, 3)
        finite = (unit / (1 - step)) ** 2 * ((1 - step) / a + step) / (1 - 2 * step)
        return jnp.where(b > 2, finite, jnp.where(b > 1, jnp.inf, jnp.nan))

    def _log_prob(self, x: Array) -> Array:
        a, b, unit = self._finite_form()
        is_inside = x > 0
        inside = jnp.where(is_inside, x, unit)
        density = variance_ratio.log_density(self._ratio(inside, unit), a, b)
        density -= jnp.log(self._POWER * inside)
        at_zero = jnp.where(a == 1, -jnp.log(unit), jnp.where(a < 1, jnp.inf, -jnp.inf))
        return jnp.where(is_inside, density, jnp.where(x == 0, at_zero, -jnp.inf))

    def _area(self, x: Array, lower: bool, log: bool) -> Array:
        a, b, unit = self._finite_form()
        return variance_ratio.area(lower, log)(self._ratio(x, unit), a, b)

    def _cdf(self, x: Array) -> Array:
        return self._area(x, lower=True, log=False)

    def _sf(self, x: Array) -> Array:
        return self._area(x, lower=False, log=False)

    def _log_cdf(self, x: Array) -> Array:
        return self._area(x, lower=True, log=True)

    def _log_sf(self, x: Array) -> Array:
        return self._area(x, lower=False, log=True)

    def _quantile(self, q: Array, lower: bool = True) -> Array:
        a, b, unit = self._finite_form()
        return unit * variance_ratio.quantile(lower)(q, a, b) ** self._POWER

    def _interval(self, tail: Array) -> tuple[Array, Array]:
        return self._quantile(tail), self._quantile(tail, lower=False)


@record
class F(ScaledF):
    """The ratio of two independent mean squares, on `df1` and `df2` degrees of freedom.

    Args:
        df1: of the numerator: positive, or an array of such numbers.
        df2: of the denominator. It broadcasts against `df1`.

    >>> print(f"{jaxreg.F(3, 20).sf(3.0984):.4f}")
    0.0500
    """

    df1: Float[Array, "..."]
    df2: Float[Array, "..."]

    _ON_HOST = ("_p_value",)

    def __init__(self, df1: ArrayLike, df2: ArrayLike):
        self._initialise("positive df1 and df2", df1=df1, df2=df2)

    def _validity(self) -> list[Array]:
        return [self.df1 > 0, self.df2 > 0]

    def _form(self) -> tuple[Array, Array, Array]:
        return self.df1 / 2, self.df2 / 2, jnp.ones_like(self.df1)

    def _p_value(self, x: Array) -> tuple[Array, Array]:
        """With its log."""
        if not isinstance(x, Array):
            return host_tails.f_area(x, self.df1, self.df2)
        log_p = self._log_sf(x)
        return jnp.exp(log_p), log_p

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        top, bottom = jax.random.split(key)
        return unit_gamma(top, self.df1 / 2, shape).over(unit_gamma(bottom, self.df2 / 2, shape))
