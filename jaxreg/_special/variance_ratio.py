"""The F distribution on `2a` and `2b` degrees of freedom: density, tails and quantiles.

T, gamma and inverse gamma are all cases of it. The tails are the incomplete beta function, by the
continued fraction of DiDonato and Morris (1992). Working from `f` and not from the beta variable
keeps both that variable and its complement exact, whatever the degrees of freedom.

A point is `f * exp(excess)`. Beyond the range of floats the tails are pure powers, so `excess`
carries them on from there.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._arithmetic.double import rounded
from jaxreg._jax.elementwise import Elementwise, forward_only, inverse
from jaxreg._special.stirling import stirling_error

# By bits in a float: the terms of the fraction that T needs, and how far past the mean the smaller
# shape's own tail is used. Further saves terms, but the other tail is then a small difference.
_TERMS = {32: 12, 64: 28}
_REACH = {32: 0.7, 64: 2.0}
_BLOCK = 4


class Tail(NamedTuple):
    """One tail of a point, the lower or the upper as suits it, as `exp(log_height) / fraction`."""

    is_lower: Array
    log_height: Array  # the log density of log f
    slope: Array  # its derivative in log f
    fraction: Array

    def area(self, lower: Array | bool) -> Array:
        near = jnp.exp(self.log_height) / self.fraction
        return jnp.where(self.is_lower == lower, near, 1 - near)

    def log_area(self, lower: Array | bool) -> Array:
        near = self.log_height - jnp.log(self.fraction)
        return jnp.where(self.is_lower == lower, near, jnp.log1p(-jnp.exp(near)))


def finite(shape: Array) -> Array:
    """Infinite degrees of freedom as a number that cannot be told from them."""
    return jnp.minimum(shape, float(jnp.finfo(shape.dtype).max) ** 0.75)


def limit(dtype: jnp.dtype) -> float:
    """`f` is kept between this and its reciprocal."""
    return 2.0 ** (jnp.finfo(dtype).maxexp - 4)


@jax.jit
def log_peak(a: Array, b: Array) -> Array:
    """The log density of `log f` at its mode, `f = 1`."""
    errors = stirling_error(a + b) - stirling_error(a) - stirling_error(b)
    return errors - jnp.log((2 * math.pi) * (1 / a + 1 / b)) / 2


def log_height(f: Array, a: Array, b: Array) -> tuple[Array, Array, Array, Array]:
    """The log density of `log f` less its peak, its slope, the beta variable and its complement."""
    share_a, share_b = a / (a + b), b / (a + b)
    shrink = 1 / (share_a * f + share_b)
    gap = (1 - f) * shrink
    height = a * _log_near_one(f * shrink, -share_b * gap) + b * _log_near_one(
        shrink, share_a * gap
    )
    slope = jnp.where(a < b, a * share_b, b * share_a) * gap
    return height, slope, share_a * (f * shrink), share_b * shrink


def log_density(f: Array, a: Array, b: Array) -> Array:
    """Of `log f`."""
    inside, excess = _in_range(f)
    height, slope, _, _ = log_height(inside, a, b)
    return log_peak(a, b) + height + slope * excess


def tail(f: Array, excess: Array | float, a: Array, b: Array, peak: Array, unroll: bool) -> Tail:
    """`unroll` fixes the number of terms, which is enough if one shape is 1/2, as for T."""
    height, slope, x, y = log_height(f, a, b)
    is_lower = slope > _REACH[jnp.finfo(f.dtype).bits] * ((a - b) / (a + b + 3))

    def ordered(first: Array, second: Array) -> tuple[Array, Array]:
        return jnp.where(is_lower, first, second), jnp.where(is_lower, second, first)

    blocks = None if unroll else _blocks(jnp.minimum(a, b))
    fraction = _fraction(*ordered(a, b), *ordered(x, y), ordered(slope, -slope)[0], blocks)
    return Tail(is_lower, peak + height + slope * excess, slope, fraction)


def solve(p: Array, lower: Array | bool, a: Array, b: Array, unroll: bool) -> tuple[Array, Array]:
    """The point whose lower or upper tail is `p`, for `p` in (0, 1/2], by Halley's method.

    Log tails are concave in `log f`, so the steps cannot wander.
    """
    peak, target, bound = log_peak(a, b), jnp.log(p), limit(p.dtype)
    outward = jnp.where(lower, -1, 1).astype(p.dtype)

    def moved(f: Array, step: Array) -> tuple[Array, Array]:
        inside = jnp.clip(f * jnp.exp(step / 2) * jnp.exp(step / 2), 1 / bound, bound)
        at_edge = (inside == bound) | (inside == 1 / bound)
        return inside, jnp.where(at_edge, step + (jnp.log(f) - jnp.log(inside)), 0)

    def improve(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        f, excess, _, steps = state
        here = tail(f, excess, a, b, peak, unroll)
        log_area = here.log_area(lower)
        is_direct = here.is_lower == lower
        rate = -outward * jnp.where(is_direct, here.fraction, jnp.exp(here.log_height - log_area))
        miss = target - log_area
        step = miss / rate / jnp.clip(1 + miss * (here.slope / rate - 1) / 2, 0.5, 2)
        eps = float(jnp.finfo(p.dtype).eps)
        unsettled = (jnp.abs(miss) > eps**0.4) & (jnp.abs(step) > 4 * eps * (1 + jnp.abs(excess)))
        return *moved(f, step + excess), unsettled.any(), steps + 1

    # The start joins the normal limit to one tail's power law and the other's exponential.
    deviance = -2 * (target + math.log(2))
    square = jnp.maximum(deviance - jnp.log1p(deviance), 0)
    near, far = jnp.where(lower, a, b), jnp.where(lower, b, a)
    distance = jnp.log1p(jnp.sqrt(square * (1 / a + 1 / b)) + square / (2 * far))
    f, excess = moved(jnp.ones_like(distance), outward * (distance + square / (2 * near)))
    start = (f, excess, (f == f).any(), jnp.int32(0))
    return lax.while_loop(lambda state: state[2] & (state[3] < 64), improve, start)[:2]


@functools.cache
def area(lower: bool, log: bool) -> Elementwise:
    """A tail area, or its log, as a function of `(f, a, b)`."""

    def function(f: Array, a: Array, b: Array) -> Array:
        at_end = (f <= 0) | (f == jnp.inf)
        here = tail(*_in_range(jnp.where(at_end, 1, f)), a, b, log_peak(a, b), unroll=False)
        everything = (f > 0) == lower
        if log:
            return jnp.where(at_end, jnp.where(everything, 0, -jnp.inf), here.log_area(lower))
        return jnp.where(at_end, everything.astype(f.dtype), here.area(lower))

    return forward_only(function)


@functools.cache
def quantile(lower: bool) -> Elementwise:
    """The point with a given lower or upper tail, as a function of `(p, a, b)`."""

    def function(p: Array, a: Array, b: Array) -> Array:
        smaller, from_below = jnp.minimum(p, 1 - p), (p <= 0.5) == lower
        f, excess = solve(jnp.where(smaller == 0, 0.5, smaller), from_below, a, b, unroll=False)
        return jnp.where(smaller == 0, jnp.where(from_below, 0, jnp.inf), f * jnp.exp(excess))

    return inverse(function, area(lower, log=True))


def _in_range(f: Array) -> tuple[Array, Array]:
    inside = jnp.clip(f, 1 / limit(f.dtype), limit(f.dtype))
    return inside, jnp.where(f == inside, 0, jnp.log(f / inside))


def _log_near_one(ratio: Array, less_one: Array) -> Array:
    """`log(ratio)` from one logarithm, exact near 1 because `ratio - 1` is known too."""
    is_near = less_one > -0.5
    argument = jnp.where(is_near, rounded(1 + less_one), ratio)
    return jnp.log(argument) + jnp.where(is_near, (less_one - (argument - 1)) / argument, 0)


def _blocks(smaller_shape: Array) -> Array:
    """The fraction is slowest at the mean, where its length grows as a cube root."""
    size = jnp.max(jnp.nan_to_num(lax.stop_gradient(smaller_shape)), initial=0)
    terms = _TERMS[jnp.finfo(size.dtype).bits] * (0.7 + 0.4 * jnp.cbrt(jnp.minimum(size, 1e15)))
    return jnp.ceil(terms / _BLOCK).astype(jnp.int32)


def _fraction(a: Array, b: Array, x: Array, y: Array, slope: Array, blocks: Array | None) -> Array:
    """Evaluated from its far end. T's terms, all unrolled, fuse into one loop over the points."""
    terms = _TERMS[jnp.finfo(x.dtype).bits] if blocks is None else _BLOCK
    # What remains is held as a ratio, so no term waits for a division. This keeps it in range.
    scale = 1 / (1 + jnp.abs(slope) + jnp.sqrt(jnp.minimum(a, b)))

    @jax.jit
    def term(n: Array, top: Array, bottom: Array, later: Array) -> tuple[Array, Array, Array]:
        reciprocal = 1 / (a + (2 * n - 1))
        pull = n * ((b - n) * x) * reciprocal
        alpha = (a + (n - 1)) * reciprocal * (pull * scale) * ((a + b + (n - 1)) * x * scale)
        beta = (n + pull + (a + n) * later * (slope + 1 + n * (1 + y))) * scale
        return alpha * bottom, beta * bottom + top, reciprocal

    def block(done: Array | float, rest: Array) -> Array:
        state = rest, jnp.ones_like(rest), 1 / (a + (2 * (done + terms) + 1))
        for n in range(terms, 0, -1):
            state = term(done + n, *state)
        return state[0] / state[1]

    last = 0 if blocks is None else blocks - 1

    def next_block(i: Array, rest: Array) -> Array:
        return block(((last - i) * terms).astype(x.dtype), rest)

    rest = jnp.zeros_like(x)
    rest = block(0.0, rest) if blocks is None else lax.fori_loop(0, blocks, next_block, rest)
    return a / (a + 1) * (slope + 1) + rest / scale
