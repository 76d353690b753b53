import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from oracle import design, exact_fit, further, regression
from scipy import stats

import jaxreg

X, y = regression(n=12, p=3)
WEIGHTS = np.linspace(0.5, 2, 12)
MEAN = np.array([1.0, -1, 0.5, 2])
PRECISIONS = {"scalar": 0.3, "vector": np.array([0.01, 1, 2, 3]), "matrix": np.eye(4) + 0.4}
RIDGE = jaxreg.Conjugate(precision=0.5, df=3, s=1.5)


@pytest.mark.parametrize("case", ["plain", "singular", "p > n", further("no intercept")])
@pytest.mark.parametrize("precision", PRECISIONS.values(), ids=PRECISIONS)
def test_the_conjugate_evidence_is_the_density_of_y(precision, case):
    n, intercept = 2 if case == "p > n" else 12, case != "no intercept"
    X_ = {"singular": X[:, [0, 0, 1]], "no intercept": np.c_[X, X[:, 0] ** 2]}.get(case, X)[:n]
    prior = jaxreg.Conjugate(mean=MEAN, precision=precision, df=3, s=1.5)
    post = jaxreg.fit(X_, y[:n], weights=WEIGHTS[:n], prior=prior, intercept=intercept)
    A, matrix = (
        design(X_, intercept),
        precision if np.ndim(precision) == 2 else np.eye(4) * precision,
    )
    scale = 1.5**2 * (np.diag(1 / WEIGHTS[:n]) + A @ np.linalg.solve(matrix, A.T))
    assert_allclose(post.log_marginal, stats.multivariate_t(A @ MEAN, scale, 3).logpdf(y[:n]))
    V = np.linalg.inv(matrix + A.T * WEIGHTS[:n] @ A)
    assert_allclose(post.coef, V @ (matrix @ MEAN + A.T @ (WEIGHTS * y)[:n]))
    assert_allclose(post.beta.scale_matrix, post.s**2 * V, atol=1e-12)
    assert post.df == 3 + n


def test_the_g_prior_gives_the_textbook_bayes_factor():
    g, exact = 7.0, exact_fit(X, y)
    full, null = (jaxreg.fit(X_, y, prior=jaxreg.GPrior(g)) for X_ in (X, X[:, :0]))
    unexplained = exact.s**2 * exact.df / (12 * y.var())
    want = (11 - 3) / 2 * np.log1p(g) - 11 / 2 * np.log1p(g * unexplained)
    assert_allclose(jaxreg.log_bayes_factor(full, null), want)
    assert_allclose(full.coef[1:], exact.coef[1:] * g / (1 + g))
    assert_allclose(full.coef[0], y.mean() - X.mean(0) @ full.coef[1:])
    assert full.df == 11


@pytest.mark.slow
def test_the_evidence_is_differentiable_in_the_hyperparameters():
    def evidence(mean, precision, df, s, g):
        priors = jaxreg.Conjugate(mean=mean, precision=precision, df=df, s=s), jaxreg.GPrior(g)
        return [jaxreg.fit(X, y, prior=prior).log_marginal for prior in priors]

    check_grads(jax.jit(evidence), (MEAN, 0.5, 3.0, 1.5, 7.0), order=1, modes=["rev"])


@pytest.mark.slow
def test_evidence_that_cannot_be_compared_is_refused():
    ridge, g_fit = jaxreg.fit(X, y, prior=RIDGE), jaxreg.fit(X, y, prior=jaxreg.GPrior(12))
    for other, words in (
        (jaxreg.fit(X, y), "units of X"),
        (g_fit, "same kind"),
        (jaxreg.fit(X, y + 1, prior=RIDGE), "same response"),
        (jaxreg.fit(X, y, prior=RIDGE, weights=WEIGHTS), "same response"),
    ):
        with pytest.raises(ValueError, match=words):
            jaxreg.log_bayes_factor(ridge, other)
    assert np.isnan(jax.jit(jaxreg.log_bayes_factor)(ridge, other))


@pytest.mark.parametrize(
    "classical", [jaxreg.anova, jaxreg.fit_statistics, lambda post: jaxreg.influence(post, X, y)]
)
def test_classical_quantities_are_refused_under_a_proper_prior(classical):
    with pytest.raises(ValueError, match="no meaning"):
        classical(jaxreg.fit(X, y, prior=RIDGE))


def test_a_bad_prior_raises_or_fails_the_fit_if_traced():
    with pytest.raises(ValueError, match="positive definite"):
        jaxreg.Conjugate(precision=[[1, 2], [2, 1]], df=1, s=1)
    with pytest.raises(ValueError, match="all 4 coefficients"):
        jaxreg.fit(X, y, prior=jaxreg.Conjugate(precision=[1, 1, 1], df=1, s=1))
    posts = jax.vmap(lambda g: jaxreg.fit(X, y, prior=jaxreg.GPrior(g)))(jnp.array([-1.0, 1]))
    assert posts.ok.tolist() == [False, True]


@pytest.mark.parametrize("factor", [further(1.0), 0.8])
def test_updating_row_by_row_equals_one_fit_with_fading_weights(factor):
    def step(moments, row):
        return jaxreg.merge(jaxreg.discount(moments, factor), jaxreg.moments(*row)), None

    moments, _ = jax.lax.scan(step, jaxreg.Moments.empty(3), (X[:, None], y[:, None]))
    fading = factor ** np.arange(12.0)[::-1]
    post, whole = jaxreg.posterior(moments, RIDGE), jaxreg.fit(X, y, weights=fading, prior=RIDGE)
    assert_allclose(post.df, 3 + fading.sum())
    assert_allclose(post.coef, whole.coef)
    assert_allclose(post.df * post.s**2, whole.df * whole.s**2)


def test_no_rows_leave_the_prior():
    post = jaxreg.posterior(jaxreg.Moments.empty(3), RIDGE)
    assert_allclose(
        [*post.se, post.df, post.log_marginal], [*[1.5 / 0.5**0.5] * 4, 3, 0], atol=1e-14
    )


@pytest.mark.slow
def test_tight_priors_hold_in_float32(float32):
    sure_of_sigma = jaxreg.Conjugate(precision=1, df=1e8, s=1)
    want = stats.multivariate_normal(cov=np.eye(12) + design(X) @ design(X).T).logpdf(y)
    assert_allclose(jaxreg.fit(X, y, prior=sure_of_sigma).log_marginal, want, atol=1e-3)
    sure_of_slope = jaxreg.Conjugate(mean=[0, 200, 0, 0], precision=[1, 1e8, 1, 1], df=2, s=1)
    assert jaxreg.fit(X, y, prior=sure_of_slope).ok


@pytest.mark.slow
def test_a_column_that_forgetting_has_emptied_falls_back_on_the_prior(float32):
    faded = jaxreg.discount(jaxreg.discount(jaxreg.moments(X, y), 1e-35), 1e-2)
    post = jaxreg.posterior(jaxreg.merge(faded, jaxreg.moments(X * [0, 1, 1], y)), RIDGE)
    assert_allclose(post.coef, jaxreg.fit(X * [0, 1, 1], y, prior=RIDGE).coef, atol=1e-5)
