"""Each family's methods: plain calls beside `scipy.stats`, and under `jit` beside JAX's own."""

import jax
import numpy as np
from jax.scipy import special
from jax.scipy import stats as in_jax
from scipy import stats
from timing import heading, row, seconds

import jaxreg

POINTS, KEY = 70_000, jax.random.key(0)
# Ours, SciPy's, and those of the methods that JAX has.
FAMILIES = {
    "`Normal`": (
        jaxreg.Normal(1.0, 2.0),
        stats.norm(1, 2),
        {
            "log_prob": lambda x: in_jax.norm.logpdf(x, 1, 2),
            "sf": lambda x: in_jax.norm.sf(x, 1, 2),
            "quantile": lambda q: in_jax.norm.ppf(q, 1, 2),
            "sample": lambda key: 1 + 2 * jax.random.normal(key, (POINTS,)),
        },
    ),
    "`StudentT`": (
        jaxreg.StudentT(23.0),
        stats.t(23),
        {
            "log_prob": lambda x: in_jax.t.logpdf(x, 23),
            "sf": lambda x: (
                0.5 - jax.numpy.sign(x) * special.betainc(0.5, 11.5, x**2 / (23 + x**2)) / 2
            ),
            "sample": lambda key: jax.random.t(key, 23, (POINTS,)),
        },
    ),
    "`F`": (
        jaxreg.F(4.0, 37.0),
        stats.f(4, 37),
        {
            "sf": lambda x: special.betainc(18.5, 2, 37 / (37 + 4 * x)),
            "sample": lambda key: jax.random.f(key, 4, 37, (POINTS,)),
        },
    ),
    "`Gamma`": (
        jaxreg.Gamma(8.5, 3.0),
        stats.gamma(8.5, scale=1 / 3),
        {
            "log_prob": lambda x: in_jax.gamma.logpdf(x, 8.5, scale=1 / 3),
            "sf": lambda x: in_jax.gamma.sf(x, 8.5, scale=1 / 3),
            "sample": lambda key: jax.random.gamma(key, 8.5, (POINTS,)) / 3,
        },
    ),
    "`InverseGamma`": (
        jaxreg.InverseGamma(8.5, 3.0),
        stats.invgamma(8.5, scale=3),
        {
            "sf": lambda x: special.gammainc(8.5, 3 / x),
            "sample": lambda key: 3 / jax.random.gamma(key, 8.5, (POINTS,)),
        },
    ),
}
IN_SCIPY = {"log_prob": "logpdf", "sf": "sf", "quantile": "ppf", "sample": "rvs"}


def cell(method, law, frozen, own_in_jax):
    rng = np.random.default_rng(0)
    ours, theirs = getattr(law, method), getattr(frozen, IN_SCIPY[method])
    if method == "sample":
        argument, ours = KEY, lambda key: law.sample(key, POINTS)
        plain = seconds(lambda: theirs(POINTS, rng))
    else:
        argument = rng.random(POINTS) if method == "quantile" else frozen.rvs(POINTS, rng)
        np.testing.assert_allclose(ours(argument), theirs(argument), rtol=1e-9, atol=1e-12)
        plain = seconds(theirs, argument)
    ratios = [plain / seconds(ours, argument)]
    if method in own_in_jax:
        argument = jax.device_put(argument)
        ratios.append(
            seconds(jax.jit(own_in_jax[method]), argument) / seconds(jax.jit(ours), argument)
        )
    return "; ".join(f"{ratio:.1f}x" for ratio in ratios)


def main():
    heading("Family", *(f"`{method}`" for method in IN_SCIPY))
    for name, parts in FAMILIES.items():
        row(name, *(cell(method, *parts) for method in IN_SCIPY))
