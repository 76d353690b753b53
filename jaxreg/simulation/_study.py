"""The result of a simulation study."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxreg._inputs.options import as_indices
from jaxreg._least_squares.status import Status
from jaxreg._report.table import Table, Tabular
from jaxreg.simulation._conditions import label
from jaxreg.simulation._failures import Record, reason
from jaxreg.simulation._measures import MEASURES, Estimate, differences, estimates
from jaxreg.simulation._replicate import Outcome, Replicate
from jaxreg.simulation._tables import long_columns, terms_of, wide_columns
from jaxreg.simulation._tally import moments_of


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Measures(Tabular):
    """Each has the axes (conditions, methods, estimands), less those that the study lacks."""

    bias: Estimate
    """The mean of `coef - true_coef`."""
    empirical_se: Estimate
    """The standard deviation of `coef - true_coef`."""
    model_se: Estimate
    """The root mean square of `se`."""
    mse: Estimate
    """The mean square of `coef - true_coef`."""
    coverage: Estimate
    """How often the interval holds `true_coef`."""
    width: Estimate
    """The mean length of the interval."""
    power: Estimate
    """How often the interval leaves out zero."""
    statistics: dict[str, Estimate]
    """The mean of each of the caller's own statistics, over the replicates where it is not NaN."""
    replicates: np.ndarray
    """How many were run, failed ones included."""
    conditions: list[dict[str, Any]]
    """The arguments that `generate` had in each."""
    methods: list[str]
    """Their names. It is empty if there is no axis over methods."""
    names: list[str]
    """Of the estimands."""
    level: float
    """Of the intervals."""

    @property
    def labels(self) -> list[dict[str, Any]]:
        """`conditions` as the table shows them."""
        return [{name: label(value) for name, value in cell.items()} for cell in self.conditions]

    def table(self) -> Table:
        """The measures, with a row for each condition, measure, estimand and method."""
        return Table(self._title(), long_columns(*self._contents()), self._notes(), {"mcse": 2})

    def _with_every_axis(self, estimate: Estimate) -> tuple[Estimate, list[str]]:
        """With axes over the conditions and the methods, and labels for the entries after them."""
        absent = [not np.ndim(self.replicates), not self.methods]
        axes = tuple(axis for axis in (0, 1) if absent[axis])
        whole = jax.tree.map(lambda array: np.expand_dims(array, axes), estimate)
        return whole, terms_of(whole.value.shape[2:], self.names)

    def _contents(self) -> tuple[Any, ...]:
        named = [*((name, getattr(self, name)) for name in MEASURES), *self.statistics.items()]
        measures = [(name, self._with_every_axis(estimate)[0]) for name, estimate in named]
        # Every success has a power, even where the truth is NaN.
        successes = self._with_every_axis(self.power)[0].replicates[..., 0]
        failed = np.reshape(self.replicates, (-1, 1)) - successes
        return measures, self.labels, self.methods, self.names, failed

    def _title(self) -> str:
        each = f" in each of {len(self.conditions)} conditions" if np.ndim(self.replicates) else ""
        most = f"{'up to ' if np.ptp(self.replicates) else ''}{np.max(self.replicates):,}"
        return f"{most} replicates{each}, {100 * self.level:g}% intervals"

    def _notes(self) -> list[str]:
        return []


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Difference(Measures):
    """One method's measures less another's, over the replicates where both succeeded.

    >>> def generate(key):
    ...     return None, jaxreg.Normal().sample(key, 25), 0
    >>> methods = {
    ...     "all": lambda key, r: jaxreg.Normal(r.y.mean(), 1 / 5),
    ...     "some": lambda key, r: jaxreg.Normal(r.y[:16].mean(), 1 / 4),
    ... }
    >>> study = jaxreg.simulation.run(jax.random.key(0), generate, 100_000, methods=methods)
    >>> difference = study.difference("some", "all")
    >>> print(difference.between, difference.model_se.value.round(2))
    ('some', 'all') [0.05]
    """

    between: tuple[str, str]
    """The two methods' names."""

    def _title(self) -> str:
        return f"{self.between[0]} minus {self.between[1]}, paired: {super()._title()}"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study(Measures):
    """Measures for each estimand, over the replicates where the fit or the method succeeded.

    Arrays have a leading axis over `conditions` in a study from `grid`, and then one over
    `methods` if there are any.

    >>> def generate(key):
    ...     x = np.arange(20.0)
    ...     return x, jaxreg.Normal(1 + 0.1 * x).sample(key), [1, 0.1]
    >>> study = jaxreg.simulation.run(jax.random.key(0), generate, 100_000)
    >>> print(study.names, study.model_se.value.round(2))
    ['Intercept', 'x1'] [0.43 0.04]
    >>> print(study.table()["measure"][:2])
    ['bias' 'bias']
    """

    failures: dict[Status, np.ndarray]
    """How many replicates failed with each status that occurred."""
    first_failures: dict[Status, np.ndarray]
    """The earliest index with each status, for `replay`; -1 where there was none."""
    results: Outcome | None
    """With `keep=True`, arrays over the conditions, replicates, methods and estimands."""
    interrupted: bool
    """Whether an interrupt ended the run early."""
    _record: Record

    def difference(self, first: str, second: str) -> Difference:
        """Every measure of one method less that of another, with its paired Monte Carlo error.

        Args:
            first, second: names in `methods`. Only replicates where both succeeded count.

        >>> def generate(key):
        ...     return None, jaxreg.Normal().sample(key, 25), 0
        >>> methods = {
        ...     "all": lambda key, r: jaxreg.Normal(r.y.mean(), 1 / 5),
        ...     "some": lambda key, r: jaxreg.Normal(r.y[:16].mean(), 1 / 4),
        ... }
        >>> study = jaxreg.simulation.run(jax.random.key(0), generate, 100_000, methods=methods)
        >>> print(study.difference("some", "all").empirical_se.value.round(2))
        [0.05]
        """
        a, b = [self._position(first)], [self._position(second)]
        tallies, layout = self._record.tallies, self._record.layout
        with np.errstate(all="ignore"):  # with no successes in common, the answer is NaN
            pair = moments_of(tallies, layout, a, b), moments_of(tallies, layout, b, a)
            measured = differences(*pair, float(np.finfo(layout.coef.dtype).eps))
        return Difference(
            **_without_absent_axes(measured, bool(np.ndim(self.replicates)), False),
            replicates=self.replicates,
            conditions=self.conditions,
            methods=[],
            names=self.names,
            level=self.level,
            between=(first, second),
        )

    def replay(self, index: int, *, condition: int = 0) -> Replicate:
        """The data of one replicate, made again from its key.

        Args:
            index: of the replicate, from 0.
            condition: a position in `conditions`.

        >>> def generate(key):
        ...     x = np.arange(20.0)
        ...     return x, jaxreg.Normal(1 + 0.1 * x).sample(key), [1, 0.1]
        >>> study = jaxreg.simulation.run(jax.random.key(0), generate, 100_000)
        >>> study.replay(7).y.shape
        (20,)
        """
        if not isinstance(index, int | np.integer) or not 0 <= index < np.max(self.replicates):
            raise ValueError(
                f"index must be from 0 to {np.max(self.replicates) - 1}. Got {index!r}."
            )
        (position,) = as_indices(condition, len(self.conditions), "condition")
        return self._record.replay(int(index), position)

    def why(self, status: Status, method: str | None = None) -> str:
        """The reason that the first replicate with this status failed.

        Args:
            status: a key of `failures`.
            method: by default, the first that has such a failure.

        >>> def generate(key):
        ...     return None, jaxreg.Normal().sample(key, 25), 0
        >>> methods = {"careless": lambda key, r: jaxreg.Normal(r.y.mean(), r.y[0])}
        >>> study = jaxreg.simulation.run(jax.random.key(0), generate, 1000, methods=methods)
        >>> study.why(jaxreg.Status.NON_FINITE).partition(".")[0]
        'Normal needs a finite loc and a positive, finite scale'
        """
        if status not in list(Status):
            raise ValueError(f"status must be a key of .failures, a jaxreg.Status. Got {status!r}.")
        counts = self._record.counts[..., status].sum(0)
        position = int(np.argmax(counts > 0)) if method is None else self._position(method)
        if status == Status.OK or not counts[position]:
            whose = "" if method is None else f" for the method {method!r}"
            raise ValueError(f"No replicate failed as {Status(status).name}{whose}. See .failures.")
        return reason(self._record, Status(status), position)

    def __repr__(self) -> str:
        return repr(self._shown())

    def _repr_html_(self) -> str:
        return self._shown()._repr_html_()

    def _shown(self) -> Table:
        if not self.methods:
            return self.table()
        columns = wide_columns(*self._contents(), np.ravel(self.replicates))  # type: ignore[call-arg]
        return Table(f"{self._title()}, ± one Monte Carlo error", columns, self._notes())

    def _position(self, method: str) -> int:
        if method not in self.methods:
            known = f"The methods are {self.methods}." if self.methods else "Pass methods= to run."
            raise ValueError(f"This study has no method {method!r}. {known}")
        return self.methods.index(method)

    def _notes(self) -> list[str]:
        notes = []
        if self.interrupted:
            notes.append(f"Interrupted after {np.sum(self.replicates):,} replicates.")
        for position, counts in enumerate(self._record.counts.sum(0)):
            whose = f"{self.methods[position]}: " if self.methods else ""
            notes += [
                f"{whose}{counts[status]:,} failed as {status.name}, and the measures are over the "
                f"rest. The first: {reason(self._record, status, position)}"
                for status in self.failures
                if counts[status]
            ]
        return notes


def study_of(record: Record, is_grid: bool, kept: Outcome | None, interrupted: bool) -> Study:
    """`kept` has axes over the conditions, the replicates and the methods."""
    methods, counts = list(record.protocol.methods), record.counts
    own = np.arange(counts.shape[1])
    with np.errstate(all="ignore"):  # a condition with no successes gives NaN
        fields = estimates(moments_of(record.tallies, record.layout, own, own))
    fields = _without_absent_axes(fields, is_grid, bool(methods))
    seen = [status for status in Status if status and counts[..., status].any()]
    at = _present(is_grid), _present(bool(methods))
    return Study(
        **fields,
        replicates=counts[at[0], 0].sum(-1),
        conditions=[condition.values for condition in record.conditions],
        methods=methods,
        names=record.terms,
        level=record.protocol.level,
        failures={status: counts[..., status][at] for status in seen},
        first_failures={status: record.firsts(status)[at] for status in seen},
        results=jax.tree.map(lambda array: array[at[0], :, at[1]], kept),
        interrupted=interrupted,
        _record=record,
    )


def _without_absent_axes(tree: Any, has_conditions: bool, has_methods: bool) -> Any:
    return jax.tree.map(lambda a: a[_present(has_conditions), _present(has_methods)], tree)


def _present(has_axis: bool) -> Any:
    return slice(None) if has_axis else 0
