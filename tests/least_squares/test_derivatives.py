import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from oracle import dataset, exact_fit, further, regression

import jaxreg

X, y = regression(n=12, p=2)
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, 12)
ORTHOGONAL = np.array([[1.0, 1], [1, -1], [-1, 1], [-1, -1]] * 3)
SORTED_DUMMY = np.c_[X[:, 0], np.arange(12) >= 9]


def results(post):
    return (
        post.coef,
        post.se,
        post.s,
        post.log_marginal,
        post.beta.scale_matrix,
        post.moments.covariance,
    )


def whole(X, y, w, intercept):
    return results(jaxreg.fit(X, y, weights=w, intercept=intercept))


def in_pieces(X, y, w, intercept):
    halves = jax.vmap(jaxreg.moments)(X.reshape(2, 6, 2), y.reshape(2, 6), weights=w.reshape(2, 6))
    pieces = [jax.tree.map(lambda leaf, i=i: leaf[i], halves) for i in (0, 1)]
    return results(jaxreg.posterior(jaxreg.merge(*pieces), intercept=intercept))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "intercept", "modes"),
    [
        (whole, True, ["rev"]),
        (in_pieces, False, ["fwd"]),
        *(further(r, i, ["fwd", "rev"]) for r in (whole, in_pieces) for i in (True, False)),
    ],
)
def test_second_derivatives_match_finite_differences(route, intercept, modes):
    function = jax.jit(lambda *data: route(*data, intercept))
    for X_, w in ((X, WEIGHTS), (ORTHOGONAL, np.ones(12)), (SORTED_DUMMY, WEIGHTS)):
        check_grads(function, (X_, y, w), order=2, modes=modes, eps=1e-5)


@pytest.mark.slow
def test_derivatives_hold_on_an_ill_conditioned_design():
    rng = np.random.default_rng(0)
    close = np.c_[X[:, 0], X[:, 0] + 1e-7 * X[:, 1]]
    dw, step = rng.normal(size=12), 1e-6
    ahead, behind = (exact_fit(close, y, WEIGHTS + sign * step * dw) for sign in (1, -1))
    tangent = jax.jvp(lambda w: jaxreg.fit(close, y, weights=w), (WEIGHTS,), (dw,))[1]
    assert_allclose(tangent.coef, (ahead.coef - behind.coef) / (2 * step), rtol=1e-6)
    assert_allclose(tangent.se, (ahead.se - behind.se) / (2 * step), rtol=1e-6)


@pytest.mark.slow
def test_the_jacobian_of_the_coefficients_on_longley_is_the_pseudoinverse():
    X, y = dataset("longley")
    jacobian = jax.jacrev(lambda y: jaxreg.fit(X, y).coef)(y)
    assert_allclose(jacobian.T, [exact_fit(X, row).coef for row in np.eye(16)], rtol=1e-10)


def test_a_masked_nan_is_out_of_the_gradient():
    keep = np.arange(12) != 2
    holed = np.where(keep[:, None], X, np.nan)
    got = jax.grad(lambda X: jaxreg.fit(X, y, mask=keep).se[1])(holed)
    assert_allclose(got[keep], jax.grad(lambda X: jaxreg.fit(X, y[keep]).se[1])(X[keep]))
    assert (got[2] == 0).all()


@pytest.mark.slow
def test_failed_members_leave_a_shared_gradient_alone():
    designs = np.stack([X, 0 * X, X * np.nan, X[:, [0, 0]], np.c_[X[:, 0], y]])

    def score(shift, designs):
        posts = jax.vmap(lambda X: jaxreg.fit(X * shift, y + shift))(designs)
        return jax.nn.logsumexp(posts.log_marginal) + jnp.nansum(posts.p_values)

    # The design's own NaN would reach `shift` through the product above, so add it there instead.
    finite = np.delete(designs, 2, axis=0)
    assert_allclose(jax.grad(score)(1.5, finite), jax.grad(score)(1.5, designs[:1]))
    gradient = jax.grad(lambda y: jnp.nansum(jax.vmap(jaxreg.fit, (0, None))(designs, y).t))(y)
    assert_allclose(gradient, jax.grad(lambda y: jaxreg.fit(X, y).t.sum())(y))


def test_a_failed_fit_has_a_zero_gradient_and_does_not_raise_outside_jit():
    value, gradient = jax.value_and_grad(lambda y: jaxreg.fit(X[:, [0, 0]], y).log_marginal)(y)
    assert value == -np.inf
    assert (gradient == 0).all()
