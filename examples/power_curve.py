"""The power to detect a difference between two groups, against the number of rows."""

import jax
import jax.numpy as jnp

import jaxreg
from jaxreg.simulation import Replicate

LARGEST = 160


def generate(key, n, effect):
    row = jnp.arange(LARGEST)
    y = effect * (row % 2) + jax.random.normal(key, (LARGEST,))
    return Replicate(row % 2, y, [0, effect], mask=row < n)  # so every n shares one compilation


def main():
    conditions = {"n": [10, 20, 40, 80, 160], "effect": [0.5, 0.8]}
    study = jaxreg.simulation.grid(jax.random.key(0), generate, 20_000, conditions)
    for condition, power, error in zip(
        study.conditions, study.power.value, study.power.mcse, strict=True
    ):
        print(f"{condition}: {power[1]:.3f} ± {error[1]:.3f}")
    return study


if __name__ == "__main__":
    main()
