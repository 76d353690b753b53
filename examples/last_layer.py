"""A network whose last layer is integrated out, trained on the evidence with Optax in float32."""

import jax
import jax.numpy as jnp
import optax
from common import load

import jaxreg

UNITS = 16


def features(parameters, x):
    return jnp.tanh(x @ parameters["weights"] + parameters["biases"])


def last_layer(parameters, x, y):
    prior = jaxreg.Conjugate(precision=jnp.exp(parameters["log_precision"]), df=2, s=1)
    return jaxreg.fit(features(parameters, x), y, prior=prior)


def main():
    x, y = (jnp.asarray((a - a.mean()) / a.std(), jnp.float32) for a in load("nile"))
    weights, biases = jax.random.normal(jax.random.key(0), (2, 1, UNITS), jnp.float32)
    parameters = {"weights": weights, "biases": biases, "log_precision": jnp.float32(0)}
    optimiser = optax.adam(0.05)

    def step(state, _):
        parameters, momentum = state
        loss, gradient = jax.value_and_grad(lambda p: -last_layer(p, x, y).log_marginal)(parameters)
        updates, momentum = optimiser.update(gradient, momentum)
        return (optax.apply_updates(parameters, updates), momentum), -loss

    (parameters, _), evidence = jax.lax.scan(
        step, (parameters, optimiser.init(parameters)), length=500
    )
    print(f"The log evidence rose from {evidence[0]:.1f} to {evidence[-1]:.1f}.")
    return evidence[0], last_layer(parameters, x, y), features(parameters, x), y


if __name__ == "__main__":
    main()
