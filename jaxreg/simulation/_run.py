"""Running a study, or a grid of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from tqdm import tqdm

from jaxreg._inputs.names import coefficient_names
from jaxreg._inputs.options import as_count, as_flag
from jaxreg._least_squares.status import Status
from jaxreg._model.diagnosis import FitError
from jaxreg._model.fit import REFERENCE
from jaxreg._model.posterior import as_scalar_level
from jaxreg._model.priors import Prior, as_prior
from jaxreg.simulation._blocks import Program, signature
from jaxreg.simulation._replicate import Outcome, Protocol
from jaxreg.simulation._study import Study, estimates, failures
from jaxreg.simulation._tally import Tally

if TYPE_CHECKING:
    from jaxtyping import PRNGKeyArray

MAX_REPLICATES = 2 * 10**9
RESERVED = ("measure", "term", "value", "mcse", "replicates", "failed")


def run(key: PRNGKeyArray, generate: Callable[..., Any], replicates: int, **options: Any) -> Study:
    """Fit `replicates` data sets from `generate(key)`, in constant memory and on every device.

    `generate` returns `(X, y, true_coef)`, or a `Replicate` to add weights or a mask. It is traced
    once, so its randomness must come from the key. The options are those of `grid`. An interrupt
    returns the work done so far.

    >>> def generate(key):
    ...     x = np.arange(20.0)
    ...     return x, 1 + 0.1 * x + jax.random.normal(key, (20,)), [1, 0.1]
    >>> study = jaxreg.simulation.run(jax.random.key(0), generate, 100_000)
    >>> print(study.coverage.value.round(2))
    [0.95 0.95]
    """
    if unknown := set(options) - set(grid.__kwdefaults__ or ()):
        raise TypeError(
            f"run has no option {unknown.pop()!r}. To give generate an argument, use "
            "functools.partial, or simulation.grid."
        )
    return grid(key, generate, replicates, None, **options)


def grid(
    key: PRNGKeyArray,
    generate: Callable[..., Any],
    replicates: int,
    conditions: Mapping[str, Iterable[Any]] | None,
    *,
    level: float = 0.95,
    intercept: bool = True,
    prior: Prior = REFERENCE,
    statistics: Callable[..., Mapping[str, Any]] | None = None,
    keep: bool = False,
    names: Sequence[str] | None = None,
    progress: bool = True,
    block_size: int | None = None,
    devices: Sequence[Any] | None = None,
) -> Study:
    """Run a study for each combination of `conditions`, calling `generate(key, **condition)`.

    Numbers are traced, so their conditions share one compilation. Every condition sees the same
    keys, which sharpens the comparisons between them.

    Args:
        level: of the intervals behind `coverage`, `width` and `power`.
        statistics: `statistics(key, post, replicate)` gives a dict of arrays to average. Its key
            is independent of the replicate's.
        keep: whether to keep each replicate's results, in `.results`.
        progress: whether a run of more than two seconds shows a bar.
        block_size: replicates at a time on each device. It does not change the replicates.
        devices: by default all of `jax.devices()`.

    Raises:
        FitError: if every replicate fails, or if so many are `IMPRECISE` that leaving them out
            could move the coverage by more than its Monte Carlo error.
    """
    if not callable(generate):
        raise TypeError(
            "The order is run(key, generate, replicates), where generate is a function."
        )
    replicates = as_count(replicates, "replicates", MAX_REPLICATES)
    block_size = None if block_size is None else as_count(block_size, "block_size")
    level = float(as_scalar_level(level))
    protocol = Protocol(
        key, generate, statistics, as_prior(prior), as_flag(intercept, "intercept"), level
    )
    cells = [{}] if conditions is None else _combinations(conditions)
    programs = {}
    for cell in cells:
        if signature(cell) not in programs:
            programs[signature(cell)] = Program(
                protocol, cell, replicates, keep, block_size, devices or jax.devices()
            )
    layout, *others = [program.layout for program in programs.values()]
    if any(other != layout for other in others):
        raise ValueError("Every condition must have the same coefficients and statistics.")
    labels = coefficient_names(names, len(layout.coef) - intercept, intercept)

    each = [programs[signature(cell)] for cell in cells]
    tallies, kept, interrupted = _work_through(each, cells, progress)

    def stack(*arrays: Any) -> Any:
        return arrays[0] if conditions is None else np.stack(arrays)

    with np.errstate(all="ignore"):  # a condition with no successes gives NaN
        measured = jax.tree.map(
            stack, *(estimates(_by_outcome(t.moments(), layout)) for t in tallies)
        )
    counts, firsts = jax.tree.map(stack, *((tally.counts, tally.firsts) for tally in tallies))
    length = int(counts.sum(-1).max())
    joined = (_joined(parts, layout, length) for parts in kept)
    study = Study(
        **measured,
        **failures(counts, firsts),
        results=jax.tree.map(stack, *joined) if keep else None,
        conditions=cells,
        names=labels,
        interrupted=interrupted,
        _protocol=protocol,
    )
    if study.failures and not counts[..., Status.OK].any():
        status = max(study.failures, key=lambda status: np.sum(study.failures[status]))
        raise FitError(
            status, f"Every replicate failed, mostly as {status.name}. {study.why(status)}"
        )
    # Rounding picks the replicates whose residuals happen to be small, which is no fair sample.
    imprecise, tried = counts[..., Status.IMPRECISE], counts.sum(-1)
    if np.any(imprecise > np.sqrt(tried * level * (1 - level))):
        raise FitError(
            Status.IMPRECISE,
            f"{imprecise.sum():,} of {tried.sum():,} replicates were IMPRECISE, and leaving them "
            f"out would bias the measures. {study.why(Status.IMPRECISE)}",
        )
    if statistics is None and np.all(study.empirical_se.value == 0):
        raise ValueError(
            "Every replicate gave the same estimates. generate must draw from its key, with "
            "jax.random."
        )
    return study


def _work_through(
    programs: list[Program], cells: list[dict[str, Any]], progress: bool
) -> tuple[list[Tally], list[list[Outcome]], bool]:
    """Each condition's tally and any outcomes that are kept, and whether an interrupt came."""
    numbers = sum(leaf.size for leaf in jax.tree.leaves(programs[0].layout[1:]))
    # One assignment a block, so that an interrupt leaves the tally and the results in step.
    done = [(Tally.empty(numbers), 0) for _ in cells]
    kept: list[list[Outcome]] = [[] for _ in cells]
    interrupted, quiet = False, not progress or jax.process_index() > 0
    total = sum(program.replicates for program in programs)
    with tqdm(total=total, delay=2, unit_scale=True, disable=quiet) as bar:
        try:
            for i, (program, cell) in enumerate(zip(programs, cells, strict=True)):
                for blocks, outcomes, count in program.blocks(cell):
                    kept[i] += [] if outcomes is None else [outcomes]
                    done[i] = functools.reduce(Tally.add, blocks, done[i][0]), len(kept[i])
                    bar.update(count)
        except KeyboardInterrupt:
            interrupted = True
    counted = [parts[:size] for parts, (_, size) in zip(kept, done, strict=True)]
    return [tally for tally, _ in done], counted, interrupted


def _combinations(conditions: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    example = 'as in {"n": [10, 20], "noise": [1.0, 2.0]}'
    if not isinstance(conditions, Mapping) or any(
        isinstance(v, str) or not np.iterable(v) for v in conditions.values()
    ):
        raise TypeError(f"conditions must give a list of values for each name, {example}.")
    if taken := set(conditions) & set(RESERVED):
        raise ValueError(
            f"{taken.pop()!r} is a column of the study's table. Rename that condition."
        )
    columns = [list(values) for values in conditions.values()]
    if not all(columns):
        raise ValueError(f"Each condition needs at least one value, {example}.")
    # [0, 0.5] would otherwise need a program for integers and another for floats.
    columns = [list(map(float, c)) if set(map(type, c)) == {int, float} else c for c in columns]
    return [dict(zip(conditions, values, strict=True)) for values in itertools.product(*columns)]


def _by_outcome(moments: np.ndarray, layout: Outcome) -> Outcome:
    leaves, structure = jax.tree.flatten(layout[1:])
    parts = np.split(moments, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=1)
    shaped = [
        part.reshape(len(moments), *leaf.shape) for part, leaf in zip(parts, leaves, strict=True)
    ]
    return Outcome(layout.status, *jax.tree.unflatten(structure, shaped))


def _joined(parts: list[Outcome], layout: Outcome, length: int) -> Outcome:
    """Replicates that an interrupt left undone get NaN, and a status of -1."""

    def join(like: Any, *arrays: np.ndarray) -> np.ndarray:
        shape = (length - sum(map(len, arrays)), *like.shape)
        return np.concatenate(
            [*arrays, np.full(shape, np.nan if like.dtype.kind == "f" else -1, like.dtype)]
        )

    return jax.tree.map(join, layout, *parts)
