"""How the benchmarks make data, take times and print them."""

import time

import jax
import numpy as np


def once(function, *arguments):
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start


def seconds(function, *arguments):
    """The median over about half a second of calls, after one that compiles."""
    once(function, *arguments)
    times = [once(function, *arguments)]
    while sum(times) < 0.5 or (len(times) < 3 and sum(times) < 2):
        times.append(once(function, *arguments))
    return float(np.median(times))


def problems(*shape, noise=1.0):
    """Uncentred `X` of this shape, and `y`, as NumPy arrays."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape) + rng.uniform(-5, 5, shape[-1])
    slopes = rng.choice([-1, 1], shape[-1]) / np.sqrt(shape[-1])
    return X, 1 + X @ slopes + noise * rng.standard_normal(shape[:-1])


def heading(*columns):
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def ms(duration):
    value = duration * 1e3
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def against(work, ours, peer, theirs):
    row(work, ms(ours), peer, ms(theirs), f"{theirs / ours:,.1f}x")


def against_heading():
    heading("Work", "jaxreg, ms", "Peer", "ms", "Speed-up")
