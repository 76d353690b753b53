"""Members of a batch, each response's own rows, and masks of columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracle import exact_fit, regression, relative_error

import jaxreg

X, y = regression()
Y = np.c_[y, np.cos(y), y**2, -y]  # as many as there are coefficients
KEPT = np.array([True, False, True])
HOLED = np.where(KEPT, X, np.nan)


@pytest.mark.parametrize("mapped", [False, True])
def test_members_are_picked_as_from_an_array(mapped):
    posts = jax.vmap(jaxreg.fit, (None, 1))(X, Y) if mapped else jaxreg.fit(X, Y)
    assert len(posts) == len(list(posts)) == 4
    assert relative_error(posts[-3], exact_fit(X, Y[:, 1])) < 1e-12
    for index in (slice(1, 3), [3, 0, 0], np.arange(4) > 2):
        assert_allclose(
            jaxreg.predict(posts[index], X).scale, np.asarray(jaxreg.predict(posts, X).scale)[index]
        )
    for index in (4, -5, [0, 9]):
        with pytest.raises(IndexError):
            posts[index]
    pick = jax.jit(lambda posts, i: posts[i])
    assert_allclose(pick(posts, 2).se, posts.se[2])
    assert not pick(posts, 4).ok
    with pytest.raises(TypeError, match="not a batch"):
        posts[0][0]


def test_a_shared_design_is_stored_once_and_cannot_be_mapped_over():
    def size(result):
        return sum(leaf.size for leaf in jax.tree.leaves(result))

    data = jnp.zeros((200, 50)), jnp.zeros((200, 20_000))
    for route in (
        jaxreg.fit,
        lambda *data: jaxreg.posterior(jaxreg.merge(*[jaxreg.moments(*data)] * 2)),
    ):
        assert size(jax.eval_shape(route, *data)) < 8 * 51 * 20_000
    with pytest.raises(ValueError, match="vmap"):
        jax.vmap(jaxreg.f_test)(jaxreg.fit(X, Y))
    joined = jax.tree.map(
        lambda *leaves: jnp.concatenate(leaves), jaxreg.fit(X, Y), jaxreg.fit(-X, Y)
    )
    with pytest.raises(ValueError, match="stores its design once"):
        jaxreg.predict(joined, X)


def test_the_moments_of_a_fit_know_which_columns_it_left_out():
    own = jaxreg.fit(X, y, columns=KEPT).moments
    merged = jaxreg.merge(own, jaxreg.moments(X, y))
    assert np.isnan(merged.mean).tolist() == [False, True, False, False]
    with pytest.raises(jaxreg.FitError, match="left out column 1"):
        jaxreg.posterior(merged)
    assert_allclose(
        jaxreg.posterior(merged, columns=KEPT).coef[3], exact_fit(X[:, KEPT], y).coef[2]
    )


def test_each_response_may_have_its_own_rows():
    mask, weights = np.random.default_rng(0).random(Y.shape) < 0.8, np.linspace(1, 2, 30)
    rows = {"weights": weights, "mask": mask}
    posts = jaxreg.fit(X, np.where(mask, Y, np.nan), **rows)
    for j in range(4):
        assert relative_error(posts[j], exact_fit(X, Y[:, j], weights * mask[:, j])) < 1e-12
    assert_allclose(jaxreg.influence(posts, X, Y, **rows).leverage.sum(1), 4)
    blocks = [(X[:9], Y[:9], weights[:9], mask[:9]), (X[9:], Y[9:], weights[9:], mask[9:])]
    assert_allclose(jaxreg.fit_blocks(blocks).se, posts.se)


@pytest.mark.parametrize(
    "prior",
    [
        lambda at: jaxreg.Reference(),
        lambda at: jaxreg.GPrior(9),
        lambda at: jaxreg.Conjugate(
            mean=np.arange(4)[at], precision=(np.eye(4) + 0.3)[np.ix_(at, at)], df=2, s=1
        ),
    ],
)
def test_a_column_that_is_out_leaves_the_fit_without_it(prior):
    at = np.array([0, 1, 3])
    post = jaxreg.fit(HOLED, y, columns=KEPT, prior=prior(np.arange(4)))
    want = jaxreg.fit(X[:, KEPT], y, prior=prior(at))
    assert_allclose([post.coef[at], post.se[at]], [want.coef, want.se])
    assert_allclose([post.df, post.log_marginal], [want.df, want.log_marginal])
    assert (post.coef[2], post.se[2]) == (0, 0)
    assert np.isnan(post.p_values[2])
    assert_allclose(jaxreg.predict(post, HOLED).scale, jaxreg.predict(want, X[:, KEPT]).scale)
    assert_allclose(post.log_prob(post.coef, 2.0), want.log_prob(want.coef, 2.0))


def test_inference_counts_only_the_columns_that_are_in():
    def answers(post, X, last):
        tests = jaxreg.f_test(post), jaxreg.f_test(post, indices=range(1, last + 1))
        table = jaxreg.anova(post, terms=[[last], list(range(1, last))])
        cooks = jaxreg.influence(post, X, y).cooks_distance
        return tests, table.df, table.p_value, jaxreg.fit_statistics(post), cooks

    post = jaxreg.fit(HOLED, y, columns=KEPT)
    want = answers(jaxreg.fit(X[:, KEPT], y), X[:, KEPT], 2)
    jax.tree.map(assert_allclose, answers(post, HOLED, 3), want)
    assert "Left out: x2" in str(jaxreg.summary(post))
    assert_allclose(jaxreg.posterior(jaxreg.moments(X, y), columns=KEPT).se, post.se)


@pytest.mark.slow
def test_a_traced_mask_of_columns_has_the_gradient_of_the_smaller_fit():
    def score(X, columns):
        return jaxreg.fit(X, y, columns=columns).log_marginal

    got = jax.vmap(jax.grad(score), (None, 0))(HOLED, np.array([KEPT, [True, False, False]]))
    assert_allclose(got[0][:, KEPT], jax.grad(score)(X[:, KEPT], None))
    assert not got[:, :, 1].any()
    assert not got[1, :, 2].any()


def test_independent_columns_leave_out_the_later_of_a_dependent_set():
    wide = np.c_[X[:, :2], X[:, 0] - X[:, 1], np.full(30, 0.1), X[:, 2]]
    post = jaxreg.fit(wide, y, columns="independent")
    assert post.columns.tolist() == [True, True, False, False, True]
    assert_allclose([post.df, post.s], [26, exact_fit(X, y).s])


@pytest.mark.parametrize("n", [100, 2000])
@pytest.mark.slow
def test_powers_of_a_price_predict_well_in_float32(float32, n):
    rng = np.random.default_rng(0)
    price = rng.uniform(90, 110, n)
    truth, powers = np.sin((price - 100) / 5), np.float32(price[:, None] ** np.arange(1, 6))
    y = truth + 0.1 * rng.normal(size=n)
    with pytest.raises(jaxreg.FitError, match="independent"):
        jaxreg.fit(powers, y)
    post = jaxreg.fit(powers, y, columns="independent")
    assert np.sqrt(np.mean((jaxreg.predict(post, powers).loc - truth) ** 2)) < 0.05


@pytest.mark.parametrize("columns", [[0, 2], [1, 0, 1], "all", np.ones(4, bool)])
def test_columns_must_be_flags(columns):
    with pytest.raises(ValueError, match="True or False for each"):
        jaxreg.fit(X, y, columns=columns)


def test_plain_calls_of_other_lengths_and_names_compile_nothing(caplog):

    jaxreg.summary(jaxreg.fit(*regression(n=33)))
    with jax.log_compiles():
        for n in range(34, 65, 5):
            X, y = regression(n=n)
            jaxreg.summary(jaxreg.fit(pd.DataFrame(X, columns=[f"{c}{n}" for c in "abc"]), y))
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]
