"""What data frames know beyond their numbers: column names, column types and row labels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

Names = tuple[str, ...]


def column_labels(value: Any) -> list[Any] | None:
    """Of the columns of a pandas, polars or Arrow frame. None for anything else."""
    labels = getattr(value, "column_names" if hasattr(value, "num_rows") else "columns", None)
    return None if labels is None else list(labels)


def column_names(value: Any) -> Names | None:
    """Of a frame or a series, unless they are just the positions 0, 1, ..."""
    labels = column_labels(value)
    if labels is None:
        name = getattr(value, "name", None)
        return (name,) if isinstance(name, str) and name and len(value.shape) == 1 else None
    return None if labels == list(range(len(labels))) else tuple(map(str, labels))


def entry_names(value: Any) -> Names | None:
    """The labels of a pandas series or frame whose rows are named with text."""
    is_named = hasattr(value, "iloc") and all(isinstance(label, str) for label in value.index)
    return tuple(value.index) if is_named else None


def column_types(value: Any) -> list[str]:
    """In lower case, for each column of a frame, or once for anything else."""
    if column_labels(value) is None:
        return [str(getattr(value, "dtype", getattr(value, "type", ""))).lower()]
    types = value.schema.types if hasattr(value, "num_rows") else value.dtypes
    return [str(dtype).lower() for dtype in types]


def take_columns(frame: Any, positions: Sequence[int]) -> Any:
    if list(positions) == list(range(len(column_labels(frame) or [0]))):
        return frame
    if hasattr(frame, "num_rows"):
        return frame.select(positions)
    return frame.iloc[:, positions] if hasattr(frame, "iloc") else frame[:, positions]


def check_row_labels(**named: Any) -> None:
    """Rows pair up by position, which pandas labels that differ call into doubt."""
    labelled = {name: value.index for name, value in named.items() if hasattr(value, "iloc")}
    for (first, labels), (name, index) in itertools.pairwise(labelled.items()):
        if len(index) == len(labels) and not index.equals(labels):
            raise ValueError(
                f"{first} and {name} have different row labels, or the same in different orders. "
                f"Match them by label with {first}.align({name}, join='inner', axis=0), or by "
                f"position with .to_numpy()."
            )
