"""The posterior, and what can be read straight off it."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxreg._arithmetic.low_rank import LowRank
from jaxreg._arithmetic.triangular import root_or_zero
from jaxreg._distributions.gamma import Gamma, InverseGamma, RootInverseGamma
from jaxreg._distributions.multivariate_t import MultivariateT, as_point, squared_distance
from jaxreg._inputs.arrays import as_parameters, known, require, same_rank
from jaxreg._inputs.data import MAX_PREDICTORS, Labels
from jaxreg._inputs.digits import Digits
from jaxreg._inputs.formula_fits import unwrapped
from jaxreg._inputs.names import coefficient_names
from jaxreg._jax.records import is_concrete, record, replace, shared, show, static
from jaxreg._least_squares.factor import Factor
from jaxreg._least_squares.solve import solve
from jaxreg._least_squares.status import Status
from jaxreg._least_squares.sums import Sums
from jaxreg._model.batch import Named, batched, compiled, member
from jaxreg._model.conjugate import Penalising
from jaxreg._model.marginals import Marginals
from jaxreg._model.moments import Moments, as_moments
from jaxreg._model.penalty import Penalty
from jaxreg._model.priors import Prior, Reference
from jaxreg._model.reduction import posed


@record
class Posterior(Named, Marginals):
    """The normal-gamma posterior of the coefficients `β` and the error precision `ϕ = 1/σ²`.

    A batch of posteriors has leading axes on every field, and every method takes it as it is.
    `len(posts)` counts its members, and `posts[i]` picks some, as from an array.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> print(np.array(post.coef).round(2), post.df)
    [-0.5  1.7] 2.0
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
    prior: Prior = shared()
    _columns: Bool[Array, " p"] | None = shared()
    _factor: Factor
    _df: Float[Array, ""] = shared()  # which stays positive if the fit fails
    intercept: bool = static()

    @property
    def names(self) -> tuple[str, ...] | None:
        """Of the coefficients, if `X` had column names."""
        names = self.moments._names
        return names and (("Intercept", *names) if self.intercept else names)

    @property
    def columns(self) -> Bool[Array, " p"]:
        """Which columns of `X` are in the model."""
        flags = True if self._columns is None else self._columns
        return jnp.broadcast_to(flags, (*self._batch, self._p))

    @property
    def beta(self) -> MultivariateT:
        """The coefficients together: `T_df(coef, s² V)`."""
        return _beta(self)

    @property
    def phi(self) -> Gamma:
        """The error precision: `Gamma(df / 2, RSS / 2)`."""
        return Gamma._of(**_gamma_parameters(self._df_of_sigma, self.s))

    @property
    def sigma2(self) -> InverseGamma:
        """The error variance."""
        return InverseGamma._of(**_gamma_parameters(self._df_of_sigma, self.s))

    @property
    def sigma(self) -> RootInverseGamma:
        """The error's standard deviation."""
        return RootInverseGamma._of(
            concentration=jnp.broadcast_to(self._df_of_sigma / 2, self._batch), scale=self.s
        )

    def log_prob(self, beta: ArrayLike, phi: ArrayLike) -> Float[Array, "..."]:
        """The joint log density.

        Args:
            beta: `(..., k)`. Leading axes broadcast as in draws.
            phi: the error precision, `1/σ²`, of shape `(...)`.

        >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
        >>> print(f"{post.log_prob([0.0, 1.5], 2.0):.2f}")
        -1.56
        """
        point = as_point(beta, n_coefficients(self), "beta")
        return _log_prob(self, self.phi, point, *as_parameters(phi=phi))

    def __len__(self) -> int:
        if not self._batch:
            raise TypeError("This is one fit, not a batch, so it has no length.")
        return self._batch[0]

    def __getitem__(self, index: Any) -> Posterior:
        """Members of a batch: by position, slice or mask, or by the name of a response."""
        return member(self, index)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return show(self, "coef", "se", "s", "df", "_status_")

    @property
    def _df_of_sigma(self) -> Array:
        if not isinstance(self.prior, Penalising):
            return self._df
        message = "Under a prior with df=inf, σ is known and has no distribution. It is post.s."
        require(np.ndim(self._df) > 0 or known(self._df) < np.inf, message)
        return jnp.where(self._df < jnp.inf, self._df, jnp.nan)

    @property
    def _status_(self) -> str:
        counts = collections.Counter(np.ravel(self.status).tolist())
        if not np.ndim(self.status):
            return Status(int(self.status)).name
        return " + ".join(f"{count} {Status(code).name}" for code, count in sorted(counts.items()))

    @property
    def _p(self) -> int:
        return n_coefficients(self) - self.intercept

    @property
    def _batch(self) -> tuple[int, ...]:
        return np.shape(self._nearest("status"))

    @property
    def _labels(self) -> Labels:
        return self.moments._labels

    def _labelled(self, labels: Labels) -> Posterior:
        return self._with_labels(moments=self.moments._labelled(labels))


def as_posterior(value: Any) -> Posterior:
    """A formula's fit stands for its posterior."""
    value = unwrapped(value)
    if not isinstance(value, Posterior):
        hint = " Pass its .posterior." if hasattr(value, "posterior") else ""
        if isinstance(getattr(value, "fit", None), Posterior):
            hint = " This needs a model of the noise, which it lacks. Its .fit has one."
        raise TypeError(f"Expected the result of jaxreg.fit. Got {type(value).__name__}.{hint}")
    as_moments(value.moments, "post.moments")
    return value


def as_single(value: Any, what: str) -> Posterior:
    """For host code, which looks at one fit's numbers."""
    post = as_posterior(value)
    if not is_concrete(post) or post.status.ndim:
        raise ValueError(
            f"{what} takes one fit, outside jit, vmap and grad. Member i of a batch is posts[i]."
        )
    return post


def as_reference(value: Any, what: str) -> Posterior:
    """For the classical quantities, which describe least squares."""
    post = as_posterior(value)
    if not isinstance(post.prior, Reference):
        remedy = (
            "Fit the formula without prior=."
            if hasattr(value, "formula")
            else f"Pass jaxreg.posterior(post.moments, intercept={post.intercept}), which has none."
        )
        raise ValueError(
            f"{what} describes the least-squares fit, and has no meaning under a "
            f"{type(post.prior).__name__} prior. {remedy}"
        )
    return post


def n_predictors(post: Posterior) -> int:
    return post._p


def n_coefficients(post: Posterior) -> int:
    return post._nearest("coef").shape[-1]


def n_slopes_in(post: Posterior) -> Array | int:
    """Less any that the prior holds at 0."""
    if isinstance(post.prior, Penalising):
        is_free = (post.se != 0) | (post.coef != 0)
        return is_free[..., post.intercept :].sum(-1, post.s.dtype)
    return post._p if post._columns is None else post._columns.sum(-1, post.s.dtype)


def penalty_of(post: Posterior) -> Penalty | None:
    """Of one fit, if its prior is a normal one."""
    if not isinstance(post.prior, Penalising):
        return None
    return post.prior._penalty(post._p, post.intercept, post._columns, post.s.dtype)


def labels_of(post: Posterior) -> Labels:
    return post._labels


def names_of(post: Posterior, names: Any = None) -> list[str]:
    """Of the coefficients: those given, or else the fit's own, or else x1, x2 and so on."""
    return coefficient_names(
        post._labels.predictors if names is None else names, post._p, post.intercept
    )


def status_counts(post: Posterior) -> str:
    return post._status_


def has_estimates(post: Posterior) -> Bool[Array, ""]:
    return post.ok | (post.status == Status.EXACT_FIT)


def df_of(post: Posterior) -> Array:
    """A stand-in where the fit has failed."""
    return post._df


def sums_of(post: Posterior) -> Sums:
    """Of the data alone."""
    return post.moments._sums


def log_weights_of(post: Posterior) -> Array:
    return post.moments._log_weights.value


def factor_of(
    post: Posterior, x_digits: Digits | None = None, y_digits: Digits | None = None
) -> Factor:
    """It is finite even if the fit has failed. With `digits`, it is for rows shifted by them."""
    factor, dtype = post._factor, post.s.dtype
    if x_digits is not None:
        factor = replace(
            factor, centre=factor.centre - x_digits.origin.map(lambda a: a.astype(dtype))
        )
    if y_digits is not None:
        factor = replace(
            factor, level=factor.level - y_digits.origin[0].map(lambda a: a.astype(dtype))
        )
    return factor


def mask_of_columns(post: Posterior) -> Bool[Array, " p"] | None:
    """None if it is known that all are in."""
    return post._columns


def only_columns(post: Posterior, X: Float[Array, "r p"]) -> Float[Array, "r p"]:
    """A column that is out may hold NaN."""
    return X if post._columns is None else jnp.where(post._columns[None], X, 0)


def refactored(post: Posterior, order: list[int]) -> Factor:
    """Of one least-squares fit, with its predictors in another order."""
    sums, columns = sums_of(post).select(order), post._columns
    columns = None if columns is None else columns[np.array(order)]
    solution = solve(posed(sums, post.moments._count, post.intercept, columns, None))
    return solution.factor.in_data_units(sums)


def without_nan(post: Posterior) -> Posterior:
    """Stand-ins for a failed member's results, so that shared gradients stay finite."""
    usable = has_estimates(post)
    coef, s = jnp.where(usable[..., None], post.coef, 0), jnp.where(usable, post.s, 1)
    return replace(post, coef=coef, s=s)


def standard_effects(post: Posterior, effects: Array) -> Array:
    """In units of `s`, so that their squares neither overflow nor meet an exact fit's zero."""
    return effects / jnp.where(post.ok, post.s, jnp.inf)


def unit_factor(post: Posterior) -> Any:
    """`F` with `V = F F'`: upper triangular, or for a wide fit a `LowRank`."""
    factor, slopes = post._factor, post._factor.inverse.T
    if not post.intercept:
        return slopes
    first = jnp.append(root_or_zero(factor.level_variance), factor.origin)
    if not isinstance(slopes, LowRank):
        return jnp.concatenate([first[None], jnp.pad(slopes, ((0, 0), (1, 0)))])
    return LowRank(
        jnp.pad(slopes.diagonal, (1, 0)),
        jnp.pad(slopes.left, (1, 0)).at[0, 0].set(1),
        jnp.concatenate([first[None], jnp.pad(slopes.right, ((0, 0), (1, 0)))]),
    )


@batched
def _beta(post: Posterior) -> MultivariateT:
    factor = unit_factor(post)
    if isinstance(factor, LowRank):
        if post._p > MAX_PREDICTORS:
            raise ValueError(
                f"post.beta would hold a matrix of {post._p:,} rows, past the limit of "
                f"{MAX_PREDICTORS:,}. jaxreg.sample, jaxreg.contrast and post.interval need none."
            )
        factor = factor.dense()
    return MultivariateT._of(post._df, post.coef, post.s * factor, status=post.status)


@jax.jit
def _gamma_parameters(df: Array, s: Array) -> dict[str, Array]:
    return {"concentration": jnp.broadcast_to(df / 2, s.shape), "rate": df / 2 * s**2}


@compiled
def _log_prob(post: Posterior, of_phi: Gamma, beta: Array, phi: Array) -> Array:
    """`p(ϕ) p(β | ϕ)`, where the second is normal."""
    square, volume, k, valid = squared_distance(post.beta, beta)
    square, volume, k, valid, phi, s = same_rank(
        square, volume, k, valid, phi.astype(square.dtype), post.s
    )
    inside = (phi > 0) & (phi < jnp.inf)
    relative = jnp.where(valid & inside, phi * jnp.where(valid, s, 1) ** 2, 1)
    normal = k / 2 * jnp.log(relative / (2 * np.pi)) - volume - relative * square / 2
    joint = jnp.where(inside | jnp.isnan(phi), of_phi.log_prob(phi) + normal, -jnp.inf)
    return jnp.where(valid, joint, jnp.nan)
