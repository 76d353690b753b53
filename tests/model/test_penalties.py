"""Flat, fixed and penalised coefficients, with few columns and with many."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from oracle import (
    awkward_regression,
    design,
    exact_penalised,
    further,
    regression,
    relative_error,
    slow,
)
from scipy import stats

import jaxreg
from jaxreg import Conjugate, Ridge

X, y = regression(n=12, p=3)
WEIGHTS = np.linspace(0.5, 2, 12)
MEAN = np.array([1.0, -1, 0.5, 2])
WIDE = np.random.default_rng(1).normal(2, 1, size=(12, 110))
WIDE_PRECISION = np.r_[0, 0, np.inf, np.linspace(1, 9, 107)]


def random_prior(rng, form, sizes):
    """Its keywords, and a root of its precision."""
    k = len(sizes)
    if form == "diagonal":
        precision = sizes**2 * 10 ** rng.uniform(-9, 9, k) * (rng.random(k) < 0.8)
        return {"precision": precision}, np.diag(precision**0.5)[precision > 0]
    rows = (np.eye(k) + 0.3 * rng.normal(size=(k, k))) * sizes * 10 ** rng.uniform(-2, 2)
    if form == "root":
        return {form: rows[1:]}, rows[1:]
    return {form: rows.T @ rows if form == "precision" else np.linalg.inv(rows.T @ rows)}, rows


@pytest.mark.parametrize("x64", [True, further(False)])
@pytest.mark.parametrize("form", ["diagonal", slow("root"), slow("covariance")])
def test_awkward_data_under_awkward_priors(form, x64):
    rng = np.random.default_rng(0)
    for _ in range(25):
        X, y = awkward_regression(rng, 12, 3, 4 if x64 else 2, 6 if x64 else 2, 3, -2)
        sizes = np.sqrt((design(X) ** 2).mean(0))
        keywords, rows = random_prior(rng, form, sizes)
        shared = {
            "mean": MEAN * y.std() / sizes,
            "df": rng.choice([0, 3, 1e6, np.inf]),
            "s": y.std(),
        }
        want = exact_penalised(X, y, rows, weights=WEIGHTS, **shared)
        with jax.enable_x64(x64):
            post = jaxreg.fit(X, y, weights=WEIGHTS, prior=Conjugate(**keywords, **shared))
            post = jax.tree.map(lambda leaf: np.asarray(leaf, float), post)
        assert post.df == want.df
        assert relative_error(post, want) < (1e-11 if x64 else 0.01)
        assert_allclose(post.log_marginal, want.log_marginal, atol=1e-9 if x64 else 0.05, rtol=1e-6)


def test_a_fixed_coefficient_is_an_offset():
    prior = Conjugate(mean=MEAN, precision=[0, 2, np.inf, 0], df=0.0, s=1.0)
    post = jaxreg.fit(X, y, weights=WEIGHTS, prior=prior)
    rest, free = y - MEAN[2] * X[:, 1], [0, 1, 3]
    want = exact_penalised(X[:, [0, 2]], rest, [[0, 2**0.5, 0]], mean=MEAN[free], weights=WEIGHTS)
    assert_allclose(np.c_[post.coef, post.se][free], np.c_[want.coef, want.se])
    assert_allclose([post.df, post.log_marginal], [want.df, want.log_marginal])
    assert (post.coef[2], post.se[2]) == (MEAN[2], 0)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["precision", further("covariance")])
def test_a_matrix_may_have_flat_and_fixed_rows(form):
    block, matrix = np.array([[2, 0.5], [0.5, 1]]), np.diag([0, 1, np.inf, 1.0])
    diagonal = {"precision": matrix, "covariance": np.diag([np.inf, 1, 0, 1])}[form]
    diagonal[1::2, 1::2] = block if form == "precision" else np.linalg.inv(block)
    post = jaxreg.fit(X, y, prior=Conjugate(**{form: diagonal}, df=2, s=1))
    want = exact_penalised(X[:, [0, 2]], y, np.c_[[0, 0], np.linalg.cholesky(block).T], df=2)
    assert_allclose(
        [*post.coef, post.log_marginal], [*np.insert(want.coef, 2, 0), want.log_marginal]
    )


def test_ridge_matches_names_and_leaves_the_intercept_flat():
    frame = pd.DataFrame(X, columns=list("abc"))
    post = jaxreg.fit(frame, y + 100, prior=Ridge(pd.Series({"c": 9.0, "a": 0, "b": 4})))
    want = exact_penalised(X, y + 100, [[0, 0, 2, 0], [0, 0, 0, 3]])
    assert relative_error(post, want) < 1e-13
    assert_allclose([post.df, post.log_marginal], [10, want.log_marginal])


def dense_evidence(X, y, variances, df=3):
    scale = np.eye(len(y)) + design(X) * variances @ design(X).T
    return stats.multivariate_t(shape=scale, df=df).logpdf(y)


@pytest.mark.parametrize("X", [X, slow(WIDE)], ids=["narrow", "wide"])
def test_the_gradient_in_a_variance_holds_down_to_zero_in_float32(X, float32):
    variances = np.r_[0, 1e-30, 0, 1e-6, np.full(X.shape[1] - 3, 0.01)]

    def evidence(variances):
        return jaxreg.fit(X, y, prior=Conjugate(covariance=variances, df=3, s=1)).log_marginal

    steps = 1e-7 * np.eye(len(variances))[:4]
    want = [
        (dense_evidence(X, y, variances + h) - dense_evidence(X, y, variances)) / 1e-7
        for h in steps
    ]
    assert_allclose(jax.jit(jax.grad(evidence))(variances)[:4], want, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("X", [X, WIDE], ids=["narrow", "wide"])
def test_first_and_second_derivatives(X):
    def answers(X, y, weights, scale):
        precision = jnp.exp(scale * jnp.linspace(-3, 9, X.shape[1] + 1))
        prior = Conjugate(mean=scale, precision=precision, df=3 * scale, s=scale)
        post = jaxreg.fit(X, y, weights=weights, prior=prior)
        return post.log_marginal + post.coef[-1] + post.coef[0] + post.se[1]

    check_grads(jax.jit(answers), (X, y, WEIGHTS, 1.1), order=1, modes=["rev"], eps=1e-5)

    def evidence(scale):
        return jaxreg.fit(
            X, y, prior=Ridge(jnp.exp(scale * jnp.linspace(-3, 9, X.shape[1])))
        ).log_marginal

    check_grads(jax.jit(jax.grad(evidence)), (1.1,), order=1, modes=["fwd"], eps=1e-5)


def test_a_wide_fit_answers_as_the_textbook_does():
    post = jaxreg.fit(WIDE, y, weights=WEIGHTS, prior=Ridge(WIDE_PRECISION))
    free = np.arange(111) != 3
    A, precision = design(WIDE)[:, free], np.r_[0, WIDE_PRECISION][free]
    V = np.linalg.inv(A.T * WEIGHTS @ A + np.diag(precision))
    coef = V @ A.T @ (WEIGHTS * y)
    rss = WEIGHTS @ (y - A @ coef) ** 2 + precision @ coef**2
    assert_allclose(post.coef[free], coef, atol=1e-10)
    assert_allclose(post.se[free], np.sqrt(np.diag(V) * rss / 9))
    assert (post.coef[3], post.se[3], post.df) == (0, 0, 9)
    new = jaxreg.predict_mean(post, WIDE[::-1] + 1)
    rows = design(WIDE[::-1] + 1)[:, free]
    assert_allclose([new.loc, new.scale**2], [rows @ coef, (rows @ V * rows).sum(1) * rss / 9])
    assert max(leaf.size for leaf in jax.tree.leaves(post)) < 111**2


@pytest.mark.slow
@pytest.mark.parametrize("intercept", [True, further(False)])
def test_a_wide_fit_agrees_with_its_own_moments(intercept):
    precision = np.r_[[0.5] * intercept, WIDE_PRECISION]
    prior = Conjugate(mean=0.1 * np.isfinite(precision), precision=precision, df=2, s=1)
    rows = {"weights": WEIGHTS, "mask": np.arange(12) != 11}
    holed, columns = np.where(rows["mask"][:, None], WIDE, np.nan), np.arange(110) != 7
    options = {"intercept": intercept, "columns": columns}
    wide = jaxreg.fit(holed, np.c_[y, y**2], prior=prior, **rows, **options)
    dense = jaxreg.posterior(wide.moments, prior, **options)

    @jax.jit
    def answers(post):
        left_out = jaxreg.leave_one_out(post, holed, np.c_[y, y**2], **rows)
        test = jaxreg.f_test(post)
        own = post.coef, post.se, post.log_marginal, post.beta.scale_matrix
        return *own, left_out.loc, left_out.scale, test.statistic, test.df1

    for got, want in zip(answers(wide), answers(dense), strict=True):
        assert_allclose(got, want, rtol=1e-8, atol=1e-11)
    with pytest.raises(ValueError, match="were fitted"):
        jaxreg.leave_one_out(
            wide, holed[::-1], np.c_[y, y**2][::-1], **{k: v[::-1] for k, v in rows.items()}
        )


@pytest.mark.slow
def test_a_wide_fits_draws_have_its_spread():
    post = jaxreg.fit(WIDE, y, weights=WEIGHTS, prior=Ridge(WIDE_PRECISION))
    rows, key = np.r_[WIDE[:2], np.zeros((1, 110))], jax.random.key(0)
    law = jaxreg.predict_mean(post, rows)
    for draws in (jaxreg.sample(key, post, 4000).beta @ design(rows).T, law.sample(key, 4000)):
        assert stats.kstest(law.cdf(draws), "uniform").pvalue.min() > 1e-3


def test_a_wide_fit_plans_no_square_of_its_columns():
    def evidence(precision, X):
        return jaxreg.fit(X, y, prior=Ridge(precision)).log_marginal

    shapes = [jax.ShapeDtypeStruct(shape, float) for shape in ((50_000,), (12, 50_000))]
    assert "50000x50000" not in jax.jit(jax.grad(evidence)).lower(*shapes).as_text()
    with pytest.raises(ValueError, match="under Ridge or a diagonal"):
        jaxreg.fit(np.zeros((12, 50_000)), y)


@pytest.mark.slow
def test_a_wide_fit_plans_no_copy_of_the_design_for_each_response():
    shapes = [jax.ShapeDtypeStruct(shape, float) for shape in ((100, 50_000), (100, 50))]
    program = jax.jit(lambda X, Y: jaxreg.fit(X, Y, prior=Ridge(1.0))).lower(*shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10 * 8 * 100 * 50_000


@pytest.mark.slow
def test_a_last_layer_with_dead_units_in_float32(float32):
    features = np.maximum(WIDE - 2, 0) * (np.arange(110) % 3 > 0)
    post = jaxreg.fit(features, y, prior=Conjugate(covariance=100.0, df=3, s=1))
    assert_allclose(post.log_marginal, dense_evidence(features, y, 100.0), atol=1e-3)
    with pytest.raises(jaxreg.FitError, match="too vague"):
        jaxreg.fit(features, y, prior=Ridge(1e-12))
    with pytest.raises(jaxreg.FitError, match="flat in 38 directions"):
        jaxreg.fit(features, y, prior=Ridge(np.arange(110) % 3))
    with pytest.raises(jaxreg.FitError, match="flat on columns 0 and 1 of X"):
        jaxreg.fit(features, y, prior=Ridge(np.arange(110) // 2))


def smooth_features(seed):
    """Bumps, which 40 rows can hardly tell apart, and a response that they nearly fit."""
    at, rng = np.linspace(0, 1, 40), np.random.default_rng(seed)
    bumps = np.exp(-(np.subtract.outer(at, np.linspace(0, 1, 120)) ** 2) / rng.uniform(0.01, 0.3))
    return bumps * 10 ** rng.uniform(0, 2, 120), np.sin(6 * at) + 0.01 * rng.normal(size=40)


def by_qr(X, y, precision):
    """A ridge's coefficients, `s` and root of `V`, in float64."""
    Q, R = np.linalg.qr(np.r_[design(X), precision**0.5 * np.eye(X.shape[1] + 1)[1:]])
    coef = np.linalg.solve(R, y @ Q[: len(y)])
    rss = np.sum((y - design(X) @ coef) ** 2) + precision * coef[1:] @ coef[1:]
    return coef, (rss / (len(y) - 1)) ** 0.5, np.linalg.inv(R)


@pytest.mark.slow
def test_smooth_wide_features_under_a_vague_prior_are_right_or_refused(float32):
    for seed in range(10):
        X, y = smooth_features(seed)
        for precision in 10.0 ** np.arange(-2, -7.5, -0.5):
            try:
                post = jaxreg.fit(X, y, prior=Ridge(precision))
            except jaxreg.FitError:
                assert precision < 1e-3
                continue
            coef, s, root = by_qr(X, y, precision)
            line = jaxreg.predict_mean(post, X)
            for loc, scale, rows in (
                (post.coef, post.se, np.eye(121)),
                (line.loc, line.scale, design(X)),
            ):
                want = s * np.linalg.norm(rows @ root, axis=1)
                assert_allclose(scale, want, rtol=0.05)
                assert_allclose((loc - rows @ coef) / want, 0, atol=0.05)


@pytest.mark.slow
def test_a_wide_member_that_overflows_leaves_the_gradient_alone(float32):
    def evidence(scale, precision, weight):
        prior, weights = Ridge(scale * precision), jnp.full(12, scale * weight)
        post = jaxreg.fit(np.tile(WIDE[:, :1], 110), y, weights=weights, prior=prior)
        return post.log_marginal + post.coef[1]

    @jax.jit
    @jax.grad
    def gradient(scale, precisions, weights):
        return jax.vmap(evidence, (None, 0, 0))(scale, precisions, weights)[0]

    beside_a_sound_one = gradient(1.0, np.ones(2), np.ones(2))
    assert np.isfinite(beside_a_sound_one)
    for precision, weight in [
        (1.0, 1e38),
        (1e-2, 1e12),
        *((10.0**-power, 1.0) for power in range(8, 38)),
    ]:
        assert gradient(1.0, np.array([1, precision]), np.array([1, weight])) == beside_a_sound_one
    with jax.enable_x64(True):  # neither changes when the weights and precisions are scaled alike
        assert_allclose(gradient(1.0, np.ones(2), np.ones(2)), 0, atol=1e-11)


@pytest.mark.slow
def test_residuals_far_beyond_a_known_sigma_magnify_rounding(float32):
    close = np.c_[X[:, :2], X[:, 1] + 1e-4 * X[:, 2]]
    A, roots = design(close), WEIGHTS**0.5
    residuals = y - A @ np.linalg.lstsq(A * roots[:, None], y * roots)[0]

    def fit(s):
        prior = Conjugate(mean=MEAN, precision=np.zeros(4), df=np.inf, s=s)
        return jaxreg.fit(close, residuals, weights=WEIGHTS, prior=prior)

    assert fit(1.0).ok
    with pytest.raises(jaxreg.FitError, match="float32"):
        fit(3e-3)


@pytest.mark.parametrize("way", ["one by one", slow("vmap")])
def test_a_sigma_held_far_below_the_residuals_is_right_or_refused(way, float32):
    rng, cases, wanted = np.random.default_rng(0), [], []
    for _ in range(400):
        X, y = awkward_regression(rng, 12, 3, 2, 0, 0, -1)
        A = design(X) * WEIGHTS[:, None] ** 0.5
        precision = (A**2).sum(0) * 10 ** rng.uniform(-9, 1, 4) * (rng.random(4) < 0.5)
        inverse = np.linalg.pinv(np.r_[A, np.diag(precision**0.5)])
        s = y.std() * 10 ** rng.uniform(-5, -2)
        cases.append((X, y, precision, s))
        wanted.append((inverse[:, :12] @ (y * WEIGHTS**0.5), s * np.linalg.norm(inverse, axis=1)))

    def fitted(X, y, precision, s):
        prior = Conjugate(mean=np.zeros(4), precision=precision, df=np.inf, s=s)
        try:
            return jaxreg.fit(X, y, weights=WEIGHTS, prior=prior).coef
        except jaxreg.FitError:
            return np.full(4, np.nan)

    if way == "vmap":
        got = np.array(jax.vmap(fitted)(*map(np.array, zip(*cases, strict=True))))
    else:
        got = np.array([fitted(*case) for case in cases])
    (coef, se), ok = np.swapaxes(wanted, 0, 1), np.isfinite(got).all(1)
    assert ok.mean() > (0.2 if way == "vmap" else 0.6)
    assert (np.abs(got - coef) < 0.05 * se + np.finfo(np.float32).eps * np.abs(coef))[ok].all()


@pytest.mark.slow
def test_the_evidence_holds_where_the_priors_share_of_the_intercept_underflows(float32):
    def evidence(precision):
        prior = Conjugate(mean=MEAN, precision=np.r_[precision, 1, 1, 1], df=3.0, s=1.0)
        return jaxreg.fit(X, y, weights=1e4 * WEIGHTS, prior=prior).log_marginal

    assert_allclose(evidence(1e-35) - evidence(1e-15), np.log(1e-10), atol=1e-3)


@pytest.mark.slow
def test_roots_that_leave_other_combinations_flat_have_no_bayes_factor():
    def fit(*row):
        prior = Conjugate(mean=MEAN, root=np.r_[np.eye(4)[::3], [[0, *row]]], df=0.0, s=1.0)
        return jaxreg.fit(X, y, weights=WEIGHTS, prior=prior)

    difference = fit(1, -1, 0)
    assert np.isfinite(jaxreg.log_bayes_factor(difference, fit(3, -3, 0)))
    with pytest.raises(ValueError, match="same columns"):
        jaxreg.log_bayes_factor(difference, fit(1, 1, 0))
    with pytest.raises(jaxreg.FitError, match=r"Weaken its strongest directions\.$"):
        fit(1e20, -1e20, 0)


def test_concrete_rows_are_summed_outside_the_program():
    X, y = regression(n=29, p=3)
    jaxpr = jax.make_jaxpr(lambda at: jaxreg.fit(X, y, prior=Ridge(at)).log_marginal)(1.0)
    assert "[29" not in str(jaxpr)
    assert "[32" not in str(jaxpr)


@pytest.mark.slow
def test_a_known_sigma_gives_normal_answers():
    post = jaxreg.fit(X, y, prior=Conjugate(precision=0, df=np.inf, s=2))
    A = design(X)
    V = np.linalg.inv(A.T @ A)
    coef, slack = V @ A.T @ y, 1 - (A @ V * A).sum(1)
    assert_allclose(post.p_values, 2 * stats.norm.sf(abs(coef) / (2 * np.diag(V) ** 0.5)))
    want = stats.norm.logpdf((y - A @ coef) / slack, 0, 2 / slack**0.5)
    assert_allclose(jaxreg.leave_one_out(post, X, y).log_prob(y), want)
    assert "inf df" in str(jaxreg.summary(post))
    with pytest.raises(ValueError, match="known"):
        post.sigma.interval()


@pytest.mark.slow
def test_an_inverse_is_accepted_at_every_length_scale_and_a_jitter_is_not(float32):
    X, y = regression(n=12, p=19)
    gaps = np.subtract.outer(*[np.linspace(0, 1, 20)] * 2)
    kernels = np.exp(-0.5 * (gaps / np.geomspace(0.05, 5, 40)[:, None, None]) ** 2) + 1e-4 * np.eye(
        20
    )

    def fit(precision):
        return jaxreg.fit(X, y, prior=Conjugate(precision=precision, df=3, s=1))

    scales = np.eye(12) + design(X) @ kernels @ design(X).T
    want = [stats.multivariate_t(shape=scale, df=3).logpdf(y) for scale in scales]
    assert_allclose([fit(jnp.linalg.inv(K)).log_marginal for K in kernels], want, atol=0.05)
    penalty = np.diff(np.eye(20), 2, axis=0)
    with pytest.raises(jaxreg.FitError, match="root=D"):
        fit(jnp.asarray(100 * penalty.T @ penalty + 1e-5 * np.eye(20)))


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"precision": -1}, "precision must not be negative"),
        ({"covariance": [[1, 1], [0, 1]]}, "covariance must be a symmetric"),
        ({"precision": [[0, 1], [1, 1]]}, "precision must be a symmetric"),
        ({"root": np.ones((3, 2))}, "independent rows"),
        ({"precision": 1, "covariance": 1}, "one of"),
        ({"precision": 1, "df": -1}, "df must"),
        ({"precision": 1, "df": 2}, "Give s="),
    ],
)
def test_a_bad_prior_names_its_parameter(keywords, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Conjugate(**{"df": 0} | keywords)


def test_a_bad_jax_array_fails_the_fit_and_is_named():
    with pytest.raises(jaxreg.FitError, match="precision must not be negative"):
        jaxreg.fit(X, y, prior=Ridge(jnp.array([1, -1, 1.0])))


@pytest.mark.slow
def test_a_bayes_factor_needs_the_same_flat_columns():
    def fit(precision, X=X):
        return jaxreg.fit(X, y, prior=Ridge(np.array(precision, float)))

    smaller = exact_penalised(X[:, :2], y, [[0, 0, 1]]).log_marginal
    want = exact_penalised(X, y, np.eye(4)[2:]).log_marginal - smaller
    assert_allclose(jaxreg.log_bayes_factor(fit([0, 1, 1]), fit([np.inf, 1, 0], X[:, ::-1])), want)
    for other in (fit([1, 0, 1]), fit([1, 1, 1]), fit([0, 1, 1], X * [2, 1, 1])):
        with pytest.raises(ValueError, match="same columns"):
            jaxreg.log_bayes_factor(fit([0, 1, 1]), other)


@pytest.mark.parametrize("way", ["fit", further("merged"), slow("no other row"), slow("wide")])
def test_the_derivative_in_a_weight_of_zero_is_one_sided(way):
    weights = np.zeros(12) if way == "no other row" else WEIGHTS * (np.arange(12) % 6 > 0)
    rows = (WIDE if way == "wide" else X).copy()
    rows[6, 0] = np.nan
    prior = jaxreg.Reference() if way == "fit" else Conjugate(mean=1, precision=2, df=3, s=1)

    @jax.jit
    def answer(weights):
        if way == "merged":
            pieces = (jaxreg.moments(rows[at], y[at], weights=weights[at]) for at in np.s_[:1, 1:])
            post = jaxreg.posterior(jaxreg.merge(*pieces), prior)
        else:
            post = jaxreg.fit(rows, y, weights=weights, prior=prior)
        return post.coef[:2].sum() + (post.se / post.s)[:2].sum()

    gradient = jax.grad(answer)(weights)
    assert_allclose(
        gradient[0], (answer(weights + 1e-8 * np.eye(12)[0]) - answer(weights)) / 1e-8, rtol=1e-4
    )
    assert gradient[6] == 0
