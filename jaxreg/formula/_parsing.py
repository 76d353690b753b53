"""From the text of a formula to its response and its terms, through formulaic's parser."""

import dataclasses
import keyword
import math
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any

from jaxreg._inputs.data import MAX_PREDICTORS
from jaxreg._inputs.frames import Names
from jaxreg._optional import optional
from jaxreg.formula._expression import Expression, Vocabulary

formulaic = optional("formulaic", "formula")
_Kind = formulaic.parser.types.Token.Kind
_SHAPE = 'The formula must have a response and one right-hand side, as in "y ~ x + g".'
_TOO_MANY = f"The formula has too many terms: the limit is {MAX_PREDICTORS:,}. Leave some out."


@dataclasses.dataclass(frozen=True)
class Term:
    """A product of factors, and of any number written beside them. The intercept has no factors."""

    label: str
    factors: tuple[Expression, ...]
    multipliers: tuple[str, ...]  # as they were written

    @property
    def scale(self) -> float:
        return math.prod(map(float, self.multipliers))


def parse(
    formula: str, columns: Names, context: Mapping[str, Any], reserved: Collection[str] = ()
) -> tuple[Expression, list[Term]]:
    """The response, and the terms by degree. `.` leaves out the `reserved` columns."""
    if not isinstance(formula, str):
        raise TypeError('The formula comes first, and is a string, as in "y ~ x + g".')
    names = _StandIns(formula, columns)
    vocabulary = Vocabulary(columns, context, names.originals)
    expressions: dict[str, Expression] = {}
    operators = _Operators()
    operators.restore = names.restore
    parser = formulaic.parser.DefaultFormulaParser(operator_resolver=operators)

    def expression(code: str) -> Expression:
        if code not in expressions:
            expressions[code] = vocabulary.read(code, names.restore(code))
        return expressions[code]

    try:
        tokens = [names.as_code(token) for token in parser.get_tokens(names.formula)]
        tree = parser.get_ast_from_tokens(tokens, context={})
        response = expression(_response(tree, formula))
        for token in tokens:  # even those that are only taken away
            if token.kind in (_Kind.NAME, _Kind.PYTHON):
                expression(token.token)
        operators.has_dot = "." in tokens
        taken = {*response.columns, *reserved}
        others = [
            names.stand_in(name) for name in columns if operators.has_dot and name not in taken
        ]
        dot = {"__formulaic_variables_available__": others, "__formulaic_variables_used_lhs__": []}
        found = parser.get_terms_from_ast(tree, context=dot).rhs
    except (SyntaxError, formulaic.errors.FormulaicError) as error:
        raise ValueError(_unreadable(formula, error, names)) from None
    if isinstance(found, tuple):
        raise ValueError(_SHAPE)
    if len(found) > MAX_PREDICTORS + 1:
        raise ValueError(_TOO_MANY)
    return response, [_term(term, expression) for term in sorted(found, key=lambda t: t.degree)]


def _response(tree: Any, formula: str) -> str:
    if getattr(getattr(tree, "operator", None), "symbol", "") != "~" or len(tree.args) != 2:
        raise ValueError(_SHAPE)
    if getattr(tree.args[0], "kind", None) not in (_Kind.NAME, _Kind.PYTHON):
        side = formula.partition("~")[0].strip()
        raise ValueError(
            f"The response, {side}, must be one column of numbers. For arithmetic, write I({side})."
        )
    return tree.args[0].token


def _term(term: Any, expression: Callable[[str], Expression]) -> Term:
    numbers = [f.expr for f in term.factors if f.eval_method.value == "literal"]
    factors = tuple(expression(f.expr) for f in term.factors if f.expr not in numbers)
    labels = [f"`{f.label}`" if f.code is None and ":" in f.label else f.label for f in factors]
    multipliers = tuple(number for number in numbers if number != "1")
    label = ":".join([*multipliers, *labels])
    if multipliers and not factors:
        raise ValueError(f"The term {label} has only numbers. For the intercept, write 1.")
    return Term(label, factors, multipliers)


def _unreadable(formula: str, error: Exception, names: _StandIns) -> str:
    cause = names.restore(str(getattr(error, "msg", error)).partition("\n")[0]).rstrip(".")
    return (
        f"{formula!r} cannot be read: {cause}. Put backticks around a column whose name has spaces "
        "or punctuation, or is one of Python's keywords, as in np.log(`yield`). Put any other "
        "Python inside I(...)."
    )


class _StandIns:
    """A plain identifier for each name that Python or formulaic would take for something else."""

    def __init__(self, formula: str, columns: Names) -> None:
        self.originals: dict[str, str] = {}
        self._stand_ins: dict[str, str] = {}
        self._columns, self._prefix = set(columns), "_column"
        while any(self._prefix in text for text in (formula, *columns)):
            self._prefix += "x"
        pieces = formula.split("`")
        if len(pieces) % 2 == 0:
            raise ValueError(f"{formula!r} has a backtick that is not closed.")
        pieces[1::2] = map(self.stand_in, pieces[1::2])
        self.formula = "".join(pieces)

    def stand_in(self, name: str) -> str:
        is_plain = name.isidentifier() and unicodedata.is_normalized("NFKC", name)
        if is_plain and not keyword.iskeyword(name):
            return name
        code = self._stand_ins.setdefault(name, f"{self._prefix}{len(self._stand_ins)}_")
        self.originals[code] = name
        return code

    def as_code(self, token: Any) -> Any:
        """A name with dots is a column, or else a column's attribute, such as `day.dt.year`."""
        if token.kind is not _Kind.NAME:
            return token
        root, dot, _ = token.token.partition(".")
        root = self.originals.get(root, root)
        if dot and token.token not in self._columns and root in self._columns:
            return token.copy_with_attrs(kind=_Kind.PYTHON)
        return token.copy_with_attrs(token=self.stand_in(token.token))

    def restore(self, text: str) -> str:
        if text in self.originals:
            return self.originals[text]
        first, *pieces = text.split(self._prefix)
        for number, _, rest in (piece.partition("_") for piece in pieces):
            first += f"`{self.originals[f'{self._prefix}{number}_']}`{rest}"
        return first


class _Operators(formulaic.parser.DefaultOperatorResolver):  # type: ignore[name-defined]
    """formulaic's, which refuse what is meant as arithmetic, and more terms than could be fit."""

    restore: Callable[[str], str]
    has_dot = False

    @property
    def operators(self) -> list[Any]:
        return [self._checked(one) if one.arity == 2 else one for one in super().operators]

    def _checked(self, operator: Any) -> Any:
        symbol = operator.symbol
        if operator.structural or symbol == "+":
            return operator

        def to_terms(left: Any, right: Any) -> Any:
            if self._is_arithmetic(symbol, list(left), list(right)):
                sides = (" + ".join(self.restore(str(t)) for t in side) for side in (left, right))
                raise ValueError(self._advice(symbol, *sides))
            if symbol in ("**", "^"):
                return _power(left, right, operator)
            if symbol in ("*", ":"):
                _check_products(left, right)
            return operator.to_terms(left, right)

        return type(operator)(
            symbol,
            arity=2,
            precedence=operator.precedence,
            associativity=operator.associativity,
            to_terms=to_terms,
        )

    def _is_arithmetic(self, symbol: str, left: list[Any], right: list[Any]) -> bool:
        """As an operator on terms, it would do nothing."""
        if symbol in ("**", "^"):
            return len(left) == 1 and right != ["1"]
        if symbol == "-":
            removes = any(term in left or not term.degree for term in right)
            return bool(right) and not (removes or self.has_dot)
        if symbol == "/" and not all(any(t.degree for t in side) for side in (left, right)):
            return True
        return len(left) == 1 and left == right

    @staticmethod
    def _advice(symbol: str, left: str, right: str) -> str:
        if symbol == "-":
            return (
                f"{right!r} is not among the terms, so it cannot be taken away. For a difference, "
                "write I(a - b)."
            )
        python = {"^": "**", ":": "*"}.get(symbol, symbol)
        return (
            f"In a formula, {symbol} combines terms, so {left}{symbol}{right} is no new term. For "
            f"arithmetic, write I({left}{python}{right})."
        )


def _power(terms: Any, exponent: Any, operator: Any) -> Any:
    """One degree at a time: formulaic would list every product, with all their repeats."""
    degree = " ".join(map(str, exponent))
    if not degree.isdecimal() or not int(degree):
        raise ValueError(
            f"After a sum of terms, {operator.symbol} needs a whole number from 1 up, as in "
            "(a + b + c)**2. For arithmetic, write I(...)."
        )
    found = terms
    for _ in range(min(int(degree), len(terms)) - 1):
        _check_products(found, terms)
        found = type(terms)(a * b for a in found for b in terms)
    return found


def _check_products(left: Any, right: Any) -> None:
    """Loosely, since products repeat. The design counts its columns exactly."""
    if max(len(left), len(right)) > MAX_PREDICTORS or len(left) * len(right) > 20 * MAX_PREDICTORS:
        raise ValueError(_TOO_MANY)
