"""Operations in forms that XLA fuses with whatever makes their terms.

On a CPU, a plain sum or maximum goes to a library kernel, which first needs every term in memory.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._arithmetic.double import Double, Words, exact_sum, on_grid, power_of_two_above, rounded
from jaxreg._arithmetic.low_rank import LowRank


def reduce_each(
    terms: Sequence[Array], operation: Callable[[Array, Array], Array], axis: int
) -> tuple[Array, ...]:
    """Reduce several arrays of one shape, from zero, in a single loop."""
    zeros = (np.zeros((), terms[0].dtype),) * len(terms)
    return lax.reduce(tuple(terms), zeros, _on_each(operation), (axis % terms[0].ndim,))


@functools.cache
def _on_each(operation: Callable[[Array, Array], Array]) -> Callable[..., tuple[Array, ...]]:
    def step(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        results = tuple(map(operation, a, b, strict=True))
        return results if len(a) > 1 else (rounded(results[0]),)

    return step


def total(terms: Words, axis: int = -1) -> Words:
    """The sum, of floats or of double words."""
    return terms.sum(axis) if isinstance(terms, Double) else _total(terms, axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _total(terms: Array, axis: int) -> Array:
    return reduce_each([terms], lax.add, axis)[0]


@_total.defjvp
def _total_rule(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _total(primals[0], axis), tangents[0].sum(axis)


def long_total(terms: Array, axis: int) -> Array:
    """As two sums, since XLA splits one long reduction into stages and stores its terms."""
    return lax.add(*reduce_each([jnp.maximum(terms, 0), jnp.minimum(terms, 0)], lax.add, axis))


def largest(sizes: Array, axis: int = -1) -> Array:
    """The maximum of numbers that are not negative: 0 if there are none, NaN if one is.

    It is for scales and decisions, and has no derivative.
    """
    return reduce_each([lax.stop_gradient(sizes)], lax.max, axis)[0]


def every(flags: Array) -> Array:
    """Whether all are true along the first axis."""
    return largest(jnp.where(flags, 0, np.float32(1)), 0) == 0  # booleans would not vectorise


def some(flags: Array) -> Array:
    """Whether any at all is true, in one kernel where XLA would make three."""
    return jnp.logical_or(*reduce_each([flags.ravel(), flags.ravel()[::-1]], lax.bitwise_or, 0))


def largest_magnitude(values: Array, axis: int) -> Array:
    """As two maxima, since XLA splits one long reduction into stages and stores its terms."""
    return lax.max(*reduce_each([values, -values], lax.max, axis))


def matmul(a: Array, b: Array | LowRank) -> Array:
    """A product at full precision. By default GPUs round float32 operands to 10 bits."""
    if isinstance(b, LowRank):
        return a * jnp.broadcast_to(b.diagonal, a.shape) + matmul(matmul(a, b.left), b.right)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def exact_gram(rows: Array) -> Double:
    """`rows' rows` in double words: the leading slices are so short that nothing is rounded."""
    fixed = lax.stop_gradient(rows)
    unit = power_of_two_above(largest(jnp.abs(fixed), 0))[None]
    bits = (jnp.finfo(rows.dtype).nmant + 1 - len(rows).bit_length()) // 2
    coarse, fine = (on_grid(fixed / unit, 2.0 ** (-i * bits)) * unit for i in (1, 2))
    middle, rest = fine - coarse, rows - fine
    cross, small = matmul(coarse.T, middle), matmul((fine + rest / 2).T, rest)
    leading = exact_sum(matmul(coarse.T, coarse), cross + cross.T)
    return leading + exact_sum(matmul(middle.T, middle), small + small.T)
