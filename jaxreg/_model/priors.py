"""What every prior has, and the two that leave the least-squares problem as it is."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxreg._arithmetic.reductions import total
from jaxreg._inputs.arrays import as_parameters, known, require
from jaxreg._inputs.frames import Names
from jaxreg._jax.records import is_traced, record, replace
from jaxreg._least_squares.factor import Factor
from jaxreg._least_squares.sums import Sums
from jaxreg._special.stirling import stirling_error

# For each thing that can be wrong with a prior's values, its message and whether it is.
type Faults = dict[str, Any]


class Prior:
    """A conjugate prior. Its values may be traced, so their faults are flags and not errors."""

    def _matched(self, names: Names | None, intercept: bool) -> Prior:
        """With any labelled parameters in the order of these predictors."""
        return self


@record
class Reference(Prior):
    """`p(β, ϕ) ∝ 1/ϕ`, under which intervals and p-values equal the classical ones.

    Its `log_marginal` holds an arbitrary constant for each coefficient, so is no Bayes factor.

    >>> post = jaxreg.fit([0, 1, 2, 3], [0, 2, 2, 4], prior=jaxreg.Reference())
    >>> print(np.array(post.coef).round(3))
    [0.2 1.2]
    """


@record
class GPrior(Prior):
    """Zellner's prior: slopes `~ N(0, g (X'X)⁻¹ / ϕ)` with `X` centred, and the rest flat.

    Args:
        g: a positive scalar. The slopes shrink by `g / (1 + g)`, and `g = n` gives the prior the
            weight of one row.

    >>> post = jaxreg.fit([0, 1, 2, 3], [0, 2, 2, 4], prior=jaxreg.GPrior(3))
    >>> print(np.array(post.coef).round(3))
    [0.65 0.9 ]
    """

    g: Float[Array, ""]

    def __init__(self, g: ArrayLike):
        vars(self).update(g=positive_scalar("g", g))

    def _checked(self, dtype: np.dtype) -> tuple[Array, Faults]:
        """A `g` that is safe to compute with."""
        check_single(self.g)
        valid = is_positive(self.g)
        return jnp.where(valid, self.g, 1).astype(dtype), {"g must be positive and finite.": ~valid}


def shrunk(factor: Factor, sums: Sums, g: Array) -> Factor:
    """A least-squares fit under the g-prior."""
    kept, lost = g / (1 + g), 1 / (1 + g)
    level = factor.level.value / sums.y.unit[0]
    return replace(
        factor,
        inverse=factor.inverse * jnp.sqrt(kept),
        origin=factor.origin * jnp.sqrt(kept),
        slopes=factor.slopes * kept,
        intercept=factor.intercept * kept + level * lost,
        effects=factor.effects * jnp.sqrt(kept),
        rss=jnp.maximum(factor.rss, 0) + total(factor.effects**2) * lost,
    )


def log_scale_integral(df: Array, s: Array) -> Array:
    """`lgamma(df/2) - df/2 log(π df s²)`: what is left once `ϕ` is integrated against `1/ϕ`."""
    # By Stirling's series, since the two terms would cancel.
    constant = stirling_error(df / 2) - jnp.log(df / (4 * math.pi)) / 2
    return constant - df * jnp.log(math.sqrt(2 * math.pi * math.e) * s)


def as_prior(prior: Any) -> Prior:
    if not isinstance(prior, Prior):
        raise TypeError(
            "prior must be jaxreg.Reference(), jaxreg.Ridge(precision), jaxreg.GPrior(g) or "
            f"jaxreg.Conjugate(mean=, precision=, df=, s=). Got {prior!r}."
        )
    return prior


def is_positive(value: Any) -> Any:
    return (value > 0) & (value < np.inf)


def as_scalar(name: str, value: ArrayLike) -> Array:
    (array,) = as_parameters(**{name: value})
    if array.ndim:
        raise ValueError(f"{name} must be a scalar. For several values, use jax.vmap.")
    return array


def positive_scalar(name: str, value: ArrayLike) -> Array:
    array = as_scalar(name, value)
    require_of_host(value, is_positive(known(array)), f"{name} must be positive and finite.")
    return array


def require_of_host(value: Any, holds: Any, message: str) -> None:
    """A JAX array may be a sampler's stray proposal, so a bad one fails the fit instead."""
    if not isinstance(value, jax.Array):
        require(holds, message, value=value if not is_traced(value) else None)


def check_single(scalar: Array) -> None:
    if scalar.ndim:
        raise ValueError("This prior holds a batch of priors. Map over it with jax.vmap.")
