"""One replicate: how it is made, checked and measured."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxreg._inputs.arrays import as_floats
from jaxreg._inputs.data import Given, as_given
from jaxreg._inputs.names import coefficient_names
from jaxreg._jax.records import is_traced, record, static
from jaxreg._least_squares.problem import Method
from jaxreg._model.fit import fit_by
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior
from jaxreg.simulation._methods import Methods, Reading, estimand_names, read

EXPECTED = (
    "generate must return (X, y, true_coef), or Replicate(X, y, true_coef, weights=, mask=), "
    "with shapes (n, p), (n,) and (k,)."
)
# Replicates' indices stay below 2·10⁹, so these streams of keys are apart from theirs.
_STATISTICS_STREAM, _METHODS_STREAM = 2**31, 2**32 - 1


class Replicate(NamedTuple):
    """One data set and its truth: what `generate` may return, and what each method is given.

    Args:
        X, y: as for `jaxreg.fit`, with one response. With `methods`, any arrays that they read.
        true_coef: the coefficients, with any intercept first. With `methods`, the estimands.
        weights, mask: as for `jaxreg.fit`. A method must pass them on itself.

    >>> def generate(key):
    ...     x = np.arange(20.0)
    ...     y = jaxreg.Normal(1 + 0.1 * x).sample(key)
    ...     return jaxreg.simulation.Replicate(x, y, [1, 0.1], mask=x < 10)
    >>> print(generate(jax.random.key(0)).mask.sum())
    10
    """

    X: Any
    y: Any
    true_coef: Any
    weights: Any = None
    mask: Any = None


class Outcome(NamedTuple):
    """What one replicate gave. A failed one has NaN for its numbers."""

    status: Array
    coef: Array
    se: Array
    error: Array
    width: Array
    covered: Array
    rejected: Array
    statistics: dict[str, Array]


@record
class Trial:
    """A replicate's outcome, with a first axis over the methods, and what running it needs."""

    outcome: Outcome
    is_settled: Array  # false where a fit in one pass is not to be trusted
    drawn: list[Array]  # the data that are not constants
    terms: tuple[str, ...] = static()


class Settings(NamedTuple):
    """Those of JAX that decide what a key draws. Each thread has its own, and they may change."""

    x64: bool
    bit_order: bool

    @staticmethod
    def current() -> Settings:
        values = jax.config.values
        return Settings(values["jax_enable_x64"], values["jax_threefry_partitionable"])

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with jax.enable_x64(self.x64), jax.threefry_partitionable(self.bit_order):
            yield


@dataclasses.dataclass(frozen=True)
class Protocol:
    """Everything about a study but its conditions and its size."""

    key: Array
    generate: Callable[..., Any]
    methods: Methods
    statistics: Callable[..., Mapping[str, Any]] | None
    prior: Prior
    intercept: bool
    level: float
    names: Sequence[str] | None
    one_pass: bool = False
    """Whether the study's own fit goes without the solver's fallbacks until a replicate needs them.

    They are half of the time to compile.
    """
    settings: Settings = dataclasses.field(default_factory=Settings.current)

    def keyed(self, key_data: Array) -> Protocol:
        """With a key that is an argument of the program, so that another key can reuse it."""
        key = jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(self.key))
        return dataclasses.replace(self, key=key)

    def replicate(self, index: Array | int, condition: Mapping[str, Any]) -> Replicate:
        """It depends on the key and the index alone, however the work is divided."""
        made = self.generate(jax.random.fold_in(self.key, index), **condition)
        if not isinstance(made, Replicate) and not (isinstance(made, tuple) and len(made) == 3):
            size = f" of length {len(made)}" if isinstance(made, tuple) else ""
            raise TypeError(f"{EXPECTED} Got {type(made).__name__}{size}.")
        return Replicate(*made)

    def given(self, made: Replicate) -> Given:
        """The checked data, for the study's own fit."""
        try:
            given = as_given(made.X, made.y, made.weights, made.mask)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{EXPECTED} {error}") from None
        k, truth = given.rows.X.shape[1] + self.intercept, _truth(made)
        if given.rows.y.ndim != 1 or truth.shape != (k,):
            order = ", with the intercept first" if self.intercept else ""
            raise ValueError(
                f"{EXPECTED} Here k = {k}{order}. "
                f"Got y {given.rows.y.shape} and true_coef {truth.shape}."
            )
        return given

    def fit(self, given: Given) -> tuple[Posterior, Array]:
        """The study's own fit, and whether it is settled."""
        only = Method.ONE_PASS if self.one_pass else None
        data = given.rounded(shift=self.intercept)
        post, is_settled = fit_by(only, data, self.prior, self.intercept)
        return post, is_settled | (only is None)

    def apply(self, name: str, index: Array | int, made: Replicate) -> Any:
        """Every method gets the same key, so that adding one does not change the others."""
        stream = jax.random.fold_in(self.key, jnp.uint32(_METHODS_STREAM))
        with _noting(f"This came from the method {name!r}, called as method(key, replicate)."):
            return self.methods[name](jax.random.fold_in(stream, index), made)

    def trial(self, index: Array, condition: Mapping[str, Any]) -> Trial:
        made = jax.tree.map(_computed_once, self.replicate(index, condition))
        truth, is_settled = _truth(made), jnp.array(True)
        if self.methods:
            results = {name: self.apply(name, index, made) for name in self.methods}
        else:
            given = self.given(made)
            post, is_settled = self.fit(given)
            results = {"": post}
        readings = [read(name, result, self.level, len(truth)) for name, result in results.items()]
        if self.methods:
            terms = estimand_names(self.names, list(results.values()), len(truth))
        else:
            names = given.labels.predictors if self.names is None else self.names
            terms = coefficient_names(names, len(truth) - self.intercept, self.intercept)
        own = [self._statistics(name, index, result, made) for name, result in results.items()]
        _check_alike(dict(zip(results, own, strict=True)))
        dtype = max((reading.coef.dtype for reading in readings), key=lambda d: d.itemsize)
        each = [_outcome(*pair, truth.astype(dtype)) for pair in zip(readings, own, strict=True)]
        outcome = jax.tree.map(lambda *parts: jnp.stack(parts), *each)
        return Trial(
            outcome, is_settled, list(filter(is_traced, jax.tree.leaves(made))), tuple(terms)
        )

    def _statistics(
        self, name: str, index: Array, result: Any, made: Replicate
    ) -> dict[str, Array]:
        if self.statistics is None:
            return {}
        key = jax.random.fold_in(self.key, index + jnp.uint32(_STATISTICS_STREAM))
        source = f"the method {name!r}" if self.methods else "the fit"
        with _noting(f"This came from statistics, called on the result of {source}."):
            own = self.statistics(key, result, made)
        if not isinstance(own, Mapping):
            raise TypeError(
                'statistics(key, post, replicate) must return a dict, as in {"s": post.s}.'
            )
        return {str(label): jnp.asarray(value) for label, value in own.items()}


def _computed_once(leaf: Any) -> Any:
    """XLA would otherwise draw each number again for each use."""
    return jax.lax.optimization_barrier(leaf) if is_traced(leaf) else leaf


def _truth(made: Replicate) -> Any:
    try:
        (truth,) = as_floats(true_coef=made.true_coef)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{EXPECTED} {error}") from None
    if truth is None or truth.ndim > 1 or not truth.size:
        raise ValueError(f"{EXPECTED} Got true_coef {truth if truth is None else truth.shape}.")
    return truth.reshape(-1)


def _outcome(reading: Reading, statistics: dict[str, Array], truth: Any) -> Outcome:
    coef, se, lower, upper = (array.astype(truth.dtype) for array in reading[1:])
    covered, rejected = (lower <= truth) & (truth <= upper), (lower > 0) | (upper < 0)
    covered = jnp.where(jnp.isnan(truth), jnp.nan, covered.astype(truth.dtype))
    numbers = coef, se, coef - truth, upper - lower, covered, rejected, statistics
    ok = reading.status == 0
    return Outcome(
        reading.status,
        *jax.tree.map(lambda a: jnp.where(ok, a.astype(truth.dtype), jnp.nan), numbers),
    )


def _check_alike(statistics: dict[str, dict[str, Array]]) -> None:
    shapes = {name: jax.tree.map(jnp.shape, own) for name, own in statistics.items()}
    first, *others = shapes
    for other in others:
        if shapes[other] != shapes[first]:
            raise ValueError(
                f"statistics must give the same names and shapes for every method. Got "
                f"{shapes[first]} for {first!r} and {shapes[other]} for {other!r}. Give NaN where "
                "one does not apply."
            )


@contextlib.contextmanager
def _noting(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(source)
        raise
