"""Which method ran, so that a broken cheap one cannot hide behind a dear one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import exact_fit, further, regression, relative_error, slow

import jaxreg
from jaxreg._inputs.data import Data
from jaxreg._least_squares.problem import Method
from jaxreg._least_squares.solve import solve
from jaxreg._least_squares.tuning import CPU
from jaxreg._model.moments import reduce_rows
from jaxreg._model.reduction import each_response, posed

pytestmark = pytest.mark.optimised
ONE, TWO, THREE = Method


def solved(X, y, weights=None, intercept=True):
    def of_response(rows):
        solution = reduce_rows(rows, intercept)[1]
        return solution.method, solution.estimates

    return each_response(of_response, Data(X, y, weights, None))


# On both sides of each switch: rows in a block, fused sums, a looped factor, a large batch, and
# work enough to refine.
@pytest.mark.parametrize(
    ("batch", "n", "p", "weighted", "close"),
    [
        (4, 40, 2, False, THREE),
        (CPU.large_batch - 1, 256, 5, True, TWO),
        further(CPU.large_batch, 257, 5, False, TWO),
        further(20, 300, CPU.fused_predictors, True, TWO),
        (20, 300, CPU.fused_predictors + 1, False, TWO),
        further(CPU.large_batch, 120, CPU.looped_predictors, False, TWO),
        slow(CPU.large_batch, 120, CPU.looped_predictors + 1, True, TWO),
    ],
)
def test_each_member_takes_the_cheapest_method_that_is_accurate(batch, n, p, weighted, close):
    rng = np.random.default_rng(n)
    X, noise = rng.normal(3, 1, size=(batch, n, p)), rng.normal(size=(batch, n))
    X[3, :, 1] = X[3, :, 0] + 1e-5 * X[3, :, 1]
    noise[1:3] *= [[1e-4], [1e-12]]
    y, w = X.sum(2) / p**0.5 + noise, rng.uniform(1, 2, (batch, n)) if weighted else None
    methods, found = jax.device_get(jax.jit(jax.vmap(solved))(X, y, w))
    assert methods.tolist() == [ONE, close, close, THREE] + [ONE] * (batch - 4)
    for i in range(4):
        one = jax.tree.map(lambda a, i=i: a[i], found)
        assert relative_error(one, exact_fit(X[i], y[i], w[i] if weighted else None)) < 1e-12


@pytest.mark.parametrize("intercept", [True, slow(False)])
def test_many_responses_keep_to_the_cheap_methods(intercept):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(100, 3)), rng.normal(size=(100, 2000))
    Y[:, 1], Y[:, 2], Y[:, 3] = X[:, 0] + 1e-9 * Y[:, 0], np.nan, 0
    methods, found = jax.jit(lambda X, Y: solved(X, Y, None, intercept))(X, Y)
    assert np.flatnonzero(methods != ONE).tolist() == [1]
    assert methods[1] == TWO
    for i in (0, 1):
        one = jax.tree.map(lambda a, i=i: a[i], found)
        assert relative_error(one, exact_fit(X, Y[:, i], None, intercept)) < 1e-12


def test_moments_take_the_cheapest_method_too():
    X, y = regression(n=50)
    method = jax.jit(lambda m: solve(posed(m._sums, m._count, True, None, None)).method)
    close = np.c_[X[:, :2], X[:, 0] + 1e-5 * X[:, 2]]
    for data, want in (((X, y), ONE), ((close, y), THREE), ((X, X[:, 0] + 1e-5 * y), THREE)):
        moments = jaxreg.moments(*data)
        assert method(moments) == want
        assert relative_error(jaxreg.posterior(moments), exact_fit(*data)) < 1e-12


@pytest.mark.slow
def test_the_sums_of_a_refined_fit_give_that_fit_again():
    X, y = regression(n=300, p=2)
    Y = X[:, :1] + y[:, None] * jnp.geomspace(1e-6, 1, 600)[None]
    posts = jaxreg.posterior(jaxreg.moments(X, Y))
    assert relative_error(posts[0], exact_fit(X, Y[:, 0])) < 1e-12
