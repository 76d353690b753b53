"""One replicate: how it is made, checked and measured."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreg._inputs.arrays import as_floats
from jaxreg._inputs.data import Data, as_given
from jaxreg._model.fit import fit_data
from jaxreg._model.priors import Prior

if TYPE_CHECKING:
    from jaxtyping import Array

EXPECTED = (
    "generate must return (X, y, true_coef), or Replicate(X, y, true_coef, weights=, mask=), "
    "with shapes (n, p), (n,) and (k,)."
)


class Replicate(NamedTuple):
    """One data set, and the coefficients that made it, with any intercept first."""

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


@dataclasses.dataclass(frozen=True)
class Protocol:
    """Everything about a study but its conditions and its size."""

    key: Array
    generate: Callable[..., Any]
    statistics: Callable[..., Mapping[str, Any]] | None
    prior: Prior
    intercept: bool
    level: float

    def replicate(self, index: Array | int, condition: Mapping[str, Any]) -> Replicate:
        """It depends on the key and the index alone, however the work is divided."""
        made = self.generate(jax.random.fold_in(self.key, index), **condition)
        if not isinstance(made, Replicate) and not (isinstance(made, tuple) and len(made) == 3):
            size = f" of length {len(made)}" if isinstance(made, tuple) else ""
            raise TypeError(f"{EXPECTED} Got {type(made).__name__}{size}.")
        return Replicate(*made)

    def data(self, made: Replicate) -> tuple[Data, Array]:
        try:
            given = as_given(made.X, made.y, made.weights, made.mask)
            data, (truth,) = (
                given.rounded(shift=self.intercept),
                as_floats(true_coef=made.true_coef),
            )
        except (TypeError, ValueError) as error:
            raise type(error)(f"{EXPECTED} {error}") from None
        k = data.X.shape[1] + self.intercept
        if data.y.ndim != 1 or jnp.shape(truth) != (k,):
            raise ValueError(
                f"{EXPECTED} Here k = {k}{', with the intercept first' * self.intercept}. "
                f"Got y {data.y.shape} and true_coef {jnp.shape(truth)}."
            )
        return data, truth.astype(data.X.dtype)

    def outcome(self, index: Array, condition: Mapping[str, Any]) -> Outcome:
        made = self.replicate(index, condition)
        data, truth = self.data(made)
        data = jax.lax.optimization_barrier(data)  # or XLA draws each number again for each use
        post = fit_data(data, self.prior, self.intercept)
        lower, upper = post.interval(self.level)
        # Replicates' indices stay below 2³¹, so this stream of keys is apart from theirs.
        own_key = jax.random.fold_in(self.key, index + jnp.uint32(2**31))
        own = {} if self.statistics is None else self.statistics(own_key, post, made)
        if not isinstance(own, Mapping):
            raise TypeError(
                'statistics(key, post, replicate) must return a dict, as in {"s": post.s}.'
            )
        covered, rejected = (lower <= truth) & (truth <= upper), (lower > 0) | (upper < 0)
        own = {str(name): jnp.asarray(value) for name, value in own.items()}
        numbers = post.coef, post.se, post.coef - truth, upper - lower, covered, rejected, own
        return Outcome(
            post.status,
            *jax.tree.map(lambda a: jnp.where(post.ok, a.astype(truth.dtype), jnp.nan), numbers),
        )
