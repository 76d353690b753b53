"""A posterior with names, and the answers that use them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

import jaxreg
from jaxreg._inputs.data import Labels, as_given
from jaxreg._model.fit import REFERENCE, fit_or_raise
from jaxreg._model.posterior import Posterior, as_reference
from jaxreg._model.priors import Prior, as_prior
from jaxreg._report.table import Table
from jaxreg.formula._coefficients import Coefficients
from jaxreg.formula._columns import pd, read
from jaxreg.formula._combinations import Combination, flattened
from jaxreg.formula._design import build, new_weights
from jaxreg.formula._grouped import fit_by_group
from jaxreg.formula._marginal import MarginalTests
from jaxreg.formula._means import Means, marginal_means
from jaxreg.formula._robust import RobustFit
from jaxreg.formula._tables import contrast_table, estimate_table, interval, labels
from jaxreg.formula._wording import of_formulas


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(Coefficients):
    """The result of `jaxreg.formula.fit`: a `posterior`, and answers in the formula's own terms.

    It prints as its summary.

    >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
    >>> fitted = jaxreg.formula.fit("y ~ site", frame)
    >>> print(fitted.terms, fitted.table()["coef"].round(3))
    {'site': [1]} [2. 4.]
    """

    posterior: Posterior
    """What `jaxreg.fit` gives on the encoded rows."""
    _frame: Any = None  # for clusters that the formula does not name

    def anova(self, *, kind: int = 1) -> Table:
        """The analysis of variance, by term.

        Args:
            kind: 1 tests each term after those before it. 2 tests it after all the terms that do
                not contain it. 3 tests it after all the others, with factors coded to sum to zero.

        >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
        >>> print(jaxreg.formula.fit("y ~ site", frame).anova(kind=2)["sum_sq"].round(3))
        [16. 10.]
        """
        if isinstance(kind, bool) or kind not in (1, 2, 3):
            raise ValueError(f"kind must be 1, 2 or 3. Got {kind!r}.")
        if kind == 1:
            return jaxreg.anova(self).table()
        return MarginalTests(self.design, as_reference(self, "anova"), kind).table()

    def means(self, *factors: str, level: float = 0.95) -> Means:
        """The marginal mean at each level. The result's `.differences()` compares them.

        It is the regression function, averaged equally over the levels of the other factors, with
        numbers at their means. A column of booleans counts as a factor.

        Args:
            factors: one column's name, or several for each combination of their levels.
            level: the mass in the intervals.

        >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
        >>> print(jaxreg.formula.fit("y ~ site", frame).means("site")["mean"].round(3))
        [2. 6.]
        """
        wanted = list(dict.fromkeys(map(str, flattened(factors))))
        return marginal_means(self.design, self.posterior, wanted, level)

    def contrast_table(self, *combinations: Combination, level: float = 0.95) -> Table:
        """Some combinations of the coefficients, each with its interval and p-value.

        Args:
            combinations: as for `contrast`.
            level: the mass in the intervals.

        >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
        >>> jaxreg.formula.fit("y ~ site", frame).contrast_table("site[T.b] / 3")
        y ~ site: Contrasts
        <BLANKLINE>
        contrast       estimate      se    2.5%  97.5%      t      p
        site[T.b] / 3     1.333  0.7454  -1.874  4.540  1.789  0.216
        """
        names, L, constants = self._rows(combinations)
        title = f"{self.formula}: Contrasts"
        return contrast_table(title, names, self.posterior, L, constants, level)

    def predict(self, frame: Any, *, weights: Any = None) -> jaxreg.StudentT:
        """A new observation for each row, NaN where a value is missing.

        Args:
            frame: with the columns that the formula's right side uses.
            weights: of the new rows: a column's name, one number, or one for each row.

        >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
        >>> print(jaxreg.formula.fit("y ~ site", frame).predict({"site": ["b"]}).loc.round())
        [6.]
        """
        return self._predict(jaxreg.predict, frame, weights=new_weights(weights, frame))

    def predict_joint(self, frame: Any, *, weights: Any = None) -> jaxreg.MultivariateT:
        """The joint distribution of a new observation for each row.

        Args:
            frame, weights: as for `predict`.

        >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
        >>> fitted = jaxreg.formula.fit("y ~ site", frame)
        >>> print(fitted.predict_joint({"site": ["b", "b"]}).scale_matrix.round(2))
        [[7.5 2.5]
         [2.5 7.5]]
        """
        return self._predict(jaxreg.predict_joint, frame, weights=new_weights(weights, frame))

    def prediction_table(self, frame: Any, *, weights: Any = None, level: float = 0.95) -> Table:
        """By each row's label: the mean with its interval, and a new observation's interval.

        Args:
            frame, weights: as for `predict`.
            level: the mass in the intervals.

        >>> frame = {"y": [1.0, 3.5, 4.0, 8.5], "site": ["a", "a", "b", "b"]}
        >>> jaxreg.formula.fit("y ~ site", frame).prediction_table({"site": ["b"]}, level=0.8)
        y ~ site: Predictions
        <BLANKLINE>
        row   mean     se    10%    90%  new 10%  new 90%
        0    6.250  1.820  2.818  9.682   0.3058    12.19
        """
        rows = {"row": labels(read(frame, self.design.predictors).labels)}
        title = f"{self.formula}: Predictions"
        table = estimate_table(title, rows, "mean", self.predict_mean(frame), level)
        new = interval(self.predict(frame, weights=weights), level, "new ")
        digits = table.digits | dict.fromkeys(new, table.digits["mean"])
        return dataclasses.replace(table, columns=table.columns | new, digits=digits)

    def influence(self) -> Any:
        """The diagnostics of `jaxreg.influence`, as a pandas frame under the rows' own labels.

        >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
        >>> print(jaxreg.formula.fit("y ~ site", frame).influence().residual.round().tolist())
        [-1.0, 1.0, -2.0, 2.0]
        """
        design = self.design
        found = jaxreg.influence(
            as_reference(self, "influence"), design.X, design.y, weights=design.weights
        )
        columns = dict(vars(jax.device_get(found)))
        dfbetas = zip(self.names, columns.pop("dfbetas").T, strict=True)
        return pd.DataFrame(
            columns | {f"dfbetas {name}": values for name, values in dfbetas}, design.rows
        )

    def leave_one_out(self) -> jaxreg.StudentT:
        """For each of `design.rows`, its prediction from the others.

        >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
        >>> print(jaxreg.formula.fit("y ~ site", frame).leave_one_out().loc.round())
        [3. 1. 8. 4.]
        """
        design = self.design
        return jaxreg.leave_one_out(self.posterior, design.X, design.y, weights=design.weights)

    def sandwich(
        self, *, kind: str | None = None, clusters: Any = None, lags: int | None = None
    ) -> RobustFit:
        """The same fit, with the errors of `jaxreg.sandwich`.

        Args:
            kind, lags: as there. Lags count the rows that were fitted, in the frame's order.
            clusters: the name of a column of the frame that was fitted, or a whole such column.

        >>> frame = {"y": [1.0, 3.5, 4.0, 6.5, 7.0], "x": [1, 2, 3, 4, 5], "site": list("aabbc")}
        >>> print(jaxreg.formula.fit("y ~ x", frame).sandwich(clusters="site").df)
        2.0
        """
        design, post = self.design, as_reference(self, "sandwich")
        if clusters is not None:
            clusters = self._beside_rows(clusters).factorize()[0]
            clusters = np.where(clusters < 0, np.nan, clusters) if clusters.min() < 0 else clusters
        options = {"kind": kind, "clusters": clusters, "lags": lags, "weights": design.weights}
        errors = jaxreg.sandwich(post, design.X, design.y, **options)
        return RobustFit(self.formula, errors, design)

    def _beside_rows(self, column: Any) -> Any:
        """Any column of the frame by name, or given whole, in the rows that were fitted."""
        design = self.design
        if not isinstance(column, str) or column in design.table.series:
            return design.beside_rows(column)
        now = read(self._frame, [column, *design.table.series])
        is_same = now.labels.equals(design.table.labels) and all(
            now.series[name].equals(fitted) for name, fitted in design.table.series.items()
        )
        if not is_same:
            raise ValueError("The frame's rows have changed since the fit. Fit it again.")
        return now.series[column][design.kept].rename(column)


def fit(
    formula: str,
    frame: Any,
    *,
    by: str | None = None,
    weights: Any = None,
    prior: Prior = REFERENCE,
    context: Mapping[str, Any] | None = None,
) -> Any:
    """Fit a formula to a data frame. Rows with a missing value are dropped, with their weights.

    Args:
        formula: in formulaic's grammar. It is run as code, so it must be your own.
        frame: a pandas, polars or Arrow frame, or a dict of columns.
        by: a column's name, for a `GroupedFit`: a separate fit to each of its values' rows, all in
            one encoding. Otherwise the result is a `Fit`.
        weights: a column's name, or a value for each row.
        prior: as for `jaxreg.fit`.
        context: functions and constants of your own that the formula uses.

    >>> frame = {"y": [1.0, 3.0, 4.0, 8.0], "site": ["a", "a", "b", "b"]}
    >>> fitted = jaxreg.formula.fit("y ~ site", frame)
    >>> print(fitted.names, fitted.posterior.coef.round(3))
    ['Intercept', 'site[T.b]'] [2. 4.]
    """
    prior = as_prior(prior)
    # Any other prior can tell apart the columns that the data cannot.
    leave_out = isinstance(prior, jaxreg.Reference | jaxreg.GPrior)
    if not isinstance(by, str | None):
        raise TypeError(
            'by must be one column\'s name, as in by="site". Join several into one first.'
        )
    design = build(formula, frame, weights, dict(context or {}), leave_out=leave_out, by=by)
    names = tuple(design.layout.names[design.intercept :])
    given = as_given(design.X, design.y, design.weights)._replace(
        eps=design.eps, labels=Labels(names or None)
    )
    kept = design.aliasing.kept[design.intercept :]
    columns = None if kept.all() else kept
    if by is not None:
        return fit_by_group(formula, design, by, given, prior, columns)
    try:
        post = fit_or_raise(given, prior, design.intercept, columns)
    except jaxreg.FitError as error:
        raise jaxreg.FitError(error.status, of_formulas(str(error))) from None
    return Fit(formula, post, design, frame)
