"""What each row does to the fit, and what the other rows say of it, with no refitting."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._distributions.student_t import StudentT
from jaxreg._inference.prediction import project, unit_variance
from jaxreg._model.batch import each_member, nan_unless
from jaxreg._model.inputs import Data, as_data
from jaxreg._model.posterior import Posterior, as_posterior, as_reference, unit_factor, without_nan
from jaxreg._numerics import guard
from jaxreg._numerics.fused import matmul, total
from jaxreg._numerics.pytree import is_traced, record
from jaxreg._numerics.rows import BLOCK_ROWS, map_rows
from jaxreg._numerics.triangular import norm, root_or_zero

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


@record
class Influence:
    """One entry for each row, defined as in R. `fitted` and `residual` are not weighted.

    A row that is out has leverage 0. For it, and for a row of leverage 1, the measures after
    `leverage` are NaN.
    """

    fitted: Float[Array, " n"]
    residual: Float[Array, " n"]
    leverage: Float[Array, " n"]
    standardized: Float[Array, " n"]
    studentized: Float[Array, " n"]
    """Standardized by the `s` of the other rows. Infinite if they fit exactly."""
    cooks_distance: Float[Array, " n"]
    dffits: Float[Array, " n"]
    dfbetas: Float[Array, "n k"]


def influence(
    post: Posterior,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Influence:
    """Residuals, leverages and deletion diagnostics. Pass the data exactly as `fit` had them.

    >>> x, y = [1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5]
    >>> print(jaxreg.influence(jaxreg.fit(x, y), x, y).leverage.round(2))
    [0.7 0.3 0.3 0.7]
    """
    return _on_own_data(_influence, as_reference(post, "influence"), as_data(X, y, weights, mask))


def leave_one_out(
    post: Posterior,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> StudentT:
    """Each `y` as predicted from all the other rows. Its `log_prob(y)` is the log score.

    It is NaN for a row that is out, or without which the posterior would be improper.

    >>> x, y = [1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5]
    >>> print(jaxreg.leave_one_out(jaxreg.fit(x, y), x, y).log_prob(y).sum().round(2))
    -6.91
    """
    return _on_own_data(_leave_one_out, as_posterior(post), as_data(X, y, weights, mask))


class _Deletion(NamedTuple):
    """Each row beside the fit. Where it is not `removable`, the last four are stand-ins."""

    fitted: Array
    residual: Array
    coordinates: Array
    leverage: Array
    removable: Array
    root_weight: Array
    slack: Array  # 1 - leverage
    standardized: Array
    s_ratio: Array  # s without the row, over s


def _delete(post: Posterior, X: Array, y: Array, weights: Array | None) -> _Deletion:
    w = jnp.ones_like(y) if weights is None else weights.astype(y.dtype)
    known_x, known_y = True, True
    if weights is not None:  # rows that are out may hold NaN
        known_x, known_y = jnp.isfinite(X).all(1), jnp.isfinite(y)
        X, y = jnp.where(known_x[:, None], X, 0), jnp.where(known_y, y, 0)
    rise, coordinates = project(post, X)
    residual = y - post._basis.level - rise
    leverage = jnp.where(w > 0, w, 0) * unit_variance(post, coordinates)
    error = _leverage_error(post)
    removable = post.ok & (w > 0) & (1 - leverage > error)
    slack, root_weight = jnp.where(removable, 1 - leverage, 1), jnp.sqrt(jnp.where(removable, w, 1))
    s, df = jnp.where(post.ok, post.s, 1), post._basis.df
    standardized = jnp.where(removable, residual, 0) * root_weight / (s * jnp.sqrt(slack))
    left = 1 - standardized**2 / df
    s_ratio = jnp.sqrt(jnp.where(left > error / slack, left, 1) * df / jnp.where(df > 1, df - 1, 1))
    return _Deletion(
        fitted=nan_unless(known_x, post._basis.level + rise),
        residual=nan_unless(known_x & known_y, residual),
        coordinates=coordinates,
        leverage=jnp.where(1 - leverage > error, leverage, 1),
        removable=removable,
        root_weight=root_weight,
        slack=slack,
        standardized=standardized,
        s_ratio=jnp.where(left > error / slack, s_ratio, 0),
    )


def _leverage_error(post: Posterior) -> Array:
    """From the factor, which the guard bounds, and from applying it to a row."""
    sums, dtype = post.moments._sums, post.s.dtype
    sizes = (sums.norms() if post.intercept else sums.uncentred_norms()) * sums.unit
    loss = 1 + jax.lax.stop_gradient(total(total((post._basis.root * sizes[None, :-1]) ** 2)))
    in_factor = jnp.minimum(loss * guard.sum_error(BLOCK_ROWS, dtype), guard.TOLERANCES[dtype][0])
    return jnp.maximum(in_factor, 8 * jnp.finfo(dtype).eps * jnp.sqrt(loss))


def _influence(post: Posterior, X: Array, y: Array, weights: Array | None) -> Influence:
    row = _delete(post, X, y, weights)
    has_others = row.removable & (post._basis.df > 1)
    stretch = jnp.where(row.s_ratio > 0, 1 / jnp.where(row.s_ratio > 0, row.s_ratio, 1), 1)
    studentized = row.standardized * stretch
    studentized = jnp.where(row.s_ratio > 0, studentized, jnp.copysign(jnp.inf, studentized))
    odds = jnp.where(row.removable, row.leverage, 1) / row.slack
    factor = unit_factor(post)
    directions = factor / norm(factor)[:, None]
    pull = matmul(row.coordinates, directions[:, post.intercept :].T)
    pull += (directions[:, 0] * post._basis.level_root)[None, :]
    return Influence(
        fitted=row.fitted,
        residual=row.residual,
        leverage=row.leverage,
        standardized=nan_unless(row.removable, row.standardized),
        studentized=nan_unless(has_others, studentized),
        cooks_distance=nan_unless(row.removable, row.standardized**2 * odds / post._k),
        dffits=nan_unless(has_others, studentized * root_or_zero(odds)),
        dfbetas=nan_unless(
            has_others[:, None],
            pull * (studentized * row.root_weight / jnp.sqrt(row.slack))[:, None],
        ),
    )


def _leave_one_out(
    post: Posterior, X: Array, y: Array, weights: Array | None
) -> tuple[Array, Array]:
    row = _delete(post, X, y, weights)
    valid = row.removable & (row.s_ratio > 0) & (post._basis.df > 1)
    fitted, residual = (jnp.where(valid, a, 0) for a in (row.fitted, row.residual))
    loc = fitted - residual * row.leverage / row.slack
    return nan_unless(valid, (loc, post.s * row.s_ratio / (row.root_weight * jnp.sqrt(row.slack))))


def _on_own_data(of_rows: Callable[..., Any], post: Posterior, data: Data) -> Any:
    if data.X.shape[1] != post._p:
        raise ValueError(f"X must have the {post._p} columns of the fit. Got {data.X.shape[1]}.")
    if data.y.ndim == 2 and data.y.shape[1:] != post.status.shape:
        raise ValueError(
            f"y has {data.y.shape[1]} columns, but the posterior's batch shape is "
            f"{post.status.shape}. Pass the y that was fitted."
        )
    result, same_rows, same_weights = _over_batch(of_rows, post, data)
    if not is_traced((same_rows, same_weights)):
        if not np.all(same_rows):
            raise ValueError(
                f"The fit counted {np.max(post.moments.count):g} rows, which these data do not "
                "match. Pass the X, y, weights and mask that were fitted."
            )
        if not np.all(same_weights):
            raise ValueError("These are not the weights of the fit. Pass the same weights=.")
    return result


@functools.partial(jax.jit, static_argnums=0)
def _over_batch(
    of_rows: Callable[..., Any], post: Posterior, data: Data
) -> tuple[Any, Array, Array]:
    dtype, weights = post.s.dtype, data.row_weights()
    X, y = data.X.astype(dtype), data.y.astype(dtype)
    w = jnp.ones(len(X), dtype) if weights is None else weights.astype(dtype)

    def of_member(one: Posterior, y: Array = y) -> tuple[Any, Array, Array]:
        failed = ~one._has_estimates
        same_rows = (w != 0).sum().astype(dtype) == one.moments.count
        same_weights = jnp.abs(w.sum() / one.moments._sums.weight.value - 1) < 1e-3
        result = map_rows(functools.partial(of_rows, without_nan(one)), X, y, weights)
        result = nan_unless(~failed & same_rows & same_weights, result)
        if not isinstance(result, Influence):
            df = one._basis.df
            result = StudentT._of(
                df=jnp.where(df > 1, df - 1, jnp.nan), loc=result[0], scale=result[1]
            )
        return result, same_rows | failed, same_weights | failed

    return each_member(of_member, post.status.shape, post, *([y.T] if y.ndim == 2 else []))
