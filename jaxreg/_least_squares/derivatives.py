"""The solver's derivative, from the closed form, whichever method found the solution.

With `T = [[inverse, 0], [-slopes', 1]]`, the cross-products `C` of `[X y]` become
`T C T' = diag(I, rss)`. Every derivative of the factor follows from `T dC T'`, the `Change`. For
the weights, taking the rows into that basis first avoids squaring the condition number.

Under `vmap`, what belongs to the design must not come to depend on the response.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import Array, Float

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import matmul
from jaxreg._jax.records import replace, zero_unless
from jaxreg._least_squares.estimates import estimate
from jaxreg._least_squares.factor import Factor
from jaxreg._least_squares.problem import Problem, Rows, Solution
from jaxreg._least_squares.status import Status
from jaxreg._least_squares.sums import Columns, Sums, reciprocal


class Change(NamedTuple):
    """Of the products of the design, of those with the response, and of the response's own."""

    xx: Float[Array, "p p"]
    xy: Float[Array, " p"]
    yy: Float[Array, ""]


class Step(NamedTuple):
    """The tangent of the sums, all in their units."""

    weight: Float[Array, ""]
    x_mean: Float[Array, " p"]
    y_mean: Float[Array, ""]
    products: Change


def tangent(problem: Problem, moved: Problem, solution: Solution) -> Solution:
    sums, factor, intercept = solution.sums, solution.factor, problem.intercept
    if problem.rows and moved.rows:
        step, change, trace = _from_rows(problem, problem.rows, moved.rows, solution)
    else:
        step = _step_of(jax.tree.map(_dense, moved.sums), sums)
        change, trace = _turned(step, sums, factor, intercept)

    zero = zero_from_primal(solution)
    d_sums = replace(
        zero.sums,
        weight=Double.of(step.weight),
        x=replace(zero.sums.x, mean=Double.of(step.x_mean * sums.x.unit)),
        y=replace(zero.sums.y, mean=Double.of(step.y_mean * sums.y.unit)),
        xx=Double.of(step.products.xx),
        xy=Double.of(step.products.xy),
        yy=Double.of(step.products.yy[None]),
    )
    d_factor = _of_factor(solution, zero.factor, step, change, intercept)
    d_factor = replace(
        d_factor,
        centre=zero_unless(intercept, d_sums.x.mean),
        level=zero_unless(intercept, d_sums.y.mean[0]),
        level_variance=-step.weight * factor.level_variance * factor.level_variance,
    )

    def estimates(factor: Factor, count: Array) -> Any:
        df = count - int(intercept) - _sum(factor.columns.astype(count.dtype), 0)
        return estimate(sums, factor, df, solution.status, intercept)

    d_estimates = jax.jvp(estimates, (factor, problem.count), (d_factor, _dense(moved.count)))[1]
    d_log_root = jnp.where(solution.design_status == Status.OK, -trace / 2, 0)
    return replace(zero, sums=d_sums, factor=d_factor, log_root=d_log_root, estimates=d_estimates)


def _sum(terms: Array, axis: int = -1) -> Array:
    """Unlike `total`, it can be transposed."""
    return terms.sum(axis)


def _dense(tangent: Any) -> Any:
    return np.zeros(tangent.shape, tangent.dtype) if type(tangent) is SymbolicZero else tangent


def _step_of(moved: Any, sums: Sums) -> Step:
    x, y = moved.x.mean.value / sums.x.unit, moved.y.mean.value / sums.y.unit
    return Step(
        moved.weight.value, x, y[0], Change(moved.xx.value, moved.xy.value, moved.yy.value[0])
    )


def _turned(step: Step, sums: Sums, factor: Factor, intercept: bool) -> tuple[Change, Array]:
    """`T dC T'`, and the trace of its first block, which alone takes one product in reverse."""
    (xx, xy, yy), inverse, slopes = step.products, factor.inverse, factor.slopes
    left = xy - _sum(xx * slopes[None])
    change = Change(
        matmul(matmul(inverse, xx), inverse.T),
        _sum(inverse * left[None]),
        yy - _sum((xy + left) * slopes),
    )
    trace = (matmul(inverse.T, inverse) * xx).sum()
    if intercept:
        return change, trace
    # About zero, the means are one more row.
    x, y = _whitened(sums.x.scaled_mean().value, sums.y.scaled_mean().value[0], factor)
    dx, dy = _whitened(step.x_mean, step.y_mean, factor)
    dx, dy = (sums.weight.value * d + step.weight / 2 * at for d, at in ((dx, x), (dy, y)))
    half = x[:, None] * dx[None]
    change = Change(change.xx + half + half.T, change.xy + x * dy + dx * y, change.yy + 2 * y * dy)
    return change, trace + 2 * _sum(x * dx)


def _whitened(x: Array, y: Array, factor: Factor) -> tuple[Array, Array]:
    return _sum(factor.inverse * x[None]), y - _sum(factor.slopes * x)


def _from_rows(
    problem: Problem, rows: Rows, moved: Rows, solution: Solution
) -> tuple[Step, Change, Array]:
    sums, factor, intercept = solution.sums, solution.factor, problem.intercept
    (n, p), dtype = rows.X.shape, rows.X.dtype
    is_in = jnp.ones(n, bool) if rows.weights is None else rows.weights.astype(bool)
    dw: Any = moved.weights
    is_reweighted = dw is not None and type(dw) is not SymbolicZero and dw.dtype == dtype
    x_counts = sums.x_is_finite & (
        jnp.ones(p, bool) if problem.columns is None else problem.columns
    )

    def centred(values: Array, columns: Columns, digits: Any, counts: Array) -> Array:
        mean = columns.mean - digits.origin if digits else columns.mean
        values = jnp.where(counts, values - mean.high[None] - mean.low[None], 0)
        return values * reciprocal(columns.unit)[None]

    X = centred(rows.X, sums.x, rows.x_digits, x_counts[None])
    y = centred(rows.y[:, None], sums.y, rows.y_digits, sums.y_is_finite)[:, 0]
    is_read = (is_in | can_enter(X, y, is_in) if is_reweighted else is_in) & sums.x_is_finite
    X, y = jnp.where(is_read[:, None], X, 0), jnp.where(is_read, y, 0)
    x_is_in, y_is_in = is_in[:, None] & x_counts[None], is_in & sums.y_is_finite
    w = jnp.ones(n, dtype) if rows.weights is None else rows.weights.astype(dtype)
    w = jnp.where(is_read & (w >= 0), w, 0)
    Z = jnp.pad(X, ((0, 0), (1, 0)), constant_values=1) * w[:, None]
    Z = lax.optimization_barrier(Z)  # one copy, for X and y alike

    def against_rows(tangent: Array) -> Array:
        return jnp.tensordot(Z, tangent, (0, 0), precision=lax.Precision.HIGHEST)

    per_x, per_y = reciprocal(sums.x.unit), reciprocal(sums.y.unit)[0]
    of_x, with_y = jnp.zeros((p + 1, p), dtype), jnp.zeros(p, dtype)
    of_y, own = jnp.zeros(p + 1, dtype), jnp.zeros((), dtype)
    if type(moved.X) is not SymbolicZero:
        dX = jnp.where(x_is_in, moved.X, 0)
        of_x, with_y = against_rows(dX) * per_x[None], matmul(w * y, dX) * per_x
    if type(moved.y) is not SymbolicZero:
        dy = jnp.where(y_is_in, moved.y, 0) * per_y
        of_y, own = against_rows(dy), (w * y * dy).sum()
    weight = jnp.where(sums.weight.high > 0, sums.weight.value, 1)
    products = Change(of_x[1:] + of_x[1:].T, of_y[1:] + with_y, 2 * own)
    step = Step(jnp.zeros((), dtype), of_x[0] / weight, of_y[0] / weight, products)
    change, trace = _turned(step, sums, factor, intercept)
    if not is_reweighted:
        return step, change, trace

    dw = jnp.where(is_read, dw, 0)

    def reweighted(X: Array, y: Array) -> Change:
        return Change(matmul(X.T, X * dw[:, None]), matmul(X.T, y * dw), (y * y * dw).sum())

    more = Step(dw.sum(), matmul(X.T, dw) / weight, (y * dw).sum() / weight, reweighted(X, y))
    if not intercept:
        X, y = X + sums.x.scaled_mean().value[None], y + sums.y.scaled_mean().value[0]
    placed = matmul(X, factor.inverse.T)
    turned = reweighted(placed, y - matmul(X, factor.slopes))
    return jax.tree.map(jnp.add, (step, change, trace), (more, turned, _sum(_sum(placed**2) * dw)))


def can_enter(X: Array, y: Array, is_in: Array) -> Array:
    """Whether each row has a derivative in a weight of 0: its values are far from overflow."""
    limit = float(jnp.finfo(X.dtype).max) ** 0.4
    return in_every_response(jnp.abs(y) < limit, (jnp.abs(X) < limit).all(1) & ~is_in)


@jax.custom_batching.custom_vmap
def in_every_response(of_response: Array, of_design: Array) -> Array:
    """Both flags. Under `vmap`, responses that share their design must all have theirs."""
    return of_response & of_design


@in_every_response.def_vmap
def _across_responses(size: int, mapped: list[bool], *flags: Array) -> tuple[Array, bool]:
    of_response, of_design = flags
    if not mapped[1]:
        return in_every_response(of_response.all(0), of_design), False
    return in_every_response(jnp.broadcast_to(of_response, of_design.shape), of_design), True


def _of_factor(
    solution: Solution, zero: Factor, step: Step, change: Change, intercept: bool
) -> Factor:
    factor, is_sound = solution.factor, solution.design_status == Status.OK
    dx, dy = zero_unless(intercept, _whitened(step.x_mean, step.y_mean, factor))
    xx, dx = zero_unless(is_sound, (change.xx, dx))
    xy, yy, dy = zero_unless(is_sound & solution.sums.y_is_finite, (change.xy, change.yy, dy))
    p = len(xx)
    turn = xx * (np.tri(p) - np.eye(p) / 2).astype(xx.dtype)
    return replace(
        zero,
        inverse=-matmul(turn, factor.inverse),
        origin=-_sum(turn * factor.origin[None]) - dx,
        slopes=_sum(factor.inverse * xy[:, None], 0),
        intercept=dy + _sum(factor.origin * xy),
        effects=xy + _sum(turn * factor.effects[:, None], 0),
        rss=yy,
    )
