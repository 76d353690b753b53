"""Against mpmath, to a relative error or the effect of 4 ulps in the argument."""

import itertools

import jax
import mpmath as mp
import numpy as np
import pytest
from oracle import slow

import jaxreg
from jaxreg._special import host_tails

pytestmark = pytest.mark.optimised
TAILS = np.array([1e-30, 1e-12, 1e-5, 1e-3, 0.01, 0.02, 0.04, 0.07, 0.12, 0.2, 0.3, 0.45, 0.499])


def beta_lower(a, b, x, y):
    """Gauss's continued fraction for the incomplete beta, which jaxreg does not use."""
    if x > (a + 1) / (a + b + 2):
        return 1 - beta_lower(b, a, y, x)
    c, d = mp.mpf(1), 1 / (1 - (a + b) * x / (a + 1))
    value = d
    for m in itertools.count(1):
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        for term in (even, odd):
            d, c = 1 / (1 + term * d), 1 + term / c
            value *= d * c
        if abs(d * c - 1) < 1e-25:
            return value * x**a * y**b / mp.beta(a, b) / a


def f_law(x, df1, df2):
    """Both tails, and the density of log x."""
    a, b = df1 / 2, df2 / 2
    u, v = a * x / (a * x + b), b / (a * x + b)
    return beta_lower(a, b, u, v), beta_lower(b, a, v, u), u**a * v**b / mp.beta(a, b)


def t_law(x, df):
    inside, outside, height = f_law(x * x, mp.mpf(1), df)
    near, far = outside / 2 + inside, outside / 2
    return (near, far, height) if x > 0 else (far, near, height)


def normal_law(x, loc):
    return mp.ncdf(x - loc), mp.ncdf(loc - x), abs(x) * mp.npdf(x - loc)


def gamma_law(x, a, rate):
    z = x * rate
    height = mp.exp(a * mp.log(z) - z - mp.loggamma(a))
    lower = height / a * mp.hyp1f1(1, a + 1, z, maxterms=10**6)
    return lower, 1 - lower, height


def inverse_gamma_law(x, a, rate):
    lower, upper, height = gamma_law(1 / x, a, rate)
    return upper, lower, height


def plain(distribution, method, points):
    """For a few points of T, this is SciPy."""
    return getattr(distribution, method)(points)


compiled = jax.jit(plain, static_argnums=1)
F_DF = itertools.product([1, 2, 3, 9, 40, 601, 1e4], [1, 2.5, 7, 55, 1e3, 1e6, 1e9])
GAMMAS = [(a, 0.75) for a in (0.5, 1, 2.5, 7, 33, 500.5, 4e4, 5e6)]
FAMILIES = {
    "T": (
        jaxreg.StudentT,
        t_law,
        [(df,) for df in (1, 1.5, 2, 3, 5, 8, 14, 30, 77, 1e3, 1e6, 1e9)],
        1e-12,
    ),
    "Normal": (jaxreg.Normal, normal_law, [(0,)], 1e-12),
    "F": (jaxreg.F, f_law, list(F_DF), 1e-12),
    "Gamma": (jaxreg.Gamma, gamma_law, GAMMAS, 1e-11),
    "InverseGamma": (jaxreg.InverseGamma, inverse_gamma_law, GAMMAS[:5], 1e-11),
}


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("T", plain),
        ("T", compiled),
        ("Normal", plain),
        ("F", plain),
        slow("Gamma", plain),
        slow("InverseGamma", plain),
    ],
)
def test_tails_densities_and_quantiles_equal_mpmath(family, call, dtype):
    build, law, grid, tolerance = FAMILIES[family]
    tolerance = tolerance if dtype == np.float64 else 1e-4
    ulps, tails = 4 * np.finfo(dtype).eps, TAILS if dtype == np.float64 else TAILS[1:]
    q = np.r_[tails, 1 - tails[2:]].astype(dtype)
    for parameters in grid:
        distribution = build(*(np.asarray(value, dtype) for value in parameters))
        roots = np.asarray(call(distribution, "quantile", q))
        points = np.r_[roots, roots[-1:] * 1.001, roots[len(tails)] * dtype(1.01)].astype(dtype)
        methods = ("cdf", "sf", "log_cdf", "log_sf", "log_prob")
        got = np.array([call(distribution, name, points) for name in methods], float).T
        assert roots.dtype == dtype
        for i, (x, (cdf, sf, log_cdf, log_sf, log_prob)) in enumerate(
            zip(points, got, strict=True)
        ):
            with mp.workdps(200 if law is gamma_law else 70):
                lower, upper, height = law(mp.mpf(float(x)), *map(mp.mpf, parameters))
                where = (parameters, x)
                for area, log, want in ((cdf, log_cdf, lower), (sf, log_sf, upper)):
                    allowed = max(tolerance, ulps * height / want)
                    assert want < 1e-35 or abs(area / want - 1) < allowed, where
                    assert abs(log - mp.log(want)) < allowed * max(1, abs(log)), where
                slack = max(tolerance, ulps * height / min(lower, upper)) * max(1, abs(log_prob))
                assert abs(log_prob - mp.log(height / abs(float(x)))) < slack, where
                if i < len(q):
                    assert abs(lower - float(q[i])) / height < tolerance, where


def test_the_p_value_of_a_plain_f_test_equals_mpmath():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(400, 3)), rng.normal(size=400)
    for effect in (0, 0.2, 3, 30):  # the last p-value is too small for a float
        post = jaxreg.fit(X, y + effect * X[:, 0])
        test = jaxreg.f_test(post)
        with mp.workdps(50):
            want = f_law(*(mp.mpf(float(a)) for a in (test.statistic, test.df1, test.df2)))[1]
        np.testing.assert_allclose(test.log_p_value, float(mp.log(want)), rtol=1e-12)
        np.testing.assert_allclose(test.p_value, float(want), rtol=1e-11)


def test_scipys_tails_and_the_compiled_ones_agree():
    rng = np.random.default_rng(0)
    df = np.r_[
        np.tile([2.0, 3, 4, 6], 100), np.ceil(10 ** rng.uniform(0.1, 7, 300)), 1 + rng.random(300)
    ]
    sign, law = rng.choice([-1, 1], 1000), jaxreg.StudentT(df)
    t, q = sign * 10 ** rng.uniform(-12, 1.5, 1000), 0.5 * 10 ** rng.uniform(-40, 0, 1000)
    q = np.where(sign > 0, q, 0.5 + 0.4 * 10 ** rng.uniform(-12, 0, 1000))
    for method, points in (("sf", t), ("log_sf", t), ("quantile", q)):
        np.testing.assert_allclose(plain(law, method, points), compiled(law, method, points), 1e-12)
    df1, f = rng.choice([1.0, 2, 3, 7, 40], 1000), 10 ** rng.uniform(-12, 1.2, 1000)
    log_p = compiled(jaxreg.F(df1, df), "log_sf", f)
    np.testing.assert_allclose(host_tails.f_area(f, df1, df)[0], np.exp(log_p), 1e-12)
    np.testing.assert_allclose(jaxreg.StudentT(1).sf(1e-6), 0.5 - 1e-6 / np.pi, 1e-15)


def test_each_point_may_have_its_own_df():
    df = np.geomspace(1, 1e5, 400)
    together = jaxreg.StudentT(df).quantile(0.9)
    np.testing.assert_allclose(
        together[::57], [jaxreg.StudentT(d).quantile(0.9) for d in df[::57]], rtol=1e-13
    )
    mapped = jax.vmap(lambda d: jaxreg.StudentT(d).quantile(0.9))(df)
    np.testing.assert_allclose(mapped, together, rtol=1e-13)


def test_a_quantile_shared_by_a_batch_is_right():
    cauchy = jaxreg.StudentT(np.ones(400))
    np.testing.assert_allclose(compiled(cauchy, "quantile", 0.75), 1, rtol=1e-14)


def test_tails_go_on_past_the_range_of_a_square():
    cauchy = jaxreg.StudentT(1)
    np.testing.assert_allclose(cauchy.sf(1e200), 1 / np.pi / 1e200, rtol=1e-12)
    np.testing.assert_allclose(cauchy.quantile(1e-250), -1e250 / np.pi, rtol=1e-12)
    np.testing.assert_allclose(cauchy.log_prob(1e200), -np.log(np.pi) - 400 * np.log(10))
    np.testing.assert_allclose(jaxreg.Gamma(1, 1).log_sf(1e5), -1e5, rtol=1e-14)


def test_infinite_df_is_the_normal():
    normal = jaxreg.StudentT(np.inf)
    np.testing.assert_allclose(normal.cdf(-3.0), float(mp.ncdf(-3)), rtol=1e-13)
    np.testing.assert_allclose(normal.log_prob(2.0), -2 - np.log(2 * np.pi) / 2, rtol=1e-14)
    assert normal.variance == 1
    z = np.r_[-30, -7, 0, 7, 19, 21, 45, 1e3, 1e100]
    np.testing.assert_allclose(jaxreg.Normal().log_sf(z), normal.log_sf(z), rtol=1e-12)


@pytest.mark.parametrize(
    ("distribution", "lowest", "call"),
    [
        (jaxreg.StudentT(3), -np.inf, plain),
        (jaxreg.StudentT(3), -np.inf, compiled),
        (jaxreg.Normal(), -np.inf, plain),
        (jaxreg.F(3, 4), 0, plain),
        (jaxreg.Gamma(2, 3), 0, plain),
        (jaxreg.InverseGamma(2, 3), 0, plain),
    ],
)
def test_the_ends_of_the_support(distribution, lowest, call):
    ends = np.array([-np.inf, lowest, np.inf])
    assert call(distribution, "cdf", ends).tolist() == [0, 0, 1]
    assert call(distribution, "sf", ends).tolist() == [1, 1, 0]
    assert call(distribution, "log_sf", ends).tolist() == [0, 0, -np.inf]
    assert call(distribution, "log_prob", ends).tolist() == [-np.inf] * 3
    assert call(distribution, "quantile", np.array([0.0, 1])).tolist() == [lowest, np.inf]
    assert np.isnan(call(distribution, "cdf", ends * np.nan)).all()
