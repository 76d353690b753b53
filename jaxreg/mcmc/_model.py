"""The regression as a NumPyro model, from the likelihood and the prior alone."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from jaxreg._arithmetic.reductions import matmul
from jaxreg._arithmetic.triangular import times
from jaxreg._inputs.data import Data, as_given
from jaxreg._inputs.options import as_flag
from jaxreg._model.fit import REFERENCE
from jaxreg._model.priors import Conjugate, GPrior, Prior, as_prior

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


class Problem(NamedTuple):
    """The data, with any intercept's column, and a prior with `rows @ β ~ N(targets, I / ϕ)`."""

    design: Float[Array, "n k"]
    y: Float[Array, " n"] | None
    weights: Float[Array, " n"]
    rows: Float[Array, "r k"]
    targets: Float[Array, " r"]
    gamma: tuple[Array, Array] | None  # the df and s of the prior on ϕ, if it is proper


def model(
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    prior: Prior = REFERENCE,
) -> None:
    """A NumPyro model with the sites `beta`, `phi` and `y`. The arguments are those of `fit`.

    It is written in the data's own coordinates, where NUTS fails on badly scaled designs.
    `cross_check` samples it in better ones.
    """
    given = as_given(X, np.zeros(len(X), bool) if y is None else y, weights, mask)  # type: ignore[arg-type]
    data = given.rounded(shift=False)
    prior = as_prior(prior)._matched(given.labels.predictors, intercept)
    problem = pose(data, prior, as_flag(intercept, "intercept"), jnp)
    sites(problem._replace(y=None) if y is None else problem)


def sites(problem: Problem) -> None:
    if problem.gamma is None:
        flat = dist.ImproperUniform(constraints.real, (), ())
        phi = numpyro.sample("phi", dist.TransformedDistribution(flat, transforms.ExpTransform()))
    else:
        df, s = problem.gamma
        phi = numpyro.sample("phi", dist.Gamma(df / 2, df * s**2 / 2))
    beta = numpyro.sample("beta", _NormalInRows(problem.rows, problem.targets, phi))
    counts = problem.weights != 0
    scale = jax.lax.rsqrt(phi * jnp.where(counts, problem.weights, 1))
    with numpyro.plate("row", len(counts)):
        numpyro.sample(
            "y", dist.Normal(matmul(problem.design, beta), scale).mask(counts), obs=problem.y
        )


def pose(data: Data, prior: Prior, intercept: bool, xp: Any) -> Problem:
    """With `xp` as NumPy, in float64 whatever JAX's precision."""
    if data.y.ndim != 1:
        raise ValueError(f"MCMC takes one response, of shape (n,). Got {data.y.shape}.")
    dtype, k = np.float64 if xp is np else data.X.dtype, data.X.shape[1] + intercept
    given = data.row_weights(xp)
    weights = xp.ones(len(data.X), dtype) if given is None else xp.asarray(given, dtype)
    X = xp.asarray(data.X, dtype)
    X = xp.where((weights[:, None] != 0) | xp.isfinite(X), X, 0)
    y = xp.where(weights != 0, xp.asarray(data.y, dtype), 0)
    design = xp.column_stack([xp.ones_like(y), X]) if intercept else X
    prior._for_model(k, jax.dtypes.canonicalize_dtype(dtype))
    prior = jax.tree.map(lambda leaf: xp.asarray(leaf, dtype), prior)
    rows, mean, gamma = design[:0], xp.zeros(k, dtype), None
    if isinstance(prior, GPrior):
        centred = X - xp.average(X, 0, weights)[None] * int(intercept)
        rows = xp.linalg.qr(centred * xp.sqrt(weights / prior.g)[:, None], mode="r")
        rows = xp.pad(rows, ((0, 0), (int(intercept), 0)))
    elif isinstance(prior, Conjugate):
        matrix = prior.precision if prior.precision.ndim == 2 else xp.diag(prior.precision + mean)
        rows, mean, gamma = (
            xp.linalg.cholesky(matrix).T,
            prior.mean + prior._mean_low + mean,
            (prior.df, prior.s),
        )
    return Problem(design, y, weights, rows, (rows * mean[None]).sum(1), gamma)


class _NormalInRows(dist.Distribution):
    """`rows @ β ~ N(targets, I / ϕ)`, and flat in the directions that the rows leave free."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector
    pytree_data_fields = ("rows", "targets", "phi")

    def __init__(self, rows: Array, targets: Array, phi: Array):
        self.rows, self.targets, self.phi = rows, targets, phi
        super().__init__(event_shape=rows.shape[1:])

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        r, k = self.rows.shape
        misses = times(self.rows, value) - jnp.broadcast_to(self.targets, (*value.shape[:-1], r))
        volume = jnp.log(jnp.abs(jnp.diagonal(self.rows, k - r))).sum() if r else 0
        return (
            r / 2 * jnp.log(self.phi / (2 * math.pi)) + volume - self.phi * (misses**2).sum(-1) / 2
        )

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        r, k = self.rows.shape
        if r < k:
            raise NotImplementedError("An improper prior has no draws. Use a Conjugate prior.")
        noise = jax.random.normal(key, (*sample_shape, k), self.rows.dtype) / jnp.sqrt(self.phi)
        return times(jnp.linalg.inv(self.rows), jnp.broadcast_to(self.targets, noise.shape) + noise)
