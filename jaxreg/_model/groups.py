"""A regression for each group of rows in a long table."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxreg._inputs.arrays import as_numbers, known
from jaxreg._inputs.data import Given, Labels, as_given
from jaxreg._inputs.frames import check_row_labels
from jaxreg._inputs.options import as_count, as_flag
from jaxreg._jax.records import is_traced
from jaxreg._model.fit import REFERENCE, as_columns, check_not_empty
from jaxreg._model.group_sums import group_sums
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior, as_prior
from jaxreg._model.table import Digits, Table, as_table, mask_of, of_each_response, posteriors
from jaxreg._report.table import listing

MAX_MEMBER_NUMBERS = 2_000_000_000  # in the `p × p` sums of all of a batch's members
_NUMBER_THEM = (
    "Number the groups from 0, as with names, groups = np.unique(labels, return_inverse=True)."
)


def fit_groups(
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike,
    *,
    size: int | None = None,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    columns: ArrayLike | str | None = None,
    prior: Prior = REFERENCE,
) -> Posterior:
    """A batch whose member `g` is the fit to the rows where `groups == g`.

    The rows may come in any order, and the groups be of any sizes. An empty or singular group fails
    alone, with its `status`. If `y` is `(n, m)`, the batch is `(size, m)`.

    Args:
        X, y: the rows of all the groups, shaped as for `fit`.
        groups: `(n,)` whole numbers from 0 to `size - 1`. Any other is an error, unless its row is
            out. If they are traced, it makes every member NaN.
        size: how many groups there are. By default, one more than the largest label. Traced
            labels need it.
        intercept, weights, mask, columns, prior: as for `fit`.

    >>> x, y = [1, 1, 2, 2, 3, 3], [1.0, 9.0, 2.5, 7.5, 3.0, 5.0]
    >>> print(jaxreg.fit_groups(x, y, [0, 1, 0, 1, 0, 1]).coef[:, 1].round(3))
    [ 1. -2.]
    """
    check_row_labels(y=y, groups=groups)
    check_row_labels(X=X, groups=groups)
    given = as_given(X, y, weights, mask)
    labels, size = _as_groups(groups, size, given)
    return in_groups(given, labels, size, as_prior(prior), as_flag(intercept, "intercept"), columns)


def in_groups(
    given: Given, groups: Any, size: int, prior: Prior, intercept: bool, columns: Any
) -> Posterior:
    """`fit_groups`, of checked arguments."""
    prior, columns = for_members(given, size, prior, intercept, columns)
    table, digits = as_table(given)
    if not len(groups):  # one row that is out, so that every member has its status
        table = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape[1:]), leaf.dtype), table)
        table, groups = table._replace(weights=np.zeros(1, given.dtype)), np.zeros(1, np.int32)
    posts = _fit_groups(table, digits, groups, prior, columns, size, intercept)
    return posts._labelled(Labels(given.labels.predictors))


def for_members(
    given: Given, members: int, prior: Prior, intercept: bool, columns: Any
) -> tuple[Prior, Any]:
    """The prior and the columns, matched to the table. Too many members are refused."""
    p, names = given.rows.X.shape[1], given.labels.predictors
    check_not_empty(p, intercept)
    members *= given.rows.y.shape[1] if given.rows.y.ndim == 2 else 1
    if members * (p + 4) ** 2 > MAX_MEMBER_NUMBERS:
        raise ValueError(
            f"{members:,} regressions on {p:,} predictors are past the limit of "
            f"{MAX_MEMBER_NUMBERS // (p + 4) ** 2:,}. Fit a part of the table at a time. If these "
            f"are groups with few labels but large ones: {_NUMBER_THEM}"
        )
    prior = prior._matched(names, intercept)
    return prior, as_columns(columns, p, names, prior)


@functools.partial(jax.jit, static_argnums=(5, 6))
def _fit_groups(
    table: Table,
    digits: tuple,
    groups: Array,
    prior: Prior,
    columns: Any,
    size: int,
    intercept: bool,
) -> Posterior:
    def of_response(table: Table, digits: Digits, groups: Array, prior: Prior, columns: Any) -> Any:
        found = group_sums(table, digits, groups, size, mask_of(columns))
        return posteriors(*found, prior, intercept, columns)[0]

    return of_each_response(of_response, table, digits, groups, prior, columns)


def _as_groups(groups: Any, size: Any, given: Given) -> tuple[Any, int]:
    """As int32, with -1 for a label that is not valid."""
    try:
        labels = known(as_numbers(groups, "groups"))
    except TypeError:
        raise TypeError(
            f"groups must be whole numbers. {_NUMBER_THEM} Or use jaxreg.formula.fit with by=."
        ) from None
    n, xp = len(given.rows.X), jnp if is_traced(labels) else np
    if labels.shape != (n,):
        raise ValueError(
            f"groups must have a label for each row, so shape ({n},). Got {labels.shape}."
        )
    if is_traced(size) or (size is None and xp is jnp):
        raise TypeError(
            "Traced groups need their number, fixed beforehand, as in "
            "jax.jit(functools.partial(jaxreg.fit_groups, size=50))."
        )
    labels = labels.astype(np.int32) if labels.dtype == bool else labels
    is_valid = (
        labels >= 0 if labels.dtype.kind in "iu" else (labels >= 0) & (xp.floor(labels) == labels)
    )
    weights = None if is_traced(given.rows[2:4]) else given.rows.row_weights(np)
    counts = np.True_ if weights is None else weights.any(tuple(range(1, weights.ndim)))
    if size is None:
        size = int(np.max(labels, where=is_valid & counts & (labels < np.inf), initial=0)) + 1
    size = as_count(size, "size")
    is_valid &= labels <= min(
        size - 1, np.iinfo(labels.dtype).max if labels.dtype.kind in "iu" else size
    )
    if xp is np and not is_traced(given.rows[2:4]) and (is_bad := ~is_valid & counts).any():
        rows = np.flatnonzero(is_bad)
        raise ValueError(
            f"groups must be whole numbers from 0 to {size - 1}, but has {labels[rows[0]]} among "
            f"the labels of {listing(rows.tolist(), 'row')}. {_NUMBER_THEM} To leave rows out, "
            "use mask=."
        )
    return xp.where(is_valid, xp.where(is_valid, labels, 0).astype(np.int32), -1), size
