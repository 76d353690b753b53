"""The multivariate T distribution."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._arithmetic.reductions import matmul
from jaxreg._arithmetic.triangular import checked_cholesky, norm, times, triangular_root, whiten
from jaxreg._distributions.student_t import StudentT, with_variance
from jaxreg._distributions.univariate import as_shape, as_tail, common_type
from jaxreg._inputs.arrays import as_floats, as_parameters, known, require, same_rank
from jaxreg._jax.records import record, unchecked
from jaxreg._special import student, variance_ratio
from jaxreg._special.gamma_draws import unit_gamma

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray


@record
class MultivariateT:
    """`loc + factor @ z / √g`, with `z` standard normal and `df * g` chi-squared on `df`.

    `scale_matrix` is `factor @ factor.T`. It is not the covariance. A point `x` has shape
    `(..., k)`, and its leading axes broadcast against those of a batch.

    >>> plane = jaxreg.MultivariateT(4, [0, 0], [[2, 1], [1, 2]])
    >>> print(plane.covariance.round(3))
    [[4. 2.]
     [2. 4.]]
    """

    df: Float[Array, " *batch"]
    loc: Float[Array, "*batch k"]
    factor: Float[Array, "*batch k r"]

    def __init__(self, df: ArrayLike, loc: ArrayLike, scale_matrix: ArrayLike):
        nu, centre, scale = as_floats(df=df, loc=loc, scale_matrix=scale_matrix)
        if centre.ndim < 1 or scale.shape[-2:] != centre.shape[-1:] * 2:
            raise ValueError(
                "loc must have shape (k,) and scale_matrix (k, k). "
                f"Got {centre.shape} and {scale.shape}."
            )
        require(known(nu) > 0, "MultivariateT needs a positive df.", df=df)
        require(abs(known(centre)) < np.inf, "MultivariateT needs a finite loc.", loc=loc)
        batch = np.broadcast_shapes(nu.shape, centre.shape[:-1], scale.shape[:-2])
        factor = checked_cholesky(scale)
        require(abs(known(factor)) < np.inf, "scale_matrix must be symmetric positive definite.")
        vars(self).update(
            df=jnp.broadcast_to(nu, batch),
            loc=jnp.broadcast_to(centre, batch + centre.shape[-1:]),
            factor=jnp.broadcast_to(factor, batch + scale.shape[-2:]),
        )

    @classmethod
    def _of(cls, df: Array, loc: Array, factor: Array) -> MultivariateT:
        return unchecked(cls, df=df, loc=loc, factor=factor)

    @property
    def scale_matrix(self) -> Float[Array, "*batch k k"]:
        return matmul(self.factor, self.factor.mT)

    @property
    def mean(self) -> Float[Array, "*batch k"]:
        return self.marginals.mean

    @property
    def covariance(self) -> Float[Array, "*batch k k"]:
        """`scale_matrix * df / (df - 2)`. It is not finite unless `df > 2`."""
        return with_variance(self.scale_matrix, self.df[..., None, None])

    @property
    def marginals(self) -> StudentT:
        """Each coordinate on its own."""
        return StudentT._of(df=self.df[..., None], loc=self.loc, scale=norm(self.factor))

    def log_prob(self, x: ArrayLike) -> Float[Array, "..."]:
        """The log density. It is NaN if some coordinates are linear functions of the others."""
        return _log_prob(self, self._point(x))

    def mass_outside(self, x: ArrayLike) -> Float[Array, "..."]:
        """The probability of a density lower than that at `x`: an upper tail of F."""
        return _mass_outside(self, self._point(x))

    def in_hpd(self, x: ArrayLike, level: ArrayLike = 0.95) -> Bool[Array, "..."]:
        """Whether `x` is in the smallest region, an ellipsoid, with probability `level`."""
        mass, least = same_rank(self.mass_outside(x), 2 * jnp.asarray(as_tail(level)))
        return mass >= least

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "... k"]:
        """Draws of shape `shape + batch + (k,)`, differentiable in the parameters."""
        return draw_with_mixing(self, key, as_shape(shape))[0]

    def _point(self, x: ArrayLike) -> Array:
        return as_point(x, self.loc.shape[-1], "x")


def as_point(x: ArrayLike, k: int, name: str) -> Array:
    (point,) = as_parameters(**{name: x})
    if point.shape[-1:] != (k,):
        raise ValueError(f"{name} must have shape (..., {k}). Got {point.shape}.")
    return point


@jax.jit
def squared_distance(t: MultivariateT, x: Array) -> tuple[Array, Array, Array]:
    """`(x - loc)' scale_matrix⁻¹ (x - loc)`, half the log determinant, and where they exist."""
    dtype = common_type(t.loc, x)
    t, valid = _without_invalid(jax.tree.map(lambda leaf: leaf.astype(dtype), t))
    root, regular = triangular_root(t.factor)
    x, loc = same_rank(x.astype(dtype), t.loc)
    square = jnp.sum(whiten(root, x - loc) ** 2, axis=-1)
    volume = jnp.log(jnp.abs(jnp.diagonal(root, axis1=-2, axis2=-1))).sum(-1)
    return tuple(same_rank(square, volume, valid & regular))  # type: ignore[return-value]


@functools.partial(jax.jit, static_argnums=2)
def draw_with_mixing(t: MultivariateT, key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Draws, and the `√g` that each was divided by."""
    t, valid = _without_invalid(t)
    df, loc, valid = (lax.expand_dims(a, range(len(shape))) for a in (t.df, t.loc, valid))
    normal_key, gamma_key = jax.random.split(key)
    shape += t.df.shape
    normal = jax.random.normal(normal_key, (*shape, t.factor.shape[-1]), loc.dtype)
    mixing = jnp.sqrt(unit_gamma(gamma_key, df / 2, shape))
    draws = loc + times(t.factor, normal) / mixing[..., None]
    return jnp.where(valid[..., None], draws, jnp.nan), jnp.where(valid, mixing, jnp.nan)


@jax.jit
def _log_prob(t: MultivariateT, x: Array) -> Array:
    square, volume, valid = squared_distance(t, x)
    k = x.shape[-1]
    df = variance_ratio.finite(_beside(t.df, square, valid))
    density = student.log_constant(df, k) - (df + k) / 2 * jnp.log1p(square / df) - volume
    return jnp.where(valid, density, jnp.nan)


@jax.jit
def _mass_outside(t: MultivariateT, x: Array) -> Array:
    square, _, valid = squared_distance(t, x)
    k, df = x.shape[-1], _beside(t.df, square, valid)
    area = variance_ratio.area(lower=False, log=False)
    mass = area(square / k, jnp.full_like(df, k / 2), variance_ratio.finite(df / 2))
    return jnp.where(valid, mass, jnp.nan)


def _beside(df: Array, square: Array, valid: Array) -> Array:
    return jnp.where(valid, df.reshape(valid.shape), 1).astype(square.dtype)


def _without_invalid(t: MultivariateT) -> tuple[MultivariateT, Array]:
    finite = jnp.isfinite(t.loc).all(-1) & jnp.isfinite(t.factor).all((-2, -1))
    valid = (t.df > 0) & finite & (t.factor != 0).any((-2, -1))
    k, r = t.factor.shape[-2:]
    identity = jnp.broadcast_to(jnp.eye(k, r, dtype=t.loc.dtype), t.factor.shape)
    safe = MultivariateT._of(
        jnp.where(valid, t.df, 1),
        jnp.where(valid[..., None], t.loc, 0),
        jnp.where(valid[..., None, None], t.factor, identity),
    )
    return safe, valid
