"""How often two rows of a column were rounded alike.

Distinct values round independently, so their errors average out. Repeats of a value do not. A heavy
row is like many repeats, and whole numbers are not rounded at all.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxreg._arithmetic.reductions import largest_magnitude, reduce_each
from jaxreg._jax.records import zero_unless
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.rows import Window

FEW_ROWS = 128
COINCIDENCE = 10  # it takes odds of 2⁻¹⁰ against rounding to trust large whole numbers


def tie_rates(window: Window, always: bool) -> tuple[Float[Array, " p"], Float[Array, " 1"]]:
    """For each column, an estimate from above of that chance, from a fixed sample of the rows.

    With few rows that would cost more than the fit, so unless asked `always` it is taken as 1.
    """
    d, n, p, m = window.shape
    dtype = window.all_X.dtype
    if n <= (16 if always else FEW_ROWS):
        return window.inward((jnp.ones((p, 1, d), dtype), jnp.ones((1, m, d), dtype)))
    size = min(64, 2 * math.isqrt(n))
    skipped: Any = np.sort(np.random.default_rng(0).choice(n - size, size, replace=False))[None]
    weights, enough = window.weights(), jnp.full((1, d), size / 4, dtype)
    if weights is not None:  # spread over the rows before any padding
        position = lax.broadcasted_iota(jnp.int32, weights.shape, 1)
        used = largest_magnitude(jnp.where(weights.astype(bool), position, 0), 1) + 1
        skipped = np.float32(skipped / (n - size)) * jnp.maximum(used - size, 0).astype(np.float32)
        enough = jnp.where(size < used.T, enough, 0)  # or else no row goes unseen
    X, Y, some = window.at(skipped.astype(np.int32) + np.arange(size, dtype=np.int32)[None])
    Z = jnp.concatenate([X, Y], axis=2).transpose(1, 2, 0)
    counts = jnp.ones((size, 1, d), bool) if some is None else some.astype(bool).transpose(1, 2, 0)
    Z = lax.optimization_barrier(jnp.where(counts, Z, 0))

    inexact = accuracy.inexact(Z)
    # Each value meets those up to half way round the sample, and so every pair meets once.
    values = jnp.where(inexact, Z, jnp.nan)
    twice = jnp.concatenate([values, values])
    meets = [(values == twice[i : i + size]).astype(dtype) for i in range(1, size // 2 + 1)]
    tied = lax.optimization_barrier(2 * sum(meets) - meets[-1])
    terms = [jnp.broadcast_to(term, Z.shape).astype(dtype) for term in (tied, counts, inexact)]
    ties, seen, rounded = reduce_each(terms, lax.add, 0)
    top, fraction = reduce_each([jnp.abs(Z), jnp.abs(jnp.round(Z) - Z)], lax.max, 0)
    distinct = rounded**2 / jnp.maximum(ties + rounded, 1)
    spare_bits = 23 - jnp.floor(jnp.log2(top + 1))
    is_whole = fraction == 0
    rounded, ties = zero_unless(
        ~(is_whole & (distinct * spare_bits >= COINCIDENCE)), (rounded, ties)
    )
    unseen = jnp.where((rounded > 0) | (seen < enough), 2, 0).astype(dtype)
    rate = (ties + unseen) / jnp.maximum(seen * (seen - 1), 1)
    if weights is not None and window.is_weighted:
        heaviest = weights.max(1) / jnp.maximum(weights.sum(1), jnp.finfo(dtype).tiny)
        rate += jnp.where(rate > 0, heaviest.T, 0)
    rate = jnp.minimum(rate, 1)
    return window.inward((rate[:p, None], rate[None, p:]))
