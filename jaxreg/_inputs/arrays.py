"""From numbers as users hold them to arrays of one floating type."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreg._inputs.frames import column_labels, column_types
from jaxreg._jax.records import is_traced
from jaxreg._jax.transfers import LARGE, staged

USE_FLOAT64 = (
    "Turn float64 on, at the start of the program, and pass float64 data: "
    'jax.config.update("jax_enable_x64", True)'
)
_REMEDIES = {
    "dates or durations": "Convert them to a number of days or seconds.",
    "complex numbers": "Take the real and imaginary parts separately.",
    "categories": "Encode them as indicator columns, or use jaxreg.formula.fit.",
    "text": "Convert numbers held as text, and encode categories as indicator columns.",
}


def as_floats(**named: Any) -> list[Any]:
    """The arguments in their common floating type. Host data stay on the host; None stays None."""
    arrays = {name: as_numbers(value, name) for name, value in named.items() if value is not None}
    dtype = floating_type(*((named[name], array) for name, array in arrays.items()))
    return [rounded_to(arrays[name], dtype) if name in arrays else None for name in named]


def floating_type(*pairs: tuple[Any, Any]) -> np.dtype:
    """For values, each as given and as an array.

    As in JAX, integers and Python numbers follow the type of the floating arrays beside them.
    """
    sizes = [
        array.dtype.itemsize
        for given, array in pairs
        if jnp.issubdtype(array.dtype, jnp.floating) and not _is_weak(given)
    ]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) > 4 else np.float32)


def rounded_to(array: Any, dtype: np.dtype) -> Any:
    if isinstance(array, np.ndarray) and array.size >= LARGE:
        is_ready = array.dtype == dtype and array.flags.c_contiguous and not array.ctypes.data % 64
        return array if is_ready else staged(array, np.dtype(dtype))
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore"):  # what overflows is reported as not finite
        return array.astype(dtype)


def as_parameters(**named: Any) -> list[Array]:
    """Like `as_floats`, but on the device, and Python numbers still follow later arrays."""
    arrays = as_floats(**named)
    if all(isinstance(value, int | float) for value in named.values()):
        return [jnp.asarray(float(value)) for value in named.values()]
    return [jnp.asarray(array) for array in arrays]


def as_numbers(value: Any, name: str) -> Any:
    """An array of floats, integers or booleans, with NaN for whatever marks a missing value."""
    array: Any
    if isinstance(value, jax.Array):
        array = value
    elif isinstance(value, list | tuple) and is_traced(value):
        array = jnp.asarray(value)
    else:
        array = _on_host(value, name)
    kind = array.dtype.kind
    if kind in "mMcUST":
        what = "dates or durations" if kind in "mM" else "complex numbers"
        raise _not_numbers(name, "text" if kind in "UST" else what)
    return array


def same_rank(*arrays: Any) -> list[Any]:
    """With leading axes of length 1 added, as broadcasting would."""
    rank = max(map(np.ndim, arrays))
    return [a if a.ndim == rank else a.reshape((1,) * (rank - a.ndim) + a.shape) for a in arrays]


def require(holds: Any, message: str, **shown: Any) -> None:
    """Raise if `holds` is known to be false. Where it is traced, the caller must give NaN."""
    if not is_traced(holds) and not np.all(holds):
        got = ", ".join(f"{name} = {_brief(value)}" for name, value in shown.items())
        raise ValueError(f"{message} Got {got}." if got else message)


def known(array: Any) -> Any:
    """On the host unless traced, so that a check of a constant is not itself traced."""
    return array if is_traced(array) else np.asarray(array)


def _brief(value: Any) -> str:
    return np.array2string(np.asarray(value), threshold=8, separator=", ")


def _is_weak(value: Any) -> bool:
    return type(value) in (float, list, tuple) or getattr(value, "weak_type", False) is True


def _on_host(value: Any, name: str) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype != object:
        return value
    if hasattr(type(value), "toarray"):
        raise TypeError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    _check_columns(value, name)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"The rows of {name} must all have the same length.") from error
    if array.dtype == object:
        array = _from_objects(array, name)
    if isinstance(value, np.ma.MaskedArray):
        array = np.where(value.mask, np.nan, array)
    return array


def _check_columns(value: Any, name: str) -> None:
    """Frames turn dates and numbered categories into plain numbers, so look at their types."""
    columns = column_labels(value)
    places = [name] if columns is None else [f"Column {column!r} of {name}" for column in columns]
    for where, label in zip(places, column_types(value), strict=True):
        if label.startswith(("date", "time", "duration", "period")):
            raise _not_numbers(where, "dates or durations")
        if label.startswith(("categor", "enum", "dictionary")):
            raise _not_numbers(where, "categories")
        if label.startswith(("str", "large_string")):
            raise _not_numbers(where, "text")


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    kinds = set(map(type, array.flat))
    if any(issubclass(kind, str | bytes) for kind in kinds):
        raise _not_numbers(name, "text")
    missing = {kind for kind in kinds if kind.__name__ in ("NAType", "NoneType")}
    if missing:
        array = np.where(np.vectorize(lambda item: type(item) in missing)(array), np.nan, array)
    try:
        return array.astype(float)
    except (TypeError, ValueError) as error:
        found = ", ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"{name} must be an array of numbers, but holds: {found}.") from error


def _not_numbers(name: str, what: str) -> TypeError:
    return TypeError(f"{name} holds {what}, where real numbers are needed. {_REMEDIES[what]}")
