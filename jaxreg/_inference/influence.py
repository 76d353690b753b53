"""What each row does to the fit, and what the other rows say of it, with no refitting."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxreg._arithmetic.triangular import root_or_zero
from jaxreg._distributions.student_t import StudentT
from jaxreg._inference.deletion import Deletion, coefficient_shifts
from jaxreg._inference.own_rows import Own, on_own_rows
from jaxreg._inference.predictive import RowwiseT
from jaxreg._inference.projection import map_rows
from jaxreg._inputs.formula_fits import takes_formula_fits
from jaxreg._jax.records import record
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.factor import Factor
from jaxreg._model.batch import nan_unless
from jaxreg._model.posterior import (
    Posterior,
    as_posterior,
    as_reference,
    df_of,
    n_slopes_in,
)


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
    """Standardized by the `s` of the other rows. Infinite if rounding hides their residuals."""
    cooks_distance: Float[Array, " n"]
    dffits: Float[Array, " n"]
    dfbetas: Float[Array, "n k"]


@takes_formula_fits
def influence(
    post: Posterior,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Influence:
    """Residuals, leverages and deletion diagnostics.

    Args:
        post: a fit under the reference prior, or a batch of them.
        X, y, weights, mask: exactly as `fit` had them.

    >>> x, y = [1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5]
    >>> print(np.array(jaxreg.influence(jaxreg.fit(x, y), x, y).leverage).round(2))
    [0.7 0.3 0.3 0.7]
    """
    return on_own_rows(
        _row_by_row(_influence), as_reference(post, "influence"), X, y, weights, mask
    )


@takes_formula_fits
def leave_one_out(
    post: Posterior,
    X: ArrayLike,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> StudentT:
    """Each `y` as predicted from all the other rows. `log_prob(y.T)` gives the log scores.

    It is NaN for a row that is out, or without which the posterior would be improper. If `y` is
    `(n, m)`, as a frame of one column is, the result is `(m, n)`.

    Args:
        post: a fit, or a batch of them.
        X, y, weights, mask: exactly as `fit` had them.

    >>> x, y = [1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5]
    >>> print(jaxreg.leave_one_out(jaxreg.fit(x, y), x, y).log_prob(y).sum().round(2))
    -6.91
    """
    rows = on_own_rows(_row_by_row(_leave_one_out), as_posterior(post), X, y, weights, mask)
    return RowwiseT._of(**rows | {"df": rows["df"][..., :1]})  # one for all: tails are quicker


def _influence(post: Posterior, factor: Factor, row: Deletion, X: Array) -> Influence:
    has_others = row.removable & (df_of(post) > 1)
    studentized = row.standardized / jnp.where(row.s_ratio > 0, row.s_ratio, 1)
    is_extreme = has_others & (row.s_ratio == 0)
    odds = jnp.where(row.removable, row.leverage, 1) / row.slack
    dfbetas = (
        coefficient_shifts(post, factor, X)
        * (studentized * row.root_weight / jnp.sqrt(row.slack))[:, None]
    )

    def deleted(values: Array) -> Array:
        extreme, exists = (
            lax.expand_dims(a, range(1, values.ndim)) for a in (is_extreme, has_others)
        )
        return nan_unless(
            exists, jnp.where(extreme, jnp.where(values < 0, -jnp.inf, jnp.inf), values)
        )

    return Influence(
        fitted=row.fitted,
        residual=row.residual,
        leverage=row.leverage,
        standardized=nan_unless(row.removable, row.standardized),
        studentized=deleted(studentized),
        cooks_distance=nan_unless(
            row.removable, row.standardized**2 * odds / (n_slopes_in(post) + int(post.intercept))
        ),
        dffits=deleted(studentized * root_or_zero(odds)),
        dfbetas=deleted(dfbetas),
    )


def _leave_one_out(post: Posterior, factor: Factor, row: Deletion, _: Array) -> dict[str, Array]:
    df = df_of(post)
    valid = (row.s_ratio > 0) & (df > 1)
    spread = post.s / (row.root_weight * jnp.sqrt(row.slack))
    loc = jnp.where(valid, row.fitted, 0) - row.standardized * spread * row.leverage
    valid &= jnp.finfo(loc.dtype).eps / 4 * jnp.abs(loc) <= accuracy.STANDARD_ERRORS * spread
    loc, scale = nan_unless(valid, (loc, spread * row.s_ratio))
    return {
        "df": nan_unless(df > 1, jnp.broadcast_to(df - 1, loc.shape)),
        "loc": loc,
        "scale": scale,
    }


@functools.cache
def _row_by_row(of_rows: Callable[..., Any]) -> Callable[[Own, None], Any]:
    def of_chunk(shared: tuple[Posterior, Factor, Array], X: Array, rows: Deletion) -> Any:
        post, factor, valid = shared
        return nan_unless(valid, of_rows(post, factor, rows, X))

    return lambda own, _: map_rows(of_chunk, (own.post, own.factor, own.valid), own.X, own.rows)
