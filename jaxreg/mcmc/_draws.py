"""Draws from any sampler, in one form."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpyro.infer import MCMC

from jaxreg._inference.draws import Draws


def as_chains(draws: Any, k: int | None = None) -> dict[str, np.ndarray]:
    """`{"beta": (chains, draws, k), "phi": (chains, draws)}`, in float64 on the host."""
    if isinstance(draws, MCMC):
        draws = draws.get_samples(group_by_chain=True)
    elif isinstance(draws, Draws):  # independent, so any one of them starts a chain
        phi = np.atleast_2d(np.asarray(draws.sigma, float) ** -2)
        draws = {"beta": np.reshape(draws.beta, (*phi.shape, -1)), "phi": phi}
    expected = f'{{"beta": (chains, draws, {k or "k"}), "phi": (chains, draws)}}'
    if not isinstance(draws, Mapping) or not {"beta", "phi"} <= set(draws):
        found = sorted(draws) if isinstance(draws, Mapping) else type(draws).__name__
        raise TypeError(f"draws must be {expected}, where phi = sigma ** -2. Got {found}.")
    beta, phi = np.asarray(draws["beta"], float), np.asarray(draws["phi"], float)
    if beta.ndim != 3 or beta.shape != (*phi.shape, k or beta.shape[-1]) or not beta.size:
        raise ValueError(
            f"draws must have the shapes {expected}. Got {beta.shape} and {phi.shape}. "
            "From NumPyro, use get_samples(group_by_chain=True)."
        )
    if not (np.isfinite(beta).all() and np.isfinite(phi).all() and (phi > 0).all()):
        raise ValueError("The draws must be finite, and those of phi positive.")
    return {"beta": beta, "phi": phi}
