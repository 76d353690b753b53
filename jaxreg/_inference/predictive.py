"""The distributions of rows: each row's own T, and draws in which they share `β` and `σ`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.triangular import times
from jaxreg._distributions.student_t import StudentT
from jaxreg._distributions.univariate import as_shape
from jaxreg._inference.projection import centred
from jaxreg._jax.records import record
from jaxreg._special import variates
from jaxreg._special.gamma_draws import unit_gamma


@record
class RowwiseT(StudentT):
    """A T for each row, along the last axis."""

    def _point(self, x: Any) -> Array:
        point, rows = super()._point(x), self.loc.shape[-1:]
        if point.shape[-2:] == (*rows, 1) and rows != (1,) and self.loc.shape[-2:] != rows * 2:
            raise ValueError(
                f"The shape {point.shape} would pair each of the {rows[0]} rows with every value. "
                "Rows go along the last axis here: pass y.T, or np.ravel(y). For a grid of that "
                f"length, broadcast it to {(*point.shape[:-1], *rows)}."
            )
        return point


@record
class Shared:
    """What the rows have in common. Each leaf starts with the batch's axes, or with ones."""

    rows: Float[Array, "r p"]
    weights: Float[Array, " r"] | None  # of new observations
    centre: Double
    inverse: Float[Array, "p p"]
    level_variance: Float[Array, ""]
    s: Float[Array, ""]


@record
class Prediction(RowwiseT):
    """Every method but `sample` treats the rows one by one."""

    _shared: Shared = dataclasses.field(repr=False)

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "... r"]:
        """Joint draws, of shape `shape + self.shape`. The rows of one share a `β` and a `σ`.

        Args:
            key: from `jax.random.key`.
            shape: how many draws: a number, or a tuple.

        >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
        >>> jaxreg.predict(post, [5, 6]).sample(jax.random.key(0), 1000).shape
        (1000, 2)
        """
        return draw(self, key, None, as_shape(shape))


@functools.partial(jax.jit, static_argnums=3)
def draw(law: Prediction, key: Array, noise_key: Array | None, shape: tuple[int, ...]) -> Array:
    """`key` gives `β` and `σ`, and the rows' own noise too unless that has a key of its own."""
    shared, dtype, whole = law._shared, law.loc.dtype, shape + law.loc.shape
    if shared.rows.shape[-2:-1] != whole[-1:]:
        raise ValueError("These rows were picked from a prediction. Predict at them afresh.")
    valid, p = (law.scale >= 0) & (shared.s > 0)[..., None], shared.rows.shape[-1]
    gamma_key, beta_key, own_key = jax.random.split(key, 3)
    with jax.numpy_rank_promotion("allow"):
        z = variates.normal(beta_key, (*whole[:-1], p + 1), dtype)
        slopes = times(shared.inverse.mT, z[..., 1:])
        level = lax.stop_gradient(shared.level_variance > 0)
        level = jnp.where(level, jnp.sqrt(jnp.where(level, shared.level_variance, 1)), 0)
        steps = level[..., None] * z[..., :1] + times(
            centred(shared.centre, shared.rows.astype(dtype)), slopes
        )
        if shared.weights is not None:
            weights = jnp.where(shared.weights > 0, shared.weights, 1).astype(dtype)
            steps += variates.normal(
                own_key if noise_key is None else noise_key, whole, dtype
            ) * lax.rsqrt(weights)
        half = lax.expand_dims(law.df[..., :1] / 2, range(len(shape)))
        precision = unit_gamma(gamma_key, half, (*whole[:-1], 1))
        sigma = jnp.where(shared.s > 0, shared.s, 1)[..., None] * precision.power(-0.5)
        return jnp.where(valid, jnp.where(valid, law.loc, 0) + sigma * steps, jnp.nan)
