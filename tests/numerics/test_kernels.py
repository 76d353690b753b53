"""Kernels that are chosen by shape give the same answers."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import regression

from jaxreg._numerics import factor, products
from jaxreg._numerics.double import Double
from jaxreg._numerics.rows import Rows

X, y = regression(n=40, p=5)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize("weights", [None, RNG.random(40) < 0.7, RNG.random(40)])
def test_the_cross_products_agree(weights):
    rows = jax.tree.map(jnp.asarray, Rows(X, y[None], weights))
    shift = jnp.asarray(np.r_[X[0], y[0]])
    Z = np.c_[np.ones(40), np.c_[X, y] - np.asarray(shift)]
    want = Z.T * (1 if weights is None else weights) @ Z
    exact = jax.jit(products.exact_products)(rows, shift, jnp.full(7, 32.0)).value * 32**2
    kernels = products.fused_products, products.matmul_products, products.tall_products
    for got in (exact, *(kernel(rows, shift) for kernel in kernels)):
        assert_allclose(got, want, rtol=1e-12)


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
