"""Sample the NumPyro model with NUTS, and compare the draws with the closed form."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray
from numpyro.infer import NUTS
from numpyro.infer.util import log_density
from scipy.linalg import solve_triangular
from tqdm import tqdm

from jaxreg._inputs.data import as_given
from jaxreg._inputs.options import as_count, as_flag
from jaxreg._model.diagnosis import raise_unless_ok
from jaxreg._model.fit import REFERENCE, fit_or_raise
from jaxreg._model.posterior import names_of
from jaxreg._model.priors import Prior, as_prior
from jaxreg.mcmc._compare import Report, compare
from jaxreg.mcmc._model import Problem, pose, sites

STEPS_AT_A_TIME = 100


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

    Raises:
        FitError: before any sampling, if the posterior is improper.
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
    standard = jax.tree.map(lambda leaf: jnp.asarray(leaf, post.s.dtype), standard)

    state, visited = _start(standard, jax.random.split(key, chains), warmup), []
    with tqdm(total=warmup + draws, desc=f"NUTS, {chains} chains", disable=not progress) as bar:
        for done in range(0, warmup + draws, STEPS_AT_A_TIME):
            state, steps = _advance(standard, state, warmup)
            visited.append(jax.device_get(steps))
            bar.update(min(STEPS_AT_A_TIME, warmup + draws - done))
    kept = slice(warmup, warmup + draws)
    beta, phi, diverging = (
        np.concatenate(parts, axis=1)[:, kept] for parts in zip(*visited, strict=True)
    )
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


def _parameters(problem: Problem, position: Array) -> dict[str, Array]:
    """`β` moves in units of σ, which straightens the funnel that few degrees of freedom make."""
    if _is_sigma_known(problem):
        return {"beta": position, "phi": jnp.ones((), position.dtype)}
    log_phi = position[0] * jax.lax.rsqrt(1 + (problem.weights != 0).sum(dtype=position.dtype) / 8)
    return {"beta": position[1:] * jnp.exp(-log_phi / 2), "phi": jnp.exp(log_phi)}


def _is_sigma_known(problem: Problem) -> bool:
    return problem.gamma is not None and problem.gamma[0] is None


def _kernel(problem: Problem, key: Array, warmup: int) -> tuple[NUTS, Any]:
    k = problem.design.shape[1]

    def potential(position: Array) -> Array:
        at = _parameters(problem, position)
        log_jacobian = jnp.log(at["phi"]) * (1 - k / 2)
        return -log_density(sites, (problem,), {}, at)[0] - log_jacobian

    position_key, key = jax.random.split(key)
    size = k + (not _is_sigma_known(problem))
    position = jax.random.uniform(position_key, (size,), problem.design.dtype, -2, 2)
    kernel = NUTS(potential_fn=potential)
    return kernel, kernel.init(key, warmup, position, (), {})


@functools.partial(jax.jit, static_argnums=2)
def _start(problem: Problem, keys: Array, warmup: int) -> Any:
    return jax.vmap(lambda key: _kernel(problem, key, warmup)[1])(keys)


@functools.partial(jax.jit, static_argnums=2)
def _advance(problem: Problem, states: Any, warmup: int) -> tuple[Any, tuple[Array, Array, Array]]:
    """The data are an argument, not a closure, so that new data need no new compilation."""
    kernel = _kernel(problem, states.rng_key[0], warmup)[0]

    def step(state: Any, _: None) -> tuple[Any, tuple[Array, Array, Array]]:
        state = kernel.sample(state, (), {})
        at = _parameters(problem, state.z)
        return state, (at["beta"], at["phi"], state.diverging)

    return jax.vmap(lambda state: jax.lax.scan(step, state, length=STEPS_AT_A_TIME))(states)
