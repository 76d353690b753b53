"""Weighted means and centred cross-products, in double words, and how they combine.

Shapes are given for one regression. Inside the solver every array has up to two more axes at its
end, `(responses, designs)`, the first of length 1 in a `shared` field. So the code here, in
`factor` and in `accuracy` indexes from the front only, and serves both. With the batch last, XLA
vectorises across it, however few the predictors. A last axis of length 1 stops that, and is cut.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxreg._arithmetic.double import Double, power_of_two_above
from jaxreg._arithmetic.reductions import every
from jaxreg._jax.records import choose, record, replace, shared, zero_unless


@record
class Columns:
    """What is known of each of `c` columns by itself: the `p` predictors, or the one response.

    A column enters sums of products divided by its `unit`, a power of two, so that none overflows.
    The last three fields say how the data were rounded before they came here.
    """

    mean: Double
    unit: Float[Array, " c"]
    square: Float[Array, " c"]  # the centred sum of squares, for error bounds
    magnitude: Float[Array, " c"]  # the sum of squares about the point that they were rounded from
    eps: Float[Array, " c"]  # of their own floating type
    ties: Float[Array, " c"]  # see `ties.py`

    @staticmethod
    def of(mean: Double, unit: Array, square: Array, weight: Double, eps: Any = None) -> Columns:
        """Of values that were rounded as they stand, by default to the working type."""
        eps = jnp.finfo(unit.dtype).eps if eps is None else eps
        eps = jnp.broadcast_to(jnp.asarray(eps, unit.dtype), unit.shape)
        square = lax.stop_gradient(jnp.abs(square))
        self = Columns(mean, unit, square, square, eps, jnp.ones_like(unit))
        return replace(self, magnitude=self.about_zero(weight))

    def about_zero(self, weight: Double) -> Array:
        """The sum of squares, not centred."""
        return lax.stop_gradient(self.square + weight.high[None] * self.scaled_mean().high ** 2)

    def scaled_mean(self) -> Double:
        return self.mean.map(lambda word: word * reciprocal(self.unit))

    def is_finite(self) -> Bool[Array, ""]:
        return every(self.square + jnp.abs(self.mean.high) * 0 < jnp.inf)

    def only(self, wanted: Array) -> Columns:
        """With zeros in place of the others."""
        kept = zero_unless(wanted, self)
        return replace(kept, unit=jnp.where(wanted, self.unit, 1), eps=self.eps)


@record
class Sums:
    """Of the predictors `x` and a response `y`. Where either was not finite, its sums are zero."""

    weight: Double = shared()
    x: Columns = shared()
    xx: Double = shared()  # (p, p)
    y: Columns
    xy: Double  # (p,)
    yy: Double  # (1,)
    rss_error: Float[Array, ""]  # how far their rounding has typically moved the RSS
    x_is_finite: Bool[Array, ""] = shared()
    y_is_finite: Bool[Array, ""]
    has_negative_weight: Bool[Array, ""] = shared()
    suits_intercept: Bool[Array, ""] = shared()  # False if only checked for a model without one
    is_absent: Bool[Array, " p"] = shared()  # left out of the fit that they come from

    @staticmethod
    def of(weight: Double, x: Columns, xx: Double, y: Columns, xy: Double, yy: Double) -> Sums:
        """Of sound rows, summed exactly."""
        of_x, of_y = jnp.ones(weight.high.shape, bool), jnp.ones(yy.high.shape[1:], bool)
        return Sums(
            weight,
            x,
            xx,
            y,
            xy,
            yy,
            jnp.zeros_like(yy.high[0]),
            of_x,
            of_y,
            ~of_x,
            of_x,
            jnp.zeros(x.unit.shape, bool),
        )

    def for_model(self, intercept: bool) -> tuple[Double, Double, Double]:
        """`xx`, `xy` and `yy` about the model's centre, which is zero without an intercept."""
        if intercept:
            return self.xx, self.xy, self.yy
        return self.with_outer(self.weight, self.x.scaled_mean(), self.y.scaled_mean())

    def with_outer(self, weight: Double, x: Double, y: Double) -> tuple[Double, Double, Double]:
        """`xx`, `xy` and `yy` with the products of one more row."""
        weighted = stored(x * weight[None])
        return (
            self.xx + weighted[:, None] * x[None],
            self.xy + weighted * y,
            self.yy + y * weight[None] * y,
        )

    def entering(self) -> tuple[Array, Array]:
        """Zeros, whose tangents are those of the weighted totals of `x` and `y` if no row counts.

        With no weight there are no means, so a row whose weight is about to leave 0 shows there.
        """
        is_empty = self.weight.high == 0
        x, y = (
            jnp.where(is_empty, tangent_only(c.scaled_mean().value), 0) for c in (self.x, self.y)
        )
        return x, y

    def joined_at(
        self, weight: Double, x: Double, y: Double, entering: tuple[Array, Array]
    ) -> Sums:
        """With the spread between two sets of rows whose means lie `x` and `y` apart."""
        (xx, xy, yy), (of_x, of_y) = self.with_outer(weight, x, y), entering
        half = of_x[:, None] * x.high[None]
        return replace(
            self,
            xx=Double(xx.high, xx.low + half + half.T),
            xy=Double(xy.high, xy.low + of_x * y.high + of_y * x.high),
            yy=Double(yy.high, yy.low + 2 * of_y * y.high),
        )

    def select(self, predictors: Sequence[int] | np.ndarray) -> Sums:
        """These predictors, in this order."""
        at = np.array(predictors, int)
        x, xy = jax.tree.map(lambda leaf: leaf[at], (self.x, self.xy))
        return replace(self, x=x, xx=self.xx[np.ix_(at, at)], xy=xy, is_absent=self.is_absent[at])

    def only(self, columns: Bool[Array, " p"] | None) -> Sums:
        """With zeros for the other predictors, whatever they held."""
        if columns is None:
            return self
        xx, xy = (
            zero_unless(columns[:, None] & columns[None], self.xx),
            zero_unless(columns, self.xy),
        )
        return replace(
            self, x=self.x.only(columns), xx=xx, xy=xy, is_absent=self.is_absent | ~columns
        )

    def checked(self) -> Sums:
        """With what is not finite noted and set to zero, or it would spoil shared gradients."""
        of_x = self.x_is_finite & self.x.is_finite() & (self.weight.high < jnp.inf)
        of_y = self.y_is_finite & self.y.is_finite() & of_x
        return replace(
            self,
            weight=zero_unless(of_x, self.weight),
            x=self.x.only(of_x[None]),
            xx=zero_unless(of_x[None, None], self.xx),
            y=self.y.only(of_y[None]),
            xy=zero_unless(of_y[None], self.xy),
            yy=zero_unless(of_y[None], self.yy),
            rss_error=jnp.where(of_y, self.rss_error, 0),
            x_is_finite=of_x,
            y_is_finite=of_y,
        )

    def scaled(self, factor: Array) -> Sums:
        """As if every weight were multiplied by `factor`."""
        fixed = lax.stop_gradient(factor)
        kept = jnp.where(self.weight.high * fixed == 0, fixed, 1)  # see `entering`

        def faded_columns(c: Columns) -> Columns:
            mean = c.mean.map(lambda word: lax.stop_gradient(word) + tangent_only(word) * kept)
            return replace(c, mean=mean, square=c.square * fixed, magnitude=c.magnitude * fixed)

        x, y = faded_columns(self.x), faded_columns(self.y)
        faded = {
            name: getattr(self, name) * jnp.broadcast_to(factor, getattr(self, name).high.shape)
            for name in ("weight", "xx", "xy", "yy")
        }
        return replace(self, x=x, y=y, rss_error=self.rss_error * fixed, **faded)

    def in_units(self, x_unit: Array, y_unit: Array) -> Sums:
        of_x, of_y = self.x.unit / x_unit, self.y.unit / y_unit
        x, y = (
            replace(c, unit=unit, square=c.square * r * r, magnitude=c.magnitude * r * r)
            for c, unit, r in ((self.x, x_unit, of_x), (self.y, y_unit, of_y))
        )
        return replace(
            self,
            x=x,
            y=y,
            xx=self.xx.map(lambda word: word * of_x[:, None] * of_x[None]),
            xy=self.xy.map(lambda word: word * of_x * of_y),
            yy=self.yy.map(lambda word: word * of_y * of_y),
            rss_error=self.rss_error * of_y[0] * of_y[0],
        )


def combine(a: Sums, b: Sums) -> Sums:
    """The sums of two sets of rows together, by Chan's update. Either may be empty."""
    heavy, light = choose(a.weight.high >= b.weight.high, (a, b), (b, a))  # step from the heavier
    weight = a.weight + b.weight
    share = stored(light.weight / or_one(weight))
    between = stored(heavy.weight * share)
    gaps = stored((light.x.mean - heavy.x.mean, light.y.mean - heavy.y.mean))

    def common_unit(first: Columns, second: Columns, gap: Double) -> Array:
        spread = jnp.maximum(*(c.unit * jnp.sqrt(c.square) for c in (first, second)))
        spread = jnp.maximum(spread, jnp.abs(gap.high) * jnp.sqrt(between.high))
        return unit_for(spread, first.mean.high * jnp.sqrt(weight.high))

    units = stored((common_unit(heavy.x, light.x, gaps[0]), common_unit(heavy.y, light.y, gaps[1])))
    a, b = a.in_units(*units), b.in_units(*units)
    steps = [
        gap.map(functools.partial(lax.mul, reciprocal(unit)))
        for gap, unit in zip(gaps, units, strict=True)
    ]
    within = replace(a, xx=a.xx + b.xx, xy=a.xy + b.xy, yy=a.yy + b.yy)
    entering = light.in_units(*units).entering()
    joined = within.joined_at(between, steps[0], steps[1], entering)
    xx, xy, yy = joined.xx, joined.xy, joined.yy

    means = [
        start + gap * share[None] + more * unit / or_one(weight).high
        for start, gap, more, unit in zip(
            (heavy.x.mean, heavy.y.mean), gaps, entering, units, strict=True
        )
    ]
    xx, xy, yy, means = stored((xx, xy, yy, means))

    def both(first: Columns, second: Columns, mean: Double, square: Array) -> Columns:
        magnitude = first.magnitude + second.magnitude
        return Columns(
            mean=mean,
            unit=first.unit,
            square=lax.stop_gradient(jnp.abs(square)),
            magnitude=magnitude,
            eps=jnp.maximum(first.eps, second.eps),
            ties=first.ties
            + second.magnitude
            / jnp.where(magnitude > 0, magnitude, 1)
            * (second.ties - first.ties),
        )

    return Sums(
        weight=weight,
        x=both(a.x, b.x, means[0], diagonal(xx.high)),
        xx=xx,
        y=both(a.y, b.y, means[1], yy.high),
        xy=xy,
        yy=yy,
        rss_error=lax.stop_gradient(jnp.hypot(a.rss_error, b.rss_error)),
        x_is_finite=a.x_is_finite & b.x_is_finite,
        y_is_finite=a.y_is_finite & b.y_is_finite,
        has_negative_weight=a.has_negative_weight | b.has_negative_weight,
        suits_intercept=a.suits_intercept & b.suits_intercept,
        is_absent=a.is_absent | b.is_absent,
    ).checked()


def diagonal(matrix: Float[Array, "p p"]) -> Float[Array, " p"]:
    """A strided slice, which fuses and vectorises where a gather does not."""
    p = len(matrix)
    return lax.slice_in_dim(matrix.reshape(p * p, *matrix.shape[2:]), 0, p * p, p + 1)


def bordered(xx: Array, xy: Array, yy: Array) -> Float[Array, "p+1 p+1"]:
    """The products of `[X y]` as one matrix."""
    return jnp.block([[xx, xy[:, None]], [xy[None], yy[None]]])


def unit_for(spread: Array, offset: Array | float = 0.0) -> Array:
    """A power of two above `spread`, in which `offset` too can be squared."""
    size = lax.stop_gradient(jnp.maximum(spread, jnp.abs(offset) * jnp.finfo(spread.dtype).eps))
    return jnp.where(size == 0, 1, power_of_two_above(size))


def reciprocal(unit: Array) -> Array:
    """Of a power of two. XLA would give a division a kernel of its own."""
    integer = jnp.dtype(f"int{8 * unit.dtype.itemsize}")
    one, bits = np.ones((), unit.dtype).view(integer), lax.bitcast_convert_type(unit, integer)
    return lax.bitcast_convert_type(2 * one - bits, unit.dtype)


def stored[T](values: T) -> T:
    """Or XLA would work double words out again in each kernel that reads them."""
    return each_number(lax.optimization_barrier, values)


def each_number(function: Callable[..., Any], *trees: Any) -> Any:
    """Like `jax.tree.map`, with a double word as one leaf."""
    return jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, Double))


def tangent_only(value: Array) -> Array:
    """Zero, with the derivatives of a finite `value`."""
    return value - lax.stop_gradient(value)


def or_one(weight: Double) -> Double:
    return choose(weight.high > 0, weight, Double.of(jnp.ones_like(weight.high)))
