"""Simulation studies, streams and data sets of many lengths."""

import resource
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import peers
from scipy import stats
from timing import against, against_heading, heading, ms, once, problems, row, seconds

import jaxreg

TRUTH = np.array([1.0, 0.5, -0.25])
CRITICAL = stats.t.ppf(0.975, 47)


def generate(key):
    x_key, noise_key = jax.random.split(key)
    X = jax.random.normal(x_key, (50, 2))
    return X, TRUTH[0] + X @ TRUTH[1:] + jax.random.normal(noise_key, (50,)), TRUTH


def study(replicates):
    return jaxreg.simulation.run(jax.random.key(0), generate, replicates, progress=False).coverage


def numpy_block(rng, size=2000):
    X = rng.standard_normal((size, 50, 2))
    coef, se, _ = peers.numpy_batch(X, TRUTH[0] + X @ TRUTH[1:] + rng.standard_normal((size, 50)))
    error, reach = coef - TRUTH, CRITICAL * se
    return np.mean([error, error**2, se**2, reach, abs(error) < reach, abs(coef) > reach], axis=1)


def numpy_study(threads):
    with ThreadPoolExecutor(threads) as pool:
        return np.mean(list(pool.map(numpy_block, np.random.default_rng(0).spawn(500))), axis=0)


def statsmodels_replicate(rng):
    X = rng.standard_normal((50, 2))
    return peers.statsmodels_fit(X, TRUTH[0] + X @ TRUTH[1:] + rng.standard_normal(50)).conf_int()


def stream(X, y, passes=1):
    starts = list(range(0, len(X), 100_000)) * passes
    return jaxreg.fit_blocks((X[i : i + 100_000], y[i : i + 100_000]) for i in starts)


def peak():
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f}"


def main():
    heading("Work", "ms", "Peak memory so far, MB")
    row("a study of 1,000,000 replicates of 50 × 2, first call", ms(once(study, 10**6)), peak())
    own = once(study, 10**6)
    row("the same again", ms(own), peak())
    row("10,000,000 replicates", ms(once(study, 10**7)), peak())
    X, y = problems(2_000_000, 10)
    streamed = seconds(stream, X, y)
    row("streaming 2,000,000 × 10", ms(streamed), peak())
    row("streaming 20,000,000 × 10", ms(once(stream, X, y, 10)), peak())
    ragged = [problems(n, 4) for n in range(20, 1020, 20)]
    row("`fit_each` of 50 lengths, first call", ms(once(jaxreg.fit_each, ragged)), "")

    against_heading()
    against("the study of 1,000,000", own, "vectorised NumPy", once(numpy_study, 1))
    against("the same", own, "that on a pool of two threads", once(numpy_study, 2))
    against(
        "the same",
        own,
        "statsmodels loop",
        10**6 * seconds(statsmodels_replicate, np.random.default_rng(0)),
    )
    against(
        "streaming 2,000,000 × 10", streamed, "`fit` of the NumPy arrays", seconds(jaxreg.fit, X, y)
    )
