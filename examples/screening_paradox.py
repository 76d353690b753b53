"""Freedman's paradox: screen predictors that are pure noise, refit, and they look significant.

The columns here are orthogonal, and the screen knows that σ is 1, so the damage has a closed form.
Each column is kept with probability 0.25. Those kept have squared scores that are chi-squared
beyond the cut, and the rest pass their small scores on to the residuals.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg

N, P, KEPT = 100, 10, 0.25
X = np.sqrt(2 / N) * np.cos(np.pi * np.outer(np.arange(N) + 0.5, np.arange(1, P + 1)) / N)
CUT = float(jaxreg.Normal().quantile(1 - KEPT / 2))


def generate(key):
    return X, jaxreg.Normal().sample(key, N), np.zeros(P + 1)


def everything(key, r):
    return jaxreg.fit(r.X, r.y, columns=jnp.ones(P, bool))


def screened(key, r):
    return jaxreg.fit(r.X, r.y, columns=jnp.abs(r.y @ r.X) > CUT)


def statistics(key, post, replicate):
    kept, p_value = post.columns.sum(), jaxreg.f_test(post).p_value  # NaN if none is kept
    return {
        "columns": kept,
        "s²": post.s**2,
        "F rejects": p_value < 0.05,
        "share significant": (post.p_values[1:] < 0.05).sum() / kept,
    }


def main():
    methods = {"everything": everything, "screened": screened}
    study = jaxreg.simulation.run(
        jax.random.key(0), generate, 50_000, methods=methods, statistics=statistics
    )
    for name, estimate in study.statistics.items():
        lines = map(
            "{}: {:.3f} ± {:.3f}".format, methods, estimate.value, estimate.mcse, strict=True
        )
        print(name, *lines, sep="\n    ")
    return study


if __name__ == "__main__":
    main()
