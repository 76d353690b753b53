"""Operations in forms that XLA fuses with whatever makes their terms.

On a CPU, a plain sum or maximum goes to a library kernel, which first needs every term in memory.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreg._arithmetic.double import rounded


def reduce_each(
    terms: Sequence[Array], operation: Callable[[Array, Array], Array], axis: int
) -> tuple[Array, ...]:
    """Reduce several arrays of one shape, from zero, in a single loop."""
    zeros = (np.zeros((), terms[0].dtype),) * len(terms)
    return lax.reduce(tuple(terms), zeros, _on_each(operation), (axis % terms[0].ndim,))


@functools.cache
def _on_each(operation: Callable[[Array, Array], Array]) -> Callable[..., tuple[Array, ...]]:
    def step(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        results = tuple(map(operation, a, b))
        return results if len(a) > 1 else (rounded(results[0]),)

    return step


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def total(terms: Array, axis: int = -1) -> Array:
    return reduce_each([terms], lax.add, axis)[0]


@total.defjvp
def _total_rule(axis: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return total(primals[0], axis), tangents[0].sum(axis)


def largest(sizes: Array, axis: int = -1) -> Array:
    """The maximum of numbers that are not negative: 0 if there are none, NaN if one is.

    It is for scales and decisions, and has no derivative.
    """
    return reduce_each([lax.stop_gradient(sizes)], lax.max, axis)[0]


def largest_magnitude(values: Array, axis: int) -> Array:
    """As two maxima, since XLA splits one long reduction into stages and stores its terms."""
    return lax.max(*reduce_each([values, -values], lax.max, axis))


def joined(first: Array, second: Array) -> Array:
    """Along the last axis. A select fuses, where a concatenation copies each short row apart."""
    a, b = first.shape[-1], second.shape[-1]
    others = [(0, 0)] * (first.ndim - 1)
    padded = jnp.pad(first, [*others, (0, b)]), jnp.pad(second, [*others, (a, 0)])
    return lax.select(lax.broadcasted_iota(jnp.int32, padded[0].shape, first.ndim - 1) < a, *padded)


def matmul(a: Array, b: Array) -> Array:
    """A product at full precision. By default GPUs round float32 operands to 10 bits."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def apply(matrix: Array, vectors: Array) -> Array:
    """`matrix` (r, p) times each of `vectors` (m, p), as an (m, r) array."""
    if len(vectors) > 1 and len(matrix) > 1:
        return matmul(vectors, matrix.T)
    return total(matrix[None] * vectors[:, None])
