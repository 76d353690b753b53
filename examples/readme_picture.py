"""Draw docs/picture.png."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pandas as pd

import jaxreg

HERE = Path(__file__).parent


def main(path=HERE.parent / "docs" / "picture.png"):
    frame = pd.read_csv(HERE / "data" / "stackloss.csv")
    fitted = jaxreg.formula.fit("stack_loss ~ air_flow", frame)
    report = jaxreg.mcmc.cross_check(jax.random.key(0), frame[["air_flow"]], frame.stack_loss)
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    jaxreg.plot.line(fitted, ax=left).set_title("The exact posterior")
    jaxreg.plot.mcmc_density(report, "air_flow", ax=right)
    right.set(title="Checked against NUTS", xlabel="slope of air_flow")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
