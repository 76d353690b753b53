"""How many digits an input has, and how to keep them on the way to a narrower type.

With x64 off, JAX rounds everything to float32, which keeps a timestamp to the nearest two minutes.
So wider numbers on the host are first measured from an origin that lies among them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxreg._arithmetic.double import Double
from jaxreg._inputs.arrays import rounded_to
from jaxreg._inputs.frames import column_types
from jaxreg._jax.transfers import staged

SAMPLED_ROWS = 64
# By the names that NumPy, pandas, polars and Arrow give the narrow types.
_EPS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "halffloat": 2.0**-10}
_EPS |= {"float32": 2.0**-23, "float": 2.0**-23}


class Digits(NamedTuple):
    """Each column was `origin + values`, and its values had been rounded to `eps`."""

    origin: Double
    eps: Float[Array | np.ndarray, " columns"]


def eps_of(given: Any, array: Any) -> np.ndarray:
    """For each column, the relative spacing of its own type if that is narrow, or else 0."""
    is_plain = isinstance(given, np.ndarray | jax.Array | list | tuple)
    types = [array.dtype.type.__name__] if is_plain else column_types(given)  # `.name` is slow
    return np.full(array.shape[1:] or (1,), list(map(eps_of_type, types)))


def eps_of_type(name: str) -> float:
    return _EPS.get(name.removesuffix("[pyarrow]"), 0.0)


def is_wider(array: Any, dtype: np.dtype) -> bool:
    """Whether it is on the host, with digits that `dtype` would lose."""
    if not isinstance(array, np.ndarray) or dtype != np.float32:
        return False
    return array.dtype.itemsize > (4 if array.dtype.kind == "f" else 2)


def origin_of(columns: np.ndarray, counts: Any = None) -> np.ndarray:
    """A value from each column whose offset dwarfs its spread, and 0 for the rest.

    `counts` flags the rows to go by. Whole numbers stay whole when it is subtracted.
    """
    rows = range(len(columns)) if counts is None else np.flatnonzero(counts)
    if not len(rows):
        return np.zeros(columns.shape[1:])
    sample = np.sort(columns[rows[:: -(-len(rows) // SAMPLED_ROWS)]].astype(float), axis=0)
    sample[~np.isfinite(sample)] = np.nan
    middle = np.take_along_axis(sample, (sample == sample).sum(0, keepdims=True) // 2, 0)[0]
    is_near = np.abs(sample - middle) < np.abs(middle) / 2
    return np.where((is_near | np.isnan(sample)).all(0) & (np.abs(middle) < 1e38), middle, 0)


def shifted(columns: np.ndarray, origin: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, Double]:
    """The columns less `origin`, rounded, and the origin as it was subtracted."""
    words = in_two_words(origin, dtype)
    if not origin.any():
        return rounded_to(columns, dtype), words
    return staged(columns, dtype, on_host(words)), words


def in_two_words(array: Any, dtype: np.dtype) -> Double:
    high = rounded_to(array, dtype)
    if not is_wider(array, dtype):
        return Double(high, (np if isinstance(high, np.ndarray) else jnp).zeros_like(high))
    with np.errstate(invalid="ignore"):
        return Double(high, rounded_to(np.where(np.isfinite(high), array - high, 0), dtype))


def on_host(words: Double) -> np.ndarray:
    """As one float64."""
    return np.asarray(words.high, float) + np.asarray(words.low, float)
