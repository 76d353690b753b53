"""Linear functions of the coefficients, and F tests of their values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import matmul, total
from jaxreg._arithmetic.triangular import norm
from jaxreg._distributions.multivariate_t import MultivariateT, squared_distance
from jaxreg._distributions.scaled_f import F
from jaxreg._distributions.student_t import StudentT
from jaxreg._distributions.univariate import evaluate
from jaxreg._inference.prediction import raise_if_blurred, status_of_answer
from jaxreg._inference.robust import Sandwich, fit_of, robust_contrast
from jaxreg._inputs.arrays import as_floats, as_numbers, known, require
from jaxreg._inputs.digits import in_two_words
from jaxreg._inputs.formula_fits import unwrapped
from jaxreg._inputs.frames import column_labels
from jaxreg._inputs.names import by_label, matched
from jaxreg._inputs.options import as_indices
from jaxreg._jax.records import is_traced, record, replace, show
from jaxreg._least_squares.accuracy import STANDARD_ERRORS, inexact
from jaxreg._model.batch import batched, nan_unless
from jaxreg._model.padding import sharing
from jaxreg._model.posterior import (
    Posterior,
    as_posterior,
    df_of,
    factor_of,
    has_estimates,
    n_coefficients,
    n_slopes_in,
    standard_effects,
    unit_factor,
    without_nan,
)
from jaxreg._report.table import tail_area


@record
class FTest:
    """`p_value` is the posterior mass outside the HPD region that passes through the value."""

    statistic: Float[Array, ""]
    df1: Float[Array, ""]
    df2: Float[Array, ""]
    p_value: Float[Array, ""]
    log_p_value: Float[Array, ""]

    def __repr__(self) -> str:
        return show(self, "statistic", "df1", "df2", "_p_value_")

    @property
    def _p_value_(self) -> Any:
        p = np.exp(np.asarray(self.log_p_value, float))
        return tail_area(float(p)) if not p.ndim and p < 1e-300 else p


def contrast(post: Posterior | Sandwich, L: ArrayLike) -> MultivariateT:
    """The posterior of `L @ β`: `T_df(Lβ̂, s² L V L')`.

    Rows of the identity give the marginal of a subset.

    Args:
        post: a fit, a batch of them, or the result of `sandwich`.
        L: `(r, k)` with independent rows, or `(k,)` for one. A frame is matched by name.

    >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
    >>> print(jaxreg.contrast(post, [0, 1]).marginals.sf(1.0).round(3))  # P(slope > 1)
    [0.934]
    """
    post = unwrapped(post)
    fit = as_posterior(fit_of(post))
    law, is_blurred = _contrast(fit, *_as_contrasts(L, fit))
    raise_if_blurred(is_blurred)
    return robust_contrast(post, law) if isinstance(post, Sandwich) else law


def each_contrast(post: Posterior, L: np.ndarray, constants: np.ndarray) -> StudentT:
    """Each row of `L @ β - constants` by itself, so the rows may depend on each other."""
    law = _contrast(post, in_two_words(L, post.s.dtype), None, np.True_)[0].marginals
    return replace(shifted(law, constants), scale=nan_unless(~np.isnan(constants), law.scale))


def shifted(law: Any, constants: np.ndarray) -> Any:
    """The distribution of one fit's contrasts, less these."""
    return replace(law, loc=law.loc - constants.astype(law.loc.dtype)) if constants.any() else law


def f_test(
    post: Posterior | Sandwich,
    *,
    indices: Sequence[int] | None = None,
    L: ArrayLike | None = None,
    value: ArrayLike = 0.0,
) -> FTest:
    """Test `β[indices] = value`, or `L @ β = value`. With neither, test all the slopes.

    The statistic is `d' (L V L')⁻¹ d / (r s²)`, where `d = Lβ̂ - value` has `r` entries.

    Args:
        post: a fit, a batch of them, or the result of `sandwich`.
        indices: of coefficients. Any intercept is 0.
        L: as for `contrast`, in place of `indices`.
        value: one number, or `(r,)`.

    >>> jaxreg.f_test(jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5]))
    FTest(statistic=36.125, df1=1, df2=2, p_value=0.026583)
    """
    post = unwrapped(post)
    robust, post = post if isinstance(post, Sandwich) else None, as_posterior(fit_of(post))
    k = n_coefficients(post)
    if indices is not None and L is not None:
        raise TypeError("Give indices or L, not both.")
    if L is None:
        chosen = range(post.intercept, k) if indices is None else as_indices(indices, k, "indices")
        if not chosen:
            raise ValueError("There is nothing to test. Give some indices, as in indices=[0].")
        if indices is None and isinstance(value, int | float) and value == 0 and not robust:
            return judged(_overall_ratio(post))
        L = np.eye(k)[list(chosen)]
    (rows, eps, independent), (target,) = _as_contrasts(L, post), as_floats(value=value)
    if target.shape not in ((), rows.high.shape[:1]):
        raise ValueError(
            f"value must be one number, or of shape ({len(rows.high)},). Got {target.shape}."
        )
    require(abs(known(target)) < np.inf, "value must be finite.", value=target)
    if not robust:
        return judged(_ratio(post, rows, eps, independent, target))
    test = judged(_robust_ratio(robust, _contrast(post, rows, eps, independent)[0], target))
    if is_traced(test) or test.df1.ndim or not (robust.ok and math.isnan(test.statistic)):
        return test
    if robust.kind == "clusters" and test.df1 > test.df2:
        raise ValueError(
            f"{test.df2 + 1:g} clusters can test at most {test.df2:g} restrictions at once, not "
            f"{test.df1:g}. Test fewer, with indices= or L=."
        )
    if not math.isnan(_ratio(post, rows, eps, independent, target).statistic):
        raise ValueError(
            "The sandwich has no spread in some combination of these restrictions, as when they "
            "test the clusters' own effects. Leave those out of the test, or test the fit itself."
        )
    return test


def overall_test(result: Posterior | Sandwich) -> FTest:
    """Like `f_test(result)`, but NaN where a sandwich cannot test them all at once."""
    if not isinstance(result, Sandwich):
        return f_test(result)
    post = result.fit
    law = _contrast(post, *_as_contrasts(np.eye(n_coefficients(post))[post.intercept :], post))[0]
    return judged(_robust_ratio(result, law, np.zeros((), post.s.dtype)))


class Ratio(NamedTuple):
    """An F test, short of its tail area."""

    statistic: Array
    law: F
    df2: Array  # NaN if the fit failed


def judged(ratio: Ratio) -> FTest:
    p_values = evaluate(ratio.law, "_p_value", ratio.statistic)
    return FTest(ratio.statistic, ratio.law.df1, ratio.df2, *p_values)


def ratio_of(post: Posterior, square: Array, df1: Any) -> Ratio:
    """From squared distances in units of `s`, each over `df1` dimensions."""
    return _as_ratio(post.ok, square, jnp.asarray(df1, square.dtype), df_of(post), post.df)


def _as_ratio(ok: Array, square: Array, df1: Array, safe_df2: Array, df2: Array) -> Ratio:
    statistic = nan_unless(ok & (df1 > 0), square / jnp.maximum(df1, 1))
    return Ratio(statistic, F._of(df1=df1, df2=safe_df2), df2)


@jax.jit
def _robust_ratio(robust: Sandwich, law: MultivariateT, value: Array) -> Ratio:
    rank = (law.factor != 0).any(-1).sum(-1, law.loc.dtype)
    law = robust_contrast(robust, law)
    square, *_, valid = squared_distance(
        law, jnp.broadcast_to(value.astype(rank.dtype), law.loc.shape)
    )
    has_enough = robust.kind != "clusters" or rank <= law.df
    return _as_ratio(valid & has_enough, square, rank, law.df, robust.df)


def _as_contrasts(L: Any, post: Posterior) -> tuple[Double, Array | None, Any]:
    """Its rows, the `eps` of any rounding that they have had, and whether they are independent."""
    L = matched(L, post.names, "L") if column_labels(L) else by_label(L, post.names, "L")
    k, dtype, rows = n_coefficients(post), post.s.dtype, as_numbers(L, "L")
    if np.ndim(rows) not in (1, 2) or rows.shape[-1] != k or not rows.size:
        raise ValueError(
            f"L must have shape (r, {k}): a column for each coefficient, with any intercept "
            f"first. Got {np.shape(rows)}."
        )
    rows = known(rows.reshape(-1, k))
    require(abs(rows) < np.inf, "L must be finite.")
    message = "The rows of L are linearly dependent. Drop the rows that the others imply."
    eps = np.finfo(np.float32).eps.astype(dtype) if rows.dtype == np.float32 else None
    given = rows if rows.dtype in (np.float32, np.float64) else rows.astype(float)
    independent = len(rows) <= k and _has_full_rank(given, jnp if is_traced(given) else np)
    require(independent, message)
    return in_two_words(given, dtype), eps, independent


def _has_full_rank(L: Any, xp: Any) -> Any:
    """Whatever the units of the rows or of the coefficients. `xp` is NumPy or `jax.numpy`."""
    L = L if xp is np else jax.lax.stop_gradient(L)
    for axis in (1, 0, 1):
        size = abs(L).max(axis, keepdims=True)
        L = L / xp.where(size > 0, size, 1)
    singular_values = xp.linalg.svd(L, compute_uv=False)
    return singular_values[-1] > singular_values[0] * L.shape[1] * xp.finfo(L.dtype).eps


def _linear(
    post: Posterior, L: Double, eps: Array | None, independent: Array
) -> tuple[MultivariateT, Array | None]:
    """Also whether the rounding of `L` has blurred it."""
    valid = has_estimates(post) & independent
    post, fit = without_nan(post), factor_of(post)
    loc, factor = total(L.high * post.coef[None]), matmul(L.high, unit_factor(post))
    if post.intercept:  # rows near the data cancel less when measured from its centre
        constant = L.high[:, :1]
        moved = (L[:, 1:] - fit.centre[None] * L[:, :1]).value
        terms = jnp.column_stack([constant * fit.level.value, moved * post.coef[None, 1:]])
        near = jnp.column_stack(
            [constant * jnp.sqrt(fit.level_variance), matmul(moved, fit.inverse.T)]
        )
        is_near = total(abs(moved) * post.se[None, 1:]) < total(abs(L.high) * post.se[None])
        cancels_less = total(abs(terms)) <= 2 * total(abs(L.high * post.coef[None]))
        loc, factor = (
            jnp.where(is_near & cancels_less, total(terms), loc),
            jnp.where(is_near[:, None], near, factor),
        )
    is_blurred = None
    if eps is not None:
        steps = jnp.where(inexact(L.high), L.high, 0) * (jnp.abs(post.coef) + post.se)[None]
        allowed = STANDARD_ERRORS * post.s * norm(factor) + eps * jnp.abs(loc)
        is_blurred = post.ok & (eps / 4 * norm(steps) > allowed).any()
        valid &= ~is_blurred
    loc, factor = nan_unless(valid, (loc, post.s * factor))
    status = status_of_answer(post, is_blurred)
    return MultivariateT._of(df_of(post), loc, factor, status=status), is_blurred


_contrast = batched(_linear)


@batched
def _ratio(
    post: Posterior, L: Double, eps: Array | None, independent: Array, value: Array
) -> Ratio:
    value = jnp.broadcast_to(value.astype(post.s.dtype), len(L.high))
    square, _, rank, valid = squared_distance(_linear(post, L, eps, independent)[0], value)
    return ratio_of(post, nan_unless(valid, square), rank)


@sharing
@batched
def _overall_ratio(post: Posterior) -> Ratio:
    return ratio_of(
        post, total(standard_effects(post, factor_of(post).effects) ** 2), n_slopes_in(post)
    )
