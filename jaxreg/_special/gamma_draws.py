"""Gamma draws for whole arrays at once. `jax.random.gamma` loops over them on a CPU."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._jax.elementwise import derivative
from jaxreg._special import variance_ratio


def unit_gamma(key: Array, a: Array, shape: tuple[int, ...]) -> Array:
    """Gamma draws with concentration `a` and mean 1. `a` has as many axes as `shape`."""
    a = variance_ratio.finite(a)
    return _along_quantile(_marsaglia_tsang(key, lax.stop_gradient(a), shape), a)


def _marsaglia_tsang(key: Array, a: Array, shape: tuple[int, ...]) -> Array:
    key, boost_key = jax.random.split(key)
    d = jnp.where(a < 1, a + 1, a) - 1 / 3

    def log_uniform(key: Array) -> Array:
        return jnp.log1p(-jax.random.uniform(key, shape, a.dtype))

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, normal_key, uniform_key = jax.random.split(state[0], 3)
        x = jax.random.normal(normal_key, shape, a.dtype)
        e = x * lax.rsqrt(9 * d)
        cubic = e * (1 - e * (1 / 2 - e / 3))
        series = -(e**4) * (1 / 4 - e * (1 / 5 - e * (1 / 6 - e / 7)))
        log_ratio = (
            3 * d * jnp.where(jnp.abs(e) < 0.02, series, jnp.log1p(jnp.maximum(e, -1)) - cubic)
        )
        wanted = (state[1] < 0) & (log_uniform(uniform_key) < log_ratio)
        return key, jnp.where(wanted, (1 + e) ** 3 * (d / a), state[1])

    missing = jnp.broadcast_to(-jnp.ones_like(a), shape)
    draws = lax.while_loop(lambda state: (state[1] < 0).any(), attempt, (key, missing))[1]
    return lax.cond(
        (a < 1).any(),
        lambda: draws * jnp.where(a < 1, jnp.exp(log_uniform(boost_key) / a), 1),
        lambda: draws,
    )


@jax.custom_jvp
def _along_quantile(draws: Array, a: Array) -> Array:
    """`draws`, which move with `a` so as to keep their tail areas."""
    return draws


def _rule(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    draws, a = _along_quantile(*primals), primals[1]
    infinite = variance_ratio.finite(jnp.full_like(a, jnp.inf))
    log_cdf = variance_ratio.area(lower=True, log=True)
    at = jnp.maximum(draws, 1 / variance_ratio.limit(a.dtype) ** 0.5)
    slope = -derivative(log_cdf, 1)(at, a, infinite) / derivative(log_cdf, 0)(at, a, infinite)
    return draws, slope * tangents[1]


_along_quantile.defjvp(_rule)
