"""Draws as ArviZ's, with the pointwise log-likelihood that its leave-one-out needs."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray
from numpyro.infer import MCMC
from scipy import stats

from jaxreg._inference.draws import sample
from jaxreg._inference.influence import leave_one_out
from jaxreg._inputs.arrays import USE_FLOAT64
from jaxreg._inputs.data import Data, as_given
from jaxreg._inputs.frames import column_names
from jaxreg._inputs.names import coefficient_names
from jaxreg._inputs.options import as_flag
from jaxreg._model.fit import REFERENCE
from jaxreg._model.posterior import Posterior, names_of
from jaxreg._optional import optional
from jaxreg._report.table import listing
from jaxreg.mcmc._collapsed import Block, at_each_draw
from jaxreg.mcmc._draws import as_chains
from jaxreg.mcmc._model import pose


def to_arviz(
    draws: Any,
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> Any:
    """ArviZ's container for draws of one regression, with the pointwise log-likelihood.

    Rows that are out are left out, and the coordinate `row` gives the positions of the rest.

    Args:
        draws: as for `compare`.
        X, y, intercept, weights, mask: those of the fit, with one response.
        names: of the predictors. By default they are a frame's own, or x1, x2 and so on.

    >>> x, y = [1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0]
    >>> draws = jaxreg.sample(jax.random.key(0), jaxreg.fit(x, y), (4, 1000))
    >>> jaxreg.mcmc.to_arviz(draws, x, y)["log_likelihood"]["y"].shape
    (4, 1000, 5)
    """
    data = as_given(X, y, weights, mask).rows
    problem = pose(data, REFERENCE, as_flag(intercept, "intercept"), np)
    labels = coefficient_names(
        column_names(X) if names is None else names, data.X.shape[1], intercept
    )
    chains, rows = as_chains(draws, len(labels)), np.flatnonzero(problem.weights)
    design, observed, weight = (np.asarray(array)[rows] for array in problem[:3])
    sigma = chains["phi"] ** -0.5
    pointwise = stats.norm.logpdf(
        observed, chains["beta"] @ design.T, sigma[..., None] / np.sqrt(weight)
    )
    groups = {
        "posterior": chains | {"sigma": sigma},
        "log_likelihood": {"y": pointwise},
        "observed_data": {"y": observed},
    }
    coords = {"coefficient": labels, "row": rows}
    dims = {"beta": ["coefficient"], "y": ["row"]}
    return optional("arviz", "arviz").from_dict(groups, coords=coords, dims=dims)


def collapsed_to_arviz(key: PRNGKeyArray, sampler: MCMC, *args: Any, **kwargs: Any) -> Any:
    """ArviZ's container for a finished run of a model with `collapsed` blocks.

    Its posterior has the outer draws, and beside them a draw of `{site}_beta` and `{site}_sigma`
    for each, so that `arviz.summary` pools them. Its log-likelihood has each row's density given
    the other rows and the outer draw, which is what `arviz.loo` needs. Rows that are out are left
    out. `arviz.from_numpyro` cannot do this: it takes a whole block for one observation.

    Args:
        key: for the draws of each block's coefficients and `σ`.
        sampler: a NumPyro `MCMC` that has been run.
        args, kwargs: those that went to the model.

    >>> import numpyro
    >>> def model(x, y):
    ...     precision = numpyro.sample("precision", numpyro.distributions.LogNormal())
    ...     jaxreg.mcmc.collapsed("y", x, y, prior=jaxreg.Ridge(precision))
    >>> x, y = [1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0]
    >>> kernel, key = numpyro.infer.NUTS(model), jax.random.key(0)
    >>> sampler = numpyro.infer.MCMC(kernel, num_warmup=20, num_samples=20, progress_bar=False)
    >>> sampler.run(key, x, y)
    >>> jaxreg.mcmc.collapsed_to_arviz(key, sampler, x, y)["posterior"]["y_beta"].shape
    (1, 20, 2)
    """
    if not isinstance(sampler, MCMC) or getattr(sampler.sampler, "model", None) is None:
        raise TypeError("Expected collapsed_to_arviz(key, mcmc, *model_arguments), after mcmc.run.")
    outer, names = jax.device_get(sampler.get_samples(group_by_chain=True)), []
    chains = next(iter(outer.values())).shape[:2]

    def completed(block: Block, key: Array) -> tuple[Any, ...]:
        post = block.posterior
        names.append(names_of(post))
        draws = sample(jax.random.fold_in(key, len(names)), post)
        return np.int32(len(names) - 1), draws, *_pointwise(post, block.rows)

    keys = jax.random.split(key, chains[0] * chains[1])
    found = at_each_draw(
        completed, sampler.sampler.model, sampler.get_samples(), args, kwargs, keys
    )
    found = jax.tree.map(
        lambda leaf: np.reshape(leaf, chains + leaf.shape[1:]), jax.device_get(found)
    )
    scores: dict[str, Any] = {}
    coords: dict[str, Any] = {}
    dims: dict[str, list[str]] = {}
    for site, (which, draws, pointwise, counts) in found.items():
        outer |= {f"{site}_beta": draws.beta, f"{site}_sigma": draws.sigma}
        members = [f"{site}_member_{axis}" for axis in range(draws.sigma.ndim - 2)]
        dims |= {f"{site}_beta": [*members, f"{site}_term"], f"{site}_sigma": members}
        rows = np.flatnonzero(counts.any((0, 1)))
        scores[site], dims[site] = pointwise.reshape(*chains, -1)[..., rows], [f"{site}_row"]
        coords |= {f"{site}_term": names[which[0, 0]], f"{site}_row": rows}
        if (lacking := np.isnan(scores[site]).any((0, 1))).any():
            raise ValueError(
                f"In the block {site!r}, {listing(rows[lacking].tolist(), 'row')} cannot be "
                "predicted from the others. If a flat coefficient rests on one row, give it a "
                f"precision. If float32 is the cause: {USE_FLOAT64}"
            )
    statistics = jax.device_get(sampler.get_extra_fields(group_by_chain=True))
    groups = {"posterior": outer, "log_likelihood": scores}
    if "diverging" in statistics:
        groups["sample_stats"] = {"diverging": statistics["diverging"]}
    return optional("arviz", "arviz").from_dict(groups, coords=coords, dims=dims)


def _pointwise(post: Posterior, rows: Data) -> tuple[Array, Array]:
    """Each row's log density given the others, and whether the row counts."""
    if rows.X.ndim > 2:  # stacked by NumPyro's scan
        return jax.vmap(_pointwise)(post, rows)
    X, y, weights, mask = rows[:4]
    scores = leave_one_out(post, X, y, weights=weights, mask=mask).log_prob(y.T)
    given = rows.row_weights()
    return scores, jnp.broadcast_to(True if given is None else given.T != 0, scores.shape)
