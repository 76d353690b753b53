"""Coefficients, standard errors and s, as a careful user would write them by hand."""

import jax.numpy as jnp
import numba
import numpy as np
import statsmodels.api as sm
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular


def with_ones(X, xp=jnp):
    return xp.concatenate([xp.ones_like(X[..., :1]), X], axis=-1)


def qr(X, y):
    """R alone, of `[1 X y]`: quicker than forming Q."""
    R = jnp.linalg.qr(jnp.column_stack([with_ones(X), y]), mode="r")
    inverse = solve_triangular(R[:-1, :-1], jnp.eye(len(R) - 1, dtype=R.dtype))
    s = jnp.abs(R[-1, -1]) / (len(y) - len(inverse)) ** 0.5
    return inverse @ R[:-1, -1], s * jnp.linalg.norm(inverse, axis=1), s


def cholesky(X, y):
    A = with_ones(X)
    V = cho_solve(cho_factor(A.T @ A), jnp.eye(A.shape[1], dtype=A.dtype))
    coef = V @ (A.T @ y)
    s = jnp.linalg.norm(y - A @ coef) / (len(y) - len(V)) ** 0.5
    return coef, s * jnp.sqrt(jnp.diag(V)), s


def numpy_batch(X, y):
    A = with_ones(X, np)
    V = np.linalg.inv(A.mT @ A)
    coef = V @ (A.mT @ y[..., None])
    residuals = y - (A @ coef)[..., 0]
    s = np.sqrt(np.einsum("...n,...n->...", residuals, residuals) / (A.shape[-2] - A.shape[-1]))
    return coef[..., 0], s[..., None] * np.sqrt(np.diagonal(V, axis1=-2, axis2=-1)), s


@numba.njit(parallel=True)
def numba_loop(X, y):
    count, n, p = X.shape
    coef, se, s = np.empty((count, p + 1)), np.empty((count, p + 1)), np.empty(count)
    for i in numba.prange(count):
        A = np.ones((n, p + 1))
        A[:, 1:] = X[i]
        V = np.linalg.inv(A.T @ A)
        coef[i] = V @ (A.T @ y[i])
        residuals = y[i] - A @ coef[i]
        s[i] = np.sqrt(residuals @ residuals / (n - p - 1))
        se[i] = s[i] * np.sqrt(np.diag(V))
    return coef, se, s


def compiled_loop(p):
    """The quickest batch known here: no guard, no allocation and no LAPACK call for each fit."""
    k = p + 1

    @numba.njit(parallel=True, fastmath=True)
    def fits(X, y):
        count, n, _ = X.shape
        coef, se, s = np.empty((count, k)), np.empty((count, k)), np.empty(count)
        for share in numba.prange(16):
            columns, A = np.ones((k + 1, n)), np.empty((k + 1, k + 1))
            for fit in range(share * count // 16, (share + 1) * count // 16):
                for row in range(n):
                    columns[k, row] = y[fit, row]
                    for j in range(p):
                        columns[1 + j, row] = X[fit, row, j]
                _products(columns, A, k)
                _sweep(A, k)
                s[fit] = np.sqrt(A[k, k] / (n - k))
                for j in range(k):
                    coef[fit, j], se[fit, j] = A[j, k], s[fit] * np.sqrt(A[j, j])
        return coef, se, s

    return fits


@numba.njit(inline="always", fastmath=True)
def _products(columns, A, k):
    if k > 13:
        A[:] = columns @ columns.T
    else:
        for i in range(k + 1):
            for j in range(i, k + 1):
                dot = 0.0
                for row in range(columns.shape[1]):
                    dot += columns[i, row] * columns[j, row]
                A[i, j] = A[j, i] = dot


@numba.njit(inline="always", fastmath=True)
def _sweep(A, k):
    """Gauss and Jordan's inversion in place, which leaves V, the coefficients and the RSS."""
    for j in range(k):
        scale, A[j, j] = 1 / A[j, j], 1.0
        for c in range(k + 1):
            A[j, c] *= scale
        for i in range(k + 1):
            if i != j:
                multiple, A[i, j] = A[i, j], 0.0
                for c in range(k + 1):
                    A[i, c] -= multiple * A[j, c]


def statsmodels_fit(X, y):
    return sm.OLS(y, with_ones(X, np)).fit()


def torch_lstsq(X, y):
    """On a GPU, without the standard errors."""
    import torch

    coef = torch.linalg.lstsq(
        torch.cat([torch.ones_like(X[..., :1]), X], -1), y[..., None]
    ).solution
    torch.cuda.synchronize()
    return coef
