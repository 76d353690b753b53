"""Batches of fits, one large fit, and many responses."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import peers
from threadpoolctl import threadpool_limits
from timing import against, against_heading, heading, ms, once, problems, row, seconds

import jaxreg

SHAPES = [
    (100_000, 30, 1),
    (40_000, 50, 2),
    (20_000, 100, 4),
    (4000, 200, 8),
    (2000, 400, 14),
    (600, 700, 24),
    (400, 1000, 29),
]


def ours(X, y, **options):
    post = jaxreg.fit(X, y, **options)
    return post.coef, post.se, post.s


def batched(function):
    return jax.jit(jax.vmap(function))


def batches():
    with_torch = jax.default_backend() == "gpu" and importlib.util.find_spec("torch")
    names = [
        "NumPy",
        "Numba over `np.linalg`",
        "`vmap` QR",
        "`vmap` Cholesky",
        *["torch"] * bool(with_torch),
    ]
    heading(
        "Fits × rows × predictors",
        "jaxreg",
        *names,
        "Speed-up",
        "Compiled loop",
        "Against it",
        "statsmodels",
        "First call",
        "Over Cholesky's",
    )
    for shape in SHAPES:
        host = problems(*shape)
        data, fit = jax.device_put(host), batched(ours)
        first, own = once(fit, *data), seconds(fit, *data)
        np.testing.assert_allclose(fit(*data)[1], peers.numpy_batch(*host)[1], rtol=1e-8)
        their_first = once(batched(peers.cholesky), *data)
        times = [seconds(batched(peer), *data) for peer in (peers.qr, peers.cholesky)]
        loop = peers.compiled_loop(shape[2])
        with threadpool_limits(1, "blas"):  # Numba's own threads share out the fits
            np.testing.assert_allclose(fit(*data)[1], loop(*host)[1], rtol=1e-8)
            looped = seconds(loop, *host)
            times.insert(0, seconds(peers.numba_loop, *host))
        times.insert(0, seconds(peers.numpy_batch, *host))
        if with_torch:
            import torch

            times.append(
                seconds(peers.torch_lstsq, *(torch.tensor(a, device="cuda") for a in host))
            )
        one_by_one = shape[0] * seconds(lambda X, y: peers.statsmodels_fit(X[0], y[0]).bse, *host)
        row(
            " × ".join(f"{size:,}" for size in shape),
            *map(ms, [own, *times]),
            f"{min(times) / own:.1f}x",
            ms(looped),
            f"{looped / own:.2f}x",
            ms(one_by_one),
            ms(first),
            f"{first / their_first:.1f}x",
        )


def hard_cases():
    against_heading()
    X, y = jax.device_put(problems(20_000, 100, 4))
    cases = {
        "20,000 of 100 × 4, 1% singular": (X.at[::100, :, 1].set(X[::100, :, 0]), y),
        "the same, R² = 0.9999": jax.device_put(problems(20_000, 100, 4, noise=0.01)),
        "the same, all ill-conditioned": (X.at[..., 1].set(X[..., 0] + 1e-5 * X[..., 1]), y),
    }
    fit, qr = batched(ours), batched(peers.qr)
    for work, data in cases.items():
        against(work, seconds(fit, *data), "`vmap` QR", seconds(qr, *data))

    data = jax.device_put(problems(1_000_000, 20))
    extra = jax.jit(ours).lower(*data).compile().memory_analysis().temp_size_in_bytes
    work = f"1,000,000 × 20, with {extra / sum(a.nbytes for a in data):.0%} extra memory"
    against(work, seconds(jax.jit(ours), *data), "QR", seconds(jax.jit(peers.qr), *data))

    X = jnp.asarray(problems(200, 9)[0])
    Y = jax.random.normal(jax.random.key(0), (200, 100_000))
    theirs = seconds(jax.jit(jax.vmap(peers.cholesky, (None, 1))), X, Y)
    against("200 × 9, 100,000 responses", seconds(jax.jit(ours), X, Y), "`vmap` Cholesky", theirs)


def first_calls():
    heading("Rows × predictors", "First call, ms")
    for n, p in [(100, 4), (1000, 11), (1000, 30), (2000, 200)]:
        jax.clear_caches()
        row(f"{n:,} × {p}", ms(once(jaxreg.fit, *problems(n, p))))


def main():
    batches()
    hard_cases()
    first_calls()
