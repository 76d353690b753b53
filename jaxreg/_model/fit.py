"""The two ways to a posterior: from rows, and from moments."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxreg._inputs.data import Data, as_data, as_flag, column_names
from jaxreg._jax.devices import is_spread
from jaxreg._jax.records import is_traced
from jaxreg._least_squares.methods import LARGE_WORK, solve_if_easy
from jaxreg._model.batch import each_member
from jaxreg._model.diagnosis import raise_if_failed
from jaxreg._model.moments import Moments, as_moments, each_response, reduce_rows
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior, Reference, as_prior
from jaxreg._model.status import Status
from jaxreg._model.update import update

if TYPE_CHECKING:
    from jaxtyping import ArrayLike

REFERENCE = Reference()


def fit(
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    prior: Prior = REFERENCE,
) -> Posterior:
    """The exact posterior of the linear model `y = Xβ + ε`, with `ε_i ~ N(0, σ² / weights_i)`.

    Args:
        X: `(n, p)`, or `(n,)` for a straight line. It never holds the intercept's column.
        y: `(n,)`, or `(n, m)` for a batch of `m` regressions on the one design.
        intercept: whether to add one, as the first coefficient.
        weights: relative precisions, `(n,)`. A row of weight 0 is left out, even if it holds NaN.
        mask: `(n,)` booleans. A row marked False is left out in the same way.
        prior: `Reference()`, `Conjugate(...)` or `GPrior(g)`.

    Raises:
        FitError: if one concrete fit fails. In a batch, or under a transformation, the member
            gets a `status` and NaN results instead.

    >>> jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    Posterior(coef=[-0.5, 1.7], se=[0.7746, 0.28284], s=0.63246, df=2, status=OK)
    """
    data = as_data(X, y, weights, mask)
    return fit_or_raise(data, as_prior(prior), as_flag(intercept, "intercept"), column_names(X))


def posterior(moments: Moments, prior: Prior = REFERENCE, *, intercept: bool = True) -> Posterior:
    """The posterior of the rows behind `moments`: what `fit` gives on them all at once.

    >>> pieces = jaxreg.moments([1, 2], [1.0, 3.5]), jaxreg.moments([3, 4], [4.0, 6.5])
    >>> jaxreg.posterior(jaxreg.merge(*pieces))
    Posterior(coef=[-0.5, 1.7], se=[0.7746, 0.28284], s=0.63246, df=2, status=OK)
    """
    moments = as_moments(moments, "posterior(moments(X, y))")
    post = update_batch(moments, as_prior(prior), as_flag(intercept, "intercept"))
    raise_if_failed(post)
    return post


def fit_or_raise(
    data: Data, prior: Prior, intercept: bool, names: Sequence[str] | None
) -> Posterior:
    """`fit`, of checked arguments.

    The methods for hard data take most of the time to compile, so a plain call tries without them.
    """
    n, p = data.X.shape
    is_modest = data.y.ndim == 1 and 0 < p + intercept < n and n * (p + 1) ** 2 < LARGE_WORK
    if is_modest and not is_traced((data, prior)) and not is_spread(data):
        with jax.debug_nans(False), jax.debug_infs(False):  # failing here says nothing of the data
            post = _fit_if_easy(data, prior, intercept)
        if not is_traced(post.status) and np.asarray(post.status) == Status.OK.value:
            return post
    post = fit_data(data, prior, intercept)
    raise_if_failed(post, data, names)
    return post


@functools.partial(jax.jit, static_argnums=2)
def _fit_if_easy(data: Data, prior: Prior, intercept: bool) -> Posterior:
    moments, factor = reduce_rows(data, intercept, solve_if_easy)
    return update(moments, prior, intercept, factor)


@functools.partial(jax.jit, static_argnums=2)
def fit_data(data: Data, prior: Prior, intercept: bool) -> Posterior:
    """`fit`, which never raises on values."""
    _check_not_empty(data.X.shape[1], intercept)

    def fit_one(one: Data, prior: Prior) -> Posterior:
        moments, factor = reduce_rows(one, intercept)
        return update(moments, prior, intercept, factor)

    return each_response(fit_one, data, prior)


@functools.partial(jax.jit, static_argnums=2)
def update_batch(moments: Moments, prior: Prior, intercept: bool) -> Posterior:
    """`posterior`, which never raises on values."""
    _check_not_empty(moments._predictors, intercept)
    return each_member(lambda one: update(one, prior, intercept), moments._fault.shape, moments)


def _check_not_empty(p: int, intercept: bool) -> None:
    if not p and not intercept:
        raise ValueError("The model has no coefficients. Pass some predictors, or intercept=True.")
