"""What an expression gave, as numbers or as labels, with an entry for each row."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxreg._optional import optional
from jaxreg.formula._columns import as_floats, as_series, is_missing, kind_of, pd
from jaxreg.formula._transforms import C

FactorValues = optional("formulaic", "formula").FactorValues


@dataclasses.dataclass(frozen=True)
class Numbers:
    matrix: np.ndarray
    fields: tuple[Any, ...] | None = None  # of a basis, such as a spline's
    redundant: int | None = None  # the column to leave out beside an intercept
    is_boolean: bool = False

    def gaps(self) -> np.ndarray:
        return np.isnan(self.matrix).any(1)


@dataclasses.dataclass(frozen=True)
class Labels:
    series: Any
    asked: C | None = None

    def gaps(self) -> np.ndarray:
        return is_missing(self.series)


Values = Numbers | Labels


def as_values(result: Any, size: int) -> Values:
    described = getattr(result, "__formulaic_metadata__", None)
    result = result if described is None else result.__wrapped__
    if described is not None and described.kind.value == "categorical":
        result = C(result, spans_intercept=described.spans_intercept)
    if isinstance(result, C):
        return Labels(_by_row(result.data, size), dataclasses.replace(result, data=None))
    if isinstance(result, Mapping | pd.DataFrame):
        columns = dict(result.items())
    elif getattr(result, "ndim", 1) == 2:
        names = getattr(described, "column_names", None) or range(result.shape[1])
        columns = dict(zip(names, np.asarray(result).T, strict=True))
    else:
        series = _by_row(result, size)
        if kind_of(series) in ("text", "category"):
            return Labels(series)
        is_boolean = kind_of(series) == "boolean"
        return Numbers(as_floats(series).to_numpy()[:, None], is_boolean=is_boolean)
    matrix = np.column_stack([as_floats(_by_row(one, size)) for one in columns.values()])
    spans = described is not None and described.spans_intercept
    redundant = list(columns).index(described.drop_field) if spans else None  # type: ignore[union-attr]
    return Numbers(matrix.astype(float, copy=False), tuple(columns), redundant)


def _by_row(column: Any, size: int) -> Any:
    column = getattr(column, "__wrapped__", column) if isinstance(column, FactorValues) else column
    if isinstance(column, pd.Series) and len(column) == size:
        # A step by groups, or a sort, may have moved the rows, which keep their positions.
        positions, ordered = column.index.get_level_values(-1), pd.RangeIndex(size)
        if not positions.equals(ordered) and positions.sort_values().equals(ordered):
            column = column.iloc[positions.argsort()]
    has_rows = isinstance(column, list | tuple) or np.ndim(column) == 1
    if not has_rows or len(column) != size:
        found = f"{len(column):,} values" if has_rows else f"one {type(column).__name__}"
        raise ValueError(f"it must give a value for each of the {size:,} rows, but gives {found}")
    return as_series(column, "")


def each_column(change: Callable[[Any], Any], result: Any) -> Any:
    """Apply `change` to a column, or to each of a basis. Anything else stays as it is."""
    if isinstance(result, FactorValues):
        described = result.__formulaic_metadata__
        return FactorValues(each_column(change, result.__wrapped__), metadata=described)
    if type(result) is dict:
        return {name: each_column(change, column) for name, column in result.items()}
    if isinstance(result, pd.DataFrame):
        return pd.DataFrame({name: change(column) for name, column in result.items()})
    if isinstance(result, np.ndarray) and result.ndim == 2 and result.size:
        return np.column_stack([change(column.astype(float)) for column in result.T])
    is_column = isinstance(result, pd.Series | np.ndarray | pd.Categorical) and result.ndim == 1
    return change(result) if is_column else result
