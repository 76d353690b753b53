"""A trend in the Nile's flow with AR(1) errors. NUTS samples the correlation and nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from common import load, nuts

import jaxreg


def whiten(rows, rho):
    """Prais and Winsten's transformation, after which the errors are independent."""
    return jnp.concatenate([jnp.sqrt(1 - rho**2) * rows[:1], rows[1:] - rho * rows[:-1]])


def model(design, y):
    rho = numpyro.sample("rho", dist.Uniform(-1, 1))
    numpyro.factor("jacobian", jnp.log1p(-(rho**2)) / 2)
    # rho belongs to the error covariance, so the reference prior is safe.
    X, y = whiten(design, rho), whiten(y, rho)
    jaxreg.mcmc.collapsed("y", X, y, intercept=False, prior=jaxreg.Reference())


def main():
    year, flow = load("nile")
    design = np.c_[np.ones(100), year - 1920]
    samples = nuts(model, design, flow, start={"rho": 0.0})
    posts = jaxreg.mcmc.collapsed_posteriors(model, samples, design, flow)["y"]
    trend = jaxreg.sample(jax.random.key(1), posts).beta[:, 1]
    print(f"rho = {samples['rho'].mean():.2f} ± {samples['rho'].std():.2f}")
    print(f"trend = {trend.mean():.2f} ± {trend.std():.2f} a year")
    print(f"(with independent errors, ± {jaxreg.fit(year, flow).se[1]:.2f})")
    return samples["rho"], trend


if __name__ == "__main__":
    main()
