import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import exact_fit, regression
from scipy import stats

import jaxreg
from jaxreg import plot

X, y = regression(p=2)
NAME = r"cost in $\nonsense$"
FRAME = {"y": y, NAME: X[:, 0], "x": X[:, 1]}


@pytest.fixture(autouse=True)
def _draw_and_close():
    plt.switch_backend("agg")
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()  # names read as mathematics would raise here
    plt.close("all")


@pytest.fixture(scope="module")
def post():
    return jaxreg.fit(X, y)


def test_the_bands_are_the_intervals():
    fitted = jaxreg.formula.fit("y ~ x + I(x**2)", FRAME)
    ax = plot.line(fitted)
    band = ax.collections[0].get_paths()[0].vertices
    at_end = band[band[:, 0] == X[:, 1].max(), 1]
    assert_allclose(
        [at_end.min(), at_end.max()], np.ravel(fitted.predict({"x": [X[:, 1].max()]}).interval())
    )
    own = plt.subplots()[1]
    assert plot.line(jaxreg.fit(X[:, 0], y), X[:, 0], y, ax=own) is own


def test_the_forest_shows_each_slopes_interval(post):
    ax = plot.forest(post, names=[NAME, "x"], level=0.9)
    assert_allclose(
        np.array(ax.collections[0].get_segments())[..., 0].T, np.array(post.interval(0.9))[:, 1:]
    )


def test_the_density_is_the_marginal_t(post):
    grid, height = plot.density(post, NAME, names=[NAME, "x"]).lines[0].get_data()
    assert_allclose(height, stats.t.pdf(grid, post.df, post.coef[1], post.se[1]))


def test_the_ellipse_bounds_the_hpd_region(post):
    outline = plot.ellipse(post, 1, 2, names=[NAME, "x"]).patches[0].get_xy()
    assert_allclose(jaxreg.contrast(post, np.eye(3)[1:]).mass_outside(outline), 0.05)


def test_residual_plots_show_the_diagnostics(post):
    found = jaxreg.influence(post, X, y)
    assert_allclose(
        plot.residuals(post, X, y).lines[0].get_data(), [found.fitted, found.standardized]
    )
    assert_allclose(plot.qq(post, X, y).lines[0].get_ydata(), np.sort(found.studentized))
    assert_allclose(
        plot.scale_location(post, X, y).lines[0].get_ydata() ** 2, abs(found.standardized)
    )
    assert plot.leverage(post, X, y).texts[0].get_text() == str(found.cooks_distance.argmax())


def test_residuals_against_a_column_outside_the_model_skip_dropped_rows():
    fitted = jaxreg.formula.fit("y ~ x", FRAME | {"y": np.r_[np.nan, y[1:]]})
    assert_allclose(plot.residuals(fitted, against=X[:, 0]).lines[0].get_xdata(), X[1:, 0])
    assert plot.residuals(fitted, against="x").get_xlabel() == "x"


def test_draws_lie_along_their_analytic_quantiles(post):
    report = jaxreg.mcmc.compare(
        post, jaxreg.sample(jax.random.key(0), post, (4, 2000)), names=[NAME, "x"]
    )
    assert_allclose(*plot.mcmc_qq(report, "phi").lines[0].get_data(), rtol=0.05)
    heights, edges, _ = plot.mcmc_density(report, NAME).patches[0].get_data()
    assert 0.99 < heights @ np.diff(edges) <= 1


@pytest.mark.slow
def test_a_study_is_drawn_with_its_error_bars():
    def generate(key, slope=0.0, label=""):
        return X[:, 0], slope * X[:, 0] + jax.random.normal(key, (30,)), [0, slope]

    key = jax.random.key(0)
    grid = jaxreg.simulation.grid(key, generate, 200, {"slope": [0, 0.5], "label": [NAME, "b"]})
    assert_allclose(
        plot.study(grid, "power").lines[0].get_ydata().astype(float), grid.power.value[::2, 1]
    )
    study = jaxreg.simulation.run(key, generate, 200, names=[NAME])
    bars = np.array(plot.study(study).collections[0].get_segments())[..., 0]
    assert_allclose(np.ptp(bars, axis=1), 4 * study.coverage.mcse)


def test_inclusion_is_sorted():
    average = jaxreg.all_subsets(X, y)
    widths = [bar.get_width() for bar in plot.inclusion(average, names=[NAME, "x"]).patches]
    assert_allclose(widths, np.sort(average.inclusion)[::-1])


def test_a_line_over_dates_has_dates_on_its_axis():
    days = np.arange("2020-01-01", "2020-01-31", dtype="datetime64[D]")
    fitted = jaxreg.formula.fit("y ~ day", {"y": y, "day": days})
    dates, heights = plot.line(fitted).lines[0].get_data()
    assert (dates[0], dates[-1]) == (days[0], days[-1])
    assert_allclose(heights[0], np.polyfit(np.arange(30), y, 1)[1])


@pytest.mark.slow
def test_the_added_variable_plot_has_the_candidates_slope_and_a_forest_takes_a_sandwich():
    rows, response = regression(n=30, p=3)
    post = jaxreg.fit(rows[:, :2], response)
    own, left = plot.added(post, rows[:, :2], response, candidate=rows[:, 2]).lines[0].get_data()
    assert_allclose(own @ left / (own @ own), exact_fit(rows, response).coef[-1])
    robust = jaxreg.sandwich(post, rows[:, :2], response)
    ends = np.array(plot.forest(robust).collections[0].get_segments())[..., 0]
    assert_allclose(ends.T, np.array(robust.interval())[:, 1:])
