"""From sums to the triangular factor of the design, and the regression on it.

Gaussian elimination turns `X'X` into `L D L'`. Row `j` of `L⁻¹` takes the earlier predictors out of
predictor `j`, and `D` holds the squares that remain. The same steps run in one word or in two.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg._arithmetic.double import Double, Words, high
from jaxreg._arithmetic.reductions import total
from jaxreg._arithmetic.triangular import cholesky_and_inverse
from jaxreg._jax.records import choose, record, replace, shared, zero_unless
from jaxreg._least_squares.sums import Sums, diagonal
from jaxreg._least_squares.tuning import Tuning


@record
class Factor:
    """A regression, in coordinates where the centred design is orthonormal.

    The regression function at `x` is `level + slopes'(x - centre)`, and its variance over `σ²` is
    `level_variance + |inverse (x - centre)|²`. Without an intercept nothing is centred, and the
    fields about the centre are zero. `centre` and `level` are in the data's units. The rest are in
    the sums' units inside the solver, and in the data's in a posterior.
    """

    inverse: Float[Array, "p p"] = shared()  # of the Cholesky factor of X'X; lower triangular
    columns: Bool[Array, " p"] = shared()  # those that are in; the others have zeros
    centre: Double = shared()
    origin: Float[Array, " p"] = shared()  # the coordinates of x = 0
    level_variance: Float[Array, ""] = shared()
    level: Double
    slopes: Float[Array, " p"]
    intercept: Float[Array, ""]
    effects: Float[Array, " p"]  # the coordinates of the response
    rss: Float[Array, ""]

    def variances(self) -> tuple[Float[Array, ""], Float[Array, " p"]]:
        """The diagonal of `V`: the intercept's entry, and the slopes'."""
        return self.level_variance + total(self.origin**2, 0), total(self.inverse**2, 0)

    def amplification(self, squares: Float[Array, " p"]) -> Float[Array, " p"]:
        """For each predictor, the `squares` of the terms that cancel in it, over what remains."""
        return total(self.inverse**2 * squares[None], 1)

    def cancelled(self, of_x: Float[Array, " p"], of_y: Float[Array, " 1"]) -> Float[Array, ""]:
        """The squares of the terms that cancel in the residual."""
        return of_y[0] + total(self.slopes**2 * of_x, 0)

    def about(self, sums: Sums, intercept: bool) -> Factor:
        """With the fields that come straight from the sums."""
        centre, level = zero_unless(intercept, (sums.x.mean, sums.y.mean[0]))
        weight = jnp.where(sums.weight.high > 0, sums.weight.value, 1)
        return replace(self, centre=centre, level=level, level_variance=int(intercept) / weight)

    def with_stand_ins(self, of_design: Array, of_response: Array) -> Factor:
        """Harmless values where it is not sound, since NaN would reach shared gradients."""
        return replace(
            self,
            inverse=jnp.where(of_design[None, None], self.inverse, identity_like(self.inverse)),
            origin=jnp.where(of_design[None], self.origin, 0),
            slopes=jnp.where(of_response[None], self.slopes, 0),
            intercept=jnp.where(of_response, self.intercept, 0),
            effects=jnp.where(of_response[None], self.effects, 0),
            rss=jnp.where(of_response, self.rss, 1),
        )

    def in_data_units(self, sums: Sums) -> Factor:
        x_unit, y_unit = sums.x.unit, sums.y.unit
        return replace(
            self,
            inverse=self.inverse / x_unit[None],
            slopes=self.slopes * (y_unit / x_unit),
            intercept=self.intercept * y_unit[0],
            effects=self.effects * y_unit,
            rss=self.rss * y_unit[0] * y_unit[0],
        )


def plain_factor(sums: Sums, intercept: bool, columns: Array | None, tuning: Tuning) -> Factor:
    """In working precision. It is NaN, or inaccurate, if the design is ill-conditioned."""
    xx, mean = sums.xx.high, sums.x.scaled_mean().high
    if not intercept:
        xx += sums.weight.high[None, None] * mean[:, None] * mean[None]
    if columns is None:
        return regress(sums, inverse_cholesky(xx, tuning), jnp.ones(mean.shape, bool), intercept)
    inverse = inverse_cholesky(jnp.where(columns[None], xx, identity_like(xx)), tuning)
    inverse = jnp.where(columns[None], inverse, 0)
    return regress(sums, inverse, jnp.broadcast_to(columns, mean.shape), intercept)


def regress(sums: Sums, inverse: Array, columns: Array, intercept: bool) -> Factor:
    """In working precision, on a design that has been factored."""
    x, y, xy, yy = sums.x.scaled_mean().high, sums.y.scaled_mean().high, sums.xy.high, sums.yy.high
    if not intercept:
        weighted = sums.weight.high[None] * y
        x, y, xy, yy = jnp.zeros_like(x), jnp.zeros_like(y), xy + x * weighted, yy + y * weighted
    effects = _times(inverse, xy)
    slopes = _times(inverse, effects, transposed=True)
    constant, rss = y[0] - total(slopes * x, 0), yy[0] - total(effects**2, 0)
    return _assembled(
        sums, intercept, inverse, columns, -_times(inverse, x), slopes, constant, effects, rss
    )


def unshifted(constant: Words, slopes: Words, origins: tuple[Words, Words] | None) -> Array:
    """The intercept, from that of a fit to `x` and `y` less their `origins`."""
    if origins is None:
        return high(constant)
    return high(constant + (origins[1][0] - total(slopes * origins[0], 0)))


def exact_factor(
    sums: Sums, intercept: bool, keeps: Callable[..., Any], origins: tuple[Double, Double] | None
) -> Factor:
    """In double words, with the columns that pass `keeps` (see `eliminate`)."""
    xx, xy, yy = sums.for_model(intercept)
    x, y = zero_unless(intercept, (sums.x.scaled_mean(), sums.y.scaled_mean()))
    lower, pivots = eliminate(xx, keeps)
    columns = pivots.high > 0
    pivots = choose(columns, pivots, Double.of(jnp.ones_like(pivots.high)))
    remainders = _times(lower, xy)
    steps = remainders / pivots
    slopes = _times(lower, steps, transposed=True)
    scale = lax.rsqrt(pivots.high)
    return _assembled(
        sums,
        intercept,
        lower.high * scale[:, None],
        columns,
        -_times(lower, x).high * scale,
        slopes.high,
        unshifted(y[0] - total(slopes * x, 0), slopes, origins),
        remainders.high * scale,
        (yy[0] - total(remainders * steps, 0)).high,
    )


def _assembled(
    sums: Sums, intercept: bool, inverse: Any, columns: Any, origin: Any, *own: Any
) -> Factor:
    blank: Any = None
    return Factor(inverse, columns, blank, origin, blank, blank, *own).about(sums, intercept)


def inverse_cholesky(matrix: Float[Array, "p p"], tuning: Tuning) -> Float[Array, "p p"]:
    if len(matrix) <= 1:
        return lax.rsqrt(matrix)
    is_many = matrix[0, 0].size >= tuning.large_batch
    if len(matrix) <= (tuning.looped_predictors if is_many else tuning.looped_alone):
        lower, pivots = eliminate(matrix)
        return lower * lax.rsqrt(pivots)[:, None]
    inverse = cholesky_and_inverse(jnp.moveaxis(matrix, (0, 1), (-2, -1)))[1]
    return jnp.moveaxis(inverse, (-2, -1), (0, 1))


def eliminate(matrix: Words, keeps: Callable[..., Any] | None = None) -> tuple[Words, Words]:
    """`L⁻¹` and `D`. Each step stores its row operation in the column that it clears.

    `keeps(weights, pivot, variances)` says whether a column goes in, given its row of `L⁻¹`, its
    entry of `D`, and the diagonal of `V` that it would lead to. One that does not gets zeros.
    """
    shape = high(matrix).shape
    row, column = np.indices(shape[:2] + (1,) * (len(shape) - 2), np.int32)[:2]
    one: Any = jnp.ones((1,) * (len(shape) - 1), high(matrix).dtype)
    one = Double.of(one) if isinstance(matrix, Double) else one

    def step(j: Array, state: tuple[Words, Array]) -> tuple[Words, Array]:
        work, variances = state
        own = jax.tree.map(lambda word: lax.dynamic_index_in_dim(word, j, 0, False), work)
        pivot = jax.tree.map(lambda word: lax.dynamic_index_in_dim(word, j, 0), own)
        own, ratios = choose(column[0] == j, one, own), own / pivot
        if keeps:
            weights = jnp.where(column[0] <= j, high(own), 0)
            larger = variances + weights**2 / high(pivot)
            kept = keeps(weights, high(pivot)[0], larger)[None]
            ratios, variances = zero_unless(kept, ratios), jnp.where(kept, larger, variances)
            work = zero_unless(kept[None] | (row != j), work)
        own, ratios = lax.optimization_barrier((own, ratios))  # so that `work` changes in place
        below = zero_unless(column != j, work) - ratios[:, None] * own[None]
        return choose(row > j, below, work), variances

    if shape[0]:
        start = matrix, jnp.zeros(shape[1:], high(matrix).dtype)
        matrix = lax.fori_loop(jnp.int32(0), jnp.int32(shape[0]), step, start)[0]
    pivots = jax.tree.map(diagonal, matrix)
    is_diagonal = (row == column) & (high(pivots) > 0)[None]
    lower: Any = choose(is_diagonal, one[None], zero_unless(row > column, matrix))
    return lower, pivots


def identity_like(matrix: Array) -> Array:
    row, column = (lax.broadcasted_iota(jnp.int32, matrix.shape, axis) for axis in (0, 1))
    return (row == column).astype(matrix.dtype)


def _times(matrix: Words, vectors: Words, transposed: bool = False) -> Words:
    """Each design's matrix times each of its responses' vectors."""
    if isinstance(vectors, Double) or vectors.shape[1:] == high(matrix).shape[2:]:
        return (
            total(matrix * vectors[:, None], 0) if transposed else total(matrix * vectors[None], 1)
        )
    form = "ji...,jm...->im..." if transposed else "ij...,jm...->im..."
    return jnp.einsum(form, matrix[:, :, 0], vectors, precision=lax.Precision.HIGHEST)
