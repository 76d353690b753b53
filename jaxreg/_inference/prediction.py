"""The regression function and new observations, at new rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jaxreg._distributions.multivariate_t import MultivariateT
from jaxreg._distributions.student_t import StudentT
from jaxreg._model.batch import batched, nan_unless
from jaxreg._model.inputs import as_new_rows, check_row_labels
from jaxreg._model.posterior import Posterior, as_posterior, without_nan
from jaxreg._numerics.arrays import as_floats, known, require
from jaxreg._numerics.fused import largest, matmul, total
from jaxreg._numerics.rows import map_rows
from jaxreg._numerics.triangular import root_or_zero

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float

MAX_JOINT_ROWS = 20_000


def predict(post: Posterior, X_new: ArrayLike, *, weights: ArrayLike | None = None) -> StudentT:
    """Each new observation: `T_df(x'β̂, s² (1/w + x'Vx))`, where `w` is its weight.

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


def project(
    post: Posterior, X: Float[Array, "r p"]
) -> tuple[Float[Array, " r"], Float[Array, "r p"]]:
    """Each row's fitted value less the level at the centre, and its coordinates in the basis.

    Centring first is what keeps these accurate far from the origin.
    """
    centre = post._basis.centre
    centred = X - centre.high[None, :] - centre.low[None, :]
    slopes = post.coef[post.intercept :]
    both = matmul(centred, jnp.concatenate([slopes[None], post._basis.root]).T)
    return both[:, 0], both[:, 1:]


def without_missing(X: Float[Array, "r p"]) -> tuple[Float[Array, "r p"], Array]:
    """Zeros for what is not finite, which would spoil every gradient, and which rows had none."""
    finite = jnp.isfinite(X)
    return jnp.where(finite, X, 0), largest(jnp.where(finite, 0, jnp.ones_like(X))) == 0


def unit_variance(post: Posterior, coordinates: Float[Array, "r p"]) -> Float[Array, " r"]:
    """`x'Vx`."""
    return post._basis.level_root**2 + total(coordinates**2)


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

    def of_rows(X: Array) -> tuple[Array, Array, Array]:
        X, complete = without_missing(X.astype(post.s.dtype))
        rise, coordinates = project(post, X)
        return post._basis.level + rise, unit_variance(post, coordinates), complete

    loc, variance, complete = map_rows(of_rows, X)
    noise, valid = _noise(post, weights)
    valid &= complete
    loc, scale = nan_unless(valid, (loc, post.s * root_or_zero(variance + noise)))
    return StudentT._of(df=post._basis.df, loc=loc, scale=scale)


@batched
def _predict_joint(post: Posterior, X: Array, weights: Array) -> MultivariateT:
    post = without_nan(post)
    X, complete = without_missing(X.astype(post.s.dtype))
    rise, coordinates = project(post, X)
    noise, valid = _noise(post, weights)
    valid &= complete
    own = jnp.diag(jnp.broadcast_to(jnp.sqrt(noise), rise.shape))
    level = jnp.broadcast_to(post._basis.level_root, rise.shape)
    factor = post.s * jnp.column_stack([own, level, coordinates])
    loc = post._basis.level + rise
    return MultivariateT._of(
        post._basis.df, nan_unless(valid, loc), nan_unless(valid[:, None], factor)
    )
