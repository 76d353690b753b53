"""What the fit would be without each row, from the fit itself."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg._arithmetic.reductions import matmul, total
from jaxreg._arithmetic.triangular import norm, root_or_zero
from jaxreg._inference.projection import centred, coordinates, locate, map_rows
from jaxreg._jax.elementwise import anywhere
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.factor import Factor
from jaxreg._least_squares.rows import take
from jaxreg._model.batch import nan_unless
from jaxreg._model.penalty import MOST_DF
from jaxreg._model.posterior import Posterior, df_of, factor_of, sums_of, unit_factor
from jaxreg._model.priors import Reference
from jaxreg._model.wide import WideFactor

# How many of the rows that dominate the fit get sums over the other rows.
DOMINANT_ROWS = 4


class Deletion(NamedTuple):
    """Each row beside the fit. Where it is not `removable`, the last four are stand-ins."""

    fitted: Float[Array, " n"]
    residual: Float[Array, " n"]
    leverage: Float[Array, " n"]
    removable: Bool[Array, " n"]
    root_weight: Float[Array, " n"]
    slack: Float[Array, " n"]  # 1 - leverage
    standardized: Float[Array, " n"]
    s_ratio: Float[Array, " n"]  # s without the row, over s; 0 if nothing would be left of it


def delete(
    post: Posterior, factor: Factor, X: Array, y: Array, weights: Array
) -> tuple[Deletion, Bool[Array, ""]]:
    """Also whether these rows' residuals can be the fit's. `factor` is shifted as they are."""
    df, counts, level = jnp.minimum(df_of(post), MOST_DF), weights > 0, factor_of(post).level
    offset, distance, has_x = locate(factor, X)
    variance = factor.level_variance + distance
    has_y = jnp.isfinite(y)
    residual = jnp.where(has_y, y, 0) - factor.level.high - factor.level.low - offset
    root_weight, s = jnp.sqrt(jnp.where(counts, weights, 1)), jnp.where(post.ok, post.s, 1)
    leverage = jnp.where(counts, weights, 0) * variance
    # Scaled so that the squares add up to 1.
    e = jnp.where(counts, residual, 0) * (root_weight / (s * jnp.sqrt(df)))
    if isinstance(factor, WideFactor):  # it nearly interpolates, so these would cancel
        slack, e, adds_up = _kept_by_fit(factor, y, jnp.where(counts, root_weight, 0))
        e, error = e / (s * jnp.sqrt(df)), jnp.full_like(s, jnp.finfo(s.dtype).eps)
        slack = jnp.where(slack > (100 * error) ** 2, slack, 0)
        least_left = 100 * error
    else:
        error = lax.stop_gradient(accuracy.leverage_error(factor, sums_of(post), post.intercept))
        slack, adds_up = jnp.where(1 - leverage > 100 * error, 1 - leverage, 0), jnp.array(True)
        least_left = 100 * error / lax.stop_gradient(slack)
    left = 1 - e**2 / jnp.where(slack > 0, slack, jnp.inf)
    left = jnp.where(left > least_left, left, 0)
    if isinstance(post.prior, Reference):
        noise = error**2 * (1 + total((factor.effects / s) ** 2) / df)
        of_level = (error * factor.level.high / s) ** 2 * weights.sum() / df
        adds_up = ~post.ok | accuracy.residuals_add_up((e**2).sum(), noise + of_level)
        dominance = jnp.maximum(leverage, jnp.where(slack > 0, 1.5 * (1 - left), 0))

        def mended() -> tuple[Array, ...]:
            at = lax.top_k(dominance.astype(jnp.float32), min(DOMINANT_ROWS, len(y)))[1]
            better = _from_other_rows(
                factor, X, jnp.where(counts, root_weight, 0), e, at, error, noise
            )
            rows = jnp.stack([slack, e, left])
            for i in range(len(at)):  # selects fuse, where each scatter is a kernel
                is_there = (lax.iota(at.dtype, len(y)) == at[i]) & (dominance > 0.9)
                rows = jnp.where(is_there[None], jnp.stack(better)[:, i, None], rows)
            return tuple(rows)

        slack, e, left = lax.cond(anywhere(dominance > 0.9), mended, lambda: (slack, e, left))

    removable = post.ok & counts & (slack > 0)
    has_rest, slack = removable & (left > 0), jnp.where(removable, slack, 1)
    s_ratio = jnp.sqrt(jnp.where(has_rest, left, 1) * df / jnp.where(df > 1, df - 1, 1))
    rows = Deletion(
        fitted=nan_unless(has_x, level.high + (level.low + offset)),
        residual=nan_unless(has_x & has_y, residual),
        leverage=jnp.where(
            post.ok & counts & ~removable, jnp.where(1 - leverage > error, leverage, 1), leverage
        ),
        removable=removable,
        root_weight=root_weight,
        slack=slack,
        standardized=jnp.where(removable, e, 0) * jnp.sqrt(df / slack),
        s_ratio=jnp.where(has_rest, s_ratio, 0),
    )
    return rows, adds_up


def _kept_by_fit(factor: WideFactor, y: Array, root_weight: Array) -> tuple[Array, Array, Array]:
    """Each row's slack and weighted residual, and whether the rows are in the fit's order."""
    slack, residuals, response = (
        jnp.pad(kept, (0, len(y)))[: len(y)]
        for kept in (factor.slack, factor.residuals, factor.response)
    )
    y = jnp.where(root_weight > 0, y, 0)
    y -= y[jnp.argmax(root_weight)]
    own = root_weight * (y - total(root_weight**2 * y) / total(root_weight**2))
    return slack, residuals, norm(own - response) <= 0.01 * norm(response)


def coefficient_shifts(post: Posterior, factor: Factor, X: Array) -> Float[Array, "n k"]:
    """`V x`, with each coefficient in units of its own `√V`."""
    sizes = norm(unit_factor(post))
    directions = unit_factor(post) / jnp.where(sizes > 0, sizes, 1)[:, None]
    return _along(factor, directions[:, 0], directions[:, post.intercept :], X)


def _along(
    factor: Factor, level: Array, rest: Float[Array, "r p"], X: Array
) -> Float[Array, "n r"]:
    """Each row's product with `r` directions in the basis, split into level and rest."""
    slopes = matmul(rest, factor.inverse)
    return (level * root_or_zero(factor.level_variance))[None] + matmul(
        centred(factor.centre, X), slopes.T
    )


def _from_other_rows(
    factor: Factor, X: Array, root_weight: Array, e: Array, at: Array, error: Array, noise: Array
) -> tuple[Array, Array, Array]:
    """The slack, residual and remaining share of RSS of rows `at`, with nothing subtracted from 1.

    For a gross outlier that difference has no digits. But the hat matrix has `H H = H` and
    `H e = 0`, which give all three as sums over the other rows.
    """
    own_weight, placed = take(root_weight, at), coordinates(factor, take(X, at))
    given = factor, root_or_zero(factor.level_variance)[None], placed
    hat = map_rows(lambda given, X: _along(given[0], given[1], given[2], X), given, X).T
    hat *= root_weight[None] * own_weight[:, None]
    is_other = lax.iota(at.dtype, len(X))[None, :] != at[:, None]
    hat = jnp.where(is_other, hat, 0)
    leverage = own_weight**2 * (factor.level_variance + total(placed**2))
    is_high, high = leverage > 0.5, jnp.maximum(leverage, 0.5)
    slack = jnp.where(is_high, (hat**2).sum(1) / high, 1 - leverage)
    own = jnp.where(is_high, -(hat * e[None]).sum(1) / high, take(e, at))
    exists = slack > (8 * error) ** 2
    step = own / jnp.where(exists, slack, jnp.inf)
    left = (jnp.where(is_other, e[None] + hat * step[:, None], 0) ** 2).sum(1)
    return jnp.where(exists, slack, 0), own, jnp.where(left > 64 * noise, left, 0)
