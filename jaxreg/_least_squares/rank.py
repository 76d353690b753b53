"""When a column, or the response, is a linear function of the columns before it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

from jaxreg._least_squares.factor import Factor, amplification, cancelled
from jaxreg._least_squares.sums import Sums

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

# A remainder counts as nothing within this many roundings of the values themselves, or within the
# noise of double-word sums, which is this many roundings of the centred values.
ROUNDINGS = 4
SUM_NOISE = 24


def noise(sums: Sums) -> Float[Array, " p+1"]:
    """For each column, the norm of a change too small to mean anything."""
    square = (ROUNDINGS * sums.uncentred_norms()) ** 2 + (SUM_NOISE * sums.norms()) ** 2
    return jnp.finfo(sums.unit.dtype).eps * jnp.sqrt(square)


def independent(sums: Sums, factor: Factor) -> Bool[Array, " p"]:
    floor = noise(sums)[:-1]
    return (amplification(factor, floor) < 1) & (floor > 0)


def leaves_residual(factor: Factor, noise: Float[Array, " p+1"]) -> Bool[Array, ""]:
    return factor.rss > cancelled(factor.slopes[None], noise)[0]
