"""The precision contract, on both sides of every switch between kernels."""

import collections
import contextlib

import jax
import numpy as np
import pytest
from oracle import (
    awkward_regression,
    dataset,
    design,
    exact_fit,
    further,
    regression,
    relative_error,
    slow,
)

import jaxreg
from jaxreg import Status

pytestmark = pytest.mark.optimised
# Rows (one block up to 256), predictors (fused up to 10), batch (large from 64), and options. The
# last four are large enough for the second method.
CASES = [
    (9, 1, 70, None, True),
    (40, 4, 70, "weights", False),
    (256, 2, 20, "mask", True),
    (257, 3, 20, "weights", True),
    (50, 10, 8, None, True),
    (50, 11, 8, "weights", True),
    (300, 16, 6, "mask", False),
    (301, 4, 70, "weights", True),
    (48, 12, 64, "mask", True),
    (300, 13, 10, None, True),
]
EACH_CASE = pytest.mark.parametrize(
    ("n", "p", "batch", "rows", "intercept"),
    [case if i == 0 else (further if i % 4 else slow)(*case) for i, case in enumerate(CASES)],
)
NARROWER = {"most_condition": 4, "most_offset": 4, "least_noise": -4}


Answers = collections.namedtuple("Answers", "coef se s log_marginal status ok")


def draw(n, p, batch, rows, **ranges):
    rng = np.random.default_rng(n * p)
    pairs = [awkward_regression(rng, n, p, **ranges) for _ in range(batch)]
    keep = rng.random((batch, n)) < 0.9
    weights = keep * 10 ** (rng.uniform(-6, 6, (batch, n)) * rng.random((batch, 1)))
    return *map(np.stack, zip(*pairs, strict=True)), {None: None, "mask": keep, "weights": weights}[
        rows
    ]


def fit_each(X, y, w, rows, intercept):
    options = {} if rows is None else {rows: w}

    def answers(X, y, options):
        post = jaxreg.fit(X, y, intercept=intercept, **options)
        return Answers(post.coef, post.se, post.s, post.log_marginal, post.status, post.ok)

    posts = jax.device_get(jax.jit(jax.vmap(answers))(X, y, options))
    for i in range(len(X)):
        weights = None if w is None else w[i]
        yield jax.tree.map(lambda a, i=i: a[i], posts), exact_fit(X[i], y[i], weights, intercept)


@EACH_CASE
def test_float64_has_twelve_digits_at_any_scale(n, p, batch, rows, intercept):
    ranges = (
        {"most_scale": 150}
        if intercept
        else {"most_scale": 150, "most_condition": 4, "most_offset": 2}
    )
    for post, exact in fit_each(*draw(n, p, batch, rows, **ranges), rows, intercept):
        assert post.status == Status.OK
        assert relative_error(post, exact) < 1e-12
        assert abs(post.log_marginal - exact.log_marginal) < 1e-11 * n + 1e-14 * abs(
            exact.log_marginal
        )


@EACH_CASE
def test_float32_is_right_for_the_unrounded_data_or_fails(float32, n, p, batch, rows, intercept):
    results = fit_each(*draw(n, p, batch, rows, **NARROWER), rows, intercept)
    passed = [(post, exact) for post, exact in results if post.ok]
    assert len(passed) >= batch / 4
    for post, exact in passed:
        allowed = np.maximum(0.05 * exact.se, 2e-7 * np.abs(exact.coef))
        assert (np.abs(post.coef - exact.coef) < allowed).all()
        np.testing.assert_allclose(post.se, exact.se, rtol=0.02)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("n", "p"), [(8, 3), further(250, 2), further(700, 6)])
def test_dependence_is_always_found(n, p, dtype):
    rng = np.random.default_rng(n)
    X = rng.standard_t(3, size=(300, n, p)) + rng.choice([0, 0, 30], size=(300, 1, p))
    X[::3, :, 0] = rng.random((100, n)) < 0.5
    X[::3, :2, 0] = 0, 1
    X = X.astype(dtype)
    derived = np.einsum("bnp,bp->bn", X[..., 1:], rng.normal(size=(300, p - 1))).astype(dtype)
    fit = jax.jit(jax.vmap(lambda X, y: jaxreg.fit(X, y).status))
    exact = np.asarray(fit(X.copy(), derived))
    X[..., 0] = derived
    singular = fit(X, rng.normal(size=(300, n)).astype(dtype))
    assert set(singular.tolist()) == {Status.RANK_DEFICIENT}
    assert np.mean(np.asarray(exact) == Status.EXACT_FIT) > 0.99
    assert Status.OK not in exact.tolist()


def test_longley_is_exact_in_float64_and_works_in_float32():
    X, y = dataset("longley")
    exact = exact_fit(X, y)
    assert relative_error(jaxreg.fit(X, y), exact) < 1e-15
    with jax.enable_x64(False):
        assert np.abs((jaxreg.fit(X, y).coef - exact.coef) / exact.se).max() < 0.01


@pytest.mark.slow
def test_a_million_calendar_years_work_in_float32(float32):
    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2021, 10**6)
    y = 0.3 * (year - 2000) + rng.normal(size=10**6)
    post = jaxreg.fit(year, y)
    assert abs(post.coef[1] - np.polyfit(year - 2000, y, 1)[0]) < 0.05 * post.se[1]


@pytest.mark.parametrize(("first", "count"), [(202301, 12), (2460000, 90)])
def test_months_and_julian_days_work_in_float32(float32, first, count):
    rng = np.random.default_rng(0)
    steps = rng.integers(count, size=2000)
    y = 10 + 5 * steps / count + rng.normal(size=2000)
    post = jaxreg.fit(first + steps, y)
    assert abs(post.coef[1] - np.polyfit(steps, y, 1)[0]) < 0.05 * post.se[1]


def test_float32_that_has_lost_the_data_says_how_to_get_float64(float32):
    X, y = regression()
    with pytest.raises(jaxreg.FitError, match="jax_enable_x64") as caught:
        jaxreg.fit(X, np.float32(y + 1e7))
    assert caught.value.status == Status.IMPRECISE


@pytest.mark.slow
def test_many_rows_lose_no_digits():
    """Whole numbers, so that the exact fit of a few distinct rows is that of all their copies."""
    X, y = (np.round(100 * a) for a in regression(n=50, p=13))
    y = y + X @ np.full(13, 1000.0)
    post = jaxreg.fit(np.tile(X, (3001, 1)), np.tile(y, 3001))
    exact = exact_fit(X, y, np.full(50, 3001))
    np.testing.assert_allclose(post.coef, exact.coef, rtol=1e-12)
    np.testing.assert_allclose(post.s**2 * post.df, exact.s**2 * exact.df, rtol=1e-12)


@pytest.mark.slow
def test_many_responses_are_each_as_accurate_as_one():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 3))
    Y = X @ rng.normal(size=(3, 30_000)) + rng.normal(size=(20, 30_000))
    Y[:, 300], Y[:, -1] = X[:, 0] + 1e-3 * Y[:, 0], X[:, 1] + 1e-11 * Y[:, 0]
    posts = jaxreg.fit(X, Y)
    for i in (0, 299, 300, 15_000, -2, -1):
        assert relative_error(posts[i], exact_fit(X, Y[:, i])) < 1e-12


def test_beyond_a_condition_of_1e8_it_has_at_least_the_digits_of_qr():
    rng = np.random.default_rng(0)
    for condition in (1e9, 1e11, 1e13):
        turn = np.linalg.qr(rng.normal(size=(3, 3)))[0]
        X, y = rng.normal(size=(30, 3)) * [1, 1e-3, 1 / condition] @ turn, rng.normal(size=30)
        exact, (Q, R) = exact_fit(X, y), np.linalg.qr(design(X))
        own, theirs = (
            np.abs((coef - exact.coef) / exact.se).max()
            for coef in (jaxreg.fit(X, y).coef, np.linalg.solve(R, Q.T @ y))
        )
        assert own < theirs


@pytest.mark.parametrize("case", ["a few heavy rows", "values that round to whole numbers"])
@pytest.mark.slow
def test_float32_does_not_count_on_rounding_errors_that_cannot_average_out(float32, case):
    rng = np.random.default_rng(0)
    z, weights = rng.normal(size=(300, 400)), np.ones(400)
    if case == "a few heavy rows":
        x, weights[:4] = 1000 + z, 1e4
    else:
        x = 9e6 + rng.random((300, 1)) + (z > 0) * rng.uniform(2000, 4000, (300, 1))
    signal = (x - x.mean()) / x.std() * np.geomspace(0.01, 3000, 300)[:, None]
    y = signal + rng.normal(size=x.shape) / np.sqrt(weights)
    posts = jax.device_get(jax.vmap(lambda x, y: jaxreg.fit(x, y, weights=weights))(x, y))
    passed = np.flatnonzero(posts.ok)
    for i in passed:
        slope = np.polyfit(x[i] - x.mean(), y[i], 1, w=np.sqrt(weights))[0]
        assert abs(posts.coef[i, 1] - slope) < 0.05 * posts.se[i, 1]
    assert 0 < len(passed) < 300


@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 1e3), slow(np.float64, 1e7)])
def test_a_column_of_ones_beside_offset_ones_is_right_in_every_member(dtype, offset):
    """Their means often lie half way between two floats, and both words must round alike."""
    rng = np.random.default_rng(0)
    X = np.dstack([np.ones((400, 12)), rng.normal(offset, 1, (400, 12, 2))]).astype(dtype)
    y = rng.normal(size=(400, 12)).astype(dtype)
    posts = jax.vmap(lambda X, y: jaxreg.fit(X, y, intercept=False))(X, y)
    centred = X[..., 1:].astype(float) - offset
    centred -= centred.mean(1, keepdims=True)
    wanted = np.diagonal(np.linalg.inv(centred.mT @ centred), axis1=1, axis2=2) ** 0.5
    assert posts.ok.all()
    tolerance = 1e-3 if dtype == np.float32 else 1e-12
    np.testing.assert_allclose(posts.se[:, 1:] / posts.s[:, None], wanted, tolerance)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize(("n", "noise"), [(100, 1e-4), further(5000, 1e-4), further(100, 1e-2)])
def test_a_small_intercept_far_from_the_rows_is_not_lost_in_the_slopes_rounding(n, noise):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = rng.normal(5000, 10, n)
        y = 1.1 * x + rng.normal(0, noise, n)
        slope, level = np.polyfit(x - 5000, y, 1)
        post, near_zero = jaxreg.fit(x, y), level - 4999 * slope
        limit = 0.05 * post.se[0]
        assert abs(post.coef[0] - (level - 5000 * slope)) < limit
        assert abs(jaxreg.contrast(post, [1, 1]).loc[0] - near_zero) < limit
        with contextlib.suppress(ValueError):  # it may refuse, but not be wrong
            assert abs(jaxreg.predict_mean(post, [1]).loc[0] - near_zero) < limit
