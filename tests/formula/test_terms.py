"""What a term means. These look at the design on the host, so they compile nothing."""

import datetime
import math
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline

from jaxreg.formula._design import build

RNG = np.random.default_rng(0)
ROW = np.arange(24)
X, Z = RNG.normal(size=24), RNG.uniform(1, 3, 24)
GAPPY, DAYS = np.where(ROW == 4, np.nan, X), 19_070.0 + ROW
FRAME = pd.DataFrame(
    {
        "y": np.where(ROW == 9, np.nan, RNG.normal(size=24)),
        "x": X,
        "z": Z,
        "gappy": GAPPY,
        "count": (10 * ROW).astype("uint8"),
        "flag": ROW % 5 == 0,
        "day": pd.date_range("2022-03-19", periods=24),
        "g": list("abc") * 8,
        "size": pd.Categorical.from_codes(ROW // 8, ["small", "medium", "large"], ordered=True),
        "yield": Z + 1,
        "dose (µg)": Z + 2,
        "C": Z + 3,
        "1": Z + 4,
    },
    index=100 + ROW // 2,
)
CONTEXT = {
    "litres": {"a": 0.25, "b": 1.5, "c": 9},
    "sizes": {"small": 1, "medium": 2, "large": 10},
    "start": datetime.date(2022, 4, 1),
    "both": lambda a, b: a & b,
    "ninth": lambda values: values**9,
    "weekend": lambda day: day.dt.day_of_week > 4,
    "floor": math.floor,
}


def design(text, frame=FRAME, weights=None):
    return build(text, frame, weights, CONTEXT)


def lagged(values, by=1):
    return np.r_[np.full(by, np.nan), values[:-by]]


def where_known(values, *inputs):
    return np.where(np.isnan(inputs).any(0), np.nan, values)


BY_ROW = {
    "size.cat.codes": ROW // 8,
    "I(size > 'small')": ROW >= 8,
    "size.map(sizes)": np.repeat([1, 2, 10], 8),
    "g.map(litres)": np.tile([0.25, 1.5, 9], 8),
    "I(flag & (x > 0))": (ROW % 5 == 0) & (X > 0),
    "both(flag, x > 0)": (ROW % 5 == 0) & (X > 0),
    "I(~flag)": ROW % 5 > 0,
    "I((x > 0) + (z > 2) + flag)": 1 * (X > 0) + (Z > 2) + (ROW % 5 == 0),
    "I(count - 300)": 10 * ROW - 300,
    "I(count**9)": (10.0 * ROW) ** 9,
    "count.pow(9)": (10.0 * ROW) ** 9,
    "ninth(count)": (10.0 * ROW) ** 9,
    "exp10(x)": 10**X,
    "I(day >= '2022-04-01')": ROW >= 13,
    "I(day == start)": ROW == 13,
    "I((day - start) // 7)": (ROW - 13) // 7,
    "np.mod(day - start, 7)": (ROW - 13) % 7,
    "I((day - start).floordiv(7))": (ROW - 13) // 7,
    "I(day - 19000)": DAYS - 19_000,
    "np.sin(day)": np.sin(DAYS),
    "day.astype(float)": DAYS,
    "weekend(day)": ROW % 7 < 2,
    "I(gappy > 0)": where_known(GAPPY > 0, GAPPY),
    "gappy.apply(floor)": np.floor(GAPPY),
    "gappy.fillna(z)": np.where(ROW == 4, Z, X),
    "gappy.isna()": ROW == 4,
    "np.where(gappy.isna(), 7, gappy)": np.where(ROW == 4, 7, X),
    "np.where(x > 0, np.log(x), 0)": np.log(np.where(X > 0, X, 1)),
    "center(gappy)": GAPPY - np.delete(X, [4, 9]).mean(),
    "center(x.values)": X - np.delete(X, 9).mean(),
    "I(np.log(z)[:, None] ** [2])": np.log(Z) ** 2,
    "I(x.apply(lambda z: max(z, 0)))": np.maximum(X, 0),
    "I([x * x for x in x])": X**2,
    "np.log(`yield` + `dose (µg)`)": np.log(2 * Z + 3),
    "I(C**2)": (Z + 3) ** 2,
    "`1`": Z + 4,
}
ACROSS_ROWS = {
    "lag(x)": lagged(X),
    "lag(y)": lagged(FRAME.y.to_numpy()),
    "I(lag(x) > 0)": where_known(lagged(X) > 0, lagged(X)),
    "lag(gappy > 0)": where_known(lagged(GAPPY) > 0, GAPPY, lagged(GAPPY)),
    "np.where(lag(x) > 0, 1, 2)": where_known(2 - (lagged(X) > 0), lagged(X)),
    "center(lag(x))": lagged(X) - np.nanmean(np.delete(lagged(X), 9)),
    "count.diff()": np.r_[np.nan, np.full(23, 10)],
    "I(x.rolling(2).mean())": (X + lagged(X)) / 2,
    "I(x.groupby(g).shift())": lagged(X, 3),
    "I(x.groupby(g).rolling(2).sum())": X + lagged(X, 3),
    "I(gappy > np.median(gappy))": where_known(np.nanmedian(GAPPY) < GAPPY, GAPPY),
    "gappy.ffill()": np.where(ROW == 4, X[3], X),
}


@pytest.mark.parametrize(
    ("term", "wanted"), (BY_ROW | ACROSS_ROWS).items(), ids=BY_ROW | ACROSS_ROWS
)
def test_a_term_sees_the_whole_of_the_frames_own_columns(term, wanted):
    found, wanted = design(f"y ~ {term}"), np.asarray(wanted, float)
    counts = ~np.isnan(wanted) & (ROW != 9)
    assert_array_equal(found.kept, counts)
    assert found.dropped == (~counts).sum()
    assert_allclose(found.X, wanted[counts, None], atol=1e-12)
    if term in BY_ROW:
        assert_allclose(found.encode(FRAME[18:2:-2]), wanted[18:2:-2, None], atol=1e-12)
    else:
        with pytest.raises(ValueError, match="depends on the other rows"):
            found.encode(FRAME)


def test_a_gap_in_new_rows_is_not_filled_from_the_other_new_rows():
    found = design("y ~ x.fillna(x.mean())")
    assert_allclose(found.encode({"x": [1, 2]}), [[1], [2]])
    with pytest.raises(ValueError, match="depends on the other rows"):
        found.encode({"x": [1, None, 2]})


def test_a_spline_learns_from_the_rows_that_count_with_its_knots_in_any_order():
    z, counts = np.where(ROW == 3, 50, Z), ~np.isin(ROW, [3, 9])
    found = design("y ~ bs(z, knots=[2.5, 1.5])", FRAME.assign(z=z), weights=1.0 * (ROW != 3))
    knots = np.r_[[z[counts].min()] * 4, 1.5, 2.5, [z[counts].max()] * 4]
    assert_allclose(
        found.X, BSpline.design_matrix(z[counts], knots, 3).toarray()[:, 1:], atol=1e-14
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("y ~ I(np.log(z - 2) > 0)", r"undefined in rows 1\d\d"),
        ("y ~ I(written >= '01/04/2022')", "'written' holds dates as text"),
        ("y ~ I(x * (digits == 1))", "'digits' holds numbers as text"),
        ("y ~ np.log(digits)", "'digits' holds numbers as text"),
        ("y ~ np.log(lag(x))", "undefined"),
        ("y ~ np.log(x - x.mean())", "undefined"),
        ("y ~ g.map({'a': 1, 'b': 2})", "undefined in rows 101, 102"),
        ("y ~ I(1 / count)", "infinite or undefined in row 100"),
        ("y ~ x + x**2", r"write I\(x\*\*2\)"),
        ("y ~ np.log(z)^3", r"write I\(np.log\(z\)\*\*3\)"),
        ("y ~ x:x", r"write I\(x\*x\)"),
        ("y ~ 1 / x", r"write I\(1/x\)"),
        ("y ~ x - z", "cannot be taken away"),
        ("y - z ~ x", r"write I\(y - z\)"),
        ("y ~ I(count ^ 2)", r"write x\*\*2"),
        ("y ~ I(0 < x < 1)", r"\(a < x\) & \(x < b\)"),
        ("y ~ I(x > 0 & z > 2)", "in brackets"),
        ("y ~ . - Day", "no column 'Day'. Did you mean 'day'"),
        ("y ~ unknowable", "The frame has 'y', 'x'"),
        ("y ~ np.log(yield)", "backticks"),
        ("y ~ sqrt(z)", "Write np.sqrt"),
        ("y ~ I(x.mean())", "a value for each of the 24 rows"),
        ("y ~ poly(g.map(litres), 3)", "Lower the degree"),
        ("y ~ bs(z, knots=[2, 9])", "knot 9 outside"),
        ("y ~ g + `g[T.b]`", r"Two coefficients would be called 'g\[T.b\]'"),
    ],
)
def test_a_formula_that_would_not_mean_what_it_says_is_refused(text, words):
    as_text = {"written": FRAME.day.dt.strftime("%d/%m/%Y"), "digits": ["1", "2"] * 12}
    with pytest.raises(ValueError, match=words):
        design(text, FRAME.assign(**as_text, **{"g[T.b]": X}))


@pytest.mark.parametrize("slip", ["north", " North", "North.", "Ｎorth", "North\u200b"])
def test_two_spellings_of_a_level_are_named(slip):
    frame = FRAME.assign(g=[slip, "South", *["North", "South"] * 11])
    with pytest.raises(ValueError, match="spelt in two ways") as caught:
        design("y ~ g", frame)
    assert f"{slip!r} and 'North'" in str(caught.value)
    assert design("y ~ C(g)", frame).X.shape[1] == 2
    assert design("y ~ g", frame.astype({"g": "category"})).X.shape[1] == 2


GAPS = FRAME[["y", "x", "count", "flag", "day", "g", "size"]].reset_index(drop=True)
GAPS = GAPS.astype({"count": "UInt8", "flag": "boolean"}).mask(np.eye(24, 7, dtype=bool))
ARROW = pa.Table.from_pandas(GAPS).replace_schema_metadata()
POLARS = pl.from_arrow(ARROW).with_columns(
    pl.col("size").cast(pl.String).cast(pl.Enum(list(CONTEXT["sizes"])))
)
HELD_AS = {
    "Arrow": pa.concat_tables([ARROW[:7], ARROW[7:]]),
    "pandas on Arrow": ARROW.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": POLARS,
    "polars categories": POLARS.cast({"g": pl.Categorical, "day": pl.Date}),
    "lists": ARROW.to_pydict() | {"size": GAPS["size"].array},
    "objects": GAPS.astype(dict.fromkeys(GAPS.columns[:-1], object)),
    "names of attributes": GAPS.assign(collect=1, num_rows=2, iloc=3),
}


@pytest.mark.parametrize("frame", HELD_AS.values(), ids=HELD_AS)
def test_columns_with_gaps_mean_the_same_in_every_library(frame):
    text = "y ~ g + size + C(count // 100) + C(day.dt.month) + I(size.cat.codes * x) + I(~flag)"
    found, clean = design(text, frame), design(text, FRAME[7:])
    assert found.layout.names == clean.layout.names
    assert "C(count // 100)[T.1]" in clean.layout.names
    assert_array_equal(found.X, clean.X)
    assert_array_equal(clean.encode(frame)[10:], clean.X[2:])


def test_the_baseline_does_not_depend_on_the_order_of_a_dictionary():
    wood = pa.array(["oak", "ash", "elm"] * 8).dictionary_encode()
    for frame in (table := pa.table({"y": X, "wood": wood}), pl.from_arrow(table)):
        assert design("y ~ wood", frame).layout.names[1:] == ["wood[T.elm]", "wood[T.oak]"]


def test_new_rows_take_the_types_that_the_fit_saw():
    found = design("y ~ size.cat.codes + I(flag & (count > 0)) + day.dt.hour")
    new = {"size": ["large"], "flag": [1], "count": [5.0], "day": [CONTEXT["start"]]}
    assert_array_equal(found.encode(new), [[2, 1, 0]])
    with pytest.raises(ValueError, match="'huge', which the fit did not see"):
        found.encode(new | {"size": ["huge"]})
    zoned = design("y ~ day.dt.hour", FRAME.assign(day=FRAME.day.dt.tz_localize("Asia/Tokyo")))
    assert zoned.encode({"day": [pd.Timestamp("2022-01-01", tz="UTC")]}) == 9
    with pytest.raises(TypeError, match="time zone"):
        zoned.encode(new)


def test_a_design_outlives_pickling_and_changes_to_its_frame():
    frame = {"y": X.copy(), "z": Z.copy(), "g": list("abc") * 8}
    found = build("y ~ g + center(z)", frame, None, {})
    frame["y"][:] = frame["z"][:] = 0
    found = pickle.loads(pickle.dumps(found))
    assert_array_equal([found.y, found.beside_rows("z")], [X, Z])
    assert_allclose(found.encode({"g": ["c"], "z": [0]}), [[0, 1, -Z.mean()]])


@pytest.mark.parametrize(
    "terms",
    ["C(a) * C(b)", "C(a) + C(id)", "bs(y, df=6000)", "*".join(f"I(y + {j})" for j in range(20))],
)
def test_a_design_past_the_limit_is_refused_before_it_is_built(terms):
    rows = np.arange(10_000)
    frame = {"y": np.sin(rows), "a": rows % 100, "b": rows // 100, "id": rows}
    tracemalloc.start()
    with pytest.raises(ValueError, match="limit is 5,000"):
        design(f"y ~ {terms}", frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # of the 400 MB that 5,000 columns would take


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (dict(enumerate(X)), r"is a dict. Pass pandas\.DataFrame"),
        (set(X), "is a set. Pass it as a list"),
        (pl.Series([[1, 2]] * 24), "holds lists"),
    ],
)
def test_a_column_that_is_not_one_value_a_row_gets_its_remedy(column, words):
    with pytest.raises(TypeError, match=f"'x' {words}"):
        design("y ~ x", {"y": Z, "x": column})


def test_new_rows_cut_at_other_points_are_an_unseen_level():
    fitted = design("y ~ band", FRAME.assign(band=pd.cut(Z, [0, 2, 4])))
    assert_array_equal(fitted.encode({"band": pd.cut([3, 1], [0, 2, 4])}), [[1], [0]])
    with pytest.raises(ValueError, match="the fit did not see"):
        fitted.encode({"band": pd.cut([1], [0, 3, 4])})


@pytest.mark.parametrize(
    ("terms", "columns"),
    [
        ("x:2", {"2:x": 2 * X}),
        ("x:1", {"x": X}),
        ("x:0.5:z:3", {"0.5:3:x:z": 1.5 * X * Z}),
        ("2:g", {"2:g[T.b]": 2 * (ROW % 3 == 1), "2:g[T.c]": 2 * (ROW % 3 == 2)}),
    ],
)
def test_a_number_that_multiplies_a_term_is_in_its_coefficients_names(terms, columns):
    found = design(f"y ~ {terms}")
    assert found.layout.names == ["Intercept", *columns]
    assert_allclose(found.X, np.column_stack([*columns.values()])[ROW != 9])


def test_a_term_of_numbers_alone_is_refused():
    with pytest.raises(ValueError, match="only numbers"):
        design("y ~ 0 + x + 2:3")
