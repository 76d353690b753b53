"""Labelled tables of estimates: predictions, means and contrasts."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
lazy from scipy.stats import studentized_range

import jaxreg
from jaxreg._inference.hypotheses import each_contrast
from jaxreg._model.marginals import as_scalar_level
from jaxreg._model.posterior import Posterior
from jaxreg._report.table import Table, digits_to_show, interval_headings


def labels(values: Iterable[Any]) -> np.ndarray:
    """As they are, even if they are tuples."""
    return np.fromiter(values, object)


def only_where(kept: np.ndarray, columns: dict[str, Any]) -> dict[str, Any]:
    """A summary's columns, with NaN in the rows of coefficients that were left out."""
    numbers = () if kept.all() else columns.keys() - {"term"}
    return columns | {name: np.where(kept, columns[name], np.nan) for name in numbers}


def dropped_notes(count: int) -> list[str]:
    rows = "1 row" if count == 1 else f"{count:,} rows"
    return [f"{rows} dropped for missing values"] if count else []


def estimate_table(
    title: str, rows: Mapping[str, np.ndarray], heading: str, law: Any, level: float
) -> Table:
    """The centre, scale and interval of each of the T distributions in `law`."""
    numbers = {heading: np.asarray(law.loc), "se": np.asarray(law.scale), **interval(law, level)}
    # A factor may itself be called "mean" or "se".
    named = {f"{name} level" if name in numbers else name: row for name, row in rows.items()}
    with np.errstate(all="ignore"):
        digits = digits_to_show(numbers[heading] / numbers["se"])
    return Table(title, named | numbers, digits={name: digits for name in numbers if name != "se"})


def interval(law: Any, level: float, prefix: str = "") -> dict[str, np.ndarray]:
    ends = map(np.asarray, law.interval(as_scalar_level(level)))
    return dict(zip((prefix + name for name in interval_headings(level)), ends, strict=True))


def contrast_table(
    title: str,
    names: Sequence[str],
    post: Posterior,
    L: np.ndarray,
    constants: np.ndarray,
    level: float,
    family: int | None = None,
) -> Table:
    """Of each row of `L @ β - constants`. With a `family` of means, by Tukey's method."""
    law = each_contrast(post, L, constants)
    table = estimate_table(title, {"contrast": labels(names)}, "estimate", law, level)
    estimate, se = table["estimate"], table["se"]
    t = estimate / np.where(se > 0, se, np.nan)
    log_tail = jaxreg.StudentT(post.df).log_sf(np.abs(t))
    columns = table.columns | {"t": t, "p": np.minimum(2 * np.exp(np.asarray(log_tail, float)), 1)}
    if family is not None and family > 2:
        columns |= _tukey(columns, family, float(post.df), level)
    return dataclasses.replace(table, columns=columns, tails=["p"])


def _tukey(alone: Mapping[str, Any], family: int, df: float, level: float) -> dict[str, Any]:
    se = np.where(alone["se"] > 0, alone["se"], np.nan)
    half_width = studentized_range.ppf(level, family, df) / np.sqrt(2) * se
    ends = alone["estimate"] - half_width, alone["estimate"] + half_width
    # SciPy's tail is good to about 1e-10. Beyond that, the sum of the pairs' own tails bounds it.
    p = np.minimum(len(alone["p"]) * alone["p"], 1)
    near = p > 1e-8
    tail = studentized_range.sf(np.sqrt(2) * np.abs(alone["t"][near].astype(float)), family, df)
    p[near] = np.clip(tail, alone["p"][near], p[near])
    return dict(zip(interval_headings(level), ends, strict=True)) | {"p": p}
