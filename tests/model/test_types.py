"""Each input is trusted to its own digits, and none is lost on the way in."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import design, exact_fit, regression, slow
from scipy import stats

import jaxreg
from jaxreg import Status

X, y = regression(n=60, p=2)
TIMES = 1.7e9 + 100 * X
EXACT = exact_fit(TIMES, y)
AT_TIMES = design(X) @ exact_fit(X, y).coef


def assert_is_exact_fit(post):
    assert_allclose((post.coef - EXACT.coef) / EXACT.se, 0, atol=0.01)
    assert_allclose(post.se, EXACT.se, rtol=1e-3)


@pytest.mark.parametrize(
    "route",
    [
        jaxreg.fit,
        lambda X, y: jaxreg.fit(X.tolist(), y.astype(np.float32)),
        lambda X, y: jaxreg.fit(np.r_[X, 0 * X], np.r_[y, y], mask=np.arange(120) < 60),
        lambda X, y: jaxreg.posterior(
            jaxreg.merge(jaxreg.moments(X[:1], y[:1]), jaxreg.moments(X[1:], y[1:]))
        ),
        lambda X, y: jaxreg.fit_blocks([(X[:9], y[:9]), (X[9:], y[9:])]),
        lambda X, y: jaxreg.fit_each([(X[:9] - 1e9, y[:9]), (X, y)])[1],
        lambda X, y: (
            jaxreg.formula.fit("y ~ a + b", {"a": X[:, 0], "b": X[:, 1], "y": y}).posterior
        ),
    ],
)
def test_timestamps_on_the_host_keep_their_digits(defaults, route):
    post = route(TIMES, y)
    assert_is_exact_fit(post)
    assert_allclose(jaxreg.predict(post, TIMES).loc, AT_TIMES, atol=1e-4)


def test_every_answer_takes_timestamps(defaults):
    post = jaxreg.fit(TIMES, y)
    assert_allclose(jaxreg.influence(post, TIMES, y).fitted, AT_TIMES, atol=1e-4)
    assert_allclose(jaxreg.contrast(post, design(TIMES[:2])).loc, AT_TIMES[:2], atol=1e-4)
    assert_allclose(jaxreg.deviance(post, EXACT.coef), EXACT.s**2 * EXACT.df, rtol=1e-3)
    draws = jaxreg.predict_mean(post, TIMES[:3]).sample(jax.random.key(0), 20_000)
    assert_allclose(
        draws.std(0), jaxreg.predict_mean(jaxreg.fit(X, y), X[:3]).variance ** 0.5, rtol=0.03
    )
    average = jaxreg.all_subsets(TIMES, y)
    assert_allclose(
        average.predict_mean(TIMES), jaxreg.all_subsets(X, y).predict_mean(X), atol=1e-3
    )


def test_rows_that_are_already_rounded_get_no_answer(defaults):
    post, rounded = jaxreg.fit(TIMES, y), np.float32(TIMES)
    assert np.isnan(jax.jit(jaxreg.predict)(post, TIMES).loc).all()
    assert np.isnan(jax.jit(jaxreg.influence)(post, TIMES, y).residual).all()
    assert np.isnan(jaxreg.all_subsets(TIMES, y).predict_mean(rounded)).all()
    for call in (
        lambda: jaxreg.predict_joint(post, rounded),
        lambda: jaxreg.contrast(post, np.float32(design(rounded[:1]))),
        lambda: jaxreg.predict(jaxreg.fit(X, y + 1.7e9), X),
    ):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            call()


def test_a_large_intercept_is_not_passed_off_as_exact(defaults):
    post = jaxreg.fit(X, y + 1.7e9)
    assert_allclose(post.coef[1:], exact_fit(X, y).coef[1:], rtol=1e-4)
    assert "not small beside the se of Intercept" in str(jaxreg.summary(post))
    assert np.isnan(jaxreg.all_subsets(X, y + 1.7e9).predict_mean(X)).all()
    with pytest.raises(ValueError, match="cannot hold draws"):
        jaxreg.sample(jax.random.key(0), post)
    exact = jaxreg.fit(TIMES, 3 * (TIMES[:, 0] - 1.7e9))
    assert_allclose(jaxreg.predict_mean(exact, TIMES).loc, 300 * X[:, 0], atol=1e-2)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        jaxreg.predict_mean(exact, np.float32(TIMES))


def test_a_priors_mean_keeps_its_digits_beside_a_shifted_response(defaults):
    near, far = (
        jaxreg.fit(
            X, y + offset, prior=jaxreg.Conjugate(mean=[offset, 0, 0], precision=1, df=2, s=1)
        )
        for offset in (0.0, 1.7e9 + 50)
    )
    assert_allclose([far.s, far.log_marginal], [near.s, near.log_marginal], rtol=1e-4)


def test_ordinary_rows_are_predicted_under_jit(defaults):
    rng = np.random.default_rng(0)
    days = 2460000 + rng.integers(90, size=2000)
    post = jaxreg.fit(days, 0.05 * (days - 2460000) + rng.normal(size=2000))
    assert_allclose(
        jax.jit(jaxreg.predict_mean)(post, days).loc, jaxreg.predict_mean(post, days).loc, atol=1e-4
    )


@pytest.mark.parametrize("narrow", [np.float32, np.float16])
def test_a_narrow_column_is_not_exact_beside_a_wide_one(narrow):
    a, b = X.T.astype(narrow)
    for dependent in (np.c_[a, b, a + b], pd.DataFrame({"a": a.astype(float), "b": b, "c": a + b})):
        with pytest.raises(jaxreg.FitError) as caught:
            jaxreg.fit(dependent, y)
        assert caught.value.status == Status.RANK_DEFICIENT
    assert_allclose(jaxreg.fit(np.c_[a, b, a * b], y).coef, exact_fit(np.c_[a, b, a * b], y).coef)


def test_a_float64_result_is_refused_where_it_would_be_rounded():
    post = jaxreg.fit(TIMES, y)
    stored = pickle.dumps(post)
    with jax.enable_x64(False):
        for call in (
            lambda: jaxreg.predict(post, TIMES),
            lambda: jax.jit(jaxreg.predict)(pickle.loads(stored), TIMES),
            lambda: jaxreg.posterior(pickle.loads(stored).moments),
        ):
            with pytest.raises(TypeError, match="jax_enable_x64"):
                call()


@pytest.mark.parametrize(("noise", "dtype"), [(5e-4, np.float32), (5e-4, float), (1e-7, float)])
def test_a_small_residual_is_no_exact_fit(defaults, noise, dtype):
    x = np.linspace(0, 1000, 60)
    assert (
        jaxreg.fit(dtype(x) if dtype is not float else x, (2 * x + 1).astype(dtype)).status
        == Status.EXACT_FIT
    )
    with pytest.raises(jaxreg.FitError, match="jax_enable_x64"):
        jaxreg.fit(x.astype(dtype), (2 * x + 1 + noise * stats.zscore(y)).astype(dtype))


def test_a_p_value_below_the_range_of_its_type_is_still_shown(defaults):
    for noise, shown in ((0.03, r"\de-\d\d"), (1e-3, "<1e-300")):
        X, y = regression(n=60 if noise > 0.01 else 400, p=2)
        y = X[:, 0] + noise * np.cos(7 * y)
        post, exact = jaxreg.fit(X, y), exact_fit(X, y)
        for table in (jaxreg.summary(post), jaxreg.anova(post).table()):
            assert pd.Series(str(table).splitlines()).str.contains(f"^x1 .*{shown}$").any()
        assert "p_value=0)" not in repr(jaxreg.f_test(post))
        if noise > 0.01:
            want = np.log(2) + stats.t.logsf(exact.coef[1] / exact.se[1], exact.df)
            assert_allclose(post.log_p_values[1], want, rtol=1e-3)


@pytest.mark.parametrize("n", [300, slow(20_000), slow(2_000_000)])
def test_a_bayes_factor_is_right_or_refused(defaults, n):
    def evidence(Z, y):
        left = np.linalg.lstsq(design(Z), y)[1][0] / (n * y.var())
        return (n - 1 - Z.shape[1]) / 2 * np.log1p(n) - (n - 1) / 2 * np.log1p(n * left)

    rng, answered = np.random.default_rng(n), 0
    cases = [(1, 1, 0), (30, 1, 0), (1, 1e4, 0), (10, 1e-3, 1), (300, 1, 0), (3, 1, 1)]
    for slope, unit, digits in cases[: 1 if n > 1e5 else None]:
        X = rng.normal(size=(n, 2)).round(digits or 20)
        y = unit * (slope * X[:, 0] + 3 * X[:, 1] / n**0.5 + rng.normal(size=n))
        try:
            got = jaxreg.log_bayes_factor(
                *(jaxreg.fit(Z, y, prior=jaxreg.GPrior(n)) for Z in (X, X[:, :1]))
            )
        except jaxreg.FitError as error:
            assert "jax_enable_x64" in str(error)  # noqa: PT017
        else:
            answered += 1
            assert abs(got - (evidence(X, y) - evidence(X[:, :1], y))) < 0.05
    assert answered >= {300: 6, 20_000: 2}.get(n, 0)


def test_rows_may_be_sharded_over_one_device(defaults):
    sharding = jax.NamedSharding(
        jax.make_mesh((1,), ("rows",), devices=jax.devices()[:1]), jax.P("rows")
    )
    data = jax.device_put((np.float32(X), np.float32(y)), sharding)
    post = jaxreg.fit(*data)
    assert_allclose(jaxreg.predict(post, data[0]).loc, AT_TIMES, atol=1e-4)
    assert_allclose(jaxreg.influence(post, *data).fitted, AT_TIMES, atol=1e-4)
