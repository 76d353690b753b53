import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from oracle import slow
from scipy import stats

import jaxreg

PAIRS = {
    "T": (jaxreg.StudentT(6, 1, 2), stats.t(6, 1, 2)),
    "Normal": (jaxreg.Normal(1, 2), stats.norm(1, 2)),
    "F": (jaxreg.F(3, 11), stats.f(3, 11)),
    "Gamma": (jaxreg.Gamma(4.5, 2), stats.gamma(4.5, scale=1 / 2)),
    "Gamma below 1": (jaxreg.Gamma(0.3, 2), stats.gamma(0.3, scale=1 / 2)),
    "narrow Gamma": (jaxreg.Gamma(1e5, 2), stats.gamma(1e5, scale=1 / 2)),
    "InverseGamma": (jaxreg.InverseGamma(4.5, 2), stats.invgamma(4.5, scale=2)),
}


@pytest.mark.parametrize(("ours", "scipys"), PAIRS.values(), ids=PAIRS)
def test_moments_intervals_and_draws_agree_with_scipy(ours, scipys):
    assert_allclose([ours.mean, ours.variance], scipys.stats(), rtol=1e-13)
    assert_allclose(ours.interval(0.9), scipys.interval(0.9), rtol=1e-10)
    assert stats.kstest(ours.sample(jax.random.key(0), 100_000), scipys.cdf).pvalue > 1e-3


def test_moments_that_do_not_exist_are_not_finite():
    t = jaxreg.StudentT([1, 2, 3])
    assert_allclose(t.mean, [np.nan, 0, 0])
    assert_allclose(t.variance, [np.nan, np.inf, 3])
    assert jaxreg.InverseGamma(1, 1).mean == np.inf


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method", "at"),
    [
        ("StudentT", "sf", 0.0),
        ("StudentT", "log_sf", 3.5),
        ("StudentT", "quantile", 0.5),
        ("Normal", "log_sf", 4.0),
        ("Normal", "quantile", 0.5),
        ("F", "cdf", 1.3),
        ("Gamma", "quantile", 0.9),
        ("InverseGamma", "log_prob", 0.4),
    ],
)
def test_derivatives_in_the_point_and_the_parameters(family, method, at):
    def value(x, a, b):
        return getattr(getattr(jaxreg, family)(a, b), method)(x)

    second = 0.0 if family == "StudentT" else 6.0
    order = 1 if method == "quantile" and family == "Gamma" else 2
    check_grads(jax.jit(value), (at, 4.0, second), order, modes=["rev"], eps=1e-5)


def test_draws_can_be_differentiated_in_the_shape():
    mean = jax.grad(lambda a: jaxreg.Gamma(a, 2.0).sample(jax.random.key(0), 20_000).mean())(3.0)
    assert abs(mean - 0.5) < 0.01


def test_parameters_stay_aligned_after_vmap():
    df, loc = jnp.array([3.0, 5, 9]), jnp.array([0.0, 1, 2])
    batch = jax.vmap(lambda df: jaxreg.StudentT(df, loc))(df)
    assert_allclose(batch.cdf(0.5), stats.t.cdf(0.5, np.c_[df], np.array(loc)), rtol=1e-13)
    assert batch.sample(jax.random.key(0), (2,)).shape == (2, 3, 3)


def test_python_numbers_follow_the_arrays():
    assert jaxreg.StudentT(5).cdf(np.float32(1)).dtype == np.float32
    assert jaxreg.StudentT(np.float32(5)).interval(0.9)[0].dtype == np.float32


@pytest.mark.parametrize(
    ("call", "bad", "words"),
    [
        (lambda v: jaxreg.StudentT(v).cdf(1.0), -1.0, "positive df"),
        (lambda v: jaxreg.Gamma(1.0, v).mean, 0.0, "positive"),
        (lambda v: jaxreg.F(2, 3).quantile(v), 97.5, "probability"),
        (lambda v: jaxreg.StudentT(3).interval(v)[0], 95.0, "level"),
    ],
)
def test_a_bad_value_raises_or_gives_nan_if_traced(call, bad, words):
    with pytest.raises(ValueError, match=words):
        call(bad)
    assert np.isnan(jax.jit(call)(bad))


def test_an_invalid_member_leaves_a_shared_gradient_alone():
    def total(x, scale):
        return jnp.nansum(jaxreg.StudentT(4.0, 0.0, scale).log_prob(x))

    slope = jax.jit(jax.grad(total))(1.0, jnp.array([1.0, jnp.nan]))
    assert_allclose(slope, -1.0)


@pytest.mark.parametrize("family", [jaxreg.Normal, slow(jaxreg.StudentT), slow(jaxreg.Gamma)])
def test_an_infinite_bound_adds_nothing_to_a_gradient(family):
    def mass(parameters, points):
        return family(*parameters).cdf(points).sum()

    slope, at = jax.jit(jax.grad(mass)), (3.0, 2.0)
    assert_allclose(slope(at, np.array([np.inf, 1, -np.inf])), np.divide(slope(at, np.ones(3)), 3))


def test_a_level_near_one_keeps_its_digits_in_float32(float32):
    assert_allclose(jaxreg.StudentT(10).interval(1 - 1e-8)[1], stats.t.isf(5e-9, 10), rtol=1e-5)
