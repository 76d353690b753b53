"""The solvers, with derivatives from the closed form, whichever method found the solution.

With `T = [[root, 0], [-slopes', 1]]`, the cross-products `C` become `T C T' = diag(I, rss)`. Every
derivative follows from `T dC T'`. For the weights, taking the rows into that basis first avoids
squaring the condition number.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxreg._arithmetic.double import Double
from jaxreg._arithmetic.reductions import matmul
from jaxreg._jax.records import choose, zero_unless
from jaxreg._least_squares.factor import Factor, exact_factor
from jaxreg._least_squares.methods import Solution
from jaxreg._least_squares.products import beside_ones
from jaxreg._least_squares.rank import independent
from jaxreg._least_squares.rows import Rows
from jaxreg._least_squares.solve import solve
from jaxreg._least_squares.sums import Sums

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Shaped


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve_rows(
    intercept: bool,
    X: Float[Array, "n p"],
    y: Float[Array, " n"],
    weights: Shaped[Array, " n"] | None,
) -> Solution:
    return solve(X, y, weights, intercept)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve_sums(intercept: bool, sums: Sums) -> Factor:
    return exact_factor(sums, intercept).of_response(0)


@functools.partial(solve_rows.defjvp, symbolic_zeros=True)
def _rows_rule(intercept: bool, primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    solution = solve_rows(intercept, *primals)
    (X, y, weights), (dX, dy, dw) = primals, tangents
    rows, p = Rows(X, y[:, None], weights), X.shape[1]
    finite = solution.sums.is_finite() & (solution.sums.weight.high > 0)
    sums = choose(finite, solution.sums, Sums.empty(p + 1, X.dtype))
    factor, sound = _sound(solution.sums, solution.factor)
    basis = _basis(factor)

    def about(origin: Double) -> Array:
        """The rows of `[1 X y]` in the sums' units, and zero where they do not count."""
        shifted = [
            (values - origin.high[None, at] - origin.low[None, at]) * (1 / sums.unit[None, at])
            for values, at in ((rows.X, slice(p)), (rows.Y, slice(p, None)))
        ]
        return jnp.where(finite, rows.present(beside_ones(shifted[0], shifted[1], p + 2)), 0)

    centred = about(sums.mean)
    weighted = (
        centred * jnp.where(finite, rows.precisions(), 0)[:, None] if rows.weighted else centred
    )
    weighted = jax.lax.optimization_barrier(weighted)  # one copy, for X and y alike

    def against_rows(tangent: Any) -> Array:
        """In reverse mode this one product is the whole gradient."""
        if type(tangent) is SymbolicZero:
            return jnp.zeros((p + 2, *tangent.shape[1:]), X.dtype)
        return jnp.where(finite, matmul(weighted.T, rows.present(tangent)), 0)

    moved = jnp.column_stack([against_rows(dX), against_rows(dy)]) / sums.unit[None]
    d_weight, d_totals, half = jnp.zeros_like(sums.weight.high), moved[0], moved[1:]
    turned = matmul(basis, half)
    if not intercept:
        turned += matmul(basis, sums.mean.value / sums.unit)[:, None] * d_totals[None]
    turned = matmul(turned, basis.T)
    d_scatter, change = half + half.T, turned + turned.T

    if rows.weighted and type(dw) is not SymbolicZero:
        dw = jnp.where(finite, rows.present(dw), 0)[:, None]
        reweighted = matmul(centred.T, centred * dw)
        d_weight, d_totals = reweighted[0, 0], d_totals + reweighted[0, 1:]
        modelled = centred if intercept else about(sums.mean.map(jnp.zeros_like))
        whitened = matmul(modelled[:, 1:], basis.T)
        d_scatter, change = (
            d_scatter + reweighted[1:, 1:],
            change + matmul(whitened.T, whitened * dw),
        )

    d_mean = d_totals / jnp.where(finite, sums.weight.value, 1)
    d_sums = Sums(
        Double.of(d_weight), Double.of(d_mean * sums.unit), Double.of(d_scatter), 0 * sums.unit
    )
    d_factor = _factor_tangent(factor, *zero_unless(sound, (change, d_mean)), intercept)
    return solution, Solution(
        d_sums, d_factor, zero_from_primal(solution.in_double_words, symbolic_zeros=True)
    )


@solve_sums.defjvp
def _sums_rule(
    intercept: bool, primals: tuple[Sums], tangents: tuple[Sums]
) -> tuple[Factor, Factor]:
    (sums,), (d_sums,) = primals, tangents
    solved = solve_sums(intercept, sums)
    factor, sound = _sound(sums, solved)
    basis = _basis(factor)
    d_mean = d_sums.mean.value / sums.unit
    change = matmul(matmul(basis, d_sums.scatter.value), basis.T)
    if not intercept:
        mean, step = (
            jnp.sum(basis * v[None, :], axis=-1) for v in (sums.mean.value / sums.unit, d_mean)
        )
        half = mean[:, None] * (sums.weight.value * step + d_sums.weight.value / 2 * mean)[None, :]
        change += half + half.T
    return solved, _factor_tangent(factor, *zero_unless(sound, (change, d_mean)), intercept)


def _factor_tangent(factor: Factor, change: Array, d_mean: Array, intercept: bool) -> Factor:
    """From `change`, which is `T dC T'`, and the change of the mean in the sums' units."""
    p = len(factor.root)
    cross = change[p, :p]
    turn = change[:p, :p] * (np.tri(p) - np.eye(p) / 2).astype(change.dtype)
    shift = (
        jnp.sum(_basis(factor) * d_mean[None, :], axis=-1) if intercept else jnp.zeros_like(d_mean)
    )
    return Factor(
        root=-matmul(turn, factor.root),
        lever=-jnp.sum(turn * factor.lever[None, :], axis=-1) - shift[:p],
        slopes=jnp.sum(factor.root * cross[:, None], axis=0),
        intercept=shift[p] + jnp.sum(factor.lever * cross, axis=-1),
        effects=cross + jnp.sum(turn * factor.effects[:, None], axis=0),
        rss=change[p, p],
    )


def _sound(sums: Sums, factor: Factor) -> tuple[Factor, Array]:
    sound = independent(sums, factor).all() & jnp.isfinite(factor.rss)
    return choose(sound, factor, Factor.stand_in(len(factor.root), factor.rss.dtype)), sound


def _basis(factor: Factor) -> Array:
    upper = jnp.pad(factor.root, ((0, 0), (0, 1)))
    return jnp.concatenate([upper, jnp.append(-factor.slopes, jnp.ones_like(factor.rss))[None]])
