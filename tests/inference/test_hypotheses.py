import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import design, exact_fit, regression
from scipy import stats

import jaxreg

X, y = regression()
WEIGHTS = np.linspace(0.5, 2, 30)
EXACT = exact_fit(X, y, WEIGHTS)


@pytest.fixture(scope="module")
def post():
    return jaxreg.fit(X, y, weights=WEIGHTS)


def rss(*columns):
    smaller = exact_fit(X[:, list(columns)], y, WEIGHTS)
    return smaller.s**2 * smaller.df


@pytest.mark.parametrize(("indices", "kept"), [(None, []), ([1, 3], [1]), ([-1], [0, 1])])
def test_the_f_test_is_a_difference_of_deviances(post, indices, kept):
    test, r = jaxreg.f_test(post, indices=indices), 3 - len(kept)
    want = (rss(*kept) - rss(0, 1, 2)) / (r * EXACT.s**2)
    assert_allclose([test.statistic, test.df1, test.df2], [want, r, 26])
    assert_allclose(test.p_value, stats.f.sf(want, r, 26))


def test_f_is_t_squared_for_one_contrast(post):
    L = np.array([0, 1.0, -1, 0])
    t = (L @ EXACT.coef - 0.3) / (EXACT.s * np.sqrt(L @ EXACT.V @ L))
    assert_allclose(jaxreg.f_test(post, L=L, value=0.3).statistic, t**2)
    assert_allclose(jaxreg.contrast(post, L).marginals.sf(0.3), stats.t.cdf(t, 26))


def test_anova_adds_terms_in_the_order_given(post):
    table = jaxreg.anova(post, terms=[[3], [1, 2]])
    assert_allclose(table.sum_sq, [rss() - rss(2), rss(2) - rss(0, 1, 2)])
    assert_allclose([table.total_sum_sq, table.residual_sum_sq], [rss(), rss(0, 1, 2)])
    assert_allclose(table.p_value[1], jaxreg.f_test(post, indices=[1, 2]).p_value)
    assert_allclose(jaxreg.anova(post).sum_sq[0], rss() - rss(0))
    assert_allclose(jaxreg.anova(post, terms=[[1]]).sum_sq, rss(1, 2) - rss(0, 1, 2))


def test_the_likelihood_and_its_maximum(post):
    def log_likelihood(beta, variance):
        return stats.norm.logpdf(y, design(X) @ beta, np.sqrt(variance / WEIGHTS)).sum()

    betas = np.random.default_rng(0).normal(size=(5, 4))
    assert_allclose(jaxreg.deviance(post, betas), (y - betas @ design(X).T) ** 2 @ WEIGHTS)
    assert_allclose(jaxreg.log_likelihood(post, betas[0], 0.5), log_likelihood(betas[0], 2))
    found, best = jaxreg.fit_statistics(post), log_likelihood(EXACT.coef, rss(0, 1, 2) / 30)
    assert_allclose(
        [found.log_likelihood, found.aic, found.bic],
        [best, 10 - 2 * best, 5 * np.log(30) - 2 * best],
    )
    assert_allclose(
        [found.r2, found.adj_r2], [1 - rss(0, 1, 2) / rss(), 1 - EXACT.s**2 / (rss() / 29)]
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"indices": [4]}, "out of range"),
        ({"indices": [3, -1]}, "repeated"),
        ({"indices": [True, False]}, "whole numbers"),
        ({"indices": []}, "nothing to test"),
        ({"L": np.ones((1, 3))}, r"shape \(r, 4\)"),
        ({"L": [[0, 1, -1, 0], [0, 0, 1, -1], [0, 1, 0, -1]]}, "dependent"),
        ({"L": np.eye(4), "indices": [1]}, "not both"),
        ({"indices": [1, 2], "value": [0, 0, 0]}, r"shape \(2,\)"),
    ],
)
def test_a_bad_hypothesis_is_named(post, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxreg.f_test(post, **options)


def test_traced_dependent_rows_give_nan(post):
    L = np.array([[0, 1, 2, 0], [0, 0.3, 0.6, 0]])
    assert np.isnan(jax.jit(lambda L: jaxreg.f_test(post, L=L).p_value)(L))


@pytest.mark.parametrize(
    ("terms", "words"),
    [([[0, 1]], "intercept"), ([[1], [1, 2]], "repeated"), ([[]], "at least one")],
)
def test_bad_terms_are_named(post, terms, words):
    with pytest.raises(ValueError, match=words):
        jaxreg.anova(post, terms=terms)


@pytest.mark.parametrize("unit", [1e-19, 1e19])
def test_ratios_survive_squares_that_leave_float32(float32, unit):
    post = jaxreg.fit(X, unit * y, weights=WEIGHTS)
    assert_allclose(jaxreg.fit_statistics(post).r2, 1 - rss(0, 1, 2) / rss(), rtol=1e-4)
    assert_allclose(jaxreg.anova(post).statistic[0], (rss() - rss(0)) / EXACT.s**2, rtol=1e-3)
