"""From a formula and a frame to a design matrix, and the same encoding for new frames."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxreg._inputs.arrays import as_numbers
from jaxreg._inputs.frames import table_names
from jaxreg._report.table import listing
from jaxreg.formula._aliasing import Aliasing, find_aliasing
from jaxreg.formula._columns import NUMERIC, UNITS, Columns, as_series, kind_of, like, pd, read
from jaxreg.formula._evaluation import Evaluator, Outcome
from jaxreg.formula._expression import Expression
from jaxreg.formula._factors import Factor, Numeric, has_levels, learn, unknown_levels
from jaxreg.formula._layout import Layout, lay_out
from jaxreg.formula._parsing import parse
from jaxreg.formula._rounding import inherited_eps


@dataclasses.dataclass(frozen=True)
class Design:
    """The rows that count, and what it takes to encode others in the same way."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    eps: tuple[np.ndarray, np.ndarray]  # of the columns of X and of y, where they came narrow
    rows: Any  # the frame's own labels
    dropped: int
    table: Columns  # the columns that the formula uses, with all their rows
    kept: np.ndarray  # which of those rows count
    response: str
    factors: dict[Factor, Evaluator]
    layout: Layout
    aliasing: Aliasing

    @property
    def intercept(self) -> bool:
        return self.layout.intercept

    @property
    def predictors(self) -> list[str]:
        """The columns on the right-hand side."""
        return _columns_of(one.expression for one in self.factors.values())

    @property
    def in_days(self) -> list[str]:
        """The predictors that are dates or durations, and are used as numbers."""
        numeric = [one.expression for f, one in self.factors.items() if isinstance(f, Numeric)]
        names = _columns_of(one for one in numeric if ".dt." not in one.label)
        return [name for name in names if kind_of(self.table.series[name]) in UNITS]

    def beside_rows(self, column: Any) -> Any:
        """One of the formula's columns by name, or the rows that count of a column of the frame."""
        if isinstance(column, str):
            if column not in self.table.series:
                raise ValueError(f"{column!r} is not in the formula. Pass frame[{column!r}].")
            return self.table.series[column][self.kept].rename(column)
        if (
            isinstance(column, pd.Series)
            and column.index.is_unique
            and self.rows.isin(column.index).all()
        ):
            return column.loc[self.rows]
        series = as_series(column, "").rename(getattr(column, "name", None))
        return series[self.kept] if len(series) == len(self.kept) else series

    def sweep(self, size: int) -> Any:
        """Even steps over the range of the one predictor, if there is one with values between."""
        is_factor = any(
            one.expression.is_column and not isinstance(factor, Numeric)
            for factor, one in self.factors.items()
        )
        if is_factor or len(self.predictors) != 1:
            return None
        column = self.beside_rows(self.predictors[0])
        if kind_of(column) == "date":
            steps = pd.date_range(column.min(), column.max(), periods=size, unit=column.dt.unit)
        elif kind_of(column) in NUMERIC:
            steps = np.linspace(float(column.min()), float(column.max()), size)
        else:
            return None
        return pd.Series(steps, name=column.name)

    def entries(self, factor: Factor) -> np.ndarray:
        """Of the rows that were fitted."""
        return factor.entries(self.factors[factor].run(self.table, self.kept).values, self.kept)

    def read(self, frame: Any) -> Columns:
        """The predictors of a new frame, in the types that they had in the fit."""
        table = like(read(frame, self.predictors), self.table.series)
        for evaluator in self.factors.values():
            _check_categories(evaluator.expression, table, self.table)
        return table

    def encode(self, frame: Any) -> np.ndarray:
        """A row of `X` for each row given, of NaN where a value is missing."""
        table = frame if isinstance(frame, Columns) else self.read(frame)
        _refuse_to_read_other_rows(self.read_other_rows)
        evaluators = self.factors.values()
        counts = ~table.gaps(name for one in evaluators for name in one.expression.required)
        X = np.full((len(table), self.X.shape[1]), np.nan)
        if not counts.any():
            return X
        _check_finite(table, counts)
        outcomes = {one: one.run(table, counts) for one in evaluators}
        # The fit may have had no gap to show what a term fills one from.
        filling = [one for one in evaluators if table.gaps(one.expression.filled).any()]
        _refuse_to_read_other_rows([one for one in filling if one.reads_other_rows(table, counts)])
        for one in filling:
            counts = counts & ~one.gaps(outcomes[one], table, counts)
        entries = {}
        for factor, one in self.factors.items():
            one.check_defined(outcomes[one].values, table, counts)
            entries[factor] = factor.entries(outcomes[one].values, counts)
        X[counts] = self.layout.predictors(entries, int(counts.sum()))
        self._check_estimable(X, table)
        return X

    @functools.cached_property
    def read_other_rows(self) -> list[Evaluator]:
        """Factors such as `x - x.mean()`, which would be encoded differently in a new frame."""
        return [one for one in self.factors.values() if one.reads_other_rows(self.table, self.kept)]

    def with_intercept(self, X: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones((len(X), int(self.intercept))), X])

    def _check_estimable(self, X: np.ndarray, table: Columns) -> None:
        if self.aliasing.kept.all():
            return
        if (unknown := ~self.aliasing.is_estimable(self.with_intercept(X))).any():
            row = int(unknown.argmax())
            cell = [
                f"{name} = {table.series[name].iloc[[row]].tolist()[0]!r}"
                for name in _columns_of(
                    one.expression for f, one in self.factors.items() if has_levels(f)
                )
            ]
            raise ValueError(
                f"The data cannot determine the prediction in {table.name_rows(unknown)}: the fit "
                f"saw no such combination of levels as {listing(cell)}. Drop those rows, or fit a "
                "formula without the interaction or the nested factor."
            )


def build(
    formula: str,
    frame: Any,
    weights: Any,
    context: Mapping[str, Any],
    *,
    leave_out: bool = True,
    by: str | None = None,
) -> Design:
    """`leave_out` is for the columns that nested factors and empty cells make redundant."""
    reserved = [name for name in (weights, by) if isinstance(name, str)]
    response, terms = parse(formula, table_names(frame), context, reserved)
    predictors = list(dict.fromkeys(one for term in terms for one in term.factors))
    expressions = list(dict.fromkeys([response, *predictors]))
    table = read(frame, [*_columns_of(expressions), *reserved])
    w = None if weights is None else row_values(weights, table, "weights")
    gaps = table.gaps(name for one in expressions for name in one.required)
    gaps |= w is not None and np.isnan(w)
    gaps |= by is not None and table.gaps([by])
    wanted = ~gaps & (w is None or w != 0)
    kept, outcomes = _evaluate(expressions, table, wanted, context)
    rows = slice(None) if kept.all() else kept
    if w is not None and (invalid := kept & ~((w > 0) & (w < np.inf))).any():
        where = table.name_rows(invalid)
        raise ValueError(f"Weights must be finite and not negative, unlike those of {where}.")

    learnt = {
        one.expression: (one, *learn(one.expression, outcome.values, rows, table))
        for one, outcome in outcomes.items()
    }
    _, of_y, y = learnt[response]
    if not isinstance(of_y, Numeric) or y.shape[1] != 1:
        raise ValueError(f"The response, {response.label}, must be one column of numbers.")
    layout = lay_out(terms, {one: learnt[one][1] for one in predictors})
    entries = {factor: found for _, factor, found in learnt.values()}
    factors = {learnt[one][1]: learnt[one][0] for one in predictors}
    X = layout.predictors(entries, len(y))
    eps = np.zeros(X.shape[1])
    for block in layout.blocks[layout.intercept :] if table.eps else ():
        at = np.array(block.indices) - layout.intercept
        numeric = [factors[f].expression for f, _ in block.parts if isinstance(f, Numeric)]
        eps[at] = inherited_eps(X[:, at], _columns_of(numeric), table, rows)
    return Design(
        X=X,
        y=y[:, 0].copy(),
        weights=None if w is None else w[rows].copy(),
        eps=(eps, inherited_eps(y, response.columns, table, rows)),
        rows=table.labels[rows],
        dropped=int(gaps.sum() + wanted.sum() - len(y)),
        table=table,
        kept=kept,
        response=response.label,
        factors=factors,
        layout=layout,
        aliasing=find_aliasing(layout, entries) if leave_out else Aliasing.none(len(layout.names)),
    )


def new_weights(weights: Any, frame: Any) -> Any:
    if not isinstance(weights, str | pd.Series):
        return weights
    table = read(frame, [weights] if isinstance(weights, str) else [])
    return row_values(weights, table, "weights")


def row_values(values: Any, table: Columns, name: str) -> np.ndarray:
    """A number for each row. It may be a column's name, and a series is matched by its labels."""
    if isinstance(values, str):
        values = table.series[values]
    elif isinstance(values, pd.Series) and not values.index.equals(table.labels):
        if not (values.index.is_unique and table.labels.isin(values.index).all()):
            raise ValueError(f"The labels of {name} are not the frame's. Pass {name}.to_numpy().")
        values = values.loc[table.labels]
    numbers = np.asarray(as_numbers(values, name), float)
    if numbers.shape != (len(table),):
        raise ValueError(
            f"{name} must be a column's name, or have shape ({len(table)},). Got {numbers.shape}."
        )
    return numbers


def _evaluate(
    expressions: list[Expression], table: Columns, counts: np.ndarray, context: Mapping[str, Any]
) -> tuple[np.ndarray, dict[Evaluator, Outcome]]:
    """The rows that count once lags have dropped theirs, and the factors, learnt from those."""
    found: dict[Expression, tuple[Evaluator, Outcome]] = {}
    while True:
        if not counts.any():
            empty = [repr(name) for name in table.series if len(table) and table.gaps([name]).all()]
            where = f" Every value is missing in {listing(empty, 'column')}." if empty else ""
            raise ValueError(
                f"No row is left once those with missing values or zero weight are dropped.{where}"
            )
        gaps = np.zeros_like(counts)
        for expression in expressions:
            if expression not in found or found[expression][0].states:
                one = Evaluator(expression, context)
                found[expression] = one, one.run(table, counts)
                if expression.code is not None:
                    gaps |= one.gaps(found[expression][1], table, counts)
        if not gaps.any():
            break
        counts = counts & ~gaps
    _check_finite(table, counts)
    for one, outcome in found.values():
        if one.expression.code is not None:
            one.check_defined(outcome.values, table, counts)
    return counts, dict(found.values())


def _columns_of(expressions: Iterable[Expression]) -> list[str]:
    return list(dict.fromkeys(name for one in expressions for name in one.columns))


def _check_finite(table: Columns, counts: np.ndarray) -> None:
    for name, column in table.series.items():
        if kind_of(column) == "number" and (bad := np.isinf(column.to_numpy()) & counts).any():
            raise ValueError(
                f"{name!r} is infinite in {table.name_rows(bad)}. Mend or drop those rows."
            )


def _check_categories(expression: Expression, new: Columns, fitted: Columns) -> None:
    """A category that the fit's column lacked has no place in its order, and no code."""
    for name in expression.columns:
        if kind_of(old := fitted.series[name]) == "category" and not expression.is_column:
            known = old.cat.categories.tolist()
            unseen = new.series[name].cat.categories.tolist()[len(known) :]
            if unseen and (old.cat.ordered or ".cat." in expression.label):
                raise ValueError(unknown_levels(name, unseen, known, "the fit did not see"))


def _refuse_to_read_other_rows(evaluators: list[Evaluator]) -> None:
    if labels := [repr(one.expression.label) for one in evaluators[:3]]:
        raise ValueError(
            f"{' or '.join(labels)} depends on the other rows, so new rows cannot be encoded as in "
            "the fit. Use center(), scale() or standardize(), or compute the column beforehand."
        )
