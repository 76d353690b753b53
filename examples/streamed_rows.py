"""One fit to 100 million rows that are never in memory together."""

import numpy as np
from tqdm import trange

import jaxreg

TRUTH = np.array([1.0, 0.5, -0.25, 0.001])


def blocks(count):
    rng = np.random.default_rng(0)
    for _ in trange(count, desc="million rows"):
        X = rng.standard_normal((1_000_000, 3))
        yield X, TRUTH[0] + X @ TRUTH[1:] + rng.standard_normal(len(X))


def main(millions=100):
    post = jaxreg.fit_blocks(blocks(millions))
    print(jaxreg.summary(post))
    return post


if __name__ == "__main__":
    main()
