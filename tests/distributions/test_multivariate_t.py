import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg

LOC, SCALE = np.array([1.0, -2]), np.array([[2.0, 1.2], [1.2, 1]])
T = jaxreg.MultivariateT(5, LOC, SCALE)


def test_density_and_moments_agree_with_scipy():
    points = np.random.default_rng(0).normal(size=(4, 3, 2))
    assert_allclose(T.log_prob(points), stats.multivariate_t(LOC, SCALE, 5).logpdf(points))
    assert_allclose(T.covariance, SCALE * 5 / 3)
    assert_allclose(T.marginals.scale, np.sqrt([2, 1]))


def test_draws_share_their_mixing_variable():
    draws = np.asarray(T.sample(jax.random.key(0), 50_000))
    form = np.einsum("ni,ij,nj->n", draws - LOC, np.linalg.inv(SCALE), draws - LOC) / 2
    assert stats.kstest(form, stats.f(2, 5).cdf).pvalue > 1e-3
    assert_allclose(T.mass_outside(draws), stats.f(2, 5).sf(form), rtol=1e-9)
    assert abs(np.mean(T.in_hpd(draws, 0.8)) - 0.8) < 0.01


def test_a_batch_as_large_as_the_dimension():
    batch = jax.vmap(lambda df: jaxreg.MultivariateT(df, LOC, SCALE))(np.array([3.0, 8]))
    want = [stats.multivariate_t(LOC, SCALE, df).logpdf([0, 0]) for df in (3, 8)]
    assert_allclose(batch.log_prob([0, 0]), want)
    assert_allclose(batch.marginals.variance, np.outer([3, 8 / 6], [2, 1]))
    assert batch.log_prob(batch.sample(jax.random.key(0), (4,))).shape == (4, 2)


@pytest.mark.parametrize("scale", [[[1, 2], [2, 1]], [[2, 1], [0, 1]]])
def test_the_scale_must_be_symmetric_positive_definite(scale):
    with pytest.raises(ValueError, match="symmetric positive definite"):
        jaxreg.MultivariateT(3, LOC, scale)


def test_infinite_df_gives_the_normal():
    law, normal = jaxreg.MultivariateT(np.inf, LOC, SCALE), stats.multivariate_normal(LOC, SCALE)
    draws = np.asarray(law.sample(jax.random.key(0), 50_000))
    form = np.einsum("ni,ij,nj->n", draws - LOC, np.linalg.inv(SCALE), draws - LOC)
    assert stats.kstest(form, stats.chi2(2).cdf).pvalue > 1e-3
    assert_allclose(law.mass_outside(draws), stats.chi2(2).sf(form), rtol=1e-9)
    assert_allclose(law.log_prob(draws[:12].reshape(4, 3, 2)).ravel(), normal.logpdf(draws[:12]))
    assert_allclose(law.covariance, SCALE)
