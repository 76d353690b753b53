"""Coefficients one at a time: their T statistics, p-values and intervals."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxreg._distributions.student_t import StudentT
from jaxreg._distributions.univariate import as_tail, evaluate
from jaxreg._jax.records import unchecked
from jaxreg._jax.transfers import on_host_if_small, to_device
from jaxreg._model.padding import Trimmed


class Marginals(Trimmed):
    """A result in which each coefficient is `coef + se * T`, on `_df` degrees of freedom."""

    coef: Float[Array, " k"]
    se: Float[Array, " k"]
    status: Array
    _df: Float[Array, ""]

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether the posterior is proper and accurate."""
        return self.status == 0

    @property
    def t(self) -> Float[Array, " k"]:
        """`coef / se`."""
        coef, se = on_host_if_small(self._nearest("coef"), self._nearest("se"))
        if isinstance(coef, Array):
            return _t(coef, se)
        with np.errstate(all="ignore"):
            return to_device(np.where(se > 0, coef / se, np.nan))

    @property
    def p_values(self) -> Float[Array, " k"]:
        """For each coefficient, the mass with less density than at zero: `2 P(T > |t|)`."""
        return evaluate(self._each, "_p_value")

    @property
    def log_p_values(self) -> Float[Array, " k"]:
        """Their logs, which keep their digits where a p-value would round to 0."""
        return evaluate(self._each, "_log_p_value")

    def interval(self, level: ArrayLike = 0.95) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
        """`(lower, upper)` for each coefficient: equal-tailed and of highest density at once.

        Args:
            level: the mass inside: one number, strictly between 0 and 1.

        >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
        >>> print(np.round(post.interval(0.8), 2))
        [[-1.96  1.17]
         [ 0.96  2.23]]
        """
        return evaluate(self._each, "_interval", as_tail(as_scalar_level(level)))

    @property
    def _each(self) -> StudentT:
        df, coef, se = on_host_if_small(*map(self._nearest, ("_df", "coef", "se")))
        return unchecked(StudentT, df=df[..., None], loc=coef, scale=se, _status=None)


def as_scalar_level(level: ArrayLike) -> Any:
    if not isinstance(level, float) and np.ndim(level):
        raise ValueError("level must be one number, as in level=0.95. For several, use jax.vmap.")
    as_tail(level)
    return level


@jax.jit
def _t(coef: Array, se: Array) -> Array:
    return jnp.where(se > 0, coef / jnp.where(se > 0, se, 1), jnp.nan)
