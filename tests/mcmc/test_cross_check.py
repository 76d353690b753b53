import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS, Predictive, log_likelihood
from numpyro.infer.util import log_density
from oracle import dataset, design, regression
from scipy import stats

import jaxreg
from jaxreg import mcmc

pytestmark = pytest.mark.usefixtures("lenient")
KEY = jax.random.key(0)
X, y = regression(n=16, p=2)
ROWS = {"weights": np.linspace(0.2, 5, 16), "mask": np.arange(16) != 3}
PRIORS = [
    jaxreg.Reference(),
    jaxreg.GPrior(3),
    jaxreg.Conjugate(mean=1, precision=[1, 2, 3], df=4, s=2),
]


def check(X, y, **options):
    return mcmc.cross_check(KEY, X, y, progress=False, **options)


def nuts(model, *data, depth=10):
    sampler = MCMC(
        NUTS(model, max_tree_depth=depth),
        num_warmup=500,
        num_samples=2000,
        num_chains=2,
        chain_method="vectorized",
        progress_bar=False,
    )
    sampler.run(KEY, *data)
    return sampler


@pytest.mark.parametrize("prior", PRIORS, ids=lambda prior: type(prior).__name__)
def test_the_models_density_is_the_closed_form_plus_a_constant(prior):
    options = {"prior": prior, **ROWS}
    holed = np.where(ROWS["mask"], y, np.nan)
    post, rng = jaxreg.fit(X, holed, **options), np.random.default_rng(0)
    points = [{"beta": rng.normal(size=3), "phi": rng.gamma(2)} for _ in range(5)]
    gaps = [
        log_density(mcmc.model, (X, holed), options, at)[0] - post.log_prob(**at) for at in points
    ]
    assert np.ptp(gaps) < 1e-10
    if isinstance(prior, jaxreg.Conjugate):
        assert_allclose(gaps[0], post.log_marginal)


def test_what_the_prior_fixes_is_a_deterministic_site():
    prior = jaxreg.Conjugate(mean=[1, 2, 3], covariance=[4, 0, 1], df=np.inf, s=2)
    at = {"free_beta": np.array([0.5, -1])}
    density, trace = log_density(mcmc.model, (X, y), {"prior": prior}, at)
    want = stats.norm.logpdf([0.5, -1], [1, 3], [4, 2]).sum()
    assert_allclose(density, want + stats.norm.logpdf(y, design(X) @ [0.5, 2, -1], 2).sum())
    assert_allclose([*trace["beta"]["value"], trace["phi"]["value"]], [0.5, 2, -1, 0.25])


def test_the_model_predicts_and_gives_pointwise_likelihoods():
    draws = jaxreg.sample(KEY, jaxreg.fit(X, y), 4000)
    samples = {"beta": draws.beta, "phi": draws.phi}
    new = Predictive(mcmc.model, samples)(jax.random.key(1), X[:2])["y"]
    assert (
        stats.kstest(jaxreg.predict(jaxreg.fit(X, y), X[:2]).cdf(new)[:, 0], "uniform").pvalue
        > 1e-3
    )
    pointwise = log_likelihood(mcmc.model, samples, X, y)["y"]
    assert_allclose(pointwise[0], stats.norm.logpdf(y, design(X) @ draws.beta[0], draws.sigma[0]))
    prior_draws = Predictive(mcmc.model, num_samples=4000)(KEY, X, prior=PRIORS[2])["beta"]
    assert stats.kstest(prior_draws[:, 0], stats.t(4, 1, 2).cdf).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (dataset("longley"), {}),
        (dataset("stackloss"), {"intercept": False}),
        (regression(n=700, p=2), {}),
        ((X, y), ROWS),
        ((X, y), {"mask": np.arange(16) < 6}),
        ((X, y), {"prior": PRIORS[1]}),
        ((X[:, [0, 0]], y), {"prior": PRIORS[2]}),
        ((X, y), {"prior": jaxreg.Ridge([0, 9.0])}),
        ((X, y), {"prior": jaxreg.Conjugate(root=[[0, 3, -3], [1, 0, 0]], df=0)}),
        ((X, y), {"prior": jaxreg.Conjugate(covariance=np.eye(3) / 9 + 0.1, df=4, s=2)}),
        ((X, y), {"prior": jaxreg.Conjugate(mean=1, covariance=[np.inf, 0, 0.1], df=np.inf, s=2)}),
    ],
    ids=[
        *["Longley", "stackloss", "many rows", "weights", "3 df", "g-prior", "conjugate", "ridge"],
        *["root", "covariance", "fixed and known"],
    ],
)
def test_it_agrees(data, options):
    report = check(*data, **options)
    assert report.verdict == "agree", report
    assert report.draws["phi"].shape == (4, 2000)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 1e-15, 1e15])
def test_it_agrees_on_longley_in_float32_in_any_units(float32, unit):
    X, y = dataset("longley")
    assert check(X, y * unit).verdict == "agree"


@pytest.mark.slow
def test_new_data_of_the_same_shape_do_not_compile_again(caplog):
    check(X, y)
    with jax.log_compiles():
        check(*regression(seed=1, n=16, p=2))
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]


@pytest.mark.slow
def test_the_draws_follow_the_key_and_no_two_chains_are_alike():
    first, again = (check(X, y).draws["phi"] for _ in range(2))
    other = mcmc.cross_check(jax.random.PRNGKey(1), X, y, progress=False).draws["phi"]
    assert (first == again).all()
    assert np.abs(np.corrcoef(np.r_[first, other]) - np.eye(8)).max() < 0.15


@pytest.mark.slow
def test_a_wide_fits_own_draws_agree_with_it():
    post = jaxreg.fit(*regression(n=12, p=110), prior=jaxreg.Ridge(1.0))
    assert mcmc.compare(post, jaxreg.sample(KEY, post, (4, 1000))).verdict == "agree"


@pytest.mark.slow
@pytest.mark.parametrize("flat_on", ["sigma", "phi"])
def test_a_wrong_prior_is_caught(flat_on):
    def model(X, y):
        flat = numpyro.sample("flat", dist.ImproperUniform(dist.constraints.positive, (), ()))
        phi = numpyro.deterministic("phi", flat if flat_on == "phi" else flat**-2)
        beta = numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), (3,)))
        numpyro.sample("y", dist.Normal(jnp.asarray(design(X)) @ beta, phi**-0.5), obs=y)

    centred = X - X.mean(0)
    report = mcmc.compare(jaxreg.fit(centred, y), nuts(model, centred, y))
    assert report.verdict == "disagree"
    assert "phi" in report.table().notes[0]


def test_right_marginals_with_the_wrong_dependence_are_caught():
    post = jaxreg.fit(X, y)
    first, second = (jaxreg.sample(key, post, (4, 1000)) for key in jax.random.split(KEY))
    mixed = np.dstack([first.beta[..., :1], second.beta[..., 1:]])
    report = mcmc.compare(post, {"beta": mixed, "phi": first.phi})
    assert report.verdict == "disagree"
    assert "beta jointly" in report.table().notes[0]
    assert mcmc.compare(post, {"beta": first.beta, "phi": second.phi}).verdict == "disagree"


@pytest.mark.slow
def test_unconverged_or_short_chains_are_inconclusive():
    longley = dataset("longley")
    lost = nuts(mcmc.model, *longley, depth=6)
    assert mcmc.compare(jaxreg.fit(*longley), lost).verdict == "inconclusive"
    post = jaxreg.fit(X, y)
    stuck = {"beta": np.ones((2, 1000, 3)), "phi": np.ones((2, 1000))}
    for draws in (jaxreg.sample(KEY, post, (2, 50)), jaxreg.sample(KEY, post, 3), stuck):
        assert "Run longer" in str(mcmc.compare(post, draws))


@pytest.mark.slow
def test_false_alarms_stay_within_their_stated_rate():
    post = jaxreg.fit(X[:5], y[:5])
    verdicts = [
        mcmc.compare(post, jaxreg.sample(key, post, (4, 500))).verdict
        for key in jax.random.split(KEY, 200)
    ]
    assert verdicts.count("agree") >= 195


@pytest.mark.parametrize("data", [(X[:, [0, 0]], y), (X, X[:, 0])], ids=["singular", "exact"])
def test_an_improper_posterior_is_refused(data):
    with pytest.raises(jaxreg.FitError):
        check(*data)


def test_draws_without_their_chain_axis_are_refused():
    with pytest.raises(ValueError, match="group_by_chain"):
        mcmc.compare(jaxreg.fit(X, y), {"beta": np.ones((9, 3)), "phi": np.ones(9)})
