"""Many candidate columns, each tested as if it alone were added to a fit.

A candidate `z` is regressed on the fit's columns and on its residuals `e`. The part of `z` along
`e`, and the part that is left, give the new coefficient and the new RSS with nothing subtracted.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import matmul, total
from jaxreg._inference.own_rows import Own, on_own_rows
from jaxreg._inference.projection import centred
from jaxreg._inputs.data import Data, as_given
from jaxreg._inputs.frames import Names, column_names
from jaxreg._inputs.names import matched
from jaxreg._jax.chunks import in_chunks_under_vmap
from jaxreg._jax.elementwise import anywhere
from jaxreg._jax.records import is_traced, record, replace, show, static
from jaxreg._least_squares import accuracy, tuning
from jaxreg._least_squares.problem import Rows, Solution
from jaxreg._least_squares.solve import solve
from jaxreg._least_squares.status import Status
from jaxreg._model.batch import compiled, each_member, nan_unless
from jaxreg._model.marginals import Marginals
from jaxreg._model.posterior import (
    Posterior,
    as_reference,
    df_of,
    factor_of,
    labels_of,
    mask_of_columns,
    sums_of,
)
from jaxreg._model.reduction import posed, tally


@record
class Added(Marginals):
    """For each of `c` candidates, its coefficient in the model that has it too."""

    coef: Float[Array, " c"]
    se: Float[Array, " c"]
    df: Float[Array, ""]
    status: Int[Array, " c"]
    """`RANK_DEFICIENT` for a candidate that the model's columns already span."""
    _df: Float[Array, ""]
    names: Names | None = static()

    def __repr__(self) -> str:
        return show(self, "coef", "se", "df")


def added(
    post: Posterior,
    X: ArrayLike,
    y: ArrayLike,
    candidates: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Added:
    """Test each candidate column as if it alone were added to the model, with no refitting.

    The result has `coef`, `se`, `df`, `t`, `p_values`, `log_p_values`, `interval(level)`, `status`
    and `names`. A candidate that holds NaN, or that the model's columns span, fails alone.

    Args:
        post: a fit under the reference prior. With `m` responses, the result is `(m, c)`.
        X, y, weights, mask: exactly as `fit` had them.
        candidates: `(n, c)`, or `(n,)` for one.

    >>> x, y = [1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0]
    >>> print(jaxreg.added(jaxreg.fit(x, y), x, y, [0, 1, 0, 1, 1]).coef.round(3))
    [1.]
    """
    post = as_reference(post, "added")
    residuals, w = on_own_rows(_residuals, post, X, y, weights, mask)
    X = matched(X, labels_of(post).predictors, "X")
    try:
        given = as_given(X, candidates)._replace(dtype=post.s.dtype)
    except (TypeError, ValueError) as error:
        raise type(error)(f"The candidates are checked as a y would be. {error}") from None
    is_shared = all(own is None or np.ndim(own) < 2 for own in (weights, mask))
    if not is_traced(w):  # so that rows that are out play no part in choosing an origin
        counts: Any = np.asarray(w).reshape(-1, w.shape[-1]).any(0)
        given = given._replace(rows=given.rows._replace(mask=counts))
    data = given.rounded(shift=post.intercept)._replace(mask=None)
    is_plain = weights is None and mask is None
    return replace(
        _added(post, data, residuals, None if is_plain else w, is_shared),
        names=column_names(candidates),
    )


def _residuals(own: Own, _: None) -> tuple[Array, Array]:
    """The rounding of the slopes does no harm, since it comes out with the columns."""
    post, factor, counts = own.post, own.factor, own.weights != 0

    def in_double_words() -> Array:
        X, y = jnp.where(counts[:, None], own.X, 0), jnp.where(counts, own.y, 0)
        fitted = total((Double.of(X) - factor.centre[None]) * factor.slopes[None])
        return (Double.of(y) - factor.level[None] - fitted).value

    holds = accuracy.residuals_hold(factor, sums_of(post), post.s, post.intercept)
    residuals = lax.cond(anywhere(post.ok & ~holds), in_double_words, lambda: own.rows.residual)
    return nan_unless(own.valid, jnp.where(counts, residuals, 0)), own.weights


@functools.partial(compiled, static=(4,))
def _added(
    post: Posterior, data: Data, residuals: Array, weights: Array | None, is_shared: bool
) -> Added:
    data, batch = data._replace(y=data.y.reshape(len(data.X), -1)), post.status.shape

    def alone(one: Posterior, own: tuple[Array, Any]) -> tuple[Array, ...]:
        return in_chunks_under_vmap(_one_response, tuning.CPU.chunk)(one, data, *own)

    if is_shared and sums_of(post).weight.high.shape == (1,) and batch[0] > 2:
        coef, se, status = _many_responses(
            post, data, residuals, None if weights is None else weights[0]
        )
    else:
        coef, se, status = each_member(alone, batch, post, (residuals, weights))
    status = jnp.where(post.ok[..., None], status, post.status[..., None])
    df = jnp.broadcast_to(df_of(post) - 1, batch)
    coef, se = nan_unless(status == Status.OK, (coef, se))
    return Added(coef, se, nan_unless(post.ok, df), status, jnp.where(df > 0, df, 1), None)


def _regressed(
    post: Posterior, data: Data, weights: Array | None, residuals: Array | None
) -> Solution:
    """Each candidate on the fit's columns, and then on the residuals if they are given."""
    X, columns, (of_X, of_z) = data.X, mask_of_columns(post), data.digits or (None, None)
    if residuals is not None:
        X = jnp.column_stack([X, residuals])
        columns = None if columns is None else jnp.append(columns, True)
        of_X = of_X and of_X._replace(
            origin=of_X.origin.map(lambda word: jnp.pad(word, (0, 1))),
            eps=jnp.append(of_X.eps, jnp.finfo(X.dtype).eps),
        )

    def of_one(z: Array, of_z: Any) -> Solution:
        rows = Rows(X, z, weights, of_X, jax.tree.map(lambda leaf: leaf[None], of_z), True)
        problem = posed(rows, tally(rows)[0], post.intercept, columns, None)
        return solve(replace(problem, is_candidate=True))

    found = jax.vmap(of_one, (1, 0))(data.y, of_z)
    # As a response, a constant is `IMPRECISE` in float32. As a column, the intercept spans it.
    is_constant = (found.status == Status.IMPRECISE) & (found.sums.y.square[:, 0] == 0)
    status = jnp.where(is_constant & post.intercept, jnp.int8(Status.RANK_DEFICIENT), found.status)
    return replace(found, status=status)


def _one_response(
    post: Posterior, data: Data, residuals: Array, weights: Array | None
) -> tuple[Array, ...]:
    found = _regressed(post, data, weights, jnp.where(post.ok, residuals, 0))
    ok, sums, factor = found.status == Status.OK, found.sums, found.factor
    effect = factor.slopes[:, -1] / factor.inverse[:, -1, -1]  # unlike `effects`, it is refined
    along = jnp.where(ok, effect * sums.y.unit[:, 0], 1)
    left = jnp.where(ok, found.estimates.s, 1) * jnp.sqrt(jnp.maximum(df_of(post) - 1, 1))
    size = jnp.hypot(along, left)
    # An exact fit of the candidate: by the columns alone, or else only with the residuals' help.
    needs_them = effect**2 > 1e4 * jax.vmap(
        lambda s, f: f.cancelled(*(accuracy.noise(c, s, post.intercept) for c in (s.x, s.y)))
    )(sums, factor)
    status = jnp.where(
        (found.status == Status.EXACT_FIT) & ~needs_them,
        jnp.int8(Status.RANK_DEFICIENT),
        found.status,
    )
    return _estimates(post, along / size, left / size, size, status)


def _many_responses(
    post: Posterior, data: Data, residuals: Array, weights: Array | None
) -> tuple[Array, ...]:
    """One matmul for all the pairs. A response for which that loses digits goes by itself."""
    first, dtype = jax.tree.map(lambda leaf: leaf[0], post), residuals.dtype
    found = _regressed(first, data, weights, None)
    ok = found.status == Status.OK
    factor = jax.vmap(lambda f, s: f.in_data_units(s))(found.factor, found.sums)
    of_X, of_z = data.digits or (None, None)
    centre = factor.centre[0] - of_X.origin if of_X else factor.centre[0]
    level = factor.level - of_z.origin if of_z else factor.level
    length = jnp.where(post.ok, post.s, 1) * jnp.sqrt(df_of(post))
    unit = jnp.where(post.ok[:, None], residuals, 0) / length[:, None]
    unit = unit if weights is None else unit * weights[None]
    size = jnp.where(ok, found.estimates.s, 1) * jnp.sqrt(df_of(first))
    along = matmul(unit, centred(level, data.y))
    along -= matmul(matmul(unit, centred(centre, data.X)), factor.slopes.T)
    cosine = jnp.where(ok[None], along / size[None], 0)
    share = 1 - cosine**2
    loss = jax.vmap(lambda f, s: f.cancelled(*accuracy.model_squares(s, post.intercept)) / f.rss)(
        found.factor, found.sums
    )
    error = 4 * jnp.finfo(dtype).eps * jnp.sqrt(jnp.where(ok, loss, 1))
    holds = (error[None] < accuracy.TOLERANCES[dtype][0] * share).all(1)
    status = jnp.where(df_of(first) > 1, found.status, jnp.int8(Status.TOO_FEW_ROWS))
    status = jnp.where(status == Status.EXACT_FIT, jnp.int8(Status.RANK_DEFICIENT), status)

    def of_response(parts: tuple) -> tuple[Array, ...]:
        at, own, cosine, share, holds = parts
        one = jax.tree.map(lambda leaf: leaf[at % len(leaf)], post)
        return lax.cond(
            anywhere(~holds),
            lambda: _one_response(one, data, own, weights),
            lambda: _estimates(one, cosine, jnp.sqrt(jnp.where(share > 0, share, 1)), size, status),
        )

    return lax.map(of_response, (jnp.arange(len(unit)), residuals, cosine, share, holds))


def _estimates(
    post: Posterior, cosine: Array, sine: Array, size: Array, status: Array
) -> tuple[Array, ...]:
    """From what is new in each candidate: its angle with the residuals, and its size."""
    df = df_of(post)
    length = jnp.where(post.ok, post.s, 1) * jnp.sqrt(df)
    sums, factor = sums_of(post), factor_of(post)
    unit = sums.y.unit[0]

    def is_sound(sine: Array) -> Array:
        """Whether the rounding of the fit's own data is small beside the new residuals."""
        left = replace(
            factor, slopes=factor.slopes * sums.x.unit / unit, rss=(length * sine / unit) ** 2
        )
        exact, precise = accuracy.judge_residual(
            sums, left, post.moments.count, df - 1, post.intercept, True
        )
        return precise & ~exact

    is_lost = (status == Status.OK) & ~jax.vmap(is_sound)(sine)
    status = jnp.where(is_lost, jnp.int8(Status.IMPRECISE), status)
    return length * cosine / size, length * sine / size / jnp.sqrt(jnp.maximum(df - 1, 1)), status
