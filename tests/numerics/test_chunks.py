"""Work that is cut into chunks gives what it gives whole, in memory that does not grow with it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import design, exact_fit, regression, relative_error

import jaxreg
from jaxreg._jax import chunks

RNG = np.random.default_rng(0)


@pytest.fixture
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "chunk_values", lambda: 8)


def test_nested_maps_and_their_derivatives_are_unchanged(tiny_chunks):
    def plain(a, b, count):
        return {
            "both": jnp.sin(a) * b.sum(),
            "one": b**2,
            "count": count + 1,
            "neither": jnp.ones(2),
        }

    def outcome(function):
        nested = jax.vmap(jax.vmap(function, (0, None, None)), (1, 0, None))

        def score(a, b):
            return sum(jnp.sum(nested(a, b, 3)[name] ** 2) for name in ("both", "one"))

        return nested(a, b, 3), jax.grad(score, (0, 1))(a, b), jax.hessian(score, 1)(a, b)

    a, b = RNG.normal(size=(23, 7, 2)), RNG.normal(size=(7, 3))
    chunked = jax.jit(chunks.chunked_under_vmap(plain, held=4))
    assert "scan" in str(jax.make_jaxpr(jax.vmap(chunked, (0, None, None)))(a[:, 0], b[0], 3))
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=1e-13), outcome(chunked), outcome(plain))


def test_a_long_batch_is_right_at_both_ends_and_fails_member_by_member():
    X, y = RNG.normal(size=(60_001, 8, 3)), RNG.normal(size=(60_001, 8))
    X[-2, :, 0], y[30_000, 0] = X[-2, :, 1], np.nan
    posts = jax.vmap(jaxreg.fit)(X, y)
    assert np.flatnonzero(posts.status).tolist() == [30_000, 59_999]
    for i in (0, 29_999, -1):
        assert (
            relative_error(jax.tree.map(lambda a, i=i: a[i], posts), exact_fit(X[i], y[i])) < 1e-12
        )


@pytest.mark.parametrize("axes", [(0, 0), (None, 0)])
def test_temporary_memory_does_not_grow_with_the_batch(axes):
    def held(count):
        X = jax.ShapeDtypeStruct((50, 3) if axes[0] is None else (count, 50, 3), float)
        fit = jax.jit(jax.vmap(lambda X, y: jaxreg.fit(X, y).se, axes))
        program = fit.lower(X, jax.ShapeDtypeStruct((count, 50), float)).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert held(10**7) < 10**8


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
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))
    def scaled(X):
        return chunks.map_rows(jnp.multiply, 3.0, X)

    X = RNG.normal(size=(44, 1))
    assert_allclose(jax.jit(scaled)(X), 3 * X)


@pytest.mark.parametrize("axes", [(0, 0), (None, 0)])
def test_an_empty_batch_gives_empty_results(axes):
    X = np.ones((9, 2) if axes[0] is None else (0, 9, 2))
    assert jax.vmap(jaxreg.fit, axes)(X, np.ones((0, 9))).se.shape == (0, 3)


def test_a_batch_leaks_no_tracer():
    X, y = RNG.normal(size=(3, 9, 2)), RNG.normal(size=(3, 9))
    with jax.checking_leaks():
        assert jax.jit(jax.vmap(jaxreg.fit))(X, y).ok.all()
