"""The result of a simulation study."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._least_squares.status import Status
from jaxreg._model.diagnosis import explain
from jaxreg._model.fit import fit_data
from jaxreg._report.table import Table, Tabular
from jaxreg.simulation._replicate import Outcome, Protocol, Replicate
from jaxreg.simulation._tally import NONE

MEASURES = ("bias", "empirical_se", "model_se", "mse", "coverage", "width", "power")


class Estimate(NamedTuple):
    """A Monte Carlo estimate, its standard error, and how many replicates are behind it."""

    value: np.ndarray
    mcse: np.ndarray
    replicates: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study(Tabular):
    """Measures for each coefficient, over the replicates whose fit was `ok`.

    In a study from `grid`, every array has a leading axis over `conditions`.
    """

    bias: Estimate
    empirical_se: Estimate
    """The standard deviation of `coef - true_coef`."""
    model_se: Estimate
    """The root mean square of `se`."""
    mse: Estimate
    coverage: Estimate
    width: Estimate
    power: Estimate
    """How often the interval leaves out zero."""
    statistics: dict[str, Estimate]
    """The mean of each of the caller's own statistics, over the replicates where it is not NaN."""
    replicates: np.ndarray
    """How many were run, failed ones included."""
    failures: dict[Status, np.ndarray]
    first_failures: dict[Status, np.ndarray]
    """The earliest index with each status, for `replay`; -1 in a condition that had none."""
    results: Outcome | None
    """With `keep=True`, arrays with an entry for each replicate."""
    conditions: list[dict[str, Any]]
    names: list[str]
    interrupted: bool
    _protocol: Protocol

    @property
    def level(self) -> float:
        return self._protocol.level

    @property
    def labels(self) -> list[dict[str, Any]]:
        """`conditions` as the table shows them."""
        return [{name: _label(value) for name, value in cell.items()} for cell in self.conditions]

    def replay(self, index: int, *, condition: int = 0) -> Replicate:
        """The data of one replicate. `condition` is a position in `conditions`."""
        if not isinstance(index, int | np.integer) or not 0 <= index < np.max(self.replicates):
            raise ValueError(
                f"index must be from 0 to {np.max(self.replicates) - 1}. Got {index!r}."
            )
        values = self.conditions[condition]
        values = values | jax.tree.map(jnp.asarray, numeric(values))
        return self._protocol.replicate(int(index), values)

    def table(self) -> Table:
        """One row for each condition, measure and coefficient."""
        estimates = {name: getattr(self, name) for name in MEASURES}
        rows = []
        for i, condition in enumerate(self.labels):
            failed = sum(int(self._at(count, i)) for count in self.failures.values())
            for measure, estimate in [*estimates.items(), *self.statistics.items()]:
                value, mcse, behind = (self._at(array, i) for array in estimate)
                places = [",".join(map(str, at)) for at in np.ndindex(value.shape)]
                terms = self.names if estimates.get(measure) is estimate else places
                rows += [
                    (*condition.values(), measure, *row, failed)
                    for row in zip(terms, value.ravel(), mcse.ravel(), behind.ravel(), strict=True)
                ]
        headings = [*self.conditions[0], "measure", "term", "value", "mcse", "replicates", "failed"]
        columns = dict(zip(headings, map(np.array, zip(*rows, strict=True)), strict=True))
        each = f" in each of {len(self.conditions)} conditions" * np.ndim(self.replicates)
        title = f"{np.max(self.replicates):,} replicates{each}, {100 * self.level:g}% intervals"
        return Table(title, columns, self._notes(), {"mcse": 2})

    def why(self, status: Status) -> str:
        """The reason that the first replicate with this status failed."""
        firsts = np.atleast_1d(self.first_failures[status])
        condition = int(np.argmax(firsts >= 0))
        protocol = self._protocol
        data = protocol.data(self.replay(int(firsts[condition]), condition=condition))[0]
        return explain(
            fit_data(data, protocol.prior, protocol.intercept),
            data,
            self.names[protocol.intercept :],
        )

    def _at(self, array: np.ndarray, condition: int) -> np.ndarray:
        return np.asarray(array[condition] if np.ndim(self.replicates) else array)

    def _notes(self) -> list[str]:
        notes = [f"Interrupted after {np.sum(self.replicates):,} replicates."] * self.interrupted
        for status, counts in self.failures.items():
            notes.append(
                f"{np.sum(counts):,} failed as {status.name}, and the measures are over the rest. "
                f"The first: {self.why(status)}"
            )
        return notes


def numeric(condition: dict[str, Any]) -> dict[str, Any]:
    """The values that can be traced, so that conditions which differ in them share a program."""
    kinds = int | float | np.number | np.ndarray | jax.Array
    return {
        name: v for name, v in condition.items() if isinstance(v, kinds) and not isinstance(v, bool)
    }


def estimates(moments: Any) -> dict[str, Any]:
    """From an `Outcome` of counts, means, standard deviations, skewnesses and kurtoses."""

    def mean(of: Any) -> Estimate:
        n, value, sd, _, _ = of
        return Estimate(value, sd / np.sqrt(n - 1), n.astype(int))

    def mean_square(of: Any) -> Estimate:
        n, value, sd, skew, kurtosis = of
        spread = sd * np.sqrt(
            np.maximum(sd**2 * (kurtosis - 1) + 4 * value * (sd * skew + value), 0)
        )
        return Estimate(value**2 + sd**2, spread / np.sqrt(n - 1), n.astype(int))

    n, _, sd, _, kurtosis = moments.error
    empirical, variance = sd * np.sqrt(n / (n - 1)), mean_square(moments.se)
    return {
        "bias": mean(moments.error),
        # With the kurtosis, since the usual formula holds only for normal estimates.
        "empirical_se": Estimate(
            empirical,
            empirical * np.sqrt((kurtosis - (n - 3) / (n - 1)) / (4 * n)),
            variance.replicates,
        ),
        "model_se": Estimate(
            np.sqrt(variance.value),
            variance.mcse / (2 * np.sqrt(variance.value)),
            variance.replicates,
        ),
        "mse": mean_square(moments.error),
        "coverage": mean(moments.covered),
        "width": mean(moments.width),
        "power": mean(moments.rejected),
        "statistics": {name: mean(of) for name, of in moments.statistics.items()},
    }


def failures(counts: np.ndarray, firsts: np.ndarray) -> dict[str, Any]:
    seen = [status for status in Status if status and counts[..., status].any()]
    return {
        "replicates": counts.sum(-1),
        "failures": {status: counts[..., status][()] for status in seen},
        "first_failures": {
            status: np.where(firsts == NONE, -1, firsts)[..., status][()] for status in seen
        },
    }


def _label(value: Any) -> Any:
    if isinstance(value, np.ndarray | jax.Array | np.number):
        return value.item() if not value.ndim else str(value)
    return value if isinstance(value, int | float | str) else getattr(value, "__name__", str(value))
