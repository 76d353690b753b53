"""Checks that text which is about to become levels was meant as levels."""

import unicodedata
from typing import Any

import numpy as np

from jaxreg.formula._columns import pd

_NUMBER = r"\s*[<>~]?\s*[-+−(]?\s*[$€£]?\s*[.,]?\d[\d\s.,']*(?:[eE][-+]?\d+)?\s*[%$€£)]?\s*"
_DATE = r"\s*(?:\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/]\d\d?[-/]\d{2,4})(?:[ T].*)?"
_MISSING_MARKS = ("", "-", "--", ".", "?", "na", "n/a", "n.a.", "nan", "null", "missing", "#n/a")


def check_is_text(values: Any, counts: np.ndarray, label: str, source: str | None) -> None:
    """Of the distinct `values`, each in `counts` rows. A factor has the `source` to put in C()."""
    inferred = pd.api.types.infer_dtype(values, skipna=True)
    if inferred not in ("string", "mixed", "mixed-integer", "empty"):
        raise TypeError(
            f"{label!r} holds {inferred} values. Convert it to numbers or text, or write "
            f"C({source}) if it is a factor."
        )
    texts = pd.Index(list(map(str, values)), dtype=object)
    is_value = ~texts.str.strip().str.lower().isin(_MISSING_MARKS)
    for pattern, what, remedy in (
        (_NUMBER, "numbers", "to_numeric"),
        (_DATE, "dates", "to_datetime"),
    ):
        matches = np.asarray(texts.str.fullmatch(pattern), bool)
        if 2 * matches.sum() > is_value.sum() or 2 * counts[matches].sum() > counts[is_value].sum():
            examples = ", ".join(map(repr, [*texts[matches][:2], *texts[~matches][:2]]))
            or_factor = f", or write C({source}) if it is a factor" if source else ""
            raise ValueError(
                f"{label!r} holds {what} as text, such as {examples}. Convert it with "
                f"pandas.{remedy}{or_factor}."
            )


def check_column(column: Any, label: str) -> None:
    """For a use that needs numbers or dates."""
    found = column.dropna().value_counts()
    if pd.api.types.infer_dtype(found.index) == "string":
        check_is_text(found.index, found.to_numpy(), label, None)


def check_spellings(values: Any, label: str, source: str) -> None:
    """No two may differ only in spaces, letter case, Unicode form or a final full stop."""
    seen: dict[str, Any] = {}
    for value in values:
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", str(value)).casefold())
        visible = (c for c in text if not c.isspace() and c.isprintable())
        first = seen.setdefault("".join(visible).removesuffix("."), value)
        if first is not value:
            look_alike = len({unicodedata.normalize("NFC", str(x)) for x in (first, value)}) == 1
            escapes = f" ({first!a} and {value!a})" if look_alike else ""
            raise ValueError(
                f"{label!r} has both {first!r} and {value!r}{escapes}, which look like one level "
                f"spelt in two ways. Mend the spelling, or write C({source}) if they are "
                "two levels."
            )
