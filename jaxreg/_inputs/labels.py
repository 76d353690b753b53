"""Labels of any type, as the numbers of their groups."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._jax.elementwise import anywhere
from jaxreg._jax.records import is_traced


def numbered(labels: Any, n: int, name: str) -> tuple[Any, int]:
    """Numbers from 0, with -1 for a label that is missing, and a bound above them."""
    values = jnp.asarray(labels) if is_traced(labels) else np.asarray(labels)
    if isinstance(labels, list | tuple) and values.dtype.kind in "SU":
        values = np.array(labels, object)  # or NaN would become the text "nan"
    if values.shape != (n,):
        raise ValueError(
            f"{name} must have a label for each row, so shape ({n},). Got {values.shape}."
        )
    if is_traced(values):
        return _traced(values), n
    if values.dtype.kind in "iub" and values.min() >= 0 and values.max() < n:
        codes = values.astype(np.int32)
    elif values.dtype == object:
        seen: dict[Any, int] = {}
        codes = np.array(
            [-1 if _is_missing(v) else seen.setdefault(v, len(seen)) for v in values], np.int32
        )
    else:
        codes = np.unique(values, return_inverse=True)[1].astype(np.int32)
        codes[values != values] = -1
    if isinstance(labels, np.ma.MaskedArray):
        codes[np.ma.getmaskarray(labels)] = -1
    return codes, min(n, 1 << int(codes.max()).bit_length())


def _is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or value != value


@jax.jit
def _traced(values: Any) -> Any:
    """Labels that are such numbers already need no sorting."""
    n, values = len(values), lax.stop_gradient(values)
    small = values.astype(np.int32)
    is_ready = (small.astype(values.dtype) == values) & (small >= 0) & (small < n)

    def sorted_out() -> Any:
        codes = jnp.unique(values, return_inverse=True, size=n)[1]
        return jnp.where(values == values, codes.astype(np.int32), -1)

    return lax.cond(anywhere(~is_ready), sorted_out, lambda: small)
