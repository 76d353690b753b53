"""What operators and calls do to columns inside a formula.

They do what pandas does, except that arithmetic is in floats, a date used as a number is in days,
a gap stays a gap, and transforms such as `center` learn from the rows that count.
"""

import datetime
import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxreg.formula._columns import (
    NUMERIC,
    as_floats,
    is_missing,
    kind_of,
    pd,
    standard,
    with_room_for_gaps,
    without_categories,
)
from jaxreg.formula._text import check_column
from jaxreg.formula._transforms import TRANSFORMS, C
from jaxreg.formula._values import each_column

type Form = Callable[[Any], Any]

DEAL_WITH_GAPS = {"fillna", "ffill", "bfill", "interpolate", "combine_first", "nan_to_num"}
DEAL_WITH_GAPS |= {"isna", "isnull", "notna", "notnull", "isnan", "isnat", "isfinite"}
# Only a gap in the condition of these is a gap whichever value they choose.
_CHOOSE = {"where", "mask", "select"}
_BY_ROW = {"map", "apply"}
_OPERATOR_METHODS = {"add", "sub", "subtract", "mul", "multiply", "div", "floordiv", "mod", "pow"}
_OPERATOR_METHODS |= {"radd", "rsub", "rmul", "rpow"}
_ARITHMETIC_METHODS = _OPERATOR_METHODS | {"diff", "prod", "cumprod", "dot", "apply", "pipe"}
_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)

_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mult": operator.mul, "Pow": operator.pow}
_ARITHMETIC |= {"Div": operator.truediv, "FloorDiv": operator.floordiv, "Mod": operator.mod}
_SIGNS = {"USub": operator.neg, "UAdd": operator.pos}
_COMPARISONS = {"Eq": operator.eq, "NotEq": operator.ne, "Lt": operator.lt, "LtE": operator.le}
_COMPARISONS |= {"Gt": operator.gt, "GtE": operator.ge}
_LOGIC = {"BitAnd": operator.and_, "BitOr": operator.or_, "BitXor": operator.xor}


class Operations:
    """One run of an expression. `states` holds what its transforms have learnt, or are to learn."""

    OPERATORS: ClassVar[dict[str, Any]] = {
        **_ARITHMETIC,
        **_SIGNS,
        **_COMPARISONS,
        **_LOGIC,
        "Invert": operator.invert,
    }

    def __init__(self, counts: np.ndarray, states: dict[int, Any]) -> None:
        self.counts, self.states = counts, states
        self.undefined = np.zeros(len(counts), bool)
        """Where a step that goes row by row, such as a log, made a gap out of a value."""
        self._positions = pd.RangeIndex(len(counts))

    def operator(self, symbol: str, *operands: Any) -> Any:
        function, gaps = self.OPERATORS[symbol], self._gaps(operands)
        if symbol in _LOGIC or symbol == "Invert":
            return function(*_as_logic(symbol, operands))
        operands = tuple(map(_as_timestamp, operands))
        forms: list[Form] = [_unchanged if symbol in _COMPARISONS else _in_floats, _in_days]
        if _mix_times_and_numbers(operands):
            forms = [_in_days]
        if symbol in _COMPARISONS:
            _check_compared_text(symbol, operands)
        result = _first_that_works(function, forms, operands, {})
        self._note_undefined(result, gaps)
        return self._blanked(result, gaps)

    def array(self, value: Any) -> Any:
        """Calls give series, but only an array can take another axis, as in `[:, None]`."""
        return value.to_numpy() if self._is_column(value) else value

    def attribute(self, owner: Any, path: str) -> Any:
        return self._blanked(operator.attrgetter(path)(owner), self._gaps([owner]))

    def method(self, owner: Any, name: str, site: int, /, *arguments: Any, **options: Any) -> Any:
        find = operator.attrgetter(name)
        if name == "astype" and _is_time(owner) and _names_a_number(*arguments, *options.values()):
            owner = _in_days(owner)
        if not self._is_column(owner):
            return self.function(find(owner), name, site, *arguments, **options)

        def call(owner: Any, /, *arguments: Any, **options: Any) -> Any:
            return find(owner)(*arguments, **options)

        forms = [_in_floats if name in _ARITHMETIC_METHODS else _unchanged, _in_days, _unchanged]
        if name in _OPERATOR_METHODS and _mix_times_and_numbers([owner, *arguments]):
            forms = [_in_days]
        gaps = self._gaps_through(name, [owner], arguments, options)
        result = self._on_rows(call, forms, (owner, *arguments), options, gaps)
        if name in _BY_ROW and self._is_column(result) and kind_of(result) == "category":
            # pandas keeps the type even where the new categories are amounts.
            result = result if result.cat.categories.dtype.kind == "O" else _in_floats(result)
        if name in _BY_ROW:
            self._note_undefined(result, gaps)
        return self._blanked(result, gaps)

    def function(
        self, function: Any, name: str, site: int, /, *arguments: Any, **options: Any
    ) -> Any:
        if function is C or function is TRANSFORMS["I"]:
            return function(*arguments, **options)
        if getattr(function, "__is_stateful_transform__", False):
            return self._transform(function, site, arguments, options)
        gaps = self._gaps_through(name, [], arguments, options)
        forms: list[Form] = [self._columns_in_floats, self._columns_in_days, _unchanged]
        if isinstance(function, np.ufunc) and _mix_times_and_numbers(arguments):
            forms = [_in_days]
        if function is TRANSFORMS["lag"]:
            forms = [lambda one: with_room_for_gaps(one) if self._is_column(one) else one]
        result = self._on_rows(function, forms, arguments, options, gaps)
        if gaps.any() and not gaps.all() and _is_all_nan(result):  # as from np.median
            result = self._on(~gaps, function, forms, arguments, options)
        if isinstance(function, np.ufunc):
            self._note_undefined(result, gaps)
        return self._blanked(result, gaps)

    def _transform(self, function: Any, site: int, arguments: Any, options: Any) -> Any:
        if arguments and np.shape(arguments[0]) == self.counts.shape:  # such as `x.values`
            arguments = [pd.Series(arguments[0]), *arguments[1:]]
        arguments = [_each(_in_days, argument) for argument in arguments]
        options = {name: _each(_in_days, value) for name, value in options.items()}
        usable = ~self._gaps([*arguments, *options.values()], or_infinite=True)
        is_learning = site not in self.states
        call = functools.partial(function, _state=self.states.setdefault(site, {}))
        if not (usable & self.counts).any():
            raise ValueError("it is undefined in every row that counts")
        if is_learning:
            result = self._on(usable & self.counts, call, [_unchanged], arguments, options)
            if not (usable & ~self.counts).any():
                return result
        try:
            return self._on(usable, call, [_unchanged], arguments, options)
        except ValueError:  # a spline's range need not cover the rows that are out
            return self._on(usable & self.counts, call, [_unchanged], arguments, options)

    def _on_rows(
        self, function: Any, forms: Sequence[Form], arguments: Any, options: Any, gaps: np.ndarray
    ) -> Any:
        """On every row if it can be, or else without those that have gaps, or that are out."""
        every = np.ones_like(gaps)
        try:
            return self._on(every, function, forms, arguments, options)
        except Exception as error:
            failure = error
        for rows in (~gaps, ~gaps & self.counts):
            if rows.any() and not rows.all():
                try:
                    return self._on(rows, function, forms, arguments, options)
                except Exception as error:
                    failure = error
        raise failure

    def _on(
        self, rows: np.ndarray, function: Any, forms: Sequence[Form], arguments: Any, options: Any
    ) -> Any:
        """The call on these rows, with gaps in the others."""
        if not self._columns_among([*arguments, *options.values()]):
            return _first_that_works(function, forms, arguments, options)
        size, is_whole = int(rows.sum()), rows.all()

        def take(value: Any) -> Any:
            return standard(value[rows]) if not is_whole and self._is_column(value) else value

        def spread(column: Any) -> Any:
            if len(column) != size:
                return column
            if isinstance(column, pd.Series) and not column.index.equals(self._positions[rows]):
                return column
            column = pd.Series(column).set_axis(self._positions[rows])
            return column if is_whole else with_room_for_gaps(column).reindex(self._positions)

        arguments = [_each(take, argument) for argument in arguments]
        options = {name: _each(take, value) for name, value in options.items()}
        return each_column(spread, _first_that_works(function, forms, arguments, options))

    def _is_column(self, value: Any) -> bool:
        return isinstance(value, pd.Series) and value.index.equals(self._positions)

    def _columns_among(self, values: Sequence[Any]) -> list[Any]:
        flat = [x for one in values for x in (one if isinstance(one, list | tuple) else [one])]
        return list(filter(self._is_column, flat))

    def _columns_in_floats(self, value: Any) -> Any:
        return _in_floats(value) if isinstance(value, pd.Series) and _is_number(value) else value

    def _columns_in_days(self, value: Any) -> Any:
        return _in_days(value) if isinstance(value, pd.Series) or _is_time(value) else value

    def _gaps(self, values: Sequence[Any], or_infinite: bool = False) -> np.ndarray:
        found = np.zeros_like(self.counts)
        for column in self._columns_among(values):
            is_float = or_infinite and column.dtype == np.float64
            found |= ~np.isfinite(column.to_numpy()) if is_float else is_missing(column)
        return found

    def _gaps_through(self, name: str, owner: list[Any], arguments: Any, options: Any) -> Any:
        """Those of its arguments that a call must pass on."""
        if name in _CHOOSE:
            return self._gaps([*arguments[:1], options.get("cond")])
        return self._gaps([] if name in DEAL_WITH_GAPS else [*owner, *arguments, *options.values()])

    def _blanked(self, result: Any, gaps: np.ndarray) -> Any:
        def blank(column: Any) -> Any:
            if isinstance(column, np.ndarray) and len(column) == len(gaps):
                column = pd.Series(column)
            return with_room_for_gaps(column).mask(gaps) if self._is_column(column) else column

        return each_column(blank, result) if gaps.any() else result

    def _note_undefined(self, result: Any, gaps: np.ndarray) -> None:
        if self._is_column(result):
            self.undefined |= is_missing(result) & ~gaps


def _first_that_works(function: Any, forms: Sequence[Form], arguments: Any, options: Any) -> Any:
    """Only the function can tell whether it wants numbers, or dates and booleans as they are."""
    failures = []
    for form in dict.fromkeys(forms):
        try:
            named = {name: _each(form, value) for name, value in options.items()}
            return function(*(_each(form, argument) for argument in arguments), **named)
        except Exception as error:
            failures.append(error)
    raise failures[0]


def _each(form: Form, value: Any) -> Any:
    return type(value)(map(form, value)) if type(value) in (list, tuple) else form(value)


def _unchanged(value: Any) -> Any:
    return value


def _in_floats(value: Any) -> Any:
    """Whatever could overflow or wrap. Python's own integers cannot."""
    if isinstance(value, pd.Series):
        value = without_categories(standard(value))
        return as_floats(value) if kind_of(value) in NUMERIC else value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iub":
        return value.astype(float) if value.ndim else value.item()
    return value


def _in_days(value: Any) -> Any:
    if isinstance(value, pd.Series):
        return as_floats(standard(value))
    if not _is_time(value):
        return _in_floats(value)
    days = as_floats(standard(pd.Series(value if np.ndim(value) else [value]))).to_numpy()
    return days if np.ndim(value) else days.item()


def _kind_code(value: Any) -> str:
    return getattr(getattr(value, "dtype", None), "kind", "O")


def _is_time(value: Any) -> bool:
    return isinstance(value, _TIMES) or _kind_code(value) in "mM"


def _is_number(value: Any) -> bool:
    return not _is_time(value) and (isinstance(value, numbers.Real) or _kind_code(value) in "iubf")


def _mix_times_and_numbers(operands: Sequence[Any]) -> bool:
    """pandas would count the time in its own units, such as microseconds."""
    return any(map(_is_time, operands)) and any(map(_is_number, operands))


def _check_compared_text(symbol: str, operands: Sequence[Any]) -> None:
    """Numbers or dates held as text equal no number, and are in the order of the alphabet."""
    if symbol not in ("Eq", "NotEq") or any(map(_is_number, operands)):
        for one in operands:
            if isinstance(one, pd.Series) and kind_of(one := standard(one)) == "text":
                check_column(one, "a side of the comparison")


def _names_a_number(dtype: Any, *_: Any) -> bool:
    return pd.api.types.pandas_dtype(dtype).kind in "iuf"


def _as_timestamp(value: Any) -> Any:
    """pandas finds no timestamp equal to a date."""
    return pd.Timestamp(value) if type(value) is datetime.date else value


def _is_all_nan(value: Any) -> bool:
    return _is_number(value) and bool(np.size(value) and np.all(pd.isna(value)))


def _as_logic(symbol: str, operands: Sequence[Any]) -> list[Any]:
    """Zeros and ones are booleans. Other integers are bits, but only to `&` and `|`."""

    def convert(value: Any) -> Any:
        if not isinstance(value, pd.Series):
            return value
        value = standard(value)
        if symbol == "BitXor" or kind_of(value) not in ("number", "integer"):
            return value
        is_bits = kind_of(value) == "integer" and symbol != "Invert"
        return (
            value.astype("boolean") if not is_bits and value.dropna().isin([0, 1]).all() else value
        )

    operands = list(map(convert, operands))
    are_booleans = all(isinstance(one, bool) or _kind_code(one) == "b" for one in operands)
    if symbol == "BitXor" and not are_booleans:
        raise ValueError("^ is not a power in Python. For R's x^2, write x**2")
    if symbol == "Invert" and not are_booleans:
        raise ValueError("~ needs booleans. Put a comparison in brackets, as in ~(x > 0)")
    if not are_booleans and any(_kind_code(one) == "f" for one in operands):
        raise ValueError(
            "& and | need booleans. Put each comparison in brackets: (x > 0) & (z > 0)"
        )
    return operands
