"""A diagonal prior on more columns than rows, in time and memory linear in the columns.

Integrating out a slope of variance `v` adds `v x x'` to the errors' covariance, which is `n × n`.
That fails for a flat slope, and loses digits for a nearly flat one. So the few *loosest* stay, as a
small ridge regression on the rows whitened by the rest.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float, Int

from jaxreg._arithmetic.double import Double, exact_sum
from jaxreg._arithmetic.low_rank import LowRank
from jaxreg._arithmetic.reductions import largest, largest_magnitude, matmul, total
from jaxreg._arithmetic.triangular import inverted, root_or_zero
from jaxreg._jax.derivatives import by_envelope
from jaxreg._jax.elementwise import anywhere
from jaxreg._jax.records import record, replace, shared, unchecked, zero_unless
from jaxreg._least_squares import accuracy
from jaxreg._least_squares.derivatives import can_enter
from jaxreg._least_squares.factor import Factor, identity_like
from jaxreg._least_squares.gram import checked_root
from jaxreg._least_squares.problem import Rows
from jaxreg._least_squares.status import Status, first_fault
from jaxreg._least_squares.sums import Columns, Sums, reciprocal, unit_for
from jaxreg._model.penalised import Penalised, lacks_level, log_level_root
from jaxreg._model.penalty import Penalty


@record
class WideFactor(Factor):
    """Its `inverse` is a `LowRank`, and it keeps what would cancel if worked out from that."""

    slope_variances: Float[Array, " p"] = shared()
    slack: Float[Array, " n"] = shared()  # 1 - leverage
    residuals: Float[Array, " n"]  # times the roots of the weights
    response: Float[Array, " n"]  # the same of `y` about its mean, to know the rows by

    def variances(self) -> tuple[Float[Array, ""], Float[Array, " p"]]:
        return self.level_variance + total(self.origin**2, 0), self.slope_variances

    def in_data_units(self, sums: Sums) -> Factor:
        """The columns of `X` have kept their own."""
        unit = sums.y.unit[0]
        names = "slopes", "intercept", "effects", "residuals", "response"
        changes = {name: getattr(self, name) * unit for name in names}
        return replace(self, rss=self.rss * unit * unit, **changes)


def most_flat(n: int) -> int:
    """How many of the slopes can be flat."""
    return min(n, max(32, n // 4))


class Split(NamedTuple):
    """The slopes in two sets: `q` places for the loosest, and the rest, to be integrated out."""

    at: Int[Array, " q"]
    is_loose: Bool[Array, " q"]  # whether the place is used
    precision: Float[Array, " q"]
    variances: Float[Array, " p"]  # 0 for the loose ones
    lacks_room: Bool[Array, ""]  # for a flat slope
    is_lost: Bool[Array, " p"]  # too vague for the rest, and without a place

    def loose_columns(self, X: Float[Array, "n p"]) -> Float[Array, "n q"]:
        return jnp.where(self.is_loose[None], X[:, self.at], 0)

    def only_if(self, is_regular: Array) -> Split:
        """Otherwise no slope at all: beside stand-ins, they could overflow a shared gradient."""
        variances = zero_unless(is_regular, self.variances)
        return self._replace(is_loose=self.is_loose & is_regular, variances=variances)


class Whitened(NamedTuple):
    """The ridge regression on the loose columns."""

    whitener: Float[Array, "n n"]
    loose: Float[Array, "n q"]
    inverse: Float[Array, "q q"]
    is_regular: Bool[Array, ""]

    def solved(self, right: Array) -> Array:
        return matmul(self.inverse.T, matmul(self.inverse, right))


def wide(rows: Rows, count: Array, penalty: Penalty, intercept: bool) -> Penalised:
    slopes = slice(int(intercept), None)
    is_in, level_mean = penalty.is_in[slopes], penalty.mean[:1]
    X, y, roots, flags = _finite(rows, is_in)
    weight = total(roots**2)
    of_data, of_prior, level_variance = penalty.shares(weight)

    # The intercept is turned out of the rows, and the prior's mean is taken off the response.
    turn = functools.partial(_turned, roots=roots, of_prior=of_prior if intercept else None)
    x_mean, X, centred_X = turn(X, digits=rows.x_digits)
    y_mean, response, centred_y = turn(y[:, None], digits=rows.y_digits, mean=level_mean)
    mean = jnp.where(penalty.strength > 0, penalty.mean.value, 0)[slopes]
    fitted = jnp.zeros_like(y) if penalty.has_flat_intercept else matmul(X, mean)
    size = largest(jnp.abs(response[:, 0]) + jnp.abs(fitted))
    unit = unit_for(size + penalty.scale[1] if penalty.scale else size)
    per_y = reciprocal(unit)
    centred_y, fitted = centred_y[:, 0] * per_y, fitted * per_y
    sums = _sums(rows, weight, (x_mean, y_mean), centred_X, centred_y, unit, flags)
    # Taking off that mean rounds as the response's own values were rounded.
    magnitude = sums.y.magnitude + lax.stop_gradient(total(fitted**2))
    sums = replace(sums, y=replace(sums.y, magnitude=magnitude), is_absent=~is_in)

    squares = lax.stop_gradient(total(X**2, 0))
    split = _split(penalty, slopes, squares, len(X))
    ridge = _whitened(X, split)
    split = split.only_if(ridge.is_regular)
    target = response[:, 0] * per_y - fitted
    moved, residuals, rss = _solve(X, target, split, ridge)
    remainder, log_root = _integrated(X, split, ridge)
    root, slope_variances = _root(X, split, ridge.whitener)

    coef = mean * per_y + moved
    stiffness = lax.stop_gradient(jnp.sqrt(penalty.strength / penalty.spread)[slopes])
    reflection = turn(jnp.diag(1 / jnp.where(roots > 0, roots, jnp.inf)))[1]
    level = (level_mean + (y_mean - level_mean) * of_data[None])[0]
    centre, level = zero_unless(intercept, (x_mean * of_data[None], level))
    factor = unchecked(
        WideFactor,
        inverse=root,
        columns=is_in,
        centre=centre,
        origin=-matmul(centre.value, root.T),
        level_variance=level_variance * int(intercept),
        level=level,
        slopes=coef,
        intercept=(level.map(lambda word: word * per_y) - total(centre * coef)).value,
        effects=jnp.concatenate([matmul(X, coef), jnp.where(coef == 0, 0, coef * stiffness)]),
        rss=rss,
        slope_variances=slope_variances,
        slack=total(matmul(remainder, reflection) ** 2, 0),
        residuals=matmul(residuals, reflection),
        response=centred_y,
    )

    variance = penalty.variance(rss, count - penalty.n_flat, unit)[1]
    excess = penalty.excess(rss, count - penalty.n_flat, variance)
    is_sound, is_sharp = _verdicts(sums, squares, split, ridge, intercept, excess)
    is_sharp &= _is_solved(X, target - residuals, moved, squares, remainder, variance)
    faults = {
        Status.NON_FINITE: ~sums.x_is_finite,
        Status.TOO_FEW_ROWS: intercept and lacks_level(penalty, weight),
        Status.RANK_DEFICIENT: split.lacks_room | ~is_sound & (split.precision == 0).any(),
        Status.IMPRECISE: ~(is_sound & is_sharp) | split.is_lost.any(),
    }
    if intercept:
        log_root += log_level_root(penalty, of_prior, level_variance)
    return Penalised(sums, factor, first_fault(faults), log_root, jnp.array(True))


def _whitened(X: Array, split: Split) -> Whitened:
    ones = jnp.ones(len(X), X.dtype)
    whitener, is_whitened = inverse_root(X, split.variances, ones)
    loose = matmul(whitener, split.loose_columns(X))
    inverse, is_regular = inverse_root(loose.T, ones, split.precision)
    is_regular &= is_whitened
    return Whitened(whitener, zero_unless(is_regular, loose), inverse, is_regular)


def _solve(X: Array, y: Array, split: Split, ridge: Whitened) -> tuple[Array, Array, Array]:
    """The slopes under a prior mean of 0, the residuals, and the penalised RSS."""
    (at, _, precision, variances), (whitener, loose) = split[:4], ridge[:2]
    steps, pulls = jnp.zeros_like(precision), jnp.zeros_like(variances)
    residuals = left = jnp.zeros_like(y)
    # The second round fits what the first one's rounding left of the response.
    for is_first in (True, False):
        moved = (variances * pulls).at[at].add(steps)
        missed = matmul(whitener, y if is_first else y - matmul(X, moved) - residuals)
        step = ridge.solved(matmul(left + missed, loose) - precision * steps)
        missed -= matmul(loose, step)
        more = matmul(missed, whitener)
        steps, left, residuals = steps + step, left + missed, residuals + more
        later = matmul(more, X)
        pulls += later
    rss = by_envelope(
        total(left**2) + total(precision * steps**2),
        _rss_near,
        (residuals, pulls, steps, variances * pulls),
        (X, split.loose_columns(X), variances, precision, y),
    )
    return moved + (variances * later).at[at].add(step), residuals, rss


def _integrated(X: Array, split: Split, ridge: Whitened) -> tuple[Array, Array]:
    """With every slope out: a root of the errors' precision, and the evidence's determinants."""
    precision, (whitener, loose, inverse, _) = split.precision, ridge
    gains = ridge.solved(matmul(loose.T, whitener))
    remainder = jnp.concatenate(
        [whitener - matmul(loose, gains), root_or_zero(precision)[:, None] * gains]
    )
    log_root = by_envelope(
        total(jnp.log(jnp.diagonal(whitener))) + total(jnp.log(jnp.diagonal(inverse))),
        _log_root_near,
        (remainder, gains, total(inverse**2, 0)),
        (X, split.loose_columns(X), split.variances, precision),
    )
    return remainder, log_root + total(jnp.log(jnp.where(precision > 0, precision, 1))) / 2


def _verdicts(
    sums: Sums, squares: Array, split: Split, ridge: Whitened, intercept: bool, excess: Array
) -> tuple[Array, Array]:
    """Whether the loose columns are independent, and whether rounding leaves the answer sharp."""
    (at, is_loose), weights, eps = split[:2], ridge.inverse**2, jnp.finfo(squares.dtype).eps
    floor = accuracy.noise(sums.x, sums, intercept) + (accuracy.SUM_NOISE * eps) ** 2 * squares
    is_sound = ridge.is_regular & (matmul(weights, jnp.where(is_loose, floor[at], 0)) < 1).all()
    # No variance is larger than these, which are at hand where the true ones are not asked for.
    bounds = split.variances.at[at].add(jnp.where(is_loose, total(weights, 0), 0))
    blur = (accuracy.rounding(sums.x, sums, intercept) + eps**2 * squares) * bounds
    worst = jnp.maximum(largest(blur), total(blur) / len(ridge.loose))
    return is_sound, worst * excess < accuracy.BLUR**2


def _is_solved(
    X: Array, fitted: Array, slopes: Array, squares: Array, remainder: Array, variance: Array
) -> Array:
    """Whether the slopes give the fitted values, to a share of `s` in each direction they fit.

    Under a very vague prior they may not, though the RSS is right: its variances multiply the
    residuals' rounding.
    """
    missed = total((fitted - matmul(X, slopes)) ** 2)
    own = jnp.finfo(X.dtype).eps ** 2 * (total(fitted**2) + total(squares * slopes**2))
    directions = jnp.maximum(len(X) - total(total(remainder**2)), 1)
    return missed <= own + accuracy.BLUR**2 * variance * directions


def _rss_near(
    held: tuple, X: Array, columns: Array, variances: Array, precision: Array, y: Array
) -> Array:
    """The part that depends on the problem, of a function whose saddle point is the RSS."""
    residuals, pulls, steps, moved = held
    own = y - matmul(columns, steps) - matmul(X, moved)
    return 2 * total(residuals * own) - total(variances * pulls**2) + total(precision * steps**2)


def _log_root_near(
    held: tuple, X: Array, columns: Array, variances: Array, precision: Array
) -> Array:
    remainder, gains, of_loose = held
    of_tight = total(variances * total(matmul(remainder, X) ** 2, 0))
    return -(of_tight + total(precision * of_loose)) / 2 - (gains * columns.T).sum()


def _finite(rows: Rows, is_in: Array) -> tuple[Array, Array, Array, dict[str, Array]]:
    """With zeros for what is out or not finite; the weights' roots; and the flags of `Sums`."""
    X, y, dtype = jnp.where(is_in[None], rows.X, 0), rows.y, rows.X.dtype
    weights = jnp.ones(len(X), dtype) if rows.weights is None else rows.weights.astype(dtype)
    counts = weights != 0
    of_x = (largest_magnitude(X, 1) + jnp.abs(weights) < jnp.inf) | ~counts
    flags = {
        "x_is_finite": of_x.all() & (total(weights) < jnp.inf),
        "y_is_finite": (of_x & (jnp.isfinite(y) | ~counts)).all(),
        "has_negative_weight": (weights < 0).any(),
    }
    could_enter = can_enter(*lax.stop_gradient((X, y)), counts)
    roots = _roots(jnp.where(flags["x_is_finite"] & (weights >= 0), weights, 0), could_enter)
    is_read = roots > 0
    X, y = jnp.where(is_read[:, None], X, 0), jnp.where(is_read & flags["y_is_finite"], y, 0)
    return X, y, roots, flags


@jax.custom_jvp
def _roots(weights: Array, could_enter: Array) -> Array:
    return jnp.sqrt(weights)


@_roots.defjvp
def _roots_rule(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    """The one-sided derivative at 0, as that at a weight too small to show in any value."""
    weights, could_enter = primals
    least = jnp.finfo(weights.dtype).eps ** 2.2 * jnp.sqrt(
        jnp.where(weights.any(), largest(weights), 1)
    )
    roots = jnp.where(could_enter, least, root_or_zero(weights))
    return roots, tangents[0] / jnp.where(roots > 0, 2 * roots, jnp.inf)


def _turned(
    values: Array, roots: Array, of_prior: Array | None, digits: Any = None, mean: Any = None
) -> tuple[Double, Array, Array]:
    """The columns' means; rows for a model without an intercept; and the rows about the means.

    A reflection gathers the means in the heaviest row and leaves the spread to the others. That
    row then counts as far as the prior pins the intercept, to its `mean`.
    """
    top, weight = jnp.argmax(roots), total(roots**2)
    root_weight = jnp.sqrt(jnp.where(weight > 0, weight, 1))
    shifted = values - values[top][None]
    offset = matmul((roots / root_weight) ** 2, shifted)
    means = exact_sum(values[top], offset)
    means = means + digits.origin if digits else means
    centred = roots[:, None] * (shifted - offset[None])
    if of_prior is None:
        return means, roots[:, None] * values, centred
    others = roots[:, None] * (shifted - (offset / (1 + roots[top] / root_weight))[None])
    own = root_or_zero(weight * of_prior) * (means if mean is None else means - mean).value
    return means, jnp.where(jnp.arange(len(roots))[:, None] == top, own[None], others), centred


def _sums(
    rows: Rows, weight: Array, means: tuple, X: Array, y: Array, unit: Array, flags: dict
) -> Sums:
    """All but `xx`, of centred rows."""
    whole, yy, absent = Double.of(weight), total(y**2)[None], None

    def columns(mean: Double, unit: Array, square: Array, digits: Any) -> Columns:
        shifted = mean - digits.origin if digits else mean
        return replace(Columns.of(shifted, unit, square, whole, digits and digits.eps), mean=mean)

    x = columns(means[0], jnp.ones_like(X[0]), total(X**2, 0), rows.x_digits)
    own = columns(means[1], unit[None], yy, rows.y_digits)
    sums = Sums.of(whole, x, absent, own, Double.of(matmul(y, X)), Double.of(yy))  # type: ignore[arg-type]
    return replace(sums, rss_error=jnp.zeros_like(weight), **flags)


def _split(penalty: Penalty, slopes: slice, squares: Array, n: int) -> Split:
    spread, strength = penalty.spread[slopes], penalty.strength[slopes]
    is_in = penalty.is_in[slopes]
    is_flat = is_in & (strength == 0)
    looseness = lax.stop_gradient(jnp.where(is_in, spread / strength * squares, 0))
    looseness = jnp.where(is_flat | jnp.isnan(looseness), jnp.inf, looseness)
    top, at = lax.top_k(looseness.astype(np.float32), most_flat(n))
    is_loose = top > 1
    precision = jnp.where(is_loose, strength[at] / jnp.where(is_loose, spread[at], 1), 1)
    is_left = is_in & ~jnp.zeros_like(is_in).at[at].set(is_loose)
    # A variance beyond this swamps the errors' own, and could overflow a failed fit's gradient.
    is_tight = is_left & (looseness < jnp.finfo(squares.dtype).eps ** -2)
    variances = jnp.where(is_tight, spread / jnp.where(is_tight, strength, 1), 0)
    return Split(at, is_loose, precision, variances, (is_left & is_flat).any(), is_left & ~is_tight)


def _root(X: Array, split: Split, whitener: Array) -> tuple[LowRank, Array]:
    """An `inverse` for the factor, and the diagonal of `V`.

    With `Q` the whitened design and `Z = Q √v`, the slopes that were integrated out have the root
    `I - Z'(I + whitener)⁻¹Z` in units of `√v`, given the loose ones. This is Andrews' form of the
    square-root filter.
    """
    # Under a vague prior that cancels, so the rows of `[Q whitener]` must span those of `[X I]` to
    # rounding, which takes a solve and not a product, and be orthonormal, which takes two rounds.
    (n, p), (at, is_loose, precision, variances) = X.shape, split[:4]
    solve = functools.partial(lax.linalg.triangular_solve, left_side=True, lower=True)
    identity = identity_like(whitener)
    both = solve(solve(whitener, identity), jnp.concatenate([X, identity], axis=1))
    given = both, jnp.pad(variances, (0, n), constant_values=1), jnp.zeros(n, X.dtype)
    Q, whitener = jnp.split(matmul(inverse_root(*lax.stop_gradient(given))[0], both), [p], axis=1)
    loose = split.loose_columns(Q)
    inverse = inverse_root(loose.T, jnp.ones(n, X.dtype), precision)[0]
    sd, gains = root_or_zero(variances), Q * variances[None]
    places = jax.nn.one_hot(at, p, dtype=Q.dtype) * is_loose[:, None].astype(Q.dtype)
    shrink = solve(identity + whitener, Q * sd[None])
    of_loose = matmul(inverse, places - matmul(loose.T, gains))
    root = LowRank(sd, jnp.concatenate([-shrink, places]).T, jnp.concatenate([gains, of_loose]))
    leverage = total(Q * gains, 0)
    found = variances * (1 - leverage) + total(of_loose**2, 0)
    # Leverages add up to less than `n`, so only so many of those differences can have cancelled.
    highest = lax.top_k(lax.stop_gradient(leverage).astype(np.float32), min(p, n + n // 8 + 1))[1]
    own = (
        matmul(root.right[:, highest].T, root.left.T)
        .at[np.arange(len(highest)), highest]
        .add(sd[highest])
    )
    return root, found.at[highest].set(total(own**2))


@jax.custom_jvp
def inverse_root(M: Array, weights: Array, diagonal: Array) -> tuple[Array, Array]:
    """`L⁻¹` for `L L' = M diag(weights) M' + diag(diagonal)`, and whether that is regular.

    It is Cholesky's where an error bound allows, or else Householder's. If singular, the identity.
    """
    Z = M * jnp.sqrt(weights)[None]
    gram = matmul(Z, Z.T) + jnp.diag(diagonal)
    identity = identity_like(gram)

    def by_reflections() -> Array:
        R = jnp.linalg.qr(jnp.concatenate([Z.T, jnp.diag(jnp.sqrt(diagonal))]), mode="r")
        return jnp.where(holds, quick, inverted(R.T * jnp.sign(jnp.diagonal(R))[None]))

    _, quick, holds = checked_root(gram, len(weights))
    found = lax.cond(anywhere(~holds), by_reflections, lambda: quick)
    scaled = jnp.abs(found) * jnp.sqrt(jnp.diagonal(gram))[None]
    is_regular = largest(scaled.ravel()) < 1 / jnp.finfo(M.dtype).eps
    is_regular &= (jnp.diagonal(found) > 0).all()
    return jnp.where(is_regular, found, identity), is_regular


@functools.partial(inverse_root.defjvp, symbolic_zeros=True)
def _inverse_root_rule(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    (M, weights, _), (dM, d_weights, d_diagonal) = primals, tangents
    inverse, is_regular = inverse_root(*primals)
    Q, change = matmul(inverse, M), jnp.zeros_like(inverse)
    if type(dM) is not SymbolicZero:
        half = matmul(inverse, matmul(dM, (Q * weights[None]).T))
        change += half + half.T
    for basis, step in ((Q, d_weights), (inverse, d_diagonal)):
        if type(step) is not SymbolicZero:
            change += matmul(basis * step[None], basis.T)
    n = len(inverse)
    turn = jnp.where(is_regular, change, 0) * (
        jnp.tri(n, dtype=M.dtype) - identity_like(change) / 2
    )
    return (inverse, is_regular), (-matmul(turn, inverse), np.zeros((), jax.dtypes.float0))
