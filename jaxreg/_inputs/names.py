"""Column names: how a later frame is matched to them, and how results are labelled."""

import collections
import difflib
import re
from collections.abc import Iterable
from typing import Any

from jaxreg._inputs.frames import Names, column_labels, column_names, entry_names, take_columns
from jaxreg._report.table import listing

_INTERCEPT = re.compile(r".*intercept.*|_?cons(t|tant)?|1|(b|beta|β)_?[0₀]", re.IGNORECASE)


def positions(wanted: Names, found: Names, what: str) -> list[int]:
    """Where each of the `wanted` names is among those `found` in `what`."""
    if wanted == found:
        return list(range(len(found)))
    place = {name: j for j, name in enumerate(found)}
    if missing := [repr(name) for name in wanted if name not in place]:
        has = listing(list(map(repr, found)) or ["no names"])
        raise ValueError(
            f"{what} lacks {listing(missing, 'column')}. It has {has}. "
            "Columns are matched by name: add or rename them, or pass .to_numpy() to go by "
            "position. For a formula's terms, use the methods of its fit, such as .predict(frame)."
        )
    counts = collections.Counter(wanted) + collections.Counter(found)
    if repeated := [name for name in wanted if counts[name] > 2]:
        raise ValueError(
            f"More than one column is called {repeated[0]!r}, so {what} cannot be matched by name. "
            "Rename them, or pass .to_numpy() to go by position."
        )
    return [place[name] for name in wanted]


def nearest(name: str, available: Iterable[str]) -> str:
    """A sentence that suggests what a misspelt name meant, if anything is close."""
    by_case = {option.casefold(): option for option in available}
    close = difflib.get_close_matches(name.casefold(), by_case, n=1, cutoff=0.5)
    if not close:
        return ""
    meant = by_case[close[0]]
    quoting = f" Inside a call, write `{meant}`." if meant.startswith(f"{name}.") else ""
    return f" Did you mean {meant!r}?{quoting}"


def position_of(name: str, available: Names) -> int:
    """Of the one column with this name."""
    if name not in available:
        has = f" The frame has {listing(list(map(repr, available)) or ['none'], most=10)}."
        raise ValueError(f"There is no column {name!r}.{nearest(name, available) or has}")
    if available.count(name) > 1:
        raise ValueError(f"More than one column is called {name!r}. Rename them.")
    return available.index(name)


def matched(value: Any, names: Names | None, what: str) -> Any:
    """The columns of `value` with these `names`, in their order. Arrays go by position."""
    found, labels = column_names(value), column_labels(value)
    if labels is None and not (found and names):
        return value
    return take_columns(
        value, order_of(names, found, len(labels) if labels is not None else 1, what)
    )


def order_of(wanted: Names | None, found: Names | None, size: int, what: str) -> list[int]:
    """Like `positions`. Unnamed columns go by position, unless the names are positions too."""
    numbers = tuple(map(str, range(size)))
    if found is None:
        found, wanted = numbers, wanted if wanted and set(wanted) <= set(numbers) else numbers
    elif wanted is None:
        wanted = numbers if set(numbers) == set(found) else found
    return positions(wanted, found, what)


def by_label(series: Any, names: Names | None, what: str) -> Any:
    """The entries of a pandas series in the order of `names`, if it is labelled with text."""
    found = entry_names(series)
    return series.iloc[positions(names, found, what)] if names and found else series


def coefficient_names(names: Any, p: int, intercept: bool) -> list[str]:
    """From names of the predictors or of all the coefficients. By default x1, x2 and so on."""
    if names is None:
        names = [f"x{j + 1}" for j in range(p)]
    labels = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(labels) == p:
        return ["Intercept", *labels] if intercept else labels
    # Otherwise the response's name among a frame's columns would move the labels along by one.
    if intercept and len(labels) == p + 1 and _INTERCEPT.fullmatch(labels[0]):
        return labels
    also = f", or {p + 1} with 'Intercept' first" if intercept else ""
    raise ValueError(
        f"names must have {p} entries, one a predictor and none for the response{also}. "
        f"Got {len(labels)}: {listing(list(map(repr, labels)) or ['none'])}."
    )
