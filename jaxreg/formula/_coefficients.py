"""The answers that need only a formula's coefficients and their errors."""

import dataclasses
from typing import Any

import numpy as np

import jaxreg
from jaxreg._inference.hypotheses import FTest, shifted
from jaxreg._inference.robust import fit_of
from jaxreg._jax.records import is_traced
from jaxreg._report.table import Table, Tabular, listing
from jaxreg.formula._columns import UNITS, kind_of
from jaxreg.formula._combinations import Combination, flattened, rows_of, term_named
from jaxreg.formula._design import Design
from jaxreg.formula._factors import Categorical
from jaxreg.formula._marginal import MarginalTests, containing
from jaxreg.formula._rounding import check_rounding
from jaxreg.formula._tables import dropped_notes, only_where


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Coefficients(Tabular):
    """What a `Fit` and its sandwich have in common."""

    formula: str
    posterior: Any
    design: Design
    """`X`, `y` and `weights` as they were fitted, and `rows`, the frame's labels for them."""

    @property
    def names(self) -> list[str]:
        """The names of the coefficients, in their order."""
        return list(self.design.layout.names)

    @property
    def terms(self) -> dict[str, list[int]]:
        """The coefficient indices of each term, the intercept apart."""
        return {term.label: list(at) for term, at in self.design.layout.terms.items()}

    @property
    def dropped(self) -> int:
        """How many rows had a missing value, or had no earlier row for a lag."""
        return self.design.dropped

    def summary(self, *, level: float = 0.95) -> Table:
        """The coefficient table, with notes on any rows or columns that were left out.

        Args:
            level: the mass in the intervals.

        >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
        >>> print(jaxreg.formula.fit("y ~ site", frame).summary()["coef"].round(3))
        [2. 4.]
        """
        design, table = self.design, jaxreg.summary(self.posterior, level=level)
        columns, notes = only_where(design.aliasing.kept, table.columns), list(table.notes)
        if not design.aliasing.kept.all():
            notes.append("They add nothing to the others, as a factor is nested or a cell is empty")
        notes += dropped_notes(self.dropped)
        notes += [
            f"{name} is in {UNITS[kind_of(design.table.series[name])]}" for name in design.in_days
        ]
        notes += [
            f"Blank text is a level of {factor.label}: make it None to drop those rows"
            for factor in design.factors
            if isinstance(factor, Categorical) and any(not str(x).strip() for x in factor.levels)
        ]
        title = f"{self.formula}: {table.title}"
        return dataclasses.replace(table, title=title, columns=columns, notes=notes)

    def table(self) -> Table:
        """The summary, with 95% intervals."""
        return self.summary()

    def contrast(self, *combinations: Combination) -> jaxreg.MultivariateT:
        """The joint posterior of some combinations of the coefficients.

        Args:
            combinations: each a term, a coefficient, text such as `"a - b"`, or a dict such as
                `{"a": 1, "b": -1}`. An equation stands for its left side less its right.

        >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
        >>> print(jaxreg.formula.fit("y ~ site", frame).contrast("site[T.b] / 2").loc.round())
        [2.]
        """
        _, L, constants = self._rows(combinations)
        return shifted(jaxreg.contrast(self.posterior, L), constants)

    def f_test(self, *combinations: Combination, value: Any = 0.0) -> FTest:
        """Test that some combinations are all `value`. With none, test all the slopes.

        A term that is inside an interaction gets the test of `anova(kind=2)`, which does not depend
        on the baseline. To test a coefficient of the same name, write an equation: `"x = 0"`.

        Args:
            combinations: as for `contrast`, or equations such as `"a - b = 0"`.
            value: one number, or one for each row of the contrast.

        >>> frame = {"y": [1.0, 3.5, 4.0, 6.5], "x": [1, 2, 3, 4]}
        >>> print(np.array(jaxreg.formula.fit("y ~ x", frame).f_test("x = 1").p_value).round(3))
        0.132
        """
        if not combinations:
            return jaxreg.f_test(self.posterior, value=value)
        if (L := self._marginal_hypothesis(combinations, value)) is not None:
            return jaxreg.f_test(self.posterior, L=L)
        _, L, constants = self._rows(combinations)
        if constants.any() and not _is_zero(value):
            raise TypeError("Give the values in the equations or as value=, not both.")
        return jaxreg.f_test(self.posterior, L=L, value=constants if constants.any() else value)

    def predict_mean(self, frame: Any) -> jaxreg.StudentT:
        """The regression function at each row, NaN where a value is missing.

        Args:
            frame: with the columns that the formula's right side uses.

        >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
        >>> fitted = jaxreg.formula.fit("y ~ site", frame)
        >>> print(fitted.predict_mean({"site": ["b"]}).loc.round())
        [6.]
        """
        return self._predict(jaxreg.predict_mean, frame)

    def _predict(self, predict: Any, frame: Any, **options: Any) -> Any:
        new = self.design.read(frame)
        X = self.design.encode(new)
        law = predict(self.posterior, X, **options)
        check_rounding(fit_of(self.posterior), law, self.design, new, X)
        return law

    def _rows(self, combinations: Any) -> tuple[list[str], np.ndarray, np.ndarray]:
        rows = rows_of(self.design, combinations)
        L, constants = np.array([row.weights for row in rows]), [row.constant for row in rows]
        return [row.label for row in rows], L, np.array(constants, float)

    def _marginal_hypothesis(self, combinations: Any, value: Any) -> np.ndarray | None:
        """For terms whose own coefficients would make a test that depends on the coding."""
        design = self.design
        named = [term_named(design, one) for one in flattened(combinations)]
        terms = [term for term in named if term]
        ignoring, is_plain = containing(design.layout, terms), all(named) and _is_zero(value)
        if ignoring and not is_plain:
            raise ValueError(
                f"A term inside the interaction {ignoring[0].label!r} can be tested only against "
                "0, and only with other whole terms. To test a coefficient at the baseline, write "
                'an equation, as in "x = 1".'
            )
        if not (terms and is_plain) or (design.aliasing.kept.all() and not ignoring):
            return None
        L = MarginalTests(design, fit_of(self.posterior)).hypothesis(terms, ignoring)
        if not len(L):
            raise ValueError(
                "There is nothing to test: the other terms already tell apart the levels of "
                f"{listing([repr(term.label) for term in terms])}. Use .anova() or .means()."
            )
        return L


def _is_zero(value: Any) -> bool:
    return not is_traced(value) and not np.any(value)
