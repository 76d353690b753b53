"""Sharded fits, on four simulated devices and in two real processes."""

import math
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose
from oracle import exact_fit, regression, relative_error

import jaxreg

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(len(jax.devices("cpu")) < 4, reason="needs JAX_NUM_CPU_DEVICES=4"),
]
X, y = regression(n=4000, p=2)
X[:, 1] = np.arange(4000) >= 3500  # so that three devices' rows are singular alone
EXACT = exact_fit(X, y)
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def mesh_of(kind):
    return jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices("cpu"))


def shard(kind, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh_of(kind), P("rows")))


def largest_exchange(function, *arguments):
    text = jax.jit(function).lower(*arguments).compile().as_text()
    results = re.findall(
        r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)[-a-z]*\(", text
    )
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


@KINDS
def test_a_fit_of_sharded_rows_exchanges_only_moments(kind):
    data = shard(kind, X, y)
    post = jaxreg.fit(*data)
    assert relative_error(jax.device_get(post), EXACT) < 1e-12
    assert 0 < largest_exchange(jaxreg.fit, *data) < 100
    assert np.isfinite(post.interval()).all()


@KINDS
def test_gradients_and_diagnostics_take_sharded_rows(kind):
    def answers(X, y):
        post = jaxreg.fit(X, y)
        slope = jax.grad(lambda y: jaxreg.fit(X, y).s)(y)
        return slope, jaxreg.predict(post, X).interval(), jaxreg.influence(post, X, y).leverage

    with jax.set_mesh(mesh_of(kind)):
        got = jax.jit(answers)(*shard(kind, X, y))
    jax.tree.map(assert_allclose, got, jax.jit(answers)(X, y))


@KINDS
def test_a_sharded_batch_stays_where_it_is(kind):
    def p_values(X, y):
        return jax.vmap(lambda X, y: jaxreg.fit(X, y).p_values)(X, y)

    batch = np.random.default_rng(0).normal(size=(40, 100, 2)), y.reshape(40, 100)
    with jax.set_mesh(mesh_of(kind)):
        got, exchanged = (
            jax.jit(p_values)(*shard(kind, *batch)),
            largest_exchange(p_values, *shard(kind, *batch)),
        )
    assert_allclose(got, p_values(*batch))
    assert exchanged < 1000


@pytest.mark.parametrize("p", [2, 13])
def test_moments_merge_along_an_axis_of_shard_map(p):
    X, y = regression(n=1200, p=p)

    @jax.shard_map(mesh=mesh_of(AxisType.Auto), in_specs=P("rows"), out_specs=P())
    def fit(X, y):
        return jaxreg.posterior(jaxreg.moments(X, y, axis_name="rows"))

    assert relative_error(jax.device_get(jax.jit(fit)(X, y)), exact_fit(X, y)) < 1e-12
    assert 0 < largest_exchange(fit, X, y) <= 4 * (p + 1) ** 2


def test_a_batch_of_fits_and_their_answers_run_inside_shard_map():
    def answers(X, y):
        post = jaxreg.fit(X, y)
        return (
            post.interval(),
            jaxreg.f_test(post).p_value,
            jaxreg.sample(jax.random.key(0), post).sigma,
        )

    batch = np.random.default_rng(0).normal(size=(40, 100, 2)), y.reshape(40, 100)
    mapped = jax.shard_map(
        jax.vmap(answers), mesh=mesh_of(AxisType.Auto), in_specs=P("rows"), out_specs=P("rows")
    )
    jax.tree.map(assert_allclose, jax.jit(mapped)(*batch), jax.vmap(answers)(*batch))


def test_gradients_pass_through_shard_map_when_only_some_arguments_vary():
    def evidence(g, y):
        return jax.vmap(lambda g: jaxreg.fit(X[::100], y, prior=jaxreg.GPrior(g)).log_marginal)(g)

    mapped = jax.shard_map(
        evidence, mesh=mesh_of(AxisType.Auto), in_specs=(P("rows"), P()), out_specs=P("rows")
    )
    got, want = (
        jax.jit(jax.grad(lambda *at, f=f: f(*at).sum(), (0, 1)))(np.arange(1.0, 9), y[::100])
        for f in (mapped, evidence)
    )
    jax.tree.map(assert_allclose, got, want)


WORKER = """
import sys, jax, numpy as np, jaxreg
from jax.sharding import NamedSharding, PartitionSpec
port, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 1)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
rows = NamedSharding(jax.make_mesh((2,), ("rows",)), PartitionSpec("rows"))
x = np.arange(600.0)
X, y = (jax.make_array_from_process_local_data(rows, a.reshape(2, -1)[rank]) for a in (x, x % 7))
def generate(key):
    return x[:9], jax.random.normal(key, (9,)), [0, 0]
spread, alone = (
    jaxreg.simulation.run(jax.random.key(0), generate, 1001, devices=devices).mse.value[1]
    for devices in (None, jax.local_devices())
)
print("result", jaxreg.fit(X, y).coef.tolist()[1], spread, alone)
"""


def test_two_processes_share_a_fit_and_a_study():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    commands = ([sys.executable, "-c", WORKER, port, rank] for rank in "01")
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [worker.communicate(timeout=400)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    x = np.arange(600.0)
    for output in outputs:
        slope, spread, alone = map(float, output.partition("result")[2].split()[:3])
        assert_allclose([slope, spread], [np.polyfit(x, x % 7, 1)[0], alone], rtol=1e-4)
