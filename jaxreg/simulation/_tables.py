"""Measures as tables: a row for each value, or the methods side by side."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxreg._report.table import number
from jaxreg.simulation._measures import Estimate

HEADINGS = ("measure", "term", "value", "mcse", "replicates", "failed")


def terms_of(shape: tuple[int, ...], names: Sequence[str]) -> list[str]:
    """Labels for the entries of a measure. An axis as long as the estimands is taken for them."""
    axes = [names if size == len(names) else list(map(str, range(size))) for size in shape]
    return [",".join(axis[i] for axis, i in zip(axes, at, strict=True)) for at in np.ndindex(shape)]


def long_columns(
    measures: list[tuple[str, Estimate]],
    conditions: list[dict[str, Any]],
    methods: Sequence[str],
    names: Sequence[str],
    failed: np.ndarray,
) -> dict[str, Any]:
    """Every array starts with axes over the conditions and the methods, which may be of 1."""
    labels = [[method] for method in methods] or [[]]
    rows = [
        (*conditions[i].values(), measure, term, *label, *numbers, count)
        for i in range(len(conditions))
        for measure, term, entry in _entries(measures, i, names)
        for label, count, *numbers in zip(labels, failed[i], *entry, entry.replicates, strict=True)
    ]
    method = ["method"] if methods else []
    return _columns([*conditions[0], *HEADINGS[:2], *method, *HEADINGS[2:]], rows)


def wide_columns(
    measures: list[tuple[str, Estimate]],
    conditions: list[dict[str, Any]],
    methods: Sequence[str],
    names: Sequence[str],
    failed: np.ndarray,
    replicates: np.ndarray,
) -> dict[str, Any]:
    """With a column of text for each method."""
    rows = []
    for i, condition in enumerate(conditions):
        for measure, term, entry in _entries(measures, i, names):
            cells = map(_cell, *entry, entry.replicates, replicates[i] - failed[i], strict=True)
            rows.append((*condition.values(), measure, term, *cells))
        if failed.any():
            rows.append((*condition.values(), "failed", "", *(f" {n:,}" for n in failed[i])))
    # The space lines a heading up with its digits, and keeps it apart from a condition's name.
    return _columns([*conditions[0], *HEADINGS[:2], *(f" {name}" for name in methods)], rows)


def _entries(
    measures: list[tuple[str, Estimate]], condition: int, names: Sequence[str]
) -> Iterator[tuple[str, str, Estimate]]:
    """Each measure and term, with its estimate by method."""
    for measure, estimate in measures:
        flat = jax.tree.map(lambda array: array[condition].reshape(array.shape[1], -1), estimate)
        for j, term in enumerate(terms_of(estimate.value.shape[2:], names)):
            yield measure, term, jax.tree.map(lambda array, j=j: array[:, j], flat)


def _cell(value: float, mcse: float, behind: int, successes: int) -> str:
    if np.isnan(value):
        return " -"
    sign = "" if value < 0 else " "
    text = f"{sign}{number(float(value))} ± {number(float(mcse), 2)}"
    return text if behind == successes else f"{text} of {behind:,}"


def _columns(headings: list[str], rows: list[tuple[Any, ...]]) -> dict[str, Any]:
    return dict(zip(headings, map(np.array, zip(*rows, strict=True)), strict=True))
