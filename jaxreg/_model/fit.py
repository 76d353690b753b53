"""The two ways to a posterior: from rows, and from moments."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxreg._inputs.data import Data, Given, as_given
from jaxreg._inputs.frames import Names
from jaxreg._inputs.names import by_label
from jaxreg._inputs.options import as_flag
from jaxreg._jax.records import is_traced, replace
from jaxreg._jax.transfers import Packed
from jaxreg._least_squares.problem import Method, Rows
from jaxreg._least_squares.tuning import PADDED_COLUMNS, WIDE_PREDICTORS
from jaxreg._model.batch import compiled, each_member, stored_once
from jaxreg._model.conjugate import Penalising, is_diagonal
from jaxreg._model.diagnosis import raise_if_failed
from jaxreg._model.moments import Moments, as_moments, in_full, reduce_rows, reduced
from jaxreg._model.padding import Padded, Padding
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior, Reference, as_prior
from jaxreg._model.reduction import Independent, each_response, on_rows, one_by_one
from jaxreg._model.update import update, update_wide

REFERENCE = Reference()


def fit(
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    columns: ArrayLike | str | None = None,
    prior: Prior = REFERENCE,
) -> Posterior:
    """The exact posterior of the linear model `y = Xβ + ε`, with `ε_i ~ N(0, σ² / weights_i)`.

    Args:
        X: `(n, p)`, or `(n,)` for a straight line. It never holds the intercept's column. A
            frame's column names travel with the result.
        y: `(n,)`, or `(n, m)` for a batch of `m` regressions on the one design.
        intercept: whether to add one, as the first coefficient.
        weights: relative precisions, `(n,)`, or `(n, m)` for each response's own. A row of weight
            0 is left out, even if it holds NaN.
        mask: booleans, shaped as `weights`. A row marked False is left out in the same way.
        columns: `(p,)` booleans, which may be traced, for the columns of `X` to fit. Or
            `"independent"`, to go from left to right and leave out each column that depends on
            those kept, or that rounding has blurred. One that is out has a `coef` and `se` of 0.
        prior: `Reference()`, `Ridge(precision)`, `Conjugate(...)` or `GPrior(g)`.

    Raises:
        FitError: if one concrete fit fails. In a batch, or under a transformation, the member
            gets a `status` and NaN results instead.

    >>> jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    Posterior(coef=[-0.5, 1.7], se=[0.7746, 0.28284], s=0.63246, df=2, status=OK)
    """
    given = as_given(X, y, weights, mask, may_be_wide=is_diagonal(as_prior(prior)))
    return fit_or_raise(given, prior, as_flag(intercept, "intercept"), columns)


def posterior(
    moments: Moments,
    prior: Prior = REFERENCE,
    *,
    intercept: bool = True,
    columns: ArrayLike | str | None = None,
) -> Posterior:
    """The posterior of the rows behind `moments`: what `fit` gives on them all at once.

    Args:
        moments: from `jaxreg.moments`, `merge` or `discount`, or a fit's `.moments`.
        prior, intercept, columns: as for `fit`.

    >>> pieces = jaxreg.moments([1, 2], [1.0, 3.5]), jaxreg.moments([3, 4], [4.0, 6.5])
    >>> jaxreg.posterior(jaxreg.merge(*pieces))
    Posterior(coef=[-0.5, 1.7], se=[0.7746, 0.28284], s=0.63246, df=2, status=OK)
    """
    moments, prior = in_full(as_moments(moments, "posterior(moments(X, y))")), as_prior(prior)
    prior = prior._matched(moments._names, intercept)
    columns = as_columns(columns, moments._p, moments._names, prior)
    run = functools.partial(_update_batch, moments, prior, as_flag(intercept, "intercept"), columns)
    post = (
        run(None)[0]
        if moments._batch or is_traced((moments, prior, columns))
        else one_by_one(run, (Method.ONE_PASS, Method.DOUBLE_WORDS))
    )
    post = post._labelled(moments._labels)
    raise_if_failed(post)
    return post


def fit_or_raise(given: Given, prior: Prior, intercept: bool, columns: Any = None) -> Posterior:
    """`fit`, of checked arguments."""
    data, prior = given.rounded(shift=intercept), prior._matched(given.labels.predictors, intercept)
    columns = as_columns(columns, data.X.shape[1], given.labels.predictors, prior)
    check_not_empty(data.X.shape[1], intercept)
    is_usual = (
        isinstance(prior, Reference) and data.y.ndim == 1 and not isinstance(columns, Independent)
    )
    padding = Padding.of(data, with_columns=is_usual)
    if is_traced((prior, columns)):
        post = fit_data(data, prior, intercept, columns)
    elif is_usual and padding and padding.columns in PADDED_COLUMNS:
        post = _fit_with_columns_padded(data, padding, intercept, columns)
    else:
        is_wide = _is_wide(data, prior)
        post = on_rows(
            lambda data, only: _fit(data, prior, intercept, columns, only, is_wide), data, padding
        )
    post = post._labelled(given.labels)
    raise_if_failed(post, given)
    return post


def _fit_with_columns_padded(
    data: Data, padding: Padding, intercept: bool, columns: Any
) -> Posterior:
    wanted = padding.grown(np.ones(padding.p, bool) if columns is None else columns, "p")

    def run(data: Data, only: Method | None) -> tuple[Packed, Array]:
        return _packed_fit(data, intercept, wanted, only)

    packed = on_rows(run, data, padding)
    if is_traced(packed):  # constants, inside a transformation
        return fit_data(data, REFERENCE, intercept, columns)
    on_host = Packed(np.asarray(packed.numbers), packed.layout)
    padded = Padded(on_host, padding, intercept, jax.config.jax_default_device)
    at = packed.layout.indices if columns is not None else _with_all_columns(packed.layout.indices)
    fixed = {"_rows": None, "_dtype": at.moments._dtype, "_names": None, "_responses": None}
    moments = Moments._standing_for(padded, at.moments, **fixed)
    return Posterior._standing_for(
        padded, at, moments=moments, prior=REFERENCE, intercept=intercept
    )


@functools.cache  # programs know it by its identity
def _with_all_columns(indices: Posterior) -> Posterior:
    return replace(indices, _columns=None)


@functools.partial(jax.jit, static_argnums=(1, 3))
def _packed_fit(
    data: Data, intercept: bool, columns: Array, only: Method | None
) -> tuple[Packed, Array]:
    post, is_settled = _fit(data, REFERENCE, intercept, columns, only, False)
    return Packed.of(post), is_settled


def fit_data(data: Data, prior: Prior, intercept: bool, columns: Any = None) -> Posterior:
    """`fit`, which never raises on values."""
    is_wide = _is_wide(data, prior)
    only_the_prior_varies = is_traced(prior) and not is_traced(data) and columns is None
    if only_the_prior_varies and not is_wide and jax.sharding.get_abstract_mesh().empty:
        with jax.core.eval_context():  # now, and not at each step of a sampler or an optimiser
            summed = reduced(data)
        return _update_batch(summed, prior, intercept, None, None)[0]
    return _fit(data, prior, intercept, columns, None, is_wide)[0]


def fit_by(
    only: Method | None, data: Data, prior: Prior, intercept: bool
) -> tuple[Posterior, Array]:
    """By that method alone, if one is given, and whether that was enough."""
    return _fit(data, prior, intercept, None, only, _is_wide(data, prior))


def _is_wide(data: Data, prior: Prior) -> bool:
    n, p = data.X.shape
    return p > max(n, WIDE_PREDICTORS) and is_diagonal(prior)


@functools.partial(jax.jit, static_argnums=(2, 4, 5))
def _fit(
    data: Data, prior: Any, intercept: bool, columns: Any, only: Method | None, is_wide: bool
) -> tuple[Posterior, Array]:
    check_not_empty(data.X.shape[1], intercept)

    def fit_one(rows: Rows, prior: Any, columns: Any) -> tuple[Posterior, Array]:
        if is_wide:
            return update_wide(rows, prior, intercept, columns), jnp.array(True)
        moments, solution = reduce_rows(rows, intercept, columns, only)
        return update(moments, prior, intercept, columns, solution, only)

    return each_response(fit_one, data, prior, columns)


@functools.partial(compiled, static=(2, 4))
def _update_batch(
    moments: Moments, prior: Prior, intercept: bool, columns: Any, only: Method | None
) -> tuple[Posterior, Array]:
    check_not_empty(moments._p, intercept)
    results = each_member(
        lambda one: update(one, prior, intercept, columns, None, only), moments._batch, moments
    )
    return stored_once(results, moments)


def as_columns(columns: Any, p: int, names: Names | None, prior: Prior) -> Any:
    if columns is None:
        return None
    if isinstance(columns, str) and columns == "independent":
        if isinstance(prior, Penalising):
            raise ValueError(
                f"A {type(prior).__name__} prior can fit dependent columns. Leave out "
                'columns="independent".'
            )
        return Independent()
    columns = by_label(columns, names, "columns")
    flags = (
        None
        if isinstance(columns, str)
        else jnp.asarray(columns)
        if is_traced(columns)
        else np.asarray(columns)
    )
    if flags is None or (flags.dtype != bool and p) or flags.shape != (p,):
        raise ValueError(
            f'columns must be "independent", or have True or False for each of the {p} columns of '
            f"X, as in columns=jnp.arange({p}) < 2. Got {columns!r}."
        )
    return flags.astype(bool)


def check_not_empty(p: int, intercept: bool) -> None:
    if not p and not intercept:
        raise ValueError("The model has no coefficients. Pass some predictors, or intercept=True.")
