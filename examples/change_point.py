"""When did the Nile's flow change? Every year is tried at once, with vmap."""

import jax
import numpy as np
from common import load

import jaxreg


def main():
    year, flow = load("nile")
    starts = np.arange(1871, 1972)  # the first and the last leave no split, and get no mass

    def fit(start):
        # The split changes a column, so its evidence needs a proper prior on the jump.
        return jaxreg.fit(year >= start, flow, prior=jaxreg.GPrior(100))

    posts = jax.vmap(fit)(starts)
    mass = jax.nn.softmax(posts.log_marginal)
    best = mass.argmax()
    print(f"The new regime starts in {starts[best]} with probability {mass[best]:.2f}.")
    print(f"The flow then changes by {posts.coef[best, 1]:.0f} ± {posts.se[best, 1]:.0f}.")
    return mass


if __name__ == "__main__":
    main()
