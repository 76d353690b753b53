"""Groups, windows, added columns and robust errors."""

import functools

import jax
import numpy as np
import peers
import polars as pl
import polars_ds
import statsmodels.api as sm
from timing import against, against_heading, heading, ms, once, problems, row, seconds

import jaxreg


def answers(result):
    return result.coef, result.se


def from_products(C, count):
    """Coefficients and errors from each member's products of `[1 X y]`."""
    V = np.linalg.inv(C[:, :-1, :-1])
    coef = np.einsum("gij,gj->gi", V, C[:, :-1, -1])
    variance = (C[:, -1, -1] - np.einsum("gi,gi->g", coef, C[:, :-1, -1])) / (count - V.shape[1])
    return coef, np.sqrt(variance[:, None] * np.diagonal(V, axis1=1, axis2=2))


def each_product(X, y, members, add_up):
    columns = [np.ones(len(y)), *np.ascontiguousarray(X.T), y]
    C = np.empty((members, len(columns), len(columns)))
    for i, j in zip(*np.triu_indices(len(columns)), strict=True):
        C[:, i, j] = C[:, j, i] = add_up(columns[i] * columns[j])
    return from_products(C, C[:, 0, 0])


def by_bincount(X, y, groups, size):
    return each_product(X, y, size, lambda terms: np.bincount(groups, terms, size))


def by_cumsum(X, y, window):
    def moving(terms):
        running = np.cumsum(terms)
        return running[window:] - running[:-window]

    return each_product(X, y, len(y) - window, moving)


def by_projection(X, y, Z):
    Q = np.linalg.qr(peers.with_ones(X, np))[0]
    e, inside = y - Q @ (Q.T @ y), Q.T @ Z
    size = np.einsum("nc,nc->c", Z, Z) - np.einsum("kc,kc->c", inside, inside)
    coef = e @ Z / size
    return coef, np.sqrt((e @ e - coef**2 * size) / (len(y) - Q.shape[1] - 1) / size)


def grouped(n, size):
    data = (*problems(n, 3), np.random.default_rng(0).integers(size, size=n))
    return jax.jit(lambda *data: answers(jaxreg.fit_groups(*data, size=size))), data


def rolling(n, window):
    return jax.jit(lambda *data: answers(jaxreg.fit_rolling(*data, window))), problems(n, 3)


def groups(n=1_000_000, size=20_000):
    ours, data = grouped(n, size)
    np.testing.assert_allclose(ours(*data)[1], by_bincount(*data, size)[1], rtol=1e-7)
    own, theirs = seconds(ours, *jax.device_put(data)), seconds(by_bincount, *data, size)
    against(f"{size:,} unsorted groups in {n:,} rows, p = 3", own, "NumPy `bincount`", theirs)

    frame = pl.DataFrame(dict(zip("abcyg", (*data[0].T, *data[1:]), strict=True)))
    report = polars_ds.lin_reg_report("a", "b", "c", target="y", add_bias=True)
    own = seconds(lambda: jaxreg.formula.fit("y ~ a + b + c", frame, by="g").to_frame())
    theirs = seconds(lambda: frame.group_by("g").agg(report))
    against("the same, from a frame to a table", own, "polars-ds's report", theirs)
    one = seconds(lambda: peers.statsmodels_fit(data[0][:50], data[1][:50]).pvalues)
    against("the same", own, "a statsmodels loop, multiplied out", size * one)


def windows(n=1_000_000, window=250):
    ours, data = rolling(n, window)
    np.testing.assert_allclose(ours(*data)[1][window:], by_cumsum(*data, window)[1], rtol=1e-5)
    own, theirs = seconds(ours, *jax.device_put(data)), seconds(by_cumsum, *data, window)
    against(f"{n:,} windows of {window}, p = 3", own, "NumPy `cumsum`", theirs)


def candidates():
    data = (*problems(1000, 10), np.random.default_rng(1).random((1000, 100_000)))
    ours = jax.jit(lambda X, y, Z: answers(jaxreg.added(jaxreg.fit(X, y), X, y, Z)))
    np.testing.assert_allclose(ours(*data), by_projection(*data), rtol=1e-7, atol=1e-12)
    own, theirs = seconds(ours, *jax.device_put(data)), seconds(by_projection, *data)
    against("100,000 candidates on 1,000 × 10", own, "NumPy projection", theirs)


def robust(X, y, clusters=None):
    return answers(jaxreg.sandwich(jaxreg.fit(X, y), X, y, clusters=clusters))


def sandwiches(n=1_000_000):
    data, labels = problems(n, 10), np.random.default_rng(0).integers(5000, size=n)
    cases = {
        "HC3": (data, {"cov_type": "HC3"}),
        "5,000 clusters": (
            (*data, labels),
            {"cov_type": "cluster", "cov_kwds": {"groups": labels}},
        ),
    }
    for work, (given, options) in cases.items():
        theirs = functools.partial(by_statsmodels, *data, **options)
        np.testing.assert_allclose(jax.jit(robust)(*given)[1], theirs(), rtol=1e-8)
        own = seconds(jax.jit(robust), *jax.device_put(given))
        against(f"a fit with {work}, {n:,} × 10", own, "statsmodels", seconds(theirs))


def by_statsmodels(X, y, **options):
    return sm.OLS(y, peers.with_ones(X, np)).fit(**options).bse


def growth():
    heading(
        "Work", "Rows", "First call, ms", "ms", "Time for ten times the rows", "Temporary memory"
    )
    cases = {
        "groups of 50": lambda n: grouped(n, n // 50),
        "windows of 250": lambda n: rolling(n, 250),
        "an expanding window": lambda n: rolling(n, None),
        "HC3": lambda n: (jax.jit(robust), problems(n, 10)),
    }
    for work, make in cases.items():
        found = []
        for function, host in map(make, (200_000, 2_000_000)):
            data = jax.device_put(host)
            first, warm = once(function, *data), seconds(function, *data)
            memory = function.lower(*data).compile().memory_analysis().temp_size_in_bytes
            found.append((first, warm, memory))
        (first, warm, memory), (_, later, more) = found
        row(work, "200,000", ms(first), ms(warm), f"{later / warm:.1f}x", f"{more / memory:.1f}x")


def main():
    against_heading()
    groups()
    windows()
    candidates()
    sandwiches()
    growth()
