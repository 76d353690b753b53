"""Gradients, MCMC and model averaging."""

import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import peers
import statsmodels.api as sm
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from timing import against, against_heading, heading, ms, once, problems, row, seconds

import jaxreg

KEY = jax.random.key(0)
BMS = """library(BMS); X <- matrix(rnorm(4000), 200)
d <- data.frame(y = rowSums(X) + 4 * rnorm(200), X)
cat(system.time(coef(bms(d, mcmc="enumerate", g="UIP", mprior="uniform", user.int=FALSE)))[[3]])"""


def qr_log_marginal(X, y):
    R = jnp.linalg.qr(jnp.column_stack([peers.with_ones(X), y]), mode="r")
    logs = jnp.log(jnp.abs(jnp.diag(R)))
    return -logs[:-1].sum() - (len(y) - len(R) + 1) * logs[-1]


def gradients():
    for n, p in [(5000, 20), (200, 4)]:
        data = jax.device_put(problems(n, p))
        scores = lambda X, y: jaxreg.fit(X, y).log_marginal, qr_log_marginal
        own, theirs = (seconds(jax.jit(jax.value_and_grad(f, (0, 1))), *data) for f in scores)
        against(f"value and gradient of `log_marginal`, {n:,} × {p}", own, "QR", theirs)


def autoregressive(design, y, collapse):
    rho = numpyro.sample("rho", dist.Uniform(-1, 1))
    numpyro.factor("jacobian", jnp.log1p(-(rho**2)) / 2)

    def whiten(rows):
        return jnp.concatenate([jnp.sqrt(1 - rho**2) * rows[:1], rows[1:] - rho * rows[:-1]])

    if collapse:
        jaxreg.mcmc.collapsed(
            "y", whiten(design), whiten(y), intercept=False, prior=jaxreg.Reference()
        )
    else:
        beta = numpyro.sample(
            "beta", dist.ImproperUniform(dist.constraints.real, (), design.shape[1:])
        )
        log_sigma = numpyro.sample("log_sigma", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.factor(
            "y", dist.Normal(0, jnp.exp(log_sigma)).log_prob(whiten(y - design @ beta)).sum()
        )


def seconds_for_1000_effective_draws(model, site, *arguments, draws=3000):
    """After warm-up and compilation."""
    sampler = MCMC(NUTS(model), num_warmup=draws // 3, num_samples=1, progress_bar=False)
    sampler.run(KEY, *arguments)

    def step(state, _):
        state = sampler.sampler.sample(state, arguments, {})
        return state, state.z[site]

    chain = jax.jit(lambda state: jax.lax.scan(step, state, length=draws)[1])
    effective = effective_sample_size(np.asarray(chain(sampler.last_state))[None])
    return 1000 * once(chain, sampler.last_state) / effective


def collapsing(kind):
    X, y = problems(200, 20, noise=0)
    if kind == "random walks":
        X = np.cumsum(X - X.mean(0), axis=0)
        y = X.mean(1)
    noise = np.convolve(np.random.default_rng(1).standard_normal(200), 0.6 ** np.arange(40))[:200]
    own, theirs = (
        seconds_for_1000_effective_draws(
            autoregressive, "rho", peers.with_ones(X), jnp.asarray(y + noise), c
        )
        for c in (True, False)
    )
    against(
        f"1,000 effective draws of AR(1)'s ρ, 200 × 20, {kind}", own, "uncollapsed NUTS", theirs
    )


def subsets():
    data = problems(200, 20, noise=0.9)
    first, own = once(jaxreg.all_subsets, *data), seconds(jaxreg.all_subsets, *data)
    work = f"`all_subsets`, 200 × 20 (first call {first:.1f} s)"
    if shutil.which("Rscript"):
        against(
            work, own, "R's BMS", float(subprocess.check_output(["Rscript", "-e", BMS]).split()[-1])
        )
    else:
        row(work, ms(own), "R's BMS", "not installed", "")


def sampling():
    longley = sm.datasets.longley.load()
    X, y = np.asarray(longley.exog), np.asarray(longley.endog)

    def check(y):
        return jaxreg.mcmc.cross_check(KEY, X, y, progress=False)

    first, again, post = once(check, y), once(check, 2 * y), jaxreg.fit(X, y)
    own = seconds(jaxreg.sample, KEY, post, 100_000) / 100
    against(
        "1,000 exact draws on Longley",
        own,
        "effective draws of `cross_check`",
        1000 * again / check(y).ess.min(),
    )
    heading("`cross_check` of Longley", "ms")
    row("first call", ms(first))
    row("new data of that shape", ms(again))


def main():
    against_heading()
    gradients()
    collapsing("independent columns")
    collapsing("random walks")
    subsets()
    sampling()
