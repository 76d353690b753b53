"""The one reader of pandas, polars and Arrow frames: their columns, names, types and row labels.

It imports none of them, and goes by a value's class, since pandas shows columns as attributes.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

type Names = tuple[str, ...]


def _is_arrow(value: Any) -> bool:
    return hasattr(type(value), "num_rows")


def row_labels(value: Any) -> Any:
    """The index of a pandas frame or series. None for anything else."""
    return value.index if hasattr(type(value), "iloc") else None


def column_labels(value: Any) -> list[Any] | None:
    """Of the columns of a pandas, polars or Arrow frame. None for anything else."""
    if not hasattr(type(value), "columns"):
        return None
    if hasattr(type(value), "collect"):
        raise TypeError("The frame is lazy. Pass frame.collect().")
    return list(value.column_names if _is_arrow(value) else value.columns)


def table_names(table: Any) -> Names:
    """Of a frame or a dict of columns, as text even where they are positions."""
    labels = list(table) if isinstance(table, Mapping) else column_labels(table)
    if labels is None:
        raise TypeError(
            "The data must be a pandas, polars or Arrow data frame, or a dict of columns. "
            f"Got {type(table).__name__}. For arrays, use jaxreg.fit(X, y)."
        )
    return tuple(map(str, labels))


def table_columns(table: Any, positions: Sequence[int]) -> list[Any]:
    """Of a frame or a dict of columns. Those of polars come as Arrow arrays."""
    if isinstance(table, Mapping):
        every = list(table.values())
        return [arrow_if_polars(every[j]) for j in positions]
    if _is_arrow(table):
        return [table.column(j) for j in positions]
    if row_labels(table) is None:
        return [arrow_if_polars(table[:, j]) for j in positions]
    return [table.iloc[:, j] for j in positions]


def arrow_if_polars(column: Any) -> Any:
    return column.to_arrow() if hasattr(type(column), "to_arrow") else column


def column_names(value: Any) -> Names | None:
    """Of a frame or a series, unless they are just the positions 0, 1, ..."""
    labels = column_labels(value)
    if labels is None:
        name = getattr(value, "name", None)
        return (name,) if isinstance(name, str) and name and len(value.shape) == 1 else None
    return None if labels == list(range(len(labels))) else tuple(map(str, labels))


def entry_names(value: Any) -> Names | None:
    """The labels of a pandas series or frame whose rows are named with text."""
    labels = row_labels(value)
    is_named = labels is not None and all(isinstance(label, str) for label in labels)
    return tuple(labels) if is_named else None


def column_types(value: Any) -> list[str]:
    """In lower case, for each column of a frame, or once for anything else."""
    if column_labels(value) is None:
        return [str(getattr(value, "dtype", getattr(value, "type", ""))).lower()]
    types = value.schema.types if _is_arrow(value) else value.dtypes
    return [str(dtype).lower() for dtype in types]


def take_columns(frame: Any, positions: Sequence[int]) -> Any:
    if list(positions) == list(range(len(column_labels(frame) or [0]))):
        return frame
    if _is_arrow(frame):
        return frame.select(positions)
    return frame[:, positions] if row_labels(frame) is None else frame.iloc[:, positions]


def check_row_labels(**named: Any) -> None:
    """Rows pair up by position, which pandas labels that differ call into doubt."""
    labelled = {name: value.index for name, value in named.items() if row_labels(value) is not None}
    for (first, labels), (name, index) in itertools.pairwise(labelled.items()):
        if len(index) == len(labels) and not index.equals(labels):
            raise ValueError(
                f"{first} and {name} have different row labels, or the same in different orders. "
                f"Match them by label with {first}.align({name}, join='inner', axis=0), or by "
                f"position with .to_numpy()."
            )
