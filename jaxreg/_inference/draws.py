"""Exact draws from the joint posterior."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax.numpy as jnp

from jaxreg._distributions.multivariate_t import draw_with_mixing
from jaxreg._distributions.univariate import as_shape
from jaxreg._jax.records import record
from jaxreg._model.batch import compiled
from jaxreg._model.posterior import Posterior, as_posterior

if TYPE_CHECKING:
    from jaxtyping import Array, Float, PRNGKeyArray


@record
class Draws:
    """Each `beta` was drawn given its `sigma`."""

    beta: Float[Array, "*shape k"]
    sigma: Float[Array, " *shape"]

    @property
    def phi(self) -> Float[Array, " *shape"]:
        return self.sigma**-2


def sample(key: PRNGKeyArray, post: Posterior, shape: int | tuple[int, ...] = ()) -> Draws:
    """Independent draws of `σ`, then of `β | σ ~ N(β̂, σ² V)`, differentiable in the data.

    `sigma` has shape `shape + batch`, and `beta` has `shape + batch + (k,)`.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> jaxreg.sample(jax.random.key(0), post, (1000,)).beta.shape
    (1000, 2)
    """
    if isinstance(key, Posterior):
        raise TypeError("The key comes first: jaxreg.sample(key, post, shape).")
    return _sample(key, as_posterior(post), as_shape(shape))


@functools.partial(compiled, static=(2,))
def _sample(key: Array, post: Posterior, shape: tuple[int, ...]) -> Draws:
    beta, mixing = draw_with_mixing(post.beta, key, shape)
    return Draws(beta, jnp.broadcast_to(post.s, mixing.shape) / mixing)
