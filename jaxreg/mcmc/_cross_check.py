"""Sample the NumPyro model with NUTS, and compare the draws with the closed form."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import ArrayLike, PRNGKeyArray
from scipy.linalg import solve_triangular

from jaxreg._inputs.data import as_given
from jaxreg._inputs.options import as_count, as_flag
from jaxreg._model.diagnosis import raise_unless_ok
from jaxreg._model.fit import REFERENCE, fit_or_raise
from jaxreg._model.posterior import names_of
from jaxreg._model.priors import Prior, as_prior
from jaxreg.mcmc._compare import Report, compare
from jaxreg.mcmc._model import Problem, pose
from jaxreg.mcmc._nuts import run_chains


def cross_check(
    key: PRNGKeyArray,
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    prior: Prior = REFERENCE,
    names: Sequence[str] | None = None,
    chains: int = 4,
    warmup: int = 500,
    draws: int = 2000,
    progress: bool = True,
) -> Report:
    """Run NUTS on `model`, and `compare` its draws with `fit`. The report keeps the draws.

    The chains move in a QR basis of the design with a rescaled response, so the data's units and
    collinearity do not slow them.

    Args:
        key: for the chains' starting points and their steps.
        X, intercept, weights, mask, prior: as for `fit`.
        y: one response, `(n,)`.
        names: of the predictors. By default they are a frame's own, or x1, x2 and so on.
        chains: how many to run.
        warmup: the steps of each chain that tune the sampler, and are not kept.
        draws: the steps of each chain that are kept.
        progress: whether to show a progress bar.

    Raises:
        FitError: before any sampling, if the posterior is improper.

    >>> x, y = [1, 2, 3, 4, 5], [1.0, 3.5, 4.0, 6.5, 7.0]
    >>> report = jaxreg.mcmc.cross_check(jax.random.key(0), x, y, progress=False)
    >>> print(report.verdict, report.draws["beta"].shape)
    agree (4, 2000, 2)
    """
    chains, warmup, draws = (
        as_count(chains, "chains"),
        as_count(warmup, "warmup"),
        as_count(draws, "draws"),
    )
    given = as_given(X, y, weights, mask)
    post = fit_or_raise(given, as_prior(prior), as_flag(intercept, "intercept"))
    problem = pose(given.rows, post.prior, intercept, np)
    raise_unless_ok(post)
    if not problem.design.shape[1]:
        raise ValueError("The prior fixes every coefficient, so there are none to check.")
    labels = names_of(post, names)
    standard, to_original = _standardise(problem)
    standard = jax.tree.map(lambda leaf: np.asarray(leaf, post.s.dtype), standard)
    beta, phi, diverging = run_chains(key, standard, chains, warmup, draws, progress)
    report = compare(post, to_original(beta.astype(float), phi.astype(float)), names=labels)
    return dataclasses.replace(report, divergences=int(diverging.sum()))


def _standardise(problem: Problem) -> tuple[Problem, Callable[[Any, Any], dict[str, np.ndarray]]]:
    """The same problem after a linear change of `β` and of the scale of `y`, and the way back."""
    design, y, weights, rows, targets, _, gamma, fixed = jax.tree.map(np.asarray, problem)
    design, y = (
        design * (weights != 0)[:, None],
        (y - fixed.offset if fixed else y) * (weights != 0),
    )
    root_weights = np.sqrt(weights)
    Q, R = np.linalg.qr(np.vstack([design * root_weights[:, None], rows]))
    basis = solve_triangular(R, np.eye(len(R)))
    observed = np.concatenate([y * root_weights, targets])
    origin = basis @ (Q.T @ observed)
    y, targets = y - design @ origin, targets - rows @ origin
    df, s = gamma or (0, 0)
    scale = s
    if df is not None:
        count = np.count_nonzero(weights) + rows.any(1).sum() + df
        scale = np.sqrt((weights @ y**2 + targets @ targets + df * s**2) / max(count - len(R), 1))
    top = np.sqrt(weights.max(initial=0)) or 1
    standard = Problem(
        design @ basis * top,
        y * top / scale,
        weights / top**2,
        rows @ basis,
        targets / scale,
        0.0,
        None if gamma is None else (gamma[0], gamma[1] / scale),
    )

    def to_original(beta: np.ndarray, phi: np.ndarray) -> dict[str, np.ndarray]:
        beta = origin + scale * beta @ basis.T
        if fixed:
            beta = fixed.values + beta @ np.eye(len(fixed.values))[fixed.others]
        return {"beta": beta, "phi": phi / scale**2}

    return standard, to_original
