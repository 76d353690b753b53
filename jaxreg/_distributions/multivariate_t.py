"""The multivariate T distribution."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxreg._arithmetic.reductions import matmul
from jaxreg._arithmetic.triangular import (
    checked_cholesky,
    norm,
    times,
    triangular_root,
    whiten,
)
from jaxreg._distributions.student_t import StudentT, status_like, with_variance
from jaxreg._distributions.univariate import as_shape, as_tail, common_type
from jaxreg._inputs.arrays import as_floats, as_parameters, known, require, same_rank
from jaxreg._jax.records import record, unchecked
from jaxreg._least_squares.gram import low_rank_distance
from jaxreg._special import student, variance_ratio, variates
from jaxreg._special.gamma_draws import unit_gamma

MAX_DENSE = 20_000


@record
class MultivariateT:
    """`loc + factor @ z / √g`, with `z` standard normal and `df * g` chi-squared on `df`.

    `scale_matrix` is `factor @ factor.T`. It is not the covariance. A point `x` has shape
    `(..., k)`, and its leading axes broadcast against those of a batch.

    Args:
        df: the degrees of freedom, positive.
        loc: the centre, `(..., k)`.
        scale_matrix: `(..., k, k)`, symmetric and positive definite.

    >>> plane = jaxreg.MultivariateT(4, [0, 0], [[2, 1], [1, 2]])
    >>> print(plane.covariance.round(3))
    [[4. 2.]
     [2. 4.]]
    """

    df: Float[Array, " *batch"]
    loc: Float[Array, "*batch k"]
    _factor: Float[Array, "*batch k r"]
    _own: Float[Array, "*batch k"] | None  # the diagonal of any further square block of `factor`
    _status: Float[Array, " *batch"] = dataclasses.field(repr=False)  # see `status_like`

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
            _factor=jnp.broadcast_to(factor, batch + scale.shape[-2:]),
            _own=None,
            _status=np.zeros(batch, np.float32),
        )

    @classmethod
    def _of(
        cls,
        df: Array,
        loc: Array,
        factor: Array,
        own: Array | None = None,
        status: Array | None = None,
    ) -> MultivariateT:
        return unchecked(
            cls, df=df, loc=loc, _factor=factor, _own=own, _status=status_like(df, status)
        )

    @property
    def factor(self) -> Float[Array, "*batch k r"]:
        """A square root of `scale_matrix`, which need not be square or triangular."""
        k = self.loc.shape[-1]
        if self._own is None:
            return self._factor
        if k > MAX_DENSE:
            raise ValueError(
                f"A matrix of {k:,} rows is past the limit of {MAX_DENSE:,}. log_prob, sample and "
                "marginals need none."
            )
        return jnp.concatenate([_on_diagonal(self._own), self._factor], axis=-1)

    @property
    def scale_matrix(self) -> Float[Array, "*batch k k"]:
        """`factor @ factor.T`."""
        return matmul(self.factor, self.factor.mT)

    @property
    def mean(self) -> Float[Array, "*batch k"]:
        """`loc`, where `df > 1`."""
        return self.marginals.mean

    @property
    def covariance(self) -> Float[Array, "*batch k k"]:
        """`scale_matrix * df / (df - 2)`. It is not finite unless `df > 2`."""
        return with_variance(self.scale_matrix, self.df[..., None, None])

    @property
    def marginals(self) -> StudentT:
        """Each coordinate on its own."""
        own = [] if self._own is None else [self._own[..., None]]
        scale = norm(jnp.concatenate([*own, self._factor], axis=-1))
        df, status = self.df[..., None], self._status[..., None]
        return StudentT._of(df=df, loc=self.loc, scale=scale, status=status)

    def log_prob(self, x: ArrayLike) -> Float[Array, "..."]:
        """The log density. It is NaN if some coordinates are linear functions of the others.

        A coordinate with no spread at all, such as a column that is out, does not count.

        Args:
            x: a point, or points of shape `(..., k)`.

        >>> plane = jaxreg.MultivariateT(4, [0, 0], [[2, 1], [1, 2]])
        >>> print(f"{plane.log_prob([1, 1]):.2f}")
        -2.85
        """
        return _log_prob(self, self._point(x))

    def mass_outside(self, x: ArrayLike) -> Float[Array, "..."]:
        """The probability of a density lower than that at `x`: an upper tail of F.

        Args:
            x: a point, or points of shape `(..., k)`.

        >>> plane = jaxreg.MultivariateT(4, [0, 0], [[2, 1], [1, 2]])
        >>> print(f"{plane.mass_outside([1, 1]):.2f}")
        0.73
        """
        return _mass_outside(self, self._point(x))

    def in_hpd(self, x: ArrayLike, level: ArrayLike = 0.95) -> Bool[Array, "..."]:
        """Whether `x` is in the smallest region, an ellipsoid, with probability `level`.

        Args:
            x: a point, or points of shape `(..., k)`.
            level: strictly between 0 and 1.

        >>> plane = jaxreg.MultivariateT(4, [0, 0], [[2, 1], [1, 2]])
        >>> print(plane.in_hpd([1, 1]), plane.in_hpd([1, 1], 0.2))
        True False
        """
        mass, least = same_rank(self.mass_outside(x), 2 * jnp.asarray(as_tail(level)))
        return mass >= least

    def sample(self, key: PRNGKeyArray, shape: int | tuple[int, ...] = ()) -> Float[Array, "... k"]:
        """Draws of shape `shape + batch + (k,)`, differentiable in the parameters.

        Args:
            key: from `jax.random.key`.
            shape: of the draws, or their number. By default there is one.

        >>> plane = jaxreg.MultivariateT(4, [0, 0], [[2, 1], [1, 2]])
        >>> plane.sample(jax.random.key(0), 1000).shape
        (1000, 2)
        """
        return draw_with_mixing(self, key, as_shape(shape))[0]

    def _point(self, x: ArrayLike) -> Array:
        return as_point(x, self.loc.shape[-1], "x")


def as_point(x: ArrayLike, k: int, name: str) -> Array:
    (point,) = as_parameters(**{name: x})
    if point.shape[-1:] != (k,):
        raise ValueError(f"{name} must have shape (..., {k}). Got {point.shape}.")
    return point


@jax.jit
def squared_distance(t: MultivariateT, x: Array) -> tuple[Array, Array, Array, Array]:
    """`(x - loc)' scale_matrix⁻¹ (x - loc)`, half the log determinant, the rank, and validity."""
    dtype = common_type(t.loc, x)
    t, valid = _without_invalid(jax.tree.map(lambda leaf: leaf.astype(dtype), t))
    x, loc = same_rank(x.astype(dtype), t.loc)
    k, r = t._factor.shape[-2:]
    rank = jnp.full(valid.shape, k, dtype)
    if t._own is not None and k > r:
        square, volume = low_rank_distance(t._factor, t._own, x - loc)
        return tuple(same_rank(square, volume, rank, valid & (t._own > 0).all(-1)))  # type: ignore[return-value]
    is_fixed = (t.factor == 0).all(-1)
    root, regular = triangular_root(
        jnp.concatenate([t.factor, _on_diagonal(is_fixed.astype(dtype))], axis=-1)
    )
    remainders = jnp.abs(jnp.diagonal(root, axis1=-2, axis2=-1))
    square = jnp.sum(whiten(root, x - loc) ** 2, axis=-1)
    # In the direction of least spread, the rounding of `loc` can be far beyond its scale.
    rounding = jnp.finfo(dtype).eps * (jnp.abs(t.loc) / remainders).max(-1)
    square, rounding, regular = same_rank(square, rounding, regular)
    is_off = jnp.logical_and(*same_rank(is_fixed, x != loc)).any(-1)
    results = (
        jnp.where(is_off, jnp.inf, square),
        jnp.log(remainders).sum(-1),
        rank - is_fixed.sum(-1, dtype),
    )
    valid = jnp.logical_and(*same_rank(valid, regular & (rounding**2 <= 1 + square)))
    return tuple(same_rank(*results, valid))  # type: ignore[return-value]


def _on_diagonal(values: Float[Array, "*batch k"]) -> Float[Array, "*batch k k"]:
    shape = (*values.shape, values.shape[-1])
    row, column = (lax.broadcasted_iota(jnp.int32, shape, values.ndim + i) for i in (-1, 0))
    return jnp.where(row == column, values[..., None], 0)


@functools.partial(jax.jit, static_argnums=2)
def draw_with_mixing(t: MultivariateT, key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Draws, and the `√g` that each was divided by."""
    t, valid = _without_invalid(t)
    df, loc, valid = (lax.expand_dims(a, range(len(shape))) for a in (t.df, t.loc, valid))
    normal_key, gamma_key = jax.random.split(key)
    shape += t.df.shape
    k, r = t._factor.shape[-2:]
    normal = variates.normal(normal_key, (*shape, r if t._own is None else k + r), loc.dtype)
    steps = times(t._factor, normal[..., -r:])
    if t._own is not None:
        steps += jnp.broadcast_to(t._own, steps.shape) * normal[..., :k]
    mixing = unit_gamma(gamma_key, df / 2, shape).power(0.5)
    draws = loc + steps / mixing[..., None]
    return jnp.where(valid[..., None], draws, jnp.nan), jnp.where(valid, mixing, jnp.nan)


@jax.jit
def _log_prob(t: MultivariateT, x: Array) -> Array:
    square, volume, k, valid = squared_distance(t, x)
    df = variance_ratio.finite(_df_like(t.df, square, valid))
    density = student.log_constant(df, k) - (df + k) / 2 * jnp.log1p(square / df) - volume
    return jnp.where(valid, density, jnp.nan)


@jax.jit
def _mass_outside(t: MultivariateT, x: Array) -> Array:
    square, _, k, valid = squared_distance(t, x)
    df = _df_like(t.df, square, valid)
    area = variance_ratio.area(lower=False, log=False)
    mass = area(square / k, k / 2, variance_ratio.finite(df / 2))
    return jnp.where(valid, mass, jnp.nan)


def _df_like(df: Array, square: Array, valid: Array) -> Array:
    return same_rank(jnp.where(df > 0, df, 1), square)[0].astype(square.dtype)


def _without_invalid(t: MultivariateT) -> tuple[MultivariateT, Array]:
    own = jnp.zeros_like(t.loc) if t._own is None else t._own
    finite = jnp.isfinite(t.loc + own).all(-1) & jnp.isfinite(t._factor).all((-2, -1))
    valid = (t.df > 0) & finite & ((t._factor != 0).any((-2, -1)) | (own != 0).any(-1))
    k, r = t._factor.shape[-2:]
    identity = jnp.broadcast_to(jnp.eye(k, r, dtype=t.loc.dtype), t._factor.shape)
    safe = MultivariateT._of(
        jnp.where(valid, t.df, 1),
        jnp.where(valid[..., None], t.loc, 0),
        jnp.where(valid[..., None, None], t._factor, identity),
        None if t._own is None else jnp.where(valid[..., None], own, 1),
    )
    return safe, valid
