"""NUTS against the closed form, on Longley's notoriously collinear data."""

import jax
from common import load

import jaxreg


def main():
    names = ["deflator", "gnp", "unemployed", "armed forces", "population", "year"]
    report = jaxreg.mcmc.cross_check(jax.random.key(0), *load("longley"), names=names)
    print(report)
    return report


if __name__ == "__main__":
    main()
