"""Pictures of a posterior."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxreg
from jaxreg._inference.robust import fit_of
from jaxreg._inputs.data import as_given
from jaxreg._inputs.formula_fits import unwrapped
from jaxreg._inputs.frames import column_names
from jaxreg._model.marginals import as_scalar_level
from jaxreg._model.posterior import labels_of, n_coefficients, n_predictors
from jaxreg._report.table import tail_area
from jaxreg.plot._canvas import (
    BLUE,
    ORANGE,
    Axes,
    axes,
    label_rows,
    named,
    percent,
    points,
    position,
    positions,
    reference_line,
)


def line(fit: Any, x: Any = None, y: Any = None, *, level: float = 0.95, ax: Axes = None) -> Axes:
    """The data, the fitted line, and the bands for the line and for a new observation of weight 1.

    Args:
        fit: a posterior with one predictor, or the fit of a formula in one column of numbers or
            dates, which may be any function of it.
        x, y: the data, which a posterior needs. A formula's fit has its own.
        level: the mass in the bands.
        ax: the axes to draw on, by default new ones. They are returned.

    >>> x, y = [1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5]
    >>> ax = jaxreg.plot.line(jaxreg.fit(x, y), x, y, level=0.9)
    >>> ax.get_legend_handles_labels()[1]
    ['90% for a new observation', '90% for the mean', 'fitted']
    """
    post = named(fit)[0]
    if hasattr(fit, "design"):
        if (swept := fit.design.sweep(200)) is None:
            raise ValueError(
                "line needs a formula in one column of numbers or dates. Try plot.forest."
            )
        name, response, y = swept.name, fit.design.response, fit.design.y
        X = fit.design.encode({name: swept})
        x, grid = positions(fit.design.beside_rows(name)), positions(swept)
    else:
        if n_predictors(post) != 1 or x is None or y is None:
            raise ValueError("line needs a fit of one predictor, and its data: line(post, x, y).")
        given = as_given(x, y, like=labels_of(post))
        name = (given.labels.predictors or labels_of(post).predictors or ["x"])[0]
        response = (column_names(y) or ["y"])[0]
        x, y = (np.ravel(array).astype(float) for array in given.rows[:2])
        X = grid = np.linspace(np.nanmin(x), np.nanmax(x), 200)
    ax, mean = axes(ax, name, response), jaxreg.predict_mean(post, X)
    for law, alpha, what in (
        (jaxreg.predict(post, X), 0.12, "a new observation"),
        (mean, 0.35, "the mean"),
    ):
        ax.fill_between(
            grid,
            *law.interval(level),
            color=BLUE,
            alpha=alpha,
            lw=0,
            label=f"{percent(level)} for {what}",
        )
    ax.plot(grid, mean.loc, color=BLUE, label="fitted")
    points(ax, x, y)
    ax.legend(frameon=False)
    return ax


def forest(
    fit: Any,
    *,
    names: Sequence[str] | None = None,
    level: float = 0.95,
    intercept: bool = False,
    ax: Axes = None,
) -> Axes:
    """Each slope, and the intercept if asked, with its 50% and `level` intervals.

    Args:
        fit: a posterior, a formula's fit, or a sandwich of either.
        names: of the predictors, in place of the fit's own.
        level: the mass in the longer intervals.
        intercept: whether to show it beside the slopes.
        ax: the axes to draw on, by default new ones. They are returned.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> ax = jaxreg.plot.forest(post, names=["dose"], intercept=True)
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['Intercept', 'dose']
    """
    fit = unwrapped(fit)
    post, labels = named(fit_of(fit), names)
    shown = np.flatnonzero(_in_model(post))
    shown = shown[int(post.intercept and not intercept and len(shown) > 1) :]
    rows = np.arange(len(shown))
    ax = axes(ax, f"coefficient, with 50% and {percent(level)} intervals", rows=len(rows))
    for mass, width in ((level, 1.5), (0.5, 4)):
        ax.hlines(rows, *np.array(fit.interval(mass))[:, shown], color=BLUE, lw=width)
    ax.plot(np.asarray(post.coef)[shown], rows, "o", color=BLUE, mfc="white")
    reference_line(ax.axvline, 0)
    label_rows(ax, [labels[j] for j in shown])
    return ax


def density(
    fit: Any,
    coefficient: int | str,
    *,
    value: float = 0.0,
    names: Sequence[str] | None = None,
    level: float = 0.95,
    ax: Axes = None,
) -> Axes:
    """One coefficient's density, its interval, and the tails with less density than at `value`.

    Args:
        fit: a posterior, or a formula's fit.
        coefficient: its name, or its index, which counts any intercept.
        value: the one to test. The hatched tails hold its p-value.
        names: of the predictors, in place of the fit's own.
        level: the mass in the interval.
        ax: the axes to draw on, by default new ones. They are returned.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> jaxreg.plot.density(post, 1, value=1).get_legend_handles_labels()[1]
    ['95% interval', 'p = 0.132 for 1']
    """
    post, labels = named(fit, names)
    j = _fitted_position(coefficient, labels, post)
    law = jaxreg.StudentT(post.df, post.coef[j], post.se[j])
    centre, gap = float(law.loc), abs(float(law.loc) - value)
    half_width = 1.6 * (float(law.interval(max(level, 0.95))[1]) - centre)
    in_view = gap < 2 * half_width
    half_width = max(half_width, 1.1 * gap * in_view)
    ax = axes(ax, labels[j], "posterior density")

    def curve(start: Any, stop: Any) -> tuple[np.ndarray, np.ndarray]:
        grid = np.linspace(start, stop, 300)
        return grid, np.exp(law.log_prob(grid))

    ax.plot(*curve(centre - half_width, centre + half_width), color=BLUE)
    ax.fill_between(
        *curve(*law.interval(level)),
        color=BLUE,
        alpha=0.25,
        lw=0,
        label=f"{percent(level)} interval",
    )
    tails = f"p = {tail_area(2 * math.exp(law.log_sf(centre + gap)))} for {value:g}"
    for side, label in ((-1, tails), (1, None)):
        ends = centre + side * min(gap, half_width), centre + side * half_width
        ax.fill_between(
            *curve(*ends), facecolor="none", edgecolor=ORANGE, hatch="////", lw=0, label=label
        )
    if in_view:
        reference_line(ax.axvline, value)
    ax.set_ylim(0, 1.3 * float(np.exp(law.log_prob(centre))))
    ax.legend(frameon=False, ncols=2, loc="upper center")
    return ax


def ellipse(
    fit: Any,
    first: int | str,
    second: int | str,
    *,
    names: Sequence[str] | None = None,
    level: float = 0.95,
    ax: Axes = None,
) -> Axes:
    """The joint HPD region of two coefficients, and the box of their separate intervals.

    Args:
        fit: a posterior, or a formula's fit.
        first, second: the coefficients across and up, each by its name or its index, which counts
            any intercept.
        names: of the predictors, in place of the fit's own.
        level: the mass in the region, and in each interval.
        ax: the axes to draw on, by default new ones. They are returned.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> ax = jaxreg.plot.ellipse(post, 0, 1)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('Intercept', 'x1')
    """
    post, labels = named(fit, names)
    pair = [_fitted_position(one, labels, post) for one in (first, second)]
    joint = jaxreg.contrast(post, np.eye(n_coefficients(post))[pair])
    radius = np.sqrt(2 * jaxreg.F(2, post.df).quantile(as_scalar_level(level)).item())
    angle = np.linspace(0, 2 * np.pi, 200)
    root = np.linalg.qr(np.asarray(joint.factor).T, mode="r").T
    outline = np.asarray(joint.loc)[:, None] + radius * root @ [np.cos(angle), np.sin(angle)]
    ax = axes(ax, labels[pair[0]], labels[pair[1]])
    ax.fill(
        *outline, facecolor=(BLUE, 0.25), edgecolor=BLUE, label=f"{percent(level)} joint region"
    )
    xs, ys = np.array(joint.marginals.interval(level)).T
    ax.plot(
        xs[[0, 1, 1, 0, 0]],
        ys[[0, 0, 1, 1, 0]],
        ":",
        color=ORANGE,
        lw=2,
        label="separate intervals",
    )
    ax.plot(*joint.loc, "+", color=BLUE)
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def _in_model(post: Any) -> np.ndarray:
    """Whether each coefficient was fitted, and not left out."""
    return np.append(np.ones(int(post.intercept), bool), post.columns)


def _fitted_position(wanted: int | str, labels: Sequence[str], post: Any) -> int:
    j = position(wanted, labels)
    if not _in_model(post)[j]:
        raise ValueError(f"{labels[j]!r} was left out of the fit, so it has no posterior to draw.")
    if post.ok and post.se[j] == 0:
        raise ValueError(f"The prior fixes {labels[j]!r}, so it has no posterior to draw.")
    return j
