"""A linear block inside a NumPyro model, with its coefficients and variance integrated out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro import handlers

from jaxreg._inputs.data import as_data, as_flag
from jaxreg._model.fit import fit_data
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior, as_prior

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike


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
    Jacobian. Where the block fails, the density is `-inf` and nothing is raised.
    """
    if not isinstance(name, str):
        raise TypeError('The site\'s name comes first: collapsed("y", X, y, prior=...).')
    post = fit_data(as_data(X, y, weights, mask), as_prior(prior), as_flag(intercept, "intercept"))
    with handlers.infer_config(config_fn=lambda site: {"jaxreg": post}):
        numpyro.factor(name, post.log_marginal)
    return post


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
