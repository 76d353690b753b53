"""Whether the rounding of a new frame's narrow columns, such as float32 ones, spoils a prediction.

A transform can hide it: `center(t)` is small, though `t` was rounded as a large number is. So each
narrow column is moved by half a step of its own type, and the terms are worked out again.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxreg._least_squares.accuracy import STANDARD_ERRORS


def neighbours(values: np.ndarray, eps: float, fitted: np.ndarray) -> list[np.ndarray]:
    """The least and the most that each value can have been before it was rounded to `eps`."""
    mantissa, exponent = np.frexp(values)
    step = np.ldexp(eps, exponent - 1)
    # Where a type can hold fractions, whole numbers and halves are no accident of rounding.
    is_short = (values % 1 == 0) | (mantissa % np.sqrt(eps) == 0)
    half = np.where(is_short & (step <= 1), 0, step / 2)
    # A spline refuses values outside the range of the fit.
    least, most = np.minimum(values, fitted.min()), np.maximum(values, fitted.max())
    return [np.maximum(values - half, least), np.minimum(values + half, most)]


def check_rounding(post: Any, law: Any, changes: Iterable[tuple[str, np.ndarray]]) -> None:
    """`changes` are a column's name, and how far its rounding can have moved the rows of `X`."""
    for name, change in changes:
        slopes = slice(int(post.intercept), None)
        coef, loc = np.asarray(post.coef, float)[slopes], np.abs(np.asarray(law.loc))
        spread = np.asarray(post.beta.scale_matrix, float)[slopes, slopes]
        moved = np.abs(change @ coef) + np.sqrt(np.abs(((change @ spread) * change).sum(1)))
        # An exact fit has no scale, so it is held to a thousandth of the response's spread.
        scale = law.scale if post.ok else np.sqrt(post.moments.covariance[-1, -1]) / 50
        if (moved / 2 > STANDARD_ERRORS * np.asarray(scale) + np.spacing(loc)).any():
            raise ValueError(
                f"float32 is too coarse for this answer: the rounding of column {name!r} is not "
                "small beside the prediction's scale. Pass the column in float64, as it was "
                "before it was rounded. If its values are exact, convert it with .astype(float)."
            )
