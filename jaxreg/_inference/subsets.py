"""Exact model averaging over every subset of the predictors."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import total
from jaxreg._inference import subset_tree
from jaxreg._inference.enumeration import BRANCHED, bits, weigh_models
from jaxreg._inference.model_priors import Bernoulli, BetaBinomial
from jaxreg._inputs.data import Data, as_given, as_new_rows
from jaxreg._inputs.digits import Digits
from jaxreg._inputs.names import coefficient_names
from jaxreg._inputs.options import as_count, as_flag, as_indices
from jaxreg._jax.chunks import map_chunks
from jaxreg._jax.records import choose, is_traced, record, replace, static, unchecked, zero_unless
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.problem import Rows
from jaxreg._least_squares.status import Status
from jaxreg._least_squares.sums import Sums, bordered
from jaxreg._model.batch import Named, batched, nan_unless
from jaxreg._model.diagnosis import FitError, explain
from jaxreg._model.moments import reduce_rows
from jaxreg._model.priors import GPrior
from jaxreg._model.reduction import each_response
from jaxreg._model.update import update
from jaxreg._report.table import Table, Tabular, long_form

MAX_FREE_PREDICTORS = 30


@record
class ModelAverage(Tabular, Named):
    """The posterior over models, and averages under it: what `all_subsets` returns.

    >>> X, y = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 1], [6, 0]], [1.1, 1.9, 3.2, 3.9, 5.1, 5.8]
    >>> average = jaxreg.all_subsets(X, y)
    >>> print(average.models[0], f"{average.probabilities[0]:.2f}")
    [ True False] 0.71
    """

    inclusion: Float[Array, " p"]
    """The probability that each predictor is in the model."""
    coef: Float[Array, " k"]
    """Posterior means, in which a model without a predictor counts its slope as 0."""
    models: Bool[Array, "best p"]
    """The most probable models, best first."""
    probabilities: Float[Array, " best"]
    """The posterior probability of each of `models`."""
    status: Int[Array, ""]
    """A `Status` code."""
    _centre: Double  # of the predictors, and last of the response
    _s: Float[Array, ""]  # of the largest model, or of the smallest if that one is singular
    intercept: bool = static()
    _names: tuple[str, ...] | None = static()
    _responses: tuple[str, ...] | None = static()

    @property
    def names(self) -> tuple[str, ...] | None:
        """Of the coefficients, if `X` had column names."""
        return self._names and tuple(
            coefficient_names(self._names, len(self._names), self.intercept)
        )

    @property
    def _batch(self) -> tuple[int, ...]:
        return np.shape(self.status)

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether `status` is `OK`. If not, the results are NaN."""
        return self.status == 0

    def predict_mean(self, X_new: ArrayLike) -> Float[Array, " r"]:
        """The predictive mean at each new row, averaged over the models.

        Args:
            X_new: `(r, p)`, with all the columns of `X`. A frame is matched by name.

        >>> X, y = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 1], [6, 0]], [1.1, 1.9, 3.2, 3.9, 5.1, 5.8]
        >>> print(np.array(jaxreg.all_subsets(X, y).predict_mean([[7, 0]])).round(1))
        [6.3]
        """
        p, centre = self.inclusion.shape[-1], None if self._batch else self._centre[:-1]
        return _predict_mean(self, *as_new_rows(X_new, p, self._names, self.coef.dtype, centre))

    def table(self, names: Sequence[str] | None = None) -> Table:
        """Each term's probability of inclusion and mean, with the three best models below.

        Args:
            names: of the predictors. By default they are a frame's own, or x1, x2 and so on.

        >>> X, y = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 1], [6, 0]], [1.1, 1.9, 3.2, 3.9, 5.1, 5.8]
        >>> jaxreg.all_subsets(X, y).table(["dose", "site"])["term"].tolist()
        ['Intercept', 'dose', 'site']
        """
        labels = coefficient_names(
            self._names if names is None else names, self.inclusion.shape[-1], self.intercept
        )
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
        X, y, intercept, weights, mask: as for `fit`. Any intercept is in every model.
        g: as for `GPrior`; by default the number of rows that count.
        model_prior: on the free columns; by default every model is equally likely.
        keep: columns of `X` that are in every model. Their slopes have the g-prior too.
        best: how many of the most probable models to list.

    Raises:
        FitError: if, for one concrete response, the smallest model fails or float32 is too coarse.

    >>> X = [[1, 0], [2, 1], [3, 0], [4, 1], [5, 1], [6, 0]]
    >>> print(np.array(jaxreg.all_subsets(X, [1.1, 1.9, 3.2, 3.9, 5.1, 5.8]).inclusion).round(2))
    [0.98 0.28]
    """
    given, intercept = as_given(X, y, weights, mask), as_flag(intercept, "intercept")
    data = given.rounded(shift=intercept)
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
        names: Any = given.labels.predictors
        if status == witness[0].status and status != Status.NON_FINITE:
            names, post = [names[j] if names else j for j in kept], witness[0]
        else:
            post = replace(witness[1], status=average.status)
        raise FitError(status, explain(post, given.rows, names))
    return average._labelled(given.labels)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _all_subsets(
    data: Data,
    prior: GPrior | None,
    model_prior: Any,
    kept: tuple[int, ...],
    best: int,
    intercept: bool,
) -> tuple[ModelAverage, Any]:
    """For one response, also the smallest and the largest model, to explain a failure."""

    def of_response(rows: Rows, prior: Any, model_prior: Any) -> tuple[ModelAverage, Any]:
        moments, solution = reduce_rows(rows, intercept)
        chosen = prior or unchecked(GPrior, g=jnp.maximum(moments.count, 1))
        smallest = update(moments._select(kept), chosen, intercept)[0]
        largest = update(moments, chosen, intercept, solution=solution)[0]
        g = chosen._checked(smallest.s.dtype)[0]
        is_blurred = largest.status == Status.IMPRECISE
        if data.digits:
            sharp = accuracy.each_column_is_sharp(
                solution.sums, moments.count, intercept, 1 / (1 + g)
            )
            is_blurred |= (largest.status == Status.RANK_DEFICIENT) & ~sharp
        status = jnp.where(smallest.ok & is_blurred, jnp.int8(Status.IMPRECISE), smallest.status)
        average = _average(
            solution.sums,
            moments.count,
            jnp.where(largest.ok, largest.s, smallest.s),
            status,
            g,
            model_prior,
            kept,
            best,
            intercept,
        )
        return average, (smallest, largest)

    if data.y.ndim == 1:
        return each_response(of_response, data, prior, model_prior)

    def of_column(j: Array) -> ModelAverage:
        y, weights, mask = jax.tree.map(lambda a: a[:, j] if a.ndim == 2 else a, data[1:4])
        digits = data.digits and (
            data.digits[0],
            jax.tree.map(lambda a: a[j][None], data.digits[1]),
        )
        return each_response(
            of_response, Data(data.X, y, weights, mask, digits), prior, model_prior
        )[0]

    # Each response holds a tree of models and its own sums, so only a few are worked on at a time.
    m, p = data.y.shape[1], data.X.shape[1]
    at_once = 2**22 // max(16 * 2 ** min(p - len(kept), BRANCHED), 4 * p**2)
    return map_chunks(lambda chunk: jax.vmap(of_column)(chunk.of(jnp.arange(m))), m, at_once), None


def _average(
    given: Sums,
    count: Array,
    s: Array,
    status: Array,
    g: Array,
    model_prior: Any,
    kept: tuple[int, ...],
    best: int,
    intercept: bool,
) -> ModelAverage:
    p, ok = len(given.x.unit), status == Status.OK
    order = [*kept, *(j for j in range(p) if j not in kept)]
    sums = given.select(order)
    scatter = jax.tree.map(bordered, *sums.for_model(intercept))
    noise = lax.stop_gradient(
        jnp.concatenate([accuracy.noise(c, sums, intercept) for c in (sums.x, sums.y)])
    )
    scatter = choose(ok, scatter, Double.of(jnp.eye(p + 1, dtype=g.dtype)))
    root = subset_tree.Nodes(
        scatter[..., None], jnp.where(ok, noise, 0)[:, None], jnp.ones(1, bool)
    )
    df = count - int(intercept)
    inclusion, slopes, codes, probabilities = weigh_models(
        root, df, g, model_prior, len(kept), best
    )

    place = np.argsort(order).astype(int)
    slopes = (slopes * (sums.y.unit / sums.x.unit) * (g / (1 + g)))[place]
    models = jnp.pad(bits(codes, p - len(kept)), ((0, 0), (len(kept), 0)), constant_values=True)
    centre = zero_unless(intercept, jax.tree.map(jnp.append, given.x.mean, given.y.mean))
    constant = (centre[-1] - (centre[:-1] * slopes).sum(0)).value
    coef = jnp.append(constant, slopes) if intercept else slopes
    inclusion = jnp.pad(inclusion, (len(kept), 0), constant_values=1)[place]
    status = jnp.where(ok & jnp.isnan(probabilities[0]), jnp.int8(Status.NON_FINITE), status)
    inclusion, coef, probabilities = nan_unless(
        status == Status.OK, (inclusion, coef, probabilities)
    )
    return ModelAverage(
        inclusion,
        coef,
        models[:, place] & ok,
        probabilities,
        status,
        centre,
        s,
        intercept,
        None,
        None,
    )


@batched
def _predict_mean(average: ModelAverage, X: Array, digits: Digits | None) -> Array:
    slopes = jnp.where(average.ok, average.coef, 0)[average.intercept :]
    centre = average._centre[:-1] - digits.origin if digits else average._centre[:-1]
    offsets = X.astype(slopes.dtype) - centre.high[None] - centre.low[None]
    means = average._centre[-1].value + total(offsets * slopes[None])
    if digits is None:
        return nan_unless(average.ok, means)
    # The rows may have been rounded already, and so is the answer.
    blur = total(
        jnp.where(accuracy.inexact(X), (digits.eps / 4 * centre.high * slopes)[None] ** 2, 0)
    )
    blur += (jnp.finfo(means.dtype).eps / 4 * means) ** 2
    return nan_unless(average.ok & (blur <= (accuracy.STANDARD_ERRORS * average._s) ** 2), means)
