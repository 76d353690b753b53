"""Which columns each term has, and the matrix of them."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxreg._inputs.data import MAX_PREDICTORS
from jaxreg._optional import optional
from jaxreg._report.table import listing
from jaxreg.formula._columns import pd
from jaxreg.formula._expression import Expression
from jaxreg.formula._factors import Categorical, Factor, has_levels
from jaxreg.formula._parsing import Term

formulaic = optional("formulaic", "formula")
type Entries = Mapping[Factor, np.ndarray]
type Part = tuple[Factor, bool]  # and whether it is reduced, which leaves out its baseline


@dataclasses.dataclass(frozen=True)
class Block:
    """The products of its parts' columns, in which the first part's vary fastest."""

    term: Term
    parts: tuple[Part, ...]
    start: int = 0

    @functools.cached_property
    def widths(self) -> list[int]:
        return [factor.width(reduced) for factor, reduced in self.parts]

    @property
    def indices(self) -> range:
        return range(self.start, self.start + math.prod(self.widths))

    def names(self) -> list[str]:
        names = [factor.names(reduced) for factor, reduced in reversed(self.parts)]
        products = ([*self.term.multipliers, *reversed(one)] for one in itertools.product(*names))
        return [":".join(product) or "Intercept" for product in products]

    def columns(self, entries: Entries, rows: slice, sum_to_zero: bool) -> np.ndarray:
        product = None
        for factor, reduced in self.parts:
            part = factor.columns(entries[factor][rows], reduced)
            if sum_to_zero and reduced and isinstance(factor, Categorical):
                part = part - factor.columns(factor.corners(), reduced).mean(0)
            if product is not None:
                part = (part[:, :, None] * product[:, None]).reshape(len(part), -1)
            product = part
        if product is None:
            return np.ones((1, 1))
        return product if self.term.scale == 1 else self.term.scale * product


def matrix(
    blocks: Sequence[Block], entries: Entries, size: int, sum_to_zero: bool = False
) -> np.ndarray:
    """The blocks side by side. With `sum_to_zero`, every factor's contrasts are made to."""
    ends = [0, *itertools.accumulate(len(block.indices) for block in blocks)]
    X = np.empty((size, ends[-1]))
    step = max(2048, 2**16 // max(ends[-1], 1))  # rows that stay in the cache while they are filled
    for rows in (slice(first, first + step) for first in range(0, size, step)):
        for block, (start, stop) in zip(blocks, itertools.pairwise(ends), strict=True):
            X[rows, start:stop] = block.columns(entries, rows, sum_to_zero)
    return X


@dataclasses.dataclass(frozen=True)
class Layout:
    blocks: list[Block]  # with any intercept first
    names: list[str]

    @property
    def intercept(self) -> bool:
        return bool(self.blocks) and not self.blocks[0].parts

    @functools.cached_property
    def terms(self) -> dict[Term, list[int]]:
        """The coefficient indices of each, the intercept apart."""
        found: dict[Term, list[int]] = collections.defaultdict(list)
        for block in self.blocks[self.intercept :]:
            found[block.term] += block.indices
        return dict(found)

    @functools.cached_property
    def cell_factors(self) -> set[Factor]:
        """Those whose levels make the cells: factors, and booleans in an interaction with levels.

        Other booleans are columns like any other, so a full set of indicators stays an error.
        """
        products = [[one for one, _ in block.parts if has_levels(one)] for block in self.blocks]
        return {
            one
            for some in products
            for one in some
            if len(some) > 1 or isinstance(one, Categorical)
        }

    def predictors(self, entries: Entries, size: int) -> np.ndarray:
        return matrix(self.blocks[self.intercept :], entries, size)


def lay_out(terms: Sequence[Term], factors: Mapping[Expression, Factor]) -> Layout:
    """It counts the columns before any is made."""
    for term in terms:
        _check_size({term: math.prod(factors[one].width(False) for one in term.factors) - 1})
    order = list(factors.values())
    place = {expression: j for j, expression in enumerate(factors)}
    codings = _codings(
        tuple(tuple(place[one] for one in term.factors) for term in terms),
        tuple(factor.spans_intercept for factor in order),
    )
    blocks, start, sizes = [], 0, dict.fromkeys(terms, 0)
    for term, products in zip(terms, codings, strict=True):
        for product in products:
            block = Block(term, tuple((order[j], reduced) for j, reduced in product), start)
            if size := len(block.indices):
                blocks.append(block)
                start, sizes[term] = start + size, sizes[term] + size
    if single := [term.label for term, size in sizes.items() if not size]:
        raise ValueError(f"There is only one level in {listing(single, 'term')}. Leave it out.")
    _check_size({term: size for term, size in sizes.items() if term.factors})
    names = [name for block in blocks for name in block.names()]
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(
            f"Two coefficients would be called {repeated[0]!r}. Rename the column or the level."
        )
    return Layout(blocks, names)


def _check_size(sizes: Mapping[Term, int]) -> None:
    if (total := sum(sizes.values())) > MAX_PREDICTORS:
        largest = max(sizes, key=sizes.__getitem__)
        raise ValueError(
            f"The formula needs at least {total:,} columns, and the limit is {MAX_PREDICTORS:,}. "
            f"Its largest term is {largest.label!r}. Leave out some terms, or merge some levels."
        )


@functools.lru_cache(maxsize=64)
def _codings(
    terms: tuple[tuple[int, ...], ...], spans_intercept: tuple[bool, ...]
) -> list[list[list[tuple[int, bool]]]]:
    """For each term, its products of full and reduced factors, so that none repeats another.

    That depends only on the form of the formula, so formulaic works it out on two stand-in rows.
    """
    types = formulaic.parser.types
    one = [types.Factor("1", eval_method="literal")]
    formula = formulaic.SimpleFormula(
        [types.Term([types.Factor(f"f{j}") for j in term] or one) for term in terms]
    )
    levels = pd.Categorical(["a", "b"])
    rows = {f"f{j}": levels if spans else [0.0, 1.0] for j, spans in enumerate(spans_intercept)}
    spec = formula.get_model_matrix(pd.DataFrame(rows, range(2)), output="numpy").model_spec
    return [
        [
            [(int(part.factor.expr[1:]), part.reduced) for part in product.factors]
            for product in term.scoped_terms
        ]
        for term in spec.structure
    ]
