"""What several examples share."""

from pathlib import Path

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS


def load(name):
    """The predictors and the response of a file in data/."""
    table = np.loadtxt(Path(__file__).parent / "data" / f"{name}.csv", delimiter=",", skiprows=1)
    return table[:, 1:], table[:, 0]


def nuts(model, *data, start, draws=2000):
    """Under `jit` a run is one program. Otherwise NumPyro compiles its setup step by step."""

    def run(key):
        sampler = MCMC(NUTS(model), num_warmup=500, num_samples=draws, progress_bar=False)
        sampler.run(key, *data, init_params=start)
        return sampler.get_samples()

    return jax.jit(run)(jax.random.key(0))
