"""Tails, predictions, diagnostics and formulas, against SciPy and statsmodels."""

import jax
import numpy as np
import pandas as pd
import peers
import statsmodels.formula.api as smf
from fits import batched, ours
from scipy import special
from timing import against, against_heading, heading, ms, problems, row, seconds

import jaxreg


def tails():
    rng, law = np.random.default_rng(0), jaxreg.StudentT(47.0)
    t, q = 2 * rng.standard_normal(10**6), rng.random(10**6)
    against("a million T tails", seconds(law.cdf, t), "`stdtr`", seconds(special.stdtr, 47, t))
    against(
        "a million T quantiles",
        seconds(law.quantile, q),
        "`stdtrit`",
        seconds(special.stdtrit, 47, q),
    )


def with_tests(X, y):
    post = jaxreg.fit(X, y)
    return post.coef, post.se, post.s, post.p_values, post.interval(), jaxreg.f_test(post).p_value


def statsmodels_influence(result):
    """By the deletion formulas, since its own external residuals refit for every row."""
    found = result.get_influence()
    inner, h, df = found.resid_studentized_internal, found.hat_matrix_diag, result.df_resid
    outer = inner * np.sqrt((df - 1) / (df - inner**2))
    pull = result.model.pinv_wexog.T / np.sqrt(np.diag(result.normalized_cov_params))
    cooks = inner**2 * h / (1 - h) / len(result.params)
    return cooks, outer * np.sqrt(h / (1 - h)), pull * (outer / np.sqrt(1 - h))[:, None]


def inference():
    X, y = problems(100_000, 20)
    post, result = jaxreg.fit(X, y), peers.statsmodels_fit(X, y)
    own = seconds(jaxreg.influence, post, X, y)
    against(
        "`influence`, 100,000 × 20",
        own,
        "statsmodels with the deletion formulas by hand",
        seconds(statsmodels_influence, result),
    )
    data = jax.device_put(problems(40_000, 50, 2))
    own = seconds(batched(with_tests), *data)
    against(
        "40,000 of 50 × 2 with p-values, intervals and F",
        own,
        "the fits alone",
        seconds(batched(ours), *data),
    )


def small_call(X, y):
    post = jaxreg.fit(X, y)
    return post.p_values, post.interval()


def their_small_call(X, y):
    result = peers.statsmodels_fit(X, y)
    return result.pvalues, result.conf_int()


def at_the_keyboard():
    data = problems(100, 4)
    against(
        "plain call, 100 × 4, with p-values and intervals",
        seconds(small_call, *data),
        "statsmodels",
        seconds(their_small_call, *data),
    )
    for n in (1_000_000, 100):
        X, y = problems(n, 9)
        frame = (
            pd.DataFrame(X).add_prefix("x").assign(y=y, g=np.array(list("abcd"))[np.arange(n) % 4])
        )
        text = "y ~ " + " + ".join(frame.columns.drop("y"))
        own = seconds(lambda text, frame: str(jaxreg.formula.fit(text, frame)), text, frame)
        theirs = seconds(lambda text, frame: str(smf.ols(text, frame).fit().summary()), text, frame)
        against(f"formula to summary, {n:,} rows, 10 terms", own, "statsmodels", theirs)


def kinds_of_input():
    X, y = problems(1_000_000, 20)
    post, result, design = jaxreg.fit(X, y), peers.statsmodels_fit(X, y), peers.with_ones(X, np)
    jobs = {
        "`fit`": (lambda X, y: jaxreg.fit(X, y).se, lambda: peers.numpy_batch(X, y)),
        "`predict` with intervals": (
            lambda X, _: jaxreg.predict(post, X).interval(),
            lambda: result.get_prediction(design).conf_int(obs=True),
        ),
    }
    kinds = jax.device_put((X, y)), (X, y), (pd.DataFrame(X), pd.Series(y))
    heading("1,000,000 × 20", "JAX arrays", "NumPy", "pandas", "Peer on NumPy", "Speed-up on NumPy")
    for name, (own, peer) in jobs.items():
        times, theirs = [seconds(own, *data) for data in kinds], seconds(peer)
        row(name, *map(ms, [*times, theirs]), f"{theirs / times[1]:.1f}x")


def main():
    against_heading()
    tails()
    inference()
    at_the_keyboard()
    kinds_of_input()
