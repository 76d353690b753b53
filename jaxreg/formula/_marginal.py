"""Tests of terms that do not depend on how the factors were coded: types II and III."""

import functools
import math
from collections.abc import Collection

import jax
import numpy as np

import jaxreg
from jaxreg._model.posterior import Posterior
from jaxreg._report.table import Table
from jaxreg.formula._aliasing import NEGLIGIBLE, independent, without_noise
from jaxreg.formula._design import Design
from jaxreg.formula._factors import Numeric
from jaxreg.formula._layout import Layout, matrix
from jaxreg.formula._parsing import Term

_NUMERALS = {2: "II", 3: "III"}


def containing(layout: Layout, terms: Collection[Term]) -> list[Term]:
    """The other terms that have all the factors of one of these."""
    return [
        other
        for other in layout.terms
        if other not in terms and any({*term.factors} < {*other.factors} for term in terms)
    ]


class MarginalTests:
    def __init__(self, design: Design, post: Posterior, kind: int = 2) -> None:
        self._design, self._post, self._kind = design, post, kind

    def hypothesis(self, terms: Collection[Term], ignoring: Collection[Term]) -> np.ndarray:
        """The `L` that tests `terms` after all the others but `ignoring`. It may have no rows."""
        layout, kept = self._design.layout, self._design.aliasing.kept
        role = np.zeros(len(kept), int)
        for code, some in ((1, terms), (2, ignoring)):
            role[[j for term in some for j in layout.terms[term]]] = code
        order = np.argsort(role, kind="stable")
        # The coefficients of the model in the columns that `order` picks.
        if kept.all():
            rows = self._inverse[order]
        else:
            order = order[independent(self._basis[:, order].T @ self._basis[:, order])]
            rows = np.zeros((len(order), len(kept)))
            rows[:, kept] = without_noise(np.linalg.inv(self._basis[:, order]))
        own, later = rows[role[order] == 1], rows[role[order] == 2]
        if not (len(own) and len(later) and self._post.ok):
            return own
        # Without the later terms, its estimate would lose its regression on theirs.
        factor = np.asarray(self._post.beta.factor, float)
        scales = np.linalg.norm(later @ factor, axis=1, keepdims=True)
        later = later / np.where(scales > 0, scales, np.inf)  # a prior may have fixed some
        return own - np.linalg.lstsq((later @ factor).T, (own @ factor).T)[0].T @ later

    def table(self) -> Table:
        layout, post, kind = self._design.layout, self._post, self._kind
        if kind == 3 and not self._design.aliasing.kept.all():
            raise ValueError(
                "Type III tests need rows in every cell, and this fit has a nested factor or an "
                "empty cell. Use kind=2."
            )
        found = []
        for term in layout.terms:
            L = self.hypothesis([term], containing(layout, [term]) if kind == 2 else [])
            test = jax.device_get(jaxreg.f_test(post, L=L)) if len(L) else None
            found.append((len(L), *((test.statistic, test.log_p_value) if test else [np.nan] * 2)))
        df, F, log_p = np.array([*found, (post.df, np.nan, np.nan)], float).T
        mean_sq = np.append(F[:-1], 1) * float(post.s) ** 2
        columns = {
            "term": np.array([*(term.label for term in layout.terms), "Residual"], object),
            "df": df,
            "sum_sq": np.where(df > 0, df * mean_sq, 0),
            "mean_sq": mean_sq,
            "F": F,
            "p": np.exp(log_p),
        }
        return Table(f"Analysis of variance, type {_NUMERALS[kind]}", columns, tails=["p"])

    @functools.cached_property
    def _inverse(self) -> np.ndarray:
        return without_noise(np.linalg.inv(self._basis))

    @functools.cached_property
    def _basis(self) -> np.ndarray:
        """The columns under contrasts that sum to zero, as combinations of those fitted."""
        layout = self._design.layout
        entries, size = _corners(layout)
        fitted, summed = (matrix(layout.blocks, entries, size, flag) for flag in (False, True))
        flags = {f: at - 0.5 for f, at in entries.items() if isinstance(f, Numeric) and f.is_flag}
        if flags and self._kind == 3:
            # Booleans sum to zero too, except where that would be another model, as in x:flag.
            centred = matrix(layout.blocks, entries | flags, size, True)
            beyond = centred - fitted @ np.linalg.lstsq(fitted, centred)[0]
            summed = np.where(np.abs(beyond).max(0) < NEGLIGIBLE, centred, summed)
        changes = np.flatnonzero((fitted != summed).any(0))
        basis = np.eye(len(layout.names))
        if len(changes):
            basis[:, changes] = without_noise(np.linalg.lstsq(fitted, summed[:, changes])[0])
        return without_noise(self._design.aliasing.among_kept(basis))


def _corners(layout: Layout) -> tuple[dict, int]:
    """Rows that tell all the columns apart: each term's grid, with the rest held at one corner."""
    corners = {factor: factor.corners() for block in layout.blocks for factor, _ in block.parts}
    grids = list(dict.fromkeys(tuple(part[0] for part in block.parts) for block in layout.blocks))
    shapes = [[len(corners[factor]) for factor in grid] for grid in grids]
    ends = np.cumsum([0, *map(math.prod, shapes)])
    picks = {factor: np.zeros(ends[-1], int) for factor in corners}
    for grid, shape, start, stop in zip(grids, shapes, ends, ends[1:], strict=False):
        for factor, pick in zip(grid, np.indices(shape), strict=True):
            picks[factor][start:stop] = pick.ravel()
    return {factor: corners[factor][pick] for factor, pick in picks.items()}, int(ends[-1])
