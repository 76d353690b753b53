"""A posterior with names, and the answers that use them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from scipy.linalg import null_space

import jaxreg
from jaxreg._inputs.data import Labels, as_given
from jaxreg._model.fit import REFERENCE, fit_or_raise
from jaxreg._model.posterior import Posterior, as_reference
from jaxreg._model.priors import Prior, as_prior
from jaxreg._report.table import Table, Tabular
from jaxreg.formula._design import Design, build, row_values
from jaxreg.formula._frames import UNITS, nearest, pd, select
from jaxreg.formula._rounding import check_rounding

if TYPE_CHECKING:
    from jaxreg._inference.hypotheses import FTest

Combination = str | Mapping[str, float]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(Tabular):
    """The result of `jaxreg.formula.fit`. It prints as its summary."""

    formula: str
    posterior: Posterior
    design: Design
    """`X`, `y` and `weights` as they were fitted, and `rows`, the frame's labels for them."""

    @property
    def names(self) -> list[str]:
        """Of the coefficients."""
        return list(self.design.spec.column_names)

    @property
    def terms(self) -> dict[str, list[int]]:
        """The coefficient indices of each term, the intercept apart."""
        return {
            str(term): list(at) for term, at in self.design.spec.term_indices.items() if term.degree
        }

    @property
    def dropped(self) -> int:
        """How many rows had a missing value."""
        return self.design.dropped

    def summary(self, *, level: float = 0.95) -> Table:
        """The coefficient table."""
        table = jaxreg.summary(self.posterior, self.names, level=level)
        notes = [
            f"{self.dropped:,} row{'s' * (self.dropped > 1)} dropped for missing values"
        ] * bool(self.dropped)
        notes += [
            f"{name} is in {UNITS[kind]}"
            for name, kind in self.design.kinds.items()
            if kind in UNITS
        ]
        return dataclasses.replace(
            table, title=f"{self.formula}: {table.title}", notes=[*table.notes, *notes]
        )

    def table(self) -> Table:
        return self.summary()

    def anova(self) -> Table:
        """The sequential analysis of variance, by term."""
        return jaxreg.anova(self.posterior, terms=list(self.terms.values())).table(list(self.terms))

    def contrast(self, *combinations: Combination) -> jaxreg.MultivariateT:
        """The posterior of terms, coefficients, or combinations such as `{"a": 1, "b": -1}`."""
        return jaxreg.contrast(self.posterior, self._rows(combinations))

    def f_test(self, *combinations: Combination, value: Any = 0.0) -> FTest:
        """Test that the arguments, as for `contrast`, equal `value`. With none: all slopes."""
        L = self._rows(combinations) if combinations else None
        return jaxreg.f_test(self.posterior, L=L, value=value)

    def predict(self, frame: Any, *, weights: Any = None) -> jaxreg.StudentT:
        """A new observation for each row, NaN where a value is missing. `weights` may be a name."""
        if isinstance(weights, str | pd.Series):
            table = select(frame, [weights] if isinstance(weights, str) else [])
            weights = row_values(
                table[weights] if isinstance(weights, str) else weights, table, "weights"
            )
        return self._predict(jaxreg.predict, frame, weights=weights)

    def predict_mean(self, frame: Any) -> jaxreg.StudentT:
        """The regression function at each row."""
        return self._predict(jaxreg.predict_mean, frame)

    def influence(self) -> Any:
        """The diagnostics of `jaxreg.influence`, as a pandas frame under the rows' own labels."""
        design = self.design
        found = jaxreg.influence(self.posterior, design.X, design.y, weights=design.weights)
        columns = dict(vars(jax.device_get(found)))
        dfbetas = zip(self.names, columns.pop("dfbetas").T, strict=True)
        return pd.DataFrame(
            columns | {f"dfbetas {name}": values for name, values in dfbetas}, design.rows
        )

    def leave_one_out(self) -> jaxreg.StudentT:
        """For each of `design.rows`, its prediction from the others."""
        design = self.design
        return jaxreg.leave_one_out(self.posterior, design.X, design.y, weights=design.weights)

    def _predict(self, predict: Any, frame: Any, **options: Any) -> jaxreg.StudentT:
        X = self.design.encode(frame)
        law = predict(self.posterior, X, **options)
        check_rounding(self.posterior, law, self.design.changes_by_rounding(frame, X))
        return law

    def _rows(self, combinations: Sequence[Combination | Sequence[Combination]]) -> np.ndarray:
        unit = dict(zip(self.names, np.eye(len(self.names)), strict=True))

        def coefficient(name: str) -> np.ndarray:
            if name not in unit:
                raise ValueError(
                    f"There is no coefficient {name!r}.{nearest(str(name), [*unit, *self.terms])}"
                )
            return unit[name]

        rows: list[Any] = []
        terms = {term.replace(" ", ""): at for term, at in self.terms.items()}
        for wanted in combinations:
            if isinstance(wanted, Mapping):
                rows.append(sum(weight * coefficient(name) for name, weight in wanted.items()))
            elif not isinstance(wanted, str):
                rows.extend(self._rows(wanted))
            else:
                at = self.terms.get(wanted) or terms.get(wanted.replace(" ", ""))
                rows.extend(map(coefficient, [self.names[j] for j in at] if at else [wanted]))
        return np.array(rows)


def fit(
    formula: str,
    frame: Any,
    *,
    weights: Any = None,
    prior: Prior = REFERENCE,
    context: Mapping[str, Any] | None = None,
) -> Fit:
    """Fit a formula to a pandas or polars frame, or to a dict of columns.

    Rows with a missing value are dropped, with their weights.

    Args:
        formula: in formulaic's grammar. It is run as code, so it must be your own.
        weights: a column's name, or a value for each row.
        context: functions and constants of your own that the formula uses.

    >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
    >>> fitted = jaxreg.formula.fit("y ~ site", frame)
    >>> print(fitted.names, fitted.posterior.coef.round(3))
    ['Intercept', 'site[T.b]'] [2. 4.]
    """
    design = build(formula, frame, weights, dict(context or {}))
    names = tuple(design.spec.column_names[design.intercept :])
    given = as_given(design.X, design.y, design.weights)._replace(
        eps=design.eps, labels=Labels(names or None)
    )
    return Fit(formula, fit_or_raise(given, as_prior(prior), design.intercept), design)


def compare(first: Fit, second: Fit) -> FTest:
    """The F test of the smaller of two nested fits, given in either order, within the larger.

    >>> frame = {"y": [1.0, 3.5, 4.0, 7.0], "x": [1, 2, 3, 4]}
    >>> line, flat = (jaxreg.formula.fit(formula, frame) for formula in ("y ~ x", "y ~ 1"))
    >>> print(np.array(jaxreg.formula.compare(flat, line).p_value).round(3))
    0.03
    """
    if not isinstance(first, Fit) or not isinstance(second, Fit):
        raise TypeError("compare takes two results of jaxreg.formula.fit.")
    small, large = sorted((first, second), key=lambda fitted: len(fitted.names))
    for fitted in (small, large):
        as_reference(fitted.posterior, "compare")
    a, b = small.design, large.design
    if not a.rows.equals(b.rows):
        differing = sorted({*a.kinds} ^ {*b.kinds})
        gaps = f", without the rows that have missing values in {differing}" * bool(differing)
        raise ValueError(
            f"The fits are on different rows ({len(a.rows):,} and {len(b.rows):,}), or in "
            f"different orders. Fit both to one frame{gaps}."
        )
    if not (np.array_equal(a.y, b.y) and np.array_equal(a.weights, b.weights)):  # type: ignore[arg-type]
        raise ValueError("The fits must have the same response and weights.")
    L = _restrictions(a, b) if len(small.names) < len(large.names) else None
    if L is None:
        raise ValueError(
            f"{small.formula!r} is not a restriction of {large.formula!r}. Compare models that are "
            "not nested by leave_one_out, or by jaxreg.log_bayes_factor."
        )
    return jaxreg.f_test(large.posterior, L=L)


def _restrictions(small: Design, large: Design) -> np.ndarray | None:
    """The `L` for which `L @ β = 0` leaves the smaller model, if there is one."""
    inner, outer = (
        np.column_stack([np.ones((len(d.y), int(d.intercept))), d.X]) for d in (small, large)
    )
    size = np.abs(outer).max(0)
    Q, R = np.linalg.qr(outer / size)
    inner = inner / np.abs(inner).max(0)
    if np.abs(inner - Q @ (Q.T @ inner)).max() > 1e-10:
        return None
    # In the orthonormal basis, so that correlated columns do not blur the restriction.
    return null_space(inner.T @ Q, rcond=0).T @ R * size
