"""Tables that print as text, show as HTML in a notebook and convert to a data frame."""

import dataclasses
import html
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxreg._jax.records import is_concrete
from jaxreg._optional import optional

MOST_ROWS_SHOWN = 120
_SIDES = {True: "left", False: "right"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Named columns of equal length, with a title above and notes below.

    It prints as text, shows as HTML in a notebook, and gives a column by its heading.

    >>> table = jaxreg.summary(jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5]))
    >>> print(table["coef"].round(2))
    [-0.5  1.7]
    """

    title: str
    columns: dict[str, Any]
    notes: Sequence[str] = ()
    digits: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Significant digits, for a column or each of its rows, where not 4. -1: one decimal."""

    tails: Sequence[str] = ()
    """The columns that hold tail areas, which are never exactly 0."""

    def __getitem__(self, column: str) -> np.ndarray:
        if column not in self.columns:
            raise KeyError(f"There is no column {column!r}. There are {list(self.columns)}.")
        return np.asarray(self.columns[column])

    def to_frame(self) -> Any:
        """Every row, at full precision, as a pandas data frame.

        >>> table = jaxreg.summary(jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5]))
        >>> table.to_frame().term.tolist()
        ['Intercept', 'x1']
        """
        columns = {name: self[name] for name in self.columns}
        return optional("pandas", "formula").DataFrame(columns).infer_objects()

    def __repr__(self) -> str:
        cells = self._cells()
        padded = [
            [(cell.ljust if is_text else cell.rjust)(max(map(len, column))) for cell in column]
            for column, is_text in cells
        ]
        lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        parts = [_printable(self.title)], lines, [_printable(note) for note in self._notes()]
        return "\n\n".join("\n".join(part) for part in parts if any(part))

    def _repr_html_(self) -> str:
        cells = [
            [
                f'<{tag} style="text-align: {_SIDES[is_text]}">{html.escape(cell)}</{tag}>'
                for tag, cell in zip(["th"] + ["td"] * (len(column) - 1), column, strict=True)
            ]
            for column, is_text in self._cells()
        ]
        rows = "".join(f"<tr>{''.join(row)}</tr>" for row in zip(*cells, strict=True))
        notes = "<br>".join(html.escape(note) for note in self._notes())
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><b>{html.escape(self.title)}</b></p><table>{rows}</table><p>{notes}</p></div>"
        )

    def _cells(self) -> list[tuple[list[str], bool]]:
        """Each column under its heading, and whether it is text."""
        cells = []
        for name in self.columns:
            values = self[name]
            digits = np.broadcast_to(self.digits.get(name, 4), len(values))[:MOST_ROWS_SHOWN]
            shown = map(number, values[:MOST_ROWS_SHOWN].tolist(), digits.tolist(), strict=True)
            shown = (
                map(tail_area, values[:MOST_ROWS_SHOWN].tolist()) if name in self.tails else shown
            )
            cells.append(([_printable(text) for text in (name, *shown)], values.dtype.kind in "UO"))
        return cells

    def _notes(self) -> list[str]:
        hidden = max(map(len, self.columns.values()), default=0) - MOST_ROWS_SHOWN
        rows = "1 more row is" if hidden == 1 else f"{hidden:,} more rows are"
        more = [f"{rows} in .to_frame()."] if hidden > 0 else []
        return [*more, *self.notes]


class Tabular:
    """A result that prints, shows and converts as its `table()` does."""

    def table(self) -> Table:
        """The result as a table."""
        raise NotImplementedError

    def to_frame(self) -> Any:
        """The table as a pandas data frame.

        >>> frame = {"y": [1.0, 3.5, 4.0, 6.5], "x": [1, 2, 3, 4]}
        >>> jaxreg.formula.fit("y ~ x", frame).to_frame().term.tolist()
        ['Intercept', 'x']
        """
        return self.table().to_frame()

    def __repr__(self) -> str:
        is_pytree = not jax.tree_util.all_leaves([self])
        return (
            f"{type(self).__name__}(...)"
            if is_pytree and not is_concrete(self)
            else repr(self.table())
        )

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def long_form(
    batch: tuple[int, ...], heading: str, labels: Sequence[str], **columns: Any
) -> dict[str, Any]:
    """Columns of shape `batch + (len(labels),)` as one row for each member and label."""
    shape = (*batch, len(labels))
    members = [axis.ravel() for axis in np.indices(shape)[:-1]]
    names = ["member"] if len(batch) == 1 else [f"axis {i}" for i in range(len(batch))]
    values = {heading: np.array(labels, object), **columns}
    flat = {name: np.broadcast_to(column, shape).ravel() for name, column in values.items()}
    return dict(zip(names, members, strict=True)) | flat


def interval_headings(level: Any) -> tuple[str, str]:
    """For example '2.5%' and '97.5%'."""
    return f"{50 - 50 * float(level):.6g}%", f"{50 + 50 * float(level):.8g}%"


def digits_to_show(size_over_se: np.ndarray) -> np.ndarray:
    """A tight interval needs more digits than usual for its ends to differ."""
    digits = np.log10(np.clip(np.abs(np.nan_to_num(size_over_se)), 10, 1e12)).astype(int) + 3
    return np.minimum(digits, np.finfo(size_over_se.dtype).precision + 1).ravel()


def listing(items: Sequence[Any], noun: str = "", most: int = 5) -> str:
    """For example 'rows 1, 2 and 5'."""
    words = [str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most:,} more")
    text = " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
    return f"{noun}{'s' * (len(items) > 1)} {text}" if noun else text


def number(value: Any, digits: int = 4) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    if np.isnan(value):
        return "-"
    if digits < 0:
        return f"{value:z.{-digits}f}"
    if 10 ** (digits - 1) <= abs(value) < 1e9 or (value.is_integer() and abs(value) < 1e9):
        return f"{value:.0f}"
    return f"{value:#.{digits}g}".replace(".e", "e")


def tail_area(value: float, digits: int = 3) -> str:
    return "<1e-300" if value < 1e-300 else number(value, digits)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
