"""Whether sums in working precision were good enough for the precision contract."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from jaxreg._arithmetic.reductions import joined, largest
from jaxreg._least_squares.factor import Factor, amplification, variances
from jaxreg._least_squares.rows import block_length
from jaxreg._least_squares.sums import Sums

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

# Errors allowed: relative in s and se, and in a coefficient relative to itself or to its se.
TOLERANCES = {np.dtype("float64"): (1e-12, 1e-12, 1e-12), np.dtype("float32"): (1e-3, 0.0, 1e-2)}


def sum_error(n: int, dtype: np.dtype) -> float:
    """The relative error of a sum. Repeated values round alike, so it is linear in length."""
    return float(jnp.finfo(dtype).eps) * (2 + block_length(n) / 20)


def error_norms(sums: Sums, shifted_norms: Array, intercept: bool) -> Array:
    return shifted_norms if intercept else jnp.sqrt(shifted_norms**2 + sums.root_mean() ** 2)


def design_loss(sums: Sums, factor: Factor, norms: Float[Array, " p+m"]) -> Array:
    """By how much the design magnifies errors in the sums; infinite near overflow or underflow."""
    p = len(factor.root)
    sizes = joined(norms, jnp.sqrt(sums.weight.high)[None])
    in_range = largest(jnp.maximum(sizes, 1 / sizes)) < float(jnp.finfo(norms.dtype).tiny) ** -0.25
    return jnp.where(in_range, jnp.maximum(largest(amplification(factor, norms[:p])), 1), jnp.inf)


def design_holds(loss: Array, n: int) -> Bool[Array, ""]:
    return loss * sum_error(n, loss.dtype) < TOLERANCES[loss.dtype][0]


def responses_hold(
    sums: Sums, factor: Factor, size: Float[Array, " m"], loss: Array, n: int
) -> Bool[Array, ""]:
    """Whether the coefficients and `rss` are accurate, if terms of squared `size` cancelled."""
    of_spread, of_itself, of_se = TOLERANCES[loss.dtype]
    error = sum_error(n, loss.dtype)
    # The rest is squared, and in units of each coefficient's own √V.
    moved = error**2 / 4 * size * loss
    intercept_variance, slope_variances = variances(factor, sums.weight.high)
    weakest = jnp.maximum(
        largest(slope_variances[None, :] / factor.slopes**2),
        jnp.where(factor.intercept == 0, 0, intercept_variance / factor.intercept**2),
    )
    within = (moved <= of_se**2 * factor.rss / n) | (moved * weakest < of_itself**2)
    return jnp.all((error * size < of_spread * factor.rss) & within)
