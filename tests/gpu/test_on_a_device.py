"""These skip without a GPU. With one, the rest of the suite runs on it too."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import dataset, exact_fit, relative_error

import jaxreg

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.mark.parametrize("shape", [(200_000, 50, 2), (2000, 600, 24)])
def test_float32_is_accurate_on_a_large_batch(float32, shape):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape) + 50
    y = X.sum(-1) + rng.normal(size=shape[:2])
    posts = jax.vmap(jaxreg.fit)(X, y)
    assert posts.ok.all()
    for i in (0, shape[0] // 2, -1):
        exact = exact_fit(X[i], y[i])
        assert np.abs((posts.coef[i] - exact.coef) / exact.se).max() < 0.05
        assert_allclose(posts.se[i], exact.se, rtol=1e-3)


def test_double_words_survive_the_gpu_compiler():
    X, y = dataset("longley")
    assert relative_error(jaxreg.fit(X, y), exact_fit(X, y)) < 1e-14
