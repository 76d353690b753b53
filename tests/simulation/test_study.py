import dataclasses
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxreg
from jaxreg import Status, simulation
from jaxreg.simulation import Replicate, _blocks, _plan

KEY = jax.random.key(0)
YEARS = np.arange(2000.0, 2020)
# In place of the fit, where a test does not depend on it. This is far quicker to compile.
MEAN = {"mean": lambda key, made: jaxreg.Normal(made.y.mean() * jnp.ones(2), made.y.std())}


def trend(key, slope=0.05, n=20):
    y = slope * jnp.asarray(YEARS - 2000) + jax.random.normal(key, (20,))
    return Replicate(YEARS, y, [-2000 * slope, slope], mask=jnp.arange(20) < n)


def rare_group(key):
    x_key, y_key = jax.random.split(key)
    return jax.random.bernoulli(x_key, 0.2, (8,)), jax.random.normal(y_key, (8,)), [0, 0]


def within(estimate, want):
    return (np.abs(estimate.value - want) < 4 * estimate.mcse).all()


@pytest.mark.slow
def test_calendar_years_in_float32_follow_sampling_theory(float32):
    study = simulation.grid(KEY, trend, 40_000, {"slope": [0, 0.05, 0.1], "n": [8, 20]})
    slope, n = (np.array([cell[name] for cell in study.conditions]) for name in ("slope", "n"))
    sd, critical = np.sqrt(12 / (n**3 - n)), stats.t.ppf(0.975, n - 2)
    power = stats.nct.sf(critical, n - 2, slope / sd) + stats.nct.sf(critical, n - 2, -slope / sd)
    wanted = {
        "coverage": 0.95,
        "bias": 0,
        "power": power,
        "empirical_se": sd,
        "model_se": sd,
        "mse": sd**2,
    }
    for measure, want in wanted.items():
        assert within(simulation.Estimate(*(a[:, 1] for a in getattr(study, measure))), want), (
            measure
        )
    assert not study.failures
    assert len(study.to_frame()) == 6 * 7 * 2


@pytest.mark.slow
def test_null_p_values_and_calibration_ranks_are_uniform():
    prior = jaxreg.Conjugate(precision=2.0, df=6, s=1)

    def from_prior(key):
        draw_key, noise_key = jax.random.split(key)
        truth = jaxreg.sample(draw_key, jaxreg.posterior(jaxreg.Moments.empty(1), prior))
        x = jnp.arange(5.0)
        return (
            x,
            truth.beta[0] + truth.beta[1] * x + truth.sigma * jax.random.normal(noise_key, (5,)),
            truth.beta,
        )

    def rank(key, post, made):
        return {
            "rank": post.beta.marginals.cdf(made.true_coef)[1],
            "p": jaxreg.f_test(post).p_value,
        }

    ranks = simulation.run(KEY, from_prior, 5000, prior=prior, statistics=rank, keep=True)
    null = simulation.run(KEY, lambda key: trend(key, 0.0), 5000, statistics=rank, keep=True)
    for values in (ranks.results.statistics["rank"], null.results.statistics["p"]):
        assert stats.kstest(values, "uniform").pvalue > 1e-3
    assert within(null.statistics["p"], 0.5)


def test_measures_are_those_of_the_kept_replicates_however_the_work_is_divided():
    study = simulation.run(KEY, rare_group, 1001, keep=True, block_size=37)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(KEY, np.arange(1001))
    x, y, _ = jax.device_get(jax.jit(jax.vmap(rare_group))(keys))
    ok = study.results.status == Status.OK
    assert_array_equal(ok, x.any(1) & ~x.all(1))
    low, high = (y[ok].mean(1, where=group[ok]) for group in (~x, x))
    assert_allclose(study.results.coef[ok], np.c_[low, high - low], atol=1e-13)
    error, se = study.results.error[ok], study.results.se[ok]
    assert study.failures == {Status.RANK_DEFICIENT: (~ok).sum()}
    assert_allclose(study.bias[:2], [error.mean(0), stats.sem(error)])
    assert_allclose(study.mse[:2], [(error**2).mean(0), stats.sem(error**2)])
    assert_allclose(study.empirical_se.value, error.std(0, ddof=1))
    assert_allclose(study.model_se.value, np.sqrt((se**2).mean(0)))
    assert "failed as RANK_DEFICIENT" in str(study)
    assert not study.replay(study.first_failures[Status.RANK_DEFICIENT]).X.any()
    i = int(np.flatnonzero(ok)[-1])
    assert_allclose(jaxreg.fit(*study.replay(i)[:2]).coef, study.results.coef[i])


@pytest.mark.slow
def test_float32_sums_do_not_drift_over_many_blocks(float32):
    def offset(key, post, made):
        return {"far": 4096 + jax.random.uniform(key)}

    options = {"methods": MEAN, "statistics": offset, "block_size": 100, "keep": True}
    study = simulation.run(KEY, trend, 200_000, **options)
    assert_allclose(
        study.statistics["far"].value, study.results.statistics["far"].mean(dtype=float), rtol=1e-9
    )


@pytest.mark.slow
def test_numeric_conditions_share_one_trace_and_others_do_not():
    traced = []

    def generate(key, slope, label):
        traced.append(label)
        return trend(key, slope)

    simulation.grid(KEY, generate, 10, {"slope": [0, 0.1], "label": ["a"]}, methods=MEAN)
    few, traced[:] = len(traced), []
    conditions = {"slope": np.linspace(0, 1, 9), "label": ["a", "b"]}
    study = simulation.grid(KEY, generate, 10, conditions, methods=MEAN)
    assert 0 < traced.count("a") <= few
    assert 0 < traced.count("b") <= few
    assert study.power.value.shape == (18, 1, 2)


@pytest.mark.slow
def test_a_changed_closure_is_noticed():
    noise = np.ones(20)

    def generate(key):
        return YEARS, jnp.asarray(noise) * jax.random.normal(key, (20,)), [0, 0]

    before = simulation.run(KEY, generate, 100, methods=MEAN).width.value
    noise = 2 * noise
    assert_allclose(simulation.run(KEY, generate, 100, methods=MEAN).width.value, 2 * before)


def test_an_interrupt_gives_back_the_work_done(monkeypatch):
    parts = _blocks.Program.parts

    def interrupted(self, condition):
        yield next(parts(self, condition))
        raise KeyboardInterrupt

    monkeypatch.setattr(_blocks.Program, "parts", interrupted)
    study = simulation.run(KEY, trend, 10**7, methods=MEAN, block_size=50, keep=True)
    assert study.interrupted
    assert 0 < study.replicates == len(study.results.coef) < 10**7
    assert_allclose(study.bias.value, study.results.error.mean(0))
    assert "Interrupted" in str(study)
    uneven = dataclasses.replace(study, replicates=np.array([5, 0]), conditions=[{}, {}])
    assert uneven._title().startswith("up to 5 replicates")


@pytest.mark.parametrize(
    ("generate", "words"),
    [
        (lambda key: (YEARS, YEARS), "Got tuple of length 2"),
        (lambda key: (YEARS, YEARS, [1]), "k = 2, with the intercept first"),
        (lambda key: (YEARS, YEARS[1:], [0, 1]), "must return .* a row for each"),
        (lambda key: (0 * YEARS, YEARS, [0, 1]), "Every replicate failed.* is zero"),
    ],
)
def test_a_bad_generator_is_explained(generate, words):
    with pytest.raises((TypeError, ValueError), match=words):
        simulation.run(KEY, generate, 10)


@pytest.mark.parametrize(
    "rows", [jnp.ones, np.arange, lambda n: jnp.ones(9)[:n], lambda n: YEARS[:n]]
)
def test_a_traced_condition_used_as_a_shape_points_to_static(rows):
    def generate(key, slope, n):
        return rows(n), rows(n), [0, slope]

    with pytest.raises(TypeError, match=r"static=\['n'\].*mask="):
        simulation.grid(KEY, generate, 10, {"slope": [0.5], "n": [5]})


def test_a_static_condition_is_a_python_number_that_sets_the_size():
    def generate(key, n):
        assert type(n) is int
        return None, jaxreg.Normal().sample(key, n), [0, 0]

    study = simulation.grid(
        KEY, generate, 4000, {"n": np.array([4, 400])}, static="n", methods=MEAN
    )
    assert within(study.empirical_se, np.array([0.5, 0.05])[:, None, None])


@pytest.mark.slow
def test_blocks_shrink_to_suit_a_hungry_statistic(monkeypatch):
    def statistics(key, post, made):
        return {"spread": jaxreg.Normal().sample(key, 20_000).std()}

    memory = []
    budget = _plan.budget_of(jax.devices()[:1])._replace(threads=1)
    monkeypatch.setattr(_blocks, "budget_of", lambda devices: budget)
    monkeypatch.setattr(_blocks, "threads_for", lambda call, _: memory.append(call) or 1)
    simulation.run(KEY, trend, 500, methods=MEAN, statistics=statistics, devices=jax.devices()[:1])
    assert 4 * _plan.MB < memory[0].memory_analysis().temp_size_in_bytes < 32 * _plan.MB


def test_blocks_are_even_and_within_their_bounds():
    for row in np.exp(np.random.default_rng(0).uniform(0, [12, 3.5, 21, 3], (2000, 4))):
        size, turns, replicates, threads = map(int, row)
        plan = _plan.evened(_plan.Plan(size, turns), replicates, threads)
        assert 1 <= plan.size <= size
        assert 1 <= plan.turns <= turns
        calls, spare = -(-replicates // math.prod(plan)), -replicates % math.prod(plan)
        assert spare <= max(replicates / 32, calls * plan.turns)  # or under one a block


@pytest.mark.parametrize(
    "noise",
    [
        lambda key, rng: rng.normal(size=20),
        lambda key, rng: jax.random.normal(key, (20,)) + rng.normal(size=20),
        lambda key, rng: jax.random.normal(key, (20,)) * float(rng.random()),
        lambda key, rng: jax.jit(lambda key: jax.random.normal(key, (20,)) + rng.random(20))(key),
        lambda key, rng: np.random.default_rng(0).normal(size=20),
        lambda key, rng: jax.random.normal(key, (999, 20))[int(rng.integers(999))],
    ],
)
def test_randomness_from_anywhere_but_the_key_is_refused(noise):
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match=r"jax\.random"):
        simulation.run(KEY, lambda key: (YEARS, noise(key, rng), [0, 0]), 8, methods=MEAN)


def test_jit_does_not_hide_randomness_from_numpy():
    rng = np.random.default_rng(0)
    generate = jax.jit(lambda key: (YEARS, trend(key).y + rng.normal(size=20), [0, 0]))
    with pytest.raises(ValueError, match="NumPy"):
        simulation.run(KEY, generate, 8, methods=MEAN)


@pytest.mark.slow
def test_a_replay_has_the_settings_of_its_study_and_explains_a_bad_condition():
    def generate(key, spread):
        return None, jaxreg.Normal(0, spread).sample(key, 4), [0, 0]

    with jax.enable_x64(False), jax.threefry_partitionable(False):
        study = simulation.grid(KEY, generate, 50, {"spread": [1.0, 0.0]}, methods=MEAN, keep=True)
    assert_allclose(np.asarray(study.replay(3).y).mean(), study.results.coef[0, 3], rtol=1e-5)
    assert "positive, finite scale" in str(study)
    with pytest.raises(ValueError, match="condition has 2"):
        study.replay(3, condition=2)


def test_a_large_fixed_design_is_part_of_the_program_and_a_repeat_is_not_compiled(caplog):
    Z = np.random.default_rng(0).normal(size=(100, 3))

    def model_se(X):
        return simulation.run(
            KEY, lambda key: (X, jax.random.normal(key, (100,)), np.zeros(4)), 50
        ).model_se.value[1:]

    assert_allclose(model_se(Z) / model_se(100 * Z), 100)
    with jax.log_compiles():
        model_se(Z.copy())
    assert not [r for r in caplog.records if "Finished XLA compilation" in r.getMessage()]


def test_imprecise_replicates_cannot_select_the_rest(float32):
    def generate(key, noise):
        x = jnp.arange(5.0)
        return x, 1000 + x + noise * jax.random.normal(key, (5,)), [1000, 1]

    with pytest.raises(jaxreg.FitError, match=r"would bias.*jax_enable_x64"):
        simulation.grid(KEY, generate, 20_000, {"noise": [1.0, 0.01]})
    study = simulation.grid(KEY, generate, 20_000, {"noise": [0.1]})
    assert within(study.coverage, 0.95)


def test_an_undefined_statistic_is_left_out_of_its_own_mean_alone():
    def statistics(key, post, made):
        return {
            "rare": jnp.where(jax.random.uniform(key) < 0.02, 1e6 + post.s, jnp.nan),
            "s": post.s,
        }

    study = simulation.run(KEY, trend, 2000, statistics=statistics, keep=True, block_size=10)
    rare = study.results.statistics["rare"]
    rare = rare[~np.isnan(rare)]
    assert_allclose(study.statistics["rare"], [rare.mean(), stats.sem(rare)])
    assert pickle.loads(pickle.dumps(study.statistics))["rare"].replicates == len(rare)
    assert study.statistics["s"].replicates == study.coverage.replicates[0] == 2000
    assert study.to_frame().set_index("measure").replicates["rare"] == len(rare)


@pytest.mark.slow
def test_a_changed_callback_is_noticed():
    def width(unit):
        def generate(key):
            noise = jax.random.normal(key, (20,))
            y = jax.pure_callback(lambda a: unit * a, noise, noise, vmap_method="expand_dims")
            return YEARS, y, [0, 0]

        return simulation.run(
            KEY, generate, 10, methods=MEAN, devices=jax.devices()[:1]
        ).width.value

    assert_allclose(width(3.0), 3 * width(1.0))
