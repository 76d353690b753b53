"""Priors on which predictors a model includes."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxreg._inputs.arrays import known, require
from jaxreg._jax.records import record
from jaxreg._model.priors import positive_scalar


@record
class Bernoulli:
    """Each predictor is included independently. `Bernoulli(0.5)` is uniform over the models.

    Args:
        probability: that a predictor is in the model, strictly between 0 and 1.

    >>> X, y = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 1], [6, 0]], [1.1, 1.9, 3.2, 3.9, 5.1, 5.8]
    >>> average = jaxreg.all_subsets(X, y, model_prior=jaxreg.Bernoulli(0.5))
    >>> print(np.array(average.inclusion).round(2))
    [0.98 0.28]
    """

    probability: Float[Array, ""]

    def __init__(self, probability: ArrayLike):
        value = positive_scalar("probability", probability)
        require(known(value) < 1, "probability must be below 1.", probability=probability)
        vars(self).update(probability=value)

    def _log_weight(self, size: Array, most: int) -> Array:
        chance = self.probability.astype(size.dtype)
        return size * jnp.log(chance) + (most - size) * jnp.log1p(-chance)


@record
class BetaBinomial:
    """The chance of inclusion is `Beta(a, b)`. `BetaBinomial(1, 1)` is uniform over model sizes.

    Args:
        a, b: positive scalars. A predictor is in the model with probability `a / (a + b)`.

    >>> X, y = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 1], [6, 0]], [1.1, 1.9, 3.2, 3.9, 5.1, 5.8]
    >>> average = jaxreg.all_subsets(X, y, model_prior=jaxreg.BetaBinomial(1, 1))
    >>> print(np.array(average.inclusion).round(2))
    [0.97 0.42]
    """

    a: Float[Array, ""]
    b: Float[Array, ""]

    def __init__(self, a: ArrayLike = 1.0, b: ArrayLike = 1.0):
        vars(self).update(a=positive_scalar("a", a), b=positive_scalar("b", b))

    def _log_weight(self, size: Array, most: int) -> Array:
        a, b = (jnp.where(v > 0, v, jnp.nan).astype(size.dtype) for v in (self.a, self.b))
        return lax.lgamma(a + size) + lax.lgamma(b + (most - size))
