"""Shapes, types, data and transformations that the kernels were not tuned on."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import peers
from fits import ours
from timing import against, against_heading, problems, seconds


def mapped(function, depth):
    return mapped(jax.vmap(function), depth - 1) if depth else function


def gradient(function):
    return jax.grad(lambda X, y: function(X, y)[1].sum(), (0, 1))


def scanned(function):
    return lambda X, y: jax.lax.map(lambda data: function(*data), (X, y))


def compare(work, transform, *data):
    data = jax.device_put(data)
    times = {
        name: seconds(jax.jit(transform(peer)), *data)
        for name, peer in (("QR", peers.qr), ("Cholesky", peers.cholesky))
    }
    best = min(times, key=times.get)
    against(work, seconds(jax.jit(transform(ours)), *data), best, times[best])


def main():
    against_heading()
    for shape in [
        (10, 1),
        (700, 7),
        (10_000_000, 2),
        (60_000, 60),
        (8000, 500),
        (9000, 70, 6),
        (50, 60, 120, 3),
    ]:
        label = " × ".join(f"{size:,}" for size in shape)
        compare(label, functools.partial(mapped, depth=len(shape) - 2), *problems(*shape))
    X, y = problems(9000, 70, 6)
    compare("9,000 × 70 × 6 in float32", jax.vmap, X.astype(np.float32), y.astype(np.float32))
    compare("the same in float64, `vmap` of `grad`", lambda f: jax.vmap(gradient(f)), X, y)
    compare("the same in `scan`", scanned, X, y)
    plain = seconds(jax.jit(jax.vmap(ours)), *jax.device_put((X, y)))
    weights = jax.random.uniform(jax.random.key(0), y.shape)
    for name, values in (("weights", weights), ("mask", weights > 0.1)):
        fit = jax.jit(jax.vmap(lambda X, y, w, name=name: ours(X, y, **{name: w})))
        against(
            f"the same with {name}",
            seconds(fit, jnp.asarray(X), jnp.asarray(y), values),
            "the plain fit",
            plain,
        )
    X, y = problems(200_000, 12)
    X[:, :6] = X[:, :1] + 0.4 * X[:, :6]
    X[:, 6:] = np.arange(200_000)[:, None] % 7 == np.arange(6)
    compare("200,000 × 12, correlated, with dummies", lambda f: f, X, y)
