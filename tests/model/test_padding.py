"""Small plain calls run on padded data, and no caller can tell."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from oracle import exact_fit, further, regression, relative_error

import jaxreg
from jaxreg._jax import transfers


def answers(X, y, weights, intercept):
    post = jaxreg.fit(X, y, weights=weights, intercept=intercept)
    robust = jaxreg.sandwich(post, X, y, weights=weights, lags=2)
    return post, {
        "tails": (post.t, post.p_values, post.log_p_values, post.interval(0.9)),
        "statistics": (jaxreg.fit_statistics(post), jaxreg.f_test(post), jaxreg.anova(post)),
        "rows": jaxreg.influence(post, X, y, weights=weights),
        "new": jaxreg.predict(post, X[:5], weights=np.arange(1.0, 6)).interval(),
        "robust": (robust.se, jaxreg.f_test(robust)),
        "moments": (post.moments.covariance, post.beta.scale_matrix, post.log_marginal),
    }


@pytest.mark.parametrize(
    ("n", "p", "intercept"),
    [(30, 3, True), further(15, 1, False), further(1024, 14, True), further(62, 15, True)],
)
def test_a_plain_call_gives_what_a_compiled_one_does(n, p, intercept):
    X, y = regression(n=n, p=p)
    weights = np.random.default_rng(1).uniform(0.5, 2, n) * (np.arange(n) != 7)
    (post, found), (whole, wanted) = (
        call(X, y, weights, intercept) for call in (answers, jax.jit(answers, static_argnums=3))
    )
    assert relative_error(post, exact_fit(X, y, weights, intercept)) < 1e-12
    assert jax.tree.structure(post) == jax.tree.structure(whole)
    for leaf, like in zip(*map(jax.tree.leaves, ((post, found), (whole, wanted))), strict=True):
        assert isinstance(leaf, jax.Array)
        assert jax.typeof(leaf) == jax.typeof(like)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-9, 1e-12), found, wanted)


def test_a_later_model_compiles_no_arithmetic():
    def analyse(n, p):
        X, y = regression(n=n, p=p)
        post = jaxreg.fit(X, y)
        str(jaxreg.summary(post)), str(jaxreg.anova(post)), jaxreg.influence(post, X, y)
        jaxreg.predict(post, X[: n // 9]).interval()

    def note(event, _, fun_name="", **__):
        compiled.append(fun_name) if event.endswith("backend_compile_duration") else None

    compiled = []
    analyse(1000, 12)  # like 911 × 9, it has p-values that are too small for SciPy
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        analyse(150, 2)
        analyse(911, 9)
        jax.jit(lambda x: x + 1)(np.ones(3))  # which shows that the listener works
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert [name for name in compiled if name not in ("jit(_same)", "jit(reshape)")] == [
        "jit(<lambda>)"
    ]


def test_copies_and_pickles_hold_every_field_and_no_padding():
    X, y = regression()
    post = jaxreg.fit(pd.DataFrame(X, columns=list("abc")), y)
    for other in (pickle.loads(pickle.dumps(post)), copy.deepcopy(post)):
        assert other._padded is None
        assert other.names == ("Intercept", "a", "b", "c")
        jax.tree.map(np.testing.assert_array_equal, other, post)


def test_fields_first_read_inside_a_transformation_do_not_leak():
    X, y = regression()
    post = jaxreg.fit(X, y)
    with jax.checking_leaks():
        slope = jax.grad(lambda x: jaxreg.predict_mean(post, x[None]).loc[0])(jnp.ones(3))
    np.testing.assert_allclose(slope, exact_fit(X, y).coef[1:], rtol=1e-12)
    np.testing.assert_array_equal(post.coef[1:], slope)


def test_a_program_may_close_over_a_plain_fit():
    X, y = regression()
    post, exact = jaxreg.fit(X, y), exact_fit(X, y)
    found = jax.jit(lambda: (transfers.is_staging(), jaxreg.fit_statistics(post).sigma2_mle))()
    assert found[0]
    assert not transfers.is_staging()
    np.testing.assert_allclose(found[1], exact.s**2 * exact.df / len(y), rtol=1e-12)


def test_fields_keep_float64_when_read_after_it_is_turned_off():
    post = jaxreg.fit(*regression())
    with jax.enable_x64(False):
        assert post.coef.dtype == np.float64
        with pytest.raises(TypeError, match="made in float64"):
            jaxreg.f_test(post)


def test_padding_sets_off_no_nan_check():
    X, y = regression()
    with jax.debug_nans(True):
        post = jaxreg.fit(X, y)
        assert np.isfinite(jaxreg.influence(post, X, y).dffits).all()
        assert np.isfinite(jaxreg.predict(post, X).loc).all()


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("n", [9, 40, 150])
def test_padding_is_not_mistaken_for_tied_rows(n):
    x = np.random.default_rng(n).normal(size=n)
    X = np.column_stack([x, np.arange(n) % 2 + 0.1, np.arange(n)]).astype(np.float32)
    distinct, tied, whole = jaxreg.fit(X, np.sin(x)).moments._sums.x.ties
    assert distinct < 3 / min(n, 64) ** 2
    assert 0.4 < tied < 0.6
    assert whole == 0


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows", [0, 5, transfers.LARGE // 3 + 7])
def test_a_staged_copy_is_whole_and_can_be_read_in_place(rows, order):
    values = np.asarray(np.random.default_rng(0).normal(1e6, 1, (rows, 3)), order=order)
    staged = transfers.staged(values, np.dtype(np.float32), np.full(3, 1e6))
    np.testing.assert_array_equal(staged, (values - 1e6).astype(np.float32))
    assert not rows or staged.ctypes.data % 64 == 0


def test_a_prediction_keeps_its_own_rows():
    X, y = regression()
    new = transfers.staged(X, X.dtype)  # which JAX would read in place
    law, key = jaxreg.predict(jaxreg.fit(X, y), new), jax.random.key(0)
    before = np.array(law.sample(key))
    new[:] = 0
    np.testing.assert_array_equal(law.sample(key), before)


def test_fields_are_jax_arrays_wherever_they_are_first_read():
    post = jaxreg.fit(*regression())
    assert {"coef", "se", "log_marginal"} <= set(dir(post))
    with jax.disable_jit():
        assert isinstance(post.coef, jax.Array)
    with jax.set_mesh(jax.make_mesh((1,), ("rows",))):
        assert post.se.shape == (4,)
    assert not post.se.committed


def test_answers_stay_on_the_device_that_a_fit_was_put_on():
    X, y = regression()
    post = jax.device_put(jaxreg.fit(X, y), jax.devices()[-1])
    for answer in (post.t, post.p_values, jaxreg.predict(post, X).loc):
        assert answer.committed
        assert answer.devices() == {jax.devices()[-1]}


@pytest.mark.slow
@pytest.mark.parametrize("n", [2000, 33_000])
def test_a_plain_call_goes_on_to_the_method_that_its_data_need(n):
    X, y = regression(n=n, p=3)
    close, collinear = X @ [1, 2, 3] + 1e-7 * y, np.c_[X[:, :2], X[:, 0] + 1e-6 * X[:, 2]]
    for data in [(X, y), (X, close + 1e-7 * np.sin(np.arange(n))), (collinear, y)]:
        assert relative_error(jaxreg.fit(*data), exact_fit(*data)) < 1e-12
