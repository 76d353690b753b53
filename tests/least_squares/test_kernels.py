"""Kernels that are chosen by shape give the same answers."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import regression

from jaxreg._arithmetic.double import Double
from jaxreg._inference import projection
from jaxreg._least_squares import factor, products
from jaxreg._least_squares.problem import Rows
from jaxreg._least_squares.rows import Window
from jaxreg._least_squares.tuning import CPU, GPU

pytestmark = pytest.mark.optimised
X, y = regression(n=40, p=5)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("n", "p", "kind"),
    [
        (40, 2, None),
        (1, 5, float),
        (41, 5, bool),
        (1031, 5, float),
        (601, 9, bool),
        (2500, 1, None),
    ],
)
def test_the_cross_products_agree(n, p, kind):
    X, y = regression(n=n, p=p)
    weights = None if kind is None else (RNG.random(n) * (np.arange(n) % 3 != 1)).astype(kind)
    Z = np.c_[np.ones(n), X - 0.5, y - 0.5]
    want = Z.T * (1 if weights is None else weights) @ Z
    if weights is not None:
        X[weights == 0] = np.nan

    def by(kernel, copies, by_column=True):
        def run(X, y, weights):
            X, weights = jax.tree.map(lambda leaf: leaf[None, None], (X, weights))
            Y = jnp.broadcast_to(y, (1, copies, n))
            window = Window.on(Rows(X, Y, weights, None, None, by_column), 1)
            shifts = window.inward((jnp.full((p, 1, 1), 0.5), jnp.full((1, copies, 1), 0.5)))
            return jax.tree.map(
                lambda leaf: leaf[..., -1] if copies > 1 else leaf, kernel(window, shifts)
            )

        return jax.jit(run)(X, y, weights)

    def plain(tuning):
        return lambda window, shifts: products.products(window, *shifts, tuning)

    def exact(window, shifts):
        units = [jnp.full_like(a, 64.0) for a in (shifts[0][:1], *shifts)]
        found = products.exact_products(window, shifts, units, CPU)
        return [part.value * 64**2 for part in found]

    fused, wide = CPU._replace(fused_predictors=p), CPU._replace(fused_predictors=0)
    kernels = plain(fused), plain(GPU), plain(wide), exact
    for design, cross, own in [
        *(by(k, 1) for k in kernels),
        by(plain(CPU), 2),
        by(plain(CPU), 2, False),
        by(exact, 2),
    ]:
        assert_allclose(design, want[:-1, :-1], rtol=1e-12)
        assert_allclose([*cross, *own], want[-1], rtol=1e-12)


def test_the_positions_of_rows_agree():
    root, slopes = np.tril(RNG.normal(size=(5, 5))), RNG.normal(size=5)
    plane = Double(X[0], 1e-9 * X[1]), np.vstack([slopes, root])
    centred, holed = X - X[0] - 1e-9 * X[1], X.copy()
    holed[3, 1], holed[7, 4] = np.nan, -np.inf
    whole = np.isfinite(holed).all(1)
    for kernel in (projection.fused_position, projection.matmul_position):
        rise, distance, complete = jax.jit(kernel)(plane, holed)
        assert (complete == whole).all()
        assert_allclose(rise[whole], (centred @ slopes)[whole], rtol=1e-12)
        assert_allclose(distance[whole], ((centred @ root.T) ** 2).sum(1)[whole], rtol=1e-12)


def test_the_factorisations_agree():
    matrix = jnp.asarray(X.T @ X)
    want = np.linalg.inv(np.linalg.cholesky(matrix))
    for tuning in (CPU, CPU._replace(large_batch=1)):
        got = jax.jit(factor.inverse_cholesky, static_argnums=1)(matrix, tuning)
        assert_allclose(got, want, atol=1e-14)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_double_words_keep_twice_the_digits_when_compiled(dtype):
    def formula(a, b, c):
        return (a * b + c) / (a + b * b)

    values = RNG.uniform(1, 2, (3, 200)).astype(dtype)
    got = jax.jit(lambda values: formula(*map(Double.of, values)))(values)
    for high, low, row in zip(got.high.tolist(), got.low.tolist(), values.T.tolist(), strict=True):
        want = formula(*map(Fraction, row))
        assert abs((Fraction(high) + Fraction(low)) / want - 1) < 8 * np.finfo(dtype).eps ** 2
