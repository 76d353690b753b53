"""Comparing fits of one response."""

import itertools
from typing import Any

import jax
import numpy as np
from scipy.linalg import solve_triangular

import jaxreg
from jaxreg._model.posterior import as_reference
from jaxreg._report.table import Table
from jaxreg.formula._design import Design
from jaxreg.formula._fit import Fit
from jaxreg.formula._tables import labels

_ROUNDINGS = 64 * np.finfo(float).eps


def compare(first: Fit, second: Fit, *others: Fit) -> Any:
    """The F test of the smaller of two nested fits within the larger, or a table of several.

    The fits may come in any order. The table has a row for each, from the smallest up, with its
    AIC and BIC. Where a fit contains the one above, it has the test of that step, against the
    residual of the largest fit that contains both, as in R.

    Args:
        first, second: results of `fit` under the reference prior, with the same rows, response and
            weights.
        others: more such fits. With any, the result is the table.

    >>> frame = {"y": [1.0, 3.5, 4.0, 7.0], "x": [1, 2, 3, 4]}
    >>> line, flat = (jaxreg.formula.fit(formula, frame) for formula in ("y ~ x", "y ~ 1"))
    >>> print(np.array(jaxreg.formula.compare(flat, line).p_value).round(3))
    0.03
    """
    if not all(isinstance(fitted, Fit) for fitted in (first, second, *others)):
        raise TypeError("compare takes results of jaxreg.formula.fit, as in compare(small, large).")
    fits = sorted((first, second, *others), key=lambda fitted: fitted.design.aliasing.kept.sum())
    for fitted in fits:
        as_reference(fitted, "compare")
        _check_same_data(fits[0].design, fitted.design)
    if others:
        return _table(fits)
    small, large = fits
    L = _restrictions(small.design, large.design)
    if L is None:
        raise ValueError(
            f"{small.formula!r} is not a restriction of {large.formula!r}. Compare models that are "
            "not nested by leave_one_out, or by jaxreg.log_bayes_factor."
        )
    if not len(L):
        raise ValueError(
            f"{small.formula!r} and {large.formula!r} are the same model, written in two ways, so "
            "there is nothing to test."
        )
    return jaxreg.f_test(large.posterior, L=L)


def _check_same_data(a: Design, b: Design) -> None:
    if not a.rows.equals(b.rows):
        differing = sorted({*a.predictors} ^ {*b.predictors})
        gaps = f", without the rows that have missing values in {differing}" if differing else ""
        raise ValueError(
            f"The fits are on different rows ({len(a.rows):,} and {len(b.rows):,}), or in "
            f"different orders. Fit both to one frame{gaps}."
        )
    if not (np.array_equal(a.y, b.y) and np.array_equal(a.weights, b.weights)):  # type: ignore[arg-type]
        raise ValueError("The fits must have the same response and weights.")


def _table(fits: list[Fit]) -> Table:
    steps, notes = [[np.nan] * 4], []
    for at, (small, large) in enumerate(itertools.pairwise(fits), 1):
        L = _restrictions(small.design, large.design)
        if L is None or not len(L):
            relation = "does not contain" if L is None else "is the same model as"
            notes.append(f"{large.formula} {relation} the one above, so it has no test")
            steps.append([np.nan] * 4)
            continue
        larger = (
            one for one in fits[:at:-1] if _restrictions(large.design, one.design) is not None
        )
        post, largest = large.posterior, next(larger, large).posterior
        mean_sq = float(jaxreg.f_test(post, L=L).statistic) * float(post.s) ** 2
        F = mean_sq / float(largest.s) ** 2 if largest.ok else np.nan
        log_p = float(jaxreg.F(len(L), largest.df).log_sf(F))
        steps.append([len(L), len(L) * mean_sq, F, np.exp(log_p)])
    found = [jax.device_get(jaxreg.fit_statistics(fitted.posterior)) for fitted in fits]
    columns = {
        "formula": labels(fitted.formula for fitted in fits),
        "residual_df": np.array([fitted.posterior.df for fitted in fits]),
        "rss": np.array([one.residual_deviance for one in found]),
        "aic": np.array([one.aic for one in found]),
        "bic": np.array([one.bic for one in found]),
        **dict(zip(("df", "sum_sq", "F", "p"), np.transpose(steps), strict=True)),
    }
    title = f"{len(fits)} fits to {len(fits[0].design.y):,} rows"
    return Table(title, columns, notes, {"aic": -1, "bic": -1}, ["p"])


def _restrictions(small: Design, large: Design) -> np.ndarray | None:
    """The `L` for which `L @ β = 0` leaves the smaller model, if there is one."""
    inner, outer = (one.with_intercept(one.X)[:, one.aliasing.kept] for one in (small, large))
    k, both = outer.shape[1], np.column_stack([outer, inner])
    sizes, centre = np.linalg.norm(both, axis=0), np.zeros(both.shape[1])
    if large.intercept:
        centre[1:] = both[:, 1:].mean(0)
    R = np.linalg.qr(both - centre, mode="r")
    coordinates, left = R[:k, k:].copy(), np.linalg.norm(R[k:, k:], axis=0)
    # Another basis, such as powers of the year, rebuilds a column from large parts that cancel.
    parts = sizes[k:] + sizes[:k] @ np.abs(solve_triangular(R[:k, :k], coordinates))
    if (left > 1e-10 * np.linalg.norm(coordinates, axis=0) + _ROUNDINGS * parts).any():
        return None
    # In the orthonormal basis, so that correlated columns cost the restriction no digits.
    coordinates += np.outer(R[:k, 0], centre[k:])
    beyond = np.linalg.qr(coordinates, mode="complete")[0][:, inner.shape[1] :]
    L = np.zeros((beyond.shape[1], len(large.layout.names)))
    L[:, large.aliasing.kept] = beyond.T @ (R[:k, :k] + np.outer(R[:k, 0], centre[:k]))
    return L
