"""How a fit can fail."""

import enum
from typing import Any

import jax.numpy as jnp
from jax import Array


class Status(enum.IntEnum):
    """The outcome of a fit: `OK`, or the first of the faults that applies.

    >>> jaxreg.Status(int(jaxreg.fit([1, 2, 3, 4], [2, 4, 6, 8]).status)).name
    'EXACT_FIT'
    """

    OK = 0
    NON_FINITE = 1
    """A row that counts holds NaN or an infinity."""
    NEGATIVE_WEIGHT = 2
    TOO_FEW_ROWS = 3
    """No degrees of freedom are left for the error variance."""
    RANK_DEFICIENT = 4
    """A column is a linear function of the others, to within rounding."""
    EXACT_FIT = 5
    """No residual is left. `coef` is right, but the posterior is improper."""
    IMPRECISE = 6
    """The floating type cannot hold the data, or the answer, accurately enough."""


def first_fault(faults: dict[Status, Any]) -> Array:
    """The code of the earliest fault whose condition holds."""
    code = jnp.int8(Status.OK)
    for fault in sorted(faults, reverse=True):
        code = jnp.where(faults[fault], jnp.int8(fault), code)
    return code
