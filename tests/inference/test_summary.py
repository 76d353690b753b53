import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import exact_fit, regression

import jaxreg

X, y = regression(p=2)


def test_the_frame_holds_the_numbers_in_full():
    frame = jaxreg.summary(jaxreg.fit(X, y), ["a", "b"], level=0.9).to_frame()
    assert list(frame) == ["term", "coef", "se", "5%", "95%", "t", "p"]
    assert frame.term.tolist() == ["Intercept", "a", "b"]
    assert_allclose(frame.se, exact_fit(X, y).se)


def test_names_stay_text():
    table = jaxreg.summary(jaxreg.fit(X, y), ["<script>", "a\x1b[2J\nb"])
    assert "&lt;script&gt;" in table._repr_html_()
    assert "<script>" not in table._repr_html_()
    assert "\x1b" not in str(table)


def test_a_failed_fit_says_why():
    assert "RANK_DEFICIENT: Column 'b'" in str(
        jaxreg.summary(jax.jit(jaxreg.fit)(X[:, [0, 0]], y), ["a", "b"])
    )


def test_the_ends_of_a_tight_interval_print_differently():
    row = str(jaxreg.summary(jaxreg.fit(X, 1e-6 * y + X[:, 0]))).splitlines()[4].split()
    assert float(row[3]) < float(row[1]) < float(row[4])


def test_a_batch_has_rows_for_each_member():
    posts = jaxreg.fit(X, np.c_[y, -y, y * np.nan])
    assert_allclose(jaxreg.summary(posts)["coef"], np.ravel(posts.coef))
    assert "2 OK + 1 NON_FINITE" in str(jaxreg.summary(posts))
    assert jaxreg.anova(posts).to_frame().member.tolist() == [0] * 4 + [1] * 4 + [2] * 4


def test_the_wrong_number_of_names_is_refused():
    with pytest.raises(ValueError, match="2 entries"):
        jaxreg.summary(jaxreg.fit(X, y), ["a"])
