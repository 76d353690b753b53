import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import dataset, design, further, regression, slow
from scipy import special

import jaxreg
from jaxreg._inference import enumeration

X, y = regression(n=25, p=5)
y = y + 3 * np.cos(np.arange(25))


def brute_force(X, y, g, log_prior, keep=(), intercept=True):
    n, p = X.shape
    centre, level = X.mean(0) * intercept, y.mean() * intercept
    X, y, df = (X - centre) / X.std(0), y - level, n - intercept
    models = np.array(
        [m for m in itertools.product([False, True], repeat=p) if all(m[j] for j in keep)]
    )
    slopes, weights = np.zeros(models.shape), np.full(len(models), -np.inf)
    for i, model in enumerate(models):
        slopes[i, model], _, rank, _ = np.linalg.lstsq(X[:, model], y, rcond=1e-10)
        if rank == model.sum():
            unexplained = ((y - X @ slopes[i]) ** 2).sum() / (y @ y)
            weights[i] = (
                (df - rank) / 2 * np.log1p(g)
                - df / 2 * np.log1p(g * unexplained)
                + log_prior(rank - len(keep))
            )
    mass = special.softmax(weights)
    return mass @ models, mass @ slopes * g / (1 + g), models[mass.argmax()], np.sort(mass)[::-1]


CASES = {
    "uniform": (X, y, {}, lambda size: 0),
    "Bernoulli": (
        X,
        y,
        {"g": 4.0, "model_prior": jaxreg.Bernoulli(0.2)},
        lambda size: size * np.log(0.25),
    ),
    "beta-binomial, kept": (
        X,
        y,
        {"model_prior": jaxreg.BetaBinomial(1, 2), "keep": [3, 1]},
        lambda size: special.betaln(1 + size, 5 - size),
    ),
    "no intercept": (X, y, {"intercept": False}, lambda size: 0),
    "singular": (np.c_[X[:, :4], X[:, 0] + 0.3 * X[:, 1]], y, {}, lambda size: 0),
    "p > n": (X[:4], y[:4], {}, lambda size: 0),
    "Longley": (*dataset("longley"), {}, lambda size: 0),
    "looped": (*regression(n=20, p=15), {}, lambda size: 0),
}


@pytest.mark.parametrize(
    ("X", "y", "options", "log_prior"),
    [case if name in ("uniform", "singular") else slow(*case) for name, case in CASES.items()],
    ids=CASES,
)
def test_it_equals_fitting_every_model(X, y, options, log_prior):
    average, intercept = jaxreg.all_subsets(X, y, **options), options.get("intercept", True)
    inclusion, slopes, _, mass = brute_force(
        X, y, options.get("g", len(y)), log_prior, options.get("keep", ()), intercept
    )
    assert_allclose(average.inclusion, inclusion, rtol=1e-8)
    assert_allclose(average.coef[intercept:] * X.std(0), slopes, rtol=1e-7)
    assert_allclose(average.probabilities, mass[:10], rtol=1e-8)
    assert_allclose(average.predict_mean(X), design(X, intercept) @ average.coef)
    assert not intercept or np.isclose(average.predict_mean(X).mean(), y.mean())


def test_the_best_model_is_listed_first_and_named():
    average = jaxreg.all_subsets(X, y)
    best = brute_force(X, y, 25, lambda size: 0)[2]
    assert average.models[0].tolist() == best.tolist()
    assert average.table(list("abcde")).notes[0].endswith(" + ".join(np.array(list("abcde"))[best]))


@pytest.mark.parametrize("best", [3, further(100), further(1000)])
def test_the_list_of_best_models_is_kept_up_from_round_to_round(best, monkeypatch):
    monkeypatch.setattr(enumeration, "BRANCHED", 2)
    X, y = regression(n=25, p=9)
    X[:, 8] = X[:, 0] - X[:, 1]
    average = jaxreg.all_subsets(X, y, keep=[4], best=best)
    _, slopes, _, mass = brute_force(X, y, 25, lambda size: 0, [4])
    assert_allclose(average.probabilities, mass[:best], rtol=1e-8)
    assert_allclose(average.coef[1:] * X.std(0), slopes, rtol=1e-7)
    assert len(np.unique(average.models, axis=0)) == min(best, 256)


@pytest.mark.slow
def test_a_long_list_of_best_models_plans_little_memory():
    average = jax.jit(lambda X, y: jaxreg.all_subsets(X, y, best=20_000))
    program = average.lower(*regression(n=40, p=30)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**27


@pytest.mark.slow
def test_longley_works_in_float32(float32):
    X, y = dataset("longley")
    assert_allclose(
        jaxreg.all_subsets(X, y).inclusion, brute_force(X, y, 16, lambda size: 0)[0], atol=1e-4
    )


@pytest.mark.slow
def test_a_failed_response_fails_alone_and_gradients_flow():
    batch = jaxreg.all_subsets(X[:, :2], np.c_[y, 0 * y])
    assert batch.ok.tolist() == [True, False]
    slope = jax.grad(lambda g: jaxreg.all_subsets(X[:, :2], y, g=g).inclusion[0])(9.0)
    ahead, behind = (brute_force(X[:, :2], y, g, lambda size: 0)[0][0] for g in (9.0001, 8.9999))
    assert_allclose(slope, (ahead - behind) / 0.0002, rtol=1e-6)


def test_too_many_models_and_dependent_kept_columns_are_refused():
    with pytest.raises(ValueError, match="2,147,483,648 models"):
        jaxreg.all_subsets(np.ones((40, 31)), np.ones(40))
    with pytest.raises(jaxreg.FitError, match=r"Column 2 .* column 1"):
        jaxreg.all_subsets(X[:, [0, 1, 1]], y, keep=[1, 2])


@pytest.mark.slow
def test_a_column_that_float32_has_flattened_is_not_taken_for_singular(float32):
    with pytest.raises(jaxreg.FitError, match="float32"):
        jaxreg.all_subsets(np.c_[1.7e9 + 100 * X[:, 0], X[:, 1]].astype(np.float32), y)
