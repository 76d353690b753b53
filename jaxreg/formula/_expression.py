"""The Python of one factor: the columns that it reads, and code that runs it on them."""

import ast
import builtins
import dataclasses
import functools
import unicodedata
from collections.abc import Mapping
from types import CodeType
from typing import Any

import numpy as np

from jaxreg._inputs.frames import Names
from jaxreg._inputs.names import position_of
from jaxreg.formula._columns import Columns, pd
from jaxreg.formula._operations import DEAL_WITH_GAPS, Operations
from jaxreg.formula._transforms import TRANSFORMS, advice_for

_MODULES = ("np", "pd", "contr")
_ACCESSORS = ("cat", "dt", "str")


@dataclasses.dataclass(frozen=True)
class Expression:
    label: str
    columns: Names
    code: str | None = None  # None for a column as it stands
    filled: Names = ()  # the columns whose gaps it deals with itself
    is_column: bool = True  # as it stands, or in C()

    @property
    def required(self) -> list[str]:
        """The columns in which a gap drops the row."""
        return [name for name in self.columns if name not in self.filled]

    @property
    def source(self) -> str:
        """As it is written inside a call."""
        return self.label if self.code or self.label.isidentifier() else f"`{self.label}`"

    def run(self, table: Columns, context: Mapping[str, Any], operations: Operations) -> Any:
        if self.code is None:
            return table.series[self.label]
        # Copies, in case a function changes its argument.
        columns = {name: table.series[name].copy() for name in self.columns}
        names = {**TRANSFORMS, **context, "__columns__": columns, "__operations__": operations}
        with np.errstate(all="ignore"):
            return eval(_compiled(self.code), names)


@functools.lru_cache(maxsize=1024)
def _compiled(code: str) -> CodeType:
    return compile(code, "<formula>", "eval")


class Vocabulary:
    """What the names in a formula mean. A name that is called is a function, never a column."""

    def __init__(
        self, columns: Names, context: Mapping[str, Any], stand_ins: Mapping[str, str]
    ) -> None:
        self.columns, self.context, self.stand_ins = columns, context, stand_ins
        # Python reads µ as μ, and ² as 2.
        self._spelt = {unicodedata.normalize("NFKC", name): name for name in columns}
        self._spelt |= {name: name for name in columns}

    def read(self, code: str, label: str) -> Expression:
        if code.isidentifier():
            position_of(label, self.columns)
            return Expression(label, (label,))
        tree = ast.parse(code, mode="eval").body
        is_factor = isinstance(tree, ast.Call) and _last_name(tree.func) == "C" and tree.args
        is_column = bool(is_factor) and isinstance(tree.args[0], ast.Name)  # type: ignore[attr-defined]
        rewriter = _Rewriter(self)
        code = ast.unparse(rewriter.visit(tree))
        columns = tuple(rewriter.columns)
        return Expression(
            label, columns, code, tuple(rewriter.filled), is_column and len(columns) == 1
        )

    def column(self, name: str) -> str | None:
        """The column that a name stands for, or None if it is a constant or a function."""
        if name not in self.stand_ins and name not in self._spelt and self.defines(name):
            if isinstance(self.context.get(name), pd.Series):
                raise TypeError(
                    f"context[{name!r}] is a series, whose rows could be mismatched. Make it a "
                    "column of the frame, or pass .to_dict() if it is a table to look values up in."
                )
            return None
        name = self.stand_ins.get(name) or self._spelt.get(name, name)
        return self.columns[position_of(name, self.columns)]

    def defines(self, name: str) -> bool:
        return name in self.context or name in TRANSFORMS or hasattr(builtins, name)


class _Rewriter(ast.NodeTransformer):
    """Sends columns to `__columns__`, and operators and calls through `__operations__`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.columns: dict[str, None] = {}
        self.filled: dict[str, None] = {}
        self._locals: list[set[str]] = []  # of each lambda or comprehension that is open
        self._open_fills = self._calls = 0

    def visit_Name(self, node: ast.Name) -> ast.expr:
        name = None if self._is_local(node.id) else self.vocabulary.column(node.id)
        return node if name is None else self._column(name)

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        owner, path = _owner_and_path(node)
        if "." in path and not self._locals:
            return _operation("attribute", self._owner(owner, path), path)
        node.value = self._owner(node.value, node.attr)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name, function = _last_name(node.func), node.func
        if name == "Q" and len(node.args) == 1 and isinstance(node.args[0], ast.Constant):
            available = self.vocabulary.columns
            return self._column(available[position_of(str(node.args[0].value), available)])
        self._open_fills += name in DEAL_WITH_GAPS
        if isinstance(function, ast.Attribute) and not self._locals:
            owner, path = _owner_and_path(function)
            called: list[Any] = ["method", self._owner(owner, path), path]
        else:
            called = ["function", self._function(function), name]
        arguments = [self.visit(argument) for argument in node.args]
        keywords = [self.visit(keyword) for keyword in node.keywords]
        self._open_fills -= name in DEAL_WITH_GAPS
        if self._locals:
            return ast.Call(called[1], arguments, keywords)
        self._calls += 1
        return _operation(*called, self._calls, *arguments, keywords=keywords)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.slice, ast.Tuple):
            node.value = _operation("array", node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return self._operator(node, node.op, node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return self._operator(node, node.op, node.operand)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) > 1:
            return node
        return self._operator(node, node.ops[0], node.left, *node.comparators)

    def _visit_scope(self, node: ast.AST) -> ast.AST:
        """Its own code is left as plain Python, since it may run once for each row."""
        bound = [
            part.arg if isinstance(part, ast.arg) else part.id
            for part in ast.walk(node)
            if isinstance(part, ast.arg)
            or (isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store))
        ]
        # In `[f(x) for x in x]`, the last `x` is the column.
        first = next(iter(getattr(node, "generators", ())), None)
        if first:
            source, first.iter = self.visit(first.iter), ast.Constant(None)
        self._locals.append(set(bound))
        self.generic_visit(node)
        self._locals.pop()
        if first:
            first.iter = source
        return node

    visit_Lambda = visit_ListComp = visit_GeneratorExp = _visit_scope
    visit_SetComp = visit_DictComp = _visit_scope

    def _is_local(self, name: str) -> bool:
        return any(name in scope for scope in self._locals)

    def _column(self, name: str) -> ast.expr:
        self.columns[name] = None
        if self._open_fills:
            self.filled[name] = None
        return ast.Subscript(ast.Name("__columns__"), ast.Constant(name))

    def _owner(self, node: ast.expr, attribute: str) -> ast.expr:
        """`np.log` is NumPy's even beside a column called `np`."""
        name = node.id if isinstance(node, ast.Name) else ""
        is_module = name in _MODULES and hasattr(TRANSFORMS[name], attribute)
        return node if is_module else self.visit(node)

    def _function(self, node: ast.expr) -> ast.expr:
        if not isinstance(node, ast.Name):
            return self.visit(node)
        if not (self._is_local(node.id) or self.vocabulary.defines(node.id)):
            name = self.vocabulary.stand_ins.get(node.id, node.id)
            raise ValueError(f"There is no function {name!r}. {advice_for(name)}")
        return node

    def _operator(self, node: ast.AST, symbol: ast.AST, *operands: ast.expr) -> ast.AST:
        if self._locals or type(symbol).__name__ not in Operations.OPERATORS:
            return node
        return _operation("operator", type(symbol).__name__, *operands)


def _operation(name: str, *arguments: Any, keywords: Any = ()) -> ast.Call:
    nodes = [one if isinstance(one, ast.expr) else ast.Constant(one) for one in arguments]
    return ast.Call(ast.Attribute(ast.Name("__operations__"), name), nodes, list(keywords))


def _owner_and_path(node: ast.Attribute) -> tuple[ast.expr, str]:
    """`day.dt.month` belongs to `day`."""
    if isinstance(node.value, ast.Attribute) and node.value.attr in _ACCESSORS:
        return node.value.value, f"{node.value.attr}.{node.attr}"
    return node.value, node.attr


def _last_name(node: ast.expr) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")
