"""Columns as pandas series, with one type for each kind of value whichever library held them."""

import dataclasses
import datetime
import decimal
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jaxreg._inputs.digits import eps_of_type
from jaxreg._inputs.frames import (
    arrow_if_polars,
    column_types,
    row_labels,
    table_columns,
    table_names,
)
from jaxreg._inputs.names import position_of
from jaxreg._optional import optional
from jaxreg._report.table import listing

pd = optional("pandas", "formula")

type Kind = Literal["number", "integer", "boolean", "date", "duration", "category", "text"]
NUMERIC = ("number", "integer", "boolean")
UNITS = {"date": "days since 1970-01-01 UTC", "duration": "days"}
_KINDS: dict[str, Kind] = {"f": "number", "i": "integer", "u": "integer", "b": "boolean"}
_KINDS |= {"M": "date", "m": "duration"}
_NULLABLE = {"i": "Int64", "u": "UInt64", "b": "boolean"}


@dataclasses.dataclass(frozen=True)
class Columns:
    """Some of a frame's columns. Each is indexed by position, so that repeated labels are safe."""

    series: dict[str, Any]
    labels: Any  # the frame's own, of its rows
    eps: dict[str, float] = dataclasses.field(default_factory=dict)  # of those that came narrow

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray, names: Iterable[str]) -> Columns:
        taken = {name: self.series[name].iloc[rows].reset_index(drop=True) for name in names}
        return Columns(taken, self.labels[rows])

    def gaps(self, names: Iterable[str]) -> np.ndarray:
        """Whether each row lacks a value in any of these columns."""
        found = np.zeros(len(self), bool)
        for name in names:
            found |= is_missing(self.series[name])
        return found

    def name_rows(self, flags: np.ndarray) -> str:
        return listing(self.labels[flags].tolist(), "row")


def read(frame: Any, names: Iterable[str]) -> Columns:
    available, names = table_names(frame), list(dict.fromkeys(names))
    # With no column wanted, the first still tells the number of rows.
    positions = [position_of(name, available) for name in names] or [0][: len(available)]
    given = table_columns(frame, positions)
    series = [as_series(column, available[j]) for column, j in zip(given, positions, strict=True)]
    labels = row_labels(frame)
    if labels is None:
        lengths = {available[j]: len(one) for j, one in zip(positions, series, strict=True)}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns must have one length. Got {lengths}.")
        indices = [index for index in map(row_labels, given) if index is not None]
        if not all(index.equals(indices[0]) for index in indices):
            raise ValueError(
                "The columns have different row labels. Align them, or pass .to_numpy()."
            )
        labels = indices[0] if indices else pd.RangeIndex(max(lengths.values(), default=0))
    eps = zip(names, (eps_of_type(*column_types(column)) for column in given), strict=False)
    return Columns(dict(zip(names, series, strict=False)), labels, {k: e for k, e in eps if e})


def as_series(column: Any, name: str) -> Any:
    """In its standard type, and safe from later changes to the caller's own."""
    column = arrow_if_polars(column)
    if isinstance(column, pd.Series):
        return standard(column.reset_index(drop=True))
    if hasattr(type(column), "to_pandas"):
        return standard(pd.Series(pd.arrays.ArrowExtensionArray(column)))
    if not hasattr(column, "shape"):
        if isinstance(column, Iterable) and not isinstance(column, Sequence):
            remedy = "pandas.DataFrame(data)" if isinstance(column, Mapping) else "it as a list"
            raise TypeError(f"Column {name!r} is a {type(column).__name__}. Pass {remedy}.")
        items = list(column) if isinstance(column, list | tuple | range) else [column]
        series = pd.Series(items)  # in which a gap turns integers into floats
        return standard(pd.Series(items, dtype=object) if series.hasnans else series)
    if not isinstance(column, pd.Index | pd.api.extensions.ExtensionArray):
        column = np.atleast_1d(column)
        if column.ndim > 1:
            raise ValueError(f"Column {name!r} has shape {column.shape}. Give each its own name.")
        column = column.astype(float) if column.dtype.name == "bfloat16" else column
    return standard(pd.Series(column, copy=True))


def kind_of(series: Any) -> Kind:
    """Of a `standard` series. Whatever has no kind of its own counts as text."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        return "category"
    return _KINDS.get(series.dtype.kind, "text")


def standard(series: Any) -> Any:
    """Numbers in 64 bits. Integers and booleans are nullable only where they have gaps."""
    if series.dtype == np.float64:
        return series
    if isinstance(series.dtype, pd.ArrowDtype):
        series = _from_arrow(series)
    if series.dtype == object:
        series = _from_objects(series)
    kind = kind_of(series)
    if kind == "number":
        return _in_float64(series)
    if kind in ("integer", "boolean"):
        code = "b" if kind == "boolean" else "u" if (series > 2**63 - 1).any() else "i"
        nullable = pd.api.types.pandas_dtype(_NULLABLE[code])
        return series.astype(nullable if series.hasnans else nullable.numpy_dtype)
    return series


def _from_arrow(series: Any) -> Any:
    array, types = series.array.__arrow_array__(), optional("pyarrow", "formula").types
    if series.dtype.kind in "iubf":
        return series
    if types.is_string(array.type) or types.is_large_string(array.type):
        return series.astype("string")
    if not types.is_dictionary(array.type):
        return array.to_pandas(date_as_object=False).set_axis(series.index)
    if array.type.ordered:
        levels = dict.fromkeys(x for chunk in array.chunks for x in chunk.dictionary.to_pylist())
    values = _from_arrow(series.astype(pd.ArrowDtype(array.type.value_type)))
    # An unordered dictionary is in the order in which its values happened to be met.
    dtype = pd.CategoricalDtype(list(levels), True) if array.type.ordered else "category"
    return standard(values).astype(dtype)


def _from_objects(series: Any) -> Any:
    if pd.api.types.infer_dtype(series, skipna=True) == "string":
        return series
    gaps = series.isna()
    types = set(map(type, series[~gaps]))

    def are_all(*kinds: type) -> bool:
        return all(issubclass(found, kinds) for found in types)

    if not types:
        return pd.Series(np.nan, series.index)
    series = series.mask(gaps, None)
    if are_all(datetime.timedelta, np.timedelta64):
        return pd.to_timedelta(series)
    if are_all(datetime.date, np.datetime64):
        zones = {getattr(value, "tzinfo", None) for value in series[~gaps]}
        return pd.to_datetime(series, utc=len(zones) > 1)
    if are_all(bool, np.bool_):
        return series.astype("boolean")
    if are_all(numbers.Integral) and bool not in types and abs(series[~gaps]).max() < 2**63:
        return series.astype("Int64")
    if are_all(numbers.Real, decimal.Decimal, np.bool_):
        return _in_float64(series)
    return series


def _in_float64(series: Any) -> Any:
    return pd.Series(series.to_numpy(float, na_value=np.nan), series.index, copy=False)


def is_missing(series: Any) -> np.ndarray:
    return np.asarray(pd.isna(series.array))


def with_room_for_gaps(series: Any) -> Any:
    """pandas would otherwise turn integers into floats, and booleans into objects."""
    return series.astype(_NULLABLE[series.dtype.kind]) if series.dtype.kind in "iub" else series


def without_categories(series: Any) -> Any:
    return standard(series.astype(object)) if kind_of(series) == "category" else series


def as_floats(series: Any) -> Any:
    """Of a `standard` series. Dates and durations are in days, and text stays as it is."""
    series = without_categories(series)
    if kind_of(series) == "date":
        epoch = pd.Timestamp("1970-01-01", tz=series.dt.tz and "UTC")
        series = series - epoch
    if kind_of(series) == "duration":
        series = series / np.timedelta64(1, "D")
    return _in_float64(series) if kind_of(series) in ("integer", "boolean") else series


def like(new: Columns, fitted: Mapping[str, Any]) -> Columns:
    """With each column in the type that it had in the fit, so that a term means the same."""
    series = {name: _like(one, fitted[name], name) for name, one in new.series.items()}
    return dataclasses.replace(new, series=series)


def _like(new: Any, old: Any, name: str) -> Any:
    wanted = kind_of(old)
    if is_missing(new).all():
        return with_room_for_gaps(old.iloc[:0]).reindex(new.index)
    new = without_categories(new)
    if wanted == "category":
        known = old.cat.categories
        unseen = [value for value in new.dropna().unique().tolist() if value not in known]
        levels = known.append(pd.Index(unseen)) if unseen else known
        # An unseen interval may overlap the others, which pandas can look up only as objects.
        codes = (levels.astype(object) if unseen else levels).get_indexer(new)
        return pd.Series(pd.Categorical.from_codes(codes, levels, old.cat.ordered))
    found = kind_of(new)
    if wanted in NUMERIC and found in NUMERIC:
        values = as_floats(new).dropna()
        if wanted == "boolean" and values.isin([0, 1]).all():
            return standard(new.astype("boolean"))
        if wanted == "integer" and ((values % 1 == 0) & (abs(values) < 2**63)).all():
            return standard(new.astype("Int64"))
        return new if wanted == found else as_floats(new)
    if found != wanted and not (wanted == "text" and old.dtype == object):
        held, holds = (kind if kind == "text" else f"{kind}s" for kind in (wanted, found))
        raise TypeError(f"Column {name!r} held {held} in the fit, but holds {holds} here.")
    return _in_zone(new, old.dt.tz, name) if wanted == "date" else new


def _in_zone(dates: Any, zone: Any, name: str) -> Any:
    if (dates.dt.tz is None) != (zone is None) and str(dates.dt.tz or zone) != "UTC":
        raise TypeError(
            f"Column {name!r} had the time zone {zone} in the fit, but has {dates.dt.tz} here. "
            "Make them agree, with .dt.tz_localize()."
        )
    return dates.dt.tz_localize(zone) if dates.dt.tz is None else dates.dt.tz_convert(zone)
