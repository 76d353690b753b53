"""Highest-density intervals for powers of a gamma variable."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreg._jax.elementwise import derivative, inverse
from jaxreg._special import variance_ratio


def level_set(outside: Array, a: Array, power: float) -> tuple[Array, Array]:
    """The two values of `G ~ Gamma(a, a)` that bound the densest part of `G ** power`.

    That density goes as `G^(a - power) exp(-a G)`, so a log width fixes both ends.
    """
    has_mode = a > power
    shape = jnp.where(has_mode, a, power + 1)
    mode = 1 - power / shape
    ends = _ends(_width(outside, shape, mode), mode)
    if power < 0:
        return ends
    from_zero = variance_ratio.quantile(lower=False)(outside, a, _infinite(a))
    return jnp.where(has_mode, ends[0], 0), jnp.where(has_mode, ends[1], from_zero)


def _infinite(like: Array) -> Array:
    return variance_ratio.finite(jnp.full_like(like, jnp.inf))


def _ends(width: Array, mode: Array) -> tuple[Array, Array]:
    upper = mode * width / -jnp.expm1(-width)
    return upper * jnp.exp(-width), upper


def _log_outside(width: Array, a: Array, mode: Array) -> Array:
    lower, upper = _ends(width, mode)
    below = variance_ratio.area(lower=True, log=False)(lower, a, _infinite(a))
    return jnp.log(below + variance_ratio.area(lower=False, log=False)(upper, a, _infinite(a)))


def _solve(outside: Array, a: Array, mode: Array) -> Array:
    def newton(_: int, width: Array) -> Array:
        miss = jnp.log(outside) - _log_outside(width, a, mode)
        return jnp.clip(
            width + miss / derivative(_log_outside, 0)(width, a, mode), width / 4, 4 * width
        )

    normal_width = 2 * jnp.sqrt(-2 * jnp.log(outside) / (a * mode))
    return lax.fori_loop(0, 14, newton, normal_width)


_width = inverse(_solve, _log_outside)
