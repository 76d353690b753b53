import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import dataset, exact_fit, regression, relative_error

import jaxreg

X, y = regression(n=40, p=6)


def test_ragged_blocks_give_the_fit_of_all_their_rows():
    X, y = dataset("longley")
    w = np.r_[np.ones(7), np.linspace(0, 2, 9)]
    blocks = [(X[:7], y[:7]), (X[:0], y[:0]), (X[7:], y[7:], w[7:])]
    assert relative_error(jaxreg.fit_blocks(iter(blocks)), exact_fit(X, y, w)) < 1e-14


@pytest.mark.slow
def test_a_long_stream_may_reuse_its_arrays():
    def blocks():
        block = np.tile(X, (999, 1)), np.empty(40 * 999)
        for shift in (-1, 1) * 8:
            block[1][:] = np.tile(y + shift, 999)
            yield block

    post, exact = jaxreg.fit_blocks(blocks()), exact_fit(np.r_[X, X], np.r_[y - 1, y + 1])
    assert post.df == 16 * 40 * 999 - 7
    assert_allclose(post.coef, exact.coef, rtol=1e-12)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ((X[:, :2], y), "Block 1: It has 2 predictors"),
        ((X, y[:3]), "Block 1: X and y"),
        ((X, np.where(np.arange(40) == 7, np.nan, y)), r"Block 1: .*y \(row 7\)"),
        ((pd.DataFrame(X, columns=list("bzcdef")), y), "Block 1: X lacks column 'a'"),
        (X, "Block 1: Expected"),
    ],
)
def test_a_bad_block_is_named_by_its_position(second, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxreg.fit_blocks([(pd.DataFrame(X, columns=list("abcdef")), y), second])


def test_no_blocks_is_an_error():
    with pytest.raises(ValueError, match="no data"):
        jaxreg.fit_blocks(iter([]))


def test_data_sets_of_different_lengths_keep_their_order():
    posts = jaxreg.fit_each((X[:n], y[:n]) for n in (20, 3, 40, 11))
    assert posts.ok.tolist() == [True, False, True, True]
    assert_allclose(posts.coef[3], exact_fit(X[:11], y[:11]).coef)
    assert_allclose(posts.se[0], exact_fit(X[:20], y[:20]).se)


def test_each_data_set_is_trusted_to_the_digits_of_its_own_type():
    far = X[:37] + 1e9
    narrow = np.float32(X[:20])
    posts = jaxreg.fit_each([(narrow, y[:20]), (far, y[:37]), (np.float32(far[:17]), y[:17])])
    assert posts.ok.tolist() == [True, True, False]
    assert_allclose(posts.coef[0], exact_fit(np.float64(narrow), y[:20]).coef)
    assert_allclose(posts.coef[1], exact_fit(far, y[:37]).coef)
