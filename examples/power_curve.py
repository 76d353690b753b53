"""The power to detect a difference between two groups, against the number of rows."""

import jax
import numpy as np

import jaxreg


def generate(key, n, effect):
    group = np.arange(n) % 2
    return group, jaxreg.Normal(effect * group).sample(key), [0, effect]


def main():
    conditions = {"n": [10, 40, 160], "effect": [0.3, 0.5, 0.8]}
    # n sets a shape, so each of its values compiles a program. The effects share them.
    study = jaxreg.simulation.grid(jax.random.key(0), generate, 20_000, conditions, static=["n"])
    for condition, power, error in zip(
        study.conditions, study.power.value, study.power.mcse, strict=True
    ):
        print(f"{condition}: {power[1]:.3f} ± {error[1]:.3f}")
    return study


if __name__ == "__main__":
    main()
