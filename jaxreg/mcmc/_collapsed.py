"""A linear block inside a NumPyro model, with its coefficients and variance integrated out."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, ArrayLike
from numpyro import handlers

from jaxreg._inference.evidence import evidence_error, misfit
from jaxreg._inputs.arrays import USE_FLOAT64, known
from jaxreg._inputs.data import Data, as_given
from jaxreg._inputs.options import as_flag
from jaxreg._jax.records import is_traced
from jaxreg._least_squares.accuracy import EVIDENCE_ROWS
from jaxreg._least_squares.status import Status
from jaxreg._model.conjugate import for_evidence, is_diagonal
from jaxreg._model.diagnosis import FitError
from jaxreg._model.fit import fit_data
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior, as_prior

MOST_NOISE = 1.0  # in the log density, by a cautious estimate
DRAWS_AT_ONCE = 50
VALUES_AT_ONCE = 2**23


class Block(numpyro.distributions.Unit):
    """A factor that carries its fit and its rows. As leaves, they pass through NumPyro's `scan`."""

    pytree_data_fields = ("posterior", "rows")

    def __init__(self, density: Array, posterior: Posterior, rows: Data):
        self.posterior, self.rows = posterior, rows
        super().__init__(density)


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
    """Add `log p(y)` to a NumPyro model whose parameters act on the prior or on the data.

    Where only the prior varies, the rows are summed once and a step's cost does not depend on their
    number. Where the block fails, the density is `-inf`. It covers all its rows, so it goes outside
    any `plate` or `mask` over them. It returns the block's posterior, given the parameters.

    Args:
        name: of the site.
        X: as for `fit`. A column that a parameter changes needs a prior that is not flat.
        y: as for `fit`. A transformed response needs its own Jacobian.
        prior, intercept, weights, mask: as for `fit`.

    Raises:
        FitError: if float32 is too coarse to sample: beyond 250,000 rows, or at a concrete point.

    >>> import numpyro
    >>> def model(x, y):
    ...     precision = numpyro.sample("precision", numpyro.distributions.LogNormal())
    ...     jaxreg.mcmc.collapsed("y", x, y, prior=jaxreg.Ridge(precision))
    >>> x, y = [1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0]
    >>> density, _ = numpyro.infer.util.log_density(model, (x, y), {}, {"precision": 2.0})
    >>> print(f"{density:.1f}")
    -9.0
    """
    if not isinstance(name, str):
        raise TypeError('The site\'s name comes first: collapsed("y", X, y, prior=...).')
    if y is None:
        raise TypeError(
            f"The block {name!r} needs y, since its coefficients are integrated out given it. "
            "For new rows, pass the result of collapsed_posteriors to jaxreg.predict."
        )
    given = as_given(X, y, weights, mask, may_be_wide=is_diagonal(as_prior(prior)))
    intercept = as_flag(intercept, "intercept")
    if given.dtype == np.float32 and len(given.rows.X) > EVIDENCE_ROWS:
        raise _too_coarse(f"the log density of more than {EVIDENCE_ROWS:,} rows")
    data = given.rounded(shift=intercept)
    prior = prior._matched(given.labels.predictors, intercept)
    post = fit_data(data, prior, intercept)._labelled(given.labels)
    lenient = for_evidence(prior, len(data.X)) if given.dtype == np.float32 else prior
    scored = post if lenient is prior else fit_data(data, lenient, intercept)
    density = scored.log_marginal
    if data.digits:
        # Noise would freeze a sampler without a sign. No density at least counts as a divergence.
        # But where a known σ is far too small, as at a sampler's start, the slope dwarfs the noise.
        is_noisy = scored.ok & (evidence_error(scored) > MOST_NOISE * misfit(scored))
        is_coarse = is_noisy | (scored.status == Status.IMPRECISE)
        if not is_traced(is_coarse) and is_coarse.all():
            raise _too_coarse("the log density of these data")
        density = jnp.where(is_noisy, -jnp.inf, density)
    block = Block(density, post, given.rows)
    with handlers.trace() as sites:
        numpyro.sample(name, block, obs=block.sample(None), infer={"is_auxiliary": True})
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
    model: Callable[..., Any], samples: Mapping[str, Any], *args: Any, **kwargs: Any
) -> dict[str, Posterior]:
    """For each `collapsed` site, a batch that holds the block's posterior at each outer draw.

    `jaxreg.sample` of the batch completes the draws, and `jaxreg.predict` gives a prediction for
    each. A site inside NumPyro's `scan` has the steps as a second axis.

    Args:
        model: the NumPyro model that was sampled.
        samples: `mcmc.get_samples()`. It must also hold the value of any `numpyro.param`, as in
            `draws | svi_result.params`. With such values alone, each site gives one posterior.
        args, kwargs: go to the model.

    >>> import numpyro
    >>> def model(x, y):
    ...     precision = numpyro.sample("precision", numpyro.distributions.LogNormal())
    ...     jaxreg.mcmc.collapsed("y", x, y, prior=jaxreg.Ridge(precision))
    >>> x, y = [1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0]
    >>> posts = jaxreg.mcmc.collapsed_posteriors(model, {"precision": np.array([2.0, 5.0])}, x, y)
    >>> print(np.array(posts["y"].coef).round(2))
    [[0.65 1.25]
     [1.4  1.  ]]
    """
    return at_each_draw(lambda block, _: block.posterior, model, samples, args, kwargs)


def at_each_draw[T](
    function: Callable[[Block, Any], T],
    model: Callable[..., Any],
    samples: Mapping[str, Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    beside: Any = None,
) -> dict[str, T]:
    """`function` of each site's block, and of that draw's entry in what is `beside` the samples."""
    samples = jax.tree.map(jnp.asarray, dict(samples))

    def value_of(draw: Callable[[str], Any], site: dict[str, Any]) -> Any:
        name, is_latent = site["name"], site["type"] == "sample" and not site["is_observed"]
        if site["type"] == "param":
            if name not in samples:
                raise ValueError(
                    f"samples lacks the parameter {name!r}. Pass draws | svi_result.params."
                )
            start = site["args"][0]
            if callable(start) or _shapes(samples[name]) == _shapes(start):
                return samples[name]
            return draw(name)
        if not is_latent:
            return None
        leading, shape = 1 + ("_scan_current_index" in site["infer"]), np.shape(samples.get(name))
        if len(shape) < leading or shape[leading:] != site["fn"].shape():
            raise ValueError(
                f"samples[{name!r}] must hold the draws of that site, along one leading axis. Pass "
                "mcmc.get_samples(), not grouped by chain, or a guide's sample_posterior()."
            )
        return draw(name)

    def blocks(draw: Callable[[str], Any]) -> dict[str, Block]:
        substituted = handlers.substitute(model, substitute_fn=functools.partial(value_of, draw))
        trace = handlers.trace(substituted).get_trace(*args, **kwargs)
        found = {name: _innermost(site.get("fn")) for name, site in trace.items()}
        if not (found := {name: law for name, law in found.items() if isinstance(law, Block)}):
            raise ValueError("The model has no jaxreg.mcmc.collapsed site.")
        return found

    def of_draw(both: tuple[dict[str, Any], Any]) -> dict[str, T]:
        return {name: function(block, both[1]) for name, block in blocks(both[0].get).items()}

    def first_draw(name: str) -> Any:
        return jax.tree.map(lambda leaf: leaf[0], drawn.setdefault(name, samples[name]))

    # Only a run of the model tells its draws from its own parameters, and from a guide's.
    drawn: dict[str, Any] = {}
    rows = jax.eval_shape(lambda: [block.rows for block in blocks(first_draw).values()])
    if not drawn:
        return of_draw(({}, beside))
    # Each draw may have rows of its own.
    at_once = VALUES_AT_ONCE // (1 + sum(leaf.size for leaf in jax.tree.leaves(rows)))
    return jax.lax.map(of_draw, (drawn, beside), batch_size=min(max(at_once, 1), DRAWS_AT_ONCE))


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(tree)]


def _innermost(law: Any) -> Any:
    """Plates and masks wrap a site's distribution."""
    return _innermost(law.base_dist) if hasattr(law, "base_dist") else law
