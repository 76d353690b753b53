from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose
from oracle import exact_fit

import jaxreg
from jaxreg import formula

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "y": RNG.normal(size=24),
        "dose (µg)": RNG.integers(1, 20, 24),
        "x": RNG.uniform(1, 3, 24),
        "site": list("abc") * 8,
        "treated": RNG.random(24) < 0.5,
    }
)
X = np.c_[FRAME["dose (µg)"], FRAME.x, FRAME.site == "b", FRAME.site == "c", FRAME.treated]
EXACT = exact_fit(X, FRAME.y)
HELD_AS = {
    "pandas": FRAME,
    "dict": FRAME.to_dict("list"),
    "polars": pl.from_pandas(FRAME),
    "nullable": FRAME.convert_dtypes(),
    "Arrow": FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "objects": FRAME.astype(object),
    "unused level": FRAME.assign(site=pd.Categorical(FRAME.site, list("zabc"))),
    "shuffled": FRAME.sample(frac=1, random_state=0),
    "repeated index": FRAME.set_axis([7] * 24),
}


@pytest.mark.parametrize("frame", HELD_AS.values(), ids=HELD_AS)
def test_frames_as_people_hold_them(frame):
    fitted = formula.fit("y ~ .", frame)
    assert fitted.names == ["Intercept", "dose (µg)", "x", "site[T.b]", "site[T.c]", "treated"]
    assert_allclose(fitted.posterior.coef, EXACT.coef)
    assert_allclose(fitted.predict(frame).loc, fitted.influence().fitted)


def test_missing_rows_are_dropped_with_their_weights_and_counted():
    weights = np.linspace(1, 2, 24)
    frame = FRAME.assign(w=weights, unused=np.nan).set_axis(range(100, 124)).convert_dtypes()
    frame.loc[101, "site"] = frame.loc[102, "y"] = frame.loc[103, "w"] = None
    weights[1:4] = 0
    for given in ("w", frame.w[::-1], frame.w.to_numpy(float, na_value=np.nan)):
        fitted = formula.fit("y ~ . - unused - w", frame, weights=given)
        assert_allclose(fitted.posterior.se, exact_fit(X, FRAME.y, weights).se)
    assert "3 rows dropped" in str(fitted)
    assert fitted.influence().index[:2].tolist() == [100, 104]
    assert np.flatnonzero(np.isnan(fitted.predict(frame).loc)).tolist() == [1]


def test_new_frames_are_encoded_as_in_the_fit():
    fitted = formula.fit("y ~ bs(x, df=4) + site * center(`dose (µg)`) + C(treated)", FRAME)
    assert_allclose(fitted.predict_mean(FRAME.iloc[[5], ::-1]).loc, fitted.influence().fitted[[5]])


def test_tests_by_name_and_nested_fits_in_either_order():
    large, small = (formula.fit(text, FRAME) for text in ("y ~ site + poly(x, 2)", "y ~ x"))
    rss = [fitted.posterior.s**2 * fitted.posterior.df for fitted in (small, large)]
    for pair in ((small, large), (large, small)):
        assert_allclose(formula.compare(*pair).statistic, (rss[0] - rss[1]) / 3 / (rss[1] / 19))
    assert_allclose(large.f_test("poly(x, 2)").p_value, large.anova()["p"][1])
    difference = large.contrast({"site[T.b]": 1, "site[T.c]": -1})
    assert_allclose(difference.loc, large.posterior.coef[1] - large.posterior.coef[2])
    with pytest.raises(ValueError, match="Did you mean 'site'"):
        large.f_test("sit")
    with pytest.raises(ValueError, match="not a restriction"):
        formula.compare(large, formula.fit("y ~ treated", FRAME))
    with pytest.raises(ValueError, match="different rows"):
        formula.compare(large, formula.fit("y ~ x", FRAME[1:]))


def test_dates_are_days_whatever_their_resolution():
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(FRAME["dose (µg)"], unit="D")
    fitted = formula.fit("y ~ day", FRAME.assign(day=days))
    assert_allclose(fitted.posterior.coef[1], exact_fit(X[:, 0], FRAME.y).coef[1])
    assert "days since 1970-01-01" in str(fitted)
    assert_allclose(fitted.predict({"day": days.dt.date}).loc, fitted.influence().fitted)


def test_a_prior_and_the_callers_own_function():
    fitted = formula.fit(
        "y ~ twice(x)", FRAME, prior=jaxreg.GPrior(1), context={"twice": lambda x: 2 * x}
    )
    assert_allclose(fitted.posterior.coef[1], exact_fit(FRAME.x, FRAME.y).coef[1] / 4)


@pytest.mark.parametrize(
    ("text", "columns", "words"),
    [
        ("y ~ x", {"x": ["1,5", "2,25", "3"] * 8}, "'x' holds numbers as text"),
        ("y ~ x", {"x": [1.5, "", "n/a"] * 8}, "'x' holds numbers as text.*1.5"),
        ("y ~ x", {"x": ["2020-01-02", "2020-01-03"] * 12}, "dates as text"),
        ("y ~ x", {"x": [1, 2, np.inf] * 8}, "'x' is infinite"),
        ("y ~ np.log(x - 2)", {}, r"log\(x - 2\)' is undefined in rows 0, 3"),
        ("y ~ center(Site)", {}, "no column 'Site'. Did you mean 'site'"),
        ("y ~ x + z", {"z": 2 * FRAME.x}, "'z' .* linear function of column 'x'"),
        ("y ~ x + site", {"site": "a"}, "only one level in term site"),
        ("y ~ x", {"x": np.nan}, "missing in column 'x'"),
        ("site ~ x", {}, "one column of numbers"),
        ("x + site", {}, "must have a response"),
    ],
)
def test_a_bad_column_is_named_with_its_cause(text, columns, words):
    with pytest.raises(ValueError, match=words):
        formula.fit(text, FRAME.assign(**columns))


@pytest.mark.parametrize(
    ("term", "new"), [("site", {"site": ["harbour"]}), ("C(code)", {"code": [77]})]
)
def test_an_unseen_level_is_named(term, new):
    fitted = formula.fit(f"y ~ {term}", FRAME.assign(code=[1, 2] * 12))
    with pytest.raises(ValueError, match=r"(site.*harbour|code.*77)"):
        fitted.predict(new)


def test_an_unseen_level_is_refused_on_every_thread():
    fitted = formula.fit("y ~ site", FRAME)

    def is_refused(level):
        try:
            fitted.design.encode({"site": [level]})
        except ValueError:
            return True
        return False

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_refused, ["b", "z"] * 50)) == [False, True] * 50


@pytest.mark.parametrize("text", ["y ~ a + b + c", "y ~ center(a) + center(b) + center(c)"])
def test_a_float32_column_keeps_its_rounding_through_a_formula(text):
    a, b = np.float32([1000 + FRAME.x, FRAME.x**2])
    with pytest.raises(jaxreg.FitError) as caught:
        formula.fit(text, FRAME.assign(a=a, b=b, c=a + b))
    assert caught.value.status == jaxreg.Status.RANK_DEFICIENT


@pytest.mark.parametrize("term", ["t", "center(t)", "I(t - 1.7e9)", "np.log(t - 1.6e9)"])
def test_float32_rows_are_refused_where_their_rounding_matters(term):
    for step, matters in ((25, True), (2.5e6, False)):
        frame = pd.DataFrame({"t": 1.7e9 + step * np.arange(24), "y": np.arange(24) + FRAME.y})
        fitted = formula.fit(f"y ~ {term}", frame)
        for predict in (fitted.predict, fitted.predict_mean):
            if matters:
                with pytest.raises(ValueError, match=r"too coarse.*column 't'"):
                    predict(frame.astype("float32"))
            else:
                assert_allclose(predict(frame.astype("float32")).loc, predict(frame).loc, atol=1e-3)


def test_its_posterior_refuses_untransformed_columns():
    post = formula.fit("y ~ np.log(x)", FRAME).posterior
    for new in (FRAME[["x"]], FRAME.x):
        with pytest.raises(ValueError, match=r"lacks column 'np.log\(x\)'"):
            jaxreg.predict(post, new)


def test_a_transform_cannot_turn_a_missing_level_into_the_baseline():
    for term in ("cut(x, [1, 1.5, 2])", "C(site, levels=['a', 'b'])"):
        with pytest.raises(ValueError, match=r"undefined|leaves out"):
            formula.fit(f"y ~ {term}", FRAME, context={"cut": pd.cut})
    with pytest.raises(ValueError, match="undefined"):
        formula.fit("y ~ cut(x, [1, 2, 3])", FRAME, context={"cut": pd.cut}).predict({"x": [50]})


def test_a_transform_that_depends_on_the_other_rows_cannot_predict():
    with pytest.raises(ValueError, match=r"center\(\)"):
        formula.fit("y ~ I(x - np.mean(x))", FRAME).predict(FRAME[:2])


def test_a_dict_of_mixed_columns_pairs_rows_by_position():
    shuffled = HELD_AS["shuffled"]
    fitted = formula.fit("y ~ x", {"y": shuffled.y, "x": pl.Series(shuffled.x.to_numpy())})
    assert_allclose(fitted.posterior.coef, exact_fit(FRAME.x, FRAME.y).coef)


def test_parquet_tables_batches_and_dictionaries(tmp_path):
    FRAME.astype({"site": "category"}).to_parquet(tmp_path / "f")
    for frame in (
        pq.read_table(tmp_path / "f"),
        pd.read_parquet(tmp_path / "f", dtype_backend="pyarrow"),
    ):
        assert_allclose(formula.fit("y ~ .", frame).posterior.coef, EXACT.coef)
    batches = pq.ParquetFile(tmp_path / "f").iter_batches(10)
    post = jaxreg.fit_blocks((batch.select(["x"]), batch["y"]) for batch in batches)
    assert_allclose(post.coef, exact_fit(FRAME.x, FRAME.y).coef)


def test_the_parts_of_a_date_can_be_factors():
    frame = FRAME.assign(day=pd.date_range("2020-01-20", periods=24))
    assert formula.fit("y ~ C(day.dt.month)", frame).names[1] == "C(day.dt.month)[T.2]"


@pytest.mark.parametrize("order", [slice(None), np.argsort(FRAME.x)])
@pytest.mark.parametrize(
    "term",
    [
        "x - x.min()",
        "x / x.max()",
        "x - x.mean()",
        "x > x.median()",
        "x / x.std()",
        "x.rank()",
        "x.cummax()",
        "`dose (µg)` * (x >= x.median())",
    ],
)
def test_a_term_that_reads_other_rows_refuses_to_predict(term, order):
    fitted = formula.fit(f"y ~ site + I({term})", FRAME.iloc[order])
    with pytest.raises(ValueError, match="depends on the other rows"):
        fitted.predict(FRAME[:2])


@pytest.mark.parametrize(
    ("text", "context", "message"),
    [
        ("y ~ I(x * z)", {"z": FRAME.x}, "column of the frame"),
        ("y ~ I(x^2)", {}, r"write x\*\*2"),
        ("y ~ factor(site)", {}, r"write C\(g\)"),
        ("y ~ np.log(dose.mg)", {}, "write `dose.mg`"),
        ("y ~ np.sqrt(122 - `dose.mg`)", {}, "undefined in row 123"),
    ],
)
def test_a_mistaken_formula_gets_its_remedy(text, context, message):
    frame = FRAME.assign(**{"dose.mg": range(100, 124)}).set_axis(range(100, 124))
    with pytest.raises(Exception, match=message):
        formula.fit(text, frame, context=context)
