"""The regression function and new observations, at new rows."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import total
from jaxreg._arithmetic.triangular import root_or_zero
from jaxreg._distributions.multivariate_t import MultivariateT
from jaxreg._distributions.student_t import status_like
from jaxreg._inference.predictive import Prediction, Shared
from jaxreg._inference.projection import coordinates, locate
from jaxreg._inference.robust import Sandwich, fit_of, robust_prediction
from jaxreg._inputs.arrays import USE_FLOAT64, as_floats, known, require
from jaxreg._inputs.data import as_new_rows
from jaxreg._inputs.digits import Digits
from jaxreg._inputs.formula_fits import takes_formula_fits
from jaxreg._inputs.frames import check_row_labels
from jaxreg._jax.records import is_traced, unchecked
from jaxreg._jax.transfers import to_device
from jaxreg._least_squares.accuracy import STANDARD_ERRORS, inexact
from jaxreg._least_squares.status import Status
from jaxreg._model.batch import batched, nan_unless
from jaxreg._model.padding import Padding, sharing
from jaxreg._model.posterior import (
    Posterior,
    as_posterior,
    df_of,
    factor_of,
    has_estimates,
    labels_of,
    n_predictors,
    only_columns,
    sums_of,
)


class NewRows(NamedTuple):
    X: Float[Array, "r p"]
    digits: Digits | None
    weights: Float[Array, " #r"] | None  # None for the regression function


@takes_formula_fits
def predict(post: Posterior, X_new: ArrayLike, *, weights: ArrayLike | None = None) -> Prediction:
    """Each new observation: `T_df(x'β̂, s² (1/w + x'Vx))`, where `w` is its weight.

    The result is a `StudentT` with an entry for each row, and its draws are joint.

    Args:
        post: a fit, or a batch of them.
        X_new: `(r, p)`, or `(r,)` for a straight line. A frame is matched to the fit's columns by
            name, and an array by position.
        weights: of the new rows: one positive number, or `(r,)`. By default 1.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> print(np.round(jaxreg.predict(post, [5]).interval(0.9), 2).ravel())
    [ 5.08 10.92]
    """
    return prediction(post, _new_rows(post, X_new, 1.0 if weights is None else weights))


@takes_formula_fits
def predict_mean(post: Posterior | Sandwich, X_new: ArrayLike) -> Prediction:
    """The regression function at each row: `T_df(x'β̂, s² x'Vx)`. Its `loc` is the fitted value.

    Args:
        post: a fit, a batch of them, or the result of `sandwich`.
        X_new: as for `predict`.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> print(jaxreg.predict_mean(post, [0, 5]).loc.round(2))
    [-0.5  8. ]
    """
    law = prediction(fit_of(post), _new_rows(fit_of(post), X_new, None))
    return robust_prediction(post, law) if isinstance(post, Sandwich) else law


@takes_formula_fits
def predict_joint(
    post: Posterior, X_new: ArrayLike, *, weights: ArrayLike | None = None
) -> MultivariateT:
    """The new observations together: `T_df(Xβ̂, s² (W⁻¹ + X V X'))`.

    Its density and its draws take time and memory in proportion to the rows.

    Args:
        post, X_new, weights: as for `predict`.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> print(np.array(jaxreg.predict_joint(post, [5, 6]).scale_matrix).round(2))
    [[1.   0.8 ]
     [0.8  1.48]]
    """
    joint, is_blurred = _predict_joint(
        post, _new_rows(post, X_new, 1.0 if weights is None else weights)
    )
    raise_if_blurred(is_blurred)
    return joint


def raise_if_blurred(is_blurred: Array | None) -> None:
    """For one concrete fit. In a batch, or under a transformation, those rows are NaN."""
    if is_blurred is not None and not is_traced(is_blurred) and not is_blurred.ndim and is_blurred:
        raise ValueError(
            "float32 is too coarse for this answer: the rounding of the new rows, or of the answer "
            "itself, is not small beside its scale. Pass the rows as float64 NumPy arrays or "
            f"frames, centre X and y before the fit, or use float64. {USE_FLOAT64}"
        )


def status_of_answer(post: Posterior, is_blurred: Array | None) -> Array:
    """Why an answer derived from one fit is NaN, so that a study can tell."""
    if is_blurred is None:
        return post.status
    return jnp.where(is_blurred, Status.IMPRECISE.value, post.status)


def _new_rows(post: Posterior, X_new: Any, weights: Any) -> NewRows:
    check_row_labels(X_new=X_new, weights=weights)
    post = as_posterior(post)
    centre: Any = factor_of(post).centre
    centre = centre if math.prod(centre.high.shape[:-1]) == 1 else None
    X, digits = as_new_rows(
        X_new, n_predictors(post), labels_of(post).predictors, post.s.dtype, centre
    )
    w = as_new_weights(weights, len(X))
    if isinstance(w, np.ndarray):
        w = to_device(w.copy())  # as for `X`
    return NewRows(to_device(X) if isinstance(X, np.ndarray) else X, digits, w)


def as_new_weights(weights: Any, rows: int) -> Any:
    (w,) = as_floats(weights=weights)
    if w is not None:
        if w.shape not in ((), (rows,)):
            raise ValueError(f"weights must be one number, or of shape ({rows},). Got {w.shape}.")
        message = "The weights of new rows must be positive: a row has variance sigma² / weight."
        require(~(known(w) <= 0), message, weights=w)
    return w


def prediction(post: Posterior, rows: NewRows) -> Prediction:
    (df, loc, scale, status, centre), is_blurred = _predict(post, rows)
    raise_if_blurred(is_blurred)
    factor, batch = factor_of(post), (None,) * post.status.ndim
    X = rows.X[batch] if batch else rows.X
    weights = None if rows.weights is None else rows.weights.reshape(*X.shape[:-2], -1)
    shared = Shared(
        X, weights, centre or factor.centre, factor.inverse, factor.level_variance, post.s
    )
    return unchecked(Prediction, df=df, loc=loc, scale=scale, _status=status, _shared=shared)


def _rowwise(post: Posterior, rows: NewRows) -> tuple[Array, Array, Array, Array, Array | None]:
    """The location, `x'Vx`, and `1/w`; whether each row has them; whether any is blurred."""
    factor, dtype = factor_of(post, rows.digits), post.s.dtype
    X = only_columns(post, rows.X.astype(dtype))
    offset, distance, valid = locate(factor, X)
    loc, of_mean = factor.level.high + (factor.level.low + offset), factor.level_variance + distance
    valid &= has_estimates(post)
    own: Any = jnp.zeros((), dtype)
    if rows.weights is not None:
        own = 1 / jnp.where(rows.weights > 0, rows.weights, 1).astype(dtype)
        valid &= rows.weights > 0
    if rows.digits is None:
        return loc, of_mean, own, valid, None
    is_blurred = valid & _is_blurred(post, X, rows.digits, factor.centre, loc, offset, of_mean, own)
    return loc, of_mean, own, valid & ~is_blurred, is_blurred.any()


def _is_blurred(
    post: Posterior,
    X: Array,
    digits: Digits,
    centre: Double,
    loc: Array,
    offset: Array,
    of_mean: Array,
    own: Array,
) -> Bool[Array, " r"]:
    """A row near the centre was rounded as the centre would be. Further out the scale grows too."""
    # An exact fit has no scale, so it is held to a thousandth of the response's spread.
    sums = sums_of(post)
    spread = jnp.sqrt(sums.y.square[0] / sums.weight.high) * sums.y.unit[0]
    s, of_mean = jnp.where(post.ok, post.s, spread / 50), jnp.where(post.ok, of_mean, 1 + of_mean)
    slopes = (jnp.abs(post.coef) + post.se)[post.intercept :] / s
    steps = (digits.eps / 4 * centre.high * slopes) ** 2
    of_rows = total(jnp.where(inexact(X, sums.x.ties[None]), steps[None], 0))
    of_answer = (jnp.finfo(loc.dtype).eps / 4 * loc / s) ** 2
    of_rows += (jnp.finfo(loc.dtype).eps * offset / s) ** 2  # which may cancel against the level
    allowed = STANDARD_ERRORS**2 * (of_mean + own)
    return (of_rows > allowed + 16 * of_answer) | (of_answer > STANDARD_ERRORS**2 * (of_mean + 1))


def _safe_s(post: Posterior) -> Array:
    return jnp.where(has_estimates(post), post.s, 1)


def _padded(padding: Padding, rows: NewRows) -> NewRows:
    """With NaN, so that the new rows count as incomplete and never as blurred."""
    X, w = padding.grown(rows.X, "np"), rows.weights
    X[padding.n :] = np.nan
    w = w if w is None else padding.grown(np.broadcast_to(w, padding.n), "n", np.nan)
    return NewRows(X, padding.digits(rows.digits), w)


@functools.partial(sharing, pad=_padded)
@batched
def _predict(post: Posterior, rows: NewRows) -> tuple[Any, Array | None]:
    loc, of_mean, own, valid, is_blurred = _rowwise(post, rows)
    loc, scale = nan_unless(valid, (loc, _safe_s(post) * root_or_zero(of_mean + own)))
    centre = rows.digits and factor_of(post, rows.digits).centre
    df = df_of(post)[None]
    return (df, loc, scale, status_like(df, status_of_answer(post, is_blurred)), centre), is_blurred


@batched
def _predict_joint(post: Posterior, rows: NewRows) -> tuple[MultivariateT, Array | None]:
    loc, _, own, valid, is_blurred = _rowwise(post, rows)
    factor, s = factor_of(post, rows.digits), _safe_s(post)
    level = jnp.broadcast_to(root_or_zero(factor.level_variance), loc.shape)
    shared = jnp.column_stack([level, coordinates(factor, rows.X.astype(s.dtype))])
    loc, own = nan_unless(valid, (loc, s * root_or_zero(own)))
    shared, status = nan_unless(valid[:, None], s * shared), status_of_answer(post, is_blurred)
    return MultivariateT._of(df_of(post), loc, shared, own, status), is_blurred
