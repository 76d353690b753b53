"""The standard T distribution, whose square is F on 1 and `df` degrees of freedom."""

import functools
import math

import jax.numpy as jnp
from jax import Array

from jaxreg._jax.elementwise import (
    Elementwise,
    derivative,
    forward_only,
    in_one_loop,
    inverse,
    with_partials,
)
from jaxreg._special import variance_ratio
from jaxreg._special.stirling import log_gamma_ratio


def log_density(t: Array, df: Array) -> Array:
    df = variance_ratio.finite(df)
    square, excess = _square(t / jnp.sqrt(df))
    return log_constant(df, 1) - (df + 1) / 2 * (jnp.log1p(square) + excess)


def log_constant(df: Array, dimension: Array | int) -> Array:
    """The log density of a spherical T at its centre."""
    return log_gamma_ratio(df / 2, dimension / 2) - dimension / 2 * math.log(2 * math.pi)


def _square(t: Array) -> tuple[Array, Array]:
    """`t²` as a point of `variance_ratio`."""
    bound = variance_ratio.limit(t.dtype) ** 0.5
    return jnp.clip(t, -bound, bound) ** 2, 2 * jnp.log(jnp.maximum(jnp.abs(t) / bound, 1))


def _shapes(df: Array) -> tuple[Array, Array]:
    return jnp.full((1,) * df.ndim, 0.5, df.dtype), variance_ratio.finite(df / 2)


def _both_tails(t: Array, df: Array, unroll: bool) -> variance_ratio.Tail:
    square, excess = _square(t)
    square = jnp.maximum(square, (float(jnp.finfo(t.dtype).eps) / 16) ** 2)  # no tail can tell
    a, b = _shapes(df)
    return variance_ratio.tail(square, excess, a, b, variance_ratio.log_peak(a, b), unroll)


def _sf(t: Array, df: Array, unroll: bool = True) -> Array:
    beyond = _both_tails(t, df, unroll).area(lower=False) / 2
    return jnp.where(t > 0, beyond, 1 - beyond)


def _log_sf(t: Array, df: Array, unroll: bool = True) -> Array:
    beyond = _both_tails(t, df, unroll).log_area(lower=False) - math.log(2)
    return jnp.where(t > 0, beyond, jnp.log1p(-jnp.exp(beyond)))


def _isf(p: Array, df: Array) -> Array:
    outside = 2 * jnp.minimum(p, 1 - p)
    smaller = jnp.minimum(outside, 1 - outside)  # exact, so quantiles hold beside the median too
    is_central = outside > 0.5
    wanted = jnp.where(smaller == 0, 0.5, smaller)
    square, excess = variance_ratio.solve(wanted, is_central, *_shapes(df), unroll=True)
    size = jnp.sqrt(square) * jnp.exp(excess / 2)
    size = jnp.where(smaller == 0, jnp.where(is_central, 0, jnp.inf), size)
    return jnp.where(p > 0.5, -size, size)


def _with_slope(tail: Elementwise, slope: Elementwise) -> Elementwise:
    """Squaring loses the derivative at `t = 0`, so that in `t` comes from the density."""
    by_loop = derivative(functools.partial(tail, unroll=False), 1)  # far quicker to compile
    in_df = with_partials(by_loop, lambda i: forward_only(derivative(by_loop if i else slope, 1)))
    return with_partials(in_one_loop(lambda t, df: tail(t, df)), lambda i: in_df if i else slope)


sf = _with_slope(_sf, lambda t, df: -jnp.exp(log_density(t, df)))
log_sf: Elementwise = _with_slope(
    _log_sf, lambda t, df: -jnp.exp(log_density(t, df) - log_sf(t, df))
)
isf = inverse(_isf, log_sf)
