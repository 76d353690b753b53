"""Methods side by side. Most here are formulas, since a fit is slow to compile."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxreg
from jaxreg import Status, plot, simulation

KEY = jax.random.key(0)
ODD = r"_<b>$\nonsense$"
TRUTH = np.array([1.0, 0.25])


def generate(key, spread=1.0):
    return None, TRUTH[:, None] + spread * jaxreg.StudentT(9).sample(key, (2, 6)), TRUTH


def mean(key, r):
    return jaxreg.StudentT(5, r.y.mean(1), r.y.std(1, ddof=1) / 6**0.5)


def shrunk(key, r):
    """It fails where the first value is large, so its successes are no fair sample."""
    coef, se = jnp.where(r.y[0, 0] > 2, jnp.nan, 0.8 * r.y[:, :4].mean(1)), r.y.std(1) / 2
    return types.SimpleNamespace(
        coef=coef, se=se, interval=lambda level: (coef - se, coef + 2 * se)
    )


def coin(key, r):
    """It fails at random, with a reason of its own."""
    law, fails = mean(key, r), jax.random.uniform(key) < 0.2
    status = jnp.where(fails, Status.RANK_DEFICIENT.value, 0)
    return types.SimpleNamespace(coef=law.loc, se=law.scale, interval=law.interval, status=status)


def statistics(key, result, r):
    return {"first": r.y[:, 0], "heads": jax.random.uniform(key) < 0.2}


METHODS = {"mean": mean, ODD: shrunk, "coin": coin}
OPTIONS = {"methods": METHODS, "statistics": statistics, "names": ["a", "b"], "keep": True}


@pytest.fixture(scope="module")
def study():
    return simulation.grid(KEY, generate, 3001, {"spread": [1.0, 2.0]}, block_size=20, **OPTIONS)


def measured(error, se, width, covered, rejected):
    """Each measure, and its value with each replicate left out in turn."""
    n = len(error)

    def means(a):
        return np.r_[a.mean(0)[None], (a.sum(0) - a) / (n - 1)]

    count = np.r_[n, np.full(n, n - 1)][:, None]
    return {
        "bias": means(error),
        "empirical_se": np.sqrt((means(error**2) - means(error) ** 2) * count / (count - 1)),
        "model_se": np.sqrt(means(se**2)),
        "mse": means(error**2),
        "coverage": means(covered),
        "width": means(width),
        "power": means(rejected),
    }


def kept(study, method, ok):
    fields = ("error", "se", "width", "covered", "rejected")
    return measured(*(getattr(study.results, field)[1, ok, method] for field in fields))


def assert_is_the_jackknife(estimate, at, values):
    n = len(values) - 1
    assert_allclose(estimate.value[at], values[0], rtol=1e-9)
    assert_allclose(estimate.mcse[at], values[1:].std(0) * np.sqrt(n - 1), rtol=0.005)
    assert_array_equal(estimate.replicates[at], n)


def test_each_method_is_measured_on_its_own_successes(study):
    ok = study.results.status[1] == Status.OK
    for method in range(3):
        for name, values in kept(study, method, ok[:, method]).items():
            assert_is_the_jackknife(getattr(study, name), (1, method), values)
    failed = (~ok).sum(0)
    assert_array_equal(study.failures[Status.NON_FINITE][1], [0, failed[1], 0])
    assert_array_equal(study.failures[Status.RANK_DEFICIENT][1], [0, 0, failed[2]])
    assert_allclose(failed / 3001, [0, stats.t.sf(0.5, 9), 0.2], atol=0.03)
    first = study.first_failures[Status.NON_FINITE][1]
    assert first.tolist() == [-1, ok[:, 1].argmin(), -1]
    assert study.replay(first[1], condition=1).y[0, 0] > 2


def test_a_difference_is_paired_over_the_successes_of_both(study):
    both = (study.results.status[1, :, 1:] == Status.OK).all(1)
    difference, theirs = study.difference(ODD, "coin"), kept(study, 2, both)
    for name, values in kept(study, 1, both).items():
        assert_is_the_jackknife(getattr(difference, name), 1, values - theirs[name])
    assert_allclose(study.difference("mean", "coin").mse[:2], 0, atol=1e-8)
    assert f"{ODD} minus coin" in str(difference)


@pytest.mark.slow
def test_wild_values_spoil_no_pair_that_lacks_them_and_infinite_ones_count(float32):
    def wild(key, r):
        return jaxreg.Normal(jnp.where(r.y[0, 0] > 2, 1e12, r.y.mean(1)))

    def far(key, result, r):
        return {"far": jnp.where(r.y[1, 0] > 3, jnp.inf, 1), "huge": 1e37 * jnp.abs(r.y[1, 0])}

    methods = {"wild": wild, "shrunk": shrunk}
    study = simulation.run(KEY, generate, 3001, methods=methods, statistics=far, keep=True)
    error = study.results.error[~study.results.status.any(1)].astype(float)
    gaps = error[:, 0] ** 2 - error[:, 1] ** 2
    assert_allclose(study.difference(*methods).mse[:2], [gaps.mean(0), stats.sem(gaps)], 1e-4)
    assert_array_equal(study.statistics["far"].value, np.inf)
    assert_array_equal(study.statistics["far"].replicates, study.power.replicates[:, 0])
    huge = np.nanmean(study.results.statistics["huge"].astype(float), 0)
    assert_allclose(study.statistics["huge"].value, huge, 1e-5)


def test_the_keys_of_methods_and_statistics_are_independent(study):
    assert_allclose(study.statistics["heads"].value, 0.2, atol=0.03)  # even where coin succeeded


def test_tables_show_the_methods_side_by_side(study):
    frame = study.to_frame().set_index(["spread", "measure", "term", "method"])
    assert frame.value[2.0, "first", "b", ODD] == study.statistics["first"].value[1, 1, 1]
    assert frame.failed[1.0, "bias", "a", "coin"] == study.failures[Status.RANK_DEFICIENT][0, 2]
    heading, row = str(study).splitlines()[2:4]
    assert heading.split() == ["spread", "measure", "term", *METHODS]
    assert_allclose(list(map(float, row.split()[3::3])), study.bias.value[0, :, 0], rtol=1e-3)
    assert "coin: " in str(study)
    assert "_<b>" not in study._repr_html_()


def test_a_plot_has_a_line_for_each_method(study):
    plt.switch_backend("agg")
    ax = plot.study(study, "first", coefficient="a")
    heights = [bars[0].get_ydata().astype(float) for bars in ax.containers]
    assert_allclose(np.transpose(heights), study.statistics["first"].value[..., 0])
    assert len(ax.get_legend().get_texts()) == 3
    ax.figure.canvas.draw()  # a name read as mathematics would raise here
    plt.close("all")


def test_a_plot_shows_an_infinite_condition_and_names_each_method_and_case_once(study):
    plt.switch_backend("agg")
    cells = [{"df": df, "share": 1 / df} for df in (3.0, np.inf)]
    ax = plot.study(dataclasses.replace(study, conditions=cells))
    assert [text.get_text() for text in ax.get_xticklabels()] == ["3", "inf"]
    assert all(np.isfinite(bars[0].get_xdata().astype(float)).all() for bars in ax.containers)
    entries = [text.get_text() for text in ax.get_legend().get_texts()]
    assert entries[2:] == ["coin", "share = 0.3333333", "share = 0"]
    plt.close("all")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"methods": {"one": lambda key, r: jaxreg.Normal(r.y[0, 0])}}, r"'one'.*\(1,\).*\(2,\)"),
        ({"methods": {"bare": lambda key, r: r.y}}, "'bare' must return a posterior"),
        ({"methods": {"unary": lambda r: r}}, r"'unary', called as method\(key, replicate\)"),
        ({"methods": {"numpy": lambda key, r: jaxreg.Normal(np.random.rand(2))}}, "NumPy"),
        ({"methods": [mean]}, "dict from names to functions"),
        ({"statistics": lambda key, law, r: {type(law).__name__: 1}}, "same names and shapes"),
        ({"names": ["a"]}, "names must have 2 entries"),
        ({"intercept": False}, "inside the method"),
        ({"static": ["n"]}, "static names 'n'"),
    ],
)
def test_a_mistake_is_explained_before_anything_compiles(options, words, monkeypatch):
    monkeypatch.delattr(simulation._blocks, "_compiled")
    with pytest.raises((TypeError, ValueError), match=words):
        simulation.run(KEY, generate, 10, **{"methods": METHODS} | options)


def test_an_unknown_method_or_failure_is_refused(study):
    with pytest.raises(ValueError, match="no method 'median'"):
        study.difference("mean", "median")
    with pytest.raises(ValueError, match="No replicate failed as NON_FINITE for the method"):
        study.why(Status.NON_FINITE, "mean")
    with pytest.raises(ValueError, match=r"key of \.failures"):
        study.why("NON_FINITE")


@pytest.mark.slow
def test_imprecise_fits_cannot_select_a_methods_replicates(float32):
    def offset(key):
        x = jnp.arange(5.0)
        return x, 1000 + x + 0.01 * jaxreg.Normal().sample(key, 5), [1]

    def by_hand(key, r):
        post = jaxreg.fit(r.X, r.y)
        return jaxreg.StudentT(post.df, post.coef[1], post.se[1])

    # The jit is the harder case, since no fit inside it can raise.
    with pytest.raises(jaxreg.FitError, match=r"IMPRECISE for the method 'slope'.*jax_enable_x64"):
        simulation.run(KEY, offset, 2000, methods={"slope": jax.jit(by_hand)})


def test_a_derived_result_keeps_the_status_of_its_fit():
    def status(X):
        post = jaxreg.fit(X, np.array([1.0, 3, 2, 5]))
        laws = [f(post, [1.0, 2]) for f in (jaxreg.predict, jaxreg.predict_joint)]
        laws += [post.beta, jaxreg.contrast(post, np.eye(2)).marginals]
        return [simulation._methods.read("", law, 0.95, 2).status for law in laws]

    assert jax.jit(status)(np.ones(4)) == [Status.RANK_DEFICIENT] * 4
