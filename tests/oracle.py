"""Right answers from outside jaxreg, and data to ask them of."""

from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


class Exact(NamedTuple):
    coef: np.ndarray
    se: np.ndarray
    s: float
    df: int
    V: np.ndarray
    log_marginal: float


def exact_fit(X, y, weights=None, intercept=True):
    """The textbook formulas in 150 digits."""
    w = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    A = design(X, intercept)[w > 0]
    y, w = np.asarray(y, float)[w > 0], w[w > 0]
    n, k = A.shape
    with mp.workdps(150):
        roots = [mp.sqrt(value) for value in w.tolist()]
        columns = [[r * v for r, v in zip(roots, c.tolist(), strict=True)] for c in [*A.T, y]]
        norms = [mp.sqrt(mp.fdot(c, c)) for c in columns]
        pairs = list(zip(columns, norms, strict=True))
        gram = mp.matrix([[mp.fdot(a, b) / (u * v) for a, u in pairs] for b, v in pairs])
        inverse = mp.inverse(gram[:k, :k])
        b = inverse * gram[:k, k]
        rss = (1 - (gram[k, :k] * b)[0]) * norms[k] ** 2
        s, half = mp.sqrt(rss / (n - k)), mp.mpf(n - k) / 2
        log_det = mp.log(mp.det(gram[:k, :k])) + 2 * mp.fsum(map(mp.log, norms[:k]))
        evidence = mp.loggamma(half) - half * mp.log(mp.pi * rss) - log_det / 2
        return Exact(
            coef=np.array([b[j] * norms[k] / norms[j] for j in range(k)], float),
            se=np.array([s * mp.sqrt(inverse[j, j]) / norms[j] for j in range(k)], float),
            s=float(s),
            df=n - k,
            V=np.array(
                [[inverse[i, j] / (norms[i] * norms[j]) for j in range(k)] for i in range(k)], float
            ),
            log_marginal=float(evidence + mp.fsum(map(mp.log, roots))),
        )


def design(X, intercept=True):
    X = np.asarray(X, float)
    X = X[:, None] if X.ndim == 1 else X
    return np.column_stack([np.ones(len(X)), X]) if intercept else X


def relative_error(post, exact):
    """The worst of coef (against itself or its se), se and s."""
    scale = np.maximum(np.abs(exact.coef), exact.se)
    errors = [(post.coef - exact.coef) / scale, post.se / exact.se - 1, [post.s / exact.s - 1]]
    return np.abs(np.concatenate(errors)).max()


def regression(seed=0, n=30, p=3):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + rng.normal(size=p)
    return X, 1 + X @ rng.normal(size=p) + rng.normal(size=n)


def awkward_regression(rng, n, p, most_condition=8, most_offset=6, most_scale=8, least_noise=-8):
    """Conditioning, offsets, scales, ties and noise drawn over many orders of magnitude."""

    def power(low, high, size=None):
        return 10.0 ** (rng.uniform(low, high, size) * (rng.random() < 0.6))

    rotation = np.linalg.qr(rng.normal(size=(p, p)))[0]
    X = rng.normal(size=(n, p)) * np.geomspace(1, 1 / power(0, most_condition), p) @ rotation
    if p and n > 20 and rng.random() < 0.3:
        X[:, 0] = 0.1 * rng.permutation(np.arange(n) % rng.integers(2, 5))
    signal = X @ (rng.normal(size=p) * (rng.random(p) < 0.8))
    y = signal + power(least_noise, 1) * rng.normal(size=n) + power(0, most_offset / 2) - 1
    X = (X + power(0, most_offset, p) - 1) * power(-most_scale, most_scale, p)
    return X, y * power(-most_scale, most_scale)


def further(*values):
    """One more shape or option, for code that another case of the test already runs."""
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.further])


def slow(*values):
    """One case of a parametrised test, for the slow tier."""
    return pytest.param(*values, marks=pytest.mark.slow)


def dataset(name):
    """The predictors and the response, which comes first in the file."""
    table = np.loadtxt(ROOT / "examples" / "data" / f"{name}.csv", delimiter=",", skiprows=1)
    return table[:, 1:], table[:, 0]


def exact_penalised(X, y, rows, *, mean=0.0, df=0.0, s=1.0, weights=None, intercept=True):
    """In 60 digits, under the prior precision `rows' rows`. The prior counts as so many rows."""
    w = np.ones(len(y)) if weights is None else np.asarray(weights, float)
    A = design(X, intercept)[w > 0]
    (n, k), r, y, w = A.shape, len(rows), np.asarray(y, float)[w > 0], w[w > 0]
    with mp.workdps(60):
        A, y, W, m = mp.matrix(A), mp.matrix(y), mp.diag(w.tolist()), mp.matrix(mean + np.zeros(k))
        D = mp.matrix(rows) if r else mp.zeros(1, k)
        P = A.T * W * A + D.T * D
        V = mp.inverse(P)
        b = V * (A.T * (W * y) + D.T * (D * m))
        misfit = ((y - A * b).T * W * (y - A * b))[0] + mp.norm(D * (b - m)) ** 2
        free, d, s = mp.mpf(n + r - k), mp.mpf(df), mp.mpf(s)
        evidence = (mp.log((mp.det(D * D.T) if r else 1) / mp.det(P)) + mp.fsum(map(mp.log, w))) / 2
        if df == np.inf:
            evidence -= free / 2 * mp.log(2 * mp.pi * s**2) + misfit / s**2 / 2
        else:
            total, half = misfit + d * s**2, (free + d) / 2
            evidence += mp.loggamma(half) - half * mp.log(total) - free / 2 * mp.log(mp.pi)
            evidence += d / 2 * mp.log(d * s**2) - mp.loggamma(d / 2) if df else 0
            s = mp.sqrt(total / (free + d))
        V = np.array(V.tolist(), float)
        coef, se = np.array(b.tolist(), float)[:, 0], float(s) * np.sqrt(np.diag(V))
        return Exact(coef, se, float(s), float(free + d), V, float(evidence))
