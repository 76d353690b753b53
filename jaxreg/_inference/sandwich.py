"""Errors that survive uneven or dependent noise.

Every kind of `M` is `U'U` for some rows `U` made from the scores, so only its root is ever used.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jaxreg._arithmetic.reductions import matmul
from jaxreg._arithmetic.triangular import norm, root_or_zero
from jaxreg._inference.own_rows import Own, on_own_rows
from jaxreg._inference.projection import coordinates, map_rows
from jaxreg._inference.robust import Sandwich, widened
from jaxreg._inputs.frames import check_row_labels
from jaxreg._inputs.labels import numbered
from jaxreg._inputs.options import as_count
from jaxreg._jax.elementwise import anywhere
from jaxreg._jax.records import is_traced
from jaxreg._least_squares.factor import Factor
from jaxreg._least_squares.gram import checked_root
from jaxreg._least_squares.status import Status, first_fault
from jaxreg._model.batch import nan_unless
from jaxreg._model.diagnosis import FitError, raise_unless_ok
from jaxreg._model.posterior import Posterior, as_reference, df_of, unit_factor

# The power of `1 - leverage` that divides each squared residual.
_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}
MESSAGES = {
    Status.NON_FINITE: "A row that counts has no cluster. Fill its label in, or fit without it.",
    Status.TOO_FEW_ROWS: "There must be at least two clusters among the rows that count.",
    Status.RANK_DEFICIENT: (
        "A row has leverage 1, so its residual says nothing of its variance, and HC2 and HC3 would "
        'divide by 0. Fit without that row and the column that singles it out, or use kind="HC1".'
    ),
}


def sandwich(
    post: Posterior,
    X: ArrayLike,
    y: ArrayLike,
    *,
    kind: str | None = None,
    clusters: ArrayLike | None = None,
    lags: int | None = None,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Sandwich:
    """The fit's coefficients, with errors that do not assume even, independent noise.

    The result has `coef`, `se`, `df`, `t`, `p_values`, `log_p_values`, `interval(level)` and
    `status`. `summary`, `f_test`, `contrast`, `predict_mean` and `plot.forest` take it.

    Args:
        post: a fit under the reference prior, or a batch of them.
        X, y, weights, mask: exactly as `fit` had them.
        kind: `"HC0"` to `"HC3"`, for uneven variances. It is `"HC3"` if nothing else is given.
        clusters: a label of any type for each row, for errors that are dependent within clusters.
            With `G` clusters there are `G - 1` df.
        lags: for Newey and West's estimate, with the rows in the order of time.

    >>> x, y = [1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0]
    >>> print(np.array(jaxreg.sandwich(jaxreg.fit(x, y), x, y).se).round(3))
    [1.001 0.308]
    """
    post = as_reference(post, "sandwich")
    if sum(option is not None for option in (kind, clusters, lags)) > 1:
        raise TypeError('Give one of kind=, clusters= and lags=, as in kind="HC1".')
    labels, size = None, 0
    if clusters is not None:
        check_row_labels(X=X, y=y, clusters=clusters)
        (labels, size), kind = numbered(clusters, np.shape(y)[0], "clusters"), "clusters"
    elif lags is not None:
        if is_traced(lags):
            raise TypeError("lags must be fixed beforehand, not traced.")
        size = 0 if lags == 0 else as_count(lags, "lags", np.shape(y)[0] - 1)
        kind = f"Newey and West, {size} lags"
    elif (kind := "HC3" if kind is None else kind) not in _POWERS:
        raise ValueError(f'kind must be "HC0", "HC1", "HC2" or "HC3". Got {kind!r}.')
    coef, se, df, status, root, noise = on_own_rows(
        _of_kind(kind, size), post, X, y, weights, mask, extra=labels
    )
    if not is_traced(status) and not status.ndim and status:
        raise_unless_ok(post)
        raise FitError(Status(int(status)), MESSAGES[Status(int(status))])
    return Sandwich(coef, se, nan_unless(status == 0, df), status, post, df, root, noise, kind)


@functools.cache
def _of_kind(kind: str, size: int) -> Callable[[Own, Any], Any]:
    """One function for each, so that its program is kept."""
    return functools.partial(_sandwich, kind=kind, size=size)


def _sandwich(own: Own, labels: Array | None, kind: str, size: int) -> tuple[Array, ...]:
    post, counts, power = own.post, own.weights != 0, _POWERS.get(kind, 0)
    n, df, s = post.moments.count, df_of(post), jnp.where(post.ok, post.s, 1)
    # Weighted, over `s` and over the slack to that power.
    e = own.rows.standardized * jnp.sqrt(own.rows.slack) ** (1 - power) * own.rows.root_weight
    scores = functools.partial(
        map_rows, functools.partial(_scores, intercept=post.intercept), own.factor, own.X
    )
    U = scores(e)
    faults = {
        Status.NON_FINITE: ~own.valid,
        Status.RANK_DEFICIENT: bool(power) and (counts & ~own.rows.removable).any(),
    }
    inflation, eps = n / df if kind == "HC1" else 1, float(jnp.finfo(s.dtype).eps)
    noise = jnp.full_like(s, max(1000 * eps, eps**0.5 / 10))
    if labels is not None:
        faults[Status.NON_FINITE] |= (counts & (labels < 0)).any()
        # The scores would add up to zero but for rounding, which could pass for a cluster's spread.
        gap = lax.stop_gradient(U).sum(0)

        def refined(U: Array) -> Array:
            return U - lax.stop_gradient(scores(matmul(scores(own.weights), gap[:, None])[:, 0]))

        U = lax.cond(anywhere(4 * norm(gap) > noise), refined, lambda U: U, U)
        U, G = _cluster_totals(U, jnp.where(counts, labels, -1), size)
        faults[Status.TOO_FEW_ROWS] = G < 2
        noise = jnp.maximum(noise, 4 * norm(lax.stop_gradient(U).sum(0)))
        inflation, df = G / jnp.maximum(G - 1, 1) * (n - 1) / df, jnp.maximum(G - 1, 1)
    elif kind not in _POWERS:
        U = _moving_totals(U, counts, size)
    root = _root_of_products(U).T * jnp.sqrt(inflation)
    status = jnp.where(post.ok, first_fault(faults), post.status)
    factor, is_sound = widened(unit_factor(post), root, noise)
    coef, se = nan_unless(status == 0, (post.coef, nan_unless(is_sound, s * norm(factor))))
    return coef, se, df, status, root, noise


def _scores(factor: Factor, X: Array, e: Array, intercept: bool) -> Float[Array, "n k"]:
    basis = coordinates(factor, X)
    if intercept:
        level = jnp.broadcast_to(root_or_zero(factor.level_variance), e.shape)
        basis = jnp.column_stack([level, basis])
    return jnp.where(e[:, None] != 0, basis, 0) * e[:, None]


def _cluster_totals(U: Array, labels: Array, size: int) -> tuple[Array, Array]:
    """And how many clusters have a row. A label of -1 is no cluster."""
    labels = jnp.where(labels < 0, size, labels)
    totals = jnp.zeros((size, U.shape[1]), U.dtype).at[labels].add(U, mode="drop")
    return totals, jnp.zeros(size, bool).at[labels].set(True, mode="drop").sum(dtype=U.dtype)


def _moving_totals(U: Array, counts: Array, lags: int) -> Array:
    """Bartlett's weights are how often two rows fall within one run of `lags + 1`."""
    places = jnp.where(counts, jnp.cumsum(counts, dtype=np.int32) - 1, len(U))
    U = jnp.pad(jnp.zeros_like(U).at[places].add(U, mode="drop"), ((0, lags), (0, 0)))
    totals, span, done = jnp.zeros_like(U), U, 0
    for bit in range((lags + 1).bit_length()):  # from runs of 1, 2, 4, ..., with no subtraction
        if (lags + 1) >> bit & 1:
            totals, done = totals + jnp.pad(span, ((done, 0), (0, 0)))[: len(U)], done + 2**bit
        span += jnp.pad(span, ((2**bit, 0), (0, 0)))[: len(U)]
    return totals / (lags + 1) ** 0.5


@jax.custom_jvp
def _root_of_products(U: Float[Array, "r k"]) -> Float[Array, "k k"]:
    """`R` with `R'R = U'U`: Cholesky's where an error bound allows, or else Householder's."""
    products = matmul(U.T, U)
    is_out = jnp.diagonal(products) == 0  # which would otherwise make them singular
    lower, _, holds = checked_root(products + jnp.diag(is_out.astype(U.dtype)), len(U))
    lower = jnp.where(is_out[None], 0, lower)

    def by_reflections() -> Array:
        return jnp.linalg.qr(jnp.pad(U, ((0, U.shape[1]), (0, 0))), mode="r")

    return lax.cond(anywhere(~holds), by_reflections, lambda: lower.T)


@_root_of_products.defjvp
def _root_rule(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Not triangular, but right for whatever depends on `R'R` alone, even if that is singular."""
    root = _root_of_products(*primals)
    with jax.default_matmul_precision("highest"):
        return root, jnp.linalg.pinv(root).T @ (primals[0].T @ tangents[0])
