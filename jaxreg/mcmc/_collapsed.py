"""A linear block inside a NumPyro model, with its coefficients and variance integrated out."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import handlers

from jaxreg._inference.evidence import evidence_error
from jaxreg._inputs.arrays import USE_FLOAT64, known
from jaxreg._inputs.data import as_given
from jaxreg._inputs.options import as_flag
from jaxreg._jax.records import is_traced
from jaxreg._least_squares.accuracy import EVIDENCE_ROWS
from jaxreg._least_squares.status import Status
from jaxreg._model.diagnosis import FitError
from jaxreg._model.fit import fit_data
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior, as_prior

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike


MOST_NOISE = 1.0  # in the log density, by a cautious estimate


def collapsed(
    name: str,
    X: ArrayLike,
    y: ArrayLike,
    *,
    prior: Prior,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Posterior:
    """Add `log p(y)` to a NumPyro model, where `X`, `y` or `weights` depend on its parameters.

    Use `Reference()` only if the parameters act on the response or on the error covariance. If one
    changes a column of `X`, use `GPrior` or `Conjugate`. A transformed response needs its own
    Jacobian. Where the block fails, the density is `-inf`. It covers all its rows, so it goes
    outside any `plate` or `mask` over them.

    Raises:
        FitError: if float32 is too coarse to sample: beyond 250,000 rows, or at a concrete point.
    """
    if not isinstance(name, str):
        raise TypeError('The site\'s name comes first: collapsed("y", X, y, prior=...).')
    given, intercept = as_given(X, y, weights, mask), as_flag(intercept, "intercept")
    if given.dtype == np.float32 and len(given.rows.X) > EVIDENCE_ROWS:
        raise _too_coarse(f"the log density of more than {EVIDENCE_ROWS:,} rows")
    data = given.rounded(shift=intercept)
    prior = as_prior(prior)._matched(given.labels.predictors, intercept)
    post = fit_data(data, prior, intercept)._labelled(given.labels)
    density = post.log_marginal
    if data.digits:
        # Noise would freeze a sampler without a sign. No density at least counts as a divergence.
        is_noisy = post.ok & (evidence_error(post) > MOST_NOISE)
        is_coarse = is_noisy | (post.status == Status.IMPRECISE)
        if not is_traced(is_coarse) and is_coarse.all():
            raise _too_coarse("the log density of these data")
        density = jnp.where(is_noisy, -jnp.inf, density)
    with handlers.trace() as sites, handlers.infer_config(config_fn=lambda site: {"jaxreg": post}):
        numpyro.factor(name, density)
    _check_counted_once(name, sites[name], density.shape)
    return post


def _too_coarse(what: str) -> FitError:
    return FitError(Status.IMPRECISE, f"float32 is too coarse to sample {what}. {USE_FLOAT64}")


def _check_counted_once(name: str, site: dict[str, Any], shape: tuple[int, ...]) -> None:
    """A plate or a mask repeats a factor to fit its own shape."""
    found = site["fn"].batch_shape
    is_subsampled = not shape and site["cond_indep_stack"] and site["scale"] is not None
    if math.prod(found) != math.prod(shape) or (
        is_subsampled and np.any(known(site["scale"]) != 1)
    ):
        raise ValueError(
            f"The block {name!r} is inside a plate or a mask of shape {found}, which would count "
            "its evidence more than once. It covers all its rows, so move it outside, and leave "
            "rows out with its own mask=. For a block in each group, pass y as (n, groups)."
        )


def collapsed_posteriors(
    model: Callable[..., Any], samples: Mapping[str, Array], *args: Any, **kwargs: Any
) -> dict[str, Posterior]:
    """For each `collapsed` site, a batch that holds the block's posterior at each outer draw.

    `samples` is `mcmc.get_samples()`, and the other arguments go to the model. `jaxreg.sample` of
    the batch completes the draws, and `jaxreg.predict` gives a prediction for each.
    """

    def blocks(draw: Mapping[str, Array]) -> dict[str, Posterior]:
        def value_of(site: dict[str, Any]) -> Array | None:
            name = site["name"]
            if site["type"] == "sample" and not site["is_observed"]:
                if name not in draw or draw[name].shape != site["fn"].shape():
                    raise ValueError(
                        f"samples[{name!r}] must hold the draws of that site, along one leading "
                        "axis. Pass mcmc.get_samples(), not grouped by chain."
                    )
                return draw[name]
            return draw.get(name) if site["type"] == "param" else None

        trace = handlers.trace(handlers.substitute(model, substitute_fn=value_of)).get_trace(
            *args, **kwargs
        )
        found = {name: site.get("infer", {}).get("jaxreg") for name, site in trace.items()}
        if all(post is None for post in found.values()):
            raise ValueError("The model has no jaxreg.mcmc.collapsed site.")
        return {name: post for name, post in found.items() if post is not None}

    return jax.lax.map(blocks, jax.tree.map(jnp.asarray, dict(samples)), batch_size=50)
