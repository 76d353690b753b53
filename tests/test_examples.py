"""Each example against an answer that does not come from jaxreg."""

import importlib
import runpy

import jax
import nbclient
import nbformat
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import ROOT, dataset, design
from scipy import special, stats

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("defaults")]
EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def test_quickstart(capsys):
    runpy.run_path(str(EXAMPLES / "quickstart.py"))
    assert "s = 3.243 on 17 df" in capsys.readouterr().out


def test_cross_check(example):
    assert example("cross_check").main().verdict == "agree"


def test_autoregressive_errors_match_quadrature(example):
    year, flow = dataset("nile")
    A, grid = design(year - 1920), np.linspace(-0.3, 0.99, 200)

    def generalised_least_squares(rho):
        covariance = rho ** abs(year - year.T).astype(int) / (1 - rho**2)
        P = np.linalg.inv(covariance)
        coef = np.linalg.solve(A.T @ P @ A, A.T @ P @ flow)
        log_dets = np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(A.T @ P @ A)[1]
        return -log_dets / 2 - 49 * np.log((flow - A @ coef) @ P @ (flow - A @ coef)), coef[1]

    log_density, slopes = np.transpose([generalised_least_squares(rho) for rho in grid])
    rho, trend = example("autoregressive_errors").main()
    assert abs(rho.mean() - special.softmax(log_density) @ grid) < 0.015
    assert abs(trend.mean() - special.softmax(log_density) @ slopes) < 0.1


def test_the_change_point_matches_the_formula_in_r_squared(example):
    year, flow = dataset("nile")
    r = np.array([np.corrcoef(year[:, 0] >= start, flow)[0, 1] for start in range(1872, 1971)])
    want = special.softmax(-99 / 2 * np.log1p(100 * (1 - r**2)))
    assert_allclose(example("change_point").main(), [0, *want, 0], atol=1e-4)


def test_box_cox_matches_quadrature_in_any_units(example):
    module, (X, y) = example("box_cox"), dataset("stackloss")
    rss = np.linalg.lstsq(design(X), special.boxcox(y[:, None], module.POWERS))[1]
    mass = special.softmax(-17 / 2 * np.log(rss) + 17 / 21 * (module.POWERS - 1) * np.log(y).sum())
    assert_allclose(module.main(), mass @ module.POWERS, atol=1e-3)


def test_the_last_layers_evidence_rises_and_is_the_density_of_y(example):
    start, post, features, y = example("last_layer").main()
    A = design(features)
    want = stats.multivariate_t(
        shape=np.eye(100) + A @ A.T / float(post.prior.precision), df=2
    ).logpdf(y)
    assert post.log_marginal.dtype == np.float32
    assert start + 3 < post.log_marginal == pytest.approx(want, abs=0.01)


def test_thompson_sampling_learns_the_ridge_fit(example):
    post, *history = example("thompson_sampling").main()
    arms, rewards, regret = (np.asarray(array, float) for array in history)
    assert_allclose(
        post.coef, np.linalg.solve(arms.T @ arms + np.eye(3), arms.T @ rewards), rtol=1e-5
    )
    assert regret[-500:].mean() < regret[:50].mean() / 10


def test_only_heteroscedastic_errors_spoil_the_slopes_coverage(example):
    normal, heavy, uneven = example("coverage_study").main().coverage.value[:, 1]
    assert_allclose([normal, heavy], 0.95, atol=0.003)
    assert uneven < 0.8


def test_the_power_curve_is_the_noncentral_t(example):
    study = example("power_curve").main()
    n, effect = np.transpose([list(cell.values()) for cell in study.conditions])
    want = stats.ncf.sf(stats.f.isf(0.05, 1, n - 2), 1, n - 2, effect**2 * n / 4)
    assert (abs(study.power.value[:, 1] - want) < 4 * study.power.mcse[:, 1]).all()


def test_the_trials_three_variances_are_the_textbooks(example):
    study = example("randomised_trial").main()
    r = np.array([[cell["correlation"]] for cell in study.conditions])
    want = np.stack([r**0, 2 * (1 - r), (1 - r**2) * 37 / 36], axis=1) / 10
    assert (abs(study.mse.value - want) < 4 * study.mse.mcse).all()
    assert (abs(study.coverage.value - 0.95) < 4 * study.coverage.mcse).all()


def test_screening_follows_the_truncated_normal(example):
    study, kept = example("screening_paradox").main(), np.arange(11)
    small = stats.truncnorm.var(*stats.norm.interval(0.75))  # of the score of a column left out
    variance = stats.binom.pmf(kept, 10, 0.25) @ ((89 + (10 - kept) * small) / (99 - kept))
    for name, want in {"columns": [10, 2.5], "s²": [1, variance]}.items():
        estimate = study.statistics[name]
        assert (abs(estimate.value - want) <= 4 * estimate.mcse).all()
    assert (abs(study.mse.value[1, 1:] - (1 - 0.75 * small)) < 4 * study.mse.mcse[1, 1:]).all()
    assert_allclose(study.coverage.value + study.power.value, 1, rtol=1e-5)  # the truth is 0
    assert study.statistics["F rejects"].value[1] > 0.4


def test_streamed_rows(example):
    module = example("streamed_rows")
    X, y = map(np.concatenate, zip(*module.blocks(2), strict=True))
    post = module.main(2)
    assert (abs(post.coef - np.linalg.lstsq(design(X), y)[0]) < 0.05 * post.se).all()


def test_the_readmes_picture_can_be_drawn(example, tmp_path):
    example("readme_picture").main(tmp_path / "picture.png")
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "name", ["reference_analysis", "analytic_against_mcmc", "mixed_models", "simulation_study"]
)
def test_the_notebook_runs_and_is_stored_with_its_pictures(name, monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # for the kernel, as in this process
    if cache := jax.config.jax_compilation_cache_dir:
        monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", cache)
    notebook = nbformat.read(EXAMPLES / "notebooks" / f"{name}.ipynb", as_version=4)
    assert "stderr" not in str(notebook)
    stored = str(notebook).count("image/png")
    nbclient.execute(notebook, cwd=EXAMPLES / "notebooks")
    assert str(notebook).count("image/png") == stored > 0
