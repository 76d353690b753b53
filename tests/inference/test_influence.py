import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import design, exact_fit, regression

import jaxreg

X, y = regression(n=14, p=2)
WEIGHTS = np.linspace(0.5, 2, 14)
KEEP = np.arange(14) != 3
HOLED = np.where(KEEP[:, None], X, np.nan)
ROWS = {"weights": WEIGHTS, "mask": KEEP}


@pytest.mark.parametrize("intercept", [True, False])
def test_deletion_diagnostics_equal_real_refits(intercept):
    found = jaxreg.influence(jaxreg.fit(HOLED, y, intercept=intercept, **ROWS), HOLED, y, **ROWS)
    whole, A = exact_fit(X, y, WEIGHTS * KEEP, intercept), design(X, intercept)
    for i in (0, 7, 13):
        rest = exact_fit(X, y, WEIGHTS * KEEP * (np.arange(14) != i), intercept)
        h, e, moved = (
            WEIGHTS[i] * A[i] @ whole.V @ A[i],
            y[i] - A[i] @ whole.coef,
            whole.coef - rest.coef,
        )
        scaled = e * np.sqrt(WEIGHTS[i] / (1 - h))
        assert_allclose([found.leverage[i], found.residual[i], found.fitted[i]], [h, e, y[i] - e])
        assert_allclose(
            [found.standardized[i], found.studentized[i]], [scaled / whole.s, scaled / rest.s]
        )
        assert_allclose(
            found.cooks_distance[i],
            moved @ np.linalg.solve(whole.V, moved) / (len(moved) * whole.s**2),
        )
        assert_allclose(found.dffits[i], A[i] @ moved * np.sqrt(WEIGHTS[i] / h) / rest.s)
        assert_allclose(found.dfbetas[i], moved / (rest.s * np.sqrt(np.diag(whole.V))))
    assert found.leverage[3] == 0
    assert np.isnan(found.studentized[3])


@pytest.mark.parametrize(
    "prior", [jaxreg.Reference(), jaxreg.Conjugate(mean=1, precision=2, df=3, s=1)]
)
def test_leave_one_out_equals_real_refits(prior):
    loo = jaxreg.leave_one_out(jaxreg.fit(HOLED, y, prior=prior, **ROWS), HOLED, y, **ROWS)
    for i in (0, 13):
        rest = jaxreg.fit(X, y, prior=prior, weights=WEIGHTS, mask=KEEP & (np.arange(14) != i))
        want = jaxreg.predict(rest, X[[i]], weights=WEIGHTS[i]).log_prob(y[i])
        assert_allclose(loo.log_prob(y)[i], want[0])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_row_of_leverage_one_gives_nan_for_that_row_only(dtype):
    data = np.c_[X, np.arange(14) == 5].astype(dtype), y.astype(dtype)
    post = jaxreg.fit(*data)
    found = jaxreg.influence(post, *data)
    for values in (found.standardized, found.cooks_distance, jaxreg.leave_one_out(post, *data).loc):
        assert np.flatnonzero(~np.isfinite(values)).tolist() == [5]
    assert found.leverage[5] == 1


def test_data_that_are_not_the_fits_are_refused():
    post = jaxreg.fit(X, y, weights=WEIGHTS)
    for data, words in (
        ((X[1:], y[1:]), "14 rows"),
        ((X[:, 0], y), "2 columns"),
        ((X, y), "weights"),
    ):
        with pytest.raises(ValueError, match=words):
            jaxreg.influence(post, *data)
    assert np.isnan(jax.jit(jaxreg.influence)(post, X[1:], y[1:]).leverage).all()


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 3000), (np.float64, 1e9)])
@pytest.mark.parametrize("column", [0, 2], ids=["in X", "in y"])
@pytest.mark.slow
def test_a_gross_outlier_is_measured_against_the_other_rows(column, dtype, size):
    Z = np.c_[X, y].astype(dtype)
    Z[0, column] = size
    data = Z[:, :2], Z[:, 2]
    post, rest, row = jaxreg.fit(*data), exact_fit(Z[1:, :2], Z[1:, 2]), design(Z[:1, :2])[0]
    loc, scale = row @ rest.coef, rest.s * np.sqrt(1 + row @ rest.V @ row)
    loo = jax.device_get(jaxreg.leave_one_out(post, *data))
    assert_allclose([(loo.loc[0] - loc) / scale, loo.scale[0] / scale], [0, 1], atol=0.01)
    assert_allclose(
        jaxreg.influence(post, *data).studentized[0], (Z[0, 2] - loc) / scale, rtol=0.01
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("prior", [jaxreg.Reference(), jaxreg.GPrior(9)])
def test_held_out_or_shuffled_rows_are_refused(prior, dtype):
    X, y = (a.astype(dtype) for a in regression(n=2000, p=2))
    rng = np.random.default_rng(0)
    for _ in range(20):
        fitted, other = rng.permutation(2000).reshape(2, -1)
        post = jaxreg.fit(X[fitted], y[fitted], prior=prior)
        assert np.isfinite(jaxreg.leave_one_out(post, X[fitted[::-1]], y[fitted[::-1]]).loc).all()
        for rows in ((X[other], y[other]), (X[fitted], y[fitted[::-1]])):
            with pytest.raises(ValueError, match="residuals"):
                jaxreg.leave_one_out(post, *rows)


def test_a_column_of_responses_cannot_be_scored_against_every_row():
    Y = y[:, None]
    for law in (jaxreg.leave_one_out(jaxreg.fit(X, Y), X, Y), jaxreg.predict(jaxreg.fit(X, y), X)):
        with pytest.raises(ValueError, match=r"y\.T"):
            law.log_prob(Y)
        assert law.log_prob(Y.T).size == 14


def test_another_response_is_refused():
    with pytest.raises(ValueError, match="residuals"):
        jaxreg.influence(jaxreg.fit(X, y), X, 2 * y)
