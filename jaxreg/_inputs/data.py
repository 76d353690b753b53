"""Checks of the shapes, types and options that callers pass."""

from __future__ import annotations

import collections
import itertools
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreg._inputs.arrays import as_floats, as_numbers, known, require
from jaxreg._jax.records import is_traced

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Shaped

MAX_PREDICTORS = 5000


class Data(NamedTuple):
    X: Float[Array, "n p"]
    y: Float[Array, "n ..."]
    weights: Float[Array, " n"] | None
    mask: Shaped[Array, " n"] | None

    def row_weights(self, xp: Any = jnp) -> Shaped[Array, " n"] | None:
        """Mask and weights in one. A traced mask that is not all 0 or 1 gives NaN."""
        if self.mask is None:
            return self.weights
        if self.weights is None and self.mask.dtype == bool:
            return self.mask
        weights = xp.ones((), self.X.dtype) if self.weights is None else self.weights
        if self.mask.dtype == bool:
            return xp.where(self.mask, weights, 0)
        return xp.where(self.mask == 0, 0, xp.where(self.mask == 1, weights, np.nan))


def as_data(X: Any, y: Any, weights: Any = None, mask: Any = None) -> Data:
    if X is None or y is None:
        raise TypeError("X and y must be arrays. For no predictors, pass X of shape (n, 0).")
    check_row_labels(X=X, y=y, weights=weights, mask=mask)
    X, y, weights = as_floats(X=X, y=y, weights=weights)
    if not y.ndim:
        raise ValueError(
            "y must have an entry for each row. For one row, pass x[None] and y[None]."
        )
    if X.ndim not in (1, 2) or y.ndim not in (1, 2):
        raise ValueError(
            f"X must have shape (n, p) or (n,), and y (n,) or (n, m). Got {X.shape} and {y.shape}. "
            "For a batch of data sets, use jax.vmap, as in jax.vmap(jaxreg.fit)(X, y)."
        )
    n = len(X)
    if len(y) != n:
        hint = " Pass X.T." if X.shape[-1] == len(y) else " Pass y.T." if y.shape[-1] == n else ""
        raise ValueError(
            f"X and y must have a row for each observation. Got {X.shape} and {y.shape}.{hint}"
        )
    if y.shape[1:] == (0,):
        raise ValueError(f"y must have at least one column. Got shape {y.shape}.")
    X = X[:, None] if X.ndim == 1 else X
    if X.shape[1] > MAX_PREDICTORS:
        raise ValueError(
            f"X has {X.shape[1]:,} columns, and the limit is {MAX_PREDICTORS:,}. "
            "Its rows must be the observations."
        )
    mask = None if mask is None else _as_mask(mask)
    for name, column in (("weights", weights), ("mask", mask)):
        if column is not None and column.shape != (n,):
            raise ValueError(
                f"{name} must have one entry for each row, so shape ({n},). Got {column.shape}."
            )
    return Data(X, y, weights, mask)


def as_new_rows(X_new: Any, p: int) -> Float[Array, "r p"]:
    (X,) = as_floats(X_new=X_new)
    if X is None or (X.shape[1:] != (p,) and not (X.ndim == p == 1)):
        shape = np.shape(X)
        hint = " For one row, pass [X_new]." if shape == (p,) or not shape else ""
        hint = " Leave out the intercept's column." if shape[-1:] == (p + 1,) else hint
        raise ValueError(f"X_new must have shape (rows, {p}), as X had. Got {shape}.{hint}")
    return X[:, None] if X.ndim == 1 else X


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


def coefficient_names(names: Any, p: int, intercept: bool) -> list[str]:
    """From names of the predictors or of all the coefficients. By default x1, x2 and so on."""
    if names is None:
        names = [f"x{j + 1}" for j in range(p)]
    labels = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(labels) not in (p, p + intercept):
        also = f", or {p + 1} with the intercept first" * intercept
        raise ValueError(f"names must have {p} entries, one a predictor{also}. Got {len(labels)}.")
    return ["Intercept"] * (p + intercept - len(labels)) + labels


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


def column_names(X: Any) -> Sequence[str] | None:
    names = getattr(X, "column_names" if hasattr(X, "num_rows") else "columns", None)  # Arrow's
    return None if names is None else [str(name) for name in names]


def _as_mask(mask: Any) -> Any:
    values = as_numbers(mask, "mask")
    if values.dtype == bool or is_traced(values):
        return values
    values = known(values)
    message = "mask must be True for each row to keep and False for the rest, not row numbers."
    require((values == 0) | (values == 1), message, mask=values)
    return values == 1


def check_row_labels(**named: Any) -> None:
    """Rows pair up by position, which pandas labels that differ call into doubt."""
    labelled = {name: value.index for name, value in named.items() if hasattr(value, "iloc")}
    for (first, labels), (name, index) in itertools.pairwise(labelled.items()):
        if len(index) == len(labels) and not index.equals(labels):
            raise ValueError(
                f"{first} and {name} have different row labels, or the same in different orders. "
                f"Match them by label with {first}.align({name}, join='inner', axis=0), or by "
                f"position with .to_numpy()."
            )
