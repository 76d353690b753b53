"""The solvers, with derivatives from the closed form, whichever method found the solution.

With `T = [[root, 0], [-slopes', 1]]`, the cross-products `C` become `T C T' = diag(I, rss)`. Every
derivative follows from `T dC T'`. Taking the rows into that basis first avoids squaring the
condition number.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxreg._numerics.double import Double
from jaxreg._numerics.factor import Factor, exact_factor
from jaxreg._numerics.fused import matmul
from jaxreg._numerics.methods import Solution
from jaxreg._numerics.pytree import choose, zero_unless
from jaxreg._numerics.rank import independent
from jaxreg._numerics.solve import solve
from jaxreg._numerics.sums import Sums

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
    finite = solution.sums.is_finite() & (solution.sums.weight.high > 0)
    sums = choose(finite, solution.sums, Sums.empty(X.shape[1] + 1, X.dtype))
    factor, sound = _sound(solution.sums, solution.factor)
    weight = jnp.where(finite, sums.weight.value, 1)

    counts = finite if weights is None else (finite & weights.astype(bool))[:, None]
    w = jnp.where(counts, 1 if weights is None else weights[:, None].astype(X.dtype), 0).astype(
        X.dtype
    )
    Z, dZ = _beside(X, y), jnp.where(counts, _beside(_dense(dX), _dense(dy)), 0)
    dw = None if dw is None or type(dw) is SymbolicZero else jnp.where(counts, dw[:, None], 0)
    centred = jnp.where(counts, Z - sums.mean.high[None] - sums.mean.low[None], 0)
    per_unit = 1 / sums.unit[None]

    def products(rows: Array, basis: Array | None) -> Array:
        """`T dC T'`, for `rows` that are in the basis `T` already."""
        half = matmul((rows * w).T, dZ) * per_unit
        half = half if basis is None else matmul(half, basis.T)
        return half + half.T if dw is None else half + half.T + matmul(rows.T, rows * dw)

    d_weight = jnp.zeros_like(weight) if dw is None else dw.sum()
    d_mean = jnp.sum(w * dZ if dw is None else w * dZ + dw * centred, axis=0) / weight
    d_sums = Sums(
        Double.of(d_weight),
        Double.of(d_mean),
        Double.of(products(centred * per_unit, None)),
        0 * sums.unit,
    )
    basis = _basis(factor)
    whitened = matmul((centred if intercept else jnp.where(counts, Z, 0)) * per_unit, basis.T)
    moved = zero_unless(sound, (products(whitened, basis), d_mean / sums.unit))
    d_factor = _factor_tangent(factor, *moved, intercept)
    return solution, Solution(d_sums, d_factor, np.zeros((), jax.dtypes.float0))  # type: ignore[arg-type]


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


def _beside(X: Array, y: Array) -> Array:
    return jnp.concatenate([X, y[:, None]], axis=1)


def _dense(tangent: Any) -> Array:
    return jnp.zeros(tangent.shape, tangent.dtype) if type(tangent) is SymbolicZero else tangent
