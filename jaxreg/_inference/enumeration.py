"""The posterior mass of every subset of the predictors, summed in constant memory."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxreg._inference import subset_tree

# Columns decided both ways at once. The others are looped over, so memory does not grow with them.
BRANCHED = 14


def weigh_models(
    root: subset_tree.Nodes, df: Array, g: Array, model_prior: Any, kept: int, best: int
) -> tuple[Array, Array, Array, Array]:
    """Free columns' inclusion, mean least-squares slopes, and the best models' codes and mass."""
    p = len(root.noise) - 1
    free = p - kept
    branched = min(free, BRANCHED)
    looped = free - branched
    # Evidence is measured from the closest fit, so that large `df` does not magnify rounding.
    least = subset_tree.follow(root, jnp.ones(p, bool), skip_singular=True)[0].scatter[0, 0]
    scale = root.scatter.value[p, p, 0] / g + jnp.maximum(least.value, 0)
    sizes = jnp.arange(free + 1, dtype=g.dtype)
    by_size = model_prior._log_weight(sizes, free) - sizes / 2 * jnp.log1p(g)
    inner = lax.iota(jnp.int32, 2**branched)

    @jax.checkpoint
    def of_prefix(prefix: Array) -> tuple[Array, ...]:
        chosen = bits(prefix, looped)
        node, followed = subset_tree.follow(root, jnp.pad(chosen, (kept, 0), constant_values=True))
        leaves, ratios = subset_tree.branch(node)
        codes = prefix + (inner << looped)
        excess = jnp.maximum((leaves.scatter[0, 0] - least).value, -least.value) / scale
        log_weights = by_size[lax.population_count(codes)] - df / 2 * jnp.log1p(excess)
        log_weights = jnp.where(leaves.regular, log_weights, -jnp.inf)
        peak = lax.stop_gradient(jnp.maximum(log_weights.max(), jnp.finfo(g.dtype).min))
        weights = jnp.exp(log_weights - peak)
        slopes, included = subset_tree.weighted_sums(weights, ratios, followed)
        included = jnp.append(jnp.where(chosen, weights.sum(), 0), included)
        top = lax.top_k((log_weights - peak).astype(jnp.float32), min(best, len(inner)))[1]
        return peak, weights.sum(), included, slopes, codes[top], log_weights[top]

    peaks, masses, included, slopes, codes, log_weights = lax.map(
        of_prefix, lax.iota(jnp.int32, 2**looped)
    )
    share = jnp.exp(peaks - peaks.max())
    whole = (share * masses).sum()
    log_weights, top = lax.top_k(log_weights.ravel(), min(best, 2**free))
    inclusion, slopes = ((share[:, None] * a).sum(0) / whole for a in (included, slopes))
    return (
        jnp.minimum(inclusion, 1),
        slopes,
        codes.ravel()[top],
        jnp.exp(log_weights - peaks.max()) / whole,
    )


def bits(codes: Array, count: int) -> Bool[Array, "... count"]:
    places = lax.broadcasted_iota(jnp.int32, (*codes.shape, count), codes.ndim)
    return (codes[..., None] >> places) & 1 == 1
