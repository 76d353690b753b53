"""What comes after sampling a model with a collapsed block."""

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density
from oracle import design, exact_penalised, regression
from scipy import special, stats

import jaxreg
from jaxreg import mcmc

pytestmark = pytest.mark.usefixtures("lenient")
KEY = jax.random.key(0)
X, y = regression(n=16, p=2)


def ridge(y, mask=None):
    precision = numpyro.sample("precision", dist.LogNormal())
    prior = jaxreg.Conjugate(precision=precision, df=3, s=1)
    mcmc.collapsed("y", X, y, mask=mask, prior=prior)


@pytest.mark.slow
def test_arviz_gets_each_rows_density_given_the_others():
    sampler, mask = (
        MCMC(NUTS(ridge), num_warmup=300, num_samples=2000, progress_bar=False),
        np.arange(16) != 2,
    )
    sampler.run(KEY, y, mask)
    data = mcmc.collapsed_to_arviz(KEY, sampler, y, mask)

    def evidence(rows):
        """By quadrature over the log of the precision."""
        A, grid = design(X)[rows], np.linspace(-5, 5, 41)
        laws = [
            stats.multivariate_t(shape=np.eye(len(A)) + A @ A.T / np.exp(at), df=3) for at in grid
        ]
        return special.logsumexp([law.logpdf(y[rows]) for law in laws] + stats.norm.logpdf(grid))

    want = sum(evidence(mask) - evidence(mask & (np.arange(16) != i)) for i in np.flatnonzero(mask))
    assert_allclose(arviz.loo(data).elpd, want, atol=0.1)
    assert list(data["posterior"]["y_beta"].coords["y_term"]) == ["Intercept", "x1", "x2"]
    assert 2 not in data["log_likelihood"]["y_row"]


@pytest.mark.slow
def test_a_sampler_can_start_from_a_sigma_that_is_far_too_small(float32):
    prior = jaxreg.Conjugate(precision=0.01, df=np.inf, s=1.0)
    density = log_density(lambda: mcmc.collapsed("y", X, 1e4 * y, prior=prior), (), {}, {})[0]
    want = stats.multivariate_normal(cov=np.eye(16) + 100 * design(X) @ design(X).T)
    assert_allclose(density, want.logpdf(1e4 * y), rtol=1e-3)


def test_a_block_without_its_response_says_how_to_predict():
    with pytest.raises(TypeError, match=r"jaxreg\.predict"):
        numpyro.handlers.seed(ridge, 0)(None)


@pytest.mark.slow
def test_a_block_inside_scan_counts_each_step():
    def model():
        def step(_, response):
            precision = numpyro.sample("precision", dist.LogNormal())
            mcmc.collapsed("y", X, response, prior=jaxreg.Ridge(precision))
            return None, None

        scan(step, None, jnp.stack([y, y**2]))

    wanted = [exact_penalised(X, own, np.eye(3)[1:] * at) for own, at in ((y, 1), (y**2, 2))]
    at = {"precision": jnp.array([1.0, 4])}
    prior = stats.lognorm(1).logpdf(at["precision"]).sum()
    assert_allclose(log_density(model, (), {}, at)[0] - prior, sum(w.log_marginal for w in wanted))
    posts = mcmc.collapsed_posteriors(model, {"precision": np.tile([1.0, 4], (3, 1))})["y"]
    assert_allclose(posts.coef[2], [want.coef for want in wanted])


@pytest.mark.slow
def test_a_parameter_must_be_given_and_is_shared_by_the_draws():
    def model(power=None):
        precision = numpyro.param("precision", 1.0, constraint=dist.constraints.positive)
        power = power or numpyro.sample("power", dist.Normal())
        mcmc.collapsed("y", X, y, prior=jaxreg.Ridge(precision**power))

    want, draws = exact_penalised(X, y, 4 * np.eye(3)[1:]).coef, {"power": np.array([1.0, 2])}
    with pytest.raises(ValueError, match=r"svi_result\.params"):
        mcmc.collapsed_posteriors(model, draws)
    fitted = {"precision": 4.0, "power_auto_loc": 0.0}  # with a guide's own
    assert_allclose(mcmc.collapsed_posteriors(model, draws | fitted)["y"].coef[1], want)
    with pytest.raises(ValueError, match="one leading axis"):
        mcmc.collapsed_posteriors(model, {"power": 1.0} | fitted)
    assert_allclose(mcmc.collapsed_posteriors(model, {"precision": 4.0}, 2)["y"].coef, want)
