"""One formula, fitted to each group of a frame's rows."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxreg
from jaxreg._inference.in_groups import predict_in_groups
from jaxreg._inputs.data import Given
from jaxreg._model.diagnosis import explain
from jaxreg._model.groups import in_groups
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior
from jaxreg._report.table import MOST_ROWS_SHOWN, Table, Tabular, listing
from jaxreg.formula._columns import is_missing, kind_of, like, pd, read
from jaxreg.formula._design import Design, new_weights
from jaxreg.formula._rounding import check_rounding_in_groups
from jaxreg.formula._tables import dropped_notes, only_where
from jaxreg.formula._text import check_spellings
from jaxreg.formula._wording import of_formulas


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GroupedFit(Tabular):
    """The result of `jaxreg.formula.fit` with `by=`: a separate fit to each group of rows.

    It prints as its summary, and `[label]` gives one group's posterior.

    >>> x, y = [1, 1, 2, 2, 3, 3], [1.0, 9.0, 2.5, 7.5, 3.0, 5.0]
    >>> fits = jaxreg.formula.fit("y ~ x", {"x": x, "y": y, "site": list("ababab")}, by="site")
    >>> print(list(fits), fits.summary()["coef"].round(2))
    ['a', 'b'] [ 0.17  1.   11.17 -2.  ]
    >>> new = {"x": [4, 4], "site": ["a", "b"]}
    >>> print(fits.predict(new).scale.round(2), fits.predict_mean(new).scale.round(2))
    [0.75 0.75] [0.62 0.62]
    """

    formula: str
    posterior: Posterior
    """A batch, with a member for each of `groups`."""
    design: Design
    by: str
    """The name of the column of groups."""
    groups: Any
    """The labels, in order, as a pandas index."""

    def __getitem__(self, label: Any) -> Posterior:
        """The posterior of the group with this label."""
        is_date = isinstance(self.groups, pd.DatetimeIndex)
        (member,) = self.groups.get_indexer(
            pd.Index([pd.Timestamp(label) if is_date else label], tupleize_cols=False)
        )
        if member < 0:
            raise KeyError(f"{self.by!r} has no group {label!r}. Its labels are in .groups.")
        return self.posterior[int(member)]

    def __iter__(self) -> Iterator[Any]:
        """Over the labels, as for a dict."""
        return iter(self.groups)

    def summary(self, *, level: float = 0.95) -> Table:
        """The coefficient tables one after another, with each group's label and `status`.

        Args:
            level: the mass in the intervals.
        """
        table = jaxreg.summary(self.posterior, level=level)
        columns, status = dict(table.columns), np.asarray(self.posterior.status)
        member, kept = columns.pop("member"), self.design.aliasing.kept
        columns = only_where(np.tile(kept, len(status)), columns)
        names = np.array([code.name for code in jaxreg.Status], object)
        columns["status"] = names[status[member]]
        heading = f"{self.by} (group)" if self.by in columns else self.by
        notes = [
            self._why(code, np.flatnonzero(status == code)) for code in np.unique(status) if code
        ]
        if left_out := [self.design.layout.names[j] for j in np.flatnonzero(~kept)]:
            notes.append(f"Left out, as they add nothing to the others: {listing(left_out)}")
        notes += dropped_notes(self.design.dropped)
        title = f"{self.formula}, by {self.by}: {table.title}"
        columns = {heading: np.asarray(self.groups)[member]} | columns
        digits = table.digits | {heading: _digits_of(self.groups[:MOST_ROWS_SHOWN])}
        return dataclasses.replace(table, title=title, columns=columns, notes=notes, digits=digits)

    def table(self) -> Table:
        """The summary, with 95% intervals."""
        return self.summary()

    def predict(self, frame: Any, *, weights: Any = None) -> jaxreg.StudentT:
        """A new observation for each row, from its own group's fit.

        It is NaN where a value is missing, or where that fit has failed.

        Args:
            frame: with the columns that the formula's right side uses, and that of the groups.
            weights: of the new rows: a column's name, one number, or one for each row.
        """
        return self._predict(frame, 1.0 if weights is None else new_weights(weights, frame))

    def predict_mean(self, frame: Any) -> jaxreg.StudentT:
        """Each row's own group's regression function.

        Args:
            frame: with the columns that the formula's right side uses, and that of the groups.
        """
        return self._predict(frame, None)

    def _predict(self, frame: Any, weights: Any) -> jaxreg.StudentT:
        labels = like(read(frame, [self.by]), self.design.table.series).series[self.by]
        members, is_absent = self.groups.get_indexer(labels), is_missing(labels)
        if (is_unseen := (members < 0) & ~is_absent).any():
            unseen = listing(list(map(repr, labels[is_unseen].unique().tolist())), "group")
            raise ValueError(
                f"{self.by!r} has {unseen}, which the fit did not see. Drop those rows."
            )
        new = self.design.read(frame)
        X = np.where(is_absent[:, None], np.nan, self.design.encode(new))
        members = np.maximum(members, 0)
        law = predict_in_groups(self.posterior, X, members, weights)
        coef, se = jax.device_get((self.posterior.coef, self.posterior.se))
        check_rounding_in_groups(coef[members], se[members], law, self.design, new, X)
        return law

    def _why(self, code: int, members: np.ndarray) -> str:
        labels = listing(list(map(repr, self.groups[members].tolist())), "group")
        first = f" In {self.groups[members[:1]].tolist()[0]!r}:" if len(members) > 1 else ""
        reason = of_formulas(explain(self.posterior[int(members[0])]))
        return f"{jaxreg.Status(code).name} in {labels}.{first} {reason}"


def _digits_of(labels: Any) -> int:
    """Enough to show labels that are floats in full, since rounded ones could look alike."""
    floats = [abs(label) for label in labels.tolist() if isinstance(label, float)]
    return max(np.format_float_scientific(x).find("e") - 1 for x in [*floats, 1.0])


def fit_by_group(
    formula: str, design: Design, by: str, given: Given, prior: Prior, columns: Any
) -> GroupedFit:
    if reading := design.read_other_rows:
        raise ValueError(
            f"{reading[0].expression.label!r} reads other rows, and would read those of other "
            f"groups. Make it a column first, as with frame.groupby({by!r}).shift()."
        )
    if by in design.predictors:
        raise ValueError(f"{by!r} is the same throughout each group. Take it out of the formula.")
    labels = design.table.series[by]
    try:
        codes, groups = pd.factorize(labels, sort=True)
    except TypeError as error:
        raise TypeError(f"{by!r} holds lists or the like. Give each row one label.") from error
    if kind_of(labels) == "text":
        try:
            check_spellings(np.asarray(groups, object), by, by)
        except ValueError as error:
            raise ValueError(str(error).replace(f"write C({by})", "make it categorical")) from None
    members = codes.astype(np.int32)[design.kept]
    posts = in_groups(given, members, len(groups), prior, design.intercept, columns)
    groups = pd.Index(np.asarray(groups, object) if kind_of(labels) == "category" else groups)
    return GroupedFit(formula, posts, design, by, groups)
