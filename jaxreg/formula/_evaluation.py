"""Running a factor on a frame, and telling its gaps from the rows where it is undefined."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreg.formula._columns import Columns, as_floats, is_missing, kind_of, pd
from jaxreg.formula._expression import Expression
from jaxreg.formula._operations import Operations
from jaxreg.formula._text import check_column
from jaxreg.formula._values import Labels, Numbers, Values, as_values

_PROBED_ROWS = 9


@dataclasses.dataclass(frozen=True)
class Outcome:
    values: Values
    undefined: np.ndarray  # see `Operations`


@dataclasses.dataclass(frozen=True, eq=False)
class Evaluator:
    """An expression, and what its transforms learnt from the first frame that it ran on."""

    expression: Expression
    context: Mapping[str, Any]
    states: dict[int, Any] = dataclasses.field(default_factory=dict)

    def run(self, table: Columns, counts: np.ndarray) -> Outcome:
        """On all the rows, of which only those in `counts` need have a value."""
        operations = Operations(counts, self.states)
        try:
            result = self.expression.run(table, self.context, operations)
            return Outcome(as_values(result, len(table)), operations.undefined)
        except Exception as error:
            self._check_text(table)
            raise ValueError(_explained(self.expression, error)) from error

    def gaps(self, outcome: Outcome, table: Columns, counts: np.ndarray) -> np.ndarray:
        """The rows in `counts` to drop: a gap was left unfilled, or there is no row to lag."""
        gaps = outcome.values.gaps() & counts & ~outcome.undefined
        unfilled = gaps & table.gaps(self.expression.filled)
        are_lags = (gaps & ~unfilled).any() and self._gaps_move(outcome, table, counts)
        return gaps if are_lags else unfilled

    def check_defined(self, values: Values, table: Columns, counts: np.ndarray) -> None:
        bad = ~np.isfinite(values.matrix).all(1) if isinstance(values, Numbers) else values.gaps()
        if (bad := bad & counts).any():
            what = "infinite or undefined" if (bad & ~values.gaps()).any() else "undefined"
            raise ValueError(
                f"{self.expression.label!r} is {what} in {table.name_rows(bad)}. Mend or drop "
                "those rows."
            )

    def reads_other_rows(self, table: Columns, counts: np.ndarray) -> bool:
        """Whether some rows give other values when they stand alone, as with `x - x.mean()`."""
        if self.expression.code is None:
            return False
        whole, names = self.run(table, counts).values, self.expression.columns
        for rows in self._probes(whole, table, np.flatnonzero(counts)):
            try:
                apart = self.run(table.take(rows, names), np.ones(len(rows), bool)).values
            except TypeError, ValueError:
                return True
            if not _agree(whole, rows, apart, counts):
                return True
        return False

    def _probes(self, values: Values, table: Columns, rows: np.ndarray) -> list[np.ndarray]:
        """Alone, a row is its own mean, minimum and maximum. A column's two ends cannot both be."""
        series = [table.series[name] for name in self.expression.columns]
        series += [values.series] if isinstance(values, Labels) else map(pd.Series, values.matrix.T)
        ends = set()
        for column in (one.iloc[rows] for one in series):
            is_text = kind_of(column) in ("text", "category")
            order = pd.factorize(column)[0] if is_text else as_floats(column).fillna(0).to_numpy()
            ends |= {order.argmin(), order.argmax(), is_missing(column).argmax()}
        spread = np.linspace(len(rows) - 1, 0, min(_PROBED_ROWS, max(len(rows) // 2, 1)))
        return [rows[spread.astype(int)], *(rows[[end]] for end in sorted(ends))]

    def _gaps_move(self, outcome: Outcome, table: Columns, counts: np.ndarray) -> bool:
        """Those of a lag or a window fall on other rows when the rows are in another order."""
        shuffled = np.random.default_rng(0).permutation(len(table))
        for order in (np.roll(np.arange(len(table)), 1), shuffled):
            try:
                moved = self.run(table.take(order, self.expression.columns), counts[order])
            except TypeError, ValueError:
                return True
            if (moved.values.gaps() != outcome.values.gaps()[order]).any():
                return True
        return False

    def _check_text(self, table: Columns) -> None:
        """Numbers held as text are the likeliest cause of a failure."""
        for name in self.expression.columns if ".str" not in self.expression.label else ():
            if kind_of(table.series[name]) == "text":
                check_column(table.series[name], name)


def _agree(whole: Values, rows: np.ndarray, apart: Values, counts: np.ndarray) -> bool:
    if isinstance(whole, Labels) and isinstance(apart, Labels):
        return whole.series.iloc[rows].dropna().tolist() == apart.series.dropna().tolist()
    if isinstance(whole, Labels) or isinstance(apart, Labels):  # gaps alone have no kind
        return bool(whole.gaps()[rows].all() and apart.gaps().all())
    if whole.fields != apart.fields:
        return False
    size = np.nan_to_num(np.abs(whole.matrix[counts])).max(0)
    return np.allclose(apart.matrix, whole.matrix[rows], 0, 1e-10 * size, equal_nan=True)


def _explained(expression: Expression, error: Exception) -> str:
    cause = str(error).rstrip(".")
    if cause.startswith("The truth value of"):
        cause = (
            "and, or, not, if and a < x < b take one value, not a column. Write "
            "(a < x) & (x < b), |, ~ or np.where, with each comparison in brackets"
        )
    elif not isinstance(error, ValueError):
        cause = f"{type(error).__name__}: {cause}"
    return f"{expression.label!r} cannot be worked out: {cause}."
