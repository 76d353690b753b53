import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import design, exact_fit, regression
from scipy import stats

import jaxreg
from jaxreg._jax.records import replace

X, y = regression()
NEW, NEW_WEIGHTS = regression(seed=1, n=4)[0], np.array([1, 2, 0.5, 4])


@pytest.mark.parametrize("intercept", [True, False])
def test_predictions_follow_the_textbook(intercept):
    post, exact, A = (
        jaxreg.fit(X, y, intercept=intercept),
        exact_fit(X, y, None, intercept),
        design(NEW, intercept),
    )
    of_mean = exact.s**2 * A @ exact.V @ A.T
    of_new = of_mean + np.diag(exact.s**2 / NEW_WEIGHTS)
    assert_allclose(jaxreg.predict_mean(post, NEW).scale ** 2, np.diag(of_mean))
    want = stats.t.interval(0.95, exact.df, A @ exact.coef, np.sqrt(np.diag(of_new)))
    assert_allclose(jaxreg.predict(post, NEW, weights=NEW_WEIGHTS).interval(), want)
    joint = jaxreg.predict_joint(post, NEW, weights=NEW_WEIGHTS)
    assert_allclose(
        joint.log_prob(y[:4]), stats.multivariate_t(A @ exact.coef, of_new, exact.df).logpdf(y[:4])
    )


@pytest.mark.parametrize("kind", ["predict", "predict_mean", "predict_joint"])
def test_draws_of_new_rows_are_joint(kind):
    exact, rows = exact_fit(X, y), 3 * NEW
    options = {} if kind == "predict_mean" else {"weights": NEW_WEIGHTS}
    law = getattr(jaxreg, kind)(jaxreg.fit(X, np.c_[-y, y]), rows, **options)
    scale = exact.s**2 * (
        design(rows) @ exact.V @ design(rows).T + np.diag(1 / NEW_WEIGHTS) * bool(options)
    )
    fitted, rows[:] = design(rows) @ exact.coef, 0  # the caller may reuse its array
    misses = np.asarray(law.sample(jax.random.key(0), 20_000))[:, 1] - fitted
    form = np.einsum("ni,ij,nj->n", misses, np.linalg.inv(scale), misses) / 4
    assert stats.kstest(form, stats.f(4, exact.df).cdf).pvalue > 1e-3
    known_sigma = replace(law, df=np.inf * law.df)
    misses = np.asarray(known_sigma.sample(jax.random.key(0), 20_000))[:, 1] - fitted
    form = np.einsum("ni,ij,nj->n", misses, np.linalg.inv(scale), misses)
    assert stats.kstest(form, stats.chi2(4).cdf).pvalue > 1e-3


def test_the_joint_density_of_many_rows_needs_no_square_matrix():
    (X_new, y_new), post = regression(n=50_000), jaxreg.fit(X, y)
    both = jaxreg.fit(np.r_[X, X_new], np.r_[y, y_new])
    joint = jaxreg.predict_joint(post, X_new)
    assert_allclose(joint.log_prob(y_new), both.log_marginal - post.log_marginal)
    with pytest.raises(ValueError, match="limit of 20,000"):
        _ = joint.scale_matrix


@pytest.mark.parametrize("offset", [0, 1e5])
def test_the_joint_density_and_its_slope_hold_near_the_data_and_far_from_them(offset):
    X_new, y_new = regression(seed=1)
    post, both = jaxreg.fit(X, y), exact_fit(np.r_[X, X_new + offset], np.r_[y, y_new])
    value, slope = jax.value_and_grad(jaxreg.predict_joint(post, X_new + offset).log_prob)(y_new)
    assert_allclose(value, both.log_marginal - exact_fit(X, y).log_marginal, rtol=1e-9)
    residuals = y_new - design(X_new + offset) @ both.coef
    assert_allclose(slope, -residuals / both.s**2, atol=1e-8)


def test_the_straight_line_formulas_hold_far_from_the_origin():
    x = np.arange(30.0)
    post, at, sxx = jaxreg.fit(x + 1e12, y), np.array([3.0, 40]), 30 * x.var()
    slope = np.corrcoef(x, y)[0, 1] * y.std() / x.std()
    for law in (
        jaxreg.predict_mean(post, at + 1e12),
        jaxreg.contrast(post, design(at + 1e12)).marginals,
    ):
        assert_allclose(law.loc, y.mean() + slope * (at - x.mean()), rtol=1e-12)
        assert_allclose((law.scale / post.s) ** 2, 1 / 30 + (at - x.mean()) ** 2 / sxx, rtol=1e-12)
    assert_allclose(jaxreg.fit_statistics(post).explained_deviance, slope**2 * sxx)


def test_many_new_rows_are_predicted_in_chunks_that_join_up():
    many = np.random.default_rng(0).normal(size=(100_003, 3))
    assert_allclose(
        jaxreg.predict(jaxreg.fit(X, y), many).loc, design(many) @ exact_fit(X, y).coef, atol=1e-12
    )


def test_joint_draws_have_the_right_law():
    post, exact = jaxreg.fit(X, y), exact_fit(X, y)
    draws = jax.device_get(jaxreg.sample(jax.random.key(0), post, 20_000))
    assert stats.kstest(draws.phi * exact.df * exact.s**2, stats.chi2(exact.df).cdf).pvalue > 1e-3
    z = (
        (draws.beta - exact.coef)
        / draws.sigma[:, None]
        @ np.linalg.cholesky(np.linalg.inv(exact.V))
    )
    assert stats.kstest((z**2).sum(1), stats.chi2(4).cdf).pvalue > 1e-3


@pytest.mark.parametrize("name", ["phi", "sigma2", "sigma"])
@pytest.mark.slow
def test_an_hpd_interval_has_its_mass_and_equal_densities(name):
    posts = jax.vmap(lambda n: jaxreg.fit(X, y, mask=np.arange(30) < n))(np.array([7, 9, 30]))
    law = getattr(posts, name)
    for level in (0.1, 0.95, 0.9999):
        lower, upper = law.hpd(level)
        assert_allclose(law.cdf(lower) + law.sf(upper), 1 - level, rtol=1e-10)
        assert_allclose(law.log_prob(lower), law.log_prob(upper), rtol=1e-9)


def test_sigma_is_the_root_of_sigma2():
    post = jaxreg.fit(X, y)
    assert_allclose(np.square(post.sigma.interval()), post.sigma2.interval())
    assert_allclose(post.sigma.mean, stats.invgamma(13, scale=13 * post.s**2).expect(np.sqrt))
    assert_allclose(post.sigma.variance + post.sigma.mean**2, post.sigma2.mean)


def test_a_falling_density_has_an_hpd_interval_from_zero():
    assert_allclose(jaxreg.Gamma(1, 1).hpd(0.9), [0, np.log(10)])


@pytest.mark.parametrize(
    ("rows", "weights", "words"),
    [
        (NEW[0], None, "For one row"),
        (design(NEW), None, "intercept's column"),
        (NEW, 0, "positive"),
        (NEW, [1, 2], r"\(4,\)"),
    ],
)
def test_bad_new_rows_are_named(rows, weights, words):
    with pytest.raises(ValueError, match=words):
        jaxreg.predict(jaxreg.fit(X, y), rows, weights=weights)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
@pytest.mark.slow
def test_sigma_holds_where_its_square_is_out_of_range(float32, unit):
    X, y = regression()
    plain, scaled = (jaxreg.fit(X, y * u).sigma for u in (1, unit))
    assert_allclose(np.array(scaled.interval()) / unit, plain.interval(), rtol=1e-5)
