"""Do 95% intervals cover when the errors are heavy-tailed, or grow with x?"""

import jax
import jax.numpy as jnp

import jaxreg

N = 30


def normal(key, x):
    return jaxreg.Normal().sample(key, x.shape)


def heavy_tailed(key, x):
    return jaxreg.StudentT(3).sample(key, x.shape)


def heteroscedastic(key, x):
    return jnp.abs(x) * jaxreg.Normal().sample(key, x.shape)


def generate(key, errors):
    x_key, error_key = jax.random.split(key)
    x = jaxreg.Normal().sample(x_key, N)
    return x, 1 + 0.5 * x + errors(error_key, x), [1, 0.5]


def main():
    conditions = {"errors": [normal, heavy_tailed, heteroscedastic]}
    study = jaxreg.simulation.grid(jax.random.key(0), generate, 100_000, conditions)
    print(study)
    return study


if __name__ == "__main__":
    main()
