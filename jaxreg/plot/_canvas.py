"""Colours, axes and labels that the pictures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreg._inputs.arrays import as_numbers
from jaxreg._inputs.options import as_indices
from jaxreg._model.diagnosis import raise_unless_ok
from jaxreg._model.posterior import Posterior, as_single, names_of
from jaxreg._optional import optional

plt = optional("matplotlib.pyplot", "plot")
Axes = Any

# Okabe and Ito's colours, which stay distinct with any common colour blindness.
BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY = COLOURS = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
)
GREY = "#555555"


def plain(text: Any) -> str:
    """matplotlib would read a pair of dollar signs as mathematics."""
    return str(text).replace("$", r"\$")


def axes(ax: Axes | None, xlabel: str, ylabel: str = "", rows: int = 0) -> Axes:
    """`rows` is the number of labelled rows to make room for."""
    if ax is None:
        height = max(2.2, 0.9 + 0.3 * rows) if rows else 4
        ax = plt.subplots(figsize=(6, height), layout="constrained")[1]
    ax.set(xlabel=plain(xlabel), ylabel=plain(ylabel))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def label_rows(ax: Axes, labels: Sequence[str]) -> None:
    ax.set_yticks(range(len(labels)), [plain(label) for label in labels])
    ax.set_ylim(len(labels) - 0.5, -0.5)


def points(ax: Axes, x: Any, y: Any, colour: str = GREY) -> None:
    """Smaller and fainter as they grow many."""
    crowding = max(1.0, np.size(x) / 200)
    style = {"ms": max(1.0, 4.5 * crowding**-0.25), "alpha": max(0.1, 0.8 * crowding**-0.3)}
    ax.plot(x, y, "o", color=colour, mew=0, rasterized=crowding > 25, **style)
    if np.asarray(x).dtype.kind == "M":  # whole dates would run into each other
        dates = optional("matplotlib.dates", "plot")
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(ax.xaxis.get_major_locator()))


def reference_line(draw: Any, *position: Any, **options: Any) -> None:
    """A reference line, by `ax.axhline` or its like."""
    draw(*position, color=GREY, lw=0.8, ls="--", zorder=0, **options)


def named(fit: Any, names: Sequence[str] | None = None) -> tuple[Posterior, list[str]]:
    post = as_single(getattr(fit, "posterior", fit), "A plot")
    raise_unless_ok(post)
    return post, names_of(post, names)


def position(wanted: int | str, labels: Sequence[str]) -> int:
    if not isinstance(wanted, str):
        return as_indices(wanted, len(labels), "The index")[0]
    if wanted not in labels:
        raise ValueError(f"There is no {wanted!r}. The names are {list(labels)}.")
    return labels.index(wanted)


def positions(column: Any) -> np.ndarray:
    """Numbers as they are, dates by their own clock, and anything else as text."""
    if getattr(getattr(column, "dtype", None), "tz", None):
        column = getattr(column, "dt", column).tz_localize(None)
    values = np.asarray(column)
    if values.dtype.kind == "M":
        return values
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "D")
    try:
        return as_numbers(column, "against")
    except TypeError:
        return np.array([plain(level) for level in values])


def percent(level: float) -> str:
    return f"{100 * level:g}%"
