import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from oracle import regression

import jaxreg
from jaxreg import mcmc

pytestmark = pytest.mark.usefixtures("lenient")
X, y = regression(n=16, p=2)


@pytest.mark.slow
def test_a_known_sigma_and_a_fixed_coefficient_convert_or_say_why_not():
    post = jaxreg.fit(X, y, prior=jaxreg.Conjugate(precision=[0, np.inf, 1], df=np.inf, s=2))
    law = jaxreg.predict(post, X)
    assert_allclose(mcmc.to_numpyro(law).variance, law.scale**2)
    with pytest.raises(ValueError, match="leave out what is fixed"):
        mcmc.to_numpyro(post.beta)


@pytest.mark.slow
def test_numpyros_distributions_have_the_same_density():
    posts = jaxreg.fit(X, np.c_[y, -y, y**2])
    for ours in (
        posts.beta,
        posts.beta.marginals,
        posts.phi,
        posts.sigma2,
        posts.sigma,
        jaxreg.F(3, 7),
        jaxreg.Normal(1, 2),
        jaxreg.StudentT(np.inf, 1, 2),
        jaxreg.MultivariateT(np.inf, [0, 1], [[2, 1], [1, 2]]),
    ):
        at = ours.sample(jax.random.key(0), 2)
        assert_allclose(mcmc.to_numpyro(ours).log_prob(at), ours.log_prob(at), rtol=1e-6)


def test_arviz_gets_names_and_the_pointwise_likelihood():
    import arviz  # not at collection, where workers would race to write its cache file

    rows = {"weights": np.linspace(0, 2, 16)}
    post = jaxreg.fit(X, y, **rows)
    draws = jaxreg.sample(jax.random.key(0), post, (2, 100))
    data = mcmc.to_arviz(draws, X, y, names=["a", "b"], **rows)
    assert "beta[b]" in arviz.summary(data).index
    assert_allclose(
        data["log_likelihood"]["y"].sum("row"), jaxreg.log_likelihood(post, draws.beta, draws.phi)
    )


def hinge_model():
    knot = numpyro.sample("knot", dist.Normal(0, 1))
    mcmc.collapsed("y", jax.nn.relu(X[:, 0] - knot), y, prior=jaxreg.GPrior(16))


def test_an_improper_block_has_no_density_and_a_finite_gradient():
    def density(knot):
        return log_density(hinge_model, (), {}, {"knot": knot})[0]

    assert density(50.0) == -np.inf
    assert jax.grad(density)(50.0) == -50


def test_each_outer_draw_gets_its_own_posterior():
    posts = mcmc.collapsed_posteriors(hinge_model, {"knot": np.array([0.0, 0.5])})["y"]
    want = jaxreg.fit(np.maximum(X[:, 0] - 0.5, 0), y, prior=jaxreg.GPrior(16))
    assert_allclose(posts.coef[1], want.coef)


def test_a_stray_hyperparameter_gives_no_density_and_does_not_raise():
    def model():
        prior = jaxreg.GPrior(jax.numpy.exp(numpyro.sample("log_g", dist.Normal())))
        mcmc.collapsed("y", X, y, prior=prior)

    assert log_density(model, (), {}, {"log_g": 1000.0})[0] == -np.inf


@pytest.mark.parametrize(
    "handler",
    [
        lambda: numpyro.plate("row", 16),
        lambda: numpyro.plate("row", 16, subsample_size=1),
        lambda: numpyro.handlers.mask(mask=np.arange(16) < 9),
    ],
)
def test_a_handler_over_rows_cannot_multiply_the_evidence(handler):
    def model():
        with handler():
            mcmc.collapsed("y", X, y, prior=jaxreg.GPrior(16))

    with pytest.raises(ValueError, match="plate or a mask"):
        log_density(numpyro.handlers.seed(model, 0), (), {}, {})


def test_a_plate_over_responses_counts_each_once():
    def model():
        with numpyro.plate("response", 2):
            mcmc.collapsed("y", X, np.c_[y, -y], prior=jaxreg.GPrior(16))

    want = 2 * jaxreg.fit(X, y, prior=jaxreg.GPrior(16)).log_marginal
    assert_allclose(log_density(model, (), {}, {})[0], want)


def test_float32_refuses_a_block_that_it_cannot_sample(float32):
    for data in (np.zeros((2, 2_000_000)), (X[:, 0], np.float32(1e6 + y))):
        with pytest.raises(jaxreg.FitError, match="jax_enable_x64"):
            mcmc.collapsed("y", *data, prior=jaxreg.Reference())


def test_a_prediction_is_still_drawn_jointly_in_numpyro():
    law = mcmc.to_numpyro(jaxreg.predict_mean(jaxreg.fit(X, y), X[[0, 0]]))
    draws = jax.jit(lambda law: law.sample(jax.random.key(0), (5,)))(law)
    assert_allclose(draws[:, 0], draws[:, 1])


def test_samples_grouped_by_chain_are_refused():
    with pytest.raises(ValueError, match="grouped by chain"):
        mcmc.collapsed_posteriors(hinge_model, {"knot": np.zeros((2, 16))})


def test_masked_rows_are_still_predicted():
    at = {"beta": np.array([[1.0, 2, 3]]), "phi": np.array([1e12])}
    new = numpyro.infer.Predictive(mcmc.model, at)(jax.random.key(0), X, mask=np.arange(16) > 3)
    assert_allclose(new["y"][0], 1 + X @ [2, 3], atol=1e-4)
