"""The laws of `sample`, with traced parameters and in both precisions."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import slow
from scipy import special, stats

import jaxreg
from jaxreg._special import gamma_draws, variates

KEY = jax.random.key(0)
COUNT = 100_001
LAWS = {
    "T": (jaxreg.StudentT, stats.t, [0.3, 1, 2.5, 30, 1e7, np.inf]),
    "Gamma": (lambda a: jaxreg.Gamma(a, 1), stats.gamma, [0.2, 0.9, 1, 2.5, 40, 1e5]),
}


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64)])
@pytest.mark.parametrize("family", LAWS)
def test_each_parameter_gets_its_own_law_out_to_the_tails(family, dtype):
    ours, theirs, values = LAWS[family]
    draws = jax.jit(lambda a: ours(a).sample(KEY, COUNT))(np.array(values, dtype))
    u = theirs.cdf(np.asarray(draws, float), values)
    assert draws.dtype == dtype
    assert (stats.kstest(u, "uniform").pvalue > 1e-3).all()
    assert_allclose([(u < 1e-3).sum(0), (u > 1 - 1e-3).sum(0)], 100, atol=40)
    assert_allclose(np.corrcoef(np.c_[u[1:], u[:-1]].T), np.eye(12), atol=0.013)


@pytest.mark.parametrize("bits", [32, 64])
def test_words_become_normals_to_rounding_from_the_centre_to_the_last_tail(bits):
    kind, top = np.finfo(f"float{bits}"), 2**bits - 1
    words = np.random.default_rng(0).integers(top, size=(2, 40), dtype=f"uint{bits}")
    words[0] >>= np.arange(40, dtype=words.dtype) % bits + 1
    words[:, 0] = 0
    got, spare = jax.jit(variates.normal_of)(words.ravel()).reshape(2, -1), bits - kind.nmant - 2
    with mp.workdps(40):
        for j, (first, second) in enumerate(words.T.tolist()):
            uniform = (first + mp.mpf((second >> 1) % 2**spare + 0.5) / 2**spare) / 2**bits
            turn = mp.mpf(2 * (second >> spare + 1) + 1) / 2 ** (kind.nmant + 2)
            angle, radius = turn - (turn > 0.5), mp.sqrt(-2 * mp.log(uniform))
            want = radius * mp.sinpi(angle), radius * mp.cospi(angle) * (-1) ** second
            assert_allclose(np.array(got)[:, j], np.array(want, float), rtol=4 * kind.eps)
    assert stats.norm.sf(float(got[1, 0])) < {32: 1e-12, 64: 1e-22}[bits]


def test_a_keys_gamma_draws_do_not_depend_on_the_rest_of_a_batch():
    draw = jax.jit(jax.vmap(lambda key, a: jaxreg.Gamma(a, 1.0).sample(key, 45)))
    keys, a = jax.random.split(KEY, 4000), np.full(4000, 1.1)
    easy = np.r_[a[:50], 1e9 * a[50:-1], 0.5]  # few retries, and one shape below 1
    draws = np.asarray(draw(keys, a))
    assert_array_equal(draw(keys, easy)[:50], draws[:50])
    assert stats.kstest(draws.ravel(), stats.gamma(1.1).cdf).pvalue > 1e-3
    assert_allclose(np.corrcoef(draws.T), np.eye(45), atol=0.07)


@pytest.mark.slow
def test_a_ratio_survives_where_both_its_gammas_underflow(float32):
    draws = np.asarray(jaxreg.F(0.01, 0.01).sample(KEY, COUNT), float)
    points = np.array([1e-30, 1e-10, 1])
    assert not np.isnan(draws).any()
    assert_allclose(
        (draws[:, None] < points).mean(0),
        special.betainc(0.005, 0.005, points / (1 + points)),
        0.02,
    )


@pytest.mark.slow
def test_a_large_scale_keeps_the_draws_that_would_underflow_without_it(float32):
    draws = np.asarray(jaxreg.Gamma(0.02, 1e-12).sample(KEY, COUNT), float)
    points = np.array([1e-36, 1e-30])
    assert_allclose((draws[:, None] < points).mean(0), special.gammainc(0.02, points / 1e12), 0.04)


def test_a_distribution_works_with_jit_disabled():
    with jax.disable_jit():
        lower, _ = jax.eval_shape(jaxreg.Normal([0.0, 1]).interval)
    assert lower.shape == (2,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "values", "slope"),
    [
        # Of the mean of log|x|, which for T is (log df + ψ(1/2) - ψ(df/2)) / 2.
        ("T", [1.0, 4, np.inf], lambda df: (1 / df - special.polygamma(1, df / 2) / 2) / 2),
        ("Gamma", [0.4, 3, 1e9], lambda a: special.polygamma(1, a)),
    ],
)
def test_the_derivative_of_a_mean_of_draws_is_that_of_the_mean(family, values, slope):
    def mean_log(a):
        return jnp.log(jnp.abs(LAWS[family][0](a).sample(KEY, COUNT))).mean(0).sum()

    values = np.array(values)
    assert_allclose(jax.jit(jax.grad(mean_log))(values), slope(values), rtol=0.03)


def test_a_gamma_draw_moves_with_its_quantile_whatever_the_shape(float32):
    a, q = np.array([[2.0], [2000], [4000], [1e6]]), np.array([0.01, 0.3, 0.9])
    below, at, above = (stats.gamma.ppf(q, a * step) / (a * step) for step in (0.999, 1, 1.001))
    moved = jax.jit(lambda at, a: jax.jvp(gamma_draws._along_quantile, (at, a), (0 * at, a))[1])
    assert_allclose(moved(at, a), (above - below) / 0.002, rtol=3e-3)
