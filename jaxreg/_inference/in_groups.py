"""Predictions in which each row has its own member of a batch."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxreg._distributions.univariate import as_shape
from jaxreg._inference.prediction import NewRows, as_new_weights, prediction, raise_if_blurred
from jaxreg._inference.predictive import Prediction, RowwiseT, draw
from jaxreg._inputs.digits import Digits, on_host, shifted
from jaxreg._jax.records import record, unchecked
from jaxreg._least_squares.status import Status
from jaxreg._model.batch import compiled
from jaxreg._model.posterior import Posterior, factor_of


@record
class GroupPrediction(RowwiseT):
    """In a draw, the rows of one group share a `β` and a `σ`."""

    _each: Prediction = dataclasses.field(repr=False)  # a batch, of one row each
    _members: Int[Array, " r"] = dataclasses.field(repr=False)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "... r"]:
        """Joint draws, of shape `shape + self.shape`."""
        return _draw(self._each, self._members, key, as_shape(shape))


def predict_in_groups(
    posts: Posterior, X: np.ndarray, members: np.ndarray, weights: Any
) -> GroupPrediction:
    """`X` is in float64 on the host. `weights` is None for the regression function."""
    dtype, digits = posts.s.dtype, None
    if dtype != np.float64:
        X, origin = shifted(X, on_host(factor_of(posts).centre)[members], dtype)
        digits = Digits(origin, np.full(X.shape, np.finfo(dtype).eps))
    weights = as_new_weights(weights, len(X))
    weights = None if weights is None else np.broadcast_to(weights, len(X))[:, None]
    each = _each_row(posts, NewRows(jnp.asarray(X[:, None]), digits, weights), members)
    df, loc, scale, status = (
        np.asarray(part)[:, 0] for part in (each.df, each.loc, each.scale, each._status)
    )
    raise_if_blurred(((status == Status.IMPRECISE) & np.asarray(posts.ok)[members]).any())
    fields = jax.device_put(
        {"df": df, "loc": loc, "scale": scale, "_status": status, "_members": members}
    )
    return unchecked(GroupPrediction, _each=each, **fields)


@compiled
def _each_row(posts: Posterior, rows: NewRows, members: Array) -> Prediction:
    return jax.vmap(prediction)(posts[members], rows)


@functools.partial(jax.jit, static_argnums=3)
def _draw(each: Prediction, members: Array, key: Array, shape: tuple[int, ...]) -> Array:
    of_groups, of_rows = jax.random.split(key)

    def of_row(law: Prediction, member: Array, row: Array) -> Array:
        keys = jax.random.fold_in(of_groups, member), jax.random.fold_in(of_rows, row)
        return draw(law, *keys, shape)[..., 0]

    return jax.vmap(of_row, out_axes=-1)(each, members, jnp.arange(len(members)))
