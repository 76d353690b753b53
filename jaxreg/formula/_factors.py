"""How a factor's values become columns: numbers as they are, and levels through their contrasts."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxreg._inputs.data import MAX_PREDICTORS
from jaxreg._optional import optional
from jaxreg._report.table import listing
from jaxreg.formula._columns import Columns, kind_of, pd, standard
from jaxreg.formula._expression import Expression
from jaxreg.formula._text import check_is_text, check_spellings
from jaxreg.formula._transforms import C
from jaxreg.formula._values import Labels, Numbers, Values

contrasts = optional("formulaic.transforms.contrasts", "formula")


@dataclasses.dataclass(frozen=True, eq=False)
class Numeric:
    """Its entry for a row is one number, or those of a basis."""

    label: str
    fields: tuple[Any, ...] | None
    redundant: int | None
    is_flag: bool  # a boolean that takes both values

    @property
    def spans_intercept(self) -> bool:
        return self.redundant is not None

    def width(self, reduced: bool) -> int:
        return len(self.fields or [None]) - reduced

    def names(self, reduced: bool) -> list[str]:
        if self.fields is None:
            return [self.label]
        kept = (f for j, f in enumerate(self.fields) if not (reduced and j == self.redundant))
        return [f"{self.label}[{field}]" for field in kept]

    def entries(self, values: Values, rows: Any) -> np.ndarray:
        if not isinstance(values, Numbers) or values.fields != self.fields:
            raise ValueError(
                f"{self.label!r} does not give the numbers here that it did in the fit."
            )
        return values.matrix[rows]

    def columns(self, entries: np.ndarray, reduced: bool) -> np.ndarray:
        return (
            np.delete(entries, self.redundant, 1)
            if reduced and self.redundant is not None
            else entries
        )

    def corners(self) -> np.ndarray:
        """Entries that between them determine any linear function of the factor."""
        width = self.width(False)
        return np.eye(width) if self.spans_intercept else np.eye(width + 1, width, -1)


@dataclasses.dataclass(frozen=True, eq=False)
class Categorical:
    """Its entry for a row is the position of the row's level."""

    label: str
    levels: list[Any]
    contrasts: Any
    spans_intercept: bool

    def width(self, reduced: bool) -> int:
        return len(self._fields(reduced))

    def names(self, reduced: bool) -> list[str]:
        form = self.contrasts.get_factor_format(self.levels, reduced_rank=reduced)
        return [form.format(name=self.label, field=field) for field in self._fields(reduced)]

    def entries(self, values: Values, rows: Any) -> np.ndarray:
        series = values.series if isinstance(values, Labels) else pd.Series(values.matrix[:, 0])
        codes, found = series.array[rows].factorize()
        return _positions(found.tolist(), self.levels, self.label, "the fit did not see")[codes]

    def columns(self, entries: np.ndarray, reduced: bool) -> np.ndarray:
        return (self._reduced if reduced else self._full).take(entries, 0)

    def corners(self) -> np.ndarray:
        return np.arange(len(self.levels))

    def _fields(self, reduced: bool) -> list[Any]:
        if reduced and len(self.levels) == 1:
            return []
        return list(self.contrasts.get_coding_column_names(self.levels, reduced_rank=reduced))

    def _coding(self, reduced: bool) -> np.ndarray:
        try:
            matrix = np.array(self.contrasts.get_coding_matrix(self.levels, reduced), float)
        except ValueError as error:
            raise ValueError(
                f"The contrasts of {self.label!r} do not suit its {len(self.levels)} levels."
            ) from error
        # Polynomial contrasts leave rounding where they mean 0, which would hide an empty cell.
        return np.where(np.abs(matrix) < 1e-14 * np.abs(matrix).max(), 0, matrix)

    @functools.cached_property
    def _full(self) -> np.ndarray:
        return self._coding(False)

    @functools.cached_property
    def _reduced(self) -> np.ndarray:
        return self._coding(True)


Factor = Numeric | Categorical


def has_levels(factor: Factor) -> bool:
    """A boolean has them too, though its one column is coded as a number's is."""
    return isinstance(factor, Categorical) or factor.is_flag


def learn(
    expression: Expression, values: Values, rows: Any, table: Columns
) -> tuple[Factor, np.ndarray]:
    """The factor as the `rows` that count define it, and its entries for them."""
    label = expression.label
    if isinstance(values, Numbers):
        entries = values.matrix[rows]
        is_flag = values.is_boolean and bool(entries.any() and not entries.all())
        return Numeric(label, values.fields, values.redundant, is_flag), entries
    kinds = {kind_of(table.series[name]) for name in expression.columns}
    try:
        codes, found = values.series.array[rows].factorize()
    except TypeError as error:
        raise TypeError(
            f"{label!r} holds lists or the like, which cannot be levels. Give each row one value."
        ) from error
    # Text that a term has made out of numbers or dates is meant as levels.
    if values.asked is None and kind_of(values.series) == "text" and "text" in kinds:
        some = np.asarray(found[: MAX_PREDICTORS + 1], object)
        check_is_text(some, np.bincount(codes)[: len(some)], label, expression.source)
        check_spellings(some, label, expression.source)
    if len(found) > MAX_PREDICTORS + 1:
        raise ValueError(
            f"{label!r} has {len(found):,} levels, and the limit is {MAX_PREDICTORS:,} columns. "
            "Leave it out if it only identifies rows."
        )
    asked, distinct = values.asked or C(None), standard(pd.Series(found))
    if kind_of(distinct) == "number" and "number" not in kinds and (distinct % 1 == 0).all():
        distinct = distinct.astype(np.int64)  # so that the levels of `year // 10` read 199
    met = distinct.tolist()
    if asked.levels is None:
        levels = pd.Categorical(distinct).remove_unused_categories().categories.tolist()
    else:
        _positions(met, list(asked.levels), label, "its levels= leaves out")
        levels = list(filter(set(met).__contains__, asked.levels))
    factor = Categorical(label, levels, _as_contrasts(asked.contrasts), asked.spans_intercept)
    return factor, _positions(met, levels, label, "")[codes]


def _as_contrasts(given: Any) -> Any:
    if given is None:
        return contrasts.TreatmentContrasts()
    given = given() if isinstance(given, type) else given
    return given if isinstance(given, contrasts.Contrasts) else contrasts.CustomContrasts(given)


def _positions(found: list[Any], levels: list[Any], label: str, fault: str) -> np.ndarray:
    place = {level: j for j, level in enumerate(levels)}
    if unseen := [level for level in found if level not in place]:
        raise ValueError(unknown_levels(label, unseen, levels, fault))
    return np.array([place[level] for level in found], np.intp)


def unknown_levels(label: str, unseen: list[Any], levels: list[Any], fault: str) -> str:
    return (
        f"{label!r} has {listing(list(map(repr, unseen)), 'level')}, which {fault}. It knows "
        f"{listing(list(map(repr, levels)), most=10)}. Drop those rows, or recode them."
    )
