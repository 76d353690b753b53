"""Groups and windows, against the exact fit to each member's own rows."""

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from oracle import awkward_regression, exact_fit, further, regression, relative_error, slow

import jaxreg
import jaxreg._model.windows
from jaxreg._inputs.data import as_given
from jaxreg._model.groups import _as_groups, in_groups
from jaxreg._model.table import as_table

SIZES = [40, 2, 0, 9, 700, 12]
GROUPS = np.random.default_rng(0).permutation(np.repeat(np.arange(6), SIZES))
WEIGHTS = np.random.default_rng(1).uniform(0.1, 3, len(GROUPS)) * (np.arange(len(GROUPS)) % 11 > 0)


def error_of(post, exact, x64):
    """In float32, in standard errors or in the answer's own rounding."""
    post = jax.tree.map(lambda leaf: np.asarray(leaf, float), post)
    if x64:
        return relative_error(post, exact) / 1e-12
    gaps = abs(post.coef - exact.coef) / (0.05 * exact.se + 2e-7 * abs(exact.coef))
    return max(*gaps, *abs(post.se / exact.se - 1) / 0.05)


@pytest.mark.optimised
@pytest.mark.parametrize(("p", "x64"), [(2, True), further(2, False), slow(11, True)])
def test_awkward_groups_each_get_their_own_fit(p, x64):
    rng, checked = np.random.default_rng(p), 0
    for _ in range(6 if p < 10 else 2):
        X, y = np.empty((len(GROUPS), p)), np.empty(len(GROUPS))
        for g, size in enumerate(SIZES):
            ranges = (7, 6, 8, -5) if x64 else (2, 9, 8, -2)
            X[g == GROUPS], y[g == GROUPS] = awkward_regression(rng, size, p, *ranges)
        X[WEIGHTS == 0] = np.nan
        with jax.enable_x64(x64):
            posts = jax.device_get(jaxreg.fit_groups(X, y, GROUPS, weights=WEIGHTS))
        assert posts.status[1] == posts.status[2] == jaxreg.Status.TOO_FEW_ROWS
        for g in np.flatnonzero(posts.status == 0):
            exact = exact_fit(X[g == GROUPS], y[g == GROUPS], WEIGHTS[g == GROUPS])
            post = jax.tree.map(lambda a, g=g: a[g], posts)
            assert error_of(post, exact, x64) < 1
            assert_allclose(post.log_marginal, exact.log_marginal, atol=1e-8 if x64 else 0.05)
            checked += 1
    assert checked >= (20 if p < 10 else 4)


def test_a_bad_row_fails_its_own_group_and_a_bad_label_is_never_dropped():
    X, y = regression(n=len(GROUPS), p=2)
    weights = WEIGHTS.copy()
    y[np.flatnonzero((GROUPS == 0) & (weights > 0))[0]] = np.nan
    weights[np.flatnonzero(GROUPS == 3)[0]] = -1
    status = jaxreg.fit_groups(X, y, GROUPS, weights=weights).status
    names = " ".join(jaxreg.Status(code).name for code in status.tolist())
    assert names == "NON_FINITE TOO_FEW_ROWS TOO_FEW_ROWS NEGATIVE_WEIGHT OK OK"
    for bad in (-1, 6, 0.5, np.nan, 2**32):
        labels = np.where(np.arange(len(y)) == 1, bad, GROUPS)
        with pytest.raises(ValueError, match="row 1"):
            jaxreg.fit_groups(X, y, labels, size=6, weights=WEIGHTS)
        traced = jax.vmap(lambda labels: _as_groups(labels, 6, as_given(X, y))[0])
        assert traced(labels[None])[0, 1] == -1
    labels = np.int32(np.where(np.arange(len(y)) == 1, -1, GROUPS))
    lost = in_groups(as_given(X, X[:, 0] ** 2, WEIGHTS), labels, 6, jaxreg.Reference(), True, None)
    assert not lost.ok.any()


@pytest.mark.slow
@pytest.mark.optimised
def test_one_huge_collinear_group_in_float32(float32):
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, 400_000))
    X, groups = np.c_[x + 1e6, x + 0.01 * z], (np.arange(400_000) % 1000 == 0).astype(int)
    posts, y = jaxreg.fit_groups(X, x + noise, groups), (x + noise)[groups == 0]
    A = X[groups == 0] - X[groups == 0].mean(0)
    want = np.linalg.lstsq(A, y)[0]
    assert (abs(posts.coef[0, 1:] - want) < 0.05 * posts.se[0, 1:]).all()
    assert_allclose(
        posts.se[0, 1:], np.diag(np.linalg.inv(A.T @ A)) ** 0.5 * (y - A @ want).std(), rtol=1e-3
    )


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("window", "x64", "weighted"),
    [(30, True, True), further(300, False, False), slow(None, True, False)],
)
def test_each_window_is_the_fit_to_its_own_rows(window, x64, weighted, monkeypatch):
    monkeypatch.setattr(jaxreg._model.windows, "TABLE_CHUNK", 2000)
    rng, n = np.random.default_rng(0), 1300
    X, y = rng.normal(size=(n, 2)), rng.normal(size=n)
    X[:, 0] += 1.7e9
    X[900:, 1] = X[900:, 0] - 1.7e9 + (1e-4 if x64 else 1e-2) * X[900:, 1]
    weights = np.resize(WEIGHTS, n) * (abs(np.arange(n) - 725) > 8) if weighted else None
    if window:
        X[100], y[200] = 1e12, np.nan
    with jax.enable_x64(x64):
        posts = jax.device_get(jaxreg.fit_rolling(X, y, window, weights=weights))
    assert (posts.status[:3] == jaxreg.Status.TOO_FEW_ROWS).all()
    assert not window or (posts.status[200 : 200 + window] == jaxreg.Status.NON_FINITE).all()
    for i in (10, 99, 500, 599, 600, 725, 736, 899, 1210, n - 1):
        rows = slice(max(0, i + 1 - (window or n)), i + 1)
        exact = exact_fit(X[rows], y[rows], weights[rows] if weighted else None)
        assert error_of(jax.tree.map(lambda a, i=i: a[i], posts), exact, x64) < 1, i
        assert_allclose(posts.log_marginal[i], exact.log_marginal, atol=1e-8 if x64 else 0.05)


@pytest.mark.slow
def test_windows_find_their_units_where_no_two_neighbours_count(float32):
    X, y = regression(n=20, p=1)
    table, _ = as_table(as_given(1e-14 * X, y, mask=np.arange(20) % 2 == 0))
    assert 1e-15 < jax.jit(jaxreg._model.windows._units)(table, None)[1] < 1e-13


@pytest.mark.slow
@pytest.mark.parametrize("way", ["groups", "windows"])
def test_gradients_pass_failed_members_by_for_each_response(way, monkeypatch):
    monkeypatch.setattr(jaxreg._model.windows, "TABLE_CHUNK", 50)
    X, y = regression(n=21, p=1)
    is_hole, groups = np.arange(21) == 0, np.arange(21) // 7

    def answer(X, y, weights):
        X, Y = jax.numpy.where(is_hole[:, None], np.nan, X), jax.numpy.stack([y, y**2], 1)
        if way == "groups":
            posts = jaxreg.fit_groups(X, Y, groups, weights=weights)
        else:
            posts = jaxreg.fit_rolling(X, Y, 7, weights=weights)
        return jax.numpy.where(posts.ok, posts.log_marginal + posts.t[..., 1], 0).sum()

    check_grads(jax.jit(answer), (X, y, np.linspace(1, 2, 21)), order=1, modes=["rev"], eps=1e-6)
