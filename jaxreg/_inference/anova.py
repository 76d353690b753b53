"""The sequential analysis of variance."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxreg._inference.hypotheses import Ratio, judged, ratio_of
from jaxreg._inputs.options import as_indices
from jaxreg._jax.records import record, static
from jaxreg._model.batch import batched, nan_unless
from jaxreg._model.padding import Padding, sharing
from jaxreg._model.posterior import (
    Posterior,
    as_reference,
    factor_of,
    has_estimates,
    n_coefficients,
    n_predictors,
    refactored,
    standard_effects,
)
from jaxreg._report.table import Table, Tabular, long_form

type Terms = tuple[tuple[int, ...], ...]


@record
class Anova(Tabular):
    """The deviance that each term explains, after those before it."""

    df: Float[Array, " terms"]
    sum_sq: Float[Array, " terms"]
    statistic: Float[Array, " terms"]
    p_value: Float[Array, " terms"]
    log_p_value: Float[Array, " terms"]
    residual_df: Float[Array, ""]
    residual_sum_sq: Float[Array, ""]
    total_sum_sq: Float[Array, ""]
    """About the mean, or about zero if there is no intercept."""
    terms: Terms = static()
    intercept: bool = static()
    names: tuple[str, ...] | None = static()
    """Of the coefficients, if they had any."""
    term_names: tuple[str, ...] | None = static()
    """Of a formula's terms."""

    def table(self, names: Sequence[str] | None = None) -> Table:
        """With a name for each term.

        Args:
            names: one for each term. By default they come from the fit's columns.

        >>> post = jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 6.5])
        >>> print(*jaxreg.anova(post).table(["dose"])["term"])
        dose Residual Total
        """
        if names is None:
            names = self.term_names or [
                " + ".join(
                    self.names[j] if self.names else f"x{j + 1 - self.intercept}" for j in term
                )
                for term in self.terms
            ]
        if len(names) != len(self.terms):
            raise ValueError(f"names must have {len(self.terms)} entries, one a term.")

        def column(terms: Any, residual: Any = np.nan, total: Any = np.nan) -> np.ndarray:
            below = np.stack(np.broadcast_arrays(residual, total, self.residual_df)[:2], axis=-1)
            return np.concatenate([terms, below], axis=-1)

        df = column(self.df, self.residual_df)
        sum_sq = column(self.sum_sq, self.residual_sum_sq, self.total_sum_sq)
        columns = {"df": df, "sum_sq": sum_sq, "mean_sq": sum_sq / np.where(df > 0, df, np.nan)}
        columns |= {
            "F": column(self.statistic),
            "p": np.exp(column(self.log_p_value).astype(float)),
        }
        labels = [*map(str, names), "Residual", "Total"]
        rows = long_form(np.shape(self.residual_df), "term", labels, **columns)
        return Table("Sequential analysis of variance", rows, tails=["p"])


def anova(post: Any, *, terms: Sequence[Sequence[int]] | None = None) -> Anova:
    """Add the terms in order, and test each against the full model's residual, as R does.

    The intercept, and any slope that is in no term, are in the model from the start.

    Args:
        post: a fit under the reference prior, or a batch of them.
        terms: groups of coefficient indices. By default each slope is one, and a formula's fit has
            its own.

    >>> print(jaxreg.anova(jaxreg.fit([1, 2, 3, 4], [1.0, 3.5, 4.0, 7.0])))
    Sequential analysis of variance
    <BLANKLINE>
    term      df  sum_sq  mean_sq      F       p
    x1         1   17.11    17.11  31.84  0.0300
    Residual   2   1.075   0.5375      -       -
    Total      -   18.19        -      -       -
    """
    own = getattr(post, "terms", {}) if terms is None else {}
    post = as_reference(post, "anova")
    if terms is None:
        terms = list(own.values()) or [[j] for j in range(post.intercept, n_coefficients(post))]
    if not isinstance(terms, Sequence | np.ndarray):
        raise TypeError("terms must be groups of coefficient indices, as in [[1], [2, 3]].")
    groups = tuple(as_indices(term, n_coefficients(post), "A term") for term in terms)
    listed = as_indices([*term for term in groups], n_coefficients(post), "terms")
    if post.intercept and 0 in listed:
        raise ValueError("Index 0 is the intercept, which is no term. The slopes start at 1.")
    if not all(groups):
        raise ValueError("Every term needs at least one index, as in terms=[[1], [2, 3]].")
    slopes = [j - post.intercept for j in listed]
    order = sorted(set(range(n_predictors(post))) - set(slopes)) + slopes
    owner = np.full(len(order), len(groups), np.int32)
    owner[len(order) - len(slopes) :] = np.repeat(range(len(groups)), list(map(len, groups)))
    layout = Layout(np.zeros(len(groups), post.s.dtype), owner)
    ratio, sum_sq, residual, total = (
        _in_their_own_order(post, layout, None)
        if order == sorted(order)
        else _sums_of_squares(post, layout, tuple(order))
    )
    test = judged(ratio)
    return Anova(
        df=test.df1,
        sum_sq=sum_sq,
        statistic=test.statistic,
        p_value=test.p_value,
        log_p_value=test.log_p_value,
        residual_df=test.df2,
        residual_sum_sq=residual,
        total_sum_sq=total,
        terms=groups,
        intercept=post.intercept,
        names=post.names,
        term_names=tuple(own) or None,
    )


class Layout(NamedTuple):
    zeros: Float[Array | np.ndarray, " terms"]
    owner: Int[Array | np.ndarray, " p"]  # each slope's term, in the order that they enter


@functools.partial(batched, static=(2,))
def _sums_of_squares(
    post: Posterior, layout: Layout, order: tuple[int, ...] | None
) -> tuple[Ratio, Array, Array, Array]:
    """The terms' tests and sums, the residual's sum, and the total."""
    effects = (factor_of(post) if order is None else refactored(post, list(order))).effects
    columns = post.columns if order is None else post.columns[np.array(order)]

    def by_term(values: Array) -> Array:
        return jnp.asarray(layout.zeros).at[layout.owner].add(values**2, mode="drop")

    sizes, residual = by_term(columns.astype(effects.dtype)), post.df * post.s**2
    return (
        ratio_of(post, by_term(standard_effects(post, effects)), sizes),
        nan_unless(has_estimates(post), by_term(effects)),
        residual,
        residual + (effects**2).sum(),
    )


def _padded(padding: Padding, layout: Layout) -> Layout:
    return Layout(padding.grown(layout.zeros, "n"), padding.grown(layout.owner, "p"))


_in_their_own_order = sharing(_sums_of_squares, _padded, static=(2,))
