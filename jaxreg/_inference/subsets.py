"""Exact model averaging over every subset of the predictors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import total
from jaxreg._inference import subset_tree
from jaxreg._inference.enumeration import bits, weigh_models
from jaxreg._inference.model_priors import Bernoulli, BetaBinomial
from jaxreg._inputs.data import (
    Data,
    as_count,
    as_data,
    as_flag,
    as_indices,
    as_new_rows,
    coefficient_names,
    column_names,
)
from jaxreg._jax.records import choose, is_traced, record, static, unchecked
from jaxreg._least_squares import rank
from jaxreg._model import rounding
from jaxreg._model.batch import batched, nan_unless
from jaxreg._model.diagnosis import explain
from jaxreg._model.moments import Moments, each_response, reduce_rows
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import GPrior
from jaxreg._model.status import FitError, Status
from jaxreg._model.update import update
from jaxreg._report.table import Table, Tabular, long_form

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float, Int

MAX_FREE_PREDICTORS = 30


@record
class ModelAverage(Tabular):
    """The posterior over models, and averages under it."""

    inclusion: Float[Array, " p"]
    """The probability that each predictor is in the model."""
    coef: Float[Array, " k"]
    """Posterior means, in which a model without a predictor counts its slope as 0."""
    models: Bool[Array, "best p"]
    """The most probable models, best first."""
    probabilities: Float[Array, " best"]
    status: Int[Array, ""]
    _centre: Double
    intercept: bool = static()

    @property
    def ok(self) -> Bool[Array, ""]:
        return self.status == 0

    def predict_mean(self, X_new: ArrayLike) -> Float[Array, " r"]:
        """The predictive mean at each new row, averaged over the models."""
        return _predict_mean(self, as_new_rows(X_new, self.inclusion.shape[-1]))

    def table(self, names: Sequence[str] | None = None) -> Table:
        """With a name for each predictor."""
        labels = coefficient_names(names, self.inclusion.shape[-1], self.intercept)
        batch, best = np.shape(self.status), np.asarray(self.models)
        inclusion = np.concatenate([np.ones((*batch, int(self.intercept))), self.inclusion], -1)
        predictors = np.array(labels[self.intercept :], object)
        notes = [
            f"P = {probability:.3f}: {' + '.join(predictors[model]) or 'no predictors'}"
            for model, probability in zip(best[:3], self.probabilities[:3], strict=True)
            if not batch
        ]
        columns = long_form(batch, "term", labels, inclusion=inclusion, coef=self.coef)
        return Table("Average over all subsets, under the g-prior", columns, notes)


def all_subsets(
    X: ArrayLike,
    y: ArrayLike,
    *,
    g: ArrayLike | None = None,
    model_prior: Bernoulli | BetaBinomial | None = None,
    keep: Sequence[int] = (),
    best: int = 10,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> ModelAverage:
    """Weigh every subset of the columns of `X` by its evidence under `GPrior(g)`.

    Singular subsets get no mass. At most 30 columns may be free to come and go.

    Args:
        g: by default the number of rows that count.
        model_prior: on the free columns; by default every model is equally likely.
        keep: columns of `X` that are in every model. Their slopes have the g-prior too.
        best: how many of the most probable models to list.

    >>> X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 1], [6, 0]]
    >>> print(jaxreg.all_subsets(X, [1.1, 1.9, 3.2, 3.9, 5.1, 5.8]).inclusion.round(2))
    [0.98 0.28]
    """
    data, intercept = as_data(X, y, weights, mask), as_flag(intercept, "intercept")
    kept = as_indices(keep, data.X.shape[1], "keep")
    free = data.X.shape[1] - len(kept)
    if free > MAX_FREE_PREDICTORS:
        models = f"{2**free:,}" if free < 64 else f"2^{free}"
        raise ValueError(
            f"{free} free predictors make {models} models, and the limit is {MAX_FREE_PREDICTORS} "
            "predictors. Drop some, or fix some in every model with keep=."
        )
    model_prior = Bernoulli(0.5) if model_prior is None else model_prior
    if not isinstance(model_prior, Bernoulli | BetaBinomial):
        raise TypeError("model_prior must be jaxreg.Bernoulli(p) or jaxreg.BetaBinomial(a, b).")
    prior = None if g is None else GPrior(g)
    average, witness = _all_subsets(
        data, prior, model_prior, kept, as_count(best, "best"), intercept
    )
    if not is_traced(average) and not average.status.ndim and not average.ok:
        status = Status(int(average.status))
        names: Any = column_names(X)
        if status == witness[0].status and status != Status.NON_FINITE:
            names, post = [names[j] if names else j for j in kept], witness[0]
        else:
            post = dataclasses.replace(witness[1], status=average.status)
        raise FitError(status, explain(post, data, names))
    return average


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _all_subsets(
    data: Data,
    prior: GPrior | None,
    model_prior: Any,
    kept: tuple[int, ...],
    best: int,
    intercept: bool,
) -> tuple[ModelAverage, tuple[Posterior, Posterior]]:
    def of_response(one: Data, priors: Any) -> tuple[ModelAverage, tuple[Posterior, Posterior]]:
        prior, model_prior = priors
        moments, factor = reduce_rows(one, intercept)
        chosen = prior or unchecked(GPrior, g=jnp.maximum(moments.count, 1))
        smallest = update(moments._select(kept), chosen, intercept)
        largest = update(moments, chosen, intercept, factor)
        g = chosen._for_model(0, smallest.s.dtype)[0].g
        is_blurred = largest.status == Status.IMPRECISE
        if rounding.is_single(g):
            sharp = rounding.each_column_is_sharp(
                moments._sums, moments._ties, moments.count, 1 / (1 + g)
            )
            is_blurred |= (largest.status == Status.RANK_DEFICIENT) & ~sharp
        status = jnp.where(smallest.ok & is_blurred, jnp.int8(Status.IMPRECISE), smallest.status)
        average = _average(moments, status, g, model_prior, kept, best, intercept)
        return average, (smallest, largest)

    return each_response(of_response, data, (prior, model_prior))


def _average(
    moments: Moments,
    status: Array,
    g: Array,
    model_prior: Any,
    kept: tuple[int, ...],
    best: int,
    intercept: bool,
) -> ModelAverage:
    p, ok = moments._predictors, status == Status.OK
    order = [*kept, *(j for j in range(p) if j not in kept)]
    sums = moments._sums.select(order)
    scatter, noise = sums.for_model(intercept)[1], lax.stop_gradient(rank.noise(sums)) ** 2
    scatter = choose(ok, scatter, Double.of(jnp.eye(p + 1, dtype=g.dtype)))
    root = subset_tree.Nodes(
        scatter[..., None], jnp.where(ok, noise, 0)[:, None], jnp.ones(1, bool)
    )
    df = moments.count - int(intercept)
    inclusion, slopes, codes, probabilities = weigh_models(
        root, df, g, model_prior, len(kept), best
    )

    place = np.argsort(order).astype(int)
    slopes = (slopes * (sums.unit[-1] / sums.unit[:-1]) * (g / (1 + g)))[place]
    models = jnp.pad(bits(codes, p - len(kept)), ((0, 0), (len(kept), 0)), constant_values=True)
    centre = moments._sums.mean.map(lambda word: word * int(intercept))
    constant = (centre[-1] - (centre[:-1] * slopes).sum(0)).value
    coef = jnp.append(constant, slopes) if intercept else slopes
    inclusion = jnp.pad(inclusion, (len(kept), 0), constant_values=1)[place]
    status = jnp.where(ok & jnp.isnan(probabilities[0]), jnp.int8(Status.NON_FINITE), status)
    inclusion, coef, probabilities = nan_unless(
        status == Status.OK, (inclusion, coef, probabilities)
    )
    return ModelAverage(
        inclusion, coef, models[:, place] & ok, probabilities, status, centre, intercept
    )


@batched
def _predict_mean(average: ModelAverage, X: Array) -> Array:
    centre, slopes = average._centre, jnp.where(average.ok, average.coef, 0)[average.intercept :]
    centred = X.astype(slopes.dtype) - centre.high[None, :-1] - centre.low[None, :-1]
    return nan_unless(average.ok, centre.value[-1] + total(centred * slopes[None]))
