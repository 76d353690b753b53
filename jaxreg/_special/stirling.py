"""Log-gamma terms without the cancellation that large arguments bring."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreg._arithmetic.reductions import total

_SERIES = (1 / 156, -691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_SHIFT = 8


def horner(coefficients: tuple[float, ...], x: Array) -> Array:
    value = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        value = value * x + coefficient
    return value


@jax.jit
def stirling_error(a: Array) -> Array:
    """`lgamma(a) - (a - 1/2) log a + a - log(2π) / 2`, to an absolute error of a few roundings."""
    step = 1 / (a + _SHIFT)
    between = a[..., None] + jnp.arange(_SHIFT, dtype=a.dtype).reshape(*[1] * a.ndim, -1)
    return step * horner(_SERIES, step * step) + total((between + 0.5) * jnp.log1p(1 / between) - 1)


def log_gamma_ratio(a: Array, step: Array | float) -> Array:
    """`lgamma(a + step) - lgamma(a) - step log a`, which vanishes as `a` grows."""
    leading = (a + step - 0.5) * jnp.log1p(step / a) - step
    return leading + (stirling_error(a + step) - stirling_error(a))
