"""The rows behind marginal means: the design, averaged evenly over a grid of levels."""

import dataclasses
import functools
import graphlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from jaxreg._inputs.names import nearest
from jaxreg.formula._aliasing import NEGLIGIBLE
from jaxreg.formula._columns import Columns, kind_of, pd
from jaxreg.formula._design import Design
from jaxreg.formula._factors import Categorical, Factor, Numeric
from jaxreg.formula._layout import Block, matrix

MAX_GRID = 50_000_000


@dataclasses.dataclass(frozen=True)
class Axis:
    levels: list[Any]
    codes: np.ndarray  # of the rows that were fitted

    @functools.cached_property
    def examples(self) -> np.ndarray:
        """For each level, a fitted row that has it."""
        return np.unique(self.codes, return_index=True)[1]


class Grid:
    """Its axes are the factors, and the columns of text or booleans.

    A factor that is nested in others has only the levels that occur with theirs.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        self.axes: dict[str, Axis] = {}
        self.held: dict[str, Any] = {}  # the other columns, at their means
        self._axes_of: dict[Factor, list[str]] = {}
        # A lag, or a column with its gaps filled, has no value at a point of the grid.
        self.averaged = [
            factor
            for factor, one in design.factors.items()
            if isinstance(factor, Numeric)
            and (one.expression.filled or one in design.read_other_rows)
        ]
        for factor in sorted(design.factors, key=lambda factor: isinstance(factor, Numeric)):
            self._axes_of[factor] = [] if factor in self.averaged else self._add(factor)
        self._parents = self._find_parents()

    def axis_named(self, name: str) -> str:
        """By its own name, or by that of the factor or the one column behind it."""
        if name in self.axes:
            return name
        for factor, one in self._design.factors.items():
            is_meant = name == factor.label or (name,) == one.expression.columns
            if is_meant and isinstance(factor, Categorical):
                return self._axes_of[factor][0]
        if name in self._design.predictors:
            raise ValueError(
                f"{name!r} is a number in this formula, not a factor. Fit C({name}), or use "
                ".prediction_table() at the values that you want."
            )
        raise ValueError(f"There is no factor {name!r}.{nearest(str(name), self.axes)}")

    def with_parents(self, names: Iterable[str]) -> list[str]:
        """Each axis after those that it is nested in."""
        found: dict[str, None] = {}
        for name in names:
            found |= dict.fromkeys([*self.with_parents(self._parents[name]), name])
        return list(found)

    def points(self, names: Iterable[str], width: int = 1) -> tuple[Any, np.ndarray]:
        """The codes of each combination of these axes' levels, and its share of the whole."""
        points = pd.DataFrame({0: [1.0]})  # the shares, under a label that no axis can have
        for name in self.with_parents(names):
            parents = self._parents[name]
            own = pd.DataFrame({one: self.axes[one].codes for one in (*parents, name)})
            own = own.drop_duplicates().sort_values(name)
            if not parents and len(points) * len(own) * width > MAX_GRID:
                raise ValueError(
                    f"The grid of levels is past the limit of {MAX_GRID:,} numbers. Ask for fewer "
                    "factors."
                )
            own[1] = own.groupby(parents)[name].transform("size") if parents else len(own)
            points = points.merge(own, on=parents) if parents else points.merge(own, how="cross")
            points[0] /= points.pop(1)
        return points, points.pop(0).to_numpy()

    def rows(self, cells: Any) -> np.ndarray:
        """For each of the `cells`, which come from `points`, the mean of the design's columns."""
        layout, targets = self._design.layout, list(cells)
        L, places = np.empty((len(cells), len(layout.names))), pd.MultiIndex.from_frame(cells)
        for block in layout.blocks:
            own = self.with_parents(name for part in block.parts for name in self._axes_of[part[0]])
            varies = bool({*own} & {*targets})
            points, shares = self.points([*targets, *own] if varies else own, len(block.indices))
            cell = np.zeros(len(points), int)
            if varies:
                cell = places.get_indexer(pd.MultiIndex.from_frame(points[targets]))
            shares = shares / np.bincount(cell, shares)[cell]
            shape = len(cells) if varies else 1, len(points)
            average = sparse.csr_array((shares, (cell, np.arange(len(points)))), shape)
            columns = self._columns(block, points)
            means = average @ columns
            # Contrasts that sum to zero leave rounding, which could pass for an empty cell's.
            is_noise = np.abs(means) < NEGLIGIBLE**1.5 * (average @ np.abs(columns))
            L[:, block.indices] = np.where(is_noise, 0, means)
        return L

    def _add(self, factor: Factor) -> list[str]:
        """Note a factor's axes and means, and give the names of its axes."""
        design, expression = self._design, self._design.factors[factor].expression
        if isinstance(factor, Categorical):
            name = expression.columns[0] if expression.is_column else factor.label
            if name not in self.axes:
                self.axes[name] = Axis(factor.levels, design.entries(factor))
            return [name]
        for name in expression.columns:
            if name not in self.axes and name not in self.held:
                column = design.beside_rows(name)
                if kind_of(column) in ("text", "category", "boolean"):
                    codes, levels = pd.factorize(column, sort=True)
                    self.axes[name] = Axis(levels.tolist(), codes)
                else:
                    self.held[name] = column.mean()
        return [name for name in expression.columns if name in self.axes]

    def _columns(self, block: Block, points: Any) -> np.ndarray:
        entries = {factor: self._entries(factor, points) for factor, _ in block.parts}
        return matrix([block], entries, len(points))

    def _entries(self, factor: Factor, points: Any) -> np.ndarray:
        design, size, axes = self._design, len(points), self._axes_of[factor]
        if factor in self.averaged:
            return np.tile(design.entries(factor).mean(0), (size, 1))
        rows = {name: self.axes[name].examples[points[name]] for name in axes}
        if isinstance(factor, Categorical):
            return design.entries(factor)[rows[axes[0]]]
        evaluator, every = design.factors[factor], np.ones(size, bool)
        series = {
            name: design.beside_rows(name).iloc[rows[name]].reset_index(drop=True)
            if name in axes
            else pd.Series([self.held[name]] * size)
            for name in evaluator.expression.columns
        }
        values = evaluator.run(Columns(series, pd.RangeIndex(size)), every).values
        if not np.isfinite(entries := factor.entries(values, every)).all():
            raise ValueError(
                f"{factor.label!r} is undefined at the means of its columns. Compute it "
                "beforehand, as a column of its own."
            )
        return entries

    def _find_parents(self) -> dict[str, list[str]]:
        """A factor is nested in one that its level implies, or that it never appears without."""
        parents: dict[str, list[str]] = {name: [] for name in self.axes}
        # A number made from levels, as in `school.map(size)`, is held equal, so is not nested.
        of_levels = [
            self._axes_of[factor][0]
            for factor, one in self._design.factors.items()
            if isinstance(factor, Categorical) or (factor.is_flag and one.expression.is_column)
        ]
        terms = [
            {name for factor, _ in block.parts for name in self._axes_of[factor]}
            for block in self._design.layout.blocks
        ]
        for pair in itertools.combinations(dict.fromkeys(of_levels), 2):
            either_way: Sequence[tuple[str, str]] = pair, pair[::-1]
            cells = len(
                pd.DataFrame({name: self.axes[name].codes for name in pair}).drop_duplicates()
            )
            nested = [(a, b) for a, b in either_way if len(self.axes[b].levels) == cells] or [
                (a, b)
                for a, b in either_way
                if all(a in term for term in terms if b in term)
                and any(b not in term for term in terms if a in term)
            ]
            for outer, inner in nested[:1]:
                parents[inner].append(outer)
        graphlib.TopologicalSorter(parents).prepare()  # which refuses a circle
        return parents
