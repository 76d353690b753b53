"""The columns that nested factors and empty cells make redundant, and what can still be estimated.

They follow from which combinations of levels occur, whatever the numbers in the frame. Any other
dependence is left for the fit to refuse.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from jaxreg.formula._columns import pd
from jaxreg.formula._factors import Factor
from jaxreg.formula._layout import Block, Entries, Layout, matrix

# These matrices hold contrasts, not data, so what is not 0 is far from it.
NEGLIGIBLE = 1e-9
_CELLS_AT_ONCE = 8192


@dataclasses.dataclass(frozen=True)
class Aliasing:
    kept: np.ndarray  # a flag for each coefficient
    null: np.ndarray  # `X @ null` is 0. Each column that is left out has a 1 in one of its columns.

    @staticmethod
    def none(k: int) -> Aliasing:
        return Aliasing(np.ones(k, bool), np.zeros((k, 0)))

    def is_estimable(self, L: np.ndarray) -> np.ndarray:
        """Whether each row of `L @ β` would be the same had other columns been left out."""
        return ~(np.abs(L @ self.null) > NEGLIGIBLE * np.abs(L) @ np.abs(self.null)).any(1)

    def among_kept(self, combinations: np.ndarray) -> np.ndarray:
        """`X @ combinations`, as combinations of the columns that are kept."""
        return combinations[self.kept] - self.null[self.kept] @ combinations[~self.kept]


def find_aliasing(layout: Layout, entries: Entries) -> Aliasing:
    """From left to right, as in R."""
    k, groups = len(layout.names), collections.defaultdict(list)
    of_cells = layout.cell_factors
    for block in layout.blocks:
        groups[frozenset(part for part in block.parts if part[0] not in of_cells)].append(block)
    relations = {}
    for blocks in groups.values():
        if (gram := _gram_of_cells(blocks, entries, of_cells)) is None:
            continue
        kept = independent(gram)
        shares = without_noise(np.linalg.solve(gram[kept][:, kept], gram[kept][:, ~kept]))
        # The same relation holds for each of the columns of numbers that multiply the cells.
        for indices in np.concatenate([_by_cell_and_number(one, of_cells) for one in blocks]).T:
            for j, share in zip(indices[~kept], shares.T, strict=True):
                relations[j] = indices[kept], share
    null = np.zeros((k, len(relations)))
    for column, (j, (others, share)) in zip(null.T, sorted(relations.items()), strict=True):
        column[j], column[others] = 1, -share
    return Aliasing(~np.isin(np.arange(k), list(relations)), null)


def independent(gram: np.ndarray) -> np.ndarray:
    """Whether each column adds to those before it, from their cross-products."""
    floor = NEGLIGIBLE * np.diag(gram)
    with contextlib.suppress(np.linalg.LinAlgError):
        if (np.diag(np.linalg.cholesky(gram)) ** 2 > floor).all():
            return np.ones(len(gram), bool)
    kept, root, rank = np.zeros(len(gram), bool), np.zeros_like(gram), 0
    for j in np.flatnonzero(floor):
        rest = gram[j, j:] - root[:rank, j] @ root[:rank, j:]
        if rest[0] > floor[j]:
            kept[j], root[rank, j:] = True, rest / np.sqrt(rest[0])
            rank += 1
    return kept


def without_noise(shares: np.ndarray) -> np.ndarray:
    return np.where(np.abs(shares) < NEGLIGIBLE, 0, shares)


def _gram_of_cells(
    blocks: Sequence[Block], entries: Entries, of_cells: Collection[Factor]
) -> np.ndarray | None:
    """Of the blocks' levels alone, over one row of each cell. None if they have but one factor."""
    of_levels = [
        Block(block.term, tuple(part for part in block.parts if part[0] in of_cells))
        for block in blocks
    ]
    factors = list(dict.fromkeys(factor for block in of_levels for factor, _ in block.parts))
    if len(factors) < 2:
        return None
    levels = pd.DataFrame({j: entries[one].ravel() for j, one in enumerate(factors)}, copy=False)
    cells = np.flatnonzero(~levels.duplicated())
    gram = np.zeros([sum(len(block.indices) for block in of_levels)] * 2)
    for some in np.split(cells, range(_CELLS_AT_ONCE, len(cells), _CELLS_AT_ONCE)):
        Z = matrix(of_levels, {factor: entries[factor][some] for factor in factors}, len(some))
        gram += Z.T @ Z
    return gram


def _by_cell_and_number(block: Block, of_cells: Collection[Factor]) -> np.ndarray:
    """Its coefficient indices: a row for each product of levels, a column for each of numbers."""
    parts = [factor for factor, _ in block.parts]
    levels = [axis for axis, factor in enumerate(parts) if factor in of_cells]
    numbers = sorted(set(range(len(parts))) - set(levels), key=lambda axis: parts[axis].label)
    indices = np.reshape(block.indices, block.widths, order="F").transpose(levels + numbers)
    return indices.reshape(int(np.prod(indices.shape[: len(levels)])), -1, order="F")
