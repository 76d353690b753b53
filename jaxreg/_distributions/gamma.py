"""The distributions of an error precision, variance and standard deviation."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxreg._distributions.scaled_f import ScaledF
from jaxreg._distributions.univariate import as_tail, evaluate
from jaxreg._jax.records import record
from jaxreg._special.gamma_draws import unit_gamma
from jaxreg._special.highest_density import level_set
from jaxreg._special.stirling import log_gamma_ratio


class GammaFamily(ScaledF):
    """A `Gamma(concentration, rate)` variable raised to `_GAMMA_POWER`."""

    concentration: Float[Array, "..."]
    rate: Float[Array, "..."]

    _GAMMA_POWER = 1.0

    def hpd(self, level: ArrayLike = 0.95) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
        """The shortest `(lower, upper)` with probability `level`. Its tails are not equal.

        Args:
            level: strictly between 0 and 1.

        >>> print(np.array(jaxreg.Gamma(3, 2).hpd(0.9)).round(2))
        [0.22 2.74]
        """
        return evaluate(self, "_hpd", as_tail(level))

    def __init__(self, concentration: ArrayLike, rate: ArrayLike):
        rule = "a positive, finite concentration and rate"
        self._initialise(rule, concentration=concentration, rate=rate)

    def _validity(self) -> list[Array]:
        return [(value > 0) & (value < jnp.inf) for value in vars(self).values()]

    def _form(self) -> tuple[Array, Array, Array]:
        shape = self.concentration
        infinite = jnp.full(shape.shape, jnp.inf, shape.dtype)
        if self._GAMMA_POWER > 0:
            return shape, infinite, shape / self.rate
        return infinite, shape, self.rate / shape

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return unit_gamma(key, self.concentration, shape).power(self._GAMMA_POWER, self._form()[2])

    def _hpd(self, tail: Array) -> tuple[Array, Array]:
        ends = level_set(2 * tail, self.concentration, self._GAMMA_POWER)
        first, second = (self._form()[2] * end**self._GAMMA_POWER for end in ends)
        return (first, second) if self._GAMMA_POWER > 0 else (second, first)


@record
class Gamma(GammaFamily):
    """Density proportional to `x^(concentration - 1) exp(-rate x)`.

    Args:
        concentration: the shape parameter, positive and finite.
        rate: one over the scale, positive and finite. It broadcasts against `concentration`.

    >>> print(f"{jaxreg.Gamma(3, 2).mean:.1f}")
    1.5
    """

    concentration: Float[Array, "..."]
    rate: Float[Array, "..."]


@record
class InverseGamma(GammaFamily):
    """The reciprocal of a `Gamma(concentration, rate)`: the posterior of σ².

    Its density is proportional to `x^(-concentration - 1) exp(-rate / x)`.

    Args:
        concentration, rate: of that gamma distribution, positive and finite. They broadcast.

    >>> print(f"{jaxreg.InverseGamma(3, 2).mean:.1f}")
    1.0
    """

    concentration: Float[Array, "..."]
    rate: Float[Array, "..."]

    _GAMMA_POWER = -1.0


@record
class RootInverseGamma(GammaFamily):
    """The square root of an `InverseGamma(concentration, rate)`: the posterior of σ.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> print(f"{post.sigma.mean:.2f}")
    1.12
    """

    concentration: Float[Array, "..."]
    scale: Float[Array, "..."]
    """`√(rate / concentration)`, which stays in range where its square would not."""

    _POWER = 0.5
    _GAMMA_POWER = -0.5

    @property
    def rate(self) -> Float[Array, "..."]:  # type: ignore[override]
        """That of the gamma distribution of `1 / σ²`."""
        return self.concentration * self.scale**2

    def _form(self) -> tuple[Array, Array, Array]:
        return jnp.full_like(self.concentration, jnp.inf), self.concentration, self.scale

    def _mean(self) -> Array:
        _, b, unit = self._form()
        return jnp.where(
            b > 0.5, unit * jnp.exp(log_gamma_ratio(jnp.where(b > 0.5, b, 1), -0.5)), jnp.inf
        )

    def _variance(self) -> Array:
        _, shape, unit = self._form()
        b = jnp.where(shape > 1, shape, 2)
        difference = 1 / (b - 1) - jnp.expm1(2 * log_gamma_ratio(b, -0.5))
        series = (1 / 4 + (15 / 32 + 83 / 128 / b) / b) / b  # where the difference cancels
        relative = jnp.where(b > float(jnp.finfo(b.dtype).eps) ** -0.25, series, difference)
        return jnp.where(shape > 1, unit**2 * relative, jnp.where(shape > 0.5, jnp.inf, jnp.nan))
