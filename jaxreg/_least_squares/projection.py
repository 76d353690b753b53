"""Rows seen from a fit: their fitted values, and where they lie in its orthonormal basis."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import largest, matmul, total
from jaxreg._jax.chunks import map_rows, with_derivative_of
from jaxreg._jax.devices import Spread
from jaxreg._jax.records import zero_unless
from jaxreg._least_squares.products import is_fused

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

# Written-out sums repay the time that they take to compile if they are short, or often used.
FEW_PREDICTORS = 6
MANY_ROWS = 20_000


class Plane(NamedTuple):
    """A fit about the `centre` of its design, which the lower triangular `root` whitens."""

    centre: Double
    slopes: Float[Array, " p"]
    root: Float[Array, "p p"]

    def directions(self) -> Float[Array, "1+p p"]:
        return jnp.concatenate([self.slopes[None], self.root])


class Position(NamedTuple):
    """Of each row. The first two are zero where it is not `complete`."""

    rise: Float[Array, " r"]  # the fitted value, less that at the centre
    distance: Float[Array, " r"]  # squared, from the centre, in the basis
    complete: Bool[Array, " r"]


def centred(centre: Double, X: Float[Array, "r p"]) -> Float[Array, "r p"]:
    """Centring first keeps results accurate far from the origin.

    What is not finite is taken as zero, or it would spoil every gradient.
    """
    return jnp.where(jnp.isfinite(X), X, 0) - centre.high[None, :] - centre.low[None, :]


def coordinates(plane: Plane, X: Float[Array, "r p"]) -> Float[Array, "r p"]:
    return matmul(centred(plane.centre, X), plane.root.T)


def locate(plane: Plane, X: Float[Array, "r p"]) -> Position:
    r, p = X.shape
    is_repaid = p <= FEW_PREDICTORS or (r >= MANY_ROWS and is_fused(p, 1, is_large=True))
    if p and is_repaid and not Spread(X).explicit:
        rise, distance, complete = with_derivative_of(matmul_position, fused_position)(plane, X)
    else:
        rise, distance, complete = map_rows(matmul_position, plane, X)
    return Position(*zero_unless(complete, (rise, distance)), complete)


def matmul_position(plane: Plane, X: Array) -> Position:
    both = matmul(centred(plane.centre, X), plane.directions().T)
    has_gap = largest(jnp.where(jnp.isfinite(X), 0, jnp.ones_like(X))) > 0
    return Position(both[:, 0], total(both[:, 1:] ** 2), ~has_gap & jnp.isfinite(both[:, 0]))


def fused_position(plane: Plane, X: Array) -> Position:
    """Straight from the rows, with no temporary. A value that is not finite shows in the result."""
    words = jnp.unstack(X, axis=1), jnp.unstack(plane.centre.high), jnp.unstack(plane.centre.low)
    columns = [x - high - low for x, high, low in zip(*words, strict=True)]

    def times(vector: Array) -> Array:
        return functools.reduce(lax.add, map(lax.mul, columns, jnp.unstack(vector)))

    slopes, *root = jnp.unstack(plane.directions())
    rise, squares = times(slopes), [times(row[: i + 1]) ** 2 for i, row in enumerate(root)]
    # Or XLA works both out again for each use.
    rise, distance = lax.optimization_barrier((rise, functools.reduce(lax.add, squares)))
    return Position(rise, distance, jnp.isfinite(rise))
