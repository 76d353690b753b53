"""The functions that a formula can call: formulaic's, with checks and a few corrections."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxreg._inputs.data import MAX_PREDICTORS
from jaxreg._optional import optional
from jaxreg._report.table import listing
from jaxreg.formula._columns import pd

transforms = optional("formulaic.transforms", "formula")

_HABITS_FROM_R = {
    "factor": "C(g)",
    "relevel": "C(g, contr.treatment(base='b'))",
    "offset": "I(y - known) ~ x",
    "ns": "cr(x, df=3, constraints='center')",
    "ifelse": "np.where(x > 0, a, b)",
    "cut": "pd.cut(x, [0, 5, 10])",
}


@dataclasses.dataclass(frozen=True)
class C:
    """Values that are to be levels, whatever their type. The arguments are formulaic's."""

    data: Any
    contrasts: Any = None
    _: dataclasses.KW_ONLY
    levels: Iterable[Any] | None = None
    spans_intercept: bool = True


@transforms.stateful_transform
def poly(x: Any, degree: int = 1, raw: bool = False, _state: Any = None) -> Any:
    if np.ndim(degree) or degree % 1 or degree < 1:
        raise ValueError("its degree must be a whole number from 1 up, as in poly(x, 2)")
    _check_width(degree)
    if not _state and degree >= (distinct := len(pd.unique(np.asarray(x)))):
        raise ValueError(
            f"a degree of {degree} needs more than {distinct} distinct values. Lower the degree"
        )
    _state["degree"] = degree
    return transforms.poly(x, int(degree), raw, _state=_state)


@transforms.stateful_transform
def bs(x: Any, df: Any = None, knots: Any = None, *more: Any, _state: Any, **options: Any) -> Any:
    _check_width(df, knots)
    knots = None if knots is None else sorted(knots)
    is_learning = not _state
    basis = transforms.basis_spline(x, df, knots, *more, _state=_state, **options)
    ends = _state["lower_bound"], _state["upper_bound"]
    if is_learning and (outside := [k for k in knots or () if not ends[0] <= k <= ends[1]]):
        raise ValueError(
            f"it has {listing(outside, 'knot')} outside its range, {ends[0]:g} to {ends[1]:g}. "
            "Move the knots, or set lower_bound= and upper_bound="
        )
    return basis


def _cubic(
    spline: Any, x: Any, df: Any = None, knots: Any = None, *more: Any, **options: Any
) -> Any:
    _check_width(df, knots)
    return spline(x, df, knots, *more, **options)


@transforms.stateful_transform
def cr(x: Any, *arguments: Any, _state: Any, **options: Any) -> Any:
    return _cubic(transforms.natural_cubic_spline, x, *arguments, _state=_state, **options)


@transforms.stateful_transform
def cc(x: Any, *arguments: Any, _state: Any, **options: Any) -> Any:
    return _cubic(transforms.cyclic_cubic_spline, x, *arguments, _state=_state, **options)


def exp10(x: Any) -> Any:
    return 10.0**x


def _check_width(df: Any, knots: Any = None) -> None:
    if (width := df or np.size(knots)) > MAX_PREDICTORS:
        raise ValueError(
            f"it needs at least {width:,} columns, and the limit is {MAX_PREDICTORS:,}"
        )


TRANSFORMS = transforms.TRANSFORMS | {"C": C, "exp10": exp10, "pd": pd}
TRANSFORMS |= {"poly": poly, "bs": bs, "cr": cr, "cs": cr, "cc": cc}


def advice_for(function: str) -> str:
    """For a function that is not there."""
    if function in _HABITS_FROM_R:
        return f"For R's {function}, write {_HABITS_FROM_R[function]}."
    if hasattr(np, function):
        return f"Write np.{function}."
    return f"Pass your own as context={{{function!r}: {function}}}."
