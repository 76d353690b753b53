"""Work that is cut into chunks gives what it gives whole, in memory that does not grow with it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import Exact, design, exact_fit, further, regression, relative_error, slow

import jaxreg
from jaxreg._inference import projection
from jaxreg._least_squares import schedule, tuning

RNG = np.random.default_rng(0)


@pytest.fixture
def tiny_chunks(monkeypatch):
    tiny = tuning.CPU._replace(chunk=1024, hard_chunk=2048, small_work=0, large_batch=4)
    monkeypatch.setattr(tuning, "CPU", tiny)
    monkeypatch.setattr(schedule, "CPU", tiny)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize(
    ("designs", "n", "m"), [(203, 9, 1), (3, 700, 1), slow(2, 20, 75), further(70, 9, 3)]
)
def test_every_loop_covers_all_its_entries_once(tiny_chunks, designs, n, m):
    X, Y, w = (
        RNG.normal(size=(designs, n, 2)),
        RNG.normal(size=(designs, n, m)),
        RNG.random((designs, n)),
    )
    X[1::3, :, 1] = X[1::3, :, 0] + 1e-6 * X[1::3, :, 1]
    Y[::2, :, -1] = X[::2, :, 0] + 1e-6 * Y[::2, :, -1]

    def answers(X, Y, w):
        post = jaxreg.fit(X, Y, weights=w)
        return Exact(post.coef, post.se, post.s, *[None] * 3)

    found = jax.device_get(jax.jit(jax.vmap(answers))(X, Y, w))
    for i, j in itertools.product(
        sorted({0, 1, designs // 2, designs - 2, designs - 1}), {0, m - 1}
    ):
        one = jax.tree.map(lambda a, at=(i, j): a[at], found)
        assert relative_error(one, exact_fit(X[i], Y[i, :, j], w[i])) < 1e-12


@pytest.mark.slow
def test_a_long_batch_is_right_at_both_ends_and_fails_member_by_member():
    X, y = RNG.normal(size=(60_001, 8, 3)), RNG.normal(size=(60_001, 8))
    X[-2, :, 0], y[30_000, 0] = X[-2, :, 1], np.nan
    posts = jax.vmap(jaxreg.fit)(X, y)
    assert np.flatnonzero(posts.status).tolist() == [30_000, 59_999]
    for i in (0, 29_999, -1):
        assert relative_error(posts[i], exact_fit(X[i], y[i])) < 1e-12


@pytest.mark.parametrize("axes", [(0, 0), (None, 0)])
@pytest.mark.slow
def test_temporary_memory_does_not_grow_with_the_batch(axes):
    def held(count):
        X = jax.ShapeDtypeStruct((50, 3) if axes[0] is None else (count, 50, 3), float)
        fit = jax.jit(jax.vmap(lambda X, y: jaxreg.fit(X, y).se, axes))
        program = fit.lower(X, jax.ShapeDtypeStruct((count, 50), float)).compile()
        return program.memory_analysis().temp_size_in_bytes

    # Beyond the chunks, it holds a flag and a place in a queue for each design.
    assert held(10**7) < 10**8


@pytest.mark.slow
def test_answers_for_many_rows_and_their_gradients_match_the_formulas():
    X, y = regression(n=100_001, p=4)
    A, post = design(X), jaxreg.fit(X, y)
    V = np.linalg.inv(A.T @ A)
    leverage = np.sum(A @ V * A, axis=1)
    found = jaxreg.influence(post, X, y)
    assert_allclose(found.leverage, leverage, rtol=1e-9)
    step = np.asarray(found.studentized) / np.sqrt(1 - leverage)
    assert_allclose(found.dfbetas, A @ V / np.sqrt(np.diag(V)) * step[:, None], atol=1e-12)

    X[5, 2] = np.nan
    assert np.flatnonzero(np.isnan(jaxreg.predict(post, X).scale)).tolist() == [5]
    gradient = jax.grad(lambda X: jnp.nansum(jaxreg.predict_mean(post, X).loc))(X)
    assert_allclose(
        gradient, np.where(np.arange(len(X))[:, None] == 5, 0, np.asarray(post.coef)[1:])
    )
    by_weight = jax.grad(lambda w: jnp.nansum(jaxreg.predict(post, X, weights=w).scale ** 2))(1.0)
    assert_allclose(by_weight, -(len(X) - 1) * post.s**2)


def test_chunks_work_inside_shard_map(tiny_chunks):
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    def scaled(X):
        return projection.map_rows(jnp.multiply, 3.0, X)

    X = RNG.normal(size=(4444, 1))
    assert_allclose(jax.jit(scaled)(X), 3 * X)


@pytest.mark.parametrize("axes", [(0, 0), (None, 0)])
def test_an_empty_batch_gives_empty_results(axes):
    X = np.ones((9, 2) if axes[0] is None else (0, 9, 2))
    assert jax.vmap(jaxreg.fit, axes)(X, np.ones((0, 9))).se.shape == (0, 3)


@pytest.mark.slow
def test_a_batch_leaks_no_tracer():
    X, y = RNG.normal(size=(3, 9, 2)), RNG.normal(size=(3, 9))
    with jax.checking_leaks():
        assert jax.jit(jax.vmap(jaxreg.fit))(X, y).ok.all()


@pytest.mark.slow
@pytest.mark.parametrize("shares_X", [False, further(True)])
def test_a_batch_goes_back_to_its_rows_a_few_members_at_a_time(tiny_chunks, shares_X):
    X, y = RNG.normal(size=(151, 12, 2)), RNG.normal(size=(151, 12))
    X = X[0] if shares_X else X
    y[75, 3], y[-1, 0] = np.nan, 1e4

    def answers(X, y):
        post = jaxreg.fit(X, y)
        return jaxreg.sandwich(post, X, y).se, jaxreg.added(post, X, y, X**2).t

    se, t = jax.jit(jax.vmap(answers, (None if shares_X else 0, 0)))(X, y)
    assert np.flatnonzero(np.isnan(se).any(1) | np.isnan(t).any(1)).tolist() == [75]
    for i in (0, 74, 76, -1):
        own = X if shares_X else X[i]
        A, exact = design(own), exact_fit(own, y[i])
        pulls = A @ exact.V * ((y[i] - A @ exact.coef) / (1 - (A @ exact.V * A).sum(1)))[:, None]
        assert_allclose(se[i], np.linalg.norm(pulls, axis=0), rtol=1e-10)
        longer = exact_fit(np.c_[own, own[:, 1] ** 2], y[i])
        assert_allclose(t[i, 1], longer.coef[-1] / longer.se[-1], rtol=1e-11)
