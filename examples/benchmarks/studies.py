"""Simulation studies, streams and data sets of many lengths."""

import os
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
REPLICATES, BLOCK = 10**6, 1000
NORMAL = jaxreg.Normal().sample
# How jaxreg draws X, how it draws the errors, and how NumPy draws the errors.
ERRORS = {
    "normal errors": (NORMAL, NORMAL, lambda rng, shape: rng.standard_normal(shape)),
    "T errors": (NORMAL, jaxreg.StudentT(5).sample, lambda rng, shape: rng.standard_t(5, shape)),
    "gamma errors": (
        NORMAL,
        lambda key, shape: jaxreg.Gamma(2, 1).sample(key, shape) - 2,
        lambda rng, shape: rng.standard_gamma(2, shape) - 2,
    ),
    "`jax.random.normal`": (
        jax.random.normal,
        jax.random.normal,
        lambda rng, shape: rng.standard_normal(shape),
    ),
}


def study(errors, replicates=REPLICATES):
    draw_X, draw_errors, _ = ERRORS[errors]

    def generate(key):
        x_key, error_key = jax.random.split(key)
        X = draw_X(x_key, (50, 2))
        return X, TRUTH[0] + X @ TRUTH[1:] + draw_errors(error_key, (50,)), TRUTH

    return jaxreg.simulation.run(jax.random.key(0), generate, replicates, progress=False).coverage


def numpy_study(errors, threads):
    def block(rng):
        X = rng.standard_normal((BLOCK, 50, 2))
        y = TRUTH[0] + X @ TRUTH[1:] + ERRORS[errors][2](rng, (BLOCK, 50))
        coef, se, _ = peers.numpy_batch(X, y)
        error, reach = coef - TRUTH, CRITICAL * se
        return np.mean([error, error**2, se**2, reach, abs(error) < reach, abs(coef) > reach], 1)

    streams = np.random.default_rng(0).spawn(REPLICATES // BLOCK)
    with ThreadPoolExecutor(threads) as pool:
        return np.mean(list(pool.map(block, streams)), axis=0)


def best(function, *arguments, calls):
    return min(once(function, *arguments) for _ in range(calls))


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
    first = once(study, "normal errors")
    row("a study of 1,000,000 replicates of 50 × 2, first call", ms(first), peak())
    row("the same again", ms(once(study, "normal errors")), peak())
    row("10,000,000 replicates, first call", ms(once(study, "normal errors", 10**7)), peak())
    X, y = problems(2_000_000, 10)
    streamed = seconds(stream, X, y)
    row("streaming 2,000,000 × 10", ms(streamed), peak())
    row("streaming 20,000,000 × 10", ms(once(stream, X, y, 10)), peak())
    ragged = [problems(n, 4) for n in range(20, 1020, 20)]
    row("`fit_each` of 50 lengths, first call", ms(once(jaxreg.fit_each, ragged)), "")

    against_heading()
    for errors in ERRORS:
        own, work = best(study, errors, calls=3), f"the study of 1,000,000, {errors}"
        against(work, own, "vectorised NumPy", best(numpy_study, errors, 1, calls=2))
        threaded = best(numpy_study, errors, os.cpu_count(), calls=2)
        against("the same", own, f"that on a pool of {os.cpu_count()} threads", threaded)
    looped = REPLICATES * seconds(statsmodels_replicate, np.random.default_rng(0))
    against("the same", own, "statsmodels loop", looped)
    against(
        "streaming 2,000,000 × 10", streamed, "`fit` of the NumPy arrays", seconds(jaxreg.fit, X, y)
    )
