"""Pictures of what a fit leaves unexplained."""

from typing import Any

import jax
import numpy as np

import jaxreg
from jaxreg._inference.influence import Influence
from jaxreg._inputs.arrays import as_numbers
from jaxreg._inputs.frames import row_labels
from jaxreg._inputs.names import matched
from jaxreg._model.posterior import labels_of
from jaxreg.plot._canvas import (
    BLUE,
    ORANGE,
    Axes,
    axes,
    named,
    plain,
    points,
    positions,
    reference_line,
)


def residuals(
    fit: Any, X: Any = None, y: Any = None, *, against: Any = None, ax: Axes = None, **rows: Any
) -> Axes:
    """Standardized residuals against the fitted values, or against any other column.

    Args:
        fit: a posterior, or a formula's fit.
        X, y: as they were fitted, which a posterior needs. A formula's fit has its own.
        against: a value for each row, in the model or not. For a formula's fit, the name of one of
            its columns, or a whole column of the frame that was fitted.
        ax: the axes to draw on, by default new ones. They are returned.
        rows: any `weights=` or `mask=` that the posterior was fitted with.

    >>> x, y = [1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5]
    >>> ax = jaxreg.plot.residuals(jaxreg.fit(x, y), x, y)
    >>> print(ax.lines[0].get_xdata().round(2))
    [1.2 2.9 4.6 6.3]
    """
    found, _ = _diagnostics(fit, X, y, rows)
    values: Any
    if against is None:
        label, values = "fitted value", found.fitted
    else:
        if hasattr(fit, "design"):
            against = fit.design.beside_rows(against)
        label = getattr(against, "name", None) or "predictor"
        values = positions(against)
        if values.shape != found.fitted.shape:
            raise ValueError(f"against must have shape {found.fitted.shape}. Got {values.shape}.")
    ax = axes(ax, label, "standardized residual")
    points(ax, values, found.standardized, BLUE)
    reference_line(ax.axhline, 0)
    return ax


def qq(fit: Any, X: Any = None, y: Any = None, *, ax: Axes = None, **rows: Any) -> Axes:
    """Studentized residuals against the quantiles of the T distribution that they should follow.

    Args:
        fit: a posterior, or a formula's fit.
        X, y: as they were fitted, which a posterior needs. A formula's fit has its own.
        ax: the axes to draw on, by default new ones. They are returned.
        rows: any `weights=` or `mask=` that the posterior was fitted with.

    >>> x, y = [1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5]
    >>> jaxreg.plot.qq(jaxreg.fit(x, y), x, y).get_xlabel()
    'quantile of T on 1 df'
    """
    ordered = np.sort(_diagnostics(fit, X, y, rows)[0].studentized)
    ordered, df = ordered[~np.isnan(ordered)], float(named(fit)[0].df) - 1
    ax = axes(ax, f"quantile of T on {df:g} df", "studentized residual")
    points(
        ax,
        jaxreg.StudentT(df).quantile((np.arange(len(ordered)) + 0.5) / len(ordered)),
        ordered,
        BLUE,
    )
    reference_line(ax.axline, (0, 0), slope=1)
    return ax


def scale_location(fit: Any, X: Any = None, y: Any = None, *, ax: Axes = None, **rows: Any) -> Axes:
    """The size of the residuals against the fitted values. It is level if the variance is right.

    Args:
        fit: a posterior, or a formula's fit.
        X, y: as they were fitted, which a posterior needs. A formula's fit has its own.
        ax: the axes to draw on, by default new ones. They are returned.
        rows: any `weights=` or `mask=` that the posterior was fitted with.

    >>> x, y = [1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5]
    >>> jaxreg.plot.scale_location(jaxreg.fit(x, y), x, y).get_ylabel()
    '√|standardized residual|'
    """
    found, _ = _diagnostics(fit, X, y, rows)
    ax = axes(ax, "fitted value", "√|standardized residual|")
    size = np.sqrt(np.abs(found.standardized))
    points(ax, found.fitted, size, BLUE)
    reference_line(ax.axhline, np.nanmean(size))
    ax.set_ylim(bottom=0)
    return ax


def leverage(fit: Any, X: Any = None, y: Any = None, *, ax: Axes = None, **rows: Any) -> Axes:
    """Residuals against leverage, with Cook's distance as contours and its top three named.

    Args:
        fit: a posterior, or a formula's fit.
        X, y: as they were fitted, which a posterior needs. A formula's fit has its own.
        ax: the axes to draw on, by default new ones. They are returned.
        rows: any `weights=` or `mask=` that the posterior was fitted with.

    >>> x, y = [1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5]
    >>> ax = jaxreg.plot.leverage(jaxreg.fit(x, y), x, y)
    >>> print(ax.lines[0].get_xdata().round(2))
    [0.7 0.3 0.3 0.7]
    """
    found, labels = _diagnostics(fit, X, y, rows)
    ax = axes(ax, "leverage", "standardized residual")
    points(ax, found.leverage, found.standardized, BLUE)
    for i in np.argsort(-found.cooks_distance)[:3]:
        at = found.leverage[i], found.standardized[i]
        ax.annotate(
            plain(labels[i]), at, xytext=(4, 3), textcoords="offset points", fontsize="small"
        )
    y_limit = 1.2 * max(2.5, np.nanmax(np.abs(found.standardized)))
    ax.set(xlim=(0, 1.15 * np.nanmax(found.leverage)), ylim=(-y_limit, y_limit))
    post, h = named(fit)[0], np.linspace(0, min(ax.get_xlim()[1], 1), 200)[1:]
    for distance, style in ((0.5, ":"), (1, "--")):
        bound = np.sqrt(distance * (post.intercept + int(post.columns.sum())) * (1 - h) / h)
        if bound.min() < y_limit:
            ax.plot(
                np.r_[h, np.nan, h],
                np.r_[bound, np.nan, -bound],
                style,
                color=ORANGE,
                label=f"Cook's distance {distance}",
            )
            ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    reference_line(ax.axhline, 0)
    return ax


def added(
    fit: Any, X: Any = None, y: Any = None, *, candidate: Any, ax: Axes = None, **rows: Any
) -> Axes:
    """What the model leaves of the response, against what it leaves of a `candidate` column.

    The line's slope is the candidate's coefficient, were it added.

    Args:
        fit: a posterior, or a formula's fit.
        X, y: as they were fitted, which a posterior needs. A formula's fit has its own.
        candidate: a value for each row. For a formula's fit, it may be the name of any column of
            the frame.
        ax: the axes to draw on, by default new ones. They are returned.
        rows: any `weights=` or `mask=` that the posterior was fitted with.

    >>> x, y = [1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0]
    >>> ax = jaxreg.plot.added(jaxreg.fit(x, y), x, y, candidate=[0, 1, 0, 1, 1])
    >>> ax.get_legend_handles_labels()[1]
    ['slope 1, se 0.5']
    """
    post, X, y, rows, _ = _own_data(fit, X, y, rows)
    if hasattr(fit, "design"):
        candidate = fit._beside_rows(candidate)
    name, z = getattr(candidate, "name", None) or "candidate", as_numbers(candidate, "candidate")
    left = jaxreg.influence(post, X, y, **rows)
    if z.shape != np.shape(y):
        raise ValueError(f"candidate must have shape {np.shape(y)}. Got {z.shape}.")
    X = matched(X, labels_of(post).predictors, "X")
    test = jaxreg.added(post, X, y, z, **rows)
    if not test.ok.all():
        raise ValueError(
            f"{name!r} cannot be added ({jaxreg.Status(int(test.status[0])).name}). Choose a "
            "column with a value in each fitted row, that the model's own do not already span."
        )
    of_z = jaxreg.fit(X, z, intercept=post.intercept, columns=post.columns, **rows)
    own, counts = jaxreg.influence(of_z, X, z, **rows), ~np.isnan(np.asarray(left.standardized))
    ax = axes(ax, f"{name}, given the model", "response, given the model")
    points(ax, np.asarray(own.residual)[counts], np.asarray(left.residual)[counts], BLUE)
    slope, se = float(test.coef[0]), float(test.se[0])
    ax.axline((0, 0), slope=slope, color=ORANGE, label=f"slope {slope:.3g}, se {se:.2g}")
    reference_line(ax.axhline, 0)
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def _diagnostics(fit: Any, X: Any, y: Any, rows: dict[str, Any]) -> tuple[Influence, Any]:
    """And a label for each row."""
    post, X, y, rows, labels = _own_data(fit, X, y, rows)
    found = jax.device_get(jaxreg.influence(post, X, y, **rows))
    return found, range(len(found.fitted)) if labels is None else labels


def _own_data(fit: Any, X: Any, y: Any, rows: dict[str, Any]) -> tuple[Any, ...]:
    """The posterior, `X`, `y`, any weights or mask, and any labels of the rows."""
    post, labels = named(fit)[0], row_labels(y)
    if hasattr(fit, "design"):
        if X is not None or y is not None or rows:
            raise TypeError("A formula's fit has its own data. For another column, pass against=.")
        X, y, labels, rows = (
            fit.design.X,
            fit.design.y,
            fit.design.rows,
            {"weights": fit.design.weights},
        )
    return post, X, y, rows, labels
