"""Linear combinations of a fit's coefficients, from names, dicts and text such as "a - b = 0"."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxreg._inputs.names import nearest
from jaxreg._optional import optional
from jaxreg._report.table import listing
from jaxreg.formula._design import Design
from jaxreg.formula._parsing import Term

formulaic = optional("formulaic", "formula")
constraints = optional("formulaic.utils.constraints", "formula")

Combination = str | Mapping[str, float]
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_END = r"(?![\w.\[(:])"
_OTHER_NAME = r"\w(?:[\w.:]|\[[^\]]*\]|\([^)]*\))*"


@dataclasses.dataclass(frozen=True)
class Row:
    """`weights @ β - constant`."""

    label: str
    weights: np.ndarray
    constant: float = 0.0


def flattened(combinations: Sequence[Any]) -> Iterator[Combination]:
    for one in combinations:
        if isinstance(one, str | Mapping):
            yield one
        elif hasattr(one, "__iter__"):
            yield from flattened(one)
        else:
            raise TypeError(
                'Give a term, a coefficient, text such as "a - b" or a dict such as '
                f'{{"a": 1, "b": -1}}. Got {one!r}. For a matrix, use jaxreg.contrast(fitted, L).'
            )


def term_named(design: Design, name: Combination) -> Term | None:
    if not isinstance(name, str):
        return None
    terms = {term.label: term for term in design.layout.terms}
    return terms.get(name if name in design.layout.names else _spelt_as(name, terms))


def _spelt_as(name: str, known: Collection[str]) -> str:
    """The one known name that differs at most in its spaces and its factors' order, or itself."""

    def pieces(text: str) -> list[str]:
        return sorted(str(text).replace(" ", "").split(":"))

    alike = [] if name in known else [one for one in known if pieces(one) == pieces(name)]
    return alike[0] if len(alike) == 1 else name


def rows_of(design: Design, combinations: Sequence[Any]) -> list[Row]:
    """A term stands for those of its coefficients that were fitted."""
    names, kept = design.layout.names, design.aliasing.kept
    known = [*names, *(term.label for term in design.layout.terms)]

    def unit(name: str) -> np.ndarray:
        if (name := _spelt_as(name, names)) not in names:
            raise ValueError(f"There is no coefficient {name!r}.{nearest(str(name), known)}")
        return np.eye(1, len(names), names.index(name))[0]

    rows = []
    for wanted in flattened(combinations):
        if isinstance(wanted, Mapping):
            weights = sum((w * unit(name) for name, w in wanted.items()), np.zeros(len(names)))
            rows.append(Row(_as_text(wanted), weights))
        elif term := term_named(design, wanted):
            rows += [Row(names[j], unit(names[j])) for j in design.layout.terms[term] if kept[j]]
        elif wanted in names:
            rows.append(Row(wanted, unit(wanted)))
        else:
            rows += _from_text(wanted, names, known)
    if not rows:
        raise ValueError(f"There is no fitted coefficient in {list(combinations)}. Name some.")
    for row in rows:
        left_out = [repr(names[j]) for j in np.flatnonzero((row.weights != 0) & ~kept)]
        if left_out and not design.aliasing.is_estimable(row.weights[None])[0]:
            raise ValueError(
                f"The data cannot determine {row.label!r}: {listing(left_out, 'column')} had to be "
                "left out, for a nested factor or an empty cell. Compare levels with .means()."
            )
        if not row.weights.any():
            raise ValueError(f"No coefficient is left in {row.label!r}.")
    return rows


def _as_text(weights: Mapping[str, float]) -> str:
    def piece(name: str, weight: float) -> str:
        size = "" if abs(weight) == 1 else f"{abs(weight):g} * "
        return f"{'-' if weight < 0 else '+'} {size}{name}"

    return " ".join(itertools.starmap(piece, weights.items())).removeprefix("+ ")


def _from_text(text: str, names: list[str], known: list[str]) -> list[Row]:
    """Equations, apart by commas. `a = b = c` is two."""
    used: dict[str, str] = {}

    def stand_in(found: re.Match[str]) -> str:
        if found["number"]:  # formulaic does not read 1e-3
            return np.format_float_positional(float(found["number"]), trim="-")
        name = _spelt_as(found["quoted"] or found[0], names)
        if name not in names:
            hint = " A term of several coefficients must stand alone." if name in known else ""
            raise ValueError(f"There is no coefficient {name!r}.{hint or nearest(name, known)}")
        return used.setdefault(name, f"b{len(used)}_")

    # Names may hold operators, as g[T.a]:x does, so they are picked out first, longest first.
    present = sorted((name for name in names if name in text), key=len, reverse=True)
    own = "|".join(re.escape(name) for name in present if not re.fullmatch(_NUMBER, name))
    plain = re.sub(
        rf"`(?P<quoted>[^`]+)`|(?:{own or '(?!)'}){_END}|(?P<number>{_NUMBER}){_END}|{_OTHER_NAME}",
        stand_in,
        text,
    )
    parser = constraints.LinearConstraintParser(list(used.values()))
    at = [names.index(name) for name in used]

    def side(piece: str) -> Row:
        try:
            (found,), (value,) = parser.get_matrix(piece)
        except ValueError, RuntimeError, ArithmeticError, formulaic.errors.FormulaicError:
            raise ValueError(
                f"{text!r} cannot be read as linear in the coefficients. Write it as in "
                '"2 * a - b / 3 = 1", with brackets around a negative multiplier.'
            ) from None
        weights = np.zeros(len(names))
        weights[at] = found
        originals = {code: name for name, code in used.items()}
        return Row(re.sub(r"b\d+_", lambda code: originals[code[0]], piece.strip()), weights, value)

    rows: list[Row] = []
    for equation in plain.split(","):
        sides = list(map(side, equation.replace("==", "=").split("=")))
        rows += sides if len(sides) == 1 else itertools.starmap(_less, itertools.pairwise(sides))
    return rows


def _less(left: Row, right: Row) -> Row:
    taken = f"({right.label})" if " " in right.label or right.label[0] == "-" else right.label
    label = left.label if right.label == "0" else f"{left.label} - {taken}"
    return Row(label, left.weights - right.weights, left.constant - right.constant)
