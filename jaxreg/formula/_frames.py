"""From frames as people hold them to columns that mean one thing."""

from __future__ import annotations

import datetime
import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from jaxreg._inputs.frames import column_names
from jaxreg._optional import optional

pd = optional("pandas", "formula")

Kind = Literal["number", "date", "duration", "level", "code"]
UNITS = {"date": "days since 1970-01-01 UTC", "duration": "days"}
_NUMBER = r"\s*[<>~]?\s*[-+−(]?\s*[$€£]?\s*[.,]?\d[\d\s.,']*(?:[eE][-+]?\d+)?\s*[%$€£)]?\s*"
_MISSING_MARKS = ("", "-", "--", ".", "?", "na", "n/a", "n.a.", "nan", "null", "missing", "#n/a")
_DATE = r"\s*(?:\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/]\d\d?[-/]\d{2,4})(?:[ T].*)?"


def names_of(frame: Any) -> list[str]:
    if not isinstance(frame, Mapping) and not hasattr(frame, "columns"):
        raise TypeError(
            "The data must be a pandas or polars data frame, or a dict of columns. "
            f"Got {type(frame).__name__}. For arrays, use jaxreg.fit(X, y)."
        )
    if hasattr(frame, "collect"):
        raise TypeError("The frame is lazy. Pass frame.collect().")
    return list(map(str, frame) if isinstance(frame, Mapping) else column_names(frame) or [])


def select(frame: Any, wanted: Iterable[str]) -> Any:
    """These columns, as a pandas frame with the caller's row labels."""
    available, wanted = names_of(frame), list(dict.fromkeys(wanted))
    for name in wanted:
        if name not in available:
            raise ValueError(f"There is no column {name!r}.{nearest(name, available)}")
        if available.count(name) > 1:
            raise ValueError(f"More than one column is called {name!r}. Rename them.")
    positions = [available.index(name) for name in wanted]
    if isinstance(frame, pd.DataFrame):
        return frame.iloc[:, positions].set_axis(wanted, axis=1)
    if not isinstance(frame, Mapping):
        return frame.select(wanted).to_pandas() if wanted else pd.DataFrame(index=range(len(frame)))
    columns = list(frame.values())
    chosen = {name: as_column(columns[i]) for name, i in zip(wanted, positions, strict=True)}
    lengths = {name: len(column) for name, column in chosen.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The columns must have one length. Got {lengths}.")
    labels = [column.index for column in chosen.values() if isinstance(column, pd.Series)]
    if not all(index.equals(labels[0]) for index in labels):
        raise ValueError("The columns have different row labels. Align them, or pass .to_numpy().")
    return pd.DataFrame(chosen, index=None if chosen else range(len(columns[0])))


def nearest(name: str, available: Iterable[str]) -> str:
    by_case = {option.casefold(): option for option in available}
    close = difflib.get_close_matches(name.casefold(), by_case, n=1, cutoff=0.5)
    if not close:
        return ""
    meant = by_case[close[0]]
    quoting = f" Inside a call, write `{meant}`." * meant.startswith(f"{name}.")
    return f" Did you mean {meant!r}?{quoting}"


def kind_of(column: Any, name: str, as_levels: bool = False) -> Kind:
    """`as_levels` says that the formula asks for a factor, or for the parts of a date."""
    if str(column.dtype).startswith(("category", "dictionary")):
        return "level"
    inferred = pd.api.types.infer_dtype(column, skipna=True)
    if inferred in ("datetime64", "datetime", "date"):
        return "code" if as_levels else "date"
    if inferred in ("timedelta64", "timedelta"):
        return "duration"
    if as_levels and inferred in ("integer", "boolean"):  # so that the levels read 4, not 4.0
        return "code"
    if inferred in ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"):
        return "number"
    if as_levels:
        return "level"
    if inferred not in ("string", "mixed", "mixed-integer"):
        raise TypeError(f"Column {name!r} holds {inferred} values. Convert it to numbers or text.")
    counts = column.value_counts()
    texts = counts.index.map(str)
    is_value = ~texts.str.strip().str.lower().isin(_MISSING_MARKS)
    for pattern, what, remedy in (
        (_NUMBER, "numbers", "to_numeric"),
        (_DATE, "dates", "to_datetime"),
    ):
        matches = np.asarray(texts.str.fullmatch(pattern), bool)
        if 2 * matches.sum() > is_value.sum() or 2 * counts[matches].sum() > counts[is_value].sum():
            examples = ", ".join(map(repr, [*texts[matches][:2], *texts[~matches][:2]]))
            raise ValueError(
                f"Column {name!r} holds {what} as text, such as {examples}, and would become a "
                f"factor. Convert it with pandas.{remedy}, or write C({name}) if it is a factor."
            )
    return "level"


def convert(column: Any, kind: Kind) -> Any:
    """Levels as a categorical with no unused level, and the rest as floats."""
    if kind == "level":
        if str(column.dtype).startswith("dictionary"):
            column = column.array.__arrow_array__().to_pandas()
        return pd.Categorical(column).remove_unused_categories()
    if kind == "code":
        return pd.Series(column.tolist())
    if kind == "date":
        column = pd.to_datetime(column, utc=True) - datetime.datetime(
            1970, 1, 1, tzinfo=datetime.UTC
        )
    if kind != "number":
        column = pd.to_timedelta(column) / datetime.timedelta(days=1)
    return column.to_numpy(float, na_value=np.nan)


def as_column(values: Any) -> Any:
    if hasattr(values, "to_pandas"):
        return values.to_pandas().array
    if isinstance(values, pd.Series | pd.api.extensions.ExtensionArray | list):
        return values
    return np.atleast_1d(values)
