"""The rows of a regression: checked as callers pass them, then rounded for the device."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxreg._arithmetic.double import Double
from jaxreg._inputs.arrays import as_numbers, floating_type, known, require, rounded_to
from jaxreg._inputs.digits import (
    Digits,
    eps_of,
    in_two_words,
    is_wider,
    on_host,
    origin_of,
    shifted,
)
from jaxreg._inputs.frames import Names, check_row_labels, column_labels, column_names
from jaxreg._inputs.names import matched
from jaxreg._jax.records import is_traced
from jaxreg._jax.transfers import staged

MAX_PREDICTORS = 5000
MAX_WIDE_PREDICTORS = 2_000_000  # under a diagonal prior, with at most `MAX_PREDICTORS` rows


class Labels(NamedTuple):
    """The names of the columns of `X`, and of those of a `y` that has columns."""

    predictors: Names | None = None
    responses: Names | None = None


class Data(NamedTuple):
    """Rows in one floating type. `digits`, of `X` and of `y`, is None if all are plain float64."""

    X: Float[Array, "n p"]
    y: Float[Array, "n ..."]
    weights: Float[Array, " n"] | None
    mask: Shaped[Array, " n"] | None
    digits: tuple[Digits, Digits] | None = None

    def row_weights(self, xp: Any = jnp) -> Any:
        """Mask and weights in one. A traced mask that is not all 0 or 1 gives NaN."""
        weights, mask = (a if a is None else xp.asarray(a) for a in (self.weights, self.mask))
        if mask is None or (weights is None and mask.dtype == bool):
            return weights if mask is None else mask
        if weights is None:
            weights = xp.ones((), self.X.dtype)
        elif weights.ndim != mask.ndim:
            weights, mask = (a if a.ndim == 2 else a[:, None] for a in (weights, mask))
        if mask.dtype == bool:
            return xp.where(mask, weights, 0)
        return xp.where(mask == 0, 0, xp.where(mask == 1, weights, np.nan))


class Given(NamedTuple):
    """Checked rows that still have all their digits, and the type that they will be fitted in."""

    rows: Data
    dtype: np.dtype
    eps: tuple[np.ndarray, np.ndarray]  # see `eps_of`
    labels: Labels

    def rounded(self, shift: bool) -> Data:
        """Only a model with an intercept can be `shift`ed."""
        rows, dtype = self.rows, self.dtype
        if dtype == np.float64 and not any(eps.any() for eps in self.eps):
            return rows._replace(X=rounded_to(rows.X, dtype), y=rounded_to(rows.y, dtype))
        counts = None if is_traced(rows[2:4]) else rows.row_weights(np)
        counts = counts.any(1) if counts is not None and counts.ndim == 2 else counts

        def narrowed(values: Any, eps: np.ndarray) -> tuple[Any, Digits]:
            can_shift = shift and is_wider(values, dtype)
            origin = origin_of(values.reshape(len(values), len(eps)), counts) if can_shift else None
            return _narrowed(values, eps, dtype, origin)

        (X, of_X), (y, of_y) = map(narrowed, rows[:2], self.eps, strict=True)
        return rows._replace(X=X, y=y, digits=(of_X, of_y))


def as_given(
    X: Any,
    y: Any,
    weights: Any = None,
    mask: Any = None,
    *,
    like: Labels | None = None,
    may_be_wide: bool = False,
) -> Given:
    """Frames are matched by name to the columns that they are to be `like`."""
    if X is None or y is None:
        raise TypeError("X and y must be arrays. For no predictors, pass X of shape (n, 0).")
    check_row_labels(X=X, y=y, weights=weights, mask=mask)
    if like is not None:
        X = matched(X, like.predictors, "X")
        y = matched(y, like.responses, "y") if column_labels(y) else y
    if column_labels(y):
        weights, mask = (
            matched(own, column_names(y), name) if column_labels(own) else own
            for name, own in (("weights", weights), ("mask", mask))
        )
    named = {"X": X, "y": y} | ({} if weights is None else {"weights": weights})
    arrays = {name: as_numbers(value, name) for name, value in named.items()}
    dtype = floating_type(*zip(named.values(), arrays.values(), strict=True))
    rows = Data(
        arrays["X"],
        arrays["y"],
        None if weights is None else rounded_to(arrays["weights"], dtype),
        None if mask is None else _as_mask(mask),
    )
    _check_shapes(rows)
    if rows.X.ndim == 2:
        check_width(rows.X.shape[1], may_be_wide and len(rows.X) <= MAX_PREDICTORS)
    return Given(
        rows._replace(X=rows.X[:, None]) if rows.X.ndim == 1 else rows,
        dtype,
        (eps_of(X, rows.X), eps_of(y, rows.y)),
        Labels(column_names(X), column_names(y) if rows.y.ndim == 2 else None),
    )


def check_width(p: int, may_be_wide: bool = False) -> None:
    if p > (MAX_WIDE_PREDICTORS if may_be_wide else MAX_PREDICTORS):
        raise ValueError(
            f"X has {p:,} columns, and the limit is {MAX_PREDICTORS:,}. Its rows must be the "
            f"observations. With at most {MAX_PREDICTORS:,} rows, fit takes up to "
            f"{MAX_WIDE_PREDICTORS:,} columns under Ridge or a diagonal Conjugate prior."
        )


def _check_shapes(rows: Data) -> None:
    X, y = rows.X, rows.y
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
    for name, column in (("weights", rows.weights), ("mask", rows.mask)):
        if column is not None and column.shape not in ((n,), y.shape):
            also = f", or {y.shape} for each response's own" if y.ndim == 2 else ""
            raise ValueError(
                f"{name} must have one entry for each row, so shape ({n},){also}. "
                f"Got {column.shape}."
            )


def as_new_rows(
    X_new: Any, p: int, names: Names | None, dtype: np.dtype, centre: Double | None
) -> tuple[Float[Array, "r p"], Digits | None]:
    """For a fit in `dtype`. Wider rows are measured from its `centre`, if that can be seen.

    Host rows are copied, since draws will read them after the caller may have changed its own.
    """
    X_new = matched(X_new, names, "X_new")
    X = None if X_new is None else as_numbers(X_new, "X_new")
    if X is None or (X.shape[1:] != (p,) and not (X.ndim == p == 1)):
        shape = () if X is None else X.shape
        hint = " For one row, pass [X_new]." if shape == (p,) or not shape else ""
        hint = " Leave out the intercept's column." if shape[-1:] == (p + 1,) else hint
        raise ValueError(f"X_new must have shape (rows, {p}), as X had. Got {shape}.{hint}")
    X, eps = X[:, None] if X.ndim == 1 else X, eps_of(X_new, X)
    origin = None
    if is_wider(X, dtype):
        origin = origin_of(X) if centre is None or is_traced(centre) else on_host(centre).ravel()
    rows, digits = _narrowed(X, eps, dtype, origin)
    if isinstance(X, np.ndarray) and np.may_share_memory(rows, X):
        rows = staged(rows, dtype)
    return rows, digits if dtype != np.float64 or eps.any() else None


def _narrowed(values: Any, eps: np.ndarray, dtype: np.dtype, origin: Any) -> tuple[Any, Digits]:
    """A column that came in a narrow type has been rounded already, so it is not shifted."""
    own_eps = np.maximum(eps, np.finfo(dtype).eps).astype(dtype)
    if origin is None:
        return rounded_to(values, dtype), Digits(in_two_words(np.zeros(len(eps)), dtype), own_eps)
    columns, words = shifted(values.reshape(len(values), len(eps)), origin * (eps == 0), dtype)
    return columns.reshape(values.shape), Digits(words, own_eps)


def _as_mask(mask: Any) -> Any:
    values = as_numbers(mask, "mask")
    if values.dtype == bool or is_traced(values):
        return values
    values = known(values)
    message = "mask must be True for each row to keep and False for the rest, not row numbers."
    require((values == 0) | (values == 1), message, mask=values)
    return values == 1
