"""Exponential, normal and T draws, straight from the bits of `jax.random`.

Each starts from a pair of words as wide as the floating type. The second word gives an angle, and
its spare bits extend the first. So tails are resolved to 2⁻⁴⁰ in float32 and 2⁻⁷⁵ in float64,
where a uniform float would end them at 2⁻²⁴ and 2⁻⁵³.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._special.stirling import horner

# By bits in a float: the terms of the sine's series that reach rounding at π/2.
_SINE_TERMS = {32: 7, 64: 11}


def random_words(key: Array, count: int, dtype: np.dtype) -> Array:
    """In one line, since each further axis makes XLA's generator far slower to compile."""
    words = jax.random.bits(key, (count,), f"uint{jnp.finfo(dtype).bits}")
    return lax.optimization_barrier(words)


def exponential(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """With mean 1."""
    return exponential_of(*_pairs(key, shape, dtype)).reshape(shape)


def normal(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """With mean 0 and variance 1."""
    count = math.prod(shape)
    return normal_of(random_words(key, count + count % 2, dtype))[:count].reshape(shape)


def student(key: Array, df: Array, shape: tuple[int, ...]) -> Array:
    """One coordinate of a spherical T in the plane, whose radius has a closed form (Bailey 1994).

    That is `√(df (exp(2 E / df) - 1))`, for an exponential `E`. `df` has as many axes as `shape`.
    """
    first, second = (words.reshape(shape) for words in _pairs(key, shape, df.dtype))
    df = jnp.minimum(df, float(jnp.finfo(df.dtype).eps) ** -2)  # beyond, rounding hides the rest
    growth = jnp.expm1(exponential_of(first, second) / df)
    # As two roots, since the square of a draw can overflow where the draw does not.
    return jnp.sqrt(df * growth) * _sin_pi(_angle(second)) * jnp.sqrt(growth + 2)


def normal_of(words: Array) -> Array:
    """A normal from each of an even number of words, by the method of Box and Muller."""
    first, second = words.reshape(2, -1)
    radius = lax.optimization_barrier(jnp.sqrt(2 * exponential_of(first, second)))
    angle, signed = _angle(second), jnp.where((second & 1) == 0, radius, -radius)
    return jnp.concatenate([radius * _sin_pi(angle), signed * _sin_pi(0.5 - jnp.abs(angle))])


def exponential_of(words: Array, extension: Array | None = None) -> Array:
    """`-log` of a uniform that is neither 0 nor 1. Its last digits are the spare bits, if any."""
    kind = _floating(words)
    fraction: Array | float = 0.5
    if extension is not None:
        spare = 2 ** (kind.bits - kind.nmant - 2)  # the values left by the angle and the sign
        fraction = (((extension >> 1) & (spare - 1)).astype(kind.dtype) + 0.5) / spare
    uniform = (words.astype(kind.dtype) + fraction) * 2.0**-kind.bits
    return -jnp.log(jnp.minimum(uniform, 1 - float(kind.epsneg)))


def _pairs(key: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    return random_words(key, 2 * math.prod(shape), dtype).reshape(2, math.prod(shape))


def _floating(words: Array) -> jnp.finfo:
    return jnp.finfo(f"float{8 * words.dtype.itemsize}")


def _angle(words: Array) -> Array:
    """Uniform between -1/2 and 1/2, from the leading bits. It is symmetric, and never 0."""
    kind = _floating(words)
    steps = lax.bitcast_convert_type(words, f"int{kind.bits}") >> (kind.bits - kind.nmant - 1)
    return (steps.astype(kind.dtype) + 0.5) * 2.0 ** -(kind.nmant + 1)


def _sin_pi(x: Array) -> Array:
    """`sin(πx)` for `|x| ≤ 1/2`. With `jnp.sin`, which takes any angle, a draw costs double."""
    orders = range(2 * _SINE_TERMS[jnp.finfo(x.dtype).bits] - 1, 0, -2)
    series = tuple((-1) ** (n // 2) * math.pi**n / math.factorial(n) for n in orders)
    return x * horner(series, x * x)
