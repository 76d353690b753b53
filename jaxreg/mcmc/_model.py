"""The regression as a NumPyro model, from the likelihood and the prior alone."""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Float
from numpyro.distributions import constraints, transforms

from jaxreg._arithmetic.reductions import matmul
from jaxreg._arithmetic.triangular import times
from jaxreg._inputs.arrays import known
from jaxreg._inputs.data import Data, as_given
from jaxreg._inputs.options import as_flag
from jaxreg._jax.records import is_traced
from jaxreg._model.conjugate import Penalising
from jaxreg._model.fit import REFERENCE
from jaxreg._model.penalty import flat_and_fixed
from jaxreg._model.priors import GPrior, Prior, as_prior


class Fixed(NamedTuple):
    """The coefficients that the prior fixes, which are left out of the rest of a `Problem`."""

    values: Float[Array, " k"]  # with zeros for the others
    others: np.ndarray
    offset: Float[Array, " n"]  # their part of the fitted values


class Problem(NamedTuple):
    """The data, with any intercept's column, and a prior with `rows @ β ~ N(targets, I / ϕ)`."""

    design: Float[Array, "n k"]
    y: Float[Array, " n"] | None
    weights: Float[Array, " n"]
    rows: Float[Array, "r k"]
    targets: Float[Array, " r"]
    log_root: Any  # of the determinant of the prior's precision, where that is not flat
    gamma: tuple[Any, Any] | None  # the df and s of a proper prior on ϕ; no df if σ is known
    fixed: Fixed | None = None


def model(
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    prior: Prior = REFERENCE,
) -> None:
    """A NumPyro model with the sites `beta`, `phi` and `y`.

    It is written in the data's own coordinates, where NUTS fails on badly scaled designs.
    `cross_check` samples it in better ones. What the prior fixes is a deterministic site: `phi` if
    `df` is infinite, and `beta` if any coefficient is, with the others sampled as `free_beta`.

    Args:
        X, intercept, weights, mask, prior: as for `fit`.
        y: one response, `(n,)`. Leave it out to draw it, as NumPyro's `Predictive` does.

    >>> from numpyro.infer import log_likelihood
    >>> x, y = [1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0]
    >>> draws = {"beta": np.array([[0.0, 1.5]]), "phi": np.array([4.0])}
    >>> print(np.array(log_likelihood(jaxreg.mcmc.model, draws, x, y)["y"]).round(2))
    [[-0.73 -0.73 -0.73 -0.73 -0.73]]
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
    elif problem.gamma[0] is None:
        phi = numpyro.deterministic("phi", problem.gamma[1] ** -2)
    else:
        df, s = problem.gamma
        phi = numpyro.sample("phi", dist.Gamma(df / 2, df * s**2 / 2))
    prior = _NormalInRows(problem.rows, problem.targets, problem.log_root, phi)
    free = numpyro.sample("free_beta" if problem.fixed else "beta", prior)
    mean = matmul(problem.design, free)
    if fixed := problem.fixed:
        numpyro.deterministic("beta", jnp.asarray(fixed.values).at[fixed.others].set(free))
        mean += fixed.offset
    counts = problem.weights != 0
    scale = jax.lax.rsqrt(phi * jnp.where(counts, problem.weights, 1))
    with numpyro.plate("row", len(counts)):
        numpyro.sample("y", dist.Normal(mean, scale).mask(counts), obs=problem.y)


def pose(data: Data, prior: Prior, intercept: bool, xp: Any) -> Problem:
    """With `xp` as NumPy, in float64 whatever JAX's precision."""
    if data.y.ndim != 1:
        raise ValueError(f"MCMC takes one response, of shape (n,). Got {data.y.shape}.")
    dtype, p = np.float64 if xp is np else data.X.dtype, data.X.shape[1]
    given = data.row_weights(xp)
    weights = xp.ones(len(data.X), dtype) if given is None else xp.asarray(given, dtype)
    X = xp.asarray(data.X, dtype)
    X = xp.where((weights[:, None] != 0) | xp.isfinite(X), X, 0)
    y = xp.where(weights != 0, xp.asarray(data.y, dtype), 0)
    design = xp.column_stack([xp.ones_like(y), X]) if intercept else X
    rows, mean, gamma, fixed = design[:0], xp.zeros(p + intercept, dtype), None, None
    if isinstance(prior, GPrior):
        centred = X - xp.average(X, 0, weights)[None] * int(intercept)
        scale = xp.sqrt(weights / xp.asarray(prior.g, dtype))
        rows = xp.pad(
            xp.linalg.qr(centred * scale[:, None], mode="r"), ((0, 0), (int(intercept), 0))
        )
    elif isinstance(prior, Penalising):
        with jax.ensure_compile_time_eval():  # what is fixed decides which sites there are
            full = jax.tree.map(known, prior._in_full(p, intercept))
        mean += xp.asarray(full.mean, dtype) + xp.asarray(full._mean_low, dtype)
        rows, is_fixed = _as_rows(full._form[0], full._form[1], len(mean), xp, dtype)
        gamma = None if full.s is None else _gamma(full.df, xp.asarray(full.s, dtype))
        if is_fixed.any():
            values, others = xp.where(is_fixed, mean, 0), np.flatnonzero(~is_fixed)
            fixed = Fixed(values, others, (design * values[None]).sum(1))
            design, rows, mean = design[:, others], rows[np.ix_(others, others)], mean[others]
    padded = xp.concatenate([rows, xp.diag(~rows.any(1)).astype(dtype)], axis=1)
    log_root = xp.log(abs(xp.diagonal(xp.linalg.qr(padded.T, mode="r")))).sum() if len(rows) else 0
    return Problem(design, y, weights, rows, (rows * mean[None]).sum(1), log_root, gamma, fixed)


def _as_rows(form: str, given: Any, k: int, xp: Any, dtype: Any) -> tuple[Any, np.ndarray]:
    """A root of the precision, with zero rows where it is flat; and which entries are fixed."""
    is_fixed = np.zeros(k, bool)
    if form == "root":
        return xp.asarray(given, dtype), is_fixed
    is_flat, held = flat_and_fixed(form, given.diagonal() if given.ndim == 2 else given)
    if not is_traced(given):
        is_fixed |= held
    given, identity = xp.asarray(given, dtype), xp.eye(k, dtype=dtype)
    counts = ~is_fixed & ~is_flat
    matrix = (given + given.T) / 2 if given.ndim == 2 else xp.diag(xp.broadcast_to(given, k))
    lower = xp.linalg.cholesky(xp.where(counts[:, None] & counts[None], matrix, identity))
    root = lower.T if form == "precision" else xp.linalg.inv(lower)
    return xp.where(counts[:, None], root, 0), is_fixed


def _gamma(df: Any, s: Any) -> tuple[Any, Any] | None:
    if is_traced(df) or 0 < df < np.inf:
        return df.astype(s.dtype), s
    return (None, s) if df else None


class _NormalInRows(dist.Distribution):
    """`rows @ β ~ N(targets, I / ϕ)`, and flat in the directions that the rows leave free."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector
    pytree_data_fields = ("rows", "targets", "log_root", "phi")

    def __init__(self, rows: Array, targets: Array, log_root: Array, phi: Array):
        self.rows, self.targets, self.log_root, self.phi = rows, targets, log_root, phi
        super().__init__(event_shape=rows.shape[1:])

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        fitted, rank = times(self.rows, value), self.rows.any(1).sum(dtype=self.rows.dtype)
        square = ((fitted - jnp.broadcast_to(self.targets, fitted.shape)) ** 2).sum(-1)
        return rank / 2 * jnp.log(self.phi / (2 * math.pi)) + self.log_root - self.phi * square / 2

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        r, k = self.rows.shape
        if r < k or (not is_traced(self.rows) and not np.asarray(self.rows).any(1).all()):
            raise NotImplementedError(
                "An improper prior has no draws. Use a Conjugate prior with no flat direction."
            )
        noise = jax.random.normal(key, (*sample_shape, k), self.rows.dtype) / jnp.sqrt(self.phi)
        return times(jnp.linalg.inv(self.rows), jnp.broadcast_to(self.targets, noise.shape) + noise)
