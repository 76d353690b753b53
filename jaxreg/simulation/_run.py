"""Running a study, or a grid of them."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm import tqdm

from jaxreg._inputs.options import as_count, as_flag
from jaxreg._model.fit import REFERENCE
from jaxreg._model.marginals import as_scalar_level
from jaxreg._model.priors import Prior, Reference, as_prior
from jaxreg.simulation._blocks import Program
from jaxreg.simulation._conditions import Condition, combinations
from jaxreg.simulation._failures import Record, raise_if_unfit
from jaxreg.simulation._methods import Methods, as_methods
from jaxreg.simulation._replicate import Outcome, Protocol
from jaxreg.simulation._study import Study, study_of
from jaxreg.simulation._tables import HEADINGS
from jaxreg.simulation._tally import Tally

MAX_REPLICATES = 2 * 10**9


def run(key: PRNGKeyArray, generate: Callable[..., Any], replicates: int, **options: Any) -> Study:
    """Fit `replicates` data sets from `generate(key)`, in constant memory and on every device.

    Args:
        key: replicate `i` is `generate(jax.random.fold_in(key, i))`.
        generate: returns `(X, y, true_coef)`, or a `Replicate` to add weights or a mask. It is
            traced, so its randomness must come from its key.
        replicates: how many. An interrupt returns the work done so far.
        options: those of `grid`, such as `methods`.

    >>> def generate(key):
    ...     x = np.arange(20.0)
    ...     return x, jaxreg.Normal(1 + 0.1 * x).sample(key), [1, 0.1]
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
    static: Sequence[str] = (),
    methods: Methods | None = None,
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

    Every condition sees the same keys, which sharpens the comparisons between them.

    Args:
        key, generate: as for `run`.
        replicates: how many in each condition.
        conditions: a list of values for each name. Numbers are traced, and share a compilation.
        static: conditions to pass as Python values, so that they can set a shape. Each value
            compiles a program.
        methods: analyses to compare, by name, in place of the one fit. `method(key, replicate)`
            returns a posterior, a `StudentT` of the estimands, or anything else with `coef`, `se`
            and `interval(level)`. `true_coef` then holds the estimands.
        level: of the intervals behind `coverage`, `width` and `power`.
        intercept, prior: of the fit, where there are no `methods`.
        statistics: `statistics(key, post, replicate)` gives a dict of arrays to average. With
            `methods`, it gets each one's result as `post`. Its key and the methods' key are
            independent of each other and of the replicate's.
        keep: whether to keep each replicate's results, in `.results`.
        names: of the predictors, or of the estimands.
        progress: whether a run of more than two seconds shows a bar.
        block_size: the most replicates at a time on a device or a core. By default it comes from
            the memory that the study needs. It does not change the replicates.
        devices: by default all of `jax.devices()`.

    Raises:
        FitError: if every replicate fails, or if so many are `IMPRECISE` that leaving them out
            could move the coverage by more than its Monte Carlo error.

    >>> def generate(key, n):
    ...     return None, jaxreg.Normal().sample(key, n), 0
    >>> methods = {"mean": lambda key, r: jaxreg.Normal(r.y.mean(), len(r.y) ** -0.5)}
    >>> study = jaxreg.simulation.grid(
    ...     jax.random.key(0), generate, 100_000, {"n": [4, 100]}, static=["n"], methods=methods
    ... )
    >>> print(study.empirical_se.value[:, 0, 0].round(2))
    [0.5 0.1]
    """
    if not callable(generate):
        raise TypeError(
            "The order is run(key, generate, replicates), where generate is a function."
        )
    replicates = as_count(replicates, "replicates", MAX_REPLICATES)
    block_size = None if block_size is None else as_count(block_size, "block_size")
    methods, prior, intercept = (
        as_methods(methods),
        as_prior(prior),
        as_flag(intercept, "intercept"),
    )
    if methods and not (intercept and isinstance(prior, Reference)):
        raise ValueError(
            "Each of the methods makes its own fit, so the study's prior= and intercept= would do "
            "nothing. Pass them to jaxreg.fit inside the method."
        )
    level = float(as_scalar_level(level))
    one_pass = isinstance(prior, Reference)
    protocol = Protocol(
        key, generate, methods, statistics, prior, intercept, level, names, one_pass
    )
    reserved = (*HEADINGS, "method") if methods else HEADINGS
    cells = combinations({} if conditions is None else conditions, static, reserved)
    options = replicates, keep, block_size, devices or jax.devices()
    programs = _programs(protocol, cells, options)
    layout, terms = programs[0].layout.outcome, list(programs[0].layout.terms)

    tallies, kept, interrupted = _work_through(programs, cells, progress)
    record = Record(protocol, cells, tallies, layout, terms)
    raise_if_unfit(record)
    results = _joined(kept, layout, max(tally.replicates for tally in tallies)) if keep else None
    study = study_of(record, conditions is not None, results, interrupted)
    rounding = np.finfo(layout.coef.dtype).eps * np.abs(study.bias.value)
    if statistics is None and np.all(study.empirical_se.value <= rounding):
        raise ValueError(
            "Every replicate gave the same estimates. generate must draw from its key, with "
            "jaxreg's distributions or jax.random."
        )
    return study


def _programs(
    protocol: Protocol, cells: list[Condition], options: tuple[Any, ...]
) -> list[Program]:
    """One for each condition. All are traced and checked before any is compiled."""
    distinct = {cell.signature: cell for cell in cells}
    shared = {kind: Program(protocol, cell, *options) for kind, cell in distinct.items()}
    first, *others = shared.values()
    for other in others:
        if other.layout.outcome != first.layout.outcome:
            raise ValueError(
                "Every condition must have the same estimands and statistics, in the same floating "
                f"type. Got {_shapes(first)}, but {_shapes(other)}. To vary the number of "
                "predictors, pass methods= that return the estimands they have in common."
            )
    return [shared[cell.signature] for cell in cells]


def _shapes(program: Program) -> str:
    layout = program.layout.outcome
    shapes = {name: a.shape[1:] for name, a in ({"coef": layout.coef} | layout.statistics).items()}
    return f"{shapes} in {layout.coef.dtype} for {program.condition.values}"


def _work_through(
    programs: list[Program], cells: list[Condition], progress: bool
) -> tuple[list[Tally], list[list[Outcome]], bool]:
    """Each condition's tally and any outcomes that are kept, and whether an interrupt came."""
    # One assignment a part, so that an interrupt leaves the tally and the results in step.
    done = [(Tally.empty(program.layout.outcome), 0) for program in programs]
    kept: list[list[Outcome]] = [[] for _ in cells]
    interrupted, quiet = False, not progress or jax.process_index() > 0
    total = sum(program.replicates for program in programs)
    programs[0].compiled  # noqa: B018  (before the bar's clock starts)
    with tqdm(total=total, delay=2, unit_scale=True, disable=quiet) as bar:
        try:
            for i, (program, cell) in enumerate(zip(programs, cells, strict=True)):
                with contextlib.closing(program.parts(cell)) as parts:
                    for part in parts:
                        kept[i] += [] if part.kept is None else [part.kept]
                        done[i] = done[i][0].add(part.sums, part.status), len(kept[i])
                        bar.update(len(part.status))
        except KeyboardInterrupt:
            interrupted = True
    counted = [parts[:size] for parts, (_, size) in zip(kept, done, strict=True)]
    return [tally for tally, _ in done], counted, interrupted


def _joined(kept: list[list[Outcome]], layout: Outcome, length: int) -> Outcome:
    """Replicates that an interrupt left undone get NaN, and a status of -1."""

    def join(like: Any, *arrays: np.ndarray) -> np.ndarray:
        shape = (length - sum(map(len, arrays)), *like.shape)
        return np.concatenate(
            [*arrays, np.full(shape, np.nan if like.dtype.kind == "f" else -1, like.dtype)]
        )

    each = [jax.tree.map(join, layout, *parts) for parts in kept]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *each)
