"""From a formula and a frame to a design matrix, and the same encoding for new frames."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxreg._inputs.arrays import as_numbers
from jaxreg._inputs.data import MAX_PREDICTORS
from jaxreg._inputs.digits import eps_of
from jaxreg._report.table import listing
from jaxreg.formula._frames import Kind, as_column, convert, kind_of, names_of, pd, select
from jaxreg.formula._parsing import advice_for, as_python_reads, formulaic, parse, variables
from jaxreg.formula._rounding import neighbours


@dataclasses.dataclass(frozen=True)
class Design:
    """The rows that count, and what it takes to encode others in the same way."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    eps: tuple[np.ndarray, np.ndarray]  # of the columns of X and of y, where they came narrow
    rows: Any  # the frame's own labels
    dropped: int
    columns: Any  # as the formula saw them
    kept: np.ndarray  # which of the frame's rows these are
    response: str
    spec: Any
    kinds: dict[str, Kind]
    context: Mapping[str, Any]

    @property
    def intercept(self) -> bool:
        return _has_intercept(self.spec)

    def beside_rows(self, column: Any) -> Any:
        """One of the formula's columns by name, or the rows that count of a column of the frame."""
        if isinstance(column, str):
            if column not in self.columns:
                raise ValueError(f"{column!r} is not in the formula. Pass frame[{column!r}].")
            return self.columns[column]
        if (
            isinstance(column, pd.Series)
            and column.index.is_unique
            and self.rows.isin(column.index).all()
        ):
            return column.loc[self.rows]
        column = pd.Series(as_column(column))
        return column[self.kept] if len(column) == len(self.kept) else column

    def encode(self, frame: Any) -> np.ndarray:
        """A row for each row given, of NaN where a value is missing."""
        if unstable := self._depend_on_other_rows:
            raise ValueError(
                f"{' or '.join(map(repr, unstable[:3]))} depends on the other rows, so new rows "
                "cannot be encoded as in the fit. Use center(), scale() or standardize(), or "
                "compute the column beforehand."
            )
        table = select(frame, self.kinds)
        complete = table.notna().all(axis=1).to_numpy()
        X = np.full((len(table), self.X.shape[1]), np.nan)
        if not complete.any():
            return X
        table = table[complete]
        for name, kind in self.kinds.items():
            if kind not in ("level", "code") and (found := kind_of(table[name], name)) != kind:
                raise TypeError(
                    f"Column {name!r} held {kind}s in the fit, but holds {found}s here."
                )
        matrix = self._evaluate(_converted(table, self.kinds), table.index)
        _check_finite(matrix, self.spec.column_names, table.index)
        X[complete] = matrix[:, self.intercept :]
        return X

    def changes_by_rounding(self, frame: Any, X: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """For each narrow column of a frame that `encode` gave `X` for, how far that may be off."""
        table = select(frame, self.kinds)
        for name, eps in zip(table, eps_of(table, table), strict=False):
            if eps and self.kinds[name] == "number":
                values = table[name].to_numpy(float, na_value=np.nan)
                for moved in neighbours(values, eps, self.columns[name].to_numpy()):
                    with contextlib.suppress(ValueError):  # as a factor, it has no neighbours
                        yield name, self.encode(table.assign(**{name: moved})) - X

    @functools.cached_property
    def _depend_on_other_rows(self) -> list[str]:
        """Columns such as `x - x.mean()`, which would be encoded differently in a new frame."""
        computed = [
            at[0] - self.intercept
            for term, at in self.spec.term_indices.items()
            if any(factor.eval_method.value == "python" for factor in term.factors)
        ]
        if not computed:
            return []
        # Alone, a row is its own mean, minimum and maximum. A column's two ends cannot both be.
        columns = [*self.X.T[computed], *self.columns.select_dtypes("number").to_numpy().T]
        ends = {int(end(column)) for column in columns for end in (np.argmin, np.argmax)}
        spread = np.linspace(len(self.X) - 1, 0, min(9, max(len(self.X) // 2, 1))).astype(int)
        slack, names = 1e-9 * np.abs(self.X).max(0), self.spec.column_names[self.intercept :]
        for rows in [spread, *(np.array([row]) for row in sorted(ends))]:
            try:
                apart = self._evaluate(
                    self.columns.iloc[rows].reset_index(drop=True), self.rows[rows]
                )
            except (ValueError, formulaic.errors.FormulaicError):
                return [names[j] for j in computed]
            agrees = (np.abs(apart[:, self.intercept :] - self.X[rows]) <= slack).all(0)
            if not agrees.all():
                return [names[j] for j in np.flatnonzero(~agrees)]
        return []

    def _evaluate(self, table: Any, labels: Any) -> np.ndarray:
        return np.asarray(_materialise(self.spec, table, labels, self.context), float)


def build(formula: str, frame: Any, weights: Any, context: Mapping[str, Any]) -> Design:
    by_name = isinstance(weights, str)
    parsed = parse(formula, [name for name in names_of(frame) if not (by_name and name == weights)])
    available = set(names_of(frame))
    responses, predictors = (
        variables(side, available, context) for side in (parsed.lhs, parsed.rhs)
    )
    table = select(frame, [*responses, *predictors, *[weights] * by_name])
    w = (
        None
        if weights is None
        else row_values(table[weights] if by_name else weights, table, "weights")
    )
    complete = table.notna().all(axis=1).to_numpy() & (w is None or ~np.isnan(w))
    kept = complete & (w is None or w != 0)
    if not kept.any():
        empty = [repr(name) for name in table if len(table) and table[name].isna().all()]
        where = f" Every value is missing in {listing(empty, 'column')}." if empty else ""
        raise ValueError(
            f"No row is left once those with missing values or zero weight are dropped.{where}"
        )
    if not kept.all():
        table, w = table[kept], None if w is None else w[kept]
    if w is not None and not (valid := (w > 0) & (w < np.inf)).all():
        rows = listing(table.index[~valid].tolist(), "row")
        raise ValueError(f"Weights must be finite and not negative, unlike those of {rows}.")

    kinds = {
        name: kind_of(table[name], name, asked) for name, asked in (responses | predictors).items()
    }
    columns = _converted(table, kinds)
    for name, asked in predictors.items():
        if (asked or kinds[name] == "level") and columns[name].nunique() > MAX_PREDICTORS:
            raise ValueError(
                f"Column {name!r} has {columns[name].nunique():,} levels, and the limit is "
                f"{MAX_PREDICTORS:,} coefficients. Leave it out if it only identifies rows."
            )
    _check_context(formula, context, available)
    left, right = _materialise(
        parsed, columns, table.index, context, output="numpy", na_action="raise"
    )
    if left.shape[1] != 1 or left.model_spec.factor_contrasts:
        raise ValueError(f"The response, {parsed.lhs}, must be one column of numbers.")
    y, matrix, spec = np.asarray(left, float), np.asarray(right, float), right.model_spec
    _check_finite(y, left.model_spec.column_names, table.index)
    _check_finite(matrix, spec.column_names, table.index)
    if single := [str(term) for term, indices in spec.term_indices.items() if not indices]:
        raise ValueError(f"There is only one level in {listing(single, 'term')}. Leave it out.")
    return Design(
        X=matrix[:, _has_intercept(spec) :],
        y=y[:, 0],
        weights=w,
        eps=(
            _inherited_eps(spec, matrix, table, context)[_has_intercept(spec) :],
            _inherited_eps(left.model_spec, y, table, context),
        ),
        rows=table.index,
        dropped=int((~complete).sum()),
        columns=columns,
        kept=kept,
        response=left.model_spec.column_names[0],
        spec=spec,
        kinds={name: kinds[name] for name in predictors},
        context=context,
    )


def row_values(values: Any, table: Any, name: str) -> np.ndarray:
    """A number for each row. A labelled series is matched to the rows by its labels."""
    if isinstance(values, pd.Series) and not values.index.equals(table.index):
        if not (values.index.is_unique and table.index.isin(values.index).all()):
            raise ValueError(f"The labels of {name} are not the frame's. Pass {name}.to_numpy().")
        values = values.loc[table.index]
    numbers = np.asarray(as_numbers(values, name), float)
    if numbers.shape != (len(table),):
        raise ValueError(
            f"{name} must be a column's name, or have shape ({len(table)},). Got {numbers.shape}."
        )
    return numbers


def _inherited_eps(
    spec: Any, matrix: np.ndarray, table: Any, context: Mapping[str, Any]
) -> np.ndarray:
    """A term keeps the rounding of its columns beside their spread, even if it centres them."""

    def size_over_spread(values: np.ndarray) -> np.ndarray:
        spread = values.std(0)
        return np.hypot(values.mean(0) / np.where(spread > 0, spread, np.inf), 1)

    own, eps = dict(zip(table, eps_of(table, table), strict=True)), np.zeros(matrix.shape[1])
    if not any(own.values()):
        return eps
    for term, at in spec.term_indices.items():
        for name, as_levels in variables([term], set(table), context).items():
            if own[name] and not as_levels:
                kept = size_over_spread(table[name].to_numpy(float)) / size_over_spread(
                    matrix[:, at]
                )
                eps[at] = np.maximum(eps[at], own[name] * np.maximum(kept, 1))
    return eps


def _has_intercept(spec: Any) -> bool:
    return any(term.degree == 0 for term in spec.terms)


def _check_context(formula: str, context: Mapping[str, Any], columns: set[str]) -> None:
    for name in {*re.findall(r"\w+", formula)} & {*context} - columns:
        if isinstance(context[name], pd.Series):
            raise TypeError(
                f"context[{name!r}] is a series, whose rows could be mismatched. Make it a column "
                "of the frame, or pass .to_dict() if it is a table to look values up in."
            )


class _Materializer(formulaic.materializers.PandasMaterializer):  # type: ignore[name-defined]
    """formulaic takes an unknown level for the baseline and only warns, which threads can miss."""

    INTERFACE_EXPLICIT_OVERRIDES = False

    def _encode_evaled_factor(
        self, factor: Any, spec: Any, drop_rows: Any, reduced_rank: bool = False
    ) -> Any:
        is_known = self._check_levels(factor, spec, "which the fit did not see")
        encoded = super()._encode_evaled_factor(factor, spec, drop_rows, reduced_rank)
        if not is_known:
            self._check_levels(factor, spec, "which its levels= leaves out")
        return encoded

    @staticmethod
    def _check_levels(factor: Any, spec: Any, fault: str) -> bool:
        levels = spec.encoder_state.get(factor.expr, (None, {}))[1].get("categories")
        if levels is None:
            return False
        known, found = set(levels), pd.Series(factor.values.__wrapped__).dropna().unique().tolist()
        if unseen := [repr(level) for level in found if level not in known]:
            raise ValueError(
                f"{factor.expr!r} has {listing(unseen, 'level')}, {fault}. It knows "
                f"{listing(list(map(repr, levels)), most=10)}. Drop those rows, or recode them."
            )
        return True


def _materialise(
    spec: Any, table: Any, labels: Any, context: Mapping[str, Any], **options: Any
) -> Any:
    try:
        with np.errstate(all="ignore"):
            return _Materializer(table, context=context).get_model_matrix(spec, **options)
    except formulaic.errors.FactorEvaluationError as error:
        raise type(error)(f"{error}{advice_for(str(error))}") from None
    except ValueError as error:
        if factor := re.search(r"nulls in `(.*)`: `.* contains null values", str(error)):
            with np.errstate(all="ignore"):
                defined = _alone(factor[1], table, context).index
            rows = listing(labels.delete(defined).tolist(), "row")
            raise ValueError(
                f"{factor[1]!r} is undefined in {rows}. Mend or drop those rows."
            ) from None
        raise


def _converted(table: Any, kinds: Mapping[str, Kind]) -> Any:
    columns = {name: convert(table[name], kind) for name, kind in kinds.items()}
    for name, values in columns.items():
        if kinds[name] == "number":
            _check_finite(values[:, None], [name], table.index)
    columns = {as_python_reads(name): values for name, values in columns.items()} | columns
    return pd.DataFrame(columns, index=pd.RangeIndex(len(table)), copy=False)


def _check_finite(matrix: np.ndarray, names: Any, labels: Any) -> None:
    if not np.isfinite(matrix).all():
        bad = ~np.isfinite(matrix)
        j = int(bad.any(0).argmax())
        rows = listing(labels[bad[:, j]].tolist(), "row")
        raise ValueError(
            f"{names[j]!r} is infinite or undefined in {rows}. Mend or drop those rows."
        )


def _alone(factor: str, table: Any, context: Mapping[str, Any]) -> Any:
    """One factor, encoded afresh, in the rows where it is defined."""
    quoted = f"`{factor}`" if factor in table else f"{{{factor}}}"
    return formulaic.model_matrix(f"0 + {quoted}", table, context=context)
