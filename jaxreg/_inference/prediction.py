"""The regression function and new observations, at new rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jaxreg._arithmetic.triangular import root_or_zero
from jaxreg._distributions.multivariate_t import MultivariateT
from jaxreg._distributions.student_t import StudentT
from jaxreg._inputs.arrays import as_floats, known, require
from jaxreg._inputs.data import as_new_rows, check_row_labels
from jaxreg._least_squares.projection import coordinates, locate
from jaxreg._model.batch import batched, nan_unless
from jaxreg._model.posterior import Posterior, as_posterior, plane, without_nan

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

MAX_JOINT_ROWS = 20_000


def predict(post: Posterior, X_new: ArrayLike, *, weights: ArrayLike | None = None) -> StudentT:
    """Each new observation: `T_df(x'β̂, s² (1/w + x'Vx))`, where `w` is its weight.

    The columns of `X_new` are matched by position, even if they have names.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> print(np.round(jaxreg.predict(post, [5]).interval(0.9), 2).ravel())
    [ 5.08 10.92]
    """
    return _predict(post, *_new_rows(post, X_new, weights))


def predict_mean(post: Posterior, X_new: ArrayLike) -> StudentT:
    """The regression function at each row: `T_df(x'β̂, s² x'Vx)`. Its `loc` is the fitted value.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> print(jaxreg.predict_mean(post, [0, 5]).loc.round(2))
    [-0.5  8. ]
    """
    return _predict(post, as_new_rows(X_new, as_posterior(post)._p), None)


def predict_joint(
    post: Posterior, X_new: ArrayLike, *, weights: ArrayLike | None = None
) -> MultivariateT:
    """The new observations together: `T_df(Xβ̂, s² (W⁻¹ + X V X'))`.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> print(jaxreg.predict_joint(post, [5, 6]).scale_matrix.round(2))
    [[1.   0.8 ]
     [0.8  1.48]]
    """
    X, w = _new_rows(post, X_new, weights)
    if len(X) > MAX_JOINT_ROWS:
        raise ValueError(
            f"X_new has {len(X):,} rows, and the limit for a joint distribution is "
            f"{MAX_JOINT_ROWS:,}. Use jaxreg.predict, or draw from jaxreg.sample."
        )
    return _predict_joint(post, X, w)


def _new_rows(post: Posterior, X_new: Any, weights: Any) -> tuple[Array, Array]:
    check_row_labels(X_new=X_new, weights=weights)
    X = as_new_rows(X_new, as_posterior(post)._p)
    (w,) = as_floats(weights=1.0 if weights is None else weights)
    if w.shape not in ((), (len(X),)):
        raise ValueError(f"weights must be one number, or of shape ({len(X)},). Got {w.shape}.")
    message = "The weights of new rows must be positive: a row has variance sigma² / weight."
    require(~(known(w) <= 0), message, weights=w)
    return X, w


def _noise(post: Posterior, weights: Array | None) -> tuple[Array | float, Array]:
    """Each new row's own variance over σ², and whether its prediction exists."""
    if weights is None:
        return 0.0, post._has_estimates
    valid = weights > 0
    return 1 / jnp.where(valid, weights, 1).astype(post.s.dtype), post._has_estimates & valid


@batched
def _predict(post: Posterior, X: Array, weights: Array | None) -> StudentT:
    post = without_nan(post)
    rise, distance, complete = locate(plane(post), X.astype(post.s.dtype))
    noise, valid = _noise(post, weights)
    valid &= complete
    scale = post.s * root_or_zero(post._basis.level_root**2 + distance + noise)
    loc, scale = nan_unless(valid, (post._basis.level + rise, scale))
    return StudentT._of(df=post._basis.df, loc=loc, scale=scale)


@batched
def _predict_joint(post: Posterior, X: Array, weights: Array) -> MultivariateT:
    post, X = without_nan(post), X.astype(post.s.dtype)
    rise, _, complete = locate(plane(post), X)
    noise, valid = _noise(post, weights)
    valid &= complete
    own = jnp.diag(jnp.broadcast_to(jnp.sqrt(noise), rise.shape))
    level = jnp.broadcast_to(post._basis.level_root, rise.shape)
    factor = post.s * jnp.column_stack([own, level, coordinates(plane(post), X)])
    loc = post._basis.level + rise
    return MultivariateT._of(
        post._basis.df, nan_unless(valid, loc), nan_unless(valid[:, None], factor)
    )
