"""Gamma draws for whole arrays at once, by the rejection method of Marsaglia and Tsang (2000)."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._jax.devices import whatever_the_sharding
from jaxreg._jax.elementwise import anywhere, derivative
from jaxreg._special import variance_ratio, variates
from jaxreg._special.stirling import horner

# Under 5% of proposals are rejected, so a group of this many draws shares one retry a round.
_GROUP = 32
_REJECTED = -1.0
_LOG_SERIES = tuple(1 / n for n in range(20, 3, -1))


class Factored(NamedTuple):
    """`body * exp(exponent)`. A draw can underflow where its root, or a ratio of two, does not."""

    body: Array
    exponent: Array

    def power(self, power: float, times: Array | float = 1.0) -> Array:
        """In two steps, so that a draw can be in range where `exp` of its exponent is not."""
        root = jnp.exp(power / 2 * self.exponent)
        return (times * root) * (self.body**power * root)

    def over(self, other: Factored) -> Array:
        return self.body / other.body * jnp.exp(self.exponent - other.exponent)


def unit_gamma(key: Array, a: Array, shape: tuple[int, ...]) -> Factored:
    """Draws with concentration `a` and mean 1, which are exactly 1 where `a` is infinite.

    `a` has as many axes as `shape`. Below 1, `Gamma(a)` is `Gamma(a + 1) exp(-E / a)`, for an
    exponential `E`.
    """
    first_key, retry_key, small_key = jax.random.split(key, 3)
    a, is_small = variance_ratio.finite(a), a < 1
    raised, small = jnp.where(is_small, a + 1, a), jnp.where(is_small, a, 1)
    draw = functools.partial(_by_rejection, shape=shape)
    body = whatever_the_sharding(draw, first_key, retry_key, lax.stop_gradient(raised))
    zeros = jnp.zeros_like(body)  # inside `shard_map`, both branches must vary as the draws do
    exponential = lax.cond(
        anywhere(is_small),
        lambda: zeros + variates.exponential(small_key, shape, a.dtype),
        lambda: zeros,
    )
    return Factored(
        _along_quantile(body, raised) * jnp.where(is_small, 1 + 1 / small, 1),
        jnp.where(is_small, -exponential / small, 0),
    )


def _by_rejection(first_key: Array, retry_key: Array, a: Array, shape: tuple[int, ...]) -> Array:
    """For `a ≥ 1`. One proposal for every draw, and then one for each group until none is left."""
    count = math.prod(shape)
    groups = max(1, -(-count // _GROUP))
    layout = groups, max(1, -(-count // groups))
    if a.size == 1:
        a = a.reshape(1, 1)
    else:
        padding = 0, math.prod(layout) - count
        a = jnp.pad(jnp.broadcast_to(a, shape).ravel(), padding, constant_values=1).reshape(layout)
    places = lax.broadcasted_iota(jnp.int32, layout, 1)

    def first_rejected(draws: Array) -> Array:
        return jnp.where(draws == _REJECTED, places, _GROUP).min(1, keepdims=True)

    def retry(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        draws, place, turn = state
        own = a if a.size == 1 else jnp.take_along_axis(a, place, 1, mode="clip")
        again = _proposals(jax.random.fold_in(retry_key, turn), own, (groups, 1))
        draws = jnp.where(places == place, lax.optimization_barrier(again), draws)
        return draws, first_rejected(draws), turn + 1

    draws = _proposals(first_key, a, layout)
    start = draws, first_rejected(draws), jnp.uint32(0)
    draws = lax.while_loop(lambda state: anywhere(state[1] < _GROUP), retry, start)[0]
    return draws.ravel()[:count].reshape(shape)


def _proposals(key: Array, a: Array, shape: tuple[int, int]) -> Array:
    """Draws with mean 1, or `_REJECTED`."""
    count = math.prod(shape)
    words = variates.random_words(key, 2 * count + count % 2, a.dtype)
    normal = lax.optimization_barrier(variates.normal_of(words[count:]))[:count].reshape(shape)
    d = a - 1 / 3
    e = normal * lax.rsqrt(9 * d)
    # log(1 + e) less the first three terms of its series, which cancel where e is small.
    direct = jnp.log(jnp.maximum(1 + e, 0)) - e * (1 - e * (1 / 2 - e / 3))
    series = -(e**4) * horner(_LOG_SERIES, -e)
    log_chance = 3 * d * jnp.where(jnp.abs(e) < 0.125, series, direct)
    is_accepted = -variates.exponential_of(words[:count].reshape(shape)) < log_chance
    return jnp.where(is_accepted, (1 + e) ** 3 * (1 - 1 / (3 * a)), _REJECTED)


@jax.custom_jvp
def _along_quantile(draws: Array, a: Array) -> Array:
    """`draws`, which move with `a` so as to keep their tail areas."""
    return draws


@_along_quantile.defjvp
def _rule(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    draws, a = _along_quantile(*primals), primals[1]
    # For a large `a` the tail area is slow, and Cornish and Fisher's expansion is as accurate.
    is_large = a > float(jnp.finfo(a.dtype).eps) ** -0.5
    expansion = (1 / a - (draws - 1) * (draws + 2)) / (6 * a)
    log_cdf = variance_ratio.area(lower=True, log=True)
    point = draws, jnp.where(is_large, 1, a), variance_ratio.finite(jnp.full_like(a, jnp.inf))
    slope = -derivative(log_cdf, 1)(*point) / derivative(log_cdf, 0)(*point)
    return draws, jnp.where(is_large, expansion, slope) * tangents[1]
