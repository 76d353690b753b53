"""Going back to a fit's own rows, which the caller passes again and we check against it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxreg._inference.deletion import Deletion, delete
from jaxreg._inference.projection import centred
from jaxreg._inputs.data import Data, as_given
from jaxreg._jax.chunks import in_chunks_under_vmap
from jaxreg._jax.devices import whatever_the_sharding
from jaxreg._jax.records import is_traced
from jaxreg._least_squares import accuracy, tuning
from jaxreg._least_squares.factor import Factor
from jaxreg._model.batch import compiled, each_member
from jaxreg._model.padding import Padding, sharing
from jaxreg._model.posterior import (
    Posterior,
    factor_of,
    has_estimates,
    labels_of,
    n_predictors,
    only_columns,
    sums_of,
    without_nan,
)


class Own(NamedTuple):
    """One fit with no NaN in it, and its rows. `factor` is shifted as they are."""

    post: Posterior
    factor: Factor
    X: Float[Array, "n p"]
    y: Float[Array, " n"]
    weights: Float[Array, " n"]
    rows: Deletion
    valid: Bool[Array, ""]  # whether the fit has estimates, and these rows are its own


def on_own_rows(
    function: Callable[[Own, Any], Any], post: Posterior, *rows: Any, extra: Any = None
) -> Any:
    """`function(own, extra)` for each member, where `rows` are `X`, `y`, weights and mask."""
    data = (
        as_given(*rows, like=labels_of(post), may_be_wide=True)
        ._replace(dtype=post.s.dtype)
        .rounded(shift=post.intercept)
    )
    if data.X.shape[1] != n_predictors(post):
        raise ValueError(
            f"X must have the {n_predictors(post)} columns of the fit. Got {data.X.shape[1]}."
        )
    if data.y.ndim == 2 and data.y.shape[1:] != post.status.shape:
        raise ValueError(
            f"y has {data.y.shape[1]} columns, but the posterior's batch shape is "
            f"{post.status.shape}. Pass the y that was fitted."
        )
    result, agreements = (_over_batch if extra is not None else _padded)(
        post, data, function, extra
    )
    if not is_traced(agreements):
        faults = ("number of rows", "weights", "means and residuals")
        for what, agrees in zip(faults, jax.device_get(agreements), strict=True):
            if not agrees.all():
                raise ValueError(
                    f"These data do not have the {what} of the fit, which counted "
                    f"{np.max(post.moments.count):g} rows. Pass the X, y, weights and mask that "
                    "were fitted. For a batch from jax.vmap, map this call too."
                )
    return result


@functools.partial(compiled, static=(2,))
def _over_batch(
    post: Posterior, data: Data, function: Callable[..., Any], extra: Any
) -> tuple[Any, list[Array]]:
    weights, (x_digits, y_digits) = data.row_weights(), data.digits or (None, None)
    w = jnp.ones(len(data.X), post.s.dtype) if weights is None else weights.astype(post.s.dtype)

    def of_data(
        one: Posterior, X: Array, x_digits: Any, extra: Any, y: Array, w: Array, y_digits: Any
    ) -> tuple[Any, list[Array]]:
        safe, sums, factor = without_nan(one), sums_of(one), factor_of(one, x_digits, y_digits)
        X = only_columns(one, X)
        rows, adds_up = delete(safe, factor, X, y, w)
        centred_X, centred_y = (
            centred(c.mean - digits.origin if digits else c.mean, values) / c.unit[None]
            for c, digits, values in ((sums.x, x_digits, X), (sums.y, y_digits, y[:, None]))
        )
        fitted_sums = sums.only(one.columns)
        agreements = [
            (w != 0).sum().astype(w.dtype) == one.moments.count,
            jnp.abs(w.sum() / sums.weight.value - 1) < 1e-3,
            adds_up
            & accuracy.rows_match(fitted_sums, only_columns(one, centred_X), centred_y[:, 0], w),
        ]
        valid = has_estimates(one) & jnp.stack(agreements).all()
        result = function(Own(safe, factor, X, y, w, rows, valid), extra)
        return result, [agrees | ~has_estimates(one) for agrees in agreements]

    def of_member(one: Posterior, own: Any = (data.y, w, y_digits)) -> tuple[Any, list[Array]]:
        in_chunks = in_chunks_under_vmap(of_data, tuning.CPU.chunk)
        return whatever_the_sharding(in_chunks, one, data.X, x_digits, extra, *own)

    if data.y.ndim == 1:
        return each_member(of_member, post.status.shape, post)
    own = (
        data.y.T,
        w.T if w.ndim == 2 else w[None],
        jax.tree.map(lambda leaf: leaf[:, None], y_digits),
    )
    return each_member(of_member, post.status.shape, post, own)


_padded = sharing(_over_batch, Padding.data, static=(2,))
