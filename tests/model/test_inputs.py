import decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from oracle import exact_fit

import jaxreg

COLUMNS = {"dose": [1, 2, 3, 5, 8, 9], "treated": [True, False, True, True, False, False]}
FRAME = pd.DataFrame(COLUMNS)
X, y = FRAME.to_numpy(float), np.array([2.1, 2.9, 4.2, 4.8, 6.3, 6.9])
HELD_AS = {
    "lists": X.tolist(),
    "integers": X.astype(np.uint8),
    "Fortran order": np.asfortranarray(X),
    "big-endian": X.astype(">f8"),
    "decimals": [[decimal.Decimal(v) for v in row] for row in X],
    "pandas": FRAME,
    "nullable": FRAME.convert_dtypes(),
    "Arrow": FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.DataFrame(COLUMNS),
}


@pytest.mark.parametrize("held", HELD_AS.values(), ids=HELD_AS)
def test_data_as_users_hold_them(held):
    assert_allclose(jaxreg.fit(held, pl.Series(y)).coef, exact_fit(X, y).coef)


def test_large_integers_do_not_wrap_without_x64(float32):
    x = np.array(COLUMNS["dose"]) * 10**10
    assert_allclose(jaxreg.fit(x, y).coef, exact_fit(x, y).coef, rtol=1e-5)


@pytest.mark.parametrize(("given", "used"), [("float16", "float32"), ("float32", "float32")])
def test_the_result_has_the_inputs_floating_type(given, used):
    assert jaxreg.fit(X.astype(int), y.astype(given)).coef.dtype == used


@pytest.mark.parametrize(
    "missing",
    [
        pd.array([*y[:5], None], dtype="Float64"),
        pl.Series([*y[:5], None]),
        np.ma.array(y, mask=[0, 0, 0, 0, 0, 1]),
        [*y[:5], None],
    ],
)
def test_every_mark_of_a_missing_value_is_found(missing):
    with pytest.raises(jaxreg.FitError, match="row 5"):
        jaxreg.fit(X, missing)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"X": X.T}, r"X\.T"),
        ({"X": X[None]}, "vmap"),
        ({"X": [[1, 2], [3]]}, "same length"),
        ({"X": np.zeros((6, 5001))}, "limit is 5,000"),
        ({"X": X[:, :0], "intercept": False}, "no coefficients"),
        ({"X": FRAME.astype(str)}, "'dose' of X holds text"),
        ({"X": FRAME.astype("category")}, "categories"),
        ({"X": pl.Series(range(6)).cast(pl.Date)}, "dates"),
        ({"X": X * 1j}, "complex"),
        ({"X": scipy.sparse.csr_array(X)}, "toarray"),
        ({"X": FRAME, "y": pd.Series(y)[::-1]}, "different orders"),
        ({"weights": np.ones((6, 1))}, r"shape \(6,\)"),
        ({"mask": np.arange(6)}, "not row numbers"),
        ({"intercept": "no"}, "True or False"),
        ({"prior": jaxreg.Reference}, r"Reference\(\)"),
    ],
)
def test_a_mistake_is_named(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxreg.fit(**{"X": X, "y": y} | arguments)


def test_rows_dropped_from_x_and_y_separately_are_not_paired_by_position():
    frame = pd.DataFrame({"x": [1.0, np.nan, 3, 4, 6], "y": [1.0, 2, 4, np.nan, 5]})
    x, y = frame.x.dropna(), frame.y.dropna()
    with pytest.raises(ValueError, match="different row labels"):
        jaxreg.fit(x, y)
    assert jaxreg.fit(*x.align(y, join="inner", axis=0)).moments.count == 3
