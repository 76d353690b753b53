"""Shapes, types, data and transformations that the kernels were not tuned on."""

import functools

import jax
import numpy as np
import peers
from fits import ours
from timing import against, against_heading, heading, ms, problems, row, seconds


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


def label_of(shape):
    return " × ".join(f"{size:,}" for size in shape)


def cost(shape):
    """Seconds, the values read, and the bytes of temporaries."""
    data = jax.device_put(problems(*shape))
    program = jax.jit(mapped(ours, len(shape) - 2)).lower(*data).compile()
    held = program.memory_analysis().temp_size_in_bytes
    return seconds(program, *data), sum(a.size for a in data), held


def neighbours():
    """On each side of a switch between kernels."""
    heading("Shape", "ns a value", "Its neighbour", "ns a value")
    for pair in [
        ((2000, 131, 10), (2000, 131, 11)),
        ((700, 131, 30), (700, 131, 31)),
        ((2000, 512, 6), (2000, 515, 6)),
        ((63, 3000, 12), (64, 3000, 12)),
    ]:
        cells = []
        for shape in pair:
            time, values, _ = cost(shape)
            cells += [label_of(shape), f"{1e9 * time / values:.2f}"]
        row(*cells)


def growth():
    heading("Shape", "ms", "Time for ten times its first axis", "Temporary memory")
    for first, *rest in [(300_007, 7), (50_003, 40), (9000, 70, 6), (150_000, 21, 2)]:
        small, large = cost((first, *rest)), cost((10 * first, *rest))
        ratios = (f"{large[i] / small[i]:.1f}x" for i in (0, 2))
        row(label_of((first, *rest)), ms(small[0]), *ratios)


def weighting(*shape):
    X, y = jax.device_put(problems(*shape))
    depth, weights = len(shape) - 2, jax.random.uniform(jax.random.key(0), y.shape)
    plain = seconds(jax.jit(mapped(ours, depth)), X, y)
    times = [
        seconds(jax.jit(mapped(lambda X, y, w, name=name: ours(X, y, **{name: w}), depth)), X, y, w)
        for name, w in (("weights", weights), ("mask", weights > 0.1))
    ]
    row(label_of(shape), ms(plain), *(f"{time / plain:.1f}x" for time in times))


def transformations():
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
        compare(label_of(shape), functools.partial(mapped, depth=len(shape) - 2), *problems(*shape))
    X, y = problems(9000, 70, 6)
    compare("9,000 × 70 × 6 in float32", jax.vmap, X.astype(np.float32), y.astype(np.float32))
    compare("the same in float64, `vmap` of `grad`", lambda f: jax.vmap(gradient(f)), X, y)
    compare("the same in `scan`", scanned, X, y)
    compare("300,007 × 17, `grad`", gradient, *problems(300_007, 17))
    X, y = problems(200_000, 12)
    X[:, :6] = X[:, :1] + 0.4 * X[:, :6]
    X[:, 6:] = np.arange(200_000)[:, None] % 7 == np.arange(6)
    compare("200,000 × 12, correlated, with dummies", lambda f: f, X, y)


def main():
    transformations()
    heading("Shape", "ms", "Time with weights", "With a mask")
    for shape in [(9000, 70, 6), (700_001, 5), (100_003, 35)]:
        weighting(*shape)
    neighbours()
    growth()
