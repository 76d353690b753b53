"""Priors. Each is conjugate, so it acts on the sums or on their factor, and the rest is shared."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import total
from jaxreg._arithmetic.triangular import checked_cholesky
from jaxreg._inputs.arrays import as_numbers, as_parameters, known, require
from jaxreg._inputs.digits import in_two_words
from jaxreg._inputs.frames import Names, entry_names
from jaxreg._inputs.names import coefficient_names, positions
from jaxreg._jax.records import choose, is_traced, record, replace, static, unchecked, zero_unless
from jaxreg._least_squares.factor import Factor, identity_like
from jaxreg._least_squares.sums import Columns, Sums, diagonal, unit_for
from jaxreg._special.stirling import log_gamma_ratio, stirling_error

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


class Marginal(NamedTuple):
    """What the marginal likelihood is made of. The last three are from before `_with_factor`."""

    n: Array
    df: Array
    s: Array
    slopes: Array | int  # how many are in
    columns: Array
    intercept: bool
    root_rss: Array
    log_root: Array  # log det(V) / 2
    log_level_root: Array  # the intercept's part of it


class Prior:
    """The steps at which a prior can act. By default it leaves the data alone."""

    def _matched(self, names: Names | None, intercept: bool) -> Prior:
        """With any labelled parameters in the order of these predictors."""
        return self

    def _for_model(self, k: int, dtype: np.dtype) -> tuple[Prior, Array | bool]:
        """In the data's type and safe to compute with, and whether it was valid."""
        return self, True

    def _df(self, count: Double, slopes: Array | int, intercept: bool) -> Array:
        """The posterior's degrees of freedom. There are too few rows unless they are positive."""
        return (count - jnp.full_like(count.high, slopes + int(intercept))).value

    def _as_rows(self, p: int, intercept: bool, columns: Array | None) -> Sums | None:
        """The sums of any imaginary rows that would have led from a flat prior to this one."""
        return None

    def _with_factor(self, factor: Factor, sums: Sums, intercept: bool) -> Factor:
        return factor

    def _log_marginal(self, fit: Marginal) -> Array:
        """Apart from the weights' own term."""
        half = fit.df / 2
        # By Stirling's series, since lgamma(half) and half * log(df) would cancel.
        constant = stirling_error(half) - jnp.log(half / (2 * math.pi)) / 2
        return constant + fit.log_root - fit.df * jnp.log(math.sqrt(2 * math.pi * math.e) * fit.s)


@record
class Reference(Prior):
    """`p(β, ϕ) ∝ 1/ϕ`, under which intervals and p-values equal the classical ones.

    Its `log_marginal` holds an arbitrary constant for each coefficient, so is no Bayes factor.
    """


@record
class GPrior(Prior):
    """Zellner's prior: slopes `~ N(0, g (X'X)⁻¹ / ϕ)` with `X` centred, and the rest flat.

    The slopes shrink by `g / (1 + g)`. `g = n` gives the prior the weight of one row.

    >>> post = jaxreg.fit([0, 1, 2, 3], [0, 2, 2, 4], prior=jaxreg.GPrior(3))
    >>> print(np.array(post.coef).round(3))
    [0.65 0.9 ]
    """

    g: Float[Array, ""]

    def __init__(self, g: ArrayLike):
        vars(self).update(g=positive_scalar("g", g))

    def _for_model(self, k: int, dtype: np.dtype) -> tuple[GPrior, Array]:
        _check_single(self.g)
        valid = _is_positive(self.g)
        return unchecked(GPrior, g=jnp.where(valid, self.g, 1).astype(dtype)), valid

    def _df(self, count: Double, slopes: Array | int, intercept: bool) -> Array:
        return super()._df(count, 0, intercept)

    def _with_factor(self, factor: Factor, sums: Sums, intercept: bool) -> Factor:
        kept, lost = self.g / (1 + self.g), 1 / (1 + self.g)
        level = factor.level.value / sums.y.unit[0]
        return replace(
            factor,
            inverse=factor.inverse * jnp.sqrt(kept),
            origin=factor.origin * jnp.sqrt(kept),
            slopes=factor.slopes * kept,
            intercept=factor.intercept * kept + level * lost,
            effects=factor.effects * jnp.sqrt(kept),
            rss=jnp.maximum(factor.rss, 0) + total(factor.effects**2) * lost,
        )

    def _log_marginal(self, fit: Marginal) -> Array:
        cancelled = fit._replace(log_root=fit.log_level_root)  # the prior has the design's shape
        return super()._log_marginal(cancelled) - fit.slopes / 2 * jnp.log1p(self.g)


@record
class Conjugate(Prior):
    """The normal-gamma prior: `β | ϕ ~ N(mean, (ϕ precision)⁻¹)`, `ϕ ~ Gamma(df/2, df s²/2)`.

    `mean` is a scalar or `(k,)`. `precision` is a scalar, a diagonal `(k,)` or a matrix `(k, k)`.
    Both cover the intercept, which comes first. The posterior is proper for any design.

    >>> ridge = jaxreg.Conjugate(mean=0, precision=2, df=1, s=1)
    >>> print(jaxreg.fit([1, 1], [3, 5], intercept=False, prior=ridge).coef.round(3))
    [2.]
    """

    mean: Float[Array, " *k"]
    precision: Float[Array, "..."]
    df: Float[Array, ""]
    s: Float[Array, ""]
    _mean_low: Float[Array, " *k"]  # what rounding took off, which counts beside a shifted response
    _names: tuple[Names | None, Names | None] = static()  # of a labelled mean and precision

    def __init__(self, *, mean: ArrayLike = 0.0, precision: ArrayLike, df: ArrayLike, s: ArrayLike):
        (centre,), (matrix,) = as_parameters(mean=mean), as_parameters(precision=precision)
        if centre.ndim > 1 or matrix.ndim > 2 or len(set(matrix.shape + centre.shape)) > 1:
            raise ValueError(
                "mean must be a scalar or (k,), and precision a scalar, (k,) or (k, k). "
                f"Got shapes {centre.shape} and {matrix.shape}."
            )
        _require_of_host(mean, abs(known(centre)) < np.inf, "The prior's mean must be finite.")
        message = "precision must be positive, or a symmetric positive definite matrix."
        valid = _is_positive(known(matrix)) if matrix.ndim < 2 else _is_definite(matrix)
        _require_of_host(precision, valid, message)
        df, s = positive_scalar("df", df), positive_scalar("s", s)
        low = jnp.asarray(in_two_words(as_numbers(mean, "mean"), centre.dtype).low)
        names = entry_names(mean), entry_names(precision)
        vars(self).update(mean=centre, precision=matrix, df=df, s=s, _mean_low=low, _names=names)

    def _matched(self, names: Names | None, intercept: bool) -> Conjugate:
        if self._names == (None, None) or names is None:
            return self
        wanted = tuple(coefficient_names(names, len(names), intercept))
        of_mean, of_precision = (
            np.array(positions(wanted, found, "The prior")) if found else ...
            for found in self._names
        )
        precision = self.precision[of_precision]
        precision = precision[:, of_precision] if precision.ndim == 2 else precision
        changes = {"mean": self.mean[of_mean], "_mean_low": self._mean_low[of_mean]}
        return replace(self, precision=precision, _names=(None, None), **changes)

    def _for_model(self, k: int, dtype: np.dtype) -> tuple[Conjugate, Array]:
        _check_single(self.df)
        if set(self.mean.shape + self.precision.shape) - {k}:
            raise ValueError(
                f"The prior must cover all {k} coefficients, with any intercept first. Its mean "
                f"has shape {self.mean.shape} and its precision {self.precision.shape}."
            )
        given = jax.tree.map(lambda leaf: leaf.astype(dtype), self)
        lost = self.mean - given.mean.astype(self.mean.dtype)
        given = replace(given, _mean_low=given._mean_low + lax.stop_gradient(lost).astype(dtype))
        is_matrix = given.precision.ndim == 2
        valid = _is_definite(given.precision) if is_matrix else _is_positive(given.precision).all()
        valid &= jnp.isfinite(given.mean).all() & _is_positive(given.df) & _is_positive(given.s)
        ones = jax.tree.map(jnp.ones_like, given)
        if is_matrix:
            vars(ones).update(precision=jnp.eye(k, dtype=dtype))
        return choose(valid, given, ones), valid

    def _df(self, count: Double, slopes: Array | int, intercept: bool) -> Array:
        return (count + self.df).value

    def _with_factor(self, factor: Factor, sums: Sums, intercept: bool) -> Factor:
        own = self.df * (self.s / sums.y.unit[0]) ** 2
        return replace(factor, rss=jnp.maximum(factor.rss, 0) + own)

    def _log_marginal(self, fit: Marginal) -> Array:
        """The T density of `y`, in a form that does not cancel when the prior's `df` is large."""
        is_in = jnp.pad(fit.columns, (int(fit.intercept), 0), constant_values=True)
        if self.precision.ndim == 2:
            matrix = jnp.where(
                is_in[:, None] & is_in[None], self.precision, identity_like(self.precision)
            )
            half_log_det = jnp.log(jnp.diagonal(jnp.linalg.cholesky(matrix))).sum()
        else:
            half_log_det = jnp.where(is_in, jnp.log(self.precision), 0).sum() / 2
        n = fit.n
        constant = log_gamma_ratio(self.df / 2, n / 2) - n * jnp.log(
            math.sqrt(2 * math.pi) * self.s
        )
        misfit = jnp.log1p((fit.root_rss / self.s) ** 2 / self.df)
        return constant - fit.df / 2 * misfit + fit.log_root + half_log_det

    def _as_rows(self, p: int, intercept: bool, columns: Array | None) -> Sums:
        k = p + intercept
        mean = Double(self.mean, self._mean_low).map(lambda word: jnp.broadcast_to(word, (k,)))
        if self.precision.ndim == 2:
            matrix = (self.precision + self.precision.T) / 2
        else:
            matrix = jnp.diag(jnp.broadcast_to(self.precision, (k,)))
        if not intercept:
            mean, matrix = mean.map(lambda word: jnp.pad(word, (1, 0))), jnp.pad(matrix, (1, 0))
        if columns is not None:
            is_in = jnp.pad(columns, (1, 0), constant_values=True)
            mean, matrix = (
                zero_unless(is_in, mean),
                jnp.where(is_in[:, None] & is_in[None], matrix, 0),
            )
        weight, totals = Double.of(matrix[0, 0]), Double.of(matrix[0, 1:])
        centre = totals / weight[None] if intercept else totals
        unit = unit_for(jnp.sqrt(lax.stop_gradient(jnp.diagonal(matrix)[1:])))
        y_unit = unit_for(self.s + total(jnp.abs(mean.high[1:]) * unit))[None]
        slopes = mean[1:].map(lambda word: word * unit / y_unit)
        xx = Double.of(matrix[1:, 1:]) - totals[:, None] * centre[None]
        xx = xx.map(lambda word: word / unit[:, None] / unit[None, :])
        xy = total(xx * slopes[None, :])
        yy, level = total(xy * slopes)[None], (total(centre * mean[1:]) + mean[0])[None]
        # Imaginary rows were never rounded.
        x, y = (
            Columns.of(centre, unit, diagonal(xx.high), weight),
            Columns.of(level, y_unit, yy.high, weight),
        )
        x, y = (replace(c, magnitude=jnp.zeros_like(c.unit)) for c in (x, y))
        return Sums.of(weight, x, xx, y, xy, yy)


def as_prior(prior: Any) -> Prior:
    if not isinstance(prior, Prior):
        raise TypeError(
            "prior must be jaxreg.Reference(), jaxreg.GPrior(g) or "
            f"jaxreg.Conjugate(mean=, precision=, df=, s=). Got {prior!r}."
        )
    return prior


def _is_definite(matrix: Array) -> Array:
    return jnp.isfinite(checked_cholesky(lax.stop_gradient(matrix))).all()


def _is_positive(value: Any) -> Any:
    return (value > 0) & (value < np.inf)


def positive_scalar(name: str, value: ArrayLike) -> Array:
    (array,) = as_parameters(**{name: value})
    if array.ndim:
        raise ValueError(f"{name} must be a scalar. For several values, use jax.vmap.")
    _require_of_host(value, _is_positive(known(array)), f"{name} must be positive and finite.")
    return array


def _require_of_host(value: Any, holds: Any, message: str) -> None:
    """A JAX array may be a sampler's stray proposal, so a bad one fails the fit instead."""
    if not isinstance(value, jax.Array):
        require(holds, message, value=value if not is_traced(value) else None)


def _check_single(scalar: Array) -> None:
    if scalar.ndim:
        raise ValueError("This prior holds a batch of priors. Map over it with jax.vmap.")
