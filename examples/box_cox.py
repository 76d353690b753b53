"""The Box-Cox power for stack loss, with a posterior that does not depend on the units of y."""

import jax
import jax.numpy as jnp
import numpy as np
from common import load

import jaxreg

POWERS = np.linspace(-0.995, 1.495, 250)


def posterior_of_power(X, y):
    # The Jacobian, to the power df / n, is what dividing by the geometric mean supplies: it would
    # add df * (power - 1) * mean(log y) to the log marginal, and for these values that is zero.
    log_y = jnp.log(y) - jnp.log(y).mean()

    def log_density(power):
        return jaxreg.fit(X, jnp.expm1(power * log_y) / power).log_marginal

    return jax.nn.softmax(jax.vmap(log_density)(POWERS))


def main():
    X, y = load("stackloss")
    means = [posterior_of_power(X, y * unit) @ POWERS for unit in (1, 1000)]
    print("The power's posterior mean is {:.3f}, and with y in other units {:.3f}.".format(*means))
    return means


if __name__ == "__main__":
    main()
