"""Marginal means, and the differences between them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

import jaxreg
from jaxreg._model.posterior import Posterior
from jaxreg._report.table import Table, listing, number
from jaxreg.formula._design import Design
from jaxreg.formula._grid import Grid
from jaxreg.formula._tables import contrast_table, estimate_table, labels

MAX_COMPARED = 200
_UNDETERMINED = "A dash marks what the data cannot determine, because a cell is empty"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Means(Table):
    """The result of a formula fit's `means`: a table with a row for each level."""

    _post: Posterior
    _design: Design
    _rows: np.ndarray
    _names: list[str]
    _level: float

    def differences(self, *, adjust: str | None = None) -> Table:
        """Each mean less each later one, with its interval and p-value.

        Args:
            adjust: "tukey" widens the intervals, and raises the p-values, to hold for all the
                pairs at once. By default each stands alone.

        >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
        >>> found = jaxreg.formula.fit("y ~ site", frame).means("site").differences()
        >>> print(found["contrast"], found["estimate"].round(3))
        ['a - b'] [-4.]
        """
        if adjust not in (None, "tukey"):
            raise ValueError(f'adjust must be None or "tukey". Got {adjust!r}.')
        if len(self._names) > MAX_COMPARED:
            raise ValueError(
                f"There are {len(self._names):,} means, and the limit for all their differences is "
                f"{MAX_COMPARED}. Name the ones that you want in .contrast_table()."
            )
        first, second = np.triu_indices(len(self._names), 1)
        L = self._rows[first] - self._rows[second]
        L[np.abs(L) < 1e-13 * np.abs(self._rows[first])] = 0
        known = self._design.aliasing.is_estimable(L)
        table = contrast_table(
            self.title.replace("Marginal", "Differences between marginal", 1),
            [f"{self._names[i]} - {self._names[j]}" for i, j in zip(first, second, strict=True)],
            self._post,
            L,
            np.where(known, 0, np.nan),
            self._level,
            family=len(self._names) if adjust else None,
        )
        adjusted = "Adjusted for all the pairs, by Tukey's method"
        notes = [adjusted if adjust else 'Each pair stands alone: see adjust="tukey"']
        return dataclasses.replace(table, notes=notes if known.all() else [*notes, _UNDETERMINED])


def marginal_means(design: Design, post: Posterior, wanted: Sequence[str], level: float) -> Means:
    if not wanted:
        raise TypeError('Name a factor, as in means("site").')
    grid = Grid(design)
    axes = [grid.axis_named(name) for name in wanted]
    cells = grid.points(axes)[0]
    rows = grid.rows(cells)
    known = design.aliasing.is_estimable(rows)
    X = np.where(known[:, None], rows[:, design.intercept :], np.nan)
    headings = dict(zip(axes, wanted, strict=True))
    levels = {
        headings.get(name, name): labels(grid.axes[name].levels)[cells[name]] for name in cells
    }
    notes = []
    if others := [name for name in grid.axes if name not in cells]:
        notes.append(f"Averaged equally over the levels of {listing(others, most=20)}")
    held = [f"{name} = {number(_plain(value))}" for name, value in grid.held.items()]
    if held := [*held, *(factor.label for factor in grid.averaged)]:
        notes.append(f"Held at the mean: {listing(held, most=20)}")
    table = estimate_table(
        f"Marginal means of {design.response}", levels, "mean", jaxreg.predict_mean(post, X), level
    )
    return Means(
        table.title,
        table.columns,
        notes if known.all() else [*notes, _UNDETERMINED],
        table.digits,
        _post=post,
        _design=design,
        _rows=rows,
        _names=[" ".join(map(str, cell)) for cell in zip(*levels.values(), strict=True)],
        _level=level,
    )


def _plain(value: Any) -> Any:
    return float(value) if isinstance(value, np.floating) else value
