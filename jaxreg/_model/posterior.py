"""The posterior, and what can be read straight off it."""

from __future__ import annotations

import collections
import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._arithmetic.double import Double
from jaxreg._distributions.gamma import Gamma, InverseGamma, RootInverseGamma
from jaxreg._distributions.multivariate_t import MultivariateT, as_point, squared_distance
from jaxreg._distributions.student_t import StudentT
from jaxreg._distributions.univariate import as_tail, evaluate
from jaxreg._inputs.arrays import as_parameters, same_rank
from jaxreg._jax.records import is_concrete, record, show, static
from jaxreg._least_squares.projection import Plane
from jaxreg._model.moments import Moments
from jaxreg._model.priors import Prior, Reference
from jaxreg._model.status import Status

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float, Int


@record
class Basis:
    """Coordinates in which the coefficients are uncorrelated. It stays finite if the fit fails.

    The regression function at `x` has `x'Vx = level_root² + |root (x - centre)|²`. Without an
    intercept `centre`, `level`, `level_root` and `lever` are zero.
    """

    centre: Double
    level: Float[Array, ""]  # the regression function at the centre
    level_root: Float[Array, ""]
    root: Float[Array, "p p"]  # lower triangular
    lever: Float[Array, " p"]  # -root @ centre, without its cancellation
    effects: Float[Array, " p"]  # the slopes in these coordinates
    df: Float[Array, ""]


@record
class Posterior:
    """The normal-gamma posterior of the coefficients `β` and the error precision `ϕ = 1/σ²`.

    A batch of posteriors has leading axes on every field, and every method takes it as it is.
    """

    coef: Float[Array, " k"]
    """The posterior centre of each coefficient, with any intercept first."""
    se: Float[Array, " k"]
    """The scale of each coefficient's T distribution, which is the classical standard error."""
    s: Float[Array, ""]
    """The estimate of σ: `√(RSS / df)`."""
    df: Float[Array, ""]
    log_marginal: Float[Array, ""]
    """`log p(y)`, with `β` and `ϕ` integrated out. It is `-inf` unless `ok`."""
    status: Int[Array, ""]
    """A `Status` code."""
    moments: Moments
    prior: Prior
    _basis: Basis
    intercept: bool = static()

    @property
    def ok(self) -> Bool[Array, ""]:
        """Whether the posterior is proper and accurate."""
        return self.status == 0

    @property
    def t(self) -> Float[Array, " k"]:
        """`coef / se`."""
        return _t(self.coef, self.se)

    @property
    def p_values(self) -> Float[Array, " k"]:
        """For each coefficient, the mass with less density than at zero: `2 P(T > |t|)`."""
        return _p_values(self._basis.df, self.coef, self.se)

    def interval(self, level: ArrayLike = 0.95) -> tuple[Float[Array, " k"], Float[Array, " k"]]:
        """`(lower, upper)` for each coefficient: equal-tailed and of highest density at once."""
        return _interval(self._basis.df, self.coef, self.se, as_tail(as_scalar_level(level)))

    @property
    def beta(self) -> MultivariateT:
        """The coefficients together: `T_df(coef, s² V)`."""
        return _beta(self)

    @property
    def phi(self) -> Gamma:
        """The error precision: `Gamma(df / 2, RSS / 2)`."""
        return Gamma._of(**_gamma_parameters(self._basis.df, self.s))

    @property
    def sigma2(self) -> InverseGamma:
        """The error variance."""
        return InverseGamma._of(**_gamma_parameters(self._basis.df, self.s))

    @property
    def sigma(self) -> RootInverseGamma:
        """The error's standard deviation."""
        return RootInverseGamma._of(concentration=self._basis.df / 2, scale=self.s)

    def log_prob(self, beta: ArrayLike, phi: ArrayLike) -> Float[Array, "..."]:
        """The joint log density. `beta` is `(..., k)`; leading axes broadcast as in draws."""
        return _log_prob(self, as_point(beta, self._k, "beta"), *as_parameters(phi=phi))

    def __repr__(self) -> str:
        return show(self, "coef", "se", "s", "df", "_status_")

    @property
    def _status_(self) -> str:
        counts = collections.Counter(np.ravel(self.status).tolist())
        if not np.ndim(self.status):
            return Status(int(self.status)).name
        return " + ".join(f"{count} {Status(code).name}" for code, count in sorted(counts.items()))

    @property
    def _k(self) -> int:
        return self.coef.shape[-1]

    @property
    def _p(self) -> int:
        return self._k - self.intercept

    @property
    def _has_estimates(self) -> Bool[Array, ""]:
        return self.ok | (self.status == Status.EXACT_FIT)


def as_posterior(value: Any) -> Posterior:
    if not isinstance(value, Posterior):
        hint = " Pass its .posterior." if hasattr(value, "posterior") else ""
        raise TypeError(f"Expected the result of jaxreg.fit. Got {type(value).__name__}.{hint}")
    return value


def as_single(value: Any, what: str) -> Posterior:
    """For host code, which looks at one fit's numbers."""
    post = as_posterior(value)
    if not is_concrete(post) or post.status.ndim:
        raise ValueError(
            f"{what} takes one fit, outside jit, vmap and grad. "
            "Member i of a batch is jax.tree.map(lambda leaf: leaf[i], post)."
        )
    return post


def as_reference(value: Any, what: str) -> Posterior:
    """For the classical quantities, which describe least squares."""
    post = as_posterior(value)
    if not isinstance(post.prior, Reference):
        raise ValueError(
            f"{what} describes the least-squares fit, and has no meaning under a "
            f"{type(post.prior).__name__} prior. Pass jaxreg.posterior(post.moments, "
            f"intercept={post.intercept}), which has the reference prior."
        )
    return post


def without_nan(post: Posterior) -> Posterior:
    """Stand-ins for a failed member's results, so that shared gradients stay finite."""
    usable = post._has_estimates
    coef, s = jnp.where(usable[..., None], post.coef, 0), jnp.where(usable, post.s, 1)
    return dataclasses.replace(post, coef=coef, s=s)


def standard_effects(post: Posterior, effects: Array) -> Array:
    """In units of `s`, so that their squares neither overflow nor meet an exact fit's zero."""
    return effects / jnp.where(post.ok, post.s, jnp.inf)


def as_scalar_level(level: ArrayLike) -> Any:
    if not isinstance(level, float) and np.ndim(level):
        raise ValueError("level must be one number, as in level=0.95. For several, use jax.vmap.")
    as_tail(level)
    return level


def plane(post: Posterior) -> Plane:
    return Plane(post._basis.centre, post.coef[post.intercept :], post._basis.root)


def unit_factor(post: Posterior) -> Float[Array, "*batch k k"]:
    """The upper triangular `F` with `V = F F'`."""
    basis = post._basis
    if not post.intercept:
        return basis.root.mT
    first = jnp.concatenate([basis.level_root[..., None], basis.lever], axis=-1)
    rest = jnp.concatenate([jnp.zeros_like(basis.lever)[..., None], basis.root.mT], axis=-1)
    return jnp.concatenate([first[..., None, :], rest], axis=-2)


def _marginals(df: Array, coef: Array, se: Array) -> StudentT:
    return StudentT._of(df=df[..., None], loc=coef, scale=se)


@jax.jit
def _t(coef: Array, se: Array) -> Array:
    return jnp.where(se > 0, coef / jnp.where(se > 0, se, 1), jnp.nan)


@jax.jit
def _p_values(df: Array, coef: Array, se: Array) -> Array:
    return 2 * _marginals(df, jnp.abs(coef), se).cdf(0.0)


@jax.jit
def _interval(df: Array, coef: Array, se: Array, tail: Array) -> tuple[Array, Array]:
    return evaluate(_marginals(df, coef, se), "_interval", tail)


@jax.jit
def _beta(post: Posterior) -> MultivariateT:
    return MultivariateT._of(post._basis.df, post.coef, post.s[..., None, None] * unit_factor(post))


@jax.jit
def _gamma_parameters(df: Array, s: Array) -> dict[str, Array]:
    return {"concentration": df / 2, "rate": df / 2 * s**2}


@jax.jit
def _log_prob(post: Posterior, beta: Array, phi: Array) -> Array:
    """`p(ϕ) p(β | ϕ)`, where the second is normal."""
    square, volume, valid = squared_distance(post.beta, beta)
    square, volume, valid, phi, s = same_rank(
        square, volume, valid, phi.astype(square.dtype), post.s
    )
    inside = (phi > 0) & (phi < jnp.inf)
    relative = jnp.where(valid & inside, phi * jnp.where(valid, s, 1) ** 2, 1)
    normal = post._k / 2 * jnp.log(relative / (2 * np.pi)) - volume - relative * square / 2
    joint = jnp.where(inside | jnp.isnan(phi), post.phi.log_prob(phi) + normal, -jnp.inf)
    return jnp.where(valid, joint, jnp.nan)
