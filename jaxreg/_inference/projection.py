"""Rows seen from a fit: their fitted values, and where they lie in its orthonormal basis."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.low_rank import LowRank
from jaxreg._arithmetic.reductions import largest, matmul, total
from jaxreg._jax.chunks import in_chunks_on_a_cpu
from jaxreg._jax.derivatives import with_derivative_of
from jaxreg._jax.devices import Spread
from jaxreg._jax.records import zero_unless
from jaxreg._least_squares import tuning
from jaxreg._least_squares.factor import Factor


class Position(NamedTuple):
    """Of each row. The first two are zero where it is not `complete`."""

    offset: Float[Array, " r"]  # the fitted value, less that at the centre
    distance: Float[Array, " r"]  # squared, from the centre, in the basis
    complete: Bool[Array, " r"]


def map_rows[T](function: Callable[..., T], shared: Any, X: Array, *beside: Any) -> T:
    """`function(shared, X, *beside)`, which treats each row by itself."""
    size = max(tuning.CPU.chunk // (2 * X.shape[1] + 1), 32)
    return in_chunks_on_a_cpu(function, size, shared, X, *beside)


def centred(centre: Double, X: Float[Array, "... r p"]) -> Float[Array, "... r p"]:
    """Centring first keeps results accurate far from the origin.

    What is not finite is taken as zero, or it would spoil every gradient.
    """
    return jnp.where(jnp.isfinite(X), X, 0) - centre.high[..., None, :] - centre.low[..., None, :]


def coordinates(factor: Factor, X: Float[Array, "r p"]) -> Float[Array, "r p"]:
    return matmul(centred(factor.centre, X), factor.inverse.T)


def locate(factor: Factor, X: Float[Array, "r p"]) -> Position:
    r, p = X.shape
    if isinstance(factor.inverse, LowRank):
        return map_rows(_wide_position, factor, X)
    is_repaid = p <= (tuning.WRITTEN_OUT_IF_MANY if r >= tuning.MANY_ROWS else tuning.WRITTEN_OUT)
    given = factor.centre, jnp.concatenate([factor.slopes[None], factor.inverse])
    if p and is_repaid and not Spread(X).explicit:
        offset, distance, complete = with_derivative_of(matmul_position, fused_position)(given, X)
    else:
        offset, distance, complete = map_rows(matmul_position, given, X)
    return Position(*zero_unless(complete, (offset, distance)), complete)


def _wide_position(factor: Factor, X: Array) -> Position:
    offset, complete = matmul(centred(factor.centre, X), factor.slopes), jnp.isfinite(X).all(1)
    complete &= jnp.isfinite(offset)
    return Position(*zero_unless(complete, (offset, total(coordinates(factor, X) ** 2))), complete)


def matmul_position(given: tuple[Double, Float[Array, "1+p p"]], X: Array) -> Position:
    """`given` the centre, and the slopes above the lower triangular inverse factor."""
    both = matmul(centred(given[0], X), given[1].T)
    has_gap = largest(jnp.where(jnp.isfinite(X), 0, jnp.ones_like(X))) > 0
    return Position(both[:, 0], total(both[:, 1:] ** 2), ~has_gap & jnp.isfinite(both[:, 0]))


def fused_position(given: tuple[Double, Float[Array, "1+p p"]], X: Array) -> Position:
    """Straight from the rows, with no temporary. A value that is not finite shows in the result."""
    centre, (slopes, *inverse) = given[0], jnp.unstack(given[1])
    words = jnp.unstack(X, axis=1), jnp.unstack(centre.high), jnp.unstack(centre.low)
    columns = [x - high - low for x, high, low in zip(*words, strict=True)]

    def times(vector: Array) -> Array:
        return functools.reduce(lax.add, map(lax.mul, columns, jnp.unstack(vector), strict=False))

    offset, squares = times(slopes), [times(row[: i + 1]) ** 2 for i, row in enumerate(inverse)]
    # Or XLA works both out again for each use.
    offset, distance = lax.optimization_barrier((offset, functools.reduce(lax.add, squares)))
    return Position(offset, distance, jnp.isfinite(offset))
