import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import exact_fit, regression

import jaxreg
from jaxreg import Status

X, y = regression(n=8, p=3)
ONES = np.ones(8)
GROUP = np.arange(8.0) % 2


def with_column(values):
    return np.c_[X[:, :2], values]


def with_entry(array, index, value):
    changed = array.copy()
    changed[index] = value
    return changed


FAULTS = [
    (with_entry(X, (2, 1), np.nan), y, ONES, Status.NON_FINITE, r"X \(row 2; column 1\)"),
    (X, with_entry(y, [1, 5], np.inf), ONES, Status.NON_FINITE, r"y \(rows 1 and 5\)"),
    (X, y, with_entry(-ONES, 3, np.nan), Status.NON_FINITE, r"weights \(row 3\)"),
    (X, y, with_entry(ONES, 4, -1), Status.NEGATIVE_WEIGHT, "row 4"),
    (X, y, GROUP, Status.TOO_FEW_ROWS, "4 count, for 4"),
    (X, y, 0 * ONES, Status.TOO_FEW_ROWS, "0 count"),
    (with_column(0.1 * ONES), y, ONES, Status.RANK_DEFICIENT, "intercept=False"),
    (with_column(0 * ONES), y, ONES, Status.RANK_DEFICIENT, "Column 2 of X is zero"),
    (with_column(0.3 * X[:, 0] + 0.7), y, ONES, Status.RANK_DEFICIENT, "Column 2 .* of column 0 "),
    (
        np.c_[GROUP, X[:, 0], 1 - GROUP],
        y,
        ONES,
        Status.RANK_DEFICIENT,
        "column 0 and the intercept",
    ),
    (X * 1e-200, y * 1e200, ONES, Status.IMPRECISE, "Rescale"),
]


@pytest.mark.parametrize(("X", "y", "weights", "status", "words"), FAULTS)
def test_one_concrete_fit_raises_and_says_where(X, y, weights, status, words):
    with pytest.raises(jaxreg.FitError, match=words) as caught:
        jaxreg.fit(X, y, weights=weights)
    assert pickle.loads(pickle.dumps(caught.value)).status == status


def test_in_a_batch_each_member_fails_alone():
    Xs, ys, ws, statuses, _ = zip(*FAULTS, (X, y, ONES, Status.OK, ""), strict=True)
    posts = jax.vmap(jaxreg.fit)(np.stack(Xs), np.stack(ys), weights=np.stack(ws))
    assert posts.status.tolist() == list(statuses)
    for result in (
        posts.coef,
        posts.se,
        posts.s,
        posts.p_values,
        *posts.interval(),
        posts.phi.mean,
    ):
        assert np.isnan(result[:-1]).all()
    assert (posts.log_marginal[:-1] == -np.inf).all()
    assert_allclose(posts.coef[-1], exact_fit(X, y).coef)


@pytest.mark.parametrize("coef", [[0.7, 0, 0, 0], [0, 0, 0, 0], [1, 0.1, -3, 1e3]])
def test_an_exact_fit_keeps_its_coefficients_and_claims_nothing(coef):
    post = jaxreg.fit(X, coef[0] + X @ coef[1:])
    assert post.status == Status.EXACT_FIT
    assert_allclose(post.coef, coef, atol=1e-12)
    assert (post.s, post.se.max(), post.log_marginal, post.ok) == (0, 0, -np.inf, False)
    assert np.isnan(post.p_values).all()


@pytest.mark.slow
def test_float32_cannot_vouch_for_an_exact_fit_of_a_flat_response(float32):
    assert jaxreg.fit(X, X[:, 0]).status == Status.EXACT_FIT
    assert jax.jit(jaxreg.fit)(X, 1e5 + X[:, 0]).status == Status.IMPRECISE


def test_many_responses_raise_for_the_design_but_not_for_a_response():
    Y = np.c_[y, y * np.nan]
    assert jaxreg.fit(X, Y).status.tolist() == [Status.OK, Status.NON_FINITE]
    with pytest.raises(jaxreg.FitError, match="constant"):
        jaxreg.fit(with_column(ONES), Y)


def test_a_frames_columns_are_named():
    frame = pd.DataFrame(with_column(2 * X[:, 1]), columns=["age", "metres", "twice"])
    with pytest.raises(jaxreg.FitError, match=r"'twice'.*'metres'"):
        jaxreg.fit(frame, y)


@pytest.mark.parametrize(("unit", "offset"), [(1e-15, 0), (1e15, 0), (1, 1e11)])
def test_units_and_offsets_do_not_change_the_rank(unit, offset):
    moved = with_column(unit * X[:, 2] + offset)
    assert_allclose(jaxreg.fit(moved, y).coef, exact_fit(moved, y).coef, rtol=1e-12)
