"""Added columns, moderated variances and robust errors, against the textbook in NumPy."""

import jax
import numpy as np
import pandas as pd
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from oracle import design, exact_fit, regression, slow
from scipy import optimize, special, stats

import jaxreg

X, y = regression(n=30, p=3)
WEIGHTS = np.linspace(0.5, 2, 30) * (np.arange(30) != 4)
CLUSTERS = np.array(list("abcde") * 6)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize("responses", [None, slow(3)])
def test_added_columns_equal_refits(responses):
    close, spanned = X[:, 0] + 1e-6 * np.sin(np.arange(30)), X @ [1, 2, 3]
    Z = np.c_[
        np.arange(30) % 3, 1e8 + np.cos(np.arange(30)), y + 1e-4 * y**2, close, spanned, np.nan * y
    ]
    Y = y if responses is None else np.c_[y, y**3, np.sin(y)]
    scan = jaxreg.added(jaxreg.fit(X, Y, weights=WEIGHTS), X, Y, Z, weights=WEIGHTS)
    coef, se, status = (np.array(a).reshape(-1, 6) for a in (scan.coef, scan.se, scan.status))
    for i, response in enumerate(Y.reshape(30, -1).T):
        for j in range(4):
            exact = exact_fit(np.c_[X, Z[:, j]], response, WEIGHTS)
            assert_allclose([coef[i, j], se[i, j]], [exact.coef[-1], exact.se[-1]], rtol=1e-11)
    assert (status[:, 4:] == [jaxreg.Status.RANK_DEFICIENT, jaxreg.Status.NON_FINITE]).all()
    assert (scan.df == 24).all()


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1, 1e-3, 1e-9])
def test_added_columns_keep_their_digits_on_many_sorted_rows(noise):
    x = np.linspace(3, 6, 30_000)
    y = 2 * x + noise * (RNG.normal(size=len(x)) + np.cos(4 * x))
    Z = np.c_[x + 0.1 * np.sin(4 * x), x**2, np.round(x), x + 1e-7 * RNG.normal(size=len(x))]
    scan = jaxreg.added(jaxreg.fit(x, y), x, y, Z)
    for z, coef, se in zip(Z.T, scan.coef, scan.se, strict=True):
        exact = exact_fit(np.c_[x, z], y)
        assert abs(coef - exact.coef[-1]) < 1e-10 * exact.se[-1] + 1e-12 * abs(exact.coef[-1])
        assert_allclose(se, exact.se[-1], rtol=1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0.5, 0])
def test_moderation_matches_the_moments_of_the_log_variances(spread):
    Y = RNG.normal(size=(30, 200))
    Y = Y / Y.std(0) * np.exp(spread * RNG.normal(size=200))
    Y[0, 7], ok = np.nan, ~np.isin(np.arange(200), (7, 8))
    posts = jaxreg.fit(X, Y, mask=np.tile(np.arange(200) != 8, (30, 1)))
    variances = np.asarray(posts.s)[ok] ** 2
    logs = np.log(variances) - special.digamma(13) + np.log(13)
    df, pooled = np.inf, np.full(198, variances.mean())
    if spread:
        excess = logs.var(ddof=1) - special.polygamma(1, 13)
        df = 2 * optimize.brentq(lambda x: special.polygamma(1, x) - excess, 0.01, 1e6, xtol=1e-14)
        prior = np.exp(logs.mean() + special.digamma(df / 2) - np.log(df / 2))
        pooled = (df * prior + 26 * variances) / (df + 26)
    moderated = jaxreg.moderate(posts)
    t = (posts.t * posts.s[:, None])[ok] / pooled[:, None] ** 0.5
    assert_allclose(moderated.p_values[ok], 2 * stats.t.sf(abs(t), 26 + df), rtol=1e-9)
    assert moderated.status.tolist() == posts.status.tolist()


def textbook(kind=None, clusters=None, lags=None):
    keep = WEIGHTS > 0
    A, b = (design(X) * WEIGHTS[:, None] ** 0.5)[keep], (y * WEIGHTS**0.5)[keep]
    V = np.linalg.inv(A.T @ A)
    e, h = b - A @ V @ A.T @ b, (A @ V * A).sum(1)
    U = A * (e / (1 - h) ** {"HC2": 0.5, "HC3": 1}.get(kind, 0))[:, None]
    pairs = np.eye(29) * (29 / 25 if kind == "HC1" else 1)
    if clusters is not None:
        pairs = (clusters[keep, None] == clusters[keep]) * 5 / 4 * 28 / 25
    if lags:
        pairs = np.maximum(0, 1 - abs(np.subtract.outer(range(29), range(29))) / (lags + 1))
    return V @ U.T @ pairs @ U @ V


@pytest.mark.parametrize(
    "option",
    [{"clusters": CLUSTERS}, *(slow({"kind": f"HC{i}"}) for i in (1, 2, 3)), slow({"lags": 5})],
)
def test_a_sandwich_is_the_textbooks(option):
    post = jaxreg.fit(X, y, weights=WEIGHTS)
    robust = jaxreg.sandwich(post, X, y, weights=WEIGHTS, **option)
    assert_allclose(robust.se, np.diag(textbook(**option)) ** 0.5)
    assert robust.df == (4 if "clusters" in option else 25)


@pytest.mark.slow
def test_answers_take_a_sandwich():
    post, V = jaxreg.fit(X, y, weights=WEIGHTS), textbook(clusters=CLUSTERS)
    robust, A = jaxreg.sandwich(post, X, y, weights=WEIGHTS, clusters=CLUSTERS), design(X[:2])
    assert_allclose(jaxreg.contrast(robust, A).scale_matrix, A @ V @ A.T)
    law = jaxreg.predict_mean(robust, X[:2])
    assert_allclose(law.scale**2, np.diag(A @ V @ A.T))
    gap = stats.t(4, law.loc @ np.array([1.0, -1]), ((A[0] - A[1]) @ V @ (A[0] - A[1])) ** 0.5)
    assert stats.kstest(-np.diff(law.sample(jax.random.key(0), 4000))[:, 0], gap.cdf).pvalue > 1e-3
    f = post.coef[1:] @ np.linalg.solve(V[1:, 1:], post.coef[1:]) / 3
    assert_allclose(jaxreg.f_test(robust).p_value, stats.f.sf(f, 3, 4))
    assert_allclose(jaxreg.summary(robust)["se"], np.diag(V) ** 0.5)
    with pytest.raises(TypeError, match="model of the noise"):
        jaxreg.predict(robust, X)


@pytest.mark.slow
def test_what_a_sandwich_cannot_know_is_refused():
    post = jaxreg.fit(X, y)
    with pytest.raises(jaxreg.FitError, match="two clusters"):
        jaxreg.sandwich(post, X, y, clusters=["a"] * 30)
    masked = np.ma.masked_equal(np.arange(30) % 5, 0)
    for labels in ([None, *CLUSTERS[1:]], [np.nan, *CLUSTERS[1:]], masked):
        with pytest.raises(jaxreg.FitError, match="no cluster"):
            jaxreg.sandwich(post, X, y, clusters=labels)
    with pytest.raises(ValueError, match="at most 2"):
        jaxreg.f_test(jaxreg.sandwich(post, X, y, clusters=np.arange(30) % 3))
    alone = np.c_[X[:, :2], np.arange(30) == 0]
    with pytest.raises(jaxreg.FitError, match="leverage 1"):
        jaxreg.sandwich(jaxreg.fit(alone, y), alone, y)
    own = np.eye(4)[np.arange(30) % 4, 1:]
    robust = jaxreg.sandwich(jaxreg.fit(own, y), own, y, clusters=np.arange(30) % 4)
    assert np.isnan(robust.se).all()


@pytest.mark.slow
def test_rounding_is_not_taken_for_the_spread_of_the_clusters_own_effects(float32):
    labels = np.arange(30) % 3
    own = np.eye(3)[labels, 1:]
    A = np.c_[X[:, 0], own]
    robust = jaxreg.sandwich(jaxreg.fit(A, y), A, y, clusters=labels)
    assert np.isfinite(robust.se).all()
    with pytest.raises(ValueError, match="no spread"):
        jaxreg.f_test(robust, indices=[2, 3])
    within = X[:, 0] - X[:, 0].reshape(10, 3).mean(0)[labels]
    A, close = np.c_[own, within], y + 2e4 * labels
    se = jaxreg.sandwich(jaxreg.fit(A, close), A, close, clusters=labels).se
    assert np.isnan(se).tolist() == [True, True, True, False]


@pytest.mark.slow
def test_a_batch_of_sandwiches_predicts_and_says_which_failed():
    Y = np.c_[y, y**3, np.sin(y)]
    posts = jaxreg.fit(X, Y, weights=WEIGHTS)
    robust, failed = (
        jaxreg.sandwich(posts, X, Y, weights=WEIGHTS, clusters=labels)
        for labels in (CLUSTERS, [None, *CLUSTERS[1:]])
    )
    scale, A = jaxreg.predict_mean(robust, X[:2]).scale, design(X[:2])
    assert_allclose(scale[0] ** 2, np.diag(A @ textbook(clusters=CLUSTERS) @ A.T))
    assert np.isnan(jaxreg.predict_mean(failed, X[:2]).scale).all()
    assert "member 0. A row that counts has no cluster" in str(jaxreg.summary(failed))


@pytest.mark.slow
def test_a_constant_candidate_is_spanned_in_float32(float32):
    scan = jaxreg.added(jaxreg.fit(X, y), X, y, np.full(30, 0.1))
    assert scan.status == jaxreg.Status.RANK_DEFICIENT


@pytest.mark.slow
def test_gradients_with_traced_labels_and_fewer_clusters_than_coefficients():
    @jax.jit
    def answers(X, y, z, labels):
        post = jaxreg.fit(X, y)
        return (
            jaxreg.sandwich(post, X, y, clusters=labels).se.sum() + jaxreg.added(post, X, y, z).t[0]
        )

    labels = 1000 * (np.arange(30) % 3)
    check_grads(lambda *data: answers(*data, labels), (X, y, np.sin(y)), order=1, modes=["rev"])


@pytest.mark.slow
def test_a_formula_by_group_labels_its_table_and_predicts_from_each_group(float32):
    frame = pd.DataFrame(
        {"t": 1.7e9 + 100 * X[:, 0], "y": y, "site": list("nsw") * 9 + ["e", None, "e"]}
    )
    fitted = jaxreg.formula.fit("y ~ t", frame, by="site")
    table, law = fitted.to_frame(), fitted.predict_mean(frame)
    assert table.status.tolist() == ["TOO_FEW_ROWS"] * 2 + ["OK"] * 6
    assert "group 'e'" in str(fitted)
    for site in "nsw":
        rows = (frame.site == site).to_numpy()
        exact = exact_fit(frame.t[rows] - 1.7e9, y[rows])
        assert_allclose(table[table.site == site].se.iloc[1], exact.se[1], rtol=1e-4)
        assert_allclose(law.loc[rows], design(frame.t[rows] - 1.7e9) @ exact.coef, atol=1e-4)
    assert np.isnan(law.loc[-3:]).all()
    draws = fitted.predict_mean(frame.iloc[[0, 0, 1]]).sample(jax.random.key(0), 500)
    assert_allclose(np.corrcoef(draws.T)[0], [1, 1, 0], atol=0.2)
    assert list(fitted) == list("ensw")
    with pytest.raises(KeyError, match="no group 'x'"):
        fitted["x"]
    levels = jaxreg.formula.fit("y ~ t", frame.assign(site=1000 + np.arange(30) % 4 / 8), by="site")
    assert "1000.125" in str(levels)
    with pytest.raises(ValueError, match="did not see"):
        fitted.predict({"t": [0.0], "site": ["x"]})
    with pytest.raises(ValueError, match="other groups"):
        jaxreg.formula.fit("y ~ lag(t)", frame, by="site")


@pytest.mark.slow
def test_a_formulas_sandwich_names_its_clusters():
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=y, w=WEIGHTS, site=CLUSTERS)
    fitted, V = jaxreg.formula.fit("y ~ a + b + c", frame, weights="w"), textbook(clusters=CLUSTERS)
    robust = fitted.sandwich(clusters="site")
    assert_allclose(robust.to_frame().se, np.diag(V) ** 0.5)
    assert_allclose(robust.contrast("a - b").scale_matrix, V[1, 1] + V[2, 2] - 2 * V[1, 2])
    fitted = jaxreg.formula.fit("I(2 * y) ~ a + b + c", frame, weights="w")
    frame.loc[:] = frame.sort_values("a", ignore_index=True)
    with pytest.raises(ValueError, match="changed"):
        fitted.sandwich(clusters="site")
