"""Random formulas on random frames, against designs that are built by hand from every level."""

import functools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg import formula
from jaxreg.formula._design import build

N = 90


def indicators(values):
    return 1.0 * (np.asarray(values)[:, None] == pd.Series(values).dropna().unique().tolist())


# The columns that each factor needs, and its own columns from those and the rows that count.
FACTORS = {
    "x": ("x", lambda c, rows: c["x"]),
    "np.log(z)": ("z", lambda c, rows: np.log(c["z"])),
    "center(u)": ("u", lambda c, rows: c["u"] - c["u"][rows].mean()),
    "I(n**5 / 1e9)": ("n", lambda c, rows: c["n"] ** 5 / 1e9),
    "v.fillna(1)": ("", lambda c, rows: np.nan_to_num(c["v"], nan=1)),
    "I((x > 0) | (u > 0))": ("xu", lambda c, rows: (c["x"] > 0) | (c["u"] > 0)),
    "poly(t, 2, raw=True)": ("t", lambda c, rows: c["t"][:, None] ** [1, 2]),
    "g": ("g", lambda c, rows: indicators(c["g"])),
    "C(h, contr.sum)": ("h", lambda c, rows: indicators(c["h"])),
    "C(k, contr.poly)": ("k", lambda c, rows: indicators(c["k"])),
}
HOLDERS = [
    lambda frame: frame.set_axis(np.arange(len(frame))[::-1] // 2),
    pd.DataFrame.convert_dtypes,
    pl.from_pandas,
    lambda frame: frame.to_dict("list"),
]


def problem(seed):
    """A formula, a frame, the rows that count, and the design of every row by hand."""
    rng = np.random.default_rng(seed)
    columns = dict(zip("yxuvt", rng.normal(size=(5, N)), strict=True))
    columns |= {"z": rng.uniform(1, 9, N), "n": rng.integers(50, 120, N) * 1.0}
    columns |= {"k": rng.integers(3, size=N) * 1.0}
    columns |= {name: rng.choice(list("abc"), N).astype(object) for name in "gh"}
    if seed % 3 == 0:  # an empty cell, which only rows without a response are in
        columns["y"][(columns["g"] == "b") & (columns["h"] == "c")] = np.nan
    for name in "yxuvzgk":
        columns[name][rng.random(N) < 0.03] = np.nan
    frame = pd.DataFrame(columns).astype({"n": "int8"})
    terms = {
        tuple(sorted(rng.choice(list(FACTORS), rng.integers(1, 3), replace=False)))
        for _ in range(rng.integers(1, 5))
    } | ({("C(h, contr.sum)", "g")} if seed % 3 == 0 else set())
    terms, intercept = sorted(terms), rng.random() < 0.8
    needed = sorted({name for term in terms for factor in term for name in FACTORS[factor][0]})
    complete = frame[needed].notna().all(axis=1).to_numpy()
    rows = complete & frame.y.notna().to_numpy()

    def product(a, b):
        return (a[:, :, None] * b[:, None]).reshape(N, -1)

    blocks = [
        functools.reduce(product, [FACTORS[f][1](columns, rows).reshape(N, -1) for f in term])
        for term in terms
    ]
    X = np.where(
        complete[:, None], np.column_stack([np.ones((N, int(intercept))), *blocks]), np.nan
    )
    return f"y ~ {int(intercept)} + " + " + ".join(map(":".join, terms)), frame, rows, X


def subset(seed, rows, X):
    """Some rows that the data determine or that have a gap, and those that they do not."""
    beyond = np.abs(X - X @ np.linalg.pinv(X[rows], 1e-10) @ X[rows]).max(1) > 1e-6
    return np.random.default_rng(seed).choice(np.flatnonzero(~beyond), 7), np.flatnonzero(beyond)


@pytest.mark.parametrize("seed", range(36))
def test_a_design_spans_what_its_formula_says_and_encodes_a_subset_alike(seed):
    text, frame, rows, X = problem(seed)
    design = build(text, HOLDERS[seed % 4](frame), None, {})
    assert_array_equal(design.kept, rows)
    kept, y = design.aliasing.kept, frame.y[rows]
    coef, _, rank, _ = np.linalg.lstsq(X[rows], y, 1e-10)
    own, _, own_rank, _ = np.linalg.lstsq(design.with_intercept(design.X)[:, kept], design.y, 1e-10)
    assert kept.sum() == own_rank == rank, text
    some, beyond = subset(seed, rows, X)
    new = design.encode(HOLDERS[seed // 4 % 4](frame.iloc[some].drop(columns="y")))
    assert_allclose(design.with_intercept(new)[:, kept] @ own, X[some] @ coef, atol=1e-9)
    for row in beyond[:2]:
        with pytest.raises(ValueError, match="cannot determine"):
            design.encode(frame.iloc[[row]])


@pytest.mark.slow
@pytest.mark.usefixtures("defaults")
@pytest.mark.parametrize("seed", range(3))
def test_a_fit_and_its_predictions_in_float32(seed):
    text, frame, rows, X = problem(seed)
    fitted, some = formula.fit(text, frame), subset(seed, rows, X)[0]
    inverse, y = np.linalg.pinv(X[rows], 1e-10), frame.y[rows].to_numpy()
    df = rows.sum() - np.linalg.matrix_rank(X[rows])
    s = np.linalg.norm(y - X[rows] @ inverse @ y) / np.sqrt(df)
    assert_allclose([fitted.posterior.df, fitted.posterior.s], [df, s], rtol=1e-5)
    law = fitted.predict_mean(frame.iloc[some])
    assert_allclose(law.loc, X[some] @ inverse @ y, atol=1e-4)
    assert_allclose(law.scale, s * np.linalg.norm(X[some] @ inverse, axis=1), rtol=1e-4)
