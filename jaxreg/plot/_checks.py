"""Pictures of a cross-check, a simulation study and a model average."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxreg
from jaxreg._inputs.names import coefficient_names
from jaxreg.plot._canvas import (
    BLUE,
    COLOURS,
    GREY,
    ORANGE,
    Axes,
    axes,
    label_rows,
    plain,
    plt,
    points,
    position,
    reference_line,
)

_DASHES = ("-", "--", ":", "-.")


def mcmc_density(report: Any, quantity: int | str, *, ax: Axes = None) -> Axes:
    """The analytic density of a coefficient, or of `"phi"`, over a histogram of its draws.

    Args:
        report: from `mcmc.cross_check` or `mcmc.compare`.
        quantity: a coefficient's name or index, or `"phi"` for the error precision.
        ax: the axes to draw on, by default new ones. They are returned.

    >>> post = jaxreg.fit([1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0])
    >>> report = jaxreg.mcmc.compare(post, jaxreg.sample(jax.random.key(0), post, (4, 1000)))
    >>> jaxreg.plot.mcmc_density(report, "phi").get_legend_handles_labels()[1]
    ['draws', 'closed form']
    """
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
    """Sampled against analytic quantiles of a coefficient, or of `"phi"`.

    Args:
        report: from `mcmc.cross_check` or `mcmc.compare`.
        quantity: a coefficient's name or index, or `"phi"` for the error precision.
        ax: the axes to draw on, by default new ones. They are returned.

    >>> post = jaxreg.fit([1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0])
    >>> report = jaxreg.mcmc.compare(post, jaxreg.sample(jax.random.key(0), post, (4, 1000)))
    >>> jaxreg.plot.mcmc_qq(report, 1).get_xlabel()
    'x1: closed-form quantile'
    """
    name, law, draws = _marginal(report, quantity)
    levels = np.linspace(0.01, 0.99, 99)
    ax = axes(ax, f"{name}: closed-form quantile", "sampled quantile")
    points(ax, law.quantile(levels), np.quantile(draws, levels), BLUE)
    reference_line(ax.axline, (float(law.quantile(0.5)),) * 2, slope=1)
    return ax


def study(
    result: Any,
    measure: str = "coverage",
    *,
    coefficient: int | str = -1,
    against: str | None = None,
    ax: Axes = None,
) -> Axes:
    """A measure, with bars of two Monte Carlo standard errors, and the methods side by side.

    Args:
        result: a study, or the `difference` of two of its methods.
        measure: such as `"power"`, or the name of a statistic.
        coefficient: the estimand that a grid shows. A single study shows them all.
        against: the condition along a grid's axis, by default the first. Each method and
            combination of the others gets a line.
        ax: the axes to draw on, by default new ones. They are returned.

    >>> def generate(key):
    ...     x = np.arange(20.0)
    ...     return x, jaxreg.Normal(1 + 0.1 * x).sample(key), [1, 0.1]
    >>> study = jaxreg.simulation.run(jax.random.key(0), generate, 100_000)
    >>> jaxreg.plot.study(study, "power").get_xlabel()
    'power ± 2 Monte Carlo errors'
    """
    estimate: Any = result.statistics.get(measure) or getattr(result, measure, None)
    if not hasattr(estimate, "mcse"):
        raise ValueError(f'There is no measure {measure!r}. Try "coverage" or "power".')
    nominal = {"coverage": result.level, "power": 1 - result.level, "bias": 0}.get(measure)
    label = f"{measure} ± 2 Monte Carlo errors"
    if hasattr(result, "between"):
        nominal, label = 0, f"{' minus '.join(result.between)}\n{label}"
    estimate, terms = result._with_every_axis(estimate)
    shape = (*estimate.value.shape[:2], len(terms))
    value, error = estimate.value.reshape(shape), 2 * estimate.mcse.reshape(shape)
    methods = result.methods or [""]
    if not np.ndim(result.replicates):
        ax = _rows([term or measure for term in terms], methods, value[0], error[0], label, ax)
        draw_nominal = ax.axvline
    else:
        j = position(coefficient, terms) if terms[0] else 0
        label = f"{terms[j]}: {label}" if terms[0] else label
        ax = _lines(result.labels, against, methods, value[..., j], error[..., j], label, ax)
        draw_nominal = ax.axhline
    if nominal is not None:
        reference_line(draw_nominal, nominal)
    return ax


def inclusion(average: Any, *, names: Sequence[str] | None = None, ax: Axes = None) -> Axes:
    """The inclusion probabilities from `all_subsets`, largest first.

    Args:
        average: the result of `all_subsets`, for one response.
        names: of the predictors, in place of its own.
        ax: the axes to draw on, by default new ones. They are returned.

    >>> X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 1], [6, 0]]
    >>> average = jaxreg.all_subsets(X, [1.1, 1.9, 3.2, 3.9, 5.1, 5.8])
    >>> ax = jaxreg.plot.inclusion(average, names=["dose", "sex"])
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['dose', 'sex']
    """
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
    reference_line(ax.axvline, 0.5)
    return ax


def _rows(
    terms: list[str], methods: list[str], value: Any, error: Any, label: str, ax: Axes
) -> Axes:
    ax = axes(ax, label, rows=len(terms) * len(methods))
    for m, offset in enumerate(_offsets(len(methods))):
        y, colour = np.arange(len(terms)) + offset, COLOURS[m % len(COLOURS)]
        ax.errorbar(value[m], y, xerr=error[m], fmt=_marker(m), color=colour, capsize=3)
    label_rows(ax, terms)
    _legend(ax, methods)
    return ax


def _lines(
    conditions: list[dict[str, Any]],
    against: str | None,
    methods: list[str],
    value: Any,
    error: Any,
    label: str,
    ax: Axes,
) -> Axes:
    names = list(conditions[0])
    against = names[position(against or 0, names)]
    varying = [name for name in names if len({condition[name] for condition in conditions}) > 1]
    x = [condition[against] for condition in conditions]
    ax, groups = axes(ax, against, label), {}  # type: ignore[var-annotated]
    for i, condition in enumerate(conditions):
        others = tuple((name, condition[name]) for name in varying if name != against)
        groups.setdefault(others, []).append(i)
    # An infinite value, such as a df, has no place on a scale.
    if is_text := any(isinstance(entry, str | bool) or not np.isfinite(entry) for entry in x):
        levels = list(dict.fromkeys(x))
        ax.set_xticks(range(len(levels)), [plain(_brief(level)) for level in levels])
        ax.set_xlim(-0.5, len(levels) - 0.5)
        x = list(map(levels.index, x))
    lines = list(itertools.product(range(len(methods)), enumerate(groups.values())))
    for (m, (g, at)), offset in zip(lines, _offsets(len(lines)), strict=True):
        at = sorted(at, key=x.__getitem__)
        # With methods, they take the colours, and the other conditions take the dashes.
        colour, dashes = (m, _DASHES[g % len(_DASHES)]) if len(methods) > 1 else (g, "-")
        ax.errorbar(
            np.array(x, float)[at] + (offset if is_text else 0),
            value[at, m],
            error[at, m],
            fmt=_marker(g if len(groups) > 1 else m) + ("" if is_text else dashes),
            color=COLOURS[colour % len(COLOURS)],
            ms=4,
            capsize=3,
        )
    cases = [", ".join(f"{name} = {_brief(value)}" for name, value in group) for group in groups]
    _legend(ax, [", ".join(filter(None, pair)) for pair in itertools.product(methods, cases)])
    if len(methods) > 1 and len(cases) > 1:  # an entry for each, and not for each combination
        first = [bars[0] for bars in ax.containers[-len(lines) :]]
        keys = [plt.Line2D([], [], color=line.get_color(), lw=5) for line in first[:: len(cases)]]
        keys += [
            plt.Line2D([], [], color=GREY, ls=line.get_linestyle(), marker=line.get_marker(), ms=4)
            for line in first[: len(cases)]
        ]
        _show_legend(ax, keys, [plain(name) for name in methods + cases])
    return ax


def _brief(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _offsets(count: int) -> np.ndarray:
    """To set points that share a row or a category apart."""
    return (np.arange(count) - (count - 1) / 2) * 0.6 / count


def _marker(i: int) -> str:
    return "os^Dv"[i % 5]


def _legend(ax: Axes, labels: list[str]) -> None:
    """Name the latest sets of error bars."""
    for bars, label in zip(ax.containers[-len(labels) :], labels, strict=True):
        bars.set_label(plain(label))
    named = [bars for bars in ax.containers if bars.get_label()]
    if len(named) > 1:
        _show_legend(ax, named, [bars.get_label() for bars in named])


def _show_legend(ax: Axes, keys: list[Any], labels: list[str]) -> None:
    """Beside the axes if the figure will make room, since its keys look like the data."""
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    # Given outright, since matplotlib would drop a label that starts with an underscore.
    ax.legend(keys, labels, frameon=False, **beside if ax.figure.get_layout_engine() else {})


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
