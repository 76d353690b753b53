"""Column names travel with a result, under JAX's default settings."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from oracle import design, exact_fit, regression

import jaxreg

pytestmark = pytest.mark.usefixtures("defaults")
X, y = regression()
FRAME = pd.DataFrame(X, columns=list("abc")).assign(y=y, z=y**2, note="text")
ABC, CAB = FRAME[list("abc")], FRAME[list("cab")]
EXACT = exact_fit(X, y)


def close(got, want):
    assert_allclose(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("held", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_a_later_frame_is_matched_by_name(held):
    post, fitted = jaxreg.fit(held(ABC), y), design(X) @ EXACT.coef
    assert post.names == ("Intercept", "a", "b", "c")
    for frame in (held(CAB), held(FRAME.iloc[:, ::-1])):
        close(jaxreg.predict(post, frame).loc, fitted)
        close(jaxreg.predict_joint(post, frame).loc, fitted)
        close(jaxreg.influence(post, frame, y).fitted, fitted)
    with pytest.raises(ValueError, match="lacks column 'b'"):
        jaxreg.predict(post, held(FRAME[["a", "y", "c"]]))


def test_positions_are_no_names_but_may_be_shuffled():
    post = jaxreg.fit(pd.DataFrame(X), y)
    assert post.names is None
    close(jaxreg.predict(post, pd.DataFrame(X)[[2, 0, 1]]).loc, design(X) @ EXACT.coef)


def test_shuffled_positions_are_matched_to_plain_ones():
    plain = pd.DataFrame(X)
    close(jaxreg.predict(jaxreg.fit(plain[[2, 0, 1]], y), plain).loc, design(X) @ EXACT.coef)
    merged = jaxreg.merge(jaxreg.moments(plain, y), jaxreg.moments(plain[[2, 0, 1]], y))
    close(jaxreg.posterior(merged).coef, EXACT.coef[[0, 3, 1, 2]])


def test_a_labelled_contrast_or_prior_is_matched_by_name():
    values = pd.Series({"c": 3.0, "Intercept": 0, "a": 1, "b": 2})
    close(jaxreg.contrast(jaxreg.fit(ABC, y), values).loc, EXACT.coef @ np.arange(4))
    prior = jaxreg.Conjugate(mean=values, precision=values + 1, df=2, s=1)
    A, weights = design(X), np.arange(1, 5)
    want = np.linalg.solve(A.T @ A + np.diag(weights), A.T @ y + weights * np.arange(4))
    close(jaxreg.fit(ABC, y, prior=prior).coef, want)


def test_separate_fits_may_be_on_different_series():
    posts = jaxreg.fit_each((FRAME[name], y) for name in "ab")
    close(posts.coef[1], exact_fit(X[:, 1], y).coef)


def test_a_repeated_name_cannot_be_matched():
    post = jaxreg.fit(ABC.set_axis(list("aab"), axis=1), y)
    with pytest.raises(ValueError, match="More than one column is called 'a'"):
        jaxreg.predict(post, ABC.set_axis(list("aba"), axis=1))


def test_pieces_are_matched_by_name():
    pieces = [
        (X[:8], np.c_[y, y**2][:8]),
        (ABC[8:20], FRAME[["y", "z"]][8:20]),
        (CAB[20:], FRAME[["z", "y"]][20:]),
    ]
    merged = jaxreg.discount(jaxreg.merge(*(jaxreg.moments(*piece) for piece in pieces)), 1.0)
    for posts in (jaxreg.posterior(merged), jaxreg.fit_blocks(pieces)):
        close(posts[["z", "y"]]["y"].coef, EXACT.coef)
        assert jaxreg.summary(posts)["response"].tolist() == ["y"] * 4 + ["z"] * 4
    each = jaxreg.fit_each([(ABC, y), (CAB, y)])
    close(each.coef[1], EXACT.coef)
    assert each[1].names == posts.names == ("Intercept", "a", "b", "c")
    with pytest.raises(ValueError, match="Piece 1 lacks column 'c'"):
        jaxreg.merge(jaxreg.moments(ABC, y), jaxreg.moments(FRAME[list("abz")], y))


def test_tables_show_the_names():
    post, average = jaxreg.fit(CAB, y), jaxreg.all_subsets(CAB, y)
    assert (
        jaxreg.summary(post)["term"].tolist()
        == average.table()["term"].tolist()
        == ["Intercept", *"cab"]
    )
    assert jaxreg.anova(post).table()["term"].tolist()[:3] == list("cab")
    close(average.predict_mean(ABC), average.predict_mean(CAB.to_numpy()))


@pytest.mark.parametrize("names", [list("abcy"), list("yabc")])
def test_the_responses_name_cannot_shift_the_labels(names):
    with pytest.raises(ValueError, match="none for the response"):
        jaxreg.summary(jaxreg.fit(X, y), names)
    assert jaxreg.summary(jaxreg.fit(X, y), ["const", *"abc"])["term"][0] == "const"
