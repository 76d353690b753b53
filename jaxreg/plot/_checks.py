"""Pictures of a cross-check, a simulation study and a model average."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxreg
from jaxreg._inputs.names import coefficient_names
from jaxreg.plot._canvas import (
    BLUE,
    COLOURS,
    ORANGE,
    Axes,
    axes,
    guide,
    label_rows,
    plain,
    points,
    position,
)


def mcmc_density(report: Any, quantity: int | str, *, ax: Axes = None) -> Axes:
    """The analytic density of a coefficient, or of `"phi"`, over a histogram of its draws."""
    name, law, draws = _marginal(report, quantity)
    ends = [*law.interval(0.995), *np.quantile(draws, [0.0025, 0.9975])]
    counts, edges = np.histogram(draws, 50, (float(min(ends)), float(max(ends))))
    ax = axes(ax, name, "posterior density")
    ax.stairs(
        counts / draws.size / np.diff(edges),
        edges,
        fill=True,
        color=ORANGE,
        alpha=0.6,
        label="draws",
    )
    grid = np.linspace(edges[0], edges[-1], 300)
    ax.plot(grid, np.exp(law.log_prob(grid)), color=BLUE, lw=2, label="closed form")
    ax.set_ylim(0, 1.15 * ax.get_ylim()[1])
    ax.legend(frameon=False, ncols=2, loc="upper center")
    return ax


def mcmc_qq(report: Any, quantity: int | str, *, ax: Axes = None) -> Axes:
    """Sampled against analytic quantiles of a coefficient, or of `"phi"`."""
    name, law, draws = _marginal(report, quantity)
    levels = np.linspace(0.01, 0.99, 99)
    ax = axes(ax, f"{name}: closed-form quantile", "sampled quantile")
    points(ax, law.quantile(levels), np.quantile(draws, levels), BLUE)
    guide(ax.axline, (float(law.quantile(0.5)),) * 2, slope=1)
    return ax


def study(
    result: Any,
    measure: str = "coverage",
    *,
    coefficient: int | str = -1,
    against: str | None = None,
    ax: Axes = None,
) -> Axes:
    """A measure, with bars of two Monte Carlo standard errors.

    A single study shows every coefficient. A grid shows one, against one condition (by default the
    first), with a line for each combination of the others.
    """
    estimate: Any = result.statistics.get(measure) or getattr(result, measure, None)
    if not hasattr(estimate, "mcse"):
        raise ValueError(f'There is no measure {measure!r}. Try "coverage" or "power".')
    nominal = {"coverage": result.level, "power": 1 - result.level, "bias": 0}.get(measure)
    value, error = np.asarray(estimate.value), 2 * np.asarray(estimate.mcse)
    label = f"{measure} ± 2 Monte Carlo errors"
    if not np.ndim(result.replicates):
        ax = axes(ax, label, rows=value.size)
        ax.errorbar(value, np.arange(value.size), xerr=error, fmt="o", color=BLUE, capsize=3)
        label_rows(ax, result.names if value.ndim else [measure])
        draw_nominal = ax.axvline
    else:
        if value.ndim > 1:
            j = position(coefficient, result.names)
            value, error, label = value[:, j], error[:, j], f"{result.names[j]}: {label}"
        ax = _lines(result.labels, against, value, error, label, ax)
        draw_nominal = ax.axhline
    if nominal is not None:
        guide(draw_nominal, nominal)
    return ax


def inclusion(average: Any, *, names: Sequence[str] | None = None, ax: Axes = None) -> Axes:
    """The inclusion probabilities from `all_subsets`, largest first."""
    if np.ndim(average.status):
        raise ValueError("inclusion takes the average for one response.")
    chances = np.asarray(average.inclusion)
    labels = coefficient_names(
        average.names if names is None else names, len(chances), average.intercept
    )[average.intercept :]
    order = np.argsort(-chances, kind="stable")
    ax = axes(ax, "posterior probability of inclusion", rows=len(order))
    ax.barh(range(len(order)), chances[order], height=0.6, color=BLUE)
    label_rows(ax, [labels[j] for j in order])
    ax.set_xlim(0, 1)
    guide(ax.axvline, 0.5)
    return ax


def _lines(
    conditions: list[dict[str, Any]],
    against: str | None,
    value: Any,
    error: Any,
    label: str,
    ax: Axes,
) -> Axes:
    names = list(conditions[0])
    against = names[position(against or 0, names)]
    ax, lines = axes(ax, against, label), {}  # type: ignore[var-annotated]
    for i, condition in enumerate(conditions):
        others = ", ".join(f"{name} = {v}" for name, v in condition.items() if name != against)
        lines.setdefault(others, []).append(i)
    styles = zip(itertools.cycle(COLOURS), itertools.cycle("os^Dv"))
    for (others, at), (colour, marker) in zip(lines.items(), styles, strict=False):
        is_text = isinstance(conditions[0][against], str)
        at = at if is_text else sorted(at, key=lambda i: conditions[i][against])
        x = [conditions[i][against] for i in at]
        x, fmt = (list(map(plain, x)), marker) if is_text else (x, f"{marker}-")
        ax.errorbar(
            x, value[at], error[at], fmt=fmt, color=colour, ms=4, capsize=3, label=plain(others)
        )
    if len(lines) > 1:
        ax.legend(frameon=False)
    return ax


def _marginal(report: Any, quantity: int | str) -> tuple[str, Any, np.ndarray]:
    post = report.posterior
    if quantity == "phi":
        return "phi", post.phi, report.draws["phi"]
    j = position(quantity, report.names)
    return (
        report.names[j],
        jaxreg.StudentT(post.df, post.coef[j], post.se[j]),
        report.draws["beta"][..., j],
    )
