"""SciPy's tails of T and F, in float64, for a few numbers that are not traced.

Compiling ours takes a third of a second for each shape. These have the same arguments, and raise
`OutOfReach` where ours are the more accurate or the quicker.
"""

from typing import Any

import numpy as np
lazy from scipy import special

MOST_POINTS = 1024
MOST_DF = 1e7
LEAST_AREA = 1e-280  # only a log can go much further


class OutOfReach(Exception):
    """The compiled kernel must answer."""


def sf(t: Any, df: Any) -> Any:
    if (np.isfinite(t) & (np.abs(t) > 1e100)).any():  # SciPy squares it
        raise OutOfReach
    _check_reach(t, df)
    return special.stdtr(df, -t)


def log_sf(t: Any, df: Any) -> Any:
    beyond = _with_digits(sf(np.abs(t), df))
    return np.where(t > 0, np.log(beyond), np.log1p(-beyond))


def isf(p: Any, df: Any) -> Any:
    """By the beta variable and its complement, since `stdtrit` loses digits beside the median."""
    _check_reach(p, df)
    outside = 2 * np.minimum(p, 1 - p)
    if (outside < 1e-50).any():
        raise OutOfReach
    ratio = special.betainccinv(0.5, df / 2, outside) / special.betaincinv(df / 2, 0.5, outside)
    return np.copysign(np.sqrt(df * ratio), 0.5 - p)


def f_area(f: Any, df1: Any, df2: Any) -> tuple[Any, Any]:
    """The upper tail and its log."""
    _check_reach(f, df2)
    upper = _with_digits(special.fdtrc(df1, df2, f))
    return upper, np.where(upper < 0.5, np.log(upper), np.log1p(-special.fdtr(df1, df2, f)))


def _with_digits(area: Any) -> Any:
    if (area < LEAST_AREA).any():
        raise OutOfReach
    return area


def _check_reach(point: Any, df: Any) -> None:
    """On 1 df SciPy has a formula of its own, which loses five digits beside the median."""
    if np.broadcast(point, df).size > MOST_POINTS or ((df <= 1) | (df > MOST_DF)).any():
        raise OutOfReach
