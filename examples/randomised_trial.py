"""Three analyses of a trial that measures each patient before and after treatment.

All are unbiased. With m patients an arm and a correlation r between the two measurements, the
variances of their estimates are 2/m times:

    after     1
    change    2 (1 - r)
    ancova    (1 - r²) (2m - 3) / (2m - 4)
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg

PER_ARM, EFFECT = 20, 0.5
ARM = np.arange(2 * PER_ARM) % 2


def generate(key, correlation):
    before, noise = jaxreg.Normal().sample(key, (2, len(ARM)))
    after = EFFECT * ARM + correlation * before + jnp.sqrt(1 - correlation**2) * noise
    return before, after, [EFFECT]


METHODS = {
    "after": lambda key, r: jaxreg.contrast(jaxreg.fit(ARM, r.y), [0, 1]),
    "change": lambda key, r: jaxreg.contrast(jaxreg.fit(ARM, r.y - r.X), [0, 1]),
    "ancova": lambda key, r: jaxreg.contrast(jaxreg.fit(jnp.c_[ARM, r.X], r.y), [0, 1, 0]),
}


def main():
    conditions = {"correlation": [0.2, 0.5, 0.8]}
    study = jaxreg.simulation.grid(
        jax.random.key(0), generate, 100_000, conditions, methods=METHODS, names=["effect"]
    )
    print(study, end="\n\n")
    gain = study.difference("ancova", "change").power
    for condition, value, error in zip(study.conditions, gain.value, gain.mcse, strict=True):
        print(f"{condition}: ancova gains {value[0]:.4f} ± {error[0]:.4f} of power over change")
    return study


if __name__ == "__main__":
    main()
