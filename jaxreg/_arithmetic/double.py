"""Double-word arithmetic: a number as the unevaluated sum of two floats, for twice the digits.

Compilers may fuse a product into the sum that follows it. That would break the textbook exact
product, so here a product reaches an exact sum only if it is itself exact.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreg._jax.records import record


@record
class Double:
    """The number `high + low`, where `high` is that number rounded."""

    high: Array
    low: Array

    @staticmethod
    def of(value: Array | Double) -> Double:
        return value if isinstance(value, Double) else Double(value, jnp.zeros_like(value))

    @property
    def value(self) -> Array:
        """One word. Unlike `high`, it carries the whole derivative."""
        return self.high + self.low

    def map(self, function: Callable[[Array], Array]) -> Double:
        """Apply something exact to both words: indexing, a mask, a power of two."""
        return Double(function(self.high), function(self.low))

    def __getitem__(self, index: Any) -> Double:
        return self.map(lambda word: word[index])

    def __neg__(self) -> Double:
        return self.map(lax.neg)

    @jax.jit  # which reads the annotations at once, before the class exists
    def __add__(self, other: "Array | Double") -> "Double":
        other = Double.of(other)
        total = exact_sum(self.high, other.high)
        return exact_sum(total.high, total.low + (self.low + other.low))

    def __sub__(self, other: Array | Double) -> Double:
        return self + -other

    @jax.jit
    def __mul__(self, other: "Array | Double") -> "Double":
        other = Double.of(other)
        product = exact_product(halves(self.high), halves(other.high))
        rest = self.high * other.low + self.low * other.high
        return _ordered_sum(product.high, product.low + rest)

    @jax.jit
    def __truediv__(self, other: "Double") -> "Double":
        reciprocal = 1 / other.high  # XLA would give each division a kernel of its own
        guess = rounded(self.high * reciprocal)
        rest, info = (self - other * guess).value * reciprocal, jnp.finfo(guess.dtype)
        # Dropping a bit keeps the product out of a fused multiply-add. One word's kernel might have
        # that and the other's not, and the two would then break a tie differently.
        return _ordered_sum(guess, lax.reduce_precision(rest, info.nexp, info.nmant - 1))

    def sum(self, axis: int) -> Double:
        return _sum(self, axis % self.high.ndim)


Words = TypeVar("Words", Array, Double)


def high(number: Array | Double) -> Array:
    """For code that works in one word or in two."""
    return number.high if isinstance(number, Double) else number


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum(terms: Double, axis: int) -> Double:
    zero = jnp.zeros((), terms.high.dtype)

    def add(a: Double, b: Double) -> Double:
        """The words are tidied only at the end, so that no step waits long for the last."""
        total = inspect.unwrap(exact_sum)(a.high, b.high)
        return Double(total.high, a.low + (b.low + total.low))

    found = lax.reduce(terms, Double(zero, zero), add, (axis,))
    return exact_sum(found.high, found.low)


@_sum.defjvp
def _sum_rule(axis: int, primals: tuple[Double], tangents: tuple[Double]) -> tuple[Double, Double]:
    return _sum(primals[0], axis), Double.of(tangents[0].value.sum(axis))


@jax.jit
def exact_sum(a: Array, b: Array) -> Double:
    """Knuth's sum and its rounding error."""
    total = rounded(a + b)
    b_part = total - a
    return Double(total, (a - (total - b_part)) + (b - b_part))


def exact_product(first: tuple[Array, Array], second: tuple[Array, Array]) -> Double:
    """Dekker's, of two numbers given as their `halves`. The words are not tidied."""
    (a, a_rest), (b, b_rest) = first, second
    leading = _ordered_sum(a * b, a * b_rest + a_rest * b)
    return Double(leading.high, leading.low + a_rest * b_rest)


def power_of_two_above(size: Array) -> Array:
    """A power of two in (size, 2 size], held where it and its reciprocal are normal numbers."""
    info = jnp.finfo(size.dtype)
    integer = jnp.dtype(f"int{info.bits}")
    bits = lax.bitcast_convert_type(lax.stop_gradient(jnp.abs(size)), integer)
    exponent = jnp.clip((bits >> info.nmant) + 1, 1, 2**info.nexp - 3)
    return lax.bitcast_convert_type(exponent << info.nmant, size.dtype)


def on_grid(value: Array, spacing: Array | float) -> Array:
    """The nearest multiple of `spacing`, a power of two. Subtracting it from `value` is exact."""
    return lax.round(value * (1 / spacing), lax.RoundingMethod.TO_NEAREST_EVEN) * spacing


def _ordered_sum(large: Array, small: Array) -> Double:
    total = rounded(large + small)
    return Double(total, small - (total - large))


def halves(value: Array) -> tuple[Array, Array]:
    info = jnp.finfo(value.dtype)
    leading = lax.reduce_precision(value, info.nexp, (info.nmant - 1) // 2)
    return leading, value - leading


def rounded(value: Array) -> Array:
    """The identity, but opaque to XLA, which would rewrite (x + c) - c as x for a constant c."""
    info = jnp.finfo(value.dtype)
    return lax.reduce_precision(value, info.nexp, info.nmant)
