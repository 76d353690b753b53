import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import dataset, exact_fit, regression, relative_error

import jaxreg

X, y = regression()


def test_descriptive_statistics_equal_numpys():
    moments, Z = jaxreg.moments(X, y), np.c_[X, y]
    assert moments.count == len(y)
    assert_allclose(moments.mean, Z.mean(0))
    assert_allclose(moments.covariance, np.cov(Z.T))
    assert_allclose(moments.correlation, np.corrcoef(Z.T))


@pytest.mark.parametrize("intercept", [True, False])
def test_pieces_that_are_singular_alone_merge_to_the_exact_fit(intercept):
    X, y = dataset("longley")
    pieces = [jaxreg.moments(X[i : i + 4], y[i : i + 4]) for i in (0, 4, 8, 12, 16)]
    post = jaxreg.posterior(jaxreg.merge(*pieces), intercept=intercept)
    assert relative_error(post, exact_fit(X, y, intercept=intercept)) < 1e-14


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1e-5, 1e-7])
def test_the_moments_of_a_close_fit_hold_its_residuals(noise):
    X, y = regression(n=4000, p=14)
    y = X.sum(1) + noise * np.sin(y)
    wanted, halves = exact_fit(X, y), [(X[:1900], y[:1900]), (X[1900:], y[1900:])]
    merged = jaxreg.merge(*(jaxreg.moments(*half) for half in halves))
    assert relative_error(jaxreg.posterior(merged), wanted) < 1e-12
    assert relative_error(jaxreg.fit_blocks(halves), wanted) < 1e-12


@pytest.mark.slow
def test_a_count_does_not_stall_in_float32(float32):
    moments = row = jaxreg.moments([1.0], [2.0])
    for _ in range(24):
        moments = jaxreg.merge(moments, moments)
    assert jaxreg.merge(moments, row, row, row, row).count == 2**24 + 4


def test_one_piece_can_join_a_batch():
    Y = np.c_[y, y**2]
    merged = jaxreg.merge(jaxreg.moments(X[:9], y[:9]), jaxreg.moments(X[9:], Y[9:]))
    assert_allclose(jaxreg.posterior(merged).coef[1], exact_fit(X, np.r_[y[:9], y[9:] ** 2]).coef)


def test_a_fault_in_one_piece_is_not_forgotten():
    merged = jaxreg.merge(jaxreg.moments(X, y), jaxreg.moments(X, y * np.nan))
    assert np.isnan(merged.mean).all()
    assert jax.jit(jaxreg.posterior)(merged).status == jaxreg.Status.NON_FINITE


def test_pieces_must_have_one_width():
    with pytest.raises(ValueError, match="same predictors"):
        jaxreg.merge(jaxreg.moments(X, y), jaxreg.moments(X[:, 0], y))
