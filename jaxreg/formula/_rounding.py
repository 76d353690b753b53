"""What the rounding of narrow columns, such as float32 ones, does to the terms made from them.

A transform can hide it: `center(t)` is small, though `t` was rounded as a large number is.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

import jaxreg
from jaxreg._jax.records import is_traced
from jaxreg._least_squares.accuracy import STANDARD_ERRORS
from jaxreg.formula._columns import Columns, as_floats, kind_of, pd
lazy from jaxreg.formula._design import Design  # which imports this module


def inherited_eps(made: np.ndarray, names: Iterable[str], table: Columns, rows: Any) -> np.ndarray:
    """Of columns `made` from those named, which keep their rounding beside their spread."""

    def size_over_spread(values: np.ndarray) -> np.ndarray:
        spread = values.std(0)
        return np.hypot(values.mean(0) / np.where(spread > 0, spread, np.inf), 1)

    eps = np.zeros(made.shape[1])
    for name in table.eps.keys() & names:
        values = table.series[name].to_numpy()[rows]
        if len(values := values[~np.isnan(values)]):
            kept = size_over_spread(values) / size_over_spread(made)
            eps = np.maximum(eps, table.eps[name] * np.maximum(kept, 1))
    return eps


def check_rounding(post: Any, law: Any, design: Design, new: Columns, X: np.ndarray) -> None:
    """Raise if the rounding of `new`, which was encoded as `X`, shows beside the scale of `law`."""
    if new.eps:
        with jax.ensure_compile_time_eval():  # the frame is concrete even under the caller's jit
            _check(post, jaxreg.predict_mean(post, X) if is_traced(law) else law, design, new, X)


def _check(post: Any, law: Any, design: Design, new: Columns, X: np.ndarray) -> None:
    slopes = slice(int(post.intercept), None)
    coef, loc = np.asarray(post.coef, float)[slopes], np.abs(np.asarray(law.loc))
    factor = np.asarray(post.beta.factor, float)[slopes] if post.ok else np.zeros((len(coef), 1))
    scale = np.asarray(law.marginals.scale if hasattr(law, "marginals") else law.scale)
    if not post.ok:  # an exact fit has no scale, so it is held to a thousandth of the spread of y
        scale = design.y.std() / 50

    def effect(change: np.ndarray) -> np.ndarray:
        return np.abs(change @ coef) + np.linalg.norm(change @ factor, axis=1)

    _check_effect(effect, loc, scale, design, new, X)


def check_rounding_in_groups(
    coef: np.ndarray, se: np.ndarray, law: Any, design: Design, new: Columns, X: np.ndarray
) -> None:
    """The same, where each row has its own `coef` and `se`."""
    coef, se = coef[:, design.intercept :], se[:, design.intercept :]

    def effect(change: np.ndarray) -> np.ndarray:
        return np.abs((change * coef).sum(1)) + (np.abs(change) * se).sum(1)

    _check_effect(effect, np.abs(np.asarray(law.loc)), np.asarray(law.scale), design, new, X)


def _check_effect(
    effect: Callable[[np.ndarray], np.ndarray],
    loc: Any,
    scale: Any,
    design: Design,
    new: Columns,
    X: np.ndarray,
) -> None:
    for name, moved in _with_neighbours(design, new):
        try:
            change = design.encode(moved) - X
        except ValueError:  # as a factor, the column has no neighbours
            continue
        if (effect(change) / 2 > STANDARD_ERRORS * scale + np.spacing(loc)).any():
            raise ValueError(
                f"float32 is too coarse for this answer: the rounding of column {name!r} is not "
                "small beside the prediction's scale. Pass the column in float64, as it was "
                "before it was rounded. If its values are exact, convert it with .astype(float)."
            )


def _with_neighbours(design: Design, new: Columns) -> Iterator[tuple[str, Columns]]:
    """With each narrow column in turn at the least, and at the most, that it can have been."""
    for name, eps in new.eps.items():
        if kind_of(design.table.series[name]) not in ("number", "integer"):
            continue
        values, fitted = as_floats(new.series[name]).to_numpy(), design.beside_rows(name)
        mantissa, exponent = np.frexp(values)
        step = np.ldexp(eps, exponent - 1)
        # Where a type can hold fractions, whole numbers and halves are no accident of rounding.
        is_short = (np.round(values) == values) | (np.ldexp(mantissa, _short_bits(eps)) % 1 == 0)
        half = np.where(is_short & (step <= 1), 0, step / 2)
        # A spline refuses values outside the range of the fit.
        least = np.where(values >= fitted.min(), fitted.min(), -np.inf)
        most = np.where(values <= fitted.max(), fitted.max(), np.inf)
        for moved in (values - half, values + half) if half.any() else ():
            series = new.series | {name: pd.Series(np.clip(moved, least, most))}
            yield name, dataclasses.replace(new, series=series)


def _short_bits(eps: float) -> int:
    """Few enough of a type's bits that a rounded value seldom has no others."""
    return int(-np.log2(eps)) // 3
