"""Why replicates failed, and when that makes a whole study unfit to report."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._inputs.arrays import USE_FLOAT64
from jaxreg._least_squares.status import Status
from jaxreg._model.diagnosis import FitError, explain
from jaxreg._model.posterior import Posterior
from jaxreg.simulation._conditions import Condition
from jaxreg.simulation._replicate import Outcome, Protocol, Replicate
from jaxreg.simulation._tally import Tally
from jaxreg.simulation._tracing import is_jitted

_IN_GENERAL = {
    Status.NON_FINITE: (
        "The method gave NaN, an infinite estimate, a negative se or an interval whose ends are "
        "reversed. A fit inside the method's own jit, vmap or scan cannot say why it failed, and "
        "may have been IMPRECISE. To find out, return it, a contrast of it, or its status."
    ),
    Status.IMPRECISE: f"The floating type is too coarse for the fit. {USE_FLOAT64}",
}


class Record(NamedTuple):
    """What was run, and what each condition gave."""

    protocol: Protocol
    conditions: list[Condition]
    tallies: list[Tally]
    layout: Outcome
    terms: list[str]

    @property
    def counts(self) -> np.ndarray:
        """By condition, method and status."""
        return np.stack([tally.counts for tally in self.tallies])

    def firsts(self, status: Status) -> np.ndarray:
        """By condition and method, the earliest replicate with this status, or else -1."""
        methods = range(len(self.layout.status))
        return np.array(
            [[t.failed.get((m, status), [-1])[0] for m in methods] for t in self.tallies]
        )

    def replay(self, index: int, condition: int) -> Replicate:
        own = self.conditions[condition]
        with self.protocol.settings.applied():
            numbers = jax.tree.map(jnp.asarray, own.numbers)
            return self.protocol.replicate(index, own.values | numbers)


def reason(record: Record, status: Status, method: int) -> str:
    """Why the first replicate with this status failed."""
    firsts = record.firsts(status)[:, method]
    condition = int(np.argmax(firsts >= 0))
    error = _error_on_replay(record, int(firsts[condition]), condition, method)
    if error is not None and status in (error.status, Status.NON_FINITE):
        return str(error)
    return _IN_GENERAL.get(status, f"The fit ended as {status.name}.")


def raise_if_unfit(record: Record) -> None:
    counts, names = record.counts, list(record.protocol.methods)
    if counts.any() and not counts[..., Status.OK].any():
        status = Status(int(counts[:, 0].sum(0).argmax()))
        raise FitError(
            status, f"Every replicate failed, mostly as {status.name}. {reason(record, status, 0)}"
        )
    # Rounding picks the replicates whose residuals happen to be small, which is no fair sample.
    level = record.protocol.level
    for condition, method in np.ndindex(counts.shape[:2]):
        own = counts[condition, method]
        allowed, imprecise = np.sqrt(own.sum() * level * (1 - level)), own[Status.IMPRECISE]
        whose = f" for the method {names[method]!r}" if names else ""
        opening = f"of {own.sum():,} replicates were IMPRECISE{whose}, and leaving them out would"
        if imprecise > allowed:
            why = reason(record, Status.IMPRECISE, method)
            raise FitError(Status.IMPRECISE, f"{imprecise:,} {opening} bias the measures. {why}")
        if names and imprecise + own[Status.NON_FINITE] > allowed:
            share, why = _share_imprecise(record, condition, method)
            if (imprecise := round(imprecise + share * own[Status.NON_FINITE])) > allowed:
                message = f"About {imprecise:,} {opening} bias the measures. {why}"
                raise FitError(Status.IMPRECISE, message)


def _share_imprecise(record: Record, condition: int, method: int) -> tuple[float, str]:
    """A result built by hand from a fit's numbers has lost its status, so replay some failures."""
    indices = record.tallies[condition].failed[method, Status.NON_FINITE]
    errors = [_error_on_replay(record, index, condition, method) for index in indices]
    found = [str(error) for error in errors if error and error.status == Status.IMPRECISE]
    return len(found) / len(indices), found[0] if found else ""


def _error_on_replay(record: Record, index: int, condition: int, method: int) -> FitError | None:
    """Outside `jit`, a fit that fails raises and says why, as does a bad argument in `generate`."""
    protocol = record.protocol
    try:
        with protocol.settings.applied():
            made = record.replay(index, condition)
            if not protocol.methods:
                return _error_of_own_fit(record, made)
            result = _without_jit(protocol, list(protocol.methods)[method], index, made)
    except FitError as error:
        return error
    except ValueError as error:
        is_rounding = USE_FLOAT64 in str(error)
        return FitError(Status.IMPRECISE if is_rounding else Status.NON_FINITE, str(error))
    if isinstance(result, Posterior) and not result.ok:
        return FitError(Status(int(result.status)), explain(result))
    return None


def _error_of_own_fit(record: Record, made: Replicate) -> FitError | None:
    protocol = dataclasses.replace(record.protocol, one_pass=False)
    given = protocol.given(made)
    post, data = protocol.fit(given)[0], given.rounded(protocol.intercept)
    if post.ok:
        return None
    predictors = record.terms[protocol.intercept :]
    return FitError(Status(int(post.status)), explain(post, data, predictors))


def _without_jit(protocol: Protocol, name: str, index: int, made: Replicate) -> Any:
    """A method's result, from the plain function if it was given under `jax.jit`."""
    method: Any = protocol.methods[name]
    if is_jitted(method):
        protocol = dataclasses.replace(protocol, methods={name: method.__wrapped__})
        made = jax.tree.map(jnp.asarray, made)
    return protocol.apply(name, index, made)
