"""Tests, means and comparisons of a formula's fit, against least squares by hand."""

import ast
import inspect
import itertools

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import jaxreg
from jaxreg import formula
from jaxreg._model import diagnosis
from jaxreg.formula._combinations import rows_of
from jaxreg.formula._compare import _restrictions
from jaxreg.formula._design import build
from jaxreg.formula._grid import Grid
from jaxreg.formula._marginal import MarginalTests
from jaxreg.formula._wording import _REWORDINGS

RNG = np.random.default_rng(1)
CELL = np.repeat(np.arange(6), [2, 6, 3, 5, 4, 4])
FRAME = pd.DataFrame(
    {
        "y": RNG.normal(size=24) + CELL % 2 + (CELL == 3),
        "a": np.array(list("pqr"))[CELL // 2],
        "b": np.array(list("uv"))[CELL % 2],
        "pen": np.array(list("ABCDEF"))[CELL],
        "x": RNG.uniform(1, 3, 24),
        "flag": RNG.random(24) < 0.3,
    },
    index=[f"row {i}" for i in range(24)],
)
ONE, A, B = np.ones(24), np.array([[1, 0], [0, 1], [-1, -1]])[CELL // 2], 1 - 2 * (CELL % 2)
AB = A * B[:, None]
CELL_MEANS, SIZES = FRAME.y.groupby(CELL).mean().to_numpy(), np.bincount(CELL)


def rss(*columns, rows=slice(None)):
    X, y = np.column_stack(columns)[rows], FRAME.y.to_numpy()[rows]
    return ((y - X @ np.linalg.lstsq(X, y)[0]) ** 2).sum()


FULL = rss(ONE, A, B, AB)
S = np.sqrt(FULL / 18)


@pytest.fixture(scope="module")
def fitted():
    return formula.fit("y ~ a * b", FRAME)


@pytest.mark.parametrize(
    "text",
    ["a * b", "C(a, contr.helmert) * C(b, contr.treatment(base='v'))", "C(a, contr.poly) * b"],
)
def test_marginal_tests_are_comparisons_of_models_whatever_the_coding(text):
    fitted, additive, df = formula.fit(f"y ~ {text}", FRAME), rss(ONE, A, B), np.array([2, 1, 2])
    wanted = {
        2: np.array([rss(ONE, B) - additive, rss(ONE, A) - additive, additive - FULL]),
        3: np.array([rss(ONE, B, AB), rss(ONE, A, AB), additive]) - FULL,
    }
    for kind, sum_sq in wanted.items():
        table = fitted.anova(kind=kind)
        assert_allclose(table["sum_sq"], [*sum_sq, FULL])
        assert_allclose(table["p"][:3], stats.f.sf(sum_sq / df / S**2, df, 18))
    assert_allclose(fitted.f_test(list(fitted.terms)[1]).statistic, wanted[2][1] / S**2)


def test_a_slope_inside_an_interaction_is_tested_as_a_term_or_by_an_equation():
    fitted, x = formula.fit("y ~ a * x", FRAME), FRAME.x.to_numpy()
    variance = rss(ONE, A, x, A * x[:, None]) / 18
    assert_allclose(fitted.f_test("x").statistic, (rss(ONE, A) - rss(ONE, A, x)) / variance)
    assert_allclose(fitted.f_test("x = 0").statistic, fitted.posterior.t[3] ** 2)
    with pytest.raises(ValueError, match="interaction 'a:x'"):
        fitted.f_test("x", value=1)


def test_marginal_means_weigh_the_cells_equally(fitted):
    means, se = CELL_MEANS.reshape(3, 2).mean(1), S / 2 * (1 / SIZES).reshape(3, 2).sum(1) ** 0.5
    found = fitted.means("a", level=0.9)
    assert found["a"].tolist() == ["p", "q", "r"]
    assert_allclose([found["mean"], found["se"]], [means, se])
    assert_allclose(found["95%"], means + stats.t.ppf(0.95, 18) * se)
    pairs, (i, j) = found.differences(), np.triu_indices(3, 1)
    assert pairs["contrast"].tolist() == ["p - q", "p - r", "q - r"]
    t = (means[i] - means[j]) / np.hypot(se[i], se[j])
    assert_allclose([pairs["t"], pairs["p"]], [t, 2 * stats.t.sf(abs(t), 18)])


@pytest.mark.slow
def test_tukeys_differences_are_scipys(fitted):
    wanted, pairs = stats.tukey_hsd(*(y for _, y in FRAME.y.groupby(CELL))), np.triu_indices(6, 1)
    found = fitted.means("a", "b").differences(adjust="tukey")
    assert_allclose(found["p"], wanted.pvalue[pairs], rtol=1e-6)
    assert_allclose(found["2.5%"], wanted.confidence_interval().low[pairs])


def mean_rows(text, *factors, frame=FRAME, leave_out=True):
    design = build(text, frame, None, {}, leave_out=leave_out)
    grid = Grid(design)
    return design, grid.rows(grid.points([grid.axis_named(name) for name in factors])[0])


def test_means_hold_numbers_at_their_means_and_average_over_booleans():
    rows = mean_rows("y ~ C(b) * np.log(x) + flag + lag(y)", "b")[1]
    log, lag = np.log(FRAME.x[1:].mean()), FRAME.y[:-1].mean()
    assert_allclose(rows, [[1, 0, log, 0.5, lag, 0], [1, 1, log, 0.5, lag, log]])


def test_a_number_with_two_values_is_held_at_its_mean():
    rows = mean_rows("y ~ b + dose", "b", frame=FRAME.assign(dose=5 * FRAME.flag))[1]
    assert_allclose(rows[:, 2], 5 * FRAME.flag.mean())


def test_means_see_nesting_where_no_column_is_left_out():
    under_a_prior = mean_rows("y ~ a + pen", "a", leave_out=False)[1]
    assert_allclose(under_a_prior[:, 3:], np.repeat(np.eye(3), 2, axis=1)[:, 1:] / 2)
    slopes = mean_rows("y ~ a + C(a == 'r'):x", "a")[1][:, 3:]
    assert_allclose(slopes / FRAME.x.mean(), [[1, 0], [1, 0], [0, 1]])
    assert_allclose(mean_rows("y ~ a + pen.map(ord)", "a")[1][:, 3], ord("A") + 2.5)


@pytest.mark.parametrize(
    ("terms", "determined"),
    [("a / pen", 3), ("pen + a", 3), ("a / b", 3), ("a * b", 2), ("a / is_v", 3), ("a * is_v", 2)],
)
def test_means_average_a_nested_factor_within_its_parent_but_not_over_an_empty_cell(
    terms, determined
):
    design, rows = mean_rows(f"y ~ {terms}", "a", frame=FRAME.assign(is_v=B < 0)[CELL < 5])
    kept, known = design.aliasing.kept, design.aliasing.is_estimable(rows)
    coef = np.linalg.lstsq(design.with_intercept(design.X)[:, kept], design.y)[0]
    wanted = [CELL_MEANS[:2].mean(), CELL_MEANS[2:4].mean(), CELL_MEANS[4]]
    assert_allclose(rows[known][:, kept] @ coef, wanted[:determined])


@pytest.mark.slow
def test_a_fit_with_an_empty_cell():
    rows = CELL < 5
    fitted, within = formula.fit("y ~ a * b", FRAME[rows]), rss(ONE, A, B, AB, rows=rows)
    assert "Left out: a[T.r]:b[T.v]" in str(fitted)
    assert np.isnan(fitted.summary()["coef"]).tolist() == [False] * 5 + [True]
    additive, table = rss(ONE, A, B, rows=rows), fitted.anova(kind=2)
    smaller = [rss(ONE, B, rows=rows), rss(ONE, A, rows=rows)]
    assert table["df"].tolist() == [2, 1, 1, 15]
    assert_allclose(table["sum_sq"], [*(smaller - additive), additive - within, within])
    assert_allclose(fitted.f_test("b:a").p_value, table["p"][2])
    first = CELL_MEANS[:2].mean() - CELL_MEANS[2:4].mean()
    assert_allclose(fitted.means("a").differences()["estimate"], [first, np.nan, np.nan])
    with pytest.raises(ValueError, match=r"rows row 20, .* a = 'r' and b = 'v'"):
        fitted.predict(FRAME)
    with pytest.raises(ValueError, match="cannot determine"):
        fitted.contrast("b[T.v] + a[T.r]:b[T.v]")
    with pytest.raises(ValueError, match="Use kind=2"):
        fitted.anova(kind=3)
    drawn = jaxreg.plot.forest(fitted, ax=Figure().subplots()).get_yticklabels()
    assert [label.get_text() for label in drawn] == fitted.names[1:5]
    with pytest.raises(ValueError, match="left out"):
        jaxreg.plot.density(fitted, "a[T.r]:b[T.v]")
    prior = jaxreg.Conjugate(precision=1.0, df=1.0, s=1.0)
    assert np.isfinite(formula.fit("y ~ a * b", FRAME[rows], prior=prior).predict(FRAME).loc).all()


@pytest.mark.parametrize("terms", ["a * {}", "x * {} * a", "{} * I(a == 'r')"])
def test_a_boolean_has_empty_cells_as_a_factor_does(terms):
    frame = FRAME.assign(is_v=B < 0)
    bare, factor = (
        build(f"y ~ {terms.format(one)}", frame[CELL < 5], None, {}) for one in ("is_v", "C(is_v)")
    )
    assert bare.aliasing.kept.tolist() == factor.aliasing.kept.tolist()
    with pytest.raises(ValueError, match=r"rows row 20, .*is_v = True"):
        bare.encode(frame)


def test_type_3_codes_a_boolean_to_sum_to_zero_unless_that_changes_the_model(fitted):
    def hypotheses(terms, kind):
        design = build(f"y ~ {terms}", FRAME.assign(is_v=B < 0), None, {})
        tests = MarginalTests(design, fitted.posterior, kind)
        return np.vstack([tests.hypothesis([term], []) for term in design.layout.terms])

    assert_allclose(hypotheses("a * is_v", 3), hypotheses("a * b", 3), atol=1e-12)
    assert_allclose(hypotheses("a + x:is_v", 3), np.eye(4)[1:], atol=1e-12)


@pytest.mark.slow
def test_a_failed_fit_gets_a_formulas_remedy():
    with pytest.raises(jaxreg.FitError, match="terms out of the formula, or use a Ridge") as caught:
        formula.fit("y ~ a + b + x + I(2 * x)", FRAME)
    assert caught.value.status == jaxreg.Status.RANK_DEFICIENT
    assert " of X" not in str(caught.value)


@pytest.mark.slow
def test_priors_with_flat_and_fixed_coefficients():
    def fit(last, rows):
        prior = jaxreg.Conjugate(precision=np.array([0, 0, 0, 0, *last]), df=np.inf, s=2.0)
        return formula.fit("y ~ a * b", FRAME[rows], prior=prior)

    additive = fit([np.inf] * 2, CELL < 6)
    wanted = (rss(ONE, B) - rss(ONE, A, B)) / 2**2
    assert_allclose(additive.f_test("a").p_value, stats.chi2.sf(wanted, 2))
    with pytest.raises(jaxreg.FitError, match=r"empty cell .* without prior="):
        fit([0.0] * 2, CELL < 5)


def test_the_summary_points_out_a_blank_level(fitted):
    blank = formula.fit("y ~ a * b", FRAME.replace({"a": {"p": ""}}))
    assert "Blank text is a level of a" in str(blank)
    assert "Blank" not in str(fitted)


def test_only_the_pattern_of_cells_leaves_a_column_out():
    frame = FRAME.assign(z=2 * FRAME.x, code=CELL // 2)
    for terms in ("b + flag + I(~flag)", "b * I(x > 9)"):
        assert build(f"y ~ {terms}", frame, None, {}).aliasing.kept.all()
    assert build("y ~ a * b + x + z + code", frame, None, {}).aliasing.kept.all()
    design = build("y ~ poly(x, 2) * a * b", frame[CELL < 5], None, {})
    assert np.array(design.layout.names)[~design.aliasing.kept].tolist() == [
        f"{numbers}a[T.r]:b[T.v]" for numbers in ("", "poly(x, 2)[1]:", "poly(x, 2)[2]:")
    ]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("x - b[T.v] = 0", [[0, 1, -1, 0, 0, 0]]),
        ("-x + 2 * x:b[T.v] = -1e-2", [[0, -1, 0, 0, 2, -0.01]]),
        ("b[T.v]:x = I(x-1>1)", [[0, 0, 0, -1, 1, 0]]),
        ("(x + `x`) / 4 == I(x - 1 > 1) + 3", [[0, 0.5, 0, -1, 0, 3]]),
        (
            "Intercept = x = 2, b[T.v]",
            [[1, -1, 0, 0, 0, 0], [0, 1, 0, 0, 0, 2], [0, 0, 1, 0, 0, 0]],
        ),
    ],
)
def test_a_hypothesis_as_text(text, wanted):
    rows = rows_of(build("y ~ x * b + I(x - 1 > 1)", FRAME, None, {}), [text])
    assert_allclose([[*row.weights, row.constant] for row in rows], wanted)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a[T.q] - b[T.V]", r"Did you mean 'b\[T.v\]'"),
        ("a - b", "must stand alone"),
        ("a[T.q] * a[T.r]", "linear"),
        ("a[T.q] > 0", "linear"),
    ],
)
def test_a_mistaken_hypothesis_gets_its_remedy(fitted, text, words):
    with pytest.raises(ValueError, match=words):
        fitted.f_test(text)


def test_contrasts_and_predictions_as_labelled_tables(fitted):
    text = "a[T.q] = a[T.r] + 1"
    estimate, se = CELL_MEANS[2] - CELL_MEANS[4] - 1, S * np.sqrt(1 / 3 + 1 / 4)
    table = fitted.contrast_table(text, {"b[T.v]": 2}, "b")
    assert table["contrast"].tolist() == ["a[T.q] - (a[T.r] + 1)", "2 * b[T.v]", "b[T.v]"]
    assert_allclose([table["estimate"][0], table["se"][0]], [estimate, se])
    assert_allclose(fitted.contrast(text).loc, estimate)
    assert_allclose(fitted.f_test(text).statistic, (estimate / se) ** 2)
    table = fitted.prediction_table(FRAME[2::-1]).to_frame()
    assert table.row.tolist() == ["row 2", "row 1", "row 0"]
    means, sizes, t = CELL_MEANS[[1, 0, 0]], SIZES[[1, 0, 0]], stats.t.ppf(0.975, 18)
    assert_allclose(table["97.5%"], means + t * S * np.sqrt(1 / sizes))
    assert_allclose(table["new 2.5%"], means - t * S * np.sqrt(1 + 1 / sizes))


@pytest.mark.slow
def test_several_fits_in_one_table(fitted):
    texts = ["y ~ a", "y ~ b", "y ~ x"]
    table = formula.compare(fitted, *(formula.fit(text, FRAME) for text in texts[::-1]))
    assert table["formula"].tolist() == ["y ~ x", "y ~ b", "y ~ a", "y ~ a * b"]
    assert_allclose(table["F"], [np.nan] * 3 + [(rss(ONE, A) - FULL) / 3 / S**2])
    table = formula.compare(*(formula.fit(text, FRAME) for text in ("y ~ a", "y ~ 1")), fitted)
    sums = np.array([rss(ONE), rss(ONE, A), FULL])
    assert_allclose(table["rss"], sums)
    assert_allclose(table["p"][1:], stats.f.sf(-np.diff(sums) / [2, 3] / S**2, [2, 3], 18))


def test_nesting_is_seen_through_another_basis():
    frame = FRAME.assign(t=np.arange(2000, 2024))
    terms = ["poly(t, 3)", "t + I(t**2) + I(t**3)", "0 + b + poly(t, 3)", "poly(t, 2) + x + flag"]
    designs = [build(f"y ~ {text}", frame, None, {}) for text in terms]
    found = [_restrictions(*pair) for pair in itertools.product(designs[:2], designs)]
    assert [None if L is None else len(L) for L in found] == [0, 0, 1, None] * 2
    assert_allclose(found[2][0] / found[2][0, 0], [1, -1, 0, 0, 0], atol=1e-12)


def test_one_model_in_two_codings_leaves_nothing_to_test(fitted):
    with pytest.raises(ValueError, match="same model"):
        formula.compare(fitted, formula.fit("y ~ pen", FRAME))


def test_a_formulas_fit_stands_for_its_posterior(fitted):
    assert_allclose(jaxreg.f_test(fitted, indices=[4, 5]).statistic, fitted.f_test("a:b").statistic)
    assert_allclose(jaxreg.fit_statistics(fitted).residual_deviance, FULL)
    assert_allclose(jaxreg.contrast(fitted, np.eye(6)[0]).loc, CELL_MEANS[0])
    assert jaxreg.anova(fitted).table()["term"][:3].tolist() == ["a", "b", "a:b"]


def test_functions_of_a_posterior_work_out_a_formulas_terms(fitted):
    for predict in (jaxreg.predict, jaxreg.predict_mean):
        assert_allclose(predict(fitted, FRAME[2::-1]).loc, CELL_MEANS[[1, 0, 0]])
    assert_allclose(jaxreg.predict(fitted, fitted.design.X[:3]).loc, CELL_MEANS[[0, 0, 1]])
    assert jaxreg.summary(fitted, level=0.9).title.startswith("y ~ a * b")
    assert_allclose(jaxreg.influence(fitted).leverage, 1 / SIZES[CELL])
    assert_allclose(jaxreg.deviance(fitted, np.zeros(6)), (FRAME.y**2).sum())


def test_a_multiplied_coefficient_is_found_by_its_name():
    rows = rows_of(build("y ~ x:2", FRAME, None, {}), ["x:2", "3 * 2:x = 1"])
    assert [(row.weights.tolist(), row.constant) for row in rows] == [([0, 1], 0), ([0, 3], 1)]


def test_every_phrase_that_a_formula_rewords_is_one_that_a_failed_fit_uses():
    nodes = ast.walk(ast.parse(inspect.getsource(diagnosis)))
    text = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    assert [phrase for phrase in _REWORDINGS if phrase.strip() not in text] == []


@pytest.mark.slow
def test_a_sandwich_has_its_own_numbers_and_no_model_of_a_new_row():
    robust = formula.fit("y ~ x", FRAME).sandwich(kind="HC0")
    X, y = np.c_[ONE, FRAME.x], FRAME.y.to_numpy()
    coef = np.linalg.lstsq(X, y)[0]
    root = np.linalg.pinv(X) * (y - X @ coef)
    se = np.linalg.norm(root, axis=1)
    assert_allclose(robust.p_values, 2 * stats.t.sf(abs(coef) / se, 22))
    assert_allclose(robust.interval(0.9), stats.t.interval(0.9, 22, coef, se))
    assert_allclose(robust.f_test("x").statistic, (coef[1] / se[1]) ** 2)
    assert_allclose(jaxreg.predict_mean(robust, FRAME).scale, np.linalg.norm(X @ root, axis=1))
    with pytest.raises(TypeError, match="model of the noise"):
        jaxreg.predict(robust, FRAME)
