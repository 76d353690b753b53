"""Compile typical programs for an H100, with XLA's GPU compiler, on a machine that has no GPU.

It fails if one does not compile, or plans too much memory. It runs nothing, so it shows no speed
and no accuracy. It needs jax-cuda12-plugin, at JAX's own version, and NVIDIA's nvcc and runtime.
"""

import importlib.util
import os
import sys
from pathlib import Path

toolkit = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations[0]
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={toolkit} --xla_gpu_autotune_level=0"

import jax  # noqa: E402
from jax.experimental import topologies  # noqa: E402

import jaxreg  # noqa: E402
from jaxreg.simulation import _blocks, _conditions, _plan, _replicate  # noqa: E402

MOST_TEMPORARIES = 4  # times the data


def answers(X, y, weights=None):
    post = jaxreg.fit(X, y, weights=weights)
    return post.coef, post.se, post.s


def lagged(noise):
    series = jax.lax.scan(lambda last, shock: (0.5 * last + shock,) * 2, 0 * noise[0], noise)[1]
    return series[:-1], series[1:]


def autoregression(noise):
    return answers(*lagged(noise))


def gradient(X, y):
    return jax.grad(lambda X: jaxreg.fit(X, y).log_marginal)(X)


def fitted(X, y):
    return jaxreg.predict(jaxreg.fit(X, y), X).scale


def evidence(X, y, precision):
    return jax.grad(lambda at: jaxreg.fit(X, y, prior=jaxreg.Ridge(at)).log_marginal)(precision)


def grouped(X, y, groups):
    return jaxreg.fit_groups(X, y, groups, size=20_000).se


def rolling(X, y):
    return jaxreg.fit_rolling(X, y, 250).se


PROGRAMS = {
    "a wide ridge's gradient": ("float32", evidence, (500, 200_000), (500,), (200_000,)),
    "groups": ("float32", grouped, (4_000_000, 3), (4_000_000,), (4_000_000,)),
    "windows": ("float32", rolling, (4_000_000, 3), (4_000_000,)),
    "batch first": ("float32", jax.vmap(answers), (1_000_000, 50, 3), (1_000_000, 50)),
    "batch last": ("float32", jax.vmap(answers, -1), (100, 6, 200_000), (100, 200_000)),
    "series from a scan": ("float64", jax.vmap(autoregression), (400_000, 101)),
    "wide and weighted": ("float64", jax.vmap(answers), (5000, 400, 29), *[(5000, 400)] * 2),
    "many responses": ("float32", answers, (200, 9), (200, 500_000)),
    "tall, and its predictions": ("float32", fitted, (4_000_000, 30), (4_000_000,)),
    "tall, and its gradient": ("float64", gradient, (4_000_000, 12), (4_000_000,)),
}


def compiles(place, name, dtype, function, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, dtype, sharding=place) for shape in shapes]
    program = jax.jit(function).lower(*arguments).compile()
    memory = program.memory_analysis()
    share = memory.temp_size_in_bytes / memory.argument_size_in_bytes
    kernels = program.as_text().count(" fusion(")
    print(f"{name}, {dtype}: {kernels} kernels, temporaries {share:.1f}x the data", flush=True)
    return share <= MOST_TEMPORARIES


def study_compiles(devices):
    """Its statistic needs far more memory than its data, so the first blocks are too large."""

    def generate(key):
        return *lagged(jaxreg.StudentT(5).sample(key, 101)), [0.5]

    def statistics(key, law, replicate):
        return {"spread": jaxreg.Gamma(2.0, 1.0).sample(key, 1000).std()}

    methods = {
        "free": lambda key, r: jaxreg.contrast(jaxreg.fit(r.X, r.y), [0, 1]),
        "known": lambda key, r: jaxreg.Normal(r.X @ r.y / (r.X @ r.X), (r.X @ r.X) ** -0.5),
    }
    protocol = _replicate.Protocol(
        jax.random.key(0), generate, methods, statistics, jaxreg.Reference(), True, 0.95, None
    )
    program = _blocks.Program(protocol, _conditions.Condition({}), 10**7, False, None, devices)
    call, plan = program.compiled
    memory = _plan.planned_memory(call)
    print(f"a study with methods: blocks of {plan.size:,} in {memory / 2**30:.1f} GiB", flush=True)
    return program.budget.limit / 8 < memory <= program.budget.limit


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    h100 = Path(__file__).with_name("h100.txtpb").read_text()
    gpus = topologies.get_topology_desc(platform="cuda", target_config=h100, topology="1x1x1")
    place = jax.NamedSharding(jax.sharding.Mesh(gpus.devices, "gpu"), jax.P())
    fits = [compiles(place, name, *program) for name, program in PROGRAMS.items()]
    if not all(fits):
        sys.exit(f"Temporaries are over {MOST_TEMPORARIES}x the data.")
    sys.exit(None if study_compiles(gpus.devices) else "A study's blocks do not suit the device.")
