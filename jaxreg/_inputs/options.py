"""Checks of options: flags, counts and indices."""

import collections
import numbers
from typing import Any

import numpy as np

from jaxreg._jax.records import is_traced


def as_indices(indices: Any, size: int, name: str) -> tuple[int, ...]:
    """Distinct positions among `size`. JAX would clamp one that is out of range."""
    if is_traced(indices):
        raise TypeError(f"{name} must be fixed beforehand, not traced. Close over a list of them.")
    values = np.atleast_1d(indices)
    if values.ndim > 1 or (values.size and values.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be whole numbers, as in [1, 2]. Got {indices!r}.")
    outside = values[(values < -size) | (values >= size)]
    if outside.size:
        raise ValueError(f"{name} has {outside[0]}, which is out of range: 0 to {size - 1}.")
    positions = [int(i) % size for i in values]
    repeated = [i for i, count in collections.Counter(positions).items() if count > 1]
    if repeated:
        raise ValueError(f"{name} has {repeated[0]} repeated. Give each index once.")
    return tuple(positions)


def as_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(
            f"{name} must be True or False. Got {value!r}. Under jax.jit, fix it beforehand: "
            f"jax.jit(functools.partial(..., {name}=False))."
        )
    return bool(value)


def as_count(value: Any, name: str, most: float = np.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 or value < 1:
        raise ValueError(f"{name} must be a whole number from 1 up. Got {value!r}.")
    if value > most:  # type: ignore[operator]
        raise ValueError(f"{name} is {value:,}, and the limit is {most:,}.")
    return int(float(value))
