"""The posterior mass of every subset of the predictors, summed in constant memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxreg._inference import subset_tree

# Columns decided both ways at once. The others are looped over, so memory does not grow with them.
BRANCHED = 14


class Listed(NamedTuple):
    """Some models. Bit `j` of a code says if free column `j` is in, and -1 marks an empty place."""

    codes: Int[Array, " models"]
    log_weights: Float[Array, " models"]


def weigh_models(
    root: subset_tree.Nodes, df: Array, g: Array, model_prior: Any, kept: int, best: int
) -> tuple[Array, Array, Array, Array]:
    """Free columns' inclusion, mean least-squares slopes, and the best models' codes and mass."""
    free = len(root.noise) - 1 - kept
    branched, best = min(free, BRANCHED), min(best, 2**free)
    looped, total_square = free - branched, root.scatter.value[-1, -1, 0]
    root, of_kept = subset_tree.follow(root, jnp.ones(kept, bool))
    # Evidence is measured from the closest fit, so that large `df` does not magnify rounding.
    least = subset_tree.follow(root, jnp.ones(free, bool), skip_singular=True)[0].scatter[0, 0]
    scale = total_square / g + jnp.maximum(least.value, 0)
    sizes = jnp.arange(free + 1, dtype=g.dtype)
    by_size = model_prior._log_weight(sizes, free) - sizes / 2 * jnp.log1p(g)

    @jax.checkpoint
    def of_prefix(prefix: Array) -> tuple[tuple[Array, ...], Listed]:
        chosen = bits(prefix, looped)
        node, followed = subset_tree.follow(root, chosen)
        leaves, ratios = subset_tree.branch(node)
        codes = prefix + (lax.iota(jnp.int32, 2**branched) << looped)
        excess = jnp.maximum((leaves.scatter[0, 0] - least).value, -least.value) / scale
        log_weights = by_size[lax.population_count(codes)] - df / 2 * jnp.log1p(excess)
        log_weights = jnp.where(leaves.regular, log_weights, -jnp.inf)
        peak = _peak(log_weights)
        weights = jnp.exp(log_weights - peak)
        slopes, included = subset_tree.weighted_sums(weights, ratios, followed)
        included = jnp.append(jnp.where(chosen, weights.sum(), 0), included)
        return (peak, weights.sum(), included, slopes), Listed(codes, log_weights)

    def of_round(listed: Listed, prefixes: Array) -> tuple[Listed, tuple[Array, ...]]:
        sums, found = lax.map(of_prefix, prefixes)
        return _most_probable(jax.tree.map(jnp.append, listed, found), best), sums

    # Each round sorts the list again, so it weighs many more models than the list holds.
    in_round = min(32 * best, 2**22 + 2 * best).bit_length() - 1
    prefixes = lax.iota(jnp.int32, 2**looped).reshape(
        2 ** max(free - max(in_round, branched), 0), -1
    )
    blank = Listed(jnp.full(best, -1, jnp.int32), jnp.full(best, -jnp.inf, g.dtype))
    listed, sums = lax.scan(of_round, blank, prefixes)
    peaks, masses, included, slopes = (lax.collapse(part, 0, 2) for part in sums)
    share = jnp.exp(peaks - peaks.max())
    whole = (share * masses).sum()
    log_weights, order = lax.top_k(listed.log_weights, best)
    inclusion, slopes = ((share[:, None] * a).sum(0) / whole for a in (included, slopes))
    return (
        jnp.minimum(inclusion, 1),
        subset_tree.all_slopes(jnp.pad(slopes, (0, 1), constant_values=-1), of_kept),
        listed.codes[order],
        jnp.exp(log_weights - peaks.max()) / whole,
    )


def _peak(log_weights: Array) -> Array:
    return lax.stop_gradient(jnp.maximum(log_weights.max(), jnp.finfo(log_weights.dtype).min))


def _most_probable(models: Listed, count: int) -> Listed:
    """They are ranked in float32, for which XLA need not sort them all."""
    gaps = (models.log_weights - _peak(models.log_weights)).astype(jnp.float32)
    ranks = jnp.where(models.codes < 0, -jnp.inf, jnp.fmax(gaps, jnp.finfo(jnp.float32).min))
    top = lax.top_k(lax.stop_gradient(ranks), count)[1]
    return Listed(models.codes[top], models.log_weights[top])


def bits(codes: Array, count: int) -> Bool[Array, "... count"]:
    places = lax.broadcasted_iota(jnp.int32, (*codes.shape, count), codes.ndim)
    return (codes[..., None] >> places) & 1 == 1
