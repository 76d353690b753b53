"""Every answer under jit, vmap and grad, and on a batch as large as k with a failed member."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from oracle import regression

import jaxreg

X, y = regression(n=12, p=2)
Y = np.c_[y, np.cos(y), y * np.nan]
NEW = X[:3] + 1
ANSWERS = {
    "predict": lambda post, y: jaxreg.predict(post, NEW, weights=[1, 2, 3]).interval(),
    "predict_mean": lambda post, y: jaxreg.predict_mean(post, NEW).scale,
    "predict_joint": lambda post, y: jaxreg.predict_joint(post, NEW).log_prob(np.ones(3)),
    "contrast": lambda post, y: jaxreg.contrast(post, np.tri(3)).covariance,
    "f_test": lambda post, y: jaxreg.f_test(post, indices=[0, 2]).p_value,
    "anova": lambda post, y: jaxreg.anova(post, terms=[[2], [1]]).statistic,
    "fit_statistics": lambda post, y: jaxreg.fit_statistics(post),
    "log_likelihood": lambda post, y: jaxreg.log_likelihood(post, np.ones(3), 2.0),
    "influence": lambda post, y: jaxreg.influence(post, X, y),
    "leave_one_out": lambda post, y: jaxreg.leave_one_out(post, X, y).scale,
}
EACH = pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)


@EACH
def test_a_batch_answers_as_its_members_do(answer):
    batch, one = answer(jaxreg.fit(X, Y), Y), answer(jaxreg.fit(X, Y[:, 1]), Y[:, 1])
    for members, want in zip(jax.tree.leaves(batch), jax.tree.leaves(one), strict=True):
        assert_allclose(members[1], want)
        assert np.isnan(members[2]).all()


@EACH
@pytest.mark.slow
def test_gradients_match_finite_differences(answer):
    check_grads(
        lambda y: answer(jaxreg.fit(X, y), y), (jnp.asarray(y),), order=1, modes=["rev"], eps=1e-6
    )


def test_draws_have_the_batch_after_their_own_shape_and_can_be_differentiated():
    key = jax.random.key(0)
    draws = jaxreg.sample(key, jaxreg.fit(X, Y), (5,))
    assert (draws.beta.shape, draws.sigma.shape) == ((5, 3, 3), (5, 3))
    assert np.isnan(draws.beta).any((0, 2)).tolist() == [False, False, True]
    check_grads(lambda y: jaxreg.sample(key, jaxreg.fit(X, y), 2), (jnp.asarray(y),), 1, ["rev"])


def test_a_failed_member_leaves_the_gradient_in_shared_rows_alone():
    def score(rows, Y):
        return jnp.nansum(jaxreg.predict(jaxreg.fit(X, Y), rows).log_prob(1.0))

    assert_allclose(jax.grad(score)(NEW, Y), jax.grad(score)(NEW, Y[:, :2]))


@pytest.mark.slow
def test_an_exact_member_and_a_missing_new_row_leave_gradients_finite():
    def score(X):
        posts = jaxreg.fit(X, np.c_[y, 0 * y])
        tests = jaxreg.f_test(posts).p_value, jaxreg.anova(posts).p_value
        answers = (
            posts.t,
            *tests,
            jaxreg.fit_statistics(posts).r2,
            jaxreg.predict(posts, [[1, 2], [np.nan, 0]]).loc,
        )
        return sum(answer.ravel()[0] for answer in answers)

    assert np.isfinite(jax.grad(score)(X)).all()


@pytest.mark.parametrize(
    "answer",
    [
        lambda X, y: jaxreg.sandwich(jaxreg.fit(X, y), X, y),
        lambda X, y: jaxreg.added(jaxreg.fit(X, y), X, y, X**2),
        lambda X, y: jaxreg.fit_rolling(X, y, 8),
    ],
)
def test_a_batch_on_host_rows_keeps_its_shapes_under_a_derivative(float32, answer):
    def batch(Y):
        return jax.vmap(lambda y: answer(X, y))(Y)

    Y = np.stack([y, y]).astype(np.float32)
    wanted, found = map(
        jax.eval_shape, (batch, lambda Y: jax.vjp(batch, Y)[0]), (Y, Y), strict=True
    )
    assert [a.shape for a in jax.tree.leaves(found)] == [a.shape for a in jax.tree.leaves(wanted)]
