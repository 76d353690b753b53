"""How far rounding the data to their floating type may have moved a fit.

Under `jit` the data are rounded before jaxreg sees them, so in float32 the fit can be exact for the
numbers given and still wrong for the numbers meant. These bounds come from the moments.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._arithmetic.reductions import largest, total
from jaxreg._jax.records import zero_unless
from jaxreg._least_squares.factor import Factor, cancelled, variances
from jaxreg._least_squares.rows import Rows
from jaxreg._least_squares.sums import Sums

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

STANDARD_ERRORS = 0.05
BLUR = 0.02  # of a column's remainder after the others
EXACT_FIT_SPREAD = 1000
# Above this, rounding may land on a whole number, so it takes odds of 2^-COINCIDENCE to trust them.
WHOLE_NUMBERS = 2**17
COINCIDENCE = 10


def is_single(array: Array) -> bool:
    return array.dtype == jnp.float32


def tie_rate(rows: Rows) -> Float[Array, " p+1"]:
    """For each column, an estimate from above of the chance that two rows were rounded alike.

    Distinct values round independently, so their errors average out. Repeats of a value do not.
    A heavy row is like many repeats, and whole numbers are not rounded at all.
    """
    n, p = rows.X.shape
    if n <= 128 or not is_single(rows.X):
        return jnp.ones(p + 1, rows.X.dtype)
    size = min(64, 2 * math.isqrt(n))
    some = rows.pick(
        np.sort(np.random.default_rng(0).choice(n, size, replace=False)).astype(np.int32)
    )
    Z = jnp.concatenate([some.X.T, some.Y.T])
    counts = some.present(jnp.ones(size, Z.dtype))
    inexact = jnp.where((jnp.round(Z) != Z) | (jnp.abs(Z) > WHOLE_NUMBERS), counts[None, :], 0)
    # Each value meets those up to half way round the sample, and so every pair meets once.
    values = jnp.where(inexact > 0, Z, jnp.nan)
    twice = jnp.concatenate([values, values], axis=1)
    meets = [(values == twice[:, d : d + size]).astype(Z.dtype) for d in range(1, size // 2 + 1)]
    ties = total(lax.optimization_barrier(2 * sum(meets) - meets[-1]))
    seen, rounded = total(counts), total(inexact)
    distinct = rounded**2 / jnp.maximum(ties + rounded, 1)
    spare_bits = 23 - jnp.floor(jnp.log2(largest(jnp.abs(some.present(Z.T)), axis=0) + 1))
    is_whole = largest(jnp.abs(some.present((jnp.round(Z) - Z).T)), axis=0) == 0
    rounded, ties = zero_unless(
        ~(is_whole & (distinct * spare_bits >= COINCIDENCE)), (rounded, ties)
    )
    unseen = jnp.where((rounded > 0) | (seen < size / 4), 2, 0).astype(Z.dtype)
    rate = (ties + unseen) / jnp.maximum(seen * (seen - 1), 1)
    if rows.weighted:
        weights = rows.precisions()
        rate += jnp.where(
            rate > 0, weights.max() / jnp.maximum(weights.sum(), jnp.finfo(Z.dtype).tiny), 0
        )
    return jnp.minimum(rate, 1)


def roundings(sums: Sums, unit: Array) -> Float[Array, " p+1"]:
    """The norm of one rounding in every row of each column, in `unit`."""
    return jnp.finfo(unit.dtype).eps * sums.uncentred_norms() * (sums.unit / unit)


def sharp_columns(rounding: Array, factor: Factor) -> Bool[Array, " p"]:
    """Whether rounding is small beside what each column adds to the others."""
    return rounding[:-1] ** 2 * variances(factor, jnp.ones_like(factor.rss))[1] < BLUR**2


def response_is_sharp(
    rounding: Array, ties: Array, count: Array, factor: Factor, df: Array
) -> Array:
    """Whether rounding moves no coefficient by much of its standard error."""
    effect = rounding * jnp.sqrt(1 / jnp.maximum(count, 1) + ties)
    return cancelled(factor.slopes[None], effect)[0] <= STANDARD_ERRORS**2 * factor.rss / df


def each_column_is_sharp(sums: Sums, ties: Array, count: Array, least_share: Array) -> Array:
    """For a singular design, which has no factor. RSS is at least `least_share` of `S_yy`."""
    norms = sums.norms()
    blur = jnp.where(norms > 0, roundings(sums, sums.unit) / jnp.where(norms > 0, norms, 1), 0)
    effect = total(blur**2 * (1 + count * ties))
    return (blur < BLUR).all() & (effect <= STANDARD_ERRORS**2 * least_share)


def exact_fit_is_credible(sums: Sums, factor: Factor) -> Array:
    """Whether the response varies so much that rounding cannot have erased its residuals."""
    rounding = cancelled(factor.slopes[None], roundings(sums, sums.unit))[0]
    return sums.norms()[-1] ** 2 >= EXACT_FIT_SPREAD**2 * rounding


def is_clear_of_underflow(sums: Sums) -> Array:
    info = jnp.finfo(sums.unit.dtype)
    size = sums.uncentred_norms() * sums.unit
    return ((size == 0) | (size >= jnp.sqrt(sums.weight.high) * (info.tiny / info.eps))).all()
