"""Kernels that are chosen by shape give the same answers."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import regression

from jaxreg._arithmetic.double import Double
from jaxreg._least_squares import factor, products, projection
from jaxreg._least_squares.rows import Rows

X, y = regression(n=40, p=5)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("n", "p", "kind"),
    [
        (40, 2, None),
        (1, 5, float),
        (41, 5, bool),
        (1031, 5, float),
        (601, 13, bool),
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
    rows, shift = Rows(X, y[:, None], weights), np.full(p + 1, 0.5)
    exact = jax.jit(products.exact_products)(rows, shift, jnp.full(p + 2, 64.0)).value * 64**2
    kernels = products.fused_products, products.matmul_products, products.tall_products
    for got in (exact, *(jax.jit(kernel)(rows, shift) for kernel in kernels)):
        assert_allclose(got, want, rtol=1e-12)


def test_the_positions_of_rows_agree():
    root, slopes = np.tril(RNG.normal(size=(5, 5))), RNG.normal(size=5)
    plane = projection.Plane(Double(X[0], 1e-9 * X[1]), slopes, root)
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
    for kernel in (factor.unrolled_inverse_cholesky, factor.lapack_inverse_cholesky):
        assert_allclose(jax.jit(kernel)(matrix), want, atol=1e-14)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_double_words_keep_twice_the_digits_when_compiled(dtype):
    def formula(a, b, c):
        return (a * b + c) / (a + b * b)

    values = RNG.uniform(1, 2, (3, 200)).astype(dtype)
    got = jax.jit(lambda values: formula(*map(Double.of, values)))(values)
    for high, low, row in zip(got.high.tolist(), got.low.tolist(), values.T.tolist(), strict=True):
        want = formula(*map(Fraction, row))
        assert abs((Fraction(high) + Fraction(low)) / want - 1) < 8 * np.finfo(dtype).eps ** 2
