import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import exact_fit, regression, relative_error
from scipy import stats

import jaxreg

X, y = regression()
WEIGHTS = np.random.default_rng(1).uniform(0.1, 4, len(y))


@pytest.mark.parametrize("intercept", [True, False])
def test_the_posterior_follows_the_textbook(intercept):
    post, exact = (
        jaxreg.fit(X, y, weights=WEIGHTS, intercept=intercept),
        exact_fit(X, y, WEIGHTS, intercept),
    )
    t, rss = stats.t(exact.df), exact.df * exact.s**2
    assert post.df == exact.df
    assert_allclose(post.t, exact.coef / exact.se)
    assert_allclose(post.p_values, 2 * t.sf(np.abs(exact.coef / exact.se)))
    assert_allclose(post.interval(0.9), stats.t.interval(0.9, exact.df, exact.coef, exact.se))
    assert_allclose(post.beta.scale_matrix, exact.s**2 * exact.V)
    assert_allclose([post.phi.mean, post.sigma2.mean], [exact.s**-2, rss / (exact.df - 2)])
    beta, phi = exact.coef + 0.1, 0.8
    want = stats.multivariate_normal(exact.coef, exact.V / phi).logpdf(beta)
    assert_allclose(
        post.log_prob(beta, phi), want + stats.gamma(exact.df / 2, scale=2 / rss).logpdf(phi)
    )
    assert post.log_prob(beta, -1.0) == -np.inf


def test_no_predictors_is_the_normal_sample():
    post = jaxreg.fit(np.empty((len(y), 0)), y)
    assert_allclose([post.coef[0], post.se[0]], [y.mean(), stats.sem(y)])


def test_rows_that_are_out_may_hold_anything():
    keep = np.arange(len(y)) % 4 > 0
    holed = np.where(keep[:, None], X, np.nan), np.where(keep, y, np.inf)
    exact = exact_fit(X[keep], y[keep], WEIGHTS[keep])
    assert relative_error(jaxreg.fit(*holed, weights=WEIGHTS * keep), exact) < 1e-13
    masked = jaxreg.fit(*holed, weights=np.where(keep, WEIGHTS, -1), mask=keep)
    assert relative_error(masked, exact) < 1e-13
    assert masked.df == exact.df


def test_a_batch_as_large_as_k_answers_as_its_members_do():
    Y = np.column_stack([regression(seed)[1] for seed in range(4)])
    mask = np.arange(len(y)) >= 3 * np.arange(4)[:, None]

    def answers(post):
        beta = np.ones(4)
        return (
            post.t,
            post.p_values,
            post.interval(),
            post.beta.covariance,
            post.log_prob(beta, 0.5),
            post.sigma2.cdf(2.0),
            post.moments.correlation,
        )

    batch = jax.vmap(jaxreg.fit, (None, 1))(X, Y, mask=mask)
    for i in (0, 3):
        want = answers(jaxreg.fit(X, Y[:, i], mask=mask[i]))
        jax.tree.map(lambda a, b, i=i: assert_allclose(a[i], b, rtol=1e-9), answers(batch), want)


@pytest.mark.parametrize(
    "axes", [((0, 0), (0, 0)), ((None, 0), (0, 0)), ((0, 0), (None, 0)), ((0, None), (None, 0))]
)
@pytest.mark.slow
def test_vmap_nests_in_any_order(axes):
    rng = np.random.default_rng(0)
    inner, outer = axes
    sizes = [[size for size, axis in ((2, outer[i]), (3, inner[i])) if axis == 0] for i in (0, 1)]
    Xs, ys = rng.normal(size=(*sizes[0], 9, 2)), rng.normal(size=(*sizes[1], 9))
    coef = jax.vmap(jax.vmap(jaxreg.fit, inner), outer)(Xs, ys).coef
    for i, j in np.ndindex(2, 3):
        at = [tuple(v for v, axis in ((i, outer[a]), (j, inner[a])) if axis == 0) for a in (0, 1)]
        assert_allclose(coef[i, j], exact_fit(Xs[at[0]], ys[at[1]]).coef)


def test_new_values_do_not_compile_again(caplog):
    jaxreg.fit(X, y).interval(0.9)
    with jax.log_compiles():
        jaxreg.fit(X + 1, 2 * y).interval(0.8)
    assert not caplog.records


def test_the_result_is_immutable_and_does_not_grow_with_the_rows():
    with pytest.raises(AttributeError):
        jaxreg.fit(X, y).coef = 0
    few, many = (jax.eval_shape(jaxreg.fit, *regression(n=n)) for n in (30, 3000))
    assert jax.tree.flatten(few) == jax.tree.flatten(many)


def test_a_posterior_survives_pickling():
    post = jaxreg.fit(X, y)
    assert_allclose(pickle.loads(pickle.dumps(post)).interval(), post.interval(), rtol=0)


@pytest.mark.slow
def test_a_posterior_survives_export():
    stored = jax.export.export(jax.jit(jaxreg.fit))(X, y).serialize()
    post = jax.export.deserialize(stored).call(X, y)
    assert_allclose(post.interval(), jaxreg.fit(X, y).interval())


@pytest.mark.slow
def test_a_healthy_fit_and_its_gradient_make_no_nan_and_leak_nothing():
    def score(X, y, w):
        post = jaxreg.fit(X, y, weights=w)
        return post.log_marginal + post.se.sum() + post.p_values.sum()

    with jax.debug_nans(True), jax.checking_leaks():
        gradients = jax.grad(score, (0, 1, 2))(*map(jnp.asarray, (X, y, WEIGHTS)))
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("shape", [(100, 30, 2), (3, 1000, 20)])
@pytest.mark.slow
def test_it_lowers_for_cuda_and_stays_on_the_device(shape):
    def answers(X, y):
        post = jaxreg.fit(X, y)
        return post.p_values, post.interval(), jax.grad(lambda X: jaxreg.fit(X, y).log_marginal)(X)

    arguments = (jax.ShapeDtypeStruct(s, np.float32) for s in (shape, shape[:2]))
    module = jax.export.export(jax.jit(jax.vmap(answers)), platforms=["cuda"])(
        *arguments
    ).mlir_module()
    products = [line for line in module.splitlines() if "dot_general %" in line]
    assert "callback" not in module
    assert products
    assert all("HIGHEST" in line for line in products)


def test_hard_data_raise_no_false_alarm_under_debug_nans():
    close = np.c_[X[:, 0], X[:, 0] + 1e-6 * X[:, 1]]
    with jax.debug_nans(True), jax.debug_infs(True):
        assert jaxreg.fit(close, y).ok
