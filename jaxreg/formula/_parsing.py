"""Reading a formula: its two sides, and the columns that each one uses."""

from __future__ import annotations

import ast
import builtins
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from jaxreg._optional import optional

formulaic = optional("formulaic", "formula")


_HABITS_FROM_R = {
    "^": "x**2",
    "factor(": "C(g)",
    "relevel(": "C(g, contr.treatment(base='b'))",
    "offset(": "I(y - known) ~ x",
    "ns(": "cr(x, df=3, constraints='center')",
}


def advice_for(complaint: str) -> str:
    return "".join(
        f" For R's {old.strip('(')}, write {new}."
        for old, new in _HABITS_FROM_R.items()
        if old in complaint
    )


def parse(formula: str, available: list[str]) -> Any:
    example = 'as in "y ~ x + g"'
    if not isinstance(formula, str):
        raise TypeError(f"The formula comes first, and is a string, {example}.")
    formula = re.sub(r"`[^`]*`", _readable_by_python, formula)
    side = formula.partition("~")[0].strip()
    responses = (
        variables(formulaic.Formula(side), set(available), {}) if "~" in formula and side else {}
    )
    others = [name for name in available if name not in responses]
    parsed = formulaic.Formula.from_spec(
        formula, context={"__formulaic_variables_available__": others}
    )
    if not responses or not isinstance(parsed.rhs, formulaic.SimpleFormula):
        raise ValueError(f"The formula must have a response and one right-hand side, {example}.")
    return parsed


def _readable_by_python(quoted: re.Match[str]) -> str:
    """Inside a call, formulaic makes a name an identifier, in which Python would change µ or ²."""
    before = re.sub(r"`[^`]*`", "", quoted.string[: quoted.start()])
    in_call = sum(map(before.count, "({")) > sum(map(before.count, ")}"))
    return as_python_reads(quoted[0]) if in_call else quoted[0]


def as_python_reads(name: str) -> str:
    return unicodedata.normalize("NFKC", name)


def variables(side: Any, available: set[str], context: Mapping[str, Any]) -> dict[str, bool]:
    """The columns that one side reads, each with whether every use of it is as a factor or a date.

    formulaic's own list leaves out those inside splines and other stateful transforms.
    """
    uses: list[tuple[str, bool]] = []
    for factor in (factor for term in side for factor in term.factors):
        if factor.eval_method.value == "lookup":
            uses.append((factor.expr, False))
        elif factor.eval_method.value == "python":
            nodes = list(
                ast.walk(ast.parse(re.sub(r"`([^`]*)`", lambda m: f"Q({m[1]!r})", factor.expr)))
            )
            calls = [node for node in nodes if isinstance(node, ast.Call)]
            functions = [call.func for call in calls] + [
                node.value
                for node in nodes
                if isinstance(node, ast.Attribute)
                and getattr(node.value, "id", "") in ("np", "contr")
            ]
            names = [
                node.id for node in nodes if isinstance(node, ast.Name) and node not in functions
            ]
            names += [
                ast.literal_eval(call.args[0])
                for call in calls
                if getattr(call.func, "id", "") == "Q"
            ]
            known = {*formulaic.transforms.TRANSFORMS, *context, *dir(builtins)} - available
            as_levels = factor.expr.startswith("C(") or ".dt." in factor.expr
            uses += [(name, as_levels) for name in names if name not in known]
    spelt = {as_python_reads(name): name for name in available} | {name: name for name in available}
    uses = [(spelt.get(name, name), asked) for name, asked in uses]
    return {name: all(asked for other, asked in uses if other == name) for name, _ in uses}
